"""The LiteRT back end: what a model's instances share."""

import contextlib
import hashlib
import itertools
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from ctypes import c_size_t, c_void_p
from pathlib import Path

import attrs
import numpy as np

from ... import _platform
from ..._device import Preference
from ..._errors import DeviceError, LoadError, Unsupported
from ..._tensors import memory
from ..._tensors.resident import home_of
from ..._tensors.specs import STRING, Array, Signature
from ..._tensors.types import packed_bits
from ..placement import Placement
from ..protocol import Instance, Memory, Program, Settings
from ..source import Source
from . import analysis, capi, environment, interpreter, kernels, placeholders
from .graph import Graph, read_graph
from .instance import LiteRtInstance
from .patch import Barriers, patch
from .profiler import OpNames
from .side_files import whole_model
from .wear import Wear

_MODEL, _WEIGHTS = "model.tflite", "weights.xnnpack"
_FLOAT32, _LOW_PRIORITY = 2, 1


def load(source: Source, settings: Settings) -> Program:
    try:
        return placeholders.load(LiteRtProgram, source, settings)
    except capi.Failure as failure:
        # With no compiled model there is nothing to ask why. The Interpreter tells.
        if not settings.custom_ops:
            interpreter.load(source, Settings(cache=settings.cache, shapes=settings.shapes)).close()
        if settings.device.kind != "cpu":
            raise DeviceError(str(failure)) from None
        if settings.options or settings.custom_ops:
            raise LoadError(
                f"LiteRT refuses it with these options and kernels: {failure}"
            ) from None
        raise LoadError(f"LiteRT refuses it ({failure}), but runtime='tflite' runs it") from None


class Variant:
    """The model, patched one way, as LiteRT holds it."""

    def __init__(
        self, program: "LiteRtProgram", content: bytes, graph: Graph, barriers: Barriers
    ) -> None:
        self.patched = patch(content, graph, barriers, own_kernels=program.functions)
        self.names = OpNames(graph, self.patched)
        self.kernels = {
            name: kernels.Kernel(program.functions[op.name], op, subgraph)
            for name, (op, subgraph) in self.patched.kernel_nodes.items()
        }
        self.patched.kernel_nodes.clear()  # They keep the file's bytes alive.
        self.model = c_void_p()
        self._destroy: Callable[[], object] = lambda: None
        self.read_from(self.patched.content, program)

    def read_from(self, content: Array, program: "LiteRtProgram") -> None:
        library = capi.library()
        self._destroy()
        self.patched = attrs.evolve(self.patched, content=content)
        self.model = library.create(
            "CreateModelFromBuffer",
            program.environment,
            c_void_p(memory.address(self.patched.content)),  # LiteRT does not copy it.
            c_size_t(self.patched.content.nbytes),
            slow=True,
        )
        self._destroy = finalizer = weakref.finalize(self, library.destroy, "Model", self.model)
        finalizer.atexit = False


