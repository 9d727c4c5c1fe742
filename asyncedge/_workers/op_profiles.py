"""Getting op timings out of an actor's profiled replicas, and freeing them when nobody listens."""

import functools
import itertools
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from .._errors import AsyncEdgeError
from .._monitor import monitor
from .._profiling.channel import Subscription
from .._profiling.events import OpEvent
from .replicas import Replica

if TYPE_CHECKING:
    from .actor import Actor

# A window of runs is read after this many seconds, or ops, since parsing it holds the GIL.
_WINDOW_SECONDS = 0.4
_WINDOW_OPS = 3000


class ProfiledRun(NamedTuple):
    listeners: Sequence[Subscription]
    request_ids: tuple[int, ...]
    worker: int
    ended_at: float


class OpProfiles:
    """Call its methods inside the monitor, but for `note` and `publish`."""

    def __init__(self, actor: "Actor") -> None:
        self.listeners: list[Subscription] = []
        self._actor = actor
        self._has_alarm = False

    def note(self, replica: Replica, run: ProfiledRun) -> None:
        replica.profiled_runs.append(run)
        with monitor:
            for listener in run.listeners:
                listener.count_unread(+1)
        if not self._actor.traits.profiles_in_windows:
            self.publish(replica)

    def publish(self, replica: Replica) -> None:
        runs, replica.profiled_runs = replica.profiled_runs, []
        name = self._actor.name
        try:
            for run, timings in zip(runs, replica.instance.take_ops(), strict=False):
                events = [OpEvent(*timing, name, run.request_ids, run.worker) for timing in timings]
                with monitor:
                    for listener, event in itertools.product(run.listeners, events):
                        listener.publish(event)
        finally:
            with monitor:
                for run in runs:
                    for listener in run.listeners:
                        listener.count_unread(-1)

    def give_back(self, replica: Replica, has_failed: bool) -> None:
        """In place of `Replicas.give_back`, for a profiled one."""
        actor, runs = self._actor, replica.profiled_runs
        is_due = runs and (
            len(runs) * sum(count for _, count in actor.placement.breakdown) > _WINDOW_OPS
            or monotonic() > runs[0].ended_at + _WINDOW_SECONDS
            or not actor.replicas.has_room_for(replica)
            # A run that never reached the far end would put all later ones out of step.
            or (has_failed and actor.traits.is_remote)
        )
        if is_due or not self.listeners:
            actor.chores.start("profile", lambda: self._harvest(replica))
            return
        actor.replicas.give_back(replica)
        if runs and not self._has_alarm:
            self._has_alarm = True
            actor.dispatcher.alarms.set(runs[0].ended_at + _WINDOW_SECONDS, self._on_alarm)

    def _on_alarm(self) -> None:
        self._has_alarm = False
        self.flush()

    def flush(self) -> None:
        """Publish what the idle replicas hold. With no listener left, close them too."""
        replicas = self._actor.replicas
        for kind in [kind for kind in replicas.idle if kind.profiled]:
            while replicas.idle[kind] and (replica := replicas.borrow(kind)):
                self._actor.chores.start("profile", functools.partial(self._harvest, replica))

    def _harvest(self, replica: Replica) -> None:
        try:
            self.publish(replica)
        except (AsyncEdgeError, OSError) as error:
            self._actor.errors.add(f"op timings were lost: {error}")
        else:
            with monitor:
                if self.listeners:
                    self._actor.replicas.give_back(replica)
                    return
        self._actor.replicas.close_borrowed(replica)
