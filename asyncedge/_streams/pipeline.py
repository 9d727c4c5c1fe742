"""The tasks, leases and failure of one opened stream."""

import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any

import anyio
from anyio.abc import TaskGroup

from .._tensors.buffers import TensorBuffer
from .._tensors.pool import BufferPool
from .channels import Inlet
from .items import Lease
from .loops import current_loop, stray_cancellation_as_error
from .statistics import StageStatistics, Tally

Task = Callable[[], Awaitable[None]]


class Pipeline:
    def __init__(self) -> None:
        self.loop = current_loop()
        self.exit = Inlet(self.loop, drops_late=True)
        self.failure: BaseException | None = None
        self.failure_is_seen = False
        self.stopped_at: float | None = None
        self._opened_at = monotonic()
        self._tallies: dict[str, Tally] = {}
        self._planned: list[tuple[Tally, Task]] = []
        self._leased: set[contextlib.AsyncExitStack] = set()
        self._scope = anyio.CancelScope()
        self._tasks: TaskGroup | None = None

    def add_tally(self, name: str, concurrency: int) -> Tally:
        names = itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self._tallies)
        tally = self._tallies[name] = Tally(name, concurrency)
        return tally

    def statistics(self) -> dict[str, StageStatistics]:
        elapsed = (self.stopped_at or monotonic()) - self._opened_at
        return {name: tally.snapshot(elapsed) for name, tally in self._tallies.items()}

    def spawn(self, stage: Tally, task: Task) -> None:
        if self._tasks is None:
            self._planned.append((stage, task))
        else:
            self._tasks.start_soon(self._guard, stage, task, name=f"stream stage {stage.name}")

    async def lease(self, pool: BufferPool) -> tuple[TensorBuffer, Lease]:
        stack = contextlib.AsyncExitStack()
        buffer = await stack.enter_async_context(pool.lease())
        self._leased.add(stack)
        return buffer, Lease(lambda: self.start_soon(functools.partial(self._give_back, stack)))

    def start_soon(self, chore: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Unless the stream has stopped."""
        if self._tasks is not None and self.stopped_at is None:
            self._tasks.start_soon(chore)

    async def _give_back(self, stack: contextlib.AsyncExitStack) -> None:
        self._leased.remove(stack)
        await stack.aclose()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Errors are carried out of the task group as values, so that it does not wrap them."""
        error: BaseException | None = None
        try:
            async with anyio.create_task_group() as block:
                block.start_soon(self._supervise, block.cancel_scope)
                try:
                    yield
                except anyio.get_cancelled_exc_class():
                    raise
                except BaseException as raised:
                    error = raised
                finally:
                    self._stop()
        finally:
            # Only now, as no stage's thread and no consumer can still be using them.
            with anyio.CancelScope(shield=True):
                for stack in list(self._leased):
                    await self._give_back(stack)
            if self.failure is not None and not self.failure_is_seen:
                if error is None:
                    error = self.failure
                else:
                    error.add_note(_also(self.failure))
            if error is not None:
                raise error

    async def _supervise(self, block: anyio.CancelScope) -> None:
        """The stages have their own task group, so that a failure does not cancel the consumer."""
        try:
            with self._scope:
                async with anyio.create_task_group() as self._tasks:
                    for stage, task in self._planned:
                        self.spawn(stage, task)
                    await anyio.sleep_forever()
        finally:
            self._stop()
            if isinstance(self.failure, KeyboardInterrupt | SystemExit):
                block.cancel()  # These cannot wait for the consumer's next read.

    async def _guard(self, stage: Tally, task: Task) -> None:
        try:
            with stray_cancellation_as_error():
                await task()
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            stage.failed += 1
            error.add_note(f"in the stream stage {stage.name!r}")
            if self.failure is None:
                self.failure = error
            elif error is not self.failure:
                self.failure.add_note(_also(error))
            self._stop()

    def _stop(self) -> None:
        if self.stopped_at is None:
            self.stopped_at = monotonic()
            self._scope.cancel()
            self.exit.abort()


def _also(error: BaseException) -> str:
    return f"also {error!r} {error.__notes__[-1]}"
