"""Run a model on .npy, .npz or image files."""

import argparse
import time
from typing import Any

import numpy as np
from rich.console import Console

from asyncedge import InputError, Model, Signature, TensorSpec, open_engine

from .files import Array, add_input_arguments, read_inputs, write_outputs
from .labels import number, read_labels, top_labels
from .models import add_model_arguments, choose_signature, load, positive
from .terminal import printable, shape_text, table

_SHOWN_VALUES = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_input_arguments(parser, required=True)
    parser.add_argument("--labels", metavar="FILE", help="show the best scores' lines from FILE")
    parser.add_argument(
        "--top", type=positive, default=5, help="how many labels to show (default: 5)"
    )
    parser.add_argument("--output", metavar="FILE.npz", help="save the outputs")


async def make_report(arguments: argparse.Namespace) -> dict[str, Any]:
    async with open_engine() as engine:
        model = await load(engine, arguments, float_io=arguments.float_io)
        signature = choose_signature(model, arguments.signature)
        # With one input, each file is a run of its own.
        separately = len(signature.inputs) == 1
        runs = [[path] for path in arguments.inputs] if separately else [arguments.inputs]
        if arguments.output and len(runs) > 1:
            raise InputError("--output saves one run, so give one input file")
        return {"runs": [await _run(model, signature, files, arguments) for files in runs]}


async def _run(
    model: Model, signature: Signature, files: list[str], arguments: argparse.Namespace
) -> dict[str, Any]:
    inputs = read_inputs(files, signature, arguments.pixel_range)
    start = time.perf_counter()
    result = await model.run(inputs, signature=signature.key)
    report: dict[str, Any] = {"inputs": files, "seconds": time.perf_counter() - start}
    report["outputs"] = {name: _summary(array) for name, array in result.items()}
    if arguments.labels:
        scores = {name: _real(array, signature.outputs[name]) for name, array in result.items()}
        report["labels"] = top_labels(scores, read_labels(arguments.labels), arguments.top)
    if arguments.output:
        write_outputs(arguments.output, result)
    return report


def _real(array: Array, spec: TensorSpec) -> Array:
    if array.dtype.kind not in "iu" or spec.quantization is None:
        return array
    return spec.quantization.dequantize(array)


def _summary(array: Array) -> dict[str, Any]:
    first = array.ravel()[:_SHOWN_VALUES]
    summary = {"dtype": array.dtype.name, "shape": array.shape}
    if array.dtype.kind in "Oc" or not array.size:
        texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in first]
        return summary | {"first": texts}
    values = array.astype(np.float64)
    with np.errstate(invalid="ignore"):
        extremes = {"min": values.min(), "mean": values.mean(), "max": values.max()}
    return (
        summary
        | {"first": [number(x) for x in first]}
        | {k: number(x) for k, x in extremes.items()}
    )


def show(report: dict[str, Any], console: Console) -> None:
    for run in report["runs"]:
        heading = f"{', '.join(run['inputs'])}: {run['seconds'] * 1000:.2f} ms"
        console.print(printable(heading), style="bold")
        if "labels" in run:
            rows = [[top["score"], top["index"], top["label"]] for top in run["labels"]]
            console.print(table(["score", "index", "label"], rows))
            continue
        rows = [
            [
                name,
                output["dtype"],
                shape_text(output["shape"]),
                *(output.get(key, "") for key in ("min", "mean", "max")),
                " ".join(x if isinstance(x, str) else f"{x:.4g}" for x in output["first"]),
            ]
            for name, output in run["outputs"].items()
        ]
        console.print(table(["output", "type", "shape", "min", "mean", "max", "first"], rows))
