"""The engine, which loads models and shares the machine among them."""

import atexit
import contextlib
import functools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import platformdirs

from . import _platform
from ._arguments import above_zero, by_name, counting
from ._backends.cache import Cache
from ._backends.protocol import OpenShape, Settings
from ._backends.source import ModelSource, path_of
from ._batching.declaration import Batching
from ._device import Device, Preference
from ._devices.choice import DeviceChoice
from ._errors import InputError, LoadError
from ._model import Model
from ._monitor import monitor
from ._profiling.channel import Events, Subscription
from ._scheduling.terms import Priority, checked_priority
from ._tensors.inputs import as_array
from ._workers import loading
from ._workers.identity import Identity
from ._workers.opener import Worker
from ._workers.roster import Roster
from ._workers.statistics import Statistics


class Engine:
    """It is tied to no task and no loop. One that is left open is closed when Python exits.

    Args:
        cores: How many cores all its models may use together. By default, all that the process
            may use.
        cache_dir: Where compiled models are kept. By default, in the user's cache folder.
        memory_budget: Bytes for its models' weights. Past it, idle models are unloaded.
    """

    def __init__(
        self,
        *,
        cores: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        memory_budget: int | None = None,
    ) -> None:
        self._cores = _platform.usable_cores() if cores is None else counting("cores", cores)
        folder = platformdirs.user_cache_path("asyncedge") if cache_dir is None else Path(cache_dir)
        self._cache = Cache(folder.expanduser().absolute())
        budget = math.inf if memory_budget is None else above_zero("memory_budget", memory_budget)
        self._roster = Roster(self._cores, budget)
        self._models: list[Model] = []
        atexit.register(self._roster.close)

    @property
    def cores(self) -> int:
        return self._cores

    async def load(
        self,
        source: ModelSource,
        *,
        name: str | None = None,
        device: DeviceChoice = "auto",
        runtime: str | None = None,
        priority: int = Priority.NORMAL,
        batching: int | Batching | None = None,
        float_io: bool = False,
        worker: Worker = "thread",
        max_queue: int = 1024,
        preference: Preference | str = Preference.FAST_SINGLE_ANSWER,
        shapes: Mapping[str, Iterable[int | None]] | None = None,
        weights: Mapping[str, Any] | None = None,
        custom_ops: Mapping[str, Callable[..., Any]] | Iterable[str | os.PathLike[str]] = (),
        options: Mapping[str, object] | None = None,
        idle_timeout: float | None = None,
        watchdog: float = 300.0,
        replicas: int | None = None,
    ) -> Model:
        """Load and compile a .tflite or .onnx model. One that cannot run fails here.

        Args:
            source: A path, bytes, or an open binary file.
            name: For messages and statistics. By default, the file's name without its suffix.
            device: `"auto"`, `"cpu"`, `"gpu"`, `"npu"`, a `Device`, or a list in order of choice.
            runtime: `"litert"`, `"tflite"` or `"onnxruntime"`. By default, the first that can.
            priority: For requests that are given no other.
            batching: Declares that rows are independent, and up to how many may run as one.
            float_io: Take floats for quantized inputs, and give floats for quantized outputs.
            worker: Where its native code runs: `"thread"`, `"process"` or `"ray"`.
            max_queue: How many requests of each priority may wait.
            preference: What to spend the hardware on.
            shapes: Shapes for inputs, in place of the model's own. `None` makes an axis dynamic.
            weights: Arrays for inputs that never change, and for an .onnx model's initializers.
            custom_ops: Python kernels by op name for .tflite, or libraries' paths for .onnx.
            options: The runtime's own options.
            idle_timeout: Unload it after this many idle seconds, until it is next needed.
            watchdog: A run that takes this many seconds counts as hung.
            replicas: How many Ray actors serve it. By default, one for each node.
        """
        if preference not in list(Preference):
            raise InputError(f"preference is one of {[*map(str, Preference)]}, got {preference!r}")
        workers = ["thread", *["process"] * _platform.HAS_PROCESS_WORKERS, "ray"]
        if worker not in workers or (replicas is not None and worker != "ray"):
            raise InputError(f"worker is one of {workers}, and only 'ray' has replicas")
        if not isinstance(device, str | Device | Sequence):
            raise InputError(f"device is a name such as 'gpu', a Device or a list, got {device!r}")
        path = path_of(source)
        if batching is not None and not isinstance(batching, Batching):
            batching = Batching(batching)
        settings = Settings(
            cache=self._cache,
            preference=Preference(preference),
            options=by_name("options", options),
            custom_ops=custom_ops,
            shapes={name: _open_shape(s) for name, s in by_name("shapes", shapes).items()},
            weights={
                name: np.array(as_array(array, f"weight {name!r}"), order="C")
                for name, array in by_name("weights", weights).items()
            },
        )
        recipe = loading.Recipe(
            device=device,
            runtime=runtime,
            batching=batching,
            float_io=float_io,
            settings=settings,
            worker=worker,
            replicas=None if replicas is None else counting("replicas", replicas),
            max_queue=counting("max_queue", max_queue),
            watchdog=math.inf if watchdog is None else above_zero("watchdog", watchdog),
            idle_timeout=None if idle_timeout is None else above_zero("idle_timeout", idle_timeout),
        )
        identity = Identity(
            name or (os.fsencode(path.stem).decode(errors="replace") if path else "model"),
            checked_priority(priority),
            recipe,
            self._roster.new_tally(),
        )
        await self._roster.hire(source, path, identity)
        model = Model(identity, self._roster)
        with monitor:
            self._models = [*self.models, model]
        return model

    @property
    def models(self) -> list[Model]:
        """Those that are open."""
        return [model for model in self._models if not model._actor.closed]

    def open_events(
        self,
        *,
        model: Model | str | None = None,
        ops: bool = False,
        sample_every: int = 1,
        spans: bool = False,
        capacity: int = 65_536,
    ) -> Events:
        """Subscribe to events, from now until the channel is closed.

        Args:
            model: Only this model's, or those of the models of this name.
            ops: Also time each op. This slows runs and takes memory, for as long as it is asked.
            sample_every: Time the ops of only one run in this many.
            spans: Also the spans of the application and its streams.
            capacity: How many events to hold, before dropping the oldest.
        """
        wanted = model._actor.identity if isinstance(model, Model) else model
        subscription = Subscription(
            deque(maxlen=counting("capacity", capacity)),
            lambda name, identity: wanted in (None, name, identity),
            counting("sample_every", sample_every) if ops else 0,
        )
        heard = [m._actor for m in self.models if subscription.wants(m.name, m._actor.identity)]
        if ops and heard and not any(actor.traits.profiles for actor in heard):
            raise InputError(
                f"model {heard[0].name!r} cannot time its ops, because the classic Interpreter "
                "has no profiler; it has request events only"
            )
        self._roster.subscribe(subscription, spans)
        return Events(subscription, functools.partial(self._roster.unsubscribe, subscription))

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


def _open_shape(given: Any) -> OpenShape:
    sizes = tuple(given) if isinstance(given, Iterable) else (0,)
    if not all(n is None or (isinstance(n, int | np.integer) and 0 < n < 2**31) for n in sizes):
        raise LoadError(f"a shape has a positive integer or None for each axis, got {given!r}")
    return tuple(size and int(size) for size in sizes)


def open_engine(
    *,
    cores: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    memory_budget: int | None = None,
) -> contextlib.AbstractAsyncContextManager[Engine]:
    """Open an `Engine` for the length of an `async with` block."""
    return Engine(cores=cores, cache_dir=cache_dir, memory_budget=memory_budget)
