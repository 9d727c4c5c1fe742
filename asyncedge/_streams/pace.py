"""Telling that an item cannot get through a stage in time."""

from collections import deque

_REMEMBERED, _TRUSTED = 16, 4


class Pace:
    """Under overload, the items that have waited would each be started and then cancelled.

    The engine cannot prevent that for a stage that makes several requests, as it sees only one.
    """

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_REMEMBERED)

    def observe(self, seconds: float) -> None:
        self._recent.append(seconds)

    def refuses(self, seconds_left: float) -> bool:
        """Whether even the quickest recent item took longer."""
        if len(self._recent) < _TRUSTED or min(self._recent) <= seconds_left:
            return False
        self._recent.popleft()  # Refusals teach nothing, so they must not go on for ever.
        return True
