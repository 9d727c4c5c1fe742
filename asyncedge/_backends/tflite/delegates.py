"""External delegates for the classic Interpreter."""

import weakref
from typing import Any

from ... import _platform
from ..._device import Device
from ..._errors import DeviceError
from ..placement import Placement
from .graph import Graph

_handles: weakref.WeakValueDictionary[Device, Any] = weakref.WeakValueDictionary()
_handles_lock = _platform.process_wide_lock()


def handle(module: Any, device: Device) -> Any:
    """One for all of a device's models, since a chip such as the Edge TPU opens only once."""
    with _handles_lock:
        found = _handles.get(device)
        if found is None:
            found = _handles[device] = _open(module, device)
        return found


def _open(module: Any, device: Device) -> Any:
    class Delegate(module.Delegate):  # type: ignore[misc]
        # Its finaliser assumes that these were set, and complains on stderr after a failure.
        _library = _delegate_ptr = None

        def __del__(self) -> None:
            if self._delegate_ptr:
                super().__del__()

    try:
        return Delegate(device.library, dict(device.options))
    except (AttributeError, OSError, ValueError) as error:
        raise DeviceError(
            f"the delegate cannot be loaded: {error or 'it found no device'}"
        ) from None


def placement(interpreter: Any, graph: Graph, device: Device) -> Placement:
    """Before tensors are allocated, which is when XNNPACK takes its part of the rest."""
    operators = graph.subgraphs[0].operators
    producers = {index: op for op in operators for index in op.outputs}
    taken = set()
    # The Interpreter appends a node for each part that a delegate took, and tells only its ends.
    for node in interpreter._get_ops_details()[len(operators) :]:
        pending, boundary = list(node["outputs"]), set(node["inputs"])
        while pending:
            index = pending.pop()
            if index not in boundary and index in producers and producers[index] not in taken:
                taken.add(producers[index])
                pending += producers[index].inputs
    if not taken:
        raise DeviceError("the delegate took none of its ops")
    return Placement._of({device.provider: len(taken), "cpu": graph.op_count - len(taken)})
