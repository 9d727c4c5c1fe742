"""Cameras, microphones and bulk work at once, and what a stage costs."""

import asyncio
import os
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter, sleep
from typing import NamedTuple

import anyio
import numpy as np

import asyncedge
from asyncedge import Priority, Stream
from tests import stock
from tests.models import models_for

from . import peers, subjects
from .harness import OURS, compare, on_both_loops
from .subjects import CORES

CAMERAS, MICROPHONES, FACES = 4, 8, 2
LOAD = float(os.environ.get("BENCH_LOAD", "0.85"))  # The live models' share of all the cores.
FRAME_HERTZ, FRAME_DEADLINE = 15 * CORES, 1 / 30
CHUNK_HERTZ, CHUNK_DEADLINE = 1 / 0.032, 0.032
WARM_UP = 0.6
STATE = 64
MISSED, BULK = "missed deadlines", "bulk runs/s"


class Models(NamedTuple):
    detector: subjects.Subject
    landmarks: subjects.Subject
    features: subjects.Subject
    embedder: subjects.Subject
    recurrent: bytes

    @property
    def load(self):
        frame = self.detector.seconds + FACES * self.landmarks.seconds
        audio = MICROPHONES * CHUNK_HERTZ * self.features.seconds
        return (CAMERAS * FRAME_HERTZ * frame + audio) / CORES


def _models():
    features = subjects.dense("onnxruntime")
    audio = MICROPHONES * CHUNK_HERTZ * features.seconds
    frame = (LOAD * CORES - audio) / (CAMERAS * FRAME_HERTZ)
    landmarks = subjects.convolutions("litert", 0.2 * frame)
    return Models(
        subjects.convolutions("litert", frame - FACES * landmarks.seconds),
        landmarks,
        features,
        subjects.convolutions("onnxruntime", 0.025),
        models_for("onnxruntime").accumulate(STATE),
    )


class Trial:
    """The sources, and the score. An item is its due time, and lateness counts from then."""

    def __init__(self, models, seconds):
        self.models, self.seconds = models, seconds
        self.expected = self.on_time = 0
        self.bulk_ends, self.outputs, self.heard = [], {}, {}

    def begin(self):
        self.start = perf_counter()
        self.scored_from = self.start + WARM_UP
        self.end = self.scored_from + self.seconds

    def _source(self, hertz, phase):
        dues = np.arange(self.start + phase / hertz, self.end, 1 / hertz).tolist()
        self.expected += sum(due >= self.scored_from for due in dues)

        def read():
            for due in dues:
                sleep(max(due - perf_counter(), 0))
                yield due

        return read()

    def cameras(self):
        return [self._source(FRAME_HERTZ, p) for p in np.random.default_rng(0).random(CAMERAS)]

    def microphones(self):
        return [self._source(CHUNK_HERTZ, p) for p in np.random.default_rng(1).random(MICROPHONES)]

    def _finish(self, due, deadline):
        self.on_time += due >= self.scored_from and perf_counter() <= due + deadline

    def saw(self, due, boxes, meshes):
        self._finish(due, FRAME_DEADLINE)
        self.outputs |= {"detector": boxes, "landmarks": meshes[-1]}

    def hear(self, microphone, due, output):
        self._finish(due, CHUNK_DEADLINE)
        self.heard.setdefault(microphone, []).append(output)

    def embedded(self, output):
        self.bulk_ends.append(perf_counter())
        self.outputs["embedder"] = output

    def figures(self):
        for name, output in self.outputs.items():
            getattr(self.models, name).verify(0, output)
        for outputs in self.heard.values():  # Right only if no step was lost.
            total = len(outputs) * self.models.features.answers[0]
            np.testing.assert_allclose(outputs[-1], total**2, atol=1e-2 * np.max(total**2))
        bulk = sum(self.scored_from <= end <= self.end for end in self.bulk_ends)
        missed = self.expected - self.on_time
        return {MISSED: missed, "of": self.expected, BULK: bulk / self.seconds}


async def _with_streams(models, seconds, audio_priority):
    trial = Trial(models, seconds)
    async with asyncedge.open_engine() as engine, anyio.create_task_group() as tasks:
        detector = await engine.load(models.detector.content)
        landmarks = await engine.load(models.landmarks.content)
        features = await engine.load(models.features.content, priority=audio_priority, batching=8)
        recurrent = await engine.load(models.recurrent, priority=audio_priority, batching=8)
        embedder = await engine.load(models.embedder.content, priority=Priority.BACKGROUND)

        async def see(due):
            boxes = (await detector.run(models.detector.inputs[0])).array
            meshes = [(await landmarks.run(models.landmarks.inputs[0])).array for _ in range(FACES)]
            trial.saw(due, boxes, meshes)

        async def hear(microphone, sequence, due):
            result = await sequence.run((await features.run(models.features.inputs[0])).array)
            trial.hear(microphone, due, result["y"])

        async def embed():
            documents = Stream(models.embedder.inputs[:1] * 100_000)
            async with documents.map(embedder).open() as results:
                async for result in results:
                    trial.embedded(result.array)

        trial.begin()
        frames = Stream.merge(*(Stream(camera).latest() for camera in trial.cameras()))
        streams = [frames.drop_stale(FRAME_DEADLINE).map(see, concurrency=CORES, ordered=False)]
        for number, microphone in enumerate(trial.microphones()):
            step = partial(hear, number, recurrent.open_sequence({"next_state": "state"}))
            streams.append(Stream(microphone).prioritize(group=number).map(step, stateful=True))
        tasks.start_soon(embed)
        async with Stream.merge(*streams).open() as results:
            async for _ in results:
                pass
        tasks.cancel_scope.cancel()
    return trial.figures()


