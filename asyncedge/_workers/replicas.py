"""A model's instances, which jobs borrow one at a time."""

import contextlib
from collections import defaultdict
from typing import Any, NamedTuple

from .. import _platform
from .._backends.protocol import Instance, Program
from .._monitor import monitor


class Kind(NamedTuple):
    threads: int = 1
    lowered: bool = False
    """Its pool threads give way to other work."""
    profiled: bool = False


NARROW = Kind()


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

    def __init__(self, replicas: "Replicas") -> None:
        self.replica: Replica | None = None
        self.runs = 0
        self._replicas = replicas

    def leave(self) -> None:
        with monitor:
            self._replicas.vacate(self)


class Replicas:
    """Call its methods inside the monitor, but for `make` and `close`."""

    def __init__(self, program: Program, first: Instance, spares: int) -> None:
        self.program = program
        self.idle: defaultdict[Kind, list[Replica]] = defaultdict(list)
        self.idle[NARROW].append(Replica(first, NARROW))
        self.seats: set[Seat] = set()
        self._spares = spares

    def borrow(self, kind: Kind, seat: Seat | None = None) -> Replica | None:
        """Given `None`, the borrower makes one."""
        if seat and seat.replica:
            replica, seat.replica = seat.replica, None
            return replica
        idle = self.idle[kind]
        return idle.pop() if idle else None

    def make(self, kind: Kind) -> Replica:
        with _platform.lowering_new_threads() if kind.lowered else contextlib.nullcontext():
            return Replica(self.program.instantiate(kind.threads, kind.profiled), kind)

    def give_back(self, replica: Replica, seat: Seat | None = None) -> None:
        if seat in self.seats:
            seat.replica = replica
        elif len(self.idle[replica.kind]) < self._spares:
            self.idle[replica.kind].append(replica)
        else:
            replica.instance.close()

    def reserve(self) -> Seat:
        seat = Seat(self)
        self.seats.add(seat)
        return seat

    def vacate(self, seat: Seat) -> None:
        self.seats.discard(seat)
        if replica := seat.replica:
            seat.replica = None
            self.give_back(replica)

    def close(self) -> None:
        """Once none is borrowed."""
        with monitor:
            for seat in list(self.seats):
                self.vacate(seat)
            replicas = [replica for idle in self.idle.values() for replica in idle]
            for idle in self.idle.values():
                idle.clear()
        for replica in replicas:
            replica.instance.close()
        self.program.close()
        _platform.return_free_memory()
