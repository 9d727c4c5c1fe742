"""Cancelling requests whose `cancel_when` has come true."""

from time import monotonic

from .._errors import AsyncEdgeError, InferenceError, RequestCancelled
from .._monitor import monitor
from .alarms import Alarms
from .call import Call

_INTERVAL = 1e-3


def check(call: Call) -> None:
    """Outside the monitor, since the predicate is the user's code."""
    predicate = call.cancel_when
    error: AsyncEdgeError
    try:
        if predicate is None or not predicate():
            return
        error = RequestCancelled("its cancel_when came true")
    except BaseException as cause:
        error = InferenceError(f"its cancel_when raised {cause!r}")
        error.__cause__ = cause
    with monitor:
        call.actor.dispatcher.cancel(call, error)


class Conditions:
    def __init__(self, alarms: Alarms) -> None:
        self._alarms = alarms
        self._calls: list[Call] = []
        self._is_polling = False

    def watch(self, call: Call) -> None:
        """Inside the monitor."""
        self._calls.append(call)
        if not self._is_polling:
            self._is_polling = True
            self._alarms.set(monotonic(), self._poll, inside_monitor=False)

    def _poll(self) -> None:
        start = monotonic()
        for call in tuple(self._calls):
            check(call)
        with monitor:
            self._calls = [call for call in self._calls if call.cancel_when]
            self._is_polling = bool(self._calls)
            if self._is_polling:  # However many there are, they take a tenth of the time at most.
                pause = max(_INTERVAL, 9 * (monotonic() - start))
                self._alarms.set(monotonic() + pause, self._poll, inside_monitor=False)
