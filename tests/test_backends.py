"""Every back end gives what its stock runtime gives."""

import anyio
import numpy as np
import pytest

import asyncedge
from asyncedge import InferenceError, InputError, TensorSpec
from asyncedge._backends.tflite import patch, ports

from . import stock
from .helpers import assert_same, both_loops, eventually, only, tflite_runtimes
from .models import onnx, random_kernels, random_rows, random_weights, tflite


async def test_shapes_change_on_demand(load, models):
    content = models.dense(random_weights(64, 128, 32))
    model = await load(content)
    assert model.inputs == {"x": TensorSpec("x", np.dtype("float32"), (None, 64))}
    assert model.outputs["y"].shape == (None, 32)
    for rows in (1, 3, 3, 500, 1, 200, 200):
        x = random_rows(rows, 64, seed=rows)
        assert_same(await model.run(x), stock.run(content, {"x": x}), 1e-5)


@only("litert")
@pytest.mark.thread_only
async def test_reallocates_only_when_a_shape_changes(load, models, one_core, monkeypatch):
    model = await load(models.identity((None, 2)), one_core)
    resizes, resize = [], ports.Ports.resize
    monkeypatch.setattr(ports.Ports, "resize", lambda *a: resizes.append(a[1]) or resize(*a))
    for rows in (2, 2, 2, 5, 5):
        await model.run(np.zeros((rows, 2), np.float32))
    assert resizes == [[(2, 2)], [(5, 2)]]


async def test_convolutions(load, models):
    content = models.convolutions(random_kernels(8, 32, 32, 32, 8), side=64)
    model = await load(content)
    x = random_rows(*model.inputs["x"].shape)
    for _ in range(5):  # Enough for a lone caller to be given every core.
        assert_same(await model.run(x), stock.run(content, {"x": x}), 1e-4)
        await eventually(lambda: not model._actor.replicas._being_made)


@pytest.mark.parametrize(
    "dtype",
    ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "float16", "float32", "float64"],
)
@pytest.mark.parametrize("shape", [(), (3, 2), (300, 100)])
async def test_element_types(load, models, dtype, shape):
    x = np.asarray(np.random.default_rng(0).integers(0, 100, shape)).astype(dtype)
    assert_same(await (await load(models.identity(shape, dtype))).run(x), {"y": x})


@both_loops
async def test_fifty_tasks_keep_their_own_outputs(load, models):
    content = models.dense(random_weights(64, 256, 128))
    model = await load(content)
    inputs = [random_rows(1 + 40 * (task % 2), 64, seed=task) for task in range(50)]
    kept = {}

    async def send(task):
        kept[task] = [await model.run(inputs[task]) for _ in range(3)]

    async with anyio.create_task_group() as tasks:
        for task in range(50):
            tasks.start_soon(send, task)
    for task, x in enumerate(inputs):
        for result in kept[task]:
            assert_same(result, stock.run(content, {"x": x}), 1e-5)


async def test_control_flow(load, models):
    model = await load(models.count_to())
    assert [(await model.run(n)).array for n in (0, 7, 1000)] == [0, 7, 1000]


async def test_output_shape_that_depends_on_values(load, models):
    model = await load(models.nonzero())
    for x in ([0, 1, 0, 2], [0, 0, 0, 0], [1] * 9000, [3]):
        x = np.array(x, np.float32)
        assert_same(await model.run(x), {"y": np.argwhere(x)})


@only("litert")
@pytest.mark.thread_only
async def test_outputs_that_outgrow_their_room(load, models, monkeypatch):
    monkeypatch.setattr(ports, "_FIRST_CAPACITY", 64)
    x = np.ones(5000, np.float32)
    assert_same(await (await load(models.nonzero())).run(x), {"y": np.argwhere(x)})
    strings = await load(models.identity((1,), object))
    assert (await strings.run(["long " * 500])).array[0] == b"long " * 500


