"""The one lock behind all bookkeeping: queues, request states and buffer locks.

Buffers tie requests together across models, devices and engines, so finer locks would need an
order among them. Under the GIL they would gain nothing either: every section is a few
microseconds of Python.
"""

import threading
from collections import deque
from collections.abc import Callable


class _Monitor:
    __slots__ = ("_deferred", "_lock")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._deferred: deque[Callable[[], object]] = deque()

    def defer(self, action: Callable[[], object]) -> None:
        """Do `action` just after the lock is released.

        For waking another thread, whose first step would otherwise be to block on this lock.
        """
        self._deferred.append(action)

    def start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._deferred.clear()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._lock.release()
        while self._deferred:
            try:
                action = self._deferred.popleft()
            except IndexError:  # Another thread on its way out took it.
                return
            action()


monitor = _Monitor()
