"""How soon a cancelled run frees its core, and what that is worth."""

import random
from functools import partial
from time import perf_counter

import anyio
import numpy as np

import asyncedge

from . import peers, subjects
from .harness import compare, on_both_loops
from .loads import RATE, by_rate
from .subjects import CORES, RUNTIMES

LAYERS = 100


async def _cancel_ours(subject, seconds):
    chance, back, free = random.Random(), [], []
    async with asyncedge.open_engine() as engine:
        model = await engine.load(subject.content)
        probe = await engine.load(subjects.tiny("litert").content)
        for _ in range(2):
            await model.run(subject.inputs[0])
        for _ in range(round(seconds * 20)):
            runs = model.statistics().runs
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(model.run, subject.inputs[0])
                await anyio.sleep(chance.uniform(0.05, 0.25) * subject.seconds)
                start = perf_counter()
                tasks.cancel_scope.cancel()
            back.append(perf_counter() - start)
            while model.statistics().runs == runs:  # The probe waits for a core, without polling.
                await probe.submit(subjects.tiny("litert").inputs[0]).result()
            free.append(perf_counter() - start)
        subject.verify(1, (await model.run(subject.inputs[1])).array)
    return {"caller back, ms": 1e3 * np.median(back)} | _core_free(free)


async def _cancel_peer(infer, subject, seconds):
    """A peer cannot stop a run, so its core is free when the run ends."""
    free = []
    for _ in range(3):
        start = perf_counter() + random.uniform(0.05, 0.25) * subject.seconds
        subject.verify(0, await infer(subject.inputs[0]))
        free.append(perf_counter() - start)
    return _core_free(free)


def _core_free(seconds):
    median, p95 = 1e3 * np.percentile(seconds, [50, 95])
    return {"core free, ms": median, "core free p95, ms": p95}


def stopping(runtime):
    subject = subjects.convolutions(runtime, 0.3)
    ours = on_both_loops(_cancel_ours, subject)
    rivals = {"asyncio.to_thread": peers.unbatched([(1, CORES)])["asyncio.to_thread"]}
    title = f"Cancelling a {subject.duration} run on {runtime}"
    race = compare(title, ours | peers.measuring(_cancel_peer, subject, rivals), seconds=1.5)
    race.check("T7", "caller back, ms", "caller back, ms", "<=", 2)
    race.check("T7", "core free, ms", "core free, ms", "<=", 5)
    slowest_op = 1e3 * subject.seconds / LAYERS
    return race.check(
        "T7", "core free p95, ms", "core free p95, ms", "<=", round(slowest_op + 2, 1)
    )


async def _give_up(infer, subject, seconds, can_stop):
    """A client for each core gives up on four runs a tenth of the way in, and sees one through."""
    completed = 0

    async def warm_up():
        await infer(subject.inputs[0])

    async def client():
        nonlocal completed
        while perf_counter() < start + seconds:
            for _ in range(4):
                # A peer's run goes on whether or not anyone waits, and the next starts after it.
                with anyio.move_on_after(subject.seconds / 10 if can_stop else None):
                    await infer(subject.inputs[0])
            subject.verify(1, peers.first_output(await infer(subject.inputs[1])))
            completed += 1

    async with anyio.create_task_group() as tasks:
        for _ in range(CORES):
            tasks.start_soon(warm_up)
    start = perf_counter()
    async with anyio.create_task_group() as tasks:
        for _ in range(CORES):
            tasks.start_soon(client)
    return {RATE: completed / (perf_counter() - start)}


def giving_up(runtime):
    subject = subjects.convolutions(runtime, 0.1)
    ours = peers.measuring(partial(_give_up, can_stop=True), subject, peers.ours())
    rivals = peers.measuring(
        partial(_give_up, can_stop=False), subject, peers.unbatched([(CORES, 1)])
    )
    title = f"Four of five callers give up on a {subject.duration} run on {runtime}"
    race = compare(title, ours | rivals, tune=by_rate, seconds=0.9)
    return race.check("T8", "completed over the best peer's", RATE, ">=", 3, race.best_peer(RATE))


BENCHMARKS = [partial(f, runtime) for f in (stopping, giving_up) for runtime in RUNTIMES]
