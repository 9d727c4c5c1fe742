"""Op timings from ONNX Runtime, whose Python API profiles a session once, into a file."""

import bisect
import itertools
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._tensors.specs import Array, Signature
from ..placement import node_provider, read_profile
from ..protocol import OpTiming
from .instance import OnnxInstance

if TYPE_CHECKING:
    from .runtime import OnnxProgram


class ProfiledInstance(OnnxInstance):
    """Serves a window of runs from a profiled session, and then replaces it."""

    def __init__(self, program: "OnnxProgram", threads: int) -> None:
        self._threads = threads
        self._folder = tempfile.TemporaryDirectory(prefix="asyncedge-")
        self._starts: list[float] = []
        self._windows = itertools.count()
        try:
            super().__init__(program, self._new_session(program))
        except BaseException:
            self._folder.cleanup()
            raise

    def _new_session(self, program: "OnnxProgram") -> Any:
        # The runtime adds only the time, which two windows can share.
        prefix = Path(self._folder.name) / str(next(self._windows))
        return program.new_session(self._threads, prefix)

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Array],
        out: Mapping[str, Array] | None = None,
        priority: int = 0,
        options: Mapping[str, object] | None = None,
    ) -> list[Array]:
        self._starts.append(time.monotonic())
        return super().run(signature, inputs, out, priority, options)

    def take_ops(self) -> list[list[OpTiming]]:
        starts, self._starts = self._starts, []
        if not starts:
            return []
        ended, self._session = self._session, self._new_session(self._program)
        # Its clock is the wall clock, or on some platforms the monotonic one.
        origin = ended.get_profiling_start_time_ns() / 1e9
        if abs(origin - time.time()) < abs(origin - time.monotonic()):
            origin += _monotonic_less_wall_clock()
        with self._program.turn():
            path = Path(ended.end_profiling())
            del ended
        events = read_profile(path)
        path.unlink()
        runs: list[list[OpTiming]] = [[] for _ in starts]
        for event in events:
            if provider := node_provider(event):
                start, arguments = origin + event["ts"] / 1e6, event["args"]
                name = event["name"].removesuffix("_kernel_time")
                index = int(arguments["node_index"]) if "node_index" in arguments else None
                timing = OpTiming(
                    name, arguments["op_name"], index, 0, provider, start, event["dur"]
                )
                runs[max(bisect.bisect(starts, start) - 1, 0)].append(timing)
        return runs

    def close(self) -> None:
        with self._program.turn():
            self._session.end_profiling()
        super().close()
        self._folder.cleanup()


def _monotonic_less_wall_clock() -> float:
    """A pause between the two readings can only lower their difference, so the highest is best."""
    return max(time.monotonic() - time.time() for _ in range(5))
