"""Where episodes end, by their flags. `storage/kernels/append.py` applies the same rule."""

from collections.abc import Sequence

import numpy as np

from . import dtypes
from .roles import END_FLAGS
from .schema import Schema
from .values import Array, Bools


def flag_of(schema: Schema, arrays: Sequence[Array], role: str) -> Bools:
    """For each row and agent; for one agent, and never set, if no field has the role.

    `not_done` is turned over, so that it too is set at an end.
    """
    numbers = sorted(schema.playing(role), key=lambda number: schema.leaves[number].path)
    own = [dtypes.widened(arrays[n]).reshape(len(arrays[n]), -1) for n in numbers if arrays[n].size]
    if not own:
        return np.zeros((len(arrays[0]), 1), bool)
    return np.asarray((np.hstack(own) != 0) ^ (role == "not_done"))


def has_ended(schema: Schema, arrays: Sequence[Array]) -> Bools:
    """For each row, whether every agent has an end flag set. A shorter flag repeats."""
    flags = [flag_of(schema, arrays, role) for role in (*END_FLAGS, "not_done")]
    agents = np.arange(max(flag.shape[1] for flag in flags))
    return np.asarray(np.any([flag[:, agents % flag.shape[1]] for flag in flags], 0).all(axis=1))


def is_terminal(schema: Schema, arrays: Sequence[Array]) -> Bools:
    """For each row, whether no agent bootstraps."""
    role = next((role for role in ("terminated", "not_done") if schema.playing(role)), "done")
    stops, is_cut = (flag_of(schema, arrays, each).all(axis=1) for each in (role, "truncated"))
    return np.asarray(stops if role == "terminated" else stops & ~is_cut)
