"""The owner of one loaded model's native handles."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from .._backends.protocol import Instance, Program
from .._device import Preference
from .._errors import CancelledByClose, ClosedError, InputError, LoadError
from .._loop import ThreadWaiter
from .._monitor import monitor
from .._profiling.channel import Subscription
from .budget import Budget
from .chores import Chore, Chores
from .door import Door
from .identity import Identity
from .loading import Loaded
from .op_profiles import OpProfiles
from .replicas import NARROW, Replica, Replicas, Seat
from .route import Route
from .shortcut import Shortcut
from .statistics import CANCELLED, WAITING
from .supervisor import Supervisor
from .turnstile import Turnstile

if TYPE_CHECKING:
    from .call import Call
    from .dispatcher import Dispatcher

T = TypeVar("T")
SignatureKey = str | int | None


class Actor:
    """One version of a model. Its requests wait for its device, and run on that one's threads."""

    def __init__(
        self,
        identity: Identity,
        loaded: Loaded,
        dispatcher: "Dispatcher",
        chores: Chores,
        budget: Budget,
        retire: Callable[["Actor"], object],
    ) -> None:
        self.identity = identity
        self.name, self.errors = identity.name, identity.errors
        self.tally = tally = identity.tally
        self.runtime = loaded.program.runtime
        self.annotations = loaded.program.annotations
        self.traits = loaded.program.traits
        self.placement = loaded.program.placement
        self.device = loaded.device
        self.routes = loaded.routes
        self.dispatcher = dispatcher
        self.chores = chores
        self.door = Door(identity.recipe.max_queue)
        self.turnstile: Turnstile | None = None
        if identity.recipe.settings.preference == Preference.LOW_POWER:
            self.turnstile = Turnstile(self.routes[0].costs.max_rows, dispatcher.enqueue)
        self.listeners: list[Subscription] = []
        self.op_profiles = OpProfiles(self)
        self.calls: dict[Call, None] = {}
        """Those that have not ended."""
        self.closed = False
        self.why_closed = f"model {self.name!r} is closed"
        self.disposal: Chore[None] | None = None
        self.replicas = Replicas(
            loaded.program, loaded.first, 2 * dispatcher.scheduler.slots, chores
        )
        self.shortcut = Shortcut(self.replicas.idle[NARROW], dispatcher, tally)
        self.supervisor = Supervisor(self, loaded, budget)
        self._opener = loaded.opener
        self._retire = retire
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
        self.refresh_shortcut()

    def refresh_shortcut(self) -> None:
        is_profiled = bool(self.op_profiles.listeners)
        self.shortcut.is_open = self.supervisor.is_serving and not (self.closed or is_profiled)

    def reserve_seat(self) -> Seat:
        """Inside the monitor."""

        def on_leave(seat: Seat) -> None:
            self.replicas.vacate(seat)
            self.check_quiet()

        self.replicas.seats.add(seat := Seat(on_leave))
        return seat

    def ask(self, question: Callable[["Actor", Program, Instance], T]) -> Chore[T]:
        """Inside the monitor: put a question to an instance, on another thread."""

        def answer() -> T:
            try:
                program, replica = self._borrow_once_loaded()
                try:
                    replica = replica or Replica(program.instantiate(1), NARROW)
                    return question(self, program, replica.instance)
                finally:
                    with monitor:
                        self.replicas.give_back(replica)
            finally:
                with monitor:
                    self.count_job(-1)

        if self.closed:
            raise ClosedError(self.why_closed)
        chore = self.chores.start("ask", answer)
        self.count_job(+1)
        return chore

    def _borrow_once_loaded(self) -> tuple[Program, Replica | None]:
        waiter = ThreadWaiter()
        with monitor:
            self.supervisor.when_settled(waiter)
        waiter.wait()
        with monitor:
            if self.replicas.program is None:
                raise (
                    ClosedError(self.why_closed)
                    if self.closed
                    else LoadError(f"model {self.name!r} is {self.supervisor.health}")
                )
            return self.replicas.program, self.replicas.borrow(NARROW)

    def is_in_use(self, blocked_too: bool = True) -> bool:
        if self._jobs or self.replicas.seats:
            return True
        return bool(self.calls) and (blocked_too or any(c.state == WAITING for c in self.calls))

    def count_job(self, change: int) -> None:
        """Inside the monitor."""
        self._jobs += change
        if not self._jobs:
            self.check_quiet()

    def check_quiet(self) -> None:
        """Inside the monitor, whenever a use of it ends."""
        if self.closed:
            if not self._jobs:
                self._drained.set()
        elif not self.is_in_use():
            if self.identity.actor is self:
                self.supervisor.note_quiet()
            else:
                self._retire(self)

    def stop_serving(self) -> None:
        """Inside the monitor: refuse new requests and cancel the outstanding ones."""
        self.closed = True
        self.supervisor.stop()
        self.dispatcher.cancel_all(self)
        self.be_heard_by([])
        self.check_quiet()

    def dispose(self) -> None:
        """After `stop_serving`, wait for native code to return, however long, and free it all."""
        for is_last in (False, True):  # A load that was under way may yet attach another program.
            if is_last:
                self._drained.wait()
            with monitor:
                close = self.replicas.detach()
            close()
        with monitor:
            self.supervisor.close()
        self._opener.close()
        for route in self.routes:
            route.binder.drop_weights()

    def disown(self) -> None:
        """In a forked child."""
        self.closed, self.shortcut.is_open = True, False
        self.why_closed = "an engine does not survive a fork; open a new one in the child process"
        for call in self.calls:
            call.state, call.outcome = CANCELLED, CancelledByClose(self.why_closed)
        if self.replicas.program:
            self.replicas.program.disown()
