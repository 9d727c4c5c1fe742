import collections
import itertools
import json
import tempfile
import threading
import time

import anyio
import numpy as np
import pytest
import trio

import asyncedge
from asyncedge import InputError, OpEvent, Priority, RequestEvent, scheduling
from asyncedge._cli import main
from asyncedge._workers import announcing, op_profiles
from asyncedge._workers.remote import proxy

from . import stock
from .fakes import tag
from .helpers import FOR_EVER, assert_same, both_loops, eventually, only, stoppable_runtimes
from .models import onnx, random_kernels, random_rows, random_weights, tflite


def lives(events):
    kinds = collections.defaultdict(list)
    for event in events:
        kinds[event.request_id].append(event.kind)
    return kinds


def ops_of(events):
    return [event for event in events if isinstance(event, OpEvent)]


@both_loops
async def test_the_whole_life_of_a_request(load_fake, one_core):
    model, fake = await load_fake(one_core, name="m")
    fake.failing.add(5)
    async with one_core.open_events() as channel:
        with scheduling(group="door", label="frame 7"):
            bulk = await fake.hold(model, 1, priority=Priority.BACKGROUND)
        cancelled, expired = (model.submit(tag(2), priority=1000, timeout=t) for t in (None, 0.001))
        cancelled.cancel()
        failed = model.submit(tag(5))
        await eventually(lambda: failed.done() and expired.done())
        fake.release()
        await bulk.result()
    events = channel.drain()
    assert lives(events) == {
        bulk.id: ["queued", "started", "preempted", "resumed", "finished"],
        cancelled.id: ["queued", "cancelled"],
        expired.id: [*lives(events)[expired.id][:-1], "expired"],
        failed.id: ["queued", "started", "failed"],
    }
    own = [event for event in events if event.request_id == bulk.id]
    assert [event.time for event in own] == sorted(event.time for event in own)
    last = own[-1]
    assert (last.model, last.device, last.priority) == ("m", "cpu", 900)
    assert (last.group, last.label, last.batch_size) == ("door", "frame 7", 1)
    assert last.running == pytest.approx(last.time - own[1].time)
    assert last.waiting >= own[1].time - own[0].time - 1e-3
    assert [event.error for event in events if event.kind == "failed"] == [
        "the kernel did not like it"
    ]


async def test_a_batch_is_told_as_one(load_fake, one_core):
    model, fake = await load_fake(one_core, batching=8)
    await fake.hold(model, 0)
    async with one_core.open_events() as channel:
        requests = [model.submit(tag(n)) for n in (1, 2, 3)]
        fake.release()
        await eventually(lambda: all(request.done() for request in requests))
    assert [event.batch_size for event in channel.drain() if event.kind == "started"] == [3] * 3


async def test_no_event_is_built_for_nobody(engine, load, models, monkeypatch):
    model, other = await load(models.identity(())), await load(models.identity(()))
    await engine.open_events().aclose()
    monkeypatch.setattr(announcing, "RequestEvent", None)
    async with engine.open_events(model=other):
        for _ in range(10):
            await model.run(1)


@both_loops
async def test_subscribers_are_independent_and_end_with_the_engine(engine, load, models):
    a, b = await load(models.identity(()), name="a"), await load(models.identity(()), name="b")
    everything, by_name, by_model = (engine.open_events(model=m) for m in (None, "a", b))
    for model in (a, b) * 10:
        await model.run(1)
    assert len(by_name.snapshot()) == 30
    assert (everything.count, by_name.count) == (60, 30)
    thread = threading.Thread(target=by_name.clear)
    thread.start(), thread.join()
    assert {event.model for event in by_model.drain()} == {"b"}
    assert (everything.count, by_name.count, by_model.count) == (60, 0, 0)

    async def read():
        received.extend([event async for event in everything])

    received = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(read)
        await eventually(lambda: not everything.count)
        await engine.aclose()
    assert list(lives(received).values()) == [["queued", "started", "finished"]] * 20
    assert isinstance(everything, trio.abc.ReceiveChannel)
    await everything.aclose()
    with pytest.raises(trio.ClosedResourceError):
        await everything.receive()


