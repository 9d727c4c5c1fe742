"""An engine's actors and threads: starting them, and seeing that none is left behind."""

import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic

import anyio
from trio.lowlevel import enable_ki_protection

from .._backends.source import ModelSource
from .._device import CPU
from .._errors import AsyncEdgeError, ClosedError
from .._loop import checkpoint, recover
from .._monitor import monitor
from .._profiling import spans
from .._profiling.channel import Subscription
from .._profiling.events import Health
from .._scheduling.terms import Priority
from . import forking, loading
from .actor import Actor
from .alarms import Alarms
from .budget import Budget, Charge
from .chores import Chore, Chores
from .dispatcher import Dispatcher
from .identity import Identity
from .loading import Loaded
from .opening import Interrupter
from .statistics import Statistics, Tally, latency_window

# How long closing waits for native code. What is still stuck then is left to free itself.
GRACE_SECONDS = 5.0

_ILLS: list[Health] = ["failed", "restarting", "unhealthy"]


class Roster:
    def __init__(self, cores: int, memory_budget: float) -> None:
        self._budget = Budget(memory_budget)
        self._alarms = Alarms()
        self._dispatchers: dict[object, Dispatcher] = {
            CPU._hardware: Dispatcher(cores, self._alarms, preemptive=True)
        }
        self._actors: dict[Actor, None] = {}
        self._chores = Chores()
        self._subscriptions: list[Subscription] = []
        self._loaders = threading.Semaphore(max(cores, 2))
        self._latencies = latency_window()
        self._retired = Tally(self._latencies)
        self._loads: set[Callable[[], None]] = set()
        """A way to give up each load that is under way."""
        self._closed = False
        self._is_disowned = False
        forking.engines.add(self)

    def statistics(self) -> Statistics:
        with monitor:
            tallies = [self._retired, *{actor.tally for actor in self._actors}]
            healths = {actor.supervisor.health for actor in self._actors if not actor.closed}
            worst: Health = next((health for health in _ILLS if health in healths), "healthy")
            return Tally(self._latencies).add(tallies).snapshot(self._latencies, worst)

    @enable_ki_protection
    async def hire(self, source: ModelSource, path: Path | None, identity: Identity) -> None:
        """Load a model, or its next version, on another thread.

        If this is cancelled, that thread undoes its work.
        """
        interrupter = Interrupter()
        unclaimed: list[Loaded] = []

        def load() -> None:
            with self._loaders:
                if interrupter.is_set:
                    return
                charge = Charge(identity)
                loaded = loading.load(
                    source, path, identity.recipe, self._budget, charge, interrupter
                )
            with monitor:
                if not interrupter.is_set:
                    unclaimed.append(loaded)
                    return
            loaded.close()

        def give_up() -> None:
            self._loads.discard(give_up)
            interrupter.set()
            if unclaimed:
                self._chores.start("close", unclaimed.pop().close)

        await checkpoint()
        try:
            with monitor:
                self._refuse_if_closed(identity)
                chore = self._chores.start("load", load)
                self._loads.add(give_up)
            try:
                await chore.result()
            except AsyncEdgeError:
                self._refuse_if_closed(identity)
                raise
            with monitor:
                self._refuse_if_closed(identity)
                self._enrol(identity, unclaimed.pop())
        finally:
            monitor.post(give_up)

    def _refuse_if_closed(self, identity: Identity) -> None:
        if identity.version and identity.actor.closed:
            raise ClosedError(identity.actor.why_closed)
        if self._closed:
            raise ClosedError("the engine is closed, or was opened before a fork")

    def _enrol(self, identity: Identity, loaded: Loaded) -> None:
        slots = loaded.program.own_slots
        hardware = (identity, slots) if slots else loaded.device._hardware
        if hardware not in self._dispatchers:
            self._dispatchers[hardware] = Dispatcher(
                slots or 1, self._alarms, preemptive=bool(slots)
            )
        dispatcher = self._dispatchers[hardware]
        actor = Actor(identity, loaded, dispatcher, self._chores, self._budget, self._retire)
        actor.be_heard_by(self._subscriptions)
        self._actors[actor] = None
        previous = identity.actor if identity.version else None
        identity.actor = actor
        identity.version += 1
        for route in actor.routes:
            route.binder.version = identity.version
        self._note_priorities()
        actor.check_quiet()
        if previous:  # It serves the requests and sequences that it has, and then retires.
            for old, new in zip(previous.annotations, actor.annotations, strict=False):
                new.update(old)
            actor.supervisor.announce(f"version {identity.version} is loaded")
            previous.check_quiet()

    def new_tally(self) -> Tally:
        return Tally(self._latencies)

    def subscribe(self, subscription: Subscription, spans_too: bool) -> None:
        with monitor:
            if self._closed:
                raise ClosedError("the engine is closed")
            subscription.set_alarm = self._alarms.set
            if spans_too:
                spans.listeners.append(subscription)
            self._set_subscriptions([*self._subscriptions, subscription])

    @enable_ki_protection
    async def unsubscribe(self, subscription: Subscription) -> None:
        with monitor:
            self._set_subscriptions([s for s in self._subscriptions if s is not subscription])
            _end(subscription)
        if subscription.ops_every:
            await _to_the_end(lambda: self._wait_for_ops(subscription))

    def _wait_for_ops(self, subscription: Subscription) -> None:
        """An instance that holds some may be in another run, and is read only after that."""
        deadline = monotonic() + GRACE_SECONDS
        if subscription.runs_unread:
            subscription.is_up_to_date.wait(GRACE_SECONDS)
        _join([t for t in self._chores.threads if t.name.endswith("profile")], deadline)

    def _set_subscriptions(self, subscriptions: list[Subscription]) -> None:
        self._subscriptions = subscriptions
        for actor in self._actors:
            if not actor.closed:
                actor.be_heard_by(subscriptions)

    def set_priority(self, identity: Identity, priority: int) -> None:
        with monitor:
            identity.priority = priority
            self._note_priorities()

    @enable_ki_protection
    async def dismiss(self, identity: Identity) -> None:
        if self._is_disowned:
            return
        with monitor:
            versions = [actor for actor in self._actors if actor.identity is identity]
            disposals = [self._retire(actor).thread for actor in versions]
        await _to_the_end(lambda: _join(disposals))

    @enable_ki_protection
    async def aclose(self) -> None:
        if not self._is_disowned:
            threads = self._stop()
            await _to_the_end(lambda: self._see_out(threads))

    def close(self) -> None:
        """For when Python exits."""
        if not self._is_disowned:
            left: list[threading.Thread] = []
            self._chores.left_for_exit = left
            workers = self._stop()
            recover()
            self._see_out(workers)
            while left and not any(worker.is_alive() for worker in workers):
                left.pop(0).run()

    def disown(self) -> None:
        self._closed = self._is_disowned = True
        for actor in self._actors:
            actor.disown()

    def _stop(self) -> list[threading.Thread]:
        with monitor:
            self._closed = True
            for give_up in list(self._loads):
                give_up()
            for actor in reversed(list(self._actors)):
                self._retire(actor)
            self._alarms.close()
            threads = [self._alarms.thread] if self._alarms.thread else []
            for dispatcher in self._dispatchers.values():
                dispatcher.crew.close()
                threads += dispatcher.crew.threads
            return threads

    def _see_out(self, workers: list[threading.Thread]) -> None:
        deadline = _join(workers)
        _join(self._chores.threads, deadline)  # Only now, since a worker may start one as it ends.
        with monitor:
            for subscription in self._subscriptions:
                _end(subscription)

    def _retire(self, actor: Actor) -> Chore[None]:
        if actor.disposal is None:
            actor.stop_serving()
            actor.disposal = self._chores.start("close", lambda: self._dispose(actor))
            self._note_priorities()
        return actor.disposal

    def _dispose(self, actor: Actor) -> None:
        actor.dispose()
        with monitor:
            del self._actors[actor]
            if not any(other.tally is actor.tally for other in self._actors):
                self._retired.add([actor.tally])
                actor.identity.recipe = actor.identity.recipe.without_weights()
            for hardware, dispatcher in list(self._dispatchers.items()):
                is_used = any(other.dispatcher is dispatcher for other in self._actors)
                if hardware != CPU._hardware and not (is_used or self._closed):
                    dispatcher.crew.close()
                    self._chores.threads += self._dispatchers.pop(hardware).crew.threads

    def _note_priorities(self) -> None:
        for dispatcher in self._dispatchers.values():
            serving = (a for a in self._actors if a.dispatcher is dispatcher and not a.closed)
            priorities = (actor.identity.priority for actor in serving)
            dispatcher.scheduler.most_urgent_model = min([Priority.NORMAL, *priorities])


def _end(subscription: Subscription) -> None:
    subscription.end()
    if subscription in spans.listeners:
        spans.listeners.remove(subscription)


def _join(threads: list[threading.Thread], deadline: float | None = None) -> float:
    deadline = deadline or monotonic() + GRACE_SECONDS
    for thread in threads:
        thread.join(max(deadline - monotonic(), 0))
    return deadline


async def _to_the_end(action: Callable[[], object]) -> None:
    """Closing is most needed when its caller has been cancelled, so it goes on regardless."""
    recover()
    with anyio.CancelScope(shield=True):
        await Chore("join", action).start().result()
