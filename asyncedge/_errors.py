"""Every error that asyncedge raises, named by its condition."""


class AsyncEdgeError(Exception):
    """The base of all asyncedge errors."""


class LoadError(AsyncEdgeError):
    """The model cannot be read, or cannot run as it was asked to."""


class DeviceError(AsyncEdgeError):
    """A device that was asked for cannot be used."""


class InputError(AsyncEdgeError, ValueError):
    """The caller's data or arguments do not fit the model."""


class InferenceError(AsyncEdgeError):
    """The runtime failed during a run. The message carries the runtime's own words."""


class DeadlineExceeded(AsyncEdgeError, TimeoutError):
    """The request's timeout passed, or it could not have finished in time."""


class Overloaded(AsyncEdgeError):
    """The model's queue is full, and the caller chose not to wait for room."""


class RequestCancelled(AsyncEdgeError):
    """The request was cancelled before it had a result."""


class StateLost(AsyncEdgeError):
    """A sequence's hidden state is no longer known, and it must be reset."""


class WorkerCrashed(AsyncEdgeError):
    """The worker died or hung while it was running the request."""


class ClosedError(AsyncEdgeError):
    """The engine, model or sequence has been closed."""


class CancelledByClose(ClosedError, RequestCancelled):
    """Closing cancels outstanding requests, so a handler for either condition sees it."""


class Unsupported(LoadError):
    """The model's back end cannot do what was asked of it."""


class UnreadableProfile(AsyncEdgeError, OSError):
    """A profile file cannot be read."""


class MalformedProfile(AsyncEdgeError, ValueError):
    """A profile file is not JSON."""


class EmptyProfile(AsyncEdgeError, ValueError):
    """A profile file says nothing of where ops ran."""


class NotStarted(WorkerCrashed):
    """The worker had died before it began the run, so another can still make it."""


class Starved(InferenceError):
    """A run that gave way to others was stopped for lack of time."""


def no_memory(error: MemoryError) -> InferenceError:
    return InferenceError(f"there is no memory for a run on these inputs: {error}")
