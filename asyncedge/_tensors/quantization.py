"""From real numbers to a quantized tensor's integers."""

import numpy as np

from .._errors import InputError
from . import memory
from .specs import Array, TensorSpec
from .types import integer_range


def quantize(real: Array, spec: TensorSpec) -> Array:
    """Round and saturate, unless the values look meant for another range."""
    assert spec.quantization is not None
    scale, zero_point = spec.quantization.broadcast(real.ndim)
    least, most = integer_range(spec.dtype)
    # float32 cannot hold every 32-bit integer, nor so the limits to saturate at.
    steps = np.empty(real.shape, np.float32 if spec.dtype.itemsize < 4 else np.float64)
    with np.errstate(over="ignore"):
        np.divide(real, scale, out=steps, dtype=steps.dtype)
    np.rint(steps, out=steps)
    steps += zero_point
    if steps.size and not least <= steps.min() <= steps.max() <= most:
        if np.isnan(steps).any():
            raise InputError(f"input {spec.name!r} is quantized and cannot hold NaN; replace it")
        margin = (most - least) / 2
        far = np.count_nonzero((steps < least - margin) | (steps > most + margin))
        if far > steps.size / 2:
            low = ((least - zero_point) * scale).min()
            high = ((most - zero_point) * scale).max()
            raise InputError(
                f"input {spec.name!r} covers the range {low:.4g} to {high:.4g}, but most of the "
                f"values given ({real.min():.4g} to {real.max():.4g}) lie far outside it; scale "
                f"them to that range, or pass {spec.dtype} values as they are"
            )
        np.clip(steps, least, most, out=steps)
    return memory.copy_as(steps, spec.dtype)
