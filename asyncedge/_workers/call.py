"""One request, from when it is made until it has ended and let go of its memory."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._errors import AsyncEdgeError, InferenceError
from .._loop import Waiter, current_task
from .._monitor import monitor
from .._scheduling.line import Ticket
from .._tensors.binding import Operand, Result
from .._tensors.buffers import TensorBuffer
from .._tensors.locks import Claim
from .._tensors.specs import Array
from .alarms import Alarm
from .replicas import Seat
from .route import Route
from .statistics import OUTSIDE

if TYPE_CHECKING:
    from .actor import Actor
    from .job import Job

_identifiers = itertools.count(1)


class Call(Ticket):
    """Only its dispatcher changes it, inside the monitor."""

    # Most requests leave these as they are, and a class attribute costs them nothing.
    state: int = OUTSIDE
    outcome: Result | AsyncEdgeError | None = None
    is_beyond_room = False
    claims: Sequence[Claim] = ()
    alarm: Alarm | None = None
    job: "Job | None" = None
    seat: Seat | None = None
    options: Mapping[str, object] | None = None
    cancel_when: Callable[[], object] | None = None
    unquantized: Mapping[str, object] = {}
    """Kept until it is submitted, as the model's next version may have other scales."""

    def __init__(
        self,
        actor: "Actor",
        route: Route,
        inputs: list[Operand],
        reads: Sequence[TensorBuffer],
        out: Mapping[str, TensorBuffer] | None,
        priority: int,
        group: Hashable,
        label: str | None,
        made_at: float,
        deadline: float,
    ) -> None:
        workload = route.workload(inputs)
        Ticket.__init__(self, workload, priority, group, deadline, deadline)
        if route.shared_inputs:
            self.pool = route.pool(workload, inputs)
        self.id = next(_identifiers)
        self.actor = actor
        self.route = route
        self.inputs = inputs
        self.reads = reads
        self.out = out
        self.own_priority = priority
        """Its `priority` rises above this while a more urgent request needs its buffers."""
        self.label = label
        self.made_at = made_at
        self.waiters: list[Waiter] = []

    def unwrap(self) -> Result:
        outcome = self.outcome
        if type(outcome) is Result:
            return outcome
        assert isinstance(outcome, AsyncEdgeError)
        # A copy, as a raised error's traceback would tie this call and its caller's frames up in
        # a cycle, and keep their arrays until the next collection.
        raise type(outcome)(*outcome.args) from outcome.__cause__

    def refuse_if_locked_by_this_task(self) -> None:
        if self.reads or self.out:
            task = current_task()
            with monitor:
                for buffer in (*self.reads, *(self.out or {}).values()):
                    buffer._refuse_if_held(task)


def results_of(
    calls: Sequence[Call], run: Callable[[Sequence[Array], Mapping[str, Array] | None], list[Array]]
) -> list[Result]:
    """Serve one request, or several of one pool, with a single `run(inputs, out)`."""
    first = calls[0]
    binder, merger = first.route.binder, first.route.merger
    if merger is None or len(calls) == 1:
        own: list[Any] = binder.arrays(first.inputs, True) if first.reads else first.inputs
        outputs = run(own, binder.targets(first.out) if first.out else None)
        return [binder.result(outputs, first.out)]
    inputs: list[Any] = [binder.arrays(c.inputs) if c.reads else c.inputs for c in calls]
    extents = [call.workload.extent for call in calls]
    outputs = run(merger.merge(inputs, extents), None)
    try:
        parts = merger.split(outputs, extents)
    except InferenceError:
        first.route.stop_padding()
        raise
    return [binder.result(part, call.out) for part, call in zip(parts, calls, strict=True)]


def _blockers(call: Call) -> Iterator[Call]:
    """The requests that it waits for, directly or behind tasks that wait for the same locks."""
    seen, unvisited = set(call.claims), list(call.claims)
    while unvisited:
        claim = unvisited.pop()
        for blocker in () if claim.granted else claim.lock.blockers(claim):
            if isinstance(blocker.owner, Call):
                yield blocker.owner
            elif blocker not in seen:
                seen.add(blocker)
                unvisited.append(blocker)


def lend_priority(call: Call) -> None:
    """Make all that a blocked request waits for, directly or not, as urgent as it is."""
    lenders = [call]
    while lenders:
        for blocker in list(_blockers(lenders.pop())):  # A promotion can end a request.
            if blocker.priority > call.priority:
                blocker.actor.dispatcher.promote(blocker, call.priority)
                lenders.append(blocker)


def waits_for(calls: Iterable[Call], identity: object) -> bool:
    """Whether any of them waits for a buffer that a request of this model has yet to let go of."""
    seen = set(calls)
    unvisited = list(seen)
    while unvisited:
        for blocker in _blockers(unvisited.pop()):
            if blocker.actor.identity is identity:
                return True
            if blocker not in seen:
                seen.add(blocker)
                unvisited.append(blocker)
    return False
