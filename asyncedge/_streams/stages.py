"""The description of a source or a stage, and the tasks that run it."""

import contextlib
import functools
import math
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from time import monotonic
from typing import Any

import anyio
import anyio.lowlevel
import attrs

from .._errors import DeadlineExceeded
from .._scheduling.terms import scheduling
from .channels import Holding, Inlet, Outlet
from .items import Item, Mark
from .iterables import ReaderThread, drain
from .loops import Event
from .pace import Pace
from .pipeline import Pipeline

Skip = type[Exception] | tuple[type[Exception], ...]


@attrs.frozen
class Source:
    values: Iterable[Any] | AsyncIterable[Any]
    name: str
    marks: tuple[Mark, ...] = ()

    def start(self, pipeline: Pipeline, downstream: Inlet) -> None:
        outlet = Outlet(downstream, pipeline.add_tally(self.name, 1), Holding(), self.marks)
        pipeline.spawn(outlet.tally, functools.partial(self._read, pipeline, outlet))

    async def _read(self, pipeline: Pipeline, outlet: Outlet) -> None:
        tally, start, thread = outlet.tally, monotonic(), ReaderThread(pipeline.loop)

        async def offer(value: object) -> None:
            nonlocal start
            tally.taken += 1
            tally.record_span(start)
            room = outlet.offer(Item(value, pipeline.loop.time() - thread.age_of_result()))
            if room is not None:
                await room.wait()
            start = monotonic()

        with contextlib.closing(thread):
            await drain(self.values, offer, thread.call)
        outlet.close()


@attrs.define
class Job:
    """A stage's work on one item."""

    item: Item
    stage: "Stage"
    pipeline: Pipeline
    outlet: Outlet
    turn: Event | None = None
    """Set once the item before this one has all its outputs out."""
    room: Event | None = None
    waited: float = 0.0
    ready_at: float = math.inf
    """When it had its first output, on the loop's clock."""

    async def emit(self, value: object) -> None:
        if self.ready_at == math.inf:
            self.ready_at = self.pipeline.loop.time()
        obstacle = self.room if self.turn is None else self.turn
        if obstacle is not None:
            start = monotonic()
            try:
                await obstacle.wait()
            finally:
                self.waited += monotonic() - start
            self.turn = None
        self.room = self.outlet.offer(self.item.derive(value))

    def drop(self) -> None:
        self.outlet.tally.dropped += 1


@attrs.frozen
class Step:
    """What a stage does with each item, and what it does after the last."""

    process: Callable[[Job], Awaitable[None]]
    flush: Callable[[Job], Awaitable[None]] | None = None


@attrs.frozen
class Stage:
    upstream: tuple["Source | Stage", ...]
    name: str
    make_step: Callable[[], Step]
    """Called at each opening, so that openings share no state."""
    concurrency: int = 1
    holding: Holding = attrs.field(factory=Holding)
    stateful: bool = False
    skip: Skip = ()
    marks: tuple[Mark, ...] = ()

    def start(self, pipeline: Pipeline, downstream: Inlet) -> None:
        # A gap would corrupt state, so lateness counts only after the last stateful stage.
        inlet = Inlet(pipeline.loop, downstream.drops_late and not self.stateful)
        for node in self.upstream:
            node.start(pipeline, inlet)
        tally = pipeline.add_tally(self.name, self.concurrency)
        _Workers(self, pipeline, inlet, Outlet(downstream, tally, self.holding, self.marks)).hire()


class _Workers:
    """One task for each item in a stage. They are hired as needed, and kept."""

    def __init__(self, stage: Stage, pipeline: Pipeline, inlet: Inlet, outlet: Outlet) -> None:
        self._stage = stage
        self._step = stage.make_step()
        self._pipeline = pipeline
        self._pace = Pace()
        self._inlet = inlet
        self._outlet = outlet
        self._hired = self._idle = self._finished = 0
        self._takes_turns = stage.holding.ordered and stage.concurrency > 1
        self._last_turn: Event | None = None

    def hire(self) -> None:
        self._hired += 1
        self._idle += 1
        self._pipeline.spawn(self._outlet.tally, self._work)

    async def _work(self) -> None:
        job = None
        while (item := await self._inlet.get()) is not None:
            self._idle -= 1
            if not self._idle and self._hired < self._stage.concurrency:
                self.hire()
            job = Job(item, self._stage, self._pipeline, self._outlet)
            await self._see_through(job)
            self._idle += 1
        if job is not None and self._step.flush is not None:
            await self._step.flush(job)
        self._finished += 1
        if self._finished == self._hired:
            self._outlet.close()

    async def _see_through(self, job: Job) -> None:
        next_turn = None
        if self._takes_turns:
            if self._last_turn is not None and not self._last_turn.is_set():
                job.turn = self._last_turn
            next_turn = self._last_turn = self._pipeline.loop.event()
        item, tally, start = job.item, self._outlet.tally, monotonic()
        tally.taken += 1
        try:
            if item.deadline != math.inf and self._inlet.drops_late:
                await self._process_in_time(job)
            elif item.priority is not None or item.group is not None or item.deadline != math.inf:
                timeout = None if item.deadline == math.inf else math.inf
                with scheduling(item.priority, timeout, item.group):
                    await self._step.process(job)
            else:
                await self._step.process(job)
        except self._stage.skip:
            tally.failed += 1
        finally:
            tally.record_span(start, job.waited)
        item.release()
        item.value = None  # An idle worker must not keep a frame alive.
        if job.turn is not None:
            await job.turn.wait()
        if next_turn is not None:
            next_turn.set()
        await (anyio.lowlevel.checkpoint() if job.room is None else job.room.wait())

    async def _process_in_time(self, job: Job) -> None:
        """The timeout lets the engine refuse hopeless requests, and the scope stops all else."""
        item, time = job.item, self._pipeline.loop.time
        start = time()
        left = item.deadline - start
        if not self._pace.refuses(left, others_are_inside=self._hired - self._idle > 1):
            with (
                anyio.CancelScope(deadline=item.deadline),
                scheduling(item.priority, left, item.group),
                contextlib.suppress(DeadlineExceeded),
            ):
                await self._step.process(job)
                return self._pace.observe(min(job.ready_at, time()) - start)
            self._pace.note_miss()
        job.drop()
