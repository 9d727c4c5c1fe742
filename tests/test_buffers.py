import itertools
import tracemalloc

import anyio
import numpy as np
import pytest

from asyncedge import (
    BufferPool,
    InferenceError,
    InputError,
    Overloaded,
    Priority,
    RequestCancelled,
    TensorBuffer,
)

from .fakes import FakeProgram, tag
from .helpers import both_loops, eventually, only, stoppable_runtimes, tflite_runtimes
from .models import onnx, random_rows, tflite


async def filled(values):
    buffer = TensorBuffer.allocate(np.shape(values), np.asarray(values).dtype)
    async with buffer.lock_for_write() as array:
        array[...] = values
    return buffer


async def contents(buffer):
    async with buffer.lock_for_read() as array:
        return array.copy()


def cell():
    return TensorBuffer.allocate((1, 1), "float32")


@both_loops
async def test_views_share_the_buffers_memory():
    buffer = TensorBuffer.allocate((2, 3), np.int16)
    assert (buffer.shape, buffer.dtype) == ((2, 3), np.int16)
    assert (buffer.size_bytes, buffer.num_elements) == (12, 6)
    async with buffer.lock_for_write(np.int16) as written:
        assert not written.any()
        written[:] = 7
    async with buffer.lock_for_read() as read:
        assert np.shares_memory(read, written)
        assert not read.flags.writeable
    with pytest.raises(InputError, match="int16, not float32"):
        async with buffer.lock_for_read(np.float32):
            pass


@both_loops
async def test_many_readers_or_one_writer_in_order_of_asking():
    buffer, inside, leave = cell(), [], {name: anyio.Event() for name in "rsWt"}

    async def use(name):
        async with buffer.lock_for_write() if name.isupper() else buffer.lock_for_read():
            inside.append(name)
            await leave[name].wait()
            inside.remove(name)

    async with anyio.create_task_group() as tasks:
        for name in leave:
            tasks.start_soon(use, name)
            await anyio.wait_all_tasks_blocked()
        for name, expected in zip(leave, ["rs", "s", "W", "t"], strict=True):
            await eventually(lambda expected=expected: "".join(inside) == expected)
            leave[name].set()


@both_loops
async def test_a_writer_that_gave_up_waiting_spoils_nothing():
    buffer = await filled(tag(1))

    async def write():
        async with buffer.lock_for_write() as array:
            array[:] = 2

    async with buffer.lock_for_read(), anyio.create_task_group() as tasks:
        tasks.start_soon(write)
        await anyio.wait_all_tasks_blocked()
        tasks.cancel_scope.cancel()
    assert await contents(buffer) == 1


async def test_a_block_that_fails_spoils_the_buffer_until_the_next_write():
    buffer = cell()
    with pytest.raises(KeyError):
        async with buffer.lock_for_write():
            raise KeyError
    with pytest.raises(InferenceError, match="KeyError"):
        await contents(buffer)
    async with buffer.lock_for_write() as array:
        array[:] = 3
    assert await contents(buffer) == 3


@pytest.mark.parametrize("size", [3, 30_000])
async def test_in_and_out_of_a_model(load, models, size):
    model = await load(models.subtract((size,)))
    inputs, out = model.create_input_buffers(), model.create_output_buffers()
    for seed in range(3):
        a = random_rows(size, seed=seed)
        async with inputs["a"].lock_for_write() as array:
            array[:] = a
        assert not await model.run(inputs, out=out)
        np.testing.assert_array_equal(await contents(out["y"]), a)
        np.testing.assert_array_equal((await model.run({"a": a * 2, "b": inputs["a"]})).array, a)
        np.testing.assert_array_equal(await contents(out["y"]), a)


@stoppable_runtimes
@pytest.mark.thread_only
async def test_no_copy_is_made(load, models):
    model = await load(models.subtract((1_000_000,)))
    inputs, out = model.create_input_buffers(), model.create_output_buffers()
    instance_class = type(model._actor.replicas.program.instantiate(1))
    seen, run = [], instance_class.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(instance_class, "run", lambda *a: seen.extend([*a[2], *run(*a)]) or seen[2:])
        tracemalloc.start()
        try:
            await model.run(inputs, out=out)
            assert tracemalloc.get_traced_memory()[1] < 1_000_000  # A tensor has 4 MB.
        finally:
            tracemalloc.stop()
    for array, buffer in zip(seen, [*inputs.values(), out["y"]], strict=True):
        async with buffer.lock_for_read() as view:
            assert np.shares_memory(array, view)


async def test_only_some_outputs_go_to_buffers(load, models):
    model = await load(models.accumulate(1))
    buffer = cell()
    result = await model.run({"x": [[1]], "state": [[2]]}, out={"y": buffer})
    assert (dict(result), await contents(buffer)) == ({"next_state": 3}, 9)


