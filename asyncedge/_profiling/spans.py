"""Marking the application's own work, so that it shows in traces beside the models'."""

from time import monotonic

from .._monitor import monitor
from .channel import Subscription
from .events import SpanEvent

# Of every engine, since a span belongs to none.
listeners: list[Subscription] = []


def record_span(name: str, start: float) -> None:
    """Tell subscribers to spans of work that ends now. `start` is from `time.monotonic`."""
    if listeners:
        event = SpanEvent(name, start, monotonic() - start)
        with monitor:
            for listener in listeners:
                listener.publish(event)
