"""A buffer's lock: many readers or one writer, in order of asking.

Everything here is called inside the monitor. Whoever needs several locks asks for them all in one
visit, so any two requests stand in the same order in every queue and cannot deadlock.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

import attrs

from .._errors import AsyncEdgeError


@attrs.define(eq=False)
class Claim:
    """A place in one lock's queue."""

    lock: "BufferLock"
    owner: object
    writes: bool
    on_granted: Callable[[], None]
    granted: bool = False
    # Set once the owner has gone without writing. The claim keeps its place, so that the readers
    # before it still see the old data, and those after it learn that theirs never came.
    failure: AsyncEdgeError | None = None


class BufferLock:
    def __init__(self) -> None:
        self._holders: dict[Claim, None] = {}
        self._waiting: OrderedDict[Claim, None] = OrderedDict()
        self.failure: AsyncEdgeError | None = None
        """Why the contents cannot be trusted, until the next write."""

    def claim(self, owner: object, writes: bool, on_granted: Callable[[], None]) -> Claim:
        """Queue up. `on_granted` is called only if the claim is not granted at once."""
        claim = Claim(self, owner, writes, on_granted)
        if not self._waiting and self._has_room_for(claim):
            self._grant(claim)
        else:
            self._waiting[claim] = None
        return claim

    def _drop(self, claim: Claim, failure: AsyncEdgeError | None) -> None:
        if claim.granted:
            del self._holders[claim]
            if claim.writes:
                self.failure = failure
        elif claim.writes and failure:
            claim.failure = failure
        else:
            del self._waiting[claim]

    def is_held_by(self, owner: object) -> bool:
        return any(claim.owner is owner for claim in self._holders)

    def blockers(self, claim: Claim) -> Iterator[Claim]:
        """The claims that a waiting one waits for directly: back to the nearest writer."""
        ahead = itertools.dropwhile(lambda other: other is not claim, reversed(self._waiting))
        next(ahead)
        for other in itertools.chain(ahead, self._holders):
            if (other.writes or claim.writes) and not other.failure:
                yield other
                if other.writes:
                    return

    def _has_room_for(self, claim: Claim) -> bool:
        return not self._holders or not (claim.writes or next(iter(self._holders)).writes)

    def _grant(self, claim: Claim) -> None:
        claim.granted = True
        self._holders[claim] = None

    def _advance(self) -> None:
        while self._waiting and self._has_room_for(claim := next(iter(self._waiting))):
            del self._waiting[claim]
            if claim.failure:
                self.failure = claim.failure
            else:
                self._grant(claim)
                claim.on_granted()


# A failure travels down a chain of requests, each releasing the next one's lock. Working through a
# list keeps a long chain from overflowing the stack.
_unsettled: list[BufferLock] = []
_settling = False


def release(claims: Sequence[Claim], failure: AsyncEdgeError | None) -> None:
    """Give claims up, granted or not. `failure` is why their owner did not finish writing."""
    global _settling
    for claim in claims:
        claim.lock._drop(claim, failure)
        if claim.lock._waiting:
            _unsettled.append(claim.lock)
    if _unsettled and not _settling:
        _settling = True
        try:
            while _unsettled:
                _unsettled.pop()._advance()
        finally:
            _settling = False
