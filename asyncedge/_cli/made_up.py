"""Making up the inputs that were not given, at a length that the model takes."""

import argparse
import math
from collections.abc import Mapping

import numpy as np

from asyncedge import InferenceError, InputError, Model, Signature, TensorSpec

from .files import Array, read_inputs

_MADE_UP_LENGTHS = (32, 512, 1, 16_000)
_MOST_MADE_UP_VALUES = 2**22


async def given_or_made_up(
    arguments: argparse.Namespace, model: Model, signature: Signature
) -> dict[str, Array]:
    """For timing a model, where an input's values seldom matter."""
    given = read_inputs(arguments.inputs, signature, arguments.pixel_range)
    missing = [spec for name, spec in signature.inputs.items() if name not in given]
    has_rows = any(len(s.shape) > 1 and s.shape[0] is None for s in missing if s.shape)
    errors, with_empty_outputs = [], []
    for length in _MADE_UP_LENGTHS if missing else ():
        shapes = [_filled_in(spec, length, has_rows) for spec in missing]
        if length != _MADE_UP_LENGTHS[0] and sum(map(math.prod, shapes)) > _MOST_MADE_UP_VALUES:
            continue
        inputs = {s.name: _made_up(s, shape) for s, shape in zip(missing, shapes, strict=True)}
        try:
            result = await model.run(inputs | given, signature=signature.key)
        except InferenceError as error:
            errors.append(error)
            continue
        if any(output.size for output in result.values()):
            return inputs | given
        with_empty_outputs.append(inputs | given)
    if errors and not with_empty_outputs:
        names = [spec.name for spec in missing]
        raise InputError(f"it rejects made-up values for {names}, so give it files: {errors[0]}")
    return (with_empty_outputs or [given])[0]


def shapes_of(inputs: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in inputs.items()}


def _filled_in(spec: TensorSpec, length: int, has_rows: bool) -> list[int]:
    """The first axis is the batch, unless it is the only one and no other input has a batch."""
    shape = spec.shape or ()
    rows = length if len(shape) == 1 and not has_rows else 1
    return [size or (length if axis else rows) for axis, size in enumerate(shape)]


def _made_up(spec: TensorSpec, shape: list[int]) -> Array:
    if spec.dtype.kind == "f":
        return np.asarray(np.random.default_rng(0).random(shape), spec.dtype)
    return np.full(shape, "text" if spec.dtype.hasobject else 1, spec.dtype)
