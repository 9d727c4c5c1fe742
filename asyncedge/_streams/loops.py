"""The loops' own primitives, which cost an item less than anyio's wrappers."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import trio

Event = trio.Event | asyncio.Event


class Loop(NamedTuple):
    event: Callable[[], Event]
    time: Callable[[], float]
    call_from_thread: Callable[[Callable[[], object]], object]


def current_loop() -> Loop:
    if trio.lowlevel.in_trio_task():
        return Loop(trio.Event, trio.current_time, trio.lowlevel.current_trio_token().run_sync_soon)
    loop = asyncio.get_running_loop()
    return Loop(asyncio.Event, loop.time, loop.call_soon_threadsafe)
