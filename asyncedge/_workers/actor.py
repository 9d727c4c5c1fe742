"""The owner of one loaded model's native handles."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import attrs

from .._backends.protocol import Instance
from .._device import Preference
from .._errors import ClosedError, InputError
from .._loop import checkpoint
from .._monitor import monitor
from .._profiling.channel import Subscription
from .chores import Chore, Chores
from .door import Door
from .error_log import ErrorLog
from .loading import Loaded, Recipe
from .op_profiles import OpProfiles
from .replicas import NARROW, Replicas
from .route import Route
from .shortcut import Shortcut
from .statistics import Tally
from .turnstile import Turnstile

if TYPE_CHECKING:
    from .call import Call
    from .dispatcher import Dispatcher

T = TypeVar("T")
SignatureKey = str | int | None


@attrs.define(eq=False)
class Identity:
    """What a model keeps, whichever actor serves it."""

    name: str
    priority: int
    max_queue: int
    recipe: Recipe
    tally: Tally
    errors: ErrorLog = attrs.Factory(ErrorLog)


class Actor:
    """Its requests wait in its device's scheduler, and run on that device's threads."""

    def __init__(
        self, identity: Identity, loaded: Loaded, dispatcher: "Dispatcher", chores: Chores
    ) -> None:
        self.identity = identity
        self.name, self.errors = identity.name, identity.errors
        self.tally = tally = identity.tally
        self.program = loaded.program
        self.traits = loaded.program.traits
        self.placement = loaded.program.placement
        self.device = loaded.device
        self.routes = loaded.routes
        self.dispatcher = dispatcher
        self.chores = chores
        self.door = Door(identity.max_queue)
        self.turnstile: Turnstile | None = None
        if identity.recipe.settings.preference == Preference.LOW_POWER:
            self.turnstile = Turnstile(self.routes[0].costs.max_rows, dispatcher.enqueue)
        self.listeners: list[Subscription] = []
        self.op_profiles = OpProfiles(self)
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

    def be_heard_by(self, subscriptions: list[Subscription]) -> None:
        """Inside the monitor."""
        self.listeners = [s for s in subscriptions if s.wants(self.name, self.identity)]
        profiling = [s for s in self.listeners if s.ops_every and self.traits.profiles]
        self.op_profiles.listeners = profiling
        self.op_profiles.flush()
        self.shortcut.is_open = not (self.closed or profiling)

    async def ask(self, question: Callable[[Instance], T]) -> T:
        """Put a question to an instance, on another thread."""

        def answer() -> T:
            replica = None
            try:
                with monitor:
                    replica = self.replicas.borrow(NARROW)
                replica = replica or self.replicas.make(NARROW)
                return question(replica.instance)
            finally:
                with monitor:
                    if replica:
                        self.replicas.give_back(replica)
                    self.count_job(-1)

        await checkpoint()
        with monitor:
            if self.closed:
                raise ClosedError(f"model {self.name!r} is closed")
            chore = self.chores.start("ask", answer)
            self.count_job(+1)
        return await chore.result()

    def count_job(self, change: int) -> None:
        """Inside the monitor. While there are any, its handles stay alive."""
        self._jobs += change
        if self.closed and not self._jobs:
            self._drained.set()

    def stop_serving(self) -> None:
        """Inside the monitor: refuse new requests and cancel the outstanding ones."""
        self.closed = True
        self.dispatcher.cancel_all(self)
        self.be_heard_by([])
        self.count_job(0)

    def dispose(self) -> None:
        """After `stop_serving`, wait for native code to return, however long, and free it all."""
        self._drained.wait()
        self.replicas.close()
