"""Await .tflite and .onnx models, with real cancellation and priorities."""

from ._batching.declaration import Batching
from ._engine import Engine, open_engine
from ._errors import (
    AsyncEdgeError,
    ClosedError,
    DeadlineExceeded,
    DeviceError,
    InferenceError,
    InputError,
    LoadError,
    Overloaded,
    RequestCancelled,
    StateLost,
    WorkerCrashed,
)
from ._model import Model
from ._request import Request
from ._scheduling.terms import Priority, scheduling
from ._sequence import Sequence
from ._streams.results import OpenStream
from ._streams.statistics import StageStatistics
from ._streams.stream import Stream
from ._tensors.binding import Result
from ._tensors.buffers import TensorBuffer
from ._tensors.pool import BufferPool
from ._tensors.specs import Quantization, Signature, TensorSpec
from ._workers.statistics import Statistics

__all__ = [
    "AsyncEdgeError",
    "Batching",
    "BufferPool",
    "ClosedError",
    "DeadlineExceeded",
    "DeviceError",
    "Engine",
    "InferenceError",
    "InputError",
    "LoadError",
    "Model",
    "OpenStream",
    "Overloaded",
    "Priority",
    "Quantization",
    "Request",
    "RequestCancelled",
    "Result",
    "Sequence",
    "Signature",
    "StageStatistics",
    "StateLost",
    "Statistics",
    "Stream",
    "TensorBuffer",
    "TensorSpec",
    "WorkerCrashed",
    "open_engine",
    "scheduling",
]

# So that tracebacks and pickles use the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
