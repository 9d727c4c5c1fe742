"""A stream, as its users describe it."""

import contextlib
import copy
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
)
from functools import partial
from typing import Any, Generic, Protocol, TypeAlias, TypedDict, TypeVar, Unpack, overload

import attrs
from numpy.typing import NDArray

from .._arguments import above_zero, counting
from .._errors import InputError
from .._scheduling.terms import scheduling
from .._tensors.buffers import TensorBuffer
from .._tensors.pool import BufferPool
from . import steps
from .channels import Holding
from .items import Item, Mark
from .pipeline import Pipeline
from .results import OpenStream
from .stages import Skip, Source, Stage, Step
from .steps import Action
from .window import windowing

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
V = TypeVar("V")
W = TypeVar("W")


class Runnable(Protocol[T_co]):
    """A `Model` or a `Sequence`."""

    async def run(self, inputs: Any) -> T_co: ...


Branch: TypeAlias = (
    Runnable[U] | tuple[Runnable[U], Callable[[T], object]] | Callable[[T], Awaitable[U]]
)
Values: TypeAlias = Iterable[U] | AsyncIterable[U]


class Options(TypedDict, total=False):
    """For `map`, `flat_map`, `filter` and `join`."""

    name: str
    """For statistics and errors. By default, the function's or the model's."""
    concurrency: int
    """The most items in the stage at once. By default one, or enough to keep a model busy."""
    ordered: bool
    """If false, outputs go on as they are ready, the most urgent first."""
    skip: Skip
    """Errors that only cost their item, which is counted as failed."""
    stateful: bool
    """The function keeps state, so it gets every item, one at a time, as a sequence does."""
    blocking: bool
    """Whether a plain function runs in a thread. By default, until its calls prove brief."""