@both_loops
async def test_a_cancelled_receive_loses_nothing(engine, load, models):
    model = await load(models.identity(()))
    channel, received = engine.open_events(), []
    requests = [model.submit(1) for _ in range(100)]
    patience = itertools.cycle([0, 1e-5, 2e-5, None])
    while len(received) < 300:
        with anyio.move_on_after(next(patience)):
            received.append(await channel.receive())
    assert lives(received) == {r.id: ["queued", "started", "finished"] for r in requests}


@stoppable_runtimes
async def test_a_late_subscriber_that_never_reads(engine, load, models, tmp_path, monkeypatch):
    model = await load(models.subtract((1,)))
    inputs = dict.fromkeys("ab", np.ones(1, np.float32))
    await model.run(inputs)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    async with engine.open_events(ops=True, capacity=100) as channel:
        for _ in range(10_000):
            await model.run(inputs)
    assert (channel.count, channel.dropped) == (100, 4 * 10_000 - 100)
    assert not list(tmp_path.iterdir())
    assert not any(idle for kind, idle in model._actor.replicas.idle.items() if kind.profiled)


@only("onnxruntime")
async def test_an_instance_that_is_not_kept_is_read_before_it_is_closed(engine, load, models):
    model = await load(models.subtract((1,)))
    model._actor.replicas._spares = 0  # As when slow readings have left many idle.
    async with engine.open_events(ops=True) as channel:
        for _ in range(3):
            await model.run({"a": [1], "b": [1]})
    assert len(ops_of(channel.drain())) == 3


@only("onnxruntime")
async def test_closing_waits_for_ops_in_an_instance_that_is_busy(
    load, models, one_core, monkeypatch
):
    monkeypatch.setattr(op_profiles, "_WINDOW_SECONDS", 600)
    model = await load(models.count_to(), one_core)
    channel, first = one_core.open_events(ops=True), model.submit(2)
    await first.result()
    endless = model.submit(FOR_EVER)
    await eventually(lambda: model.statistics().running)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(channel.aclose)
        await anyio.wait_all_tasks_blocked()
        endless.cancel()
    assert (first.id,) in {op.request_ids for op in ops_of(channel.drain())}


async def test_a_run_that_never_reached_its_process_shifts_no_ops(engine, monkeypatch):
    model = await engine.load(onnx.subtract((1,)), worker="process")
    inputs = {"a": [1], "b": [1]}
    async with engine.open_events(ops=True) as channel:
        with monkeypatch.context() as patch:
            patch.setattr(proxy.RemoteInstance, "run", lambda *_: 1 / 0)
            with pytest.raises(asyncedge.InferenceError):
                await model.run(inputs)
        request = model.submit(inputs)
        await request.result()
    assert [op.request_ids for op in ops_of(channel.drain())] == [(request.id,)]


@stoppable_runtimes
async def test_ops_arrive_while_the_model_serves_and_change_nothing(engine, load, models):
    content = models.convolutions(random_kernels(8, 32, 32, 8), side=32)
    model = await load(content, name="cnn")
    x = random_rows(*model.inputs["x"].shape)
    plain = await model.run(x)
    async with engine.open_events(ops=True) as channel:
        for _ in range(2):  # The second round needs a new window.
            requests = [model.submit(x) for _ in range(3)]
            for request in requests:
                assert_same(await request.result(), plain)
            wanted = {(request.id,) for request in requests}
            await eventually(
                lambda w=wanted: {op.request_ids for op in ops_of(channel.snapshot())} == w
            )
            events = channel.drain()
            times = {(e.request_id, e.kind): e.time for e in events if isinstance(e, RequestEvent)}
            for op in ops_of(events):
                (request,) = op.request_ids
                assert (op.model, op.provider) == ("cnn", "cpu")
                assert (
                    times[request, "started"] - 1e-3 < op.time < times[request, "finished"] + 1e-3
                )
            assert sum("conv" in op.op_type.lower() for op in ops_of(events)) == 9


