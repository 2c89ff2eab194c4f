"""What the writer and its kernels share."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...fields.values import Bytes, Int64s
from .jit import helper
from .machine import start_of
from .tables import LAST, NO_NEXT, TERMINAL, Records

# A staged flag that is never stored: the caller said that this row starts no episode.
NOT_FIRST = 16

# What the next row of a stream follows.
NOTHING, OPEN_EPISODE, CLOSED_EPISODE, UNDRAWABLE_ROW = range(4)

# A stream's cursors in one log, as record numbers; and its newest row's link and count of records.
HEAD, RESERVED, WANTED, LAST_LINK, LAST_RECORDS = range(5)
CURSORS = 5


class WriteState(NamedTuple):
    """The writer's own state. Nothing in it is read from or written to the disk."""

    stage: Bytes  # for each log in turn, an array (rows, parts, frame bytes)
    starts: Int64s  # (logs, 2): where that array starts in the stage, and the records to write
    end_flags: Records  # END_FLAG, (agents, roles); a size of zero where the schema lacks the flag
    cursors: Int64s  # (streams, logs, CURSORS)
    follows: Bytes  # (streams,)
    returns: NDArray[np.float64]  # (streams,): of the newest episode so far, or NaN if unknown
    rewards: NDArray[np.float64]  # the sum of each staged row's rewards
    streams: Int64s  # the stream of each staged run
    ids: Int64s  # the id that each staged row got
    digests: Int64s  # (logs, twice the most parts): of one row's frames, then of those it passes on


@helper
def staged(logs: Records, writer: WriteState, number: int, row: int) -> int:
    row_bytes = logs[number].parts * logs[number].frame_bytes
    address: int = start_of(writer.stage) + writer.starts[number, 0] + row * row_bytes
    return address


@helper
def outgoing(writer: WriteState, number: int) -> int:
    """Where a run's new records for a frame log are put together."""
    address: int = start_of(writer.stage) + writer.starts[number, 1]
    return address


@helper
def what_follows(flags: int) -> int:
    if flags & (NO_NEXT | TERMINAL) == NO_NEXT:
        return UNDRAWABLE_ROW
    return CLOSED_EPISODE if flags & LAST else OPEN_EPISODE
