"""Models for tests and benchmarks, built on the spot in both formats."""

import importlib
import itertools

import numpy as np


def models_for(runtime):
    """The module of builders for the format that `runtime` reads."""
    return importlib.import_module(".onnx" if runtime == "onnxruntime" else ".tflite", __name__)


def random_weights(*widths, seed=0):
    random = np.random.default_rng(seed)
    return [
        random.normal(0, (2 / rows) ** 0.5, (rows, columns)).astype(np.float32)
        for rows, columns in itertools.pairwise(widths)
    ]


def random_kernels(*channels, seed=0):
    random = np.random.default_rng(seed)
    return [
        random.normal(0, (2 / 9 / before) ** 0.5, (after, before, 3, 3)).astype(np.float32)
        for before, after in itertools.pairwise(channels)
    ]


def random_rows(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
