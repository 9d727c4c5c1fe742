"""The classic Interpreter back end, from `ai_edge_litert` or `tflite_runtime`."""

import contextlib
import importlib.util
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from ... import _platform
from ..._errors import InferenceError, LoadError, Unsupported, no_memory
from ..._tensors.resident import home_of
from ..._tensors.specs import STRING, Array, Shape, Signature
from ..._tensors.types import packed_bits
from ..placement import Placement
from ..protocol import Instance, OpenShape, Program, RuntimeMissing, Settings, import_runtime
from ..source import Source
from . import analysis, delegates, placeholders, strings
from .graph import Entry
from .growth import Growth
from .side_files import whole_model
from .wear import Wear

_LONGEST_LOG = 20_000


def load(source: Source, settings: Settings) -> Program:
    return placeholders.load(_InterpreterProgram, source, settings)


def _import_interpreter() -> Any:
    try:
        return import_runtime("ai_edge_litert.interpreter", "ai-edge-litert")
    except RuntimeMissing:
        if not importlib.util.find_spec("tflite_runtime"):
            raise
    if not np.__version__.startswith("1."):
        raise RuntimeMissing(
            f"tflite-runtime cannot work with numpy {np.__version__}; "
            "run `pip install ai-edge-litert`, its successor, or `pip install 'numpy<2'`"
        )
    return import_runtime("tflite_runtime.interpreter", "tflite-runtime")


class _InterpreterProgram(Program):
    runtime = "tflite"

    def __init__(self, source: Source, settings: Settings) -> None:
        self._content, self.graph, self.side_files = whole_model(source)
        self.resident_bytes = 2 * len(self._content)  # XNNPACK packs a copy.
        graph, self._device = self.graph, settings.device
        self._module = _import_interpreter()
        if settings.options or settings.custom_ops:
            raise Unsupported("the Interpreter takes no options or custom_ops; LiteRT does")
        for signature in (entry.signature for entry in graph.entries):
            for spec in (*signature.inputs.values(), *signature.outputs.values()):
                if packed_bits(spec.dtype):
                    raise Unsupported(
                        f"the Interpreter cannot pass {spec.dtype} tensors; LiteRT can"
                    )
        traits = analysis.traits(graph, stoppable=False)
        self.placement = Placement._of({"cpu": graph.op_count})
        self.turn: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        self._delegates = []
        if self._device.library:
            self.turn = home_of(self._device._hardware)
            self._delegates = [delegates.handle(self._module, self._device)]
        else:
            analysis.refuse_unknown_ops(graph)
        self.traits = attrs.evolve(traits, predictable=traits.predictable and not self._delegates)
        self.wear = Wear.of(graph, traits.hidden_state)
        # `reset_all_variables` reaches only the first subgraph's variable tensors.
        self.resets_in_place = not (
            analysis.assigns_variables(graph)
            or analysis.subgraphs_with_variable_tensors(graph) - {0}
        )
        probe = _InterpreterInstance(self, threads=1)
        self.signatures = [
            analysis.with_real_output_shapes(entry, graph, probe.allocated(entry))
            for entry in graph.entries
        ]

    def compile(self, threads: int) -> Any:
        try:
            with self.turn, _platform.muted_c_stderr:
                interpreter = self._module.Interpreter(
                    model_content=self._content,
                    num_threads=threads,
                    experimental_delegates=self._delegates,
                )
                if self._delegates:
                    self.placement = delegates.placement(interpreter, self.graph, self._device)
                interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise LoadError(textwrap.shorten(str(error), 500)) from None
        return interpreter

    def instantiate(self, threads: int, profiled: bool = False) -> Instance:
        return _InterpreterInstance(self, threads)

    def close(self) -> None:
        del self._content, self.graph, self._delegates


