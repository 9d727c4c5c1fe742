"""LiteRT's environment for each device, and the options that it compiles with."""

import ctypes
import functools
from collections.abc import Mapping
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from ..._device import Device
from ..._errors import DeviceError, InputError
from ..cache import DEFAULT_MAX_BYTES
from ..placement import Placement
from . import capi

HARDWARE = {"cpu": 1, "gpu": 2, "npu": 4}

_PLUGIN_FOLDER, _DISPATCH_FOLDER, _COMPILER_CACHE, _LIBRARY_FOLDER = 0, 1, 18, 22
_ACCELERATORS, _LOG_SEVERITY, _COMPILER_CACHE_SIZE = 24, 25, 27
_SILENT = 4

OptionGroups = dict[str, dict[str, object]]


class _Option(ctypes.Structure):
    _fields_ = (("tag", ctypes.c_int64), ("value", capi.AnyValue))


def environment(device: Device, cache_folder: Path) -> c_void_p:
    values: dict[int, int | Path] = {
        _LOG_SEVERITY: _SILENT,
        _ACCELERATORS: HARDWARE["cpu"] | HARDWARE[device.kind],
    }
    if device.kind == "gpu":
        values[_LIBRARY_FOLDER] = capi.library().folder
    if device.library:
        folder = Path(device.library)
        for tag, prefix in (_PLUGIN_FOLDER, "CompilerPlugin"), (_DISPATCH_FOLDER, "Dispatch"):
            if found := sorted(folder.rglob(f"libLiteRt{prefix}*")):
                values[tag] = found[0].parent
        if _DISPATCH_FOLDER not in values:
            raise DeviceError(f"{folder} has no libLiteRtDispatch library")
        values |= {_COMPILER_CACHE: cache_folder / "npu", _COMPILER_CACHE_SIZE: DEFAULT_MAX_BYTES}
    return _create(tuple(values.items()))[0]


@functools.cache
def _create(values: tuple[tuple[int, int | Path], ...]) -> tuple[c_void_p, object]:
    """With its options, whose strings it does not copy."""
    options = (_Option * len(values))(
        *(_Option(tag, capi.AnyValue.of(value)) for tag, value in values)
    )
    return capi.library().create("CreateEnvironment", len(options), options, slow=True), options


def grouped(options: Mapping[str, object]) -> OptionGroups:
    groups: OptionGroups = {}
    for name, value in options.items():
        group, dot, key = name.partition(".")
        # LiteRT reads options line by line, and knows no escapes.
        if not dot or "\n" in f"{name}{value}":
            raise InputError(
                f"a LiteRT option is one line named group.key, such as 'cpu_options.kernel_mode', "
                f"got {name!r}: {value!r}"
            )
        groups.setdefault(group, {})[key] = value
    return groups


def create_options(groups: OptionGroups) -> c_void_p:
    library = capi.library()
    options = library.create("CreateOptions")
    for identifier, values in groups.items():
        text = "".join(f"{key} = {_literal(value)}\n" for key, value in values.items())
        library.add_options(options, identifier, text)
    return options


def _literal(value: object) -> str:
    return str(value).lower() if isinstance(value, int | float) else f'"{value}"'


def placement(compiled: c_void_p, device: Device, op_count: int, added_ops: int) -> Placement:
    library = capi.library()
    metrics = library.create("CompiledModelGetDelegationMetrics", compiled)
    taken = 0
    for index in range(library.get("GetNumDelegationMetricsAccelerators", c_size_t, metrics)):
        accelerator = library.create("GetDelegationMetricsAccelerator", metrics, c_size_t(index))
        hardware = library.get("GetAcceleratorDelegationMetricsHardwareType", c_int, accelerator)
        if hardware != HARDWARE["cpu"]:
            taken += library.get(
                "GetAcceleratorDelegationMetricsDelegatedNodeCount", c_int, accelerator
            )
    # An NPU's compiler merges what it takes into one node, so count what is left.
    left = library.get("GetDelegationMetricsTotalNodeCount", c_int, metrics) - taken
    if taken <= added_ops and left >= op_count:
        raise DeviceError(f"{device.name} took none of its ops")
    left = min(left, op_count)
    return Placement._of({device.provider: op_count - left, "cpu": left})


def collected_metrics(compiled: c_void_p) -> dict[str, object]:
    class Metric(ctypes.Structure):
        _fields_ = (("name", c_char_p), ("value", capi.AnyValue))

    library, found, metric = capi.library(), {}, Metric()
    metrics = library.create("CreateMetrics")
    try:
        library.call("CompiledModelStopMetricsCollection", compiled, metrics, slow=True)
        for index in range(library.get("GetNumMetrics", c_int, metrics)):
            library.call("GetMetric", metrics, index, ctypes.byref(metric))
            found[metric.name.decode(errors="replace")] = metric.value.content
    finally:
        library.destroy("Metrics", metrics)
    return found
