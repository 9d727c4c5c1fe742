"""Holding Ctrl-C back for a moment, where no event loop does.

Python's own handler raises between any two bytecodes of the main thread, which could leave a lock
taken or a request half queued. Any other handler, such as trio's or `asyncio.run`'s, is left alone.
"""

# What `signal` wraps, without the enums that would cost a quarter of a request.
import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from signal import SIGINT, default_int_handler

from . import _platform


class Interrupts:
    __slots__ = ("_is_pending", "held_by")

    def __init__(self) -> None:
        self.held_by: int | None = None
        self._is_pending = False

    def hold(self) -> bool:
        """Return whether this call held them, and so owes a `let_through`."""
        if _signal.getsignal(SIGINT) is not default_int_handler:
            return False
        if threading.get_ident() != threading.main_thread().ident:
            return False
        try:
            _set_handler(self._note)
        except ValueError:  # In an embedded Python, which takes no signals on this thread.
            return False
        self.held_by = threading.get_ident()
        return True

    def let_through(self) -> None:
        if self.held_by == threading.get_ident():
            self.held_by = None
            _set_handler(default_int_handler)
            if self._is_pending:
                self._is_pending = False
                raise KeyboardInterrupt

    def start_afresh(self) -> None:
        """In a forked child, which may lack the thread that held them."""
        self.held_by, self._is_pending = None, False
        if _signal.getsignal(SIGINT) == self._note:
            _set_handler(default_int_handler)

    def _note(self, *_: object) -> None:
        self._is_pending = True


def _set_handler(handler: Callable[..., object]) -> None:
    """Python's handler only. A library such as ROS may have put a native one in front of it."""
    restore = _platform.save_signal_action(SIGINT)
    try:
        _signal.signal(SIGINT, handler)
    finally:
        restore()
