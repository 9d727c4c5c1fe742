"""The policy, as users meet it through an engine."""

import asyncio
import concurrent.futures
import contextlib
import functools
import math
import os
import subprocess
import sys
import threading

import anyio
import pytest

from asyncedge import DeadlineExceeded, Overloaded, Priority, _platform, scheduling
from asyncedge._backends.protocol import Kind
from asyncedge._backends.tflite import ports
from asyncedge._monitor import monitor
from asyncedge._scheduling import estimates
from asyncedge._workers import yielding

from .fakes import FakeInstance, FakeProgram, tag
from .helpers import FOR_EVER, assert_same, both_loops, eventually, only, python, stoppable_runtimes
from .models import random_kernels, random_rows


def is_lowered(thread):
    with contextlib.suppress(ProcessLookupError):
        return os.getpriority(os.PRIO_PROCESS, thread) == 19
    return False


async def finish(fake, requests):
    fake.release()
    for request in requests:
        await request.result()


async def test_priority_ranks_requests_across_models(load_fake, one_core):
    bulk, fake = await load_fake(one_core, priority=Priority.BACKGROUND)
    fake.close = lambda: None  # Two models share it, to show the order across them.
    urgent, _ = await load_fake(one_core, fake, priority=Priority.URGENT)
    await fake.hold(urgent, 0, priority=0)
    requests = [bulk.submit(tag(5)), bulk.submit(tag(6)), urgent.submit(tag(2))]
    with scheduling(priority=300):
        requests += [urgent.submit(tag(3)), bulk.submit(tag(1), priority=50)]
    bulk.priority = 400
    requests.append(bulk.submit(tag(4)))
    await finish(fake, requests)
    assert fake.started == list(range(7))
    assert fake.priorities == [0, 50, 100, 300, 400, 900, 900]


@only("litert")
@pytest.mark.thread_only
async def test_litert_is_told_the_priority(load, models, monkeypatch):
    told, run = [], ports.Ports.run

    def spy(self, *arguments):
        outputs = run(self, *arguments)
        told.append(self.scheduling.priority)
        return outputs

    model = await load(models.identity(()))
    monkeypatch.setattr(ports.Ports, "run", spy)
    for priority in (0, 321, 1000):
        await model.run(1, priority=priority)
    assert told == [0, 321, 1000]


@both_loops
async def test_scheduling_reaches_child_tasks_and_nests(load_fake, engine):
    model, fake = await load_fake(engine)
    with scheduling(priority=7, timeout=0):
        with pytest.raises(DeadlineExceeded):
            await model.run(tag(1))
        await model.run(tag(2), timeout=math.inf)
        with scheduling(timeout=math.inf):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(model.run, tag(3))
    await model.run(tag(4))
    assert (fake.started, fake.priorities) == ([2, 3, 4], [7, 7, 500])


@both_loops
async def test_deadlines_order_requests_whoever_sets_them(load_fake, one_core):
    model, fake = await load_fake(one_core)
    await fake.hold(model, 0)

    async def within(seconds, number):
        with anyio.fail_after(seconds):
            await model.run(tag(number))

    requests = [model.submit(tag(4)), model.submit(tag(3), timeout=300)]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(within, 200, 2)
        await eventually(lambda: model.statistics().queued == 3)
        await finish(fake, [model.submit(tag(1), timeout=100), *requests])
    assert fake.started == [0, 1, 2, 3, 4]


async def test_a_quiet_group_is_not_stuck_behind_a_busy_one(load_fake, one_core):
    model, fake = await load_fake(one_core)
    await fake.hold(model, 0)
    with scheduling(group="busy"):
        requests = [model.submit(tag(1)) for _ in range(50)]
    with scheduling(group="quiet"):
        requests.append(model.submit(tag(2)))
    await finish(fake, requests)
    assert fake.started.index(2) <= 2


@both_loops
async def test_a_full_queue_pushes_back_but_only_on_its_own_priority(load_fake, one_core):
    model, fake = await load_fake(one_core, max_queue=2, priority=Priority.BACKGROUND)
    await fake.hold(model, 0, priority=0)
    model.submit(tag(2)), model.submit(tag(3))
    with pytest.raises(Overloaded, match="max_queue"):
        model.submit(tag(9))
    with pytest.raises(Overloaded):
        await model.run(tag(9), wait=False)
    with pytest.raises(DeadlineExceeded):
        await model.run(tag(9), timeout=0.001)
    with anyio.move_on_after(0.001):
        await model.run(tag(9))
    async with anyio.create_task_group() as tasks:
        for number in (4, 5):
            tasks.start_soon(model.run, tag(number))
            await anyio.wait_all_tasks_blocked()
        assert model.statistics().queued == 2
        model.submit(tag(1), priority=Priority.URGENT)
        fake.release()
    assert fake.started == [0, 1, 2, 3, 4, 5]


