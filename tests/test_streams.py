"""What each kind of stage yields, and when."""

import ast
import itertools
import math
import random
import threading

import anyio
import numpy as np
import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

import asyncedge
from asyncedge import InputError, Stream
from asyncedge._streams import offload

from .helpers import ROOT, both_loops, python


async def collect(stream):
    async with stream.open() as results:
        return [item async for item in results]


async def same(item):
    return item


async def count(limit=math.inf, period=0):
    for number in itertools.count():
        if number >= limit:
            return
        await anyio.sleep(period)
        yield number


def taking(seconds):
    async def work(item):
        await anyio.sleep(seconds(item) if callable(seconds) else seconds)
        return item

    return work


def counts(stage):
    return stage.taken, stage.delivered, stage.dropped, stage.failed


@both_loops
async def test_stages_take_plain_async_and_generator_functions():
    async def twice(number):
        yield number
        yield -number

    async def is_positive(number):
        return number > 0

    stream = (
        Stream(range(6))
        .filter(lambda number: number % 2)
        .flat_map(twice)
        .filter(is_positive)
        .map(lambda number: same(number * 10))
        .flat_map(lambda number: (n for n in (number, None)))
    )
    assert await collect(stream) == await collect(stream) == [10, None, 30, None, 50, None]
    assert await collect(Stream([]).map(same, concurrency=3).window(2, pad=True)) == []


@both_loops
async def test_an_anyio_stream_is_a_source_and_is_closed():
    send, receive = anyio.create_memory_object_stream(2)
    with send:
        send.send_nowait(1)
        async with Stream(receive).open() as results:
            assert await anext(results) == 1
        with pytest.raises(anyio.BrokenResourceError):
            send.send_nowait(2)


async def test_a_trio_channel_is_a_source():
    send, receive = trio.open_memory_channel(2)
    with send:
        send.send_nowait(1)
    assert await collect(Stream(receive)) == [1]
    with pytest.raises(trio.ClosedResourceError):
        receive.receive_nowait()


async def test_stages_overlap(autojump_clock):
    assert await collect(Stream(range(10)).map(taking(1)).map(taking(1))) == list(range(10))
    assert trio.current_time() == 11


@pytest.mark.parametrize(("ordered", "expected"), [(True, [3, 1, 2]), (False, [1, 2, 3])])
async def test_order_is_kept_unless_waived(autojump_clock, ordered, expected):
    stream = Stream([3, 1, 2]).map(taking(float), concurrency=3, ordered=ordered)
    assert await collect(stream) == expected
    assert trio.current_time() == 3


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3))), st.integers(1, 5))
def test_concurrent_stages_agree_with_a_plain_loop(jobs, concurrency):
    active = set()

    async def expand(job):
        index, (delay, outputs) = job
        active.add(index)
        assert len(active) <= concurrency
        for output in range(outputs):
            await trio.sleep(delay)
            yield index, output
        active.remove(index)

    stream = Stream(list(enumerate(jobs))).flat_map(expand, concurrency=concurrency).buffer(2)
    stream = stream.filter(taking(lambda item: item[0] % 2), concurrency=concurrency)
    found = trio.run(collect, stream, clock=trio.testing.MockClock(autojump_threshold=0))
    assert found == [(index, n) for index, (_, outputs) in enumerate(jobs) for n in range(outputs)]


@both_loops
async def test_a_stalled_consumer_holds_up_the_source():
    stream = Stream(range(10**9)).map(same, concurrency=3).buffer(5).flat_map(lambda _: count())
    async with stream.open() as results:
        assert await anext(results) == 0
        while results.statistics()["source"].taken < 10:
            await anyio.wait_all_tasks_blocked()
        await anyio.wait_all_tasks_blocked()
        assert results.statistics()["source"].taken == 1 + 3 + 5 + 1


async def watch_a_fast_camera(after_source):
    """100 frames a second, a 30 ms model and a 100 ms consumer."""

    async def camera():
        async for number in count(300, 0.01):
            yield number, trio.current_time()

    numbers, ages = [], []
    async with after_source(Stream(camera())).map(taking(0.03)).open() as results:
        async for number, taken_at in results:
            numbers.append(number)
            ages.append(trio.current_time() - taken_at)
            await trio.sleep(0.1)
    return numbers, ages, results.statistics()


async def test_latest_bounds_the_age_of_frames_and_counts_the_rest(autojump_clock):
    numbers, ages, stages = await watch_a_fast_camera(Stream.latest)
    assert max(ages) <= 0.01 + 2 * 0.1  # A frame waits for the consumer in two places.
    assert numbers == sorted(set(numbers))
    assert numbers[-1] == 299
    assert trio.current_time() < 3.4
    assert counts(stages["latest"]) == (300, len(numbers), 300 - len(numbers), 0)
    assert all(s.taken == s.delivered + s.dropped + s.failed for s in stages.values())


