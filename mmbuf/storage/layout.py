"""Which leaves go in which log, and the sizes of each log's blocks and segments."""

from dataclasses import asdict, dataclass
from typing import Any

from ..schema import STEP_FIELDS, Schema
from .kernels.tables import EPISODE, POINTER_BYTES, POINTERS_AT, PRIORITY

# An unpaired leaf this large leaves the step log, which is mapped first and so should be narrow.
_WIDE_BYTES = 512
# A leaf this large gets a log of its own, so that `fields=` can skip it. Each log costs a read.
_HUGE_BYTES, _MOST_HUGE = 16 * 1024, 8

# Evicted rows wait for a sync before their space is reused. These bound that space.
_WAITING_BYTES, _WAITING_SHARE = 4_000_000, 50

_FIXED_BYTES = {"episodes": EPISODE.itemsize, "priorities": PRIORITY.itemsize}

_TREE_LEAVES, _LEAST_BUCKET, _MOST_BUCKET = 1 << 17, 8, 1 << 15
TREE_NODE_BYTES = 16

_TABLE_BLOCKS = 1 << 16  # about how many blocks a very large buffer has
_SEGMENT_BYTES, _SEGMENT_FILES = 1 << 28, 32


@dataclass(frozen=True)
class Log:
    """One append-only log of fixed-size records, which every stream has."""

    kind: str  # "steps", "frames", "episodes" or "priorities"
    fields: list[str]  # the paths of the leaves in a record, packed in this order
    paired: bool  # whether the record after a transition's own holds its next_ leaves
    record_bytes: int
    block_records: int  # These three are powers of two.
    ring_blocks: int  # the most blocks that one stream can hold at a time
    segment_blocks: int

    @property
    def parts(self) -> int:
        return 2 if self.paired else 1

    @property
    def block_bytes(self) -> int:
        return self.block_records * self.record_bytes


@dataclass(frozen=True)
class Spot:
    """Where a leaf is stored."""

    log: int
    part: int
    offset: int


