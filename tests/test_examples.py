"""The examples, run as their users would run them."""

import asyncio
import contextlib
import json
import re
import runpy
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from asyncedge import Stream

from . import stock
from .helpers import FOR_EVER, ROOT, eventually
from .models import models_for

pytestmark = pytest.mark.corpus

SIZE = (640, 512)


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def make_video(path, corpus, photos):
    """Half a second of each photo, at the top left so that it keeps its coordinates."""
    import av

    with av.open(path, "w") as video:
        stream = video.add_stream("h264", rate=10, width=SIZE[0], height=SIZE[1])
        for photo in photos:
            with Image.open(corpus / "inputs" / f"{photo}.png") as image:
                canvas = image.convert("RGB").crop((0, 0, *SIZE))
            for _ in range(5):
                video.mux(stream.encode(av.VideoFrame.from_image(canvas)))
        video.mux(stream.encode())
    return path


def test_camera_finds_and_draws_the_faces_of_each_source(corpus, tmp_path):
    import av

    door = make_video(tmp_path / "door.mp4", corpus, ["two_faces_composite", "coffee", "astronaut"])
    desk = make_video(tmp_path / "desk.mp4", corpus, ["coffee", "astronaut"])
    printed = run_example("camera", corpus / "models", tmp_path / "out", door, desk)
    changes = re.findall(r"(\w+)\.mp4 (\S+) s: (\d) face", printed)
    assert sorted(changes) == [
        ("desk", "0.00", "0"),
        ("desk", "0.50", "1"),
        ("door", "0.00", "2"),
        ("door", "0.50", "0"),
        ("door", "1.00", "1"),
    ]

    with av.open(tmp_path / "out/0.mp4") as video:
        frames = list(video.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(15) / 10)

    def has_landmarks(frame, x, y):
        red, green, blue = frame.to_ndarray(format="rgb24").astype(int).transpose(2, 0, 1)
        return (green > np.maximum(red, blue) + 40)[y - 8 : y + 8, x - 8 : x + 8].any()

    noses = [(486, 172), (158, 145), (223, 131)]
    found = [[has_landmarks(frames[number], *nose) for nose in noses] for number in (2, 7, 12)]
    assert found == [[True, True, False], [False, False, False], [False, False, True]]


async def test_camera_puts_landmarks_where_the_stock_runtime_does(corpus, engine):
    camera, name = example("camera"), "inputs/two_faces_composite.png"
    detector = await engine.load(corpus / "models/face_detection_short_range.tflite")
    landmarks = await engine.load(corpus / "models/face_landmark.tflite")
    with Image.open(corpus / name) as image:
        frame = camera["Frame"](0, 0.0, image.convert("RGB"))
    frame = camera["crop_faces"]((frame, await detector.run(camera["detector_input"](frame))))
    frame = await camera["add_landmarks"](landmarks, frame)
    observed = json.loads((corpus / "manifest.json").read_text())[name]["observed"]
    expected = observed["face_detection_short_range.tflite -> face_landmark.tflite"]
    for face, known in zip(frame.faces, expected, strict=True):
        points = [known["face_landmark"][key] for key in ("nose_tip_1", "eye_33", "eye_263")]
        np.testing.assert_allclose(face.box, known["box_xyxy"], atol=3)
        np.testing.assert_allclose(face.points[[1, 33, 263]], points, atol=3)


def test_voice_prints_the_speech_and_the_sounds_of_each_recording(corpus):
    names = ["stream_silence_yes_silence_no_noise.wav", "noise_1000ms.wav", "yes_1000ms.wav"]
    printed = run_example("voice", corpus / "models", *(corpus / "inputs" / n for n in names))

    def segments(name):
        return np.array(re.findall(rf"{name} (\S+)-(\S+) s: speech", printed), float)

    def sounds(name):
        return re.findall(rf"{name} second \d: sounds like (.+)", printed)

    # Within two of the detector's steps, since it hears the denoised audio.
    np.testing.assert_allclose(segments(names[0]), [[1.47, 1.89], [3.49, 3.84]], atol=0.065)
    assert [len(segments(name)) for name in names] == [2, 0, 1]
    assert sounds(names[0]) == ["Silence", "Speech", "Silence", "Speech", "Pink noise"]
    assert [sounds(name) for name in names[1:]] == [["Pink noise"], ["Speech"]]


