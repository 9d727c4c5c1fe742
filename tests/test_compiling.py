"""Shapes, element types, weights, custom ops and options."""

import ctypes
import gc
import os
import weakref

import ml_dtypes
import numpy as np
import pytest
from flatbuffers import flexbuffers

from asyncedge import InferenceError, InputError, LoadError, Preference, TensorBuffer, scheduling
from asyncedge._backends.tflite import capi
from asyncedge._backends.tflite.flatbuffer import Scalar
from asyncedge._monitor import monitor

from . import stock
from .fakes import tag
from .helpers import assert_same, eventually, only, stoppable_runtimes, tflite_runtimes
from .models import models_for, random_kernels, random_rows, random_weights, tflite


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        *[("int2", 4), ("int4", 8), ("uint4", 8), ("bool", 15), ("uint8", 15), ("bfloat16", 30)],
        *[
            ("float16", 30),
            ("uint32", 60),
            ("uint64", 120),
            ("complex64", 120),
            ("complex128", 240),
        ],
    ],
)
async def test_buffers_of_every_element_type(dtype, size):
    values = (np.arange(15).reshape(3, 5) % 2).astype(dtype)
    buffer = TensorBuffer.from_array(values)
    assert (buffer.shape, buffer.dtype, buffer.num_elements) == ((3, 5), values.dtype, 15)
    async with buffer.lock_for_read(dtype) as view:
        assert buffer.size_bytes == view.nbytes == size
    np.testing.assert_array_equal(np.asarray(buffer), values)


async def test_packed_elements_go_lowest_first():
    async with TensorBuffer.from_array(
        np.array([1, -2, 7], ml_dtypes.int4)
    ).lock_for_read() as view:
        assert view.tolist() == [0xE1, 0x07]


async def test_dlpack_and_numpy_interchange():
    buffer = TensorBuffer.from_array([1.0, 2.0])
    copy = np.from_dlpack(buffer)
    async with buffer.lock_for_write() as view:
        np.from_dlpack(view)[0] = 5
        with pytest.raises(InputError, match="being written"):
            np.asarray(buffer)
    assert (copy.tolist(), np.asarray(buffer).tolist()) == ([1, 2], [5, 2])


def cast(runtime, models, source, target):
    if runtime == "onnxruntime":
        to = models.helper.np_dtype_to_tensor_dtype(np.dtype(target))
        x, y = models.value("x", (5,), source), models.value("y", (5,), target)
        return models.build([models.node("Cast", ["x"], ["y"], to=to)], [x], [y])
    g = models.Builder().graph()
    return g.finish(g.op("CAST", [g.input("x", (5,), source)], (5,), target, name="y")).build()


@stoppable_runtimes
@pytest.mark.parametrize("dtype", ["bfloat16", "int4"])
async def test_types_that_numpy_lacks_go_in_and_out(load, runtime, models, dtype):
    values = [-8, -1, 0, 3, 7]
    widen = await load(cast(runtime, models, dtype, "float32"))
    narrow = await load(cast(runtime, models, "float32", dtype))
    assert (await widen.run(values)).array.tolist() == values
    assert_same(await narrow.run(values), {"y": np.array(values, dtype)})
    out = narrow.create_output_buffers()
    await narrow.run(values, out=out)
    assert (await widen.run(out["y"])).array.tolist() == values
    with pytest.raises(InputError, match="overflows"):
        await widen.run([8 if dtype == "int4" else 1e300] * 5)


@tflite_runtimes
@pytest.mark.parametrize("dtype", ["complex64", "complex128", "uint64", "uint16"])
async def test_rarer_types(engine, runtime, dtype):
    x = np.array([1, 2], dtype)
    model = await engine.load(
        tflite.identity((2,), dtype), runtime=runtime.replace("litert", "") or None
    )
    assert_same(await model.run(x), {"y": x})


@only("onnxruntime")
async def test_a_constant_output(load, models):
    outputs = [models.value("x", (1,)), models.value("c", (2,))]
    model = await load(models.build([], outputs[:1], outputs, {"c": np.float32([7, 8])}))
    (await model.run([1]))["c"][:] = 0
    out = model.create_output_buffers()
    await model.run([3], out=out)
    assert {name: np.asarray(b).tolist() for name, b in out.items()} == {"x": [3], "c": [7, 8]}


