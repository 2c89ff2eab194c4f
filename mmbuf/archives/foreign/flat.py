"""An array for each field, with a row for each step: D4RL's files, and home-made ones."""

import numpy as np

from ...fields import trees
from ..containers.columns import Column, Tree, as_flag, but_not, flags, scan
from .common import naming
from .common.reading import Archive, Reading, Trajectory

_D4RL = ("observations", "actions", "rewards", "terminals")
_EPISODE_ENDS = "episode_terminals"  # d3rlpy's addition
_CURSORS = ("ptr", "pos", "idx", "index", "cursor", "size", "top")


def read(reading: Reading) -> Archive | None:
    if (listing := reading.listing) is None:
        return None
    reading.attributes |= listing.attributes
    format = listing.kind if listing.kind.startswith("folder") else f"flat {listing.kind}"
    trajectories = [describe(listing.arrays, reading)]
    return Archive.of("D4RL" if reading.has(*_D4RL) else format, trajectories)


def describe(found: Tree, reading: Reading) -> Trajectory:
    """The trajectory that some named arrays make, in the order of their rows."""
    fields = _standard_fields(found, reading)
    rows = naming.counting_column(fields).rows
    ends = fields.pop(_EPISODE_ENDS) if isinstance(fields.get(_EPISODE_ENDS), Column) else None
    if ends is not None and not ends.has_rows(rows):
        raise ValueError(f"{ends} must have a row for each of {rows:,} steps")
    fields = naming.per_step(fields, rows, reading, ["obs"], naming.counting_column(fields).name)
    fields = _with_timeouts(fields)
    flags_timeouts = _is_done_at_the_limit(fields, reading)
    fields = _without_timeouts_in_done(fields, reading)
    _remark(fields, ends is not None, reading)
    return Trajectory(fields, rows, ends=ends, flags_timeouts=flags_timeouts)


def _standard_fields(found: Tree, reading: Reading) -> Tree:
    fields = naming.standard_fields(found, reading)
    is_told = reading.renamed or "obs" in reading.options.roles
    if "obs" in fields and ("action" in fields or is_told):
        return fields
    groups = [node for node in found.values() if type(node) is dict]
    if len(groups) == 1:  # Everything may be in one group, such as "data".
        fields = naming.standard_fields(groups[0], reading)
        if "obs" in fields and "action" in fields:
            reading.leave_out(*(name for name, node in found.items() if node is not groups[0]))
            return fields
    raise naming.unknown_layout(found, reading)


def _with_timeouts(fields: Tree) -> Tree:
    """Find the timeouts among the ends, where Gym's note of one or JAXRL's `masks` shows them."""
    done, masks = fields.get("done"), fields.get("masks")
    if "truncated" in fields or "terminated" in fields or not isinstance(done, Column):
        return fields
    for keys, column in trees.walk(fields):
        if keys[-1] == "TimeLimit.truncated":
            return fields | {"truncated": column}
    if isinstance(masks, Column) and done.name.endswith("dones_float"):
        return fields | {"truncated": flags(np.logical_and, done, masks)}
    return fields


def _without_timeouts_in_done(fields: Tree, reading: Reading) -> Tree:
    """Beside timeouts, "done" means the other kind of end to some, and either kind to others."""
    done, truncated = fields.get("done"), fields.get("truncated")
    if "terminated" not in fields and isinstance(done, Column) and isinstance(truncated, Column):
        timeouts = alone = 0
        pair = [as_flag(done), as_flag(truncated)]
        for is_done, is_truncated in scan(pair, reading.plan):
            timeouts += int(is_truncated.sum())
            alone += int((is_truncated & ~is_done).sum())
        if timeouts and not alone:
            _note_timeouts(done, reading)
            fields = fields | {"done": but_not(done, truncated)}
    return naming.done_as_terminated(fields)


def _is_done_at_the_limit(fields: Tree, reading: Reading) -> bool:
    """Whether "done" is set at every timeout, where only `max_episode_steps` tells of those."""
    done, limit = fields.get("done"), reading.options.max_episode_steps
    if not (limit and isinstance(done, Column)) or fields.keys() & {"terminated", "truncated"}:
        return False
    if len(done.squeezed().shape) > 1:
        return False
    longest = open_steps = 0
    for [is_done] in scan([as_flag(done)], reading.plan):
        stops = np.append(-open_steps, np.flatnonzero(is_done) + 1)
        longest, open_steps = int(np.diff(stops).max(initial=longest)), len(is_done) - stops[-1]
    if not open_steps < limit == longest:
        return False
    _note_timeouts(done, reading)
    return True


def _note_timeouts(done: Column, reading: Reading) -> None:
    reading.note(
        f"{done.name} is set at every timeout, so those rows are read as not terminated; "
        f"if they are, give rename (--rename {done.name}=terminated)"
    )


def _remark(fields: Tree, has_ends: bool, reading: Reading) -> None:
    """Say what the names and shapes leave open."""
    if cursors := [name for name in reading.left_out if name.strip("_").lower() in _CURSORS]:
        reading.note(
            f"every row is read, in the stored order, although {cursors[0]} suggests a ring that "
            "may be wrapped or part-filled"
        )
    missing = [name for name in ("reward", "terminated") if name not in fields]
    if missing and (others := [n for n in fields if n not in (*naming.STANDARD, "masks")]):
        reading.note(
            f"nothing is named as {' or '.join(missing)}; if one of {', '.join(others)} is that, "
            f"give rename (--rename {others[0]}={missing[0]})"
        )
    if "terminated" in missing and "masks" in fields:  # Renaming it would invert every flag.
        reading.note("nothing is named as terminated; if 1 - masks is that, save it by that name")
    kind = "a flag" if "terminated" in fields else "a reward"
    column = fields.get("terminated", fields.get("reward"))
    if isinstance(column, Column) and len(column.squeezed().shape) > 1:
        reading.note(
            f"{column} is read as {kind} for each agent of one environment, not for each of "
            "several environments or steps"
        )
    knows_limit = has_ends or reading.options.max_episode_steps or "truncated" in fields
    if not (knows_limit or "next_obs" in fields):
        reading.note(
            "it has no timeouts and no next_observations, so episodes that hit a step limit are "
            "joined; if there was one, give max_episode_steps (--max-episode-steps)"
        )
