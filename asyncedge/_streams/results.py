"""The consumer's end of a stream."""

from collections.abc import Coroutine
from typing import Any, Generic, Self, TypeVar, cast

import anyio
import anyio.lowlevel

from .._errors import ClosedError
from .items import Item
from .loops import Task, current_task, has_ended
from .pipeline import Pipeline
from .statistics import StageStatistics

T_co = TypeVar("T_co", covariant=True)

_PATROL_SECONDS = 0.05


class OpenStream(Generic[T_co]):
    """Made by `Stream.open`. It is an async iterator, and a cancelled read loses nothing."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._users: dict[Item, set[Task]] = {}
        """Of each item with leases: the task that asked for it, and the one that awaited it."""
        self._is_patrolling = False

    def statistics(self) -> dict[str, StageStatistics]:
        """By stage, from the sources on. It still works once the stream is closed."""
        return self._pipeline.statistics()

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, T_co]:
        asker = current_task()  # `asyncio.wait_for` may await the read in a task of its own.
        if asker and self._users:
            self._read_on(asker)
        return self._read(asker)

    def _read_on(self, task: Task | None) -> None:
        for item, users in list(self._users.items()):
            users.discard(task)
            if all(map(has_ended, users)):
                del self._users[item]
                item.release()

    async def _patrol(self) -> None:
        """A task may end while others are waiting to read, and trio tells nobody of that."""
        while self._users:
            await anyio.sleep(_PATROL_SECONDS)
            if self._pipeline.exit.has_readers():
                self._read_on(None)
        self._is_patrolling = False

    async def _read(self, asker: Task | None) -> T_co:
        pipeline = self._pipeline
        if self._users and (awaiter := current_task()) and awaiter is not asker:
            self._read_on(awaiter)
        await anyio.lowlevel.checkpoint()
        item = await pipeline.exit.get()
        if item is not None:
            if item.leases:
                self._users[item] = set(filter(None, [asker, current_task()]))
                if not self._is_patrolling:
                    self._is_patrolling = True
                    pipeline.start_soon(self._patrol)
            return cast(T_co, item.value)
        if pipeline.failure is not None:
            pipeline.failure_is_seen = True
            if isinstance(pipeline.failure, StopAsyncIteration):  # It would pass for the end.
                raise RuntimeError("a stage raised StopAsyncIteration") from pipeline.failure
            raise pipeline.failure
        if pipeline.stopped_at is not None:
            await anyio.lowlevel.checkpoint_if_cancelled()
            raise ClosedError("the stream has been stopped; read it inside its `async with`")
        raise StopAsyncIteration
