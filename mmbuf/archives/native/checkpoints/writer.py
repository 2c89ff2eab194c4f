"""`checkpoint`: bringing a folder of compressed parts up to date with a buffer."""

import errno
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ....arguments import PathArgument, absolute, checked_json, switch
from ....buffer import ReplayBuffer
from ....errors import BusyError, ExistsError, FormatError, NotFoundError, disk_errors
from ....fields.values import Int64s
from ....storage import system
from ....storage.budget import Budget
from ....storage.files import state
from ....storage.files.drafts import require_own
from ....storage.files.folder import make_folder, require_lasting
from ....storage.files.locks import GATE, UPDATES, Locks
from ....storage.format.ids import Ranges, ids_of
from ....storage.kernels.tables import FINISHED, RECOVERY_COUNT, STREAM_SHIFT
from ....storage.read.reader import Projection, Reader
from ....storage.store import Store
from ...containers import hdf5
from ...containers.hdf5_writer import ChunkWriter
from ...source import MemoryPlan, RowBatch
from ..buffers import indexed_batches, path_and_budget
from ..export_reader import ExportSource
from ..export_writer import ATTRIBUTE, Contents, write_export
from . import record as records
from .record import CheckpointRecord, Part, lengths_of, live_lengths

# A part holds a share of the capacity, so that evicted rows leave the disk soon.
_PARTS, _LEAST_PART_BYTES = 16, 1 << 20
# Past this many parts, the newest are written again as one, while they hold under this share.
_MOST_PARTS, _MERGED_SHARE = 200, 128


def checkpoint(
    buffer: ReplayBuffer | PathArgument,
    folder: PathArgument,
    *,
    info: Any = None,
    memory: int | str | None = "auto",
    overwrite: bool = False,
    base: PathArgument | None = None,
) -> None:
    """Save a buffer as it is now, writing only what the checkpoint in `folder` lacks.

    That checkpoint stays whole until the new one is. `import_archive` restores it exactly. `info`
    is any JSON, such as the training step. Other threads and processes may go on adding. Only
    `overwrite` replaces the checkpoint of a buffer that is not this one, nor was restored as it.
    The rows that an earlier checkpoint `base` holds are shared with it, and not written again.
    Either may then be deleted.
    """
    overwrite = switch("overwrite", overwrite)
    info = checked_json("info", info)
    target, handle = absolute(folder), buffer._handle if isinstance(buffer, ReplayBuffer) else None
    base = None if base is None else absolute(base)
    earlier = None if base is None else _read_base(base)
    origin, budget, work_bytes = path_and_budget(buffer, memory)
    if handle is not None:
        handle.lock()  # which raises inside another call, as from a signal handler
    with ExitStack() as stack, disk_errors(target):
        store = stack.enter_context(
            closing(Store(origin, Budget(budget.total, maps=False), writable=False))
        )
        _prepare(target)
        stack.enter_context(closing(Locks(target / records.LOCK_NAME, writable=True))).wait(GATE)
        before = _read(target)
        if before is None:
            system.sync_path(target)  # The lock file marks what follows as ours.
        elif not overwrite:
            require_own(store.manifest.ancestry, target, before.settings.lineage, "a checkpoint")
        _remove_unneeded(target, before)
        generation, job = before.generation + 1 if before else 1, _Job(store, target, work_bytes)
        stack.callback(job.discard)
        if base and earlier and _is_closer(store, earlier, before):
            before = job.share(base, earlier, generation) or before
        with store.locks.blaming_suspension():
            with handle.lock() if handle else nullcontext():
                store.locks.lease()
                store.locks.hold_shared(UPDATES)
                record = _describe(store, handle.random if handle else None, generation, info)
            updates = _updates(store)
            job.plan(record, before)
            job.write_priorities()
            if _updates(store) != updates:  # A writer overtook it.
                raise BusyError(errno.ESTALE, "priorities changed as they were copied; try again")
            store.locks.drop(UPDATES)
            job.write_rows()
        store.locks.close()
        record = job.commit()
        _remove_unneeded(target, record)


def _updates(store: Store) -> object:
    """How many updates of priorities have been begun, and how many finished."""
    return store.reader and store.reader.files.journal[: FINISHED + 1].tolist()


def _read(folder: Path) -> CheckpointRecord | None:
    try:
        return CheckpointRecord.read(folder) if records.is_checkpoint(folder) else None
    except FormatError as error:
        raise FormatError(f"{error}; checkpoint to another folder, or delete this one") from error


def _read_base(folder: Path) -> CheckpointRecord:
    with disk_errors(folder):
        if not records.is_checkpoint(folder):
            why = "base must be a checkpoint, and there is none here; leave it out to write all"
            raise NotFoundError(errno.ENOENT, why, str(folder))
        return CheckpointRecord.read(folder)


def _is_closer(store: Store, earlier: CheckpointRecord, before: CheckpointRecord | None) -> bool:
    """Whether `earlier` has more of the buffer's rows than the folder's own checkpoint."""
    if not _is_of(store, earlier):
        return False
    return before is None or not _is_of(store, before) or earlier.ends.sum() > before.ends.sum()


