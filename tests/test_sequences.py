import gc
import threading
import wave

import anyio
import numpy as np
import pytest

from asyncedge import (
    Batching,
    ClosedError,
    DeadlineExceeded,
    InferenceError,
    InputError,
    StateLost,
    TensorBuffer,
)
from asyncedge._monitor import monitor
from asyncedge._tensors import binding
from asyncedge._workers import dispatcher, job

from . import stock
from .fakes import FakeProgram, tag
from .helpers import both_loops, eventually, only, tflite_runtimes
from .models import onnx, random_rows, tflite

FEEDS = {"next_state": "state"}


async def total(sequence, x):
    return (await sequence.run([[x]]))["next_state"].item()


@both_loops
async def test_interleaved_streams_each_match_their_run_alone(load, models):
    model = await load(models.accumulate(8), batching=8)

    async def stream(seed):
        steps = random_rows(30, 1, 8, seed=seed)
        async with model.open_sequence(FEEDS) as sequence:
            for x, expected in zip(steps, steps.cumsum(axis=0), strict=True):
                result = await sequence.run({"x": x})
                np.testing.assert_array_equal(result["y"], expected**2)
                result["next_state"][:] = 99

    async with anyio.create_task_group() as tasks:
        for seed in range(200):
            tasks.start_soon(stream, seed)
    assert model.statistics().runs < 3000


async def test_initial_state_reset_and_close(load, models):
    sequence = (await load(models.accumulate(1))).open_sequence(FEEDS, initial={"state": [[10]]})
    assert [await total(sequence, 1), await total(sequence, 2)] == [11, 13]
    sequence.reset()
    assert await total(sequence, 1) == 11
    await sequence.aclose()
    with pytest.raises(ClosedError):
        await total(sequence, 1)


def test_concurrent_steps_run_in_the_order_of_asking(load, models):
    async def main():
        sequence = (await load(models.accumulate(1))).open_sequence(FEEDS)
        totals = {}

        async def step(n):
            totals[n] = await total(sequence, n)

        async with anyio.create_task_group() as tasks:
            for n in range(30):
                tasks.start_soon(step, n)
        assert totals == {n: n * (n + 1) / 2 for n in range(30)}

    anyio.run(main, backend="asyncio")  # Which, unlike trio, starts tasks in order.


@both_loops
async def test_a_step_that_raised_leaves_tensor_state_as_it_was(load, models):
    sequence = (await load(models.accumulate(2))).open_sequence(FEEDS)
    await sequence.run([[1, 1]])
    with pytest.raises(InputError):
        await sequence.run([[1]])
    with pytest.raises(DeadlineExceeded):
        await sequence.run([[1, 1]], timeout=0)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await sequence.run([[1, 1]])
    assert (await sequence.run([[1, 1]]))["next_state"].tolist() == [[2, 2]]


async def test_mistakes(load, models):
    model = await load(models.accumulate(1))
    for state, initial in [
        ({"state": "next_state"}, None),
        (FEEDS, {"x": [[0]]}),
        (FEEDS, {"state": 1}),
    ]:
        with pytest.raises(InputError, match="state"):
            model.open_sequence(state, initial)
    with pytest.raises(InputError, match="feeds"):
        await model.open_sequence(FEEDS).run({"x": [[1]], "state": [[1]]})


@tflite_runtimes
async def test_quantized_state_starts_at_a_real_zero(load):
    model = await load(tflite.identity((1,), "int8", (0.5, -10)), float_io=True)
    assert (await model.open_sequence({"y": "x"}).run({})).array == 0


@tflite_runtimes
async def test_resource_variables_belong_to_their_sequence(load):
    model = await load(tflite.running_total())
    async with model.open_sequence() as first, model.open_sequence() as second:
        for step in (1, 2, 3):
            assert (await first.run([1])).array == step
            assert (await model.run([5])).array == 5
            assert (await second.run([10])).array == 10 * step
        first.reset()
        assert ((await first.run([1])).array, (await second.run([10])).array) == (1, 40)
    assert (await model.run([5])).array == 5


async def test_variable_tensors_belong_to_their_sequence(engine):
    model = await engine.load(tflite.lstm())
    alone = stock.interpreter(tflite.lstm())
    async with model.open_sequence() as sequence:
        for x in random_rows(3, 1, 3, 4):
            alone.set_tensor(0, x)
            alone.invoke()
            expected = alone.get_tensor(alone.get_output_details()[0]["index"])
            np.testing.assert_array_equal((await sequence.run(x)).array, expected)
            await model.run(x)


@both_loops
async def test_hidden_state_is_lost_only_by_a_step_that_started(load_fake, one_core):
    model, fake = await load_fake(one_core, FakeProgram(hidden_state=True))
    sequence = model.open_sequence()
    await fake.hold(model, 0)
    with pytest.raises(DeadlineExceeded):
        await sequence.run(tag(1), timeout=0.001)
    fake.release()
    await sequence.run(tag(1))

    fake.failing.add(2)
    with pytest.raises(InferenceError):
        await sequence.run(tag(2))
    with pytest.raises(StateLost):
        await sequence.run(tag(1))
    sequence.reset()

    fake.held.add(3)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(sequence.run, tag(3))
        await eventually(lambda: fake.active)
        with pytest.raises(DeadlineExceeded):
            await sequence.run(tag(1), timeout=0.001)
        tasks.cancel_scope.cancel()
    with pytest.raises(StateLost):
        await sequence.run(tag(1))
    sequence.reset()
    await sequence.run(tag(1))


