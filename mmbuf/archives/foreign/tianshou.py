"""Tianshou's buffers, from `save_hdf5` or a pickle: rings side by side in arrays of full size."""

from collections.abc import Callable, Mapping
from typing import Any

from ..containers import datasets
from ..containers.columns import Column, Tree, but_not, ring, values
from ..containers.pickled import columns_in, entries, number
from ..containers.raw import in_file
from .common import naming
from .common.reading import Archive, Probe, Request, Run, Runs

_FIELDS = {"obs_next": "next_obs", "act": "action", "rew": "reward"}
_ARRAYS = ("_meta", "_offset", "_lengths", "last_index")
_FORMAT = "Tianshou"


def read(probe: Probe, request: Request) -> Archive | None:
    if probe.has("_meta") and "maxsize" in probe.hdf5.attrs:

        def runs() -> Runs:
            with datasets.opened(request.path, request.allow_external) as file:
                found = {
                    name: _unpickled(datasets.datasets_in(file[name], request.allow_external))
                    for name in _ARRAYS
                    if name in file
                }
                yield from _runs(found, file.attrs, int, "weight" in file, request)

        return Archive(_FORMAT, runs)
    state = entries(probe.pickled)
    if state is None or not {"_meta", "maxsize"} <= set(state):
        return None
    container = in_file(request.path)
    found = {name: columns_in(state[name], container) for name in _ARRAYS if name in state}
    return Archive.of(_FORMAT, _runs(found, state, number, "weight" in state, request))


def _unpickled(node: Any) -> Any:
    """What HDF5 cannot hold is saved as a pickle's bytes, which must not pass for rows."""
    if type(node) is dict:
        return {key: _unpickled(child) for key, child in node.items()}
    kind = node.h5.attrs.get("__data_type__", "ndarray")
    return node if kind in ("ndarray", "Tensor") else Column(node.name)


def _runs(
    found: Tree,
    settings: Mapping[str, Any],
    whole: Callable[[Any], int],
    has_priorities: bool,
    request: Request,
) -> Runs:
    capacity = whole(settings["maxsize"])
    if has_priorities:
        request.note("its priorities are left out")
    if whole(settings.get("_save_only_last_obs", False)):
        request.note("save_only_last_obs has kept single frames, and not their stacks")
    fields, ends = _fields(found["_meta"], capacity, request)
    if "_offset" in found:
        starts, lengths, newest = (
            values(found[name], request.plan).tolist() for name in _ARRAYS[1:]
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
        yield Run(ring(fields, *place), rows, stream, own_ends, is_wrapped=rows == slots)


def _fields(meta: Tree, capacity: int, request: Request) -> tuple[Tree, Column | None]:
    fields = {_FIELDS.get(name, name): node for name, node in meta.items()}
    fields = naming.per_step(fields, capacity, request)
    if "terminated" in fields:
        return fields, fields.pop("done", None)
    # Before 0.4.10 there is only `done`, and Gym's note of a timeout.
    info = fields.get("info")
    if "done" in fields and type(info) is dict and "TimeLimit.truncated" in info:
        fields["truncated"] = info["TimeLimit.truncated"]
        fields["done"] = but_not(fields["done"], fields["truncated"])
    return naming.done_as_terminated(fields), None
