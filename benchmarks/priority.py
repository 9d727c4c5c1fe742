"""Urgent work beside bulk work, and deadlines under overload."""

import contextlib
from functools import partial
from time import perf_counter

import anyio
import numpy as np

import asyncedge
from asyncedge import Priority

from . import loads, peers, subjects
from .harness import OURS, compare
from .loads import RATE
from .subjects import CORES, RUNTIMES

HERTZ = 30
BULK = "background runs/s"
ON_TIME = "on-time results/s"


def _percentiles(seconds):
    figures = 1e3 * np.percentile(seconds, [50, 95, 99])
    return dict(zip(["p50, ms", "p95, ms", "p99, ms"], figures, strict=True))


def _raw_alone(urgent, bulk, seconds):
    run, latencies = urgent.raw(threads=1), []
    run(urgent.inputs[0])
    for due in loads.ticks(HERTZ, seconds):
        run(urgent.inputs[0])
        latencies.append(perf_counter() - due)
    left = 1 - HERTZ * urgent.seconds / CORES
    (limit,) = loads.limit(bulk).values()
    return _percentiles(latencies) | {BULK: left * limit(0.5)[RATE]}


@contextlib.asynccontextmanager
async def _ours(urgent, bulk):
    async with asyncedge.open_engine() as engine:
        yield (
            (await engine.load(urgent.content, priority=Priority.URGENT)).run,
            (await engine.load(bulk.content, priority=Priority.BACKGROUND)).run,
        )


@contextlib.asynccontextmanager
async def _one_each(serve_urgent, serve_bulk, urgent, bulk):
    async with serve_urgent(urgent) as first, serve_bulk(bulk) as second:
        yield first, second


async def _beside_bulk(serve, urgent, bulk, seconds):
    latencies, results, finishes = [], [], []
    async with serve(urgent, bulk) as (run_urgent, run_bulk), anyio.create_task_group() as tasks:

        async def keep_busy():
            while True:
                result = await run_bulk(bulk.inputs[0])
                finishes.append((perf_counter(), result))

        async def handle(number, due):
            results.append((number, await run_urgent(urgent.inputs[number % 2])))
            latencies.append(perf_counter() - due)

        for _ in range(2 * CORES):
            tasks.start_soon(keep_busy)
        await loads.open_loop(handle, HERTZ, 0.5)
        latencies.clear()
        await loads.open_loop(handle, HERTZ, seconds)
        tasks.cancel_scope.cancel()
    for number, result in results:
        urgent.verify(number, peers.first_output(result))
    for _, result in finishes:
        bulk.verify(0, peers.first_output(result))
    # Between matching points of the first and last rounds of runs, so that none counts in part.
    times = [when for when, _ in finishes]
    span = np.mean(times[-CORES:]) - np.mean(times[:CORES])
    return _percentiles(latencies) | {BULK: (len(times) - CORES) / span}


def urgent_beside_bulk(runtime):
    urgent, bulk = subjects.convolutions(runtime, 0.005), subjects.convolutions(runtime, 0.3)

    def contender(serve, loop):
        return partial(anyio.run, _beside_bulk, serve, urgent, bulk, backend=loop)

    def pools(serve, **bulk_options):
        for_bulk = partial(serve, workers=CORES, threads=1, **bulk_options)
        return partial(_one_each, partial(serve, workers=1, threads=1), for_bulk)

    contenders = {name: contender(_ours, name.split()[-1]) for name in OURS} | {
        "raw alone": partial(_raw_alone, urgent, bulk),
        "trio.to_thread": contender(pools(peers.trio_to_thread), "trio"),
        "executors, bulk at nice 19": contender(pools(peers.executor, nice=19), "asyncio"),
    }
    title = f"Urgent {urgent.duration} runs at 30 Hz beside {bulk.duration} runs on {runtime}"
    race = compare(title, contenders, seconds=3.5)
    for metric, sign, bound, what in [
        ("p95, ms", "<=", 1.25, "p95 over raw's alone"),
        ("p99, ms", "<=", 1.5, "p99 over raw's alone"),
        (BULK, ">=", 0.85, "background's share of what is left"),
    ]:
        race.check("T6", what, metric, sign, bound, race.of("raw alone", metric))
    return race


async def _overloaded(infer, subject, seconds, takes_timeout):
    timeout, on_time = 10 * subject.seconds, []

    async def handle(number, due):
        left = due + timeout - perf_counter()
        with contextlib.suppress(TimeoutError):
            if takes_timeout:
                result = await infer(subject.inputs[number % 2], timeout=left)
            else:
                with anyio.fail_after(left):
                    result = await infer(subject.inputs[number % 2])
            if perf_counter() <= due + timeout:
                on_time.append((number, result))

    await loads.closed_loop(infer, subject, 0.1, 2 * CORES)
    start = perf_counter()
    await loads.open_loop(handle, 2 * CORES / subject.seconds, seconds)
    rate = len(on_time) / (perf_counter() - start)
    for number, result in on_time[::10]:
        subject.verify(number, peers.first_output(result))
    return {ON_TIME: rate}


def overload(runtime):
    subject = subjects.convolutions(runtime, 0.005)
    (limit,) = loads.limit(subject).values()
    contenders = {
        **peers.measuring(partial(_overloaded, takes_timeout=True), subject, peers.ours()),
        **peers.measuring(
            partial(_overloaded, takes_timeout=False), subject, peers.unbatched([(CORES, 1)])
        ),
        "raw on every core": lambda seconds: {ON_TIME: limit(seconds)[RATE]},
    }
    title = f"Twice the capacity of a {subject.duration} model on {runtime}, with timeouts"
    race = compare(title, contenders, tune=lambda figures: figures[ON_TIME], seconds=1.0)
    capacity = race.of("raw on every core", ON_TIME)
    return race.check("T9", "on-time share of capacity", ON_TIME, ">=", 0.9, capacity)


BENCHMARKS = [partial(f, runtime) for f in (urgent_beside_bulk, overload) for runtime in RUNTIMES]
