"""A device's worker threads. Each takes its next job itself, so a busy loop never idles a core."""

import itertools
import threading
from collections.abc import Callable

from .. import _platform
from .._monitor import monitor
from .job import Job
from .yielding import Twins

_numbers = itertools.count(1)


class Crew:
    """Threads are started as they are needed. Call its methods inside the monitor."""

    def __init__(self, take: Callable[[int], Job | None], finish: Callable[[Job], None]) -> None:
        self.threads: list[threading.Thread] = []
        self._take = take
        self._finish = finish
        self._idle: list[threading.Lock] = []
        self._summoned = False
        self._closed = False

    def summon(self) -> None:
        """Have one more worker look for a job.

        The job is chosen when the worker arrives, so all that a loop submits in one pass is
        ordered and batched together.
        """
        if self._summoned:
            return
        if self._idle:
            monitor.defer(self._idle.pop().release)
        else:
            thread = threading.Thread(target=self._work, name="asyncedge-worker", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # Python is exiting, or is out of threads. The others carry on.
                if self.threads:
                    return
                raise
            self.threads.append(thread)
        self._summoned = True

    def close(self) -> None:
        self._closed = True
        while self._idle:
            monitor.defer(self._idle.pop().release)

    def _work(self) -> None:
        _platform.quicken_this_thread()
        number = next(_numbers)
        bell = threading.Lock()
        bell.acquire()
        twins = Twins()
        job: Job | None = None
        while True:
            with monitor:
                if job is None:
                    self._summoned = False
                else:
                    self._finish(job)
                job = self._take(number)
                if job is None:
                    if self._closed:
                        break
                    self._idle.append(bell)
            if job is None:
                bell.acquire()
            else:
                job.perform(twins)
        twins.close()
