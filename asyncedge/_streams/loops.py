"""The loops' own primitives, which cost an item less than anyio's wrappers."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import anyio
import trio

Event = trio.Event | asyncio.Event
Task = trio.lowlevel.Task | asyncio.Task[Any]


class Loop(NamedTuple):
    event: Callable[[], Event]
    time: Callable[[], float]
    call_from_thread: Callable[[Callable[[], object]], object]


def current_loop() -> Loop:
    if trio.lowlevel.in_trio_task():
        token = trio.lowlevel.current_trio_token()
        return Loop(trio.Event, trio.current_time, token.run_sync_soon)
    loop = asyncio.get_running_loop()
    return Loop(asyncio.Event, loop.time, loop.call_soon_threadsafe)


def current_task() -> Task | None:
    if trio.lowlevel.in_trio_task():
        return trio.lowlevel.current_task()
    with contextlib.suppress(RuntimeError):  # This thread has no loop.
        return asyncio.current_task()
    return None


def has_ended(task: Task) -> bool:
    return task.done() if isinstance(task, asyncio.Task) else task.coro.cr_frame is None


@contextlib.contextmanager
def stray_cancellation_as_error() -> Iterator[None]:
    """Awaiting a cancelled asyncio future looks like being cancelled, and ends a task silently."""
    try:
        yield
    except asyncio.CancelledError as error:
        task = None if trio.lowlevel.in_trio_task() else asyncio.current_task()
        # When a scope is cancelled, a future that its tasks share may be the first to tell one.
        if task and (task.cancelling() or anyio.current_effective_deadline() == -math.inf):
            raise
        raise RuntimeError("it awaited a task or future that had been cancelled") from error
