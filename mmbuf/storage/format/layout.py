"""Which leaves go in which log, and the sizes of each log's blocks and segments."""

from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ...arguments import whole_number
from ...errors import ArgumentError
from ...fields.encodings import REFERENCE, FieldEncoding
from ...fields.packing import Packing
from ...fields.schema import Schema
from ...fields.values import Array, Bytes, Int64s
from ..kernels.tables import (
    APART,
    EPISODE,
    FIRST_FRAME_LOG,
    LINK_SHIFT,
    LINKS_AT,
    PACKED_LINK_BYTES,
    PLAIN_LINK_BYTES,
    PRIORITY,
    SERIAL_MASK,
    SHARED,
    SIZE_BYTES,
    VALUES_AT,
)

UNLIMITED = SERIAL_MASK // 2  # as a capacity, of the buffer and of each stream

# An unpaired leaf this large leaves the step log, which is mapped first and so should be narrow.
_WIDE_BYTES = 512
# A leaf this large gets a log of its own, so that `fields=` can skip it. Each log costs a read.
_HUGE_BYTES, _MOST_HUGE = 16 * 1024, 8
# A smaller frame is not compressed: it would gain little, and cost ten bytes.
_COMPRESSED_BYTES = 256
_MOST_FRAME_LOGS = 32

# Evicted rows wait for a sync before their space is reused. These bound that space.
_WAITING_BYTES, _WAITING_SHARE = 4_000_000, 50
# Many streams in step add a row each in the time that one adds a few, so a sync spans more rows.
MANY_STREAMS, _WAITING_STEPS, _MANY_WAITING_SHARE = 64, 64, 9

_TREE_LEAVES, _LEAST_BUCKET, _MOST_BUCKET = 1 << 17, 16, 1 << 15
TREE_NODE_BYTES = 16

_TABLE_BLOCKS = 1 << 13  # about how many blocks a very large buffer has
_LEAST_BLOCK_BYTES, _ALL_LEAST_BYTES = (
    32 * 1024,
    1 << 22,
)  # for a stream's logs, and for all streams
_SEGMENT_BYTES, _SEGMENT_FILES, MOST_SEGMENTS = 1 << 34, 32, 1 << 12
_FIRST_RING_ENTRIES = 1 << 15  # in a log's first table, unless its usual blocks need more
# Sizes are chosen as if an unlimited buffer took so much, and a variable value that is no image.
_UNLIMITED_BYTES, _GUESSED_VALUE_BYTES, _GUESSED_IMAGE_RATIO = 1 << 35, 1024, 8
_BYTE_BLOCK_BYTES = 1 << 12, 1 << 22, 1 << 26  # the least, the most, and the least for all streams
# A tail saves system calls for records so small that those cost more than copying does.
_TAIL_BYTES, _ALL_TAILS_BYTES, _LEAST_TAIL_RECORDS = 1 << 14, 13_000_000, 4
SCATTERED_BYTES = 2048  # Frames of this size are read straight into a batch, and have no tails.


