"""Inputs for trial runs: rows so unlike each other that any mixing of them shows."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._tensors import memory
from .._tensors.specs import STRING, Array, Shape, TensorSpec
from .._tensors.types import integer_range, kind_of
from .merger import InputAxes

_OPEN_AXIS = 32
_LENGTH = 24
_NAMES_A_LENGTH = re.compile(r"len(s|gths?)?(:\d+)?$", re.IGNORECASE)
_LONGEST_SIGNAL = 2**15
_INTEGER_LIMITS = (1000, 100, 10, 4)


class _Style(NamedTuple):
    length: float
    low: float
    high: float
    spread: float
    """The share of an integer input's accepted range to use."""


# Only the first is never padded. Rows of one sign show a pad value that wins a max or a min.
_STYLES = (
    _Style(1.0, -100, 100, 1.0),
    _Style(0.45, 0.005, 0.02, 0.0),
    _Style(0.7, -2, -0.5, 0.1),
    _Style(0.6, -1, 1, 0.5),
)
_SILENCE = _Style(1.0, -1e-6, 1e-6, 0.0)


class Sampler:
    def __init__(
        self,
        specs: Sequence[TensorSpec],
        axes: Sequence[InputAxes],
        example: Sequence[Array] | None,
    ) -> None:
        self._specs = specs
        self._axes = axes
        self._example: Sequence[Array | None] = example or [None] * len(specs)
        self._invented: set[str] = set()
        """The inputs whose example gives only a shape."""
        self._limits = {
            spec.name: integer_range(spec.dtype)[1] if spec.quantization else 1
            for spec in specs
            if kind_of(spec.dtype) in "ib"
        }

    def requests(self, is_accepted: Callable[[list[Array]], bool]) -> list[list[Array]]:
        for spec, axes, example in zip(self._specs, self._axes, self._example, strict=True):
            if example is None:
                self._find_limit(spec, is_accepted)
            elif axes.batch is not None and _is_featureless(example):
                self._invented.add(spec.name)
                self._find_limit(spec, is_accepted)
                if not is_accepted(self._request(_STYLES[-1])):
                    self._invented.remove(spec.name)
        return [self._request(style) for style in _STYLES]

    def of_length(self, length: int) -> list[Array]:
        """After `requests`."""
        return self._request(_STYLES[-1], length)

    def silence(self) -> list[Array]:
        """After `requests`."""
        return self._request(_SILENCE)

    def longer_pairs(self, length: int) -> Iterator[list[list[Array]]]:
        """After `requests`: ever longer rows, if what is padded is a signal and not tokens."""
        steps = [
            math.prod(_shape(spec, axes, example, _SILENCE, 1))
            for spec, axes, example in zip(self._specs, self._axes, self._example, strict=True)
            if axes.padded is not None and _may_be_a_signal(spec)
        ]
        while steps and 0 < (length := 8 * length) * max(steps) <= _LONGEST_SIGNAL:
            yield [self._request(_STYLES[-1], length), self._request(_STYLES[2], length * 3 // 5)]

    def _find_limit(self, spec: TensorSpec, is_accepted: Callable[[list[Array]], bool]) -> None:
        """Integers are often indices, and nothing says how large they may be."""
        if self._limits.get(spec.name) == 1 and not _is_a_flag(spec):
            full_scale = [integer_range(spec.dtype)[1]] * _may_be_a_signal(spec)
            for limit in (*full_scale, *_INTEGER_LIMITS, 1):
                self._limits[spec.name] = min(limit, integer_range(spec.dtype)[1])
                if limit == 1 or is_accepted(self._request(_STYLES[-1]._replace(spread=1.0))):
                    break

    def _request(self, style: _Style, length: int = 0) -> list[Array]:
        arrays = []
        for position, (spec, axes, example) in enumerate(
            zip(self._specs, self._axes, self._example, strict=True)
        ):
            own = _STYLES[-1] if axes.batch is None else style
            random = np.random.default_rng([position, round(own.length * 100)])
            shape = _shape(spec, axes, example, own, length)
            if example is not None and axes.batch is None:
                values = example
            elif own is _SILENCE and spec.name in self._limits and _may_be_a_signal(spec):
                values = _quiet_integers(spec, shape, axes)
            elif example is not None and spec.name not in self._invented:
                values = _vary(example, shape, axes, own, random)
            else:
                values = self._invent(spec, shape, axes, own, random)
            arrays.append(memory.copy_as(np.asarray(values), spec.dtype))
        self._state_lengths(arrays)
        return arrays

    def _state_lengths(self, arrays: list[Array]) -> None:
        """Speech models take a row's length beside it, which must be true."""
        lengths, examples_lengths = map(self._padded_lengths, (arrays, self._example))
        for spec, axes, x, example in zip(
            self._specs, self._axes, arrays, self._example, strict=True
        ):
            is_a_count = x.size == 1 and x.dtype in (np.int32, np.int64) and axes.batch is not None
            is_named_so = lengths and is_a_count and _NAMES_A_LENGTH.search(spec.name)
            if is_named_so and (example is None or example.max() in examples_lengths):
                x[...] = lengths[0]

    def _padded_lengths(self, arrays: Sequence[Array | None]) -> list[int]:
        return [
            x.shape[axes.padded]
            for x, axes in zip(arrays, self._axes, strict=True)
            if x is not None and axes.padded is not None
        ]

    def _invent(
        self,
        spec: TensorSpec,
        shape: Shape,
        axes: InputAxes,
        style: _Style,
        random: np.random.Generator,
    ) -> Array:
        if spec.dtype == STRING:
            return np.asarray(random.integers(10**6, size=shape)).astype(str).astype(STRING)
        if spec.name not in self._limits:
            return random.uniform(style.low, style.high, shape)
        least = integer_range(spec.dtype)[0] if spec.quantization else 0
        most = least + max(1, round((self._limits[spec.name] - least) * style.spread))
        choices = np.unique(np.linspace(least, most, 256).round())
        return random.choice(_without(choices, axes.fill), shape)


def _shape(
    spec: TensorSpec, axes: InputAxes, example: Array | None, style: _Style, length: int
) -> Shape:
    if example is None:
        shape = [_OPEN_AXIS if size is None else size for size in spec.shape or ()]
    else:
        shape = list(example.shape)
    if axes.batch is not None and (spec.shape is None or spec.shape[axes.batch] is None):
        shape[axes.batch] = 1
    if axes.padded is not None:
        longest = _LENGTH if example is None else max(shape[axes.padded], 10)
        shape[axes.padded] = length or round(longest * style.length)
    return tuple(shape)


def _is_a_flag(spec: TensorSpec) -> bool:
    return spec.dtype.kind == "b" or "mask" in spec.name.lower()


def _may_be_a_signal(spec: TensorSpec) -> bool:
    holds_samples = kind_of(spec.dtype) in "fc" or spec.dtype.itemsize <= 2
    return holds_samples and not _is_a_flag(spec)


def _quiet_integers(spec: TensorSpec, shape: Shape, axes: InputAxes) -> Array:
    zero = np.max(spec.quantization.zero_point) if spec.quantization else 0
    return np.full(shape, zero ^ 1 if zero == axes.fill else zero)


def _is_featureless(example: Array) -> bool:
    """Whether `_vary` would make the same row of it every time."""
    return not example.any() if kind_of(example.dtype) in "fc" else len(set(example.flat)) < 2


def _vary(
    example: Array, shape: Shape, axes: InputAxes, style: _Style, random: np.random.Generator
) -> Array:
    if kind_of(example.dtype) in "fc":
        return np.asarray(np.resize(example, shape) * random.uniform(style.low, style.high, shape))
    return random.choice(_without(np.unique(example), axes.fill), shape)


def _without(values: Array, fill: object) -> Array:
    kept = values[values != fill]
    return kept if kept.size else values
