"""`export_hdf5`, `import_archive` and `convert`: a source, streamed into a target."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ..arguments import PathArgument, parse_size, real_number, whole_number
from ..buffer import ReplayBuffer, open
from ..errors import ArgumentError, disk_errors
from ..handle import absolute
from ..packing import Packing
from ..storage.budget import Budget
from ..storage.manifest import Manifest
from .checkpoint_reader import Checkpoint
from .checkpoint_record import is_checkpoint
from .detect import open_source
from .export_reader import is_export
from .export_writer import LAYOUTS, Contents, write_export
from .folders import BufferSource, write_buffer
from .source import Progress, Room, Slab, Source
from .staging import staged

_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_OTHER_SUFFIXES = (".npz", ".npy", ".pkl", ".pickle", ".pt", ".zip", ".gz", ".csv", ".parquet")
_UNBOUNDED = 1 << 60


def export_hdf5(
    buffer: ReplayBuffer | PathArgument,
    path: PathArgument,
    *,
    layout: str = "flat",
    part_size: int | str | None = None,
    memory: int | str | None = "auto",
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write a buffer, or the buffer in a folder, to gzip HDF5.

    With `part_size`, `path` becomes a folder of files no larger than that. An earlier export at
    `path` is replaced once the new one is whole; any other file only with `overwrite`. An open
    buffer's export shares its budget, unless `memory` gives another.
    """
    folder, budget, room_bytes = locate(buffer, memory)
    target = absolute(path)
    with disk_errors(target), closing(BufferSource(folder, budget)) as source:
        replace = overwrite or is_export(target)
        _export(source, folder, target, Packing(), layout, part_size, room_bytes, replace, progress)


def import_archive(
    source: PathArgument,
    path: PathArgument,
    *,
    capacity: int | None = None,
    alpha: float | None = None,
    frame_stack: Any = None,
    store_as: Any = None,
    compress: Any = None,
    fields: Iterable[str] | None = None,
    memory: int | str | None = "auto",
    max_episode_steps: int | None = None,
    allow_external: bool = False,
    progress: Progress | None = None,
) -> ReplayBuffer:
    """Read an mmbuf export or a D4RL file into a new buffer, and return it open for writing.

    By default it has the settings that the file records, or else just fits.
    """
    origin, target, budget = absolute(source), absolute(path), Budget.parse(memory)
    packing = Packing.parse(frame_stack, store_as, compress)
    if _is_restore(origin, capacity, alpha, packing, fields, max_episode_steps):
        _restore(origin, target, budget, _room_bytes(budget), False, progress)
        return open(target, "r+", memory=budget.total)
    with closing(open_source(origin, budget, fields, max_episode_steps, allow_external)) as opened:
        _import(
            opened,
            origin,
            target,
            capacity,
            alpha,
            packing,
            budget,
            _room_bytes(budget),
            False,
            progress,
        )
    return open(target, "r+", memory=budget.total)


