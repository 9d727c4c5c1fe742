"""The manual's code runs, and the manual covers the API."""

import ast
import inspect
import re

import numpy as np
import pytest
import trio

import asyncedge

from .helpers import ROOT, python
from .models import onnx, random_rows, random_weights, tflite
from .test_compiling import two_custom_ops

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def folder_of_models(tmp_path, monkeypatch):
    g = tflite.Builder().graph()
    shape = (1, 128, 128, 3)
    faces = g.finish(g.op("TANH", [g.input("input", shape)], shape, name="regressors"))
    for name, content in {
        "faces.tflite": faces.build(),
        "embedder.onnx": onnx.lookup(random_rows(10, 4)),
        "filter.tflite": tflite.dense(random_weights(256, 256)),
        "filter.onnx": onnx.dense(random_weights(256, 256)),
        "recurrent.onnx": onnx.accumulate(1),
        "counter.tflite": tflite.running_total(),
        "scale.tflite": two_custom_ops(),
    }.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_readmes_program(folder_of_models):
    (program,) = blocks(PAGES[0])
    done = python(f"import os; os.chdir({str(folder_of_models)!r})\n{program}")
    assert (done.stdout, done.stderr) == ("(1, 128, 128, 3)\n", "")


@pytest.mark.usefixtures("folder_of_models")
@pytest.mark.parametrize("page", [*filter(blocks, PAGES[1:])], ids=lambda page: page.stem)
async def test_a_pages_code(engine, page):
    names = {"asyncedge": asyncedge, "np": np, "trio": trio, "engine": engine}
    for block in blocks(page):
        running = eval(compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(running):
            await running


def test_the_reference_has_every_name():
    named = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    members = {name for kind in (asyncedge.Engine, asyncedge.Model) for name in vars(kind)}
    options = inspect.signature(asyncedge.Engine.load).parameters.keys() - {"self"}
    assert {name for name in {*asyncedge.__all__, *members, *options} if name[0] != "_"} <= named


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