def _is_of(store: Store, record: CheckpointRecord) -> bool:
    """Whether it is of this very buffer, and not of a copy of its folder."""
    return (record.settings.lineage, record.inode) == (store.manifest.lineage, _inode(store))


def _inode(store: Store) -> int:
    return (store.folder / state.NAME).stat().st_ino


def _prepare(folder: Path) -> None:
    require_lasting(folder)
    if not folder.exists():
        make_folder(folder)
    elif not folder.is_dir() or (
        any(folder.iterdir())
        and not (records.is_checkpoint(folder) or (folder / records.LOCK_NAME).exists())
    ):
        raise ExistsError(
            errno.EEXIST, "this is neither a checkpoint nor an empty folder", str(folder)
        )


def _remove_unneeded(folder: Path, record: CheckpointRecord | None) -> None:
    """Remove the parts that `record` does not need, once it is sure to survive."""
    needed = {part.name for part in record.files} if record else set()
    names = {path.name for path in folder.iterdir() if records.DATA_NAME.fullmatch(path.name)}
    if names - needed:
        system.sync_path(folder)
    for name in names - needed:
        with suppress(PermissionError):  # On Windows, while another program has it open.
            (folder / name).unlink()


def _describe(store: Store, random: Int64s | None, generation: int, info: Any) -> CheckpointRecord:
    """All of a checkpoint but its files."""
    (oldest, ends), header = store.state.bounds(), store.state.header.copy()
    layout = store.layout
    if random is not None:
        header[[state.SEEDED, state.RANDOM]] = (
            header[state.SEEDED] or state.JUST_RESTORED,
            random[0],
        )
    return CheckpointRecord(
        replace(store.manifest, layout=None),
        None if layout is None else layout.schema,
        generation,
        _inode(store),
        oldest,
        ends,
        store.state.view[:, RECOVERY_COUNT].copy(),
        _tail_checksums(store.reader, oldest, ends, oldest),
        header.tolist(),
        [],
        None,
        info,
        store.attributes(),
    )


