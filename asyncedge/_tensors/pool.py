"""A fixed set of buffers that tasks take turns with."""

import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable

from numpy.typing import DTypeLike
from trio.lowlevel import enable_ki_protection

from .._arguments import counting
from .._loop import TaskWaiter, checkpoint, task_waiter
from .._monitor import monitor
from .buffers import TensorBuffer


class BufferPool:
    """`size` buffers of one shape and type, which bound a pipeline's memory."""

    def __init__(self, shape: int | Iterable[int], dtype: DTypeLike, size: int) -> None:
        size = counting("size", size)
        first = TensorBuffer.allocate(shape, dtype)
        self._free = [first, *(TensorBuffer.allocate(first.shape, dtype) for _ in range(size - 1))]
        self._waiting: OrderedDict[TaskWaiter, list[TensorBuffer]] = OrderedDict()

    @property
    def available(self) -> int:
        with monitor:
            return len(self._free)

    @contextlib.asynccontextmanager
    @enable_ki_protection
    async def lease(self) -> AsyncIterator[TensorBuffer]:
        """Wait for a buffer, and have it for the length of the block.

        It holds whatever its last user left. Requests that still use it keep their locks, so its
        next user waits for them.
        """
        await checkpoint()
        waiter = task_waiter()
        leased: list[TensorBuffer] = []
        try:
            with monitor:
                if must_wait := not self._free:
                    self._waiting[waiter] = leased
                else:
                    leased.append(self._free.pop())
            if must_wait:
                await waiter.wait()
            yield leased[0]
        finally:
            monitor.post(lambda: self._hand_on(waiter, leased))

    def _hand_on(self, waiter: TaskWaiter, leased: list[TensorBuffer]) -> None:
        self._waiting.pop(waiter, None)
        if leased and self._waiting:
            next_waiter, next_leased = self._waiting.popitem(last=False)
            next_leased += leased
            next_waiter.wake()
        else:
            self._free += leased
