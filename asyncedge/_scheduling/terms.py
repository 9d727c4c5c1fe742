"""The terms on which a request is made: priority, timeout, group and label."""

import contextlib
import enum
import math
import numbers
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from .._errors import InputError

LEAST_URGENT = 1000


class Priority(enum.IntEnum):
    """Names for three priorities. Any integer from 0 (most urgent) to 1000 is one."""

    URGENT = 100
    NORMAL = 500
    BACKGROUND = 900


class Terms(NamedTuple):
    priority: int | None = None
    timeout: float = math.inf
    group: Hashable = None
    label: str | None = None


current_terms = ContextVar("asyncedge.scheduling", default=Terms())  # noqa: B039 - immutable


def checked_priority(priority: object) -> int:
    if isinstance(priority, int | numbers.Integral) and 0 <= int(priority) <= LEAST_URGENT:
        return int(priority)
    raise InputError(f"a priority is an integer from 0 (most urgent) to 1000, got {priority!r}")


def checked_timeout(timeout: object) -> float:
    if isinstance(timeout, float | int | numbers.Real) and not math.isnan(timeout):
        return float(timeout)
    raise InputError(f"a timeout is a number of seconds, or math.inf for none, got {timeout!r}")


@contextlib.contextmanager
def scheduling(
    priority: int | None = None,
    timeout: float | None = None,
    group: Hashable = None,
    label: str | None = None,
) -> Iterator[None]:
    """Set defaults for every request made inside the block, child tasks included.

    What is left out is inherited from an enclosing block. `timeout` counts from each request, and
    `math.inf` clears an inherited one. Groups of one priority share a device fairly.
    """
    try:
        hash(group)
    except TypeError:
        raise InputError(f"a group must be hashable, such as a string, got {group!r}") from None
    outer = current_terms.get()
    token = current_terms.set(
        Terms(
            outer.priority if priority is None else checked_priority(priority),
            outer.timeout if timeout is None else checked_timeout(timeout),
            outer.group if group is None else group,
            outer.label if label is None else label,
        )
    )
    try:
        yield
    finally:
        current_terms.reset(token)
