"""Which leaves go in which log, and the sizes of each log's blocks and segments."""

from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ...arguments import whole_number
from ...errors import ArgumentError
from ...fields.encodings import FieldEncoding
from ...fields.packing import Packing
from ...fields.schema import Schema
from ...fields.values import Bytes, Int64s
from ..kernels.tables import (
    APART,
    EPISODE,
    FIRST_FRAME_LOG,
    LINK_SHIFT,
    LINKS_AT,
    PACKED_LINK_BYTES,
    PLAIN_LINK_BYTES,
    PRIORITY,
    SHARED,
    SIZE_BYTES,
    STEP_LOG,
)

# An unpaired leaf this large leaves the step log, which is mapped first and so should be narrow.
_WIDE_BYTES = 512
# A leaf this large gets a log of its own, so that `fields=` can skip it. Each log costs a read.
_HUGE_BYTES, _MOST_HUGE = 16 * 1024, 8
# A smaller frame is not compressed: it would gain little, and cost ten bytes.
_COMPRESSED_BYTES = 256
_MOST_FRAME_LOGS = 32

# Evicted rows wait for a sync before their space is reused. These bound that space.
_WAITING_BYTES, _WAITING_SHARE = 4_000_000, 50

_TREE_LEAVES, _LEAST_BUCKET, _MOST_BUCKET = 1 << 17, 16, 1 << 15
TREE_NODE_BYTES = 16

_TABLE_BLOCKS = 1 << 13  # about how many blocks a very large buffer has
_LEAST_BLOCK_BYTES = 32 * 1024  # for all of a stream's logs together
_SEGMENT_BYTES, _SEGMENT_FILES = 1 << 28, 32


@dataclass(frozen=True)
class Log:
    """One append-only log of fixed-size records, which every stream has."""

    kind: str  # "steps", "frames", "episodes" or "priorities"
    fields: list[str]  # the paths of the leaves in a frame, packed in this order
    paired: bool  # whether it holds their next_ twins too
    depth: int  # the frames in a value
    frame_bytes: int
    record_bytes: int  # A record is a frame, or one byte where frames are compressed.
    block_records: int = 1  # These three are powers of two.
    ring_blocks: int = 1  # the most blocks that one stream can hold at a time
    segment_blocks: int = 1

    @property
    def is_compressed(self) -> bool:
        return self.record_bytes != self.frame_bytes

    @property
    def parts(self) -> int:
        """The most frames that one transition has."""
        return self.depth * (2 if self.paired else 1)

    @property
    def overlap(self) -> int:
        """How many frames a transition shares with the one before, if it shares any."""
        return self.depth - (not self.paired)

    @property
    def row_records(self) -> int:
        """The most records that one transition takes."""
        return self.parts * (self.frame_bytes + SIZE_BYTES if self.is_compressed else 1)

    @property
    def link_bytes(self) -> int:
        if self.kind != "frames":
            return 0
        return PACKED_LINK_BYTES if self.is_compressed else PLAIN_LINK_BYTES

    @property
    def block_bytes(self) -> int:
        return self.block_records * self.record_bytes


@dataclass(frozen=True)
class FieldLocation:
    """Where a leaf is stored."""

    log: int
    part: int = 0  # 1 for a next_X
    offset: int = 0  # in a frame


class FrameLinks(NamedTuple):
    """Where some rows' frames are in one frame log. `kernels/frames.py` has this for kernels."""

    words: Int64s
    frames: Int64s  # how many each row has
    records: Int64s  # and how many records those take

    @property
    def firsts(self) -> Int64s:
        return self.words >> LINK_SHIFT

    @property
    def shared(self) -> Int64s:
        return self.words & SHARED


