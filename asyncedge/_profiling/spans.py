"""Marking the application's own work, so that it shows in traces beside the models'."""

import contextlib
from collections.abc import Iterator
from time import monotonic

from .._monitor import monitor
from .channel import Subscription
from .events import SpanEvent

# Of every engine, since a span belongs to none.
listeners: list[Subscription] = []
_UNHEARD = contextlib.nullcontext()


def span(name: str) -> contextlib.AbstractContextManager[None]:
    """Time a `with` block, for subscribers that asked for `spans`."""
    return _timed(name) if listeners else _UNHEARD


@contextlib.contextmanager
def _timed(name: str) -> Iterator[None]:
    start = monotonic()
    try:
        yield
    finally:
        event = SpanEvent(name, start, monotonic() - start)
        with monitor:
            for listener in listeners:
                listener.publish(event)
