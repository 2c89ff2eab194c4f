"""`save_hdf5`, `load_hdf5` and pickles: self-contained copies, made in bounded memory.

`docs/format.md` has the format.
"""

import copy
import errno
import json
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from ... import export_hdf5, import_archive
from ...arguments import PathArgument, absolute
from ...errors import ArgumentError, ExistsError, FormatError, UnsupportedError, disk_errors, warn
from ...storage import system
from ...storage.files.folder import make_folder
from .._backing import (
    FileToEmbed,
    archive_roles,
    remove_temporary,
    remove_with,
    scratch_folder,
    temporary_folder,
)
from ..common import rows_of
from ._base import STORAGE, DiskBuffer, stock_options, unkept
from ._rows import Tree
from ._slots import DERIVED

_GROUP, _VERSION = "mmbuf/tianshou", 1
# The attributes that loading makes anew. A pickle carries any others, such as a subclass's.
_REBUILT = {
    *("options", "maxsize", "stack_num", "last_index", "buffers", "buffer_num", "_meta"),
    *("_indices", "_save_obs_next", "_save_only_last_obs", "_sample_avail", "_random_state"),
    *("_size", "_insertion_idx", "_ep_return", "_ep_len", "_ep_start_idx", "_random_seed"),
    *("_offset", "_extend_offset", "_lengths", "_alpha", "_beta", "_weight_norm", "_max_prio"),
    *("_slots", "_intake", "_storage", "_is_temporary", "_is_just_resumed", "_cuts"),
}


