"""cpprb's `save_transitions`: a pickled dict in an `.npz`, in slot order and with no cursor."""

import numpy as np

from ...errors import FormatError
from ...fields import trees
from ...fields.values import Array
from ..containers.columns import Column, episode_ends, ring, scan
from ..source import Continuity
from . import flat
from .common.naming import plain_actions
from .common.reading import Archive, Reading, Trajectory


def read(reading: Reading) -> Archive | None:
    found = reading.npz
    if found is None or not {"safe", "version", "data", "Nstep"} <= set(found):
        return None
    if not found["safe"].item():
        raise FormatError(
            f"{reading.path} was saved by cpprb with safe=False, which keeps its inner layout; "
            "load it with cpprb, and save it again with safe=True"
        )
    if found["Nstep"].item():
        reading.note("its rewards and next observations are those of cpprb's n-step returns")
    trajectory = flat.describe(found["data"], reading)
    trajectory.fields = plain_actions(trajectory.fields)
    rows = trajectory.rows
    oldest = _oldest(trajectory, reading) if rows and "next_obs" in trajectory.fields else None
    if rows and oldest is None:
        reading.note(
            "cpprb saves no cursor, and the observations do not show one; if the buffer had "
            "wrapped, the order of its rows is unknown"
        )
    trajectory.fields = ring(trajectory.fields, rows, oldest or 0, rows)
    trajectory.is_wrapped = bool(oldest)
    return Archive.of("cpprb", [trajectory])


def _oldest(trajectory: Trajectory, reading: Reading) -> int | None:
    """The slot of the oldest row, if the breaks inside episodes tell."""
    own, following = (dict(trees.walk(trajectory.fields[name])) for name in ("obs", "next_obs"))
    pairs: list[Column] = [*own.values(), *(following[keys] for keys in own)]
    continuity, count = Continuity(), len(own)
    breaks: list[int] = []
    opening: list[Array] = []
    has_ended, row = True, 0
    ends = episode_ends(trajectory.fields, trajectory.rows)
    for ended, *arrays in scan([ends, *pairs], reading.plan):
        opening = opening or [array[:1].copy() for array in arrays[:count]]
        continues = continuity.continues(arrays[:count], arrays[count:])
        is_break = ~continues & ~np.append(has_ended, ended[:-1])
        breaks += (row + np.flatnonzero(is_break)[:2]).tolist()
        if len(breaks) > 1:
            return None
        has_ended, row = bool(ended[-1]), row + len(ended)
    # In a ring that has wrapped, the first slot comes right after the last.
    has_wrapped = continuity.continues(opening, opening)[0]
    if not (has_wrapped or has_ended):
        return 0
    if breaks and not has_wrapped:
        reading.note(
            f"cpprb saves no cursor, so the one break, at row {breaks[0]:,}, is taken for it; if "
            "the buffer had not wrapped, the rows before that one belong first"
        )
    return breaks[0] if breaks else None
