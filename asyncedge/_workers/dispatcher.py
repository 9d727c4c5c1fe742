"""The life of a request on one device. A request changes state here and nowhere else.

    OUTSIDE -> BLOCKED -> WAITING <-> RUNNING -> COMPLETED
    and from any of the four to FAILED, CANCELLED or EXPIRED

Call every method inside the monitor.
"""

import functools
import math
from time import monotonic
from typing import cast

from .._errors import (
    AsyncEdgeError,
    CancelledByClose,
    ClosedError,
    DeadlineExceeded,
    InferenceError,
    Overloaded,
    RequestCancelled,
)
from .._scheduling.line import Ticket
from .._scheduling.scheduler import Observer, Scheduler
from .._tensors.binding import Result
from .._tensors.buffers import unreadable
from .._tensors.locks import release
from .actor import Actor
from .alarms import Alarms
from .call import Call
from .conditions import Conditions
from .crew import Crew
from .job import Job
from .statistics import BLOCKED, CANCELLED, COMPLETED, EXPIRED, FAILED, OUTSIDE, RUNNING, WAITING


class Dispatcher(Observer):
    def __init__(self, slots: int, alarms: Alarms) -> None:
        self.scheduler = Scheduler(slots, self)
        self.crew = Crew(self._take, self._finish)
        self._alarms = alarms
        self._conditions = Conditions(alarms)

    def submit(self, call: Call, wait: bool) -> None:
        actor = call.actor
        if actor.closed:
            raise ClosedError(f"model {actor.name!r} is closed")
        is_full = actor.door.is_full(call.priority)
        if is_full and not wait:
            raise Overloaded(
                f"model {actor.name!r} already has {actor.door.room} requests of this priority "
                "waiting; try again later, or load it with a larger max_queue"
            )
        actor.calls[call] = None
        if call.deadline != math.inf:
            call.alarm = self._alarms.set(call.deadline, functools.partial(self._expire, call))
        if call.cancel_when:
            self._conditions.watch(call)
        if is_full:
            actor.door.wait(call)
        else:
            self._admit(call)

    def cancel(self, call: Call, error: AsyncEdgeError | None = None) -> None:
        """End a request early, wherever it is. One that has ended stays as it is."""
        if call.state >= COMPLETED:
            return
        if call.state == OUTSIDE:
            call.actor.door.leave(call)
        elif call.state == WAITING:
            self.scheduler.remove(call)
        elif call.job:
            call.job.wanted_by -= 1
            if not call.job.wanted_by:
                call.job.stop()
        self._end(call, error or RequestCancelled("the request was cancelled"))

    def cancel_all(self, actor: Actor) -> None:
        # Newest first, so that no request moves up into the place of another.
        for call in reversed(list(actor.calls)):
            self.cancel(call, CancelledByClose(f"model {actor.name!r} was closed"))

    def _expire(self, call: Call) -> None:
        timeout = call.deadline - call.made_at
        self.cancel(call, DeadlineExceeded(f"the request had no result after {timeout:.3g} s"))

    def hopeless(self, ticket: Ticket) -> None:
        call = cast(Call, ticket)
        timeout = call.deadline - call.made_at
        self._end(call, DeadlineExceeded(f"the request could not finish within {timeout:.3g} s"))

    def _admit(self, call: Call) -> None:
        if not (call.reads or call.out):
            self._enqueue(call)
            return
        granted = functools.partial(self._enqueue_if_unblocked, call)
        call.claims = [buffer._lock.claim(call, False, granted) for buffer in call.reads] + [
            buffer._lock.claim(call, True, granted) for buffer in (call.out or {}).values()
        ]
        if not all(claim.granted for claim in call.claims):
            self._move(call, BLOCKED)
            _lend_priority(call)
        granted()

    def _enqueue_if_unblocked(self, call: Call) -> None:
        for claim in call.claims:
            if claim.granted and not claim.writes and claim.lock.failure:
                self._end(call, unreadable(claim.lock.failure))
                return
        if all(claim.granted for claim in call.claims):
            self._enqueue(call)

    def _enqueue(self, call: Call) -> None:
        now = monotonic()
        if call.deadline <= now or not self.scheduler.add(call, now):
            self.hopeless(call)
            return
        self._move(call, WAITING)
        if self.scheduler.is_ready():
            self.crew.summon()

    def promote(self, call: Call, priority: int) -> None:
        self.scheduler.promote(call, priority, call.job.grant if call.job else None)
        if self.scheduler.is_ready():
            self.crew.summon()

    def _take(self) -> Job | None:
        grant = self.scheduler.take(monotonic())
        if grant is None:
            return None
        job = Job(grant)
        for call in job.calls:
            call.job = job
            self._move(call, RUNNING)
        # Two threads would only fight over the GIL for brief runs.
        if not job.calls[0].workload.brief and self.scheduler.is_ready():
            self.crew.summon()
        return job

    def _finish(self, job: Job) -> None:
        now, grant, actor = monotonic(), job.grant, job.actor
        if job.starved and not grant.preempted:
            self.scheduler.note_starvation(now)
        seconds = 0.0 if job.starved else job.seconds
        self.scheduler.finish(grant, seconds, now, completed=bool(job.results))
        if job.seconds:
            actor.tally.runs += 1
            actor.tally.busy_seconds += job.seconds * grant.width
        job.finish()
        for position, call in enumerate(job.calls):
            call.job = None
            if call.state != RUNNING:
                self._let_go(call)
            elif job.results:
                self._end(call, job.results[position])
            elif job.starved:
                call.has_starved = True
                self._enqueue(call)
            elif len(job.calls) > 1:  # Alone, each gets its own result or its own error.
                call.pool = None
                self._enqueue(call)
            else:
                self._end(call, job.error or InferenceError("the run was stopped"))

    def _end(self, call: Call, outcome: Result | AsyncEdgeError) -> None:
        call.outcome, call.cancel_when = outcome, None
        actor = call.actor
        del actor.calls[call]
        if call.alarm:
            self._alarms.cancel(call.alarm)
            call.alarm = None
        for waiter in call.waiters:
            waiter.wake()
        call.waiters.clear()
        if type(outcome) is Result:
            actor.tally.note_latency(monotonic() - call.made_at)
            self._move(call, COMPLETED)
        elif isinstance(outcome, RequestCancelled):
            self._move(call, CANCELLED)
        else:
            self._move(call, EXPIRED if isinstance(outcome, DeadlineExceeded) else FAILED)
        if call.job is None:
            self._let_go(call)

    def _let_go(self, call: Call) -> None:
        """Once the request has ended and native code is done with its memory."""
        claims = call.claims
        call.inputs, call.reads, call.out, call.claims = [], (), None, ()
        if claims:
            release(claims, call.outcome if isinstance(call.outcome, AsyncEdgeError) else None)

    def _move(self, call: Call, state: int) -> None:
        before, call.state = call.state, state
        counts = call.actor.tally.counts
        counts[before] -= 1
        counts[state] += 1
        was_queued, is_queued = BLOCKED <= before <= WAITING, BLOCKED <= state <= WAITING
        if was_queued != is_queued:
            door, priority = call.actor.door, call.own_priority
            door.inside[priority] = door.inside.get(priority, 0) + is_queued - was_queued
            while was_queued and door.outside and (admitted := door.next_in(priority)):
                self._admit(admitted)


def _lend_priority(call: Call) -> None:
    """Make all that a blocked request waits for, directly or not, as urgent as it is."""
    lenders = [call]
    while lenders:
        for claim in lenders.pop().claims:
            for blocker in () if claim.granted else claim.lock.blockers(claim):
                owner = blocker.owner
                if isinstance(owner, Call) and owner.priority > call.priority:
                    owner.actor.dispatcher.promote(owner, call.priority)
                    lenders.append(owner)
