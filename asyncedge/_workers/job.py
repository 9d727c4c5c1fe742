"""One native run, for one request or a batch of them."""

import functools
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import cast

from .. import _platform
from .._backends.protocol import Kind
from .._errors import AsyncEdgeError, InferenceError, LoadError, Starved, no_memory
from .._monitor import monitor
from .._profiling.channel import Subscription
from .._scheduling.scheduler import Grant
from .._tensors.binding import Result
from .._tensors.specs import Array
from . import conditions
from .call import Call, results_of
from .op_profiles import ProfiledRun
from .replicas import NARROW, Replica
from .yielding import Twins, cores

# Moving other threads off a core takes about a twentieth of this.
_WORTH_A_CORE = 1e-3


class Job:
    # Most jobs leave these as they are, and a class attribute costs them nothing.
    is_hung = stopped = starved = False
    seconds = displaced_at = displaced_seconds = 0.0
    kind = NARROW
    op_listeners: Sequence[Subscription] = ()
    results: Sequence[Result] = ()
    error: AsyncEdgeError | None = None

    def __init__(self, grant: Grant, worker: int, now: float) -> None:
        """Inside the monitor."""
        self.grant = grant
        self.calls = cast("list[Call]", grant.tickets)
        self.actor = self.calls[0].actor
        self.niceness = grant.niceness * _platform.CAN_LOWER_THREADS
        assert self.actor.replicas.program is not None
        self.program = self.actor.replicas.program
        self.hung_at = now + self.actor.identity.recipe.watchdog
        self.seat = self.calls[0].seat
        self.continues = bool(self.seat and self.seat.replica)
        self.facts = (now, len(self.calls), worker)
        # A sequence's hidden state cannot move to a profiled instance.
        if (listeners := self.actor.op_profiles.listeners) and not self.seat:
            self.op_listeners = [each for each in listeners if each.samples(self.calls[0].route)]
        if grant.width > 1 or self.op_listeners:
            self.kind = Kind(
                grant.width, self.niceness * (grant.width > 1), bool(self.op_listeners)
            )
            if not self.op_listeners:
                self._stay_narrow_unless_prepared()
        self.replica = self.actor.replicas.borrow(self.kind, self.seat)
        self.actor.count_job(+1)
        if self.seat:
            self.seat.runs += 1
        self.wanted_by = len(self.calls)

    def _stay_narrow_unless_prepared(self) -> None:
        """Making an instance with more threads takes far longer than they would save this run."""
        costs, errors = self.calls[0].workload.costs, self.actor.errors

        def give_up(error: Exception) -> None:
            costs.can_widen = False
            errors.add(f"an instance with more threads could not be made: {error}")

        if not self.actor.replicas.idle[self.kind]:
            self.actor.replicas.prepare(self.kind, give_up)
            self.actor.dispatcher.scheduler.narrow(self.grant)
            self.kind = NARROW

    def stop(self) -> None:
        """Inside the monitor, which keeps this from hitting the instance's next run."""
        self.stopped = True
        if self.replica:
            self.replica.instance.stop()

    def perform(self, twins: Twins) -> None:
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
                self.results = results_of(self.calls, functools.partial(self._run, twins))
                if self.replica.instance.ran_asynchronously:
                    for result in self.results:
                        result.natively_async = True
        except AsyncEdgeError as error:
            if isinstance(error, Starved):  # A remote worker stopped it, so tell the scheduler.
                self._starve()
                self.starved = True
            self.error = type(error)(*error.args)  # Its traceback would keep the inputs alive.
        except MemoryError as error:
            self.error = no_memory(error)
        except BaseException as error:  # The worker must live on.
            self.error = InferenceError(f"{type(error).__name__}: {error}")
            self.error.__cause__ = error

    def _new_replica(self) -> Replica:
        if self.kind.profiled:
            try:
                return Replica(self.program.instantiate_as(self.kind), self.kind)
            except (LoadError, OSError) as error:  # Profiling is a luxury.
                self.actor.errors.add(f"an instance to profile could not be made: {error}")
        return Replica(self.program.instantiate_as(NARROW), NARROW)

    def seconds_in_its_slots(self, now: float) -> float:
        """While it is displaced, they count for the run that took them."""
        displaced = self.displaced_seconds + self.grant.preempted * (now - self.displaced_at)
        return max(self.seconds - displaced, 0.0)

    def finish(self) -> None:
        """Inside the monitor."""
        if self.replica and self.stopped:
            self.replica.instance.rearm()
        if self.replica and self.replica.kind.profiled:
            self.actor.op_profiles.give_back(self.replica, has_failed=bool(self.error))
        else:
            self.actor.replicas.give_back(self.replica, self.seat)
        self.actor.count_job(-1)

    def _run(
        self,
        twins: Twins,
        inputs: Sequence[Array],
        out: Mapping[str, Array] | None,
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
            if self.actor.traits.is_remote:
                instance.niceness = self.niceness
                if self.niceness:
                    with monitor:
                        scheduler = self.actor.dispatcher.scheduler
                        instance.patience = scheduler.patience(self.grant, start)
                return run()
            if self.niceness:
                return twins[self.niceness].call(run, self._starve)
            if cores.busy and self.grant.expected > _WORTH_A_CORE:
                with cores.taking_this_one():
                    return run()
            return run()
        finally:
            self.seconds = monotonic() - start
            if self.replica.kind.profiled and self.program.is_alive():
                identifiers = tuple(call.id for call in self.calls)
                profiled = ProfiledRun(self.op_listeners, identifiers, self.facts[2], monotonic())
                self.actor.op_profiles.note(self.replica, profiled)

    def _starve(self) -> None:
        now, scheduler = monotonic(), self.actor.dispatcher.scheduler
        with monitor:
            if scheduler.rescues(self.grant, now - self.facts[0], now):
                self.starved = True
                self.stop()
