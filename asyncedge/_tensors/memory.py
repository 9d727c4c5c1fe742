"""Arrays that native code can use where they lie."""

import ctypes
import math
from typing import Any

import numpy as np

from .specs import Array, Shape

# LiteRT refuses less aligned memory, and XNNPACK reads a little past the end of a tensor.
ALIGNMENT = 64
PADDING = 64

# Up to this many bytes, a copy is quicker than aligning memory and binding it to a runtime.
SMALL = 16 * 1024


def address(array: Array) -> int:
    """Of a writable, contiguous array. Several times quicker than `array.ctypes.data`."""
    return ctypes.addressof((ctypes.c_char * 0).from_buffer(array.reshape(-1).view(np.uint8).data))


def at(address: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """A view of native memory, which the caller keeps alive."""
    size = math.prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)))


def aligned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """An uninitialised array that is aligned and padded."""
    block = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT + PADDING, np.uint8)
    return np.ndarray(shape, dtype, block, -address(block) % ALIGNMENT)


def empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """An uninitialised array as back ends take them: small, or else aligned and padded."""
    if dtype.hasobject or math.prod(shape) * dtype.itemsize <= SMALL:
        return np.empty(shape, dtype)
    return aligned(shape, dtype)


def copy_as(array: Array, dtype: np.dtype[Any]) -> Array:
    copy = empty(array.shape, dtype)
    np.copyto(copy, array, casting="unsafe")
    return copy
