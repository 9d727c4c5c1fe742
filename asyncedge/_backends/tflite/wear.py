"""Runs that leave the runtime's kernels unfit for others, until the model is compiled again."""

import operator
from collections.abc import Callable, Sequence

import attrs

from ..._tensors.specs import Array, Shape
from .graph import Graph
from .schema import ELEMENT_TYPES

Renew = Callable[[], None]


@attrs.define
class Wear:
    """One instance's. Most models have no need of it."""

    _has_control_flow: bool
    """After a failure or an empty tensor, these kernels keep stale shapes."""
    _has_narrow_sums: bool
    """XNNPACK may plan too little room for them once one axis has grown while another shrank."""
    _has_hidden_state: bool
    """It is worth some risk, since compiling again would lose it."""
    _is_spoiled: bool = attrs.field(default=False, init=False)
    _latest: object = attrs.field(default=None, init=False)
    _largest: dict[int, list[int]] = attrs.field(factory=dict, init=False)
    _with_axes: set[tuple[int, int]] = attrs.field(factory=set, init=False)
    """The inputs that have had any. LiteRT cannot make one of unknown rank a scalar again."""

    @classmethod
    def of(cls, graph: Graph, has_hidden_state: bool) -> "Wear | None":
        ops = [(op, sub.tensors) for sub in graph.subgraphs for op in sub.operators]
        has_control_flow = any(op.name in ("IF", "WHILE") for op, _ in ops)
        has_narrow_sums = not has_hidden_state and any(
            ELEMENT_TYPES.get(tensors[index].type) in ("float16", "int8", "uint8")
            for op, tensors in ops
            if op.name in ("MEAN", "SUM")
            for index in op.outputs
        )
        inputs = [spec for entry in graph.entries for spec in entry.signature.inputs.values()]
        if has_control_flow or has_narrow_sums or any(spec.shape is None for spec in inputs):
            return cls(has_control_flow, has_narrow_sums, has_hidden_state)
        return None

    def forget(self) -> None:
        self._is_spoiled, self._latest, self._largest, self._with_axes = False, None, {}, set()

    def prepare_for(self, signature: int, shapes: Sequence[Shape], renew: Renew) -> None:
        if (signature, shapes) == self._latest and not self._is_spoiled:
            return
        sizes = [size for shape in shapes for size in shape]
        largest = self._largest.get(signature, sizes)
        grows, shrinks = (any(map(order, sizes, largest)) for order in (operator.gt, operator.lt))
        with_axes = {(signature, position) for position, shape in enumerate(shapes) if shape}
        loses_axes = any(key[0] == signature for key in self._with_axes - with_axes)
        if self._is_spoiled or loses_axes or (self._has_narrow_sums and grows and shrinks):
            renew()
        self._latest = (signature, shapes)
        self._with_axes |= with_axes
        if grows or signature not in self._largest:
            self._largest[signature] = sizes

    def begin_run(self, signature: int, inputs: Sequence[Array], renew: Renew) -> None:
        self.prepare_for(signature, [array.shape for array in inputs], renew)
        self._is_spoiled = self._has_control_flow

    def end_run_well(self, inputs: Sequence[Array]) -> None:
        self._is_spoiled &= not self._has_hidden_state and any(not array.size for array in inputs)
