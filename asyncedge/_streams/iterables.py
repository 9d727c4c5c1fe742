"""Reading any iterable without stalling the loop, and closing it afterwards."""

import contextlib
import contextvars
import inspect
import queue
import threading
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from concurrent.futures import Future
from time import monotonic
from typing import Any

import anyio
import numpy as np

from .loops import Loop

Caller = Callable[..., Awaitable[Any]]
"""`await caller(function, *arguments)` makes a call that may block."""

_IN_MEMORY = frozenset({list, tuple, range, deque, set, frozenset, dict, np.ndarray})
_END = object()
GRACE_SECONDS = 2.0


async def drain(
    values: Iterable[Any] | AsyncIterable[Any],
    consume: Callable[[Any], Awaitable[None]],
    call: Caller,
) -> None:
    if type(values) in _IN_MEMORY and isinstance(values, Iterable):
        for value in values:
            await consume(value)
        return
    iterator: Any = values
    # Entered first, because a generator may have scopes of its own open when it is closed.
    with anyio.CancelScope() as scope:
        try:
            if isinstance(values, AsyncIterable):
                iterator = aiter(values)
                async for value in iterator:
                    await consume(value)
            else:
                iterator = await call(iter, values)
                while (value := await call(next, iterator, _END)) is not _END:
                    await consume(value)
        finally:
            scope.shield = True
            for opened in [values] if iterator is values else [iterator, values]:
                if hasattr(opened, "aclose"):
                    await opened.aclose()
                elif hasattr(opened, "close"):
                    closing = await call(opened.close)
                    if inspect.isawaitable(closing):
                        await closing


class ReaderThread:
    """Makes all the calls for one source, since drivers often expect a single thread.

    A read may block for ever. So a cancelled call is left to finish, and the calls behind it,
    which close the source, are waited for no longer than a grace period.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: Future[Any] | None = None
        self._returned_at: float | None = None

    async def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        if self._thread is None:
            self._thread = threading.Thread(
                target=contextvars.copy_context().run,
                args=[self._serve],
                name="stream source",
                daemon=True,
            )
            self._thread.start()
        is_held_up = self._last is not None and not self._last.done()
        outcome: Future[Any] = Future()
        self._last, done = outcome, self._loop.event()

        def make_call() -> None:
            try:
                outcome.set_result(function(*arguments))
            except BaseException as error:
                outcome.set_exception(error)
            self._returned_at = monotonic()
            with contextlib.suppress(RuntimeError):  # The loop has finished.
                self._loop.call_from_thread(done.set)

        self._calls.put(make_call)
        with anyio.move_on_after(GRACE_SECONDS) if is_held_up else contextlib.nullcontext():
            await done.wait()
            return outcome.result()

    def age_of_result(self) -> float:
        """How long the loop has taken to get to the last call's."""
        return 0.0 if self._returned_at is None else monotonic() - self._returned_at

    def _serve(self) -> None:
        for make_call in iter(self._calls.get, None):
            make_call()

    def close(self) -> None:
        self._calls.put(None)
