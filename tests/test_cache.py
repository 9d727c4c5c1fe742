"""The compilation cache, through which a model's instances share its weights."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from asyncedge import open_engine
from asyncedge._backends.cache import Cache

from . import stock
from .helpers import ROOT, assert_same, eventually, python, stoppable_runtimes
from .models import random_rows, random_weights

X = random_rows(1, 64)


def dense(models, seed=0):
    return models.dense(random_weights(64, 256, 64, seed=seed))


async def assert_right(model, content):
    assert_same(await model.run(X), stock.run(content, {"x": X}), 1e-5)


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("*/*")}


@stoppable_runtimes
async def test_twins_with_other_weights_never_share_an_entry(make_engine, models, tmp_path):
    path, cache = tmp_path / "model", tmp_path / 'a "cache" = é'
    for seed in (0, 1, 0):
        path.write_bytes(dense(models, seed))
        before = files(cache)
        await assert_right(await make_engine(cache_dir=cache).load(path), path.read_bytes())
    assert len(list(cache.iterdir())) == 2
    assert sum(path.stat().st_size for path in before) > 4 * 64 * 256 * 4
    assert files(cache) == before


@stoppable_runtimes
@pytest.mark.parametrize("harm", ["truncate", "overwrite", "delete"])
async def test_a_harmed_entry_is_rebuilt(make_engine, models, tmp_path, harm):
    await (await make_engine(cache_dir=tmp_path).load(dense(models))).aclose()
    largest = max(files(tmp_path), key=os.path.getsize)
    content = largest.read_bytes()
    largest.unlink()
    if harm != "delete":
        largest.write_bytes(content[:1000].ljust(len(content) if harm == "overwrite" else 0, b"\0"))
        os.utime(largest, (0, 0))
    await assert_right(await make_engine(cache_dir=tmp_path).load(dense(models)), dense(models))
    assert largest.stat().st_size == len(content)


@stoppable_runtimes
async def test_a_cache_that_is_unusable_or_vanishes_does_no_harm(make_engine, models, tmp_path):
    (tmp_path / "file").touch()
    engine = make_engine(cache_dir=tmp_path / "file/cache")
    await assert_right(await engine.load(dense(models)), dense(models))

    model = await make_engine(cache_dir=tmp_path / "cache").load(dense(models))
    shutil.rmtree(tmp_path / "cache")
    x = np.tile(X, (20_000, 1))
    for callers in (4, 1, 1, 1, 1, 1):  # Which calls for more instances, narrow and wide.
        for request in [model.submit(x) for _ in range(callers)]:
            assert_same(await request.result(), stock.run(dense(models), {"x": x}), 1e-4)
        await eventually(lambda: not model._actor.replicas._being_made)
    if model.runtime == "litert":  # An ONNX model keeps no source to make a wide one from.
        assert model.errors.read() == []


@stoppable_runtimes
def test_processes_may_build_one_entry_at_once(runtime, tmp_path):
    code = """if True:
    import sys, trio, asyncedge
    from tests.test_cache import assert_right, dense
    from tests.models import models_for
    async def main(content):
        async with asyncedge.open_engine(cache_dir=sys.argv[2]) as engine:
            await assert_right(await engine.load(content), content)
    trio.run(main, dense(models_for(sys.argv[1])))
    """
    command = [sys.executable, "-c", code, runtime, tmp_path]
    children = [subprocess.Popen(command, cwd=ROOT) for _ in range(4)]
    assert [child.wait() for child in children] == [0] * 4
    assert len(list(tmp_path.iterdir())) == 1


def fill(folder):
    (folder / "data").write_bytes(bytes(1000))


def test_a_kill_mid_write_leaves_nothing_that_lasts(tmp_path):
    code = """
    import os, pathlib, sys
    from asyncedge._backends.cache import Cache
    def build(folder):
        (folder / "data").write_bytes(b"half")
        os.kill(os.getpid(), 9)
    Cache(pathlib.Path(sys.argv[1])).fetch(["key"], build)
    """
    assert python(code, tmp_path).returncode == -9
    entry = Cache(tmp_path).fetch(["key"], fill)
    entry.close()
    assert (entry.folder / "data").stat().st_size == 1000
    assert list(tmp_path.iterdir()) == [entry.folder]


def test_an_entry_with_another_layout_is_not_used(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("asyncedge._backends.cache._LAYOUT", 0)
        Cache(tmp_path).fetch(["model"], lambda folder: (folder / "old").touch()).close()
    entry = Cache(tmp_path).fetch(["model"], lambda folder: (folder / "new").touch())
    assert (entry.has("old"), entry.has("new")) == (False, True)
    entry.close()


def test_the_oldest_unused_entries_go_and_nothing_else(tmp_path):
    (tmp_path / "photos").mkdir()
    fill(tmp_path / "photos")
    cache, entries = Cache(tmp_path, max_bytes=3000), []
    for age in range(5):
        entries.append(cache.fetch([str(age)], fill))
        os.utime(entries[-1].folder, (age, age))
        if age:
            entries[-1].close()
    entries[0].close()
    assert [entry.folder.exists() for entry in entries] == [True, False, False, True, True]
    assert (tmp_path / "photos/data").exists()


@stoppable_runtimes
def test_instances_share_their_weights(runtime, tmp_path, models):
    (tmp_path / "model").write_bytes(models.dense(random_weights(*[1024] * 11)))
    code = """
    import re, sys, trio, numpy, asyncedge
    def megabytes():
        return int(re.search(r"Pss: +(\\d+)", open("/proc/self/smaps_rollup").read())[1]) / 1024
    model = trio.run(asyncedge.Engine().load, sys.argv[1])
    model.submit(numpy.ones((1, 1024))).wait()
    program, before = model._actor.replicas.program, megabytes()
    instances = [program.instantiate(threads) for threads in (1, 1, 2, 2)]
    for instance in instances:
        instance.run(program.signatures[0], [numpy.ones((1, 1024), "float32")])
    print(megabytes() - before)
    """
    assert float(python(code, tmp_path / "model").stdout) < 35  # Any one copy would add 40.


async def test_paths_that_are_not_utf_8(models, runtime, tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.model")
    path.write_bytes(models.dense(random_weights(4, 4)))
    async with open_engine(cache_dir=path.with_suffix(".cache")) as engine:
        model = await engine.load(path, runtime=runtime)
        assert (await model.run(np.ones((1, 4)))).array.shape == (1, 4)
    assert model.name == "caf\ufffd"
