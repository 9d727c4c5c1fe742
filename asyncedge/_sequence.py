"""A stream of runs that carries state from each to the next."""

import math
import weakref
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, Self

import anyio
import numpy as np
from trio.lowlevel import enable_ki_protection

from ._errors import ClosedError, DeadlineExceeded, InputError, StateLost
from ._loop import TaskWaiter, checkpoint, task_waiter
from ._monitor import monitor
from ._request import make, new_call
from ._scheduling.terms import checked_timeout, current_terms
from ._tensors.binding import Result
from ._tensors.buffers import TensorBuffer
from ._tensors.inputs import check_dtype, conform
from ._tensors.locks import BufferLock, Claim, release
from ._tensors.specs import Array, TensorSpec
from ._workers.actor import SignatureKey
from ._workers.identity import Identity
from ._workers.replicas import Seat
from ._workers.route import Route


class Sequence:
    """Made by `Model.open_sequence`. Its steps run in order, and see no other sequence's state."""

    def __init__(
        self,
        identity: Identity,
        state: Mapping[str, str],
        initial: Mapping[str, Any],
        signature: SignatureKey,
    ) -> None:
        self._identity = identity
        self._signature = signature
        self._feeds = dict(state)
        self._initial = initial
        self._turn = BufferLock()
        self._closed = False
        self._state: Mapping[str, object] = {}
        self._leave_seat: Callable[[], object] = _have_no_seat
        self.reset()

    @enable_ki_protection
    def reset(self) -> None:
        """Go back to the initial state. A step that is under way does not affect it.

        A sequence stays with one version of its model, and moves to the newest only here.
        """
        leave_seat: Callable[[], object] = _have_no_seat
        try:
            with monitor:
                actor = self._identity.actor
                if self._closed or actor.closed:
                    why = "the sequence is closed" if self._closed else actor.why_closed
                    raise ClosedError(why)
                seat = actor.reserve_seat()
                leave_seat = weakref.finalize(self, monitor.post, seat.let_go)
            state = {}
            if self._feeds or self._initial:
                state = _initial_state(actor.route(self._signature), self._feeds, self._initial)
                self._initial = {name: state[name] for name in self._initial}
            with monitor:
                leave_seat, self._leave_seat = self._leave_seat, leave_seat
                self._actor, self._seat, self._state, self._lost = actor, seat, state, False
        finally:
            leave_seat()

    @enable_ki_protection
    async def run(
        self,
        inputs: Any,
        *,
        signature: SignatureKey = None,
        priority: int | None = None,
        timeout: float | None = None,
        out: Mapping[str, TensorBuffer] | None = None,
        wait: bool = True,
        options: Mapping[str, object] | None = None,
    ) -> Result:
        """Take one step, with the arguments of `Model.run` but without the state inputs.

        A step that raises leaves tensor state as it was. If it may have changed hidden state,
        later steps raise `StateLost` until `reset`.
        """
        timeout = current_terms.get().timeout if timeout is None else checked_timeout(timeout)
        deadline = monotonic() + timeout
        signature = self._signature if signature is None else signature
        waiter: TaskWaiter | None = None
        seat: Seat | None = None
        runs_before, state = math.inf, None
        turn: Claim | None = None
        try:
            with monitor:
                turn = self._turn.claim(None, True, lambda: waiter.wake() if waiter else None)
                if turn.granted:
                    seat = self._hold_seat()
                else:
                    waiter = task_waiter()
            if waiter:
                with anyio.move_on_after(timeout) as scope:
                    await waiter.wait()
                if scope.cancelled_caught:
                    raise DeadlineExceeded(f"earlier steps took up all of its {timeout:.3g} s")
                with monitor:
                    seat = self._hold_seat()
            if seat is None:
                raise ClosedError("the sequence is closed")
            if self._lost:
                raise StateLost("a step was cut short or failed, so call reset() before the next")
            if out and not self._feeds.keys().isdisjoint(out):
                raise InputError(f"the outputs {list(self._feeds)} are state, and take no buffers")
            inputs = self._with_state(inputs, self._actor.route(signature))
            timeout = deadline - monotonic() if deadline != math.inf else deadline
            call = new_call(self._actor, inputs, signature, priority, timeout, out, options)
            call.seat = seat if self._actor.traits.hidden_state else None
            runs_before = seat.runs
            result = await make(call, wait)
            kept = call.route.binder.kept
            state = {name: kept(result[source]) for source, name in self._feeds.items()}
            return result
        finally:
            # Behind the step's cancellation, until which a worker may still start it.
            monitor.post(lambda: self._end_step(turn, seat, runs_before, state))

    def _end_step(
        self,
        turn: Claim | None,
        seat: Seat | None,
        runs_before: float,
        state: Mapping[str, object] | None,
    ) -> None:
        """`state` is `None` unless it completed."""
        if seat is self._seat and state is not None:
            self._state = state
        elif seat is self._seat:
            self._lost |= seat.runs > runs_before
        release([turn] if turn else [], None)
        if seat:
            seat.let_go()

    def _hold_seat(self) -> Seat | None:
        """So that a step keeps its state even if the sequence is reset or closed meanwhile."""
        if self._closed:
            return None
        self._seat.holders += 1
        return self._seat

    def _with_state(self, inputs: Any, route: Route) -> Any:
        state = self._state
        if not state:
            return inputs
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            names = [name for name in route.binder.visible.inputs if name not in state]
            if len(names) != 1:
                raise InputError(f"a step has the inputs {names}; pass a mapping by name")
            inputs = {names[0]: inputs}
        if not state.keys().isdisjoint(inputs):
            raise InputError(f"the sequence feeds {list(state)} itself; use `initial` to set them")
        return {**inputs, **state}

    async def aclose(self) -> None:
        """Free its state. A step that is under way finishes, and those behind it fail."""
        self._closed = True
        self._leave_seat()
        await checkpoint()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        with anyio.CancelScope(shield=kind is not None):  # Let the block's own error out.
            await self.aclose()


def _have_no_seat() -> None:
    pass


def _initial_state(
    route: Route, state: Mapping[str, str], initial: Mapping[str, Any]
) -> dict[str, Array]:
    inputs, outputs = route.binder.visible.inputs, route.signature.outputs
    if not (outputs.keys() >= set(state) and inputs.keys() >= set(state.values())):
        raise InputError(
            f"state maps an output among {list(outputs)} to the input among {list(inputs)} that "
            f"it feeds, got {dict(state)}"
        )
    if len(set(state.values())) < len(state) or not set(initial) <= set(state.values()):
        raise InputError(
            f"each state input needs one output, and `initial` is by input name; got {dict(state)} "
            f"and initial values for {list(initial)}"
        )
    float_io = route.binder.float_io
    for source, name in state.items():
        check_dtype(route.binder.dtype_for_caller(outputs[source]), inputs[name], float_io)
    return {
        name: conform(initial[name], inputs[name], float_io)
        if name in initial
        else _zero(inputs[name])
        for name in state.values()
    }


def _zero(spec: TensorSpec) -> Array:
    zero = np.full(spec.smallest_shape, "" if spec.dtype.hasobject else 0, spec.dtype)
    if spec.quantization:
        zero[...] = spec.quantization.broadcast(zero.ndim)[1]
    return zero
