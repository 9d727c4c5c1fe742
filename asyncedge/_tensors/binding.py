"""Matching a request's named values to a signature's tensors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from .._errors import InputError
from . import memory
from .buffers import TensorBuffer
from .inputs import check_dtype, check_shape, conform
from .specs import STRING, Array, Shape, Signature, TensorSpec

Operand = Array | TensorBuffer


class Kept(NamedTuple):
    """An input that `Binder.kept` has copied, and that no request needs to copy again."""

    array: Array


class Result(Mapping[str, Array]):
    """A request's outputs by name. The arrays are the caller's: later runs never change them.

    Outputs that were sent to buffers with `out=` are not among them.
    """

    natively_async = False
    """Whether the runtime handed the run to its device without waiting for it."""

    def __init__(self, arrays: dict[str, Array], version: int) -> None:
        self._arrays = arrays
        self.version = version
        """Which version of the model answered: 1, and one more for each reload."""

    @property
    def array(self) -> Array:
        """The only output."""
        if len(self._arrays) != 1:
            raise InputError(f"this result has the outputs {list(self)}; pick one by its name")
        return next(iter(self._arrays.values()))

    def __getitem__(self, name: str) -> Array:
        try:
            return self._arrays[name]
        except KeyError:
            raise KeyError(f"{name!r} is not among this result's outputs {list(self)}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        parts = (f"{name!r}: {array.dtype} {array.shape}" for name, array in self.items())
        return f"<Result {', '.join(parts)}>"


class Binder:
    """Turns what callers pass into lists in the signature's order, and outputs into results."""

    def __init__(
        self,
        signature: Signature,
        float_io: bool,
        weights: Mapping[str, Array],
        space: object,
        allocate: memory.Allocator,
    ) -> None:
        self.signature = signature
        self.float_io = float_io
        self.version = 1
        self._space = space
        self._allocate = allocate
        self._inputs = [spec for spec in signature.inputs.values() if spec.name not in weights]
        self._bound = [
            (position, conform(weights[spec.name], spec, float_io, allocate))
            for position, spec in enumerate(signature.inputs.values())
            if spec.name in weights
        ]
        self.visible = Signature(
            signature.key, signature.index, self._inputs, list(signature.outputs.values())
        )
        """Without the inputs that are bound to weights."""
        self._output_names = list(signature.outputs)
        self._dequantized = {
            name: spec.quantization
            for name, spec in signature.outputs.items()
            if float_io and spec.quantization
        }
        # The last shape that passed, per input: most requests repeat it, and need no other check.
        self._known_shapes: dict[str, object] = dict.fromkeys(self.visible.inputs)

    def dtype_for_caller(self, spec: TensorSpec) -> np.dtype[Any]:
        return np.dtype(np.float32) if self.float_io and spec.quantization else spec.dtype

    def inputs(self, given: Any, buffers: list[TensorBuffer]) -> list[Operand]:
        """Private copies of plain values, and buffers as they are, which also join `buffers`."""
        specs = self._inputs
        if type(given) is not dict and (
            type(given) is np.ndarray or not isinstance(given, Mapping)
        ):
            if len(specs) != 1:
                raise InputError(
                    f"this model has the inputs {list(self._known_shapes)}; pass a mapping by name"
                )
            operands = [self._operand(given, specs[0], buffers)]
        elif given.keys() != self._known_shapes.keys():
            raise InputError(self._naming_fault(given))
        else:
            operands = [self._operand(given[spec.name], spec, buffers) for spec in specs]
        for position, array in self._bound:
            operands.insert(position, array)
        return operands

    def kept(self, output: Array) -> Array | Kept:
        """A private copy of an output, to be an input later."""
        if output.nbytes <= memory.SMALL:
            return output.copy()
        return Kept(memory.copy_as(output, output.dtype, self._allocate))

    def smallest_shapes(self) -> tuple[Shape, ...]:
        """Of all the inputs: those of their weights, or with dynamic axes of length 1."""
        bound = {position: array.shape for position, array in self._bound}
        specs = enumerate(self.signature.inputs.values())
        return tuple(bound.get(position, spec.smallest_shape) for position, spec in specs)

    def drop_weights(self) -> None:
        """Once its model is closed. A late request only needs their places kept."""
        self._bound = [(position, np.empty(0)) for position, _ in self._bound]

    def to_be_quantized(self, given: Any) -> dict[str, object]:
        """Those of the values, which `inputs` has accepted, that it may have quantized."""
        named = given if isinstance(given, Mapping) else {self._inputs[0].name: given}
        return {spec.name: named[spec.name] for spec in self._inputs if spec.quantization}

    def as_given(self, inputs: list[Operand], unquantized: Mapping[str, object]) -> object:
        """The reverse of `inputs`."""
        named = dict(zip(self.signature.inputs, inputs, strict=True)) | dict(unquantized)
        given = {name: named[name] for name in self.visible.inputs}
        return next(iter(given.values())) if len(given) == 1 else given

    def _operand(self, value: Any, spec: TensorSpec, buffers: list[TensorBuffer]) -> Operand:
        if type(value) is np.ndarray:
            if (
                value.dtype is spec.dtype
                and value.shape == self._known_shapes[spec.name]
                and value.nbytes <= memory.SMALL
            ):
                return value.copy()
        elif type(value) is Kept:
            value = value.array
            if value.dtype == spec.dtype and spec.admits(value.shape):
                return cast(Array, value)
        elif isinstance(value, TensorBuffer):
            check_shape(value.shape, spec)
            check_dtype(value.dtype, spec, self.float_io)
            if value not in buffers:
                buffers.append(value)
            return value
        array = conform(value, spec, self.float_io, self._allocate)
        if spec.dtype != STRING:
            self._known_shapes[spec.name] = array.shape
        return array

    def _naming_fault(self, given: Mapping[Any, object]) -> str:
        valid = list(self._known_shapes)
        faults = [f"unknown input {name!r}" for name in given if name not in valid]
        faults += [f"missing input {name!r}" for name in valid if name not in given]
        return f"{', '.join(faults)}; this model's inputs are {valid}"

    def out(self, given: object, read: list[TensorBuffer]) -> dict[str, TensorBuffer]:
        if not isinstance(given, Mapping):
            raise InputError(f"out takes a mapping from {self._output_names} to TensorBuffers")
        used = list(read)
        for name, buffer in given.items():
            spec = self.signature.outputs.get(name)
            if spec is None:
                raise InputError(f"unknown output {name!r}; the outputs are {self._output_names}")
            if not isinstance(buffer, TensorBuffer):
                raise InputError(
                    f"output {name!r} needs a TensorBuffer, got {type(buffer).__name__}; "
                    "make one with model.create_output_buffers()"
                )
            dtype = self.dtype_for_caller(spec)
            if buffer.dtype != dtype or not self._may_give(spec, buffer.shape):
                raise misfit(name, dtype, spec.shape, buffer)
            if buffer in used:
                raise InputError(
                    f"the buffer for output {name!r} is also an input or another output of this "
                    "request; give each its own"
                )
            used.append(buffer)
        return dict(given)

    def _may_give(self, spec: TensorSpec, shape: Shape) -> bool:
        """Exporters often fix an output's axis at the length that a dynamic input had then."""
        declared = spec.shape or ()
        return spec.admits(shape) or (
            len(shape) == len(declared)
            and any((x.shape or ()).count(None) > declared.count(None) for x in self._inputs)
        )

    def arrays(self, inputs: list[Operand], may_be_resident: bool = False) -> list[Any]:
        """For the worker, once the request holds its buffers' locks."""
        return [
            self._contents(x, spec, may_be_resident) if isinstance(x, TensorBuffer) else x
            for x, spec in zip(inputs, self.signature.inputs.values(), strict=True)
        ]

    def _contents(self, buffer: TensorBuffer, spec: TensorSpec, may_be_resident: bool) -> object:
        if buffer.dtype != spec.dtype:
            return conform(buffer._load(), spec, self.float_io)
        if may_be_resident and buffer._resident and buffer._resident.space == self._space:
            return buffer._resident
        return buffer._load()

    def targets(self, out: Mapping[str, TensorBuffer]) -> dict[str, Array]:
        """The arrays that a runtime can write directly."""
        return {
            name: buffer._array
            for name, buffer in out.items()
            if name not in self._dequantized and not buffer._is_packed
        }

    def result(self, outputs: Sequence[Array], out: Mapping[str, TensorBuffer] | None) -> Result:
        arrays = dict(zip(self._output_names, outputs))  # noqa: B905 - a keyword triples the cost
        if self._dequantized:
            for name, quantization in self._dequantized.items():
                arrays[name] = quantization.dequantize(arrays[name])
        if out:
            for name, buffer in out.items():
                array = arrays.pop(name)
                if array.shape != buffer.shape:
                    raise misfit(name, array.dtype, array.shape, buffer)
                buffer._store(array)
        return Result(arrays, self.version)


def misfit(name: str, dtype: np.dtype[Any], shape: object, buffer: Operand) -> InputError:
    return InputError(
        f"output {name!r} is {dtype} of shape {shape}, but its buffer is {buffer.dtype} of shape "
        f"{buffer.shape}; allocate one that matches"
    )