class LiteRtProgram(Program):
    runtime = "litert"

    def __init__(self, source: Source, settings: Settings) -> None:
        content, graph, self.side_files = whole_model(source)
        library = capi.library()
        self.device = settings.device
        self.on_cpu = self.device.kind == "cpu"
        self.home = home_of(self.device._hardware)
        self.functions: Mapping[str, Callable[..., object]] = settings.custom_ops or {}
        if not isinstance(self.functions, Mapping):
            raise Unsupported("custom_ops for a .tflite model maps each op's name to a function")
        self._settings = settings
        self._options = environment.grouped(settings.options)
        self._describe(graph)
        self.instances: weakref.WeakSet[LiteRtInstance] = weakref.WeakSet()
        self.instances_lock = threading.RLock()
        self._profiled: Callable[[], Variant | None] = lambda: None
        self._compiled_files: Path | None = None

        with contextlib.ExitStack() as resources, self.quietly():
            self.environment = environment.environment(self.device, settings.cache.folder)
            self.space = None if self.on_cpu else self.environment.value
            self._plain = Variant(self, content, graph, "paced" if self.on_cpu else "none")
            # XNNPACK would take another model's packed weights without complaint.
            digest = hashlib.sha256(self._plain.patched.content.data).hexdigest()
            key = [self.runtime, library.version, digest, repr(self._options), repr(self.device)]
            may_cache = not (self.on_cpu and analysis.packs_weights_two_ways(graph))
            self._entry = settings.cache.fetch(key, self._fill_cache) if may_cache else None
            if self._entry:
                resources.callback(self._entry.close)
            self.resident_bytes = 2 * len(content)  # The file, and XNNPACK's packed copy.
            if self._entry and self._entry.has(_WEIGHTS):
                # The unpacked weights are never read again, and mapped they then cost nothing.
                mapped = np.memmap(self._entry.folder / _MODEL, mode="c")
                self._plain.read_from(np.asarray(mapped), self)
                packed_bytes = (self._entry.folder / _WEIGHTS).stat().st_size
                self.resident_bytes = max(len(content), packed_bytes)
            if self._entry and not self.on_cpu:  # The GPU's driver writes to its folder.
                self._compiled_files = Path(resources.enter_context(tempfile.TemporaryDirectory()))
                shutil.copytree(self._entry.folder, self._compiled_files, dirs_exist_ok=True)
            with contextlib.closing(LiteRtInstance(self, self._plain, 1)) as probe:
                self._examine(probe, graph)
            self._resources = resources.pop_all()

    def _describe(self, graph: Graph) -> None:
        analysis.refuse_unknown_ops(
            graph, [*self.functions, "DISPATCH_OP"] if self.device.library else self.functions
        )
        if any(len(t.shape) > capi.MAX_RANK for sub in graph.subgraphs for t in sub.tensors):
            raise Unsupported(f"LiteRT takes tensors of at most {capi.MAX_RANK} axes")
        traits = analysis.traits(graph, stoppable=self.on_cpu)
        self.traits = attrs.evolve(
            traits,
            predictable=traits.predictable and self.on_cpu,
            calls_python=bool(self.functions),
            takes_run_options=True,
            takes_annotations=True,
            profiles=True,
        )
        self.signatures = [entry.signature for entry in graph.entries]
        self.annotations = [{} for _ in graph.entries]
        self.is_dynamic = [analysis.has_dynamic_tensors(entry, graph) for entry in graph.entries]
        self.wear = Wear.of(graph, traits.hidden_state)
        self._subgraphs = [entry.subgraph for entry in graph.entries]
        types = {
            spec.dtype
            for s in self.signatures
            for spec in (*s.inputs.values(), *s.outputs.values())
        }
        if not self.on_cpu and (STRING in types or any(map(packed_bits, types))):
            raise DeviceError("strings and packed integers stay on the CPU")

    def _examine(self, probe: LiteRtInstance, graph: Graph) -> None:
        self.signatures = [
            analysis.with_real_output_shapes(entry, graph, probe.allocate(entry.signature))
            for entry in graph.entries
        ]
        self._memory = [ports.memory() for ports in probe.ports]
        self.placement = Placement._of({"cpu": graph.op_count})
        if not self.on_cpu:
            added = sum(origins.count(None) for origins in self._plain.patched.origins)
            self.placement = environment.placement(
                probe.compiled, self.device, graph.op_count, added
            )
            if any(
                None in (spec.shape or ())
                for signature in itertools.compress(self.signatures, self.is_dynamic)
                for spec in signature.outputs.values()
            ):
                raise DeviceError("outputs whose shape depends on values stay on the CPU")

    def quietly(self) -> contextlib.AbstractContextManager[object]:
        """For compiling and freeing, which on an accelerator must not overlap a run."""
        stack = contextlib.ExitStack()
        if not self.on_cpu:
            stack.enter_context(self.home)
            stack.enter_context(_platform.without_driver_chatter)
        return stack

    def _fill_cache(self, folder: Path) -> None:
        LiteRtInstance(self, self._plain, 1, build_in=folder).close()
        if (folder / _WEIGHTS).exists():
            (folder / _MODEL).write_bytes(self._plain.patched.content.data)

    def option_groups(
        self, threads: int, profiled: bool, build_in: Path | None
    ) -> environment.OptionGroups:
        folder = build_in or self._compiled_files
        # Given a file that has changed, XNNPACK would rewrite it under those who have it mapped.
        if not folder and not profiled and self._entry and self._entry.has(_WEIGHTS):
            folder = self._entry.folder
        cpu: dict[str, object] = {"num_threads": threads}
        gpu: dict[str, object] = {"precision": _FLOAT32}
        if self._settings.preference == Preference.LOW_POWER:
            gpu["priority"] = _LOW_PRIORITY
        if folder and "\n" not in str(folder) and self.on_cpu:
            cpu["weight_cache_file_path"] = folder / _WEIGHTS
        elif folder and "\n" not in str(folder):
            gpu |= {"serialization_dir": folder, "model_cache_key": "model"}
        # Clustering would move the barriers aside. Mode 2 keeps errors for us to read.
        runtime: dict[str, object] = {
            "disable_delegate_clustering": self.on_cpu,
            "error_reporter_mode": 2,
            "enable_profiling": profiled,
        }
        groups = {"cpu_options": cpu, "gpu_options": gpu, "runtime_options_string": runtime}
        return groups | {name: groups.get(name, {}) | own for name, own in self._options.items()}

    def explain(self, messages: str, signature: Signature, variant: Variant) -> str:
        """LiteRT's messages on one line, with ops numbered as they are in the user's file."""
        ops = variant.names.ops[self._subgraphs[signature.index]]

        def renumber(node: re.Match[str]) -> str:
            index, type, _ = ops.get(int(node[1]), (0, "", ""))
            return f"Node number {index} ({type})" if type == node[2] else node[0]

        return re.sub(r"Node number (\d+) \((\w+)\)", renumber, "; ".join(messages.splitlines()))

    def instantiate(self, threads: int, profiled: bool = False) -> Instance:
        try:
            variant = self._profiled_variant() if profiled and self.on_cpu else self._plain
            return LiteRtInstance(self, variant, threads, profiled=profiled)
        except capi.Failure as failure:
            raise LoadError(str(failure)) from None

    def _profiled_variant(self) -> Variant:
        """It lives only as long as its instances."""
        variant = self._profiled()
        if variant is None:
            content = self._plain.patched.original()
            variant = Variant(self, content, read_graph(content), "everywhere")
            self._profiled = weakref.ref(variant)
        return variant

    def memory(self, signature: Signature) -> tuple[list[Memory], list[Memory]]:
        return self._memory[signature.index]

    def start_metrics(self, detail_level: int) -> None:
        with self.quietly(), self.instances_lock:
            for instance in self.instances:
                start = "CompiledModelStartMetricsCollection"
                capi.library().call(start, instance.compiled, detail_level, slow=True)

    def stop_metrics(self) -> dict[str, object]:
        with self.quietly(), self.instances_lock:
            collected = [environment.collected_metrics(i.compiled) for i in self.instances]
        return {name: value for metrics in collected for name, value in metrics.items()}

    def close(self) -> None:
        self._resources.close()
        del self._plain
