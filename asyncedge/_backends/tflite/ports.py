"""Binding one signature's arrays to LiteRT's tensor buffers, and running it."""

import math
import mmap
from collections.abc import Mapping, Sequence
from ctypes import byref, c_bool, c_int32, c_size_t, c_void_p
from typing import Any, cast

import numpy as np

from ..._tensors import memory, packing
from ..._tensors.binding import misfit
from ..._tensors.specs import STRING, Array, Shape, Signature
from ..._tensors.types import packed_bits
from ..protocol import Memory
from . import capi, strings
from .growth import Growth

# Room for an output whose size is known only after the run. Pages cost nothing until they are
# written, and too little room costs a second run.
_FIRST_CAPACITY = 32 * 1024**2
_MAX_STRING_CAPACITY = 2 * 1024**3


class OutputOutgrown(Exception):
    """An output needed more room, and now has it. Run again."""


class _Port:
    """One input or output. Small tensors pass through `staging`, which stays bound."""

    __slots__ = ("codec", "dtype", "handle", "library", "shape", "staging", "type")

    def __init__(self, library: capi.Library, dtype: np.dtype[Any]) -> None:
        self.library = library
        self.dtype = dtype
        self.codec = strings if dtype == STRING else packing if packed_bits(dtype) else None
        self.shape: Shape = ()
        self.type = capi.tensor_type(dtype, ())
        self.staging: Array | None = None
        self.handle: c_void_p | None = None

    def reshape(self, shape: Shape) -> None:
        self.unbind()
        self.shape, self.type = shape, capi.tensor_type(self.dtype, shape)
        self.staging = None
        if not self.codec and math.prod(shape) * self.dtype.itemsize <= memory.SMALL:
            self.staging = memory.aligned(shape, self.dtype)
            self.handle = self.wrap(self.staging)

    def reserve(self, capacity: int) -> None:
        if capacity > _FIRST_CAPACITY:
            memory.check_room(capacity // 2)
        self.unbind()
        pages = mmap.mmap(-1, capacity + memory.PADDING, access=mmap.ACCESS_COPY)
        self.staging = np.frombuffer(pages, np.uint8, capacity)
        self.handle = self.wrap(self.staging)

    def wrap(self, array: Array) -> c_void_p:
        # LiteRT refuses a size of 0, and the padding makes one byte safe.
        return self.library.wrap(self.type, memory.address(array), array.nbytes or 1)

    def unbind(self) -> None:
        if self.handle is not None:
            self.library.destroy("TensorBuffer", self.handle)
            self.handle = None


class BasePorts:
    ran_asynchronously = False

    def __init__(self, compiled: c_void_p, signature: Signature) -> None:
        self.library = capi.library()
        self.signature = signature
        self.shapes: list[Shape] | None = None
        self.scheduling = capi.SchedulingInfo(capi.SchedulingInfo.HAS_PRIORITY)
        self._growth = Growth()
        self._where = (compiled, c_size_t(signature.index))
        self._layouts = (capi.Layout * len(signature.outputs))()

    def run_arguments(self, inputs: Any, outputs: Any) -> tuple[object, ...]:
        return (*self._where, c_size_t(len(inputs)), inputs, c_size_t(len(outputs)), outputs)

    def output_shapes(self, *, allocate: bool) -> list[Shape]:
        arguments = (*self._where, c_size_t(len(self._layouts)), self._layouts, c_bool(allocate))
        self.library.call("GetCompiledModelOutputTensorLayouts", *arguments, slow=allocate)
        return [layout.shape for layout in self._layouts]

    def resize(self, shapes: list[Shape]) -> list[Shape]:
        self.shapes = None  # After a failure here, the next run starts afresh.
        for position, shape in enumerate(shapes):
            if shape:
                self.library.call(
                    "CompiledModelResizeInputTensorNonStrict",
                    *self._where,
                    c_size_t(position),
                    (c_int32 * len(shape))(*shape),
                    c_size_t(len(shape)),
                )
        with self._growth.checked(shapes):
            output_shapes = self.output_shapes(allocate=True)
        self.bind(shapes, output_shapes)
        self.shapes = shapes
        return output_shapes

    def bind(self, input_shapes: list[Shape], output_shapes: list[Shape]) -> None:
        raise NotImplementedError

    def grow_strings(self) -> bool:
        return False

    def requirements(self, side: str, position: int) -> c_void_p:
        name = f"GetCompiledModel{side}BufferRequirements"
        return self.library.create(name, *self._where, c_size_t(position))

    def memory(self) -> tuple[list[Memory], list[Memory]]:
        return (
            [self._memory("Input", position) for position in range(len(self.signature.inputs))],
            [self._memory("Output", position) for position in range(len(self.signature.outputs))],
        )

    def _memory(self, side: str, position: int) -> Memory:
        get, requirements = self.library.get, self.requirements(side, position)
        codes = [
            get("GetTensorBufferRequirementsSupportedTensorBufferType", c_int32, requirements, i)
            for i in range(
                get("GetNumTensorBufferRequirementsSupportedBufferTypes", c_int32, requirements)
            )
        ]
        alignment = get("GetTensorBufferRequirementsAlignment", c_size_t, requirements)
        return Memory(tuple(dict.fromkeys(map(capi.memory_kind, codes))), alignment)


class Ports(BasePorts):
    """On the CPU, where kernels read and write the callers' own arrays."""

    def __init__(self, compiled: c_void_p, signature: Signature, is_dynamic: bool) -> None:
        super().__init__(compiled, signature)
        self._inputs = [_Port(self.library, spec.dtype) for spec in signature.inputs.values()]
        self._outputs = [_Port(self.library, spec.dtype) for spec in signature.outputs.values()]
        self._open_ended = [port for port in self._outputs if is_dynamic or port.codec]
        for port in self._open_ended:
            port.reserve(_FIRST_CAPACITY)
        self._all_staged = False
        self._input_handles = (c_void_p * len(self._inputs))()
        self._output_handles = (c_void_p * len(self._outputs))()
        self._run = self.library.function("RunCompiledModelWithSchedulingInfo", slow=True)
        tensors = self.run_arguments(self._input_handles, self._output_handles)
        self._arguments = (*tensors, byref(self.scheduling))

    def bind(self, input_shapes: list[Shape], output_shapes: list[Shape]) -> None:
        for port, shape in zip(
            self._inputs + self._outputs, input_shapes + output_shapes, strict=True
        ):
            if port not in self._open_ended:
                port.reshape(shape)
            elif (size := math.prod(shape) * port.dtype.itemsize) > len(cast(Array, port.staging)):
                port.reserve(size)
        self._bind_staging()
        self._all_staged = not self._open_ended and all(
            port.staging is not None for port in (*self._inputs, *self._outputs)
        )

    def _bind_staging(self) -> None:
        self._input_handles[:] = [port.handle for port in self._inputs]
        self._output_handles[:] = [port.handle for port in self._outputs]

    def run(
        self,
        inputs: Sequence[Array],
        out: Mapping[str, Array] | None,
        priority: int,
        options: c_void_p | None,
    ) -> list[Array]:
        shapes = [array.shape for array in inputs]
        if shapes != self.shapes:
            self.resize(shapes)
        self.scheduling.priority = priority
        if out or options or not self._all_staged:
            return self._run_in_place(inputs, out or {}, options)
        port: Any
        for port, array in zip(self._inputs, inputs):  # noqa: B905 - a keyword triples the cost
            port.staging[...] = array
        if status := self._run(*self._arguments):
            raise capi.Failure("RunCompiledModel", status)
        return [port.staging.copy() for port in self._outputs]  # type: ignore[union-attr]

    def _run_in_place(
        self, inputs: Sequence[Array], out: Mapping[str, Array], options: c_void_p | None
    ) -> list[Array]:
        inputs = [
            port.codec.pack(array) if port.codec else array
            for port, array in zip(self._inputs, inputs, strict=True)
        ]
        targets = [
            self._target(port, name, out.get(name))
            for port, name in zip(self._outputs, self.signature.outputs, strict=True)
        ]
        wrapped = []
        try:
            for position, (port, array) in enumerate(zip(self._inputs, inputs, strict=True)):
                if port.staging is None:
                    wrapped.append(port.wrap(array))
                    self._input_handles[position] = wrapped[-1]
                else:
                    port.staging[...] = array
            for position, (port, target) in enumerate(zip(self._outputs, targets, strict=True)):
                if target is not None:
                    wrapped.append(port.wrap(target))
                    self._output_handles[position] = wrapped[-1]
            if options:
                run = self.library.function("RunCompiledModelWithOptions", slow=True)
                status = run(*self._arguments[:-1], options)
            else:
                status = self._run(*self._arguments)
        finally:
            for handle in wrapped:
                self.library.destroy("TensorBuffer", handle)
            if out:
                self._bind_staging()
        if self._open_ended:
            self._measure_outputs(failed=bool(status))
        if status:
            raise capi.Failure("RunCompiledModel", status)
        return [
            self._collect(port) if target is None else target
            for port, target in zip(self._outputs, targets, strict=True)
        ]

    def _target(self, port: _Port, name: str, given: Array | None) -> Array | None:
        """Where the run writes this output, unless to its staging."""
        # LiteRT would hold an open-ended output's memory to the size that it had last time.
        if given is None or port in self._open_ended:
            return memory.aligned(port.shape, port.dtype) if port.staging is None else None
        if given.shape != port.shape:
            raise misfit(name, port.dtype, port.shape, given)
        return given

    def _measure_outputs(self, failed: bool) -> None:
        outgrown = False
        for port, shape in zip(self._outputs, self.output_shapes(allocate=False), strict=True):
            if port in self._open_ended:
                assert port.staging is not None
                port.shape = shape
                needed = math.prod(shape) * port.dtype.itemsize
                if failed and port.dtype != STRING and needed > port.staging.nbytes:
                    port.reserve(2 * needed)
                    outgrown = True
        if outgrown:
            self._bind_staging()
            raise OutputOutgrown

    def grow_strings(self) -> bool:
        """LiteRT does not say how much room a string output lacked, or even that it did."""
        grown = False
        for port in self._open_ended:
            assert port.staging is not None
            if port.dtype == STRING and port.staging.nbytes < _MAX_STRING_CAPACITY:
                port.reserve(8 * port.staging.nbytes)
                grown = True
        self._bind_staging()
        return grown

    def _collect(self, port: _Port) -> Array:
        assert port.staging is not None
        if port.codec:
            return np.asarray(port.codec.unpack(port.staging, port.shape, port.dtype))
        return np.ndarray(port.shape, port.dtype, port.staging).copy()

    def close(self) -> None:
        for port in (*self._inputs, *self._outputs):
            port.unbind()
