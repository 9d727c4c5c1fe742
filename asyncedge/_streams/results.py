"""The consumer's end of a stream."""

from typing import Generic, Self, TypeVar, cast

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
        self._leasing: dict[int, Item] = {}

    def statistics(self) -> dict[str, StageStatistics]:
        """By stage, from the sources on. It still works once the stream is closed."""
        return self._pipeline.statistics()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        pipeline = self._pipeline
        if self._leasing and (last := self._leasing.pop(anyio.get_current_task().id, None)):
            last.release()
        await anyio.lowlevel.checkpoint()
        item = await pipeline.exit.get()
        if item is not None:
            if item.leases:
                self._leasing[anyio.get_current_task().id] = item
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
