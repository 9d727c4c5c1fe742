"""Tensors that runtimes read and write in place."""

import contextlib
import math
from collections.abc import AsyncIterator, Iterable
from typing import Any, Self

import anyio.to_thread
import numpy as np
from numpy.typing import DTypeLike
from trio.lowlevel import enable_ki_protection

from .._errors import AsyncEdgeError, InferenceError, InputError, RequestCancelled
from .._loop import checkpoint, current_task, task_waiter
from .._monitor import monitor
from . import memory, packing
from .inputs import as_array
from .locks import BufferLock, Claim, release
from .resident import Resident
from .specs import Array, Shape
from .types import element_type, kind_of, packed_bits


class TensorBuffer:
    """Memory for one tensor, which goes in and out of models with no copy.

    Make one with `allocate`, and reach its contents through `lock_for_read` and `lock_for_write`.
    The view of a buffer of 2 or 4 bit elements is of its bytes.
    """

    def __init__(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        self._shape = shape
        self._dtype = dtype
        self._is_packed = bool(packed_bits(dtype))
        stored = ((self.size_bytes,), packing.BYTE) if self._is_packed else (shape, dtype)
        self._array = memory.aligned(*stored)
        self._array[...] = 0
        self._lock = BufferLock()
        self._resident: Resident | None = None
        """The contents, where an accelerator wrote them. They come to `_array` only if needed."""

    @classmethod
    def allocate(cls, shape: int | Iterable[int], dtype: DTypeLike) -> Self:
        """A buffer full of zeros. Elements of 2 and 4 bits are packed."""
        sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
            raise InputError(f"a buffer needs a length of 0 or more for each axis, got {sizes}")
        element = _element_type(dtype)
        if kind_of(element) not in "bifc":
            raise InputError(f"a buffer holds numbers, not {element}; pass strings as plain arrays")
        try:
            return cls(tuple(map(int, sizes)), element)
        except MemoryError as error:
            raise InputError(f"there is no memory for a buffer of shape {sizes}: {error}") from None

    @classmethod
    def from_array(cls, values: object) -> Self:
        """A buffer with a copy of an array, or of anything that NumPy or DLPack can convert."""
        array = as_array(values, "the buffer")
        buffer = cls.allocate(array.shape, array.dtype)
        buffer._store(array)
        return buffer

    def _store(self, contents: Array | Resident) -> None:
        self._resident = contents if isinstance(contents, Resident) else None
        if not isinstance(contents, Resident) and contents is not self._array:
            self._array[...] = packing.pack(contents) if self._is_packed else contents

    def _load(self) -> Array:
        if self._resident:
            self._resident.download(self._array)
        if self._is_packed:
            return memory.copy_as(packing.unpack(self._array, self.shape, self.dtype), self.dtype)
        return self._array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """A copy. To share the memory, take a lock and use its view."""
        claims: list[Claim] = []
        try:
            with monitor:
                claims.append(self._lock.claim(None, False, lambda: None))
                is_readable, failure = claims[0].granted and copy is not False, self._lock.failure
            if not is_readable:
                raise InputError("it is being written, or a view was asked for; use lock_for_read")
            if failure:
                raise unreadable(failure)
            return np.array(self._load(), dtype)
        finally:
            monitor.post(lambda: release(claims, None))

    def __dlpack__(self, **options: Any) -> Any:
        return self.__array__(copy=options.pop("copy", None)).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def size_bytes(self) -> int:
        return packing.size_bytes(self._shape, self._dtype)

    @property
    def num_elements(self) -> int:
        return math.prod(self.shape)

    def lock_for_read(
        self, dtype: DTypeLike | None = None
    ) -> contextlib.AbstractAsyncContextManager[Array]:
        """Wait for earlier writers, and give a read-only view for the length of the block.

        Raises `RequestCancelled` or `InferenceError` if the last writer did not finish.
        """
        return self._locked(dtype, writes=False)

    def lock_for_write(
        self, dtype: DTypeLike | None = None
    ) -> contextlib.AbstractAsyncContextManager[Array]:
        """Wait for all earlier users, and give a view for the length of the block."""
        return self._locked(dtype, writes=True)

    @contextlib.asynccontextmanager
    @enable_ki_protection
    async def _locked(self, dtype: DTypeLike | None, writes: bool) -> AsyncIterator[Array]:
        if dtype is not None and _element_type(dtype) != self.dtype:
            raise InputError(f"this buffer holds {self.dtype}, not {_element_type(dtype)}")
        await checkpoint()
        waiter = task_waiter()
        claim = view = None
        failure: AsyncEdgeError | None = None
        try:
            with monitor:
                self._refuse_if_held(current_task())
                claim = self._lock.claim(current_task(), writes, waiter.wake)
                granted = claim.granted
            if not granted:
                await waiter.wait()
            if not writes and self._lock.failure:
                raise unreadable(self._lock.failure)
            if self._resident and not self._lock.failure:
                await anyio.to_thread.run_sync(self._resident.download, self._array)
            if writes:
                self._resident = None
            view = self._array.view()
            view.flags.writeable = writes
            yield view
        except BaseException as error:
            kind = InferenceError if isinstance(error, Exception) else RequestCancelled
            failure = kind(f"its lock_for_write block ended with {type(error).__name__}")
            raise
        finally:
            if view is not None:
                view.flags.writeable = False
            if claim:
                monitor.post(
                    lambda: release([claim], _unchanged(claim) if view is None else failure)
                )

    def _abandon_memory(self) -> None:
        """To a run that has hung, and may yet write to it."""
        self._array = memory.aligned(self._array.shape, self._array.dtype)

    def _refuse_if_held(self, task: object) -> None:
        if self._lock.is_held_by(task):
            raise InputError(
                f"this task has locked {self!r} and would wait for itself; "
                "leave the `async with` block first"
            )

    def __repr__(self) -> str:
        return f"<TensorBuffer {self.dtype} {self.shape}>"


def _unchanged(claim: Claim) -> AsyncEdgeError | None:
    """A writer that never saw the array leaves the contents as good or bad as they were."""
    return claim.lock.failure if claim.granted else None


def unreadable(failure: AsyncEdgeError) -> AsyncEdgeError:
    """The error for a reader of a buffer whose writer ended with `failure`."""
    while isinstance(failure.__cause__, AsyncEdgeError):  # However long the chain, name its start.
        failure = failure.__cause__
    error: AsyncEdgeError
    if isinstance(failure, RequestCancelled):
        error = RequestCancelled(f"the buffer's writer was cancelled: {failure}")
    else:
        error = InferenceError(f"the buffer's writer failed: {failure}")
    error.__cause__ = failure
    return error


def _element_type(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        return element_type(dtype).newbyteorder("=")
    except TypeError as error:
        raise InputError(f"{dtype!r} is not an element type") from error
