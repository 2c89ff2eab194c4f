"""Which shard has which stream, and so which id."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Int64s = NDArray[np.int64]

_STREAM_SHIFT = 47  # of an id, as docs/format.md gives it
_WITHIN_STREAM = (1 << _STREAM_SHIFT) - 1
_NAMED = re.compile(r"(with id|(?<!\w)stream) (\d+)")


class Plan(NamedTuple):
    """A sharded buffer's lasting settings. Stream `s` is stream `s // shards` of `s % shards`.

    An id outside a shard has the whole buffer's number for the stream, and so routes itself.
    """

    name: str  # random
    capacity: int
    shards: int
    streams: int
    alpha: float | None

    def streams_of(self, shard: int) -> range:
        return range(shard, self.streams, self.shards)

    def routes(self, streams: Int64s) -> dict[int, Int64s]:
        """For each shard that has some of `streams`, their places in that array."""
        shards = streams % self.shards
        return {shard: np.flatnonzero(shards == shard) for shard in np.unique(shards).tolist()}

    def local_ids(self, ids: Int64s) -> Int64s:
        return streams_in(ids) // self.shards << _STREAM_SHIFT | ids & _WITHIN_STREAM

    def global_ids(self, shard: int, ids: Any) -> Any:
        """The -1 of padding stays."""
        streams = streams_in(ids) * self.shards + shard
        return np.where(ids < 0, ids, streams << _STREAM_SHIFT | ids & _WITHIN_STREAM)

    def global_message(self, shard: int, message: str) -> str:
        """A shard's error message, with the ids and streams that the user knows."""

        def renumbered(match: re.Match[str]) -> str:
            word, number = match[1], int(match[2])
            if word == "stream":
                return f"{word} {number * self.shards + shard}"
            return f"{word} {self.global_ids(shard, np.int64(number))}"

        return _NAMED.sub(renumbered, message)


def streams_in(ids: Int64s) -> Int64s:
    return ids >> _STREAM_SHIFT
