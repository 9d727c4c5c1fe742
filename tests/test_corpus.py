"""Real models, against the stock runtimes and their known answers."""

import importlib.util
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from asyncedge import Batching, LoadError

from . import stock
from .helpers import assert_same, python

pytestmark = pytest.mark.corpus

CANNOT_LOAD = {
    "mobilenet_v1_025_128_edgetpu.tflite": "edgetpu-custom-op.*Edge TPU",
    "odd_flex_op.tflite": "FlexAddV2",
    "odd_custom_sinh.tflite": "Sinh",
    "micro_speech_preprocessor_signal_ops.tflite": "SignalWindow",
    "person_detect_int8.tflite": "quantized_dimension",
}
if not importlib.util.find_spec("ai_edge_litert"):  # tflite-runtime lacks this op.
    CANNOT_LOAD["selfie_segmentation.tflite"] = "Convolution2DTransposeBias"
SPECIAL_INPUTS = {
    "silero_vad.onnx": {
        "input": np.sin(np.arange(576, dtype=np.float32))[None],
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000),
    },
    "yunet_n_dynamic.onnx": {"input": np.ones((2, 3, 64, 96), np.float32)},
    "odd_dynamic_output.tflite": {"z": np.float32([[5]])},
    "odd_string_scalar.tflite": {"Placeholder": np.array(b"some text")},
}


def cases():
    folder = os.environ.get("ASYNCEDGE_CORPUS")
    names = sorted(os.listdir(Path(folder) / "models")) if folder else ["none.onnx"]
    return [
        (name, runtime)
        for name in names
        for runtime in ([None, "tflite"] if name.endswith(".tflite") else [None])
    ]


def made_up(spec, random):
    shape = [2 if size is None else size for size in spec.shape]
    if spec.dtype.hasobject:
        return np.asarray(random.integers(1000, size=shape)).astype("S").astype(object)
    if spec.dtype.kind == "f":
        return np.asarray(random.uniform(0, 1, shape), spec.dtype)
    return np.asarray(random.integers(0, 100 if spec.quantization else 3, shape), spec.dtype)


@pytest.mark.parametrize(("name", "runtime"), cases())
async def test_every_model_matches_its_stock_runtime_or_says_why_not(engine, corpus, name, runtime):
    path = corpus / "models" / name
    if name in CANNOT_LOAD:
        with pytest.raises(LoadError, match=CANNOT_LOAD[name]):
            await engine.load(path, runtime=runtime)
        return
    model = await engine.load(path, runtime=runtime)
    if name.endswith(".tflite") and not runtime:
        assert model.runtime == ("tflite" if "lstm" in name else "litert")
    random = np.random.default_rng(0)
    for key, signature in list(model.signatures.items()) * 4:
        inputs = {name: made_up(spec, random) for name, spec in signature.inputs.items()}
        inputs |= SPECIAL_INPUTS.get(name, {})
        result = await model.run(inputs, signature=key)
        expected = stock.run(path.read_bytes(), inputs, key)
        assert_same(result, expected, 1e-5 if name.endswith(".onnx") else 0)
        assert all(signature.outputs[name].admits(array.shape) for name, array in result.items())


async def test_the_classifier_knows_a_cat_with_and_without_float_io(engine, corpus):
    path = corpus / "models/mobilenet_v2_224_uint8.tflite"
    with Image.open(corpus / "inputs/cat_chelsea.png") as photo:
        pixels = np.asarray(photo.resize((224, 224), Image.Resampling.BILINEAR))[None]
    known = json.loads((corpus / "manifest.json").read_text())["inputs/cat_chelsea.png"]["observed"]
    assert (await (await engine.load(path)).run(pixels)).array.argmax() == known[path.name]["index"]
    scores = (await (await engine.load(path, float_io=True)).run(pixels / 128 - 1)).array
    assert scores.max() == pytest.approx(known[path.name]["score"], abs=0.001)


async def test_the_lstm_reads_every_digit(engine, corpus):
    model = await engine.load(corpus / "models/mnist_lstm_float.tflite")
    for digit in range(10):
        with Image.open(corpus / f"inputs/digit_{digit}.png") as image:
            pixels = np.asarray(image.convert("L"))[None] / 255
        assert (await model.run(pixels)).array.argmax() == digit


async def test_which_models_batch(engine, corpus):
    with pytest.raises(LoadError, match=r"'regressors' has shape \(1, 3584, 16\)"):
        await engine.load(corpus / "models/face_detection_short_range.tflite", batching=8)
    for name in ("face_landmark.tflite", "kws_int8.tflite", "yunet_n_dynamic.onnx"):
        await engine.load(corpus / "models" / name, batching=8)
    axes = {"state": 1, "stateN": 1, "sr": None}
    batching = Batching(8, axes=axes, example=SPECIAL_INPUTS["silero_vad.onnx"])
    await engine.load(corpus / "models/silero_vad.onnx", batching=batching)


def tokens(length, seed):
    ids = np.random.default_rng(seed).integers(1000, 30000, (1, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


async def test_minilm_batches_with_the_right_padding_only(engine, minilm):
    path = Path(minilm("onnx/model.onnx"))
    pad = dict.fromkeys(tokens(1, 0), 0)
    model = await engine.load(path, batching=Batching(16, pad=pad))
    inputs = [tokens(3 + n % 20, n) for n in range(60)]
    requests = [model.submit(x) for x in inputs]
    alone = stock.session(str(path))
    for x, request in zip(inputs, requests, strict=True):
        np.testing.assert_allclose((await request.result()).array, alone.run(None, x)[0], atol=1e-4)
    assert model.statistics().runs < 60

    with pytest.raises(LoadError, match="padding"):
        await engine.load(path, batching=Batching(16, pad=pad | {"attention_mask": 1}))
    with pytest.raises(LoadError, match="dynamically quantized"):
        await engine.load(minilm("onnx/model_quantized.onnx"), batching=Batching(16, pad=pad))


@pytest.mark.usefixtures("minilm")
def test_the_demo():
    code = "import runpy; runpy.run_path('examples/semantic_search.py', run_name='__main__')"
    done = python(code, "what happens when the queue is full?")
    assert done.returncode == 0, done.stderr
    assert "Cancelled a superseded query" in done.stdout
    assert ".md: " in done.stdout.partition("With everything indexed")[2]
