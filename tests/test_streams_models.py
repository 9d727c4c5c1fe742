"""Streams of models and sequences, and the manual's examples."""

from functools import partial

import anyio
import numpy as np
import pytest
import trio

from asyncedge import DeadlineExceeded, InferenceError, InputError, Priority, Stream, scheduling
from asyncedge._workers.dispatcher import Dispatcher

from . import stock
from .fakes import tag
from .helpers import assert_same, both_loops, eventually
from .models import models_for, random_rows, random_weights
from .test_streams import collect, counts


@pytest.fixture
def calls(monkeypatch):
    """The requests that reach the engine."""
    calls, submit = [], Dispatcher.submit

    def spy(self, call, wait):
        calls.append(call)
        return submit(self, call, wait)

    monkeypatch.setattr(Dispatcher, "submit", spy)
    return calls


@both_loops
async def test_models_yield_results_or_pairs_and_can_be_joined(load_fake, engine):
    model, _ = await load_fake(engine)
    results = await collect(Stream([tag(n) for n in range(100)]).map(model))
    assert [result.array.item() for result in results] == list(range(100))
    pairs = await collect(Stream(range(3)).map(model, inputs=tag))
    assert [(n, result.array.item()) for n, result in pairs] == [(0, 0), (1, 1), (2, 2)]
    ((item, a, b),) = await collect(Stream([tag(2)]).join(model, (model, np.negative)))
    assert (item, a.array, b.array) == (2, 2, -2)


async def test_real_models_give_the_stock_answers(engine):
    content = models_for("onnxruntime").dense(random_weights(8, 16, 4))
    model = await engine.load(content, batching=8)
    rows = [{"x": random_rows(1, 8, seed=seed)} for seed in range(20)]
    for row, result in zip(rows, await collect(Stream(rows).map(model)), strict=True):
        assert_same(result, stock.run(content, row), 1e-5)


@both_loops
async def test_a_model_stage_fills_batches(load_fake, one_core):
    model, fake = await load_fake(one_core, batching=32)
    await fake.hold(model, -1)
    async with Stream([tag(n) for n in range(64)]).map(model).open() as results:
        await eventually(lambda: model.statistics().queued == 64)
        fake.release()
        assert len([result async for result in results]) == 64
    assert max(map(len, fake.batches)) > 1


async def test_a_model_stage_keeps_no_queue_of_live_frames(load_fake, one_core, monkeypatch):
    model, fake = await load_fake(one_core)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    await fake.hold(model, -1)
    async with Stream([tag(n) for n in range(200)]).latest().map(model).open() as results:
        await eventually(lambda: results.statistics()["latest"].taken == 200)
        fake.release()
        assert [result.array.item() async for result in results][1:] == [199]


@both_loops
async def test_an_urgent_item_overtakes_a_backlog_at_each_stage(load_fake, make_engine, calls):
    (first, one), (second, two) = [await load_fake(make_engine(cores=1)) for _ in range(2)]
    for model, fake in [(first, one), (second, two)]:
        await fake.hold(model, -1, priority=0)
    send, receive = anyio.create_memory_object_stream(1)
    deadlines = []

    async def on_second(result):
        if result.array == 99:
            deadlines.append(anyio.current_effective_deadline())
        return await second.run(result.array)

    backlog = Stream([tag(n) for n in range(8)]).prioritize(Priority.BACKGROUND)
    urgent = Stream(receive).prioritize(Priority.URGENT).drop_stale(100)
    stream = backlog.merge(urgent).map(first, concurrency=9, ordered=False)
    one.held.add(4)
    async with stream.map(on_second, concurrency=9, ordered=False).open() as results:
        await eventually(lambda: first.statistics().queued == 8)
        one.release(-1)
        await eventually(lambda: second.statistics().queued == 4 and 4 in one.started)
        before = anyio.current_time()
        with send:
            send.send_nowait(tag(99))
        await eventually(lambda: first.statistics().submitted == 10)
        after = anyio.current_time()
        one.release()
        await eventually(lambda: second.statistics().queued == 9)
        two.release()
        assert len([result async for result in results]) == 9
    assert one.started == [-1, 0, 1, 2, 3, 4, 99, 5, 6, 7]
    assert two.started[:2] == [-1, 99]
    assert before + 100 <= deadlines[0] <= after + 100
    at_first, at_second = (c.deadline - c.made_at for c in calls if c.priority == Priority.URGENT)
    assert at_second < at_first < 100


async def test_an_items_terms_win_over_the_blocks(load_fake, engine, calls):
    model, _ = await load_fake(engine)
    stream = Stream([1]).map(model, inputs=tag).prioritize(3, group="door")
    with scheduling(priority=7, group="all", label="night"):
        await collect(stream.flat_map(lambda _: [tag(2)]).map(model))
    terms = [(call.priority, call.group, call.label) for call in calls]
    assert terms == [(7, "all", "night"), (3, "door", "night")]


async def test_a_stale_items_inference_is_stopped(load_fake, engine, mock_clock):
    model, fake = await load_fake(engine)
    fake.held.add(1)
    async with Stream([tag(1)]).drop_stale(1000).map(model).open() as results:
        while not fake.started:  # The clock stands still, so no sleep would end.
            await trio.lowlevel.checkpoint()
        mock_clock.jump(1000)
        assert [result async for result in results] == []
    mock_clock.rate = 1
    await eventually(lambda: fake.stopped == [1])
    assert counts(results.statistics()["model"]) == (1, 0, 1, 0)


@both_loops
async def test_a_timeout_is_an_error_without_drop_stale(load_fake, engine):
    model, fake = await load_fake(engine, name="faces")
    with scheduling(timeout=0), pytest.raises(DeadlineExceeded, match="stage 'faces'"):
        await collect(Stream([tag(1)]).map(model))
    fake.failing.add(1)
    assert len(await collect(Stream([tag(1), tag(2)]).map(model, skip=InferenceError))) == 1


@both_loops
async def test_a_sequence_takes_every_step_in_order_even_when_late(engine):
    model = await engine.load(models_for("onnxruntime").accumulate(1))
    steps = Stream([tag(n) for n in range(1, 41)])
    async with model.open_sequence({"next_state": "state"}) as sequence:
        totals = [result["next_state"].item() for result in await collect(steps.map(sequence))]
        assert totals == np.cumsum(range(1, 41)).tolist()
        async with steps.drop_stale(1e-9).map(sequence).open() as results:
            assert [result async for result in results] == []
        assert counts(results.statistics()["Sequence"]) == (40, 0, 40, 0)
        assert (await sequence.run(tag(0)))["next_state"] == 2 * 820
        with pytest.raises(InputError, match="one item at a time"):
            steps.map(sequence, concurrency=2)


@pytest.mark.parametrize("as_stage", [lambda s: s, lambda s: s.run, lambda s: partial(s.run)])
async def test_a_sequence_has_no_gap_however_it_is_named_or_timed(engine, as_stage):
    model = await engine.load(models_for("onnxruntime").accumulate(1))
    async with model.open_sequence({"next_state": "state"}) as sequence:
        with scheduling(timeout=0):
            assert not await collect(Stream([tag(1)] * 5).drop_stale(1e-9).map(as_stage(sequence)))
        assert (await sequence.run(tag(0)))["next_state"] == 5
