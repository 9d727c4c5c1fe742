"""LiteRT's C API through ctypes. The wheel ships no headers, so the layouts are declared here."""

import contextlib
import ctypes
import functools
import importlib.metadata
import sys
from collections.abc import Iterator
from ctypes import (
    byref,
    c_bool,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint32,
    c_void_p,
)
from pathlib import Path
from typing import Any

import numpy as np

from ... import _platform
from ..._tensors import memory
from ..._tensors.specs import Array, Shape
from ..protocol import RuntimeMissing, import_runtime

MAX_RANK = 8
_SUPPORTED_VERSIONS = ("2.4.",)

_ELEMENT_TYPES = {
    "float32": 1, "int32": 2, "uint8": 3, "int64": 4, "object": 5, "bool": 6, "int16": 7,
    "complex64": 8, "int8": 9, "float16": 10, "float64": 11, "complex128": 12, "uint64": 13,
    "uint32": 16, "uint16": 17, "int4": 18, "bfloat16": 19, "int2": 20, "uint4": 21,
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


@functools.lru_cache(256)
def tensor_type(dtype: np.dtype[Any], shape: Shape) -> TensorType:
    return TensorType(_ELEMENT_TYPES[dtype.name], Layout(len(shape), shape))


class SchedulingInfo(ctypes.Structure):
    HAS_PRIORITY = 4
    _fields_ = (
        ("fields_mask", c_uint32),
        ("original_uid", c_int32),
        ("debug_feature_id", c_char_p),
        ("priority", c_int32),
        ("group_id", c_uint8 * 16),
    )


class _Value(ctypes.Union):
    _fields_ = (("bool", c_bool), ("integer", c_int64), ("real", c_double), ("text", c_char_p))


class AnyValue(ctypes.Structure):
    _fields_ = (("type", c_int32), ("value", _Value))

    @classmethod
    def of(cls, content: int | Path) -> "AnyValue":
        if isinstance(content, int):
            return cls(2, _Value(integer=content))
        return cls(8, _Value(text=bytes(content)))

    @property
    def content(self) -> object:
        if self.type == 8:
            return self.value.text.decode(errors="replace")
        field = {1: "bool", 2: "integer", 3: "real"}.get(self.type)
        return field and getattr(self.value, field)


def memory_kind(code: int) -> str:
    """Of a tensor buffer's type. Each API has a range of codes, for its layouts and precisions."""
    simple = {1: "host", 2: "ahwb", 3: "ion", 4: "dmabuf", 5: "fastrpc", 6: "opengl", 7: "opengl"}
    ranges = {1: "opencl", 2: "webgpu", 3: "metal", 4: "vulkan"}
    return simple.get(code) or ranges.get(code // 10, "vendor")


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

    def function(self, name: str, *, slow: bool = False) -> Any:
        return getattr(self._slow if slow else self._quick, f"LiteRt{name}")

    def call(self, name: str, *arguments: object, slow: bool = False) -> None:
        if status := self.function(name, slow=slow)(*arguments):
            raise Failure(name, status)

    def create(self, name: str, *arguments: object, slow: bool = False) -> c_void_p:
        handle = c_void_p()
        self.call(name, *arguments, byref(handle), slow=slow)
        return handle

    def get(self, name: str, type: Any, *arguments: object) -> Any:
        answer = type()
        self.call(name, *arguments, byref(answer))
        return answer.value

    def memory_kind(self, buffer: c_void_p) -> str:
        return memory_kind(self.get("GetTensorBufferType", c_int32, buffer))

    @contextlib.contextmanager
    def locked(self, buffer: c_void_p, dtype: np.dtype[Any], write: bool) -> Iterator[Array]:
        """A view of one of LiteRT's own tensor buffers, once its device is done with it."""
        type, address = TensorType(), c_void_p()
        self.call("GetTensorBufferTensorType", buffer, byref(type))
        self.call("LockTensorBuffer", buffer, byref(address), int(write), slow=True)
        try:
            yield memory.at(address.value or 0, type.layout.shape, dtype)
        finally:
            self.call("UnlockTensorBuffer", buffer, slow=True)

    def destroy(self, kind: str, handle: c_void_p, *, slow: bool = False) -> None:
        self.function(f"Destroy{kind}", slow=slow)(handle)

    def wrap(self, type: TensorType, address: int, size: int) -> c_void_p:
        """A tensor buffer over the caller's memory."""
        return self.create(
            "CreateTensorBufferFromHostMemory", byref(type), c_void_p(address), c_size_t(size), None
        )

    def add_options(self, options: c_void_p, identifier: str, text: str) -> None:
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
