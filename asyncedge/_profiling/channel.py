"""One subscriber's bounded channel of events."""

import threading
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from weakref import WeakKeyDictionary

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from .._loop import TaskWaiter, checkpoint, forget, task_waiter
from .._monitor import monitor
from .events import Event

# A reader that woke for each event would take a core from the very run that it reports.
_WAKE_INTERVAL = 0.02


@attrs.define(eq=False)
class Subscription:
    """The publisher's end. Call its methods inside the monitor."""

    events: deque[Event]
    wants: Callable[[str, object], bool]
    """Given a model's name and its identity."""
    ops_every: int
    """0 for no ops."""
    set_alarm: Callable[[float, Callable[[], None]], object] = attrs.field(init=False)
    is_waking: bool = False
    woken_at: float = 0.0
    dropped: int = 0
    runs_seen: WeakKeyDictionary[object, int] = attrs.Factory(WeakKeyDictionary)
    has_ended: bool = False
    waiters: list[TaskWaiter] = attrs.Factory(list)
    runs_unread: int = 0
    """Runs that have ended, and whose ops it is yet to be given."""
    is_up_to_date: threading.Event = attrs.Factory(threading.Event)

    def count_unread(self, change: int) -> None:
        self.runs_unread += change
        if self.runs_unread:
            self.is_up_to_date.clear()
        else:
            self.is_up_to_date.set()

    def publish(self, event: Event) -> None:
        if len(self.events) == self.events.maxlen:
            self.dropped += 1
        self.events.append(event)
        if self.waiters and not self.is_waking:
            self.is_waking = True
            self.set_alarm(max(self.woken_at + _WAKE_INTERVAL, monotonic()), self.wake)

    def samples(self, signature: object) -> bool:
        """Each has its own count, or one that always takes the same turn would never be timed."""
        seen = self.runs_seen.get(signature, 0)
        self.runs_seen[signature] = seen + 1
        return seen % self.ops_every == 0

    def end(self) -> None:
        self.has_ended = True
        self.wake()

    def wake(self) -> None:
        self.is_waking, self.woken_at = False, monotonic()
        for waiter in self.waiters:
            waiter.wake()
        self.waiters.clear()


class Events(trio.abc.ReceiveChannel[Event]):
    """Made by `Engine.open_events`. It works under asyncio too.

    When it is full, the oldest events are dropped. Its plain methods suit any thread, and go on
    working after it is closed.
    """

    def __init__(
        self, subscription: Subscription, unsubscribe: Callable[[], Awaitable[None]]
    ) -> None:
        self._subscription = subscription
        self._events = subscription.events
        self._unsubscribe = unsubscribe
        self._closed = False

    @property
    def count(self) -> int:
        """How many events it holds."""
        return len(self._events)

    @property
    def dropped(self) -> int:
        return self._subscription.dropped

    def snapshot(self) -> list[Event]:
        with monitor:
            return list(self._events)

    def drain(self) -> list[Event]:
        with monitor:
            events = list(self._events)
            self._events.clear()
        return events

    def clear(self) -> None:
        with monitor:
            self._events.clear()

    @enable_ki_protection
    async def receive(self) -> Event:
        """Raises `trio.EndOfChannel` once the engine has closed and all is read."""
        subscription = self._subscription
        if self._events or subscription.has_ended:
            await checkpoint()
        while True:
            with monitor:
                if self._closed:
                    raise trio.ClosedResourceError("this channel of events is closed")
                if self._events:
                    return self._events.popleft()
                if subscription.has_ended:
                    raise trio.EndOfChannel
                waiter = task_waiter()
                subscription.waiters.append(waiter)
            try:
                await waiter.wait()
            except BaseException:
                forget(waiter, subscription.waiters)
                raise

    async def aclose(self) -> None:
        """Op events that are still on their way arrive first, and can be drained afterwards."""
        if not self._closed:
            self._closed = True
            await self._unsubscribe()
