"""Opening and closing, the core budget, and statistics."""

import asyncio
import concurrent.futures
import os
import threading

import anyio
import pytest
import trio

import asyncedge
from asyncedge import ClosedError, RequestCancelled, _platform
from asyncedge._workers import roster

from .fakes import FakeProgram, tag
from .helpers import FOR_EVER, both_loops, engine_threads, eventually, python, stoppable_runtimes


@stoppable_runtimes
@both_loops
async def test_leaving_mid_run_a_hundred_times(models):
    content = models.count_to()

    def native_resources():
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    for attempt in range(100):
        async with asyncedge.open_engine() as engine:
            model = await engine.load(content)
            assert (await model.run(attempt)).array == attempt
            requests = [model.submit(FOR_EVER) for _ in range(3)]
            await eventually(lambda model=model: model.statistics().running)
        assert not engine_threads()
        for request in requests:
            with pytest.raises(RequestCancelled):
                request.wait()
        if attempt == 0:
            threads, descriptors = native_resources()
    await eventually(lambda: native_resources()[0] <= threads)
    assert native_resources()[1] <= descriptors


@both_loops
async def test_the_bodys_exception_comes_out_as_itself():
    with pytest.raises(KeyError):
        async with asyncedge.open_engine():
            raise KeyError


@both_loops
async def test_a_cancelled_body_still_closes(load_fake):
    with anyio.CancelScope() as scope:
        async with asyncedge.open_engine() as engine:
            model, fake = await load_fake(engine)
            await fake.hold(model, 1)
            scope.cancel()
            await anyio.sleep_forever()
    assert fake.closed
    assert not engine_threads()


@both_loops
async def test_closing_one_model_leaves_the_others(load_fake, engine):
    (model, fake), (other, _) = await load_fake(engine), await load_fake(engine)
    request = await fake.hold(model, 1)
    await model.aclose()
    await model.aclose()
    assert fake.closed
    for attempt in (request.result, lambda: model.run(tag(2))):
        with pytest.raises(ClosedError):
            await attempt()
    assert (await other.run(tag(3))).array == 3
    assert (engine.statistics().cancelled, engine.statistics().completed) == (1, 1)
    await engine.aclose()
    with pytest.raises(ClosedError):
        await engine.load(b"")


async def test_a_stuck_worker_is_abandoned_with_its_memory(load_fake, engine, monkeypatch):
    model, fake = await load_fake(engine, FakeProgram(stoppable=False))
    await fake.hold(model, 1)
    with monkeypatch.context() as patch:
        patch.setattr(roster, "GRACE_SECONDS", 0.01)
        await engine.aclose()
    assert not fake.closed
    fake.release()
    await eventually(lambda: fake.closed and not engine_threads())


def test_an_engine_outlives_loops_and_serves_plain_threads(load, models):
    model = trio.run(load, models.identity(()))
    assert asyncio.run(model.run(1)).array == 1
    assert trio.run(model.run, 2).array == 2
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: model.submit(n).wait().array, range(200))
        assert list(results) == list(range(200))


@stoppable_runtimes
def test_an_engine_left_open_is_closed_at_exit(runtime):
    code = """
    import atexit, sys, threading, trio, asyncedge
    from tests.models import models_for
    atexit.register(lambda: print(threading.active_count()))
    model = trio.run(asyncedge.Engine().load, models_for(sys.argv[1]).count_to())
    model.submit(2**62)
    """
    done = python(code, runtime)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")


async def test_one_worker_serves_when_no_other_thread_can_start(load_fake, engine, monkeypatch):
    model, _ = await load_fake(engine)
    start, allowed = threading.Thread.start, ["asyncedge-worker"]

    def start_one_worker(thread):
        if thread.name not in allowed:
            raise RuntimeError("can't start new thread")
        allowed.clear()
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_one_worker)
        requests = [model.submit(tag(n)) for n in range(5)]
        assert [(await request.result()).array.item() for request in requests] == list(range(5))


async def test_models_share_one_core_budget_and_use_it_all(load_fake, make_engine):
    engine = make_engine(cores=3)
    fake = FakeProgram()
    fake.close = lambda: None  # Several models share it, to count runs across them.
    loaded = [(await load_fake(engine, fake))[0] for _ in range(4)]
    fake.held.update(range(12))
    requests = [loaded[n % 4].submit(tag(n)) for n in range(12)]
    await eventually(lambda: fake.active == 3)
    assert (engine.statistics().running, engine.statistics().queued) == (3, 9)
    fake.release()
    assert [(await request.result()).array for request in requests] == list(range(12))
    assert fake.most_active == 3


def test_a_process_held_to_one_cpu_has_one_core():
    code = "import asyncedge; print(asyncedge.Engine().cores)"
    one = {min(os.sched_getaffinity(0))}
    assert python(code, preexec_fn=lambda: os.sched_setaffinity(0, one)).stdout == "1\n"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"a/b/cpu.max": "max 100000"}, 8),
        ({"a/b/cpu.max": "250000 100000"}, 3),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_cgroup_quotas_bound_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "3:cpu,cpuacct:/box\n0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _platform.usable_cores(tmp_path) == cores


async def test_statistics_count_every_state(load_fake, one_core):
    model, fake = await load_fake(one_core)
    assert model.statistics().latency_p50 is None
    fake.failing.add(2)
    await model.run(tag(1))
    with pytest.raises(asyncedge.InferenceError):
        await model.run(tag(2))
    await fake.hold(model, 3)
    model.submit(tag(4)).cancel()
    with pytest.raises(asyncedge.DeadlineExceeded):
        await model.run(tag(5), timeout=0.001)
    model.submit(tag(6))
    s = model.statistics()
    assert s == one_core.statistics()
    assert (s.completed, s.failed, s.cancelled, s.expired, s.queued, s.running) == (1,) * 6
    assert (s.submitted, s.runs) == (6, 2)
    assert 0 < s.latency_p50 <= s.latency_p95 <= s.latency_p99


def test_the_public_names_are_exactly_those_exported():
    public = {name for name in vars(asyncedge) if not name.startswith("_")}
    assert public == set(asyncedge.__all__)


def test_importing_loads_no_runtime():
    code = "import sys, asyncedge; print(*sys.modules)"
    assert not {"onnxruntime", "ai_edge_litert", "ml_dtypes", "rich", "PIL"} & set(
        python(code).stdout.split()
    )
