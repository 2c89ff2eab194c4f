"""Which shard has which stream, and so which id."""

from typing import NamedTuple

import numpy as np

from ...fields.values import Int64s
from ...storage.format.ids import Ids


class Plan(NamedTuple):
    """A sharded buffer's lasting settings. Stream `s` is stream `s // shards` of `s % shards`.

    Its ids are those that one buffer with all the streams would give, and so route themselves.
    The defaults are for format 1.
    """

    name: str  # random
    capacity: int
    shards: int
    streams: int
    alpha: float | None
    id_offset: int = 0
    ancestors: tuple[str, ...] = ()  # the names that it was restored from, oldest first
    host: str | None = None  # of the process that created it

    @property
    def ids(self) -> Ids:
        return Ids(self.id_offset, self.streams)

    @property
    def ancestry(self) -> tuple[str, ...]:
        return (*self.ancestors[-100:], self.name)

    def streams_of(self, shard: int) -> range:
        return range(shard, self.streams, self.shards)

    def routes(self, streams: Int64s) -> dict[int, Int64s]:
        """For each shard that has some of `streams`, their places in that array."""
        shards = streams % self.shards
        return {shard: np.flatnonzero(shards == shard) for shard in np.unique(shards).tolist()}
