"""Joining requests' inputs along their batch axes, and parting the outputs again."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from .._errors import InferenceError
from .._tensors import memory
from .._tensors.specs import Array, Shape


@attrs.frozen
class InputAxes:
    batch: int | None
    padded: int | None = None
    fill: Any = None


@attrs.frozen
class OutputAxes:
    name: str
    batch: int | None
    padded: tuple[int, ...] = ()
    constant: Mapping[int, int] = attrs.Factory(dict)
    """The other axes' sizes in the trials. They may yet follow longer inputs, as after a stride."""


# A request's rows, and their length along the padded axis.
Extent = tuple[int, int]


@attrs.frozen(eq=False)
class Merger:
    max_rows: int
    inputs: list[InputAxes]
    outputs: list[OutputAxes]
    shortest: int = 1
    """Nothing is known of padding a row that is shorter than those of the trials."""

    def classify(self, shapes: Sequence[Shape]) -> tuple[Hashable, Extent] | None:
        """What must be equal for requests to merge, and what need not. `None` if it runs alone."""
        rows, lengths, rest = set(), set(), []
        for shape, axes in zip(shapes, self.inputs, strict=True):
            if axes.batch is not None:
                if axes.batch >= len(shape):
                    return None
                rows.add(shape[axes.batch])
            if axes.padded is not None:
                lengths.add(shape[axes.padded])
            free = (axes.batch, axes.padded)
            rest.append(tuple(size for axis, size in enumerate(shape) if axis not in free))
        if len(rows) != 1 or len(lengths) > 1:  # The model would broadcast them, or fail.
            return None
        count, length = rows.pop(), lengths.pop() if lengths else 1
        if not (0 < count < self.max_rows and length):
            return None
        return (self, min(length, self.shortest), *rest), (count, length)

    def merge(self, requests: Sequence[Sequence[Array]], extents: Sequence[Extent]) -> list[Array]:
        rows = sum([rows for rows, _ in extents])
        length = max([length for _, length in extents])
        return [
            _join(arrays, axes, rows, length)
            for arrays, axes in zip(zip(*requests, strict=True), self.inputs, strict=True)
        ]

    def split(self, outputs: Sequence[Array], extents: Sequence[Extent]) -> list[Sequence[Array]]:
        """Copies, so that one caller's result neither shows nor keeps alive another's."""
        parts = [
            _part(array, axes, extents) for array, axes in zip(outputs, self.outputs, strict=True)
        ]
        return list(zip(*parts, strict=True))


def _join(arrays: Sequence[Array], axes: InputAxes, rows: int, length: int) -> Array:
    if axes.batch is None:
        return arrays[0]
    shape = list(arrays[0].shape)
    shape[axes.batch] = rows
    if axes.padded is None:
        return np.concatenate(arrays, axes.batch, out=memory.empty(tuple(shape), arrays[0].dtype))
    shape[axes.padded] = length
    joined = memory.empty(tuple(shape), arrays[0].dtype)
    joined[...] = axes.fill
    index = [slice(None)] * len(shape)
    start = 0
    for array in arrays:
        index[axes.batch] = slice(start, start := start + array.shape[axes.batch])
        index[axes.padded] = slice(array.shape[axes.padded])
        joined[tuple(index)] = array
    return joined


def _part(array: Array, axes: OutputAxes, extents: Sequence[Extent]) -> list[Array]:
    lengths = {length for _, length in extents}
    wanted = dict.fromkeys(axes.padded, max(lengths))
    if len(lengths) > 1:
        wanted |= axes.constant
    if axes.batch is not None:
        wanted[axes.batch] = sum([rows for rows, _ in extents])
    for axis, size in wanted.items():
        if array.shape[axis : axis + 1] != (size,):
            raise InferenceError(
                f"output {axes.name!r} has shape {array.shape}, where axis {axis} should be {size}"
            )
    start = 0
    if axes.batch == 0 and not axes.padded:
        return [array[start : (start := start + rows)].copy() for rows, _ in extents]
    parts = []
    index: list[Any] = [*[slice(None)] * array.ndim, ...]  # The ellipsis keeps a scalar an array.
    for rows, length in extents:
        if axes.batch is not None:
            index[axes.batch] = slice(start, start := start + rows)
        for axis in axes.padded:
            index[axis] = slice(length)
        parts.append(array[tuple(index)].copy())
    return parts
