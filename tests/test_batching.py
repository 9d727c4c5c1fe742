"""Each caller gets what it would have got alone."""

import contextlib
import random

import anyio
import numpy as np
import pytest

from asyncedge import (
    Batching,
    InferenceError,
    InputError,
    LoadError,
    RequestCancelled,
    TensorBuffer,
)
from asyncedge._batching import trials
from asyncedge._scheduling import estimates

from . import stock
from .fakes import tag
from .helpers import assert_same, both_loops, eventually, only, tflite_runtimes
from .models import onnx, random_rows, random_weights, tflite


@pytest.fixture
def together(load_fake, one_core):
    """Submit requests while the only core is taken, so that they all wait together."""

    async def together(model, inputs, **options):
        blocker, fake = await load_fake(one_core)
        await fake.hold(blocker, 0)
        requests = [model.submit(x, **options) for x in inputs]
        fake.release()
        return requests

    return together


@pytest.fixture
def check(load, one_core, together):
    async def check(content, batching, inputs, runs):
        model = await load(content, one_core, batching=batching)
        for x, request in zip(inputs, await together(model, inputs), strict=True):
            assert_same(await request.result(), stock.run(content, x), 1e-5)
        assert model.statistics().runs == runs

    return check


async def test_waiting_requests_merge(check, models):
    inputs = [{"x": random_rows(rows, 16, seed=n)} for n, rows in enumerate([1, 2, 1, 4, 20, 3, 5])]
    await check(models.dense(random_weights(16, 8)), 8, inputs, runs=3)


@tflite_runtimes
async def test_a_model_exported_with_a_batch_of_one(check):
    inputs = [{"x": random_rows(1, 16, seed=n)} for n in range(9)]
    await check(tflite.dense(random_weights(16, 8), batch=1), 8, inputs, runs=2)


@pytest.mark.parametrize(("pad", "runs"), [({"ids": 0}, 1), ({}, 3)])
async def test_lengths_are_padded_and_trimmed_or_kept_apart(check, models, pad, runs):
    inputs = [{"ids": np.arange(n, n + length)[None]} for n, length in enumerate([3, 5, 3, 1, 5])]
    await check(models.lookup(random_rows(20, 2)), Batching(8, pad=pad), inputs, runs)


async def test_another_batch_axis(check, models):
    inputs = [{"x": random_rows(3, 1 + n % 2, seed=n)} for n in range(4)]
    await check(models.centre((3, None), 0), Batching(8, axes={"x": 1, "y": 1}), inputs, runs=1)


async def test_only_requests_that_agree_on_a_shared_input_merge(check, models):
    inputs = [{"a": random_rows(1, 2, seed=n), "b": np.float32([[n % 2, 5]])} for n in range(6)]
    batching = Batching(8, axes={"b": None}, example=inputs[0])
    await check(models.subtract((None, 2)), batching, inputs, runs=2)


@pytest.mark.thread_only
@both_loops
async def test_callers_of_a_brief_model_batch_among_themselves(load, models, monkeypatch):
    monkeypatch.setattr(estimates, "BRIEF", 60)
    table = random_rows(8, 2)
    model = await load(models.lookup(table), batching=8)
    await model.run([[0]])

    async def call(n):
        with pytest.raises(InferenceError) if n == 8 else contextlib.nullcontext():
            assert_same(await model.run([[n]]), {"y": table[[[n]], :]})

    for numbers in (range(8), range(9)[::-1]):
        async with anyio.create_task_group() as tasks:
            for n in numbers:
                tasks.start_soon(call, n)
        assert model.statistics().runs == 2 or len(numbers) == 9
    assert (model.statistics().completed, model.statistics().failed) == (17, 1)


async def test_buffers_in_a_batch(load, load_fake, models, one_core):
    model = await load(models.identity((None, 1)), one_core, batching=8)
    out = TensorBuffer.allocate((1, 1), "float32")
    blocker, fake = await load_fake(one_core)
    await fake.hold(blocker, 0)
    requests = [model.submit(x) for x in (tag(1), TensorBuffer.allocate((1, 1), "float32"))]
    writer = model.submit(tag(3), out={"y": out})
    fake.release()
    await writer.result()
    assert [(await request.result()).array for request in requests] == [1, 0]
    assert model.statistics().runs == 1
    assert (await model.run(out)).array == 3


async def test_one_bad_request_in_a_batch_fails_alone(load, models, one_core, together):
    table = random_rows(8, 2)
    model = await load(models.lookup(table), one_core, batching=8)
    requests = await together(model, [[[99 if n == 5 else n]] for n in range(8)])
    with pytest.raises(InferenceError, match="bounds"):
        await requests.pop(5).result()
    for n, request in zip([0, 1, 2, 3, 4, 6, 7], requests, strict=True):
        assert_same(await request.result(), {"y": table[[[n]], :]})


