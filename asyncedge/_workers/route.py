"""All that an actor keeps about one of its signatures."""

import math
from collections.abc import Hashable

from .._backends.protocol import Program
from .._batching.merger import Merger
from .._scheduling.estimates import Costs, Workload
from .._tensors.binding import Binder, Operand
from .._tensors.specs import Shape

_REMEMBERED_SHAPES = 1024


class Route:
    def __init__(self, binder: Binder, program: Program, merger: Merger | None) -> None:
        traits = program.traits
        self.signature = binder.signature
        self.memory = program.memory(self.signature)
        self.latest_shapes = tuple(spec.smallest_shape for spec in self.signature.inputs.values())
        self.binder = binder
        self.merger = merger
        self.shares_inputs = merger is not None and merger.shares_inputs
        self.costs = Costs(
            predictable=traits.predictable and not traits.hidden_state,
            # A yielding run may starve, and must then be stopped and made again.
            can_yield=traits.stoppable and not (traits.hidden_state or traits.calls_python),
            max_rows=merger.max_rows if merger else 1,
        )
        self.costs.can_widen = not traits.hidden_state  # A sequence keeps to one instance.
        self.costs.can_widen &= not program.own_slots
        self.costs.may_be_brief &= not traits.is_remote
        self._workloads: dict[tuple[Shape, ...], Workload] = {}

    def workload(self, inputs: list[Operand]) -> Workload:
        shapes = self.latest_shapes = tuple([operand.shape for operand in inputs])
        workload = self._workloads.get(shapes)
        if workload is None:
            if len(self._workloads) >= _REMEMBERED_SHAPES:
                self._workloads = {}  # Not emptied in place, as other threads may be reading it.
            size = sum(map(math.prod, shapes))
            if classified := self.merger and self.merger.classify(shapes):
                workload = Workload(self.costs, size, classified[0], *classified[1])
            else:
                workload = Workload(self.costs, size)
            self._workloads[shapes] = workload
        return workload

    def pool(self, workload: Workload, inputs: list[Operand]) -> Hashable | None:
        """The workload's pool, narrowed to the requests that agree on the shared inputs."""
        assert self.merger is not None
        values = self.merger.shared_values(inputs)
        return None if workload.pool is None or values is None else (workload.pool, values)