async def test_groups_take_turns_for_room_in_a_full_queue(load_fake, one_core):
    model, fake = await load_fake(one_core, max_queue=1)
    await fake.hold(model, 0)
    with scheduling(group="busy"):
        requests = [model.submit(tag(1), wait=True) for _ in range(20)]
    requests.append(model.submit(tag(2), wait=True))
    await finish(fake, requests)
    assert fake.started.index(2) == 3


@stoppable_runtimes
@pytest.mark.parametrize("same_model", [True, False])
async def test_urgent_work_does_not_wait_for_a_long_run(load, models, same_model):
    bulk = await load(models.count_to(), priority=Priority.BACKGROUND)
    urgent = bulk if same_model else await load(models.count_to())
    endless = [bulk.submit(FOR_EVER) for _ in range(4)]
    await eventually(lambda: bulk.statistics().running)
    for n in range(5):
        assert (await urgent.run(n, priority=Priority.URGENT, timeout=60)).array == n
    assert not any(request.done() for request in endless)


async def test_a_preempted_run_goes_on_to_its_result(load_fake, one_core):
    model, fake = await load_fake(one_core)
    bulk = await fake.hold(model, 1, priority=Priority.BACKGROUND)
    later = model.submit(tag(3), priority=Priority.BACKGROUND)
    await model.run(tag(2))
    assert fake.started == [1, 2]
    await finish(fake, [later])
    assert (await bulk.result()).array == 1
    assert fake.started == [1, 2, 3]


@pytest.mark.parametrize(
    ("priority", "urgent_model", "niceness"),
    [(500, False, 0), (900, False, 19), (100, True, 0), (500, True, 10), (900, True, 19)],
)
async def test_only_work_that_may_be_preempted_gives_way(
    load_fake, engine, monkeypatch, priority, urgent_model, niceness
):
    seen, run = [], FakeInstance.run
    monkeypatch.setattr(FakeInstance, "run", lambda *a: seen.append(os.nice(0)) or run(*a))
    await load_fake(engine, priority=Priority.URGENT if urgent_model else Priority.NORMAL)
    await (await load_fake(engine))[0].run(tag(1), priority=priority)
    assert seen == [max(niceness, os.nice(0))]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs a second core")
async def test_background_threads_leave_an_urgent_runs_core_meanwhile(load_fake, one_core):
    model, fake = await load_fake(one_core)
    await fake.hold(model, 1, priority=Priority.BACKGROUND)
    (twin,) = yielding.cores.busy
    urgent = await fake.hold(model, 2)
    assert len(os.sched_getaffinity(0) - os.sched_getaffinity(twin)) == 1
    fake.release(2)
    await urgent.result()
    assert os.sched_getaffinity(twin) == os.sched_getaffinity(0)


@stoppable_runtimes
@pytest.mark.thread_only
async def test_a_background_runs_pool_threads_give_way_too(load, models):
    content = models.convolutions(random_kernels(64, 64, 64, 64), side=160)
    model = await load(content, priority=Priority.BACKGROUND)
    while not model._actor.replicas.idle[Kind(2, niceness=19)]:
        await model.run(random_rows(*model.inputs["x"].shape))
    twins = [thread for thread in threading.enumerate() if thread.name == "asyncedge-yielding"]
    assert sum(is_lowered(int(task)) for task in os.listdir("/proc/self/task")) > len(twins) > 0


@stoppable_runtimes
@pytest.mark.thread_only
@pytest.mark.parametrize("can_be_made", [True, False])
async def test_no_request_waits_for_an_instance_with_more_threads(
    load, models, monkeypatch, can_be_made
):
    model = await load(models.convolutions(random_kernels(64, 64, 64, 64), side=64))
    replicas, x = model._actor.replicas, random_rows(*model.inputs["x"].shape)
    instantiate, asked, may_finish = type(replicas.program).instantiate, [], threading.Event()

    def slowly(program, threads, profiled=False):
        asked.append(threads)
        may_finish.wait()
        if not can_be_made:
            raise MemoryError("no room")
        return instantiate(program, threads, profiled)

    monkeypatch.setattr(type(replicas.program), "instantiate", slowly)
    try:
        expected = await model.run(x)
        while not asked:
            await model.run(x)
        for _ in range(3):
            assert_same(await model.run(x), expected)
    finally:
        may_finish.set()
    await eventually(lambda: not replicas._being_made)
    assert_same(await model.run(x), expected, 1e-4)
    with monitor:  # The worker may still be putting the instance away.
        assert (asked, bool(replicas.idle[Kind(2)])) == ([2], can_be_made)


async def test_a_starving_run_is_made_again_at_normal_priority(load_fake, engine, monkeypatch):
    # A blocked thread gets no time, just as a starved one does.
    lowered, run = [], FakeInstance.run
    monkeypatch.setattr(FakeInstance, "run", lambda *a: lowered.append(is_lowered(0)) or run(*a))
    model, fake = await load_fake(engine, priority=Priority.BACKGROUND)
    monkeypatch.setattr(yielding, "_STARVING_SHARE", 0.1)
    request = await fake.hold(model, 1)
    await eventually(lambda: fake.started == [1, 1])
    await finish(fake, [request])
    await model.run(tag(2))
    assert lowered == [True, False, False]


