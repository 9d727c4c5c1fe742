"""Memory that a model's requests share with its worker process.

It is one sparse file with no name, so only pages in use cost anything, and nothing is left behind
however the processes end.
"""

import math
import mmap
import os
import threading
import weakref
from collections import defaultdict, deque
from typing import Any, NamedTuple

import numpy as np

from ... import _platform
from ..._tensors import memory
from ..._tensors.specs import Array, Shape

# Blocks of each size that keep their pages when freed, since fresh pages cost more than the copy.
_WARM_BLOCKS = 4


class Place(NamedTuple):
    offset: int
    shape: Shape
    dtype: np.dtype[Any]


# For an output: its name, where the last one lay, and how many bytes there is room for.
Offer = tuple[str, Place, int]


def view(pages: mmap.mmap, place: Place) -> Array:
    return np.ndarray(place.shape, place.dtype, pages, place.offset)


def room_given_for(size: int) -> int:
    return max(1 << (size + memory.PADDING - 1).bit_length(), mmap.PAGESIZE) - memory.PADDING


class Arena:
    def __init__(self) -> None:
        self.descriptor = _platform.shared_memory(8 * _platform.total_memory())
        self.pages = _platform.map_shared_memory(self.descriptor)
        self._start = memory.address(np.frombuffer(self.pages, np.uint8, 1))
        self._used = 0
        self._is_open = True
        self._lock = threading.Lock()
        self._warm: defaultdict[int, deque[int]] = defaultdict(deque)
        self._cold: defaultdict[int, deque[int]] = defaultdict(deque)
        self._close_descriptor = weakref.finalize(self, os.close, self.descriptor)

    def close(self) -> None:
        """The memory goes with the last array in it."""
        with self._lock:
            self._close_descriptor()
            self._is_open = False
            self.pages = mmap.mmap(-1, 1)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """As `memory.empty`, but large arrays are shared."""
        size = math.prod(shape) * dtype.itemsize
        return (
            memory.empty(shape, dtype)
            if dtype.hasobject or size <= memory.SMALL
            else self.shared(shape, dtype)
        )

    def shared(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        memory.check_room(needed := math.prod(shape) * dtype.itemsize)
        size = room_given_for(needed) + memory.PADDING
        with self._lock:
            if not self._is_open:  # The request is about to be refused, or to move on.
                return memory.aligned(shape, dtype)
            pages = self.pages
            free = self._warm[size] or self._cold[size]
            if free:
                offset = free.pop()
            elif self._used + size <= len(self.pages):
                offset, self._used = self._used, self._used + size
            else:
                raise MemoryError("the memory shared with the worker is used up")
        # Views of the array keep this block alive, and so the space reserved.
        block = np.frombuffer(pages, np.uint8, size, offset)
        weakref.finalize(block, self._free, offset, size).atexit = False
        return np.ndarray(shape, dtype, block)

    def _free(self, offset: int, size: int) -> None:
        """From any thread at any time, so it takes no lock."""
        pages = self.pages
        if len(self._warm[size]) < _WARM_BLOCKS or not self._is_open:
            self._warm[size].append(offset)
        else:
            _platform.discard_pages(pages, offset, size)
            self._cold[size].append(offset)

    def cool(self) -> None:
        """Give back the pages of the blocks that are free."""
        with self._lock:
            for size, warm in list(self._warm.items()):
                while warm:
                    _platform.discard_pages(self.pages, offset := warm.pop(), size)
                    self._cold[size].append(offset)

    def place_of(self, array: Array) -> Place | None:
        if array.dtype.hasobject or not array.size:
            return None
        offset = memory.address(array) - self._start
        return Place(offset, array.shape, array.dtype) if 0 <= offset < len(self.pages) else None
