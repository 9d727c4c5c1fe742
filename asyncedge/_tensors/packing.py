"""Element types of under a byte. Runtimes and buffers pack them, first element lowest."""

import math
from typing import Any

import numpy as np

from . import memory
from .specs import Array, Shape
from .types import packed_bits

BYTE = np.dtype(np.uint8)


def size_bytes(shape: Shape, dtype: np.dtype[Any]) -> int:
    return -(-math.prod(shape) * (packed_bits(dtype) or 8 * dtype.itemsize) // 8)


def pack(array: Array) -> Array:
    bits = packed_bits(array.dtype)
    packed = memory.aligned((size_bytes(array.shape, array.dtype),), BYTE)
    packed[:] = 0
    elements = array.reshape(-1).view(BYTE) & (2**bits - 1)
    for place in range(8 // bits):
        part = elements[place :: 8 // bits]
        packed[: part.size] |= part << (place * bits)
    return packed


def unpack(packed: Array, shape: Shape, dtype: np.dtype[Any]) -> Array:
    bits = packed_bits(dtype)
    shifts = np.arange(0, 8, bits, dtype=BYTE)
    elements = (packed[: size_bytes(shape, dtype), np.newaxis] >> shifts) & (2**bits - 1)
    return np.asarray(elements.reshape(-1)[: math.prod(shape)].view(dtype).reshape(shape))
