"""Checks of the numbers that callers pass as options. NumPy's count as numbers too."""

from numbers import Integral, Real

from ._errors import InputError


def counting(name: str, value: object) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be an integer of 1 or more, got {value!r}")
    return int(value)


def above_zero(name: str, value: object) -> float:
    if not (isinstance(value, Real) and float(value) > 0):
        raise InputError(f"{name} must be a number above 0, got {value!r}")
    return float(value)