@pytest.fixture
def load_cheap(load_fake, monkeypatch):
    """A model that is known to be "BRIEF" or "QUICK", and whether each run was on the loop."""
    run, loop = FakeInstance.run, threading.current_thread()

    async def load(engine, kind):
        monkeypatch.setattr(estimates, "BRIEF", 0)
        monkeypatch.setattr(estimates, kind, 600)
        model, fake = await load_fake(engine, FakeProgram(predictable=True))
        await model.run(tag(0))
        on_the_loop = []

        def spy(instance, *arguments):
            if instance.program is fake:
                on_the_loop.append(threading.current_thread() is loop)
            return run(instance, *arguments)

        monkeypatch.setattr(FakeInstance, "run", spy)
        return model, fake, on_the_loop

    return load


@pytest.mark.parametrize("kind", ["BRIEF", "QUICK"])
async def test_a_cheap_run_waits_only_for_more_urgent_work(load_fake, load_cheap, one_core, kind):
    model, _, on_the_loop = await load_cheap(one_core, kind)
    slow, fake = await load_fake(one_core)
    await fake.hold(slow, 1)
    slow.submit(tag(2))
    assert (await model.run(tag(3))).array == 3
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(functools.partial(model.run, tag(4), priority=Priority.BACKGROUND))
        await eventually(lambda: model.statistics().queued)
        fake.release()
    assert on_the_loop == [True, False]


@both_loops
async def test_only_a_lone_caller_makes_a_quick_run_itself(load_cheap, one_core, monkeypatch):
    model, fake, on_the_loop = await load_cheap(one_core, "QUICK")
    with anyio.move_on_after(0):
        await model.run(tag(1))
    assert model.statistics().completed == 1  # This also waits for that request's clean-up.
    await model.run(tag(2))
    await fake.hold(model, 3)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(model.run, tag(4))
        await eventually(lambda: model.statistics().queued)
        fake.release()
    monkeypatch.setattr(estimates, "QUICK", 0)  # Its runs on the loop show that it has slowed.
    await model.run(tag(5)), await model.run(tag(6))
    assert fake.started == [0, 2, 3, 4, 5, 6]
    assert on_the_loop == [True, False, False, True, False]


@stoppable_runtimes
def test_preemption_needs_no_privileges(runtime):
    code = """
    import os, resource, sys, trio, asyncedge
    from tests.models import models_for

    async def main():
        async with asyncedge.open_engine(cores=1) as engine:
            model = await engine.load(models_for(sys.argv[1]).count_to())
            await model.aclose()  # All is imported now, from folders that may be root's alone.
            resource.setrlimit(resource.RLIMIT_NICE, (0, 0))
            if os.getuid() == 0:
                os.setuid(65534)
            model = await engine.load(models_for(sys.argv[1]).count_to())
            model.submit(2**62, priority=900)
            while not model.statistics().running:
                await trio.sleep(0.01)
            print((await model.run(3, priority=100)).array, os.nice(0))
    trio.run(main)
    """
    done = python(code, runtime)
    assert (done.stdout, done.stderr) == (f"3 {os.nice(0)}\n", "")


def test_urgent_work_starts_next_though_the_loops_thread_pool_is_full(load_fake, one_core):
    async def main():
        bulk, fake = await load_fake(one_core, priority=Priority.BACKGROUND)
        urgent, _ = await load_fake(one_core, priority=Priority.URGENT)
        asyncio.get_running_loop().set_default_executor(concurrent.futures.ThreadPoolExecutor(1))
        unblock = threading.Event()
        hog = asyncio.create_task(asyncio.to_thread(unblock.wait))
        await fake.hold(bulk, 1)
        waiting = [bulk.submit(tag(2)) for _ in range(100)]
        assert (await urgent.run(tag(3))).array == 3
        assert 2 not in fake.started
        unblock.set()
        await finish(fake, waiting)
        await hog

    asyncio.run(main())


@pytest.fixture
def other_programs_fill_every_core():
    spin = [sys.executable, "-c", "import time\nwhile time.process_time() < 60: pass"]
    with contextlib.ExitStack() as stack:
        for _ in range(_platform.usable_cores()):
            stack.callback(stack.enter_context(subprocess.Popen(spin)).kill)
        yield


@stoppable_runtimes
@pytest.mark.usefixtures("other_programs_fill_every_core")
async def test_background_work_gets_done_on_a_busy_machine(load, models):
    content = models.convolutions(random_kernels(*[64] * 9), side=160)
    model = await load(content, priority=Priority.BACKGROUND)
    x = random_rows(*model.inputs["x"].shape)
    requests = [model.submit(x) for _ in range(20)]
    await eventually(lambda: all(request.done() for request in requests))
    assert model.statistics().completed == 20