async def test_without_latest_the_source_waits_and_nothing_is_lost(autojump_clock):
    numbers, _, stages = await watch_a_fast_camera(lambda stream: stream)
    assert numbers == list(range(300))
    assert trio.current_time() > 30
    assert {counts(stage) for stage in stages.values()} == {(300, 300, 0, 0)}


async def test_one_deadline_spans_all_stages(autojump_clock):
    deadlines = []

    async def second(seconds):
        deadlines.append(trio.current_effective_deadline())
        return await taking(float)(seconds)

    stream = Stream([1, 6, 20]).drop_stale(10).map(taking(float), concurrency=3, name="first")
    async with stream.drop_stale(99).map(second, concurrency=3).open() as results:
        assert [item async for item in results] == [1]
    assert deadlines == [10, 10]
    assert trio.current_time() == 10
    assert counts(results.statistics()["first"]) == (3, 2, 1, 0)
    assert counts(results.statistics()["second"]) == (2, 1, 1, 0)


async def test_items_that_go_stale_while_they_wait_are_not_delivered(autojump_clock):
    async with Stream(count(4, 1)).buffer(9).drop_stale(3).open() as results:
        await trio.sleep(5.5)
        assert [item async for item in results] == [2, 3]
    assert counts(results.statistics()["buffer"]) == (4, 2, 2, 0)


async def test_overload_is_not_spent_on_items_that_cannot_finish(autojump_clock):
    stream = Stream(count(400, 0.5)).buffer(400).drop_stale(2.9).map(taking(1))
    assert len(await collect(stream)) > 150  # Of the 200 that there is time for.


@pytest.mark.parametrize(("load", "concurrency", "least"), [(1.05, 2, 0.88), (1.3, 4, 0.25)])
async def test_overload_does_not_make_every_item_late(autojump_clock, load, concurrency, least):
    cores, chance = trio.Semaphore(2), random.Random(1)

    async def camera(phase):
        for number in range(100):
            await trio.sleep_until(number + phase)
            yield chance.gauss(load / 2, load / 20)

    async def three_requests(seconds):
        for share in (0.6, 0.2, 0.2):
            async with cores:
                await trio.sleep(share * seconds)

    frames = Stream.merge(*(Stream(camera(phase)).latest() for phase in (0.02, 0.04, 0.27, 0.64)))
    stream = frames.drop_stale(1).map(three_requests, concurrency=concurrency, ordered=False)
    assert len(await collect(stream)) >= least * 400


async def test_a_stage_that_has_become_quick_gets_items_again(autojump_clock):
    async def items():
        for delays in [(0, 5)] * 20 + [(4, 0)] * 20:
            await trio.sleep(10)
            yield delays

    stream = Stream(items()).drop_stale(6).map(taking(lambda d: d[0])).map(taking(lambda d: d[1]))
    assert (await collect(stream))[-5:] == [(4, 0)] * 5


async def test_lateness_counts_only_after_the_last_stateful_stage(autojump_clock):
    seen = []

    async def step(item):
        seen.append(await taking(2)(item))

    stream = Stream(range(5)).drop_stale(3).map(same).map(step, stateful=True)
    async with stream.open() as results:
        assert len([item async for item in results]) == 1
    assert seen == list(range(5))
    assert counts(results.statistics()["step"]) == (5, 1, 4, 0)


@both_loops
async def test_merge_takes_turns_among_equals_and_prefers_the_urgent():
    a, b, c = (Stream(list(letters)).buffer(3) for letters in ("abc", "xyz", "123"))
    async with a.merge(b, c.prioritize(0)).open() as results:
        await anyio.wait_all_tasks_blocked()
        assert "".join([item async for item in results]) == "123axbycz"
    assert list(results.statistics())[:4] == ["source", "buffer", "source 2", "buffer 2"]


@both_loops
async def test_an_unordered_buffer_lets_the_urgent_out_first():
    async with Stream([9, 5, 7, 1]).prioritize(int).buffer(4, ordered=False).open() as results:
        await anyio.wait_all_tasks_blocked()
        assert [item async for item in results] == [1, 5, 7, 9]


@given(st.lists(st.integers(0, 12)), st.integers(1, 8), st.integers(1, 10), st.booleans())
def test_windows_do_not_depend_on_the_chunks(lengths, size, hop, pad):
    samples = np.arange(1, 2 * sum(lengths) + 1, dtype=np.int16).reshape(-1, 2)
    stream = Stream(np.split(samples, np.cumsum(lengths, dtype=int))).window(size, hop, pad=pad)
    if pad:
        starts = range(0, len(samples), hop)
        samples = np.pad(samples, [(max(size - hop, 0), size), (0, 0)])
    else:
        starts = range(0, len(samples) - size + 1, hop)
    windows = trio.run(collect, stream)
    assert [w.tolist() for w in windows] == [samples[n : n + size].tolist() for n in starts]
    assert all(window.dtype == np.int16 and window.base is None for window in windows)


