"""Weights that a .tflite file keeps in other files, brought into the model in memory."""

from pathlib import Path
from typing import Any

from ..._errors import LoadError
from ..source import Source
from .flatbuffer import Scalar, Table, damaged
from .graph import Graph, read_graph
from .patch import rebuilt_root, with_prefix
from .schema import BufferField, ExternalBufferField, ModelField, SubgraphField, TensorField

_TENSOR_SCALARS = {TensorField.TYPE, TensorField.IS_VARIABLE, TensorField.HAS_RANK}


def whole_model(source: Source) -> tuple[bytes, Graph, list[Path]]:
    graph = read_graph(source.content)
    external = graph.table.tables(ModelField.EXTERNAL_BUFFERS)
    if not external:
        return source.content, graph, []
    files = [
        source.side_file(group.text(0)) for group in graph.table.tables(ModelField.EXTERNAL_GROUPS)
    ]
    buffers: list[Any] = graph.table.tables(ModelField.BUFFERS) or [{}]
    by_id = {}
    for table in external:
        if table.scalar(ExternalBufferField.GROUP, "I") >= len(files):
            raise damaged("its weights refer to a side file that it does not name")
        path = files[table.scalar(ExternalBufferField.GROUP, "I")]
        offset = table.scalar(ExternalBufferField.OFFSET, "Q")
        length = table.scalar(ExternalBufferField.LENGTH, "Q")
        if offset + length > path.stat().st_size:
            raise LoadError(f"its side file of weights {str(path)!r} is truncated")
        with path.open("rb") as file:
            file.seek(offset)
            by_id[table.scalar(ExternalBufferField.ID, "I")] = len(buffers)
            buffers.append({BufferField.DATA: file.read(length)})
    subgraphs = [
        {
            field: subgraph.table.reference(field)
            for field in range(SubgraphField.INPUTS, SubgraphField.NAME + 1)
        }
        | {SubgraphField.TENSORS: [_inlined(tensor.table, by_id) for tensor in subgraph.tensors]}
        for subgraph in graph.subgraphs
    ]
    changes = {
        ModelField.BUFFERS: buffers,
        ModelField.SUBGRAPHS: subgraphs,
        ModelField.EXTERNAL_GROUPS: None,
        ModelField.EXTERNAL_BUFFERS: None,
    }
    content = with_prefix(rebuilt_root(graph) | changes, source.content, graph).tobytes()
    return content, read_graph(content), files


def _inlined(tensor: Table, by_id: dict[int, int]) -> Any:
    identifier = tensor.scalar(TensorField.EXTERNAL_BUFFER, "I")
    if not identifier:
        return tensor
    if identifier not in by_id:
        raise damaged(f"it refers to external weights {identifier}, which it does not list")
    return {
        field: Scalar(tensor.scalar(field, "b"), "Int8")
        if field in _TENSOR_SCALARS
        else tensor.reference(field)
        for field in tensor.fields()
        if field != TensorField.BUFFER and field < TensorField.EXTERNAL_BUFFER
    } | {TensorField.BUFFER: Scalar(by_id[identifier])}
