"""Editing a model, in memory, into one that LiteRT's C API runs rightly and can interrupt.

Barriers. LiteRT polls for cancellation between nodes, and XNNPACK fuses a whole model into one.
An op that XNNPACK does not take, and that touches no real tensor, splits it there.

Copies. LiteRT reports success but leaves the caller's memory unwritten for an output that is also
an input, is listed twice, or is shaped by values. A CAST to the same type after each cures that.

Names. LiteRT finds tensors by name, which a file need not give or keep distinct. So every entry
point gets a signature whose names are positions.
"""

from collections.abc import Collection, Sequence
from typing import Any, Literal

import attrs
import numpy as np

from ..._errors import Unsupported
from ..._tensors import memory
from ..._tensors.specs import STRING, Array
from . import analysis
from .flatbuffer import Node, Numbers, Scalar, build_prefix
from .graph import Entry, Graph, Operator, Subgraph
from .schema import (
    BOOL,
    OP_NAMES,
    BufferField,
    CodeField,
    ModelField,
    OperatorField,
    SignatureField,
    SubgraphField,
    TensorField,
    TensorMapField,
)

# Multiply-adds between barriers: some 0.3 ms on a server's core and 3 ms on a small board's.
_STRETCH = 20_000_000
# How long a dynamic axis will be is anyone's guess, so such models are also cut into this many
# parts if they have the ops for it.
_DYNAMIC_PARTS = 128
_DYNAMIC_LENGTH = 64

_CANNOT_BE_CAST = {np.dtype("uint64"), np.dtype("complex128")}


Barriers = Literal["none", "paced", "everywhere"]


@attrs.frozen(eq=False)
class Patched:
    content: Array
    origins: list[list[int | None]]
    """By subgraph and operator, its index in the user's graph, or `None` for one of ours."""
    kernel_nodes: dict[str, tuple[Operator, Subgraph]]
    """A name of its own for each op with the user's kernel, which LiteRT cannot tell apart."""
    _original_size: int
    _absolute_offsets: list[int]

    def original(self) -> bytes:
        start = len(self.content) - self._original_size
        content = self.content[start:].copy()
        _shift(content, self._absolute_offsets, -start)
        return content.tobytes()


def patch(
    content: bytes, graph: Graph, barriers: Barriers, own_kernels: Collection[str] = ()
) -> Patched:
    if len({entry.subgraph for entry in graph.entries}) < len(graph.entries):
        raise Unsupported("several of its signatures share one subgraph")
    codes: list[Any] = graph.table.tables(ModelField.OPERATOR_CODES)
    buffers: list[Any] = graph.table.tables(ModelField.BUFFERS) or [{}]
    editors = [_Editor(subgraph, len(codes), len(buffers)) for subgraph in graph.subgraphs]
    codes += [_code("LOGICAL_NOT"), _code("CAST")]
    kernel_nodes = {}
    for editor, subgraph in zip(editors, graph.subgraphs, strict=True):
        for position, op in enumerate(subgraph.operators):
            if op.is_custom and op.name in own_kernels:
                name = f"asyncedge_{len(codes)}"
                kernel_nodes[name] = op, subgraph
                editor.operators[position] = _operator(len(codes), op.inputs, op.outputs)
                codes.append(_code("CUSTOM") | {CodeField.CUSTOM_NAME: name})
    signatures = [editors[entry.subgraph].expose(entry) for entry in graph.entries]
    for editor, subgraph in zip(editors, graph.subgraphs, strict=True):
        if barriers == "everywhere":
            editor.add_barriers(
                [i for i in range(len(editor.operators)) if not _is_activation(subgraph, i)]
            )
        elif barriers == "paced":
            editor.add_barriers(_barrier_positions(subgraph))
    root = rebuilt_root(graph) | {
        ModelField.OPERATOR_CODES: codes,
        ModelField.BUFFERS: [*buffers, {BufferField.DATA: b"\0"}],
        ModelField.SUBGRAPHS: [editor.table() for editor in editors],
        ModelField.SIGNATURES: signatures,
    }
    origins = [editor.origins for editor in editors]
    patched = with_prefix(root, content, graph)
    return Patched(patched, origins, kernel_nodes, len(content), graph.absolute_offsets)


def rebuilt_root(graph: Graph) -> dict[int, Any]:
    if max(graph.table.fields(), default=0) > ModelField.LAST_KNOWN:
        raise Unsupported("the file has fields from a newer .tflite schema")
    version = Scalar(graph.table.scalar(ModelField.VERSION, "I"), "Uint32")
    return {
        field: version if field == ModelField.VERSION else graph.table.reference(field)
        for field in graph.table.fields()
    }


def with_prefix(root: Node, content: bytes, graph: Graph) -> Array:
    """The model with a new root, as aligned bytes."""
    prefix = build_prefix(root, b"TFL3")
    patched = memory.aligned((len(prefix) + len(content),), np.dtype(np.uint8))
    patched[: len(prefix)] = np.frombuffer(prefix, np.uint8)
    patched[len(prefix) :] = np.frombuffer(content, np.uint8)
    _shift(patched[len(prefix) :], graph.absolute_offsets, len(prefix))
    return patched


def _shift(content: Array, positions: list[int], distance: int) -> None:
    for position in set(positions):
        content[position : position + 8].view("<i8")[0] += distance


