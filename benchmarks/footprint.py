"""What it costs to be there, and how that grows."""

import compileall
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from time import perf_counter

import anyio
import numpy as np

import asyncedge
from tests.models import models_for, random_weights

from . import loads, subjects
from .harness import OURS, compare, on_both_loops
from .subjects import CORES, RUNTIMES


def _in_a_new_process(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


async def _presence(seconds):
    large, tiny = (
        (subjects.convolutions(runtime, 0.005) for runtime in RUNTIMES),
        subjects.tiny("litert"),
    )
    async with asyncedge.open_engine() as engine:
        pairs = [(await engine.load(subject.content), subject) for subject in (*large, tiny)]
        lags = []
        for model, subject in pairs:  # The first check of an answer would stall the loop.
            await loads.closed_loop(model.run, subject, 0.05, 1)
        async with anyio.create_task_group() as tasks:
            for model, subject in pairs:
                tasks.start_soon(loads.closed_loop, model.run, subject, seconds, 16)

            async def tick(_, due):
                lags.append(perf_counter() - due)

            await loads.open_loop(tick, 200, seconds)
        await anyio.sleep(0.2)
        processor = time.process_time()
        await anyio.sleep(seconds / 2)
        idle = 100 * (time.process_time() - processor) / (seconds / 2)
    importing = (
        "import time; t = time.perf_counter(); import asyncedge; print(time.perf_counter() - t)"
    )
    return {
        "idle, % of a core": idle,
        "loop lag p99, ms": 1e3 * np.percentile(lags, 99),
        "import, ms": 1e3 * _in_a_new_process(importing),
    }


def presence():
    # As pip does. A checkout has no bytecode where PYTHONDONTWRITEBYTECODE is set.
    compileall.compile_dir(Path(asyncedge.__file__).parent, quiet=1)
    race = compare("Three models, with 16 callers each and then none", on_both_loops(_presence))
    for metric, bound in ("idle, % of a core", 1), ("loop lag p99, ms", 5), ("import, ms", 250):
        race.check("T13", metric, metric, "<=", bound)
    return race


MEMORY = """
import re, sys, numpy
path, who, cores = sys.argv[1], sys.argv[2], int(sys.argv[3])
x = {"x": numpy.ones((1, 2048), "float32")}
if who != "raw":
    import anyio, asyncedge
    model = anyio.run(asyncedge.Engine().load, path, backend=who)
    for callers in [1] * 8 + [4 * cores]:
        [request.wait() for request in [model.submit(x) for _ in range(callers)]]
elif path.endswith("litert"):
    from ai_edge_litert.interpreter import Interpreter
    model = Interpreter(path, num_threads=cores)
    model.allocate_tensors(), model.invoke()
else:
    import onnxruntime
    model = onnxruntime.InferenceSession(path)
    model.run(None, x)
print(int(re.search(r"Pss: +(\\d+)", open("/proc/self/smaps_rollup").read())[1]) / 1024)
"""


def memory(runtime):
    metric = "proportional set size, MB"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, runtime)
        path.write_bytes(models_for(runtime).dense(random_weights(*[2048] * 7)))

        def measure(who, _):
            return {metric: _in_a_new_process(MEMORY, path, who, CORES)}

        names = {"asyncedge, trio": "trio", "asyncedge, asyncio": "asyncio", "raw": "raw"}
        title = f"A process with a 100 MB model on every core, on {runtime}"
        race = compare(title, {name: partial(measure, who) for name, who in names.items()})
    allowed = [1.25 * figure + 20 for figure in race.of("raw", metric)]
    return race.check("T13", "memory over 1.25 times raw's + 20 MB", metric, "<=", 1, allowed)


def _megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) / 256


async def _growth(seconds):
    subject = subjects.tiny("litert")

    async def cost(models, waiting):
        start = perf_counter()
        for _ in range(20_000 // waiting):
            requests = [
                models[n % len(models)].submit(subject.inputs[0], timeout=60)
                for n in range(waiting)
            ]
            for request in reversed(requests):
                result = request.wait()
        subject.verify(0, result.array)
        return perf_counter() - start

    async with asyncedge.open_engine() as engine:
        models = [await engine.load(subject.content, max_queue=10_000) for _ in range(10)]
        await cost(models, 1000)
        queue = await cost(models[:1], 10_000) / await cost(models[:1], 1000)
        with_ten = await cost(models, 1000)
        models += [await engine.load(subject.content) for _ in range(90)]
        await cost(models, 1000)
        with_a_hundred = await cost(models, 1000)
    return {"10,000 over 1,000 waiting": queue, "100 over 10 models": with_a_hundred / with_ten}


def growth():
    race = compare("Cost per request as things grow", on_both_loops(_growth))
    for metric in race.samples["asyncedge, trio"]:
        race.check("T14", metric, metric, "<=", 1.5)
    return race


async def _a_million():
    subject = subjects.tiny("onnxruntime")
    async with asyncedge.open_engine() as engine:
        model = await engine.load(subject.content, batching=32)
        for number in range(1100):
            if number == 100:
                before = _megabytes()
            requests = [model.submit(subject.inputs[0]) for _ in range(200)]
            await requests[-1].result()
            for _ in range(800):
                await model.run(subject.inputs[0])
        return _megabytes() - before


def a_million():
    def measure(name, _):
        # In this one's heap, reusing what other benchmarks have freed would count as growth.
        code = (
            "import sys, anyio; from benchmarks.footprint import _a_million;"
            "print(anyio.run(_a_million, backend=sys.argv[1]))"
        )
        return {"growth, MB": _in_a_new_process(code, name.split()[-1])}

    contenders = {name: partial(measure, name) for name in OURS}
    race = compare("Memory over a million requests, in a new process", contenders, rounds=1)
    return race.check("T14", "growth, MB", "growth, MB", "<=", 2)


BENCHMARKS = [presence, *(partial(memory, runtime) for runtime in RUNTIMES), growth, a_million]
