"""`save_hdf5`, `load_hdf5` and pickles: self-contained copies, made in bounded memory.

`docs/format.md` has the format.
"""

import copy
import errno
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from ...arguments import PathArgument, absolute
from ...errors import ArgumentError, ExistsError, FormatError, UnsupportedError, disk_errors, warn
from ..common import Array, Folder, Save, trees
from ._base import DiskBuffer, key_needs_no_folder, stock_options
from ._steps import Tree

_STORAGE_OPTIONS = ("memory", "frame_stack", "store_as", "compress", "mutable")
_FORMAT_1_GROUP = "mmbuf/tianshou"
# The attributes that loading makes anew. A pickle carries any others, such as a subclass's.
_REBUILT = {
    *("options", "maxsize", "stack_num", "last_index", "buffers", "buffer_num", "_meta"),
    *("_indices", "_save_obs_next", "_save_only_last_obs", "_sample_avail", "_random_state"),
    *("_size", "_insertion_idx", "_ep_return", "_ep_len", "_ep_start_idx", "_random_seed"),
    *("_offset", "_extend_offset", "_lengths", "_alpha", "_beta", "_weight_norm", "_max_prio"),
    *("_folder", "_slots", "_stream", "_fitter", "_is_just_resumed"),
}


class SavableBuffer(DiskBuffer):
    _SETTINGS: tuple[str, ...]  # those of the constructor's arguments that tell the classes apart

    def save_hdf5(self, path: PathArgument, compression: str | None = None) -> None:
        """Write a compressed snapshot. It replaces a file at `path` only once it is whole."""
        if compression not in (None, "gzip"):
            raise UnsupportedError(f"snapshots always use gzip; leave out {compression=}")
        self._catch_up()
        self._folder.save_file(path, {"tianshou": self._state()}, self._arrays())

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
        compress: str | Mapping[str, str] | None = None,
        mutable: Iterable[str] | None = None,
    ) -> Self:
        """Copy a snapshot, or a file of the stock class, into a new or a temporary `folder`."""
        if str(device) not in ("None", "cpu"):
            raise UnsupportedError(f"batches hold arrays, never tensors; leave out {device=}")
        options: Tree = {"memory": memory, "compress": compress, "mutable": mutable}
        options |= {"frame_stack": frame_stack, "store_as": store_as}
        loaded = cls._load(absolute(path), folder, options)
        loaded._restart()
        return loaded

    def __getstate__(self) -> Tree:
        """A pickle holds every step, and loads into a temporary folder."""
        self._catch_up()
        return {
            "rows": self._folder.embedded({"tianshou": self._state()}, self._arrays()),
            "options": {name: self._folder.options[name] for name in _STORAGE_OPTIONS},
            "attributes": {name: vars(self)[name] for name in vars(self) if name not in _REBUILT},
        }

    def __setstate__(self, state: Tree) -> None:
        # A subclass's constructor may take other arguments.
        kind: Any = next(each for each in type(self).__mro__ if "_SETTINGS" in vars(each))
        with closing(state["rows"]) as rows:
            loaded = kind._load(rows.file(), None, state["options"])
        if not state.get("is_copy"):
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

    def _state(self) -> Tree:
        options = self.stack_num, not self._save_obs_next, self._save_only_last_obs
        sub_buffers = self._sub_buffers
        return {
            "rows": len(self),
            "settings": self._settings(),
            "options": stock_options(*options, self._sample_avail, self._random_seed),
            "cursors": self._slots.ring.cursors,
            "episodes": [(one._ep_return, one._ep_len, one._ep_start_idx) for one in sub_buffers],
            "random": [each._random_state.get_state() for each in (self, *sub_buffers)],
            "keys": self._slots.user_keys if len(self) else [],
        }

    def _arrays(self) -> dict[str, Array]:
        if not len(self):
            return {}
        slots = self._slots
        return {"cuts": slots.cuts} | {f"keys/{key}": slots.arrays[key] for key in slots.user_keys}

    @classmethod
    def _load(cls, source: Path, folder: PathArgument | None, options: Tree) -> Self:
        """The buffer as it was saved, in the middle of its episodes."""
        if source.exists() and not h5py.is_hdf5(source):
            raise FormatError(f"{source} is not an HDF5 file")
        with disk_errors(source), h5py.File(source, "r") as file:
            is_stock = "mmbuf" not in file
            state = _stock_state(file) if is_stock else _snapshot_state(file)
            if state["settings"].keys() != set(cls._SETTINGS):
                raise ArgumentError(
                    f"{source} holds another kind of buffer than {cls.__name__}: one with "
                    f"{', '.join(state['settings'])}"
                )
            if state["keys"] and folder is not None:
                raise key_needs_no_folder(state["keys"][0], "folder")
            keywords = state["settings"] | state["options"] | options
            copy_rows = cls._copy_stock_rows if is_stock else cls._copy_snapshot_rows
            loaded = cls._filled(folder, keywords, partial(copy_rows, state=state, file=file))
            try:
                loaded._rescan(state["cursors"])
                if not is_stock:
                    loaded._restore(state, file)
            except BaseException:
                loaded.close()
                raise
        return loaded

    @classmethod
    def _filled(
        cls, path: PathArgument | None, keywords: Tree, fill: Callable[[Self], None]
    ) -> Self:
        """A new buffer, with the steps that `fill` gives it."""
        if path is None:
            buffer = cls(**keywords)
            fill(buffer)
            return buffer
        # It is made beside its folder, so that a kill cannot leave a part for a run to resume.
        _require_empty(absolute(path))
        with Folder(path).replacing() as draft:
            with cls(**keywords, path=draft) as buffer:
                fill(buffer)
            del buffer  # Windows moves no folder that holds a mapped file.
            _require_empty(absolute(path))  # Another run may have come.
        return cls(**keywords | {"resume": True}, path=path)

    def _copy_snapshot_rows(self, state: Tree, file: Any) -> None:
        if state["rows"]:
            self._folder.restore(Save(file.filename))

    def _copy_stock_rows(self, state: Tree, file: Any) -> None:
        read = partial(trees.rows_of, _datasets(file["_meta"], self.maxsize))
        for stream, start in enumerate(self._slots.offsets):
            cursor, stop = start + state["cursors"][stream], start + state["lengths"][stream]
            self._extend(stream, range(cursor, stop), read)
            self._extend(stream, range(start, cursor), read)

    def _restore(self, state: Tree, file: Any) -> None:
        """All that the rows of a snapshot do not tell."""
        slots, sub_buffers = self._slots, self._sub_buffers
        for each, (total, length, start) in zip(sub_buffers, state["episodes"], strict=True):
            each._ep_return = np.array(total) if isinstance(total, list) else total
            each._ep_len, each._ep_start_idx = length, start
        for each, random in zip((self, *sub_buffers), state["random"], strict=True):
            each._random_state.set_state(tuple(random))
        if not state["rows"]:
            return
        if _FORMAT_1_GROUP in file:  # It has no cuts.
            for number, key in enumerate(state["keys"]):
                dataset = file[_FORMAT_1_GROUP][str(number)]
                slots.arrays[key] = slots.new_array(dataset.shape, dataset.dtype)
                dataset.read_direct(slots.arrays[key])
        else:
            save = Save(file.filename)
            save.read_array("cuts", lambda *_: slots.cuts)
            for key in state["keys"]:
                slots.arrays[key] = save.read_array(f"keys/{key}", slots.new_array)
        self._show_columns()