def _code(name: str) -> dict[int, Any]:
    code = OP_NAMES.index(name)
    return {CodeField.SHORT_CODE: Scalar(code, "Int8"), CodeField.CODE: Scalar(code)}


def _barrier_positions(subgraph: Subgraph) -> list[int]:
    """The operators to put a barrier before: never one that XNNPACK would fuse with the last."""
    costs = [analysis.estimated_cost(op, subgraph, _DYNAMIC_LENGTH) for op in subgraph.operators]
    stretch = _STRETCH
    if any(None in subgraph.tensors[index].declared_shape for index in subgraph.inputs):
        stretch = min(stretch, sum(costs) // _DYNAMIC_PARTS)
    positions = []
    spent = 0
    for position, cost in enumerate(costs):
        if (
            spent
            and cost
            and spent + cost > stretch
            and subgraph.operators[position - 1].name != "PAD"
            and not _is_activation(subgraph, position)
        ):
            positions.append(position)
            spent = 0
        spent += cost
    return positions


def _is_activation(subgraph: Subgraph, position: int) -> bool:
    """One that XNNPACK makes part of the op before it, so that it takes no time of its own."""
    if not 0 < position < len(subgraph.operators):
        return False
    before, op = subgraph.operators[position - 1 : position + 1]
    clamps = before.name in ("ADD", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
    return clamps and op.name.startswith("RELU") and op.inputs == before.outputs


class _Editor:
    def __init__(self, subgraph: Subgraph, first_new_code: int, new_buffer: int) -> None:
        self._subgraph = subgraph
        self._barrier_code, self._cast_code = first_new_code, first_new_code + 1
        self._false_buffer = new_buffer
        self._tensors: list[Node] = [tensor.table for tensor in subgraph.tensors]
        self.operators: list[Node] = [op.table for op in subgraph.operators]
        self.origins: list[int | None] = list(range(len(self.operators)))
        self._inputs = list(subgraph.inputs)
        self._outputs = list(subgraph.outputs)

    def expose(self, entry: Entry) -> Node:
        """List the subgraph's inputs and outputs in the entry's order, and return its signature."""
        if sorted(entry.inputs) != sorted(self._inputs):
            raise Unsupported(
                f"signature {entry.signature.key!r} leaves out inputs of its subgraph"
            )
        written = analysis.tensors_written_in_place(self._subgraph)
        self._inputs = entry.inputs
        self._outputs = []
        for index in entry.outputs:
            sound = index in written and index not in self._outputs
            self._outputs.append(index if sound else self._copy(index))
        inputs, outputs = (
            [
                {TensorMapField.NAME: f"{position:06}", TensorMapField.TENSOR: Scalar(index)}
                for position, index in enumerate(indices)
            ]
            for indices in (self._inputs, self._outputs)
        )
        return {
            SignatureField.INPUTS: inputs,
            SignatureField.OUTPUTS: outputs,
            SignatureField.KEY: f"{entry.signature.index:06}",
            SignatureField.SUBGRAPH: Scalar(entry.subgraph),
        }

    def _copy(self, index: int) -> int:
        tensor = self._subgraph.tensors[index]
        dtype = tensor.dtype
        if dtype == STRING and index not in self._outputs:  # LiteRT copies strings out itself.
            return index
        if dtype == STRING or dtype in _CANNOT_BE_CAST:
            raise Unsupported(f"LiteRT would leave one of its {dtype} outputs unwritten")
        kept = (TensorField.SHAPE, TensorField.QUANTIZATION, TensorField.SHAPE_SIGNATURE)
        fields: dict[int, Any] = {field: tensor.table.reference(field) for field in kept}
        copy = self._add_tensor(fields, tensor.type)
        self.operators.append(_operator(self._cast_code, [index], [copy]))
        self.origins.append(None)
        return copy

    def add_barriers(self, positions: Sequence[int]) -> None:
        one: dict[int, Any] = {TensorField.SHAPE: Numbers([1])}
        if positions:
            false = self._add_tensor(one | {TensorField.BUFFER: Scalar(self._false_buffer)}, BOOL)
            for position in reversed(positions):
                barrier = _operator(self._barrier_code, [false], [self._add_tensor(one, BOOL)])
                self.operators.insert(position, barrier)
                self.origins.insert(position, None)

    def _add_tensor(self, fields: dict[int, Any], type: int) -> int:
        name = f"asyncedge_{len(self._tensors)}"
        self._tensors.append(
            fields | {TensorField.TYPE: Scalar(type, "Int8"), TensorField.NAME: name}
        )
        return len(self._tensors) - 1

    def table(self) -> Node:
        return {
            SubgraphField.TENSORS: self._tensors,
            SubgraphField.INPUTS: Numbers(self._inputs),
            SubgraphField.OUTPUTS: Numbers(self._outputs),
            SubgraphField.OPERATORS: self.operators,
            SubgraphField.NAME: self._subgraph.table.reference(SubgraphField.NAME),
        }


def _operator(code: int, inputs: Sequence[int], outputs: Sequence[int]) -> Node:
    return {
        OperatorField.CODE: Scalar(code),
        OperatorField.INPUTS: Numbers(inputs),
        OperatorField.OUTPUTS: Numbers(outputs),
    }
