"""A loaded model, as its users see it."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self, TypeVar

from trio.lowlevel import enable_ki_protection

from . import _layouts as layouts
from ._arguments import by_name
from ._backends.placement import Placement
from ._backends.protocol import Instance, OpenShape, Program
from ._backends.source import ModelSource, path_of
from ._device import Device
from ._errors import InputError
from ._layouts import BufferRequirements
from ._loop import checkpoint
from ._monitor import monitor
from ._request import Request, make, new_call, submit
from ._scheduling.terms import checked_priority
from ._sequence import Sequence
from ._tensors.binding import Result
from ._tensors.buffers import TensorBuffer
from ._tensors.specs import Shape, Signature, TensorSpec
from ._workers.actor import Actor, SignatureKey
from ._workers.error_log import ErrorLog
from ._workers.identity import Identity
from ._workers.roster import Roster
from ._workers.statistics import Statistics

T = TypeVar("T")


class Model:
    """Made by `Engine.load`. Any task on any loop may use it, and `submit` suits any thread."""

    def __init__(self, identity: Identity, roster: Roster) -> None:
        self._identity = identity
        self._roster = roster

    @property
    def _actor(self) -> Actor:
        return self._identity.actor

    @property
    def name(self) -> str:
        return self._actor.name

    @property
    def runtime(self) -> str:
        """`"litert"`, `"tflite"` or `"onnxruntime"`."""
        return self._actor.runtime

    @property
    def version(self) -> int:
        """1, and one more for each `reload`."""
        return self._identity.version

    @property
    def concurrency(self) -> int:
        """How many requests at once fill its device and its batches."""
        actor = self._actor
        return actor.dispatcher.scheduler.slots * actor.routes[0].costs.max_rows

    @property
    def pid(self) -> int | None:
        """Of its worker process, while it has one."""
        program = self._actor.replicas.program
        return program.pid if program else None

    @property
    def device(self) -> Device:
        return self._actor.device

    @property
    def placement(self) -> Placement:
        """Where its ops really run."""
        return self._actor.placement

    @property
    def errors(self) -> ErrorLog:
        """The runtime's messages from runs that failed."""
        return self._actor.errors

    @property
    def signatures(self) -> Mapping[str, Signature]:
        return MappingProxyType({r.signature.key: r.binder.visible for r in self._actor.routes})

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """Of a model with one signature."""
        return self._actor.route(None).binder.visible.inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """Of a model with one signature."""
        return self._actor.route(None).signature.outputs

    @property
    def priority(self) -> int:
        """For requests that are given no other. A change affects only later ones."""
        return self._actor.identity.priority

    @priority.setter
    def priority(self, priority: int) -> None:
        self._roster.set_priority(self._identity, checked_priority(priority))

    def statistics(self) -> Statistics:
        tally = self._actor.tally
        with monitor:
            return tally.snapshot(tally.latencies, self._actor.supervisor.health)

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
        call = new_call(self._identity.actor, inputs, signature, priority, timeout, out, options)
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
        call = new_call(self._identity.actor, inputs, signature, priority, timeout, out, options)
        call.cancel_when = cancel_when
        return Request(submit(call, wait))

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
        return Sequence(
            self._identity, by_name("state", state), by_name("initial", initial), signature
        )

    def input_shapes(self, signature: SignatureKey = None) -> dict[str, Shape]:
        """Those of the latest request. Before the first, a dynamic axis has length 1."""
        route = self._actor.route(signature)
        latest = dict(zip(route.signature.inputs, route.latest_shapes, strict=True))
        return {name: latest[name] for name in route.binder.visible.inputs}

    async def output_shapes(
        self, input_shapes: Mapping[str, Shape] | None = None, signature: SignatureKey = None
    ) -> dict[str, OpenShape | None]:
        """For these inputs, else the current ones. What only a run would tell is `None`."""
        return await self._ask(
            lambda actor, _, instance: layouts.output_shapes(
                actor.route(signature), instance, by_name("input_shapes", input_shapes)
            )
        )

    async def buffer_requirements(self, signature: SignatureKey = None) -> BufferRequirements:
        """What the runtime asks of each tensor's memory, at the current input shapes."""
        return await self._ask(
            lambda actor, _, instance: layouts.requirements(actor.route(signature), instance)
        )

    def create_input_buffers(self, signature: SignatureKey = None) -> dict[str, TensorBuffer]:
        """A buffer for each input. A dynamic axis has length 1."""
        binder = self._actor.route(signature).binder
        return layouts.buffers(binder, binder.visible.inputs)

    def create_output_buffers(self, signature: SignatureKey = None) -> dict[str, TensorBuffer]:
        """A buffer for each output. A dynamic axis has length 1."""
        binder = self._actor.route(signature).binder
        return layouts.buffers(binder, binder.visible.outputs)

    def annotations(self, signature: SignatureKey = None) -> dict[str, str]:
        """Hints for an NPU's dispatch library. Changes to this dict apply from the next run."""
        if not self._actor.traits.takes_annotations:
            raise InputError(f"the {self.runtime} runtime takes no dispatch annotations")
        return self._actor.annotations[self._actor.route(signature).signature.index]

    async def start_metrics(self, detail_level: int = 0) -> None:
        """Have the accelerator collect its own metrics, until `stop_metrics`."""
        if not isinstance(detail_level, int) or detail_level < 0:
            raise InputError(f"a detail level is an integer of 0 or more, got {detail_level!r}")
        await self._ask(lambda _, program, __: program.start_metrics(detail_level))

    async def stop_metrics(self) -> dict[str, object]:
        """What the accelerator reports, by name. The CPU reports nothing."""
        return await self._ask(lambda _, program, __: program.stop_metrics())

    async def _ask(self, question: Callable[[Actor, Program, Instance], T]) -> T:
        await checkpoint()
        with monitor:  # So that a reload cannot retire the version that is asked.
            chore = self._actor.ask(question)
        return await chore.result()

    async def reload(self, source: ModelSource) -> None:
        """Swap in a new version, loaded with the same options.

        Requests and sequences that the old one has are still its to answer. If the new one does
        not load, this raises and the old one goes on serving.
        """
        await self._roster.hire(source, path_of(source), self._identity)

    async def aclose(self) -> None:
        """Cancel this model's outstanding requests, and free its memory."""
        await self._roster.dismiss(self._identity)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Model {self.name!r} on {self.runtime}>"
