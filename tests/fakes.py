"""A back end whose runs end when a test says so, for ordering and fault injection."""

import threading

import numpy as np

from asyncedge import InferenceError, Signature, TensorSpec
from asyncedge._backends.protocol import Instance, Program, Traits
from asyncedge._device import CPU

from .helpers import eventually


def tag(number):
    return np.array([[number]], np.float32)


class FakeProgram(Program):
    """Returns its input. A run with a held tag in it blocks until that tag is released."""

    runtime = "fake"

    def __init__(self, **traits):
        x, y = (TensorSpec(name, np.dtype("float32"), (None, 1)) for name in "xy")
        self.signatures = [Signature("default", 0, [x], [y])]
        self.traits = Traits(**{"stoppable": True, "predictable": False} | traits)
        self.changed = threading.Condition()
        self.held, self.failing = set(), set()
        self.batches, self.stopped, self.priorities = [], [], []
        self.active = self.most_active = self.instances = 0
        self.closed = False

    @property
    def started(self):
        return [number for batch in self.batches for number in batch]

    async def hold(self, model, number, **options):
        """Start a request, and return once it is in native code."""
        self.held.add(number)
        request = model.submit(tag(number), **options)
        await eventually(lambda: number in self.started)
        return request

    def release(self, *numbers):
        with self.changed:
            self.held -= set(numbers or self.held)
            self.changed.notify_all()

    def opened(self):
        return self, self.instantiate(1), CPU

    def instantiate(self, threads, profiled=False):
        self.instances += 1
        return FakeInstance(self)

    def close(self):
        assert not self.instances
        assert not self.active
        self.closed = True


class FakeInstance(Instance):
    def __init__(self, program):
        self.program = program
        self.is_stopped = False

    def run(self, signature, inputs, out=None, priority=0, options=None):
        program, numbers = self.program, inputs[0].ravel().tolist()
        with program.changed:
            program.batches.append(numbers)
            program.priorities.append(priority)
            program.active += 1
            program.most_active = max(program.most_active, program.active)
            program.changed.wait_for(lambda: self.is_stopped or program.held.isdisjoint(numbers))
            program.active -= 1
            if self.is_stopped:
                program.stopped += numbers
                raise InferenceError("stopped")
        if program.failing.intersection(numbers):
            raise InferenceError("the kernel did not like it")
        return [inputs[0].copy()]

    def stop(self):
        with self.program.changed:
            self.is_stopped = self.program.traits.stoppable
            self.program.changed.notify_all()

    def rearm(self):
        self.is_stopped = False

    def close(self):
        self.program.instances -= 1
