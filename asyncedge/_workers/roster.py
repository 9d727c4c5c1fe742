"""An engine's actors and threads: starting them, and seeing that none is left behind."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

import anyio
from trio.lowlevel import enable_ki_protection

from .._errors import ClosedError
from .._loop import checkpoint
from .._monitor import monitor
from .._scheduling.terms import Priority
from .actor import Actor
from .alarms import Alarms
from .chores import Chore
from .dispatcher import Dispatcher
from .loading import Loaded
from .statistics import Statistics, Tally, latency_window

T = TypeVar("T")

# How long closing waits for native code. What is still stuck then is left to free itself.
GRACE_SECONDS = 5.0


class Roster:
    def __init__(self, cores: int) -> None:
        self._alarms = Alarms()
        self._cpu = Dispatcher(cores, self._alarms)
        self._actors: dict[Actor, None] = {}
        self._chores: list[Chore[Any]] = []
        self._loaders = threading.Semaphore(max(cores, 2))
        self._latencies = latency_window()
        self._retired = Tally(self._latencies)
        self._closed = False

    def statistics(self) -> Statistics:
        with monitor:
            tallies = [self._retired, *(actor.tally for actor in self._actors)]
            return Tally(self._latencies).add(tallies).snapshot(self._latencies)

    @enable_ki_protection
    async def hire(
        self, load: Callable[[], Loaded], name: str, priority: int, max_queue: int
    ) -> Actor:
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
                    tally = Tally(self._latencies)
                    hired.append(Actor(name, loaded, self._cpu, priority, max_queue, tally))
                    self._actors[hired[0]] = None
                    self._note_priorities()
                    return
            loaded.close()

        await checkpoint()
        with monitor:
            if self._closed:
                raise ClosedError("the engine is closed")
            chore = self._start("load", load_and_enrol)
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

    def set_priority(self, actor: Actor, priority: int) -> None:
        with monitor:
            actor.priority = priority
            self._note_priorities()

    @enable_ki_protection
    async def dismiss(self, actor: Actor) -> None:
        with monitor:
            disposal = self._retire(actor)
        await _to_the_end(lambda: _join([disposal.thread]))

    @enable_ki_protection
    async def aclose(self) -> None:
        threads = self._stop()
        await _to_the_end(lambda: _join(threads))

    def close(self) -> None:
        _join(self._stop())

    def _stop(self) -> list[threading.Thread]:
        with monitor:
            self._closed = True
            for actor in reversed(list(self._actors)):
                self._retire(actor)
            self._cpu.crew.close()
            self._alarms.close()
            threads = [*(chore.thread for chore in self._chores), *self._cpu.crew.threads]
            return [*threads, self._alarms.thread] if self._alarms.thread else threads

    def _retire(self, actor: Actor) -> Chore[None]:
        if actor.disposal is None:
            actor.stop_serving()
            actor.disposal = self._start("close", lambda: self._dispose(actor))
            self._note_priorities()
        return actor.disposal

    def _dispose(self, actor: Actor) -> None:
        actor.dispose()
        with monitor:
            del self._actors[actor]
            self._retired.add([actor.tally])

    def _start(self, name: str, action: Callable[[], T]) -> Chore[T]:
        chore = Chore(name, action)
        self._chores = [*(other for other in self._chores if other.thread.is_alive()), chore]
        return chore

    def _note_priorities(self) -> None:
        priorities = (actor.priority for actor in self._actors if not actor.closed)
        self._cpu.scheduler.most_urgent_model = min([Priority.NORMAL, *priorities])


def _join(threads: list[threading.Thread]) -> None:
    deadline = monotonic() + GRACE_SECONDS
    for thread in threads:
        thread.join(max(deadline - monotonic(), 0))


async def _to_the_end(action: Callable[[], None]) -> None:
    """Closing is most needed when its caller has been cancelled, so it goes on regardless."""
    with anyio.CancelScope(shield=True):
        await Chore("join", action).result()
