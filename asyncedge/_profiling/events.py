"""What subscribers receive. Every time is in seconds, on the clock of `time.monotonic`."""

from collections.abc import Hashable
from typing import Literal

import attrs

RequestEventKind = Literal[
    "queued", "started", "preempted", "resumed", "finished", "failed", "cancelled", "expired"
]


@attrs.frozen
class RequestEvent:
    kind: RequestEventKind
    time: float
    request_id: int
    model: str
    device: str
    priority: int
    group: Hashable
    label: str | None
    batch_size: int
    """How many requests share its run, or 0 if it has not started."""
    worker: int | None
    """The thread that runs it, or 0 where its caller does."""
    waiting: float
    """How long it has waited to start."""
    running: float
    """How long ago it started."""
    error: str | None = None


@attrs.frozen
class OpEvent:
    op_name: str
    op_type: str
    op_idx: int | None
    """`None` for an accelerator's kernel, which belongs to no one op."""
    subgraph_idx: int
    provider: str
    time: float | None
    """When it started, if the runtime tells."""
    duration_us: int
    model: str
    request_ids: tuple[int, ...]
    worker: int


@attrs.frozen
class SpanEvent:
    """A stretch of the application's own work, from `record_span`."""

    name: str
    time: float
    duration: float


Health = Literal["healthy", "unhealthy", "restarting", "unloaded", "failed"]


@attrs.frozen
class HealthEvent:
    """A model has crashed, hung, recovered, or been unloaded, loaded or reloaded."""

    kind: Health
    """Its health now."""
    time: float
    model: str
    detail: str | None


Event = RequestEvent | OpEvent | SpanEvent | HealthEvent