@tflite_runtimes
async def test_outputs_that_the_c_api_alone_leaves_unwritten(load):
    g = tflite.Builder().graph()
    x = g.input("x", (4,))
    double = g.op("ADD", [x, x], (4,))
    first = g.op("WHERE", [x], (None, 1), "int64")
    second = g.op("WHERE", [g.op("SUB", [x, g.constant([2.0])], (4,))], (None, 1), "int64")
    outputs = {
        "same": x,
        "double": double,
        "again": double,
        "first": first,
        "second": second,
        "constant": g.constant([7.0, 8.0]),
        "shape": g.op("SHAPE", [x], (1,), "int32", options=tflite.INT32),
    }
    g.sign("main", {"x": x}, outputs)
    content = g.finish(*outputs.values()).build()
    model = await load(content)
    for values in ([0, 2, 2, 5], [1, 1, 0, 0], [2, 2, 2, 3]):
        inputs = {"x": np.array(values, np.float32)}
        assert_same(await model.run(inputs), stock.run(content, inputs))


@pytest.mark.parametrize("texts", [["a", "", "é\n😀", "nul\0"], "alone", ""])
async def test_strings(load, models, runtime, texts):
    given = np.array(texts, object)
    model = await load(models.identity(given.shape, object))
    encoded = np.vectorize(str.encode, [object])(given)
    for x in (texts, encoded):
        assert_same(await model.run(x), {"y": given if runtime == "onnxruntime" else encoded})


@tflite_runtimes
async def test_names_bind_whatever_the_tensor_order(load):
    g = tflite.Builder().graph()
    b, a = g.input("serving_b:0", (1,)), g.input("serving_a:0", (1,))
    total, difference = g.op("ADD", [a, b], (1,)), g.op("SUB", [a, b], (1,))
    g.sign("main", {"a": a, "b": b}, {"difference": difference, "total": total})
    model = await load(g.finish(total, difference).build())
    assert dict(await model.run({"b": [1], "a": [5]})) == {"difference": 4, "total": 6}
    with pytest.raises(InputError, match=r"unknown input 'c'.*\['a', 'b'\]"):
        await model.run({"a": [1], "c": [1]})


@tflite_runtimes
async def test_nameless_tensors(load):
    g = tflite.Builder().graph()
    a, b = g.input("", (None,)), g.input("", (None, 1))
    outputs = g.op("NEG", [a], (None,), name=""), g.op("ABS", [b], (None, 1), name="")
    model = await load(g.finish(*outputs).build())
    result = await model.run({"input_0": [1, 2, 3], "input_1": [[-4], [-5]]})
    assert {name: array.tolist() for name, array in result.items()} == {
        "output_0": [-1, -2, -3],
        "output_1": [[4], [5]],
    }


@tflite_runtimes
async def test_several_signatures(load):
    builder = tflite.Builder()
    for key, op in ("negate", "NEG"), ("square", "SQUARE"):
        g = builder.graph()
        x = g.input("x", (None,))
        y = g.op(op, [x], (None,))
        g.sign(key, {"x": x}, {"y": y})
        g.finish(y)
    model = await load(builder.build())
    assert list(model.signatures) == ["negate", "square"]
    assert (await model.run([3, 4], signature="negate")).array.tolist() == [-3, -4]
    assert (await model.run([3], signature=1)).array.tolist() == [9]
    for signature in (None, "cube", 2):
        with pytest.raises(InputError, match=r"\['negate', 'square'\]"):
            await model.run([3], signature=signature)


@tflite_runtimes
async def test_weights_stored_after_the_flatbuffer(load):
    weights, x = random_weights(16, 32, 8), random_rows(2, 16)
    model = await load(tflite.dense(weights, weights_outside=True))
    assert_same(await model.run(x), stock.run(tflite.dense(weights), {"x": x}))


