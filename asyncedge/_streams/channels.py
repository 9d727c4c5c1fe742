"""Where items wait between stages."""

import heapq
import itertools
import math
from collections import deque

import attrs

from .items import Item, Mark
from .loops import Event, Loop
from .statistics import Tally


@attrs.frozen
class Holding:
    """How a stage holds its outputs. By default each keeps its worker until it is taken."""

    ordered: bool = True
    """Otherwise the most urgent goes first."""
    spare: int = 0
    """How many may wait with no worker kept."""
    overwrite: bool = False
    """Drop the oldest when there is no spare place, and never keep a worker."""


class Outlet:
    """One stage's outputs. They stay here until read, so a cancelled reader loses nothing."""

    def __init__(
        self, inlet: "Inlet", tally: Tally, holding: Holding, marks: tuple[Mark, ...]
    ) -> None:
        self.tally = tally
        self.waiting: list[tuple[int, int, Item]] = []
        self.last_served = 0
        self._inlet = inlet
        self._holding = holding
        self._marks = marks
        self._arrivals = itertools.count()
        self._kept: deque[Event] = deque()
        inlet.attach(self)

    def offer(self, item: Item) -> Event | None:
        """Returns what to wait for before offering more, if anything."""
        try:
            for mark in self._marks:
                mark(item)
        except Exception:
            item.release()
            raise
        holding = self._holding
        rank = 0 if holding.ordered else item.rank
        heapq.heappush(self.waiting, (rank, next(self._arrivals), item))
        self._inlet.wake_one()
        if len(self.waiting) <= holding.spare:
            return None
        if holding.overwrite:
            self.drop(self.pop())
            return None
        room = self._inlet.loop.event()
        self._kept.append(room)
        return room

    def pop(self) -> Item:
        if self._kept:
            self._kept.popleft().set()
        return heapq.heappop(self.waiting)[2]

    def drop(self, item: Item) -> None:
        self.tally.dropped += 1
        item.release()

    def close(self) -> None:
        self._inlet.detach()


class Inlet:
    """Reads one outlet, or merges several: the most urgent item first, and otherwise in turns."""

    def __init__(self, loop: Loop, drops_late: bool) -> None:
        self.loop = loop
        self.drops_late = drops_late
        self._outlets: list[Outlet] = []
        self._open = 0
        self._turns = itertools.count(1)
        self._readers: deque[Event] = deque()

    def attach(self, outlet: Outlet) -> None:
        self._outlets.append(outlet)
        self._open += 1

    def detach(self) -> None:
        self._open -= 1
        if not self._open:
            self._wake_all()

    def abort(self) -> None:
        """End at once, leaving what waits unread."""
        self._outlets, self._open = [], 0
        self._wake_all()

    def has_readers(self) -> bool:
        return bool(self._readers)

    def wake_one(self) -> None:
        if self._readers:
            self._readers.popleft().set()

    def _wake_all(self) -> None:
        while self._readers:
            self.wake_one()

    async def get(self) -> Item | None:
        """`None` marks the end. It yields to the loop only if it must wait."""
        while (item := self._take()) is None and self._open > 0:
            woken = self.loop.event()
            self._readers.append(woken)
            try:
                await woken.wait()
            except BaseException:
                if woken.is_set():
                    self.wake_one()  # The item that woke this reader is now another's.
                else:
                    self._readers.remove(woken)
                raise
        return item

    def _take(self) -> Item | None:
        while ready := [outlet for outlet in self._outlets if outlet.waiting]:
            outlet = ready[0] if len(ready) == 1 else min(ready, key=_precedence)
            item = outlet.pop()
            if self.drops_late and item.deadline != math.inf and item.deadline <= self.loop.time():
                outlet.drop(item)
                continue
            outlet.last_served = next(self._turns)
            outlet.tally.delivered += 1
            return item
        return None


def _precedence(outlet: Outlet) -> tuple[int, int]:
    return outlet.waiting[0][2].rank, outlet.last_served
