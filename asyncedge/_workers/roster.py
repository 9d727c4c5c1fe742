"""An engine's actors and threads: starting them, and seeing that none is left behind."""

import threading
from collections.abc import Callable
from time import monotonic

import anyio
from trio.lowlevel import enable_ki_protection

from .._device import CPU
from .._errors import ClosedError
from .._loop import checkpoint
from .._monitor import monitor
from .._profiling import spans
from .._profiling.channel import Subscription
from .._scheduling.terms import Priority
from .actor import Actor, Identity
from .alarms import Alarms
from .chores import Chore, Chores
from .dispatcher import Dispatcher
from .loading import Loaded
from .statistics import Statistics, Tally, latency_window

# How long closing waits for native code. What is still stuck then is left to free itself.
GRACE_SECONDS = 5.0


class Roster:
    def __init__(self, cores: int) -> None:
        self._alarms = Alarms()
        self._dispatchers = {CPU._hardware: Dispatcher(cores, self._alarms, preemptive=True)}
        self._actors: dict[Actor, None] = {}
        self._chores = Chores()
        self._subscriptions: list[Subscription] = []
        self._loaders = threading.Semaphore(max(cores, 2))
        self._latencies = latency_window()
        self._retired = Tally(self._latencies)
        self._closed = False

    def statistics(self) -> Statistics:
        with monitor:
            tallies = [self._retired, *(actor.tally for actor in self._actors)]
            return Tally(self._latencies).add(tallies).snapshot(self._latencies)

    @enable_ki_protection
    async def hire(self, load: Callable[[], Loaded], identity: Identity) -> Actor:
        """Load on another thread. If this is cancelled, that thread undoes its work."""
        hired: list[Actor] = []
        abandoned = False

        def load_and_enrol() -> None:
            with self._loaders:
                if abandoned or self._closed:
                    return
                loaded = load()
            with monitor:
                if not (abandoned or self._closed):
                    hired.append(self._enrol(identity, loaded))
                    return
            loaded.close()

        await checkpoint()
        with monitor:
            if self._closed:
                raise ClosedError("the engine is closed")
            chore = self._chores.start("load", load_and_enrol)
        try:
            await chore.result()
        except BaseException:
            with monitor:
                abandoned = True
                for actor in hired:
                    self._retire(actor)
            raise
        if not hired:
            raise ClosedError("the engine was closed while the model was loading")
        return hired.pop()

    def _enrol(self, identity: Identity, loaded: Loaded) -> Actor:
        hardware = loaded.device._hardware
        if hardware not in self._dispatchers:
            self._dispatchers[hardware] = Dispatcher(1, self._alarms, preemptive=False)
        actor = Actor(identity, loaded, self._dispatchers[hardware], self._chores)
        actor.be_heard_by(self._subscriptions)
        self._actors[actor] = None
        self._note_priorities()
        return actor

    def new_tally(self) -> Tally:
        return Tally(self._latencies)

    def subscribe(self, subscription: Subscription, spans_too: bool) -> None:
        with monitor:
            if self._closed:
                raise ClosedError("the engine is closed")
            if spans_too:
                spans.listeners.append(subscription)
            self._set_subscriptions([*self._subscriptions, subscription])

    @enable_ki_protection
    async def unsubscribe(self, subscription: Subscription) -> None:
        with monitor:
            self._set_subscriptions([s for s in self._subscriptions if s is not subscription])
            _end(subscription)
            harvests = [t for t in self._chores.threads if t.name.endswith("profile")]
        if harvests:
            await _to_the_end(lambda: _join(harvests))

    def _set_subscriptions(self, subscriptions: list[Subscription]) -> None:
        self._subscriptions = subscriptions
        for actor in self._actors:
            if not actor.closed:
                actor.be_heard_by(subscriptions)

    def set_priority(self, actor: Actor, priority: int) -> None:
        with monitor:
            actor.identity.priority = priority
            self._note_priorities()

    @enable_ki_protection
    async def dismiss(self, actor: Actor) -> None:
        with monitor:
            disposal = self._retire(actor)
        await _to_the_end(lambda: _join([disposal.thread]))

    @enable_ki_protection
    async def aclose(self) -> None:
        threads = self._stop()
        await _to_the_end(lambda: self._see_out(threads))

    def close(self) -> None:
        self._see_out(self._stop())

    def _stop(self) -> list[threading.Thread]:
        with monitor:
            self._closed = True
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
            self._retired.add([actor.tally])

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
    with anyio.CancelScope(shield=True):
        await Chore("join", action).result()