@tflite_runtimes
async def test_shapes_and_requirements_without_a_run(load, runtime):
    model = await load(tflite.dense(random_weights(16, 8)))
    assert model.input_shapes() == {"x": (1, 16)}
    assert await model.output_shapes({"x": (5, 16)}) == {"y": (5, 8)}
    assert model.statistics().runs == 0
    await model.run(random_rows(3, 16))
    assert (model.input_shapes(), await model.output_shapes()) == ({"x": (3, 16)}, {"y": (3, 8)})
    needs = await model.buffer_requirements()
    assert (needs.inputs["x"].size_bytes, needs.outputs["y"].size_bytes) == (192, 96)
    assert needs.inputs["x"].memory_kinds == ("host",)
    assert needs.inputs["x"].alignment == (64 if runtime == "litert" else 4)
    with pytest.raises(InputError, match="expects shape"):
        await model.output_shapes({"x": (5, 15)})


async def test_only_a_run_tells_some_shapes(load, models):
    model = await load(models.nonzero())
    assert await model.output_shapes({"x": (9,)}) == {"y": (None, 1)}
    assert (await model.buffer_requirements()).outputs["y"].size_bytes is None


@only("onnxruntime")
async def test_named_axes_tell_onnx_shapes(load, models):
    model = await load(models.identity(("rows", 2)))
    assert await model.output_shapes({"x": (7, 2)}) == {"y": (7, 2)}


@tflite_runtimes
async def test_a_fixed_axis_is_resized_only_on_request(load):
    kernels, x = random_kernels(3, 4), random_rows(1, 6, 6, 3)
    content, expected = (
        tflite.convolutions(kernels, 8),
        stock.run(tflite.convolutions(kernels, 6), {"x": x}),
    )
    with pytest.raises(InputError):
        await (await load(content)).run(x)
    for shape, output in [((1, 6, 6, 3), (1, 6, 6, 4)), ((1, None, None, 3), (None,) * 4)]:
        model = await load(content, shapes={"x": shape})
        assert (model.inputs["x"].shape, model.outputs["y"].shape) == (shape, output)
        assert_same(await model.run(x), expected)
    for shapes in ({"x": (1, 6, 6, 5)}, {"x": (6, 6)}, {"x": (1, -1, 6, 3)}, {"z": (1,)}):
        with pytest.raises(LoadError):
            await load(content, shapes=shapes)
    with pytest.raises(LoadError, match="cannot take"):
        await load(content, shapes={"x": (None, None, None, 5)})


@tflite_runtimes
@pytest.mark.parametrize("shape", [(None,), (1, None), (None, None)])
async def test_a_model_that_cannot_be_allocated_at_the_files_lengths(load, shape):
    for frame, options in [(160, {}), (441, {"shapes": {"x": (1, 882)[-len(shape) :]}})]:
        content, x = tflite.reshape(shape, [-1, frame]), random_rows(1, 2 * frame)
        model = await load(content, **options)
        result = await model.run(x.reshape(x.shape[-len(shape) :]))
        assert_same(result, {"y": x.reshape(2, frame)})
    with pytest.raises(LoadError, match="give one with `shapes`"):
        await load(content)


@tflite_runtimes
async def test_an_axis_may_be_freed_that_cannot_be_of_length_one(load):
    g = tflite.Builder().graph()
    x = g.input("x", (None,))
    g.tensors[x][0] = tflite.Numbers([6])
    y = g.op("RESHAPE", [x, g.constant([-1, 3], "int32")], (None, 3), name="y")
    model = await load(g.finish(y).build(), shapes={"x": (None,)})
    assert (await model.run(np.ones(9))).array.shape == (3, 3)


async def test_shapes_follow_from_a_bound_input(load, models):
    model = await load(models.subtract((None, 4)), weights={"a": np.ones((5, 4))})
    assert (await model.buffer_requirements()).inputs["a"].size_bytes == 80
    for shapes in ({"b": 4}, {"b": None}, [(1, 4)]):
        with pytest.raises(InputError):
            await model.output_shapes(shapes)


@only("onnxruntime")
async def test_onnx_cannot_resize_a_fixed_axis(load, models):
    with pytest.raises(LoadError, match="cannot resize a fixed axis"):
        await load(models.identity((2,)), shapes={"x": (3,)})


async def test_an_input_bound_to_weights(load, models):
    model = await load(models.subtract((2,)), weights={"a": [10.0, 20.0]})
    assert list(model.inputs) == ["b"]
    assert (await model.run([1, 2])).array.tolist() == [9, 18]
    kept = weakref.ref(model._identity.recipe.settings.weights["a"])
    await model.aclose()
    await eventually(lambda: gc.collect() is not None and kept() is None)
    for weights, words in [({"c": [0.0]}, r"names \['c'\]"), ({"a": [0.0]}, "shape")]:
        with pytest.raises(LoadError, match=words):
            await load(models.subtract((2,)), weights=weights)