async def test_a_step_cancelled_as_it_starts_inherits_no_state(engine, monkeypatch):
    model = await engine.load(tflite.running_total())
    async with model.open_sequence() as earlier:
        await earlier.run([100])
    sequence, is_starting, may_start = model.open_sequence(), threading.Event(), threading.Event()
    monkeypatch.setattr(
        dispatcher, "Job", lambda *a: (is_starting.set(), may_start.wait(60), job.Job(*a))[-1]
    )
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(sequence.run, [1])
        await eventually(is_starting.is_set)
        tasks.cancel_scope.cancel()
    may_start.set()
    with pytest.raises(StateLost):
        await sequence.run([1])


async def test_forgotten_sequences_give_up_their_instances(load_fake, one_core):
    model, fake = await load_fake(one_core, FakeProgram(hidden_state=True))
    sequences = [model.open_sequence() for _ in range(20)]
    for sequence in sequences:
        await sequence.run(tag(1))
    assert fake.instances == 20
    del sequences, sequence
    gc.collect()
    await model.run(tag(1))
    await eventually(lambda: fake.instances <= 2)


def read_wav(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768)


async def denoise(stages, noisy):
    (mask, mask_state), (block, block_state) = (list(model.outputs) for model in stages)
    feeds = [{mask_state: list(stages[0].inputs)[1]}, {block_state: list(stages[1].inputs)[1]}]
    padded = np.pad(noisy, (384, 512))
    clean = np.zeros_like(padded)
    first, second = (model.open_sequence(f) for model, f in zip(stages, feeds, strict=True))
    for start in range(0, len(padded) - 511, 128):
        spectrum = np.fft.rfft(padded[start : start + 512])
        spectrum = spectrum * (await first.run(np.abs(spectrum)[None, None]))[mask]
        clean[start : start + 512] += (await second.run(np.fft.irfft(spectrum)))[block].ravel()
    return clean[384 : 384 + len(noisy)]


@pytest.mark.corpus
@pytest.mark.parametrize("suffix", ["tflite", "onnx"])
async def test_dtln_denoises_beside_other_streams(engine, corpus, suffix):
    stages = [await engine.load(corpus / f"models/dtln_{n}.{suffix}") for n in (1, 2)]
    noisy, speech = (read_wav(corpus / f"inputs/speech_{n}.wav") for n in ("noisy_5db", "16k"))
    async with anyio.create_task_group() as tasks:
        for other in (noisy[::-1], speech):
            tasks.start_soon(denoise, stages, other)
        clean = await denoise(stages, noisy)
    target = clean @ speech / (speech @ speech) * speech
    assert round(10 * np.log10((target**2).sum() / ((clean - target) ** 2).sum()), 1) >= 17


@pytest.mark.corpus
async def test_four_microphones_share_silero_in_batches(engine, corpus):
    path = corpus / "models/silero_vad.onnx"
    zero = np.zeros((2, 1, 128), np.float32)
    example = {"input": np.zeros((1, 576)), "state": zero, "sr": 16000}
    batching = Batching(4, axes={"state": 1, "stateN": 1, "sr": None}, example=example)
    model, alone = await engine.load(path, batching=batching), stock.session(str(path))

    async def listen(name):
        audio, state, results = np.pad(read_wav(corpus / "inputs" / name), (64, 0)), zero, []
        steps = [
            {"input": audio[None, start : start + 576], "sr": np.array(16000)}
            for start in range(0, len(audio) - 576, 512)
        ]
        async with model.open_sequence({"stateN": "state"}) as sequence:
            results = [await sequence.run(step) for step in steps]
        for step, result in zip(steps, results, strict=True):
            expected, state = alone.run(None, step | {"state": state})
            np.testing.assert_allclose(result["output"], expected, atol=1e-4)

    async with anyio.create_task_group() as tasks:
        for name in ("speech_16k", "speech_noisy_5db", "yes_1000ms", "noise_1000ms"):
            tasks.start_soon(listen, f"{name}.wav")
    assert model.statistics().runs < model.statistics().completed


@pytest.mark.parametrize("ending", ["reset", "aclose"])
async def test_a_waiting_step_keeps_its_state_whatever_follows(load_fake, one_core, ending):
    sequence = (await one_core.load(tflite.running_total())).open_sequence()
    await sequence.run([3])
    blocker, fake = await load_fake(one_core)
    await fake.hold(blocker, 0)

    async def step():
        assert (await sequence.run([1])).array == 4

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(step)
        await eventually(lambda: one_core.statistics().queued)
        sequence.reset() if ending == "reset" else await sequence.aclose()
        fake.release()


async def test_thousands_of_sequences_may_be_dropped_inside_the_monitor(load_fake, engine):
    model, _ = await load_fake(engine)
    sequences = [model.open_sequence() for _ in range(3000)]
    with monitor:  # As a collection might.
        sequences.clear()
    assert not model._actor.replicas.seats


async def test_large_state_is_copied_once_a_step_and_is_not_the_callers(load, models, monkeypatch):
    model = await load(models.accumulate(10_000))
    x = TensorBuffer.from_array(np.ones((1, 10_000), np.float32))
    async with model.open_sequence({"next_state": "state"}) as sequence:
        (await sequence.run(x))["next_state"][...] = 0
        monkeypatch.delattr(binding, "conform")
        assert ((await sequence.run(x))["next_state"] == 2).all()


@only("onnxruntime")
async def test_state_may_be_text(load):
    before, x, y = (onnx.value(name, (1,), object) for name in ("before", "x", "y"))
    model = await load(
        onnx.build([onnx.node("StringConcat", ["before", "x"], ["y"])], [before, x], [y])
    )
    async with model.open_sequence({"y": "before"}) as sequence:
        assert [(await sequence.run([word])).array.item() for word in "ab"] == ["a", "ab"]
