"""However a stream ends, everything stops, and errors come out as themselves."""

import asyncio
import itertools
import threading

import anyio
import pytest
import trio

from asyncedge import BufferPool, ClosedError, Stream
from asyncedge._streams import iterables

from .fakes import tag
from .helpers import both_loops, eventually
from .test_streams import collect, count, counts, same


class Rig:
    """A stream whose first result is out while its second item is stuck in native code."""

    async def build(self, load_fake, engine):
        self.model, self.fake = await load_fake(engine)
        self.pool, self.closed, self.fail = BufferPool(1, "float32", 4), [], anyio.Event()
        self.fake.held.add(1)

        async def source():
            try:
                for number in itertools.count():
                    yield number
            finally:
                with anyio.CancelScope(shield=True):
                    await anyio.lowlevel.checkpoint()
                self.closed.append(True)

        async def check(leased):
            if leased[0] == 2:
                await self.fail.wait()
                raise KeyError("bad frame")
            return tag(leased[0])

        self.stream = Stream(source()).lease(self.pool).map(check).map(self.model)
        return self

    async def get_stuck(self, results):
        assert (await anext(results)).array == 0
        await eventually(lambda: 1 in self.fake.started)
        assert self.pool.available < 4

    async def assert_stopped(self):
        assert (self.closed, self.pool.available) == ([True], 4)
        await eventually(lambda: self.fake.stopped == [1])


@both_loops
@pytest.mark.parametrize("how", ["leaving", "cancellation", "body's error", "stage's error"])
async def test_every_way_out_stops_everything(load_fake, engine, how):
    rig, raised = await Rig().build(load_fake, engine), None
    try:
        with anyio.CancelScope() as scope:
            async with rig.stream.open() as results:
                await rig.get_stuck(results)
                if how == "body's error":
                    raise KeyError("mine")
                if how != "leaving":
                    scope.cancel() if how == "cancellation" else rig.fail.set()
                    await anext(results)
    except KeyError as error:
        raised = (*error.args, *getattr(error, "__notes__", ()))
    errors = {
        "body's error": ("mine",),
        "stage's error": ("bad frame", "in the stream stage 'check'"),
    }
    assert raised == errors.get(how)
    assert scope.cancelled_caught == (how == "cancellation")
    await rig.assert_stopped()


def test_cancelling_an_asyncio_task_stops_everything(load_fake, engine):
    async def main():
        rig, stuck = await Rig().build(load_fake, engine), asyncio.Event()

        async def consume():
            async with rig.stream.open() as results:
                await rig.get_stuck(results)
                stuck.set()
                await anext(results)

        task = asyncio.create_task(consume())
        await stuck.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await rig.assert_stopped()
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())


@pytest.mark.parametrize("add", [Stream.map, lambda stream, branch: stream.join(branch, same)])
def test_a_stray_cancelled_error_is_a_failure(add):
    async def stray(_):
        raise asyncio.CancelledError

    with pytest.raises(RuntimeError, match="had been cancelled"):
        asyncio.run(collect(add(Stream([1]), stray)))


@both_loops
async def test_a_source_may_close_asynchronously():
    class Socket:
        is_closed = False

        def __aiter__(self):
            return count(2)

        async def close(self):
            self.is_closed = True

    assert await collect(Stream(socket := Socket())) == [0, 1]
    assert socket.is_closed


def test_a_lease_belongs_to_the_task_that_asks_whichever_awaits_the_read():
    async def main():
        pool = BufferPool(1, "int8", size=1)
        async with Stream(range(5)).lease(pool).open() as results, asyncio.timeout(60):
            reads = []  # Kept, so that no task's id is used again.
            for _ in range(5):
                reads.append(asyncio.ensure_future(anext(results)))
                await reads[-1]
        return [read.result()[0] for read in reads]

    assert asyncio.run(main()) == list(range(5))


