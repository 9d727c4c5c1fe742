"""Proving that a device works, by having it add a number to itself."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from .._backends.cache import Cache
from .._backends.choice import open_program
from .._backends.protocol import Settings
from .._backends.source import Source
from .._backends.tflite.flatbuffer import Numbers, Scalar, build_prefix
from .._backends.tflite.schema import ModelField, OperatorField, SubgraphField, TensorField
from .._device import Device
from .._errors import AsyncEdgeError


def _tflite() -> bytes:
    """Empty tables stand for an ADD's code and for float32, which are both 0."""
    graph: dict[int, Any] = {
        SubgraphField.TENSORS: [{TensorField.SHAPE: Numbers([1, 4])}] * 2,
        SubgraphField.INPUTS: Numbers([0]),
        SubgraphField.OUTPUTS: Numbers([1]),
        SubgraphField.OPERATORS: [
            {OperatorField.INPUTS: Numbers([0, 0]), OperatorField.OUTPUTS: Numbers([1])}
        ],
    }
    root: dict[int, Any] = {
        ModelField.VERSION: Scalar(3),
        ModelField.OPERATOR_CODES: [{}],
        ModelField.SUBGRAPHS: [graph],
        ModelField.BUFFERS: [{}],
    }
    return build_prefix(root, b"TFL3")


def _onnx() -> bytes:
    def number(field: int, value: int) -> bytes:
        return bytes([field << 3, value])

    def nest(field: int, *parts: bytes) -> bytes:
        return bytes([field << 3 | 2, sum(map(len, parts))]) + b"".join(parts)

    shape = nest(2, nest(1, number(1, 1)), nest(1, number(1, 4)))
    float32 = nest(2, nest(1, number(1, 1), shape))
    add = nest(1, nest(1, b"x"), nest(1, b"x"), nest(2, b"y"), nest(4, b"Add"))
    graph = nest(7, add, nest(11, nest(1, b"x"), float32), nest(12, nest(1, b"y"), float32))
    return number(1, 8) + graph + nest(8, number(2, 14))  # IR version 8, and opset 14.


def fault(device: Device) -> str | None:
    (runtime,) = device.runtimes
    source = Source(_onnx() if runtime == "onnxruntime" else _tflite(), None)
    x = np.arange(4, dtype=np.float32)[np.newaxis]
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(cache=Cache(Path(folder)), device=device)
        try:
            program, instance = open_program(source, runtime, settings)
            with contextlib.closing(program), contextlib.closing(instance):
                (y,) = instance.run(program.signatures[0], [x])
        except AsyncEdgeError as error:
            return str(error)
    return None if np.array_equal(y, x + x) else "it gave a wrong sum"
