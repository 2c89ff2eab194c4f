"""`Storage`: what a TorchRL replay buffer writes to and reads from."""

import multiprocessing
import os
from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import storages

from ... import ReplayBuffer, convert
from ...arguments import PathArgument, absolute, counted, switch, whole_number
from ...errors import (
    ArgumentError,
    BusyError,
    NotEnoughDataError,
    SchemaError,
    UnsupportedError,
    warn,
)
from .._backing import (
    Settings,
    archive_roles,
    claiming,
    folder_roles,
    holds_buffer,
    open_buffer,
    remove_temporary,
    remove_with,
    require_new_run,
    require_same,
    temporary_folder,
)
from ..common import Ring, give_roles, rows_of
from . import _parts
from ._fields import Entries, Fields, Key, declared
from ._indices import resolve
from ._saving import Saved, newer_rows, packed, read_saved, require_no_rows, unpacked

TRAJECTORY_KEYS = (("collector", "traj_ids"), ("episode",))


# TorchRL has a default collate function only for its own kinds of storage, such as this one.
class Storage(storages.TensorStorage):  # type: ignore[misc]
    """In the place of `LazyTensorStorage` or `LazyMemmapStorage`. Reads return copies.

    With `ndim=2`, each environment is a stream. Rows that are already at `path` are used only
    with `resume`, or after a load of what their run saved.
    """

    max_size: int
    initialized = True  # A collector would otherwise write made-up rows, and then empty it.
    supports_conditional_update = False

    def __init__(
        self,
        max_size: int,
        *,
        path: PathArgument | None = None,
        resume: bool = False,
        memory: int | str | None = "auto",
        ndim: int = 1,
        device: Any = "cpu",
        frame_stack: int | Mapping[str, Any] | None = None,
        store_as: Any = None,
        compress: str | None = None,
        **others: Any,
    ) -> None:
        originals = storages.LazyTensorStorage, storages.LazyMemmapStorage
        _parts.refuse(self, others, originals, "leave that out; path= names the folder")
        if ndim not in (1, 2):
            raise UnsupportedError("ndim must be 1 or 2; flatten the environments into one axis")
        if device is not None and str(device) != "cpu":
            raise UnsupportedError("batches come on the CPU; move them with a transform")
        storages.Storage.__init__(self, whole_number("max_size", max_size, 1))
        self.ndim, self.device = ndim, torch.device("cpu")
        self._path = None if path is None else absolute(path)
        if self._path is not None and self._path.suffix.lower() in (".h5", ".hdf5", ".hdf"):
            raise ArgumentError(f"path names a folder, and {path} would be taken for an export")
        self._options: dict[str, Any] = {
            "memory": memory,
            "frame_stack": frame_stack,
            "store_as": store_as,
            "compress": compress,
        }
        self._resume = switch("resume", resume)
        self._alpha: float | None = None
        self._buffer: ReplayBuffer | None = None
        self._known_fields: Fields | None = None
        self._origin = 0  # of the ring
        self._creator = os.getpid()
        self._is_starting = True  # so that any rows in the folder are from an earlier run
        self._is_at_seam = True  # so that the next row starts a trajectory, whatever its id
        self._loads, self._shared_loads = 0, multiprocessing.RawValue("q", 0)
        if self._resume and self._path is not None and holds_buffer(self._path):
            self._open(self._path)

    @property
    def mmbuf(self) -> ReplayBuffer:
        """The buffer underneath. `loads` and `load_state_dict` replace it with another."""
        if self._buffer is None and self.ndim > 1:
            self._require_own_rows()
            raise NotEnoughDataError("there is no buffer until a write shows how many streams")
        return self._created(1)

    def close(self) -> None:
        """Flush, and let go of the folder."""
        if self._buffer is not None:
            self._buffer.close()

    def __len__(self) -> int:
        self._require_own_rows()
        ring = self._ring()
        return ring.held * len(ring.ends)

    @property
    def shape(self) -> Any:
        self._require_own_rows()
        ring = self._ring()
        return torch.Size((ring.held, len(ring.ends))[: self.ndim])

    def get(self, index: Any) -> Any:
        return self._read(index, None)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Append. `cursor` must name the slots that come next in the ring."""
        try:
            if not set_cursor or isinstance(cursor, tuple | slice):
                raise UnsupportedError("stored rows do not change; use extend or add")
            self._append(np.asarray(torch.as_tensor(cursor).cpu()), data)
        except BaseException as error:
            self._align_writers()  # They move before they write.
            if isinstance(error, BusyError) and os.getpid() != self._creator:
                raise UnsupportedError(
                    "only one process can write to a storage; give the workers no replay buffer, "
                    "and extend it with what the collector yields"
                ) from error
            raise
        self._set_last_cursor(cursor)
        self._bump_mutation_revision()

    def dumps(self, path: PathArgument) -> None:
        """Bring the checkpoint in `path` up to date, or replace another storage's.

        As in TorchRL, it needs a write first. A run that saves as it starts would lose its rows.
        """
        if self.mmbuf.schema is None:
            raise NotEnoughDataError(
                "nothing has been written to this storage, so a save could only replace one that "
                "holds rows; call loads or extend first"
            )
        self._saved().write(self.mmbuf, absolute(path))

    def loads(self, path: PathArgument) -> None:
        """Replace the rows with those that `dumps` saved. If that fails, they stay.

        So they do at the start of a run, if they go on from that save: it lacks the newest.
        """
        self._load(absolute(path), f"the save in {path}")

    def state_dict(self) -> dict[str, Any]:
        """It holds the rows, compressed, in tensors that lie on the disk."""
        return {"snapshot": packed(self._saved(), self.mmbuf) if len(self) else None}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "snapshot" not in state_dict:
            raise UnsupportedError("this state is another storage's; extend from that storage")
        snapshot = state_dict["snapshot"]
        if snapshot is None:
            if self._is_starting and self._path is not None:
                require_no_rows(self._path)
            self._empty()
            self._align_writers()
        elif isinstance(snapshot, str):  # Format 1 names a checkpoint.
            self.loads(snapshot)
        else:
            with unpacked(snapshot, self._path) as folder:
                self._load(folder, "this state dict")

    @property
    def checkpointer(self) -> None:
        return None

    @checkpointer.setter
    def checkpointer(self, value: Any) -> None:
        """A replay buffer sets this once it has its sampler and writer, and gives no other sign."""
        if value is not None:
            raise UnsupportedError("dumps writes mmbuf checkpoints; leave the checkpointer out")
        if owners := self._owners():
            try:
                self._require_alpha(_parts.adopt(owners[-1]))
            except BaseException:
                self._attached_entities.remove(owners[-1])
                raise
            self._align_writers()

    def register_save_hook(self, hook: Any) -> None:
        raise UnsupportedError("a checkpoint holds the rows as they are stored, and takes no hooks")

    register_load_hook = register_save_hook

    def flatten(self) -> "Storage":
        if self.ndim > 1:
            raise UnsupportedError("a flat copy would hold every row; index this storage instead")
        return self

    def __getstate__(self) -> Any:
        """A new process gets a handle to the same folder. Anyone else would expect a copy."""
        if get_spawning_popen() is None:
            raise UnsupportedError("a pickle would hold no rows; use dumps or state_dict")
        _ = self.mmbuf
        return storages.Storage.__getstate__(self)

    def __repr__(self) -> str:
        return (
            f"Storage({self.max_size}, path={self._path and str(self._path)!r}, ndim={self.ndim})"
        )

    @property
    def _is_full(self) -> bool:
        """Printing a replay buffer asks, so this must work before a load."""
        ring = self._ring()
        return ring.held == ring.size

    @property
    def _len_along_dim0(self) -> int:
        return self._ring().held

    def _max_size_along_dim0(self, *, single_data: Any = None, batched_data: Any = None) -> int:
        if self._buffer is not None or self.ndim == 1:
            return self._ring().size
        data, axis = (batched_data, 1) if single_data is None else (single_data, 0)
        shape = getattr(data, "shape", ())
        return self._rows(shape[axis] or 1 if len(shape) > axis else 1)  # `set` refuses the rest.

    def _rows(self, streams: int) -> int:
        """As in TorchRL, the size is rounded up to give each environment the same."""
        return -(-self.max_size // streams)

    def _empty(self) -> None:
        self._require_own_rows()
        if self._buffer is not None:
            claiming(self._buffer.clear)
        self._origin = self._ring().origin
        self._bump_mutation_revision()

    def _require_own_rows(self) -> None:
        """Not in the constructor, since a run that resumes builds its storage before it loads."""
        if self._buffer is None and self._path is not None and not self._resume:
            require_new_run(self._path)

    def _ring(self) -> Ring:
        if self._loads != self._shared_loads.value:
            raise UnsupportedError(
                "another process has loaded other rows into this storage; "
                "start the processes that use it after loads or load_state_dict"
            )
        if self._buffer is None:
            return Ring.empty(self.max_size)
        oldest, ends = self._buffer.bounds()
        ring = Ring.in_step(oldest, ends, self.max_size // len(ends), self._origin)
        self._origin = ring.origin
        return ring

    def _fields(self) -> Fields | None:
        if self._known_fields is None and self._buffer is not None:
            schema = self._buffer.schema
            self._known_fields = None if schema is None else Fields.stored(schema)
        return self._known_fields

    def _read(self, index: Any, keys: list[Key] | None) -> Any:
        self._require_own_rows()
        ring, fields = self._ring(), self._fields()
        slots, streams = resolve(ring, index, self.ndim)
        if fields is None:
            raise NotEnoughDataError("the storage is empty")
        names = None if keys is None else ["_id", *fields.names(keys)]
        batch = self.mmbuf.take(ring.serials(slots, streams), stream=streams, fields=names)
        data = fields.to_tensordict(batch)
        if keys is None and _parts.adds_index(self._owners()):
            spread = slots.reshape(slots.shape + (1,) * (data.ndim - batch["_id"].ndim))
            data.set("index", torch.tensor(spread).expand(data.shape).contiguous())
        return data

    def _append(self, slots: Any, data: Any) -> None:
        lead_axes = slots.ndim + self.ndim - 1  # `add` has no axis for time.
        tensors, _ = entries = Entries.of(data, lead_axes)
        lead = (slots.size, *data.shape[slots.ndim :])[: self.ndim]
        if _parts.adds_index(self._owners()):
            tensors.pop(("index",), None)
        if len(lead) < self.ndim or 0 in lead[1:]:
            raise SchemaError(f"with ndim=2, data of shape {data.shape} has too few axes")
        streams = lead[1] if self.ndim > 1 else 1
        buffer, ring = self._created(streams), self._ring()
        if streams != buffer.streams:
            raise SchemaError(
                f"the storage holds {counted(buffer.streams, 'environment')}, not {streams}; "
                "use as many, or start a new storage with another path"
            )
        if (slots.ravel() != (ring.cursor + np.arange(slots.size)) % ring.size).any():
            raise UnsupportedError(
                f"rows are only appended, and the next slot is {ring.cursor}, not {slots.flat[0]}"
            )
        fields = self._fields() or Fields.planned(entries, lead_axes)
        if slots.ndim == 0:
            tensors = {key: tensor[None] for key, tensor in tensors.items()}
        steps = fields.to_steps(tensors, lead)
        steps["_first"] = self._trajectory_starts(tensors, lead, ring)
        if self._fields() is None:
            give_roles(buffer, *declared(steps, len(lead)))
        self._is_starting, self._is_at_seam = False, True  # A write that fails leaves a gap.
        if self.ndim == 1:
            claiming(buffer.extend, steps)
        # A value that is refused must not leave some environments ahead of the others.
        elif lead[0] < streams or self._options["store_as"] or fields.converts(tensors):
            for time in range(lead[0]):
                claiming(buffer.add_batch, rows_of(steps, time))
        else:
            for stream in range(streams):
                claiming(buffer.extend, rows_of(steps, np.s_[:, stream]), stream=stream)
        self._is_at_seam = False

    def _trajectory_starts(self, tensors: dict[Key, Any], lead: tuple[int, ...], ring: Ring) -> Any:
        """A change of trajectory id need not come with an end flag, or a jump in observations."""
        starts = torch.zeros(lead, dtype=torch.bool)
        starts[:1] = self._is_at_seam or ring.held == 0
        for key in tensors.keys() & TRAJECTORY_KEYS if lead[0] else ():
            ids = tensors[key].cpu().reshape(*lead, -1)
            starts[1:] |= (ids[1:] != ids[:-1]).any(-1)
            if ring.held:
                newest = self._read((ring.cursor - 1) % ring.size, [key]).get(key)
                if newest.numel() == ids[0].numel():  # If not, the write itself is refused.
                    starts[0] |= (ids[0] != newest.reshape(ids[0].shape)).any(-1)
        return starts

    def _created(self, streams: int) -> ReplayBuffer:
        if self._buffer is None:
            if os.getpid() != self._creator:
                raise UnsupportedError("write to the storage once before other processes use it")
            capacity = self._rows(streams) * streams
            seed = (self._rng or torch).initial_seed()
            options = {"streams": streams, "alpha": self._alpha, "seed": seed, **self._options}
            self._buffer = open_buffer(
                self, self._path, capacity, resume=self._resume, arguments=_arguments, **options
            )
            self.max_size = capacity
        return self._buffer

    def _load(self, source: Path, subject: str) -> None:
        self._ring()  # which raises once closed: the folder may be another run's by now
        if self._path is None and os.getpid() != self._creator:
            raise UnsupportedError("only the process that made a temporary storage can load it")
        saved, record = read_saved(source)
        self._require_fit(subject, saved.max_size, saved.streams, saved.ndim)
        if self._alpha not in (None, saved.alpha):
            raise ArgumentError(
                f"{subject} was made with alpha={saved.alpha}, and the sampler has {self._alpha}; "
                "load it with the sampler that it had, and extend this replay buffer from that one"
            )
        folder = self._path if self._is_starting else None
        if folder is not None and (newer := newer_rows(folder, saved, record, self._resume)):
            warn(
                f"{folder} goes on from {subject} by {counted(newer, 'transition')}, so the "
                "storage keeps what it holds; to go back to the save, give another path"
            )
            if self._buffer is None:
                self._open(folder)
            self._origin = int(record.ends[0]) - saved.written
        else:
            self._replace(source)
            self._origin = int(self._ring().ends[0]) - saved.written
        self._is_at_seam = True
        self._align_writers()
        self._bump_mutation_revision()

    def _replace(self, source: Path) -> None:
        previous = self._buffer
        folder = previous.path if previous is not None else self._path or temporary_folder()
        is_ours = holds_buffer(folder) or (folder.is_dir() and not any(folder.iterdir()))
        self.close()
        try:
            options = {"alpha": self._alpha, "overwrite": is_ours, **self._options}
            claiming(convert, source, folder, roles=archive_roles(source), **options)
        except BaseException:
            if previous is not None:
                self._open(folder)
            elif self._path is None:
                remove_temporary(folder)
            raise
        self._open(folder)
        self._is_starting = False
        self._loads = self._shared_loads.value = self._loads + 1

    def _open(self, folder: Path) -> None:
        buffer = ReplayBuffer(folder, roles=folder_roles(folder), **self._options)
        if self._path is None:
            remove_with(self, buffer)
        try:
            ndim = 2 if buffer.streams > 1 else None
            self._require_fit(f"the buffer in {folder}", buffer.capacity, buffer.streams, ndim)
        except BaseException:
            buffer.close()
            raise
        self._buffer, self._known_fields, self.max_size = buffer, None, buffer.capacity
        if spare := len(buffer) - len(self):
            warn(
                f"some environments in {folder} are ahead by {counted(spare, 'transition')} in "
                "all, as after a kill in a write, so as many of their oldest are not drawn"
            )

    def _require_fit(self, subject: str, max_size: int, streams: int, ndim: int | None) -> None:
        fits = self._rows(streams) * streams == max_size
        stored = {"max_size": None if fits else max_size, "ndim": ndim, "environments": streams}
        environments = None if self._buffer is None else self._buffer.streams
        given = {"max_size": self.max_size, "ndim": self.ndim, "environments": environments}
        require_same(subject, stored, given)

    def _require_alpha(self, alpha: float | None) -> None:
        """The sampler has the exponent, and a buffer is created with it."""
        if alpha is None:
            return
        if self._buffer is not None and self._buffer.alpha != alpha:
            raise ArgumentError(
                f"the buffer in {self._buffer.path} has alpha={self._buffer.alpha}, and the "
                f"sampler {alpha}; mmbuf.convert(..., alpha={alpha}) makes a copy that agrees"
            )
        self._alpha = alpha

    def _saved(self) -> Saved:
        streams = self.mmbuf.streams
        return Saved(self.max_size, self.ndim, streams, self._ring().written, self._alpha)

    def _owners(self) -> list[Any]:
        return [owner for owner in self._attached_entities if hasattr(owner, "_writer")]

    def _align_writers(self) -> None:
        ring = self._ring()
        _parts.move_writers(self._owners(), ring.cursor, ring.written)
        self._set_last_cursor((ring.cursor - 1) % ring.size if ring.held else None)


def _arguments(settings: Settings) -> dict[str, Any]:
    capacity, streams, alpha, _ = settings
    return {"max_size": capacity, "environments": streams, "alpha": alpha}
