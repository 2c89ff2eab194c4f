"""cpprb's `save_transitions`: a pickled dict in an `.npz`, in slot order and with no cursor."""

import numpy as np

from ...errors import FormatError
from ...fields import trees
from ...fields.roles import END_FLAGS
from ...fields.values import Array
from ..containers.columns import Column, flags, ring, scan
from ..source import Continuity
from . import flat
from .common.naming import plain_actions
from .common.reading import Archive, Probe, Request, Run


def read(probe: Probe, request: Request) -> Archive | None:
    found = probe.npz
    if found is None or not {"safe", "version", "data", "Nstep"} <= set(found):
        return None
    if not found["safe"].item():
        raise FormatError(
            f"{request.path} was saved by cpprb with safe=False, which keeps its inner layout; "
            "load it with cpprb, and save it again with safe=True"
        )
    if found["Nstep"].item():
        request.note("its rewards and next observations are those of cpprb's n-step returns")
    run = flat.describe(found["data"], request)
    run.fields = plain_actions(run.fields)
    oldest = _oldest(run, request) if "next_obs" in run.fields and run.rows else None
    if oldest is None and run.rows:
        request.note(
            "cpprb saves no cursor, and the observations do not show one; if the buffer had "
            "wrapped, the order of its rows is unknown"
        )
    run.fields = ring(run.fields, run.rows, oldest or 0, run.rows)
    run.is_wrapped = bool(oldest)
    return Archive.of("cpprb", [run])


def _oldest(run: Run, request: Request) -> int | None:
    """The slot of the oldest row, if the breaks inside episodes tell."""
    own, following = (dict(trees.walk(run.fields[name])) for name in ("obs", "next_obs"))
    pairs: list[Column] = [*own.values(), *(following[keys] for keys in own)]
    ends = [
        flags(np.asarray, column)
        for name in END_FLAGS
        for _, column in trees.walk(run.fields.get(name, {}))
    ]
    continuity, count = Continuity(), len(own)
    breaks: list[int] = []
    opening: list[Array] = []
    has_ended, row = True, 0
    for arrays in scan([*pairs, *ends], request.plan):
        rows = len(arrays[0])
        opening = opening or [array[:1].copy() for array in arrays[:count]]
        ended = np.zeros(rows, bool)
        for array in arrays[2 * count :]:
            ended |= array.reshape(rows, -1).all(axis=1)
        continues = continuity.continues(arrays[:count], arrays[count : 2 * count])
        breaks += (
            row + np.flatnonzero(~continues & ~np.append(has_ended, ended[:-1]))[:2]
        ).tolist()
        if len(breaks) > 1:
            return None
        has_ended, row = bool(ended[-1]), row + rows
    # In a ring that has wrapped, the first slot comes right after the last.
    has_wrapped = continuity.continues(opening, opening)[0]
    if not (has_wrapped or has_ended):
        return 0
    if breaks and not has_wrapped:
        request.note(
            f"cpprb saves no cursor, so the one break, at row {breaks[0]:,}, is taken for it; if "
            "the buffer had not wrapped, the rows before that one belong first"
        )
    return breaks[0] if breaks else None
