"""Zarr stores of versions 2 and 3, as a folder or a zip."""

import json
import os
import posixpath
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...arguments import format_size
from ...errors import ArgumentError, FormatError
from ...fields import trees, variable
from ...fields.schema import MAX_DEPTH
from .columns import Column, InMemory, Objects
from .hdf5_reader import ChunkReader, Pieces
from .listing import Listing, Workspace, counts_among, head, library, parsed_json
from .varying import TEXT

_NODES = (".zarray", ".zgroup", "zarr.json")
_CODEC_KEYS = ("compressor", "filters", "codecs")
_MEMBER_BYTES = 700  # of memory, for each in a zip
_JSON_COST = 16  # bytes of memory for each of JSON, counting the array that it describes
_MOST_JSON_BYTES = 16_000_000

Descriptions = dict[str, Any]  # the JSON files of groups and arrays, by their paths


class ZarrColumn(Column):
    def __init__(self, name: str, array: Any) -> None:
        super().__init__(name, array.shape, array.dtype)
        self.dataset = array

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        yield from reader.pieces(self.dataset, start, stop)


class _ZarrText(Column):
    """A chunk is read whole, whatever the length of its texts."""

    def __init__(self, name: str, array: Any) -> None:
        self._array = array
        longest = max(max(map(len, texts)) for texts in self._chunks(0, array.shape[0]))
        super().__init__(name, array.shape, Objects(TEXT, 4 * longest).dtype)

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        yield from self._chunks(start, stop)

    def _chunks(self, start: int, stop: int) -> Pieces:
        [rows] = self._array.chunks
        for at in range(start - start % rows, stop, rows):
            texts = self._array[max(at, start) : min(at + rows, stop)].tolist()
            yield variable.column([text or "" for text in texts])  # Zarr 2 may fill with 0 or None.


def is_store(path: Path) -> bool:
    if path.is_dir():
        return any((path / name).is_file() for name in _NODES)
    if not (head(path).startswith(b"PK") and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(map(is_node, archive.namelist()))


def list_arrays(path: Path, workspace: Workspace) -> Listing | None:
    """The arrays are found without the library, so that it never opens one that holds pickles."""
    if not is_store(path):
        return None
    zarr = library("zarr", "zarr", path)
    if path.is_dir():
        store = str(path)
        found = _described(_files(path, ""), lambda name: (path / name).open("rb"), workspace)
    else:
        found = _described_in_zip(path, workspace)
        store = zarr.storage.ZipStore(path, mode="r")
        workspace.resources.callback(_close, store)
    if any(name.endswith("zarr.json") for name in found) and zarr.__version__.startswith("2."):
        raise FormatError(
            f'{path} is a Zarr 3 store; pip install "zarr>=3", on Python 3.11 or later'
        )

    # A zip may have been made of the store's folder, and not of what is in it.
    folders = {name: name.rpartition("/")[0] for name in found}
    root = posixpath.commonpath(list(folders.values()))
    arrays: dict[str, list[Any]] = {}
    for name, description in found.items():
        if name.endswith(".zarray") or (is_node(name) and "shape" in description):
            arrays.setdefault(folders[name], []).append(description)
    columns = []
    for folder, descriptions in arrays.items():
        name = folder.removeprefix(root).lstrip("/") or path.stem
        columns.append((name.split("/"), _column(zarr, store, folder, name, descriptions)))
    groups = {}
    for name, description in found.items():
        if own := description if name.endswith(".zattrs") else description.get("attributes"):
            groups[folders[name].removeprefix(root).lstrip("/")] = own
    attributes = groups.pop("", {})
    return Listing("Zarr", counts_among(attributes) | trees.nest(columns), attributes, groups)


def is_node(name: str) -> bool:
    """Whether a file of this name describes a group or an array."""
    return name.rpartition("/")[2] in _NODES


def _close(store: Any) -> None:
    with suppress(AttributeError):  # zarr 3.1 fails to close a zip that it has not yet read.
        store.close()


def _files(root: Path, prefix: str) -> Iterator[str]:
    """Those that describe a folder and its members. An array's chunks are not listed."""
    if prefix.count("/") > MAX_DEPTH:
        raise ValueError(f"{prefix} is nested too deep")
    folder = root / prefix
    names = [name for name in (*_NODES, ".zattrs") if (folder / name).is_file()]
    yield from (prefix + name for name in names)
    if names and ".zarray" not in names:
        for name in sorted(entry.name for entry in os.scandir(folder) if entry.is_dir()):
            yield from _files(root, f"{prefix}{name}/")


def _described_in_zip(path: Path, workspace: Workspace) -> Descriptions:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if (needed := 4 * len(names) * _MEMBER_BYTES) > workspace.plan.total:
            raise ArgumentError(
                f"{path} has {len(names):,} members; unzip it, or allow at least "
                f"{needed // 10**6 + 7} MB of memory for their list"
            )
        wanted = (name for name in names if is_node(name) or re.search(r"(^|/)\.zattrs$", name))
        return _described(wanted, archive.open, workspace)


def _described(
    names: Iterable[str], open_file: Callable[[str], IO[bytes]], workspace: Workspace
) -> Descriptions:
    found, left = {}, workspace.plan.total // 2 // _JSON_COST
    for name in names:
        with open_file(name) as file:
            text = file.read(min(left, _MOST_JSON_BYTES))
        if len(text) == _MOST_JSON_BYTES:
            raise FormatError(f"{name} has more than {format_size(_MOST_JSON_BYTES)} of JSON")
        if (left := left - len(text)) <= 0:
            raise ArgumentError(
                f"the store's arrays and attributes, as far as {name}, fill the memory; allow more"
            )
        found[name] = parsed_json(text, Path(name))
    return found


def _column(zarr: Any, store: Any, folder: str, name: str, descriptions: list[Any]) -> Column:
    codecs = json.dumps([each.get(key) for each in descriptions for key in _CODEC_KEYS])
    if "pickle" in codecs.lower():
        return Column(name, tuple(descriptions[0]["shape"]))
    if images := re.findall(r"imagecodecs_\w+", codecs):
        imagecodecs = library("imagecodecs.numcodecs", "imagecodecs", f"{name} ({images[0]})")
        imagecodecs.register_codecs(images, verbose=False)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It remarks on what other libraries may not read.
            array = zarr.open_array(store=store, path=folder, mode="r")
    except (ValueError, KeyError, TypeError) as error:
        raise FormatError(f"zarr {zarr.__version__} cannot open {name}: {error}") from error
    if "vlen-utf8" in codecs and len(array.shape) == 1 and array.shape[0]:
        return _ZarrText(name, array)
    if array.dtype.hasobject:
        return Column(name, array.shape)
    return ZarrColumn(name, array) if array.shape else InMemory(name, np.asarray(array[()]))
