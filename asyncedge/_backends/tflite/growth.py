"""Refusing input shapes whose tensors would not fit in memory, before a run touches them."""

import contextlib
from collections.abc import Iterator

from ... import _platform
from ..._tensors import memory
from ..._tensors.specs import Shape


class Growth:
    def __init__(self) -> None:
        self._largest: list[int] = []

    @contextlib.contextmanager
    def checked(self, shapes: list[Shape]) -> Iterator[None]:
        """Around an allocation. Shapes that are no larger than earlier ones need no check."""
        sizes = [size for shape in shapes for size in shape]
        if self._largest and all(map(int.__le__, sizes, self._largest)):
            yield
            return
        before = _platform.reserved_bytes()
        yield
        memory.check_room(_platform.reserved_bytes() - before)
        self._largest = sizes