class Layout:
    """The logs of a schema: the steps, any frames, the episodes, and any priorities."""

    def __init__(self, schema: Schema, logs: list[Log], streams: int, stream_rows: int) -> None:
        self.schema, self.logs, self.streams, self.stream_rows = schema, logs, streams, stream_rows
        self.episode_log = [log.kind for log in logs].index("episodes")
        self.priority_log = self.episode_log + 1 if logs[-1].kind == "priorities" else None
        self.row_bytes = sum(log.parts * log.record_bytes for log in logs)  # with nothing shared
        self.waiting_rows = _waiting_rows(self.row_bytes, streams, stream_rows)
        self.table_shape = (streams, sum(log.ring_blocks for log in logs))
        self.spots: dict[int, Spot] = {}
        for number, log in enumerate(logs):
            offset = _header_bytes(self.episode_log) if number == 0 else 0
            for path in log.fields:
                for part, prefix in enumerate(("", "next_")[: log.parts]):
                    self.spots[schema.numbers[prefix + path]] = Spot(number, part, offset)
                offset += schema.leaves[schema.numbers[path]].nbytes

    @classmethod
    def plan(cls, schema: Schema, streams: int, stream_rows: int, prioritized: bool) -> "Layout":
        groups = _groups(schema)
        sizes = [
            sum(schema.leaves[schema.numbers[path]].nbytes for path in paths) for paths, _ in groups
        ]
        sizes[0] += _header_bytes(len(groups))
        kinds = _kinds(len(groups), prioritized)
        sizes += [_FIXED_BYTES[kind] for kind in kinds[len(groups) :]]
        groups += [([], False)] * (len(kinds) - len(groups))
        row_bytes = sum(size * (1 + pair) for size, (_, pair) in zip(sizes, groups, strict=True))
        most_rows = stream_rows + _waiting_rows(row_bytes, streams, stream_rows)
        segment_bytes = max(_SEGMENT_BYTES, row_bytes * most_rows * streams // _SEGMENT_FILES)
        logs = []
        for kind, size, (paths, paired) in zip(kinds, sizes, groups, strict=True):
            block_records = _block_records(size, stream_rows, streams, len(groups))
            ring_blocks = _power_above(_blocks_for(most_rows * (1 + paired), block_records))
            segment_blocks = _power_above(segment_bytes // (block_records * size))
            logs.append(Log(kind, paths, paired, size, block_records, ring_blocks, segment_blocks))
        return cls(schema, logs, streams, stream_rows)

    @classmethod
    def from_json(cls, encoded: Any, schema: Schema, streams: int, stream_rows: int) -> "Layout":
        """Raises `ValueError`, `TypeError` or `KeyError` unless the kernels can trust it."""
        layout = cls(schema, [Log(**log) for log in encoded], streams, stream_rows)
        layout._check()
        return layout

    def to_json(self) -> Any:
        return [asdict(log) for log in self.logs]

    def most_blocks(self, log: Log) -> int:
        """How many blocks all streams together can come to hold in `log`."""
        rows = self.stream_rows + self.waiting_rows
        return self.streams * _blocks_for(rows * log.parts, log.block_records)

    def tree_shape(self) -> tuple[int, int, int]:
        """For the priority tree in RAM: the rows under a leaf, a stream's leaves, and all leaves.

        Each is a power of two. A leaf's rows lie in one block, and fit the scratch.
        """
        most, bucket = min(self.logs[-1].block_records, _MOST_BUCKET), _LEAST_BUCKET
        while True:
            bucket = min(bucket, most)
            own = _power_above(_blocks_for(self.stream_rows, bucket))
            leaves = own * _power_above(self.streams)
            if leaves <= _TREE_LEAVES or bucket == most or bucket > self.stream_rows:
                return bucket, own, leaves
            bucket *= 2

    def _check(self) -> None:
        leaves, kinds = self.schema.leaves, [log.kind for log in self.logs]
        if kinds != _kinds(self.episode_log, self.priority_log is not None):
            raise ValueError("the logs are out of order")
        if any(log.fields or log.paired for log in self.logs[self.episode_log :]):
            raise ValueError("a field is in the episode or priority log")
        stored = {number for number, leaf in enumerate(leaves) if leaf.nbytes}
        placed = sum(len(log.fields) * log.parts for log in self.logs)
        if self.logs[0].paired or set(self.spots) != stored or placed != len(stored):
            raise ValueError("the logs do not hold each field once")
        if any(spot.log for n, spot in self.spots.items() if leaves[n].name in STEP_FIELDS):
            raise ValueError("an end flag or the reward is outside the step log")
        for number, log in enumerate(self.logs):
            members = [leaves[self.schema.numbers[path]] for path in log.fields]
            size = sum(leaf.nbytes for leaf in members)
            size += _FIXED_BYTES.get(log.kind, 0) if number else _header_bytes(self.episode_log)
            if size == 0 or type(log.record_bytes) is not int or log.record_bytes != size:
                raise ValueError(f"log {number} has the wrong record size")
            if any((leaf.name in self.schema.pairs) != log.paired for leaf in members):
                raise ValueError(f"log {number} pairs the wrong fields")
            for count in (log.block_records, log.ring_blocks, log.segment_blocks):
                if type(count) is not int or not 0 < count < 1 << 40 or count & (count - 1):
                    raise ValueError(f"log {number} has a size that is not a power of two")
            blocks = self.most_blocks(log)
            if not blocks <= self.streams * log.ring_blocks < 1 << 31:
                raise ValueError(f"log {number} has the wrong number of blocks")
            if blocks > log.segment_blocks << 12 or log.segment_blocks * log.block_bytes >> 62:
                raise ValueError(f"log {number} has the wrong segment size")


def _kinds(field_logs: int, prioritized: bool) -> list[str]:
    return ["steps", *["frames"] * (field_logs - 1), "episodes", *["priorities"] * prioritized]


def _header_bytes(field_logs: int) -> int:
    return POINTERS_AT + POINTER_BYTES * (field_logs - 1)


def _groups(schema: Schema) -> list[tuple[list[str], bool]]:
    """The leaves of each log, and whether they are paired. A leaf of no bytes is in none."""
    twins = {f"next_{name}" for name in schema.pairs}
    leaves = [leaf for leaf in schema.leaves if leaf.nbytes and leaf.name not in twins]
    by_size = sorted(leaves, key=lambda leaf: -leaf.nbytes)
    huge = {leaf.path for leaf in by_size[:_MOST_HUGE] if leaf.nbytes >= _HUGE_BYTES}
    groups: dict[tuple[str, str], tuple[list[str], bool]] = {("steps", ""): ([], False)}
    for leaf in leaves:
        paired = leaf.name in schema.pairs
        if not paired and (leaf.nbytes < _WIDE_BYTES or leaf.name in STEP_FIELDS):
            key = ("steps", "")
        elif leaf.path in huge:
            key = ("huge", leaf.path)
        else:
            key = ("pair", leaf.name) if paired else ("wide", "")
        groups.setdefault(key, ([], paired))[0].append(leaf.path)
    return list(groups.values())


def waiting_allowance(row_bytes: int, rows: int) -> int:
    """How many evicted rows may wait for a sync beside `rows` live ones."""
    return max(1, _WAITING_BYTES // row_bytes, rows // _WAITING_SHARE)


def _waiting_rows(row_bytes: int, streams: int, stream_rows: int) -> int:
    """The most evicted rows that one stream may hold. Fewer with many streams: see the table."""
    return waiting_allowance(row_bytes * max(1, streams // 256), stream_rows)


def _block_records(record_bytes: int, stream_rows: int, streams: int, log_count: int) -> int:
    """A block is a small share of its stream, yet the block table stays small at any capacity."""
    stream_bytes = record_bytes * stream_rows
    block_bytes = max(
        stream_bytes // max(16, _TABLE_BLOCKS // (streams * log_count)),
        min(stream_bytes // 128, 1 << 20),
        32 * 1024 // log_count,
    )
    return 1 << max(0, (block_bytes // record_bytes).bit_length() - 1)


def _blocks_for(records: int, block_records: int) -> int:
    """The most blocks that this many consecutive records can touch."""
    return records // block_records + 2


def _power_above(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()
