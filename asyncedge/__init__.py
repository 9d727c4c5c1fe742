"""Await .tflite and .onnx models, with real cancellation and priorities."""

from ._backends.placement import Placement, placement_from_profile
from ._batching.declaration import Batching
from ._device import Device, Preference
from ._devices.discovery import best_device, devices, has_hardware_acceleration
from ._engine import Engine, open_engine
from ._errors import (
    AsyncEdgeError,
    ClosedError,
    DeadlineExceeded,
    DeviceError,
    EmptyProfile,
    InferenceError,
    InputError,
    LoadError,
    MalformedProfile,
    Overloaded,
    RequestCancelled,
    StateLost,
    UnreadableProfile,
    WorkerCrashed,
)
from ._layouts import BufferRequirements, TensorRequirements
from ._model import Model
from ._profiling.channel import Events
from ._profiling.events import HealthEvent, OpEvent, RequestEvent, SpanEvent
from ._profiling.spans import record_span
from ._profiling.trace import write_trace
from ._prometheus import PrometheusCollector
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
from ._workers.error_log import ErrorLog
from ._workers.statistics import Statistics

__all__ = [
    "AsyncEdgeError",
    "Batching",
    "BufferPool",
    "BufferRequirements",
    "ClosedError",
    "DeadlineExceeded",
    "Device",
    "DeviceError",
    "EmptyProfile",
    "Engine",
    "ErrorLog",
    "Events",
    "HealthEvent",
    "InferenceError",
    "InputError",
    "LoadError",
    "MalformedProfile",
    "Model",
    "OpEvent",
    "OpenStream",
    "Overloaded",
    "Placement",
    "Preference",
    "Priority",
    "PrometheusCollector",
    "Quantization",
    "Request",
    "RequestCancelled",
    "RequestEvent",
    "Result",
    "Sequence",
    "Signature",
    "SpanEvent",
    "StageStatistics",
    "StateLost",
    "Statistics",
    "Stream",
    "TensorBuffer",
    "TensorRequirements",
    "TensorSpec",
    "UnreadableProfile",
    "WorkerCrashed",
    "best_device",
    "devices",
    "has_hardware_acceleration",
    "open_engine",
    "placement_from_profile",
    "record_span",
    "scheduling",
    "write_trace",
]

# So that tracebacks and pickles use the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