@pytest.mark.parametrize("where", ["task", "thread"])
def test_a_lease_whose_reader_has_ended_goes_back(where):
    async def read(results):
        return await anext(results)

    def read_from_a_thread(results, loop):
        return asyncio.run_coroutine_threadsafe(anext(results), loop).result(60)

    async def main():
        pool, loop = BufferPool(1, "int8", size=1), asyncio.get_running_loop()
        async with Stream(range(3)).lease(pool).open() as results, asyncio.timeout(60):
            if where == "task":
                return [(await loop.create_task(read(results)))[0] for _ in range(3)]
            return [(await asyncio.to_thread(read_from_a_thread, results, loop))[0] for _ in "abc"]

    assert asyncio.run(main()) == [0, 1, 2]


@both_loops
async def test_a_lease_goes_back_when_its_reader_ends_while_others_wait():
    got = []

    async def read_one(results):
        got.append((await anext(results))[0])

    stream = Stream(range(9)).lease(BufferPool(1, "int8", size=1))
    async with stream.open() as results, anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(read_one, results)
    assert got == [0, 1, 2]


def test_a_lease_lasts_while_the_task_that_awaited_the_read_does():
    async def main():
        pool, got, done = BufferPool(1, "int8", size=1), [], asyncio.Event()

        async def use(read):
            got.append((await read)[0])
            await done.wait()

        async with Stream(range(3)).lease(pool).open() as results, asyncio.TaskGroup() as tasks:
            tasks.create_task(use(anext(results)))
            await eventually(lambda: got)
            second = tasks.create_task(use(anext(results)))
            await anyio.wait_all_tasks_blocked()
            assert got == [0]
            second.cancel()
            done.set()

    asyncio.run(main())


@both_loops
async def test_an_item_ages_from_its_read_and_not_from_when_the_loop_gets_to_it(monkeypatch):
    loop_thread = threading.current_thread()
    monkeypatch.setattr(
        iterables, "monotonic", lambda: 100.0 * (threading.current_thread() is loop_thread)
    )
    assert await collect(Stream(iter([1])).drop_stale(99)) == []
    assert await collect(Stream(iter([1])).drop_stale(200)) == [1]


def test_leaving_is_no_failure_of_workers_that_share_a_future():
    async def main():
        connected = asyncio.get_running_loop().create_future()

        async def send(item):
            await connected

        async with Stream(range(9)).map(send, concurrency=3).open():
            await anyio.wait_all_tasks_blocked()
        return connected.cancelled()

    assert asyncio.run(main())


async def test_a_skipped_item_leaves_no_gap_in_another_branchs_state(autojump_clock):
    seen = []

    async def step(item):
        await trio.sleep(1)
        seen.append(item)

    async def picky(item):
        return 1 / item

    stream = Stream([1, 0, 2]).join(step, picky, stateful=True, skip=ZeroDivisionError)
    assert [item for item, *_ in await collect(stream)] == [1, 2]
    assert seen == [1, 0, 2]


@both_loops
async def test_a_cancelled_read_loses_nothing():
    send, receive = anyio.create_memory_object_stream(1)
    with send:
        async with Stream(receive).open() as results:
            for number in range(6):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(results.__anext__)
                    await anyio.wait_all_tasks_blocked()
                    send.send_nowait(number)
                    tasks.cancel_scope.cancel()
                assert await anext(results) == number
    with pytest.raises(ClosedError):
        await anext(results)


@both_loops
async def test_a_failure_that_was_never_read_is_raised_on_leaving():
    async def look_away():
        async with Stream([0]).map(lambda n: 1 / n, name="invert").open() as results:
            await eventually(lambda: results.statistics()["invert"].failed)

    with pytest.raises(ZeroDivisionError, match="stage 'invert'"):
        await look_away()


@both_loops
async def test_a_failure_that_was_handled_is_not_raised_again():
    def camera():
        raise OSError("unplugged")
        yield

    async with Stream(camera(), name="door").open() as results:
        with pytest.raises(OSError, match="stage 'door'"):
            await anext(results)


