"""The loops' own primitives, which cost an item less than anyio's wrappers."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import trio

Event = trio.Event | asyncio.Event


class Loop(NamedTuple):
    event: Callable[[], Event]
    time: Callable[[], float]
    call_from_thread: Callable[[Callable[[], object]], object]
    task: Callable[[], object]


def current_loop() -> Loop:
    if trio.lowlevel.in_trio_task():
        token = trio.lowlevel.current_trio_token()
        return Loop(trio.Event, trio.current_time, token.run_sync_soon, trio.lowlevel.current_task)
    loop = asyncio.get_running_loop()
    return Loop(asyncio.Event, loop.time, loop.call_soon_threadsafe, asyncio.current_task)


@contextlib.contextmanager
def stray_cancellation_as_error() -> Iterator[None]:
    """Awaiting a cancelled asyncio future looks like being cancelled, and ends a task silently."""
    try:
        yield
    except asyncio.CancelledError as error:
        task = None if trio.lowlevel.in_trio_task() else asyncio.current_task()
        if task and task.cancelling():
            raise
        raise RuntimeError("it awaited a task or future that had been cancelled") from error
