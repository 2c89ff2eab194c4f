"""What a caller asks of a draw."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..arguments import real_number, whole_number
from ..errors import ArgumentError, NotEnoughDataError
from ..fields.values import Int64s, integers, stream_list
from ..storage.index import ALL_STREAMS, Streams, listed

Names = tuple[str, ...]
Shares = tuple[tuple[Streams, float], ...]  # of a batch, which add up to one


class Window(NamedTuple):
    """Consecutive rows of one stream. A transition is a window of one row."""

    length: int = 1
    pad: bool = False
    cross_episodes: bool = False

    @property
    def least_rows(self) -> int:
        return 1 if self.pad else self.length


TRANSITION = Window()


class Request(NamedTuple):
    """Checked arguments. With no `window` it asks for transitions, or for `whole_episodes`."""

    n: int
    window: Window | None = None
    n_step: int | None = None
    gamma: float = 1.0
    beta: float = 0.0
    replace: bool = True
    stream: Streams = ALL_STREAMS
    fields: Names | None = None
    whole_episodes: bool = False
    prioritized: bool = True
    shares: Shares = ()  # If there are any, `stream` has all their streams.

    def all_streams(self, count: int) -> Int64s:
        return listed(self.stream, count)

    def parts(self, random: np.random.Generator) -> list["Request"]:
        """One for each share. Each has its part of `n` to within one, and exactly on average."""
        edges = np.cumsum([0, *(share * self.n for _, share in self.shares)]).round(6)
        counts = np.diff(np.floor(edges + random.random())).astype(int).tolist()
        pairs = zip(self.shares, counts, strict=True)
        return [self._replace(n=n, stream=stream, shares=()) for (stream, _), n in pairs]

    def too_few(self, found: int, by_priority: bool = False) -> NotEnoughDataError:
        """The error for when only `found` of the `n` draws could be made."""
        window, s = self.window or TRANSITION, "" if found == 1 and not self.replace else "s"
        if self.whole_episodes:
            what = f"complete episode{s}"
        elif window.least_rows == 1:
            what = f"transition{s} that may be drawn"
        elif window.cross_episodes:
            what = f"window{s} of {window.length:,} steps"
        else:
            what = f"window{s} of {window.length:,} steps within one episode"
        if by_priority and not self.whole_episodes:
            what += " with a priority above zero"
        place = "the buffer" if self.stream == ALL_STREAMS else f"stream {self.stream}"
        if isinstance(self.stream, tuple):
            more = ", ..." * (len(self.stream) > 8)
            place = f"the group of streams {', '.join(map(str, self.stream[:8]))}{more}"
        if self.replace or not found:
            return NotEnoughDataError(f"cannot sample: {place} holds no {what}")
        return NotEnoughDataError(
            f"cannot sample {self.n:,} without replacement: {place} holds {found:,} {what}"
        )


def checked_streams(given: Any, count: int) -> tuple[Streams, Shares]:
    """A caller's stream, list of streams, or dict of weights by either."""
    if not isinstance(given, Mapping):
        return _group(given, count), ()
    weights = [real_number("a stream's weight", weight) for weight in given.values()]
    if not sum(weights):
        raise ArgumentError("stream needs a weight above zero, as in {0: 0.5, (1, 2): 0.5}")
    groups = [_group(group, count) for group in given]
    members = [listed(group, count).tolist() for group in groups]
    if len(set().union(*members)) < sum(map(len, members)):
        raise ArgumentError("stream has two weights for one stream")
    shares = [(group, w / sum(weights)) for group, w in zip(groups, weights, strict=True) if w]
    return _group([*itertools.chain(*itertools.compress(members, weights))], count), tuple(shares)


def _group(given: Any, count: int) -> Streams:
    if not np.iterable(given) or isinstance(given, str):
        return whole_number("stream", given, 0, count - 1)
    numbers = stream_list(np.unique(integers("stream", list(given))), count).tolist()
    if not numbers:
        raise ArgumentError("stream must list at least one stream")
    return int(numbers[0]) if len(numbers) == 1 else tuple(numbers)
