"""A .tflite file's structure, read from the file because no runtime tells all of it."""

from collections.abc import Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from ..._errors import LoadError
from ..._tensors.specs import DEFAULT_SIGNATURE, Quantization, Shape, Signature, TensorSpec
from ..._tensors.types import element_type, kind_of
from .flatbuffer import Reader, Table, damaged
from .schema import (
    ELEMENT_TYPES,
    OP_NAMES,
    BufferField,
    CodeField,
    ModelField,
    OperatorField,
    QuantizationField,
    SignatureField,
    SubgraphField,
    TensorField,
    TensorMapField,
)

T = TypeVar("T")


@attrs.frozen(eq=False)
class Tensor:
    table: Table
    type: int
    shape: Shape
    """As the runtime starts out, with dynamic axes of length 1."""
    declared_shape: tuple[int | None, ...]
    is_constant: bool
    is_variable: bool

    @property
    def buffer(self) -> int:
        return self.table.scalar(TensorField.BUFFER, "I")

    @property
    def quantization(self) -> Quantization | None:
        table = self.table.table(TensorField.QUANTIZATION)
        if table is None or not any(scales := table.numbers(QuantizationField.SCALE, "f")):
            return None
        zero_points = table.numbers(QuantizationField.ZERO_POINT, "q") or (0,)
        if len(scales) == 1:
            return Quantization(scales[0], zero_points[0])
        return Quantization(scales, zero_points, table.scalar(QuantizationField.AXIS, "i"))

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.type not in ELEMENT_TYPES:
            name = self.table.text(TensorField.NAME)
            raise LoadError(f"tensor {name!r} has element type {self.type}, which no array holds")
        return element_type(ELEMENT_TYPES[self.type])


@attrs.frozen(eq=False)
class Operator:
    table: Table
    name: str
    is_custom: bool
    inputs: tuple[int, ...]
    """An optional input that is absent is -1."""
    outputs: tuple[int, ...]


