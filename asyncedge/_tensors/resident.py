"""Tensors that stay in an accelerator's memory between one run and the next."""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from .specs import Array, Shape


class Home:
    """An accelerator, as a lock: drivers are not safe to enter from two threads at once."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.garbage: deque[Callable[[], object]] = deque()
        """What the collector could not free, as it may run on any thread."""

    def __enter__(self) -> None:
        self._lock.acquire()
        while self.garbage:
            self.garbage.popleft()()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


_homes: dict[object, Home] = {}


def home_of(hardware: object) -> Home:
    return _homes.setdefault(hardware, Home())  # `functools.cache` could give two threads two.


class Resident:
    """`space` is equal for the instances that can read `handle` where it is."""

    def __init__(
        self,
        home: Home,
        space: object,
        handle: Any,
        shape: Shape,
        dtype: np.dtype[Any],
        read: Callable[[Any, Array], None],
        free: Callable[[Any], object] = id,
    ) -> None:
        self.space = space
        self.handle = handle
        self.shape = shape
        self.dtype = dtype
        self.is_downloaded = False
        self._home = home
        self._read = read
        weakref.finalize(self, home.garbage.append, functools.partial(free, handle))

    def download(self, into: Array) -> None:
        """Waits for the device. A run that failed after it had returned fails here."""
        with self._home:
            if not self.is_downloaded:
                self._read(self.handle, into)
                self.is_downloaded = True