@only("tflite")
async def test_lstm_goes_to_the_interpreter_and_forgets_between_runs(engine, runtime):
    model = await engine.load(tflite.lstm())
    assert model.runtime == runtime
    x = random_rows(1, 3, 4)
    for _ in range(3):
        assert_same(await model.run(x), stock.run(tflite.lstm(), {"x": x}))


@tflite_runtimes
async def test_resource_variables_are_forgotten_between_runs(load):
    model = await load(tflite.running_total())
    assert [(await model.run([2])).array[0] for _ in range(3)] == [2, 2, 2]


async def test_a_failure_carries_the_runtimes_words_and_spares_the_next_run(load, models):
    table = random_rows(5, 2)
    model = await load(models.lookup(table))
    for _ in range(3):
        with pytest.raises(InferenceError, match=r"out of (data )?bounds"):
            await model.run([[0, 5]])
        assert_same(await model.run([[4, 0]]), {"y": table[[[4, 0]], :]})
    assert (model.statistics().failed, model.statistics().completed) == (3, 3)


async def test_a_failed_resize_spares_the_next_run(load, models):
    model = await load(models.subtract((None,)))
    for _ in range(2):
        with pytest.raises(InferenceError):
            await model.run({"a": [1, 2], "b": [1, 2, 3]})
        assert (await model.run({"a": [5, 7], "b": [1, 2]})).array.tolist() == [4, 5]


@only("litert")
async def test_messages_number_ops_as_the_file_does(load):
    g = tflite.Builder().graph()
    x = g.input("x", (None, 64))
    for _ in range(5):
        x = g.op("TANH", [x], (None, 64))
    y = g.op("GATHER", [x, g.input("row", (1,), "int32")], (1, 64), name="y")
    model = await load(g.finish(y).build())
    with pytest.raises(InferenceError, match=r"Node number 5 \(GATHER\)"):
        await model.run({"x": np.zeros((1, 64)), "row": [9]})


@only("onnxruntime")
async def test_inputs_of_any_rank_and_outputs_that_are_sequences(load, models):
    anything = await load(models.identity(None))
    assert anything.inputs["x"].shape is None
    assert (await anything.run([[1, 2]])).array.tolist() == [[1, 2]]

    parts = models.helper.make_tensor_sequence_value_info("y", 1, None)
    nodes = [models.node("SplitToSequence", ["x"], ["y"])]
    split = await load(models.build(nodes, [models.value("x", (2,))], [parts]))
    assert [part.tolist() for part in (await split.run([1, 2])).array] == [[1], [2]]


async def test_a_result_is_a_mapping(load, models):
    result = await (await load(models.accumulate(1))).run({"x": [[1]], "state": [[2]]})
    assert isinstance(result, asyncedge.Result)
    assert dict(result) == {"y": 9, "next_state": 3}
    assert "z" not in result
    with pytest.raises(InputError, match="next_state"):
        _ = result.array


def top_two(g, x):
    outputs = [g.tensor((2,)), g.tensor((2,), "int32")]
    g.add("TOPK_V2", [x, g.constant(2, "int32")], outputs)
    return outputs[0]


def all_but_the_first(g, x):
    operands = [g.op("CAST", [x], (None,), "int64"), *(g.constant([n], "int32") for n in (1, -1))]
    return g.op("SLICE", operands, (None,), "int64")


def positions(g, x):
    return g.op("WHERE", [g.op("LESS", [g.constant(-9), x], (None,), "bool")], (None, 1), "int64")


def one_segment(g, x):
    pair = g.op("GATHER", [x, g.constant([0, 1], "int32")], (2,))
    return g.op("SEGMENT_SUM", [pair, g.constant([0, 0], "int32")], (1,))


@tflite_runtimes
@pytest.mark.parametrize("dynamic_op", [top_two, all_but_the_first, positions, one_segment])
async def test_outputs_after_an_op_that_is_prepared_only_in_the_run(load, one_core, dynamic_op):
    g = tflite.Builder().graph()
    x = g.input("x", (None,))
    content = g.finish(dynamic_op(g, x), g.op("NEG", [x], (None,))).build()
    model = await load(content, one_core)
    for length in (5, 5, 9, 3, 6000, 4):
        inputs = {"x": random_rows(length, seed=length)}
        assert_same(await model.run(inputs), stock.run(content, inputs))


