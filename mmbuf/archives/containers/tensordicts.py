"""The folder of `TensorDict.memmap`: a `.memmap` file for each key, and a `meta.json`."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ...fields import dtypes
from ...fields.schema import MAX_DEPTH
from .columns import Column, Tree
from .listing import Listing, Workspace, parsed_json
from .raw import RawArray, in_file


def list_arrays(path: Path, workspace: Workspace) -> Listing | None:
    if not ((path / "meta.json").is_file() and any(path.rglob("*.memmap"))):
        return None
    return Listing("folder of a TensorDict", columns_in(path))


def columns_in(folder: Path, prefix: str = "", depth: int = 0) -> Tree:
    """Keys are looked up among the folder's entries, so none can lead out of it."""
    if depth >= MAX_DEPTH:
        raise ValueError(f"{prefix} is nested too deep")
    entries = {name: path for path in folder.iterdir() for name in (unquote(path.name), path.name)}
    found: Tree = {}
    for key, entry in json_in(folder / "meta.json").items():
        name = prefix + key
        if type(entry) is not dict:
            continue
        if entry.get("type") == "TensorDict":
            found[key] = columns_in(_entry(entries, key, name), f"{name}/", depth + 1)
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


def json_in(path: Path) -> Any:
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    return parsed_json(path.read_bytes(), path)
