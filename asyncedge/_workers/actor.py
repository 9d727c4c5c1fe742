"""The owner of one loaded model's native handles."""

import contextlib
import threading
from collections import defaultdict
from typing import TYPE_CHECKING

from .. import _platform
from .._backends.protocol import Instance
from .._errors import LoadError
from .._monitor import monitor
from .chores import Chore
from .door import Door
from .loading import Loaded
from .shortcut import Shortcut
from .statistics import Tally

if TYPE_CHECKING:
    from .call import Call
    from .dispatcher import Dispatcher

# An instance's threads, and whether those besides its caller's give way to other work.
Kind = tuple[int, bool]
NARROW: Kind = (1, False)


class Replica:
    """An instance, which one job at a time borrows."""

    __slots__ = ("_has_state", "_used", "instance", "kind")

    def __init__(self, instance: Instance, kind: Kind, has_state: bool) -> None:
        self.instance = instance
        self.kind = kind
        self._has_state = has_state
        self._used = False

    def fresh_instance(self) -> Instance:
        if self._used:
            self.instance.reset()
        self._used = self._has_state
        return self.instance


class Actor:
    """Its requests wait in its device's scheduler, and run on that device's threads."""

    def __init__(
        self,
        name: str,
        loaded: Loaded,
        dispatcher: "Dispatcher",
        priority: int,
        max_queue: int,
        tally: Tally,
    ) -> None:
        self.name = name
        self.program = loaded.program
        self.routes = loaded.routes
        self.dispatcher = dispatcher
        self.priority = priority
        self.door = Door(max_queue)
        self.tally = tally
        self.calls: dict[Call, None] = {}
        """Those that have not ended."""
        self.closed = False
        self.disposal: Chore[None] | None = None
        self.idle: defaultdict[Kind, list[Replica]] = defaultdict(list)
        self.idle[NARROW].append(Replica(loaded.first, NARROW, self.program.traits.hidden_state))
        self.shortcut = Shortcut(self.idle[NARROW], dispatcher.scheduler, tally)
        self._jobs = 0
        self._drained = threading.Event()

    def borrow(self, width: int, yields: bool) -> Replica | None:
        """Inside the monitor. Given `None`, the borrower makes a new replica."""
        self._jobs += 1
        idle = self.idle[width, yields and width > 1]
        return idle.pop() if idle else None

    def new_replica(self, width: int, yields: bool) -> Replica:
        has_state = self.program.traits.hidden_state
        if width > 1:
            try:
                with _platform.lowering_new_threads() if yields else contextlib.nullcontext():
                    return Replica(self.program.instantiate(width), (width, yields), has_state)
            except (LoadError, OSError):  # More threads are a luxury.
                for route in self.routes:
                    route.costs.can_widen = False
        return Replica(self.program.instantiate(1), NARROW, has_state)

    def give_back(self, replica: Replica | None) -> None:
        """Inside the monitor."""
        self._jobs -= 1
        if replica:
            self.idle[replica.kind].append(replica)
        if self.closed and not self._jobs:
            self._drained.set()

    def stop_serving(self) -> None:
        """Inside the monitor: refuse new requests and cancel the outstanding ones."""
        self.closed = True
        self.shortcut.is_open = False
        self.dispatcher.cancel_all(self)
        if not self._jobs:
            self._drained.set()

    def dispose(self) -> None:
        """After `stop_serving`, wait for native code to return, however long, and free it all."""
        self._drained.wait()
        with monitor:
            replicas = [replica for idle in self.idle.values() for replica in idle]
            self.idle.clear()
        for replica in replicas:
            replica.instance.close()
        self.program.close()
        _platform.return_free_memory()
