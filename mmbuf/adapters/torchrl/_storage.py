"""`Storage`: what a TorchRL replay buffer writes to and reads from."""

import os
from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import storages

from ... import ReplayBuffer, convert
from ...arguments import PathArgument, absolute, whole_number
from ...errors import (
    ArgumentError,
    BusyError,
    NotEnoughDataError,
    SchemaError,
    UnsupportedError,
    warn,
)
from .._backing import (
    claiming,
    holds_buffer,
    open_buffer,
    remove_temporary,
    remove_with,
    temporary_folder,
)
from .._columns import rows_of
from .._ring import Ring
from . import _parts
from ._fields import Entries, Fields, Key
from ._indices import resolve
from ._saving import Saved

_TRAJECTORY_KEYS = (("collector", "traj_ids"), ("episode",))


# TorchRL has a default collate function only for its own kinds of storage, such as this one.
class Storage(storages.TensorStorage):  # type: ignore[misc]
    """In the place of `LazyTensorStorage` or `LazyMemmapStorage`. Reads return copies.

    With `ndim=2`, each environment is a stream. A buffer that is already at `path` is resumed.
    """

    max_size: int
    initialized = True  # A collector would otherwise write made-up rows, and then empty it.
    supports_conditional_update = False

    def __init__(
        self,
        max_size: int,
        *,
        path: PathArgument | None = None,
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
        self._alpha: float | None = None
        self._buffer: ReplayBuffer | None = None
        self._known_fields: Fields | None = None
        self._origin = 0  # of the ring
        self._creator = os.getpid()
        if self._path is not None and holds_buffer(self._path):
            self._open(self._path)

    @property
    def mmbuf(self) -> ReplayBuffer:
        """The buffer underneath. `loads` and `load_state_dict` replace it with another."""
        if self._buffer is None and self.ndim > 1:
            raise NotEnoughDataError("there is no buffer until a write shows how many streams")
        return self._created(1)

    def close(self) -> None:
        """Flush, and let go of the folder."""
        if self._buffer is not None:
            self._buffer.close()

    def __len__(self) -> int:
        ring = self._ring()
        return ring.held * len(ring.ends)

    @property
    def shape(self) -> Any:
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
        """Bring the checkpoint in `path` up to date."""
        self._saved().write(self.mmbuf, absolute(path))

    def loads(self, path: PathArgument) -> None:
        """Replace the rows with those that `dumps` saved. If that fails, they stay."""
        self._ring()  # which raises once closed: the folder may be another run's by now
        if self._path is None and os.getpid() != self._creator:
            raise UnsupportedError("only the process that made a temporary storage can load it")
        saved, previous = Saved.read(absolute(path)), self._buffer
        saved.require(path, self._rows(saved.streams) * saved.streams, self.ndim, self._alpha)
        folder = previous.path if previous is not None else self._path or temporary_folder()
        is_ours = previous is not None or (folder.is_dir() and not any(folder.iterdir()))
        self.close()
        try:
            options = {"alpha": self._alpha, "overwrite": is_ours, **self._options}
            claiming(convert, path, folder, **options)
        except BaseException:
            if previous is not None:
                self._open(folder)
            elif self._path is None:
                remove_temporary(folder)
            raise
        self._open(folder)
        self._origin = int(self._ring().ends[0]) - saved.written
        self._align_writers()
        self._bump_mutation_revision()

    def state_dict(self) -> dict[str, Any]:
        """Save the rows in a new folder under `PATH.snapshots`, and name it."""
        if not len(self):
            return {"snapshot": None}
        if self._path is None:
            raise UnsupportedError(
                "state_dict keeps its rows beside the storage's folder, which is temporary; "
                "give the storage a path, or use dumps"
            )
        return {"snapshot": str(self._saved().write_snapshot(self.mmbuf))}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "snapshot" not in state_dict:
            raise UnsupportedError("this state is another storage's; extend from that storage")
        if state_dict["snapshot"] is None:
            self._empty()
            self._align_writers()
        else:
            self.loads(state_dict["snapshot"])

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
    def _len_along_dim0(self) -> int:
        return self._ring().held

    def _max_size_along_dim0(self, *, single_data: Any = None, batched_data: Any = None) -> int:
        if self._buffer is not None or self.ndim == 1:
            return self._ring().rows
        data, axis = (batched_data, 1) if single_data is None else (single_data, 0)
        shape = getattr(data, "shape", ())
        return self._rows(shape[axis] or 1 if len(shape) > axis else 1)  # `set` refuses the rest.

    def _rows(self, streams: int) -> int:
        """As in TorchRL, the size is rounded up to give each environment the same."""
        return -(-self.max_size // streams)

    def _empty(self) -> None:
        if self._buffer is not None:
            claiming(self._buffer.clear)
        self._origin = self._ring().origin
        self._bump_mutation_revision()

    def _ring(self) -> Ring:
        if self._buffer is None:
            return Ring(self.max_size, 0, 0, np.zeros(1, np.int64))
        oldest, ends = self._buffer.bounds()
        ring = Ring.of(oldest, ends, self.max_size // len(ends), self._origin)
        self._origin = ring.origin
        return ring

    def _fields(self) -> Fields | None:
        if self._known_fields is None and self._buffer is not None:
            schema = self._buffer.schema
            self._known_fields = None if schema is None else Fields.stored(schema)
        return self._known_fields

    def _read(self, index: Any, keys: list[Key] | None) -> Any:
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
            raise SchemaError(f"the storage holds {buffer.streams} environments, not {streams}")
        if (slots.ravel() != (ring.cursor + np.arange(slots.size)) % ring.rows).any():
            raise UnsupportedError(
                f"rows are only appended, and the next slot is {ring.cursor}, not {slots.flat[0]}"
            )
        fields = self._fields() or Fields.planned(entries, lead_axes)
        if slots.ndim == 0:
            tensors = {key: tensor[None] for key, tensor in tensors.items()}
        steps = fields.to_steps(tensors, lead)
        steps["_first"] = self._trajectory_starts(tensors, lead, ring)
        if self.ndim == 1:
            claiming(buffer.extend, steps)
        # A value that is refused must not leave some environments ahead of the others.
        elif lead[0] < streams or self._options["store_as"] or fields.converts(tensors):
            for time in range(lead[0]):
                claiming(buffer.add_batch, rows_of(steps, time))
        else:
            for stream in range(streams):
                claiming(buffer.extend, rows_of(steps, np.s_[:, stream]), stream=stream)

    def _trajectory_starts(self, tensors: dict[Key, Any], lead: tuple[int, ...], ring: Ring) -> Any:
        """A change of trajectory id need not come with an end flag, or a jump in observations."""
        starts = torch.zeros(lead, dtype=torch.bool)
        starts[:1] = ring.held == 0
        for key in tensors.keys() & _TRAJECTORY_KEYS if lead[0] else ():
            ids = tensors[key].cpu().reshape(*lead, -1)
            starts[1:] |= (ids[1:] != ids[:-1]).any(-1)
            if ring.held:
                newest = self._read((ring.cursor - 1) % ring.rows, [key]).get(key)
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
            self._buffer = open_buffer(self, self._path, capacity, **options)
            self.max_size = capacity
        return self._buffer

    def _open(self, folder: Path) -> None:
        buffer = ReplayBuffer(folder, **self._options)
        if self._path is None:
            remove_with(self, buffer)
        capacity, streams = buffer.capacity, buffer.streams
        if capacity != self._rows(streams) * streams or (streams > 1 and self.ndim == 1):
            buffer.close()
            raise ArgumentError(
                f"the buffer in {folder} needs max_size={capacity}"
                f"{' and ndim=2' if streams > 1 else ''}; give that, or use another folder"
            )
        self._buffer, self._known_fields, self.max_size = buffer, None, capacity
        if spare := len(buffer) - len(self):
            warn(
                f"the environments in {folder} have unequal numbers of rows, as after a kill, so "
                f"the {spare:,} oldest are left out"
            )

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
        self._set_last_cursor((ring.cursor - 1) % ring.rows if ring.held else None)
