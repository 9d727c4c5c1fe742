"""Custom ops whose kernels are Python functions."""

import contextlib
import ctypes
import inspect
from collections.abc import Callable, Iterator
from ctypes import CFUNCTYPE, POINTER, byref, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from ..._tensors.specs import Array, Shape
from . import capi
from .graph import Operator, Subgraph
from .schema import OperatorField

_Init = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)
_Layouts = CFUNCTYPE(
    c_int, c_void_p, c_size_t, POINTER(capi.Layout), c_size_t, POINTER(capi.Layout)
)
_Run = CFUNCTYPE(c_int, c_void_p, c_size_t, POINTER(c_void_p), c_size_t, POINTER(c_void_p))
_Destroy = CFUNCTYPE(c_int, c_void_p)


class _Callbacks(ctypes.Structure):
    _fields_ = (("init", _Init), ("layouts", _Layouts), ("run", _Run), ("destroy", _Destroy))


class Kernel:
    """One node's kernel: `function(*inputs, **attributes)` returns its output, or a tuple.

    It is given only the attributes that it has parameters for.
    """

    def __init__(self, function: Any, op: Operator, subgraph: Subgraph) -> None:
        self.name = op.name
        self._function = function
        self._input_types = [subgraph.tensors[i].dtype for i in op.inputs]
        self._output_types = [subgraph.tensors[i].dtype for i in op.outputs]
        self._declared = [subgraph.tensors[i].declared_shape for i in op.outputs]
        raw = op.table.numbers(OperatorField.CUSTOM_OPTIONS, "s")[0]
        self._attributes: dict[str, Any] = {}
        with contextlib.suppress(Exception):  # By convention a FlexBuffer, but it may be any bytes.
            given, parameters = flexbuffers.Loads(raw), inspect.signature(function).parameters
            takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
            self._attributes = {k: v for k, v in given.items() if takes_all or k in parameters}

    def output_shapes(self, shapes: list[Shape]) -> list[Any]:
        if hasattr(self._function, "output_shapes"):
            return list(self._function.output_shapes(*shapes, **self._attributes))
        return [shape if shape and None not in shape else shapes[0] for shape in self._declared]

    def run(self, inputs: list[c_void_p], outputs: list[c_void_p]) -> None:
        with contextlib.ExitStack() as stack:
            arrays = [
                stack.enter_context(capi.library().locked(buffer, dtype, write=False)).copy()
                for buffer, dtype in zip(inputs, self._input_types, strict=True)
            ]
            results = self._function(*arrays, **self._attributes)
            results = results if isinstance(results, tuple) else (results,)
            for buffer, dtype, result in zip(outputs, self._output_types, results, strict=True):
                target: Array = stack.enter_context(
                    capi.library().locked(buffer, dtype, write=True)
                )
                if np.shape(result) != target.shape:
                    raise ValueError(f"it gave shape {np.shape(result)} for {target.shape}")
                np.copyto(target, result)


def register(
    options: c_void_p, name: str, kernel: Kernel, on_failure: Callable[[str], None]
) -> object:
    """Return what must outlive the compiled model."""

    @contextlib.contextmanager
    def reporting() -> Iterator[None]:  # LiteRT ignores a kernel's status.
        try:
            yield
        except BaseException as error:
            on_failure(f"the kernel of {kernel.name} raised {error!r}")

    def layouts(_: object, count: int, inputs: Any, output_count: int, outputs: Any) -> int:
        with reporting():
            shapes = kernel.output_shapes([layout.shape for layout in inputs[:count]])
            for position in range(output_count):
                outputs[position] = capi.Layout(len(shapes[position]), tuple(shapes[position]))
        return 0

    def run(_: object, count: int, inputs: Any, output_count: int, outputs: Any) -> int:
        with reporting():
            kernel.run([*map(c_void_p, inputs[:count])], [*map(c_void_p, outputs[:output_count])])
        return 0

    callbacks = _Callbacks(_Init(lambda *_: 0), _Layouts(layouts), _Run(run), _Destroy(lambda _: 0))
    capi.library().call(
        "AddCustomOpKernelOption", options, name.encode(), 1, byref(callbacks), None
    )
    return callbacks
