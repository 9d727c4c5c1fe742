"""The engine's own cost on tiny models, and its distance from raw on large ones."""

from functools import partial

import anyio

import asyncedge

from . import loads, peers, subjects
from .harness import compare, on_both_loops
from .loads import RATE, by_rate
from .subjects import RUNTIMES

TO_THREAD = ["asyncio.to_thread", "trio.to_thread"]


def _race(title, subject, callers, seconds, **extra):
    contenders = peers.measuring(loads.callers(callers), subject, peers.ours() | peers.unbatched())
    return compare(title, contenders | extra, tune=by_rate, seconds=seconds)


def tiny_alone(runtime):
    subject = subjects.tiny(runtime)
    race = _race(f"{subject.duration} model on {runtime}, one caller", subject, 1, 0.25)
    return race.check("T1", "speed over the best peer's", RATE, ">=", 2, race.best_peer(RATE))


def tiny_crowded(runtime):
    subject = subjects.tiny(runtime)
    race = _race(f"{subject.duration} model on {runtime}, 64 callers", subject, 64, 0.25)
    to_thread = race.best_peer(RATE, among=TO_THREAD)
    race.check("T2", "throughput over the better to_thread's", RATE, ">=", 2, to_thread)
    return race.check("T2", "throughput over the best peer's", RATE, ">=", 3, race.best_peer(RATE))


def _large(runtime):
    if runtime == "MiniLM":
        return subjects.minilm(median=32, sigma=0), "MiniLM"
    return subjects.convolutions(runtime, 0.005), f"CNN on {runtime}"


def large_alone(runtime):
    subject, name = _large(runtime)
    race = _race(f"{subject.duration} {name}, one caller", subject, 1, 0.5, raw=loads.raw(subject))
    for figures in race.samples.values():
        figures["latency, ms"] = [1e3 / rate for rate in figures.pop(RATE)]
    raw = race.of("raw", "latency, ms")
    return race.check("T4", "latency over raw's", "latency, ms", "<=", 1.15, raw)


def large_saturated(runtime):
    subject, name = _large(runtime)
    limit = {"raw on every core": loads.limit(subject)}
    race = _race(f"{subject.duration} {name}, 16 callers", subject, 16, 0.7, **limit)
    return race.check("T4", "share of the limit", RATE, ">=", 0.93, race.of(*limit, RATE))


def chain():
    links = [subjects.convolutions(runtime, 0.005) for runtime in (*RUNTIMES, "litert")]

    async def main(seconds):
        async def mean_seconds(steps):
            start, count = anyio.current_time(), 0
            while anyio.current_time() < start + seconds / 2:
                count += 1
                for model, subject in steps:
                    result = await model.run(subject.inputs[0])
            mean = (anyio.current_time() - start) / count
            subject.verify(0, result.array)
            return mean

        async with asyncedge.open_engine() as engine:
            steps = [(await engine.load(subject.content), subject) for subject in links]
            await mean_seconds(steps)
            alone = sum([await mean_seconds([step]) for step in steps])
            return {"chain over the sum alone": await mean_seconds(steps) / alone}

    contenders = on_both_loops(main)
    race = compare("Three CNNs in a chain, one caller", contenders, seconds=0.6)
    return race.check("chain", "time over the sum alone", "chain over the sum alone", "<=", 1.25)


BENCHMARKS = [
    *(partial(f, runtime) for f in (tiny_alone, tiny_crowded) for runtime in RUNTIMES),
    *(partial(f, model) for f in (large_alone, large_saturated) for model in (*RUNTIMES, "MiniLM")),
    chain,
]