@attrs.frozen(eq=False)
class Subgraph:
    table: Table
    tensors: list[Tensor]
    operators: list[Operator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@attrs.frozen(eq=False)
class Entry:
    """A signature, and the tensors behind its names."""

    signature: Signature
    subgraph: int
    inputs: list[int]
    outputs: list[int]


@attrs.frozen(eq=False)
class Graph:
    table: Table
    subgraphs: list[Subgraph]
    entries: list[Entry]
    absolute_offsets: list[int]
    """Where the file holds a 64-bit position counted from its own start."""

    @property
    def op_count(self) -> int:
        return sum(len(subgraph.operators) for subgraph in self.subgraphs)


def read_graph(content: bytes) -> Graph:
    reader = Reader(content)
    model = reader.root()
    absolute_offsets = []

    def stored_outside(table: Table, offset_field: int, size_field: int) -> bool:
        offset = table.scalar(offset_field, "Q")
        if offset > 1:  # The converter writes 1 as a placeholder.
            reader.require(offset, table.scalar(size_field, "Q"))
            absolute_offsets.append(table.locate(offset_field) or 0)
        return offset > 1

    filled = [
        stored_outside(table, BufferField.OFFSET, BufferField.SIZE)
        or table.span(BufferField.DATA)[1] > 0
        for table in model.tables(ModelField.BUFFERS)
    ]
    codes = [_code(table) for table in model.tables(ModelField.OPERATOR_CODES)]
    subgraphs = [_subgraph(table, codes, filled) for table in model.tables(ModelField.SUBGRAPHS)]
    for subgraph in subgraphs:
        for op in subgraph.operators:
            stored_outside(
                op.table, OperatorField.LARGE_OPTIONS_OFFSET, OperatorField.LARGE_OPTIONS_SIZE
            )
    named = model.tables(ModelField.SIGNATURES)
    entries = [_named_entry(index, table, subgraphs) for index, table in enumerate(named)]
    entries = entries or [_default_entry(_item(subgraphs, 0, "subgraph"))]
    return Graph(model, subgraphs, entries, absolute_offsets)


def custom_op_names(content: bytes) -> set[str]:
    """Without reading the rest of the file."""
    codes = map(_code, Reader(content).root().tables(ModelField.OPERATOR_CODES))
    return {name for name, is_custom in codes if is_custom}


def _item(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise damaged(f"it refers to {what} {index}, and has {len(items)}")
    return items[index]


def _code(table: Table) -> tuple[str, bool]:
    code = max(table.scalar(CodeField.SHORT_CODE, "b"), table.scalar(CodeField.CODE, "i"))
    name = OP_NAMES[code] if 0 <= code < len(OP_NAMES) else f"BUILTIN_{code}"
    return (table.text(CodeField.CUSTOM_NAME), True) if name == "CUSTOM" else (name, False)


def _subgraph(table: Table, codes: list[tuple[str, bool]], filled: list[bool]) -> Subgraph:
    tensors = [_tensor(item, filled) for item in table.tables(SubgraphField.TENSORS)]

    def indices(holder: Table, field: int, optional: bool = False) -> tuple[int, ...]:
        found = holder.numbers(field, "i")
        for index in found:
            if not (optional and index == -1):
                _item(tensors, index, "tensor")
        return found

    operators = [
        Operator(
            item,
            *_item(codes, item.scalar(OperatorField.CODE, "I"), "operator code"),
            indices(item, OperatorField.INPUTS, optional=True),
            indices(item, OperatorField.OUTPUTS, optional=True),
        )
        for item in table.tables(SubgraphField.OPERATORS)
    ]
    inputs, outputs = indices(table, SubgraphField.INPUTS), indices(table, SubgraphField.OUTPUTS)
    return Subgraph(table, tensors, operators, inputs, outputs)


def _tensor(table: Table, filled: list[bool]) -> Tensor:
    shape = table.numbers(TensorField.SHAPE, "i")
    declared = table.numbers(TensorField.SHAPE_SIGNATURE, "i") or shape
    buffer = table.scalar(TensorField.BUFFER, "I")
    return Tensor(
        table,
        table.scalar(TensorField.TYPE, "b"),
        shape,
        tuple(size if size >= 0 else None for size in declared),
        is_constant=bool(
            (buffer and _item(filled, buffer, "buffer"))
            or table.scalar(TensorField.EXTERNAL_BUFFER, "I")
        ),
        is_variable=bool(table.scalar(TensorField.IS_VARIABLE, "B")),
    )


def _named_entry(index: int, table: Table, subgraphs: list[Subgraph]) -> Entry:
    number = table.scalar(SignatureField.SUBGRAPH, "I")
    inputs, outputs = (
        [
            (item.text(TensorMapField.NAME), item.scalar(TensorMapField.TENSOR, "I"))
            for item in table.tables(field)
        ]
        for field in (SignatureField.INPUTS, SignatureField.OUTPUTS)
    )
    subgraph = _item(subgraphs, number, "subgraph")
    return _entry(table.text(SignatureField.KEY), index, number, subgraph, inputs, outputs)


def _default_entry(subgraph: Subgraph) -> Entry:
    inputs, outputs = (
        [(subgraph.tensors[index].table.text(TensorField.NAME), index) for index in indices]
        for indices in (subgraph.inputs, subgraph.outputs)
    )
    return _entry(DEFAULT_SIGNATURE, 0, 0, subgraph, inputs, outputs)


def _entry(
    key: str,
    index: int,
    number: int,
    subgraph: Subgraph,
    inputs: list[tuple[str, int]],
    outputs: list[tuple[str, int]],
) -> Entry:
    if not {index for _, index in outputs} <= set(subgraph.outputs):
        raise damaged(f"signature {key!r} has outputs that its subgraph lacks")
    signature = Signature(
        key, index, _specs(inputs, subgraph, "input"), _specs(outputs, subgraph, "output")
    )
    return Entry(signature, number, [i for _, i in inputs], [i for _, i in outputs])


def _specs(named: list[tuple[str, int]], subgraph: Subgraph, role: str) -> list[TensorSpec]:
    specs: dict[str, TensorSpec] = {}
    for position, (name, index) in enumerate(named):
        if not name or name in specs:
            name = f"{role}_{position}"
        while name in specs:
            name += "_"
        tensor = _item(subgraph.tensors, index, "tensor")
        dtype = tensor.dtype
        quantization = tensor.quantization if kind_of(dtype) == "i" else None
        shape = None if _lacks_a_rank(tensor, subgraph) else tensor.declared_shape
        specs[name] = TensorSpec(name, dtype, shape, quantization)
    return list(specs.values())


def _lacks_a_rank(tensor: Tensor, subgraph: Subgraph) -> bool:
    """It looks like a scalar but for a flag, which older files do not have at all."""
    if tensor.declared_shape or tensor.table.scalar(TensorField.HAS_RANK, "B"):
        return False
    return any(other.table.scalar(TensorField.HAS_RANK, "B") for other in subgraph.tensors)
