"""All that an actor keeps about one of its signatures."""

import math
import sys
from collections.abc import Hashable

import attrs
import numpy as np

from .._backends.protocol import Program
from .._batching.merger import Merger
from .._scheduling.estimates import Costs, Workload
from .._tensors.binding import Binder, Operand
from .._tensors.specs import STRING, Shape

_REMEMBERED_SHAPES = 1024


class Route:
    def __init__(self, binder: Binder, program: Program, merger: Merger | None) -> None:
        traits = program.traits
        self.signature = binder.signature
        self.memory = program.memory(self.signature)
        self.latest_shapes = binder.smallest_shapes()
        self.binder = binder
        self.merger = merger
        self.shared_inputs = [
            i for i, axes in enumerate(merger.inputs if merger else ()) if axes.batch is None
        ]
        self._pools: dict[Hashable, object] = {}
        self.costs = Costs(
            predictable=traits.predictable and not traits.hidden_state,
            # A yielding run may starve, and must then be stopped and made again.
            can_yield=traits.stoppable and not (traits.hidden_state or traits.calls_python),
            max_rows=merger.max_rows if merger else 1,
        )
        self.costs.can_widen = not traits.hidden_state  # A sequence keeps to one instance.
        self.costs.can_widen &= not program.own_slots
        takes_text = any(spec.dtype == STRING for spec in self.signature.inputs.values())
        self.costs.may_be_brief &= not (traits.is_remote or takes_text)  # A shape hides its length.
        self._workloads: dict[tuple[Shape, ...], Workload] = {}

    def workload(self, inputs: list[Operand]) -> Workload:
        shapes = self.latest_shapes = tuple([operand.shape for operand in inputs])
        workload = self._workloads.get(shapes)
        if workload is None:
            if len(self._workloads) >= _REMEMBERED_SHAPES:
                self._workloads = {}  # Not emptied in place, as other threads may be reading it.
            size = sum(map(math.prod, shapes))
            if classified := self.merger and self.merger.classify(shapes):
                workload = Workload(self.costs, size, self._pool(classified[0]), *classified[1])
            else:
                workload = Workload(self.costs, size)
            self._workloads[shapes] = workload
        return workload

    def stop_padding(self) -> None:
        """A batch's outputs had shapes that the trials did not foresee, so it was run in vain."""
        assert self.merger is not None
        self.merger = attrs.evolve(self.merger, shortest=sys.maxsize)
        self._workloads = {}

    def _pool(self, key: Hashable) -> object:
        """A stand-in for the key, which is quicker to hash and compare."""
        if len(self._pools) >= _REMEMBERED_SHAPES:
            self._pools = {}
        return self._pools.setdefault(key, object())

    def pool(self, workload: Workload, inputs: list[Operand]) -> object:
        """The workload's pool, narrowed to the requests that agree on the shared inputs."""
        values = [workload.pool]
        for position in self.shared_inputs:
            value = inputs[position]
            if workload.pool is None or not isinstance(value, np.ndarray):
                return None  # A buffer's contents are not known yet.
            values.append(tuple(value.flat) if value.dtype.hasobject else value.tobytes())
        return tuple(values)
