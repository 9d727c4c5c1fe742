"""Between arrays and ONNX Runtime's values."""

from typing import Any

import numpy as np

from ..._errors import InputError, LoadError
from ..._tensors import memory, packing
from ..._tensors.specs import STRING, Array, TensorSpec
from ..._tensors.types import element_type, packed_bits

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}

# The types that it takes only as raw memory, with ONNX's numbers for them.
_RAW_TYPES = {"bfloat16": 16, "uint4": 21, "int4": 22, "uint2": 25, "int2": 26}


def raw_type(dtype: np.dtype[Any]) -> int | None:
    return _RAW_TYPES.get(dtype.name) if dtype.kind == "V" else None


def spec_of(value: Any, unranked: set[str], role: str) -> TensorSpec:
    if not value.type.startswith("tensor(") and role == "output":
        return TensorSpec(value.name, STRING, (None,))  # A sequence, as an array of its items.
    element = value.type.removeprefix("tensor(").removesuffix(")")
    try:
        dtype = element_type(_NUMPY_NAMES.get(element, element))
    except TypeError:
        raise LoadError(f"{role} {value.name!r} is a {value.type}, which no array holds") from None
    if value.name in unranked and not value.shape:
        return TensorSpec(value.name, dtype, None)
    shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)
    return TensorSpec(value.name, dtype, shape)


def as_text(name: str, strings: Array) -> Array:
    """ONNX strings are UTF-8, and the runtime would turn b"a" into "b'a'"."""
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in strings.flat]
    except UnicodeDecodeError as error:
        raise InputError(f"input {name!r} takes UTF-8 text ({error}); decode it first") from None
    return np.array(items, STRING).reshape(strings.shape)


def as_array(value: Any, dtype: np.dtype[Any]) -> Array:
    if not raw_type(dtype):
        return np.asarray(value.numpy())
    shape = tuple(value.shape())
    if not packed_bits(dtype):
        return memory.at(value.data_ptr(), shape, dtype).copy()
    packed = memory.at(value.data_ptr(), (packing.size_bytes(shape, dtype),), packing.BYTE)
    return packing.unpack(packed, shape, dtype)