@tflite_runtimes
async def test_outputs_after_a_string(load, one_core):
    g = tflite.Builder().graph()
    words, x = g.input("words", (2,), "object"), g.input("x", (None,))
    first = g.op("GATHER", [words, g.constant([0], "int32")], (1,), "object")
    model = await load(g.finish(first, g.op("NEG", [x], (None,), name="y")).build(), one_core)
    for length in (5, 9, 3):
        result = await model.run({"words": ["a", "b"], "x": np.ones(length)})
        assert result["y"].tolist() == [-1] * length


async def test_a_message_says_nothing_of_earlier_failures(load, models, one_core):
    model, messages = await load(models.lookup(random_rows(6, 2)), one_core), set()
    for _ in range(200):
        with pytest.raises(InferenceError) as caught:
            await model.run([[6]])
        messages.add(str(caught.value))
    assert len(messages) == 1


@only("onnxruntime")
async def test_a_large_output_whose_shape_is_an_input(load):
    inputs = [onnx.value("x", (10_000,)), onnx.value("shape", (2,), "int64")]
    nodes = [onnx.node("Reshape", ["x", "shape"], ["y"])]
    model = await load(onnx.build(nodes, inputs, [onnx.value("y", (None, None))]))
    for shape in [(10, 1000), (10, 1000), (1000, 10)]:
        assert (await model.run({"x": np.ones(10_000), "shape": shape})).array.shape == shape


@tflite_runtimes
async def test_a_failure_in_one_signature_spares_another(load, one_core):
    builder = tflite.Builder()
    for key, dtype in (("double", "float32"), ("look up", "int32")):
        g = builder.graph()
        x = g.input("x", (8192,), dtype)
        op = ("ADD", [x, x]) if key == "double" else ("GATHER", [g.constant([1], dtype), x])
        g.sign(key, {"x": x}, {"y": (y := g.op(*op, (8192,), dtype))})
        g.finish(y)
    model = await load(builder.build(), one_core)
    for _ in range(2):
        result = await model.run(np.ones(8192), signature="double")
        assert_same(result, {"y": np.full(8192, 2, np.float32)})
        with pytest.raises(InferenceError):
            await model.run(np.full(8192, 9), signature="look up")


@tflite_runtimes
async def test_weights_that_two_ops_pack_differently(load):
    g = tflite.Builder().graph()
    g.builder.buffers.append(np.arange(10, 26, dtype=np.int8).tobytes())
    weights = g.tensor((4, 4), "int8", quantization=(0.01, 0), extra={2: tflite.Scalar(1)})
    x = g.input("x", (1, 4), "int8", (0.1, 0))
    for quantization in [(0.05, -60), (0.1, 5)]:
        x = g.op("FULLY_CONNECTED", [x, weights, -1], (1, 4), "int8", quantization=quantization)
    content, inputs = g.finish(x).build(), {"x": np.int8([[10, 20, 30, 40]])}
    assert_same(await (await load(content)).run(inputs), stock.run(content, inputs))


@only("litert")
async def test_weights_that_two_ops_pack_with_other_biases(load):
    g = tflite.Builder().graph()
    x, weights, outputs = g.input("x", (1, 16)), g.constant(np.eye(16)), []
    stored = {2: g.tensors[g.constant(np.arange(16), "int8")][2]}
    for scale in (0.1, 0.5):
        packed = g.tensor((16,), "int8", quantization=(scale, 0), extra=stored)
        bias = g.op("DEQUANTIZE", [packed], (16,))
        outputs.append(g.op("FULLY_CONNECTED", [x, weights, bias], (1, 16)))
    content, inputs = g.finish(*outputs).build(), {"x": np.ones((1, 16), np.float32)}
    assert_same(await (await load(content)).run(inputs), stock.run(content, inputs))


