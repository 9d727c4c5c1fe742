"""Keeping an actor's program loaded while it is wanted: through crashes, hangs and evictions."""

import functools
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from .._backends.protocol import Instance, Program
from .._errors import AsyncEdgeError, LoadError, WorkerCrashed
from .._loop import Waiter
from .._monitor import monitor
from .._profiling.events import Health, HealthEvent
from .alarms import Alarm
from .budget import Budget
from .call import Call, waits_for
from .loading import Loaded
from .opening import Interrupter
from .statistics import BLOCKED

if TYPE_CHECKING:
    from .actor import Actor

# After this many crashes with no good run between them, a model is marked failed.
MAX_CRASHES = 5
FIRST_BACKOFF_SECONDS = 0.05
# A worker has at least this long to load its model again, however short its runs' watchdog is.
LOADING_SECONDS = 300.0


class Supervisor:
    """While the program is away its requests are parked, so they hold up no other model.

    Call its methods inside the monitor.
    """

    def __init__(self, actor: "Actor", loaded: Loaded, budget: Budget) -> None:
        self.is_serving = True
        self.is_leaving = False
        """Its memory is on its way to being freed."""
        self.used_at = monotonic()
        self.crashes_in_a_row = 0
        self.hung_jobs = 0
        self.interrupter = Interrupter()
        self._actor = actor
        self._budget = budget
        self._opener = loaded.opener
        self._charge = loaded.charge
        self._charge.supervisor = self
        self._away: Health = "unloaded"
        self._failure: WorkerCrashed | None = None
        self._is_changing = False
        self._may_reopen_at = 0.0
        self._idle_alarm: Alarm | None = None
        self._askers: list[Waiter] = []
        self._parked: dict[Call, None] = {}
        self._adopt(loaded.program)

    @property
    def health(self) -> Health:
        if self._failure:
            return "failed"
        if not self.is_serving:
            return self._away
        return "unhealthy" if self.hung_jobs else "healthy"

    def announce(self, detail: str | None = None) -> None:
        if listeners := self._actor.listeners:
            event = HealthEvent(self.health, monotonic(), self._actor.name, detail)
            for listener in listeners:
                listener.publish(event)

    def park(self, call: Call) -> AsyncEdgeError | None:
        """Keep a request until the program is back, or say why it never will be."""
        if not self._failure:
            self._parked[call] = None
            self.want()
        return self._failure

    def when_settled(self, waiter: Waiter) -> None:
        """Wake it once the program is there, or an attempt to load it is over."""
        self.want()
        self._askers.append(waiter)
        self._wake_askers()

    def _wake_askers(self) -> None:
        while self._askers and (self.is_serving or self._actor.closed or not self._is_changing):
            self._askers.pop().wake()

    def forget(self, call: Call) -> None:
        self._parked.pop(call, None)

    def is_idle(self) -> bool:
        actor = self._actor
        return self.is_serving and not (actor.closed or actor.is_in_use())

    def can_make_room_for(self, identity: object) -> bool:
        """If it is idle, or can do nothing until that model has run."""
        actor = self._actor
        if not self.is_serving or actor.closed or actor.is_in_use(blocked_too=False):
            return False
        return not actor.calls or (
            actor is actor.identity.actor and waits_for(actor.calls, identity)
        )

    def note_quiet(self) -> None:
        """The actor has no request, job or sequence left."""
        self.used_at = monotonic()
        self._budget.note_idle()
        if self._actor.identity.recipe.idle_timeout is not None and not self._idle_alarm:
            self._check_idleness()

    def _check_idleness(self) -> None:
        self._idle_alarm = None
        due = self.used_at + (self._actor.identity.recipe.idle_timeout or 0)
        if self.is_idle() and due <= monotonic():
            self.evict()
        elif self.is_idle():
            self._idle_alarm = self._actor.dispatcher.alarms.set(due, self._check_idleness)

    def evict(self) -> None:
        self.is_leaving = True
        self._lose_program("unloaded", None)

    def note_crash(self, program: Program, error: WorkerCrashed) -> None:
        """Several threads may see one death. Only the first report counts."""
        actor = self._actor
        if actor.closed or program is not actor.replicas.program:
            return
        self._count_crash(error)
        if program.is_alive():  # It hung on a thread, or Ray is replacing one of its replicas.
            self.announce(str(error))
            return
        for seat in actor.replicas.seats:
            seat.is_lost |= seat.runs > 0
        self._lose_program("restarting", str(error))

    def note_return(self) -> None:
        """Of a run that counted as hung. A model whose threads all came back was only slow."""
        self.hung_jobs -= 1
        if not (self.hung_jobs or self._actor.traits.is_remote or self._actor.closed):
            self._failure, self.crashes_in_a_row, self.is_serving = None, 0, True
            self._actor.refresh_shortcut()
            self.announce("the run that hung has ended")

    def _count_crash(self, error: AsyncEdgeError) -> None:
        self._actor.tally.crashes += 1
        self._actor.errors.add(str(error))
        self.crashes_in_a_row += 1
        self._may_reopen_at = monotonic() + FIRST_BACKOFF_SECONDS * 4 ** (self.crashes_in_a_row - 1)
        if self.crashes_in_a_row >= MAX_CRASHES:
            self._failure = WorkerCrashed(
                f"model {self._actor.name!r} has failed {MAX_CRASHES} times in a row, and serves "
                f"again only after a reload; the last time, {error}"
            )
            self.is_serving = False
            self._actor.refresh_shortcut()
            self._actor.dispatcher.recall(self._actor)
            self._fail_parked(self._failure)

    def _lose_program(self, health: Health, detail: str | None) -> None:
        actor = self._actor
        self.is_serving, self._away = False, health
        actor.op_profiles.flush()
        close = actor.replicas.detach()
        actor.refresh_shortcut()
        self._change("unload", functools.partial(self._unload, close))
        actor.dispatcher.recall(actor)
        self.announce(detail)

    def _change(self, name: str, action: Callable[[], tuple[Program, Instance] | None]) -> None:
        """One unloading or loading at a time, on a thread of its own."""

        def change() -> None:
            opened = None
            try:
                opened = action()
            finally:
                with monitor:  # In one visit, as the new program may crash as soon as it serves.
                    self._is_changing = False
                    if opened:
                        self._resume(*opened)
                    if (
                        self._parked
                        or self._away == "restarting"
                        or (self._askers and name == "unload")
                    ):
                        self.want()
                    self._wake_askers()
                    self._actor.count_job(-1)

        self._is_changing = True
        self._actor.count_job(+1)
        self._actor.chores.start(name, change)

    def _unload(self, close: Callable[[], None]) -> None:
        close()
        with monitor:
            self.is_leaving = False
            self._budget.release(self._charge)

    def want(self) -> None:
        if self.is_serving or self._is_changing or self._failure or self._actor.closed:
            return
        if monotonic() < self._may_reopen_at:
            self._is_changing = True
            self._actor.dispatcher.alarms.set(self._may_reopen_at, self._end_backoff)
        else:
            self._change("load", self._reopen)

    def _end_backoff(self) -> None:
        self._is_changing = False
        self.want()
        self._wake_askers()

    def _reopen(self) -> tuple[Program, Instance] | None:
        has_room = False
        try:
            self._budget.make_room(self._charge, self._charge.size, self.interrupter)
            has_room = True
            return None if self.interrupter.is_set else self._open_in_time()
        except Exception as cause:
            error = LoadError(f"cannot load model {self._actor.name!r} again: {cause}")
            with monitor:
                self._budget.release(self._charge)
                was_restarting = self._away == "restarting" and not self._actor.closed
                if was_restarting and has_room:
                    self._count_crash(error)
                else:
                    self._away = "unloaded"
                    self._fail_parked(error)
                if was_restarting:
                    self.announce(str(error))
            return None

    def _open_in_time(self) -> tuple[Program, Instance]:
        """What hung a run, such as a wedged driver, may hang the next worker's start too."""
        attempt, alarms = Interrupter(), self._actor.dispatcher.alarms
        patience = max(self._actor.identity.recipe.watchdog, LOADING_SECONDS)
        with monitor:
            alarm = alarms.set(monotonic() + patience, attempt.set)
        try:
            with self.interrupter.killing_with(attempt.set):
                return self._opener.open(attempt)[:2]
        finally:
            with monitor:
                alarms.cancel(alarm)

    def _resume(self, program: Program, first: Instance) -> None:
        actor = self._actor
        program.annotations = actor.annotations
        actor.replicas.attach(program, first)
        self.is_serving, self._away = True, "unloaded"
        actor.refresh_shortcut()
        self.announce()
        parked, self._parked = self._parked, {}
        for call in parked:
            if call.state == BLOCKED:
                actor.dispatcher.enqueue(call)
        self._adopt(program)

    def _adopt(self, program: Program) -> None:
        def on_death(error: WorkerCrashed) -> None:
            with monitor:
                self.note_crash(program, error)

        program.on_death = on_death

    def _fail_parked(self, error: AsyncEdgeError) -> None:
        for call in list(self._parked):
            self._actor.dispatcher.cancel(call, error)

    def stop(self) -> None:
        self.is_leaving = True
        self.interrupter.set()
        if self._idle_alarm:
            self._actor.dispatcher.alarms.cancel(self._idle_alarm)
        self._wake_askers()

    def close(self) -> None:
        self._budget.release(self._charge)
