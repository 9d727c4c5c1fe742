"""Running native code on a thread that gives its core to anything else at once."""

import contextlib
import os
import queue
import select
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, TypeVar

from .. import _platform

T = TypeVar("T")

# A thread that gets less than this share of a core over this many seconds is starving.
_STARVING_SHARE = 0.15
_STARVING_WINDOW = 0.5


class _Cores:
    """Keeps yielding threads off the cores on which more urgent runs are being made.

    Low priority alone is not enough. Linux owes such a thread a sliver of the core, and pays it
    in whole ticks of up to 4 ms, which landed in one urgent run out of thirty.
    """

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self.busy: set[int] = set()
        """The native ids of the yielding threads that are in a run."""
        self._lock = threading.Lock()
        self._taken: list[int] = []

    @contextlib.contextmanager
    def taking_this_one(self) -> Iterator[None]:
        with self._lock:
            # Linux sees no idle core, and often wakes this thread beside another that has a run.
            core = _platform.move_off_cores(self._taken)
            self._taken.append(core)
            self._confine()
        try:
            yield
        finally:
            with self._lock:
                self._taken.remove(core)
                self._confine()

    @contextlib.contextmanager
    def yielding(self, native_id: int) -> Iterator[None]:
        with self._lock:
            self.busy.add(native_id)
            self._confine()
        try:
            yield
        finally:
            with self._lock:
                self.busy.remove(native_id)

    def _confine(self) -> None:
        for native_id in self.busy:
            _platform.keep_off_cores(native_id, set(self._taken))


cores = _Cores()


class YieldingThread:
    """A worker's low-priority twin.

    A starved thread that held the GIL or the monitor would freeze everyone. So this one makes
    only the native call, while its worker does all the rest and watches that it gets on.
    """

    def __init__(self, niceness: int) -> None:
        self._actions: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._outcome: list[Any] = []
        self._done, self._signal_done = os.pipe()
        self._poll = select.poll()
        self._poll.register(self._done, select.POLLIN)
        self._thread = threading.Thread(target=self._serve, name="asyncedge-yielding", daemon=True)
        self._thread.start()
        assert self._thread.native_id is not None
        self._native_id = self._thread.native_id
        _platform.lower_thread(self._native_id, niceness)
        self._waited = 0.0
        self._cpu_seconds = 0.0

    def call(self, action: Callable[[], T], on_starving: Callable[[], None]) -> T:
        with cores.yielding(self._native_id):
            self._actions.put(action)
            self._watch(on_starving)
        if isinstance(self._outcome[0], BaseException):
            raise self._outcome.pop()
        result: T = self._outcome.pop()
        return result

    def _watch(self, on_starving: Callable[[], None]) -> None:
        done = False
        while not done:
            before = monotonic()
            done = bool(self._poll.poll(1000 * (_STARVING_WINDOW - self._waited)))
            # Summed over calls, since runs shorter than the window can starve as well.
            self._waited += monotonic() - before
            if self._waited >= _STARVING_WINDOW:
                cpu_seconds = _platform.thread_cpu_seconds(self._thread)
                if cpu_seconds - self._cpu_seconds < _STARVING_SHARE * self._waited:
                    on_starving()
                self._waited, self._cpu_seconds = 0.0, cpu_seconds
        os.read(self._done, 1)

    def _serve(self) -> None:
        while action := self._actions.get():
            try:
                self._outcome.append(action())
            except BaseException as error:
                self._outcome.append(error)
            del action
            # A pipe, because releasing a lock would wake the worker while we hold the GIL, and
            # the worker would then take our core.
            os.write(self._signal_done, b"!")

    def close(self) -> None:
        self._actions.put(None)
        self._thread.join()
        os.close(self._done)
        os.close(self._signal_done)


class Twins(dict[int, YieldingThread]):
    """One thread's twins by niceness, each started when it is first needed."""

    def __missing__(self, niceness: int) -> YieldingThread:
        twin = self[niceness] = YieldingThread(niceness)
        return twin

    def close(self) -> None:
        for twin in self.values():
            twin.close()