@only("onnxruntime")
async def test_an_optional_output_that_is_absent_is_empty(load):
    kind = onnx.helper.make_tensor_type_proto(1, [1])
    y = onnx.helper.make_value_info("y", onnx.helper.make_optional_type_proto(kind))
    nodes = [onnx.node("Optional", [], ["y"], type=kind)]
    model = await load(onnx.build(nodes, [onnx.value("x", (1,))], [y]))
    assert (await model.run([1])).array.size == 0


@tflite_runtimes
async def test_a_failure_inside_a_loop_spares_the_next_run(load, one_core):
    builder = tflite.Builder()
    main, condition, body = builder.graph(), builder.graph(), builder.graph()
    state = [("n", (), "int32"), ("k", (1,), "int32"), ("x", (None,))]
    n, _, _ = (condition.input(*spec) for spec in state)
    condition.finish(condition.op("LESS", [condition.constant(0, "int32"), n], (), "bool"))
    n, k, x = (body.input(*spec) for spec in state)
    longer = body.op("CONCATENATION", [x, body.op("GATHER", [x, k], (1,))], (None,))
    body.finish(body.op("ADD", [n, body.constant(-1, "int32")], (), "int32"), k, longer)
    after = [main.tensor(*spec[1:]) for spec in state]
    main.add("WHILE", [main.input(*spec) for spec in state], after, tflite.SUBGRAPHS_1_AND_2)
    model = await load(main.finish(main.op("NEG", [after[2]], (None,))).build(), one_core)
    assert (await model.run({"n": 2, "k": [0], "x": [1, 2]})).array.tolist() == [-1, -2, -1, -1]
    with pytest.raises(InferenceError):
        await model.run({"n": 2, "k": [99], "x": [1, 2]})
    assert (await model.run({"n": 0, "k": [0], "x": [1, 2]})).array.tolist() == [-1, -2]


@tflite_runtimes
async def test_an_empty_request_to_a_branch_spares_the_next(load, one_core):
    builder, shape = tflite.Builder(), (None, 4)
    main, if_so, if_not = builder.graph(), builder.graph(), builder.graph()
    if_so.finish(if_so.op("NEG", [if_so.input("x", shape)], shape))
    if_not.finish(if_not.op("CONCATENATION", [if_not.input("x", shape)] * 2, shape))
    inputs = [main.input("is_so", (), "bool"), main.input("x", shape)]
    y = main.op("IF", inputs, shape, options=tflite.SUBGRAPHS_1_AND_2)
    model = await load(main.finish(y).build(), one_core)
    for rows in (0, 3):
        assert (await model.run({"is_so": False, "x": np.ones((rows, 4))})).array.sum() == 8 * rows


@tflite_runtimes
async def test_the_files_output_shapes_are_not_believed_after_a_resize(load):
    g = tflite.Builder().graph()
    x = g.input("x", (2, 4))
    shape = g.op("SHAPE", [x], (2,), "int32", options=tflite.INT32)
    content = g.finish(g.op("RESHAPE", [x, shape], (2, 4), name="y")).build()
    assert await (await load(content)).output_shapes() == {"y": (2, 4)}
    model = await load(content, shapes={"x": (np.int64(7), 4)})
    assert await model.output_shapes() == {"y": (None, None)}
    await model.run(np.ones((7, 4)), out={"y": asyncedge.TensorBuffer.allocate((7, 4), "float32")})


@only("litert")
@pytest.mark.thread_only
async def test_a_model_with_state_never_runs_twice_for_an_output_of_known_size(load, monkeypatch):
    monkeypatch.setattr(ports, "_FIRST_CAPACITY", 64)
    g = tflite.Builder().graph()
    x, handle = g.input("x", (100,)), g.op("VAR_HANDLE", [], (), 13, options={0: "", 1: "v"})
    g.add("ASSIGN_VARIABLE", [handle, g.constant([1.0])], [])
    content = g.finish(g.op("NEG", [x], (100,), name="y"), g.op("READ_VARIABLE", [handle], (1,)))
    assert ((await (await load(content.build())).run(np.ones(100)))["y"] == -1).all()


