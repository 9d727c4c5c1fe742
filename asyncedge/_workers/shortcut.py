"""Runs that cost less than a hand-off are made by their callers."""

from time import monotonic
from typing import TYPE_CHECKING, Any

from .._errors import AsyncEdgeError
from .announcing import announce
from .call import Call, results_of
from .statistics import COMPLETED, WAITING, Tally

if TYPE_CHECKING:
    from .dispatcher import Dispatcher
    from .replicas import Replica


class Shortcut:
    """Such a run is over before anyone else can enter the monitor, so it needs no slot.

    A request that it leaves without an outcome goes to the dispatcher as usual. That includes one
    that fails, so that failures are dealt with in one place.
    """

    def __init__(self, idle: "list[Replica]", dispatcher: "Dispatcher", tally: Tally) -> None:
        self.is_open = True
        self._idle = idle
        self._dispatcher = dispatcher
        self._tally = tally
        self._offered: dict[Call, None] = {}

    def offer(self, call: Call) -> bool:
        """Whether its caller should come to `run` after a checkpoint. This takes no lock."""
        if call.reads or call.out or call.options:
            return False
        if call.workload.brief:
            if call.pool is not None:  # The first caller back takes the others into its batch.
                self._offered[call] = None
            return True
        # Several are better off on workers, which use more cores and merge them.
        if call.actor.calls or self._dispatcher.lone_offer:
            return False
        self._dispatcher.lone_offer = call
        return True

    def withdraw(self, call: Call) -> None:
        """Inside the monitor."""
        self._offered.pop(call, None)
        if self._dispatcher.lone_offer is call:
            self._dispatcher.lone_offer = None

    def run(self, call: Call) -> None:
        """Inside the monitor."""
        self.withdraw(call)
        start = monotonic()
        if call.deadline <= start or call.outcome is not None:
            return
        if call.actor.calls and (self._tally.counts[WAITING] or not call.workload.brief):
            return
        if not (self.is_open and self._idle and self._dispatcher.scheduler.lets_pass(call, start)):
            return
        run, route, tally = self._idle[-1].instance.run, call.route, self._tally
        calls = self._batch(call, start) if self._offered else None
        try:
            if calls is None:
                inputs: Any = call.inputs
                outputs = run(route.signature, inputs, None, call.priority)
                call.outcome = route.binder.result(outputs, None)
            else:
                results = results_of(
                    calls,
                    lambda inputs, _: run(route.signature, inputs, None, call.priority),
                )
                for member, result in zip(calls, results, strict=True):
                    member.outcome = result
        except (AsyncEdgeError, MemoryError):
            return
        end = monotonic()
        if not (calls or call.workload.brief):
            call.workload.observe(1, end - start, end)
        call.actor.supervisor.used_at = end
        tally.runs += 1
        tally.busy_seconds += end - start
        for member in calls or (call,):
            tally.counts[COMPLETED] += 1
            tally.note_latency(end - member.made_at)
        if call.actor.listeners:
            for member in calls or (call,):
                announce(member, "queued", member.made_at, None)
                for kind in ("started", "finished"):
                    announce(member, kind, end, (start, len(calls or (call,)), 0))

    def _batch(self, head: Call, now: float) -> list[Call]:
        calls, room = [head], head.workload.costs.max_rows - head.workload.rows
        for call in tuple(self._offered):
            if call.workload.rows > room:
                break
            if call.pool == head.pool and call.priority == head.priority and call.deadline > now:
                del self._offered[call]
                calls.append(call)
                room -= call.workload.rows
        return calls
