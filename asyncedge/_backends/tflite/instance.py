"""The LiteRT back end: one compiled model."""

import contextlib
import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_size_t, c_void_p
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from ... import _platform
from ..._errors import InferenceError, LoadError, no_memory
from ..._tensors.specs import Array, Shape, Signature
from ..protocol import Instance, OpenShape, OpTiming
from . import analysis, capi, environment, kernels
from .device_ports import DevicePorts
from .ports import OutputOutgrown, Ports
from .profiler import Profiler

if TYPE_CHECKING:
    from .litert import LiteRtProgram, Variant


class LiteRtInstance(Instance):
    def __init__(
        self,
        program: "LiteRtProgram",
        variant: "Variant",
        threads: int,
        *,
        profiled: bool = False,
        build_in: Path | None = None,
    ) -> None:
        self._program = program
        self._variant = variant
        self._recipe = (threads, profiled, build_in)
        self._library = capi.library()
        # LiteRT polls `strlen` on this string, so it needs no GIL to learn that it must stop.
        self._stop_flag = ctypes.create_string_buffer(2)
        self._kernel_failures: list[str] = []
        self.compiled = c_void_p()
        self.ports: list[Ports | DevicePorts] = []
        self._wear = program.wear and attrs.evolve(program.wear)
        self.reset()

    def reset(self) -> None:
        """Only a new compiled model forgets resource variables."""
        program, variant = self._program, self._variant
        with program.quietly():
            compiled, callbacks = self._compile()
            self._free()
            self.compiled, self._callbacks = compiled, callbacks
            strlen = _platform.libc().strlen
            self._library.call(
                "SetCompiledModelCancellationFunction", compiled, self._stop_flag, strlen
            )
            self.ports = [
                Ports(compiled, signature, is_dynamic)
                if program.on_cpu
                else DevicePorts(compiled, signature, program.environment, program.home)
                for signature, is_dynamic in zip(
                    program.signatures, program.is_dynamic, strict=True
                )
            ]
        self._annotations: list[dict[str, str]] = [{} for _ in self.ports]
        if self._wear:
            self._wear.forget()
        self._profiler = None
        if self._recipe[1]:
            self._profiler = Profiler(compiled, variant.names, program.device.provider)
        with program.instances_lock:
            program.instances.add(self)

    def _compile(self) -> tuple[c_void_p, list[object]]:
        program, library = self._program, self._library
        options = environment.create_options(program.option_groups(*self._recipe))
        try:
            hardware = environment.HARDWARE["cpu"] | environment.HARDWARE[program.device.kind]
            library.call("SetOptionsHardwareAccelerators", options, hardware)
            callbacks = [
                kernels.register(options, name, kernel, self._on_kernel_failure)
                for name, kernel in self._variant.kernels.items()
            ]
            with _platform.muted_c_stderr:
                arguments = (program.environment, self._variant.model, options)
                return library.create("CreateCompiledModel", *arguments, slow=True), callbacks
        finally:
            library.destroy("Options", options)

    def _on_kernel_failure(self, message: str) -> None:
        self._kernel_failures.append(message)
        self.stop()

    def _take_errors(self, signature: Signature) -> str:
        messages = self._library.take_errors(self.compiled)
        if self._kernel_failures:
            messages = self._kernel_failures[0]
            self._kernel_failures.clear()
            self.rearm()
        return self._program.explain(messages, signature, self._variant)

    def allocate(self, signature: Signature) -> list[Shape]:
        with contextlib.suppress(capi.Failure):
            shapes = self.ports[signature.index].output_shapes(allocate=True)
            if not self._kernel_failures:
                return shapes
        raise LoadError(self._take_errors(signature) or "its tensors cannot be allocated")

    def output_shapes(
        self, signature: Signature, shapes: Sequence[Shape]
    ) -> list[OpenShape | None]:
        if self._wear:
            self._wear.prepare_for(signature.index, shapes, self.reset)
        try:
            with self._program.quietly():
                allocated = self.ports[signature.index].resize(list(shapes))
        except capi.Failure as failure:
            raise InferenceError(self._take_errors(signature) or str(failure)) from None
        except MemoryError as error:
            raise self._out_of_memory(error) from None
        if self._program.is_dynamic[signature.index]:
            return analysis.shapes_in_the_file(self._program.signatures[signature.index], shapes)
        return [*allocated]

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Array],
        out: Mapping[str, Array] | None = None,
        priority: int = 0,
        options: Mapping[str, object] | None = None,
    ) -> list[Array]:
        index = signature.index
        if self._wear:
            self._wear.begin_run(index, inputs, self.reset)
        ports = self.ports[index]
        if self._program.annotations[index] != self._annotations[index]:
            self._annotate(index)
        native_options = (
            environment.create_options(environment.grouped(options)) if options else None
        )
        try:
            while True:
                if self._profiler:
                    self._profiler.start()
                try:
                    outputs = ports.run(inputs, out, priority, native_options)
                    if self._kernel_failures:
                        raise InferenceError(self._take_errors(signature))
                    self.ran_asynchronously = ports.ran_asynchronously
                    if self._wear:
                        self._wear.end_run_well(inputs)
                    return outputs
                except (OutputOutgrown, capi.Failure) as failure:
                    self._refuse_retry(failure, signature)
        except MemoryError as error:
            raise self._out_of_memory(error) from None
        finally:
            if self._profiler:
                self._profiler.stop()
            if native_options:
                self._library.destroy("Options", native_options)

    def _out_of_memory(self, error: MemoryError) -> InferenceError:
        self.reset()  # It would otherwise keep what it has reserved.
        return no_memory(error)

    def _refuse_retry(self, failure: Exception, signature: Signature) -> None:
        """Unless the run failed only because an output lacked room, which it now has."""
        messages = self._take_errors(signature)
        ports = self.ports[signature.index]
        if isinstance(failure, capi.Failure) and (messages or not ports.grow_strings()):
            raise InferenceError(messages or str(failure)) from None
        if self._program.traits.hidden_state:
            raise InferenceError(
                "an output outgrew its room, and a model with hidden state cannot be run again; "
                "load it with runtime='tflite'"
            ) from None

    def _annotate(self, index: int) -> None:
        wanted, where = dict(self._program.annotations[index]), (self.compiled, c_size_t(index))
        for key in self._annotations[index].keys() - wanted.keys():
            self._library.call("CompiledModelRemoveDispatchAnnotation", *where, str(key).encode())
        for key, value in wanted.items():
            texts = (str(key).encode(), str(value).encode())
            self._library.call("CompiledModelSetDispatchAnnotation", *where, *texts)
        self._annotations[index] = wanted

    def take_ops(self) -> list[list[OpTiming]]:
        return [self._profiler.read()] if self._profiler else []

    def stop(self) -> None:
        self._stop_flag.value = b"!"

    def rearm(self) -> None:
        self._stop_flag.value = b""

    def close(self) -> None:
        with self._program.quietly():
            self._free()
        del self._variant, self._callbacks

    def _free(self) -> None:
        with self._program.instances_lock:
            self._program.instances.discard(self)
        for ports in self.ports:
            ports.close()
        if self.compiled:
            self._library.destroy("CompiledModel", self.compiled, slow=True)
        self.compiled, self.ports = c_void_p(), []
