"""asyncedge and its peers behind one interface, each with the settings that are worth trying.

A server is `(loop, serve)`, where `async with serve(subject) as infer` gives an async function
from inputs to a mapping or array with the model's first output.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import anyio
import trio

import asyncedge

from .harness import OURS
from .subjects import CORES

# Callers at a time, and threads for each.
POOLS = list(dict.fromkeys([(1, 1), (CORES, 1), (1, CORES)]))


def first_output(result):
    return next(iter(result.values())) if isinstance(result, asyncedge.Result) else result


def ours(**options):
    @contextlib.asynccontextmanager
    async def serve(subject):
        async with asyncedge.open_engine() as engine:
            yield (await engine.load(subject.content, **options)).run

    return dict(zip(OURS, [{"": ("trio", serve)}, {"": ("asyncio", serve)}], strict=True))


def thread_safe(subject, workers, threads):
    run = subject.raw(threads)
    if workers == 1 or subject.content[4:8] != b"TFL3":
        return run
    idle = [run, *(subject.raw(threads) for _ in range(workers - 1))]

    def run_on_an_idle_interpreter(inputs):
        run = idle.pop()
        try:
            return run(inputs)
        finally:
            idle.append(run)

    return run_on_an_idle_interpreter


@contextlib.asynccontextmanager
async def executor(subject, workers, threads, nice=0):
    run = thread_safe(subject, workers, threads)
    with ThreadPoolExecutor(workers, initializer=os.nice, initargs=[nice]) as pool:
        yield functools.partial(asyncio.get_running_loop().run_in_executor, pool, run)


@contextlib.asynccontextmanager
async def asyncio_to_thread(subject, workers, threads):
    with ThreadPoolExecutor(workers) as pool:
        asyncio.get_running_loop().set_default_executor(pool)
        yield functools.partial(asyncio.to_thread, thread_safe(subject, workers, threads))


@contextlib.asynccontextmanager
async def trio_to_thread(subject, workers, threads):
    run, limiter = thread_safe(subject, workers, threads), trio.CapacityLimiter(workers)
    yield functools.partial(trio.to_thread.run_sync, run, limiter=limiter, thread_name="infer")


@contextlib.asynccontextmanager
async def openvino_queue(subject, hint):
    import openvino

    with tempfile.NamedTemporaryFile(
        suffix=".tflite" if b"TFL3" in subject.content[:8] else ".onnx"
    ) as file:
        file.write(subject.content)
        file.flush()
        core = openvino.Core()
        model = core.read_model(file.name)
        if not subject.pad:
            model.reshape({name: list(array.shape) for name, array in subject.inputs[0].items()})
        # Left alone it would use bfloat16 on some processors, and give other answers.
        options = {"PERFORMANCE_HINT": hint, "INFERENCE_PRECISION_HINT": "f32"}
        if hint == "THROUGHPUT":
            options["NUM_STREAMS"] = str(CORES)
        # A second request for each stream keeps it busy while the loop turns round.
        queue = openvino.AsyncInferQueue(core.compile_model(model, "CPU", options), 2 * CORES)
    loop, idle = asyncio.get_running_loop(), asyncio.Semaphore(len(queue))

    def deliver(future, output):
        idle.release()
        if not future.cancelled():
            future.set_result(output)

    def on_done(request, future):
        loop.call_soon_threadsafe(deliver, future, request.get_output_tensor(0).data.copy())

    async def infer(inputs):
        await idle.acquire()  # Or else `start_async` would block the loop.
        future = loop.create_future()
        queue.start_async(inputs, future, share_inputs=True)
        return await future

    queue.set_callback(on_done)
    try:
        yield infer
    finally:
        queue.wait_all()


@contextlib.asynccontextmanager
async def batched_library(subject, size, window_ms, threads, on_loop):
    import batched

    run = subject.raw(threads)

    def in_a_thread(rows):
        return subject.unstack(run(subject.stack(rows)), rows)

    async def on_the_loop(rows):
        return in_a_thread(rows)

    function = on_the_loop if on_loop else in_a_thread
    yield batched.aio.dynamically(function, batch_size=size, timeout_ms=window_ms)


def _variants(loop, serve, names, choices):
    variants = {}
    for values in choices:
        options = dict(zip(names, values, strict=True))
        label = ", ".join(f"{name}={value}" for name, value in options.items())
        variants[label] = (loop, functools.partial(serve, **options))
    return variants


def unbatched(pools=POOLS):
    names = ("workers", "threads")
    return {
        "asyncio.to_thread": _variants("asyncio", asyncio_to_thread, names, pools),
        "asyncio executor": _variants("asyncio", executor, names, pools),
        "trio.to_thread": _variants("trio", trio_to_thread, names, pools),
        "OpenVINO AsyncInferQueue": _variants(
            "asyncio", openvino_queue, ["hint"], [["THROUGHPUT"], ["LATENCY"]]
        ),
    }


def batching(sizes=(32, 64), windows=(0, 1), threads=(1, CORES), on_loop=(False,)):
    """Only a batch of microseconds may be run `on_loop`: a longer one stalls every other task."""
    choices = dict.fromkeys(itertools.product(sizes, windows, threads, on_loop))
    names = ("size", "window_ms", "threads", "on_loop")
    return {"batched": _variants("asyncio", batched_library, names, choices)}


def measuring(workload, subject, servers):
    """Contenders that put `await workload(infer, subject, seconds)` to each server."""

    async def main(serve, seconds):
        async with serve(subject) as infer:
            return await workload(infer, subject, seconds)

    return {
        name: {
            label: functools.partial(anyio.run, main, serve, backend=loop)
            for label, (loop, serve) in variants.items()
        }
        for name, variants in servers.items()
    }