@only("litert")
async def test_ops_are_numbered_as_in_the_users_graph(engine, load):
    g = tflite.Builder().graph()
    x, types = g.input("x", (64, 64)), ["TANH", "ABS", "ZEROS_LIKE", "EXP", "NEG"]
    for type in types:
        x = g.op(type, [x], (64, 64), name=type.lower())
    chain, loop = await load(g.finish(x, x).build()), await load(tflite.count_to())
    async with engine.open_events(ops=True) as channel:
        await chain.run(np.ones((64, 64)))
        seen = [(op.op_idx, op.op_type, op.op_name) for op in ops_of(channel.drain())]
        assert seen == [(index, type, type.lower()) for index, type in enumerate(types)]
        await loop.run(2)
    seen = collections.Counter(
        (op.subgraph_idx, op.op_idx, op.op_type) for op in ops_of(channel.drain())
    )
    assert seen == {(0, 0, "WHILE"): 1, (1, 0, "LESS"): 3, (2, 0, "ADD"): 2}


@stoppable_runtimes
async def test_sampling_and_the_last_subscriber(engine, load, models):
    model = await load(models.subtract((1,)))
    async with engine.open_events(ops=True, sample_every=4) as sparse:
        async with engine.open_events(ops=True) as dense:
            for _ in range(8):
                await model.run({"a": [1], "b": [1]})
        for _ in range(8):
            await model.run({"a": [1], "b": [1]})
    assert (len(ops_of(sparse.drain())), len(ops_of(dense.drain()))) == (4, 8)


@only("litert")
async def test_sampling_leaves_out_no_model_of_a_fixed_round(engine, load):
    chain = [await load(tflite.subtract((1,)), name=name) for name in ("first", "second")]
    async with engine.open_events(ops=True, sample_every=2) as channel:
        for model in chain * 2:
            await model.run({"a": [1], "b": [1]})
    assert sorted(op.model for op in ops_of(channel.drain())) == ["first", "second"]


async def test_a_displaced_run_does_not_count_as_busy(load_fake, one_core):
    model, fake = await load_fake(one_core)
    start = time.monotonic()
    requests = [await fake.hold(model, 1, priority=900), await fake.hold(model, 2, priority=0)]
    overlap_from = time.monotonic()
    await eventually(lambda: time.monotonic() - overlap_from > 2 * (overlap_from - start))
    fake.release()
    for request in requests:
        await request.result()
    assert 0 < model.statistics().busy_seconds <= time.monotonic() - start


@only("litert")
async def test_profiling_loses_no_sequences_state(engine, load):
    sequence = (await load(tflite.running_total())).open_sequence()
    await sequence.run([1])
    async with engine.open_events(ops=True):
        assert (await sequence.run([1])).array == 2
    assert (await sequence.run([1])).array == 3


@only("tflite")
async def test_the_interpreter_says_that_it_has_no_profiler(engine, load, models):
    with pytest.raises(InputError, match="no profiler"):
        engine.open_events(model=await load(models.identity(())), ops=True)


@pytest.mark.corpus
@pytest.mark.parametrize("name", ["mobilenet_v2_224_uint8", "face_landmark", "selfie_segmentation"])
async def test_profiling_real_models_changes_no_result(engine, corpus, name):
    path = corpus / f"models/{name}.tflite"
    model = await engine.load(path)
    ((key, spec),) = model.inputs.items()
    inputs = {key: (abs(random_rows(*spec.shape)) * 9).astype(spec.dtype)}
    async with engine.open_events(ops=True) as channel:
        assert_same(await model.run(inputs), stock.run(path.read_bytes(), inputs))
    graph = stock.interpreter(path.read_bytes())._get_ops_details()
    ops = ops_of(channel.drain())
    assert all(graph[op.op_idx]["op_name"] == op.op_type for op in ops)
    assert sum("CONV" in op.op_type for op in ops) == sum("CONV" in op["op_name"] for op in graph)


