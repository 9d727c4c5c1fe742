import ctypes
import gc
import json
import os
import shutil
import subprocess

import numpy as np
import pytest

import asyncedge
from asyncedge import Device, DeviceError, InputError, LoadError, OpEvent, TensorBuffer, _platform
from asyncedge._backends.onnx import providers
from asyncedge._cli import main
from asyncedge._devices import choice, nnapi, probe
from asyncedge._tensors.resident import Resident

from . import stock
from .helpers import ROOT, assert_same, only, python, stoppable_runtimes
from .models import random_rows, random_weights, tflite


@pytest.fixture
def compiled(tmp_path):
    def compiled(name):
        if not shutil.which("cc"):
            pytest.skip("no C compiler")
        library = tmp_path / f"lib{name}.so"
        source = ROOT / f"tests/native/{name}.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        return str(library)

    return compiled


@pytest.fixture
def gpu(runtime):
    for device in asyncedge.devices():
        if device.kind == "gpu" and runtime in device.runtimes:
            return device
    pytest.skip("no GPU, not even a software one")


def test_the_cpu_is_always_there_and_software_is_never_best(capsys):
    devices = asyncedge.devices()
    assert [device.name for device in devices if device.kind == "cpu"] == ["cpu"]
    assert not asyncedge.best_device().is_software
    real = [device for device in devices if device.kind != "cpu" and not device.is_software]
    assert asyncedge.has_hardware_acceleration() == bool(real)
    assert main(["devices", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["devices"]
    assert [device["name"] for device in listed] == [device.name for device in devices]
    assert main(["devices"]) == 0


@pytest.mark.parametrize("device", ["nnapi", "npu", "no such thing", ["npu", "nnapi"], []])
async def test_a_device_that_is_not_there_is_an_error(load, models, device):
    with pytest.raises(DeviceError):
        await load(models.identity((1,)), device=device)


@only("onnxruntime")
@pytest.mark.thread_only
async def test_cuda_where_there_is_none(load, models, monkeypatch):
    cuda = Device(name="cuda", kind="gpu", provider="cuda", runtimes=("onnxruntime",))
    content = models.dense(random_weights(4, 4))
    for device in ("cuda", cuda):
        with pytest.raises(DeviceError, match="cuda"):
            await load(content, device=device)
    model = await load(content, device=["cuda", cuda, "cpu"])
    assert (model.device.kind, model.placement.primary) == ("cpu", "cpu")
    assert not model.placement.fully_accelerated
    # As onnxruntime-gpu does on a machine with no driver, it offers CUDA and then uses the CPU.
    monkeypatch.setattr(providers, "choose", lambda *_: ["CPUExecutionProvider"])
    assert "took none of its ops" in probe.fault(cuda)


@stoppable_runtimes
def test_with_no_gpu_the_next_choice_serves(runtime):
    code = """
    import sys, trio, asyncedge
    from tests.models import models_for, random_weights
    content = models_for(sys.argv[1]).dense(random_weights(4, 4))
    async def main():
        async with asyncedge.open_engine() as engine:
            model = await engine.load(content, device=["gpu", "cpu"])
            print(model.placement.primary, [device.kind for device in asyncedge.devices()])
            await engine.load(content, device="gpu")
    trio.run(main)
    """
    done = python(code, runtime, env={"VK_DRIVER_FILES": "/none"})
    assert done.stdout == "cpu ['cpu']\n"
    assert done.stderr.startswith("Traceback")
    assert "DeviceError" in done.stderr


def test_only_a_drivers_own_lines_are_held_back(capfd):
    with _platform.without_driver_chatter:
        os.write(2, b"Warning: there is no driver\n    at operator() (backend.cpp:1)\n\nmine\n")
    assert capfd.readouterr().err == "mine\n"


@stoppable_runtimes
async def test_a_gpu_gives_the_cpus_answers_quietly(load, models, gpu, capfd):
    content = models.dense(random_weights(16, 32, 8))
    for device in (gpu, "gpu"):
        model = await load(content, device=device, batching=4)
        assert model.placement.fully_accelerated
        assert model.placement.primary == gpu.provider
        inputs = [random_rows(rows, 16, seed=rows) for rows in (1, 3, 1, 1, 6)]
        results = [await request.result() for request in [model.submit(x) for x in inputs]]
        assert capfd.readouterr().err == ""
        for x, result in zip(inputs, results, strict=True):
            assert_same(result, stock.run(content, {"x": x}), 1e-3)
        capfd.readouterr()
    assert (await load(content)).device.is_software is False


@stoppable_runtimes
@pytest.mark.thread_only
async def test_a_chain_stays_in_the_gpus_memory(load, models, runtime, gpu, monkeypatch):
    downloads, download = [], Resident.download
    monkeypatch.setattr(Resident, "download", lambda *a: downloads.append(1) or download(*a))
    contents = [models.dense(random_weights(8, 8, seed=seed), batch=1) for seed in (0, 1)]
    first, second = [await load(content, device=gpu) for content in contents]
    on_cpu = await load(contents[1], device="cpu")
    assert (await first.buffer_requirements()).outputs["y"].memory_kinds[0] == gpu.provider
    middle = TensorBuffer.allocate((1, 8), "float32")
    for seed in range(3):
        x = random_rows(1, 8, seed=seed)
        between = stock.run(contents[0], {"x": x})["y"]
        expected = stock.run(contents[1], {"x": between})
        downloads.clear()
        writer = first.submit(x, out={"y": middle})
        assert_same(await second.run(middle), expected, 1e-3)
        assert not downloads
        assert (await writer.result()).natively_async == (runtime == "litert")
        assert_same(await on_cpu.run(middle), expected, 1e-3)
        async with middle.lock_for_write() as array:
            np.testing.assert_allclose(array, between, atol=1e-3)
            array[:] = 0
        assert not (await second.run(middle)).array.any()


@only("litert")
async def test_placement_shows_what_fell_back_to_the_cpu(load, gpu):
    g = tflite.Builder().graph()
    x = g.op("TANH", [g.op("ABS", [g.input("x", (1, 4))], (1, 4))], (1, 4))
    model = await load(g.finish(g.op("MATRIX_DIAG", [x], (1, 4, 4))).build(), device=gpu)
    assert model.placement.breakdown == [(gpu.provider, 2), ("cpu", 1)]
    assert not model.placement.fully_accelerated
    np.testing.assert_allclose((await model.run([[-1] * 4])).array[0], np.eye(4) * np.tanh(1), 1e-3)
    with pytest.raises(DeviceError):
        await load(tflite.nonzero(), device=gpu)


@stoppable_runtimes
async def test_a_gpus_ops_are_timed(engine, load, models, gpu):
    model = await load(models.dense(random_weights(8, 8), batch=1), device=gpu)
    async with engine.open_events(ops=True) as events:
        await model.run(random_rows(1, 8))
    assert gpu.provider in {e.provider for e in events.drain() if isinstance(e, OpEvent)}


@only("litert")
async def test_accelerator_metrics_and_compilations(make_engine, models, gpu, tmp_path):
    engine = make_engine(cache_dir=tmp_path)
    for device in (gpu, "cpu"):
        model = await engine.load(models.dense(random_weights(8, 8), batch=1), device=device)
        await model.start_metrics(1)
        await model.run(random_rows(1, 8))
        assert bool(await model.stop_metrics()) == (device == gpu)
    assert list(tmp_path.glob("*/model*cache*"))


@pytest.mark.parametrize("runtime", ["tflite", "onnxruntime"])
async def test_other_runtimes_have_no_metrics(load, models):
    with pytest.raises(InputError, match="no accelerator metrics"):
        await (await load(models.identity(()))).start_metrics()


@only("litert")
async def test_a_plugin_that_finds_no_npu_is_an_error(load, models, tmp_path):
    import ai_edge_litert

    content = models.dense(random_weights(8, 8), batch=1)
    with pytest.raises(DeviceError, match="no libLiteRtDispatch"):
        await load(content, device=Device.plugin(tmp_path))
    intel = f"{ai_edge_litert.__path__[0]}/vendors/intel_openvino"
    with pytest.raises(DeviceError, match="intel_openvino"):
        await load(content, device=Device.plugin(intel))


def for_edge_tpu(op):
    g = tflite.Builder().graph()
    x = g.input("x", (1,))
    g.outputs = [g.op("edgetpu-custom-op", [x], (1,)), g.op(op, [x], (1,), name="y")]
    return g.builder.build()


@only("tflite")
async def test_models_share_one_delegate_and_never_overlap(
    make_engine, runtime, compiled, monkeypatch
):
    library = compiled("delegate")
    monkeypatch.setattr(choice, "EDGE_TPU", Device.delegate(library))
    engines = make_engine(), make_engine()
    models = [
        await engines[0].load(for_edge_tpu("NEG")),
        await engines[0].load(for_edge_tpu("SQUARE"), device=Device.delegate(library)),
        await engines[1].load(for_edge_tpu("ABS"), device="npu"),
    ]
    assert (models[0].runtime, models[0].device.kind) == (runtime, "npu")
    assert models[0].placement.breakdown == [("cpu", 1), ("delegate", 1)]
    requests = [model.submit([-3]) for model in models * 50]
    assert [(await request.result())["y"] for request in requests] == [3, 9, 3] * 50

    def count(name):
        return ctypes.c_int.in_dll(ctypes.CDLL(library), name).value

    assert (count("open_handles"), count("runs"), count("overlaps")) == (1, 150, 0)
    for engine in engines:
        await engine.aclose()
    gc.collect()
    assert count("open_handles") == 0


@only("tflite")
async def test_a_delegate_that_cannot_serve_is_an_error(load, models, compiled):
    library = compiled("delegate")
    for device, words in [
        (Device.delegate("libabsent.so"), "libabsent.so"),
        (Device.delegate(library, {"device": "unplugged"}), "no free device"),
        (Device.delegate(library, {"device": "idle"}), "took none"),
    ]:
        with pytest.raises(DeviceError, match=words):
            await load(models.subtract((1,)), device=device)
    with pytest.raises(LoadError, match=r"Edge TPU.*libedgetpu"):
        await load(for_edge_tpu("NEG"))


def test_nnapi_devices_are_listed_on_android_only(compiled, monkeypatch):
    monkeypatch.setattr(nnapi, "LIBRARY", compiled("nnapi"))
    assert nnapi.accelerators() == []
    monkeypatch.setattr(_platform, "IS_ANDROID", True)
    found = nnapi.accelerators()
    assert [(d.name, d.kind, d.version, d.feature_level) for d in found] == [
        ("maker-dsp", "npu", "2.7", 1000006),
        ("maker-gpu", "gpu", None, 29),
    ]
    assert "has only" in probe.fault(found[0])  # This build of the runtime has no such provider.


def test_placement_from_a_profile(tmp_path):
    def node(**arguments):
        return {"cat": "Node", "args": arguments}

    events = [
        *[node(provider="NnapiExecutionProvider")] * 2,
        *[node(provider_type="CPUExecutionProvider")] * 2,
        *[node(provider="CUDAExecutionProvider", provider_type="Other")] * 3,
        {"cat": "Session", "args": {"provider": "Other"}},
        node(),
        "junk",
    ]
    path = tmp_path / "profile.json"
    for content in (events, {"traceEvents": events}):
        path.write_text(json.dumps(content))
        placement = asyncedge.placement_from_profile(path)
        assert placement.breakdown == [("cuda", 3), ("cpu", 2), ("nnapi", 2)]
        assert (placement.primary, placement.fully_accelerated) == ("cuda", False)

    with pytest.raises(asyncedge.UnreadableProfile):
        asyncedge.placement_from_profile(tmp_path / "absent")
    path.write_text("[{")
    with pytest.raises(asyncedge.MalformedProfile):
        asyncedge.placement_from_profile(path)
    path.write_text(json.dumps([{"cat": "Session"}, node(op_name="Add")]))
    with pytest.raises(asyncedge.EmptyProfile, match=r"\['Node', 'Session'\].*\['op_name'\]"):
        asyncedge.placement_from_profile(path)


@only("onnxruntime")
def test_placement_from_a_real_profile(models, tmp_path):
    onnxruntime = providers.import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(models.accumulate(1), options, ["CPUExecutionProvider"])
    session.run(None, dict.fromkeys(["x", "state"], random_rows(1, 1)))
    assert asyncedge.placement_from_profile(session.end_profiling()).breakdown == [("cpu", 2)]
