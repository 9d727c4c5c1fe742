"""Denoise several recordings at once, find the speech in them, and name their sounds.

    python examples/voice.py MODELS kitchen.wav hall.wav ...

The recordings are 16 kHz, 16-bit and mono. MODELS is a folder with:

- dtln_1.tflite and dtln_2.tflite: model_1.tflite and model_2.tflite in pretrained_model of
  https://github.com/breizhn/DTLN (MIT).
- silero_vad.onnx: in src/silero_vad/data of https://github.com/snakers4/silero-vad (MIT).
- yamnet.tflite: yamnet_audio_classifier_with_metadata.tflite in
  tensorflow_lite_support/cc/test/testdata/task/audio of
  https://github.com/tensorflow/tflite-support (Apache-2.0).
"""

import argparse
import contextlib
import itertools
import wave
import zipfile
from pathlib import Path

import numpy as np
import trio

import asyncedge
from asyncedge import Batching, Stream

RATE = 16000
BLOCK, HOP = 512, 128  # DTLN's. Its output lags by their difference.
CONTEXT, STEP = 64, 512  # Silero's. Without the context it finds nothing.
SHORTEST = 0.25  # Seconds of speech. The denoiser can make a brief noise pass for some.
CLIP = 15600  # YAMNet's.


def read_wav(path):
    """It stands for a microphone: a blocking read of a tenth of a second at a time."""
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getsampwidth(), file.getnchannels()) != (RATE, 2, 1):
            raise ValueError(f"{path} is not 16 kHz, 16-bit and mono")
        while data := file.readframes(RATE // 10):
            yield np.frombuffer(data, "<i2").astype(np.float32) / 32768


def denoised(audio, masker, refiner):
    mixed = np.zeros(BLOCK, np.float32)

    async def denoise(block):
        nonlocal mixed
        spectrum = np.fft.rfft(block)[None, None]
        mask = (await masker.run(np.abs(spectrum)))["Identity"]
        clean = (await refiner.run(np.fft.irfft(spectrum * mask)))["Identity"]
        mixed = np.concatenate([mixed[HOP:], np.zeros(HOP, np.float32)]) + clean[0, 0]
        return mixed[:HOP]

    return audio.window(BLOCK, HOP, pad=True).map(denoise, stateful=True)


def vad_input(window):
    return {"input": window[None], "sr": RATE}


def speech(audio, vad, name):
    times = (max(n * STEP - (BLOCK - HOP), 0) / RATE for n in itertools.count())
    start = None

    def segments(step):
        nonlocal start
        now, speaking = next(times), step[1]["output"].item() > 0.5
        began, start = start, ((now if start is None else start) if speaking else None)
        if not speaking and began is not None and now - began > SHORTEST:
            yield f"{name} {began:.2f}-{now:.2f} s: speech"

    windows = audio.window(CONTEXT + STEP, STEP, pad=True)
    return windows.map(vad, inputs=vad_input, name="vad").flat_map(segments, stateful=True)


def then_silence(chunks):
    """So that speech which lasts to the end of a recording ends too."""
    yield from chunks
    yield np.zeros(RATE, np.float32)


def sounds(audio, yamnet, labels, name):
    seconds = itertools.count()

    def describe(result):
        return f"{name} second {next(seconds)}: sounds like {labels[result.array.argmax()]}"

    return audio.window(CLIP, RATE).map(yamnet).map(describe, stateful=True)


async def main(models, paths):
    with zipfile.ZipFile(models / "yamnet.tflite") as metadata:
        labels = metadata.read("yamnet_label_list.txt").decode().splitlines()
    example = vad_input(np.zeros(CONTEXT + STEP)) | {"state": np.zeros((2, 1, 128))}
    batching = Batching(16, axes={"state": 1, "stateN": 1, "sr": None}, example=example)
    async with asyncedge.open_engine() as engine, contextlib.AsyncExitStack() as stack:
        dtln_1 = await engine.load(models / "dtln_1.tflite")
        dtln_2 = await engine.load(models / "dtln_2.tflite")
        silero = await engine.load(models / "silero_vad.onnx", batching=batching)
        yamnet = await engine.load(models / "yamnet.tflite")
        streams = []
        for path in paths:  # They share the models, and each has its own state.
            masker = await stack.enter_async_context(
                dtln_1.open_sequence({"Identity_1": "input_3"})
            )
            refiner = await stack.enter_async_context(
                dtln_2.open_sequence({"Identity_1": "input_5"})
            )
            vad = await stack.enter_async_context(silero.open_sequence({"stateN": "state"}))
            clean = denoised(Stream(then_silence(read_wav(path))), masker, refiner)
            streams.append(speech(clean, vad, path.name))
            # From the raw audio, since the denoiser takes out all but speech.
            streams.append(sounds(Stream(read_wav(path)), yamnet, labels, path.name))
        async with Stream.merge(*streams).open() as lines:
            async for line in lines:
                print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", type=Path)
    parser.add_argument("recordings", type=Path, nargs="+")
    arguments = parser.parse_args()
    trio.run(main, arguments.models, arguments.recordings)
