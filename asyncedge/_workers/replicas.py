"""A model's instances, which jobs borrow one at a time."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from .. import _platform
from .._backends.protocol import Instance, Kind, Program
from .._monitor import monitor
from .chores import Chores

NARROW = Kind()
_SECONDS_BEFORE_KILLING = 1.0


class Replica:
    __slots__ = ("has_state", "instance", "kind", "profiled_runs")

    def __init__(self, instance: Instance, kind: Kind) -> None:
        self.instance = instance
        self.kind = kind
        self.has_state = False
        """A run has left hidden state in it."""
        self.profiled_runs: list[Any] = []
        """Those whose op timings it still holds."""


class Seat:
    """A sequence's hold on a model, and on the replica that has its hidden state."""

    def __init__(self, on_leave: Callable[["Seat"], None]) -> None:
        self.replica: Replica | None = None
        self.runs = 0
        self.is_lost = False
        self.holders = 1
        """The sequence, and its step that is under way."""
        self._on_leave = on_leave

    def let_go(self) -> None:
        """Inside the monitor."""
        self.holders -= 1
        if not self.holders:
            self._on_leave(self)


class Replicas:
    """Call its methods inside the monitor."""

    def __init__(self, program: Program, first: Instance, spares: int, chores: Chores) -> None:
        self.program: Program | None = None
        self.idle: defaultdict[Kind, list[Replica]] = defaultdict(list)
        self.seats: set[Seat] = set()
        self._spares = spares
        self._chores = chores
        self._loans = 0
        self._being_made: set[Kind] = set()
        self._to_close: list[Replica] = []
        self._all_back = threading.Event()
        self.attach(program, first)

    def attach(self, program: Program, first: Instance) -> None:
        self.program = program
        self.idle[NARROW].append(Replica(first, NARROW))

    def borrow(self, kind: Kind, seat: Seat | None = None) -> Replica | None:
        """Given `None`, the borrower makes one. Either way it owes a `give_back`."""
        self._loans += 1
        if seat and seat.replica:
            replica, seat.replica = seat.replica, None
            return replica
        idle = self.idle[kind]
        return idle.pop() if idle else None

    def give_back(self, replica: Replica | None, seat: Seat | None = None) -> None:
        self._loans -= 1
        if replica:
            self._store(replica, seat)
        if self.program is None and not self._loans:
            self._all_back.set()

    def has_room_for(self, replica: Replica) -> bool:
        """Whether it would be kept, if it were given back."""
        return self.program is not None and len(self.idle[replica.kind]) < self._spares

    def _store(self, replica: Replica, seat: Seat | None) -> None:
        if self.program is None:
            self._to_close.append(replica)
        elif seat in self.seats:
            seat.replica = replica
        elif self.has_room_for(replica):
            self.idle[replica.kind].append(replica)
        else:
            self.discard(replica)

    def prepare(self, kind: Kind, on_failure: Callable[[Exception], None]) -> None:
        """Make an idle one on another thread, unless one of that kind is being made."""
        program = self.program
        if program is None or kind in self._being_made:
            return

        def make() -> None:
            replica = None
            try:
                replica = Replica(program.instantiate_as(kind), kind)
            except Exception as error:
                on_failure(error)
            finally:
                with monitor:
                    self._being_made.remove(kind)
                    self.give_back(replica)

        with contextlib.suppress(RuntimeError):  # There is no thread to be had for now.
            self._chores.start("prepare", make)
            self._being_made.add(kind)
            self._loans += 1

    def discard(self, replica: Replica) -> None:
        """Close one on another thread. It counts as a loan until then, to keep its program open."""
        self._loans += 1
        self._chores.start("discard", lambda: self.close_borrowed(replica))

    def close_borrowed(self, replica: Replica) -> None:
        """In place of `give_back`, and outside the monitor."""
        replica.instance.close()
        _platform.return_free_memory()
        with monitor:
            self.give_back(None)

    def vacate(self, seat: Seat) -> None:
        self.seats.discard(seat)
        if replica := seat.replica:
            seat.replica = None
            self._store(replica, None)

    def detach(self) -> Callable[[], None]:
        """Give up the program. Return what frees it, however long its last run takes to end."""
        program, self.program = self.program, None
        if program is None:
            return lambda: None
        self._all_back.clear()
        for seat in self.seats:
            self._to_close += filter(None, [seat.replica])
            seat.replica = None
        for idle in self.idle.values():
            self._to_close += idle
            idle.clear()

        def close() -> None:
            if not is_unused and not self._all_back.wait(_SECONDS_BEFORE_KILLING):
                program.kill()
                self._all_back.wait()
            while self._to_close:
                self._to_close.pop().instance.close()
            program.close()
            _platform.return_free_memory()

        is_unused = not self._loans
        return close
