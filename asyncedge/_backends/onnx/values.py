"""Between arrays and ONNX Runtime's values."""

from typing import Any

import numpy as np

from ..._errors import InputError, LoadError
from ..._tensors import memory, packing
from ..._tensors.specs import STRING, Array, TensorSpec
from ..._tensors.types import element_type, packed_bits

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}

ELEMENT_TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool",
    10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128",
    16: "bfloat16", 21: "uint4", 22: "int4", 25: "uint2", 26: "int2",
}  # fmt: skip
_TYPE_CODES = {name: code for code, name in ELEMENT_TYPES.items()}


def raw_type(dtype: np.dtype[Any]) -> int | None:
    """ONNX's number for a type that NumPy lacks, which the runtime takes only as raw memory."""
    return _TYPE_CODES.get(dtype.name) if dtype.kind == "V" else None


def spec_of(value: Any, unranked: set[str], role: str) -> TensorSpec:
    if not value.type.startswith("tensor(") and role == "output":
        return TensorSpec(value.name, STRING, (None,))  # A sequence, as an array of its items.
    element = value.type.removeprefix("tensor(").removesuffix(")")
    try:
        dtype = element_type(_NUMPY_NAMES.get(element, element))
    except (TypeError, ValueError):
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


def with_items_in_an_array(output: Any) -> Array:
    """A tensor stays as it is. A sequence comes as a list, and an absent optional as `None`."""
    return output if isinstance(output, np.ndarray) else np.fromiter(output or (), STRING)


def as_array(value: Any, dtype: np.dtype[Any], copy: bool) -> Array:
    if not raw_type(dtype):
        return np.array(value.numpy()) if copy else np.asarray(value.numpy())
    shape = tuple(value.shape())
    if not packed_bits(dtype):
        return memory.at(value.data_ptr(), shape, dtype).copy()
    packed = memory.at(value.data_ptr(), (packing.size_bytes(shape, dtype),), packing.BYTE)
    return packing.unpack(packed, shape, dtype)
