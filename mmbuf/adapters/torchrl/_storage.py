"""`Storage`: what a TorchRL replay buffer writes to and reads from."""

import errno
import multiprocessing
import os
import uuid
from collections.abc import Iterable, Mapping
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import storages

from ... import ReplayBuffer, checkpoint, open
from ...arguments import PathArgument, counted, whole_number
from ...errors import (
    ArgumentError,
    BusyError,
    ExistsError,
    FormatError,
    NotEnoughDataError,
    SchemaError,
    UnsupportedError,
    disk_errors,
)
from ..common import (
    Folder,
    FolderOwner,
    Int64s,
    Ring,
    Save,
    Settings,
    checked_indices,
    give_roles,
    require_same,
    scratch_folder,
    stream_rows,
    trees,
)
from ._fields import FieldMap, Key, Shape, declared, take_apart
from ._owners import adds_index, adopt, move_writers, owners_of, ranks_by_slot, refuse_options

TRAJECTORY_KEYS = (("collector", "traj_ids"), ("episode",))

# An attribute that each load renews. It tells the buffer that made a save from those made of it.
_LOAD_NAME = "torchrl_load"
_CLEARING = "empty() (under resume=True)"


# TorchRL has a default collate function only for its own kinds of storage, such as this one.
class Storage(FolderOwner, storages.TensorStorage):  # type: ignore[misc]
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
        compress: str | Mapping[str, str] | None = None,
        mutable: Iterable[str] | None = None,
        **others: Any,
    ) -> None:
        originals = storages.LazyTensorStorage, storages.LazyMemmapStorage
        refuse_options(self, others, originals, "leave that out; path= names the folder")
        if ndim not in (1, 2):
            raise UnsupportedError("ndim must be 1 or 2; flatten the environments into one axis")
        if device is not None and str(device) != "cpu":
            raise UnsupportedError("batches come on the CPU; move them with a transform")
        storages.Storage.__init__(self, whole_number("max_size", max_size, 1))
        self.ndim, self.device = ndim, torch.device("cpu")
        self._folder = folder = Folder(
            path,
            resume=resume,
            in_step=True,
            arguments=_arguments,
            memory=memory,
            frame_stack=frame_stack,
            store_as=store_as,
            compress=compress,
            mutable=mutable,
        )
        if folder.path is not None and folder.path.suffix.lower() in (".h5", ".hdf5", ".hdf"):
            raise ArgumentError(f"path names a folder, and {path} would be taken for an export")
        self._streams: int | None = None  # until a write, a resume or a load opens the buffer
        self._field_map: FieldMap | None = None
        self._creator = os.getpid()
        self._is_starting = path is not None  # Any rows in the folder are an earlier run's.
        self._is_after_gap = True  # The next row starts a trajectory, whatever its id.
        self._loads, self._shared_loads = 0, multiprocessing.RawValue("q", 0)
        if folder.resume and folder.exists():
            self._open()

    @property
    def mmbuf(self) -> ReplayBuffer:
        """The buffer underneath. `loads` and `load_state_dict` replace it with another."""
        if self._streams is None:
            if self.ndim > 1:
                self._folder.require_own_rows()
                raise NotEnoughDataError("there is no buffer until a write shows how many streams")
            self._create(1)
        return self._folder.buffer

    def __len__(self) -> int:
        return int(self.shape.numel())

    @property
    def shape(self) -> Any:
        self._folder.require_own_rows()
        return torch.Size((self._ring().held, self._streams or 1)[: self.ndim])

    def get(self, index: Any) -> Any:
        return self._read(index)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Append. `cursor` must name the slots that come next in the ring."""
        try:
            if not set_cursor or isinstance(cursor, tuple | slice):
                raise UnsupportedError("stored rows do not change; use extend or add")
            self._append(np.asarray(torch.as_tensor(cursor).cpu()), data)
        except BaseException as error:
            move_writers(self, self._ring())  # They move on before they write.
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
        self._folder.save(path, self._state())

    def loads(self, path: PathArgument) -> None:
        """Replace the rows with those that `dumps` saved. If that fails, they stay.

        So they do at the start of a run, if they go on from that save: it lacks the newest.
        """
        self._load(Save(path), f"the save in {path}")

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint's files as tensors of bytes: all that `torch.load` takes by default.

        They map files that have been deleted, so they take disk only while they last.
        """
        if not len(self):
            return {"snapshot": None}
        files = {}
        with scratch_folder(self.mmbuf.path.parent) as scratch:
            # Not `Folder.save`: a write to a tensor would reach the saves that share its file.
            checkpoint(self.mmbuf, scratch, info=self._state())
            for file in sorted(scratch.iterdir()):
                if size := file.stat().st_size:
                    files[file.name] = torch.from_file(
                        str(file), shared=True, size=size, dtype=torch.uint8, device="cpu"
                    )
        return {"snapshot": files}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "snapshot" not in state_dict:
            raise UnsupportedError("this state is another storage's; extend from that storage")
        snapshot = state_dict["snapshot"]
        if snapshot is None:
            self._load_no_rows()
        elif isinstance(snapshot, str):  # Format 1 names a checkpoint.
            self.loads(snapshot)
        else:
            self._load_files(snapshot)

    @property
    def checkpointer(self) -> None:
        return None

    @checkpointer.setter
    def checkpointer(self, value: Any) -> None:
        """A replay buffer sets this once it has its sampler and writer, and gives no other sign."""
        if value is not None:
            raise UnsupportedError("dumps writes mmbuf checkpoints; leave the checkpointer out")
        if owners := owners_of(self):
            try:
                adopt(owners[-1])
            except BaseException:
                self._attached_entities.remove(owners[-1])
                raise
            move_writers(self, self._ring())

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
        _ = self.mmbuf  # Each process would otherwise make a temporary folder of its own.
        return storages.Storage.__getstate__(self)

    def __repr__(self) -> str:
        path = self._folder.path and str(self._folder.path)
        return f"Storage({self.max_size}, path={path!r}, ndim={self.ndim})"

    # TorchRL's writers and samplers call these four.

    @property
    def _is_full(self) -> bool:
        ring = self._ring()
        return ring.held == ring.size

    @property
    def _len_along_dim0(self) -> int:
        return self._ring().held

    def _max_size_along_dim0(self, *, single_data: Any = None, batched_data: Any = None) -> int:
        if self._streams is not None or self.ndim == 1:
            return self._ring().size
        data, axis = (batched_data, 1) if single_data is None else (single_data, 0)
        shape = getattr(data, "shape", ())
        streams = shape[axis] if len(shape) > axis else 0
        return self._slot_count(streams or 1)  # `set` refuses data with no environments.

    def _empty(self) -> None:
        self._folder.require_own_rows()
        if self._streams is not None:
            self._folder.clear()
        self._bump_mutation_revision()

    # Reading and writing

    def _ring(self) -> Ring:
        """It is empty over an earlier run's rows: a replay buffer is built before it is loaded."""
        if self._loads != self._shared_loads.value:
            raise UnsupportedError(
                "another process has loaded other rows into this storage; "
                "start the processes that use it after loads or load_state_dict"
            )
        return Ring.empty(self.max_size) if self._streams is None else self._folder.ring()

    def _fields(self) -> FieldMap | None:
        if self._field_map is None and self._streams is not None:
            schema = self.mmbuf.schema
            self._field_map = None if schema is None else FieldMap.stored(schema)
        return self._field_map

    def _locate(self, index: Any, ring: Ring) -> tuple[Int64s, Int64s]:
        """The slots and streams that `index` would pick from a tensor. They broadcast."""
        parts = list(index) if isinstance(index, tuple) else [index]
        if any(isinstance(part, str) for part in parts):
            raise UnsupportedError(
                f"the key {index!r} would be read from the whole storage. Name the rows first, "
                "or use a sampler from mmbuf.adapters.torchrl"
            )
        if len(parts) > self.ndim or any(part is None or part is Ellipsis for part in parts):
            raise UnsupportedError(f"an index has at most {self.ndim} numbers, slices or arrays")
        if all(isinstance(part, slice) and part == slice(None) for part in parts):
            raise UnsupportedError(
                "[:] would read the whole storage, and changes to that copy would be lost. Name "
                "the rows, as in [:1000], or use a sampler from mmbuf.adapters.torchrl"
            )
        parts = [part.cpu() if hasattr(part, "cpu") else part for part in parts]
        slots = checked_indices(parts[0], ring.held)
        if self.ndim == 1:
            return slots, np.zeros((), np.int64)
        if len(parts) == 1:
            parts.append(slice(None))
        streams = checked_indices(parts[1], len(ring.ends))
        if any(isinstance(part, slice) for part in parts):  # Each slot goes with each stream.
            slots = slots.reshape(slots.shape + (1,) * streams.ndim)
        return slots, streams

    def _read(self, index: Any, keys: list[Key] | None = None) -> Any:
        """A TensorDict of all the entries, or of those of `keys` that are stored."""
        self._folder.require_own_rows()
        ring, fields = self._ring(), self._fields()
        slots, streams = self._locate(index, ring)
        if fields is None:
            raise NotEnoughDataError("the storage is empty")
        names = None if keys is None else ["_id", *fields.names(keys)]
        batch = self.mmbuf.take(ring.serials(slots, streams), stream=streams, fields=names)
        data = fields.to_tensordict(batch)
        if keys is None and adds_index(self):
            spread = slots.reshape(slots.shape + (1,) * (data.ndim - batch["_id"].ndim))
            data.set("index", torch.tensor(spread).expand(data.shape).contiguous())
        return data

    def _append(self, slots: Int64s, data: Any) -> None:
        """`lead` is the shape of the storage's own axes: time, and with ndim=2 environments."""
        lead_axes = slots.ndim + self.ndim - 1  # `add` has no axis for time.
        tensors, batch_sizes = take_apart(data, lead_axes)
        if adds_index(self):
            tensors.pop(("index",), None)
        lead = (slots.size, *data.shape[slots.ndim :])[: self.ndim]
        if len(lead) < self.ndim or 0 in lead[1:]:
            raise SchemaError(f"with ndim=2, data of shape {data.shape} has too few axes")
        times, streams = lead[0], lead[1] if self.ndim > 1 else 1
        if self._streams is None:
            self._create(streams)
        buffer, ring = self.mmbuf, self._ring()
        if streams != buffer.streams:
            raise SchemaError(
                f"the storage holds {counted(buffer.streams, 'environment')}, not {streams}; "
                "use as many, or start a new storage with another path"
            )
        if (slots.ravel() != (ring.cursor + np.arange(times)) % ring.size).any():
            raise UnsupportedError(
                f"rows are only appended, and the next slot is {ring.cursor}, not {slots.flat[0]}"
            )
        fields = self._fields() or FieldMap.planned(tensors, batch_sizes, lead_axes)
        if slots.ndim == 0:
            tensors = {key: tensor[None] for key, tensor in tensors.items()}
        steps = fields.to_steps(tensors, lead)
        steps["_first"] = self._trajectory_starts(tensors, lead, ring)
        if self._fields() is None:
            give_roles(buffer, *declared(steps, len(lead)))

        self._is_starting, self._is_after_gap = False, True  # A write that fails leaves a gap.
        if self.ndim == 1:
            self._folder.write(buffer.extend, steps)
        # Time by time takes fewer calls, or keeps the environments in step if a value is refused.
        elif times < streams or self._folder.options["store_as"] or fields.converts(tensors):
            for time in range(times):
                self._folder.write(buffer.add_batch, trees.rows_of(steps, time))
        else:
            for stream in range(streams):
                self._folder.write(
                    buffer.extend, trees.rows_of(steps, np.s_[:, stream]), stream=stream
                )
        self._is_after_gap = False

    def _trajectory_starts(self, tensors: dict[Key, Any], lead: Shape, ring: Ring) -> Any:
        """A change of trajectory id need not come with an end flag, or a jump in observations."""
        starts = torch.zeros(lead, dtype=torch.bool)
        if not len(starts):
            return starts
        starts[0] = self._is_after_gap or ring.held == 0
        for key in tensors.keys() & TRAJECTORY_KEYS:
            ids = tensors[key].cpu().reshape(*lead, -1)
            starts[1:] |= (ids[1:] != ids[:-1]).any(-1)
            if ring.held:
                newest = self._read((ring.cursor - 1) % ring.size, [key]).get(key)
                if newest.numel() == ids[0].numel():  # If not, the write itself is refused.
                    starts[0] |= (ids[0] != newest.reshape(ids[0].shape)).any(-1)
        return starts

    # Opening

    def _slot_count(self, streams: int) -> int:
        """As in TorchRL, the size is rounded up to give each environment the same."""
        return -(-self.max_size // streams)

    def _create(self, streams: int) -> None:
        if os.getpid() != self._creator:
            raise UnsupportedError("write to the storage once before other processes use it")
        options = self._folder.options
        options.update(capacity=self._slot_count(streams) * streams, streams=streams)
        options["seed"] = (self._rng or torch).initial_seed()
        try:
            self._open()
        except BaseException:
            del options["capacity"], options["streams"]  # A load may yet bring others.
            raise
        finally:
            del options["seed"]  # Opening with it again would repeat the draws.

    def _open(self) -> None:
        folder = self._folder
        if (stored := folder.stored_settings()) is not None and not folder.is_open:
            folder.require_own_rows()
            streams = folder.options.get("streams") or stored.streams or 1
            self._require_fit(f"the buffer in {folder.path}", stored, 2 if streams > 1 else None)
            folder.options["capacity"] = self._slot_count(streams) * streams
        buffer = folder.buffer
        self._streams, self._field_map = buffer.streams, None
        self.max_size = stream_rows(buffer) * buffer.streams

    def _require_fit(self, subject: str, stored: Settings, ndim: int | None) -> None:
        """The storage may be larger. The folder checks that what is unlimited fits."""
        streams, capacity = stored.streams or 1, stored.capacity or 0
        fits = stored.is_unlimited or self._slot_count(streams) * streams >= capacity
        require_same(
            subject,
            {"max_size": None if fits else stored.capacity, "ndim": ndim, "environments": streams},
            {"max_size": self.max_size, "ndim": self.ndim, "environments": self._streams},
        )

    def _require_alpha(self, alpha: float | None) -> None:
        """The sampler has the exponent, and a buffer is created with it."""
        if alpha is None:
            return
        if self._streams is not None and self.mmbuf.alpha != alpha:
            raise ArgumentError(
                f"the buffer in {self.mmbuf.path} has alpha={self.mmbuf.alpha}, and the "
                f"sampler {alpha}; mmbuf.convert(..., alpha={alpha}) makes a copy that agrees"
            )
        self._folder.options["alpha"] = alpha

    # Saving and loading

    def _state(self) -> dict[str, Any]:
        return {"torchrl": {"ndim": self.ndim, "written": self._ring().written}}

    def _load(self, save: Save, subject: str) -> None:
        folder = self._folder
        self._ring()  # which raises once closed: the folder may be another run's by now
        if folder.path is None and os.getpid() != self._creator:
            raise UnsupportedError("only the process that made a temporary storage can load it")
        if not isinstance(save.state, dict) or "torchrl" not in save.state:
            raise FormatError(f"{subject} was not made by an mmbuf Storage")
        state, alpha = save.state["torchrl"], folder.options.get("alpha")
        self._require_fit(subject, save.settings, state["ndim"])
        if alpha not in (None, save.settings.alpha):
            raise ArgumentError(
                f"{subject} was made with alpha={save.settings.alpha}, and the sampler has "
                f"{alpha}; load it with the sampler that it had, and extend this replay buffer "
                "from that one"
            )
        capacity = self._slot_count(len(save.lengths)) * len(save.lengths)
        if capacity != save.settings.capacity and ranks_by_slot(self):
            raise UnsupportedError(
                f"{subject} was made with max_size={save.settings.capacity}. In a larger storage "
                "its rows take other slots, which TorchRL's PrioritizedSampler cannot follow; "
                "give the same max_size"
            )
        folder.options["capacity"] = capacity
        later = self._take_rows(save)
        self._open()
        written = state["written"] + later // len(save.lengths)
        folder.origin = int(self.mmbuf.bounds()[1][0]) - written
        if not later:
            self._is_starting = False
            self._loads = self._shared_loads.value = self._loads + 1
            self.mmbuf.set_attributes({_LOAD_NAME: uuid.uuid4().hex})
        self._is_after_gap = True
        move_writers(self, self._ring())
        self._bump_mutation_revision()

    def _take_rows(self, save: Save) -> int:
        """Returns how many transitions the folder is ahead of the save, if it keeps its own."""
        folder = self._folder
        resume, origin = folder.resume, folder.origin
        try:
            if not self._is_starting:  # In the middle of a run, a load is a wish to go back.
                folder.restore(save)
                return 0
            # A buffer that was only loaded from the save may be another run's, as in a sweep.
            if folder.path is not None and folder.exists():
                with open(folder.path, memory=folder.options["memory"]) as stored:
                    if stored.attributes.get(_LOAD_NAME) == save.attributes.get(_LOAD_NAME):
                        folder.resume = True
            return folder.load(save, _CLEARING)
        except BaseException:
            if self._streams is not None:
                _ = folder.buffer  # The load may have closed it, and opening forgets the origin.
            folder.resume, folder.origin = resume, origin
            raise

    def _load_files(self, files: Mapping[str, Any]) -> None:
        """The checkpoint is written out on the disk that has room for the buffer."""
        home = self._folder.path and self._folder.path.parent
        if home is not None:
            with disk_errors(home):
                home.mkdir(parents=True, exist_ok=True)
        with scratch_folder(home) as scratch:
            for name, content in files.items():
                with disk_errors(scratch):
                    (scratch / Path(name).name).write_bytes(content.cpu().numpy())
            self._load(Save(scratch), "this state dict")

    def _load_no_rows(self) -> None:
        """Such a state does not show whose it is, so it must not empty an earlier run's folder."""
        folder = self._folder
        if self._is_starting and folder.path is not None and folder.exists():
            with open(folder.path, memory=folder.options["memory"]) as stored:
                rows = len(stored)
            if rows:
                why = (
                    f"this folder holds {counted(rows, 'transition')} that the state dict lacks. "
                    "To go on with them, pass resume=True and load nothing; to start without "
                    "them, give another path, or delete the folder"
                )
                raise ExistsError(errno.EEXIST, why, str(folder.path))
        self._empty()
        move_writers(self, self._ring())


def _arguments(settings: Settings) -> dict[str, Any]:
    capacity, streams, alpha, _ = settings
    return {"max_size": capacity, "environments": streams, "alpha": alpha}
