"""The shapes of a model's tensors, and what it asks of their memory."""

from collections.abc import Mapping
from typing import cast

import attrs
import numpy as np

from ._backends.protocol import Instance, Memory, OpenShape
from ._errors import InputError
from ._tensors import packing
from ._tensors.binding import Binder
from ._tensors.buffers import TensorBuffer
from ._tensors.inputs import check_shape
from ._tensors.specs import STRING, Shape, TensorSpec
from ._workers.route import Route


@attrs.frozen
class TensorRequirements:
    size_bytes: int | None
    """`None` where only a run would tell."""
    alignment: int
    memory_kinds: tuple[str, ...]
    """Such as "host" or "webgpu", with the runtime's first choice first."""


@attrs.frozen
class BufferRequirements:
    inputs: dict[str, TensorRequirements]
    outputs: dict[str, TensorRequirements]


def _with_shapes(route: Route, given: Mapping[str, Shape]) -> list[Shape]:
    """All the input shapes: those given, and otherwise the current ones."""
    visible = route.binder.visible.inputs
    for name, shape in given.items():
        if name not in visible:
            raise InputError(f"unknown input {name!r}; this model's inputs are {list(visible)}")
        if np.ndim(shape) != 1 or not all(
            isinstance(size, int | np.integer) and 0 <= size < 2**31 for size in shape
        ):
            raise InputError(f"input {name!r} needs a length for each axis, got {shape}")
        check_shape(tuple(shape), visible[name])
    current = zip(route.signature.inputs, route.latest_shapes, strict=True)
    return [tuple(map(int, given.get(name, shape))) for name, shape in current]


def output_shapes(
    route: Route, instance: Instance, given: Mapping[str, Shape]
) -> dict[str, OpenShape | None]:
    found = instance.output_shapes(route.signature, _with_shapes(route, given))
    return dict(zip(route.signature.outputs, found, strict=True))


def requirements(route: Route, instance: Instance) -> BufferRequirements:
    signature, (input_memory, output_memory) = route.signature, route.memory
    shapes = route.latest_shapes
    found = instance.output_shapes(signature, shapes)
    inputs = zip(signature.inputs.values(), shapes, input_memory, strict=True)
    outputs = zip(signature.outputs.values(), found, output_memory, strict=True)
    return BufferRequirements(
        {spec.name: _of_tensor(spec, shape, memory) for spec, shape, memory in inputs},
        {spec.name: _of_tensor(spec, shape, memory) for spec, shape, memory in outputs},
    )


def _of_tensor(spec: TensorSpec, shape: OpenShape | None, memory: Memory) -> TensorRequirements:
    size = None
    if shape is not None and None not in shape and spec.dtype != STRING:
        size = packing.size_bytes(cast(Shape, shape), spec.dtype)
    return TensorRequirements(size, memory.alignment or spec.dtype.alignment, memory.kinds)


def buffers(binder: Binder, specs: Mapping[str, TensorSpec]) -> dict[str, TensorBuffer]:
    return {
        name: TensorBuffer.allocate(spec.smallest_shape, binder.dtype_for_caller(spec))
        for name, spec in specs.items()
    }
