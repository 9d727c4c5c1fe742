"""Noticing runs that never end."""

import math
from collections.abc import Callable
from time import monotonic

from .alarms import Alarm, Alarms
from .job import Job


class Watchdog:
    """One alarm serves all of a device's jobs, so that a run pays for no timer of its own."""

    def __init__(self, alarms: Alarms, on_hung: Callable[[Job], None]) -> None:
        self.jobs: set[Job] = set()
        self._alarms = alarms
        self._on_hung = on_hung
        self._alarm: Alarm | None = None
        self._due = math.inf

    def watch(self, job: Job) -> None:
        """Again whenever its `hung_at` moves earlier."""
        self.jobs.add(job)
        if job.hung_at < self._due:
            if self._alarm:
                self._alarms.cancel(self._alarm)
            self._due = job.hung_at
            self._alarm = self._alarms.set(job.hung_at, self._patrol)

    def _patrol(self) -> None:
        self._alarm, self._due = None, math.inf
        for job in list(self.jobs):
            if job.hung_at <= monotonic():
                self.jobs.remove(job)
                self._on_hung(job)
            else:
                self.watch(job)
