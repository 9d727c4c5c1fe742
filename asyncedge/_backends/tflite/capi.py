"""LiteRT's C API through ctypes. The wheel ships no headers, so the layouts are declared here."""

import ctypes
import functools
import importlib.metadata
import sys
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from ... import _platform
from ..._tensors.specs import STRING, Shape
from ..protocol import RuntimeMissing, import_runtime

MAX_RANK = 8
_SUPPORTED_VERSIONS = ("2.4.",)

_ELEMENT_TYPES = {
    np.dtype(element): code
    for code, element in {
        1: "float32", 2: "int32", 3: "uint8", 4: "int64", 5: STRING, 6: "bool", 7: "int16",
        8: "complex64", 9: "int8", 10: "float16", 11: "float64", 12: "complex128", 13: "uint64",
        16: "uint32", 17: "uint16", 19: ml_dtypes.bfloat16,
    }.items()
}  # fmt: skip

_STATUSES = {
    1: "invalid argument", 2: "out of memory", 3: "runtime failure", 5: "unsupported",
    501: "invalid flatbuffer", 504: "compilation failed",
}  # fmt: skip


class Layout(ctypes.Structure):
    _fields_ = (
        ("rank_and_flags", c_uint32),
        ("dimensions", c_int32 * MAX_RANK),
        ("strides", c_uint32 * MAX_RANK),
    )

    @property
    def shape(self) -> Shape:
        return tuple(self.dimensions[: self.rank_and_flags & 0x7F])


class TensorType(ctypes.Structure):
    _fields_ = (("element_type", c_int32), ("layout", Layout))


def tensor_type(dtype: np.dtype[Any], shape: Shape) -> TensorType:
    return TensorType(_ELEMENT_TYPES[dtype], Layout(len(shape), shape))


class SchedulingInfo(ctypes.Structure):
    HAS_PRIORITY = 4
    _fields_ = (
        ("fields_mask", c_uint32),
        ("original_uid", c_int32),
        ("debug_feature_id", c_char_p),
        ("priority", c_int32),
        ("group_id", c_uint8 * 16),
    )


class _EnvironmentOption(ctypes.Structure):
    _fields_ = (("tag", c_int64), ("kind", c_int64), ("value", c_int64))


class Failure(Exception):
    """A call returned a status other than success."""

    def __init__(self, function: str, status: int) -> None:
        super().__init__(f"LiteRt{function} gave status {status} ({_STATUSES.get(status, '?')})")


class Library:
    """Functions are named without their `LiteRt` prefix.

    None has declared argument types, which doubles a call's cost: pass handles as `c_void_p`
    and sizes as `c_size_t`.
    """

    def __init__(self, path: Path, version: str) -> None:
        self.folder = path.parent
        self.version = version
        # Giving up the GIL can cost 5 ms to get it back, so only slow calls do.
        self._quick = ctypes.PyDLL(str(path))
        self._slow = ctypes.CDLL(str(path))
        self.environment = self._cpu_environment()

    def function(self, name: str, *, slow: bool = False) -> Any:
        return getattr(self._slow if slow else self._quick, f"LiteRt{name}")

    def call(self, name: str, *arguments: object, slow: bool = False) -> None:
        if status := self.function(name, slow=slow)(*arguments):
            raise Failure(name, status)

    def create(self, name: str, *arguments: object, slow: bool = False) -> c_void_p:
        handle = c_void_p()
        self.call(name, *arguments, byref(handle), slow=slow)
        return handle

    def destroy(self, kind: str, handle: c_void_p, *, slow: bool = False) -> None:
        self.function(f"Destroy{kind}", slow=slow)(handle)

    def wrap(self, type: TensorType, address: int, size: int) -> c_void_p:
        """A tensor buffer over the caller's memory."""
        return self.create(
            "CreateTensorBufferFromHostMemory", byref(type), c_void_p(address), c_size_t(size), None
        )

    def add_options(self, options: c_void_p, identifier: str, values: dict[str, str]) -> None:
        text = "".join(f"{key} = {value}\n" for key, value in values.items())
        libc = _platform.libc()
        libc.strdup.restype = c_void_p
        owned = c_void_p(libc.strdup(text.encode(errors="surrogateescape")))
        opaque = self.create("CreateOpaqueOptions", identifier.encode(), owned, libc.free)
        self.call("AddOpaqueOptions", options, opaque)

    def take_errors(self, compiled: c_void_p) -> str:
        text = self.create("CompiledModelGetErrorMessages", compiled)
        messages = ctypes.string_at(text).decode(errors="replace") if text else ""
        _platform.libc().free(text)
        self.call("CompiledModelClearErrors", compiled)
        return messages.strip()

    def _cpu_environment(self) -> c_void_p:
        integer, accelerators, cpu, log_severity, silent = 2, 24, 1, 25, 4
        options = (_EnvironmentOption * 2)(
            _EnvironmentOption(log_severity, integer, silent),
            _EnvironmentOption(accelerators, integer, cpu),
        )
        return self.create("CreateEnvironment", len(options), options)


@functools.cache
def library() -> Library:
    package = import_runtime("ai_edge_litert", "ai-edge-litert")
    version = importlib.metadata.version("ai-edge-litert")
    if not version.startswith(_SUPPORTED_VERSIONS):
        raise RuntimeMissing(
            f"the C API of ai-edge-litert {version} is untested, and changes between versions; "
            "install 'ai-edge-litert>=2.4.1,<2.5'"
        )
    suffix = {"darwin": "dylib", "win32": "dll"}.get(sys.platform, "so")
    try:
        return Library(Path(package.__path__[0]) / f"libLiteRt.{suffix}", version)
    except OSError as error:
        raise RuntimeMissing(f"LiteRT's library cannot be loaded: {error}") from error
