"""A buffer's logs, and where each leaf is in them. `planning.py` chooses them for a new one."""

from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ...arguments import whole_number
from ...errors import ArgumentError
from ...fields.encodings import REFERENCE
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

# A smaller frame is not compressed: it would gain little, and cost ten bytes.
_COMPRESSED_BYTES = 256
_MOST_FRAME_LOGS, MOST_SEGMENTS = 32, 1 << 12  # the second of each log

_TREE_LEAVES, _LEAST_BUCKET, _MOST_BUCKET = 1 << 17, 16, 1 << 15
TREE_NODE_BYTES = 16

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
    def may_have_tails(self) -> bool:
        is_small = self.is_compressed or self.frame_bytes < SCATTERED_BYTES
        return self.kind in ("steps", "frames") and is_small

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
        return self.streams * blocks_for(self.most_rows * log.row_records, log.block_records)

    def tree_shape(self, stream_rows: int) -> tuple[int, int, int]:
        """For the priority tree in RAM: the rows under a leaf, a stream's leaves, and all leaves.

        Each is a power of two. A leaf's rows lie in one block, and fit the scratch.
        """
        assert self.priority_log is not None
        most, bucket = min(self.logs[self.priority_log].block_records, _MOST_BUCKET), _LEAST_BUCKET
        while True:
            bucket = min(bucket, most)
            own = power_above(blocks_for(stream_rows, bucket))
            leaves = own * power_above(self.streams)
            if leaves <= _TREE_LEAVES or bucket == most or bucket > stream_rows:
                return bucket, own, leaves
            bucket *= 2

    def _check(self) -> None:
        schema, logs = self.schema, self.logs
        groups = [log.fields for log in logs[: self.episode_log]]
        bare = bare_logs(schema, self.packing, groups, self.priority_log is not None)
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
            if log.tail_records and not (log.may_have_tails and tail <= log.block_records):
                raise ValueError(f"log {number} has the wrong tails")


def _row_bytes(logs: list[Log]) -> int:
    """With nothing shared or compressed."""
    return sum(log.parts * log.frame_bytes for log in logs)


def bare_logs(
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


def _differ(log: Any) -> bool:
    return bool(log["record_bytes"] != log["frame_bytes"])


def blocks_for(records: int, block_records: int) -> int:
    """The most blocks that this many consecutive records can touch."""
    return records // block_records + 2


def power_above(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()
