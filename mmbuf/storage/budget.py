"""The memory budget, and how it is shared between maps and working space.

Resident memory is bounded by construction: a handle never maps more than its share, and whatever
is not mapped goes through positional reads and writes, which leave nothing resident.
"""

from dataclasses import dataclass

from ..arguments import format_size, parse_size
from ..errors import ArgumentError
from ..fields.schema import Schema
from . import system
from .format.layout import TREE_NODE_BYTES, Layout
from .kernels.frames import zstd
from .kernels.tables import COUNTERS, JOURNAL_IDS, STEP_LOG

MINIMUM = 32_000_000
_AUTO_MOST = 1 << 30
_WORK_LEAST, _WORK_MOST = 26_000_000, 128_000_000
# The rows' worth of memory that staging, scratch and an export need, however large a row is.
_WORK_ROWS = 16
_ZSTD_BYTES = 1_000_000  # for its contexts
# Of the memory still free, a log's map may take one part in so many. The episode log could come to
# have a record for each row, but seldom does.
_PARTS = {"episodes": 16, "priorities": 2, "steps": 1}


def dataset_bytes(schema: Schema) -> int:
    """What HDF5 takes to keep a dataset open for each leaf, on both sides of a conversion."""
    return 40_000 * max(0, len(schema.leaves) - 32)


@dataclass(frozen=True)
class Budget:
    """`total` bytes, or no bound if that is None. A budget with `maps` off maps no segment."""

    total: int | None
    maps: bool = True

    @classmethod
    def parse(cls, memory: int | str | None, *, maps: bool = True) -> "Budget":
        if memory is None:
            return cls(None, maps)
        if memory == "auto":
            return cls(max(MINIMUM, min(system.available_memory() // 4, _AUTO_MOST)), maps)
        total = parse_size("memory", memory)
        if total < MINIMUM:
            raise ArgumentError(
                f"memory must be at least {format_size(MINIMUM)}, not {format_size(total)}"
            )
        return cls(total, maps)

    @property
    def work(self) -> int:
        """The bytes that are never mapped, but kept for staging and for export or import."""
        if self.total is None:
            return _WORK_MOST
        return min(max(_WORK_LEAST, self.total // 4), _WORK_MOST)

    def require(self, schema: Schema, index_bytes: int = 0) -> int:
        """Refuse rows or an index too large for the budget. Returns the bytes set aside."""
        row_bytes = schema.row_bytes
        beside = index_bytes + _WORK_ROWS * max(0, row_bytes - 500_000) + dataset_bytes(schema)
        if self.total is not None and self.work + beside > self.total:
            least = max(_WORK_LEAST + beside, min(beside * 4 // 3, beside + _WORK_MOST))
            raise ArgumentError(
                f"memory={format_size(self.total)} is too little for transitions of "
                f"{format_size(row_bytes)} in {len(schema.leaves):,} arrays, and an index of "
                f"{format_size(index_bytes)}; "
                f"allow at least {least // 10**6 + 1} MB"
            )
        return self.work + beside

    def mapped_records(self, layout: Layout) -> list[int]:
        """How many records of each log to map: the narrow logs first, then the frames evenly."""
        streams, entries = layout.table_shape
        # Beside the block table are the blocks' owners, and an export's own map of it.
        index_bytes = streams * (3 * 4 * entries + 2 * 8 * COUNTERS + 64 * len(layout.logs) + 32)
        if layout.priority_log is not None:
            index_bytes += 2 * layout.tree_shape()[2] * TREE_NODE_BYTES + 8 * JOURNAL_IDS
        quantizers = {
            encoding.quantizer for encoding in layout.encodings if encoding.quantizer is not None
        }
        index_bytes += 2 * sum(quantizer.table_bytes for quantizer in quantizers)
        if layout.packing.compress == "zstd":
            zstd()  # which raises if it is not installed
            index_bytes += _ZSTD_BYTES
        set_aside = self.require(layout.schema, index_bytes)
        blocks = layout.most_blocks if self.total is None else layout.usual_blocks
        shares = [blocks(log) * log.block_bytes for log in layout.logs]
        if self.total is not None or not self.maps:
            free = self.total - set_aside if self.maps and self.total else 0
            free -= free // 256  # Page tables take a 512th of what is mapped.
            frames = layout.frame_logs
            for number in (*range(layout.episode_log, len(shares)), STEP_LOG):
                shares[number] = min(shares[number], free // _PARTS[layout.logs[number].kind])
                free -= shares[number]
            wanted = sum(shares[number] for number in frames)
            for number in frames:
                shares[number] = min(shares[number], free * shares[number] // wanted)
        return [share // log.record_bytes for share, log in zip(shares, layout.logs, strict=True)]
