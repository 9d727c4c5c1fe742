"""Counting requests by their state."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Final

import attrs

from .._profiling.events import Health

# A request's states. Plain integers, since they index a list several times per request.
OUTSIDE: Final = 0  # Not admitted yet, perhaps waiting for room in the queue.
BLOCKED: Final = 1  # Waiting for buffers' locks.
WAITING: Final = 2  # Waiting for the device.
RUNNING: Final = 3
COMPLETED: Final = 4  # This and the rest are final.
FAILED: Final = 5
CANCELLED: Final = 6
EXPIRED: Final = 7

_LATENCY_WINDOW = 1024


@attrs.frozen(kw_only=True)
class Statistics:
    """A snapshot. `submitted` is always the sum of the six counts that follow it.

    Latencies are seconds from request to result, over the last 1,024 completed requests, and
    `None` until there is one.
    """

    submitted: int
    completed: int
    failed: int
    cancelled: int
    expired: int
    queued: int
    running: int
    runs: int
    """Native runs. A batch is one."""
    busy_seconds: float
    """Device time spent in runs, while not displaced. On the CPU, each core counts."""
    crashes: int
    """Workers that died or hung."""
    health: Health
    """An engine's is the worst of its models'."""
    latency_p50: float | None
    latency_p95: float | None
    latency_p99: float | None


def latency_window() -> deque[float]:
    return deque(maxlen=_LATENCY_WINDOW)


class Tally:
    __slots__ = ("busy_seconds", "counts", "crashes", "engine_latencies", "latencies", "runs")

    def __init__(self, engine_latencies: deque[float]) -> None:
        self.counts = [0] * (EXPIRED + 1)
        self.runs = self.crashes = 0
        self.busy_seconds = 0.0
        self.latencies = latency_window()
        self.engine_latencies = engine_latencies

    def note_latency(self, seconds: float) -> None:
        self.latencies.append(seconds)
        self.engine_latencies.append(seconds)

    def add(self, others: Iterable["Tally"]) -> "Tally":
        for other in others:
            self.counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
            self.runs += other.runs
            self.crashes += other.crashes
            self.busy_seconds += other.busy_seconds
        return self

    def snapshot(self, latencies: Iterable[float], health: Health) -> Statistics:
        ordered = sorted(latencies)
        counts = self.counts
        return Statistics(
            submitted=sum(counts[BLOCKED:]),
            completed=counts[COMPLETED],
            failed=counts[FAILED],
            cancelled=counts[CANCELLED],
            expired=counts[EXPIRED],
            queued=counts[BLOCKED] + counts[WAITING],
            running=counts[RUNNING],
            runs=self.runs,
            busy_seconds=self.busy_seconds,
            crashes=self.crashes,
            health=health,
            latency_p50=_percentile(ordered, 0.50),
            latency_p95=_percentile(ordered, 0.95),
            latency_p99=_percentile(ordered, 0.99),
        )


def _percentile(ordered: Sequence[float], share: float) -> float | None:
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else None
