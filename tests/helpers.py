import contextlib
import functools
import inspect
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import anyio
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
FOR_EVER = np.int64(2**62)

stoppable_runtimes = pytest.mark.parametrize("runtime", ["litert", "onnxruntime"])
tflite_runtimes = pytest.mark.parametrize("runtime", ["litert", "tflite"])


def only(runtime):
    return pytest.mark.parametrize("runtime", [runtime])


def both_loops(test):
    """Run an async test under trio, and under asyncio."""

    @functools.wraps(test)
    def run(loop, **fixtures):
        anyio.run(functools.partial(test, **fixtures), backend=loop)

    parameters = inspect.signature(test).parameters.values()
    loop = inspect.Parameter("loop", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = inspect.Signature([loop, *parameters])
    del run.__wrapped__
    return pytest.mark.parametrize("loop", ["trio", "asyncio"])(run)


async def eventually(condition):
    """Wait for something that another thread brings about."""
    with anyio.fail_after(60):
        while not condition():  # noqa: ASYNC110 - no event spans threads and both loops
            await anyio.sleep(0.001)


async def mid_run(model):
    await eventually(lambda: model.statistics().running)

    def cpu_seconds():
        if model.pid is None:
            return time.monotonic() if model._actor.traits.is_remote else time.process_time()
        return sum(map(int, Path(f"/proc/{model.pid}/stat").read_text().split()[13:15])) / 100

    start = cpu_seconds()
    await eventually(lambda: cpu_seconds() > start + 0.05)


def process_state(pid):
    """Of its main thread, as one letter. `None` once it has gone."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def engine_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("asyncedge")]


def python(code, *arguments, env=None, **options):
    """Run code in a new interpreter."""
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        cwd=ROOT,
        env={k: v for k, v in (os.environ | (env or {})).items() if v is not None},
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )


def assert_same(result, expected, tolerance=0.0):
    assert sorted(result) == sorted(expected)
    for name, array in expected.items():
        assert result[name].shape == array.shape
        if tolerance:
            np.testing.assert_allclose(result[name], array, rtol=tolerance, atol=tolerance)
        else:
            assert result[name].dtype == array.dtype
            np.testing.assert_array_equal(result[name], array)
