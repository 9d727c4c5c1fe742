"""Holding a low-power model to one run's worth of requests at a time."""

import math
from collections.abc import Callable
from time import monotonic
from typing import cast

from .._scheduling.line import Ticket
from .._scheduling.scheduler import Grant, Observer, Scheduler
from .call import Call


class _Place(Ticket):
    def __init__(self, call: Call) -> None:
        super().__init__(call.workload, call.priority, call.group, math.inf, call.due)
        self.pool = None
        self.call = call


class Turnstile:
    """Requests pass in a device's order. One more urgent than all inside goes straight through."""

    def __init__(self, room: int, on_pass: Callable[[Call], None]) -> None:
        self._scheduler = Scheduler(room, Observer(), preemptive=False)
        self._on_pass = on_pass
        self._inside: dict[Call, Grant | None] = {}
        self._waiting: dict[Call, _Place] = {}
        self._is_turning = False

    def lets_in(self, call: Call) -> bool:
        if call in self._inside:
            return True
        is_next = self._has_room() and not self._waiting
        if not is_next and self._outranks_all_inside(call):
            self._inside[call] = None
            return True
        self._waiting[call] = _Place(call)
        self._scheduler.add(self._waiting[call], monotonic())
        return bool(is_next and self._next_in())

    def promote(self, call: Call) -> None:
        if call not in self._waiting:
            return
        if self._outranks_all_inside(call):
            self._scheduler.remove(self._waiting.pop(call))
            self._inside[call] = None
            self._on_pass(call)
        else:
            self._scheduler.promote(self._waiting[call], call.priority, None)

    def leave(self, call: Call) -> None:
        if grant := self._inside.pop(call, None):
            self._scheduler.finish(grant, grant.expected, monotonic(), completed=False)
        if place := self._waiting.pop(call, None):
            self._scheduler.remove(place)
        if not self._is_turning:  # One that passes may be refused, and leave at once.
            self._is_turning = True
            while passing := self._next_in():
                self._on_pass(passing)
            self._is_turning = False

    def _outranks_all_inside(self, call: Call) -> bool:
        return all(call.priority < other.priority for other in self._inside)

    def _has_room(self) -> bool:
        """Those that went straight through count too, though they hold no slot."""
        return len(self._inside) < self._scheduler.slots

    def _next_in(self) -> Call | None:
        grant = self._scheduler.take(monotonic()) if self._has_room() else None
        if grant is None:
            return None
        call = cast(_Place, grant.tickets[0]).call
        del self._waiting[call]
        self._inside[call] = grant
        return call
