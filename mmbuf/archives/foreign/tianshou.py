"""Tianshou's buffers, from `save_hdf5` or a pickle: rings side by side in arrays of full size."""

from collections.abc import Callable, Mapping
from typing import Any

from ..containers.columns import Column, Tree, but_not, ring, values
from ..containers.pickles.arrays import number
from ..containers.pickles.nodes import entries
from .common import naming
from .common.reading import Archive, Reading, Trajectories, Trajectory

_FIELDS = {"obs_next": "next_obs", "act": "action", "rew": "reward"}
_ARRAYS = ("_meta", "_offset", "_lengths", "last_index")
_FORMAT = "Tianshou"


def read(reading: Reading) -> Archive | None:
    if reading.has("_meta") and "maxsize" in reading.hdf5.attrs:

        def trajectories() -> Trajectories:
            with reading.open_hdf5() as file:
                found = {
                    name: _unpickled(reading.datasets_in(file[name]))
                    for name in _ARRAYS
                    if name in file
                }
                yield from _rings(found, file.attrs, int, "weight" in file, reading)

        return Archive(_FORMAT, trajectories)
    state = entries(reading.pickled)
    if state is None or not {"_meta", "maxsize"} <= set(state):
        return None
    found = {name: reading.pickled_arrays_in(state[name]) for name in _ARRAYS if name in state}
    return Archive.of(_FORMAT, _rings(found, state, number, "weight" in state, reading))


def _unpickled(node: Any) -> Any:
    """What HDF5 cannot hold is saved as a pickle's bytes, which must not pass for rows."""
    if type(node) is dict:
        return {key: _unpickled(child) for key, child in node.items()}
    kind = node.h5.attrs.get("__data_type__", "ndarray")
    return node if kind in ("ndarray", "Tensor") else Column(node.name)


def _rings(
    found: Tree,
    settings: Mapping[str, Any],
    whole: Callable[[Any], int],
    has_priorities: bool,
    reading: Reading,
) -> Trajectories:
    capacity = whole(settings["maxsize"])
    if has_priorities:
        reading.note("its priorities are left out")
    if whole(settings.get("_save_only_last_obs", False)):
        reading.note("save_only_last_obs has kept single frames, and not their stacks")
    fields, ends = _fields(found["_meta"], capacity, reading)
    if "_offset" in found:
        starts, lengths, newest = (
            values(found[name], reading.plan).tolist() for name in _ARRAYS[1:]
        )
        rings = [
            (stop - start, (last + 1 - start - rows) % (stop - start) if rows else 0, rows, start)
            for start, stop, rows, last in zip(
                starts, [*starts[1:], capacity], lengths, newest, strict=True
            )
        ]
    else:
        rows = whole(settings["_size"])
        cursor = whole(settings["_insertion_idx" if "_insertion_idx" in settings else "_index"])
        rings = [(capacity, cursor if rows == capacity else 0, rows, 0)]
    for stream, place in enumerate(rings):
        slots, _, rows, _ = place
        own_ends = ends and ring(ends, *place)
        yield Trajectory(ring(fields, *place), rows, stream, own_ends, is_wrapped=rows == slots)


def _fields(meta: Tree, capacity: int, reading: Reading) -> tuple[Tree, Column | None]:
    fields = naming.translated(meta, _FIELDS)
    fields = naming.per_step(fields, capacity, reading)
    if "terminated" in fields:
        return fields, fields.pop("done", None)
    # Before 0.4.10 there is only `done`, and Gym's note of a timeout.
    info = fields.get("info")
    if "done" in fields and type(info) is dict and "TimeLimit.truncated" in info:
        fields["truncated"] = info["TimeLimit.truncated"]
        fields["done"] = but_not(fields["done"], fields["truncated"])
    return naming.done_as_terminated(fields), None
