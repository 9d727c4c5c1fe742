"""A value on its way through a stream, with all that travels beside it."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import attrs

from .._scheduling.terms import Priority


@attrs.define(eq=False)
class Lease:
    """A pool's buffer, which goes back when the last item that shares it is gone."""

    give_back: Callable[[], None]
    users: int = 1


@attrs.define(eq=False)
class Item:
    """`born` and `deadline` are on the loop's clock."""

    value: Any
    born: float
    deadline: float = math.inf
    priority: int | None = None
    group: Hashable = None
    leases: tuple[Lease, ...] = ()

    @property
    def rank(self) -> int:
        return Priority.NORMAL if self.priority is None else self.priority

    def derive(self, value: object) -> "Item":
        for lease in self.leases:
            lease.users += 1
        return Item(value, self.born, self.deadline, self.priority, self.group, self.leases)

    def release(self) -> None:
        leases, self.leases = self.leases, ()
        for lease in leases:
            lease.users -= 1
            if not lease.users:
                lease.give_back()


Mark = Callable[[Item], None]
"""Sets an item's terms as it leaves a stage. It is no stage itself, so it holds nothing back."""
