"""What a back end provides. Nothing above this layer tests a back end's name."""

import abc
import importlib
from collections.abc import Mapping, Sequence
from types import ModuleType

import attrs

from .._errors import LoadError
from .._tensors.specs import Array, Signature
from .cache import Cache


@attrs.frozen(kw_only=True)
class Settings:
    """How to load a model."""

    cache: Cache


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


class Instance(abc.ABC):
    """A compiled model. One thread at a time uses it; only `stop` may come from another."""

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
        array in `out` where the runtime could write there, and otherwise new.
        """

    def stop(self) -> None:  # noqa: B027 - optional, by `Traits.stoppable`
        """Make the current run, and any other until `rearm`, fail soon. Never blocks."""

    def rearm(self) -> None:  # noqa: B027
        """Undo `stop`."""

    def reset(self) -> None:  # noqa: B027 - optional, by `Traits.hidden_state`
        """Forget hidden state."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Program(abc.ABC):
    """A model that a runtime has read. Its instances share its weights where the runtime can."""

    runtime: str
    signatures: Sequence[Signature]
    traits: Traits

    @abc.abstractmethod
    def instantiate(self, threads: int) -> Instance:
        """Compile, or raise `LoadError`. Several threads may call this at once."""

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
