"""Short runs, buffers, sequences, the cache, preferences and events."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path
from time import perf_counter

import anyio
import numpy as np

import asyncedge
from asyncedge import Batching, Preference, TensorBuffer
from tests import stock
from tests.models import models_for, random_rows, random_weights

from . import loads, peers, subjects
from .harness import compare, on_both_loops
from .loads import RATE, by_rate
from .op_times import op_times
from .subjects import CORES, RUNTIMES


async def _chain(content, frame, seconds):
    async def with_arrays():
        middle = await first.run({"a": frame, "b": one})
        return (await second.run({"a": middle.array, "b": one})).array

    async def with_buffers():
        first.submit({"a": source, "b": one}, out={"y": middle})
        await second.run({"a": middle, "b": one}, out={"y": end})
        return end

    one = np.ones(1, np.float32)
    source, middle, end = (TensorBuffer.from_array(frame) for _ in range(3))
    figures = {}
    async with asyncedge.open_engine() as engine:
        first, second = [await engine.load(content) for _ in range(2)]
        for name, chain in ("plain arrays, ms", with_arrays), ("buffers, ms", with_buffers):
            figures[name] = 1e3 * await loads.mean_seconds(chain, seconds / 2)
            np.testing.assert_allclose(np.asarray(await chain()), frame - 2, atol=1e-5)
    return figures


def chain_of_buffers(runtime):
    content, frame = models_for(runtime).subtract((None,)), random_rows(1_500_000)
    subject = subjects.Subject(content, [{"a": frame, "b": np.ones(1, np.float32)}])

    async def with_threads(seconds):
        first, second = subject.raw(1), subject.raw(1)

        def both():
            return second(subject.inputs[0] | {"a": first(subject.inputs[0])})

        chain = partial(anyio.to_thread.run_sync, both)
        return {"plain arrays, ms": 1e3 * await loads.mean_seconds(chain, seconds / 2)}

    contenders = on_both_loops(_chain, content, frame) | {
        "to_thread": partial(anyio.run, with_threads)
    }
    return compare(f"Two models in a chain on a 6 MB tensor, on {runtime}", contenders, seconds=0.5)


def silero_streams():
    content = (Path(os.environ["ASYNCEDGE_CORPUS"]) / "models/silero_vad.onnx").read_bytes()
    step = {"input": 0.1 * random_rows(1, 576), "sr": np.array(16000)}
    zero, session = np.zeros((2, 1, 128), np.float32), stock.session(content)

    async def listen(open_stream, seconds):
        steps = []

        async def microphone():
            run, outputs = open_stream(), []
            while perf_counter() < start + seconds:
                outputs.append(await run())
            steps.append(outputs)

        start = perf_counter()
        async with loads.native_task_group() as start_soon:
            for _ in range(64):
                start_soon(microphone)
        rate, state = sum(map(len, steps)) / (perf_counter() - start), zero
        for output in steps[0]:
            expected, state = session.run(None, step | {"state": state})
            np.testing.assert_allclose(output, expected, atol=1e-3)
        return {RATE: rate}

    async def ours(seconds):
        def open_stream():
            sequence = model.open_sequence({"stateN": "state"})

            async def run():
                return (await sequence.run(step))["output"]

            return run

        axes = {"state": 1, "stateN": 1, "sr": None}
        async with asyncedge.open_engine() as engine:
            batching = Batching(32, axes=axes, example=step | {"state": zero})
            model = await engine.load(content, batching=batching)
            return await listen(open_stream, seconds)

    async def theirs(infer, _, seconds):
        def open_stream():
            state = zero

            async def run():
                nonlocal state
                output, state = await infer(step | {"state": state})
                return output

            return run

        return await listen(open_stream, seconds)

    rivals = {name: servers for name, servers in peers.unbatched().items() if "to_thread" in name}
    subject = subjects.Subject(content, [], all_outputs=True)
    contenders = on_both_loops(ours) | peers.measuring(theirs, subject, rivals)
    race = compare("64 silero streams, batched", contenders, tune=by_rate, seconds=0.6)
    return race.check(
        "Sequences", "throughput over to_thread's", RATE, ">=", 2, race.best_peer(RATE)
    )


async def _loading(content, _):
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        async with asyncedge.open_engine(cache_dir=folder) as engine:
            for name in ("cold, ms", "warm, ms"):
                start = perf_counter()
                model = await engine.load(content)
                figures[name], start = 1e3 * (perf_counter() - start), perf_counter()
                await model.aclose()
    return figures | {"close, ms": 1e3 * (perf_counter() - start)}


def loading(runtime):
    large = partial(models_for(runtime).dense, random_weights(*[2048] * 7))
    subject = subjects.Subject(large(), []) if runtime == "litert" else subjects.minilm()

    def raw(_):
        start = perf_counter()
        subject.raw(1)
        return {"cold, ms": 1e3 * (perf_counter() - start)}

    title = f"Loading a {len(subject.content) / 1e6:.0f} MB model on {runtime}"
    return compare(title, on_both_loops(_loading, subject.content) | {"raw": raw})


async def _preferring(preference, subject, seconds):
    async with asyncedge.open_engine() as engine:
        model = await engine.load(subject.content, preference=preference)
        figures = {}
        for callers in (1, 4 * CORES):
            start, processor = perf_counter(), time.process_time()
            rate = (await loads.closed_loop(model.run, subject, seconds / 2, callers))[RATE]
            cores = (time.process_time() - processor) / (perf_counter() - start)
            figures |= {f"{callers} at once, {RATE}": rate, f"{callers} at once, cores": cores}
        return figures


def preferences():
    subject = subjects.minilm(median=32, sigma=0)
    contenders = {
        f"asyncedge, {preference}": partial(anyio.run, _preferring, preference, subject)
        for preference in Preference
    }
    return compare(f"{subject.duration} MiniLM by preference", contenders, seconds=0.8)


async def _with_events(subject, seconds):
    async def read(channel):
        async for _ in channel:
            pass

    async with asyncedge.open_engine() as engine:
        model = await engine.load(subject.content)
        figures = {}
        for callers in (1, 4 * CORES):
            rates = [0.0, 0.0]
            for is_heard in (False, True) * 4:
                async with engine.open_events(model=model if is_heard else "nobody") as channel:
                    with anyio.CancelScope() as scope:
                        async with anyio.create_task_group() as tasks:
                            tasks.start_soon(read, channel)
                            rate = await loads.closed_loop(
                                model.run, subject, seconds / 16, callers
                            )
                            scope.cancel()
                rates[is_heard] += rate[RATE]
            figures[f"{callers} at once, % slower"] = 100 * (rates[0] / rates[1] - 1)
        return figures


def request_events(runtime):
    subject = subjects.convolutions(runtime, 0.001)
    title = f"Reading every request event of a {subject.duration} model on {runtime}"
    race = compare(title, on_both_loops(_with_events, subject), seconds=1.6)
    for metric in race.samples["asyncedge, trio"]:
        race.check("T11", metric, metric, "<=", 5)
    return race


def short_runs(runtime, callers):
    """Too long for every caller to make its own, and too short to hide a hand-off."""
    subject = subjects.dense(runtime)
    servers = peers.ours() | peers.unbatched([(subjects.CORES, 1)])
    title = f"{subject.duration} dense model on {runtime}, no batching, {callers} at a time"
    contenders = peers.measuring(loads.callers(callers), subject, servers)
    return compare(title, contenders, tune=by_rate, seconds=0.25)


BENCHMARKS = [
    *(partial(short_runs, runtime, callers) for runtime in RUNTIMES for callers in (1, 64)),
    *(
        partial(f, runtime)
        for f in (chain_of_buffers, loading, request_events)
        for runtime in RUNTIMES
    ),
    preferences,
    *[silero_streams, op_times] * ("ASYNCEDGE_CORPUS" in os.environ),
]
