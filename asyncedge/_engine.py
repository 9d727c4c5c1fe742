"""The engine, which loads models and shares the machine among them."""

import atexit
import contextlib
import functools
import os
from pathlib import Path
from typing import Self

import platformdirs

from . import _platform
from ._backends.cache import Cache
from ._backends.protocol import Settings
from ._backends.source import ModelSource, path_of
from ._batching.declaration import Batching
from ._errors import DeviceError, InputError
from ._model import Model
from ._scheduling.terms import Priority, checked_priority
from ._workers import loading
from ._workers.roster import Roster
from ._workers.statistics import Statistics


class Engine:
    """It is tied to no task and no loop. One that is left open is closed when Python exits.

    Args:
        cores: How many cores all its models may use together. By default, all that the process
            may use.
        cache_dir: Where compiled models are kept. By default, in the user's cache folder.
    """

    def __init__(
        self, *, cores: int | None = None, cache_dir: str | os.PathLike[str] | None = None
    ) -> None:
        self._cores = _platform.usable_cores() if cores is None else _counting("cores", cores)
        folder = platformdirs.user_cache_path("asyncedge") if cache_dir is None else Path(cache_dir)
        self._cache = Cache(folder.expanduser().absolute())
        self._roster = Roster(self._cores)
        atexit.register(self._roster.close)

    @property
    def cores(self) -> int:
        return self._cores

    async def load(
        self,
        source: ModelSource,
        *,
        name: str | None = None,
        device: str = "auto",
        runtime: str | None = None,
        priority: int = Priority.NORMAL,
        batching: int | Batching | None = None,
        float_io: bool = False,
        worker: str = "thread",
        max_queue: int = 1024,
    ) -> Model:
        """Load and compile a .tflite or .onnx model. One that cannot run fails here.

        Args:
            source: A path, bytes, or an open binary file.
            name: For messages and statistics. By default, the file's name without its suffix.
            device: Where to run it.
            runtime: `"litert"`, `"tflite"` or `"onnxruntime"`. By default, the first that can.
            priority: For requests that are given no other.
            batching: Declares that rows are independent, and up to how many may run as one.
            float_io: Take floats for quantized inputs, and give floats for quantized outputs.
            worker: Where its native code runs.
            max_queue: How many requests of each priority may wait.
        """
        if device not in ("auto", "cpu"):
            raise DeviceError(f"device {device!r} cannot be used; models run on 'cpu'")
        if worker != "thread":
            raise InputError(f"worker {worker!r} is not known; models run in a 'thread'")
        path = path_of(source)
        if batching is not None and not isinstance(batching, Batching):
            batching = Batching(batching)
        recipe = loading.Recipe(
            runtime=runtime,
            batching=batching,
            float_io=float_io,
            settings=Settings(cache=self._cache),
        )
        actor = await self._roster.hire(
            functools.partial(loading.load, source, path, recipe),
            name or (path.stem if path else "model"),
            checked_priority(priority),
            _counting("max_queue", max_queue),
        )
        return Model(actor, self._roster)

    def statistics(self) -> Statistics:
        """Over all its models, closed ones too."""
        return self._roster.statistics()

    async def aclose(self) -> None:
        """Cancel outstanding requests, close every model and join the workers."""
        atexit.unregister(self._roster.close)
        await self._roster.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def open_engine(
    *, cores: int | None = None, cache_dir: str | os.PathLike[str] | None = None
) -> contextlib.AbstractAsyncContextManager[Engine]:
    """Open an `Engine` for the length of an `async with` block."""
    return Engine(cores=cores, cache_dir=cache_dir)


def _counting(name: str, value: object) -> int:
    if not isinstance(value, int) or value < 1:
        raise InputError(f"{name} must be an integer of 1 or more, got {value!r}")
    return value
