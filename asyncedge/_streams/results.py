"""The consumer's end of a stream."""

from collections.abc import Coroutine
from typing import Any, Generic, Self, TypeVar, cast

import anyio.lowlevel

from .._errors import ClosedError
from .items import Item
from .pipeline import Pipeline
from .statistics import StageStatistics

T_co = TypeVar("T_co", covariant=True)


class OpenStream(Generic[T_co]):
    """Made by `Stream.open`. It is an async iterator, and a cancelled read loses nothing."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        # By task, so that one reader never gives back a buffer that another is using.
        self._leasing: dict[object, list[Item]] = {}

    def statistics(self) -> dict[str, StageStatistics]:
        """By stage, from the sources on. It still works once the stream is closed."""
        return self._pipeline.statistics()

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, T_co]:
        # Settled here, since `asyncio.wait_for` may await the read in a task of its own.
        reader = self._pipeline.loop.task()
        for item in self._leasing.pop(reader, ()):
            item.release()
        return self._read(reader)

    async def _read(self, reader: object) -> T_co:
        pipeline = self._pipeline
        await anyio.lowlevel.checkpoint()
        item = await pipeline.exit.get()
        if item is not None:
            if item.leases:
                self._leasing.setdefault(reader, []).append(item)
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
