"""The far end: a program and its instances, which a proxy drives by their numbers."""

import functools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import attrs

from ... import _platform
from ..._backends.placement import Placement
from ..._backends.protocol import Instance, Kind, Memory, Traits
from ..._device import Device
from ..._errors import InferenceError, Starved, StateLost
from ..._tensors.specs import Array, Signature
from ..opening import Opening
from ..yielding import Twins


@attrs.frozen
class Description:
    runtime: str
    signatures: Sequence[Signature]
    traits: Traits
    placement: Placement
    device: Device
    memory: list[tuple[list[Memory], list[Memory]]]
    used_weights: frozenset[str]
    resident_bytes: int
    side_files: list[Path]


class Order(NamedTuple):
    """All about a run but its tensors."""

    serial: int
    signature: int
    priority: int
    options: Mapping[str, object] | None
    annotations: dict[str, str]
    niceness: int
    patience: float
    continues: bool
    """The instance must have the hidden state that its last run left."""


@attrs.define
class _Slot:
    instance: Instance
    twins: Twins = attrs.Factory(Twins)
    running: int = 0
    has_run: bool = False


class Host:
    """Each instance's calls come from one thread at a time, and `stop` from any."""

    def __init__(self, opening: Opening) -> None:
        self._program, first, self._device = opening.here()
        self._spare: list[Instance] = [first]
        self._slots: dict[int, _Slot] = {}
        self._stopped: dict[int, int] = {}
        self._lock = threading.Lock()

    def describe(self) -> Description:
        program = self._program
        _platform.return_free_memory()
        return Description(
            program.runtime,
            program.signatures,
            program.traits,
            program.placement,
            self._device,
            [program.memory(signature) for signature in program.signatures],
            frozenset(program.used_weights),
            program.resident_bytes + _platform.private_bytes(),
            list(program.side_files),
        )

    def _slot(self, number: int, kind: Kind) -> _Slot:
        """Instances are made on first use, since a restarted host has none."""
        if number not in self._slots:
            with self._lock:
                spare = self._spare.pop() if self._spare and kind == Kind() else None
            self._slots[number] = _Slot(spare or self._program.instantiate_as(kind))
        return self._slots[number]

    def prepare(self, number: int, kind: Kind) -> None:
        self._slot(number, kind)

    def run(
        self,
        number: int,
        kind: Kind,
        order: Order,
        inputs: list[Array],
        out: Mapping[str, Array] | None = None,
    ) -> tuple[list[Array], bool]:
        slot, signature = self._slot(number, kind), self._program.signatures[order.signature]
        if order.continues and not slot.has_run:
            raise StateLost("the worker that had its hidden state was restarted")
        if slot.has_run and not order.continues and self._program.traits.hidden_state:
            slot.instance.reset()
        if self._program.annotations:
            self._program.annotations[order.signature] = order.annotations
        with self._lock:
            if self._stopped.get(number) == order.serial:
                raise InferenceError("the run was stopped before it began")
            slot.instance.rearm()
            slot.running, slot.has_run = order.serial, True
        if self._program.space:  # What stays on the device is no use to the other end.
            out = None
        run = functools.partial(
            slot.instance.run, signature, inputs, out, order.priority, order.options
        )
        outputs = self._give_way(slot, order, run) if order.niceness else run()
        return outputs, slot.instance.ran_asynchronously

    def _give_way(self, slot: _Slot, order: Order, run: Any) -> list[Array]:
        starved, start = False, monotonic()

        def on_starving() -> None:
            nonlocal starved
            if monotonic() - start >= order.patience:
                starved = True
                slot.instance.stop()

        try:
            return list(slot.twins[order.niceness].call(run, on_starving))
        except InferenceError:
            if starved:
                raise Starved from None
            raise

    def stop(self, number: int, serial: int) -> None:
        """This may overtake its run, or come after the next has begun."""
        with self._lock:
            self._stopped[number] = max(serial, self._stopped.get(number, 0))
            slot = self._slots.get(number)
            if slot and slot.running == serial:
                slot.instance.stop()

    def output_shapes(self, number: int, kind: Kind, signature: int, shapes: Any) -> Any:
        instance = self._slot(number, kind).instance
        return instance.output_shapes(self._program.signatures[signature], shapes)

    def take_ops(self, number: int, kind: Kind) -> Any:
        return self._slot(number, kind).instance.take_ops()

    def start_metrics(self, number: int, kind: Kind, detail_level: int) -> None:
        self._program.start_metrics(detail_level)

    def stop_metrics(self, number: int, kind: Kind) -> dict[str, object]:
        return self._program.stop_metrics()

    def close_instance(self, number: int) -> None:
        with self._lock:
            slot = self._slots.pop(number, None)
            self._stopped.pop(number, None)
        if slot:
            slot.instance.close()
            slot.twins.close()
            _platform.return_free_memory()
