"""Between the ids and messages of a shard's own buffer and those that the user knows."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...fields.values import Int64s
from ...storage.format.ids import Ids
from ...storage.kernels.tables import STREAM_SHIFT
from ._plan import Plan

_NAMED = re.compile(r"(with id|(?<!\w)stream) (\d+)")


class Translation(NamedTuple):
    plan: Plan
    shard: int
    folder: Path
    own: Ids

    def inward(self, ids: Int64s) -> Any:
        return _moved(ids, self.plan.ids, self.own, lambda streams: streams // self.plan.shards)

    def outward(self, ids: Int64s) -> Any:
        return _moved(ids, self.own, self.plan.ids, self._stream)

    def message(self, text: str) -> str:
        """The core's remedies would mend one shard, or name a call that cannot mend them all."""
        conversion = f"mmbuf.convert({str(self.folder)!r}, NEW_FOLDER"
        if conversion in text:
            text = text.replace(conversion, "ShardedBuffer.restore(EXPORT, NEW_FOLDER")
            text += ". EXPORT is a folder that this buffer's export_hdf5 has written"
        for old, new in (
            (", or make a copy with mmbuf.convert", ""),
            ("give ReplayBuffer", "close it and give ShardedBuffer"),
            (f"the buffer in {self.folder}", f"the buffer in {self.folder.parent}"),
        ):
            text = text.replace(old, new)
        return _NAMED.sub(self._renumbered, text)

    def _renumbered(self, match: re.Match[str]) -> str:
        word, number = match[1], int(match[2])
        outer = self._stream(number) if word == "stream" else self.outward(np.array(number))
        return f"{word} {outer}"

    def _stream(self, own: Any) -> Any:
        return own * self.plan.shards + self.shard


def _moved(ids: Int64s, source: Ids, target: Ids, renumber: Any) -> Any:
    """The same rows' ids under other numbers for their streams. The -1 of padding stays."""
    stored = source.resolve(ids).ravel()
    streams = stored >> STREAM_SHIFT
    moved = target.issue(stored + (renumber(streams) - streams << STREAM_SHIFT))
    return np.where(stored < 0, -1, moved).reshape(ids.shape)
