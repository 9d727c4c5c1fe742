"""Cancelling stops the work. The native runs here would go on for minutes or for ever."""

import asyncio
import gc
import signal
import subprocess
import sys
import threading
import weakref

import anyio
import numpy as np
import pytest
import trio.testing

from asyncedge import BufferPool, DeadlineExceeded, InferenceError, RequestCancelled, TensorBuffer
from asyncedge._backends.protocol import Kind
from asyncedge._monitor import monitor
from asyncedge._scheduling import estimates

from .fakes import FakeProgram, tag
from .helpers import (
    FOR_EVER,
    ROOT,
    both_loops,
    eventually,
    mid_run,
    only,
    process_state,
    python,
    stoppable_runtimes,
)


async def assert_the_core_is_free(model):
    with anyio.fail_after(20):
        assert (await model.run(5)).array == 5
    assert model.statistics().cancelled + model.statistics().expired == 1
    assert not model.statistics().crashes  # A run that is given up as hung frees its core too.


@stoppable_runtimes
@both_loops
async def test_a_cancel_scope(load, models, one_core):
    model = await load(models.count_to(), one_core)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(model.run, FOR_EVER)
        await mid_run(model)
        tasks.cancel_scope.cancel()
    await assert_the_core_is_free(model)


@stoppable_runtimes
def test_asyncio_task_cancel(load, models, one_core):
    async def main():
        model = await load(models.count_to(), one_core)
        task = asyncio.create_task(model.run(FOR_EVER))
        await mid_run(model)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await assert_the_core_is_free(model)

    asyncio.run(main())


@stoppable_runtimes
@both_loops
async def test_cancel_from_another_thread(load, models, one_core):
    model = await load(models.count_to(), one_core)
    request = model.submit(FOR_EVER)
    await mid_run(model)
    threading.Thread(target=request.cancel).start()
    with pytest.raises(RequestCancelled):
        await request.result()
    await assert_the_core_is_free(model)


@stoppable_runtimes
@both_loops
async def test_a_timeout(load, models, one_core):
    model = await load(models.count_to(), one_core)
    with pytest.raises(DeadlineExceeded):
        await model.run(FOR_EVER, timeout=0.05)
    await assert_the_core_is_free(model)


@only("litert")
@pytest.mark.parametrize("batch", [None, 32768])
async def test_xnnpack_is_interrupted_between_barriers(load, models, one_core, batch):
    model = await load(models.dense([np.eye(256, dtype=np.float32)] * 4000, batch), one_core)
    request = model.submit(np.ones((32768, 256), np.float32))
    await mid_run(model)
    request.cancel()
    await (await load(models.identity(()), one_core)).run(1, timeout=20)
    await eventually(lambda: model.statistics().runs)
    assert not model.statistics().crashes


CTRL_C = """
import asyncio, sys, threading, time, trio, asyncedge
from tests.models import models_for

async def main():
    async with asyncedge.open_engine() as engine:
        model = await engine.load(models_for(sys.argv[1]).count_to())
        def announce():
            while not model.statistics().running:
                time.sleep(0.01)
            print("running", flush=True)
        threading.Thread(target=announce).start()
        return model.submit(2**62).wait() if sys.argv[2] == "thread" else await model.run(2**62)
try:
    asyncio.run(main()) if sys.argv[2] == "asyncio" else trio.run(main)
except KeyboardInterrupt:
    print([thread.name for thread in threading.enumerate() if "asyncedge" in thread.name])
"""


