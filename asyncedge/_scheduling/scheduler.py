"""One device's policy. It is told what happens and when, and says what to run."""

import itertools
import math
from collections.abc import Hashable

from .batches import Pools
from .estimates import BRIEF, MARGIN, STALE
from .line import Line, Ticket
from .terms import Priority

# The longest-waiting request is passed over for this many seconds, or this many times its own
# run time if that is longer. Then it goes next.
PATIENCE = 2.0
PATIENCE_IN_RUNS = 10

_LONGEST_UNYIELDING_BATCH = 10e-3
_MAX_PREEMPTED_PER_SLOT = 4
# For this long after a refusal, a device counts as overloaded.
_OVERLOAD = 1.0
# The share of a core for runs that pass a full device, and for how long it can be saved up.
_PASSING_SHARE, _PASSING_BURST = 0.05, 0.02


class Grant:
    """Leave to make one native run."""

    __slots__ = (
        "charged_at",
        "expected",
        "members",
        "niceness",
        "preempted",
        "priority",
        "size",
        "tickets",
        "width",
    )  # fmt: skip

    def __init__(self, tickets: list[Ticket], size: int, expected: float) -> None:
        self.tickets = tickets
        self.priority = self.charged_at = tickets[0].priority
        self.size = size
        self.expected = expected
        self.width = 1
        """The slots that it holds, and the threads that it may use."""
        self.niceness = 0
        """Above 0, run it on a thread that gives way to others."""
        self.preempted = False
        """It has lost its slots, and gets only the time that others leave."""
        self.members: dict[Hashable, int] = {}
        """How many of its tickets each group has."""


class Observer:
    """Hears the decisions that are side effects of others."""

    def hopeless(self, ticket: Ticket) -> None:
        """The ticket has been dropped, because it cannot finish by its deadline."""

    def preempted(self, grant: Grant) -> None: ...

    def resumed(self, grant: Grant) -> None: ...


