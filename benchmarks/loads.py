"""Ways of putting load on a server, or on the raw runtime."""

import asyncio
import contextlib
import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, sleep

import anyio
import trio

from .peers import first_output
from .subjects import CORES

RATE = "requests/s"


def by_rate(figures):
    return figures[RATE]


async def closed_loop(infer, subject, seconds, callers):
    """Each caller makes its next request as soon as it has a result."""
    inputs, size = subject.inputs, len(subject.inputs)

    async def drive(seconds):
        numbers, last = itertools.count(), []

        async def call():
            for number in numbers:
                result = await infer(inputs[number % size])
                if perf_counter() > end:
                    return last.append((number, result))

        start = perf_counter()
        end = start + seconds
        async with native_task_group() as start_soon:
            for _ in range(callers):
                start_soon(call)
        rate = next(numbers) / (perf_counter() - start)
        for number, result in last:
            subject.verify(number, first_output(result))
        return rate

    await drive(seconds / 4)
    return {RATE: await drive(seconds)}


async def mean_seconds(call, seconds):
    for _ in range(5):
        await call()
    start, count = perf_counter(), 0
    while perf_counter() < start + seconds:
        await call()
        count += 1
    return (perf_counter() - start) / count


def callers(count):
    return functools.partial(closed_loop, callers=count)


@contextlib.asynccontextmanager
async def native_task_group():
    if trio.lowlevel.in_trio_task():
        async with trio.open_nursery() as nursery:
            yield nursery.start_soon
    else:
        async with asyncio.TaskGroup() as group:
            yield lambda function, *arguments: group.create_task(function(*arguments))


def ticks(hertz, seconds):
    """Yield each tick's due time, once it has come."""
    start = perf_counter()
    for tick in range(1, round(hertz * seconds) + 1):
        sleep(max(start + tick / hertz - perf_counter(), 0))
        yield start + tick / hertz


async def open_loop(handle, hertz, seconds):
    """Start `handle(number, due)` at a fixed rate, whatever became of earlier ones.

    A thread keeps the time, as a camera's would: the loops' own timers are a millisecond coarse.
    """
    if trio.lowlevel.in_trio_task():
        call_soon = trio.lowlevel.current_trio_token().run_sync_soon
    else:
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
    finished = anyio.Event()
    async with native_task_group() as start_soon:

        def keep_time():
            for number, due in enumerate(ticks(hertz, seconds)):
                call_soon(start_soon, handle, number, due)
            call_soon(finished.set)

        threading.Thread(target=keep_time).start()
        await finished.wait()


def _plain_loop(run, batches, seconds):
    run(batches[0][0])
    start, rows = perf_counter(), 0
    while perf_counter() < start + seconds:
        for inputs, count in batches:
            run(inputs)
            rows += count
    return rows / (perf_counter() - start)


def raw(subject):
    """The runtime in a plain loop."""

    def measure(threads, seconds):
        return {RATE: _plain_loop(subject.raw(threads), [(subject.inputs[0], 1)], seconds)}

    return {f"threads={n}": functools.partial(measure, n) for n in sorted({1, CORES})}


def limit(subject, sizes=(1,)):
    """Raw on every core at once, with the rows sorted by length and batched beforehand."""
    rows = sorted(subject.inputs, key=lambda row: next(iter(row.values())).size)

    def measure(size, seconds):
        chunks = [rows[start : start + size] for start in range(0, len(rows), size)]
        batches = [(subject.stack(chunk), len(chunk)) for chunk in chunks]
        runs = [subject.raw(threads=1) for _ in range(CORES)]
        with ThreadPoolExecutor(CORES) as pool:
            return {RATE: sum(pool.map(lambda run: _plain_loop(run, batches, seconds), runs))}

    return {f"batch={size}": functools.partial(measure, size) for size in sizes}
