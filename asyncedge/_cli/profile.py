"""Show a model's costliest ops and op types."""

import argparse
from collections import Counter
from typing import Any

from rich.bar import Bar
from rich.console import Console

from asyncedge import OpEvent, RequestEvent, open_engine, write_trace

from .files import add_input_arguments
from .made_up import given_or_made_up, shapes_of
from .models import add_model_arguments, choose_signature, load, positive
from .terminal import inputs_text, printable, table

_WARM_UP_RUNS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_input_arguments(parser, required=False)
    parser.add_argument("--runs", type=positive, default=20, help="how many to time (default: 20)")
    parser.add_argument(
        "--top", type=positive, default=10, help="how many ops to show (default: 10)"
    )
    parser.add_argument("--trace", metavar="FILE", help="write a trace for Perfetto or Chrome")


async def make_report(arguments: argparse.Namespace) -> dict[str, Any]:
    async with open_engine(cores=1) as engine:
        model = await load(engine, arguments, float_io=arguments.float_io)
        signature = choose_signature(model, arguments.signature)
        inputs = await given_or_made_up(arguments, model, signature)
        async with engine.open_events(ops=True, capacity=10**7) as channel:
            requests = []
            for _ in range(_WARM_UP_RUNS + arguments.runs):
                requests.append(model.submit(inputs, signature=signature.key))
                await requests[-1].result()
    timed = {request.id for request in requests[_WARM_UP_RUNS:]}
    events = channel.drain()
    ops = [e for e in events if isinstance(e, OpEvent) and e.request_ids[0] in timed]
    lives = [e for e in events if isinstance(e, RequestEvent) and e.request_id in timed]
    if arguments.trace:
        write_trace(arguments.trace, [*lives, *ops])

    by_op: Counter[tuple[Any, ...]] = Counter()
    by_type: Counter[tuple[Any, ...]] = Counter()
    for op, microseconds in _own_times(ops):
        by_op[op.subgraph_idx, op.op_idx, op.op_type, op.op_name, op.provider] += microseconds
        by_type[op.op_type, op.provider] += microseconds
    return {
        "model": model.name,
        "runtime": model.runtime,
        "inputs": shapes_of(inputs),
        "placement": model.placement.breakdown,
        "runs": arguments.runs,
        "median_run_us": 1e6
        * sorted(e.running for e in lives if e.kind == "finished")[arguments.runs // 2],
        "ops_us": by_op.total() / arguments.runs,
        "ops": _ranked(by_op, ("subgraph", "index", "type", "name", "provider"), arguments),
        "op_types": _ranked(by_type, ("type", "provider"), arguments),
    }


def _own_times(ops: list[OpEvent]) -> list[tuple[OpEvent, int]]:
    """A loop or a branch counts only the time that the ops inside it do not."""
    own = [op.duration_us for op in ops]
    enclosing: list[tuple[int, int]] = []
    spans = [(round(op.time * 1e6), -op.duration_us, i) for i, op in enumerate(ops) if op.time]
    for start, _, index in sorted(spans):
        end = start + ops[index].duration_us
        while enclosing and enclosing[-1][0] < end:
            enclosing.pop()
        if enclosing:
            own[enclosing[-1][1]] -= ops[index].duration_us
        enclosing.append((end, index))
    return [(op, max(microseconds, 0)) for op, microseconds in zip(ops, own, strict=True)]


def _ranked(
    times: Counter[tuple[Any, ...]], fields: tuple[str, ...], arguments: argparse.Namespace
) -> list[dict[str, Any]]:
    return [
        dict(zip(fields, key, strict=True))
        | {"us": microseconds / arguments.runs, "share": microseconds / (times.total() or 1)}
        for key, microseconds in times.most_common(arguments.top)
    ]


def show(report: dict[str, Any], console: Console) -> None:
    placement = ", ".join(f"{count} ops on {provider}" for provider, count in report["placement"])
    console.print(
        printable(f"{report['model']}, on {report['runtime']}: {placement}"), style="bold"
    )
    console.print(inputs_text(report["inputs"]))
    console.print(
        f"On one core a profiled run takes {report['median_run_us']:,.0f} us, "
        f"and its ops {report['ops_us']:,.0f} us."
    )
    for key, fields in (
        ("ops", ["index", "type", "provider", "name"]),
        ("op_types", ["type", "provider"]),
    ):
        rows = [
            [
                f"{row['us']:,.1f}",
                f"{row['share']:.0%}",
                Bar(report[key][0]["share"] or 1, 0, row["share"], width=12),
                *("" if row[field] is None else str(row[field])[-40:] for field in fields),
            ]
            for row in report[key]
        ]
        console.print()
        console.print(table(["us", "share", "", *fields], rows))