def checked_trace(path):
    """By the Trace Event Format: slices on a track nest, and async pairs match."""
    records = json.loads(path.read_text())["traceEvents"]
    tracks, pairs = collections.defaultdict(list), collections.defaultdict(list)
    for record in records:
        assert {"ph", "name", "pid", "tid"} <= record.keys()
        if record["ph"] == "X":
            assert record["dur"] >= 0
            tracks[record["pid"], record["tid"]].append(record)
        elif record["ph"] != "M":
            pairs[record["cat"], record["id"], record["name"]].append(record)
    for begin, end in pairs.values():
        assert (begin["ph"], end["ph"]) == ("b", "e")
        assert begin["ts"] <= end["ts"]
    for slices in tracks.values():
        ends = []
        for record in sorted(slices, key=lambda record: (record["ts"], -record["dur"])):
            ends = [end for end in ends if end > record["ts"]]
            assert record["ts"] + record["dur"] <= min(ends, default=np.inf)
            assert bool(ends) == (record["cat"] == "op")
            ends.append(record["ts"] + record["dur"])
    return records


@stoppable_runtimes
async def test_a_trace(one_core, load, load_fake, models, tmp_path):
    name = 'a "model"\n</script>'
    model = await load(models.dense(random_weights(*[64] * 9)), one_core, name=name, batching=4)
    bulk, fake = await load_fake(one_core, priority=Priority.BACKGROUND, name="bulk")
    async with one_core.open_events(ops=True, spans=True) as channel:
        held = await fake.hold(bulk, 1)
        async with asyncedge.Stream([-1]).map(abs, name="prepare").open() as items:
            assert [item async for item in items] == [1]
        with scheduling(group=object(), label=np.int64(3)):
            requests = [model.submit(random_rows(1, 64)) for _ in range(20)]
        for request in requests:
            await request.result()
        fake.release()
        await held.result()
    asyncedge.write_trace(tmp_path / "trace.json", channel.drain())
    records = checked_trace(tmp_path / "trace.json")
    names = collections.Counter(record["name"] for record in records if record["ph"] in "Xb")
    assert (names[name], names[f"{name} queued"]) == (model.statistics().runs, 20)
    assert (names["bulk"], names["prepare"]) == (1, 1)
    assert names["bulk preempted"] >= 1
    assert sum(record.get("cat") == "op" for record in records) >= 8 * names[name]
    assert sum(record["name"] == "thread_name" for record in records) >= 2


async def test_prometheus(engine, load_fake):
    from prometheus_client import CollectorRegistry, generate_latest
    from prometheus_client.parser import text_string_to_metric_families

    name = 'odd"} 1\n\\'
    (model, fake), _ = [await load_fake(engine, name=name) for _ in range(2)]
    await model.run(tag(0))
    await fake.hold(model, 1)
    registry = CollectorRegistry()
    registry.register(collector := asyncedge.PrometheusCollector(engine))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    found = {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}
    assert found["asyncedge_requests_total", "completed", "cpu", name] == 1
    assert found["asyncedge_running_requests", "cpu", name] == 1
    assert found["asyncedge_queued_requests", "cpu", f"{name}#2"] == 0
    assert found["asyncedge_latency_seconds", "0.5", "cpu", name] > 0
    assert found["asyncedge_busy_seconds_total", "cpu", name] > 0
    await model.aclose()
    assert {s.labels["model"] for s in next(collector.collect()).samples} == {f"{name}#2"}


@stoppable_runtimes
def test_the_profile_command(models, tmp_path, capsys):
    (tmp_path / "model").write_bytes(models.convolutions(random_kernels(3, 64, 64), side=32))
    command = ["profile", str(tmp_path / "model"), "--runs", "3"]
    assert main([*command, "--json", "--trace", str(tmp_path / "trace.json")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert any("conv" in row["type"].lower() for row in report["op_types"])
    assert sum(row["share"] for row in report["ops"]) == pytest.approx(1)
    assert sum(record.get("cat") == "run" for record in checked_trace(tmp_path / "trace.json")) == 3
    assert main(command) == 0
    assert "█" in capsys.readouterr().out
