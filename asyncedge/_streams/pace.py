"""Telling that an item cannot get through a stage in time."""

from collections import deque

_REMEMBERED, _TRUSTED = 16, 4
_CLOSE_CALL = 1.25


class Pace:
    """Under overload, the items that have waited would each be started and then cancelled.

    The engine cannot prevent that for a stage that makes several requests, as it sees only one.
    """

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_REMEMBERED)
        self._has_just_missed = False

    def observe(self, seconds: float) -> None:
        self._recent.append(seconds)
        self._has_just_missed = False

    def note_miss(self) -> None:
        self._has_just_missed = True

    def refuses(self, seconds_left: float, others_are_inside: bool) -> bool:
        """Whether it is likelier to be late than not.

        An item that is cancelled near its end frees almost no time. So after one, a close call is
        refused too, which lets the others catch up.
        """
        if len(self._recent) < _TRUSTED:
            return False
        median = sorted(self._recent)[len(self._recent) // 2]
        margin = _CLOSE_CALL if self._has_just_missed and others_are_inside else 1.0
        if margin * median <= seconds_left:
            return False
        self._recent.popleft()  # Refusals teach nothing, so they must not go on for ever.
        self._has_just_missed = False
        return True
