"""Slow one-off work, such as loading and closing, each on a thread of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, Self, TypeVar

from .._loop import wait_for

T = TypeVar("T")


class Chore(Generic[T]):
    """The thread is a daemon, so that native code which never returns cannot keep Python alive."""

    def __init__(self, name: str, action: Callable[[], T]) -> None:
        self.future: Future[T] = Future()
        self.thread = threading.Thread(
            target=self._do, args=[action], name=f"asyncedge-{name}", daemon=True
        )

    def start(self) -> Self:
        self.thread.start()
        return self

    def _do(self, action: Callable[[], T]) -> None:
        try:
            self.future.set_result(action())
        except BaseException as error:
            self.future.set_exception(error)

    async def result(self) -> T:
        """Cancelling this leaves the chore running."""
        try:
            return await wait_for(self.future)
        finally:
            if self.future.done():
                self.thread.join()


class Chores:
    """An engine's chores, so that closing can wait for them. Use it inside the monitor."""

    def __init__(self) -> None:
        self.threads: list[threading.Thread] = []
        self.left_for_exit: list[threading.Thread] | None = None
        """Those that could not start because Python is exiting, as some versions refuse."""

    def start(self, name: str, action: Callable[[], T]) -> Chore[T]:
        chore = Chore(name, action)
        try:
            chore.start()
            self.threads = [*filter(threading.Thread.is_alive, self.threads), chore.thread]
        except RuntimeError:
            if self.left_for_exit is None:
                raise
            self.left_for_exit.append(chore.thread)
        return chore
