"""All that differs between trio, asyncio and plain threads on the request path."""

import asyncio
import contextlib
import functools
import math
import sys
import threading
import types
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import anyio.lowlevel
import trio
from trio.lowlevel import in_trio_task

from ._monitor import monitor

T = TypeVar("T")


class Waiter(Protocol):
    def wake(self) -> None:
        """Let the waiter go on. Call it once, from any thread, inside the monitor."""


class ThreadWaiter:
    __slots__ = ("_gate",)

    def __init__(self) -> None:
        self._gate = threading.Lock()
        self._gate.acquire()

    def wake(self) -> None:
        monitor.defer(self._gate.release)

    def wait(self, timeout: float | None = None) -> bool:
        if timeout is None or timeout > threading.TIMEOUT_MAX:
            return self._gate.acquire()
        return self._gate.acquire(timeout=max(timeout, 0))


class _Doorbell:
    """Wakes one event loop once for all the tasks that are ready, as each ring is a syscall."""

    __slots__ = ("_call_soon", "_ready", "_rung", "loop")

    def __init__(self, loop: object, call_soon: Callable[[Callable[[], None]], object]) -> None:
        self.loop = loop
        self._call_soon = call_soon
        self._ready: deque[TaskWaiter] = deque()
        self._rung = False

    def announce(self, waiter: "TaskWaiter") -> None:
        self._ready.append(waiter)
        if not self._rung:
            self._rung = True
            monitor.defer(self._ring)

    def _ring(self) -> None:
        # Both libraries raise a RuntimeError for a finished loop, which has nobody left to wake.
        with contextlib.suppress(RuntimeError):
            self._call_soon(self._answer)

    def _answer(self) -> None:
        # Cleared before draining, so a waiter that comes meanwhile is drained or rings again.
        self._rung = False
        while self._ready:
            self._ready.popleft().resume()


class _ThisThread(threading.local):
    doorbell: _Doorbell | None = None


_this_thread = _ThisThread()


class TaskWaiter:
    """Parks the task that made it. That task must not yield between making it and `wait`."""

    __slots__ = ("_doorbell",)

    def _listen(self, loop: object, call_soon: Callable[[Callable[[], None]], object]) -> None:
        doorbell = _this_thread.doorbell
        if doorbell is None or doorbell.loop is not loop:
            doorbell = _this_thread.doorbell = _Doorbell(loop, call_soon)
        self._doorbell = doorbell

    def wake(self) -> None:
        self._doorbell.announce(self)

    def wait(self) -> Awaitable[object]:
        raise NotImplementedError

    def seconds_until_cancelled(self) -> float:
        """By the enclosing trio or anyio cancel scopes: infinite if never, negative if already."""
        raise NotImplementedError

    def resume(self) -> None:
        """On the loop's thread: reschedule the task, unless cancellation got there first."""
        raise NotImplementedError


class _TrioWaiter(TaskWaiter):
    __slots__ = ("_task",)

    def __init__(self) -> None:
        token = trio.lowlevel.current_trio_token()
        self._listen(token, token.run_sync_soon)
        self._task: trio.lowlevel.Task | None = None

    def wait(self) -> Awaitable[object]:
        self._task = trio.lowlevel.current_task()
        return trio.lowlevel.wait_task_rescheduled(self._abort)

    def seconds_until_cancelled(self) -> float:
        deadline = trio.current_effective_deadline()
        return deadline if deadline == math.inf else deadline - trio.current_time()

    def _abort(self, _: object) -> trio.lowlevel.Abort:
        self._task = None
        return trio.lowlevel.Abort.SUCCEEDED

    def resume(self) -> None:
        if self._task is not None:
            trio.lowlevel.reschedule(self._task)


class _AsyncioWaiter(TaskWaiter):
    __slots__ = ("_future",)

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self._listen(loop, loop.call_soon_threadsafe)
        self._future: asyncio.Future[None] = loop.create_future()

    def wait(self) -> Awaitable[object]:
        return self._future

    def seconds_until_cancelled(self) -> float:
        # No anyio scope can exist before anyio has loaded its asyncio support.
        if "anyio._backends._asyncio" not in sys.modules:
            return math.inf
        deadline: float = _anyio_on_asyncio().current_effective_deadline()
        return deadline if deadline == math.inf else deadline - self._future.get_loop().time()

    def resume(self) -> None:
        if not self._future.done():
            self._future.set_result(None)


@functools.cache
def _anyio_on_asyncio() -> Any:
    """Asking anyio's back end directly is three times quicker than through its functions."""
    return anyio.lowlevel.current_token().backend_class


def forget(waiter: Waiter, waiters: list[Any]) -> None:
    """Take a waiter that has given up off a list, unless it has been woken meanwhile."""
    monitor.post(lambda: waiters.remove(waiter) if waiter in waiters else None)


def recover() -> None:
    """Before waiting to close: a signal handler's exception may have cut a wake-up short."""
    monitor.recover()
    _this_thread.doorbell = None


def task_waiter() -> TaskWaiter:
    return _TrioWaiter() if in_trio_task() else _AsyncioWaiter()


def current_task() -> object:
    return trio.lowlevel.current_task() if in_trio_task() else asyncio.current_task()


@types.coroutine
def _yield_to_asyncio() -> Generator[None, None, None]:
    yield


def checkpoint() -> Awaitable[None]:
    return trio.lowlevel.checkpoint() if in_trio_task() else _yield_to_asyncio()


async def wait_for(future: Future[T]) -> T:
    waiter = task_waiter()

    def wake(_: object) -> None:
        with monitor:
            waiter.wake()

    future.add_done_callback(wake)
    await waiter.wait()
    return future.result()
