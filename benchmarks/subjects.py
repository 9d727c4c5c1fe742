"""The models that are measured, with inputs and the stock runtime's answers."""

import functools
import time
from pathlib import Path

import attrs
import numpy as np

from asyncedge._platform import usable_cores
from tests import stock
from tests.models import models_for, random_kernels, random_rows, random_weights

CORES = usable_cores()
RUNTIMES = ("litert", "onnxruntime")


@attrs.frozen(eq=False)
class Subject:
    content: bytes
    inputs: list
    pad: dict = attrs.Factory(dict)
    all_outputs: bool = False

    @functools.cached_property
    def answers(self):
        run = self.raw(threads=1)
        return [run(inputs) for inputs in self.inputs]

    def verify(self, index, output):
        """`output` is the model's first."""
        expected = self.answers[index % len(self.inputs)]
        np.testing.assert_allclose(output, expected, atol=2e-3 * np.abs(expected).max())

    def raw(self, threads):
        """A function from inputs to the first output, as directly as the stock runtime allows."""
        if self.content[4:8] != b"TFL3":
            session = stock.session(self.content, threads)
            names = [output.name for output in session.get_outputs()]
            if self.all_outputs:
                return functools.partial(session.run, names)
            return lambda inputs: session.run(names, inputs)[0]
        interpreter = stock.interpreter(self.content, num_threads=threads)
        sources = {detail["name"]: detail["index"] for detail in interpreter.get_input_details()}
        target = interpreter.get_output_details()[0]["index"]
        shapes = {}

        def run(inputs):
            for name, x in inputs.items():
                if x.shape != shapes.get(name):
                    interpreter.resize_tensor_input(sources[name], x.shape)
                    interpreter.allocate_tensors()
                    shapes[name] = x.shape
                    return run(inputs)
                interpreter.set_tensor(sources[name], x)
            interpreter.invoke()
            return interpreter.get_tensor(target)

        return run

    def stack(self, rows):
        if not self.pad:
            return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        length = max(row[name].shape[1] for row in rows for name in self.pad)
        stacked = {name: np.full((len(rows), length), fill) for name, fill in self.pad.items()}
        for position, row in enumerate(rows):
            for name, array in row.items():
                stacked[name][position, : array.shape[1]] = array
        return stacked

    def unstack(self, output, rows):
        if not self.pad:
            return list(output[:, None])
        name = next(iter(self.pad))
        return [output[i : i + 1, : row[name].shape[1]] for i, row in enumerate(rows)]

    @functools.cached_property
    def seconds(self):
        """On one thread."""
        run, times = self.raw(threads=1), []
        while sum(times) < 0.2 or len(times) < 3:
            start = time.perf_counter()
            run(self.inputs[0])
            times.append(time.perf_counter() - start)
        return float(np.median(times))

    @property
    def duration(self):
        return (
            f"{self.seconds * 1e3:.3g} ms"
            if self.seconds > 1e-3
            else f"{self.seconds * 1e6:.3g} us"
        )


def _dense(runtime, *widths):
    inputs = [{"x": random_rows(1, widths[0], seed=seed)} for seed in range(64)]
    return Subject(models_for(runtime).dense(random_weights(*widths)), inputs)


@functools.cache
def tiny(runtime):
    return _dense(runtime, 16, 32, 8)


@functools.cache
def dense(runtime):
    return _dense(runtime, 256, *[640] * 6, 64)


def _convolutions(runtime, layers, side):
    content = models_for(runtime).convolutions(random_kernels(3, *[64] * layers, 8), side)
    shape = (1, 3, side, side) if runtime == "onnxruntime" else (1, side, side, 3)
    return Subject(content, [{"x": random_rows(*shape, seed=seed)} for seed in range(2)])


@functools.cache
def convolutions(runtime, seconds):
    """A CNN sized to take about this long on one of this machine's threads."""
    layers = 8 if seconds < 0.05 else 100
    side = round(32 * (seconds / _convolutions(runtime, layers, 32).seconds) ** 0.5)
    return _convolutions(runtime, layers, side)


def minilm_path():
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


@functools.cache
def minilm(median=12, sigma=0.6):
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(median), sigma, 512).round(), 2, 128).astype(int)
    inputs = [
        {
            "input_ids": random.integers(1000, 30000, (1, length)),
            "attention_mask": np.ones((1, length), np.int64),
            "token_type_ids": np.zeros((1, length), np.int64),
        }
        for length in lengths[: 512 if sigma else 8]
    ]
    return Subject(minilm_path().read_bytes(), inputs, dict.fromkeys(inputs[0], 0))
