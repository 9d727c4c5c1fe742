"""What a model keeps, whichever version of it serves."""

from typing import TYPE_CHECKING

import attrs

from .error_log import ErrorLog
from .loading import Recipe
from .statistics import Tally

if TYPE_CHECKING:
    from .actor import Actor


@attrs.define(eq=False)
class Identity:
    name: str
    priority: int
    recipe: Recipe
    tally: Tally
    errors: ErrorLog = attrs.Factory(ErrorLog)
    version: int = 0
    actor: "Actor" = attrs.field(init=False, repr=False)
    """The one that takes new requests."""
