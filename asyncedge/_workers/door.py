"""The bound on a model's queue, and the requests that wait outside it."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .call import Call


class Door:
    """Each priority has its own room, so that bulk work never shuts out urgent work."""

    def __init__(self, room: int) -> None:
        self.room = room
        self._letting_in: set[int] = set()
        self.inside: dict[int, int] = {}
        self.beyond: Counter[int] = Counter()
        """Those inside that were let in with no room. They must not keep others out for ever."""
        self.outside: dict[int, OrderedDict[Hashable, OrderedDict[Call, None]]] = {}

    def is_full(self, priority: int) -> bool:
        return self.inside.get(priority, 0) >= self.room

    def wait(self, call: "Call") -> None:
        groups = self.outside.setdefault(call.own_priority, OrderedDict())
        groups.setdefault(call.group, OrderedDict())[call] = None

    def leave(self, call: "Call") -> None:
        groups = self.outside[call.own_priority]
        del groups[call.group][call]
        if not groups[call.group]:
            del groups[call.group]
            if not groups:
                del self.outside[call.own_priority]

    def let_in(self, priority: int, admit: Callable[["Call"], None]) -> None:
        """One that is admitted may end at once and make room again, so this must not recurse."""
        if priority not in self._letting_in:
            self._letting_in.add(priority)
            while call := self._next_in(priority):
                admit(call)
            self._letting_in.remove(priority)

    def _next_in(self, priority: int) -> "Call | None":
        """Groups take turns."""
        groups = self.outside.get(priority)
        if not groups or self.inside.get(priority, 0) - self.beyond[priority] >= self.room:
            return None
        group, calls = next(iter(groups.items()))
        groups.move_to_end(group)
        call = next(iter(calls))
        self.leave(call)
        return call
