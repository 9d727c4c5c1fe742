"""The owner of one loaded model's native handles."""

import threading
from typing import TYPE_CHECKING

from .._errors import InputError
from .chores import Chore
from .door import Door
from .loading import Loaded
from .replicas import NARROW, Replicas
from .route import Route
from .shortcut import Shortcut
from .statistics import Tally

if TYPE_CHECKING:
    from .call import Call
    from .dispatcher import Dispatcher

SignatureKey = str | int | None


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
        self.traits = loaded.program.traits
        self.routes = loaded.routes
        self.dispatcher = dispatcher
        self.priority = priority
        self.door = Door(max_queue)
        self.tally = tally
        self.calls: dict[Call, None] = {}
        """Those that have not ended."""
        self.closed = False
        self.disposal: Chore[None] | None = None
        self.replicas = Replicas(loaded.program, loaded.first, 2 * dispatcher.scheduler.slots)
        self.shortcut = Shortcut(self.replicas.idle[NARROW], dispatcher.scheduler, tally)
        self._jobs = 0
        self._drained = threading.Event()
        self._by_key: dict[SignatureKey, Route] = {}
        for route in self.routes:
            self._by_key[route.signature.key] = self._by_key[route.signature.index] = route
        if len(self.routes) == 1:
            self._by_key[None] = self.routes[0]

    def route(self, signature: SignatureKey) -> Route:
        try:
            return self._by_key[signature]
        except KeyError:
            fault = "several signatures" if signature is None else f"no signature {signature!r}"
            keys = [route.signature.key for route in self.routes]
            raise InputError(f"model {self.name!r} has {fault}; choose one of {keys}") from None

    def count_job(self, change: int) -> None:
        """Inside the monitor. While there are any, its handles stay alive."""
        self._jobs += change
        if self.closed and not self._jobs:
            self._drained.set()

    def stop_serving(self) -> None:
        """Inside the monitor: refuse new requests and cancel the outstanding ones."""
        self.closed = True
        self.shortcut.is_open = False
        self.dispatcher.cancel_all(self)
        self.count_job(0)

    def dispose(self) -> None:
        """After `stop_serving`, wait for native code to return, however long, and free it all."""
        self._drained.wait()
        self.replicas.close()
