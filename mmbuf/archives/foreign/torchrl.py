"""TorchRL's `dumps`: a `.memmap` file for each key, and a `meta.json` in each folder."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ...errors import FormatError
from ...fields import dtypes, trees
from ...fields.roles import STEP_FIELDS
from ...fields.schema import MAX_DEPTH
from ..containers.columns import Column, Tree, but_not, of_environment, ring
from ..containers.raw import RawArray, in_file
from .common import naming
from .common.reading import Archive, Reading, Trajectories, Trajectory


def read(reading: Reading) -> Archive | None:
    storage, writer = reading.path / "storage", reading.path / "writer" / "metadata.json"
    if not (storage / "storage_metadata.json").is_file():
        return None
    held = _json(storage / "storage_metadata.json")
    if held["is_pytree"]:
        raise FormatError(f"{reading.path} is a TorchRL buffer of a pytree, and not a TensorDict")
    shape, length = _json(storage / "meta.json")["shape"], held["len"]
    written = _json(writer) if writer.is_file() else {}
    slots, envs = shape[0], shape[1] if len(shape) > 1 else 1
    rows, cursor = length // envs, written.get("cursor")
    is_full = rows == slots
    # With one storage dimension `len` counts rows, and a second axis may be time or environments.
    is_miscounted = not is_full and (cursor != rows or written.get("write_count", 0) >= slots)
    if len(shape) > 2 or (len(shape) == 2 and (length % envs or is_miscounted)):
        raise FormatError(
            f"{reading.path} is a TorchRL buffer whose items have the shape {tuple(shape[1:])}; "
            "only single steps are read, from a storage with ndim 1 or 2"
        )
    if is_full and cursor is None:
        reading.note("its writer has no cursor, so the order of its rows is unknown")
    if any((reading.path / "sampler").glob("*.memmap")):
        reading.note("its priorities are left out")
    found = _columns(storage, "", 0)
    found.pop("index", None)
    fields = naming.per_step(_fields(found, reading), slots, reading)
    oldest = (cursor or 0) if is_full else 0

    def trajectories() -> Trajectories:
        for env in range(envs):
            own = of_environment(fields, env) if len(shape) > 1 else fields
            own = ring(own, slots, oldest, rows)
            if "terminated" not in own and {"done", "truncated"} <= own.keys():
                own["terminated"] = but_not(own["done"], own["truncated"])
            is_split = "terminated" in own and isinstance(own.get("done"), Column)
            ends = own.pop("done") if is_split and len(own["done"].squeezed().shape) == 1 else None
            yield Trajectory(naming.done_as_terminated(own), rows, env, ends, is_wrapped=is_full)

    return Archive("TorchRL", trajectories)


def _fields(found: Tree, reading: Reading) -> Tree:
    """A step's outcome is under `next`. The flags at the root are those of the step before."""
    following = found.pop("next", None)
    if type(following) is not dict:
        fields = naming.standard_fields(found, reading)
        if "obs" not in fields:
            raise naming.unknown_layout(found, reading)
        return fields
    outcome = {name: following.pop(name) for name in STEP_FIELDS if name in following}
    found = {name: node for name, node in found.items() if name not in STEP_FIELDS}
    own, after = (
        [trees.path_of(keys) for keys, _ in trees.walk(tree)] for tree in (found, following)
    )
    mirrored = [path for path in own if path in after and path != "action"]
    fields, sides = {}, [("obs", found), ("next_obs", following)]
    # To save memory, the next observation may have been left out, and a step counter kept.
    seen = [path for path in own if path.partition("/")[0] in ("observation", "pixels")]
    if seen and not set(seen) & set(mirrored):
        mirrored, sides = seen, sides[:1]
    for name, tree in sides:
        if node := trees.prune(tree, mirrored):
            fields[name] = next(iter(node.values())) if len(node) == 1 else node
    others = trees.prune(found, [path for path in own if path not in mirrored]) or {}
    if unmirrored := trees.prune(following, [path for path in after if path not in mirrored]):
        others["next"] = unmirrored
    reading.leave_out(*(name for name in others if name in fields))
    return fields | {name: others[name] for name in others if name not in fields} | outcome


def _columns(folder: Path, prefix: str, depth: int) -> Tree:
    """Keys are looked up among the folder's entries, so none can lead out of it."""
    if depth >= MAX_DEPTH:
        raise ValueError(f"{prefix} is nested too deep")
    entries = {name: path for path in folder.iterdir() for name in (unquote(path.name), path.name)}
    found: Tree = {}
    for key, entry in _json(folder / "meta.json").items():
        name = prefix + key
        if type(entry) is not dict:
            continue
        if entry.get("type") == "TensorDict":
            found[key] = _columns(_entry(entries, key, name), f"{name}/", depth + 1)
        elif "dtype" in entry and not entry.get("is_nested"):
            dtype = dtypes.decode(entry["dtype"].removeprefix("torch."))
            file = in_file(_entry(entries, f"{key}.memmap", name))
            found[key] = RawArray(name, tuple(entry["shape"]), dtype, file)
        else:
            found[key] = Column(name)
    return found


def _entry(entries: dict[str, Path], file_name: str, name: str) -> Path:
    if file_name not in entries:
        raise ValueError(f"the file for {name} is missing")
    return entries[file_name]


def _json(path: Path) -> Any:
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    return json.loads(path.read_bytes())
