"""The ONNX Runtime back end."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ... import _platform
from ..._errors import InferenceError, InputError, LoadError
from ..._tensors import memory
from ..._tensors.specs import DEFAULT_SIGNATURE, STRING, Array, Signature, TensorSpec
from ..protocol import Instance, Program, Settings, Traits, import_runtime
from ..source import Source
from .graph import Graph, read_graph

_FATAL_ONLY = 4
_OPTIMIZED = "model.onnx"
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


def load(source: Source, settings: Settings) -> Program:
    return _OnnxProgram(source, settings)


def import_onnxruntime() -> Any:
    # The official wheels report to Microsoft unless this is set before they start.
    private = os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1"
    with _platform.muted_c_stderr:
        onnxruntime = import_runtime("onnxruntime", "onnxruntime")
    if private:  # The application may have imported it earlier.
        onnxruntime.disable_telemetry_events()
    return onnxruntime


class _OnnxProgram(Program):
    runtime = "onnxruntime"

    def __init__(self, source: Source, settings: Settings) -> None:
        graph = read_graph(source.content)
        self.module = import_onnxruntime()
        self._source: Source | None = source
        key = [self.runtime, self.module.__version__, source.digest()]
        key += [_side_file_digest(name, source) for name in sorted(graph.side_files)]
        self._optimized = None
        try:
            self._optimized = settings.cache.fetch(key, self._optimize)
            session = self._new_session(threads=1)
        except LoadError:  # Not every graph survives being saved. If it is at fault, this says so.
            self.close()
            session = self._new_session(threads=1)
        self._shared_session = session
        if self._optimized:
            self._source = None
        try:
            inputs = [_spec(value, graph, "input") for value in session.get_inputs()]
            outputs = [_spec(value, graph, "output") for value in session.get_outputs()]
        except LoadError:
            self.close()
            raise
        self.signatures = [Signature(DEFAULT_SIGNATURE, 0, inputs, outputs)]
        self.only_tensors = all(value.type.startswith("tensor(") for value in session.get_outputs())
        dynamic = min((op for op in graph.op_types if op.startswith("DynamicQuantize")), default="")
        self.traits = Traits(
            stoppable=True,
            predictable=graph.predictable,
            mixes_rows=f"it is dynamically quantized: {dynamic} takes one scale from all rows"
            if dynamic
            else None,
        )

    def _options(self, threads: int) -> Any:
        options = self.module.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads
        # Pool threads that spin between runs take cores from other models.
        options.add_session_config_entry("session.force_spinning_stop", "1")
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

    def _open_source(self, options: Any) -> Any:
        if self._source is None:
            raise LoadError("its entry in the cache has been changed or removed")
        if self._source.path:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path",
                str(self._source.path.parent),
            )
        return self._open(self._source.content, options)

    def _open(self, model: bytes | str, options: Any) -> Any:
        try:
            return self.module.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # Its exception classes share no base.
            raise LoadError(str(error)) from None

    def _new_session(self, threads: int) -> Any:
        options = self._options(threads)
        if not (self._optimized and self._optimized.has(_OPTIMIZED)):
            return self._open_source(options)
        options.graph_optimization_level = self.module.GraphOptimizationLevel.ORT_DISABLE_ALL
        return self._open(str(self._optimized.folder / _OPTIMIZED), options)

    def instantiate(self, threads: int) -> Instance:
        # A session with no pool serves any number of threads at once.
        session = self._shared_session if threads == 1 else self._new_session(threads)
        return _OnnxInstance(self, session)

    def close(self) -> None:
        self._shared_session = None
        if self._optimized:
            self._optimized.close()
            self._optimized = None


def _side_file_digest(name: str, source: Source) -> str:
    if source.path is None:
        raise LoadError(f"it keeps weights in the side file {name!r}, so load it by its path")
    path = source.path.parent / name
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise LoadError(f"its side file {name!r} lies outside the model's folder")
    if not os.path.isfile(path):
        raise LoadError(f"its side file of weights {str(path)!r} is missing")
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise LoadError(f"its side file of weights cannot be read: {error}") from error


def _spec(value: Any, graph: Graph, role: str) -> TensorSpec:
    if not value.type.startswith("tensor(") and role == "output":
        return TensorSpec(value.name, STRING, (None,))  # A sequence, as an array of its items.
    element = value.type.removeprefix("tensor(").removesuffix(")")
    try:
        dtype = np.dtype(_NUMPY_NAMES.get(element, element))
    except TypeError:
        raise LoadError(f"{role} {value.name!r} is a {value.type}, which no array holds") from None
    if value.name in graph.unranked and not value.shape:
        return TensorSpec(value.name, dtype, None)
    shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)
    return TensorSpec(value.name, dtype, shape)


class _OnnxInstance(Instance):
    def __init__(self, program: _OnnxProgram, session: Any) -> None:
        (signature,) = program.signatures
        self._session = session
        self._input_names = list(signature.inputs)
        self._output_names = list(signature.outputs)
        self._string_inputs = [n for n, spec in signature.inputs.items() if spec.dtype == STRING]
        self._only_tensors = program.only_tensors
        self._can_bind = not any(
            spec.dtype == STRING
            for spec in (*signature.inputs.values(), *signature.outputs.values())
        )
        self._run_options = program.module.RunOptions()
        self._run_options.log_severity_level = _FATAL_ONLY

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Array],
        out: Mapping[str, Array] | None = None,
        priority: int = 0,
        options: Mapping[str, object] | None = None,
    ) -> list[Array]:
        feed = dict(zip(self._input_names, inputs))  # noqa: B905 - a keyword triples the cost
        for name in self._string_inputs:
            feed[name] = _as_text(name, feed[name])
        try:
            if out and self._can_bind:
                return self._run_in_place(feed, out)
            outputs: list[Array] = self._session.run(self._output_names, feed, self._run_options)
        except Exception as error:  # Its exception classes share no base.
            raise InferenceError(str(error)) from None
        if self._only_tensors:
            return outputs
        return [x if isinstance(x, np.ndarray) else np.fromiter(x, STRING) for x in outputs]

    def _run_in_place(self, feed: dict[str, Array], out: Mapping[str, Array]) -> list[Array]:
        binding = self._session.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for name in self._output_names:
            if name in out and name not in feed:
                target = out[name]
                binding.bind_output(
                    name, "cpu", 0, target.dtype, target.shape, memory.address(target)
                )
            else:
                binding.bind_output(name, "cpu")
        self._session.run_with_iobinding(binding, self._run_options)
        return [
            feed[name].copy() if name in feed else out[name] if name in out else value.numpy()
            for name, value in zip(self._output_names, binding.get_outputs(), strict=True)
        ]

    def stop(self) -> None:
        self._run_options.terminate = True

    def rearm(self) -> None:
        self._run_options.terminate = False

    def close(self) -> None:
        self._session = None


def _as_text(name: str, strings: Array) -> Array:
    """ONNX strings are UTF-8, and the runtime would turn b"a" into "b'a'"."""
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in strings.flat]
    except UnicodeDecodeError as error:
        raise InputError(f"input {name!r} takes UTF-8 text ({error}); decode it first") from None
    return np.array(items, STRING).reshape(strings.shape)
