"""The LiteRT back end."""

import contextlib
import ctypes
import hashlib
import re
from collections.abc import Mapping, Sequence
from ctypes import c_size_t, c_void_p
from pathlib import Path

from ... import _platform
from ..._errors import InferenceError, LoadError
from ..._tensors import memory
from ..._tensors.specs import Array, Shape, Signature
from ..protocol import Instance, Program, Settings
from ..source import Source
from . import analysis, capi, interpreter
from .graph import read_graph
from .patch import patch
from .ports import OutputOutgrown, Ports

_CPU = 1
_WEIGHTS = "weights.xnnpack"


def load(source: Source, settings: Settings) -> Program:
    try:
        return LiteRtProgram(source, settings)
    except capi.Failure as failure:
        # With no compiled model there is nothing to ask why. The Interpreter tells.
        interpreter.load(source, settings).close()
        raise LoadError(f"LiteRT refuses it ({failure}), but runtime='tflite' runs it") from None


class LiteRtProgram(Program):
    runtime = "litert"

    def __init__(self, source: Source, settings: Settings) -> None:
        graph = read_graph(source.content)
        self.library = capi.library()
        analysis.refuse_unknown_ops(graph)
        if any(len(t.shape) > capi.MAX_RANK for sub in graph.subgraphs for t in sub.tensors):
            raise LoadError(f"LiteRT takes tensors of at most {capi.MAX_RANK} axes")
        self.traits = analysis.traits(graph, stoppable=True)
        self.signatures = [entry.signature for entry in graph.entries]
        self.value_shaped = [
            [index in found for index in entry.outputs]
            for entry in graph.entries
            for found in [analysis.value_shaped_tensors(graph.subgraphs[entry.subgraph])]
        ]
        patched = patch(source.content, graph, barriers=True)
        self._content = patched.content  # LiteRT does not copy it.
        self._nodes = [
            {
                f"Node number {position} ({operators[origin].name})": origin
                for position, origin in enumerate(patched.origins[entry.subgraph])
                if origin is not None
            }
            for entry in graph.entries
            for operators in [graph.subgraphs[entry.subgraph].operators]
        ]
        self._weights = None
        with contextlib.ExitStack() as resources:
            self._model = self.library.create(
                "CreateModelFromBuffer",
                self.library.environment,
                c_void_p(memory.address(self._content)),
                c_size_t(self._content.nbytes),
                slow=True,
            )
            resources.callback(self.library.destroy, "Model", self._model)
            # XNNPACK would take another model's packed weights without complaint.
            key = [
                self.runtime,
                self.library.version,
                hashlib.sha256(self._content.data).hexdigest(),
            ]
            self._weights = settings.cache.fetch(key, self._pack_weights)
            if self._weights:
                resources.callback(self._weights.close)
            with contextlib.closing(_LiteRtInstance(self, threads=1)) as probe:
                self.signatures = [
                    analysis.with_real_output_shapes(entry, graph, probe.allocate(entry.signature))
                    for entry in graph.entries
                ]
            self._resources = resources.pop_all()

    def _pack_weights(self, folder: Path) -> None:
        self.library.destroy("CompiledModel", self._compile(1, folder), slow=True)

    def compile(self, threads: int) -> c_void_p:
        # Given a file that has changed, XNNPACK would rewrite it under those who have it mapped.
        shared = self._weights.folder if self._weights and self._weights.has(_WEIGHTS) else None
        return self._compile(threads, shared)

    def _compile(self, threads: int, weights_folder: Path | None) -> c_void_p:
        library = self.library
        cpu = {"num_threads": str(threads)}
        # LiteRT reads options line by line, and knows no escapes.
        if weights_folder and "\n" not in str(weights_folder):
            cpu["weight_cache_file_path"] = f'"{weights_folder / _WEIGHTS}"'
        # Clustering would move the barriers aside. Mode 2 keeps errors for us to read.
        runtime = {"disable_delegate_clustering": "true", "error_reporter_mode": "2"}
        options = library.create("CreateOptions")
        try:
            library.call("SetOptionsHardwareAccelerators", options, _CPU)
            library.add_options(options, "cpu_options", cpu)
            library.add_options(options, "runtime_options_string", runtime)
            with _platform.muted_c_stderr:
                return library.create(
                    "CreateCompiledModel", library.environment, self._model, options, slow=True
                )
        finally:
            library.destroy("Options", options)

    def explain(self, messages: str, signature: Signature) -> str:
        """LiteRT's messages on one line, with ops numbered as they are in the user's file."""

        def renumber(node: re.Match[str]) -> str:
            return f"Node number {self._nodes[signature.index].get(node[0], node[1])} ({node[2]})"

        return re.sub(r"Node number (\d+) \((\w+)\)", renumber, "; ".join(messages.splitlines()))

    def instantiate(self, threads: int) -> Instance:
        try:
            return _LiteRtInstance(self, threads)
        except capi.Failure as failure:
            raise LoadError(str(failure)) from None

    def close(self) -> None:
        self._resources.close()
        del self._content


class _LiteRtInstance(Instance):
    def __init__(self, program: LiteRtProgram, threads: int) -> None:
        self._program = program
        self._threads = threads
        self._library = program.library
        # LiteRT polls `strlen` on this string, so it needs no GIL to learn that it must stop.
        self._stop_flag = ctypes.create_string_buffer(2)
        self._compiled = c_void_p()
        self._ports: list[Ports] = []
        self.reset()

    def reset(self) -> None:
        """Only a new compiled model forgets resource variables."""
        program = self._program
        compiled = program.compile(self._threads)
        self.close()
        self._compiled = compiled
        self._library.call(
            "SetCompiledModelCancellationFunction",
            compiled,
            self._stop_flag,
            _platform.libc().strlen,
        )
        self._ports = [
            Ports(self._library, compiled, signature, value_shaped)
            for signature, value_shaped in zip(
                program.signatures, program.value_shaped, strict=True
            )
        ]

    def allocate(self, signature: Signature) -> list[Shape]:
        try:
            return self._ports[signature.index].output_shapes(allocate=True)
        except capi.Failure as failure:
            raise LoadError(self._take_errors(signature) or str(failure)) from None

    def _take_errors(self, signature: Signature) -> str:
        return self._program.explain(self._library.take_errors(self._compiled), signature)

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Array],
        out: Mapping[str, Array] | None = None,
        priority: int = 0,
        options: Mapping[str, object] | None = None,
    ) -> list[Array]:
        ports = self._ports[signature.index]
        while True:
            try:
                return ports.run(inputs, out, priority)
            except OutputOutgrown:
                self._library.take_errors(self._compiled)
            except capi.Failure as failure:
                messages = self._take_errors(signature)
                if messages or not ports.grow_strings():
                    raise InferenceError(messages or str(failure)) from None
            if self._program.traits.hidden_state:
                raise InferenceError(
                    "an output outgrew its room, and a model with hidden state cannot be run "
                    "again; load it with runtime='tflite'"
                )

    def stop(self) -> None:
        self._stop_flag.value = b"!"

    def rearm(self) -> None:
        self._stop_flag.value = b""

    def close(self) -> None:
        for ports in self._ports:
            ports.close()
        if self._compiled:
            self._library.destroy("CompiledModel", self._compiled, slow=True)
        self._compiled, self._ports = c_void_p(), []