def save_onnx_apart(content, folder):
    import onnx

    model = onnx.load_from_string(content)
    onnx.save(model, folder / "model", save_as_external_data=True, location="side.bin")
    return folder / "model"


def save_with_side_file(runtime, folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "side.bin").unlink(missing_ok=True)
    if runtime == "onnxruntime":
        return save_onnx_apart(models_for(runtime).dense([weights]), folder)
    g = tflite.Builder().graph()
    matrix = g.tensor(weights.T.shape, extra={10: Scalar(7)})
    operands = [g.input("x", (1, len(weights))), matrix, -1]
    g.finish(g.op("FULLY_CONNECTED", operands, (1, weights.shape[1]), options=tflite.RELU))
    place = {0: Scalar(7), 2: Scalar(64, "Uint64"), 3: Scalar(weights.nbytes, "Uint64")}
    g.builder.extra = {8: [{0: "side.bin"}], 9: [place]}
    (folder / "side.bin").write_bytes(bytes(64) + weights.T.tobytes())
    (folder / "model").write_bytes(g.builder.build())
    return folder / "model"


async def test_a_side_file_of_weights(load, runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = random_rows(1, 32)
    for seed in (0, 1):  # Only the side file differs.
        (weights,) = random_weights(32, 32, seed=seed)
        path = save_with_side_file(runtime, tmp_path / "elsewhere", weights)
        model = await load(path.relative_to(tmp_path))
        np.testing.assert_allclose((await model.run(x)).array, (x @ weights).clip(0), atol=1e-5)
    with pytest.raises(LoadError, match=r"side\.bin.*by its path"):
        await load(path.read_bytes())
    os.truncate(path.with_name("side.bin"), 100)
    with pytest.raises(LoadError):
        await load(path)
    path.with_name("side.bin").unlink()
    with pytest.raises(LoadError, match=r"side\.bin.*missing"):
        await load(path)


@only("onnxruntime")
async def test_onnx_files_may_be_links_as_in_a_hub_cache(load, runtime, tmp_path):
    save_with_side_file(runtime, tmp_path / "blobs", np.eye(32, dtype=np.float32))
    (tmp_path / "snapshot").mkdir()
    for name in ("model", "side.bin"):
        blob = (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / name.encode().hex())
        (tmp_path / "snapshot" / name).symlink_to(blob)
    assert (await (await load(tmp_path / "snapshot/model")).run(np.ones((1, 32)))).array.all()


@only("onnxruntime")
async def test_initializers_may_be_replaced(load, models, runtime, tmp_path):
    (old,), new = random_weights(32, 32), 2 * np.eye(32, dtype=np.float32)
    outside = save_with_side_file(runtime, tmp_path, old).read_bytes()
    for content in (models.dense([old]), outside):
        assert (
            (await (await load(content, weights={"w0": new})).run(np.ones((1, 32)))).array == 2
        ).all()


@only("onnxruntime")
async def test_a_replaced_initializer_is_checked_and_reaches_the_optimizers(load, models):
    (old,), (new,) = (random_kernels(16, 16, seed=seed) for seed in (0, 1))
    content, x = models.convolutions([old], side=8), {"x": random_rows(1, 16, 8, 8)}
    replaced = models.convolutions([new], side=8)
    for dtype in ("float32", "float64", ">f4"):
        model = await load(content, weights={"w0": new.astype(dtype)})
        assert_same(await model.run(x), stock.run(replaced, x), 1e-4)
    for wrong, words in [(new[:1], "shape"), (new.astype(str), "float32")]:
        with pytest.raises(LoadError, match=words):
            await load(content, weights={"w0": wrong})


@only("onnxruntime")
async def test_with_no_cache_a_side_file_may_still_change(load, runtime, make_engine, tmp_path):
    path = save_onnx_apart(models_for(runtime).lookup(np.ones((4096, 32), np.float32)), tmp_path)
    model = await load(path, make_engine(cache_dir=path / "impossible"))
    path.with_name("side.bin").write_bytes(bytes(4096 * 32 * 4))
    assert (await model.run([[4000]])).array.all()


@only("onnxruntime")
async def test_a_model_with_a_side_file_is_read_only_once(load, runtime, make_engine, tmp_path):
    path = save_with_side_file(runtime, tmp_path, np.eye(32, dtype=np.float32))
    model = await load(path, make_engine(cache_dir=path), idle_timeout=0.01)
    path.write_bytes(b"")
    os.utime(path.with_name("side.bin"), (0, 0))
    await eventually(lambda: model.statistics().health == "unloaded")
    assert (await model.run(np.ones((1, 32)))).array.all()


@only("onnxruntime")
async def test_a_side_file_of_a_sparse_initializer(load, tmp_path):
    import onnx

    model = onnx.load_from_string(models_for("onnxruntime").subtract((2,)))
    del model.graph.input[0]
    values = onnx.numpy_helper.from_array(np.float32([0]), "a")
    onnx.external_data_helper.set_external_data(values, "side.bin")
    values.ClearField("raw_data")
    indices = onnx.numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2]))
    (tmp_path / "model").write_bytes(model.SerializeToString())
    for value in (3, 7):
        (tmp_path / "side.bin").write_bytes(np.float32(value).tobytes())
        assert (await (await load(tmp_path / "model")).run([0, 0])).array.tolist() == [0, value]


