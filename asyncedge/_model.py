"""A loaded model, as its users see it."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self

from trio.lowlevel import enable_ki_protection

from ._monitor import monitor
from ._request import Request, make, new_call
from ._scheduling.terms import checked_priority
from ._sequence import Sequence
from ._tensors.binding import Result
from ._tensors.buffers import TensorBuffer
from ._tensors.specs import Signature, TensorSpec
from ._workers.actor import Actor, SignatureKey
from ._workers.roster import Roster
from ._workers.route import Route
from ._workers.statistics import Statistics


class Model:
    """Made by `Engine.load`. Any task on any loop may use it, and `submit` suits any thread."""

    def __init__(self, actor: Actor, roster: Roster) -> None:
        self._actor = actor
        self._roster = roster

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
        return self._actor.route(None).signature.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """Of a model with one signature."""
        return self._actor.route(None).signature.outputs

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
        options: Mapping[str, object] | None = None,
    ) -> Result:
        """Run the model once. Cancelling this returns at once and stops the work.

        Args:
            inputs: A mapping by name, or one array for a model with one input.
            signature: Its key or index, if the model has several.
            priority: From 0, the most urgent, to 1000.
            timeout: Seconds until `DeadlineExceeded`, which comes early if there is no hope.
            out: Buffers to write outputs to, in place of returning them.
            wait: Whether to wait for room in a full queue, or raise `Overloaded`.
            options: The runtime's own options for this run.
        """
        call = new_call(self._actor, inputs, signature, priority, timeout, out, options)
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
        options: Mapping[str, object] | None = None,
        cancel_when: Callable[[], object] | None = None,
    ) -> Request:
        """Start a request from any thread, with the arguments of `run`.

        It never blocks. With `wait=True` the request itself waits for room in a full queue.
        `cancel_when` is a cheap predicate, which other threads call while it waits and runs.
        """
        call = new_call(self._actor, inputs, signature, priority, timeout, out, options)
        call.cancel_when = cancel_when
        with monitor:
            call.actor.dispatcher.submit(call, wait)
        return Request(call)

    def open_sequence(
        self,
        state: Mapping[str, str] | None = None,
        initial: Mapping[str, Any] | None = None,
        *,
        signature: SignatureKey = None,
    ) -> Sequence:
        """Start a stream of runs that carries state. Use it with `async with`, or `aclose` it.

        Args:
            state: Maps each state output to the input that it feeds. Omit it for hidden state.
            initial: Values for those inputs, by name. By default zeros, with dynamic axes of 1.
            signature: The one that its steps use, unless they name another.
        """
        return Sequence(self._actor, state or {}, initial or {}, signature)

    def create_input_buffers(self, signature: SignatureKey = None) -> dict[str, TensorBuffer]:
        """A buffer for each input. A dynamic axis has length 1."""
        route = self._actor.route(signature)
        return _buffers(route, route.signature.inputs)

    def create_output_buffers(self, signature: SignatureKey = None) -> dict[str, TensorBuffer]:
        """A buffer for each output. A dynamic axis has length 1."""
        route = self._actor.route(signature)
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


def _buffers(route: Route, specs: Mapping[str, TensorSpec]) -> dict[str, TensorBuffer]:
    return {
        name: TensorBuffer.allocate(
            spec.smallest_shape,
            route.binder.dtype_for_caller(spec),
        )
        for name, spec in specs.items()
    }
