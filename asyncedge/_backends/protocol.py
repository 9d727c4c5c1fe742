"""What a back end provides. Nothing above this layer tests a back end's name."""

import abc
import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import attrs

from .. import _platform
from .._device import CPU, Device, Preference
from .._errors import InputError, LoadError, WorkerCrashed
from .._tensors.specs import Array, Shape, Signature
from .cache import Cache
from .placement import Placement

OpenShape = tuple[int | None, ...]


@attrs.frozen(kw_only=True)
class Settings:
    """How to load a model."""

    cache: Cache
    device: Device = CPU
    preference: Preference = Preference.FAST_SINGLE_ANSWER
    options: Mapping[str, Any] = attrs.Factory(dict)
    custom_ops: Any = None
    weights: Mapping[str, Array] = attrs.Factory(dict)
    shapes: Mapping[str, OpenShape] = attrs.Factory(dict)
    """For inputs, in place of the model's own. The engine sees to that; a back end need not."""


@attrs.frozen(kw_only=True)
class Traits:
    """What a loaded model can do, and what it must be guarded against."""

    stoppable: bool
    """`Instance.stop` interrupts a run."""
    predictable: bool
    """A run's cost follows from its input shapes: no loops, and no sizes that depend on values."""
    hidden_state: bool = False
    """A run leaves state in its instance, until `Instance.reset`."""
    resizes_fixed_axes: bool = False
    """An instance takes other lengths than the model declares, if its ops allow."""
    mixes_rows: str | None = None
    """What in the graph makes one row's result depend on the others, if anything is known to."""
    calls_python: bool = False
    """A run takes the GIL, so it must not be made on a thread that may starve."""
    is_remote: bool = False
    """It runs in another process, which sees to `Instance.niceness` itself."""
    takes_run_options: bool = False
    takes_annotations: bool = False
    profiles: bool = False
    """It has profiled instances."""
    profiles_in_windows: bool = False
    """`Instance.take_ops` is slow, so it is called for many runs at a time."""


class Kind(NamedTuple):
    """Of instance."""

    threads: int = 1
    niceness: int = 0
    """Of its pool's threads."""
    profiled: bool = False


class OpTiming(NamedTuple):
    name: str
    type: str
    op_index: int | None
    subgraph: int
    provider: str
    start: float | None
    """On the clock of `time.monotonic`."""
    microseconds: int


class Memory(NamedTuple):
    """What a runtime asks of one tensor's memory."""

    kinds: tuple[str, ...] = ("host",)
    alignment: int | None = None


class Instance(abc.ABC):
    """A compiled model. One thread at a time uses it; only `stop` may come from another."""

    niceness = 0
    patience = 0.0
    """For a remote one, the seconds that a starving run must last before it is stopped."""
    ran_asynchronously = False
    """Its last run was handed to the device, without waiting for it there."""

    @abc.abstractmethod
    def run(
        self,
        signature: Signature,
        inputs: Sequence[Array],
        out: Mapping[str, Array] | None = None,
        priority: int = 0,
        options: Mapping[str, object] | None = None,
    ) -> list[Array]:
        """Return every output, in the signature's order, or raise `InferenceError`.

        Arrays are valid for the signature and as `memory.empty` makes them. An output is the
        array in `out` where the runtime could write there, and otherwise new. With a
        `Program.space`, inputs, and outputs named in `out`, may be `Resident`s instead.
        """

    def output_shapes(
        self, signature: Signature, shapes: Sequence[Shape]
    ) -> list[OpenShape | None]:
        """For these input shapes, without a run. What only a run would tell is `None`."""
        return [spec.shape for spec in signature.outputs.values()]

    def stop(self) -> None:  # noqa: B027 - optional, by `Traits.stoppable`
        """Make the current run, and any other until `rearm`, fail soon. Never blocks."""

    def rearm(self) -> None:  # noqa: B027
        """Undo `stop`."""

    def reset(self) -> None:  # noqa: B027 - optional, by `Traits.hidden_state`
        """Forget hidden state."""

    def take_ops(self) -> list[list[OpTiming]]:
        """Of a profiled instance: a list for each run since the last call, failed ones too."""
        return []

    @abc.abstractmethod
    def close(self) -> None: ...


class Program(abc.ABC):
    """A model that a runtime has read. Its instances share its weights where the runtime can."""

    runtime: str
    signatures: Sequence[Signature]
    traits: Traits
    placement = Placement([("cpu", 0)])
    space: object = None
    """Where its instances keep tensors on their device, if they can."""
    used_weights: Collection[str] = ()
    """The names in `Settings.weights` that it found among its constants."""
    resident_bytes = 0
    """Roughly the memory that its weights take."""
    side_files: Collection[Path] = ()
    own_slots = 0
    """How many runs it makes at once, if on hardware that is not this machine's."""
    on_death: Callable[[WorkerCrashed], None] = staticmethod(lambda _: None)
    pid: int | None = None
    annotations: list[dict[str, str]] = []  # noqa: RUF012 - replaced by those that take any
    """By signature. Instances pass changes on before their next run."""

    @abc.abstractmethod
    def instantiate(self, threads: int, profiled: bool = False) -> Instance:
        """Compile, or raise `LoadError`. Several threads may call this at once."""

    def instantiate_as(self, kind: Kind) -> Instance:
        if not kind.niceness:
            return self.instantiate(kind.threads, kind.profiled)
        with _platform.lowering_new_threads(kind.niceness):
            return self.instantiate(kind.threads, kind.profiled)

    def is_alive(self) -> bool:
        return True

    def kill(self) -> None:  # noqa: B027 - only a process can be killed
        """End every run at once, and the program with them."""

    def kill_hung(self, instance: Instance) -> None:
        self.kill()

    def disown(self) -> None:  # noqa: B027
        """In a forked child, which must not keep the parent's worker alive."""

    def memory(self, signature: Signature) -> tuple[list[Memory], list[Memory]]:
        """For its inputs, and for its outputs."""
        return [Memory()] * len(signature.inputs), [Memory()] * len(signature.outputs)

    def start_metrics(self, detail_level: int) -> None:
        raise InputError(f"the {self.runtime} runtime reports no accelerator metrics")

    def stop_metrics(self) -> dict[str, object]:
        raise InputError(f"the {self.runtime} runtime reports no accelerator metrics")

    @abc.abstractmethod
    def close(self) -> None:
        """Called after every instance is closed."""


class RuntimeMissing(LoadError):
    """A runtime is not installed, or cannot work in this environment."""


def import_runtime(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RuntimeMissing(
            f"{package} cannot be imported ({error}); install it with `pip install {package}`"
        ) from error
