"""Crashes and hangs, and that nothing is left behind."""

import contextlib
import gc
import os
import re
import signal
import socket
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import anyio
import numpy as np
import pytest

from asyncedge import HealthEvent, InferenceError, LoadError, StateLost, TensorBuffer, WorkerCrashed
from asyncedge._monitor import monitor
from asyncedge._workers import dispatcher, supervisor
from asyncedge._workers.remote import process, wire

from .fakes import FakeProgram, tag
from .helpers import FOR_EVER, ROOT, both_loops, eventually, mid_run, process_state, python
from .models import onnx, tflite

FATAL = {"a": [-(2**31)], "b": [-1]}
HARMLESS = {"a": [7], "b": [4]}


def remainder():
    """The least int32 by -1 overflows, which on x86 kills the process with SIGFPE."""
    g = tflite.Builder().graph()
    operands = [g.input(name, (1,), "int32") for name in "ab"]
    return g.finish(g.op("FLOOR_MOD", operands, (1,), "int32")).build()


def is_alive(pid):
    return process_state(pid) not in (None, "Z")


def run_out_of_time(model):
    """As if its runs had lasted for as long as `watchdog` allows."""
    watchdog = model._actor.dispatcher._watchdog
    with monitor:
        for job in list(watchdog.jobs):
            job.hung_at = 0
            watchdog.watch(job)


def healths(events):
    return [event.kind for event in events.drain() if isinstance(event, HealthEvent)]


x86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs a division that traps")


@x86
@both_loops
async def test_a_crash_fails_only_what_was_running(one_core):
    model = await one_core.load(remainder(), worker="process")
    other = await one_core.load(onnx.identity(()))
    first_pid, events = model.pid, one_core.open_events()
    requests = [model.submit(x) for x in (HARMLESS, FATAL, HARMLESS, HARMLESS)]
    with pytest.raises(WorkerCrashed, match="SIGFPE"):
        await requests.pop(1).result()
    assert (await other.run(1)).array == 1
    assert [(await request.result()).array for request in requests] == [3] * 3
    assert model.pid != first_pid
    assert (model.statistics().crashes, model.statistics().health) == (1, "healthy")
    assert healths(events) == ["restarting", "healthy"]