async def test_a_batch_stops_only_when_all_its_callers_have_gone(load_fake, one_core, together):
    model, fake = await load_fake(one_core, batching=8)
    fake.held.update([1, 3])
    leaver, stayer = await together(model, [tag(1), tag(2)])
    await eventually(lambda: fake.batches == [[1, 2]])
    leaver.cancel()
    fake.release(1)
    assert (await stayer.result()).array == 2
    requests = await together(model, [tag(3), tag(4)])
    await eventually(lambda: fake.active)
    for request in requests:
        request.cancel()
    await eventually(lambda: fake.stopped == [3, 4])


@both_loops
async def test_half_of_a_thousand_requests_are_cancelled(load, models, engine):
    model = await load(models.dense([np.eye(256, dtype=np.float32)] * 30), batching=16)
    chance = random.Random(0)
    requests = [model.submit(np.full((1, 256), n, np.float32)) for n in range(1000)]
    doomed = set(chance.sample(range(1000), 500))
    for n, request in enumerate(requests):
        for ahead in doomed.intersection([n, n + chance.randrange(40)]):
            requests[ahead].cancel()
        try:
            assert ((await request.result()).array == n).all()
        except RequestCancelled:
            assert n in doomed
    s = engine.statistics()
    assert (s.completed + s.cancelled, s.queued, s.running) == (1000, 0, 0)
    assert s.runs < s.completed


@pytest.mark.parametrize(
    ("build", "batching", "words"),
    [
        (lambda m: m.centre((None, 4), 0), 8, "depends on other rows"),
        (lambda m: m.reshape((None, 4), (1, 2, 2)), 8, "RESHAPE"),
        (lambda m: m.reshape((None, 4), (1, -1, 2)), 8, r"shape \(1, 8, 2\).*rows do not stay"),
        (lambda m: m.centre((None, None), 1), Batching(2, pad={"x": 0}), "padding"),
        (lambda m: m.reshape((None, None, 2), (-1, 1)), Batching(8, pad={"x": 0}), "neither"),
        (lambda m: m.identity((3, 4)), 8, "fixed at 3"),
        (lambda m: m.identity(()), 8, "axes={'x': None}"),
        (lambda m: m.identity((None, 4)), Batching(8, pad={"x": 0}), "other dynamic axis"),
        (lambda m: m.identity((None, 4)), Batching(8, axes={"z": 1}), r"names \['z'\]"),
        (lambda m: m.identity((None, 4)), Batching(8, example=[1.0]), "example.*shape"),
    ],
)
@pytest.mark.thread_only
async def test_a_false_declaration_is_refused(load, models, build, batching, words):
    with pytest.raises(LoadError, match=f"cannot be batched.*{words}"):
        await load(build(models), batching=batching)


@only("onnxruntime")
async def test_a_dynamically_quantized_model_is_refused(load, models):
    with pytest.raises(LoadError, match="DynamicQuantizeLinear"):
        await load(models.dynamically_quantized(), batching=8)


@tflite_runtimes
async def test_hidden_state_is_refused(load):
    with pytest.raises(LoadError, match="hidden state"):
        await load(tflite.running_total(), batching=8)


@only("onnxruntime")
async def test_a_model_that_rejects_made_up_inputs_needs_an_example(load, models):
    content = models.reshape((None, None), (0, 7))
    with pytest.raises(LoadError, match="example="):
        await load(content, batching=8)
    await load(content, batching=Batching(8, example=np.ones((1, 7))))


async def test_tolerance(load, models):
    await load(models.centre((None, None), 1), batching=Batching(8, pad={"x": 0}, tolerance=100))


@pytest.mark.parametrize("size", [0, True, "8"])
def test_the_size_is_checked(size):
    with pytest.raises(InputError, match="batching takes"):
        Batching(size)


def one_op(op, constants, shape, dtype="float32", **attributes):
    nodes = [onnx.node(op, ["x", *constants], ["y"], **attributes)]
    return onnx.build(
        nodes, [onnx.value("x", shape, dtype)], [onnx.value("y", None, dtype)], constants
    )


def strided(stride=20_000):
    kernel = {"kernel": np.ones((1, 1, 1), np.float32)}
    return one_op("Conv", kernel, (None, 1, None), strides=[stride])


@only("onnxruntime")
@pytest.mark.parametrize("lengths", [(5, 6), (5, 20), (30_000, 50_000)])
async def test_lengths_unlike_the_trials_keep_their_shapes(load, one_core, together, lengths):
    first_eight = one_op("Slice", {"from": [0], "to": [8], "axis": [2]}, (None, 1, None))
    inputs = [{"x": random_rows(1, 1, length)} for length in lengths]
    for content in (first_eight, strided()):
        model = await load(content, one_core, batching=Batching(8, pad={"x": 0}))
        for x, request in zip(inputs, await together(model, inputs), strict=True):
            assert_same(await request.result(), stock.run(content, x), 1e-4)


