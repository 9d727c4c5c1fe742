"""Making a request, and waiting for it."""

import functools
import math
from collections.abc import Mapping
from time import monotonic

from trio.lowlevel import enable_ki_protection

from ._errors import AsyncEdgeError, InputError
from ._loop import ThreadWaiter, Waiter, checkpoint, forget, task_waiter
from ._monitor import monitor
from ._scheduling.terms import checked_priority, checked_timeout, current_terms
from ._tensors.binding import Result
from ._tensors.buffers import TensorBuffer
from ._tensors.inputs import as_array
from ._workers.actor import Actor, SignatureKey
from ._workers.call import Call
from ._workers.statistics import COMPLETED


def new_call(
    actor: Actor,
    inputs: object,
    signature: SignatureKey,
    priority: int | None,
    timeout: float | None,
    out: Mapping[str, TensorBuffer] | None,
    options: Mapping[str, object] | None,
) -> Call:
    """Check a request's arguments, and take a copy of its plain inputs."""
    now = monotonic()
    route = actor.route(signature)
    default_priority, default_timeout, group, label = current_terms.get()
    if priority is not None:
        priority = checked_priority(priority)
    else:
        priority = actor.identity.priority if default_priority is None else default_priority
    deadline = now + (default_timeout if timeout is None else checked_timeout(timeout))
    reads: list[TensorBuffer] = []
    operands = route.binder.inputs(inputs, reads)
    if out is not None:
        out = route.binder.out(out, reads)
    call = Call(actor, route, operands, reads, out, priority, group, label, now, deadline)
    if route.binder.float_io:
        call.unquantized = route.binder.to_be_quantized(inputs)
    if options:
        if not actor.traits.takes_run_options:
            raise InputError(f"the {actor.runtime} runtime takes no options for a run")
        call.options, call.pool = dict(options), None
    return call


def submit(call: Call, wait: bool) -> Call:
    """Return the request as it was submitted: to the next version, if its own has just retired."""
    while True:
        actor = call.actor
        with monitor:
            if not actor.closed or actor.identity.actor is actor:
                if call.unquantized:
                    del call.unquantized
                actor.dispatcher.submit(call, wait)
                return call
        signature, timeout = call.route.signature, call.deadline - monotonic()
        inputs = call.route.binder.as_given(call.inputs, call.unquantized)
        key = signature.key if len(actor.routes) > 1 else None
        moved = new_call(
            actor.identity.actor, inputs, key, call.priority, timeout, call.out, call.options
        )
        moved.waiters, moved.cancel_when, moved.due = call.waiters, call.cancel_when, call.due
        call = moved


async def make(call: Call, wait: bool) -> Result:
    """Submit a request on behalf of this task, and cancel it if the task is cancelled."""
    if call.workload.quick and (shortcut := call.actor.shortcut).offer(call):
        try:
            if call.unquantized:  # Other tasks may change the caller's arrays meanwhile.
                call.unquantized = {k: as_array(v, k).copy() for k, v in call.unquantized.items()}
            await checkpoint()
        except BaseException:
            monitor.post(functools.partial(shortcut.withdraw, call))
            raise
        if call.outcome is None:
            with monitor:
                shortcut.run(call)
        if call.outcome is not None:
            return call.unwrap()

    waiter = task_waiter()
    patience = waiter.seconds_until_cancelled()
    if patience != math.inf:
        if patience <= 0:
            await checkpoint()
        call.due = min(call.due, monotonic() + patience)
    call.refuse_if_locked_by_this_task()
    call.waiters.append(waiter)
    try:
        call = submit(call, wait)
        await waiter.wait()
    except AsyncEdgeError:
        await checkpoint()  # So that retrying in a loop lets other tasks run.
        raise
    except BaseException:
        _cancel(call)
        raise
    return call.unwrap()


def _cancel(call: Call) -> None:
    monitor.post(lambda: call.actor.dispatcher.cancel(call))


class Request:
    """A request that goes on whether or not anyone waits for it. Any thread may use it."""

    __slots__ = ("_call",)

    def __init__(self, call: Call) -> None:
        self._call = call

    @property
    def id(self) -> int:
        """As events name it."""
        return self._call.id

    def done(self) -> bool:
        with monitor:
            return self._call.state >= COMPLETED

    @enable_ki_protection
    def cancel(self) -> None:
        """Stop the work, wherever the back end can. A request that has ended stays as it is."""
        _cancel(self._call)

    @enable_ki_protection
    async def result(self) -> Result:
        """Wait for the result. Cancelling this wait leaves the request running."""
        self._call.refuse_if_locked_by_this_task()
        waiter = task_waiter()
        if not self._watch(waiter):
            await checkpoint()
            return self._call.unwrap()
        try:
            await waiter.wait()
        except BaseException:
            forget(waiter, self._call.waiters)
            raise
        return self._call.unwrap()

    def wait(self, timeout: float | None = None) -> Result:
        """Block this thread for the result.

        After `timeout` seconds this raises a plain `TimeoutError`, and the request goes on.
        Ctrl-C cancels it.
        """
        waiter = ThreadWaiter()
        try:
            if self._watch(waiter) and not waiter.wait(timeout):
                forget(waiter, self._call.waiters)
                if not self.done():
                    raise TimeoutError(f"no result after {timeout} s; the request goes on")
        except KeyboardInterrupt:
            self.cancel()
            raise
        return self._call.unwrap()

    def _watch(self, waiter: Waiter) -> bool:
        with monitor:
            if self._call.state >= COMPLETED:
                return False
            self._call.waiters.append(waiter)
            return True
