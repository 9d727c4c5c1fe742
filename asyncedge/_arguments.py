"""Checks of what callers pass as options. NumPy's numbers count as numbers too."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from ._errors import InputError


def counting(name: str, value: object) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be an integer of 1 or more, got {value!r}")
    return int(value)


def above_zero(name: str, value: object) -> float:
    if not (isinstance(value, Real) and float(value) > 0):
        raise InputError(f"{name} must be a number above 0, got {value!r}")
    return float(value)


def by_name(name: str, value: object) -> dict[str, Any]:
    """`None` counts as empty."""
    if not (value is None or isinstance(value, Mapping)):
        raise InputError(f"{name} is a mapping by name, got a {type(value).__name__}")
    return dict(value or {})
