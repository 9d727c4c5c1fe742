"""Binding one signature's arrays to LiteRT's tensor buffers, and running it."""

import math
import mmap
from collections.abc import Mapping, Sequence
from ctypes import byref, c_bool, c_int32, c_size_t, c_void_p
from typing import Any

import numpy as np

from ..._tensors import memory
from ..._tensors.binding import misfit
from ..._tensors.specs import STRING, Array, Shape, Signature
from . import capi, strings

# Room for an output whose size is known only after the run. Pages cost nothing until they are
# written, and too little room costs a second run.
_FIRST_CAPACITY = 32 * 1024**2
_MAX_STRING_CAPACITY = 2 * 1024**3


class OutputOutgrown(Exception):
    """An output needed more room, and now has it. Run again."""


class _Port:
    """One input or output. Small tensors pass through `staging`, which stays bound."""

    __slots__ = ("dtype", "handle", "library", "shape", "staging", "type")

    def __init__(self, library: capi.Library, dtype: np.dtype[Any]) -> None:
        self.library = library
        self.dtype = dtype
        self.shape: Shape = ()
        self.type = capi.tensor_type(dtype, ())
        self.staging: Array | None = None
        self.handle: c_void_p | None = None

    def reshape(self, shape: Shape) -> None:
        self.unbind()
        self.shape, self.type = shape, capi.tensor_type(self.dtype, shape)
        self.staging = None
        if self.dtype != STRING and math.prod(shape) * self.dtype.itemsize <= memory.SMALL:
            self.staging = memory.aligned(shape, self.dtype)
            self.handle = self.wrap(self.staging)

    def reserve(self, capacity: int) -> None:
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


class Ports:
    def __init__(
        self,
        library: capi.Library,
        compiled: c_void_p,
        signature: Signature,
        value_shaped: Sequence[bool],
    ) -> None:
        self._library = library
        self._compiled = compiled
        self._index = c_size_t(signature.index)
        self._output_names = list(signature.outputs)
        self._inputs = [_Port(library, spec.dtype) for spec in signature.inputs.values()]
        self._outputs = [_Port(library, spec.dtype) for spec in signature.outputs.values()]
        self._open_ended = [
            port
            for port, unknown in zip(self._outputs, value_shaped, strict=True)
            if unknown or port.dtype == STRING
        ]
        for port in self._open_ended:
            port.reserve(_FIRST_CAPACITY)
        self._shapes: list[Shape] | None = None
        self._all_staged = False
        self._layouts = (capi.Layout * len(self._outputs))()
        self._input_handles = (c_void_p * len(self._inputs))()
        self._output_handles = (c_void_p * len(self._outputs))()
        self._scheduling = capi.SchedulingInfo(capi.SchedulingInfo.HAS_PRIORITY)
        self._run = library.function("RunCompiledModelWithSchedulingInfo", slow=True)
        self._arguments = (
            compiled,
            self._index,
            c_size_t(len(self._inputs)),
            self._input_handles,
            c_size_t(len(self._outputs)),
            self._output_handles,
            byref(self._scheduling),
        )

    def output_shapes(self, *, allocate: bool) -> list[Shape]:
        self._library.call(
            "GetCompiledModelOutputTensorLayouts",
            self._compiled,
            self._index,
            c_size_t(len(self._layouts)),
            self._layouts,
            c_bool(allocate),
            slow=allocate,
        )
        return [layout.shape for layout in self._layouts]

    def resize(self, shapes: list[Shape]) -> None:
        self._shapes = None  # After a failure here, the next run starts afresh.
        for position, (port, shape) in enumerate(zip(self._inputs, shapes, strict=True)):
            if shape:
                self._library.call(
                    "CompiledModelResizeInputTensorNonStrict",
                    self._compiled,
                    self._index,
                    c_size_t(position),
                    (c_int32 * len(shape))(*shape),
                    c_size_t(len(shape)),
                )
            port.reshape(shape)
        for port, shape in zip(self._outputs, self.output_shapes(allocate=True), strict=True):
            if port not in self._open_ended:
                port.reshape(shape)
        self._bind_staging()
        self._all_staged = not self._open_ended and all(
            port.staging is not None for port in (*self._inputs, *self._outputs)
        )
        self._shapes = shapes

    def _bind_staging(self) -> None:
        self._input_handles[:] = [port.handle for port in self._inputs]
        self._output_handles[:] = [port.handle for port in self._outputs]

    def run(
        self, inputs: Sequence[Array], out: Mapping[str, Array] | None, priority: int
    ) -> list[Array]:
        shapes = [array.shape for array in inputs]
        if shapes != self._shapes:
            self.resize(shapes)
        self._scheduling.priority = priority
        if out or not self._all_staged:
            return self._run_in_place(inputs, out or {})
        port: Any
        for port, array in zip(self._inputs, inputs):  # noqa: B905 - a keyword triples the cost
            port.staging[...] = array
        if status := self._run(*self._arguments):
            raise capi.Failure("RunCompiledModel", status)
        return [port.staging.copy() for port in self._outputs]  # type: ignore[union-attr]

    def _run_in_place(self, inputs: Sequence[Array], out: Mapping[str, Array]) -> list[Array]:
        inputs = [strings.pack(array) if array.dtype == STRING else array for array in inputs]
        targets = [
            self._target(port, name, out.get(name))
            for port, name in zip(self._outputs, self._output_names, strict=True)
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
            status = self._run(*self._arguments)
        finally:
            for handle in wrapped:
                self._library.destroy("TensorBuffer", handle)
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
        if port.dtype == STRING:
            return strings.unpack(port.staging, port.shape)
        return np.ndarray(port.shape, port.dtype, port.staging).copy()

    def close(self) -> None:
        for port in (*self._inputs, *self._outputs):
            port.unbind()