@only("onnxruntime")
async def test_padding_that_has_failed_is_not_tried_again(load, one_core, together):
    model = await load(strided(), one_core, batching=Batching(8, pad={"x": 0}))
    inputs, runs = [random_rows(1, 1, length) for length in (30_000, 50_000) * 2], [0]
    for _ in range(2):
        for request in await together(model, inputs):
            await request.result()
        runs.append(model.statistics().runs - sum(runs))
    assert runs[1] == 1 + 4 > runs[2]


@only("onnxruntime")
async def test_an_example_may_have_an_empty_input(load):
    past, x, y = (onnx.value(name, (None, None)) for name in ("past", "x", "y"))
    content = onnx.build([onnx.node("Concat", ["past", "x"], ["y"], axis=1)], [past, x], [y])
    example = {"past": np.zeros((1, 0)), "x": [[1.0, 2.0]]}
    model = await load(content, batching=Batching(8, example=example))
    assert (await model.run(example)).array.tolist() == [[1, 2]]


@only("onnxruntime")
async def test_an_example_of_one_value_hides_no_mixing(load):
    content = one_op("CumSum", {"axis": np.int64(0)}, (None, 4), "int32")
    with pytest.raises(LoadError, match="depends on other rows"):
        await load(content, batching=Batching(8, example=np.zeros((1, 4), np.int32)))


@only("onnxruntime")
async def test_small_outputs_hide_no_mixing(load):
    nodes = [onnx.node("CumSum", ["x", "axis"], ["sum"]), onnx.node("Mul", ["sum", "tiny"], ["y"])]
    x, y = (onnx.value(name, (None, 4)) for name in "xy")
    with pytest.raises(LoadError, match="depends on other rows"):
        await load(onnx.build(nodes, [x], [y], {"axis": 0, "tiny": np.float32(1e-12)}), batching=8)


@only("onnxruntime")
async def test_an_output_that_is_a_sequence_of_rows(load, one_core, together):
    nodes = [onnx.node("SplitToSequence", ["x"], ["y"], keepdims=0)]
    rows = onnx.helper.make_tensor_sequence_value_info("y", 1, (2,))
    model = await load(
        onnx.build(nodes, [onnx.value("x", (None, 2))], [rows]), one_core, batching=4
    )
    requests = await together(model, [[[1, 2]], [[3, 4]]])
    assert [(await request.result()).array[0].tolist() for request in requests] == [[1, 2], [3, 4]]


def graph(nodes, inputs, **constants):
    nodes = [onnx.node(op, *map(str.split, names), **options) for op, *names, options in nodes]
    return onnx.build(nodes, inputs, [onnx.value("y", None)], constants)


@only("onnxruntime")
async def test_a_stride_hides_no_padding(load):
    nodes = [
        ("Conv", "x kernel", "frames", {"strides": [160]}),
        ("ReduceMean", "frames time", "y", {}),
    ]
    kernel, x = np.ones((1, 1, 1), np.float32), onnx.value("x", (None, 1, None))
    for content in (graph(nodes, [x], kernel=kernel, time=[2]), strided(160)):
        with pytest.raises(LoadError, match="padd"):
            await load(content, batching=Batching(8, pad={"x": 0}))


@only("onnxruntime")
@pytest.mark.parametrize("dtype", ["float32", "int16"])
async def test_a_floor_far_below_the_loudest_row_is_noticed(load, dtype):
    nodes = [
        ("Cast", "x", "sample", {"to": 1}),
        ("Abs", "sample", "size", {}),
        ("Log", "size", "level", {}),
        ("ReduceMax", "level", "loudest", {}),
        ("Sub", "loudest range", "floor", {}),
        ("Max", "level floor", "y", {}),
    ]
    content = graph(nodes, [onnx.value("x", (None, 1), dtype)], range=np.float32(14))
    with pytest.raises(LoadError, match="depends on other rows"):
        await load(content, batching=Batching(8, example=np.full((1, 1), 9, dtype)))


@only("onnxruntime")
async def test_a_mean_by_a_stated_length_is_batched(check):
    nodes = [
        ("Shape", "x", "longest", {"start": 1}),
        ("Min", "lengths longest", "within", {}),
        ("Cast", "within", "count", {"to": 1}),
        ("ReduceSum", "x time", "sum", {"keepdims": 0}),
        ("Div", "sum count", "y", {}),
    ]
    values = [onnx.value("x", (None, None)), onnx.value("lengths", (None,), "int64")]
    inputs = [{"x": random_rows(1, n), "lengths": np.int64([n])} for n in (3, 5)]
    await check(graph(nodes, values, time=[1]), Batching(8, pad={"x": 0}), inputs, runs=1)


def test_scores_by_class_may_be_rounded_otherwise_in_a_batch():
    alone, close, far = (np.array([{"cat": p}]) for p in (0.5, 0.500001, 0.6))
    trials._compare("y", alone, close, Batching(8), 0)
    with pytest.raises(LoadError, match=r"by 0\.1"):
        trials._compare("y", alone, far, Batching(8), 0)
