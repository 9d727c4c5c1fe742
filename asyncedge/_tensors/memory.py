"""Arrays that native code can use where they lie."""

import ctypes
import math
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np

from .. import _platform
from .specs import Array, Shape

# LiteRT refuses less aligned memory, and XNNPACK reads a little past the end of a tensor.
ALIGNMENT = 64
PADDING = 64

# Up to this many bytes, a copy is quicker than aligning memory and binding it to a runtime.
SMALL = 16 * 1024


Allocator = Callable[[Shape, np.dtype[Any]], Array]

# Smaller allocations are not worth asking the system about.
_LARGE = 1024**2
_KEPT_FREE = 64 * 1024**2


class _Room:
    """Linux grants memory that it does not have, and kills the process when it is touched."""

    def __init__(self) -> None:
        self._allowance = 0.0
        self._expires = 0.0

    def check(self, size: int) -> None:
        if size < _LARGE:
            return
        if size > self._allowance or monotonic() > self._expires:
            available = _platform.available_memory() - _KEPT_FREE
            if size > available:
                raise MemoryError(
                    f"it needs {size / 1e6:,.0f} MB, and {max(available, 0) / 1e6:,.0f} MB are free"
                )
            self._allowance, self._expires = available / 2, monotonic() + 1
        self._allowance -= size


check_room = _Room().check


def address(array: Array) -> int:
    """Of a writable, contiguous array. Several times quicker than `array.ctypes.data`."""
    return ctypes.addressof((ctypes.c_char * 0).from_buffer(array.reshape(-1).view(np.uint8).data))


def at(address: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """A view of native memory, which the caller keeps alive."""
    size = math.prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)))


def aligned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """An uninitialised array that is aligned and padded."""
    check_room(size := math.prod(shape) * dtype.itemsize + ALIGNMENT + PADDING)
    block = np.empty(size, np.uint8)
    return np.ndarray(shape, dtype, block, -address(block) % ALIGNMENT)


def empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """An uninitialised array as back ends take them: small, or else aligned and padded."""
    if dtype.hasobject or math.prod(shape) * dtype.itemsize <= SMALL:
        return np.empty(shape, dtype)
    return aligned(shape, dtype)


def copy_as(array: Array, dtype: np.dtype[Any], allocate: Allocator = empty) -> Array:
    copy = allocate(array.shape, dtype)
    np.copyto(copy, array, casting="unsafe")
    return copy
