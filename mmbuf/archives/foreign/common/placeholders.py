"""Rows whose action is NaN. They hold only an observation: an episode's last, or else its first."""

from dataclasses import replace

import numpy as np

from ....fields.roles import END_FLAGS
from ....fields.values import Array, Bools
from ...containers.columns import BOOL, Column, Derived, cut
from . import evidence
from .reading import Reading, Trajectory


def without_placeholders(trajectory: Trajectory, reading: Reading) -> Trajectory:
    fields, rows, action = dict(trajectory.fields), trajectory.rows, trajectory.fields.get("action")
    if not isinstance(action, Column) or action.dtype.kind != "f" or not action.row_bytes:
        return trajectory
    if "next_obs" in fields or not 1 < rows == evidence.leaves(fields["obs"])[0].rows:
        return trajectory
    is_empty = Derived(_are_nan, [action], (), BOOL)
    comes_first = evidence.is_set(is_empty, 0, reading.plan)
    if comes_first == evidence.is_set(is_empty, rows - 1, reading.plan):
        return trajectory
    reading.infer(f"a row whose {action.name} is NaN holds only an observation")
    # If it comes first, each row has the action that led to it, and so all move up by one.
    start = int(comes_first)
    for name in fields.keys() - {"obs"}:
        node, moves = fields[name], name in ("action", "reward", *END_FLAGS)
        fields[name] = cut(node, start * moves, rows - 1 + start * moves)
        if name in END_FLAGS and not comes_first and isinstance(node, Column):
            inputs = [fields[name], *cut((node, is_empty), 1, rows)]
            fields[name] = Derived(_at_last_step, [each.squeezed() for each in inputs], (), BOOL)
    skipped = cut(is_empty, start, rows - 1 + start)
    changes = {"fields": fields, "rows": rows - 1, "skipped": skipped}
    return replace(trajectory, ends=None, keeps_finals=True, **changes)


def _are_nan(actions: Array) -> Bools:
    return np.asarray(np.isnan(actions.reshape(len(actions), -1)).all(axis=1))


def _at_last_step(own: Array, following: Array, is_final: Bools) -> Bools:
    """An episode's end flag may be in its last step's row, or in that of its final observation."""
    return np.asarray((own == 1) | ((following == 1) & is_final))
