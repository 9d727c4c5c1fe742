"""The devices that work here."""

import functools
import importlib.util

import attrs

from .. import _platform
from .._backends.onnx import providers
from .._backends.protocol import RuntimeMissing
from .._device import CPU, Device
from . import nnapi, probe, vulkan

_lock = _platform.process_wide_lock()


def _offered(runtime: str) -> list[Device]:
    if runtime == "litert":
        with _platform.without_driver_chatter:
            gpu = vulkan.best_gpu() if importlib.util.find_spec("ai_edge_litert") else None
        return [gpu] if gpu else []
    try:
        return providers.offered_devices() + nnapi.accelerators()
    except RuntimeMissing:
        return []


@functools.cache
def _survey(runtime: str, software_too: bool) -> dict[Device, str | None]:
    offered = _offered(runtime)
    return {d: probe.fault(d) for d in offered if software_too or not d.is_software}


def survey(runtime: str, software_too: bool = True) -> dict[Device, str | None]:
    """The accelerators that a runtime offers, each with why it does not work, if it does not."""
    with _lock:
        return _survey(runtime, software_too)


def by_preference(device: Device) -> int:
    return 3 if device.is_software else ["npu", "gpu", "cpu"].index(device.kind)


def devices() -> list[Device]:
    """The devices that have proved to work, the best first.

    The first call loads drivers and blocks for up to a few seconds.
    """
    found = [CPU]
    for runtime in ("litert", "onnxruntime"):
        for device, fault in survey(runtime).items():
            twins = [d for d in found if d.provider == device.provider == "webgpu"]
            if fault is None and twins:
                both = twins[0].runtimes + device.runtimes
                found[found.index(twins[0])] = attrs.evolve(twins[0], runtimes=both)
            elif fault is None:
                found.append(device)
    return sorted(found, key=by_preference)


def best_device() -> Device:
    """An NPU, else a GPU, else the CPU. Never a GPU that is imitated in software."""
    return devices()[0]


def has_hardware_acceleration() -> bool:
    return best_device().kind != "cpu"