def two_custom_ops():
    g = tflite.Builder().graph()
    x = g.input("x", (None,))
    for factor in (2, 5):
        x = g.op("Scale", [x], (None,))
        g.operators[-1][5] = bytes(flexbuffers.Dumps({"factor": factor}))
    return g.finish(x).build()


@only("litert")
@pytest.mark.thread_only
async def test_a_python_kernel(load):
    def scale(x, factor):
        if x[0] < 0:
            raise ArithmeticError("a negative")
        if x[0] == 0:
            model.errors.add("a zero")
        return x * factor

    model = await load(two_custom_ops(), custom_ops={"Scale": scale})
    with pytest.raises(InferenceError, match=r"Scale.*a negative"):
        await model.run([-1])
    assert (await model.run([0, 1, 2])).array.tolist() == [0, 10, 20]
    assert [message[-6:] for message in model.errors.read()] == ["tive')", "a zero", "a zero"]
    model.errors.clear()
    assert model.errors.read() == []


@only("litert")
async def test_a_kernel_that_changes_shape_says_so(load):
    def repeat(x, factor):
        return x.repeat(factor)

    with pytest.raises(InferenceError, match=r"shape \(2,\) for \(1,\)"):
        await (await load(two_custom_ops(), custom_ops={"Scale": repeat})).run([1])
    repeat.output_shapes = lambda shape, factor: [(shape[0] * factor,)]
    model = await load(two_custom_ops(), custom_ops={"Scale": repeat})
    assert (await model.run([3, 4])).array.tolist() == [3] * 10 + [4] * 10


@pytest.mark.corpus
async def test_the_sinh_model_runs_with_its_kernel(engine, corpus):
    model = await engine.load(
        corpus / "models/odd_custom_sinh.tflite", custom_ops={"Sinh": np.sinh}
    )
    assert (await model.run([1])).array == np.sinh(np.float32(1))


@only("onnxruntime")
async def test_a_library_of_custom_ops(load, models):
    get_library_path = pytest.importorskip("onnxruntime_extensions").get_library_path
    nodes = [models.node("StringUpper", ["x"], ["y"], domain="ai.onnx.contrib")]
    x, y = (models.value(name, (1,), object) for name in "xy")
    content = models.build(nodes, [x], [y], domains=["ai.onnx.contrib"])
    assert (await (await load(content, custom_ops=[get_library_path()])).run(["up"])).array == "UP"
    with pytest.raises(LoadError, match=r"absent\.so"):
        await load(content, custom_ops=["absent.so"])


@only("litert")
async def test_litert_options(load, models, tmp_path, make_engine):
    content, engine = models.dense(random_weights(64, 64)), make_engine(cache_dir=tmp_path)
    model = await load(content, engine, options={"cpu_options.kernel_mode": "builtin"})
    assert not list(tmp_path.glob("*/*.xnnpack"))
    x = {"x": random_rows(1, 64)}
    assert_same(await model.run(x, options={"vendor.mode": 1}), stock.run(content, x), 1e-5)
    for options in ({"kernel_mode": "builtin"}, {"cpu_options.kernel_mode": "x"}, {"a.b": "c\nd"}):
        with pytest.raises(LoadError):
            await engine.load(content, options=options)