class Scheduler:
    def __init__(self, slots: int, observer: Observer, *, preemptive: bool = True) -> None:
        self.slots = slots
        self.free = slots
        self.running: list[Grant] = []
        self.preempted: list[Grant] = []
        self.most_urgent_model: int = Priority.NORMAL
        self._observer = observer
        self._preemptive = preemptive
        self._line = Line()
        self.waiting = self._line.by_age
        self._pools = Pools()
        self._arrivals = itertools.count(1)
        self._last_seen: dict[int, float] = {}
        self._tightest: dict[int, tuple[float, float]] = {}
        self._passed_over: tuple[int, float] = (0, 0.0)
        self._yielding_from = self._refused_at = self._may_pass_at = -math.inf

    def add(self, ticket: Ticket, now: float) -> bool:
        """Queue a ticket, unless it cannot finish by its deadline."""
        work = ticket.workload
        ticket.cost = work.expected() if ticket.pool is None else work.size * work.costs.best_rate
        ticket.crowd = len(self.waiting) + len(self.running) + len(self.preempted) + 1
        self._last_seen[ticket.priority] = now
        if ticket.due != math.inf:
            self._note_timeout(ticket, now)
            starts_now = len(self.waiting) < self.free or self._victim(ticket.priority)
            if not starts_now and self._is_hopeless(ticket, now, self._line.work_ahead(ticket)):
                return False
        ticket.arrival = ticket.arrival or next(self._arrivals)
        self._line.add(ticket)
        self._pools.add(ticket)
        return True

    def remove(self, ticket: Ticket) -> None:
        self._leave(ticket)
        self._resume()

    def promote(self, ticket: Ticket, priority: int, grant: Grant | None) -> None:
        """Make a ticket more urgent, whether it waits, runs under `grant`, or is yet to come."""
        if ticket in self.waiting:
            self._pools.remove(ticket)
            self._line.move(ticket, priority)
            self._pools.add(ticket)
        ticket.priority = priority
        if grant and priority < grant.priority:
            grant.priority = priority
            while (
                grant.preempted and self.free < grant.width and (victim := self._victim(priority))
            ):
                self._preempt(victim)
            self._resume()

    def is_ready(self) -> bool:
        """Whether `take` would start something."""
        if not self.waiting:
            return False
        priority = self._line.priorities[0]
        return self._has_slot_for(priority) or self._victim(priority) is not None

    def lets_pass(self, ticket: Ticket, now: float) -> bool:
        """Whether a run that costs no more than queueing it may be made now, without a slot."""
        if self.free and not self.waiting:
            return True
        rivals = [*self._line.priorities[:1], *(grant.priority for grant in self.running)]
        if ticket.priority > min(rivals) or now < self._may_pass_at:
            return False
        seconds = max(ticket.workload.expected(), BRIEF)
        self._may_pass_at = max(self._may_pass_at, now - _PASSING_BURST) + seconds / _PASSING_SHARE
        return True

    def take(self, now: float) -> Grant | None:
        while self.is_ready():
            head = self._line.first()
            has_slot = self._has_slot_for(head.priority)
            starved = self._starved(now) if has_slot else None
            head = starved or head
            # With no rival for the slot the device tries anyway, which also corrects its estimate.
            has_rivals = head.crowd > self.slots and self._line.rivals(head) >= max(self.free, 1)
            if head.deadline <= now or (has_rivals and self._is_hopeless(head, now, 0.0)):
                self.remove(head)
                self._observer.hopeless(head)
                continue
            if not has_slot and (victim := self._victim(head.priority)):
                self._preempt(victim)
            self._note_passing(head, now)
            return self._grant(head, now, may_yield=not (starved or head.has_starved))
        return None

    def narrow(self, grant: Grant) -> None:
        """Take back all but one of a new grant's slots."""
        self.free += grant.width - 1
        grant.width = 1

    def finish(self, grant: Grant, seconds: float, now: float, *, completed: bool) -> None:
        if grant.preempted:
            self.preempted.remove(grant)
        else:
            self.running.remove(grant)
            self.free += grant.width
        self._charge(grant, seconds * grant.width - grant.expected)
        # A run that was cut short still shows an estimate to be too low.
        if seconds > 0 and (completed or seconds > grant.expected):
            work = grant.tickets[0].workload
            if len(grant.tickets) == 1:
                work.observe(grant.width, seconds, now)
            else:
                work.observe_batch(grant.size, seconds, now)
        self._resume()

    def rescues(self, grant: Grant, seconds: float, now: float) -> bool:
        """Whether to stop a yielding run that has had almost no time, and make it again at par."""
        patience = self.patience(grant, now)
        if not patience:  # It is other programs that leave it no time.
            self._yielding_from = now + STALE
        return seconds >= patience

    def patience(self, grant: Grant, now: float) -> float:
        """The seconds that a yielding run must last before it is rescued."""
        if self._has_seen_more_urgent(grant.priority, now - PATIENCE):
            return max(PATIENCE, PATIENCE_IN_RUNS * grant.expected)
        return 0.0

    def _leave(self, ticket: Ticket) -> None:
        self._line.remove(ticket)
        self._pools.remove(ticket)

    def _grant(self, head: Ticket, now: float, may_yield: bool) -> Grant:
        work = head.workload
        may_yield = (
            may_yield and self._preemptive and work.costs.can_yield and now >= self._yielding_from
        )
        tickets, size = [head], work.size
        if head.pool is not None:
            longest = self._longest_batch(head.priority, now, may_yield)
            tickets, size = self._pools.gather(head, now, longest, self.free)
        for ticket in tickets:
            self._leave(ticket)
        alone = len(tickets) == 1
        grant = Grant(tickets, size, work.expected() if alone else work.costs.predict(size))
        if alone and self.free > 1 and not work.quick:
            grant.width = self._width(head, now)
        if may_yield and self._expects_more_urgent(head.priority, now):
            grant.niceness = _niceness(grant)
        for ticket in tickets:
            grant.members[ticket.group] = grant.members.get(ticket.group, 0) + 1
        self._charge(grant, grant.expected)
        self.free -= grant.width
        self.running.append(grant)
        return grant

    def _charge(self, grant: Grant, seconds: float) -> None:
        for group, count in grant.members.items():
            self._line.charge(grant.charged_at, group, seconds * count / len(grant.tickets))

    def _width(self, ticket: Ticket, now: float) -> int:
        """Share the slots among those who want them. Halving keeps the kinds of instance few."""
        work = ticket.workload
        crowd = len(self.waiting) + len(self.running) + len(self.preempted) + 1
        share = min(self.slots // max(crowd, ticket.crowd), self.free)
        width = self.slots if work.costs.can_widen else 1
        while width > 1 and not (width <= share and work.gains_from(width, now)):
            width //= 2
        return width

    def _has_slot_for(self, priority: int) -> bool:
        if self.preempted and any(grant.priority <= priority for grant in self.preempted):
            return False
        return self.free > 0

    def _victim(self, priority: int) -> Grant | None:
        """The least urgent run that a request of this priority may displace."""
        if not self._preemptive or len(self.preempted) >= _MAX_PREEMPTED_PER_SLOT * self.slots:
            return None
        victim = None
        for grant in self.running:
            if grant.priority > priority and not grant.tickets[0].workload.brief:
                victim, priority = grant, grant.priority
        return victim

    def _preempt(self, grant: Grant) -> None:
        self.running.remove(grant)
        self.preempted.append(grant)
        self.free += grant.width
        grant.preempted = True
        self._observer.preempted(grant)

    def _resume(self) -> None:
        while self.preempted:
            grant = min(self.preempted, key=lambda grant: grant.priority)
            if grant.width > self.free or (
                self.waiting and self._line.priorities[0] < grant.priority
            ):
                return
            self.preempted.remove(grant)
            self.running.append(grant)
            self.free -= grant.width
            grant.preempted = False
            self._observer.resumed(grant)

    def _starved(self, now: float) -> Ticket | None:
        oldest = next(iter(self.waiting))
        arrival, since = self._passed_over
        if arrival == oldest.arrival and now - since >= PATIENCE:
            return oldest if now - since >= PATIENCE_IN_RUNS * oldest.workload.expected() else None
        return None

    def _note_passing(self, head: Ticket, now: float) -> None:
        oldest = next(iter(self.waiting))
        if oldest is not head and oldest.arrival != self._passed_over[0]:
            self._passed_over = (oldest.arrival, now)

    def _is_hopeless(self, ticket: Ticket, now: float, work_ahead: float) -> bool:
        work = ticket.workload
        if ticket.deadline == math.inf or not work.is_known(now):
            return False
        needed = MARGIN * work.expected()
        if ticket.pool is not None and now - self._refused_at < _OVERLOAD:
            # Saving a request with a small batch would cost many others their deadlines.
            full = work.size * min(len(self.waiting) + 1, work.costs.max_rows // work.rows)
            longest = self._longest_batch(ticket.priority, now, may_yield=True)
            needed = max(needed, min(MARGIN * work.costs.predict(full), longest))
        is_hopeless = now + work_ahead / self.slots + needed > ticket.deadline
        if is_hopeless:
            self._refused_at = now
        return is_hopeless

    def _expects_more_urgent(self, priority: int, now: float) -> bool:
        return priority > self.most_urgent_model or self._has_seen_more_urgent(
            priority, now - STALE
        )

    def _has_seen_more_urgent(self, priority: int, since: float) -> bool:
        for other, seen in self._last_seen.items():  # noqa: SIM110 - `any` would triple the cost
            if other < priority and seen > since:
                return True
        return False

    def _note_timeout(self, ticket: Ticket, now: float) -> None:
        tightest, seen = self._tightest.get(ticket.priority, (math.inf, now))
        if ticket.due - now <= tightest or now - seen > STALE:
            self._tightest[ticket.priority] = (ticket.due - now, now)

    def _longest_batch(self, priority: int, now: float, may_yield: bool) -> float:
        """So that a request which cannot displace the batch can afford to wait for it."""
        limits = [
            timeout / 2
            for other, (timeout, seen) in self._tightest.items()
            if now - seen < STALE and (other >= priority or not may_yield)
        ]
        if not may_yield and self._expects_more_urgent(priority, now):
            limits.append(_LONGEST_UNYIELDING_BATCH)
        return min(limits, default=math.inf)


def _niceness(grant: Grant) -> int:
    """Two levels, so that normal work which gives way to urgent work still outranks bulk work."""
    work = grant.tickets[0].workload
    if grant.priority > Priority.NORMAL:
        return 19 if grant.expected > 2e-3 or not work.costs.predictable else 0
    # The trip to another thread can cost a scheduler tick, which only a long run makes up for.
    return 10 if grant.expected > 20e-3 or not work.costs.has_samples() else 0
