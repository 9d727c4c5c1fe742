"""Choosing the runtime that runs a model."""

import importlib
from collections.abc import Callable

from .._errors import DeviceError, LoadError, Unsupported
from .protocol import Instance, Program, RuntimeMissing, Settings
from .source import Format, Source

# In order of preference. Each module has a `load(source, settings)`, and is imported on first use.
_RUNTIMES: dict[str, tuple[Format, str]] = {
    "litert": ("tflite", ".tflite.litert"),
    "tflite": ("tflite", ".tflite.interpreter"),
    "onnxruntime": ("onnx", ".onnx.runtime"),
}


def open_program(
    source: Source, runtime: str | None, settings: Settings
) -> tuple[Program, Instance]:
    """Load with the first runtime that can, and prove it by compiling one instance."""
    able = [name for name, (format, _) in _RUNTIMES.items() if format == source.format]
    if runtime is not None and runtime not in able:
        raise LoadError(f"a .{source.format} model runs on the runtimes {able}, not {runtime!r}")
    reaching = [
        name for name in ([runtime] if runtime else able) if name in settings.device.runtimes
    ]
    if not reaching:
        raise DeviceError(f"it works only with {' and '.join(settings.device.runtimes)}")
    failures: list[LoadError] = []
    for name in reaching:
        module = importlib.import_module(_RUNTIMES[name][1], __package__)
        try:
            return _open(module.load, source, settings)
        except LoadError as error:
            failures.append(error)
    # A runtime that tried knows more than one that would not, and the last is the least picky.
    tried = [error for error in failures if not isinstance(error, RuntimeMissing | Unsupported)]
    raise (tried or failures)[-1]


def _open(
    load: Callable[[Source, Settings], Program], source: Source, settings: Settings
) -> tuple[Program, Instance]:
    program = load(source, settings)
    try:
        return program, program.instantiate(threads=1)
    except BaseException:
        program.close()
        raise
