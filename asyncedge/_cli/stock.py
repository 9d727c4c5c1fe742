"""Calling a model's stock runtime as an application does without asyncedge."""

import importlib
import importlib.util
import threading
from collections.abc import Callable
from typing import Any

from asyncedge import Signature

from .files import Array


def caller(
    path: str, runtime: str, signature: Signature, inputs: dict[str, Array]
) -> Callable[[int], object]:
    """A function that makes one run on so many threads. Each caller has its own runtime."""
    exact = {name: array.astype(signature.inputs[name].dtype) for name, array in inputs.items()}
    opened: dict[tuple[int, int], Callable[[], object]] = {}

    def call(threads: int) -> object:
        key = (threading.get_ident(), threads)
        if key not in opened:
            open_runtime = _session if runtime == "onnxruntime" else _interpreter
            opened[key] = open_runtime(path, threads, signature.key, exact)
        return opened[key]()

    return call


def _session(path: str, threads: int, _: str, inputs: dict[str, Array]) -> Callable[[], object]:
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def _interpreter(
    path: str, threads: int, key: str, inputs: dict[str, Array]
) -> Callable[[], object]:
    package = "ai_edge_litert" if importlib.util.find_spec("ai_edge_litert") else "tflite_runtime"
    module: Any = importlib.import_module(f"{package}.interpreter")
    interpreter = module.Interpreter(path, num_threads=threads)
    if interpreter.get_signature_list():
        runner = interpreter.get_signature_runner(key)
        return lambda: runner(**inputs)
    sources = [detail["index"] for detail in interpreter.get_input_details()]
    targets = [detail["index"] for detail in interpreter.get_output_details()]
    for index, array in zip(sources, inputs.values(), strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()

    def run() -> object:
        for index, array in zip(sources, inputs.values(), strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in targets]

    return run
