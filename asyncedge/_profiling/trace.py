"""Events as a trace in Chrome's Trace Event Format, which Perfetto opens."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs

from .events import Event, OpEvent, RequestEvent, SpanEvent

_WORKERS, _REQUESTS, _APPLICATION = 1, 2, 3
# Runtimes round to whole microseconds, so neighbouring ops can seem to overlap by this much.
_ROUNDING = 2


@attrs.define
class _Slice:
    name: str
    category: str
    start: int
    end: int
    arguments: dict[str, Any]


def write_trace(path: str | os.PathLike[str], events: Iterable[Event]) -> None:
    """Write a track for each worker, with ops nested in runs, and tracks for waits and spans."""
    Path(path).write_text(json.dumps({"traceEvents": list(_records(list(events)))}, default=str))


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def _records(events: list[Event]) -> Iterator[dict[str, Any]]:
    for pid, name in (_WORKERS, "workers"), (_REQUESTS, "requests"), (_APPLICATION, "application"):
        yield {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": name}}
    requests = [event for event in events if isinstance(event, RequestEvent)]
    tracks = _runs(requests)
    for op in events:
        if isinstance(op, OpEvent) and op.time is not None:
            start = _microseconds(op.time)
            arguments = {"name": op.op_name, "index": op.op_idx, "subgraph": op.subgraph_idx}
            arguments |= {"provider": op.provider}
            tracks[op.worker].append(
                _Slice(op.op_type, "op", start, start + op.duration_us, arguments)
            )
    for worker, slices in tracks.items():
        where = {"pid": _WORKERS, "tid": worker + 1}
        name = f"worker {worker}" if worker else "callers"
        yield {"ph": "M", "name": "thread_name", **where, "args": {"name": name}}
        for s in _nested(slices):
            timing = {"ts": s.start, "dur": s.end - s.start}
            yield {
                "ph": "X",
                "name": s.name,
                "cat": s.category,
                **where,
                **timing,
                "args": s.arguments,
            }
    spans = (
        _Slice(e.name, "span", _microseconds(e.time), _microseconds(e.time + e.duration), {})
        for e in events
        if isinstance(e, SpanEvent)
    )
    # These overlap freely, which the format allows only for "async" pairs.
    identifiers = itertools.count(1)
    for pid, overlapping in (_REQUESTS, _waits(requests)), (_APPLICATION, spans):
        for s in overlapping:
            common = {
                "name": s.name,
                "cat": s.category,
                "pid": pid,
                "tid": 0,
                "id": next(identifiers),
            }
            yield {"ph": "b", **common, "ts": s.start, "args": s.arguments}
            yield {"ph": "e", **common, "ts": s.end}


def _stretches(
    events: list[RequestEvent], opening: str, passing: tuple[str, ...] = ()
) -> Iterator[tuple[RequestEvent, RequestEvent]]:
    """Each event of the `opening` kind, with its request's next that is not a `passing` one."""
    opened: dict[int, RequestEvent] = {}
    for event in events:
        if event.request_id in opened and event.kind not in passing:
            yield opened.pop(event.request_id), event
        if event.kind == opening:
            opened[event.request_id] = event


def _details(last: RequestEvent) -> dict[str, Any]:
    group = None if last.group is None else str(last.group)
    return {"priority": last.priority, "group": group, "label": last.label, "then": last.kind}


def _runs(events: list[RequestEvent]) -> defaultdict[int, list[_Slice]]:
    runs: dict[tuple[int, float], _Slice] = {}
    for first, last in _stretches(events, "started", passing=("preempted", "resumed")):
        start, end = _microseconds(first.time), _microseconds(last.time)
        arguments = _details(last) | {"device": first.device, "requests": []}
        run = runs.setdefault(
            (first.worker or 0, first.time), _Slice(first.model, "run", start, end, arguments)
        )
        run.end = max(run.end, end)
        run.arguments["requests"].append(first.request_id)
    tracks = defaultdict(list)
    for (worker, _), run in runs.items():
        tracks[worker].append(run)
    return tracks


def _waits(events: list[RequestEvent]) -> Iterator[_Slice]:
    for kind in ("queued", "preempted"):
        for first, last in _stretches(events, kind):
            start, end = _microseconds(first.time), _microseconds(last.time)
            arguments = _details(last) | {"request": first.request_id}
            yield _Slice(f"{first.model} {kind}", kind, start, end, arguments)


def _nested(slices: list[_Slice]) -> list[_Slice]:
    """On one track, slices must nest or be apart."""
    slices.sort(key=lambda s: (s.start, -s.end))
    enclosing: list[_Slice] = []
    for current in slices:
        while enclosing and enclosing[-1].end <= current.start:
            enclosing.pop()
        if enclosing and current.end > enclosing[-1].end:
            if enclosing[-1].end - current.start <= _ROUNDING and enclosing[-1].category == "op":
                current.start = enclosing.pop().end
            current.end = min([current.end, *(outer.end for outer in enclosing)])
        enclosing.append(current)
    return slices
