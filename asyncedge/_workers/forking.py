"""After a fork the child has the engines' memory but none of their threads."""

import ctypes
import os
import weakref
from typing import Protocol

from .._monitor import monitor
from .yielding import cores


class Forkable(Protocol):
    def disown(self) -> None:
        """In the child, inside the monitor."""


engines: weakref.WeakSet[Forkable] = weakref.WeakSet()


def _in_the_child() -> None:
    for engine in engines:
        engine.disown()
        # Freeing a runtime's handles would wait for ever for threads that are not there.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    cores.start_afresh()
    monitor.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=monitor.__enter__,
        after_in_parent=lambda: monitor.__exit__(None, None, None),
        after_in_child=_in_the_child,
    )