@both_loops
async def test_an_error_while_stopping_is_noted_on_the_first():
    async def source():
        try:
            yield 0
            yield 1
            yield 2
        finally:
            raise OSError("cannot close")

    with pytest.raises(ZeroDivisionError, match=r"also OSError.* stage 'source'"):
        await collect(Stream(source()).map(lambda n: 1 / n))


@both_loops
async def test_the_end_of_a_stream_cannot_be_raised():
    async def stop(_):
        raise StopAsyncIteration

    for stage in (stop, lambda _: next(iter(()))):
        with pytest.raises(RuntimeError):
            await collect(Stream([1]).map(stage))


async def test_ctrl_c_in_a_stage_does_not_wait_for_a_read():
    async def interrupted(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        async with Stream([1]).map(interrupted).open():
            await trio.sleep_forever()


@both_loops
async def test_a_failing_branch_cancels_the_others():
    async def for_ever(_):
        await anyio.sleep_forever()

    with pytest.raises(ValueError, match=r"branch 'int'\n.*stage 'for_ever\+int'"):
        await collect(Stream(["x"]).join(for_ever, int))


@both_loops
async def test_a_stage_can_skip_bad_items():
    async with Stream(["1", "x", "3"]).map(int, skip=ValueError, concurrency=2).open() as results:
        assert [item async for item in results] == [1, 3]
    assert counts(results.statistics()["int"]) == (3, 2, 0, 1)
    with pytest.raises(TypeError):
        await collect(Stream([None]).map(int, skip=ValueError))


@both_loops
async def test_a_generator_with_its_own_task_group_is_closed_cleanly():
    async def inner():
        async with Stream(count()).map(same).open() as results:
            async for item in results:
                yield item

    async with Stream(inner()).open() as results:
        assert await anext(results) == 0


@both_loops
async def test_a_blocking_source_is_closed_before_the_block_ends(tmp_path):
    (tmp_path / "lines").write_text("a\nb\nc\nd\n")
    async with Stream(file := (tmp_path / "lines").open()).open() as results:
        assert await anext(results) == "a\n"
    assert file.closed


@both_loops
async def test_a_read_that_hangs_is_left_to_close_its_source_later(monkeypatch):
    reading, unstuck, closed = (threading.Event() for _ in range(3))

    def camera():
        try:
            reading.set()
            yield unstuck.wait()
        finally:
            closed.set()

    monkeypatch.setattr(iterables, "GRACE_SECONDS", 0)
    async with Stream(camera()).open():
        await eventually(reading.is_set)
    assert not closed.is_set()
    unstuck.set()
    await eventually(closed.is_set)


@both_loops
async def test_a_buffer_is_held_until_all_that_came_of_its_item_is_gone():
    pool = BufferPool(1, "float32", 1)
    stream = Stream(range(4)).lease(pool).filter(lambda leased: leased[0] % 2, blocking=False)
    async with stream.flat_map(lambda leased: [leased[0]] * 2, blocking=False).open() as results:
        for expected in (1, 1, 3, 3):
            assert await anext(results) == expected
            await anyio.wait_all_tasks_blocked()
            assert results.statistics()["lease"].delivered == expected + 1
            assert not pool.available
        assert await anext(results, None) is None
    assert pool.available == 1


async def test_dropped_and_skipped_items_give_their_buffers_back(autojump_clock):
    async def fussy(leased):
        await trio.sleep(2 if leased[0] % 3 else 0)
        raise KeyError

    pool = BufferPool(1, "float32", 3)
    stream = Stream(count(50, 0.3)).lease(pool).latest().drop_stale(1).map(fussy, skip=KeyError)
    async with stream.open() as results:
        assert [item async for item in results] == []
        await anyio.wait_all_tasks_blocked()
        assert pool.available == 3
    stages = results.statistics()
    assert min(stages["latest"].dropped, stages["fussy"].dropped, stages["fussy"].failed) > 0
