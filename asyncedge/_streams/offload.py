"""Keeping plain functions from stalling the loop."""

import inspect
import math
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

import anyio
import anyio.to_thread

AsyncFunction = Callable[[Any], Awaitable[Any]]

_BRIEF_SECONDS = 200e-6  # About two trips to a thread and back.
_STALL_SECONDS = 1e-3
_FIRST_PROBATION, _LONGEST_PROBATION = 32, 1024


class Offloader:
    """Makes calls in a thread, and on the loop once a run of them has been brief.

    A call in a thread is always waited for, even when cancelled: it may be using a leased buffer.
    """

    def __init__(self, blocking: bool | None) -> None:
        self._blocking = blocking
        self._probation = self._calls_to_go = _FIRST_PROBATION
        # The stage's concurrency is the limit. The default one is shared with the whole program.
        self._limiter = anyio.CapacityLimiter(math.inf)

    async def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        if self._blocking is False:
            return function(*arguments)
        if self._blocking or self._calls_to_go > 0:
            # In a list, because trio refuses a coroutine that comes from a thread.
            (result,) = await anyio.to_thread.run_sync(
                lambda: [self._timed(function, arguments)], limiter=self._limiter
            )
            return result
        return self._timed(function, arguments)

    def _timed(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
        start = perf_counter()
        try:
            return function(*arguments)
        finally:
            seconds = perf_counter() - start
            if self._calls_to_go > 0:
                brief = seconds < _BRIEF_SECONDS
                self._calls_to_go = self._calls_to_go - 1 if brief else self._probation
            elif seconds > _STALL_SECONDS:
                self._probation = self._calls_to_go = min(4 * self._probation, _LONGEST_PROBATION)


def as_async(function: Callable[[Any], Any], blocking: bool | None) -> AsyncFunction:
    if inspect.iscoroutinefunction(function):
        return function
    only_makes_an_object = (
        inspect.iscoroutinefunction(type(function).__call__)
        or inspect.isasyncgenfunction(function)
        or inspect.isgeneratorfunction(function)
    )
    offloader = Offloader(False if only_makes_an_object else blocking)

    async def call(value: object) -> Any:
        result = await offloader.call(function, value)
        return await result if hasattr(result, "__await__") else result

    return call
