"""Find faces and their landmarks in several videos or cameras at once, and draw them.

    python examples/camera.py MODELS OUTPUT door.mp4 /dev/video0 ...

It writes OUTPUT/0.mp4, OUTPUT/1.mp4 and so on. Every frame of a file is processed; a camera's
are dropped when the models fall behind. Ctrl-C stops it.

MODELS is a folder with face_detection_short_range.tflite and face_landmark.tflite. Both are
MediaPipe's (https://github.com/google-ai-edge/mediapipe, Apache-2.0), from
mediapipe/modules/face_detection and mediapipe/modules/face_landmark at commit e6c19885.
"""

import argparse
import contextlib
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import trio
from PIL import Image, ImageDraw

import asyncedge
from asyncedge import Stream

ANCHORS = np.array(
    [
        ((x + 0.5) / cells, (y + 0.5) / cells)
        for cells, each in ((16, 2), (8, 6))
        for y, x, _ in np.ndindex(cells, cells, each)
    ]
)


@dataclass
class Face:
    box: np.ndarray
    corner: list[int]
    side: int
    crop: np.ndarray
    points: np.ndarray | None = None


@dataclass
class Frame:
    source: int
    seconds: float
    image: Image.Image
    faces: list[Face] = field(default_factory=list)


def read_frames(source, address):
    """It blocks, so the stream reads it in a thread."""
    with av.open(address, format="v4l2" if address.startswith("/dev/video") else None) as video:
        first, rate = None, video.streams.video[0].guessed_rate or 25
        for number, frame in enumerate(video.decode(video=0)):
            seconds = float(number / rate) if frame.time is None else frame.time
            first = seconds if first is None else first
            yield Frame(source, seconds - first, frame.to_image())


def square(image, corner, side, size):
    part = image.crop((*corner, corner[0] + side, corner[1] + side))
    return np.asarray(part.resize((size, size), Image.Resampling.BILINEAR), np.float32)[None]


def detector_input(frame):
    return square(frame.image, (0, 0), max(frame.image.size), 128) / 127.5 - 1


def overlap(a, b):
    shared = np.prod(np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0, None))
    return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)


def crop_faces(detected):
    frame, result = detected
    logits, boxes = result["classificators"][0, :, 0], result["regressors"][0, :, :4] / 128
    scale = max(frame.image.size)
    for index in sorted(np.flatnonzero(logits > 0), key=lambda index: -logits[index]):
        centre, size = (boxes[index, :2] + ANCHORS[index]) * scale, boxes[index, 2:] * scale
        box = np.concatenate([centre - size / 2, centre + size / 2])
        if size.min() > 1 and all(overlap(box, face.box) < 0.3 for face in frame.faces):
            side = round(1.5 * size.max())
            corner = np.round(centre - side / 2).astype(int).tolist()
            crop = square(frame.image, corner, side, 192) / 255
            frame.faces.append(Face(box, corner, side, crop))
    return frame


async def add_landmarks(model, frame):
    for face in frame.faces:
        result = await model.run(face.crop)
        if result["conv2d_31"].item() > 0:
            face.points = result["conv2d_21"].reshape(-1, 3)[:, :2] / 192 * face.side + face.corner
    frame.faces = [face for face in frame.faces if face.points is not None]
    return frame


def record(videos, frame):
    pen = ImageDraw.Draw(frame.image)
    for face in frame.faces:
        pen.rectangle(face.box.tolist(), outline="red", width=2)
        for point in face.points.tolist():
            pen.circle(point, 1, fill="lime")
    video = videos[frame.source]
    if not video.streams:
        width, height = (length // 2 * 2 for length in frame.image.size)  # H.264 needs even ones.
        video.add_stream("h264", width=width, height=height, time_base=Fraction(1, 1000))
    picture = av.VideoFrame.from_image(frame.image)
    picture.pts, picture.time_base = round(1000 * frame.seconds), Fraction(1, 1000)
    video.mux(video.streams[0].encode(picture))
    return frame


@contextlib.contextmanager
def open_video(path):
    with av.open(path, "w") as video:
        try:
            yield video
        finally:
            for stream in video.streams:
                video.mux(stream.encode())  # What the encoder still holds.


def frames(source, address):
    stream = Stream(read_frames(source, address), name=address).prioritize(group=source)
    return stream if Path(address).is_file() else stream.latest().drop_stale(0.5)


async def main(models, output, addresses):
    output.mkdir(parents=True, exist_ok=True)
    async with asyncedge.open_engine() as engine, contextlib.AsyncExitStack() as stack:
        detector = await engine.load(models / "face_detection_short_range.tflite")
        landmarks = await engine.load(models / "face_landmark.tflite", batching=8)
        sources = range(len(addresses))
        videos = [stack.enter_context(open_video(output / f"{n}.mp4")) for n in sources]
        stream = (
            Stream.merge(*map(frames, sources, addresses))
            .map(detector, inputs=detector_input, concurrency=4)
            .map(crop_faces)
            .map(partial(add_landmarks, landmarks), concurrency=4)
            .map(partial(record, videos), blocking=True)
        )
        counts = {}
        async with stream.open() as results:
            async for frame in results:
                if counts.get(frame.source) != len(frame.faces):
                    counts[frame.source] = len(frame.faces)
                    print(f"{addresses[frame.source]} {frame.seconds:.2f} s: ", end="")
                    print(f"{len(frame.faces)} face(s)")
        for name, stage in results.statistics().items():
            print(f"{stage.busy:4.0%} busy, {stage.taken} taken, {stage.dropped} dropped: {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("sources", nargs="+")
    arguments = parser.parse_args()
    with contextlib.suppress(KeyboardInterrupt):
        trio.run(main, arguments.models, arguments.output, arguments.sources)