@x86
async def test_a_model_that_keeps_crashing_is_failed_until_a_reload(one_core, monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_CRASHES", 3)
    reopened_at, reopen = [], supervisor.Supervisor._reopen
    monkeypatch.setattr(
        supervisor.Supervisor,
        "_reopen",
        lambda s: reopened_at.append(time.monotonic()) or reopen(s),
    )
    model = await one_core.load(remainder(), worker="process")
    events = one_core.open_events()
    for request in [model.submit(FATAL) for _ in range(6)]:
        with pytest.raises(WorkerCrashed):
            await request.result()
    with pytest.raises(WorkerCrashed, match="3 times in a row"):
        await model.run(HARMLESS)
    assert (model.statistics().crashes, one_core.statistics().health) == (3, "failed")
    changes = [event for event in events.drain() if isinstance(event, HealthEvent)]
    assert [event.kind for event in changes] == [*["restarting", "healthy"] * 2, "failed"]
    assert reopened_at[1] - changes[1].time >= 4 * supervisor.FIRST_BACKOFF_SECONDS
    await model.reload(remainder())
    assert (await model.run(HARMLESS)).array == 3


async def test_a_worker_killed_while_idle_costs_no_request(engine, tmp_path):
    (tmp_path / "model").write_bytes(onnx.identity((10_000,)))
    model = await engine.load(tmp_path / "model", worker="process")
    (tmp_path / "model").write_bytes(b"")
    for value in range(2):
        os.kill(model.pid, signal.SIGKILL)
        assert ((await model.run(np.full(10_000, float(value)))).array == value).all()


@pytest.mark.parametrize("hang", ["loops", "frozen"])
async def test_a_hung_process_is_killed_and_replaced(one_core, monkeypatch, hang):
    monkeypatch.setattr(dispatcher, "STOPPING_SECONDS", 0.05)
    watchdog = 2 if hang == "loops" else 300
    model = await one_core.load(tflite.count_to(), worker="process", watchdog=watchdog)
    pid, request = model.pid, model.submit(FOR_EVER)
    if hang == "frozen":
        await mid_run(model)
        os.kill(pid, signal.SIGSTOP)
        await eventually(lambda: process_state(pid) == "T")
        request.cancel()
    else:
        with pytest.raises(WorkerCrashed, match="hung"):
            await request.result()
    assert (await model.run(3)).array == 3
    assert not is_alive(pid)
    assert "hung" in model.errors.read()[0]


async def test_a_hung_thread_gives_up_its_slot(load_fake, one_core):
    model, fake = await load_fake(one_core, FakeProgram(stoppable=False))
    other, _ = await load_fake(one_core)
    events = one_core.open_events()
    request = await fake.hold(model, 1)
    run_out_of_time(model)
    with pytest.raises(WorkerCrashed, match="hung"):
        await request.result()
    assert (await other.run(tag(2))).array == 2
    assert (fake.active, model.statistics().health) == (1, "unhealthy")
    fake.release()
    await eventually(lambda: model.statistics().health == "healthy")
    assert healths(events) == ["unhealthy", "healthy"]


async def test_only_hidden_state_is_lost_in_a_crash(engine):
    hidden = await engine.load(tflite.running_total(), worker="process")
    passed = await engine.load(onnx.accumulate(1), worker="process")
    first, second = hidden.open_sequence(), passed.open_sequence({"next_state": "state"})
    await first.run([1]), await second.run([[1]])
    for model in (hidden, passed):
        os.kill(model.pid, signal.SIGKILL)
    assert (await second.run([[1]]))["next_state"] == 2
    for _ in range(2):
        with pytest.raises(StateLost):
            await first.run([1])
    first.reset()
    assert [(await first.run([1])).array for _ in range(2)] == [1, 2]


async def test_a_worker_makes_an_instance_with_more_threads_before_its_first_request(engine):
    model = await engine.load(onnx.identity(()), worker="process")
    before = len(os.listdir(f"/proc/{model.pid}/task"))
    with contextlib.closing(model._actor.replicas.program.instantiate(threads=8)):
        assert len(os.listdir(f"/proc/{model.pid}/task")) >= before + 7


async def test_a_large_frame_is_copied_once_each_way(engine):
    x = np.ones((1080, 1920, 3), np.uint8)
    model = await engine.load(tflite.identity(x.shape, "uint8"), worker="process")
    await model.run(x)
    tracemalloc.start()  # It sees private memory, and not the copy into shared memory.
    try:
        assert (await model.run(x)).array.all()
        assert tracemalloc.get_traced_memory()[1] < 1.1 * x.nbytes
    finally:
        tracemalloc.stop()


async def test_outputs_of_varying_sizes_stay_in_shared_memory(engine, monkeypatch):
    model = await engine.load(onnx.identity((None,)), worker="process", preference="low_power")
    await model.run(np.ones(10_000))
    monkeypatch.delattr(wire, "restored")
    for size in (9_000, 10_000, 10, 10_500):
        assert ((await model.run(np.arange(float(size)))).array == np.arange(size)).all()


async def test_shared_memory_stays_out_of_core_dumps(engine):
    model = await engine.load(onnx.identity(()), worker="process")
    for pid in ("self", model.pid):
        mappings = Path(f"/proc/{pid}/smaps").read_text()
        flags = re.findall(r"memfd:asyncedge.*?VmFlags:([^\n]*)", mappings, re.DOTALL)
        assert {"dd" in each.split() for each in flags} == {True}


async def test_the_applications_default_socket_timeout_does_not_matter(engine):
    socket.setdefaulttimeout(1e-6)
    try:
        model = await engine.load(onnx.identity(()), worker="process")
        assert (await model.run(1)).array == 1
    finally:
        socket.setdefaulttimeout(None)


async def test_a_replacement_that_hangs_as_it_starts_is_replaced(engine, monkeypatch):
    model = await engine.load(onnx.identity(()), worker="process", watchdog=1e-3)
    monkeypatch.setattr(supervisor, "LOADING_SECONDS", 0)
    monkeypatch.setattr(supervisor, "MAX_CRASHES", 3)
    monkeypatch.setattr(process, "_START", "import signal; signal.pause()")
    os.kill(model.pid, signal.SIGKILL)
    await eventually(lambda: model.statistics().health == "failed")
    assert "while loading it" in model.errors.read()[-1]


async def test_a_restart_that_finds_no_room_is_no_crash(engine, monkeypatch):
    model = await engine.load(onnx.identity(()), worker="process")
    with monkeypatch.context() as patch:
        patch.setattr(engine._roster._budget, "limit", 0)
        os.kill(model.pid, signal.SIGKILL)
        await eventually(lambda: model.statistics().health == "unloaded")
    assert ((await model.run(1)).array, model.statistics().crashes) == (1, 1)


async def test_nothing_outlives_the_engine(make_engine):
    gc.collect()  # Of what earlier tests left.
    descriptors = len(os.listdir("/proc/self/fd"))
    engine = make_engine()
    model = await engine.load(tflite.count_to(), worker="process", runtime="tflite")
    await model.run(1)  # By now it has closed what it needed only to start.
    pid = model.pid
    sockets = {os.readlink(path)[8:-1] for path in Path(f"/proc/{pid}/fd").iterdir()}
    for protocol in Path("/proc/net").glob("[tu][cd]p*"):
        assert sockets.isdisjoint(line.split()[9] for line in protocol.read_text().splitlines()[1:])
    model.submit(FOR_EVER)
    await eventually(lambda: model.statistics().running)
    with pytest.raises(LoadError, match="Frobnicate"):
        await engine.load(tflite.unknown_op(), worker="process")
    with anyio.move_on_after(0.02):
        await engine.load(tflite.count_to(), worker="process")
    await engine.aclose()
    assert not is_alive(pid)
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert "memfd:asyncedge" not in Path("/proc/self/maps").read_text()


def test_a_worker_dies_with_a_parent_that_has_no_main_guard(tmp_path):
    (tmp_path / "model").write_bytes(tflite.count_to())
    (tmp_path / "app.py").write_text(
        "import os, sys, time, trio, asyncedge\n"
        "model = trio.run(lambda: asyncedge.Engine().load('model', worker='process'))\n"
        "if not os.fork():\n"
        "    sys.stdin.read(), os._exit(0)\n"
        "print(model.pid, flush=True)\n"
        "model.submit(2**62).wait()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, "app.py"], cwd=tmp_path, env=environment, **pipes
    ) as app:
        pid = int(app.stdout.readline())
        os.kill(pid, signal.SIGSTOP)
        app.kill()
        anyio.run(eventually, lambda: not is_alive(pid))


@pytest.mark.parametrize("worker", ["thread", "process"])
def test_after_a_fork_the_child_is_told_and_the_parent_carries_on(runtime, worker):
    code = """
    import os, sys, trio, asyncedge
    from tests.models import models_for
    content = models_for(sys.argv[1]).identity(())
    async def load():
        return await asyncedge.Engine().load(content, runtime=sys.argv[1], worker=sys.argv[2])
    model = trio.run(load)
    for n in range(5):
        trio.run(model.run, n)
    if pid := os.fork():
        print(os.waitpid(pid, 0)[1], trio.run(model.run, 3).array)
    else:
        try:
            trio.run(model.run, 1)
        except asyncedge.ClosedError as error:
            print("fork" in str(error), trio.run(trio.run(load).run, 2).array, flush=True)
    """
    assert python(code, runtime, worker).stdout == "True 2.0\n0 3.0\n"


def test_a_fork_in_the_middle_of_a_load_leaves_the_child_able_to_load():
    code = """
    import os, trio, asyncedge
    from asyncedge._backends.onnx import providers
    from tests.models import onnx

    providers._arena_lock.acquire()
    if pid := os.fork():
        os.waitpid(pid, 0)
    else:
        print(trio.run(trio.run(asyncedge.Engine().load, onnx.identity(())).run, 2).array)
    """
    assert python(code).stdout == "2.0\n"


def test_ray_is_never_started_unasked():
    code = """
    import sys, types, trio, asyncedge
    sys.modules["ray"] = types.SimpleNamespace(is_initialized=lambda: False, __spec__=None)
    trio.run(lambda: asyncedge.Engine().load(b"", worker="ray"))
    """
    assert "connect with ray.init" in python(code).stderr


async def test_a_hung_writer_fails_its_readers_and_cannot_spoil_later_writes(load_fake, one_core):
    model, fake = await load_fake(one_core, FakeProgram(stoppable=False))
    other, _ = await load_fake(one_core)
    buffer = TensorBuffer.allocate((1, 1), "float32")
    await fake.hold(model, 1, out={"y": buffer})
    run_out_of_time(model)
    with pytest.raises(InferenceError, match="hung"):
        await other.run(buffer)
    await other.run(tag(2), out={"y": buffer})
    fake.release()
    await eventually(lambda: model.statistics().health == "healthy")
    assert np.asarray(buffer) == 2


async def test_a_model_whose_runs_were_only_slow_recovers(load_fake, make_engine):
    model, fake = await load_fake(make_engine(cores=8), FakeProgram(stoppable=False))
    requests = [await fake.hold(model, 10 + n) for n in range(supervisor.MAX_CRASHES)]
    run_out_of_time(model)
    for request in requests:
        with pytest.raises(WorkerCrashed):
            await request.result()
    await eventually(lambda: model.statistics().health == "failed")
    fake.release()
    await eventually(lambda: model.statistics().health == "healthy")
    assert (await model.run(tag(2))).array == 2
