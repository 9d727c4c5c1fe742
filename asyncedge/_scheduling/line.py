"""The order of waiting requests: priority, then fair share, then deadline, then arrival."""

import itertools
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable

from .estimates import Workload

_REMEMBERED_GROUPS = 1024


class Ticket:
    """A request, as the scheduler sees it."""

    arrival = 0
    cost = 0.0
    """The device time that it adds to the backlog."""
    crowd = 0
    """How many requests, with this one, wanted the device when it came."""
    has_starved = False
    """It was stopped for lack of time on a yielding thread, and will not yield again."""

    def __init__(
        self, workload: Workload, priority: int, group: Hashable, deadline: float, due: float
    ) -> None:
        self.workload = workload
        self.pool = workload.pool
        self.priority = priority
        self.group = group
        self.deadline = deadline
        """When it expires."""
        self.due = due
        """When its caller gives up, which may be sooner. This only orders it."""


class _Lane:
    """One group's tickets at one priority."""

    __slots__ = ("backlog", "served", "tickets", "turn")

    def __init__(self) -> None:
        self.tickets: list[tuple[float, int, Ticket]] = []
        self.served = 0.0
        self.backlog = 0.0
        self.turn: tuple[float, int, _Lane] | None = None


class _Level:
    """One priority. The waiting lane that has had the least device time goes next."""

    __slots__ = ("backlog", "clock", "lanes", "size", "turns")

    def __init__(self) -> None:
        self.lanes: dict[Hashable, _Lane] = {}
        self.turns: list[tuple[float, int, _Lane]] = []
        self.size = 0
        self.backlog = 0.0
        self.clock = 0.0
        """Where a lane that was away starts from, so that it cannot save up its share."""

    def lane(self, group: Hashable) -> _Lane:
        lane = self.lanes.get(group)
        if lane is None:
            if len(self.lanes) > 2 * len(self.turns) + _REMEMBERED_GROUPS:
                self.lanes = {group: lane for group, lane in self.lanes.items() if lane.turn}
            lane = self.lanes[group] = _Lane()
        return lane


class Line:
    def __init__(self) -> None:
        self.by_age: OrderedDict[Ticket, None] = OrderedDict()
        self.priorities: list[int] = []
        """Those that have tickets waiting, most urgent first."""
        self._levels: dict[int, _Level] = {}
        self._serial = itertools.count()

    def add(self, ticket: Ticket) -> None:
        level = self._levels.get(ticket.priority)
        if level is None:
            level = self._levels[ticket.priority] = _Level()
        lane = level.lane(ticket.group)
        if lane.turn is None:
            if not level.turns:
                insort(self.priorities, ticket.priority)
            elif len(level.turns) == 1:  # A lane that is alone is not kept in its place.
                self._queue_up(level, level.turns.pop()[2])
            lane.served = max(lane.served, level.clock)
            self._queue_up(level, lane)
        rank = (ticket.due, ticket.arrival, ticket)
        if lane.tickets and rank < lane.tickets[-1]:
            insort(lane.tickets, rank)
        else:
            lane.tickets.append(rank)
        lane.backlog += ticket.cost
        level.backlog += ticket.cost
        level.size += 1
        self.by_age[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        del self.by_age[ticket]
        self._unrank(ticket)

    def move(self, ticket: Ticket, priority: int) -> None:
        """It keeps its age."""
        self._unrank(ticket)
        ticket.priority = priority
        self.add(ticket)

    def _unrank(self, ticket: Ticket) -> None:
        level = self._levels[ticket.priority]
        lane = level.lanes[ticket.group]
        tickets = lane.tickets
        is_first = tickets[0][2] is ticket
        del tickets[0 if is_first else bisect_left(tickets, (ticket.due, ticket.arrival))]
        lane.backlog -= ticket.cost
        level.backlog -= ticket.cost
        level.size -= 1
        if not tickets:
            self._step_out(level, lane)
            if not level.turns:
                self.priorities.remove(ticket.priority)

    def first(self) -> Ticket:
        level = self._levels[self.priorities[0]]
        lane = level.turns[0][2]
        level.clock = lane.served
        return lane.tickets[0][2]

    def charge(self, priority: int, group: Hashable, seconds: float) -> None:
        level = self._levels[priority]
        lane = level.lane(group)
        lane.served += seconds
        if lane.turn and len(level.turns) > 1:
            self._step_out(level, lane)
            self._queue_up(level, lane)

    def rivals(self, ticket: Ticket) -> int:
        """How many others of its priority wait."""
        return self._levels[ticket.priority].size - 1

    def work_ahead(self, ticket: Ticket) -> float:
        """Device time that is sure to go to others before a new ticket starts."""
        ahead = sum(self._levels[p].backlog for p in self.priorities if p < ticket.priority)
        level = self._levels.get(ticket.priority)
        lane = level and level.lanes.get(ticket.group)
        if level and lane and lane.tickets and lane.tickets[-1][0] <= ticket.due < math.inf:
            ahead += lane.backlog
        return ahead

    def _queue_up(self, level: _Level, lane: _Lane) -> None:
        lane.turn = (lane.served, next(self._serial), lane)
        insort(level.turns, lane.turn)

    def _step_out(self, level: _Level, lane: _Lane) -> None:
        assert lane.turn is not None
        del level.turns[bisect_left(level.turns, lane.turn)]
        lane.turn = None
