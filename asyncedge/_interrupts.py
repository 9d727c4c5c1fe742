"""Holding Ctrl-C back for a moment, where no event loop does.

Python's own handler raises between any two bytecodes of the main thread, which could leave a lock
taken or a request half queued. Any other handler, such as trio's or `asyncio.run`'s, is left alone.
"""

# What `signal` wraps, without the enums that would cost a quarter of a request.
import _signal  # type: ignore[import-not-found]
import threading
from signal import SIGINT, default_int_handler


class Interrupts:
    __slots__ = ("_is_pending", "held_by")

    def __init__(self) -> None:
        self.held_by: int | None = None
        self._is_pending = False

    def hold(self) -> bool:
        """Return whether this call held them, and so owes a `let_through`."""
        if _signal.getsignal(SIGINT) is not default_int_handler:
            return False
        try:
            _signal.signal(SIGINT, self._note)
        except ValueError:  # Only the main thread may, and only it is interrupted.
            return False
        self.held_by = threading.get_ident()
        return True

    def let_through(self) -> None:
        if self.held_by == threading.get_ident():
            self.held_by = None
            _signal.signal(SIGINT, default_int_handler)
            if self._is_pending:
                self._is_pending = False
                raise KeyboardInterrupt

    def _note(self, *_: object) -> None:
        self._is_pending = True
