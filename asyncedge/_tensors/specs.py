"""Descriptions of a model's tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

STRING = np.dtype(object)


@attrs.frozen
class Quantization:
    """`real = (stored - zero_point) * scale`.

    With an `axis`, `scale` and `zero_point` are tuples with one entry per index along it.
    """

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    axis: int | None = None

    def broadcast(self, rank: int) -> tuple[Array, Array]:
        """The scale and zero point, shaped to go with an array of this rank."""
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return (
            np.asarray(self.scale, np.float32).reshape(shape),
            np.asarray(self.zero_point, np.float32).reshape(shape),
        )

    def dequantize(self, stored: Array) -> Array:
        scale, zero_point = self.broadcast(stored.ndim)
        real = stored.astype(np.float32)
        real -= zero_point
        real *= scale
        return real


@attrs.frozen
class TensorSpec:
    """One input or output.

    `shape` has `None` for a dynamic axis, and is `None` itself if even the rank is open.
    Strings have the dtype `object`.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    quantization: Quantization | None = None

    @property
    def smallest_shape(self) -> Shape:
        """With each dynamic axis of length 1."""
        return tuple(1 if size is None else size for size in self.shape or ())

    def admits(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            wanted is None or wanted == size for wanted, size in zip(self.shape, shape, strict=True)
        )


def _by_name(specs: list[TensorSpec]) -> Mapping[str, TensorSpec]:
    return MappingProxyType({spec.name: spec for spec in specs})


@attrs.frozen(eq=False)
class Signature:
    """One entry point of a model."""

    key: str
    index: int
    inputs: Mapping[str, TensorSpec] = attrs.field(converter=_by_name)
    outputs: Mapping[str, TensorSpec] = attrs.field(converter=_by_name)

    def __reduce__(self) -> tuple[Any, ...]:
        specs = list(self.inputs.values()), list(self.outputs.values())
        return Signature, (self.key, self.index, *specs)


_PLAUSIBLE_LENGTHS = (64, 160, 960, 16_000)
_LARGE_ENOUGH = 2**19

DEFAULT_SIGNATURE = "default"


def plausible_shapes(shapes: Sequence[Sequence[int | None]]) -> Iterator[list[Shape]]:
    """With dynamic axes at multiples of the usual strides and frames. A batch has one row."""
    shapes = [[shape[0] or 1, *shape[1:]] if None in shape[1:] else shape for shape in shapes]
    for length in _PLAUSIBLE_LENGTHS:
        filled = [tuple(size or length for size in shape) for shape in shapes]
        yield filled
        is_fixed = not any(None in shape for shape in shapes)
        if is_fixed or sum(map(math.prod, filled)) > _LARGE_ENOUGH:
            return
