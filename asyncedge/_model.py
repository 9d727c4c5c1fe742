"""A loaded model, as its users see it."""

import math
from collections.abc import Mapping
from time import monotonic
from types import MappingProxyType
from typing import Any, Self

from trio.lowlevel import enable_ki_protection

from ._errors import AsyncEdgeError, InputError
from ._loop import checkpoint, current_task, task_waiter
from ._monitor import monitor
from ._request import Request
from ._scheduling.terms import checked_priority, checked_timeout, current_terms
from ._tensors.binding import Result
from ._tensors.buffers import TensorBuffer
from ._tensors.specs import Signature, TensorSpec
from ._workers.actor import Actor
from ._workers.call import Call
from ._workers.roster import Roster
from ._workers.route import Route
from ._workers.statistics import Statistics

SignatureKey = str | int | None


class Model:
    """Made by `Engine.load`. Any task on any loop may use it, and `submit` suits any thread."""

    def __init__(self, actor: Actor, roster: Roster) -> None:
        self._actor = actor
        self._roster = roster
        self._routes: dict[SignatureKey, Route] = {}
        for route in actor.routes:
            self._routes[route.signature.key] = self._routes[route.signature.index] = route
        if len(actor.routes) == 1:
            self._routes[None] = actor.routes[0]

    @property
    def name(self) -> str:
        return self._actor.name

    @property
    def runtime(self) -> str:
        """`"litert"`, `"tflite"` or `"onnxruntime"`."""
        return self._actor.program.runtime

    @property
    def signatures(self) -> Mapping[str, Signature]:
        return MappingProxyType({r.signature.key: r.signature for r in self._actor.routes})

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """Of a model with one signature."""
        return self._route(None).signature.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """Of a model with one signature."""
        return self._route(None).signature.outputs

    @property
    def priority(self) -> int:
        """For requests that are given no other. A change affects only later ones."""
        return self._actor.priority

    @priority.setter
    def priority(self, priority: int) -> None:
        self._roster.set_priority(self._actor, checked_priority(priority))

    def statistics(self) -> Statistics:
        tally = self._actor.tally
        with monitor:
            return tally.snapshot(tally.latencies)

    @enable_ki_protection
    async def run(
        self,
        inputs: Any,
        *,
        signature: SignatureKey = None,
        priority: int | None = None,
        timeout: float | None = None,
        out: Mapping[str, TensorBuffer] | None = None,
        wait: bool = True,
    ) -> Result:
        """Run the model once. Cancelling this returns at once and stops the work.

        Args:
            inputs: A mapping by name, or one array for a model with one input.
            signature: Its key or index, if the model has several.
            priority: From 0, the most urgent, to 1000.
            timeout: Seconds until `DeadlineExceeded`, which comes early if there is no hope.
            out: Buffers to write outputs to, in place of returning them.
            wait: Whether to wait for room in a full queue, or raise `Overloaded`.
        """
        call = self._call(inputs, signature, priority, timeout, out)
        if call.workload.brief and not (call.reads or out):
            shortcut = call.actor.shortcut
            if call.pool is not None:
                shortcut.offer(call)
            try:
                await checkpoint()
            except BaseException:
                shortcut.withdraw(call)
                raise
            if call.outcome is None:
                with monitor:
                    shortcut.run(call)
            if call.outcome is not None:
                return call.unwrap()
        return await make(call, wait)

    @enable_ki_protection
    def submit(
        self,
        inputs: Any,
        *,
        signature: SignatureKey = None,
        priority: int | None = None,
        timeout: float | None = None,
        out: Mapping[str, TensorBuffer] | None = None,
        wait: bool = False,
    ) -> Request:
        """Start a request from any thread, with the arguments of `run`.

        It never blocks. With `wait=True` the request itself waits for room in a full queue.
        """
        call = self._call(inputs, signature, priority, timeout, out)
        with monitor:
            call.actor.dispatcher.submit(call, wait)
        return Request(call)

    def _call(
        self,
        inputs: object,
        signature: SignatureKey,
        priority: int | None,
        timeout: float | None,
        out: Mapping[str, TensorBuffer] | None,
    ) -> Call:
        now = monotonic()
        actor = self._actor
        route = self._routes.get(signature) or self._route(signature)
        default_priority, default_timeout, group, label = current_terms.get()
        if priority is not None:
            priority = checked_priority(priority)
        else:
            priority = actor.priority if default_priority is None else default_priority
        deadline = now + (default_timeout if timeout is None else checked_timeout(timeout))
        reads: list[TensorBuffer] = []
        operands = route.binder.inputs(inputs, reads)
        if out is not None:
            out = route.binder.out(out, reads)
        return Call(actor, route, operands, reads, out, priority, group, label, now, deadline)

    def _route(self, signature: SignatureKey) -> Route:
        if signature not in self._routes:
            fault = "several signatures" if signature is None else f"no signature {signature!r}"
            raise InputError(
                f"model {self.name!r} has {fault}; choose one of {list(self.signatures)}"
            )
        return self._routes[signature]

    def create_input_buffers(self, signature: SignatureKey = None) -> dict[str, TensorBuffer]:
        """A buffer for each input. A dynamic axis has length 1."""
        route = self._route(signature)
        return _buffers(route, route.signature.inputs)

    def create_output_buffers(self, signature: SignatureKey = None) -> dict[str, TensorBuffer]:
        """A buffer for each output. A dynamic axis has length 1."""
        route = self._route(signature)
        return _buffers(route, route.signature.outputs)

    async def aclose(self) -> None:
        """Cancel this model's outstanding requests, and free its memory."""
        await self._roster.dismiss(self._actor)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Model {self.name!r} on {self.runtime}>"


async def make(call: Call, wait: bool) -> Result:
    """Submit a request on behalf of this task, and cancel it if the task is cancelled."""
    waiter = task_waiter()
    patience = waiter.seconds_until_cancelled()
    if patience != math.inf:
        if patience <= 0:
            await checkpoint()
        call.due = min(call.due, monotonic() + patience)
    if call.reads or call.out:
        call.refuse_if_locked_by(current_task())
    dispatcher = call.actor.dispatcher
    call.waiters.append(waiter)
    try:
        with monitor:
            dispatcher.submit(call, wait)
    except AsyncEdgeError:
        await checkpoint()  # So that retrying in a loop lets other tasks run.
        raise
    try:
        await waiter.wait()
    except BaseException:
        with monitor:
            dispatcher.cancel(call)
        raise
    return call.unwrap()


def _buffers(route: Route, specs: Mapping[str, TensorSpec]) -> dict[str, TensorBuffer]:
    return {
        name: TensorBuffer.allocate(
            [1 if size is None else size for size in spec.shape or ()],
            route.binder.dtype_for_caller(spec),
        )
        for name, spec in specs.items()
    }