@only("onnxruntime")
async def test_onnx_options(load, models, tmp_path):
    from onnxruntime import GraphOptimizationLevel

    content = models.convolutions(random_kernels(3, 3), 4)
    level = {"graph_optimization_level": GraphOptimizationLevel.ORT_DISABLE_ALL}
    model = await load(content, options=level | {"session.set_denormal_as_zero": False})
    assert model.placement.breakdown == [("cpu", 2)]
    x = random_rows(1, 3, 4, 4)
    with pytest.raises(InferenceError, match="arena"):
        await model.run(x, options={"memory.enable_memory_arena_shrinkage": "nonsense"})
    await model.run(x)
    for options in ({"no_such": 1}, {"session.long": "a" * 9000}, {1: 2}):
        with pytest.raises(LoadError, match="takes no"):
            await load(content, options=options)
    content, x = models.dense(random_weights(64, 64)), {"x": random_rows(1, 64)}
    await load(content, options={"optimized_model_filepath": str(tmp_path / "saved")})
    assert_same(stock.run((tmp_path / "saved").read_bytes(), x), stock.run(content, x))


@only("tflite")
async def test_what_the_interpreter_cannot_do_is_an_error(load, models):
    for options in ({"options": {"a.b": 1}}, {"custom_ops": {"Op": abs}}):
        with pytest.raises(LoadError, match="Interpreter takes no"):
            await load(models.identity(()), **options)
    model = await load(models.identity(()))
    with pytest.raises(InputError, match="no options"):
        await model.run(1, options={"a.b": 1})
    with pytest.raises(InputError, match="annotations"):
        model.annotations()


@only("litert")
@pytest.mark.thread_only
async def test_dispatch_annotations_reach_the_runtime(load, models, one_core):
    model = await load(models.identity(()), one_core)

    async def natively(key):
        await model.run(1)
        (instance,) = model._actor.replicas.program.instances
        arguments = (instance.compiled, ctypes.c_size_t(0), key)
        return capi.library().get("CompiledModelGetDispatchAnnotation", ctypes.c_char_p, *arguments)

    model.annotations()["mode"] = "burst"
    assert await natively(b"mode") == b"burst"
    del model.annotations()["mode"]
    assert await natively(b"mode") is None


@stoppable_runtimes
@pytest.mark.parametrize("preference", list(Preference))
async def test_only_the_fast_single_answer_takes_several_cores(load, models, preference):
    model = await load(models.convolutions(random_kernels(64, 64, 64), 96), preference=preference)
    for _ in range(8):
        await model.run(random_rows(*model.inputs["x"].shape))
    await eventually(lambda: not model._actor.replicas._being_made)
    with monitor:  # The thread that made it may still be putting it away.
        widths = {kind.threads for kind, idle in model._actor.replicas.idle.items() if idle}
    assert widths == ({1, 2} if preference == Preference.FAST_SINGLE_ANSWER else {1})


async def test_low_power_keeps_shares_and_lent_priorities(load_fake, engine):
    (model, fake), (reader, _) = (
        await load_fake(engine, preference="low_power"),
        await load_fake(engine),
    )
    await fake.hold(model, 0, priority=0)
    buffer = TensorBuffer.allocate((1, 1), "float32")
    with scheduling(group="busy"):
        requests = [model.submit(tag(1)) for _ in range(10)]
    requests += [model.submit(tag(2)), model.submit(tag(9), priority=900, out={"y": buffer})]
    reader.submit(buffer, priority=0)
    fake.release()
    await eventually(lambda: all(request.done() for request in requests))
    assert fake.started[:4] == [0, 9, 1, 2]


async def test_low_power_runs_one_at_a_time_in_order_of_urgency(load_fake, engine):
    model, fake = await load_fake(engine, preference="low_power")
    await fake.hold(model, 0, priority=100)
    requests = [model.submit(tag(n), priority=100 * n) for n in (3, 9, 1, 2)]
    requests.pop(1).cancel()
    assert model.statistics().queued == 3
    fake.release()
    await eventually(lambda: all(request.done() for request in requests))
    assert (fake.started, fake.most_active) == ([0, 1, 2, 3], 1)


async def test_low_power_lets_a_request_through_that_is_lent_urgency(load_fake, engine):
    model, fake = await load_fake(engine, preference="low_power")
    reader, _ = await load_fake(engine)
    await fake.hold(model, 0)
    model.submit(tag(1), out={"y": (buffer := TensorBuffer.allocate((1, 1), "float32"))})
    assert (await reader.run(buffer, priority=0, timeout=60)).array == 1
