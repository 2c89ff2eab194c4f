"""Kernels for the priority tree.

The priorities themselves are on disk. A leaf of the tree sums a *bucket* of consecutive rows, and
each stream's buckets form a ring under one node. Every node is always computed afresh from its
children, so the tree cannot drift. Each kernel returns a status; on GONE, call it again.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..storage.kernels.jit import helper, kernel
from ..storage.kernels.machine import load64, load_float32, prefetch, start_of, store64, unsigned
from ..storage.kernels.records import address_of, announce, bounds_of, peek, place_of, transfer
from ..storage.kernels.tables import (
    CORRUPT,
    FLOOR,
    GONE,
    MASS_SIGN,
    OK,
    POSITION_MASK,
    STREAM_SHIFT,
    Disk,
    Int64s,
    Records,
)
from .random import random_fraction

# The sum and the least of the positive masses below a node, and the greatest priority.
NODE = np.dtype([("total", "f8"), ("least", "f4"), ("greatest", "f4")])


class Tree(NamedTuple):
    nodes: Records  # NODE; the root is 1, and the children of n are 2n and 2n + 1
    seen: Int64s  # (streams, 2): the oldest and end position that the leaves stand for
    bucket_shift: int  # log2 of the rows in a bucket
    ring_shift: int  # log2 of the leaves of a stream


@helper
def _leaf_of(tree: Tree, stream: int, position: int) -> int:
    ring = (position >> tree.bucket_shift) & ((1 << tree.ring_shift) - 1)
    return len(tree.nodes) // 2 + (stream << tree.ring_shift) + ring


@helper
def _rows_of(tree: Tree, leaf: int) -> tuple[int, int, int]:
    """A leaf's stream, and the range of positions under it, which may be empty."""
    stream = (leaf - len(tree.nodes) // 2) >> tree.ring_shift
    oldest, end = tree.seen[stream, 0], tree.seen[stream, 1]
    first = oldest >> tree.bucket_shift
    bucket = first + ((leaf - first) & ((1 << tree.ring_shift) - 1))
    start = bucket << tree.bucket_shift
    return stream, max(start, oldest), min(start + (1 << tree.bucket_shift), end)


@helper
def _fault(disk: Disk, stream: int, position: int, status: int) -> int:
    return GONE if position < disk.counters[stream, FLOOR] else status


@helper
def _request(disk: Disk, tree: Tree, leaf: int) -> None:
    """Start fetching a leaf's priorities: into the processor's cache, or from the disk."""
    log, (stream, start, stop) = disk.logs[-1], _rows_of(tree, leaf)
    place = place_of(disk.table, log, stream, start)
    if place < 0 or stop <= start:
        return
    if place + stop - start <= log.mapped_records:
        prefetch(address_of(disk.segments, log, place))
        prefetch(address_of(disk.segments, log, place + stop - start - 1))
    else:
        announce(disk.segments, log, place, stop - start)


@helper
def _sum_leaf(disk: Disk, tree: Tree, leaf: int) -> int:
    stream, start, stop = _rows_of(tree, leaf)
    total, least, greatest = 0.0, np.float32(np.inf), np.float32(0)
    if start < stop:
        status, address = peek(disk, disk.logs[-1], stream, start, stop - start)
        if status != OK:
            return _fault(disk, stream, start, status)
        checksum = 0.0  # which is finite only if every record is
        for record in range(address, address + 8 * (stop - start), 8):
            priority, mass = load_float32(record), load_float32(record + 4)
            total += mass if mass > 0 else 0.0
            least = mass if 0 < mass < least else least
            greatest = priority if priority > greatest else greatest
            checksum += np.float64(priority) + mass
        if not np.isfinite(checksum):
            return _fault(disk, stream, start, CORRUPT)
    node = tree.nodes[leaf]
    node.total, node.least, node.greatest = total, least, greatest
    return OK


@helper
def _join(nodes: Any, parent: int) -> None:
    node, left, right = (
        nodes[unsigned(parent)],
        nodes[unsigned(2 * parent)],
        nodes[unsigned(2 * parent + 1)],
    )
    node.total = left.total + right.total
    node.least = left.least if left.least < right.least else right.least
    node.greatest = left.greatest if left.greatest > right.greatest else right.greatest


@helper
def _resum(disk: Disk, tree: Tree, stream: int, start: int, stop: int) -> int:
    """Compute again the leaves where the positions from `start` to `stop` are, or were."""
    position = start
    while position < stop:
        node = _leaf_of(tree, stream, position)
        status = _sum_leaf(disk, tree, node)
        if status != OK:
            return status
        position = ((position >> tree.bucket_shift) + 1) << tree.bucket_shift
        while node > 1:
            node >>= 1
            _join(tree.nodes, node)
    return OK


@kernel
def catch_up(disk: Disk, tree: Tree, adding: Int64s) -> int:
    """Bring the tree to the streams' counters, less the rows that adding to `adding` will evict."""
    for index in range(len(tree.seen) + len(adding)):
        stream = index if index < len(tree.seen) else adding[index - len(tree.seen)]
        oldest, end = bounds_of(disk, stream)
        oldest += index >= len(tree.seen) and end - oldest == disk.stream_rows
        seen = tree.seen[stream]
        was_oldest, was_end = seen[0], seen[1]
        seen[0], seen[1] = oldest, end
        for edge in range(2):
            if edge == 0:
                start, stop = min(was_oldest, oldest), min(max(was_oldest, oldest), was_end)
            else:
                start, stop = max(min(was_end, end), oldest), max(was_end, end)
            status = _resum(disk, tree, stream, start, stop)
            if status != OK:
                return status
    return OK


@kernel
def descend(
    disk: Disk, tree: Tree, random: Int64s, root: int, ids: Int64s, masses: NDArray[np.float64]
) -> int:
    """Draw `ids`, less their eras, in proportion to their `masses`, from under a positive root."""
    nodes, node = tree.nodes, root
    for row in range(len(ids)):
        ids[row], masses[row] = root, random_fraction(random) * nodes[root].total
    # Level by level, so that the rows' cache misses overlap. Rounding never leads to an empty side.
    while node < len(nodes) // 2:
        node *= 2
        for row in range(len(ids)):
            child = unsigned(2 * ids[row])
            left = nodes[child].total
            goes_right = (masses[row] >= left) & (nodes[child + unsigned(1)].total > 0)
            ids[row], masses[row] = 2 * ids[row] + goes_right, masses[row] - left * goes_right
    for leaf in ids:
        _request(disk, tree, leaf)
    for row in range(len(ids)):
        stream, start, stop = _rows_of(tree, ids[row])
        status, address = peek(disk, disk.logs[-1], stream, start, stop - start)
        if status != OK:
            return _fault(disk, stream, start, status)
        left, chosen = masses[row], -1
        for index in range(stop - start):
            mass = load_float32(address + 8 * index + 4)
            is_candidate = (mass > 0) & (left >= 0)
            chosen = index if is_candidate else chosen
            left -= mass if is_candidate else 0.0
        if chosen < 0:  # Another handle has changed them.
            return GONE
        ids[row] = stream << STREAM_SHIFT | (start + chosen)
        masses[row] = load_float32(address + 8 * chosen + 4)
    return OK


@kernel
def first_unknown(disk: Disk, ids: Int64s) -> int:
    """The first of `ids` that is neither -1 nor a position that its stream has reached, or -1."""
    for row in range(len(ids)):
        stream = ids[row] >> STREAM_SHIFT
        if ids[row] != -1 and (
            not 0 <= stream < len(disk.counters)
            or ids[row] & POSITION_MASK >= bounds_of(disk, stream)[1]
        ):
            return row
    return -1


@kernel
def update(
    disk: Disk, tree: Tree, ids: Int64s, records: Int64s, nodes: Int64s, ignored: Int64s
) -> int:
    """Store the `records` of the rows that are held, in a tree that has caught up.

    The ids have passed `first_unknown`. `nodes` is room for one number each. The evicted rows
    are counted in `ignored[0]`.
    """
    log, count = disk.logs[-1], 0
    for row in range(len(ids)):
        stream, position = ids[row] >> STREAM_SHIFT, ids[row] & POSITION_MASK
        nodes[row] = 0
        if ids[row] >= 0 and position >= tree.seen[stream, 0]:
            nodes[row] = _leaf_of(tree, stream, position)
            _request(disk, tree, nodes[row])
        elif ids[row] >= 0:
            ignored[0] += 1
    for row in range(len(ids)):
        if nodes[row] == 0:
            continue
        stream, position = ids[row] >> STREAM_SHIFT, ids[row] & POSITION_MASK
        status, address = peek(disk, log, stream, position, 1)
        if status == OK:
            store64(address, records[row] | load64(address) & MASS_SIGN)
            if address == start_of(disk.scratch):
                place = place_of(disk.table, log, stream, position)
                status = transfer(disk.segments, log, place, 1, address, True)
        if status != OK:
            return status
        nodes[count], count = nodes[row], count + 1
    for row in range(count):
        status = _sum_leaf(disk, tree, nodes[row])
        if status != OK:
            return status
    while count and nodes[0] > 1:
        for row in range(count):
            nodes[row] >>= 1
            _join(tree.nodes, nodes[row])
    return OK
