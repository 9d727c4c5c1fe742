"""Inputs as people bring them."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

from asyncedge import InputError, Quantization

from .helpers import assert_same, tflite_runtimes
from .models import random_rows, tflite


class WithArray:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


class WithDLPack:
    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def read_only(array):
    return np.frombuffer(b"?" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


DISGUISES = {
    "transposed": lambda x: x.transpose(0, 2, 1, 3).copy().transpose(0, 2, 1, 3),
    "channels reversed": lambda x: x[..., ::-1].copy()[..., ::-1],
    "cropped": lambda x: np.pad(x, 1)[1:-1, 1:-1, 1:-1, 1:-1],
    "fortran": np.asfortranarray,
    "read-only and unaligned": read_only,
    "big-endian": lambda x: x.astype(">f4"),
    "float64": lambda x: x.astype(np.float64),
    "lists": np.ndarray.tolist,
    "list of arrays": list,
    "__array__": WithArray,
    "dlpack": WithDLPack,
}


@pytest.mark.parametrize("side", [4, 64])
async def test_any_form_gives_the_same_result(load, models, side):
    x = random_rows(1, side, side + 1, 3)
    model = await load(models.identity(x.shape))
    for disguise in DISGUISES.values():
        assert_same(await model.run(x), {"y": x})
        assert_same(await model.run(disguise(x)), {"y": x})
        assert_same(await model.run({"x": disguise(x)}), {"y": x})


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        ("float32", 3, 3.0),
        ("float32", [1, 2], [1.0, 2.0]),
        ("float32", [np.inf, 1e-60], [np.inf, 0.0]),
        ("int64", np.array([1, 2], np.uint8), [1, 2]),
        ("int64", np.array([True, False]), [1, 0]),
        ("uint8", np.array([0, 255]), [0, 255]),
        ("bool", [0, 1], [False, True]),
    ],
)
@pytest.mark.thread_only
async def test_values_that_fit_are_converted(load, models, dtype, given, expected):
    model = await load(models.identity(np.shape(given), dtype))
    assert_same(await model.run(given), {"y": np.array(expected, dtype)})


@pytest.mark.parametrize(
    ("shape", "dtype", "given", "words"),
    [
        ((1, 4), "float32", np.zeros(4), r"\(1, 4\), got \(4,\).*missing batch axis"),
        ((4,), "float32", np.zeros((1, 4)), "a batch axis too many"),
        ((1, 3, 8, 8), "float32", np.zeros((1, 8, 8, 3)), r"NHWC for NCHW.*\(0, 3, 1, 2\)"),
        ((1, 8, 8, 3), "float32", np.zeros((3, 8, 8)), "NCHW for NHWC"),
        ((1, 4), "float32", np.zeros((2, 4)), "one row at a time"),
        ((None, 4), "float32", np.zeros((2, 5)), r"\(None, 4\), got \(2, 5\)"),
        ((2,), "float32", np.zeros(2, np.uint8), "float32, got uint8.*astype"),
        ((1, 2), "float32", [np.zeros(2, np.int16)], "float32, got int16"),
        ((2, 2), "float32", Image.new("L", (2, 2)), "got uint8"),
        ((2,), "int32", [1.5, 2.0], "int32, got float64.*round"),
        ((2,), "uint8", [1, 256], "0 to 255, but 256 overflows"),
        ((2,), "uint8", np.array([-1, 0], np.int8), "-1 overflows"),
        ((1,), "int64", [2**70], "overflows"),
        ((1,), "bool", [2], "2 overflows"),
        ((1,), "float32", [1e300], r"1e\+300 overflows"),
        ((1,), "float16", np.array([1e6], np.float32), "overflows"),
        ((1,), "float32", [1j], "complex"),
        ((1,), "float32", ["1"], "pass numbers"),
        ((), "float32", None, "pass numbers"),
        ((2, None), "float32", [[1], [1, 2]], "equal length"),
        ((1,), object, [5], "expects strings"),
    ],
)
@pytest.mark.thread_only
async def test_likely_mistakes_are_refused_before_any_run(load, models, shape, dtype, given, words):
    model = await load(models.identity(shape, dtype))
    with pytest.raises(InputError, match=f"input 'x'.*{words}"):
        await model.run(given)
    assert model.statistics().submitted == model.statistics().runs == 0


async def test_names_are_checked(load, models):
    model = await load(models.subtract((1,)))
    with pytest.raises(InputError, match=r"\['a', 'b'\]; pass a mapping"):
        await model.run([1])
    with pytest.raises(InputError, match="missing input 'b'"):
        model.submit({"a": [1]})


@pytest.mark.parametrize("options", [{"priority": 1001}, {"priority": "high"}, {"timeout": "1"}])
@pytest.mark.thread_only
async def test_options_are_checked(load, models, options):
    with pytest.raises(InputError, match=next(iter(options))):
        await (await load(models.identity(()))).run(1, **options)


@pytest.mark.parametrize("size", [4, 100_000])
async def test_changing_an_array_after_submit_changes_nothing(load, models, size):
    model = await load(models.identity((size,)))
    x = np.zeros(size, np.float32)
    requests = []
    for value in range(20):
        x[:] = value
        requests.append(model.submit(x))
    for value, request in enumerate(requests):
        assert ((await request.result()).array == value).all()


@pytest.mark.parametrize("runtime", ["litert", "onnxruntime"])
@pytest.mark.thread_only
async def test_a_plain_array_is_copied_once(load, models):
    model = await load(models.dense([np.ones((4096, 1), np.float32)]))
    x = np.asfortranarray(np.ones((500, 4096)))
    tracemalloc.start()
    try:
        await model.run(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 <= peak / (x.size * 4) < 1.2


@tflite_runtimes
async def test_float_io_rounds_and_saturates(load):
    g = tflite.Builder().graph()
    x = g.input("x", (3,), "int8", (0.5, -10))
    outputs = {"seen": g.op("CAST", [x], (3,), "int32"), "back": x}
    g.sign("main", {"x": x}, outputs)
    content = g.finish(*outputs.values()).build()

    model = await load(content, float_io=True)
    assert model.inputs["x"].quantization == Quantization(0.5, -10)
    expected = {"seen": np.int32([-10, -7, 127]), "back": np.float32([0, 1.5, 68.5])}
    assert_same(await model.run([0, 1.3, 70]), expected)
    assert_same(await model.run(np.int8([-10, -7, 127])), expected)
    with pytest.raises(InputError, match="NaN"):
        await model.run([0, np.nan, 1])
    with pytest.raises(InputError, match="float_io=True"):
        await (await load(content)).run([0, 1.3, 70])


@tflite_runtimes
async def test_float_io_notices_the_wrong_range(load):
    model = await load(tflite.identity((4,), "uint8", (1 / 128, 128)), float_io=True)
    with pytest.raises(InputError, match=r"range -1 to 0\.99"):
        await model.run([0.0, 90.0, 200.0, 255.0])
    assert (await model.run([-1.1, -1.05, 1.05, 1.1])).array.tolist() == [-1, -1, *[127 / 128] * 2]


@tflite_runtimes
async def test_float_io_per_axis(load):
    model = await load(tflite.identity((1, 2), "int8", ([0.5, 2.0], [0, 0], 1)), float_io=True)
    assert (await model.run([[1.4, 1.4]])).array.tolist() == [[1.5, 2.0]]
