"""Reloading, the memory budget, limits, and damaged files."""

import contextlib
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncedge
from asyncedge import (
    HealthEvent,
    InferenceError,
    InputError,
    LoadError,
    Overloaded,
    _model,
    _platform,
    _request,
)
from asyncedge._backends.onnx import graph as onnx_graph
from asyncedge._backends.source import Source
from asyncedge._backends.tflite import analysis, patch, side_files
from asyncedge._monitor import monitor
from asyncedge._tensors import memory
from asyncedge._workers import budget, opening

from .fakes import tag
from .helpers import both_loops, eventually, python, stoppable_runtimes, tflite_runtimes
from .models import onnx, random_weights, tflite


def times(models, factor, width=1):
    return models.dense([factor * np.eye(width, dtype=np.float32)])


@both_loops
async def test_a_reload_under_load_loses_and_mixes_nothing(load, models):
    model = await load(times(models, 1), batching=4)
    versions = set()

    async def keep_asking(x):
        while True:
            result = await model.run([[x]])
            assert result.array == x * result.version
            versions.add(result.version)

    async with anyio.create_task_group() as tasks:
        for x in range(1, 9):
            tasks.start_soon(keep_asking, x)
        for version in (2, 3, 4):
            with pytest.raises(LoadError):
                await model.reload(b"not a model")
            await model.reload(times(models, version))
            assert (await model.run([[1]])).version == model.version == version
        tasks.cancel_scope.cancel()
    assert versions >= {1, 2, 3}
    assert model.statistics().failed == 0


def reloaded_at_the_checkpoint(monkeypatch, module, model, content, meanwhile=lambda: None):
    async def reload():
        monkeypatch.undo()
        meanwhile()
        await model.reload(content)

    monkeypatch.setattr(module, "checkpoint", reload)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
async def test_a_request_that_moves_to_a_new_version_is_quantized_anew(engine, monkeypatch, dtype):
    model = await engine.load(tflite.identity((2,), "int8", (0.5, 0)), float_io=True)
    x = np.float32([4.125, 1])
    model._actor.route(None).workload([x]).quick = True
    content = tflite.identity((2,), dtype, (0.125, 0) if dtype == "int8" else None)
    reloaded_at_the_checkpoint(monkeypatch, _request, model, content, lambda: x.fill(0))
    result = await model.run(x)
    assert (result.version, result.array.tolist()) == (2, [4.125, 1])


async def test_a_question_during_a_reload_goes_to_the_new_version(engine, monkeypatch):
    model = await engine.load(tflite.identity((2,)))
    reloaded_at_the_checkpoint(monkeypatch, _model, model, tflite.identity((3,)))
    assert await model.output_shapes() == {"y": (3,)}


async def test_the_old_version_serves_what_it_has_and_then_goes(load_fake, engine):
    model, fake = await load_fake(engine)
    sequence, request = model.open_sequence(), await fake.hold(model, 1)
    await model.reload(times(onnx, 2))
    fake.release()
    assert ((await request.result()).version, (await sequence.run(tag(1))).version) == (1, 1)
    assert not fake.closed
    sequence.reset()
    await eventually(lambda: fake.closed)
    assert (await sequence.run(tag(1))).array == 2
    assert engine.statistics().completed == model.statistics().completed == 3


async def test_what_happens_to_the_file_does_not_matter(load, models, tmp_path):
    (tmp_path / "model").write_bytes(times(models, 2, width=256))
    model = await load(tmp_path / "model", idle_timeout=0.01)
    for content in (times(models, 3, width=256), b""):
        (tmp_path / "model").write_bytes(content)
        assert ((await model.run(np.ones((1, 256)))).array == 2).all()
        await eventually(lambda: model.statistics().health == "unloaded")


MEGABYTE_WIDTH = 512
X = np.ones((1, MEGABYTE_WIDTH), np.float32)


@pytest.fixture
def three_in_room_for_two(make_engine):
    async def load():
        engine = make_engine(memory_budget=2_500_000)
        formats = (tflite, onnx, tflite)
        return engine, [
            await engine.load(times(m, n, MEGABYTE_WIDTH)) for n, m in enumerate(formats)
        ]

    return load


def loaded(models):
    return [model.statistics().health == "healthy" for model in models]


async def test_the_least_recently_used_model_makes_room(three_in_room_for_two):
    engine, models = await three_in_room_for_two()
    events = engine.open_events()
    assert loaded(models) == [False, True, True]
    await models[1].run(X)
    await models[0].run(X)
    assert loaded(models) == [True, True, False]
    assert [e.kind for e in events.drain() if isinstance(e, HealthEvent)] == ["unloaded", "healthy"]
    assert await models[2].output_shapes() == {"y": X.shape}

    async def keep_asking(n):
        for _ in range(30):
            assert ((await models[n].run(X)).array == n).all()

    async with anyio.create_task_group() as tasks:
        for n in range(3):
            tasks.start_soon(keep_asking, n)


