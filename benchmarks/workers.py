"""Process workers, beside other ways of serving a model from another process.

It runs with no network but loopback, for Ray's sake.
"""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request

import numpy as np

import asyncedge
from tests.isolated import is_isolated
from tests.models import models_for

from . import loads, peers, subjects
from .harness import compare, on_both_loops
from .loads import RATE, by_rate

assert is_isolated()


async def _added(subject, seconds):
    async with asyncedge.open_engine() as engine:
        microseconds = {}
        for worker in ("thread", "process"):
            model = await engine.load(subject.content, worker=worker)
            rate = (await loads.closed_loop(model.run, subject, seconds / 2, 1))[RATE]
            microseconds[f"{worker}, us"] = 1e6 / rate
    return microseconds | {"added, us": microseconds["process, us"] - microseconds["thread, us"]}


def overhead():
    subject = subjects.tiny("onnxruntime")
    race = compare(f"A {subject.duration} model in a process", on_both_loops(_added, subject))
    return race.check("T12", "added, us", "added, us", "<=", 250)


def large_frame():
    frame = np.random.default_rng(0).integers(0, 255, (1080, 1920, 3), np.uint8)
    subject = subjects.Subject(models_for("litert").identity(frame.shape, "uint8"), [{"x": frame}])
    return compare(
        "A 6 MB frame to a process and back", on_both_loops(_added, subject), seconds=0.6
    )


@contextlib.contextmanager
def _http_server(port, path, encode, *arguments):
    command = [sys.executable, "-m", "benchmarks.servers", *map(str, arguments)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    @contextlib.asynccontextmanager
    async def serve(subject):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)

        async def infer(inputs):  # No client library is this quick.
            body = encode(inputs["x"].tobytes())
            head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
            writer.write(head.encode() + body)
            length = re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            return np.frombuffer(await reader.readexactly(int(length[1])), np.float32)[None]

        yield infer
        writer.close()

    with subprocess.Popen(command, start_new_session=True, **quiet) as server:
        try:
            for _ in range(300):
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", encode(bytes(64)), 5)
                    break
                time.sleep(0.1)
            yield "asyncio", serve
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def _as_json(content):
    return json.dumps({"x": content.hex()}).encode()


class _RayModel:
    def __init__(self, content):
        self.run = subjects.Subject(content, []).raw(1)

    def infer(self, inputs):
        return self.run(inputs)


def beside_servers():
    import ray

    subject = subjects.tiny("onnxruntime")

    @contextlib.asynccontextmanager
    async def ray_actor(_):
        yield actor.infer.remote

    with contextlib.ExitStack() as stack:
        stack.enter_context(ray.init(include_dashboard=False, log_to_driver=False))
        actor = ray.remote(_RayModel).remote(subject.content)
        ray.get(actor.infer.remote(subject.inputs[0]))
        mosec = ["--address", "127.0.0.1", "--port", 8102, "--log-level", "error"]
        rivals = {
            "Ray actor": {"": ("asyncio", ray_actor)},
            "LitServe": {
                f"{queue} queue": stack.enter_context(
                    _http_server(port, "/predict", _as_json, "litserve", port, queue)
                )
                for port, queue in [(8100, "plain"), (8101, "fast")]
            },
            "mosec": {
                "": stack.enter_context(_http_server(8102, "/inference", bytes, "mosec", *mosec))
            },
        }
        contenders = peers.measuring(
            loads.callers(1), subject, peers.ours(worker="process") | rivals
        )
        title = f"A {subject.duration} model in another process, one caller"
        race = compare(title, contenders, tune=by_rate, seconds=0.6)
    return race.check("T12", "rate over the best peer's", RATE, ">=", 2, race.best_peer(RATE))


BENCHMARKS = [overhead, large_frame, beside_servers]