class Stream(Generic[T_co]):
    """A source and the stages after it. Each method gives a new stream; nothing runs until `open`.

    Args:
        source: An iterable, which may block, or an async iterable. It is closed at the end.
        name: For statistics and errors.
    """

    def __init__(self, source: Values[T_co], *, name: str = "source") -> None:
        if not isinstance(source, Iterable | AsyncIterable):
            raise InputError(
                f"a source is an iterable or an async iterable, got {source!r}; "
                "call a generator function, such as one that yields what a camera reads"
            )
        self._ends: tuple[Source | Stage, ...] = (Source(source, name),)
        self._live_sources = 0

    @overload
    def map(
        self, stage: Runnable[U], *, inputs: Callable[[T_co], object], **options: Unpack[Options]
    ) -> "Stream[tuple[T_co, U]]": ...
    @overload
    def map(self, stage: Runnable[U], **options: Unpack[Options]) -> "Stream[U]": ...
    @overload
    def map(
        self, stage: Callable[[T_co], Awaitable[U]], **options: Unpack[Options]
    ) -> "Stream[U]": ...
    @overload
    def map(self, stage: Callable[[T_co], U], **options: Unpack[Options]) -> "Stream[U]": ...
    def map(self, stage: Any, *, inputs: Any = None, **options: Unpack[Options]) -> "Stream[Any]":
        """Put each item through a function, a model or a sequence.

        With `inputs`, the model runs on `inputs(item)`, and the stage yields `(item, result)`.
        """
        action = Action(stage, inputs, options.get("blocking"))
        return self._acting([action], partial(steps.mapping, action, inputs is not None), options)

    def flat_map(
        self,
        function: Callable[[T_co], Awaitable[Values[U]] | Values[U]],
        **options: Unpack[Options],
    ) -> "Stream[U]":
        """Replace each item with all those of `function(item)`, which are read only as needed."""
        blocking = options.get("blocking")
        action = Action(function, blocking=blocking)
        return self._acting([action], partial(steps.flattening, action, blocking), options)

    def filter(
        self, predicate: Callable[[T_co], object], **options: Unpack[Options]
    ) -> "Stream[T_co]":
        """Keep the items for which a plain or async predicate holds."""
        action = Action(predicate, blocking=options.get("blocking"))
        return self._acting([action], partial(steps.filtering, action), options)

    @overload
    def join(
        self, a: Branch[U, T_co], b: Branch[V, T_co], /, **options: Unpack[Options]
    ) -> "Stream[tuple[T_co, U, V]]": ...
    @overload
    def join(
        self,
        a: Branch[U, T_co],
        b: Branch[V, T_co],
        c: Branch[W, T_co],
        /,
        **options: Unpack[Options],
    ) -> "Stream[tuple[T_co, U, V, W]]": ...
    @overload
    def join(
        self, *branches: Branch[Any, T_co] | Callable[[T_co], object], **options: Unpack[Options]
    ) -> "Stream[tuple[Any, ...]]": ...
    def join(self, *branches: Any, **options: Unpack[Options]) -> "Stream[Any]":
        """Run all the branches on each item at once, and yield `(item, *results)`.

        A branch is what `map` takes, or a pair of a model and its `inputs` function.
        """
        if not branches:
            raise InputError("join needs at least one model or function")
        pairs = [b if isinstance(b, tuple) and len(b) == 2 else (b, None) for b in branches]
        actions = [Action(target, inputs, options.get("blocking")) for target, inputs in pairs]
        return self._acting(actions, partial(steps.joining, actions), options)

    def latest(self) -> "Stream[T_co]":
        """Never hold up the source: keep only the newest item that is waiting."""
        holding = Holding(spare=1, overwrite=True)
        return self._then([Stage(self._ends, "latest", steps.passing, holding=holding)], 1)

    def buffer(self, size: int, *, ordered: bool = True) -> "Stream[T_co]":
        """Let up to `size` items wait. With `ordered=False` the most urgent leaves first."""
        holding = Holding(ordered, spare=counting("size", size) - 1)
        return self._then([Stage(self._ends, "buffer", steps.passing, holding=holding)])

    def window(
        self, size: int, hop: int | None = None, *, pad: bool = False
    ) -> "Stream[NDArray[Any]]":
        """Join arrays along axis 0, and yield `size` samples every `hop`, by default `size`.

        Samples at the end that fill no window are left out. With `pad`, zeros complete the last
        window, and stand for the overlap before the first, so every window has `hop` new samples.
        """
        size = counting("size", size)
        make_step = partial(windowing, size, size if hop is None else counting("hop", hop), pad)
        return self._then([Stage(self._ends, "window", make_step, stateful=True)])

    def lease(self, pool: BufferPool) -> "Stream[tuple[T_co, TensorBuffer]]":
        """Wait for one of the pool's buffers, and yield `(item, buffer)`.

        It goes back when all that came of the item is dropped, or the consumer has read on.
        """
        return self._then([Stage(self._ends, "lease", partial(steps.leasing, pool))])

    def merge(self, *others: "Stream[U]") -> "Stream[T_co | U]":
        """Yield from all the streams: the most urgent item first, and otherwise in turns."""
        if not all(isinstance(other, Stream) for other in others):
            raise InputError("merge takes streams; wrap each source as Stream(source)")
        streams: list[Stream[Any]] = [self, *others]
        ends = [end for stream in streams for end in stream._ends]
        return self._then(ends, sum(stream._live_sources for stream in streams))

    def drop_stale(self, seconds: float) -> "Stream[T_co]":
        """From here on, drop an item and cancel its work once it left its source this long ago.

        No item is dropped for lateness until it is past the last stateful stage.
        """
        seconds = above_zero("seconds", seconds)

        def mark(item: Item) -> None:
            item.deadline = min(item.deadline, item.born + seconds)

        return self._marked(mark)

    def prioritize(
        self, priority: int | Callable[[T_co], int] | None = None, *, group: Hashable = None
    ) -> "Stream[T_co]":
        """From here on, make each item's requests with this priority and group.

        `priority` may be a quick function of the item, which is called on the loop.
        """
        with scheduling(None if callable(priority) else priority, group=group):
            pass  # It has checked them.

        def mark(item: Item) -> None:
            if priority is not None:
                item.priority = priority(item.value) if callable(priority) else priority
            if group is not None:
                item.group = group

        return self._marked(mark)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[OpenStream[T_co]]:
        """Run the stream for the length of the block. However that ends, everything stops.

        A stage's error is raised by the next read, or on leaving the block if there is none.
        """
        pipeline = Pipeline()
        for end in self._ends:
            end.start(pipeline, pipeline.exit)
        async with pipeline.running():
            yield OpenStream(pipeline)

    def _acting(
        self, actions: list[Action], make_step: Callable[[], Step], options: Options
    ) -> "Stream[Any]":
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"a stage takes {list(Options.__annotations__)}, not {sorted(unknown)}")
        skip = options.get("skip", ())
        kinds = skip if isinstance(skip, tuple) else (skip,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise InputError(f"skip takes an Exception class or a tuple of them, got {skip!r}")
        stateful = options.get("stateful", False) or any(a.is_sequence for a in actions)
        fill = 0 if stateful else max(a.model.concurrency if a.model else 0 for a in actions)
        # Enough to run and as many to wait. After `latest`, waiting only ages items.
        default = max(fill, self._live_sources) if fill and self._live_sources else max(2 * fill, 1)
        concurrency = counting("concurrency", options.get("concurrency", default))
        if stateful and concurrency > 1:
            raise InputError("a stateful stage takes one item at a time; leave out `concurrency`")
        name = options.get("name") or "+".join(action.name for action in actions)
        holding = Holding(options.get("ordered", True))
        stage = Stage(self._ends, name, make_step, concurrency, holding, stateful, skip)
        return self._then([stage])

    def _marked(self, mark: Mark) -> "Stream[T_co]":
        return self._then([attrs.evolve(end, marks=(*end.marks, mark)) for end in self._ends])

    def _then(
        self, ends: Iterable[Source | Stage], live_sources: int | None = None
    ) -> "Stream[Any]":
        stream = copy.copy(self)
        stream._ends = tuple(ends)
        if live_sources is not None:
            stream._live_sources = live_sources
        return stream
