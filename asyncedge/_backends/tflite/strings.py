"""String tensors: a count, count + 1 offsets from the start, then the bytes."""

import itertools
import math
from typing import Any

import numpy as np

from ..._tensors import memory
from ..._tensors.specs import STRING, Array, Shape


def as_bytes(strings: Array) -> Array:
    items = (
        item.encode(errors="surrogateescape") if isinstance(item, str) else bytes(item)
        for item in strings.flat
    )
    return np.fromiter(items, STRING, strings.size).reshape(strings.shape)


def pack(strings: Array) -> Array:
    items = list(as_bytes(strings).flat)
    offsets = itertools.accumulate(map(len, items), initial=4 * (len(items) + 2))
    content = b"".join([np.array([len(items), *offsets], np.int32).tobytes(), *items])
    packed = memory.aligned((len(content),), np.dtype(np.uint8))
    packed[:] = np.frombuffer(content, np.uint8)
    return packed


def unpack(packed: Array, shape: Shape, dtype: np.dtype[Any]) -> Array:
    count = math.prod(shape)
    offsets = packed[4 : 4 * (count + 2)].view(np.int32).tolist()
    items = (packed[start:end].tobytes() for start, end in itertools.pairwise(offsets))
    return np.fromiter(items, dtype, count).reshape(shape)