class Layout:
    """The logs of a schema: the steps, any frames, the episodes, and any priorities."""

    def __init__(
        self,
        schema: Schema,
        packing: Packing,
        logs: list[Log],
        streams: int,
        stream_rows: int,
        waiting_rows: int,
    ) -> None:
        self.schema, self.logs, self.streams, self.stream_rows = schema, logs, streams, stream_rows
        self.packing, self.encodings = packing.resolved(schema), packing.encodings(schema)
        kinds = [log.kind for log in logs]
        self.episode_log = kinds.index("episodes")
        self.priority_log = kinds.index("priorities") if "priorities" in kinds else None
        self.frame_logs = range(FIRST_FRAME_LOG, self.episode_log)
        self.row_bytes, self.waiting_rows = _row_bytes(logs), waiting_rows
        self.table_shape = (streams, sum(log.ring_blocks for log in logs))
        # Where each log's link is in a step record; and last, where the step's fields begin.
        self.links_at = list(accumulate((log.link_bytes for log in logs), initial=LINKS_AT))
        self.locations: dict[int, FieldLocation] = {}
        for number, log in enumerate(logs):
            offset = self.links_at[-1] if number == STEP_LOG else 0
            for path in log.fields:
                self.locations[schema.numbers[path]] = FieldLocation(number, 0, offset)
                if log.paired:
                    self.locations[schema.numbers[schema.twin_path(path)]] = FieldLocation(
                        number, 1, offset
                    )
                offset += self.encodings[schema.numbers[path]].frame_bytes

    @classmethod
    def plan(
        cls, schema: Schema, packing: Packing, streams: int, stream_rows: int, prioritized: bool
    ) -> "Layout":
        encodings = packing.encodings(schema)
        logs = _bare_logs(schema, packing, _groups(schema, encodings), prioritized)
        waiting_rows = _waiting_rows(_row_bytes(logs), streams, stream_rows)
        bare = cls(schema, packing, logs, streams, stream_rows, waiting_rows)
        rows = bare.most_rows
        segment_bytes = max(_SEGMENT_BYTES, bare.row_bytes * rows * streams // _SEGMENT_FILES)
        for number, log in enumerate(logs):
            records = _block_records(log, stream_rows, streams, bare.episode_log)
            logs[number] = replace(
                log,
                block_records=records,
                ring_blocks=_power_above(_blocks_for(rows * log.row_records, records)),
                segment_blocks=_power_above(segment_bytes // (records * log.record_bytes)),
            )
        return cls(schema, packing, logs, streams, stream_rows, waiting_rows)

    @classmethod
    def from_json(
        cls, encoded: Any, schema: Schema, packing: Packing, streams: int, stream_rows: int
    ) -> "Layout":
        """Raises `ValueError`, `TypeError` or `KeyError` unless the kernels can trust it."""
        logs = [Log(**log) for log in encoded["logs"]]
        waiting_rows = whole_number("waiting_rows", encoded["waiting_rows"], 1, 1 << 39)
        layout = cls(schema, packing, logs, streams, stream_rows, waiting_rows)
        layout._check()
        return layout

    def to_json(self) -> Any:
        return {"waiting_rows": self.waiting_rows, "logs": [asdict(log) for log in self.logs]}

    def links(self, number: int, steps: Bytes) -> FrameLinks:
        """What some step records say of a frame log."""
        log, at = self.logs[number], self.links_at[number]
        padded = np.zeros((len(steps), 16), np.uint8)
        padded[:, : log.link_bytes] = steps[:, at : at + log.link_bytes]
        words, records = padded.view("<i8").T
        frames = log.depth + log.paired * np.where(words & APART, log.depth, 1)
        return FrameLinks(words, frames, records if log.is_compressed else frames)

    @property
    def most_rows(self) -> int:
        """The most rows that a stream can have on the disk, which it has only under a lease."""
        return 2 * self.stream_rows + self.waiting_rows

    def most_blocks(self, log: Log) -> int:
        """How many blocks all streams together can come to hold in `log`."""
        return self.streams * _blocks_for(self.most_rows * log.row_records, log.block_records)

    def usual_blocks(self, log: Log) -> int:
        """The same without a lease, and with the evicted rows that one writer may keep."""
        waiting = waiting_allowance(self.row_bytes, self.streams * self.stream_rows)
        rows = self.stream_rows + min(self.waiting_rows, -(-waiting // self.streams))
        return self.streams * _blocks_for(rows * log.row_records, log.block_records)

    def tree_shape(self) -> tuple[int, int, int]:
        """For the priority tree in RAM: the rows under a leaf, a stream's leaves, and all leaves.

        Each is a power of two. A leaf's rows lie in one block, and fit the scratch.
        """
        assert self.priority_log is not None
        most, bucket = min(self.logs[self.priority_log].block_records, _MOST_BUCKET), _LEAST_BUCKET
        while True:
            bucket = min(bucket, most)
            own = _power_above(_blocks_for(self.stream_rows, bucket))
            leaves = own * _power_above(self.streams)
            if leaves <= _TREE_LEAVES or bucket == most or bucket > self.stream_rows:
                return bucket, own, leaves
            bucket *= 2

    def _check(self) -> None:
        schema, logs = self.schema, self.logs
        groups = [log.fields for log in logs[: self.episode_log]]
        bare = _bare_logs(schema, self.packing, groups, self.priority_log is not None)
        unsized = [replace(log, block_records=1, ring_blocks=1, segment_blocks=1) for log in logs]
        if repr(unsized) != repr(bare):
            raise ValueError("the logs do not match their fields")
        stored = {number for number, leaf in enumerate(schema.leaves) if leaf.nbytes}
        placed = sum(len(log.fields) * (1 + log.paired) for log in logs)
        if set(self.locations) != stored or placed != len(stored):
            raise ValueError("the logs do not hold each field once")
        for number, location in self.locations.items():
            encoding, log = self.encodings[number], logs[location.log]
            is_paired = bool(location.part) or encoding.leaf.name in schema.pairs
            if (encoding.depth, is_paired) != (log.depth, log.paired) or (
                location.log and encoding.leaf.name in schema.step_fields
            ):
                raise ValueError(f"{encoding.leaf.path} is in the wrong log")
        for number, log in enumerate(logs):
            for count in (log.block_records, log.ring_blocks, log.segment_blocks):
                if type(count) is not int or not 0 < count < 1 << 62 or count & (count - 1):
                    raise ValueError(f"log {number} has a size that is not a power of two")
            blocks = self.most_blocks(log)
            if not blocks <= self.streams * log.ring_blocks < 1 << 31:
                raise ValueError(f"log {number} has the wrong number of blocks")
            if blocks > log.segment_blocks << 12 or log.segment_blocks * log.block_bytes >> 62:
                raise ValueError(f"log {number} has the wrong segment size")


def _row_bytes(logs: list[Log]) -> int:
    """With nothing shared or compressed."""
    return sum(log.parts * log.frame_bytes for log in logs)


def _bare_logs(
    schema: Schema, packing: Packing, groups: list[list[str]], prioritized: bool
) -> list[Log]:
    """The logs for these groups of leaves, before their blocks have a size."""
    if len(groups) > 1 + _MOST_FRAME_LOGS:
        raise ArgumentError(f"these fields and stacks need more than {_MOST_FRAME_LOGS} frame logs")
    encodings = {encoding.leaf.path: encoding for encoding in packing.encodings(schema)}
    sizes = [sum(encodings[path].frame_bytes for path in paths) for paths in groups]
    frames = []
    for paths, size in zip(groups[1:], sizes[1:], strict=True):
        paired, depth = encodings[paths[0]].leaf.name in schema.pairs, encodings[paths[0]].depth
        is_compressed = packing.compress and size >= _COMPRESSED_BYTES
        frames.append(Log("frames", paths, paired, depth, size, 1 if is_compressed else size))
    step_bytes = LINKS_AT + sum(log.link_bytes for log in frames) + sizes[0]
    fixed = [("episodes", EPISODE.itemsize), ("priorities", PRIORITY.itemsize)][: 1 + prioritized]
    return [
        Log("steps", groups[0], False, 1, step_bytes, step_bytes),
        *frames,
        *(Log(kind, [], False, 1, size, size) for kind, size in fixed),
    ]


def _groups(schema: Schema, encodings: list[FieldEncoding]) -> list[list[str]]:
    """The leaves of the step log and of each frame log. A leaf of no bytes is in none."""
    twins = set(schema.pairs.values())
    encodings = [
        encoding
        for encoding in encodings
        if encoding.leaf.nbytes and encoding.leaf.name not in twins
    ]
    sizes = {encoding.leaf.path: encoding.depth * encoding.frame_bytes for encoding in encodings}
    largest = sorted(sizes, key=lambda path: -sizes[path])[:_MOST_HUGE]
    groups: dict[tuple[str, str, int], list[str]] = {("steps", "", 1): []}
    for leaf, depth, *_ in encodings:
        is_framed = leaf.name in schema.pairs or depth > 1
        if not is_framed and (sizes[leaf.path] < _WIDE_BYTES or leaf.name in schema.step_fields):
            key = ("steps", "", 1)
        elif leaf.path in largest and sizes[leaf.path] >= _HUGE_BYTES:
            key = ("huge", leaf.path, depth)
        else:
            key = ("framed", leaf.name, depth) if is_framed else ("wide", "", 1)
        groups.setdefault(key, []).append(leaf.path)
    return list(groups.values())


def waiting_allowance(row_bytes: int, rows: int) -> int:
    """How many evicted rows may wait for a sync beside `rows` live ones."""
    return max(1, _WAITING_BYTES // row_bytes, rows // _WAITING_SHARE)


def _waiting_rows(row_bytes: int, streams: int, stream_rows: int) -> int:
    """The most evicted rows that one stream may hold. Fewer with many streams: see the table."""
    return waiting_allowance(row_bytes * max(1, streams // 256), stream_rows)


def _block_records(log: Log, stream_rows: int, streams: int, log_count: int) -> int:
    """A block is a small share of its stream, yet the block table stays small at any capacity."""
    stream_bytes = log.depth * log.frame_bytes * stream_rows
    block_bytes = max(
        stream_bytes // max(16, _TABLE_BLOCKS // (streams * log_count)),
        min(stream_bytes // 128, 1 << 20),
        _LEAST_BLOCK_BYTES // log_count,
        # A transition that lies in two blocks takes two reads.
        4 * log.parts * log.frame_bytes if log.depth > 1 or log.is_compressed else 0,
    )
    return 1 << max(0, (block_bytes // log.record_bytes).bit_length() - 1)


def _blocks_for(records: int, block_records: int) -> int:
    """The most blocks that this many consecutive records can touch."""
    return records // block_records + 2


def _power_above(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()
