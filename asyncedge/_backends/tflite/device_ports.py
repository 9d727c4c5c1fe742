"""Running one signature on an accelerator, whose tensors live in memory of its choosing."""

import functools
from collections.abc import Mapping, Sequence
from ctypes import byref, c_bool, c_void_p
from typing import Any

from ... import _platform
from ..._errors import InferenceError
from ..._tensors import memory
from ..._tensors.resident import Home, Resident
from ..._tensors.specs import Array, Shape, Signature, TensorSpec
from . import capi
from .ports import BasePorts


class DevicePorts(BasePorts):
    """A tensor keeps to the first kind of memory that LiteRT asks for: it fails on a change."""

    def __init__(
        self, compiled: c_void_p, signature: Signature, environment: c_void_p, home: Home
    ) -> None:
        super().__init__(compiled, signature)
        self._environment = environment
        self._home = home
        self._inputs: list[c_void_p] = []
        self._outputs: list[c_void_p] = []
        self._output_shapes: list[Shape] = []
        self._input_kinds, self._output_kinds = (
            [needs.kinds[:1] for needs in side] for side in self.memory()
        )
        self.ran_asynchronously = False

    def bind(self, input_shapes: list[Shape], output_shapes: list[Shape]) -> None:
        self.close()
        self._output_shapes = output_shapes
        for position, spec in enumerate(self.signature.inputs.values()):
            self._inputs.append(self._allocate("Input", position, spec, input_shapes[position]))
        for position, spec in enumerate(self.signature.outputs.values()):
            self._outputs.append(self._allocate("Output", position, spec, output_shapes[position]))

    def resize(self, shapes: list[Shape]) -> list[Shape]:
        with _platform.without_driver_chatter:  # The driver compiles again.
            return super().resize(shapes)

    def _allocate(self, side: str, position: int, spec: TensorSpec, shape: Shape) -> c_void_p:
        return self.library.create(
            "CreateManagedTensorBufferFromRequirements",
            self._environment,
            byref(capi.tensor_type(spec.dtype, shape)),
            self.requirements(side, position),
        )

    def run(
        self,
        inputs: Sequence[Any],
        out: Mapping[str, Array] | None,
        priority: int,
        options: c_void_p | None,
    ) -> list[Any]:
        with self._home:
            shapes = [tensor.shape for tensor in inputs]
            if shapes != self.shapes:
                self.resize(shapes)
            sources = [self._upload(position, tensor) for position, tensor in enumerate(inputs)]
            kept = {
                position: self._resident(position, spec)
                for position, spec in enumerate(self.signature.outputs.values())
                if out and spec.name in out and self._output_kinds[position] != ("host",)
            }
            targets = [kept[i].handle if i in kept else own for i, own in enumerate(self._outputs)]
            for target in targets:  # LiteRT refuses an output that has its last run's event.
                self.library.function("ClearTensorBufferEvent")(target)
            self.scheduling.priority = priority
            asynchronous = c_bool(True)
            self.library.call(
                "RunCompiledModelAsyncWith" + ("Options" if options else "SchedulingInfo"),
                *self.run_arguments(
                    (c_void_p * len(sources))(*sources), (c_void_p * len(targets))(*targets)
                ),
                byref(asynchronous),
                options or byref(self.scheduling),
                slow=True,
            )
            self.ran_asynchronously = asynchronous.value
            return [
                kept.get(i) or self._download(targets[i], self._output_shapes[i], spec.dtype)
                for i, spec in enumerate(self.signature.outputs.values())
            ]

    def _upload(self, position: int, tensor: Array | Resident) -> c_void_p:
        if isinstance(tensor, Resident):
            handle: c_void_p = tensor.handle
            if (self.library.memory_kind(handle),) == self._input_kinds[position]:
                return handle
            tensor = self._download(handle, tensor.shape, tensor.dtype)
        with self.library.locked(self._inputs[position], tensor.dtype, write=True) as mapped:
            mapped[...] = tensor
        return self._inputs[position]

    def _resident(self, position: int, spec: TensorSpec) -> Resident:
        shape = self._output_shapes[position]
        return Resident(
            self._home,
            self._environment.value,
            self._allocate("Output", position, spec, shape),
            shape,
            spec.dtype,
            _read,
            functools.partial(self.library.destroy, "TensorBuffer"),
        )

    def _download(self, handle: c_void_p, shape: Shape, dtype: Any) -> Array:
        array = memory.empty(shape, dtype)
        _read(handle, array)
        return array

    def close(self) -> None:
        for handle in (*self._inputs, *self._outputs):
            self.library.destroy("TensorBuffer", handle)
        self._inputs, self._outputs = [], []


def _read(handle: c_void_p, into: Array) -> None:
    try:
        with capi.library().locked(handle, into.dtype, write=False) as mapped:
            into[...] = mapped
    except capi.Failure as failure:
        raise InferenceError(f"the device did not deliver an output: {failure}") from None
