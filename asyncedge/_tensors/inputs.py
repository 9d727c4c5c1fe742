"""From a value as people bring it to an array that a runtime can take."""

from typing import Any

import numpy as np

from .._errors import InputError, Overloaded
from . import memory
from .quantization import quantize
from .specs import STRING, Array, Shape, TensorSpec
from .types import integer_range, kind_of

# LiteRT counts a tensor's elements in 32 bits.
MAX_INPUT_BYTES = 2**31 - 1


def conform(
    value: object, spec: TensorSpec, float_io: bool, allocate: memory.Allocator = memory.empty
) -> Array:
    """Return a private copy of `value` in the input's type, or say what is wrong with it."""
    array = as_array(value, f"input {spec.name!r}", spec.dtype == STRING)
    if array.dtype.kind in "OSU" and not array.ndim and spec.dtype != STRING:
        check_dtype(array.dtype, spec, float_io)  # Its shape is not what is wrong with it.
    check_shape(array.shape, spec)
    if array.size * spec.dtype.itemsize > MAX_INPUT_BYTES:
        raise InputError(
            f"input {spec.name!r} of shape {array.shape} is over the limit of 2 GiB; split it"
        )
    try:
        return _convert(value, array, spec, float_io, allocate)
    except MemoryError as error:
        raise Overloaded(f"there is no memory for input {spec.name!r}: {error}") from None


def _convert(
    value: object, array: Array, spec: TensorSpec, float_io: bool, allocate: memory.Allocator
) -> Array:
    if spec.dtype == STRING:
        return _strings(array, spec)
    if array.dtype == spec.dtype or array.size == 0:
        return memory.copy_as(array, spec.dtype, allocate)
    # Nobody writes [0, 1] to mean anything but those numbers, whatever type the input has.
    if kind_of(spec.dtype) in "fc" and kind_of(array.dtype) in "ib" and _is_literal(value):
        array = array.astype(np.float64)
    check_dtype(array.dtype, spec, float_io)
    if kind_of(spec.dtype) in "ib":
        return (
            quantize(array, spec)
            if kind_of(array.dtype) == "f"
            else _integers(array, spec, allocate)
        )
    return _floats(array, spec, allocate)


def check_shape(shape: Shape, spec: TensorSpec) -> None:
    if shape != spec.shape and not spec.admits(shape):
        raise InputError(
            f"input {spec.name!r} expects shape {spec.shape}, got {shape}; "
            f"{_shape_remedy(shape, spec)}"
        )


def _shape_remedy(shape: Shape, spec: TensorSpec) -> str:
    if spec.admits((1, *shape)):
        return "add the missing batch axis with array[np.newaxis]"
    if shape[:1] == (1,) and spec.admits(shape[1:]):
        return "that is a batch axis too many, so pass array[0]"
    batched, prefix = ((1, *shape), "[np.newaxis]") if len(shape) == 3 else (shape, "")
    if len(batched) == 4:
        for given, wanted, axes in ("NHWC", "NCHW", (0, 3, 1, 2)), ("NCHW", "NHWC", (0, 2, 3, 1)):
            if spec.admits(tuple(batched[axis] for axis in axes)):
                return f"that looks like {given} for {wanted}; pass array{prefix}.transpose{axes}"
    if shape[:1] > (1,) and spec.admits((1, *shape[1:])):
        return "the model takes one row at a time, so make a request for each"
    return "resize or reshape it (None stands for any length)"


def check_dtype(dtype: np.dtype[Any], spec: TensorSpec, float_io: bool) -> None:
    """Refuse types whose conversion could hide a mistake."""
    match kind_of(dtype), kind_of(spec.dtype):
        case ("i" | "b", "i" | "b") | ("f", "f" | "c") | ("c", "c") | ("O", "O"):
            return
        case "f", "i" if spec.quantization and float_io:
            return
        case "f", "i" if spec.quantization:
            remedy = "it is quantized, so load the model with float_io=True or pass its own type"
        case "f", "i" | "b":
            remedy = f"round the values and convert them with .astype({spec.dtype.name!r})"
        case "i" | "b", "f" | "c":
            remedy = (
                "integers for a float input are often raw pixels or samples, so scale them as the "
                f"model expects, or convert them as they are with .astype({spec.dtype.name!r})"
            )
        case "c", _:
            remedy = "take .real or abs() of it"
        case _:
            remedy = "pass numbers, and no integer that overflows 64 bits"
    raise InputError(f"input {spec.name!r} expects {spec.dtype}, got {dtype}; {remedy}")


def as_array(value: Any, purpose: str, of_strings: bool = False) -> Array:
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        # As objects, because NumPy's own string types drop trailing NULs.
        return np.asarray(value, STRING if of_strings else None)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{purpose} cannot be made from this {type(value).__name__} ({error}); "
            "pass an array in host memory, or lists of equal length"
        ) from error


def _is_literal(value: object) -> bool:
    while isinstance(value, list | tuple | range):
        value = value[0]
    return isinstance(value, int)


def _strings(array: Array, spec: TensorSpec) -> Array:
    for item in array.flat:
        if not isinstance(item, str | bytes):
            raise InputError(
                f"input {spec.name!r} expects strings, got {type(item).__name__}; pass str or bytes"
            )
    return array.copy()


def _integers(array: Array, spec: TensorSpec, allocate: memory.Allocator) -> Array:
    if not np.can_cast(array.dtype, spec.dtype):
        least, most = integer_range(spec.dtype)
        low, high = int(array.min()), int(array.max())
        if low < least or high > most:
            raise InputError(
                f"input {spec.name!r} expects {spec.dtype}, which holds {least} to {most}, but "
                f"{low if low < least else high} overflows it; shift, scale or clip the values"
            )
    return memory.copy_as(array, spec.dtype, allocate)


def _floats(array: Array, spec: TensorSpec, allocate: memory.Allocator) -> Array:
    try:
        with np.errstate(over="raise", under="ignore"):
            converted = memory.copy_as(array, spec.dtype, allocate)
        # NumPy notices overflow only into its own types.
        if spec.dtype.kind == "V" and (np.isfinite(array) & ~np.isfinite(converted)).any():
            raise FloatingPointError
        return converted
    except FloatingPointError:
        raise InputError(
            f"input {spec.name!r} expects {spec.dtype}, but "
            f"{np.abs(array[np.isfinite(array)]).max():.4g} overflows it; scale or clip the values"
        ) from None
