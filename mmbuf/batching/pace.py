"""Keeping a learner and its actors in step."""

import math
import os
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple, Protocol

from ..arguments import counted, real_number, whole_number
from ..errors import ArgumentError, NotEnoughDataError, TimedOutError
from ..fields.values import Int64s
from ..sampling.request import Request

_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.01
_BATCHES_AHEAD = 2  # how many the actors may add for, beyond those that the learner has taken


class Actors(Protocol):
    """What a learner knows of those who add, and tells them."""

    def bounds(self) -> tuple[Int64s, Int64s]: ...

    def have_gone(self) -> bool:
        """Whether there were some, and all have closed or died."""

    def allow(self, added: int) -> None:
        """Have `wait_for_learner` wait while the streams' ends sum to this or more."""

    def close(self) -> None: ...


class Pace(NamedTuple):
    min_size: int
    samples_per_insert: float | None
    timeout: float | None

    @classmethod
    def parse(cls, min_size: Any, rate: Any, timeout: Any, room: int) -> "Pace | None":
        if min_size is None and rate is None:
            if timeout is not None:
                raise ArgumentError("timeout needs min_size or samples_per_insert")
            return None
        if rate is not None and not (rate := real_number("samples_per_insert", rate)):
            raise ArgumentError("samples_per_insert must be above zero")
        least = 1 if min_size is None else whole_number("min_size", min_size)
        if least > room:
            raise ArgumentError(
                f"min_size={least:,} would wait for ever: the streams that are drawn from can hold "
                f"{counted(room, 'transition')}"
            )
        return cls(least, rate, checked_timeout(timeout))


def checked_timeout(timeout: Any) -> float | None:
    return None if timeout is None or timeout == math.inf else real_number("timeout", timeout)


def wait_until(is_ready: Callable[[], bool], timeout: float | None) -> bool:
    deadline, pause = time.monotonic() + (math.inf if timeout is None else timeout), _FIRST_PAUSE
    while not is_ready():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(pause, left))
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    return True


class Pacer:
    """The learner's *credit* is what the rows that were added allow it to sample, less what it has.

    It draws while that is not negative, and the actors add while it is small.
    """

    def __init__(self, actors: Actors, request: Request, pace: Pace) -> None:
        self._actors, self._request, self._pace = actors, request, pace
        self._steps = request.n * (request.window.length if request.window else 1)
        self._rate = pace.samples_per_insert or 0.0
        self._process = os.getpid()
        added, held = self._counts()
        self._due: float = added + max(0, pace.min_size - held)  # the rows that a batch waits for
        self._allow(self._due)

    def batches(
        self, start: Callable[[int], Generator[Any, None, None]]
    ) -> Generator[Any, None, None]:
        """`start` makes an iterator, given how many batches there have been."""
        taken, batches, found, lack = 0, start(0), [], ""

        def is_ready() -> bool:
            nonlocal batches, lack
            counts, lack = self._counts(), ""
            if self._may_draw(counts):
                try:
                    found.append(next(batches, _END))
                except NotEnoughDataError as error:  # No window fits yet, for example.
                    if self._is_final(counts):
                        raise
                    batches, lack = start(taken), str(error)
                    self._due = max(self._due, self._counts()[0])
                    self._allow(self._due)
            return bool(found)

        with closing(self._actors):
            try:
                while True:
                    if self._process != os.getpid():
                        raise ArgumentError(
                            "an iterator that waits for actors cannot go on in a forked child; "
                            "call batches there"
                        )
                    if not wait_until(is_ready, self._pace.timeout):
                        raise self._timed_out(lack)
                    if found[0] is _END:
                        return
                    if self._rate:
                        self._due += self._steps / self._rate
                        self._allow(self._due)
                    taken += 1
                    yield found.pop()
            finally:
                batches.close()

    def _may_draw(self, counts: tuple[int, int]) -> bool:
        (added, held), least = counts, self._pace.min_size
        if held >= least and (not self._rate or added + 1e-6 >= self._due):
            return True
        if held < least:  # Rows may have been cleared, or have gone to other streams.
            self._due = max(self._due, added + least - held)
            self._allow(self._due)
        if not self._is_final(counts):
            return False
        if held < least:
            raise NotEnoughDataError(
                f"the buffer holds {counted(held, 'transition')} of min_size={least:,}, and "
                "everyone who was adding has closed it or died"
            )
        self._due = added  # It owes nothing to actors who come later.
        return True

    def _is_final(self, counts: tuple[int, int]) -> bool:
        """Whether the actors have gone, and did not add more just before they went."""
        return self._actors.have_gone() and self._counts() == counts

    def _allow(self, due: float) -> None:
        if self._rate:
            self._actors.allow(math.ceil(due + _BATCHES_AHEAD * self._steps / self._rate))

    def _counts(self) -> tuple[int, int]:
        """The rows ever added, and those held in the streams that are drawn from."""
        oldest, ends = self._actors.bounds()
        return int(ends.sum()), int((ends - oldest)[self._request.all_streams(len(ends))].sum())

    def _timed_out(self, lack: str) -> TimedOutError:
        added, held = self._counts()
        wanted = max(1, math.ceil(self._due - added))
        why = lack or (
            f"the buffer holds {counted(held, 'transition')}, and the next batch waits for at "
            f"least {wanted:,} more"
        )
        return TimedOutError(f"no batch within timeout={self._pace.timeout:g} seconds: {why}")


_END = object()
