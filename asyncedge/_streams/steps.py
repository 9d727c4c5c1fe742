"""What each kind of stage does with an item."""

from typing import Any

import anyio

from .._errors import InputError
from .._model import Model
from .._sequence import Sequence
from .._tensors.pool import BufferPool
from .iterables import drain
from .loops import stray_cancellation_as_error
from .offload import AsyncFunction, Offloader, as_async
from .stages import Job, Step

_RUNS = (Model.run, Sequence.run)


class Action:
    """A function, a model or a sequence, as something to await on each value."""

    def __init__(self, target: Any, prepare: Any = None, blocking: bool | None = None) -> None:
        self._function = target.run if isinstance(target, Model | Sequence) else target
        method: Any = getattr(self._function, "func", self._function)  # Of a partial.
        owner = method.__self__ if getattr(method, "__func__", None) in _RUNS else None
        self.model = owner if isinstance(owner, Model) else None
        self.is_sequence = isinstance(owner, Sequence)
        self._prepare, self._blocking = prepare, blocking
        if not callable(self._function):
            raise InputError(f"a stage is a function, a model or a sequence, got {target!r}")
        if not (prepare is None or callable(prepare)):
            raise InputError(f"`inputs` is a function of the item, got {prepare!r}")
        self.name: str = self.model.name if self.model else _name_of(target)

    def bind(self) -> AsyncFunction:
        run = as_async(self._function, self._blocking)
        if self._prepare is None:
            return run
        prepare = as_async(self._prepare, self._blocking)

        async def prepare_and_run(value: object) -> Any:
            return await run(await prepare(value))

        return prepare_and_run


def _name_of(thing: object) -> str:
    thing = getattr(thing, "func", thing)  # Of a partial.
    return str(getattr(thing, "__name__", type(thing).__name__)).strip("<>")


def passing() -> Step:
    return Step(lambda job: job.emit(job.item.value))


def mapping(action: Action, keeps_item: bool) -> Step:
    call = action.bind()

    async def process(job: Job) -> None:
        value = job.item.value
        result = await call(value)
        await job.emit((value, result) if keeps_item else result)

    return Step(process)


def flattening(action: Action, blocking: bool | None) -> Step:
    call, offloader = action.bind(), Offloader(blocking)

    async def process(job: Job) -> None:
        await drain(await call(job.item.value), job.emit, offloader.call)

    return Step(process)


def filtering(action: Action) -> Step:
    call = action.bind()

    async def process(job: Job) -> None:
        if await call(job.item.value):
            await job.emit(job.item.value)
        else:
            job.drop()

    return Step(process)


def joining(actions: list[Action]) -> Step:
    calls = [action.bind() for action in actions]

    async def process(job: Job) -> None:
        results: list[Any] = [None] * len(calls)
        errors: list[tuple[bool, BaseException]] = []

        async def branch(index: int) -> None:
            try:
                with stray_cancellation_as_error():
                    results[index] = await calls[index](job.item.value)
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                error.add_note(f"in the branch {actions[index].name!r}")
                is_skipped = isinstance(error, job.stage.skip)
                errors.append((is_skipped, error))
                if not (is_skipped and job.stage.stateful):  # Or a branch's state would have a gap.
                    branches.cancel_scope.cancel()

        async with anyio.create_task_group() as branches:
            for index in range(len(calls)):
                branches.start_soon(branch, index)
        if errors:
            raise min(errors, key=lambda pair: pair[0])[1]
        await job.emit((job.item.value, *results))

    return Step(process)


def leasing(pool: BufferPool) -> Step:
    async def process(job: Job) -> None:
        buffer, lease = await job.pipeline.lease(pool)
        job.item.leases += (lease,)
        await job.emit((job.item.value, buffer))

    return Step(process)
