"""robomimic, LIBERO, Isaac Lab and robosuite: a group `data/demo_K` for each episode."""

import h5py
import numpy as np

from ..containers import datasets
from ..containers.columns import Column, SparseFlags, each, flags
from ..containers.datasets import decoded
from ..containers.hdf5 import cache_names
from .common import naming
from .common.reading import Archive, Reading, Trajectories, Trajectory

_FIELDS = {"actions": "action", "rewards": "reward"}


def read(reading: Reading) -> Archive | None:
    is_group = reading.has("data") and isinstance(reading.hdf5["data"], h5py.Group)
    if not (is_group and datasets.numbered(reading.hdf5["data"], "demo_")):
        return None
    return Archive("robomimic", lambda: _episodes(reading))


def _episodes(reading: Reading) -> Trajectories:
    with reading.open_hdf5() as file:
        data = file["data"]
        cache_names(data)
        names = datasets.numbered(data, "demo_")
        reading.leave_out(*(name for name in file if name != "data"))
        reading.leave_out(*(f"data/{name}" for name in sorted(set(data) - set(names))))
        for name in names:
            found = each(reading.datasets_in(data[name]), decoded)
            if not found:
                continue
            fields = naming.translated(found, _FIELDS)
            rows = naming.counting_column(fields).rows
            if not rows and "action" not in fields:
                raise ValueError(f"{name} has no actions")
            fields = naming.per_step(fields, rows, reading, ["obs"], name)
            dones = fields.get("dones")
            if isinstance(dones, Column) and len(dones.squeezed().shape) == 1:
                # `dones` is set on every successful step, and only the group ends the episode.
                last = SparseFlags("the last step", rows, [rows - 1])
                fields.setdefault("terminated", flags(np.logical_and, dones, last))
            yield Trajectory(fields, rows, knows_episodes=True)
