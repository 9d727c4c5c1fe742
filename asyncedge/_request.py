"""The handle that `Model.submit` returns."""

from trio.lowlevel import enable_ki_protection

from ._loop import ThreadWaiter, Waiter, checkpoint, current_task, task_waiter
from ._monitor import monitor
from ._tensors.binding import Result
from ._workers.call import Call
from ._workers.statistics import COMPLETED


class Request:
    """A request that goes on whether or not anyone waits for it. Any thread may use it."""

    __slots__ = ("_call",)

    def __init__(self, call: Call) -> None:
        self._call = call

    def done(self) -> bool:
        return self._call.state >= COMPLETED

    @enable_ki_protection
    def cancel(self) -> None:
        """Stop the work, wherever the back end can. A request that has ended stays as it is."""
        with monitor:
            self._call.actor.dispatcher.cancel(self._call)

    @enable_ki_protection
    async def result(self) -> Result:
        """Wait for the result. Cancelling this wait leaves the request running."""
        self._call.refuse_if_locked_by(current_task())
        waiter = task_waiter()
        if not self._watch(waiter):
            await checkpoint()
            return self._call.unwrap()
        try:
            await waiter.wait()
        except BaseException:
            self._stop_watching(waiter)
            raise
        return self._call.unwrap()

    def wait(self, timeout: float | None = None) -> Result:
        """Block this thread for the result.

        After `timeout` seconds this raises a plain `TimeoutError`, and the request goes on.
        Ctrl-C cancels it.
        """
        waiter = ThreadWaiter()
        try:
            if self._watch(waiter) and not waiter.wait(timeout):
                self._stop_watching(waiter)
                if not self.done():
                    raise TimeoutError(f"no result after {timeout} s; the request goes on")
        except KeyboardInterrupt:
            self.cancel()
            raise
        return self._call.unwrap()

    def _watch(self, waiter: Waiter) -> bool:
        with monitor:
            if self.done():
                return False
            self._call.waiters.append(waiter)
            return True

    def _stop_watching(self, waiter: Waiter) -> None:
        with monitor:
            if not self.done():
                self._call.waiters.remove(waiter)
