"""What ONNX Runtime does not tell about an .onnx file, read from its protobuf encoding.

Parsing it with protobuf proper would need the onnx package, and a second copy of the weights.
"""

from collections.abc import Iterator

import attrs

from ..._errors import LoadError

_MAX_NESTING = 32

_LOOPS_OR_VALUE_SHAPED = {
    "Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "SequenceMap", "Unique",
}  # fmt: skip
# The ops whose cost can be any amount when these operands are not constant.
_SIZING_OPERANDS = {
    "ConstantOfShape": slice(None),
    "Range": slice(None),
    **dict.fromkeys(
        ["DFT", "Expand", "OneHot", "Pad", "Resize", "STFT", "Slice", "Tile", "Upsample"],
        slice(1, None),
    ),
}


@attrs.define
class Graph:
    op_types: set[str] = attrs.Factory(set)
    initializers: dict[str, str | None] = attrs.Factory(dict)
    """The main graph's weights, each with its side file if it is in one."""
    side_files: set[str] = attrs.Factory(set)
    """Those of all other tensors."""
    unranked: set[str] = attrs.Factory(set)
    """The inputs and outputs that declare no shape. The runtime reports them as scalars."""
    predictable: bool = True


def _damaged(detail: str) -> LoadError:
    return LoadError(f"the .onnx file is truncated or damaged: {detail}")


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for length, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * length)
        if byte < 0x80:
            return value, position + length + 1
    raise _damaged("a number has no end")


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The strings and nested messages in a message, with their field numbers."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        match tag & 7:
            case 0:
                _, position = _varint(message, position)
            case 1:
                position += 8
            case 5:
                position += 4
            case 2:
                size, start = _varint(message, position)
                position = start + size
                if position > len(message):
                    raise _damaged(f"a field of {size} bytes has only {len(message) - start}")
                yield tag >> 3, message[start:position]
            case _:
                raise _damaged("it is not a protobuf message")


def _find(message: memoryview, *path: int) -> list[memoryview]:
    found = [message]
    for wanted in path:
        found = [value for item in found for number, value in _fields(item) if number == wanted]
    return found


def _texts(message: memoryview, *path: int) -> list[str]:
    return [str(value, "utf-8", "replace") for value in _find(message, *path)]


class _Model:
    GRAPH, FUNCTIONS = 7, 25


class _Function:
    NODE = 7


class _Graph:
    NODE, INITIALIZER, INPUT, OUTPUT = 1, 5, 11, 12


class _Node:
    INPUT, OUTPUT, OP_TYPE, ATTRIBUTE, DOMAIN = 1, 2, 4, 5, 7


class _Attribute:
    TENSOR, GRAPH, TENSORS, GRAPHS = 5, 6, 10, 11


class _Tensor:
    NAME, EXTERNAL_DATA = 8, 13


class _Value:
    NAME = 1
    SHAPE = (2, 1, 2)


def read_graph(content: bytes) -> Graph:
    model = memoryview(content)
    graph = Graph()
    mains = _find(model, _Model.GRAPH)
    if not mains:
        raise _damaged("it has no graph")
    for main in mains:
        _visit_graph(main, graph, depth=0)
        for value in _find(main, _Graph.INPUT) + _find(main, _Graph.OUTPUT):
            if not _find(value, *_Value.SHAPE):
                graph.unranked.update(_texts(value, _Value.NAME))
    for node in _find(model, _Model.FUNCTIONS, _Function.NODE):
        _visit_node(node, graph, set(), depth=0)
    return graph


def _visit_graph(message: memoryview, graph: Graph, depth: int) -> None:
    if depth > _MAX_NESTING:
        raise _damaged(f"its graphs nest more than {_MAX_NESTING} deep")
    constants = {"", *_texts(message, _Graph.INITIALIZER, _Tensor.NAME)}
    for tensor in _find(message, _Graph.INITIALIZER):
        files = _side_files(tensor)
        if depth:
            graph.side_files.update(files)
        else:
            graph.initializers["".join(_texts(tensor, _Tensor.NAME))] = next(iter(files), None)
    for node in _find(message, _Graph.NODE):
        _visit_node(node, graph, constants, depth)


def _visit_node(node: memoryview, graph: Graph, constants: set[str], depth: int) -> None:
    parts: dict[int, list[memoryview]] = {}
    for number, value in _fields(node):
        parts.setdefault(number, []).append(value)

    def texts(field: int) -> list[str]:
        return [str(value, "utf-8", "replace") for value in parts.get(field, ())]

    op_type = "".join(texts(_Node.OP_TYPE))
    graph.op_types.add(op_type)
    if op_type == "Constant":
        constants.update(texts(_Node.OUTPUT))
    if (
        op_type in _LOOPS_OR_VALUE_SHAPED
        or "".join(texts(_Node.DOMAIN)) not in ("", "ai.onnx", "ai.onnx.ml")
        or not constants.issuperset(texts(_Node.INPUT)[_SIZING_OPERANDS.get(op_type, slice(0))])
    ):
        graph.predictable = False
    for attribute in parts.get(_Node.ATTRIBUTE, ()):
        for number, value in _fields(attribute):
            if number in (_Attribute.GRAPH, _Attribute.GRAPHS):
                _visit_graph(value, graph, depth + 1)
            elif number in (_Attribute.TENSOR, _Attribute.TENSORS):
                graph.side_files.update(_side_files(value))


def _side_files(tensor: memoryview) -> list[str]:
    key, value = 1, 2
    pairs = _find(tensor, _Tensor.EXTERNAL_DATA)
    return [
        file for pair in pairs if _texts(pair, key) == ["location"] for file in _texts(pair, value)
    ]
