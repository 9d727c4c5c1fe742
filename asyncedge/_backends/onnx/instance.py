"""The ONNX Runtime back end: one thread's use of a session."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._errors import InferenceError
from ..._tensors import memory, packing
from ..._tensors.resident import Resident
from ..._tensors.specs import STRING, Array, Shape, Signature
from ..._tensors.types import packed_bits
from ..protocol import Instance, OpenShape
from . import providers, values

if TYPE_CHECKING:
    from .runtime import OnnxProgram

FATAL_ONLY = 4
# How its versions say that the memory for an output has the wrong shape.
_MISFIT = re.compile("pre-allocated|shape verification failed|invalid dimensions for output")


class OnnxInstance(Instance):
    def __init__(self, program: "OnnxProgram", session: Any) -> None:
        (signature,) = program.signatures
        self._program = program
        self._session = session
        self._input_names = list(signature.inputs)
        self._output_names = list(signature.outputs)
        self._string_inputs = [n for n, spec in signature.inputs.items() if spec.dtype == STRING]
        self._only_tensors = all(
            value.type.startswith("tensor(") for value in session.get_outputs()
        )
        types = {spec.dtype for spec in (*signature.inputs.values(), *signature.outputs.values())}
        self._can_bind = STRING not in types
        self._must_bind = not program.on_cpu or any(map(values.raw_type, types))
        self._plain_options = self._run_options = self._new_options({})
        self._is_stopped = False

    def _new_options(self, entries: Mapping[str, object]) -> Any:
        options = self._program.module.RunOptions()
        options.log_severity_level = FATAL_ONLY
        for key, value in entries.items():
            options.add_run_config_entry(key, providers.as_text(value))
        return options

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
            feed[name] = values.as_text(name, feed[name])
        try:
            if options:
                self._run_options = self._new_options(options)
                if self._is_stopped:  # `stop` may have seen the options that these replace.
                    self.stop()
            if out or self._must_bind:
                with self._program.turn():
                    if self._can_bind:
                        return self._run_in_place(signature, feed, out or {})
                    outputs = self._session.run(self._output_names, feed, self._run_options)
            else:
                outputs = self._session.run(self._output_names, feed, self._run_options)
        except Exception as error:  # Its exception classes share no base.
            raise InferenceError(str(error)) from None
        finally:
            self._run_options = self._plain_options
        if not self._only_tensors:
            return [*map(values.with_items_in_an_array, outputs)]
        return outputs  # type: ignore[no-any-return]

    def _run_in_place(
        self, signature: Signature, feed: dict[str, Any], out: Mapping[str, Array]
    ) -> list[Any]:
        binding, on_device = self._session.io_binding(), self._program.memory_name
        packed = {n: packing.pack(x) for n, x in feed.items() if packed_bits(x.dtype)}
        for name, tensor in feed.items():
            if isinstance(tensor, Resident):
                binding.bind_ortvalue_input(name, tensor.handle)
            elif values.raw_type(tensor.dtype):
                binding.bind_input(name, *_describe(tensor, packed.get(name, tensor)))
            else:
                binding.bind_cpu_input(name, tensor)
        # The runtime does not write an output that is also an input.
        direct = {name for name in out if name not in feed}
        for name in self._output_names:
            if name in direct and on_device and not values.raw_type(out[name].dtype):
                binding.bind_output(name, on_device)
            elif name in direct:
                binding.bind_output(name, *_describe(out[name], out[name]))
            else:
                binding.bind_output(name, "cpu")
        try:
            self._session.run_with_iobinding(binding, self._run_options)
        except Exception as error:
            if not (direct and _MISFIT.search(str(error))):
                raise
            return self._run_in_place(signature, feed, {})  # The caller sees what shape it has.
        return [
            values.as_array(value, spec.dtype, copy=spec.name in feed)
            if spec.name not in direct
            else out[spec.name]
            if value.device_name() == "cpu"
            else self._resident(value, spec.dtype)
            for spec, value in zip(signature.outputs.values(), binding.get_outputs(), strict=True)
        ]

    def _resident(self, value: Any, dtype: np.dtype[Any]) -> Resident:
        program = self._program
        return Resident(program.home, program.space, value, tuple(value.shape()), dtype, _read)

    def output_shapes(
        self, signature: Signature, shapes: Sequence[Shape]
    ) -> list[OpenShape | None]:
        """The runtime tells only which axes share a name with an input's."""
        sizes: dict[str, set[int]] = {}
        for value, shape in zip(self._session.get_inputs(), shapes, strict=True):
            for name, size in zip(value.shape, shape, strict=False):
                if isinstance(name, str):
                    sizes.setdefault(name, set()).add(size)
        known: dict[Any, int | None] = {
            name: min(found) for name, found in sizes.items() if len(found) == 1
        }
        return [
            spec.shape
            and tuple(
                known.get(name, size)
                for name, size in zip(value.shape or spec.shape, spec.shape, strict=True)
            )
            for value, spec in zip(
                self._session.get_outputs(), signature.outputs.values(), strict=True
            )
        ]

    def stop(self) -> None:
        self._is_stopped = self._run_options.terminate = True

    def rearm(self) -> None:
        self._is_stopped = self._plain_options.terminate = False

    def close(self) -> None:
        with self._program.turn():
            self._session = None


def _describe(tensor: Array, storage: Array) -> tuple[object, ...]:
    element = values.raw_type(tensor.dtype) or tensor.dtype
    return "cpu", 0, element, tensor.shape, memory.address(storage)


def _read(value: Any, into: Array) -> None:
    try:
        into[...] = value.numpy()
    except Exception as error:
        raise InferenceError(f"the device did not deliver an output: {error}") from None
