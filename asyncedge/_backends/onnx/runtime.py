"""The ONNX Runtime back end: what a model's instances share."""

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ... import _platform
from ..._errors import DeviceError, LoadError, Unsupported
from ..._tensors.resident import home_of
from ..._tensors.specs import DEFAULT_SIGNATURE, Signature
from ..placement import Placement, provider_name
from ..protocol import Instance, Memory, Program, Settings, Traits
from ..source import Source, file_digest
from . import providers
from .graph import initializer_names, read_graph, with_weights
from .instance import FATAL_ONLY, OnnxInstance
from .profiler import ProfiledInstance
from .values import spec_of

_OPTIMIZED = "model.onnx"
# Given this option, the runtime would save a graph that points into the cache.
_SAVE_TO = "optimized_model_filepath"


def load(source: Source, settings: Settings) -> Program:
    return OnnxProgram(source, settings)


class OnnxProgram(Program):
    runtime = "onnxruntime"

    def __init__(self, source: Source, settings: Settings) -> None:
        if settings.weights:
            self.used_weights = initializer_names(source.content) & settings.weights.keys()
        if self.used_weights:
            source = Source(with_weights(source.content, settings.weights), source.path)
        graph = read_graph(source.content)
        self.module = providers.import_onnxruntime()
        self._source: Source | None = source
        self._settings = settings
        self.device = device = settings.device
        self.on_cpu = device.kind == "cpu"
        self.home = home_of(device._hardware)
        if isinstance(settings.custom_ops, Mapping):
            raise Unsupported("custom_ops for an .onnx model lists the paths of libraries")
        self._optimized = self._shared_session = None
        key = [self.runtime, self.module.__version__, source.digest(), repr(settings.options)]
        paths = {name: source.side_file(name) for name in sorted(graph.side_files)}
        self.side_files = list(paths.values())
        self.resident_bytes = len(source.content) + sum(map(os.path.getsize, self.side_files))
        self._side_digests = {name: file_digest(path) for name, path in paths.items()}
        key += self._side_digests.values()
        try:
            # A graph that was optimized for other ops or devices may not be saved.
            if self.on_cpu and not (settings.custom_ops or _SAVE_TO in settings.options):
                self._optimized = settings.cache.fetch(key, self._optimize)
            session = self.new_session(threads=1)
        except LoadError:  # Not every graph survives being saved. If it is at fault, this says so.
            self.close()
            session = self.new_session(threads=1)
        self._shared_session = session
        if self._optimized:
            self._source = None
        try:
            self._describe(session, graph.unranked)
        except BaseException:
            self.close()
            raise
        dynamic = min((op for op in graph.op_types if op.startswith("DynamicQuantize")), default="")
        self.traits = Traits(
            stoppable=True,
            predictable=graph.predictable and self.on_cpu,
            mixes_rows=f"it is dynamically quantized: {dynamic} takes one scale from all rows"
            if dynamic
            else None,
            takes_run_options=True,
            profiles=True,
            profiles_in_windows=True,
        )

    def _describe(self, session: Any, unranked: set[str]) -> None:
        inputs = [spec_of(value, unranked, "input") for value in session.get_inputs()]
        outputs = [spec_of(value, unranked, "output") for value in session.get_outputs()]
        self.signatures = [Signature(DEFAULT_SIGNATURE, 0, inputs, outputs)]
        counts: Counter[str] = Counter()
        for part in session.get_provider_graph_assignment_info():
            counts[provider_name(part.ep_name)] += len(part.get_nodes())
        self.placement = Placement._of(counts)
        if not self.on_cpu and not counts[self.device.provider]:  # The runtime itself only warns.
            raise DeviceError(f"{self.device.name} took none of its ops")
        self.memory_name = providers.DEVICE_MEMORY.get(self.device.provider)
        self.space = self.memory_name and (self.runtime, self.memory_name)

    def memory(self, signature: Signature) -> tuple[list[Memory], list[Memory]]:
        needs = Memory((self.memory_name, "host") if self.memory_name else ("host",))
        return [needs] * len(signature.inputs), [needs] * len(signature.outputs)

    def _options(self, threads: int) -> Any:
        options = self.module.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = threads
        # Pool threads that spin between runs take cores from other models.
        own = {"session.force_spinning_stop": 1}
        needed = {"session.record_ep_graph_assignment_info": 1}
        for key, value in {**own, **self._settings.options, **needed}.items():
            try:
                if "." not in key:
                    setattr(options, key, value)
                elif not key.startswith("provider."):
                    options.add_session_config_entry(key, providers.as_text(value))
            except (AttributeError, RuntimeError, TypeError):
                raise LoadError(f"SessionOptions takes no {key} of {value!r:.100}") from None
        return options

    def _optimize(self, folder: Path) -> None:
        """Save the graph with its weights packed, so that sessions map one copy of them."""
        options = self._options(threads=1)
        options.optimized_model_filepath = str(folder / _OPTIMIZED)
        for key, value in {
            "session.optimized_model_external_initializers_file_name": "weights.bin",
            "session.save_external_prepacked_constant_initializers": "1",
        }.items():
            options.add_session_config_entry(key, value)
        self._open_source(options)

    def new_session(self, threads: int, profile_prefix: Path | None = None) -> Any:
        options = self._options(threads)
        if profile_prefix:
            options.enable_profiling = True
            options.profile_file_prefix = str(profile_prefix)
        if not (self._optimized and self._optimized.has(_OPTIMIZED)):
            return self._open_source(options)
        options.graph_optimization_level = self.module.GraphOptimizationLevel.ORT_DISABLE_ALL
        return self._open(str(self._optimized.folder / _OPTIMIZED), options)

    def _open_source(self, options: Any) -> Any:
        if self._source is None:
            raise LoadError("its entry in the cache has been changed or removed")
        if not self.side_files:
            return self._open(self._source.content, options)
        # The runtime maps side files, and trusts only those that lie beside the model's file. It
        # gets private copies, which nobody can truncate, and which last as long as its mappings.
        assert self._source.path is not None
        with self._settings.cache.scratch() as folder:
            for name, digest in self._side_digests.items():
                path = self._source.path.parent / name
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                if not path.exists() or file_digest(shutil.copyfile(path, folder / name)) != digest:
                    raise LoadError(f"{path} has changed since it was loaded; use model.reload")
            copy = folder / f"{folder.name}.onnx"  # A name that no side file has.
            copy.write_bytes(self._source.content)
            return self._open(str(copy), options)

    def _open(self, model: bytes | str, options: Any) -> Any:
        libraries = self._settings.custom_ops or []
        try:
            with (
                self.turn(),
                contextlib.nullcontext() if self.on_cpu else _platform.without_driver_chatter,
            ):
                for path in [libraries] if isinstance(libraries, str | os.PathLike) else libraries:
                    options.register_custom_ops_library(os.fspath(path))
                chosen = providers.choose(self.module, options, self._settings)
                with providers.memory_limited(self.module, options, not self._shared_session):
                    return self.module.InferenceSession(
                        model, options, chosen, enable_fallback=False
                    )
        except Exception as error:  # Its exception classes share no base.
            raise LoadError(str(error)) from None

    def turn(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.on_cpu else self.home

    def instantiate(self, threads: int, profiled: bool = False) -> Instance:
        if profiled:
            return ProfiledInstance(self, threads)
        # A session with no pool serves any number of threads at once.
        if threads == 1:
            return OnnxInstance(self, self._shared_session)
        session = self.new_session(threads)
        _platform.return_free_memory()  # It packs the weights again, only to find them shared.
        return OnnxInstance(self, session)

    def close(self) -> None:
        with self.turn():
            self._shared_session = None
        if self._optimized:
            self._optimized.close()
            self._optimized = None
