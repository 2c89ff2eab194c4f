"""`export_hdf5`, `import_archive` and `convert`: a source, streamed into a target."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ..arguments import PathArgument, absolute
from ..buffer import ReplayBuffer, open
from ..errors import ArgumentError, disk_errors
from ..fields.packing import Packing
from ..storage.budget import Budget
from .detect import open_sources
from .native.ancestry import ancestry_of, require_own
from .native.buffers import BufferSource, Origin, path_and_budget
from .native.export_reader import is_export
from .native.minari import is_minari_export
from .selection import selected
from .source import Progress
from .targets import Target

_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_OTHER_SUFFIXES = (".npz", ".npy", ".pkl", ".pickle", ".pt", ".zip", ".gz", ".csv", ".parquet")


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

    With `part_size`, `path` becomes a folder of files no larger than that. An export at `path`
    of this buffer, or of one that it was restored from, is replaced once the new one is whole;
    anything else only with `overwrite`. An open buffer's export shares its budget, unless `memory`
    gives another.
    """
    folder, budget, work_bytes = path_and_budget(buffer, memory)
    # A layout of None would mean a buffer.
    target = Target(absolute(path), layout or "", part_size, overwrite=overwrite, progress=progress)
    with disk_errors(target.path), closing(BufferSource(folder, budget)) as source:
        target.ancestry = ancestry_of(folder)
        if not target.overwrite and _holds_export(target.path):
            writer = (None, *ancestry_of(target.path))[-1]
            require_own(target.ancestry, target.path, writer, "an export")
            target.overwrite = True
        target.write(selected(source, {}, None, None), [folder], budget, work_bytes)


def import_archive(
    source: PathArgument | Sequence[PathArgument],
    path: PathArgument,
    *,
    capacity: int | None = None,
    streams: int | None = None,
    alpha: float | None = None,
    frame_stack: Any = None,
    store_as: Any = None,
    compress: Any = None,
    fields: Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    roles: Mapping[str, str | None] | None = None,
    memory: int | str | None = "auto",
    max_episode_steps: int | None = None,
    allow_external: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> ReplayBuffer:
    """Read an archive, or a list of them, into a new buffer, and return it open for writing.

    By default it has the settings that an mmbuf export records, or else just fits. With
    `overwrite` it replaces a closed buffer at `path`, in one step, once the new one is whole.
    """
    origins, budget, work_bytes = _locate_all(source, memory)
    packing = Packing.parse(frame_stack, store_as, compress)
    target = Target(
        absolute(path), None, None, capacity, streams, alpha, packing, overwrite, progress
    )
    _copy(
        origins,
        target,
        budget,
        work_bytes,
        fields,
        max_episode_steps,
        allow_external,
        rename,
        roles,
    )
    return open(target.path, "r+", memory=budget.total)


def convert(
    source: Origin | Sequence[Origin],
    target: PathArgument,
    *,
    layout: str | None = None,
    part_size: int | str | None = None,
    capacity: int | None = None,
    streams: int | None = None,
    alpha: float | None = None,
    frame_stack: Any = None,
    store_as: Any = None,
    compress: Any = None,
    fields: Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    roles: Mapping[str, str | None] | None = None,
    memory: int | str | None = "auto",
    max_episode_steps: int | None = None,
    allow_external: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Copy a buffer or an archive, or a list of them, to HDF5 or to a new buffer.

    The target is HDF5 if its name ends in .h5 or .hdf5, or if `layout` or `part_size` is given.
    """
    origins, budget, work_bytes = _locate_all(source, memory)
    path, packing = absolute(target), Packing.parse(frame_stack, store_as, compress)
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise ArgumentError(f"cannot write {path.suffix}; name the target .h5, or as a folder")
    if layout is None and (path.suffix.lower() in _HDF5_SUFFIXES or part_size is not None):
        layout = "flat"
    goal = Target(path, layout, part_size, capacity, streams, alpha, packing, overwrite, progress)
    _copy(
        origins, goal, budget, work_bytes, fields, max_episode_steps, allow_external, rename, roles
    )


def _holds_export(path: Path) -> bool:
    return is_export(path) or (path.is_dir() and is_minari_export(path))


def _copy(
    origins: list[Path],
    target: Target,
    budget: Budget,
    work_bytes: int,
    fields: Iterable[str] | None,
    max_episode_steps: int | None,
    allow_external: bool,
    rename: Mapping[str, str] | None,
    roles: Mapping[str, str | None] | None,
) -> None:
    # A checkpoint keeps its ids and random state only where nothing about it is to change.
    changes = [fields, max_episode_steps, rename or None, roles or None, *origins[1:]]
    if all(change is None for change in changes) and target.restores(origins[0]):
        target.restore(origins[0], budget, work_bytes)
        return
    if len(origins) == 1 and fields is None:
        with disk_errors(origins[0]):
            target.ancestry = ancestry_of(origins[0])
    with open_sources(
        origins, budget, fields, max_episode_steps, allow_external, rename, roles
    ) as opened:
        target.write(opened, origins, budget, work_bytes)


def _locate_all(
    source: Origin | Sequence[Origin], memory: int | str | None
) -> tuple[list[Path], Budget, int]:
    """The budget is that of the first."""
    sources: Any = source if isinstance(source, list | tuple) else [source]
    located = [path_and_budget(each, memory) for each in sources]
    if not located:
        raise ArgumentError("the list of sources is empty")
    return [path for path, _, _ in located], *located[0][1:]
