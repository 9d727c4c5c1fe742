"""Messages between the engine and a worker process, over a pair of sockets."""

import os
import pickle
import socket
import struct
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from ..._tensors import memory
from ..._tensors.specs import Array

NEW_LANE, STOP = 1, 2
# On the control socket: what to do, for which instance, and for which of its runs.
CONTROL = struct.Struct("3q")

MOMENTS = 250e-6

_LENGTH = struct.Struct("Q")
_FIRST_READ = 64 * 1024


class Raw(NamedTuple):
    """An array in a form that pickles five times faster than NumPy's own."""

    content: bytes
    shape: tuple[int, ...]
    dtype: str


def pair(kind: socket.SocketKind = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair(type=kind)
    for end in ends:
        end.setblocking(True)  # Whatever default timeout the application has set.
    return ends


def flattened(array: Array) -> Raw | Array:
    return array if array.dtype.kind in "OV" else Raw(array.tobytes(), array.shape, array.dtype.str)


def restored(value: Raw | Array) -> Array:
    array = np.ndarray(value.shape, value.dtype, value.content) if isinstance(value, Raw) else value
    return array.copy() if array.nbytes <= memory.SMALL else memory.copy_as(array, array.dtype)


def send(lane: socket.socket, message: object, dumps: Any = pickle.dumps) -> None:
    content = dumps(message, pickle.HIGHEST_PROTOCOL)
    lane.sendall(_LENGTH.pack(len(content)) + content, socket.MSG_NOSIGNAL)


def receive(lane: socket.socket, eagerly: bool = False) -> Any:
    """A lane has one message on its way at most, so reading ahead takes nothing of another's.

    `eagerly` is for a message that is due within moments. Waking a core that has gone to sleep
    takes longer than that, so it polls for a while first.
    """
    content = bytearray((_poll(lane) if eagerly else b"") or lane.recv(_FIRST_READ))
    while (
        len(content) < _LENGTH.size or len(content) < _LENGTH.size + _LENGTH.unpack_from(content)[0]
    ):
        if not (more := lane.recv(1024 * 1024)):
            raise ConnectionResetError
        content += more
    return pickle.loads(memoryview(content)[_LENGTH.size :])


def _poll(lane: socket.socket) -> bytes:
    until = monotonic() + MOMENTS
    while monotonic() < until:
        try:
            return lane.recv(_FIRST_READ, socket.MSG_DONTWAIT)
        except BlockingIOError:
            os.sched_yield()
    return b""