def test_loads_at_once_do_not_hold_each_others_room():
    room, going_on = budget.Budget(100), opening.Interrupter()
    charges = [budget.Charge(owner) for owner in "ab"]
    for charge in charges:
        room.make_room(charge, 40, going_on)

    def grow_and_leave(charge):
        room.make_room(charge, 80, going_on)
        with monitor:
            room.release(charge)
        return charge.size

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(grow_and_leave, charges)) == [80, 80]


async def test_what_cannot_fit_is_an_error(three_in_room_for_two, monkeypatch):
    engine, models = await three_in_room_for_two()
    with pytest.raises(LoadError, match=r"needs 4.19 MB.*2.5 MB"):
        await engine.load(times(onnx, 1, 1024))
    monkeypatch.setattr(budget, "PATIENCE_SECONDS", 0)
    sequences = [model.open_sequence() for model in models[1:]]
    with pytest.raises(LoadError, match="open sequences"):
        await models[0].run(X)
    assert loaded(models) == [False, True, True]
    await sequences[1].aclose()
    await models[0].run(X)
    assert loaded(models) == [True, True, False]


@both_loops
async def test_twenty_requests_load_an_evicted_model_once(three_in_room_for_two, monkeypatch):
    _, (model, *_) = await three_in_room_for_two()
    loads, open_on_device = [], opening.open_on_device
    monkeypatch.setattr(opening, "open_on_device", lambda *a: loads.append(1) or open_on_device(*a))
    first, *rest = [model.submit(X) for _ in range(20)]
    first.cancel()
    assert not any([(await request.result()).array.any() for request in rest])
    assert len(loads) == 1


async def test_a_chain_gets_through_more_models_than_fit(three_in_room_for_two):
    _, models = await three_in_room_for_two()
    buffers = [asyncedge.TensorBuffer.from_array(X) for _ in range(3)]
    async with buffers[0].lock_for_write():
        models[0].submit(buffers[0], out={"y": buffers[1]})
        models[1].submit(buffers[1], out={"y": buffers[2]})
        last = models[2].submit(buffers[2])
    assert not (await last.result()).array.any()


async def test_a_request_that_waits_for_something_else_keeps_its_model(
    three_in_room_for_two, monkeypatch
):
    _, models = await three_in_room_for_two()
    monkeypatch.setattr(budget, "PATIENCE_SECONDS", 0)
    async with (buffer := asyncedge.TensorBuffer.from_array(X)).lock_for_write():
        waiting = [model.submit(buffer) for model in models[1:]]
        with pytest.raises(LoadError, match="busy"):
            await models[0].run(X)
    assert [(await request.result()).array.max() for request in waiting] == [1, 2]


RESIDENT = """
import re, sys, trio, numpy, asyncedge
def megabytes():
    return int(re.search(r"VmRSS:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
"""


def test_resident_memory_really_falls(runtime, models, tmp_path):
    (tmp_path / "model").write_bytes(models.dense(random_weights(*[1024] * 11)))
    code = """
async def main():
    async with asyncedge.open_engine() as engine:
        model = await engine.load(sys.argv[1], runtime=sys.argv[2], idle_timeout=0.01)
        async with model.open_sequence() as sequence:
            await sequence.run(numpy.ones((1, 1024)))
            before = megabytes()
        with trio.move_on_after(30):
            while megabytes() > before - 36:  # The weights are 40.
                await trio.sleep(0.01)
            print(model.statistics().health)
trio.run(main)
"""
    assert python(RESIDENT + code, tmp_path / "model", runtime).stdout == "unloaded\n"


def test_memory_stops_growing_over_inputs_of_random_lengths(runtime, models, tmp_path):
    (tmp_path / "model").write_bytes(models.dense(random_weights(64, 256, 64)))
    code = """
async def main():
    async with asyncedge.open_engine(cores=1) as engine:
        model = await engine.load(sys.argv[1], runtime=sys.argv[2])
        for seed in range(2):
            before = megabytes()
            for length in numpy.random.default_rng(seed).integers(1, 2000, 1000):
                await model.run(numpy.ones((length, 64), "float32"))
        print(megabytes() - before)
trio.run(main)
"""
    assert float(python(RESIDENT + code, tmp_path / "model", runtime).stdout) < 8


async def test_an_input_past_the_limit_is_refused_before_it_is_copied(load, models):
    model = await load(models.identity((None,)))
    with pytest.raises(InputError, match="limit of 2 GiB"):
        await model.run(np.broadcast_to(np.float32(0), (2**29,)))


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(_platform, "available_memory", lambda: 200e6)
    memory.check_room.__self__.__init__()


