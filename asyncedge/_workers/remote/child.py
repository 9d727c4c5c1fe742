"""A worker process: one host, and a thread for each of its instances."""

import contextlib
import functools
import math
import mmap
import os
import socket
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np

from ... import _platform
from ..._backends.protocol import Kind
from ..._errors import AsyncEdgeError, InferenceError
from . import wire
from .arena import Offer, Place, view
from .host import Host, Order


def main(control_descriptor: int, setup_descriptor: int, arena: int, lifeline: int) -> None:
    _platform.die_with_pipe(lifeline)
    pages = _platform.map_shared_memory(arena)
    with socket.socket(fileno=setup_descriptor) as setup:
        hosts: list[Host] = []

        def load() -> object:
            hosts.append(Host(wire.receive(setup)))
            return hosts[0].describe()

        _answer(setup, load)
    control = socket.socket(fileno=control_descriptor)
    while hosts:
        message, descriptors, _, _ = socket.recv_fds(control, wire.CONTROL.size, 1)
        if not message:
            break
        action, number, serial = wire.CONTROL.unpack(message)
        if action == wire.STOP:
            hosts[0].stop(number, serial)
        else:
            lane = _Lane(hosts[0], number, pages)
            threading.Thread(target=lane.serve, args=descriptors, daemon=True).start()
    os._exit(0)


def _answer(lane: socket.socket, action: Callable[[], object]) -> None:
    reply: tuple[object, AsyncEdgeError | None]
    try:
        reply = (action(), None)
    except AsyncEdgeError as error:
        reply = (None, type(error)(*error.args))
    except Exception as error:
        reply = (None, InferenceError(f"{type(error).__name__}: {error}"))
    wire.send(lane, reply)


class _Lane:
    def __init__(self, host: Host, number: int, pages: mmap.mmap) -> None:
        self._host = host
        self._number = number
        self._pages = pages

    def serve(self, descriptor: int) -> None:
        _platform.quicken_this_thread()
        with socket.socket(fileno=descriptor) as lane, contextlib.suppress(OSError):
            pause = math.inf
            while True:
                before = monotonic()
                method, kind, *arguments = wire.receive(lane, eagerly=pause < wire.MOMENTS)
                pause = monotonic() - before
                if method == "close":
                    _answer(lane, lambda: self._host.close_instance(self._number))
                    return
                action = self._run if method == "run" else getattr(self._host, method)
                _answer(lane, functools.partial(action, self._number, Kind(*kind), *arguments))

    def _run(
        self,
        number: int,
        kind: Kind,
        order: tuple[Any, ...],
        begun: int,
        inputs: list[Any],
        offered: dict[int, Offer],
        shapes_are_known: bool,
    ) -> tuple[list[Any], bool]:
        """Outputs go to the places that were offered for them, where they fit."""
        self._pages[begun] = 1
        arrays = [
            view(self._pages, x) if isinstance(x, Place) else wire.restored(x) for x in inputs
        ]
        targets = {name: view(self._pages, place) for name, place, _ in offered.values()}
        outputs, asynchronous = self._host.run(
            number, kind, Order(*order), arrays, targets if shapes_are_known else None
        )
        replies: list[Any] = []
        for position, array in enumerate(outputs):
            if position not in offered or array.nbytes > offered[position][2]:
                replies.append(wire.flattened(array))
                continue
            name, place, _ = offered[position]
            replies.append(Place(place.offset, array.shape, array.dtype))
            if array is not targets[name]:
                np.copyto(view(self._pages, replies[-1]), array)
        return replies, asynchronous
