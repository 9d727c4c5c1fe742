"""The one lock behind all bookkeeping: queues, request states and buffer locks.

Buffers tie requests together across models, devices and engines, so finer locks would need an
order among them. Under the GIL they would gain nothing either: every section is a few
microseconds of Python.

A Ctrl-C that comes during a section is raised as it ends, so a section that takes something belongs
inside the `try` that gives it back.

No section enters it twice. The lock is re-entrant only for the sake of signal handlers, which may
ask for statistics in the middle of a section, or end it with `sys.exit` before it can let go.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from ._interrupts import Interrupts


class _Monitor:
    __slots__ = ("_deferred", "_interrupts", "_lock", "_posted")

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()
        self._interrupts = Interrupts()
        self._posted: deque[Callable[[], object]] = deque()
        self._deferred: deque[Callable[[], object]] = deque()

    def post(self, action: Callable[[], object]) -> None:
        """Do `action` inside the monitor: now if it is free, or else before anyone next enters.

        This never blocks, so it suits clean-up. A collection or a signal can set that off on a
        thread that is already inside.
        """
        self._posted.append(action)
        are_held = self._interrupts.hold()
        if self._take_if_free():
            self.__exit__(None, None, None)
        elif are_held:
            self._interrupts.let_through()

    def defer(self, wake: Callable[[], object]) -> None:
        """Wake another thread just after the lock is released, or it would only block on it."""
        self._deferred.append(wake)

    def recover(self) -> None:
        """Outside any section: let go, if a signal handler's exception kept one from doing so."""
        while self._lock._is_owned():
            self.__exit__(None, None, None)

    def _take_if_free(self) -> bool:
        return not self._lock._is_owned() and self._lock.acquire(False)

    def start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._posted.clear()
        self._deferred.clear()
        self._interrupts.start_afresh()

    def __enter__(self) -> None:
        self._interrupts.hold()
        self._lock.acquire()
        while self._posted:
            self._posted.popleft()()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._lock.release()
        # Checked after the release, so that a late post either finds the lock free or is seen.
        while self._posted and self._take_if_free():
            try:
                while self._posted:
                    self._posted.popleft()()
            finally:
                self._lock.release()
        while self._deferred:
            try:
                wake = self._deferred.popleft()
            except IndexError:  # Another thread on its way out took it.
                break
            wake()
        if self._interrupts.held_by:
            self._interrupts.let_through()


monitor = _Monitor()
