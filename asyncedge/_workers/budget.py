"""Keeping the loaded models within an engine's memory budget."""

import math
from time import monotonic
from typing import TYPE_CHECKING

from .._errors import LoadError
from .._loop import ThreadWaiter
from .._monitor import monitor
from .opening import Interrupter

if TYPE_CHECKING:
    from .supervisor import Supervisor

# How long a model waits for busy ones to fall idle and give up their room.
PATIENCE_SECONDS = 5.0
_FREEING_SECONDS = 5.0


class Charge:
    """The memory of one loaded model, or of one that is about to be."""

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.size = 0
        self.supervisor: Supervisor | None = None


class Budget:
    """Call its methods inside the monitor, but for `make_room`."""

    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit
        self._charges: dict[Charge, None] = {}
        self._waiters: dict[ThreadWaiter, tuple[Charge, int]] = {}

    def make_room(self, charge: Charge, size: int, interrupter: Interrupter) -> None:
        if size > self.limit:
            raise LoadError(f"it needs {_mb(size)}, and the memory_budget is {_mb(self.limit)}")
        deadline = monotonic() + PATIENCE_SECONDS
        while not interrupter.is_set:
            with monitor:
                if self._excess(charge, size, leaving_too=True) <= 0:
                    charge.size, self._charges[charge] = size, None
                    return
                if charge in self._charges:  # Or two loads could each wait for the other's part.
                    self.release(charge)
                self._evict_for(charge, size)
                # Room that is being freed is worth a longer wait, though its run may have hung.
                is_coming = self._excess(charge, size, leaving_too=False) <= 0
                if monotonic() > deadline + is_coming * _FREEING_SECONDS:
                    raise LoadError(
                        f"it needs {_mb(size)}, and the memory_budget of {_mb(self.limit)} is held "
                        "by models that are busy or have open sequences"
                    )
                waiter = ThreadWaiter()
                self._waiters[waiter] = (charge, size)
            waiter.wait(0.1)
            with monitor:
                self._waiters.pop(waiter, None)

    def _excess(self, charge: Charge, size: int, leaving_too: bool) -> float:
        """The version that a reload replaces must go on serving, so it does not count."""
        return (
            size
            - self.limit
            + sum(
                other.size
                for other in self._charges
                if other.owner is not charge.owner
                and (leaving_too or not (other.supervisor and other.supervisor.is_leaving))
            )
        )

    def _evict_for(self, charge: Charge, size: int) -> None:
        sizes = {
            c.supervisor: c.size
            for c in self._charges
            if c.supervisor
            and c.owner is not charge.owner
            and c.supervisor.can_make_room_for(charge.owner)
        }
        if sum(sizes.values()) < self._excess(charge, size, leaving_too=False):
            return
        for supervisor in sorted(sizes, key=lambda s: (not s.is_idle(), s.used_at)):
            if self._excess(charge, size, leaving_too=False) > 0:
                supervisor.evict()

    def note_idle(self) -> None:
        """A busy model may be idle only for an instant, so this cannot wait for a waiter."""
        for charge, size in list(self._waiters.values()):
            self._evict_for(charge, size)

    def release(self, charge: Charge) -> None:
        self._charges.pop(charge, None)
        for waiter in self._waiters:
            waiter.wake()
        self._waiters.clear()


def _mb(size: float) -> str:
    return f"{size / 1e6:,.3g} MB" if size < 1e9 else f"{size / 1e6:,.0f} MB"
