"""Telling from its content what a file or folder is, and opening it as a source."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from ..errors import ArgumentError, FormatError, NotFoundError, SchemaError, disk_errors
from ..storage.budget import Budget
from ..storage.files.folder import holds_buffer
from . import foreign
from .additions import extended
from .containers import hdf5
from .curation import curated
from .foreign.common.reading import Reading
from .foreign.common.remarks import Remarks
from .foreign.common.source import ArchiveSource
from .native.buffers import BufferSource
from .native.checkpoints.reader import CheckpointSource
from .native.checkpoints.record import is_checkpoint
from .native.export_reader import ExportSource, SnapshotSource, is_export, is_snapshot
from .native.minari import MinariExportSource, is_minari_export
from .native.shards import ShardsSource, is_sharded
from .recoding import recoded_alike
from .selection import AS_STORED, ReadOptions, field_path, selected
from .source import MemoryPlan, Progress, Source, working_bytes
from .streams import Merged

# mmbuf's own formats. Other people's are in `foreign.FORMATS`.
_NATIVE_FORMATS: list[tuple[Callable[[Path], bool], Callable[[Path, Budget], Source]]] = [
    (holds_buffer, BufferSource),
    (is_checkpoint, CheckpointSource),
    (is_sharded, lambda path, budget: ShardsSource(path, lambda part: open_source(part, budget))),
    (is_export, lambda path, _: ExportSource(path)),
    (is_minari_export, lambda path, _: MinariExportSource(path)),
    (is_snapshot, lambda path, _: SnapshotSource(path)),
]


@contextmanager
def open_sources(
    paths: Sequence[Path],
    budget: Budget,
    options: ReadOptions,
    work_bytes: int,
    progress: Progress | None,
) -> Iterator[Source]:
    """One source, or several as one. Then each needs only some of the names in `rename`."""
    with ExitStack() as stack:
        unused, remarks = (set(options.rename), Remarks()) if len(paths) > 1 else (None, None)
        sources = [
            stack.enter_context(closing(open_source(path, budget, options, unused, remarks)))
            for path in paths
        ]
        if remarks is not None:
            remarks.give()
        if unused:
            raise SchemaError(f"unknown field {min(unused)!r}; none of the sources has it")
        if options.criteria is not None:
            widest = max((source.schema for source in sources), key=lambda each: len(each.leaves))
            plan = MemoryPlan.within(work_bytes, widest, options.spill_folder)
            sources = curated(sources, options.criteria, plan, progress)
        sources = recoded_alike(extended(sources, options.add), options)
        if options.add:
            budget.require(sources[0].schema)
        yield Merged(sources, list(map(str, paths))) if len(sources) > 1 else sources[0]


def open_source(
    path: Path,
    budget: Budget,
    options: ReadOptions = AS_STORED,
    unused: set[str] | None = None,
    shared: Remarks | None = None,
) -> Source:
    """With `unused`, it may lack names in `rename`, and takes those that it has out of the set.

    With `shared` remarks, it is for the caller to give them.
    """
    remarks = shared or Remarks()
    with disk_errors(path):
        source, done = _open(path, budget, options, remarks)
    try:
        if shared is None:
            remarks.give()
        budget.require(source.schema)
        rename = {old: new for old, new in options.rename.items() if old not in done}
        if unused is not None:
            rename = {old: new for old, new in rename.items() if field_path(source, old)}
            unused -= {*rename, *done}
        result = selected(source, options._replace(rename=rename))
        is_renumbered = source.schema.predates_roles and source.numbering and not result.numbering
        if is_renumbered and options.criteria and options.criteria.numbers and unused is None:
            raise ArgumentError(
                f"{path} is of format 1, which missed some of its roles, so a copy has other "
                "episodes than it lists; convert all of it first, and choose from the copy"
            )
        return result
    except BaseException:
        source.close()
        raise


def require_existing(path: Path) -> None:
    if not path.exists():
        raise NotFoundError(errno.ENOENT, "there is no such file or folder", str(path))


def _open(
    path: Path, budget: Budget, options: ReadOptions, remarks: Remarks
) -> tuple[Source, set[str]]:
    """The source, and the names in `rename` that its format has used to tell its arrays apart."""
    require_existing(path)
    for is_native, open_native in _NATIVE_FORMATS:
        if is_native(path):
            if given := options.layout_hints:
                raise ArgumentError(f"{path} records its episodes, so {given[0]} does not apply")
            return open_native(path, budget), set()
    plan = MemoryPlan.within(working_bytes(budget), None, options.spill_folder)
    reading = Reading(path, options, plan)
    if (
        reading.head == b"version "
        and path.stat().st_size < 200
        and b"git-lfs" in path.read_bytes()
    ):
        raise FormatError(f"{path} is only Git LFS's pointer to the file; run git lfs pull")
    with hdf5.read_errors(path), ExitStack() as on_failure:
        on_failure.push(reading.resources)
        try:
            archive = next(filter(None, (read(reading) for read in foreign.FORMATS)), None)
        finally:
            reading.end_first_look()
        if archive is not None:
            source = ArchiveSource(archive, reading, remarks)
            on_failure.pop_all()
            return source, reading.renamed
    why = f"{path} is not an mmbuf buffer, nor an archive of a known format"
    if path.is_dir() and (held := sorted(entry.name for entry in path.iterdir())):
        why += f"; it holds {', '.join(held[:10])}{', ...' if len(held) > 10 else ''}"
    raise FormatError(why)
