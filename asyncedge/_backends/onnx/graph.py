"""What ONNX Runtime does not tell about an .onnx file, and the one edit that it cannot make."""

from collections.abc import Mapping

import attrs

from ..._errors import LoadError
from ..._tensors import packing
from ..._tensors.inputs import conform
from ..._tensors.specs import Array, TensorSpec
from ..._tensors.types import element_type, packed_bits
from .protobuf import damaged, edited, field, fields, find, numbers, texts
from .values import ELEMENT_TYPES

_MAX_NESTING = 32

_COST_BY_VALUE = {
    "Compress", "If", "ImageDecoder", "Loop", "MaxRoiPool", "NonMaxSuppression", "NonZero",
    "RoiAlign", "Scan", "SequenceMap", "Unique",
}  # fmt: skip
# The ops whose cost, or that of later ones, can be any amount unless these operands are settled.
_SIZING_OPERANDS = {
    **dict.fromkeys(
        "BlackmanWindow ConstantOfShape HammingWindow HannWindow MelWeightMatrix Range".split(),  # noqa: SIM905
        slice(None),
    ),
    **dict.fromkeys(
        """
        AffineGrid CenterCropPad Col2Im DFT Expand MaxUnpool OneHot Pad Reshape Resize STFT Slice
        Split Tile TopK Unsqueeze Upsample
        """.split(),  # noqa: SIM905
        slice(1, None),
    ),
}


@attrs.define
class Graph:
    op_types: set[str] = attrs.Factory(set)
    side_files: set[str] = attrs.Factory(set)
    unranked: set[str] = attrs.Factory(set)
    """The inputs and outputs that declare no shape. The runtime reports them as scalars."""
    predictable: bool = True


class _Model:
    GRAPH, FUNCTIONS = 7, 25


class _Function:
    NODE = 7


class _Graph:
    NODE, INITIALIZER, INPUT, OUTPUT, SPARSE_INITIALIZER = 1, 5, 11, 12, 15


class _Node:
    INPUT, OUTPUT, OP_TYPE, ATTRIBUTE, DOMAIN = 1, 2, 4, 5, 7


class _Attribute:
    TENSOR, GRAPH, TENSORS, GRAPHS, SPARSE_TENSOR, SPARSE_TENSORS = 5, 6, 10, 11, 22, 23


class _Tensor:
    DIMS, DATA_TYPE, NAME, RAW_DATA, EXTERNAL_DATA = 1, 2, 8, 9, 13


class _Value:
    NAME = 1
    SHAPE = (2, 1, 2)


def read_graph(content: bytes) -> Graph:
    model = memoryview(content)
    graph = Graph()
    mains = find(model, _Model.GRAPH)
    if not mains:
        raise damaged("it has no graph")
    for main in mains:
        _visit_graph(main, graph, depth=0)
        for value in find(main, _Graph.INPUT) + find(main, _Graph.OUTPUT):
            if not find(value, *_Value.SHAPE):
                graph.unranked.update(texts(value, _Value.NAME))
    for node in find(model, _Model.FUNCTIONS, _Function.NODE):
        _visit_node(node, graph, set(), depth=0)
    return graph


def _visit_graph(message: memoryview, graph: Graph, depth: int) -> None:
    if depth > _MAX_NESTING:
        raise damaged(f"its graphs nest more than {_MAX_NESTING} deep")
    # The values that follow from the input shapes alone.
    settled = {"", *texts(message, _Graph.INITIALIZER, _Tensor.NAME)}
    for tensor in find(message, _Graph.INITIALIZER):
        graph.side_files.update(_side_files(tensor))
    for tensor in find(message, _Graph.SPARSE_INITIALIZER):
        graph.side_files.update(_sparse_side_files(tensor))
    for node in find(message, _Graph.NODE):
        _visit_node(node, graph, settled, depth)


def _visit_node(node: memoryview, graph: Graph, settled: set[str], depth: int) -> None:
    parts: dict[int, list[memoryview]] = {}
    for number, value in fields(node):
        parts.setdefault(number, []).append(value)

    def words(number: int) -> list[str]:
        return [str(value, "utf-8", "replace") for value in parts.get(number, ())]

    op_type = "".join(words(_Node.OP_TYPE))
    graph.op_types.add(op_type)
    is_random = op_type.startswith(("Random", "Bernoulli", "Multinomial"))
    if op_type in ("Shape", "Size") or (settled.issuperset(words(_Node.INPUT)) and not is_random):
        settled.update(words(_Node.OUTPUT))
    if (
        op_type in _COST_BY_VALUE
        or "".join(words(_Node.DOMAIN)) not in ("", "ai.onnx", "ai.onnx.ml")
        or not settled.issuperset(words(_Node.INPUT)[_SIZING_OPERANDS.get(op_type, slice(0))])
    ):
        graph.predictable = False
    for attribute in parts.get(_Node.ATTRIBUTE, ()):
        for number, value in fields(attribute):
            if number in (_Attribute.GRAPH, _Attribute.GRAPHS):
                _visit_graph(value, graph, depth + 1)
            elif number in (_Attribute.TENSOR, _Attribute.TENSORS):
                graph.side_files.update(_side_files(value))
            elif number in (_Attribute.SPARSE_TENSOR, _Attribute.SPARSE_TENSORS):
                graph.side_files.update(_sparse_side_files(value))


def _side_files(tensor: memoryview) -> list[str]:
    key, value = 1, 2
    pairs = find(tensor, _Tensor.EXTERNAL_DATA)
    return [
        file for pair in pairs if texts(pair, key) == ["location"] for file in texts(pair, value)
    ]


def _sparse_side_files(tensor: memoryview) -> list[str]:
    values, indices = 1, 2
    parts = find(tensor, values) + find(tensor, indices)
    return [file for part in parts for file in _side_files(part)]


def initializer_names(content: bytes) -> set[str]:
    """Of the main graph."""
    return set(texts(memoryview(content), _Model.GRAPH, _Graph.INITIALIZER, _Tensor.NAME))


def with_weights(content: bytes, weights: Mapping[str, Array]) -> bytes:
    """The runtime's own `add_initializer` checks nothing, and its optimizers read past it."""

    def replace(tensor: memoryview) -> bytes | memoryview:
        name = "".join(texts(tensor, _Tensor.NAME))
        if name not in weights:
            return tensor
        code, shape = sum(numbers(tensor, _Tensor.DATA_TYPE)), numbers(tensor, _Tensor.DIMS)
        if code not in ELEMENT_TYPES:
            raise LoadError(f"initializer {name!r} has element type {code}, which no array holds")
        spec = TensorSpec(name, element_type(ELEMENT_TYPES[code]), tuple(shape))
        array = conform(weights[name], spec, float_io=False)
        data = packing.pack(array) if packed_bits(spec.dtype) else array
        return b"".join(
            [
                *(field(_Tensor.DIMS, size) for size in shape),
                field(_Tensor.DATA_TYPE, code),
                field(_Tensor.NAME, name.encode()),
                field(_Tensor.RAW_DATA, data.tobytes()),
            ]
        )

    return edited(
        memoryview(content), _Model.GRAPH, lambda main: edited(main, _Graph.INITIALIZER, replace)
    )
