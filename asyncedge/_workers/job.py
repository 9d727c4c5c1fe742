"""One native run, for one request or a batch of them."""

import functools
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import cast

from .. import _platform
from .._errors import AsyncEdgeError, InferenceError, InputError, LoadError
from .._monitor import monitor
from .._scheduling.scheduler import Grant
from .._tensors.binding import Result
from .._tensors.specs import Array
from . import conditions
from .call import Call, results_of
from .replicas import NARROW, Kind, Replica
from .yielding import YieldingThread, cores


class Job:
    __slots__ = (
        "actor",
        "calls",
        "continues",
        "error",
        "grant",
        "kind",
        "replica",
        "results",
        "seat",
        "seconds",
        "starved",
        "stopped",
        "wanted_by",
        "yields",
    )  # fmt: skip

    def __init__(self, grant: Grant) -> None:
        """Inside the monitor."""
        self.grant = grant
        self.calls = cast(list[Call], grant.tickets)
        self.actor = self.calls[0].actor
        self.yields = grant.yields and _platform.CAN_LOWER_THREADS
        self.seat = self.calls[0].seat
        self.continues = bool(self.seat and self.seat.replica)
        self.kind = NARROW if grant.width == 1 else Kind(grant.width, self.yields)
        self.replica = self.actor.replicas.borrow(self.kind, self.seat)
        self.actor.count_job(+1)
        if self.seat:
            self.seat.runs += 1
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
                replica = self._new_replica()
                with monitor:
                    self.replica = replica
            for call in self.calls:
                if call.cancel_when:
                    conditions.check(call)
            if not self.stopped:
                self.results = results_of(self.calls, functools.partial(self._run, twin))
        except (InferenceError, InputError) as error:
            self.error = type(error)(*error.args)  # Its traceback would keep the inputs alive.
        except Exception as error:  # Such as running out of memory. The worker must live on.
            self.error = InferenceError(f"{type(error).__name__}: {error}")
            self.error.__cause__ = error

    def _new_replica(self) -> Replica:
        if self.kind != NARROW:
            try:
                return self.actor.replicas.make(self.kind)
            except (LoadError, OSError):  # More threads are a luxury.
                self.calls[0].workload.costs.can_widen = False
        return self.actor.replicas.make(NARROW)

    def finish(self) -> None:
        """Inside the monitor."""
        if self.replica:
            if self.stopped:
                self.replica.instance.rearm()
            self.actor.replicas.give_back(self.replica, self.seat)
        self.actor.count_job(-1)

    def _run(
        self, twin: YieldingThread | None, inputs: Sequence[Array], out: Mapping[str, Array] | None
    ) -> list[Array]:
        assert self.replica is not None
        instance = self.replica.instance
        if self.replica.has_state and not self.continues:
            instance.reset()
        self.replica.has_state = self.actor.traits.hidden_state
        first = self.calls[0]
        run = functools.partial(
            instance.run, first.route.signature, inputs, out, self.grant.priority, first.options
        )
        start = monotonic()
        try:
            if twin:
                return twin.call(run, self._starve)
            if cores.busy:
                with cores.taking_this_one():
                    return run()
            return run()
        finally:
            self.seconds = monotonic() - start

    def _starve(self) -> None:
        with monitor:
            self.starved = True
            self.stop()
