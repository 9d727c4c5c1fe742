"""Editing a model, in memory, into one that LiteRT's C API runs rightly and can interrupt.

Barriers. LiteRT polls for cancellation between nodes, and XNNPACK fuses a whole model into one.
An op that XNNPACK does not take, and that touches no real tensor, splits it there.

Copies. LiteRT reports success but leaves the caller's memory unwritten for an output that is also
an input, is listed twice, or is shaped by values. A CAST to the same type after each cures that.

Names. LiteRT finds tensors by name, which a file need not give or keep distinct. So every entry
point gets a signature whose names are positions.
"""

import struct
from typing import Any

import attrs
import numpy as np

from ..._errors import LoadError
from ..._tensors import memory
from ..._tensors.specs import STRING, Array
from . import analysis
from .flatbuffer import Node, Numbers, Scalar, build_prefix
from .graph import Entry, Graph, Subgraph
from .schema import (
    BOOL,
    ELEMENT_TYPES,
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


@attrs.frozen(eq=False)
class Patched:
    content: Array
    origins: list[list[int | None]]
    """By subgraph and operator, its index in the user's graph, or `None` for one of ours."""


def patch(content: bytes, graph: Graph, *, barriers: bool) -> Patched:
    if max(graph.table.fields(), default=0) > ModelField.LAST_KNOWN:
        raise LoadError("the file has fields from a newer .tflite schema")
    entries = {entry.subgraph: entry for entry in graph.entries}
    if len(entries) < len(graph.entries):
        raise LoadError("several of its signatures share one subgraph")

    codes: list[Any] = graph.table.tables(ModelField.OPERATOR_CODES)
    buffers: list[Any] = graph.table.tables(ModelField.BUFFERS) or [{}]
    editors = [_Editor(subgraph, len(codes), len(buffers)) for subgraph in graph.subgraphs]
    signatures = [editors[entry.subgraph].expose(entry) for entry in graph.entries]
    if barriers:
        for editor in editors:
            editor.add_barriers()
    root: dict[int, Any] = {
        field: graph.table.reference(field)
        for field in graph.table.fields()
        if field != ModelField.VERSION
    }
    root |= {
        ModelField.VERSION: Scalar(graph.table.scalar(ModelField.VERSION, "I"), "Uint32"),
        ModelField.OPERATOR_CODES: [*codes, _code("LOGICAL_NOT"), _code("CAST")],
        ModelField.BUFFERS: [*buffers, {BufferField.DATA: b"\0"}],
        ModelField.SUBGRAPHS: [editor.table() for editor in editors],
        ModelField.SIGNATURES: signatures,
    }
    prefix = build_prefix(root, b"TFL3")

    patched = memory.aligned((len(prefix) + len(content),), np.dtype(np.uint8))
    patched[: len(prefix)] = np.frombuffer(prefix, np.uint8)
    patched[len(prefix) :] = np.frombuffer(content, np.uint8)
    for position in graph.absolute_offsets:
        (offset,) = struct.unpack_from("<Q", content, position)
        struct.pack_into("<Q", patched.data, len(prefix) + position, len(prefix) + offset)
    return Patched(patched, [editor.origins for editor in editors])


def _code(name: str) -> Node:
    code = OP_NAMES.index(name)
    return {CodeField.SHORT_CODE: Scalar(code, "Int8"), CodeField.CODE: Scalar(code)}


def _barrier_positions(subgraph: Subgraph) -> list[int]:
    """The operators to put a barrier before."""
    costs = [analysis.estimated_cost(op, subgraph, _DYNAMIC_LENGTH) for op in subgraph.operators]
    stretch = _STRETCH
    if any(None in subgraph.tensors[index].declared_shape for index in subgraph.inputs):
        stretch = min(stretch, sum(costs) // _DYNAMIC_PARTS)
    names = [op.name for op in subgraph.operators]
    positions = []
    spent = 0
    for position, cost in enumerate(costs):
        if (
            spent
            and cost
            and spent + cost > stretch
            and not _fuse(names[position - 1 : position + 1])
        ):
            positions.append(position)
            spent = 0
        spent += cost
    return positions


def _fuse(pair: list[str]) -> bool:
    """Whether XNNPACK may run two neighbouring ops as one, which a barrier would prevent."""
    first, second = pair
    return first != second and (first == "PAD" or second.startswith("RELU"))


class _Editor:
    def __init__(self, subgraph: Subgraph, first_new_code: int, new_buffer: int) -> None:
        self._subgraph = subgraph
        self._barrier_code, self._cast_code = first_new_code, first_new_code + 1
        self._false_buffer = new_buffer
        self._tensors: list[Node] = [tensor.table for tensor in subgraph.tensors]
        self._operators: list[Node] = [op.table for op in subgraph.operators]
        self.origins: list[int | None] = list(range(len(self._operators)))
        self._inputs = list(subgraph.inputs)
        self._outputs = list(subgraph.outputs)

    def expose(self, entry: Entry) -> Node:
        """List the subgraph's inputs and outputs in the entry's order, and return its signature."""
        if sorted(entry.inputs) != sorted(self._inputs):
            raise LoadError(f"signature {entry.signature.key!r} leaves out inputs of its subgraph")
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
        dtype = ELEMENT_TYPES[tensor.type]
        if dtype == STRING and index not in self._outputs:  # LiteRT copies strings out itself.
            return index
        if dtype == STRING or dtype in _CANNOT_BE_CAST:
            raise LoadError(f"LiteRT would leave one of its {dtype} outputs unwritten")
        kept = (TensorField.SHAPE, TensorField.QUANTIZATION, TensorField.SHAPE_SIGNATURE)
        fields: dict[int, Any] = {field: tensor.table.reference(field) for field in kept}
        copy = self._add_tensor(fields, tensor.type)
        self._operators.append(_operator(self._cast_code, index, copy))
        self.origins.append(None)
        return copy

    def add_barriers(self) -> None:
        one: dict[int, Any] = {TensorField.SHAPE: Numbers([1])}
        if positions := _barrier_positions(self._subgraph):
            false = self._add_tensor(one | {TensorField.BUFFER: Scalar(self._false_buffer)}, BOOL)
            for position in reversed(positions):
                barrier = _operator(self._barrier_code, false, self._add_tensor(one, BOOL))
                self._operators.insert(position, barrier)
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
            SubgraphField.OPERATORS: self._operators,
            SubgraphField.NAME: self._subgraph.table.reference(SubgraphField.NAME),
        }


def _operator(code: int, source: int, target: int) -> Node:
    return {
        OperatorField.CODE: Scalar(code),
        OperatorField.INPUTS: Numbers([source]),
        OperatorField.OUTPUTS: Numbers([target]),
    }
