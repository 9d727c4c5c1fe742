"""Telling subscribers what becomes of requests. Nothing here is called when there are none."""

from .._errors import AsyncEdgeError
from .._profiling.events import RequestEvent, RequestEventKind
from .call import Call
from .statistics import BLOCKED, CANCELLED, COMPLETED, EXPIRED, FAILED, RUNNING, WAITING

KINDS: dict[int, RequestEventKind] = {
    BLOCKED: "queued",
    WAITING: "queued",
    RUNNING: "started",
    COMPLETED: "finished",
    FAILED: "failed",
    CANCELLED: "cancelled",
    EXPIRED: "expired",
}

# When a run started, for how many requests, and on which worker.
RunFacts = tuple[float, int, int]


def announce(call: Call, kind: RequestEventKind, now: float, run: RunFacts | None) -> None:
    actor = call.actor
    started_at, batch_size, worker = run or (now, 0, None)
    event = RequestEvent(
        kind,
        started_at if kind == "started" else now,
        call.id,
        actor.name,
        actor.device.name,
        call.priority,
        call.group,
        call.label,
        batch_size,
        worker,
        started_at - call.made_at,
        0.0 if kind == "started" else now - started_at,
        str(call.outcome) if isinstance(call.outcome, AsyncEdgeError) else None,
    )
    for listener in actor.listeners:
        listener.publish(event)