async def _by_hand(models, seconds, camera_threads, camera_nice):
    """A pool for each kind of work, ranked by nice values. An item goes to its thread only once.

    Only the newest frame is kept, and one that can no longer be on time is given up.
    """
    trial, loop = Trial(models, seconds), asyncio.get_running_loop()
    detect = peers.thread_safe(models.detector, camera_threads, 1)
    mesh = peers.thread_safe(models.landmarks, camera_threads, 1)
    features, embedder = models.features.raw(1), models.embedder.raw(1)
    recurrent = stock.session(models.recurrent)
    meshes_take = FACES * models.landmarks.seconds
    frame_takes = models.detector.seconds + meshes_take

    def see(due):
        if perf_counter() + frame_takes < due + FRAME_DEADLINE:
            boxes = detect(models.detector.inputs[0])
            if perf_counter() + meshes_take < due + FRAME_DEADLINE:
                return boxes, [mesh(models.landmarks.inputs[0]) for _ in range(FACES)]

    def hear(state):
        return recurrent.run(None, {"x": features(models.features.inputs[0]), "state": state})

    def listen_to(source):
        queue = asyncio.Queue()

        def read():
            for due in source:
                loop.call_soon_threadsafe(queue.put_nowait, due)
            loop.call_soon_threadsafe(queue.put_nowait, None)

        threading.Thread(target=read).start()
        return queue

    async def camera(queue):
        while waiting := [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]:
            for due in list(filter(None, waiting))[-1:]:
                if found := await loop.run_in_executor(video_pool, see, due):
                    trial.saw(due, *found)
            if waiting[-1] is None:
                return

    async def microphone(number, queue):
        state = np.zeros((1, STATE), np.float32)
        while due := await queue.get():
            output, state = await loop.run_in_executor(audio_pool, hear, state)
            trial.hear(number, due, output)

    async def embed():
        while perf_counter() < trial.end:
            trial.embedded(
                await loop.run_in_executor(bulk_pool, embedder, models.embedder.inputs[0])
            )

    def pool(threads, nice):
        return ThreadPoolExecutor(threads, initializer=os.nice, initargs=[nice])

    with (
        pool(camera_threads, camera_nice) as video_pool,
        pool(CORES, 0) as audio_pool,
        pool(CORES, 19) as bulk_pool,
    ):
        trial.begin()
        await asyncio.gather(
            *(camera(listen_to(source)) for source in trial.cameras()),
            *(microphone(n, listen_to(source)) for n, source in enumerate(trial.microphones())),
            *(embed() for _ in range(2 * CORES)),
        )
    return trial.figures()


def cameras_microphones_and_bulk():
    models = _models()

    def contender(run, loop="asyncio", **options):
        return partial(anyio.run, partial(run, models, **options), backend=loop)

    by_hand = {
        f"by hand, {label}": {
            f"camera_nice={nice}": contender(_by_hand, camera_threads=threads, camera_nice=nice)
            for nice in (0, 3)
        }
        for label, threads in [("a thread a core", CORES), ("a thread a camera", CAMERAS)]
    }
    contenders = {
        name: {
            f"audio={priority.name}": contender(
                _with_streams, name.split()[-1], audio_priority=priority
            )
            for priority in (Priority.URGENT, Priority.NORMAL)
        }
        for name in OURS
    } | by_hand
    title = f"Four cameras and eight microphones that need {models.load:.0%} of the cores, and bulk"
    race = compare(title, contenders, tune=lambda f: (-f[MISSED], f[BULK]), seconds=2.5)
    best = min(by_hand, key=lambda name: statistics.median(race.of(name, MISSED)))
    # Beside a peer that misses nothing, only missing nothing passes.
    missed = [max(count, 1) for count in race.of(best, MISSED)]
    bulk = [max(rate, 1e-9) for rate in race.of(best, BULK)]
    race.check("T10", "missed deadlines over the best peer's", MISSED, "<=", 0.1, missed)
    return race.check("T10", "bulk throughput over that peer's", BULK, ">=", 1, bulk)


async def _unchanged(item):
    return item


STAGES = {
    "async map, us": lambda stream: stream.map(_unchanged),
    "plain map, us": lambda stream: stream.map(abs),
    "8 at once, us": lambda stream: stream.map(_unchanged, concurrency=8),
    "flat_map, us": lambda stream: stream.flat_map(lambda item: [item]),
    "buffer, us": lambda stream: stream.buffer(8),
    "with a deadline, us": lambda stream: stream.drop_stale(60).map(_unchanged),
}


async def _stage_costs(_, items=3000, depth=3):
    async def seconds(stream):
        start = perf_counter()
        async with stream.open() as results:
            delivered = [item async for item in results]
        elapsed = perf_counter() - start
        assert delivered == list(range(items))
        return elapsed

    bare, costs = await seconds(Stream(range(items))), {}
    for name, add in STAGES.items():
        stream = Stream(range(items))
        for _ in range(depth):
            stream = add(stream)
        costs[name] = 1e6 * (await seconds(stream) - bare) / (depth * items)
    return costs


def stage_cost():
    contenders = on_both_loops(_stage_costs)
    race = compare("What a stage that does nothing adds to each item", contenders)
    for name in STAGES:
        race.check("Stage cost", name, name, "<=", 30)
    return race


BENCHMARKS = [cameras_microphones_and_bulk, stage_cost]
