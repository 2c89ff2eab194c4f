"""robomimic, LIBERO, Isaac Lab and robosuite: a group `data/demo_K` for each episode."""

import h5py
import numpy as np

from ..containers import datasets
from ..containers.columns import Column, Marks, each, flags
from ..containers.datasets import decoded
from ..containers.hdf5 import cache_names
from .common import naming
from .common.reading import Archive, Probe, Request, Run, Runs

_FIELDS = {"actions": "action", "rewards": "reward"}


def read(probe: Probe, request: Request) -> Archive | None:
    is_group = probe.has("data") and isinstance(probe.hdf5["data"], h5py.Group)
    if not (is_group and datasets.numbered(probe.hdf5["data"], "demo_")):
        return None
    return Archive("robomimic", lambda: _episodes(request))


def _episodes(request: Request) -> Runs:
    with datasets.opened(request.path, request.allow_external) as file:
        data = file["data"]
        cache_names(data)
        names = datasets.numbered(data, "demo_")
        request.leave_out(*(name for name in file if name != "data"))
        request.leave_out(*(f"data/{name}" for name in sorted(set(data) - set(names))))
        for name in names:
            found = each(datasets.datasets_in(data[name], request.allow_external), decoded)
            if not found:
                continue
            fields = {_FIELDS.get(key, key): node for key, node in found.items()}
            rows = naming.step_count(fields)
            if not rows and "action" not in fields:
                raise ValueError(f"{name} has no actions")
            fields = naming.per_step(fields, rows, request, ["obs"], name)
            dones = fields.get("dones")
            if isinstance(dones, Column) and len(dones.squeezed().shape) == 1:
                # `dones` is set on every successful step, and only the group ends the episode.
                last = Marks("the last step", rows, [rows - 1])
                fields.setdefault("terminated", flags(np.logical_and, dones, last))
            yield Run(fields, rows)
