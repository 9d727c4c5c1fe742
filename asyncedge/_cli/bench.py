"""Measure a model's latency and throughput, beside asyncio.to_thread on the stock runtime."""

import argparse
import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy as np
import trio
from rich.console import Console
from rich.progress import Progress

from asyncedge import InputError, open_engine

from . import stock
from .files import add_input_arguments
from .made_up import given_or_made_up, shapes_of
from .models import add_model_arguments, choose_signature, load, load_batched, positive
from .terminal import inputs_text, printable, table

_BATCH = 32
_WORTHWHILE_GAIN = 1.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_input_arguments(parser, required=False)
    parser.add_argument("--callers", type=positive, nargs="+", default=[1, 4, 64], metavar="N")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each line (default: 0.5)")


async def make_report(arguments: argparse.Namespace) -> dict[str, Any]:
    # On asyncio, whose to_thread is the quicker of the two.
    return await trio.to_thread.run_sync(asyncio.run, _compare(arguments), abandon_on_cancel=True)


async def _compare(arguments: argparse.Namespace) -> dict[str, Any]:
    async with open_engine() as engine, contextlib.AsyncExitStack() as stack:
        if arguments.float_io:
            raise InputError(
                "the stock runtimes have no --float-io, so give inputs of the model's types"
            )
        model = await load(engine, arguments)
        signature = choose_signature(model, arguments.signature)
        inputs = await given_or_made_up(arguments, model, signature)
        await model.run(inputs, signature=signature.key)
        servers: dict[str, Callable[[], Awaitable[object]]] = {
            "asyncedge": functools.partial(model.run, inputs, signature=signature.key)
        }
        batched = await load_batched(engine, arguments, _BATCH)
        reason = batched if isinstance(batched, str) else None
        if not isinstance(batched, str):
            servers["batching"] = functools.partial(batched.run, inputs, signature=signature.key)
        call = stock.caller(arguments.model, model.runtime, signature, inputs)
        pool = stack.enter_context(ThreadPoolExecutor(engine.cores))
        asyncio.get_running_loop().set_default_executor(pool)

        rows = []
        errors = Console(stderr=True)
        with Progress(
            console=errors, auto_refresh=False, transient=True, disable=not errors.is_terminal
        ) as progress:
            for callers in progress.track(sorted(set(arguments.callers))):
                threads = max(engine.cores // callers, 1)
                rival = {"to_thread": functools.partial(asyncio.to_thread, call, threads)}
                for name, serve in (servers | rival).items():
                    await _measure(serve, callers, arguments.seconds / 4)
                    figures = await _measure(serve, callers, arguments.seconds)
                    rows.append({"callers": callers, "server": name} | figures)
        return {
            "model": model.name,
            "runtime": model.runtime,
            "inputs": shapes_of(inputs),
            "rows": rows,
            "advice": _advice(rows, reason),
        }


async def _measure(
    serve: Callable[[], Awaitable[object]], callers: int, seconds: float
) -> dict[str, Any]:
    latencies: list[float] = []

    async def keep_calling() -> None:
        while True:
            before = perf_counter()
            await serve()
            latencies.append(perf_counter() - before)
            if perf_counter() > start + seconds:
                return

    start = perf_counter()
    await asyncio.gather(*(keep_calling() for _ in range(callers)))
    rate = len(latencies) / (perf_counter() - start)
    p50, p95, p99 = 1e3 * np.percentile(latencies, [50, 95, 99])
    return {"per_second": rate, "p50_ms": p50, "p95_ms": p95, "p99_ms": p99}


def _advice(rows: list[dict[str, Any]], reason: str | None) -> str:
    if reason:
        return f"It cannot be batched: {reason}"
    callers = rows[-1]["callers"]
    rates = {row["server"]: row["per_second"] for row in rows if row["callers"] == callers}
    gain = rates["batching"] / rates["asyncedge"]
    verdict = f"Load it with batching={_BATCH}" if gain > _WORTHWHILE_GAIN else "Leave batching off"
    return f"{verdict}: with {callers} callers, that gives {gain:.2f} times the throughput."


def show(report: dict[str, Any], console: Console) -> None:
    console.print(printable(f"{report['model']}, on {report['runtime']}"), style="bold")
    console.print(inputs_text(report["inputs"]))
    rows = [
        [
            row["callers"],
            row["server"],
            f"{row['per_second']:,.1f}",
            *(f"{row[key]:,.3f}" for key in ("p50_ms", "p95_ms", "p99_ms")),
        ]
        for row in report["rows"]
    ]
    console.print(table(["callers", "", "requests/s", "p50, ms", "p95, ms", "p99, ms"], rows))
    console.print(printable(report["advice"]))
