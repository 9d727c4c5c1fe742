"""Importing ONNX Runtime, and reaching devices through its execution providers."""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

from ... import _platform
from ..._device import Device, DeviceKind, Preference
from ..placement import provider_name
from ..protocol import Settings, import_runtime

# The names that `IOBinding` knows a provider's memory by.
DEVICE_MEMORY = {"cuda": "cuda", "webgpu": "webgpu"}

_BUILT_IN: dict[str, DeviceKind] = {"cuda": "gpu", "migraphx": "gpu", "dml": "gpu"}
_PLUGIN_PACKAGES = ("onnxruntime_ep_webgpu", "onnxruntime_ep_openvino")


def import_onnxruntime() -> Any:
    # The official wheels report to Microsoft unless this is set before they start.
    private = os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1"
    with _platform.muted_c_stderr:
        onnxruntime = import_runtime("onnxruntime", "onnxruntime")
    if private:  # The application may have imported it earlier.
        onnxruntime.disable_telemetry_events()
    return onnxruntime


@functools.cache
def _register_plugins(module: Any) -> None:
    for name in filter(importlib.util.find_spec, _PLUGIN_PACKAGES):
        path = importlib.import_module(name).get_library_path()
        # The application may have registered it, and a broken one just offers no device.
        with contextlib.suppress(Exception), _platform.without_driver_chatter:
            module.register_execution_provider_library(name, path)


def offered_devices() -> list[Device]:
    """The accelerators that the runtime names, which need not be there."""
    module = import_onnxruntime()
    _register_plugins(module)
    found = {
        name: Device(name=name, kind=_BUILT_IN[name], provider=name, runtimes=("onnxruntime",))
        for name in map(provider_name, module.get_available_providers())
        if name in _BUILT_IN
    }
    for offer in reversed(module.get_ep_devices()):
        name, kind = provider_name(offer.ep_name), offer.device.type.name.lower()
        if kind != "cpu" or name == "webgpu":
            found[name] = Device(
                name=offer.device.metadata.get("Description", name),
                kind="gpu" if kind == "cpu" else kind,
                provider=name,
                runtimes=("onnxruntime",),
                vendor=None if kind == "cpu" else offer.device.vendor or None,
                is_software=kind == "cpu",
            )
    return list(found.values())


_arena_lock = _platform.process_wide_lock()


@contextlib.contextmanager
def memory_limited(module: Any, options: Any, may_wait: bool) -> Iterator[None]:
    """Give the session made in the block an arena that fails before memory runs out.

    Only a shared arena takes a limit. A session keeps the one that is registered when it is made.
    """

    def register() -> None:
        arena, default = module.OrtAllocatorType.ORT_ARENA_ALLOCATOR, module.OrtMemType.DEFAULT
        limit = int(min(0.9 * _platform.available_memory(), sys.maxsize))
        where = module.OrtMemoryInfo("Cpu", arena, 0, default)
        module.create_and_register_allocator(where, module.OrtArenaCfg({"max_mem": limit}))

    # A request that needs one more session does without, rather than wait for another model's load.
    if not _arena_lock.acquire(may_wait):
        yield
        return
    try:
        options.add_session_config_entry("session.use_env_allocators", "1")
        register()
        yield
    finally:
        register()  # So that the session's arena goes when the session does.
        _arena_lock.release()


def as_text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def choose(module: Any, options: Any, settings: Settings) -> list[Any] | None:
    """The `providers` argument for a session, or `None` once `options` names a plug-in's device."""
    device = settings.device
    own = {
        key.removeprefix("provider."): as_text(value)
        for key, value in settings.options.items()
        if key.startswith("provider.")
    }
    if device.provider == "webgpu" and settings.preference == Preference.LOW_POWER:
        own.setdefault("powerPreference", "low-power")
    if device.kind != "cpu":
        _register_plugins(module)
        for offer in module.get_ep_devices():
            is_its_kind = device.is_software or offer.device.type.name.lower() == device.kind
            if provider_name(offer.ep_name) == device.provider and is_its_kind:
                options.add_provider_for_devices([offer], own)
                return None
    names = {provider_name(name): name for name in module.get_available_providers()}
    if device.provider not in names:
        raise LookupError(f"this build of ONNX Runtime has only {sorted(names)}")
    return [(names[device.provider], own)]