class _InterpreterInstance(Instance):
    def __init__(self, program: _InterpreterProgram, threads: int) -> None:
        self._program = program
        self._threads = threads
        self._growth = Growth()
        self._wear = program.wear and attrs.evolve(program.wear)
        self._compile()

    def _compile(self) -> None:
        self._interpreter = self._program.compile(self._threads)
        self._shapes: list[Shape] | None = None
        self._log = ""
        if self._wear:
            self._wear.forget()

    def _runner(self, entry: Entry) -> Any:
        """The only way beyond the first subgraph. While one exists, the first cannot be run."""
        return self._interpreter.get_signature_runner(entry.signature.key)

    def allocated(self, entry: Entry) -> list[Shape]:
        if entry.subgraph:
            by_name = self._runner(entry).get_output_details()
            details = [by_name[name] for name in entry.signature.outputs]
        else:
            by_index = {d["index"]: d for d in self._interpreter.get_output_details()}
            details = [by_index[index] for index in entry.outputs]
        return [tuple(detail["shape"].tolist()) for detail in details]

    def output_shapes(
        self, signature: Signature, shapes: Sequence[Shape]
    ) -> list[OpenShape | None]:
        graph = self._program.graph
        entry = graph.entries[signature.index]
        in_the_file = analysis.shapes_in_the_file(self._program.signatures[signature.index], shapes)
        if entry.subgraph:  # A runner resizes only as part of a run.
            return in_the_file
        if self._wear:
            self._wear.prepare_for(signature.index, shapes, self._compile)
        try:
            with self._program.turn:
                self._resize(entry, list(shapes))
        except (MemoryError, RuntimeError, ValueError) as error:
            raise self._failure(error) from None
        return (
            in_the_file if analysis.has_dynamic_tensors(entry, graph) else [*self.allocated(entry)]
        )

    def _resize(self, entry: Entry, shapes: list[Shape]) -> None:
        self._shapes = None  # After a failure here, the next run starts afresh.
        for index, shape in zip(entry.inputs, shapes, strict=True):
            self._interpreter.resize_tensor_input(index, shape)
        with self._growth.checked(shapes):
            self._interpreter.allocate_tensors()
        self._shapes = shapes

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Array],
        out: Mapping[str, Array] | None = None,
        priority: int = 0,
        options: Mapping[str, object] | None = None,
    ) -> list[Array]:
        inputs = [_strings(array) if array.dtype == STRING else array for array in inputs]
        if self._wear:
            self._wear.begin_run(signature.index, inputs, self._compile)
        try:
            entry = self._program.graph.entries[signature.index]
            with self._program.turn:
                if entry.subgraph:
                    named = self._runner(entry)(**dict(zip(signature.inputs, inputs, strict=True)))
                    outputs = [named[name] for name in signature.outputs]
                else:
                    outputs = self._invoke(entry, inputs)
        except (MemoryError, RuntimeError, ValueError) as error:
            raise self._failure(error) from None
        if self._wear:
            self._wear.end_run_well(inputs)
        return [*map(np.asarray, outputs)]  # It gives NumPy scalars for tensors with no axes.

    def _failure(self, error: Exception) -> InferenceError:
        if isinstance(error, MemoryError):
            self._compile()  # It would otherwise keep what it has reserved.
            return no_memory(error)
        # It never clears its log, so each message begins with all the earlier ones.
        message = str(error).removeprefix(self._log) or str(error)
        if isinstance(error, RuntimeError):
            self._log = str(error)
        if len(self._log) > _LONGEST_LOG:
            self._compile()
        return InferenceError(message)

    def _invoke(self, entry: Entry, inputs: Sequence[Array]) -> list[Array]:
        interpreter = self._interpreter
        shapes = [array.shape for array in inputs]
        if shapes != self._shapes:
            self._resize(entry, shapes)
        for index, array in zip(entry.inputs, inputs, strict=True):
            if array.dtype == np.uint16 and array.size:  # tflite-runtime's setter refuses it.
                interpreter.tensor(index)()[...] = array
            else:
                interpreter.set_tensor(index, array)
        interpreter.invoke()
        try:
            return [interpreter.get_tensor(index) for index in entry.outputs]
        except ValueError:  # It has no way to give an empty tensor.
            specs = entry.signature.outputs.values()
            return [
                np.empty(shape, spec.dtype) if 0 in shape else interpreter.get_tensor(index)
                for index, spec, shape in zip(
                    entry.outputs, specs, self.allocated(entry), strict=True
                )
            ]

    def reset(self) -> None:
        if self._program.resets_in_place:
            self._interpreter.reset_all_variables()
        else:
            self._compile()

    def close(self) -> None:
        with self._program.turn:
            self._interpreter = None


def _strings(array: Array) -> Array:
    items = strings.as_bytes(array)
    if items.ndim:
        return items
    # Given a scalar, the Interpreter takes the array's memory for the text: here, a pointer.
    text = items.item()
    return np.ndarray((), f"S{len(text)}", text)