async def test_an_output_shaped_by_values_must_match_its_buffer(load, models):
    model = await load(models.nonzero())
    buffer = TensorBuffer.allocate((2, 1), "int64")
    for x in ([1, 0, 0], [1, 1, 1]):
        with pytest.raises((InputError, InferenceError), match="shape"):
            await model.run(x, out={"y": buffer})
    await model.run([1, 0, 1], out={"y": buffer})
    assert (await contents(buffer)).tolist() == [[0], [2]]
    assert (await model.run([0, 1, 1, 1])).array.tolist() == [[1], [2], [3]]


@tflite_runtimes
async def test_buffers_with_float_io(load):
    model = await load(tflite.identity((2,), "int8", (0.5, 0)), float_io=True)
    out = model.create_output_buffers()
    await model.run(await filled(np.float32([1.3, -2])), out=out)
    assert (await contents(out["y"])).tolist() == [1.5, -2]


async def test_misuse_is_refused(load, models):
    model = await load(models.identity((1, 1)))
    buffer = cell()
    for inputs, out, words in [
        (buffer, {"y": buffer}, "also an input"),
        (buffer, {"z": cell()}, "unknown output 'z'"),
        (buffer, {"y": np.zeros((1, 1))}, "needs a TensorBuffer"),
        (buffer, {"y": TensorBuffer.allocate((1, 2), "float32")}, r"\(1, 2\)"),
        (buffer, {"y": TensorBuffer.allocate((1, 1), "int32")}, "int32"),
        (TensorBuffer.allocate((1, 1), "int32"), None, "float32, got int32"),
    ]:
        with pytest.raises(InputError, match=words):
            await model.run(inputs, out=out)
    async with buffer.lock_for_write() as array:
        request = model.submit(buffer)
        for attempt in (lambda: model.run(buffer), request.result, lambda: contents(buffer)):
            with pytest.raises(InputError, match="wait for itself"):
                await attempt()
        array[:] = 4
    assert (await request.result()).array == 4


async def test_a_chain_runs_with_no_help_from_the_loop(load, models):
    model = await load(models.subtract((2,)))
    buffers = [await filled(np.float32([0, 0])) for _ in range(2)]
    for step in range(20):
        model.submit({"a": buffers[step % 2], "b": [1, 2]}, out={"y": buffers[1 - step % 2]})
    last = model.submit({"a": buffers[0], "b": [0, 0]})
    assert last.wait(60).array.tolist() == [-20, -40]


@pytest.mark.parametrize("ending", [RequestCancelled, InferenceError])
async def test_cancellation_and_failure_travel_down_a_long_chain(load_fake, engine, ending):
    model, fake = await load_fake(engine, max_queue=5000)
    buffers = [cell() for _ in range(3000)]
    first = await fake.hold(model, 1, out={"y": buffers[0]})
    chain = [model.submit(a, out={"y": b}) for a, b in itertools.pairwise(buffers)]
    fake.failing.add(1)
    first.cancel() if ending is RequestCancelled else fake.release()
    for attempt in (chain[0].result, chain[-1].result, lambda: contents(buffers[-1])):
        with pytest.raises(ending):
            await attempt()
    assert fake.started == [1]


async def test_a_cancelled_writer_spoils_only_the_readers_after_it(load_fake, engine):
    model, fake = await load_fake(engine)
    buffer = cell()
    await fake.hold(model, 1, out={"y": buffer})
    before = model.submit(buffer)
    writer = model.submit(tag(2), out={"y": buffer})
    after = model.submit(buffer)
    writer.cancel()
    fake.release()
    assert (await before.result()).array == 1
    with pytest.raises(RequestCancelled):
        await after.result()


async def test_a_cancelled_request_keeps_its_locks_until_native_code_lets_go(load_fake, engine):
    model, fake = await load_fake(engine, FakeProgram(stoppable=False))
    buffer = await filled(tag(1))
    fake.held.add(1)
    request = model.submit(buffer)
    await eventually(lambda: fake.active)
    request.cancel()

    async def write():
        async with buffer.lock_for_write():
            assert not fake.active

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(write)
        await anyio.wait_all_tasks_blocked()
        fake.release()


async def test_an_urgent_request_lends_its_priority_up_the_chain(load_fake, one_core):
    model, fake = await load_fake(one_core)
    await fake.hold(model, 0, priority=0)
    first, second = cell(), cell()
    other = model.submit(tag(1))
    model.submit(tag(2), out={"y": first}, priority=Priority.BACKGROUND)
    model.submit(first, out={"y": second}, priority=Priority.BACKGROUND)
    model.submit(second, priority=Priority.URGENT)
    fake.release()
    await other.result()
    assert fake.started == [0, 2, 2, 2, 1]


