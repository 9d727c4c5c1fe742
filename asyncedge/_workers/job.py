"""One native run, for one request or a batch of them."""

import functools
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import cast

from .. import _platform
from .._errors import AsyncEdgeError, InferenceError, InputError
from .._monitor import monitor
from .._scheduling.scheduler import Grant
from .._tensors.binding import Result
from .._tensors.specs import Array
from .call import Call
from .yielding import YieldingThread


class Job:
    __slots__ = (
        "actor", "calls", "error", "grant", "replica", "results", "seconds", "starved", "stopped",
        "wanted_by", "yields",
    )  # fmt: skip

    def __init__(self, grant: Grant) -> None:
        """Inside the monitor."""
        self.grant = grant
        self.calls = cast(list[Call], grant.tickets)
        self.actor = self.calls[0].actor
        self.yields = grant.yields and _platform.CAN_LOWER_THREADS
        self.replica = self.actor.borrow(grant.width, self.yields)
        self.wanted_by = len(self.calls)
        self.stopped = False
        self.starved = False
        self.seconds = 0.0
        self.results: list[Result] = []
        self.error: AsyncEdgeError | None = None

    def stop(self) -> None:
        """Inside the monitor, which keeps this from hitting the instance's next run."""
        self.stopped = True
        if self.replica:
            self.replica.instance.stop()

    def perform(self, twin: YieldingThread | None) -> None:
        """On a worker's thread, outside the monitor."""
        try:
            if self.replica is None:
                replica = self.actor.new_replica(self.grant.width, self.yields)
                with monitor:
                    self.replica = replica
            if not self.stopped:
                self._perform(twin)
        except (InferenceError, InputError) as error:
            self.error = type(error)(*error.args)  # Its traceback would keep the inputs alive.
        except Exception as error:  # Such as running out of memory. The worker must live on.
            self.error = InferenceError(f"{type(error).__name__}: {error}")
            self.error.__cause__ = error

    def _perform(self, twin: YieldingThread | None) -> None:
        calls = self.calls
        first = calls[0]
        binder, merger = first.route.binder, first.route.merger
        inputs = [
            binder.arrays(call.inputs) if call.reads else cast(list[Array], call.inputs)
            for call in calls
        ]
        if merger is None or len(calls) == 1:
            outputs = self._run(inputs[0], binder.targets(first.out) if first.out else None, twin)
            self.results = [binder.result(outputs, first.out)]
            return
        extents = [(call.workload.rows, call.workload.length) for call in calls]
        outputs = self._run(merger.merge(inputs, extents), None, twin)
        self.results = [
            binder.result(part, call.out)
            for part, call in zip(merger.split(outputs, extents), calls, strict=True)
        ]

    def _run(
        self,
        inputs: Sequence[Array],
        out: Mapping[str, Array] | None,
        twin: YieldingThread | None,
    ) -> list[Array]:
        assert self.replica is not None
        instance = self.replica.fresh_instance()
        signature = self.calls[0].route.signature
        start = monotonic()
        try:
            if twin is None:
                return instance.run(signature, inputs, out, self.grant.priority)
            run = functools.partial(instance.run, signature, inputs, out, self.grant.priority)
            return twin.call(run, self._starve)
        finally:
            self.seconds = monotonic() - start

    def _starve(self) -> None:
        with monitor:
            self.starved = True
            self.stop()
