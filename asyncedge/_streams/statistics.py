"""Counting and timing what a stage does."""

from collections import deque
from time import monotonic

import attrs
import numpy as np

from .._profiling.spans import record_span

_LATENCY_WINDOW = 1024


@attrs.frozen(kw_only=True)
class StageStatistics:
    """A snapshot of one stage or source.

    Unless the stage is a `flat_map` or a `window`, `taken` is `delivered + dropped + failed` plus
    the items that are still inside. Latencies are seconds of work on one item, over the last
    1,024, and `None` until there is one. They leave out waiting for other stages.
    """

    taken: int
    delivered: int
    """Taken from it by the next stage, or by the consumer."""
    dropped: int
    """Superseded, late or filtered out."""
    failed: int
    busy: float
    """The share of its concurrency that has gone on work. The bottleneck's is near 1."""
    latency_p50: float | None
    latency_p95: float | None
    latency_p99: float | None


class Tally:
    def __init__(self, name: str, concurrency: int) -> None:
        self.name = name
        self.taken = self.delivered = self.dropped = self.failed = 0
        self._concurrency = concurrency
        self._busy_seconds = 0.0
        self._latencies: deque[float] = deque(maxlen=_LATENCY_WINDOW)

    def record_span(self, start: float, waited: float = 0.0) -> None:
        """Work on an item ends now. `waited` is the part that went on waiting for other stages."""
        record_span(self.name, start)
        end = monotonic()
        latency = end - start - waited
        self._busy_seconds += latency
        self._latencies.append(latency)

    def snapshot(self, elapsed: float) -> StageStatistics:
        p50 = p95 = p99 = None
        if self._latencies:
            p50, p95, p99 = np.percentile(self._latencies, [50, 95, 99], method="higher").tolist()
        return StageStatistics(
            taken=self.taken,
            delivered=self.delivered,
            dropped=self.dropped,
            failed=self.failed,
            busy=self._busy_seconds / (self._concurrency * elapsed) if elapsed else 0.0,
            latency_p50=p50,
            latency_p95=p95,
            latency_p99=p99,
        )