@stoppable_runtimes
@pytest.mark.parametrize("host", ["trio", "asyncio", "thread"])
def test_ctrl_c(runtime, host):
    with subprocess.Popen(
        [sys.executable, "-c", CTRL_C, runtime, host],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        try:
            assert child.stdout.readline() == b"running\n"
            # Python misses a signal that comes just before it blocks.
            trio.run(eventually, lambda: process_state(child.pid) == "S")
            child.send_signal(signal.SIGINT)
            assert child.stdout.read() == b"[]\n"
        finally:
            child.kill()


def test_a_native_handler_of_ctrl_c_stays_in_place():
    code = """
    import faulthandler, signal, asyncedge

    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.register(signal.SIGINT)
    asyncedge.Engine().statistics()
    signal.raise_signal(signal.SIGINT)
    """
    done = python(code)
    assert (done.returncode, "most recent call first" in done.stderr) == (0, True)


def test_a_forked_child_gets_ctrl_c():
    code = """
    import os, signal, asyncedge

    signal.signal(signal.SIGINT, signal.default_int_handler)
    if pid := os.fork():
        os.waitpid(pid, 0)
    print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert python(code).stdout == "True\nTrue\n"


def test_ctrl_c_on_a_plain_thread_waits_for_the_bookkeeping():
    code = """
    import signal, trio, asyncedge
    from asyncedge._scheduling.line import Line
    from tests.models import onnx

    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, add = trio.run(asyncedge.Engine().load, onnx.identity(())), Line.add
    Line.add = lambda *arguments: (add(*arguments), signal.raise_signal(signal.SIGINT))
    try:
        model.submit(1)
    except KeyboardInterrupt:
        Line.add = add
        print(model.statistics().submitted, model.submit(2).wait().array)
    print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    done = python(code)
    assert (done.stdout, done.stderr) == ("1 2.0\nTrue\n", "")


@both_loops
async def test_a_waiting_request_never_runs(load_fake, one_core):
    model, fake = await load_fake(one_core)
    await fake.hold(model, 1)
    model.submit(tag(2)).cancel()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(model.run, tag(3))
        await eventually(lambda: model.statistics().queued)
        tasks.cancel_scope.cancel()
    fake.release()
    await model.run(tag(4))
    assert fake.started == [1, 4]


@both_loops
async def test_a_caller_that_is_already_cancelled_starts_nothing(load, models, monkeypatch):
    monkeypatch.setattr(estimates, "BRIEF", 60)
    model = await load(models.identity(()))
    for runs in range(10):  # Both before and after the model is known to be brief.
        with anyio.CancelScope() as scope:
            scope.cancel()
            await model.run(1)
        assert scope.cancelled_caught
        assert model.statistics().runs == runs
        await model.run(1)


async def test_run_is_always_a_checkpoint(load, models, monkeypatch):
    monkeypatch.setattr(estimates, "BRIEF", 60)  # So all runs but the first are on the caller.
    model = await load(models.identity(()))
    for _ in range(10):
        with trio.testing.assert_checkpoints():
            await model.run(1)
    request = model.submit(1)
    for _ in range(2):
        with trio.testing.assert_checkpoints():
            await request.result()


@both_loops
async def test_cancelling_the_wait_leaves_the_request_running(load_fake, engine):
    model, fake = await load_fake(engine)
    request = await fake.hold(model, 1)
    with anyio.move_on_after(0.001):
        await request.result()
    with pytest.raises(TimeoutError):
        request.wait(0.001)
    fake.release()
    assert (await request.result()).array == request.wait().array == 1
    request.cancel()
    assert model.statistics().completed == 1


@both_loops
async def test_memory_lives_until_native_code_is_done_and_no_longer(load_fake, engine):
    model, fake = await load_fake(engine, FakeProgram(stoppable=False))
    fake.held.add(1)
    gc.disable()
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(model.run, tag(1))
            await eventually(lambda: fake.started)
            in_use = weakref.ref(next(iter(model._actor.calls)).inputs[0])
            tasks.cancel_scope.cancel()
        gc.collect()
        assert fake.active == 1
        assert in_use() == 1
        fake.release()
        await eventually(lambda: in_use() is None)
    finally:
        gc.enable()


@only("tflite")
@pytest.mark.thread_only
async def test_the_interpreters_caller_returns_while_it_runs_on(load, models, one_core):
    model = await load(models.count_to(), one_core)
    instance = model._actor.replicas.idle[Kind()][0].instance
    run, has_begun, may_end = instance.run, threading.Event(), threading.Event()
    instance.run = lambda *arguments: (has_begun.set(), may_end.wait(60), run(*arguments))[-1]
    request = model.submit(10)
    await eventually(has_begun.is_set)
    request.cancel()
    with pytest.raises(RequestCancelled):
        await request.result()
    assert model.statistics().runs == 0
    may_end.set()
    await assert_the_core_is_free(model)


@stoppable_runtimes
async def test_a_late_cancel_never_hits_the_next_request(load, models, one_core):
    model = await load(models.count_to(), one_core)
    for n in range(300):
        doomed, survivor = model.submit(n), model.submit(n + 1)
        await trio.sleep(n % 5 * 2e-5)
        doomed.cancel()
        assert (await survivor.result()).array == n + 1


@stoppable_runtimes
async def test_cancel_when(load, models, one_core):
    model = await load(models.count_to(), one_core)
    stop = threading.Event()
    request = model.submit(FOR_EVER, cancel_when=stop.is_set)
    await mid_run(model)
    assert not request.done()
    stop.set()
    with pytest.raises(RequestCancelled):
        await request.result()
    await assert_the_core_is_free(model)


async def test_cancel_when_is_checked_while_waiting_and_before_starting(load_fake, one_core):
    model, fake = await load_fake(one_core)
    with pytest.raises(RequestCancelled):
        await model.submit(tag(1), cancel_when=lambda: True).result()
    await fake.hold(model, 2)
    with pytest.raises(RequestCancelled):
        await model.submit(tag(3), cancel_when=lambda: model.statistics().queued).result()
    for fault, words in (lambda: 1 / 0, "ZeroDivisionError"), (sys.exit, "SystemExit"):
        with pytest.raises(InferenceError, match=words):
            await model.submit(tag(4), cancel_when=fault).result()
    assert fake.started == [2]


def test_clean_up_may_be_set_off_inside_the_monitor(load_fake, one_core):
    """As it is when the collector finds the tasks of a loop that was closed under them."""
    loop = asyncio.new_event_loop()
    model, fake = loop.run_until_complete(load_fake(one_core))
    request = loop.run_until_complete(fake.hold(model, 1))

    async def abandon(coroutine):
        coroutine.send(None)
        return coroutine

    parked = [loop.run_until_complete(abandon(c)) for c in (model.run(tag(2)), request.result())]
    loop.close()
    with monitor:
        for coroutine in parked:
            coroutine.close()
        request.cancel()
    assert model.statistics().cancelled == 2


@pytest.mark.parametrize("closing", ["await engine.aclose()", "pass"])
def test_a_signal_handler_may_exit_or_look_from_inside_the_monitor(closing):
    code = f"""
    import atexit, signal, sys, trio, asyncedge
    atexit.register(lambda: print(len(engine_threads())))
    from asyncedge._loop import monitor, task_waiter
    from tests.helpers import FOR_EVER, engine_threads, mid_run
    from tests.models import onnx
    def on_signal(*_):
        print(engine.statistics().running)
        sys.exit(7)
    async def main():
        try:
            model = await engine.load(onnx.count_to())
            model.submit(FOR_EVER)
            await mid_run(model)
            task_waiter()._doorbell._rung = True
            monitor.__enter__()
            signal.raise_signal(signal.SIGTERM)
        finally:
            {closing}
    signal.signal(signal.SIGTERM, on_signal)
    engine = asyncedge.Engine()
    trio.run(main)
    """
    done = python(code)
    assert (done.returncode, done.stdout, done.stderr) == (7, "1\n0\n", "")


async def copy_a_buffer(model, buffer, pool):
    np.asarray(buffer)


async def lock_a_buffer(model, buffer, pool):
    async with buffer.lock_for_read():
        pass


async def lease_a_buffer(model, buffer, pool):
    async with pool.lease():
        pass


async def open_a_sequence(model, buffer, pool):
    await model.open_sequence().aclose()


@pytest.mark.parametrize("use", [copy_a_buffer, lock_a_buffer, lease_a_buffer, open_a_sequence])
async def test_ctrl_c_at_the_end_of_a_section_leaves_nothing_taken(load_fake, engine, use):
    model, _ = await load_fake(engine)
    buffer, pool = TensorBuffer.from_array(tag(1)), BufferPool(1, "int8", size=1)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    monitor._interrupts._note()
    try:
        with pytest.raises(KeyboardInterrupt):
            await use(model, buffer, pool)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (buffer._lock._holders, pool.available, model._actor.replicas.seats) == ({}, 1, set())
