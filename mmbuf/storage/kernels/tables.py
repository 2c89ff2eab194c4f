"""The numbers and tables that Python and the kernels share. `docs/format.md` explains them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Int64s = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Records = NDArray[Any]

HEADER_BYTES = 4096  # of every .npy file, so that the data starts on a page

# An id is stream, era and position, from the high bits to the low.
ERA_SHIFT, STREAM_SHIFT = 40, 47
POSITION_MASK = (1 << ERA_SHIFT) - 1
ERA_MASK = (1 << (STREAM_SHIFT - ERA_SHIFT)) - 1
MAX_STREAMS = 1 << (63 - STREAM_SHIFT)

# The columns of a stream's counters, which fill one cache line.
COMMITTED, DURABLE, FLOOR, ERA, EPISODES, DURABLE_EPISODES, EPISODE_FLOOR = range(7)
COUNTERS = 8

# A step record starts with a checksum, flags, an era, and a pointer into each frame log.
FLAGS_AT, ERA_AT, POINTERS_AT = 4, 5, 6
POINTER_BYTES = 6
FIRST, LAST, TERMINAL, NO_NEXT = 1, 2, 4, 8

# A record of the episode log. The mark is its first row's era and position, and then one bit:
# whether the row before may not be drawn. The return is that of the episode before, or NaN.
EPISODE = np.dtype([("mark", "<i8"), ("previous_return", "<f8")])
MARK_MASK = (1 << STREAM_SHIFT) - 1

# A record of the priority log. The mass is priority ** alpha, negated if the row may not be drawn.
PRIORITY = np.dtype([("priority", "<f4"), ("mass", "<f4")])
MASS_SIGN = -1 << 63

# What a kernel returns. A negative status is an errno.
OK = 0
UNKNOWN_BLOCK = 1  # The block table points nowhere, or past the files as this handle knows them.
GONE = 2  # The row is not held, or its blocks were released while it was being copied.
CORRUPT = 3
UNDRAWABLE = 4
NO_ROOM = 5

LOG = np.dtype(
    [
        ("record_bytes", "i8"),
        ("parts", "i8"),  # records that one transition uses: two for a pair
        ("is_observation", "i8"),  # whether a difference from the previous row is a break
        ("block_shift", "i8"),  # log2 of the records in a block
        ("segment_shift", "i8"),  # log2 of the records in a segment
        ("ring_start", "i8"),  # this log's first column in the block table
        ("ring_mask", "i8"),
        ("first_segment", "i8"),  # this log's first row in the segment table
        ("blocks", "i8"),  # how many the open segments hold
        ("mapped_records", "i8"),  # these first ones are reached through a map
        ("was_cold", "i8"),  # whether the last read had to wait for the disk
    ]
)
SEGMENT = np.dtype([("descriptor", "i8"), ("address", "i8")])

# One array of a batch. With n rows, it starts at n * start in its allocation.
COLUMN = np.dtype(
    [
        ("log", "i8"),
        ("part", "i8"),
        ("offset", "i8"),
        ("size", "i8"),
        ("start", "i8"),
    ]
)

# One element of an end flag in the step record. It is set if any bit under the mask is.
END_FLAG = np.dtype([("offset", "i8"), ("size", "i8"), ("mask", "i8")])


class Disk(NamedTuple):
    """All that a kernel needs to find a record."""

    counters: Int64s  # (streams, COUNTERS), mapped from the folder
    hidden: Int64s  # (streams, 3): in era [0], this handle takes [1] rows and [2] episodes as all
    stream_rows: int
    table: NDArray[np.int32]  # (streams, ring entries): a block's slot plus one, also mapped
    logs: Records  # LOG: the step log, the frame logs, the episode log, and any priority log
    episode_log: int
    segments: Records  # SEGMENT
    scratch: Bytes  # room for the records of at least one transition from any one log
