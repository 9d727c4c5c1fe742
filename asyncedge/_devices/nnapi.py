"""Android's NNAPI devices, through the NDK. It has no call for their performance or power."""

import ctypes
from ctypes import byref, c_char_p, c_int32, c_int64, c_uint32, c_void_p
from typing import Any

from .. import _platform
from .._device import Device, DeviceKind

LIBRARY = "libneuralnetworks.so"
_KINDS: dict[int, DeviceKind] = {1: "npu", 3: "gpu", 4: "npu"}


def accelerators() -> list[Device]:
    if not _platform.IS_ANDROID:
        return []
    try:
        ndk = ctypes.CDLL(LIBRARY)
        count = _ask(ndk.ANeuralNetworks_getDeviceCount, c_uint32)
    except (OSError, AttributeError):  # Before Android 10 there is no way to list them.
        return []
    found = []
    for index in range(count or 0):
        handle = c_void_p(_ask(ndk.ANeuralNetworks_getDevice, c_void_p, index))
        name: Any = handle and _ask(ndk.ANeuralNetworksDevice_getName, c_char_p, handle)
        kind = name and _KINDS.get(_ask(ndk.ANeuralNetworksDevice_getType, c_int32, handle))
        if kind:
            version = _ask(ndk.ANeuralNetworksDevice_getVersion, c_char_p, handle)
            device = Device(
                name=name.decode(errors="replace"),
                kind=kind,
                provider="nnapi",
                runtimes=("onnxruntime",),
                version=version.decode(errors="replace") if version else None,
                feature_level=_ask(ndk.ANeuralNetworksDevice_getFeatureLevel, c_int64, handle),
            )
            found.append(device)
    return found


def _ask(function: Any, type: Any, *arguments: object) -> Any:
    answer = type()
    return None if function(*arguments, byref(answer)) else answer.value