class SavableBuffer(DiskBuffer):
    _SETTINGS: tuple[str, ...]  # those of the constructor's arguments that tell the classes apart

    def save_hdf5(self, path: PathArgument, compression: str | None = None) -> None:
        """Write a compressed snapshot. It replaces a file at `path` only once it is whole."""
        if compression not in (None, "gzip"):
            raise UnsupportedError(f"snapshots always use gzip; leave out {compression=}")
        self._catch_up()
        target = absolute(path).resolve()
        with disk_errors(target), scratch_folder(target.parent) as scratch:
            draft = scratch / "snapshot.h5"
            if len(self):
                export_hdf5(self.mmbuf, draft, layout="compact")
            with h5py.File(draft, "a") as file:
                group = file.create_group(_GROUP)
                group.attrs["state"] = json.dumps(self._state(), default=lambda a: a.tolist())
                if len(self):
                    group.create_dataset("cuts", data=self._slots.cuts, compression="gzip")
                for number, key in enumerate(self._own_keys()):
                    group[str(number)] = self._slots.arrays[key]
            system.sync_path(draft)
            system.replace(draft, target)
            system.sync_path(target.parent)

    @classmethod
    def load_hdf5(
        cls,
        path: PathArgument,
        device: str | None = None,
        *,
        folder: PathArgument | None = None,
        memory: int | str | None = "auto",
        frame_stack: Any = None,
        store_as: Any = None,
        compress: str | None = None,
    ) -> Self:
        """Copy a snapshot, or a file of the stock class, into a new or a temporary `folder`."""
        if str(device) not in ("None", "cpu"):
            raise UnsupportedError(f"batches hold arrays, never tensors; leave out {device=}")
        options: Tree = {"memory": memory, "compress": compress}
        options |= {"frame_stack": frame_stack, "store_as": store_as}
        loaded = cls._load(absolute(path), folder, options)
        loaded._restart()
        return loaded

    @classmethod
    def _load(cls, source: Path, folder: PathArgument | None, options: Tree) -> Self:
        """The buffer as it was saved, in the middle of its episodes."""
        if source.exists() and not h5py.is_hdf5(source):
            raise FormatError(f"{source} is not an HDF5 file")
        with disk_errors(source), h5py.File(source, "r") as file:
            state = _own_state(file) if _GROUP in file else _stock_state(file)
            if state["settings"].keys() != set(cls._SETTINGS):
                raise ArgumentError(
                    f"{source} holds another kind of buffer than {cls.__name__}: one with "
                    f"{', '.join(state['settings'])}"
                )
            keywords = state["settings"] | state["options"] | options
            if _GROUP not in file:
                fill = partial(cls._copy_stock, state=state, meta=file["_meta"])
                return cls._assemble(folder, keywords, fill=fill, cursors=state["cursors"])
            if state["keys"] and folder is not None:
                raise unkept(state["keys"][0], "folder")
            loaded = cls._assemble(folder, keywords, archive=source if state["rows"] else None)
            try:
                loaded._restore(state, file[_GROUP])
            except BaseException:
                loaded.close()
                raise
        return loaded

    @classmethod
    def _assemble(
        cls,
        folder: PathArgument | None,
        keywords: Tree,
        *,
        archive: Path | None = None,
        fill: Callable[[Self], None] | None = None,
        cursors: Sequence[int] | None = None,
    ) -> Self:
        """A buffer with the steps of an `archive`, or with those that `fill` adds to it.

        It is made beside its folder, so that a kill cannot leave a part for a later run to resume.
        """
        home = temporary_folder() if folder is None else absolute(folder).resolve()
        keywords = keywords | {"resume": True}
        try:
            _make_way(home)
            with disk_errors(home), scratch_folder(home.parent) as scratch:
                draft = scratch / "buffer"
                if archive is not None:
                    options = {name: keywords[name] for name in STORAGE}
                    import_archive(archive, draft, roles=archive_roles(archive), **options).close()
                with closing(cls(**keywords, path=draft)) as made:
                    if fill is not None:
                        fill(made)
                del made  # Windows moves no folder that holds a mapped file.
                system.rename(draft, home, swap=False)
                system.sync_path(home.parent)
            made = cls(**keywords, path=home)
        except BaseException:
            remove_temporary(home)
            raise
        made._is_temporary = folder is None
        if folder is None:
            remove_with(made._slots, made.mmbuf)
        if fill is not None and len(made):
            made._follow(cursors)
        return made

    def __getstate__(self) -> Tree:
        """A pickle holds every step, and loads into a temporary folder."""
        return {
            "rows": FileToEmbed(self.save_hdf5, self.mmbuf.path.parent),
            "options": self._storage,
            "attributes": {name: vars(self)[name] for name in vars(self) if name not in _REBUILT},
        }

    def __setstate__(self, state: Tree) -> None:
        # A subclass's constructor may take other arguments.
        kind: Any = next(each for each in type(self).__mro__ if "_SETTINGS" in vars(each))
        with closing(state["rows"]) as parcel:
            loaded = kind._load(parcel.file(), None, state["options"])
        if state.get("is_copy"):
            loaded._is_just_resumed = False
        else:
            loaded._restart()
        self.__dict__.update(vars(loaded) | state["attributes"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle's, a copy's episodes go on, since there has been no restart."""
        other = memo[id(self)] = type(self).__new__(type(self))
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo) | {"is_copy": True})
        return other

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def _settings(self) -> Tree:
        raise NotImplementedError

    def _own_keys(self) -> list[str]:
        return [key for key in self._slots.arrays if key not in DERIVED and len(self)]

    def _state(self) -> Tree:
        options = self.stack_num, not self._save_obs_next, self._save_only_last_obs
        return {
            "version": _VERSION,
            "rows": len(self),
            "settings": self._settings(),
            "options": stock_options(*options, self._sample_avail, self._random_seed),
            "cursors": self._slots.cursors,
            "episodes": [(r._ep_return, r._ep_len, r._ep_start_idx) for r in self._rings],
            "random": [each._random_state.get_state() for each in (self, *self._rings)],
            "keys": self._own_keys(),
        }

    def _restore(self, state: Tree, group: Any) -> None:
        self._follow(state["cursors"])
        if "cuts" in group:
            group["cuts"].read_direct(self._slots.cuts)
        for ring, (total, length, start) in zip(self._rings, state["episodes"], strict=True):
            ring._ep_return = np.array(total) if isinstance(total, list) else total
            ring._ep_len, ring._ep_start_idx = length, start
        for each, random in zip((self, *self._rings), state["random"], strict=True):
            each._random_state.set_state(tuple(random))
        for number, key in enumerate(state["keys"]):
            dataset = group[str(number)]
            self._slots.arrays[key] = self._slots.new_array(dataset.shape[1:], dataset.dtype)
            dataset.read_direct(self._slots.arrays[key])
        if state["keys"]:
            self._show_columns()

    def _copy_stock(self, state: Tree, meta: Any) -> None:
        read, size = partial(rows_of, _datasets(meta, self.maxsize)), self._slots.size
        for stream, (cursor, rows) in enumerate(zip(state["cursors"], state["rows"], strict=True)):
            start = stream * size
            self._extend(stream, range(start + cursor, start + rows), read)
            self._extend(stream, range(start, start + cursor), read)


def _own_state(file: Any) -> Tree:
    state: Tree = json.loads(file[_GROUP].attrs["state"])
    if state["version"] > _VERSION:
        raise FormatError(f"{file.filename} was saved by a newer mmbuf")
    return state


def _stock_state(file: Any) -> Tree:
    """Its sub-buffers and priorities are pickles as large as the buffer, so they are not read."""
    attrs = {name: np.asarray(value).tolist() for name, value in file.attrs.items()}
    if "_meta" not in file or not {"maxsize", "_insertion_idx"} <= attrs.keys():
        raise FormatError(
            f"{file.filename} is not from save_hdf5 of Tianshou 2; try mmbuf.import_archive"
        )
    if "horizon" in attrs or "cached_buffer_num" in attrs:
        raise UnsupportedError(f"{file.filename} holds a HER or cached buffer; load it in Tianshou")
    settings, rows, cursors = (
        {"size": attrs["maxsize"]},
        [attrs["_size"]],
        [attrs["_insertion_idx"]],
    )
    if "buffer_num" in attrs:
        settings = {"total_size": attrs["maxsize"], "buffer_num": attrs["buffer_num"]}
        rows, size = file["_lengths"][:], attrs["maxsize"] // attrs["buffer_num"]
        cursors = np.where(rows, (file["last_index"][:] + 1) % size, 0).tolist()
    if "_alpha" in attrs:
        settings |= {name: attrs[f"_{name}"] for name in ("alpha", "beta", "weight_norm")}
        warn(f"the priorities in {file.filename} are left out")
    options = attrs["stack_num"], not attrs["_save_obs_next"], attrs["_save_only_last_obs"]
    return {
        "settings": settings,
        "options": stock_options(*options, attrs["_sample_avail"], 42),
        "rows": rows,
        "cursors": cursors,
    }


def _datasets(node: Any, slots: int) -> Any:
    """What Tianshou pickled stands as objects, which are refused or left out as in `add`."""
    if isinstance(node, h5py.Group):
        return {key: _datasets(child, slots) for key, child in node.items()}
    is_array = node.attrs.get("__data_type__") in ("ndarray", "Tensor")
    return node if is_array else np.broadcast_to(np.array(None), slots)


def _make_way(home: Path) -> None:
    with disk_errors(home):
        make_folder(home.parent)
    try:
        home.rmdir()
    except FileNotFoundError:
        pass
    except OSError:
        why = (
            "a load needs a new folder; give another, or delete this one. To go on with a buffer "
            "that is in it, give the constructor path= and resume=True"
        )
        raise ExistsError(errno.EEXIST, why, str(home)) from None
