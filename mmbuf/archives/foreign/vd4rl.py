"""V-D4RL's shards: dm_env's time steps, each with the action and reward that led to it.

An episode's first row has a dummy action and reward. A shard may end within an episode.
"""

import numpy as np

from ...fields import trees
from ..containers.columns import (
    Joined,
    Tree,
    but_not,
    cut,
    equals,
    flags,
)
from .common import naming
from .common.placeholders import FIRST, LAST
from .common.reading import Archive, Reading, Trajectories, Trajectory
from .seams import loaded

FORMAT = "V-D4RL"

_KEYS = {"observation", "action", "reward", "discount", "step_type"}


def read(reading: Reading) -> Archive | None:
    names = reading.hdf5
    if names is None:
        names = reading.listing.arrays if reading.head and reading.listing else {}
    # TF-Agents has a `next_step_type`, and in each row the action that was taken next.
    if not all(key in names for key in _KEYS) or "next_step_type" in names:
        return None
    return None if naming.is_named_by_user(_KEYS, reading) else archive([""], reading)


def archive(names: list[str], reading: Reading) -> Archive:
    reading.infer("a row has the action and reward that led to it, and step_type tells the ends")
    return Archive(FORMAT, lambda: _shards(names, reading))


def _shards(names: list[str], reading: Reading) -> Trajectories:
    before: Tree | None = None  # the last row of the shard before
    for name in names:
        with reading.part(reading.path / name) as shard:
            found = dict(shard.listing.arrays) if shard.listing else {}
            if missing := _KEYS - found.keys():
                raise ValueError(f"it has no {min(missing)}")
            rows = found["step_type"].rows
            found = naming.per_step({"obs": found.pop("observation"), **found}, rows, shard)
            if not rows:
                continue
            if before is not None:
                yield _steps(_seam(before, loaded(found, 0, 1, shard)), goes_on=True)
            yield _steps(found, goes_on=name != names[-1])
            before = loaded(found, rows - 1, rows, shard)


def _seam(before: Tree, after: Tree) -> Tree:
    following = dict(trees.walk(after))
    both: Tree = trees.transform(before, lambda keys, own: Joined([own, following[keys]]))
    return both


def _steps(found: Tree, goes_on: bool) -> Trajectory:
    rows = found["step_type"].rows - 1
    fields = {n: node if n == "obs" else cut(node, 1, rows + 1) for n, node in found.items()}
    fields["discount"], kinds = fields["discount"].squeezed(), fields.pop("step_type").squeezed()
    is_last = equals(kinds, LAST)
    fields["terminated"] = flags(np.logical_and, is_last, equals(fields["discount"], 0))
    fields["truncated"] = but_not(is_last, fields["terminated"])
    return Trajectory(
        fields, rows, skipped=equals(kinds, FIRST), keeps_finals=True, goes_on=goes_on
    )