@both_loops
async def test_a_pool_lends_each_buffer_to_one_task_at_a_time():
    pool, got = BufferPool((2,), "int8", size=2), []

    async def lease():
        async with pool.lease() as buffer:
            got.append(buffer)

    async with anyio.create_task_group() as tasks, pool.lease() as first:
        async with pool.lease() as second:
            assert (first.shape, pool.available) == ((2,), 0)
            with anyio.move_on_after(0.001):
                await lease()
            tasks.start_soon(lease)
            await anyio.wait_all_tasks_blocked()
            assert not got
        await eventually(lambda: got)
    assert got == [second] != [first]
    assert pool.available == 2


async def test_a_crowd_outside_the_queue_may_all_fail_on_entry(load_fake, one_core):
    model, fake = await load_fake(one_core, max_queue=1)
    spoilt, locked = cell(), cell()
    (await fake.hold(model, 0, out={"y": spoilt})).cancel()
    await fake.hold(model, 1)
    model.submit(tag(2))
    async with locked.lock_for_read():
        crowd = [model.submit(spoilt, out={"y": locked}, wait=True) for _ in range(2000)]
        fake.release()
        await eventually(crowd[-1].done)
    assert (await model.run(tag(3))).array == 3


@only("onnxruntime")
async def test_an_input_that_is_also_an_output_is_not_shared_with_the_result(load):
    x, y = (onnx.value(name, (1, 1)) for name in "xy")
    model = await load(onnx.build([onnx.node("Neg", ["x"], ["y"])], [x], [x, y]))
    source = await filled(tag(1))
    result = await model.run(source, out={"y": cell()})
    async with source.lock_for_write() as array:
        array[:] = 7
    assert result["x"] == 1


async def test_a_buffer_of_the_wrong_length_for_a_dynamic_axis(load, models):
    model = await load(models.subtract((None,)))
    with pytest.raises(InputError, match=r"shape \(3,\).*shape \(5,\)"):
        await model.run(dict.fromkeys("ab", np.ones(3)), out={"y": TensorBuffer.allocate(5, "f4")})


async def test_requests_let_in_beyond_a_full_queue_keep_it_full(load_fake, engine):
    model, _ = await load_fake(engine, max_queue=1)
    async with (gate := cell()).lock_for_write():
        first, _ = model.submit(gate), model.submit(gate, wait=True)
        first.cancel()
        with pytest.raises(Overloaded):
            model.submit(tag(1))


async def test_requests_let_in_beyond_a_full_queue_keep_no_waiting_one_out(load_fake, engine):
    model, _ = await load_fake(engine, max_queue=1)
    async with (gate := cell()).lock_for_write():
        first, _ = model.submit(gate), model.submit(gate, wait=True)
        first.cancel()
        assert (await model.run(tag(1), timeout=60)).array == 1


async def test_priority_is_lent_past_a_task_that_waits_for_the_same_buffer(load_fake, one_core):
    model, fake = await load_fake(one_core)
    await fake.hold(model, 0, priority=0)
    buffer, other = cell(), model.submit(tag(1))
    model.submit(tag(2), out={"y": buffer}, priority=Priority.BACKGROUND)

    async def edit():
        async with buffer.lock_for_write():
            pass

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(edit)
        await anyio.wait_all_tasks_blocked()
        model.submit(buffer, priority=Priority.URGENT)
        fake.release()
        await other.result()
    assert fake.started[:2] == [0, 2]


async def test_a_full_queue_keeps_the_order_of_a_buffers_users(load_fake, engine):
    (first, fake), (second, _) = await load_fake(engine, max_queue=1), await load_fake(engine)
    buffer, gate = cell(), cell()
    async with gate.lock_for_write():
        first.submit(gate)  # It takes the only place.
        plain = first.submit(tag(2), wait=True)
        first.submit(tag(7), out={"y": buffer}, wait=True)
        assert (await second.run(buffer)).array == 7
        assert not plain.done()
    await plain.result()
    assert sorted(fake.started) == [0, 2, 7]


@only("onnxruntime")
@pytest.mark.parametrize("shapes", [[(1, None), (1, 5)], [(None, 9), (5, 9)]])
async def test_an_output_whose_declared_length_is_only_the_exporters(load, shapes):
    x, y = map(onnx.value, "xy", shapes)
    model = await load(onnx.build([onnx.node("Neg", ["x"], ["y"])], [x], [y]))
    await model.run(np.ones((1, 9)), out={"y": (buffer := TensorBuffer.allocate((1, 9), "f"))})
    assert (np.asarray(buffer) == -1).all()
    with pytest.raises(InputError, match="allocate one that matches"):
        await model.run(np.ones([size or 2 for size in shapes[0]]), out={"y": buffer})