async def test_a_scalar_output_is_an_array(load, models):
    assert type((await (await load(models.identity(()))).run(1)).array) is np.ndarray


@only("onnxruntime")
@pytest.mark.thread_only
async def test_only_a_cost_that_follows_from_shapes_is_ever_paid_on_the_loop(load):
    x, y, shape = onnx.value("x", (2, 2)), onnx.value("y", None), onnx.value("to", (2,), "int64")
    expand = onnx.node("Expand", ["x", "to"], ["y"])
    for content, expected in [
        (onnx.build([onnx.node("Shape", ["x"], ["to"]), expand], [x], [y]), True),
        (onnx.build([expand], [x, shape], [y]), False),
        (onnx.identity((1,), "object"), False),
    ]:
        assert (await load(content))._actor.route(None).costs.may_be_brief is expected


@tflite_runtimes
async def test_a_lookup_table(load):
    builder, resource, string, int64 = tflite.Builder(), 13, 5, 4
    main, setup = builder.graph(), builder.graph()
    options = {1: tflite.Scalar(string, "Int8"), 2: tflite.Scalar(int64, "Int8")}
    filled, table = (g.op("HASHTABLE", [], (1,), resource, options=options) for g in (setup, main))
    builder.buffers.append(np.int32([2, 16, 17, 18]).tobytes() + b"ab")
    keys = setup.tensor((2,), string, extra={2: tflite.Scalar(len(builder.buffers) - 1)})
    setup.add("HASHTABLE_IMPORT", [filled, keys, setup.constant([1, 2], "int64")], [])
    main.add("CALL_ONCE", [], [], {0: tflite.Scalar(1)})
    operands = [table, main.input("x", (None,), string), main.constant(0, "int64")]
    model = await load(main.finish(main.op("HASHTABLE_FIND", operands, (None,), "int64")).build())
    for words, numbers in [("bca", [2, 0, 1]), ("a", [1]), ("bbbb", [2] * 4)]:
        assert (await model.run(list(words))).array.tolist() == numbers


@tflite_runtimes
async def test_a_quantized_mean_after_one_axis_grew_and_another_shrank(load, one_core, monkeypatch):
    monkeypatch.setattr(patch, "_barrier_positions", lambda _: [])
    g, image = tflite.Builder().graph(), (None, None, None, 32)
    x = g.input("x", image, "int8", (0.1, 0))
    x = g.op("ADD", [x, x], image, "int8", quantization=(0.2, 0))
    x = g.op("MEAN", [x, g.constant([1, 2], "int32")], (None, 32), "int8", quantization=(0.05, 0))
    content = g.finish(g.op("ADD", [x, x], (None, 32), "int8", quantization=(0.1, 0))).build()
    model = await load(content, one_core)
    for shape in [(3, 8, 8), (2, 16, 16), (3, 8, 8), (1, 40, 40), (2, 9, 9)]:
        x = np.random.default_rng(0).integers(-100, 100, (*shape, 32), np.int8)
        assert_same(await model.run(x), stock.run(content, {"x": x}))


@tflite_runtimes
async def test_tensors_of_unknown_rank(load, one_core):
    g = tflite.Builder().graph()
    two = g.constant(2.0)
    g.tensors[two][8] = tflite.Scalar(1, "Int8")
    model = await load(
        g.finish(g.op("MUL", [g.input("x", ()), two], (), name="y")).build(), one_core
    )
    assert (model.inputs["x"].shape, model.outputs["y"].shape) == (None, None)
    for shape in [(3,), (), (2, 4), ()]:
        assert_same(await model.run(np.ones(shape)), {"y": np.full(shape, 2, np.float32)})