@pytest.mark.thread_only
@pytest.mark.usefixtures("little_memory")
async def test_what_would_not_fit_in_memory_is_an_error(load, models):
    model = await load(models.subtract((None, None)))
    with pytest.raises(Overloaded, match="no memory for input 'a'"):
        await model.run({"a": np.broadcast_to(np.float32(0), (8000, 8000)), "b": [[1]]})
    for _ in range(2):
        with pytest.raises(InferenceError, match="memory"):
            await model.run({"a": np.ones((8000, 1)), "b": np.ones((1, 8000))})
        assert (await model.run({"a": [[3]], "b": [[1]]})).array == 2


@tflite_runtimes
@pytest.mark.thread_only
@pytest.mark.usefixtures("little_memory")
async def test_asking_about_a_shape_reserves_no_memory_for_it(load):
    g = tflite.Builder().graph()
    rows = g.op(
        "GATHER", [g.constant(np.ones((1, 4096))), g.input("x", (None,), "int32")], (None, 4096)
    )
    model = await load(g.finish(g.op("SUM", [rows, g.constant([1], "int32")], (None,))).build())
    with pytest.raises(InferenceError, match="memory"):
        await model.output_shapes({"x": (12_000,)})
    with pytest.raises(InferenceError, match="memory"):
        await model.run(np.zeros(12_000, np.int32))


async def test_a_shape_beyond_any_machine_is_an_error(load, models):
    model = await load(models.subtract((None, None)))
    with pytest.raises(InferenceError):
        await model.run({"a": np.ones((10**6, 1)), "b": np.ones((1, 10**6))})
    assert (await model.run({"a": [[3]], "b": [[1]]})).array == 2


def test_a_cgroups_limit_bounds_the_available_memory(tmp_path):
    for name, text in {
        "proc/meminfo": "MemAvailable: 9000 kB",
        "proc/self/cgroup": "0::/box\n",
        "sys/fs/cgroup/box/memory.max": "5000000\n",
        "sys/fs/cgroup/box/memory.stat": "anon 1000000\nfile 3000000\nshmem 500000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _platform.available_memory(tmp_path) == 3_500_000


def damage(content, seed):
    chance, damaged = random.Random(seed), bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 8])):
        start = chance.randrange(8, len(content))
        piece = chance.choice([b"\0", b"\x01", b"\xff", b"\xff\xff\xff\x7f", chance.randbytes(2)])
        damaged[start : start + len(piece)] = piece
    return bytes(damaged[: chance.choice([None, None, None, chance.randrange(8, len(content))])])


@pytest.mark.parametrize(
    "build",
    [
        tflite.count_to,
        tflite.running_total,
        tflite.lstm,
        lambda: tflite.identity((None, 2), "int8", ([0.5, 2.0], [0, 0], 1)),
        lambda: tflite.dense(random_weights(2, 2, 2), weights_outside=True),
    ],
)
def test_reading_and_patching_a_damaged_tflite_file(build):
    content, patched = build(), 0
    for seed in range(1500):
        with contextlib.suppress(LoadError):
            damaged, graph, _ = side_files.whole_model(Source(damage(content, seed), None))
            analysis.traits(graph, stoppable=True)
            result = patch.patch(damaged, graph, "everywhere" if seed % 2 else "paced")
            assert len(result.content) < 20 * len(content)
            patched += 1
    assert 100 < patched < 1400


def test_reading_a_damaged_onnx_file():
    content, refused = onnx.count_to(), 0
    for seed in range(3000):
        try:
            onnx_graph.read_graph(damage(content, seed))
        except LoadError:
            refused += 1
    assert 100 < refused < 2900


@stoppable_runtimes
async def test_loading_damaged_files(engine, models):
    content, refused = models.dense(random_weights(2, 2, 2)), 0
    for seed in range(200):
        try:
            await (await engine.load(damage(content, seed))).aclose()
        except LoadError:
            refused += 1
    assert 20 < refused < 200


KEYS = st.sampled_from(["cat", "args", "provider", "provider_type", "traceEvents", "Node", "CPU"])
JSON = st.recursive(
    st.none() | st.integers() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@settings(max_examples=500)
@given(
    content=JSON.map(lambda value: json.dumps(value).encode()) | st.binary() | st.just(b"[" * 10**6)
)
def test_parsing_a_damaged_profile(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / f"profile-{os.getpid()}.json"
    path.write_bytes(content)
    with contextlib.suppress(asyncedge.MalformedProfile, asyncedge.EmptyProfile):
        assert asyncedge.placement_from_profile(path).breakdown[0][1] > 0


def test_a_short_chaos_run():
    done = python("from benchmarks.chaos import main; main(20_000)")
    assert done.returncode == 0, done.stderr