async def test_join_runs_its_branches_at_once(autojump_clock):
    stream = Stream([1, 2]).join(taking(3), lambda n: taking(2)(-n), blocking=False)
    assert await collect(stream) == [(1, 1, -1), (2, 2, -2)]
    assert trio.current_time() == 6


@both_loops
async def test_blocking_code_leaves_the_loop_free():
    threads = set()

    def need_the_loop(item):
        answered = threading.Event()
        anyio.from_thread.run_sync(answered.set, token=token)
        assert answered.wait(60)
        return item

    def camera():
        try:
            for number in range(50):
                threads.add(threading.get_ident())
                yield need_the_loop(number)
        finally:
            threads.add(threading.get_ident())

    def expand(number):
        yield need_the_loop(number)

    token = anyio.lowlevel.current_token()
    stream = Stream(camera()).map(need_the_loop, blocking=True).flat_map(expand, blocking=True)
    assert await collect(stream) == list(range(50))
    assert len(threads) == 1


@both_loops
async def test_a_plain_function_is_on_the_loop_only_while_it_is_brief(monkeypatch):
    now, loop_thread = 0, threading.get_ident()

    def is_on_the_loop(seconds):
        nonlocal now
        now += seconds
        return threading.get_ident() == loop_thread

    monkeypatch.setattr(offload, "perf_counter", lambda: now)
    places = await collect(Stream([1] * 40 + [0] * 40 + [1] * 5).map(is_on_the_loop))
    assert places == [False] * 72 + [True] * 9 + [False] * 4
    assert await collect(Stream([1]).map(is_on_the_loop, blocking=False)) == [True]


async def test_statistics_show_the_bottleneck(autojump_clock, monkeypatch):
    for module in ("stages", "statistics", "pipeline"):
        monkeypatch.setattr(f"asyncedge._streams.{module}.monotonic", trio.current_time)
    stream = Stream(range(50)).map(taking(1), concurrency=2, name="quick")
    async with stream.map(taking(2), name="slow").open() as results:
        assert results.statistics()["slow"].latency_p50 is None
        async for _ in results:
            pass
    await trio.sleep(100)
    quick, slow = results.statistics()["quick"], results.statistics()["slow"]
    assert (quick.latency_p99, slow.latency_p50) == (1, 2)
    assert (quick.busy, slow.busy) == pytest.approx((25 / 101, 100 / 101))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda _: Stream(count),
        lambda s: s.map(3),
        lambda s: s.map(same, inputs={}),
        lambda s: s.map(same, concurrency=0),
        lambda s: s.map(same, concurrency=2, stateful=True),
        lambda s: s.map(same, skip=True),
        lambda s: s.buffer(0),
        lambda s: s.window(4, 0.5),
        lambda s: s.drop_stale(math.nan),
        lambda s: s.prioritize(-1),
        lambda s: s.merge([1]),
        lambda s: s.join(),
    ],
)
def test_mistakes_are_refused_before_anything_runs(mistake):
    with pytest.raises(InputError):
        mistake(Stream([]))


def test_a_misspelt_option_is_refused():
    with pytest.raises(TypeError, match="concurency"):
        Stream([]).map(same, concurency=2)


def test_streams_use_only_the_public_names_of_the_engine():
    used = {
        alias.name
        for path in (ROOT / "asyncedge/_streams").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.level == 2 and node.module != "_arguments"
        for alias in node.names
    }
    assert {"Model"} < used <= set(asyncedge.__all__)


def test_types_flow_through_the_stages(tmp_path):
    program = """
from collections.abc import AsyncIterator
from typing import assert_type
from asyncedge import Model, Result, Sequence, Stream

async def size(text: str) -> int: return len(text)
async def words(text: str) -> AsyncIterator[str]: yield text
async def sizes(text: str) -> list[int]: return []

async def use(model: Model, sequence: Sequence) -> None:
    texts = Stream(["a"]).latest().buffer(2).drop_stale(1).filter(size).prioritize(len)
    assert_type(texts.flat_map(words).map(size, concurrency=2), Stream[int])
    assert_type(texts.flat_map(sizes), Stream[int])
    assert_type(texts.flat_map(lambda t: t.split()).map(lambda t: t.encode()), Stream[bytes])
    assert_type(texts.map(sequence), Stream[Result])
    assert_type(texts.map(model, inputs=lambda t: t.split()), Stream[tuple[str, Result]])
    assert_type(texts.join(model, size), Stream[tuple[str, Result, int]])
    assert_type(texts.join((model, len), size, size), Stream[tuple[str, Result, int, int]])
    texts.map(size).map(size)  # type: ignore[arg-type]
    async with texts.merge(texts.map(size)).open() as results:
        async for item in results:
            assert_type(item, str | int)
"""
    arguments = ["--cache-dir", tmp_path, "--follow-imports=silent", "-c", program]
    (tmp_path / "mypy.ini").write_text("[mypy]\nstrict = True\n")
    arguments += ["--config-file", tmp_path / "mypy.ini"]
    done = python("from mypy.main import main; main()", *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
