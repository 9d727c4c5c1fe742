"""python -m benchmarks.chaos [REQUESTS [SEED]]

Mixed requests among cancellations, deadlines, reloads, evictions and killed workers. Each must end
once, with the right answer or a typed error, and the process must end as it began.
"""

import collections
import contextlib
import gc
import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

import anyio
import numpy as np

import asyncedge
from asyncedge import TensorBuffer, _platform
from tests.models import models_for

WIDTH = 64
CALLERS = 48
EXPECTED = (asyncedge.DeadlineExceeded, asyncedge.RequestCancelled, asyncedge.Overloaded)
# Each runtime and worker, with its options and its share of the requests.
LINE_UP = [
    ("litert", {"batching": 16}, 30),
    ("onnxruntime", {}, 30),
    ("tflite", {"max_queue": 4, "preference": "low_power"}, 5),
    ("litert", {"worker": "process", "batching": 16}, 2),
    ("onnxruntime", {"worker": "process"}, 2),
    ("onnxruntime", {"idle_timeout": 0.01}, 0.02),
    ("litert", {"idle_timeout": 0.01}, 0.02),
]


def version_of(runtime, version):
    """It multiplies by its version, so that an answer shows which one gave it."""
    return models_for(runtime).dense([version * np.eye(WIDTH, dtype=np.float32)])


async def one_request(model, chance):
    x = np.full((chance.choice([1, 1, 1, 3, 200]), WIDTH), chance.randrange(1000), np.float32)
    options = {
        "priority": chance.choice([100, 500, 500, 900]),
        "timeout": chance.choice([None, None, None, 0.001, 0.05]),
    }
    style = chance.random()
    if style < 0.6:
        with anyio.move_on_after(chance.choice([None, None, None, 0.0005])):
            result = await model.run(x, **options)
            assert (result.array == x * result.version).all()
            return "answered"
        return "given up"
    if style < 0.95:
        request = model.submit(x, **options)
        if chance.random() < 0.3:
            request.cancel()
        result = await request.result()
        assert (result.array == x * result.version).all()
        return "answered"
    middle = TensorBuffer.allocate(x.shape, x.dtype)
    first = model.submit(x, out={"y": middle}, **options)
    try:
        second = await model.run(middle)
    except asyncedge.InferenceError as error:  # It passes on why its input never came.
        raise error.__cause__ or error from None
    assert (second.array == x * (await first.result()).version * second.version).all()
    return "answered"


async def storm(requests, seed):
    chance, endings, numbers = random.Random(seed), collections.Counter(), itertools.count()
    async with asyncedge.open_engine() as engine:
        models = [
            await engine.load(version_of(runtime, 1), runtime=runtime, **options)
            for runtime, options, _ in LINE_UP
        ]
        shares = [share for *_, share in LINE_UP]
        events, ended = engine.open_events(capacity=10**6), collections.Counter()
        is_open = set()

        def audit():
            for event in events.drain():
                if isinstance(event, asyncedge.HealthEvent):
                    endings[f"model {event.kind}"] += 1
                elif event.kind in ("finished", "failed", "cancelled", "expired"):
                    ended[event.kind] += 1
                    assert event.request_id in is_open or event.batch_size == 0
                    is_open.discard(event.request_id)
                else:
                    is_open.add(event.request_id)

        async def call(chance):
            while next(numbers) < requests:
                (model,) = chance.choices(models, shares)
                try:
                    with asyncedge.scheduling(group=chance.randrange(3)):
                        endings[await one_request(model, chance)] += 1
                except EXPECTED as error:
                    endings[type(error).__name__] += 1
                except asyncedge.WorkerCrashed:
                    assert model in models[3:5]
                    endings["WorkerCrashed"] += 1

        async def make_trouble():
            for turn in itertools.count():
                await anyio.sleep(chance.uniform(0.05, 0.3))
                audit()
                model = chance.choice(models if turn % 5 else models[3:5])
                if turn % 5:
                    await model.reload(version_of(model.runtime, model.version + 1))
                    endings["reloads"] += 1
                elif pid := model.pid:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)

        async with anyio.create_task_group() as trouble:
            trouble.start_soon(make_trouble)
            async with anyio.create_task_group() as callers:
                for _ in range(CALLERS):
                    callers.start_soon(call, random.Random(chance.random()))
            trouble.cancel_scope.cancel()
    audit()
    counts = engine.statistics()
    assert (counts.queued, counts.running, events.dropped, is_open) == (0, 0, 0, set())
    assert ended.total() == counts.submitted
    return endings


def resources(threads_at_start):
    # The kernel lists a thread for a moment after it is joined.
    deadline = time.monotonic() + 10
    while len(os.listdir("/proc/self/task")) > threads_at_start and time.monotonic() < deadline:
        time.sleep(0.01)
    gc.collect()
    _platform.return_free_memory()
    children = "".join(path.read_text() for path in Path("/proc/self/task").glob("*/children"))
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "children": len(children.split()),
        "MB": round(_platform.private_bytes() / 1e6),
    }


def main(requests=1_000_000, seed=0):
    sys.setswitchinterval(1e-5)  # So that threads interleave in ways that are otherwise rare.
    threads = len(os.listdir("/proc/self/task"))
    for loop in ("trio", "asyncio"):  # So that imports and caches are not taken for leaks.
        anyio.run(storm, 2000, seed, backend=loop)
    before = resources(threads)
    for loop in ("trio", "asyncio"):
        print(loop, dict(anyio.run(storm, requests // 2, seed, backend=loop)))
    after = resources(threads)
    print(f"before {before}\nafter  {after}")
    assert after | {"MB": 0} == before | {"MB": 0}
    assert after["MB"] < before["MB"] + 20


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
