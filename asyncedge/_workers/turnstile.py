"""Holding a low-power model to one run's worth of requests at a time."""

from bisect import bisect_left, insort
from collections.abc import Callable

from .call import Call


class Turnstile:
    """A request that is more urgent than all those inside goes straight through."""

    def __init__(self, room: int, on_pass: Callable[[Call], None]) -> None:
        self._room = room
        self._on_pass = on_pass
        self._inside: set[Call] = set()
        self._ranks: dict[Call, tuple[int, float, int, Call]] = {}
        self._line: list[tuple[int, float, int, Call]] = []
        self._is_turning = False

    def lets_in(self, call: Call) -> bool:
        if (
            call in self._inside
            or (not self._line and len(self._inside) < self._room)
            or all(call.priority < other.priority for other in self._inside)
        ):
            self._inside.add(call)
            return True
        self._ranks[call] = (call.priority, call.due, call.id, call)
        insort(self._line, self._ranks[call])
        return False

    def leave(self, call: Call) -> None:
        self._inside.discard(call)
        if rank := self._ranks.pop(call, None):
            del self._line[bisect_left(self._line, rank)]
        if not self._is_turning:  # One that passes may be refused, and leave at once.
            self._is_turning = True
            while self._line and len(self._inside) < self._room:
                *_, passing = self._line.pop(0)
                del self._ranks[passing]
                self._inside.add(passing)
                self._on_pass(passing)
            self._is_turning = False
