"""A program in a process of its own, so that its crashes and hangs are only its own."""

import contextlib
import io
import math
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

import cloudpickle
import numpy as np

from ..._backends.protocol import Kind
from ..._errors import LoadError, NotStarted, WorkerCrashed
from ..._tensors import memory
from ..._tensors.specs import Array, Shape
from ..opening import Interrupter, Opening
from . import wire
from .arena import Arena, Offer, Place, room_given_for, view
from .host import Order
from .proxy import RemoteInstance, RemoteProgram

# Not multiprocessing, which would import the application's main module again.
_START = """
import sys
sys.path[:] = sys.argv[5:]
from asyncedge._workers.remote.child import main
main(*map(int, sys.argv[1:5]))
"""


class ProcessProgram(RemoteProgram):
    def __init__(self, opening: Opening, arena: Arena, interrupter: Interrupter) -> None:
        self.arena = arena
        self.control, far_control = wire.pair(socket.SOCK_SEQPACKET)
        setup, far_setup = wire.pair()
        reading, writing = os.pipe()
        far_lifeline, self._lifeline = io.FileIO(reading), io.FileIO(writing, "w")
        with far_control, far_setup, far_lifeline:
            passed = [
                far_control.fileno(),
                far_setup.fileno(),
                arena.descriptor,
                far_lifeline.fileno(),
            ]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, passed), *map(os.path.abspath, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                process_group=0,  # Ctrl-C is for the application to handle.
            )
        self._watcher = threading.Thread(target=self._watch, name="asyncedge-watcher", daemon=True)
        self._watcher.start()
        self.pid = self._process.pid
        try:
            with setup, interrupter.killing_with(self.kill):
                super().__init__(self._load(setup, opening))
        except BaseException:
            self.close()
            raise

    def _load(self, setup: socket.socket, opening: Opening) -> Any:
        try:
            wire.send(setup, opening, cloudpickle.dumps)
            description, error = wire.receive(setup)
        except OSError:
            raise LoadError(f"while loading it, {self.cause_of_death()}") from None
        except Exception as unpicklable:
            raise LoadError(f"its options cannot be sent to a process: {unpicklable}") from None
        if error:
            raise error
        return description

    def _watch(self) -> None:
        self._process.wait()
        self.on_death(WorkerCrashed(self.cause_of_death()))

    def cause_of_death(self) -> str:
        """Once a lane has broken."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.kill()
        status = self._process.wait()
        if status >= 0:
            return f"the worker process exited with status {status}"
        names = {number.value: number.name for number in signal.Signals}
        return f"the worker process was killed by {names.get(-status, 'a signal')} ({-status})"

    def is_alive(self) -> bool:
        return self._process.returncode is None

    def instantiate_as(self, kind: Kind) -> RemoteInstance:
        instance = _ProcessInstance(self, kind)
        if kind.threads > 1:  # Or else its first request would wait while the worker made it.
            try:
                with contextlib.suppress(WorkerCrashed):  # The watcher reports that.
                    instance.call("prepare")
            except BaseException:
                instance.close()
                raise
        return instance

    def kill(self) -> None:
        self._process.kill()

    def disown(self) -> None:
        self._lifeline.close()

    def close(self) -> None:
        self.kill()
        self._watcher.join()
        self.control.close()
        self._lifeline.close()
        self.arena.cool()


class _ProcessInstance(RemoteInstance):
    def __init__(self, program: ProcessProgram, kind: Kind) -> None:
        super().__init__(program, kind)
        self._owner = program
        self._arena = program.arena
        # The worker sets this before a run, so that after a crash we know whether it had begun.
        self._begun = self._arena.shared((1,), np.dtype(np.uint8))
        self._begun_at = (self._arena.place_of(self._begun) or [0])[0]
        self._last_wait = math.inf
        self._blocks: dict[int, Array] = {}
        self._offered: dict[int, Offer] = {}
        self._last_run: tuple[int, list[Shape]] | None = None
        self._lane, far_lane = wire.pair()
        with far_lane, contextlib.suppress(OSError):  # The first call finds out.
            message = wire.CONTROL.pack(wire.NEW_LANE, self.number, 0)
            socket.send_fds(program.control, [message], [far_lane.fileno()])

    def call(self, method: str, *arguments: object) -> Any:
        self._begun[0] = 0
        try:
            wire.send(self._lane, (method, tuple(self.kind), *arguments))
            sent_at = monotonic()
            answer, error = wire.receive(self._lane, eagerly=self._last_wait < wire.MOMENTS)
            self._last_wait = monotonic() - sent_at
        except OSError:
            kind = WorkerCrashed if self._begun[0] else NotStarted
            raise kind(self._owner.cause_of_death()) from None
        if error:
            raise error
        return answer

    def carry_out(
        self, order: Order, inputs: Sequence[Array], out: Mapping[str, Array]
    ) -> tuple[list[Array], bool]:
        shared = [self._shared(array) for array in inputs]
        sent = [
            wire.flattened(x) if x.nbytes <= memory.SMALL else self._arena.place_of(x) or x
            for x in shared
        ]
        this_run = (order.signature, [array.shape for array in inputs])
        is_repeat = this_run == self._last_run and self._owner.traits.predictable
        outputs = self._owner.signatures[order.signature].outputs
        if not self._last_run or self._last_run[0] != order.signature:
            self._offered = {}
            for position, spec in enumerate(outputs.values()):
                self._offer(position, spec.name, spec.smallest_shape, spec.dtype)
        self._last_run = None  # If this run fails, the next starts afresh.
        replies, asynchronous = self.call(
            "run", tuple(order), self._begun_at, sent, self._offered, is_repeat
        )
        self._last_run = this_run
        self._offered = {}
        return [
            self._collect(i, name, replies[i], out.get(name)) for i, name in enumerate(outputs)
        ], asynchronous

    def _shared(self, array: Array) -> Array:
        if array.nbytes <= memory.SMALL or array.dtype.hasobject or self._arena.place_of(array):
            return array
        return memory.copy_as(array, array.dtype, self._arena.empty)

    def _collect(self, position: int, name: str, reply: Any, target: Array | None) -> Array:
        """Copy an output out of shared memory, and make a place for the next like it."""
        if isinstance(reply, Place):
            source = view(self._arena.pages, reply)
            fits = target is not None and target.shape == source.shape
            array = target if target is not None and fits else np.empty_like(source)
            array[...] = source
            self._offered[position] = self._offer_of(position, name, reply)
            return array
        array = wire.restored(reply)
        self._offer(position, name, array.shape, array.dtype)
        return array

    def _offer(self, position: int, name: str, shape: Shape, dtype: np.dtype[Any]) -> None:
        if math.prod(shape) * dtype.itemsize > memory.SMALL and not dtype.hasobject:
            self._blocks[position] = self._arena.shared(shape, dtype)
            if place := self._arena.place_of(self._blocks[position]):
                self._offered[position] = self._offer_of(position, name, place)

    def _offer_of(self, position: int, name: str, place: Place) -> Offer:
        return name, place, room_given_for(self._blocks[position].nbytes)

    def send_stop(self, serial: int) -> None:
        with contextlib.suppress(OSError):  # Dead or hung, which the supervisor deals with.
            message = wire.CONTROL.pack(wire.STOP, self.number, serial)
            self._owner.control.send(message, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._lane.settimeout(1)  # So that a worker which hangs cannot hold up closing.
        with self._lane, contextlib.suppress(OSError):
            wire.send(self._lane, ("close", ()))
            wire.receive(self._lane)
        self._blocks.clear()
