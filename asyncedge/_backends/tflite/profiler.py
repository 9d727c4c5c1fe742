"""Reading LiteRT's profiler, and telling its events in terms of the user's graph.

XNNPACK times its own kernels but does not say which op each belongs to. So a profiled model has a
barrier before every op, and whatever XNNPACK does between two barriers is that op's.
"""

import ctypes
from ctypes import c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p

from ..protocol import OpTiming
from . import capi
from .graph import Graph
from .patch import Patched
from .schema import TensorField

_GRAPH_OP, _DELEGATE_OP, _SELF_TIMED_DELEGATE_OP = 2, 4, 8


class _Event(ctypes.Structure):
    _fields_ = (
        ("tag", c_char_p),
        ("type", c_int32),
        ("start", c_uint64),
        ("microseconds", c_uint64),
        ("memory", c_size_t * 6),
        ("position", c_int64),
        ("subgraph", c_int64),
        ("source", c_int32),
    )


class OpNames:
    """For each subgraph and patched position, the user's op: its index, type and name."""

    def __init__(self, graph: Graph, patched: Patched) -> None:
        self.ops: list[dict[int, tuple[int, str, str]]] = []
        for subgraph, origins in zip(graph.subgraphs, patched.origins, strict=True):
            self.ops.append({})
            for position, index in enumerate(origins):
                if index is not None:
                    op = subgraph.operators[index]
                    names = [subgraph.tensors[i].table.text(TensorField.NAME) for i in op.outputs]
                    self.ops[-1][position] = (index, op.name, next(filter(None, names), op.name))


class Profiler:
    def __init__(self, compiled: c_void_p, names: OpNames, provider: str) -> None:
        self._library = capi.library()
        self._handle = self._library.create("CompiledModelGetProfiler", compiled)
        self._ops = names.ops
        self._provider = provider

    def start(self) -> None:
        self._library.call("StartProfiler", self._handle)

    def stop(self) -> None:
        self._library.call("StopProfiler", self._handle)

    def read(self) -> list[OpTiming]:
        """The latest run's."""
        events = (_Event * self._library.get("GetNumProfilerEvents", c_int, self._handle))()
        if events:
            self._library.call("GetProfilerEvents", self._handle, len(events), events)
        return self._timings(list(events))

    def _timings(self, events: list[_Event]) -> list[OpTiming]:
        timings: list[OpTiming] = []
        # By subgraph: the op that follows the latest barrier, and when that barrier ended.
        upcoming: dict[int, tuple[tuple[int, str, str], float]] = {}
        previous = None
        for event in events:
            subgraph, microseconds = event.subgraph, event.microseconds
            if event.type == _GRAPH_OP:
                previous = None
                ops = self._ops[subgraph]
                if op := ops.get(event.position):
                    upcoming.pop(subgraph, None)
                    start = event.start / 1e6
                    timings.append(
                        OpTiming(op[2], op[1], op[0], subgraph, "cpu", start, microseconds)
                    )
                elif op := ops.get(event.position + 1):
                    upcoming[subgraph] = op, (event.start + microseconds) / 1e6
                else:  # One of the copies that we appended.
                    upcoming.pop(subgraph, None)
            elif event.type not in (_DELEGATE_OP, _SELF_TIMED_DELEGATE_OP):
                continue
            elif self._provider != "cpu":  # Its kernels are all that an accelerator tells of.
                tag = event.tag.decode(errors="replace")
                timings.append(
                    OpTiming(tag, tag, None, subgraph, self._provider, None, microseconds)
                )
            elif previous == subgraph:  # One op, several kernels.
                timings[-1] = timings[-1]._replace(
                    microseconds=timings[-1].microseconds + microseconds
                )
            elif subgraph in upcoming:
                (index, type, name), start = upcoming[subgraph]
                timings.append(OpTiming(name, type, index, subgraph, "cpu", start, microseconds))
                previous = subgraph
        return timings
