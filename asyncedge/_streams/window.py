"""Cutting chunks of samples into windows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import InputError
from .stages import Job, Step


def windowing(size: int, hop: int, pad: bool) -> Step:
    overlap = max(size - hop, 0)
    held: NDArray[Any] | None = None
    start = 0  # Of the next window in `held`. It is past the end when windows leave gaps.

    async def process(job: Job) -> None:
        nonlocal held, start
        chunk = np.asarray(job.item.value)
        if not chunk.ndim:
            raise InputError(f"window takes arrays with samples along axis 0, got {chunk!r}")
        if held is None:
            held = _zeros(overlap if pad else 0, chunk)
        held = np.concatenate([held, chunk])
        while start + size <= len(held):
            await job.emit(held[start : start + size].copy())
            start += hop
        used = min(start, len(held))
        held, start = held[used:], start - used

    async def flush(job: Job) -> None:
        if held is not None and len(held) > overlap:
            await job.emit(np.concatenate([held, _zeros(size - len(held), held)]))

    return Step(process, flush if pad else None)


def _zeros(length: int, like: NDArray[Any]) -> NDArray[Any]:
    return np.zeros((length, *like.shape[1:]), like.dtype)
