"""Asking Vulkan what GPU there is. LiteRT offers its WebGPU accelerator with or without one."""

import ctypes
import struct
from ctypes import byref, c_uint32, c_void_p

from .._device import Device

_VENDORS = {
    0x1002: "AMD", 0x1010: "Imagination", 0x10DE: "NVIDIA", 0x13B5: "Arm", 0x14E4: "Broadcom",
    0x5143: "Qualcomm", 0x8086: "Intel", 0x10005: "Mesa",
}  # fmt: skip
_INTEGRATED, _DISCRETE, _SOFTWARE = 1, 2, 4
_INSTANCE_CREATE_INFO = 1


def best_gpu() -> Device | None:
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return None
    instance, count = c_void_p(), c_uint32(16)
    create_info = ctypes.create_string_buffer(struct.pack("I", _INSTANCE_CREATE_INFO), 64)
    if vulkan.vkCreateInstance(create_info, None, byref(instance)):
        return None
    try:
        handles = (c_void_p * count.value)()
        if vulkan.vkEnumeratePhysicalDevices(instance, byref(count), handles) < 0:
            return None
        found = []
        for handle in handles[: count.value]:
            properties = ctypes.create_string_buffer(4096)  # Far more than the struct needs.
            vulkan.vkGetPhysicalDeviceProperties(c_void_p(handle), properties)
            found.append(struct.unpack_from("5I256s", properties))
    finally:
        vulkan.vkDestroyInstance(instance, None)
    if not found:
        return None
    ranks = {_DISCRETE: 0, _INTEGRATED: 1, _SOFTWARE: 3}
    api, _, vendor, _, type, name = min(found, key=lambda gpu: ranks.get(gpu[4], 2))
    return Device(
        name=name.partition(b"\0")[0].decode(errors="replace"),
        kind="gpu",
        provider="webgpu",
        runtimes=("litert",),
        vendor=_VENDORS.get(vendor),
        version=f"Vulkan {api >> 22 & 0x7F}.{api >> 12 & 0x3FF}.{api & 0xFFF}",
        is_software=type == _SOFTWARE,
    )