def _tail_checksums(
    reader: Reader | None, oldest: Int64s, ends: Int64s, readable: Int64s
) -> Int64s:
    """For each stream, a digest of the checksums of its last row, of a few more, and of many.

    The checksums cover the recovery counts too. It is -1 where some of the rows lie before
    `readable`.
    """
    tail_checksums = np.full((len(ends), records.TAILS), -1, np.int64)
    if reader is None:
        return tail_checksums
    most = min(1024, max(32, 16_384 // len(ends)))
    starts = np.maximum(oldest[:, np.newaxis], ends[:, np.newaxis] - [1, 16, most])
    columns = Projection(reader.layout, [], checksums=True)
    for stream in np.flatnonzero(readable < ends).tolist():
        first = max(starts[stream, -1], readable[stream])
        [checksums] = reader.read(ids_of(stream, first, ends[stream]), columns)
        for tier, start in enumerate(starts[stream].tolist()):
            if start >= first:
                tail_checksums[stream, tier] = zlib.crc32(checksums[start - first :].tobytes())
    return tail_checksums


class _Job:
    """The files of one checkpoint. Those that it makes are removed unless it commits."""

    _record: CheckpointRecord  # These two come with `plan`.
    _plan: MemoryPlan

    def __init__(self, store: Store, folder: Path, work_bytes: int) -> None:
        self._store, self._folder, self._work_bytes = store, folder, work_bytes
        self._streams = store.manifest.streams
        self._kept: list[Part] = []
        self._new = np.empty((0, self._streams), np.int64)  # the lengths of the parts to write
        self._written: list[Path] = []
        self._shared = 0  # how many of this generation's names are taken by shared parts

    def share(
        self, base: Path, earlier: CheckpointRecord, generation: int
    ) -> CheckpointRecord | None:
        """Bring the parts of `earlier` that hold live rows into this folder, under new names.

        It takes no lock on `base`, since two checkpoints could then wait for each other. So a
        part may have gone or been replaced, and then nothing is shared.
        """
        oldest, _ = self._store.state.bounds()
        shared = []
        for number, part in enumerate(earlier.parts_with_newest(earlier.ends - oldest)):
            path = self._begin(f"rows-{generation:06}-{number:02}.h5")
            if not _brings(part, base, path):
                self.discard()
                return None
            shared.append(part._replace(name=path.name))
        system.sync_path(self._folder)
        self._shared = len(shared)
        return earlier._replace(parts=shared)

    def plan(self, record: CheckpointRecord, before: CheckpointRecord | None) -> None:
        """Choose which parts of `before` to keep, and how to divide the rows that they lack."""
        self._record, self._reader = record, self._store.reader
        self._plan = MemoryPlan.within(self._work_bytes, record.schema, self._folder)
        self._held = record.ends - record.oldest
        if self._reader is None:
            return
        total = int(self._held.sum())
        row_bytes = sum(log.frame_bytes for log in self._reader.layout.logs)
        part_rows = max(1, record.settings.capacity // _PARTS, _LEAST_PART_BYTES // row_bytes)
        kept, missing = [], self._held
        if before is not None and self._continues(before):
            missing = np.minimum(self._held, record.ends - before.ends)
            kept = before.parts_with_newest(self._held - missing)
        if len(kept) > _MOST_PARTS:
            while kept and missing.sum() + sum(kept[-1].lengths) <= total // _MERGED_SHARE:
                missing = np.minimum(self._held, missing + kept.pop().lengths)
        # A slow stream keeps old parts alive, and with them other streams' evicted rows.
        is_bloated = missing.sum() + sum(sum(part.lengths) for part in kept) > 2 * total + part_rows
        if is_bloated or not all(map(self._is_there, kept)):
            kept, missing = [], self._held
        count = -(-int(missing.sum()) // part_rows)
        edges = np.arange(count + 1)[:, np.newaxis] * missing // max(1, count)
        lengths = np.diff(edges, axis=0)
        self._kept, self._new = kept, lengths[lengths.any(axis=1)]

    def write_priorities(self) -> None:
        reader, total = self._reader, int(self._held.sum())
        if reader is None or reader.layout.priority_log is None or not total:
            return
        lengths = np.concatenate([lengths_of(self._kept, self._streams), self._new])
        live = live_lengths(lengths, self._held)
        bases = np.arange(self._streams) << STREAM_SHIFT | self._record.oldest
        columns, token = Projection(reader.layout, [], priorities=True), uuid.uuid4().hex
        path = self._begin(f"priorities-{self._record.generation:06}.h5")
        with hdf5.write_errors(path), hdf5.NewFile(path, 32_768) as file:
            file.reserve(0)
            file.h5.attrs[f"{ATTRIBUTE}_token"] = np.bytes_(token)
            with closing(ChunkWriter(file, 1, 0, self._plan.writing)) as writer:
                dataset = writer.dataset("priorities", (), np.dtype("<f4"), total)
                for firsts, counts in zip(
                    bases + np.cumsum(live, axis=0) - live, live, strict=True
                ):
                    for ids in Ranges(firsts, counts).pieces():
                        [stored] = reader.read(ids, columns)
                        dataset.append(abs(stored["priority"]))
                writer.finish()
        part = Part(path.name, token, path.stat().st_size, [total])
        self._record = self._record._replace(priorities=part)

    def write_rows(self) -> None:
        record, starts = self._record, self._record.ends - self._new.sum(axis=0)
        if record.priorities is not None:
            system.sync_path(self._folder / record.priorities.name)
        for number, lengths in enumerate(self._new, self._shared):
            assert record.schema is not None
            path = self._begin(f"rows-{record.generation:06}-{number:02}.h5")
            contents = Contents(
                record.schema, record.settings.packing, lengths.tolist(), None, None, True
            )
            token = write_export(
                self._batches(starts, lengths), contents, path, "compact", None, self._plan
            )
            self._kept.append(Part(path.name, token, path.stat().st_size, lengths.tolist()))
            starts = starts + lengths

    def commit(self) -> CheckpointRecord:
        record, self._written = self._record._replace(parts=self._kept), []
        record.write(self._folder)
        return record

    def discard(self) -> None:
        for path in self._written:
            with suppress(OSError):
                path.unlink()

    def _begin(self, name: str) -> Path:
        self._written.append(self._folder / name)
        return self._written[-1]

    def _batches(self, starts: Int64s, lengths: Int64s) -> Iterator[RowBatch]:
        assert self._reader is not None
        for stream in np.flatnonzero(lengths).tolist():
            rows = range(starts[stream], starts[stream] + lengths[stream])
            yield from indexed_batches(self._reader, stream, rows, self._plan)

    def _continues(self, before: CheckpointRecord) -> bool:
        """Whether the buffer was only added to: not replaced, copied, or set back by a crash."""
        now = self._record
        if not _is_of(self._store, before):
            return False
        if (before.ends > now.ends).any() or (before.oldest > now.oldest).any():
            return False
        tail_checksums = _tail_checksums(self._reader, before.oldest, before.ends, now.oldest)
        return bool(((tail_checksums == before.tail_checksums) | (tail_checksums < 0)).all())

    def _is_there(self, part: Part) -> bool:
        path = self._folder / part.name
        return path.is_file() and path.stat().st_size == part.size


def _brings(part: Part, base: Path, path: Path) -> bool:
    """Whether `path` is now that part of `base`: a hard link, or a copy where there are none."""
    try:
        path.unlink(missing_ok=True)  # Writing through a stale link would harm its other names.
        try:
            os.link(base / part.name, path)
        except OSError:
            shutil.copyfile(base / part.name, path)
            system.sync_path(path)
        return ExportSource(path).name == part.token
    except (FileNotFoundError, FormatError):
        return False
