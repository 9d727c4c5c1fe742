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
    NotStarted,
    Overloaded,
    RequestCancelled,
    StateLost,
    WorkerCrashed,
)
from .._profiling.events import RequestEventKind
from .._scheduling.line import Ticket
from .._scheduling.scheduler import Grant, Observer, Scheduler
from .._tensors.binding import Result
from .._tensors.buffers import unreadable
from .._tensors.locks import release
from .actor import Actor
from .alarms import Alarms
from .announcing import KINDS, announce
from .call import Call, lend_priority
from .conditions import Conditions
from .crew import Crew
from .job import Job
from .statistics import BLOCKED, CANCELLED, COMPLETED, EXPIRED, FAILED, OUTSIDE, RUNNING, WAITING
from .watchdog import Watchdog

# How long a run that was told to stop may go on before it counts as hung.
STOPPING_SECONDS = 5.0

_STOPPED = InferenceError("the run was stopped")


class Dispatcher(Observer):
    def __init__(self, slots: int, alarms: Alarms, *, preemptive: bool) -> None:
        self.scheduler = Scheduler(slots, self, preemptive=preemptive)
        self.crew = Crew(self._take, self._finish)
        self.alarms = alarms
        self.lone_offer: Call | None = None
        """The one request that is not brief and yet is on its way to its model's shortcut."""
        self._conditions = Conditions(alarms)
        self._watchdog = Watchdog(alarms, self._on_hung)

    def submit(self, call: Call, wait: bool) -> None:
        actor = call.actor
        if actor.closed:
            raise ClosedError(actor.why_closed)
        is_full = actor.door.is_full(call.priority)
        if is_full and not wait:
            raise Overloaded(
                f"model {actor.name!r} already has {actor.door.room} requests of this priority "
                "waiting; try again later, or load it with a larger max_queue"
            )
        actor.calls[call] = None
        if call.deadline != math.inf:
            call.alarm = self.alarms.set(call.deadline, functools.partial(self._expire, call))
        if call.cancel_when:
            self._conditions.watch(call)
        if is_full and not (call.reads or call.out):
            actor.door.wait(call)
            actor.door.let_in(call.own_priority, self._admit)
        else:
            # Waiting outside, it would lose its turn at its buffers to later requests.
            call.is_beyond_room = is_full
            self._admit(call)

    def cancel(self, call: Call, error: AsyncEdgeError | None = None) -> None:
        """End a request early, wherever it is. One that has ended stays as it is."""
        if call not in call.actor.calls or call.state >= COMPLETED:
            return
        if call.state == OUTSIDE:
            call.actor.door.leave(call)
        elif call.state == WAITING:
            self.scheduler.remove(call)
        elif call.job:
            call.job.wanted_by -= 1
            if not call.job.wanted_by:
                self._stop(call.job)
        self._end(call, error or RequestCancelled("the request was cancelled"))

    def _stop(self, job: Job) -> None:
        job.stop()
        if job.actor.traits.stoppable and not job.is_hung:
            # One that gives way may get little time to reach the end of its op.
            patience = STOPPING_SECONDS * (6 if job.niceness else 1)
            job.hung_at = min(job.hung_at, monotonic() + patience)
            self._watchdog.watch(job)

    def _on_hung(self, job: Job) -> None:
        """Its callers are told and its slots go to others, whether or not it ever returns."""
        now, supervisor = monotonic(), job.actor.supervisor
        how = "was told to stop and had not" if job.stopped else "was still going"
        error = WorkerCrashed(f"a run {how} after {now - job.facts[0]:.3g} s, and counts as hung")
        job.is_hung = True
        self.scheduler.finish(job.grant, 0.0, now, completed=False)
        for call in job.calls:
            self.cancel(call, error)
            for buffer in (call.out or {}).values():
                buffer._abandon_memory()
            self._let_go(call)
        supervisor.hung_jobs += 1
        if job.actor.traits.is_remote and job.replica:
            job.actor.errors.add(str(error))  # Its death will tell only of the signal.
            job.program.kill_hung(job.replica.instance)
        else:
            supervisor.note_crash(job.program, error)
        if self.scheduler.is_ready():
            self.crew.summon()

    def recall(self, actor: Actor) -> None:
        """Take its waiting requests out of the line, as its program has gone."""
        for call in list(actor.calls):
            if call.state == WAITING:
                self.scheduler.remove(call)
                self.enqueue(call)

    def cancel_all(self, actor: Actor) -> None:
        # Newest first, so that no request moves up into the place of another.
        for call in reversed(list(actor.calls)):
            self.cancel(call, CancelledByClose(f"model {actor.name!r} was closed"))

    def _expire(self, call: Call) -> None:
        timeout = call.deadline - call.made_at
        self.cancel(call, DeadlineExceeded(f"the request had no result after {timeout:.3g} s"))

    def hopeless(self, ticket: Ticket) -> None:
        call = cast(Call, ticket)
        timeout = max(call.deadline - call.made_at, 0)
        self._end(call, DeadlineExceeded(f"the request could not finish within {timeout:.3g} s"))

    def preempted(self, grant: Grant) -> None:
        if job := cast(Call, grant.tickets[0]).job:
            job.displaced_at = monotonic()
        _announce_all(grant, "preempted")

    def resumed(self, grant: Grant) -> None:
        if job := cast(Call, grant.tickets[0]).job:
            job.displaced_seconds += monotonic() - job.displaced_at
        _announce_all(grant, "resumed")

    def _admit(self, call: Call) -> None:
        if not (call.reads or call.out):
            self.enqueue(call)
            return
        granted = functools.partial(self._enqueue_if_unblocked, call)
        call.claims = [buffer._lock.claim(call, False, granted) for buffer in call.reads] + [
            buffer._lock.claim(call, True, granted) for buffer in (call.out or {}).values()
        ]
        if not all(claim.granted for claim in call.claims):
            self._move(call, BLOCKED)
        granted()
        if call.state == BLOCKED:
            lend_priority(call)

    def _enqueue_if_unblocked(self, call: Call) -> None:
        for claim in call.claims:
            if claim.granted and not claim.writes and claim.lock.failure:
                self._end(call, unreadable(claim.lock.failure))
                return
        if all(claim.granted for claim in call.claims):
            self.enqueue(call)

    def enqueue(self, call: Call) -> None:
        if call.seat and call.seat.is_lost:
            self._end(call, StateLost("its hidden state was lost in a crash; call reset()"))
            return
        if not call.actor.supervisor.is_serving:
            if failure := call.actor.supervisor.park(call):
                self._end(call, failure)
            else:
                self._move(call, BLOCKED)
            return
        if call.actor.turnstile and not call.actor.turnstile.lets_in(call):
            self._move(call, BLOCKED)
            return
        now = monotonic()
        if call.deadline <= now or not self.scheduler.add(call, now):
            self.hopeless(call)
            return
        self._move(call, WAITING)
        if self.scheduler.is_ready():
            self.crew.summon()

    def promote(self, call: Call, priority: int) -> None:
        self.scheduler.promote(call, priority, call.job.grant if call.job else None)
        if call.actor.turnstile:
            call.actor.turnstile.promote(call)
        if self.scheduler.is_ready():
            self.crew.summon()

    def _take(self, worker: int) -> Job | None:
        now = monotonic()
        grant = self.scheduler.take(now)
        if grant is None:
            return None
        job = Job(grant, worker, now)
        self._watchdog.watch(job)
        for call in job.calls:
            call.job = job
            self._move(call, RUNNING)
        # Two threads would only fight over the GIL for brief runs.
        if not job.calls[0].workload.brief and self.scheduler.is_ready():
            self.crew.summon()
        return job

    def _finish(self, job: Job) -> None:
        now, grant, actor, error = monotonic(), job.grant, job.actor, job.error
        if job.is_hung:
            actor.supervisor.note_return()
        else:
            self._watchdog.jobs.remove(job)
            seconds = 0.0 if job.starved or isinstance(error, WorkerCrashed) else job.seconds
            self.scheduler.finish(grant, seconds, now, completed=bool(job.results))
        if job.seconds:
            actor.tally.runs += 1
            actor.tally.busy_seconds += job.seconds_in_its_slots(now) * grant.width
        if job.results:
            actor.supervisor.crashes_in_a_row = 0
        elif isinstance(error, WorkerCrashed):
            actor.supervisor.note_crash(job.program, error)
        elif type(error) is InferenceError and len(job.calls) == 1 and not job.stopped:
            actor.errors.add(str(error))
        for position, call in enumerate(job.calls):
            if call.state == RUNNING and not job.results and self._retries(call, job):
                continue
            if call.state == RUNNING:
                self._end(call, job.results[position] if job.results else error or _STOPPED)
            call.job = None
            self._let_go(call)
        job.finish()

    def _retries(self, call: Call, job: Job) -> bool:
        """Queue a request again whose run failed through no fault of its own."""
        if job.starved:
            call.has_starved = True
        elif isinstance(job.error, WorkerCrashed):
            if not isinstance(job.error, NotStarted):
                return False
        elif len(job.calls) > 1:  # Alone, each gets its own result or its own error.
            call.pool = None
        else:
            return False
        call.job = None
        self.enqueue(call)
        return True

    def _end(self, call: Call, outcome: Result | AsyncEdgeError) -> None:
        call.outcome, call.cancel_when = outcome, None
        actor = call.actor
        del actor.calls[call]
        if call.alarm:
            self.alarms.cancel(call.alarm)
            call.alarm = None
        if type(outcome) is Result:
            actor.tally.note_latency(monotonic() - call.made_at)
            self._move(call, COMPLETED)
        elif isinstance(outcome, RequestCancelled):
            self._move(call, CANCELLED)
        else:
            self._move(call, EXPIRED if isinstance(outcome, DeadlineExceeded) else FAILED)
        for waiter in call.waiters:
            waiter.wake()
        call.waiters.clear()
        if call.job is None:
            actor.supervisor.forget(call)
            self._let_go(call)
            actor.check_quiet()

    def _let_go(self, call: Call) -> None:
        """Once the request has ended and native code is done with its memory."""
        claims = call.claims
        call.inputs, call.reads, call.out, call.claims = [], (), None, ()
        if call.actor.turnstile:
            call.actor.turnstile.leave(call)
        if claims:
            release(claims, call.outcome if isinstance(call.outcome, AsyncEdgeError) else None)

    def _move(self, call: Call, state: int) -> None:
        before, call.state = call.state, state
        counts = call.actor.tally.counts
        counts[before] -= 1
        counts[state] += 1
        was_queued, is_queued = BLOCKED <= before <= WAITING, BLOCKED <= state <= WAITING
        if call.actor.listeners and not (was_queued and is_queued):
            announce(call, KINDS[state], monotonic(), call.job.facts if call.job else None)
        if was_queued != is_queued:
            door, priority = call.actor.door, call.own_priority
            door.inside[priority] = door.inside.get(priority, 0) + is_queued - was_queued
            if call.is_beyond_room:
                door.beyond[priority] += is_queued - was_queued
            if was_queued and door.outside:
                door.let_in(priority, self._admit)


def _announce_all(grant: Grant, kind: RequestEventKind) -> None:
    for call in cast(list[Call], grant.tickets):
        if call.actor.listeners and call.job and call.state == RUNNING:
            announce(call, kind, monotonic(), call.job.facts)
