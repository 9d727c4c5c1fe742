"""Show a model's signatures, shapes, types and quantization, and whether it can be batched."""

import argparse
import sys
from collections.abc import Mapping
from typing import Any

import attrs
from rich.console import Console

from asyncedge import TensorSpec, open_engine

from .models import add_model_arguments, load, load_batched
from .terminal import printable, shape_text, table

add_arguments = add_model_arguments


async def make_report(arguments: argparse.Namespace) -> dict[str, Any]:
    async with open_engine() as engine:
        async with await load(engine, arguments) as model:
            signatures = {
                key: {"inputs": _specs(signature.inputs), "outputs": _specs(signature.outputs)}
                for key, signature in model.signatures.items()
            }
            report = {"name": model.name, "runtime": model.runtime, "signatures": signatures}
        # The trials are its first runs, and some models crash in any.
        worker = "process" if sys.platform == "linux" else "thread"
        batched = await load_batched(engine, arguments, 4, worker=worker)
    reason = batched if isinstance(batched, str) else None
    return report | {"batching": {"possible": reason is None, "reason": reason}}


def _specs(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        attrs.asdict(spec) | {"dtype": "string" if spec.dtype.hasobject else spec.dtype.name}
        for spec in specs.values()
    ]


def show(report: dict[str, Any], console: Console) -> None:
    console.print(printable(f"{report['name']}, on {report['runtime']}"), style="bold")
    for key, signature in report["signatures"].items():
        console.print(printable(f"signature {key}"))
        rows = [
            [role, spec["name"], spec["dtype"], shape_text(spec["shape"]), _quantization(spec)]
            for role in ("input", "output")
            for spec in signature[f"{role}s"]
        ]
        console.print(table(["", "name", "type", "shape", "quantization"], rows))
    reason = report["batching"]["reason"]
    console.print(printable(f"Cannot be batched: {reason}" if reason else "Can be batched."))


def _quantization(spec: dict[str, Any]) -> str:
    match spec["quantization"]:
        case {"axis": None, "scale": scale, "zero_point": zero_point}:
            return f"scale {scale:.6g}, zero point {zero_point}"
        case {"axis": axis}:
            return f"per index of axis {axis}"
    return ""
