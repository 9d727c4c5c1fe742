"""The arguments that say which model to load, and how."""

import argparse
from typing import Any

import anyio

from asyncedge import Engine, InputError, LoadError, Model, Signature


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a .tflite or .onnx file")
    parser.add_argument("--runtime", choices=["litert", "tflite", "onnxruntime"])
    parser.add_argument("--device", default="auto", help="auto, cpu, gpu, npu or a provider")


async def load(engine: Engine, arguments: argparse.Namespace, **options: Any) -> Model:
    return await engine.load(
        arguments.model, runtime=arguments.runtime, device=arguments.device, **options
    )


def choose_signature(model: Model, key: str | None) -> Signature:
    if key is None and len(model.signatures) == 1:
        return next(iter(model.signatures.values()))
    for signature in model.signatures.values():
        if key in (signature.key, str(signature.index)):
            return signature
    raise InputError(f"choose one of the signatures {list(model.signatures)} with --signature")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


async def load_batched(
    engine: Engine, arguments: argparse.Namespace, size: int, **options: Any
) -> Model | str:
    """A second copy of the model, or why it cannot be batched."""
    if await anyio.Path(arguments.model).is_fifo():
        raise InputError("this command reads the model twice, so save it to a file first")
    try:
        return await load(engine, arguments, batching=size, **options)
    except LoadError as error:
        return str(error).rpartition("cannot be batched: ")[2]
