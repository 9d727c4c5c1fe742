"""Timers on a thread of their own, since an engine has no event loop."""

import contextlib
import functools
import itertools
import math
import threading
from bisect import bisect_left, insort
from collections.abc import Callable
from time import monotonic

from .._loop import ThreadWaiter
from .._monitor import monitor

Alarm = tuple[float, int, Callable[[], None], bool]


class Alarms:
    """Call its methods inside the monitor, where by default its actions run too."""

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self._pending: list[Alarm] = []
        self._serial = itertools.count()
        self._sleeper: ThreadWaiter | None = None
        self._wakes_at = math.inf
        self._closed = False

    def set(self, when: float, action: Callable[[], None], inside_monitor: bool = True) -> Alarm:
        if self.thread is None:
            thread = threading.Thread(target=self._watch, name="asyncedge-alarms", daemon=True)
            # Python may be exiting, or out of threads. The next alarm tries again.
            with contextlib.suppress(RuntimeError):
                thread.start()
                self.thread = thread
        alarm = (when, next(self._serial), action, inside_monitor)
        insort(self._pending, alarm)
        if when < self._wakes_at:
            self._wake()
        return alarm

    def cancel(self, alarm: Alarm) -> None:
        index = bisect_left(self._pending, alarm)
        if index < len(self._pending) and self._pending[index] is alarm:
            del self._pending[index]

    def close(self) -> None:
        self._closed = True
        self._wake()

    def _wake(self) -> None:
        if self._sleeper:
            self._sleeper.wake()
            self._sleeper = None

    def _watch(self) -> None:
        while not self._closed:
            self._ring_or_sleep()

    def _ring_or_sleep(self) -> None:
        with monitor:
            if self._closed:
                return
            wakes_at = self._wakes_at = self._pending[0][0] if self._pending else math.inf
            if wakes_at > monotonic():
                self._sleeper = ThreadWaiter()
                action: Callable[[], object] = functools.partial(
                    self._sleeper.wait, wakes_at - monotonic()
                )
                inside_monitor = False
            else:
                _, _, action, inside_monitor = self._pending.pop(0)
            if inside_monitor:
                action()
        if not inside_monitor:
            action()
