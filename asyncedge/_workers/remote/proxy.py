"""The near end: a program whose work is done by a host somewhere else."""

import abc
import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ..._backends.protocol import Instance, Kind, Memory, OpenShape, OpTiming, Program
from ..._errors import InferenceError
from ..._tensors.specs import Array, Shape, Signature
from .host import Description, Order


class RemoteInstance(Instance):
    """A transport supplies `call`, `carry_out`, `send_stop` and `close`."""

    def __init__(self, program: "RemoteProgram", kind: Kind) -> None:
        self.number = next(program.numbers)
        self.kind = kind
        self.continues = False
        self._program = program
        self._serial = 0
        self.is_stopped = False

    @abc.abstractmethod
    def call(self, method: str, *arguments: object) -> Any:
        """One of the host's methods, for this instance."""

    @abc.abstractmethod
    def carry_out(
        self, order: Order, inputs: Sequence[Array], out: Mapping[str, Array]
    ) -> tuple[list[Array], bool]: ...

    @abc.abstractmethod
    def send_stop(self, serial: int) -> None: ...

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Array],
        out: Mapping[str, Array] | None = None,
        priority: int = 0,
        options: Mapping[str, object] | None = None,
    ) -> list[Array]:
        program = self._program
        self._serial += 1
        if self.is_stopped:  # `stop` may have named the previous run.
            raise InferenceError("the run was stopped before it began")
        annotations = program.annotations[signature.index] if program.annotations else {}
        order = Order(
            self._serial,
            signature.index,
            priority,
            options,
            annotations,
            self.niceness,
            self.patience,
            self.continues,
        )
        outputs, self.ran_asynchronously = self.carry_out(order, inputs, out or {})
        self.continues = program.traits.hidden_state
        return outputs

    def output_shapes(
        self, signature: Signature, shapes: Sequence[Shape]
    ) -> list[OpenShape | None]:
        return list(self.call("output_shapes", signature.index, shapes))

    def take_ops(self) -> list[list[OpTiming]]:
        return list(self.call("take_ops"))

    def stop(self) -> None:
        self.is_stopped = True
        self.send_stop(self._serial)

    def rearm(self) -> None:
        self.is_stopped = False

    def reset(self) -> None:
        self.continues = False


class RemoteProgram(Program):
    def __init__(self, description: Description) -> None:
        self.numbers = itertools.count(1)
        self.runtime = description.runtime
        self.signatures = description.signatures
        self.traits = attrs.evolve(description.traits, is_remote=True)
        self.placement = description.placement
        self.device = description.device
        self.used_weights = description.used_weights
        self.resident_bytes = description.resident_bytes
        self.annotations = [{} for _ in self.signatures] if self.traits.takes_annotations else []
        self.side_files = description.side_files
        self._memory = description.memory

    @abc.abstractmethod
    def instantiate_as(self, kind: Kind) -> RemoteInstance: ...

    def instantiate(self, threads: int, profiled: bool = False) -> Instance:
        return self.instantiate_as(Kind(threads, profiled=profiled))

    def memory(self, signature: Signature) -> tuple[list[Memory], list[Memory]]:
        return self._memory[signature.index]

    def start_metrics(self, detail_level: int) -> None:
        with contextlib.closing(self.instantiate_as(Kind())) as instance:
            instance.call("start_metrics", detail_level)

    def stop_metrics(self) -> dict[str, object]:
        with contextlib.closing(self.instantiate_as(Kind())) as instance:
            return dict(instance.call("stop_metrics"))
