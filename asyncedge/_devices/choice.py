"""From what a user asked for to a model loaded on a device."""

import sys
from collections.abc import Iterator, Sequence

import attrs

from .._backends.choice import open_program
from .._backends.protocol import Instance, Program, Settings
from .._backends.source import Source
from .._device import CPU, Device
from .._errors import DeviceError, LoadError
from . import discovery

DeviceChoice = str | Device | Sequence[str | Device]

_EDGE_TPU_LIBRARIES = {"darwin": "libedgetpu.1.dylib", "win32": "edgetpu.dll"}
EDGE_TPU = Device.delegate(_EDGE_TPU_LIBRARIES.get(sys.platform, "libedgetpu.so.1"))


def open_on_device(
    source: Source, choice: DeviceChoice, runtime: str | None, settings: Settings
) -> tuple[Program, Instance, Device]:
    reasons: list[str] = []
    for wanted in [choice] if isinstance(choice, str | Device) else choice:
        for device in _candidates(wanted, source, reasons):
            try:
                return *open_program(source, runtime, attrs.evolve(settings, device=device)), device
            except (DeviceError, LoadError) as error:
                if device == CPU:
                    raise type(error)("; ".join([str(error), *reasons])) from error.__cause__
                reasons.append(f"{device.name}: {error}")
    raise DeviceError(f"no device that was asked for can run the model: {'; '.join(reasons)}")


def _candidates(wanted: str | Device, source: Source, reasons: list[str]) -> Iterator[Device]:
    runtime = "onnxruntime" if source.format == "onnx" else "litert"
    if isinstance(wanted, Device):
        yield wanted
    elif wanted == "cpu":
        yield CPU
    elif wanted == "auto":
        # Only accelerators that someone installed support for. LiteRT's GPU support is always
        # there, and a small board's GPU is often slower than its CPU and cannot be interrupted.
        if runtime == "onnxruntime":
            yield from _working(discovery.survey(runtime, software_too=False))
        elif _is_for_edge_tpu(source):
            yield EDGE_TPU
        yield CPU
    elif wanted == "npu" and _is_for_edge_tpu(source):
        yield EDGE_TPU
    else:
        offered = discovery.survey(runtime)
        matching = {d: offered[d] for d in offered if wanted in (d.kind, d.provider, d.name)}
        reasons += [f"{device.name}: {fault}" for device, fault in matching.items() if fault]
        if not matching:
            others = ["cpu", *(device.provider for device in _working(offered))]
            reasons.append(f"{runtime} finds no {wanted!r} here, only {others}")
        yield from _working(matching)


def _working(faults: dict[Device, str | None]) -> list[Device]:
    return sorted((device for device in faults if not faults[device]), key=discovery.by_preference)


def _is_for_edge_tpu(source: Source) -> bool:
    if source.format != "tflite":
        return False
    from .._backends.tflite.graph import custom_op_names  # Back ends are imported on first use.

    return "edgetpu-custom-op" in custom_op_names(source.content)
