"""Element types. Those that NumPy lacks come from ml_dtypes, which is slow to import."""

import importlib
from typing import Any

import numpy as np

_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}


def element_type(name: Any) -> np.dtype[Any]:
    """As `np.dtype`, which knows the other types' names only after that import."""
    if isinstance(name, str) and (name == "bfloat16" or name in _PACKED_BITS):
        importlib.import_module("ml_dtypes")
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's `kind`, with all integers as "i" and ml_dtypes' types among their like."""
    if dtype.kind == "V":
        return "f" if "float" in dtype.name else "i" if "int" in dtype.name else "V"
    return "i" if dtype.kind == "u" else dtype.kind


def packed_bits(dtype: np.dtype[Any]) -> int:
    """An element's size if it is under a byte, and otherwise 0."""
    return _PACKED_BITS.get(dtype.name, 0) if dtype.kind == "V" else 0


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    count = 1 << (packed_bits(dtype) or 8 * dtype.itemsize)
    is_unsigned = dtype.kind == "u" or (dtype.kind == "V" and dtype.name.startswith("u"))
    return (0, count - 1) if is_unsigned else (-count // 2, count // 2 - 1)