def convert(
    source: ReplayBuffer | PathArgument,
    target: PathArgument,
    *,
    layout: str | None = None,
    part_size: int | str | None = None,
    capacity: int | None = None,
    alpha: float | None = None,
    frame_stack: Any = None,
    store_as: Any = None,
    compress: Any = None,
    fields: Iterable[str] | None = None,
    memory: int | str | None = "auto",
    max_episode_steps: int | None = None,
    allow_external: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Copy a buffer or an archive to HDF5, or to a new buffer, with no temporary copy.

    The target is HDF5 if its name ends in .h5 or .hdf5, or if `layout` or `part_size` is given.
    """
    origin, budget, room_bytes = locate(source, memory)
    path, packing = absolute(target), Packing.parse(frame_stack, store_as, compress)
    is_hdf5 = path.suffix.lower() in _HDF5_SUFFIXES or (layout, part_size) != (None, None)
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise ArgumentError(f"cannot write {path.suffix}; name the target .h5, or as a folder")
    if is_hdf5 and (capacity, alpha) != (None, None):
        raise ArgumentError("capacity and alpha apply only where the target is a buffer")
    if not is_hdf5 and _is_restore(origin, capacity, alpha, packing, fields, max_episode_steps):
        _restore(origin, path, budget, room_bytes, overwrite, progress)
        return
    with closing(open_source(origin, budget, fields, max_episode_steps, allow_external)) as opened:
        if is_hdf5:
            layout = "flat" if layout is None else layout
            _export(
                opened, origin, path, packing, layout, part_size, room_bytes, overwrite, progress
            )
        else:
            _import(
                opened,
                origin,
                path,
                capacity,
                alpha,
                packing,
                budget,
                room_bytes,
                overwrite,
                progress,
            )


def locate(
    source: ReplayBuffer | PathArgument, memory: int | str | None
) -> tuple[Path, Budget, int]:
    """The source's path, the budget, and the bytes of it that are free to work in."""
    if isinstance(source, ReplayBuffer):
        store = source._handle.store
        store.require_in_place()
        own = store.budget
        if memory == "auto":
            return source.path, own, own.work
        source = source.path
    budget = Budget.parse(memory)
    return absolute(source), budget, _room_bytes(budget)


def _room_bytes(budget: Budget) -> int:
    return _UNBOUNDED if budget.total is None else budget.total - 6_000_000


def _is_restore(
    origin: Path, capacity: int | None, alpha: float | None, packing: Packing, *changes: object
) -> bool:
    """A checkpoint keeps its ids and random state only where nothing about it is to change."""
    if not is_checkpoint(origin) or any(change is not None for change in changes):
        return False
    with disk_errors(origin), closing(Checkpoint(origin)) as saved:
        return saved.has(capacity, alpha, packing)


def _restore(
    origin: Path,
    target: Path,
    budget: Budget,
    room_bytes: int,
    replace: bool,
    progress: Progress | None,
) -> None:
    with disk_errors(target), closing(Checkpoint(origin)) as saved, staged(target, replace) as path:
        saved.restore(
            path, budget, Room.within(room_bytes, saved.record.schema, path.parent), progress
        )


def _export(
    source: Source,
    origin: Path,
    target: Path,
    packing: Packing,
    layout: str,
    part_size: int | str | None,
    room_bytes: int,
    replace: bool,
    progress: Progress | None,
) -> None:
    if layout not in LAYOUTS:
        raise ArgumentError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    if layout != "compact" and any(packing):
        raise ArgumentError(
            "frame_stack, store_as and compress need a buffer as the target, or the compact layout"
        )
    packing = packing.over(source.packing).resolved(source.schema)
    contents = Contents(source.schema, packing, source.lengths, source.capacity, source.alpha)
    if isinstance(source, BufferSource):
        source.is_indexed = layout == "compact" and packing[:2] == source.packing[:2]
    part_bytes = None if part_size is None else parse_size("part_size", part_size)
    with _streaming(source, origin, target, room_bytes, replace, progress) as (slabs, path, room):
        write_export(slabs, contents, path, layout, part_bytes, room)


def _import(
    source: Source,
    origin: Path,
    target: Path,
    capacity: int | None,
    alpha: float | None,
    packing: Packing,
    budget: Budget,
    room_bytes: int,
    replace: bool,
    progress: Progress | None,
) -> None:
    streams = len(source.lengths)
    if capacity is None:
        capacity = source.capacity or streams * max(1, *source.lengths)
    alpha = source.alpha if alpha is None else real_number("alpha", alpha)
    manifest = Manifest(
        whole_number("capacity", capacity, 1), streams, alpha, packing.over(source.packing)
    )
    dropped = sum(max(0, length - manifest.stream_rows) for length in source.lengths)
    if dropped and min(source.lengths) < manifest.stream_rows:  # while another stream has room
        warnings.warn(
            f"each of {streams} streams keeps {manifest.stream_rows:,} transitions, so "
            f"{dropped:,} are dropped; capacity={streams * max(source.lengths):,} keeps all",
            stacklevel=3,
        )
    with _streaming(source, origin, target, room_bytes, replace, progress) as (slabs, path, _):
        write_buffer(slabs, source.schema, path, manifest, budget)


@contextmanager
def _streaming(
    source: Source,
    origin: Path,
    target: Path,
    room_bytes: int,
    replace: bool,
    progress: Progress | None,
) -> Iterator[tuple[Iterator[Slab], Path, Room]]:
    """The source's slabs, and where to write what will become the target."""
    with disk_errors(target):
        if target.exists() and target.samefile(origin):
            raise ArgumentError(f"{target} is both the source and the target")
        with staged(target, replace) as path:
            room = Room.within(room_bytes, source.schema, path.parent)
            with closing(source.slabs(room)) as slabs:
                yield _reported(slabs, sum(source.lengths), progress), path, room


def _reported(slabs: Iterable[Slab], total: int, progress: Progress | None) -> Iterator[Slab]:
    done = 0
    for slab in slabs:
        yield slab
        done += len(slab.first)
        if progress is not None:
            progress(done, total)
