"""Which rows of a home-made ring were filled, and which of them is the oldest."""

from typing import Any, NamedTuple

from ....arguments import counted
from ....errors import ArgumentError, FormatError
from ...containers.columns import Column, Tree, cut, each, episode_ends, ring, scan
from . import evidence, naming
from .reading import Reading

_CURSORS = ("cursor", "ptr", "pointer", "memcntr", "nextidx", "writeidx", "writeindex", "insertidx")
_MAYBE_CURSORS = (
    *("pos", "position", "idx", "index", "top", "head", "counter", "count", "cntr"),
    *("write", "datapointer"),
)
_SIZES = ("size", "currentsize", "cursize", "realsize", "filled", "len", "length", "nentries")
_SIZES_TOO = ("numentries", "nstored", "numinbuffer", "numstored", "nsamples", "numsamples")
_BLANK_BYTES = 1 << 22  # After so many, the rest is taken for blank: a file may declare terabytes.
_FULL = ("full", "isfull", "wrapped")


class Extent(NamedTuple):
    """The `filled` slots of `slots`, from the `oldest` on."""

    slots: int
    filled: int
    oldest: int = 0


def in_order(fields: Tree, reading: Reading) -> tuple[Tree, Extent]:
    """The filled rows, oldest first."""
    slots = naming.counting_column(fields).rows
    if (rows := reading.options.rows) is None:
        fields, extent = _by_counters(fields, slots, reading)
    elif rows > slots:
        raise ArgumentError(f"rows is {rows:,}, but {reading.path} has only {slots:,}")
    else:
        extent = Extent(slots, rows)
    if extent == (slots, slots, 0):
        return fields, extent

    def ordered(column: Column) -> Any:
        if column.has_rows(slots):
            return ring(column, slots, extent.oldest, extent.filled)
        is_longer = column.has_rows(slots + 1) and not extent.oldest
        return cut(column, 0, extent.filled + 1) if is_longer else column

    return each(fields, ordered), extent


def _by_counters(fields: Tree, slots: int, reading: Reading) -> tuple[Tree, Extent]:
    found: dict[str, tuple[str, int]] = {}
    kinds = {
        "cursor": _CURSORS,
        "maybe": _MAYBE_CURSORS,
        "size": _SIZES + _SIZES_TOO,
        "full": _FULL,
    }
    rest = fields
    for kind, spellings in kinds.items():
        if (column := naming.find(fields, spellings, reading, _is_count)) is not None:
            found[kind] = column.name, int(column.item(reading.plan))
            rest = naming.used_up(rest, column, reading)
    used = _used_rows(fields, slots, reading)
    cursor_name, cursor = found.get("cursor") or found.get("maybe") or ("", 0)
    size_name, size = found.get("size", ("", slots))
    is_full = found["full"][1] != 0 if "full" in found else None

    def extent(filled: int, oldest: int, why: str) -> tuple[Tree, Extent]:
        reading.infer(why)
        return rest, Extent(slots, filled, oldest)

    if 0 < size < slots and (used <= size or size == cursor):
        return extent(size, 0, f"only {size_name} rows were filled: {size:,} of {slots:,}")
    if 0 < cursor < slots and not is_full and (used <= cursor or is_full is False):
        return extent(cursor, 0, f"only {cursor_name} rows were filled: {cursor:,} of {slots:,}")
    if 0 < used < slots:
        why = f"its last {counted(slots - used, 'row')} are all zeros, and may be unfilled slots"
        raise _undecided(why, used, slots, reading)
    if 0 < size < slots:
        why = f"{size_name} is {size:,}, so the later rows may be unfilled slots, or left over"
        raise _undecided(why, size, slots, reading)
    if cursor <= 0 or not slots or not (oldest := cursor % slots):
        return fields, Extent(slots, slots)
    has_wrapped = _has_wrapped(fields, oldest, slots, reading)
    is_named = "cursor" in found or is_full or "size" in found
    if has_wrapped or (is_named and has_wrapped is None):
        return extent(slots, oldest, f"it is a ring, whose oldest row is {cursor_name}: {oldest:,}")
    if has_wrapped is False and not is_named:
        return fields, Extent(slots, slots)
    remedy = f" If the oldest row is there, give rename (--rename {cursor_name}=cursor)."
    why = f"{cursor_name} is {cursor:,}, and may be a ring's cursor"
    raise _undecided(why, oldest, slots, reading, remedy * (has_wrapped is None))


def _is_count(column: Column) -> bool:
    return column.shape in ((), (1,)) and column.dtype.kind in "biu"


def _used_rows(fields: Tree, slots: int, reading: Reading) -> int:
    """Up to the last that is not blank. The observations are read only if the rest is blank."""
    names = [name for name in ("reward", "action", "next_obs", "obs") if name in fields]
    columns = evidence.leaves({name: fields[name] for name in names})
    if not slots or not all(c.has_rows(slots, slots + 1) for c in columns):
        return slots
    if not (evidence.can_be_blank(fields["obs"]) and all(c.dtype.kind in "biuf" for c in columns)):
        return slots
    for name in names:
        [last] = scan(evidence.leaves(cut(fields[name], slots - 1, slots)), reading.plan)
        if evidence.are_used(*last).any():
            return slots
    used = start = 0
    for arrays in scan([cut(column, 0, slots) for column in columns], reading.plan):
        is_used = evidence.are_used(*arrays)
        start += len(is_used)
        if is_used.any():
            used = start - int(is_used[::-1].argmax())
        if (start - used) * sum(column.row_bytes for column in columns) > _BLANK_BYTES:
            break
    return used


def _has_wrapped(fields: Tree, oldest: int, slots: int, reading: Reading) -> bool | None:
    """Whether the rows break off at the cursor, and go on from the last slot to the first.

    None if they cannot tell.
    """
    columns = evidence.leaves({n: fields[n] for n in naming.STANDARD if n in fields})
    if "next_obs" not in fields or not all(column.has_rows(slots) for column in columns):
        return None
    if evidence.continues(fields, slots - 1, 0, reading.plan):
        return True
    if evidence.continues(fields, oldest - 1, oldest, reading.plan):
        return False
    ends = episode_ends(fields, slots)
    is_seam = not evidence.is_set(ends, oldest - 1, reading.plan)
    return True if is_seam and evidence.is_set(ends, slots - 1, reading.plan) else None


def _undecided(why: str, rows: int, slots: int, reading: Reading, more: str = "") -> FormatError:
    return FormatError(
        f"{reading.path}: {why}. Say how many rows to read, in the stored order: --rows {rows} "
        f"for the first ones, or --rows {slots} for all.{more}"
    )
