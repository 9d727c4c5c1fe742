import io
import threading

import anyio
import pytest

from asyncedge import ClosedError, LoadError
from asyncedge._workers import opening

from .fakes import FakeProgram
from .helpers import both_loops, engine_threads, eventually, only, python
from .models import random_weights, tflite


async def test_the_format_comes_from_the_content(engine, load, models, tmp_path):
    content = models.identity((1,))
    path = tmp_path / "naïve model.bin"
    path.write_bytes(content)
    with path.open("rb") as file:
        for source in (path, str(path), content, bytearray(content), io.BytesIO(content), file):
            model = await load(source)
            assert (await model.run([2])).array == 2
    assert model.name == "naïve model"
    assert (await engine.load(path, name="other")).name == "other"


async def test_an_unknown_op_is_named(load, models):
    with pytest.raises(LoadError, match="Frobnicate"):
        await load(models.unknown_op())


async def test_truncated_files(load, models):
    content = models.dense(random_weights(32, 32, 32))
    for size in (9, 100, len(content) // 2, len(content) - 50):
        with pytest.raises(LoadError, match="truncated"):
            await load(content[:size])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"PK\x03\x04 and so on", "ZIP archive"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"\x89PNG\r\n", "not a .tflite or .onnx model"),
    ],
)
async def test_files_that_are_not_models(engine, tmp_path, content, words):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(LoadError, match=f"m.onnx.*{words}"):
        await engine.load(tmp_path / "m.onnx")


async def test_sources_that_cannot_be_read(engine, tmp_path):
    for source, words in [
        (tmp_path / "absent.onnx", "absent.onnx.*no such file"),
        (tmp_path, "directory"),
        (io.StringIO(""), '"rb"'),
        (5, "path, bytes or a file"),
    ]:
        with pytest.raises(LoadError, match=words):
            await engine.load(source)


async def test_a_runtime_that_was_asked_for_is_never_swapped(engine):
    with pytest.raises(LoadError, match="not 'onnxruntime'"):
        await engine.load(tflite.lstm(), runtime="onnxruntime")
    with pytest.raises(LoadError, match="runtime='tflite' runs it"):
        await engine.load(tflite.lstm(), runtime="litert")


@only("litert")
async def test_the_c_api_is_preferred(engine, models, runtime):
    assert (await engine.load(models.identity((1,)))).runtime == runtime


TRY_TO_LOAD = """
import sys, trio
sys.modules.update(dict.fromkeys(sys.argv[2:]))
import asyncedge

async def main():
    async with asyncedge.open_engine() as engine:
        try:
            await engine.load(sys.argv[1])
        except asyncedge.LoadError as error:
            print(error)
trio.run(main)
"""


def test_without_a_runtime_load_gives_the_remedy(models, runtime, tmp_path):
    (tmp_path / "model").write_bytes(models.identity((1,)))
    done = python(
        TRY_TO_LOAD, tmp_path / "model", "onnxruntime", "ai_edge_litert", "tflite_runtime"
    )
    package = "onnxruntime" if runtime == "onnxruntime" else "ai-edge-litert"
    assert f"pip install {package}" in done.stdout


def test_tflite_runtime_with_numpy_2_gives_the_remedy(tmp_path):
    (tmp_path / "model").write_bytes(tflite.identity((1,)))
    (tmp_path / "tflite_runtime").mkdir()
    (tmp_path / "tflite_runtime/__init__.py").touch()
    done = python(
        TRY_TO_LOAD, tmp_path / "model", "ai_edge_litert", env={"PYTHONPATH": str(tmp_path)}
    )
    assert "tflite-runtime cannot work with numpy 2" in done.stdout
    assert "numpy<2" in done.stdout


@pytest.fixture
def slow_load(monkeypatch):
    program, started, go_on = FakeProgram(), threading.Event(), threading.Event()

    def open_program(*_):
        started.set()
        go_on.wait()
        return program.opened()

    monkeypatch.setattr(opening, "open_on_device", open_program)
    return program, started, go_on


@both_loops
async def test_a_cancelled_load_returns_at_once_and_leaves_nothing(engine, slow_load):
    program, started, go_on = slow_load
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(engine.load, b"fake")
        await eventually(started.is_set)
        tasks.cancel_scope.cancel()
    go_on.set()
    await eventually(lambda: not engine_threads())
    assert program.closed


@both_loops
async def test_closing_during_a_load(engine, slow_load):
    program, started, go_on = slow_load

    async def load():
        with pytest.raises(ClosedError):
            await engine.load(b"fake")

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(load)
        await eventually(started.is_set)
        tasks.start_soon(engine.aclose)
        await anyio.wait_all_tasks_blocked()
        go_on.set()
    assert program.closed


USE_A_MODEL = """
import os, sys, trio, asyncedge
sys.addaudithook(lambda event, _: event == "socket.connect" and print("connected"))

async def main():
    async with asyncedge.open_engine() as engine:
        model = await engine.load(sys.argv[1], runtime=sys.argv[2])
        await model.run([[1]])
        try:
            await model.run([[99]])
        except asyncedge.InferenceError:
            print(os.environ.get("ORT_DISABLE_TELEMETRY"))
trio.run(main)
"""


def test_quiet_and_private_by_default(models, runtime, tmp_path):
    (tmp_path / "model").write_bytes(models.lookup(random_weights(4, 4)[0]))
    unset = {"ORT_DISABLE_TELEMETRY": None, "XDG_CACHE_HOME": str(tmp_path)}
    done = python(USE_A_MODEL, tmp_path / "model", runtime, env=unset)
    assert (done.stdout, done.stderr) == ("1\n" if runtime == "onnxruntime" else "None\n", "")


def test_a_users_choice_of_telemetry_stands():
    code = """
    import os, sys, types
    sys.modules["onnxruntime"] = types.ModuleType("a stand-in that cannot be silenced, or send")
    from asyncedge._backends.onnx.providers import import_onnxruntime
    import_onnxruntime()
    print(os.environ["ORT_DISABLE_TELEMETRY"])
    """
    assert python(code, env={"ORT_DISABLE_TELEMETRY": "0"}).stdout == "0\n"