@dataclass(frozen=True)
class Log:
    """One append-only log of fixed-size records, which every stream has."""

    kind: str  # "steps", "frames", "episodes", "priorities", "values", "versions" or "bytes"
    fields: list[str]  # the paths of the leaves in a frame, packed in this order
    paired: bool  # whether it holds their next_ twins too
    depth: int  # the frames in a value
    frame_bytes: int
    record_bytes: int  # A record is a frame, or one byte where frames are compressed.
    codec: str | None = None
    block_records: int = 1  # These four are powers of two.
    ring_blocks: int = 1  # the blocks that a stream can hold in the first block table
    segment_blocks: int = 1
    tail_records: int = 0  # or zero

    @property
    def is_compressed(self) -> bool:
        return self.codec is not None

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
    """The logs of a schema, in the order that `kernels/tables.py` gives."""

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
        self.values_log = kinds.index("values") if "values" in kinds else None
        self.byte_log = kinds.index("bytes") if "bytes" in kinds else None
        self.variable_leaves = [n for n, each in enumerate(self.encodings) if each.is_variable]
        self.frame_logs = range(FIRST_FRAME_LOG, self.episode_log)
        self.row_bytes, self.waiting_rows = _row_bytes(logs), waiting_rows
        # Where each log's link is in a step record; and last, where the step's fields begin.
        self.links_at = list(accumulate((log.link_bytes for log in logs), initial=LINKS_AT))
        self.locations: dict[int, FieldLocation] = {}
        for number, log in enumerate(logs):
            offset = {"steps": self.links_at[-1], "values": VALUES_AT}.get(log.kind, 0)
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
        bare = cls(schema, packing, logs, streams, stream_rows, 1)
        rows, narrow_logs = bare._expected_rows, bare.episode_log
        segment_bytes = max(_SEGMENT_BYTES, bare.row_bytes * rows * streams // _SEGMENT_FILES)
        for number, log in enumerate(logs):
            records = _block_records(log, bare._expected_bytes(log) * rows, streams, narrow_logs)
            segment_blocks = _power_above(segment_bytes // (records * log.record_bytes))
            logs[number] = replace(log, block_records=records, segment_blocks=segment_blocks)
        return bare._with_logs(_with_tails(logs, streams), streams, stream_rows)

    def resized(self, streams: int, stream_rows: int, blocks: list[int]) -> "Layout":
        """The same blocks for another capacity. Each log has so many `blocks` now."""
        logs = self.logs if streams == self.streams else _with_tails(self.logs, streams)
        logs = [  # Within its first segment, a log's places do not depend on the segments' size.
            replace(log, segment_blocks=_power_above(_SEGMENT_BYTES // log.block_bytes))
            if count < log.segment_blocks < _SEGMENT_BYTES // log.block_bytes
            else log
            for log, count in zip(logs, blocks, strict=True)
        ]
        return self._with_logs(logs, streams, stream_rows)

    @classmethod
    def from_json(
        cls, encoded: Any, schema: Schema, packing: Packing, streams: int, stream_rows: int
    ) -> "Layout":
        """Raises `ValueError`, `TypeError` or `KeyError` unless the kernels can trust it."""
        logs = [  # Version 1 had one codec, and did not name it for each log.
            Log(**{"codec": packing.compress if _differ(log) else None, **log})
            for log in encoded["logs"]
        ]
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

    def references(self, steps: Bytes) -> Array:
        """Where some step records' values are in the byte log, as (rows, variable leaves)."""
        starts = np.array([self.locations[number].offset for number in self.variable_leaves])
        places = (starts[:, np.newaxis] + np.arange(REFERENCE.itemsize)).ravel()
        return np.ascontiguousarray(steps[:, places]).view(REFERENCE)

    @property
    def is_unlimited(self) -> bool:
        return self.stream_rows == UNLIMITED

    @property
    def most_rows(self) -> int:
        """The most rows that a stream can have on the disk, which it has only under a lease."""
        return 2 * self.stream_rows + self.waiting_rows

    def most_blocks(self, log: Log) -> int:
        """How many blocks all streams together can come to hold in `log`."""
        return self.streams * _blocks_for(self.most_rows * log.row_records, log.block_records)

    def usual_blocks(self, log: Log, stream_rows: int) -> int:
        """The same for streams of so many rows, with the evicted ones that a writer may keep."""
        waiting = waiting_allowance(self.row_bytes, self.streams * stream_rows, self.streams)
        rows = stream_rows + min(self.waiting_rows, -(-waiting // self.streams))
        return self.streams * _blocks_for(rows * log.row_records, log.block_records)

    def tree_shape(self, stream_rows: int) -> tuple[int, int, int]:
        """For the priority tree in RAM: the rows under a leaf, a stream's leaves, and all leaves.

        Each is a power of two. A leaf's rows lie in one block, and fit the scratch.
        """
        assert self.priority_log is not None
        most, bucket = min(self.logs[self.priority_log].block_records, _MOST_BUCKET), _LEAST_BUCKET
        while True:
            bucket = min(bucket, most)
            own = _power_above(_blocks_for(stream_rows, bucket))
            leaves = own * _power_above(self.streams)
            if leaves <= _TREE_LEAVES or bucket == most or bucket > stream_rows:
                return bucket, own, leaves
            bucket *= 2

    @property
    def _expected_rows(self) -> int:
        """Of a stream."""
        if not self.is_unlimited:
            return self.stream_rows
        return max(1, _UNLIMITED_BYTES // self.streams // sum(map(self._expected_bytes, self.logs)))

    def _expected_bytes(self, log: Log) -> int:
        """Of a row."""
        if log.kind != "bytes":
            return log.depth * log.frame_bytes
        leaves = [self.schema.leaves[number] for number in self.variable_leaves]
        return sum(
            max(_GUESSED_VALUE_BYTES, leaf.nbytes // _GUESSED_IMAGE_RATIO) for leaf in leaves
        )

    def _with_logs(self, logs: list[Log], streams: int, stream_rows: int) -> "Layout":
        """With rings for all that a stream could hold or, if that is much, is likely to."""
        layout = Layout(self.schema, self.packing, list(logs), streams, stream_rows, 1)
        rows = layout._expected_rows
        layout.waiting_rows = _waiting_rows(layout.row_bytes, streams, rows)
        for number, log in enumerate(logs):
            most, likely = layout.most_blocks(log) // streams, 1
            if not (layout.is_unlimited or log.kind in ("bytes", "episodes") or log.is_compressed):
                likely = _blocks_for(rows + rows // 4, log.block_records)
            if layout.is_unlimited or log.kind == "bytes":
                most = _FIRST_RING_ENTRIES // 64
            blocks = min(most, max(likely, 4, _FIRST_RING_ENTRIES // streams))
            layout.logs[number] = replace(log, ring_blocks=_power_above(blocks))
        return layout

    def _check(self) -> None:
        schema, logs = self.schema, self.logs
        groups = [log.fields for log in logs[: self.episode_log]]
        bare = _bare_logs(schema, self.packing, groups, self.priority_log is not None)
        sizes = {"block_records": 1, "ring_blocks": 1, "segment_blocks": 1, "tail_records": 0}
        unsized = [replace(log, **sizes) for log in logs]  # type: ignore[arg-type]
        if repr(unsized) != repr(bare):
            raise ValueError("the logs do not match their fields")
        stored = {number for number, leaf in enumerate(schema.leaves) if leaf.nbytes}
        placed = sum(len(log.fields) * (1 + log.paired) for log in logs)
        if set(self.locations) != stored or placed != len(stored):
            raise ValueError("the logs do not hold each field once")
        for number, location in self.locations.items():
            encoding, log = self.encodings[number], logs[location.log]
            is_paired = bool(location.part) or encoding.leaf.name in schema.pairs
            is_framed = log.kind == "frames"
            if (
                (encoding.depth, is_paired and not encoding.is_variable) != (log.depth, log.paired)
                or (
                    is_framed and (encoding.leaf.name in schema.step_fields or encoding.is_variable)
                )
                or encoding.is_mutable != (log.kind == "values")
            ):
                raise ValueError(f"{encoding.leaf.path} is in the wrong log")
        for number, log in enumerate(logs):
            tail = log.tail_records or 1
            for count in (log.block_records, log.ring_blocks, log.segment_blocks, tail):
                if type(count) is not int or not 0 < count < 1 << 62 or count & (count - 1):
                    raise ValueError(f"log {number} has a size that is not a power of two")
            if self.streams * log.ring_blocks >= 1 << 31:
                raise ValueError(f"log {number} has the wrong number of blocks")
            if log.segment_blocks * log.block_bytes >> 62:
                raise ValueError(f"log {number} has the wrong segment size")
            if log.tail_records and not (_may_have_tails(log) and tail <= log.block_records):
                raise ValueError(f"log {number} has the wrong tails")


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
        codec = encodings[paths[0]].codec if size >= _COMPRESSED_BYTES else None
        frames.append(Log("frames", paths, paired, depth, size, 1 if codec else size, codec))

    def plain(kind: str, size: int, paths: list[str] | None = None) -> Log:
        return Log(kind, paths or [], False, 1, size, size)

    step_bytes = LINKS_AT + sum(log.link_bytes for log in frames) + sizes[0]
    logs = [plain("steps", step_bytes, groups[0]), *frames, plain("episodes", EPISODE.itemsize)]
    logs += [plain("priorities", PRIORITY.itemsize)] * prioritized
    if mutable := [path for path, encoding in encodings.items() if encoding.is_mutable]:
        size = VALUES_AT + sum(encodings[path].frame_bytes for path in mutable)
        logs += [plain("values", size, mutable), plain("values", size), plain("versions", 8)]
    return logs + [plain("bytes", 1)] * any(each.is_variable for each in encodings.values())


def _groups(schema: Schema, encodings: list[FieldEncoding]) -> list[list[str]]:
    """The leaves of the step log and of each frame log. A leaf of no bytes is in none."""
    twins = set(schema.pairs.values())
    encodings = [
        each
        for each in encodings
        if each.is_variable
        or (each.leaf.nbytes and not (each.leaf.name in twins or each.is_mutable))
    ]
    sizes = {encoding.leaf.path: encoding.depth * encoding.frame_bytes for encoding in encodings}
    largest = sorted(sizes, key=lambda path: -sizes[path])[:_MOST_HUGE]
    groups: dict[tuple[Any, ...], list[str]] = {("steps",): []}
    for encoding in encodings:
        leaf, form = encoding.leaf, (encoding.depth, encoding.codec)
        is_framed = (leaf.name in schema.pairs or encoding.depth > 1) and not encoding.is_variable
        key: tuple[Any, ...]
        if not is_framed and (sizes[leaf.path] < _WIDE_BYTES or leaf.name in schema.step_fields):
            key = ("steps",)
        elif leaf.path in largest and sizes[leaf.path] >= _HUGE_BYTES:
            key = ("huge", leaf.path)
        else:
            key = ("framed", leaf.name, *form) if is_framed else ("wide", *form)
        groups.setdefault(key, []).append(leaf.path)
    return list(groups.values())


def _differ(log: Any) -> bool:
    return bool(log["record_bytes"] != log["frame_bytes"])


def waiting_allowance(row_bytes: int, rows: int, streams: int = 1) -> int:
    """How many evicted rows may wait for a sync beside `rows` live ones of so many streams."""
    in_step = min(rows // _MANY_WAITING_SHARE, _WAITING_STEPS * streams) * (streams >= MANY_STREAMS)
    return max(1, _WAITING_BYTES // row_bytes, rows // _WAITING_SHARE, in_step)


def _waiting_rows(row_bytes: int, streams: int, stream_rows: int) -> int:
    """The most evicted rows that one stream may hold. Fewer with many streams: see the table."""
    in_step = waiting_allowance(row_bytes, streams * stream_rows, streams) // streams
    return max(in_step, waiting_allowance(row_bytes * max(1, streams // 256), stream_rows))


def _block_records(log: Log, stream_bytes: int, streams: int, log_count: int) -> int:
    """A block is a small share of its stream, yet the block table stays small at any capacity."""
    least, most, for_all = _BYTE_BLOCK_BYTES
    block_bytes = max(
        stream_bytes // max(16, _TABLE_BLOCKS // (streams * log_count)),
        min(stream_bytes // 128, 1 << 20),
        min(_LEAST_BLOCK_BYTES, _ALL_LEAST_BYTES // streams) // log_count,
        # A transition that lies in two blocks takes two reads.
        4 * log.parts * log.frame_bytes if log.depth > 1 or log.is_compressed else 0,
        min(max(least, for_all // streams), most) if log.kind == "bytes" else 0,
    )
    return _power_below(block_bytes // log.record_bytes)


def _may_have_tails(log: Log) -> bool:
    is_small = log.is_compressed or log.frame_bytes < SCATTERED_BYTES
    return log.kind in ("steps", "frames") and is_small


def _with_tails(logs: list[Log], streams: int) -> list[Log]:
    count = sum(map(_may_have_tails, logs))
    size = min(_TAIL_BYTES, _ALL_TAILS_BYTES // streams // max(1, count))

    def records(log: Log) -> int:
        fitting = min(log.block_records, _power_below(size // log.record_bytes))
        return fitting if _may_have_tails(log) and fitting >= _LEAST_TAIL_RECORDS else 0

    return [replace(log, tail_records=records(log)) for log in logs]


def _blocks_for(records: int, block_records: int) -> int:
    """The most blocks that this many consecutive records can touch."""
    return records // block_records + 2


def _power_above(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()


def _power_below(count: int) -> int:
    return 1 << max(0, count.bit_length() - 1)
