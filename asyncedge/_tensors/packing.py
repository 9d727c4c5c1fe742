"""Element types of under a byte. Runtimes and buffers pack them, first element lowest."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from . import memory
from .specs import Array, Shape

BITS = {
    np.dtype(element): bits
    for bits, elements in {
        4: (ml_dtypes.int4, ml_dtypes.uint4),
        2: (ml_dtypes.int2, ml_dtypes.uint2),
    }.items()
    for element in elements
}
BYTE = np.dtype(np.uint8)


def size_bytes(shape: Shape, dtype: np.dtype[Any]) -> int:
    return -(-math.prod(shape) * BITS.get(dtype, 8 * dtype.itemsize) // 8)


def pack(array: Array) -> Array:
    bits = BITS[array.dtype]
    packed = memory.aligned((size_bytes(array.shape, array.dtype),), BYTE)
    packed[:] = 0
    elements = array.reshape(-1).view(BYTE) & (2**bits - 1)
    for place in range(8 // bits):
        part = elements[place :: 8 // bits]
        packed[: part.size] |= part << (place * bits)
    return packed


def unpack(packed: Array, shape: Shape, dtype: np.dtype[Any]) -> Array:
    bits = BITS[dtype]
    shifts = np.arange(0, 8, bits, dtype=BYTE)
    elements = (packed[: size_bytes(shape, dtype), np.newaxis] >> shifts) & (2**bits - 1)
    return np.asarray(elements.reshape(-1)[: math.prod(shape)].view(dtype).reshape(shape))
