"""Which waiting requests run together."""

import itertools
import math
from collections.abc import Hashable

from .estimates import MARGIN
from .line import Ticket

# Below this, a batch is so quick that nothing is gained by limiting it.
_NEGLIGIBLE = 1e-3
# The padding that one more member may add, as a share of what a run of its own would cost extra.
_PADDING_ALLOWANCE = 0.25
_CANDIDATES_PER_PLACE = 4


class Pools:
    """Waiting tickets that may merge. Priorities never mix: the urgent would pay for it."""

    def __init__(self) -> None:
        self._pools: dict[tuple[object, int], dict[Hashable, dict[Ticket, None]]] = {}

    def add(self, ticket: Ticket) -> None:
        if ticket.pool is None:
            return
        groups = self._pools.setdefault((ticket.pool, ticket.priority), {})
        groups.setdefault(ticket.group, {})[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        if ticket.pool is None:
            return
        groups = self._pools[ticket.pool, ticket.priority]
        del groups[ticket.group][ticket]
        if not groups[ticket.group]:
            del groups[ticket.group]
            if not groups:
                del self._pools[ticket.pool, ticket.priority]

    def _candidates(self, head: Ticket) -> list[Ticket]:
        """The head's own group comes first, since the turn is that group's."""
        groups = self._pools[head.pool, head.priority]
        others = (tickets for group, tickets in groups.items() if group != head.group)
        tickets = itertools.chain(groups[head.group], itertools.chain.from_iterable(others))
        limit = _CANDIDATES_PER_PLACE * head.workload.costs.max_rows
        return [ticket for ticket in itertools.islice(tickets, limit) if ticket is not head]

    def gather(
        self, head: Ticket, now: float, longest: float, free_slots: int
    ) -> tuple[list[Ticket], int]:
        """A batch led by `head` that should take at most `longest` seconds, and its size."""
        work = head.workload
        costs = work.costs
        candidates = self._candidates(head)
        if not candidates:
            return [head], work.size
        cell = work.size / (work.rows * work.length)
        max_rows = costs.max_rows
        all_rows = work.rows + sum([ticket.workload.rows for ticket in candidates])
        full_size = math.ceil(min(all_rows, max_rows) * work.length * cell)
        rate = costs.predict(full_size) / full_size
        negligible_size = _NEGLIGIBLE / rate
        if free_slots > 1 and full_size > negligible_size:  # Leave the idle cores their part.
            max_rows = min(max_rows, math.ceil(all_rows / free_slots))
        max_size = max(costs.saturation(now), negligible_size)
        allowance = _PADDING_ALLOWANCE * costs.overhead()
        if any(ticket.workload.length != work.length for ticket in candidates):
            candidates.sort(key=lambda ticket: abs(ticket.workload.length - work.length))

        batch, rows, length = [head], work.rows, work.length
        finish_by = min(head.due, now + longest)
        for ticket in candidates:
            other = ticket.workload
            new_rows = rows + other.rows
            new_length = length if length >= other.length else other.length
            size = new_rows * new_length * cell
            if new_rows > max_rows or size > max_size:
                continue
            padding = size - (rows * length + other.rows * other.length) * cell
            if padding > allowance and size > negligible_size:
                continue
            due = finish_by if finish_by <= ticket.due else ticket.due
            if (
                due != math.inf
                and now + MARGIN * costs.predict(math.ceil(size), at_most=True) > due
            ):
                continue
            batch.append(ticket)
            rows, length, finish_by = new_rows, new_length, due
            if rows == max_rows:
                break
        return batch, math.ceil(rows * length * cell)
