"""What a user declares about a model's rows."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import attrs

from .._arguments import by_name
from .._errors import InputError


def _rows(size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1:
        raise InputError(f"batching takes the most rows in a batch, such as 32, got {size!r}")
    return int(size)


@attrs.frozen(eq=False)
class Batching:
    """Declares that a model's rows are independent, so that waiting requests may run as one.

    The declaration is checked when the model is loaded.

    Args:
        max_size: The most rows in a batch. A larger request runs alone.
        axes: The batch axis of each input and output where it is not 0. `None` marks a tensor
            that rows share: only requests that agree on such an input merge.
        pad: For each input, the value that fills its other dynamic axis up to the longest row.
        example: A valid input, for a model that rejects invented ones.
        tolerance: How far a row's result in a batch may be from its result alone, as a share of
            its largest value. By default, only rounding.
    """

    max_size: int = attrs.field(converter=_rows)
    axes: Mapping[str, int | None] = attrs.field(factory=dict, kw_only=True)
    pad: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)
    example: Any = attrs.field(default=None, kw_only=True, repr=False)
    tolerance: float | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "axes", by_name("axes", self.axes))
        object.__setattr__(self, "pad", by_name("pad", self.pad))