async def test_voice_denoises_two_recordings_without_mixing_their_state(corpus, engine):
    voice = example("voice")
    first = await engine.load(corpus / "models/dtln_1.tflite")
    second = await engine.load(corpus / "models/dtln_2.tflite")

    def denoised(name):
        masker = first.open_sequence({"Identity_1": "input_3"})
        refiner = second.open_sequence({"Identity_1": "input_5"})
        audio = Stream(voice["read_wav"](corpus / "inputs" / name))
        return voice["denoised"](audio, masker, refiner)

    other = denoised("stream_silence_yes_silence_no_noise.wav").filter(lambda _: False)
    async with denoised("speech_noisy_5db.wav").merge(other).open() as hops:
        heard = np.concatenate([hop async for hop in hops])[384:]
    clean = np.concatenate(list(voice["read_wav"](corpus / "inputs/speech_16k.wav")))[: len(heard)]
    target = clean * (heard @ clean) / (clean @ clean)
    si_sdr = 10 * np.log10(np.sum(target**2) / np.sum((heard - target) ** 2))
    assert si_sdr == pytest.approx(17, abs=0.3)


@pytest.fixture
def service(minilm, tmp_path):
    """Runs `await test(client, state)` against a real server with a queue of four."""
    import httpx
    import uvicorn

    (tmp_path / "model.onnx").symlink_to(minilm("onnx/model.onnx"))
    (tmp_path / "tokenizer.json").symlink_to(minilm("tokenizer.json"))
    app = example("web_service")["create_app"](tmp_path, max_queue=4)

    async def serve(test):
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            serving = asyncio.create_task(server.serve([listener]))
            try:
                await eventually(lambda: server.started)
                async with httpx.AsyncClient(
                    base_url=address, trust_env=False, timeout=60
                ) as client:
                    await test(client, app.state)
            finally:
                server.should_exit = True
                await serving

    return lambda test: asyncio.run(serve(test))


@contextlib.asynccontextmanager
async def every_core_taken(engine):
    async with await engine.load(models_for("onnxruntime").count_to(), priority=0) as hog:
        for _ in range(engine.cores + 1):
            hog.submit(FOR_EVER)
        await eventually(lambda: hog.statistics().running)
        yield


def post(client, text):
    return asyncio.create_task(client.post("/embed", json={"text": text}))


def test_web_service_batches_what_waits_and_refuses_the_rest(service, minilm):
    texts = ["the cat sleeps", "a kitten naps", "interest rates rose", "hello world"]

    async def test(client, state):
        async with every_core_taken(state.engine):
            posts = [post(client, text) for text in texts]
            await eventually(lambda: state.model.statistics().queued == 4)
            refused = await post(client, "one too many")
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        cat, kitten, rates, hello = [np.array((await p).json()["embedding"]) for p in posts]
        assert state.model.statistics().runs < 4
        assert cat @ kitten > 0.5 > cat @ rates
        ids = np.array([[101, 7592, 2088, 102]])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        alone = stock.session(minilm("onnx/model.onnx")).run(None, inputs)[0][0].mean(axis=0)
        np.testing.assert_allclose(hello, alone / np.linalg.norm(alone), atol=1e-4)
        assert (await client.post("/embed", json={})).status_code == 422

    service(test)


def test_web_service_cancels_the_inference_of_a_client_that_has_gone(service, caplog):
    async def test(client, state):
        async with every_core_taken(state.engine):
            abandoned = post(client, "never mind")
            await eventually(lambda: state.model.statistics().queued)
            abandoned.cancel()
            await eventually(lambda: state.model.statistics().cancelled)
        assert (await post(client, "still there?")).status_code == 200
        assert state.model.statistics().completed == 1

    service(test)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