def _require_empty(folder: Path) -> None:
    with disk_errors(folder):
        is_empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not is_empty:
        why = (
            "a load needs a new folder; give another, or delete this one. To go on with a buffer "
            "that is in it, give the constructor path= and resume=True"
        )
        raise ExistsError(errno.EEXIST, why, str(folder))


def _not_from_tianshou(file: Any) -> FormatError:
    return FormatError(
        f"{file.filename} is not from save_hdf5 of Tianshou 2; try mmbuf.import_archive"
    )


def _snapshot_state(file: Any) -> Any:
    if _FORMAT_1_GROUP in file:
        return json.loads(file[_FORMAT_1_GROUP].attrs["state"])
    state = Save(file.filename).state
    if not isinstance(state, dict) or "tianshou" not in state:
        raise _not_from_tianshou(file)
    return state["tianshou"]


def _stock_state(file: Any) -> Tree:
    """Its sub-buffers and priorities are pickles as large as the buffer, so they are not read."""
    attrs = {name: np.asarray(value).tolist() for name, value in file.attrs.items()}
    if "_meta" not in file or not {"maxsize", "_insertion_idx"} <= attrs.keys():
        raise _not_from_tianshou(file)
    if "horizon" in attrs or "cached_buffer_num" in attrs:
        raise UnsupportedError(f"{file.filename} holds a HER or cached buffer; load it in Tianshou")
    if "buffer_num" in attrs:
        settings = {"total_size": attrs["maxsize"], "buffer_num": attrs["buffer_num"]}
        lengths, size = file["_lengths"][:], attrs["maxsize"] // attrs["buffer_num"]
        cursors = np.where(lengths, (file["last_index"][:] + 1) % size, 0).tolist()
    else:
        settings = {"size": attrs["maxsize"]}
        lengths, cursors = [attrs["_size"]], [attrs["_insertion_idx"]]
    if "_alpha" in attrs:
        settings |= {name: attrs[f"_{name}"] for name in ("alpha", "beta", "weight_norm")}
        warn(f"the priorities in {file.filename} are left out")
    options = attrs["stack_num"], not attrs["_save_obs_next"], attrs["_save_only_last_obs"]
    return {
        "settings": settings,
        "options": stock_options(*options, attrs["_sample_avail"], random_seed=42),
        "lengths": lengths,
        "cursors": cursors,
        "keys": [],
    }


def _datasets(node: Any, slots: int) -> Any:
    """What Tianshou pickled stands as objects, which are refused or left out as in `add`."""
    if isinstance(node, h5py.Group):
        return {key: _datasets(child, slots) for key, child in node.items()}
    is_array = node.attrs.get("__data_type__") in ("ndarray", "Tensor")
    return node if is_array else np.broadcast_to(np.array(None), slots)
