import functools
import os
from pathlib import Path

import hypothesis
import platformdirs
import pytest

import asyncedge
from asyncedge._workers import opening, yielding

from .fakes import FakeProgram
from .helpers import engine_threads
from .isolated import is_isolated
from .models import models_for

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

RUNTIMES = ["litert", "tflite", "onnxruntime"]


def pytest_addoption(parser):
    parser.addoption("--only-runtime", choices=RUNTIMES, help="run only that back end's tests")
    parser.addoption(
        "--worker", default="thread", help="run the tests that suit any worker on this"
    )
    parser.addoption("--no-skips", action="store_true", help="fail any test that is skipped")


def pytest_generate_tests(metafunc):
    chosen = any(
        "runtime" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")
    )
    if "runtime" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("runtime", RUNTIMES)


def pytest_collection_modifyitems(config, items):
    worker = config.getoption("--worker")

    def suits_the_worker(item):
        if item.get_closest_marker("ray"):
            return worker == "ray"
        if worker == "ray" and "load_fake" in item.fixturenames:
            return False  # A fake takes up this machine's cores, which a replica does not need.
        suits_any = "load" in item.fixturenames and not item.get_closest_marker("thread_only")
        return suits_any or worker == "thread"

    items[:] = filter(suits_the_worker, items)
    if runtime := config.getoption("--only-runtime"):
        items[:] = [
            item
            for item in items
            if hasattr(item, "callspec") and item.callspec.params.get("runtime") == runtime
        ]


@pytest.fixture(scope="session")
def corpus():
    """A folder of real models and inputs, named by ASYNCEDGE_CORPUS."""
    folder = os.environ.get("ASYNCEDGE_CORPUS")
    if not folder:
        pytest.skip("ASYNCEDGE_CORPUS is not set")
    assert (Path(folder) / "manifest.json").exists()
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ.setdefault("HF_HOME", str(platformdirs.user_cache_path("huggingface")))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def make_engine():
    """Engines that are closed after the test, which must leave no thread behind."""
    engines = []

    def make(**options):
        engines.append(asyncedge.Engine(**{"cores": 2} | options))
        return engines[-1]

    yield make
    for engine in engines:
        engine._roster.close()
        counts = engine.statistics()
        assert counts.queued == counts.running == 0
    assert not engine_threads()


@pytest.fixture
def engine(make_engine):
    return make_engine()


@pytest.fixture
def one_core(make_engine):
    return make_engine(cores=1)


@pytest.fixture
def models(runtime):
    return models_for(runtime)


@pytest.fixture
def load(engine, runtime, request):
    worker = request.config.getoption("--worker")
    where = {"worker": worker, "replicas": 1 if worker == "ray" else None}

    async def load(content, engine=engine, **options):
        model = await engine.load(content, runtime=runtime, **where, **options)
        assert model.runtime == runtime
        return model

    return load


@pytest.fixture
def load_fake(monkeypatch, make_engine):
    programs = []
    monkeypatch.setattr(yielding, "_STARVING_SHARE", 0)  # A held run gets no time either.

    async def load(engine, program=None, **options):
        program = program or FakeProgram()
        programs.append(program)
        with monkeypatch.context() as patch:
            patch.setattr(opening, "open_on_device", lambda *_: program.opened())
            model = await engine.load(b"fake", **options)
        program.batches.clear()  # Of trial runs.
        return model, program

    yield load
    for program in programs:
        program.release()


@pytest.fixture(scope="session")
def minilm(corpus):
    """Finds a file of MiniLM's. It is downloaded only when the other real models are in use."""
    from huggingface_hub import hf_hub_download

    return functools.partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def cluster(request, private_cache):
    """With `--worker ray`, two nodes and a head that runs nothing."""
    if request.config.getoption("--worker") != "ray":
        yield None
        return
    assert is_isolated(), "run this through tests.isolated"
    import ray
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 200 * 1024**2}
    quick_to_notice = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
    head = {"num_cpus": 0, "include_dashboard": False, "_system_config": quick_to_notice} | small
    started = Cluster(initialize_head=True, head_node_args=head)
    for _ in range(2):
        started.add_node(num_cpus=8, **small)
    started.connect()
    yield started
    ray.shutdown()
    started.shutdown()
