"""Telling from its content what a file or folder is, and opening it as a source."""

import errno
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from ..arguments import field_names, switch, whole_number
from ..errors import ArgumentError, FormatError, NotFoundError, SchemaError, disk_errors
from ..fields import trees
from ..fields.roles import Roles, checked_roles
from ..storage.budget import Budget
from ..storage.files.folder import holds_buffer
from .containers import hdf5
from .foreign import (
    aloha,
    cpprb,
    d3rlpy,
    di_engine,
    dopamine,
    episode_files,
    flat,
    minari,
    ogbench,
    robomimic,
    sb3,
    tianshou,
    torchrl,
)
from .foreign.common.reading import Archive, Probe, Request
from .foreign.common.source import ArchiveSource
from .native.buffers import BufferSource
from .native.checkpoints.reader import CheckpointSource
from .native.checkpoints.record import is_checkpoint
from .native.export_reader import ExportSource, SnapshotSource, is_export, is_snapshot
from .native.minari import MinariExportSource, is_minari_export
from .native.shards import ShardsSource, is_sharded
from .selection import checked_renaming, selected
from .source import MemoryPlan, Source, working_bytes
from .streams import Merged

_OWN_FORMATS: list[tuple[Callable[[Path], bool], Callable[[Path, Budget], Source]]] = [
    (holds_buffer, BufferSource),
    (is_checkpoint, CheckpointSource),
    (is_sharded, lambda path, budget: ShardsSource(path, lambda part: open_source(part, budget))),
    (is_export, lambda path, _: ExportSource(path)),
    (is_minari_export, lambda path, _: MinariExportSource(path)),
    (is_snapshot, lambda path, _: SnapshotSource(path)),
]
# Each returns None for what is not its own. `flat` takes any arrays, so it comes last.
_READERS: list[Callable[[Probe, Request], Archive | None]] = [
    minari.read,
    robomimic.read,
    tianshou.read,
    d3rlpy.read,
    di_engine.read,
    aloha.read,
    sb3.read,
    cpprb.read,
    ogbench.read,
    torchrl.read,
    dopamine.read,
    episode_files.read,
    flat.read,
]


@contextmanager
def open_sources(
    paths: Sequence[Path],
    budget: Budget,
    fields: Iterable[str] | None,
    max_episode_steps: int | None,
    allow_external: bool,
    rename: Mapping[str, str] | None,
    roles: Mapping[str, str | None] | None = None,
) -> Iterator[Source]:
    """One source, or several as one. Then each needs only some of the names in `rename`."""
    names, unused = None if fields is None else field_names(fields), set(checked_renaming(rename))
    shared = unused if len(paths) > 1 else None
    options = names, max_episode_steps, allow_external, rename, shared, checked_roles(roles)
    with ExitStack() as stack:
        sources = [
            stack.enter_context(closing(open_source(path, budget, *options))) for path in paths
        ]
        if len(paths) > 1 and unused:
            raise SchemaError(f"unknown field {min(unused)!r}; none of the sources has it")
        yield Merged(sources, list(map(str, paths))) if len(paths) > 1 else sources[0]


def open_source(
    path: Path,
    budget: Budget,
    fields: Sequence[str] | None = None,
    max_episode_steps: int | None = None,
    allow_external: bool = False,
    rename: Mapping[str, str] | None = None,
    unused: set[str] | None = None,
    roles: Roles | None = None,
) -> Source:
    """With `unused`, it may lack names in `rename`, and takes those that it has out of the set."""
    if max_episode_steps is not None:
        max_episode_steps = whole_number("max_episode_steps", max_episode_steps, 1)
    plan = MemoryPlan.within(working_bytes(budget), None)
    request = Request(
        path,
        plan,
        checked_renaming(rename),
        max_episode_steps,
        switch("allow_external", allow_external),
    )
    with disk_errors(path):
        source = _open(request, budget)
    try:
        budget.require(source.schema)
        left = {old: new for old, new in request.rename.items() if old not in request.renamed}
        if unused is not None:
            template = source.schema.template
            left = {old: new for old, new in left.items() if trees.prune(template, [old])}
            unused -= {*left, *request.renamed}
        return selected(source, left, fields, roles)
    except BaseException:
        source.close()
        raise


def _open(request: Request, budget: Budget) -> Source:
    path = request.path
    if not path.exists():
        raise NotFoundError(errno.ENOENT, "there is no such file or folder", str(path))
    for is_ours, source in _OWN_FORMATS:
        if is_ours(path):
            if request.max_episode_steps is not None:
                raise ArgumentError(
                    f"{path} records its episodes, so max_episode_steps does not apply"
                )
            return source(path, budget)
    with hdf5.read_errors(path):
        with ExitStack() as resources:
            probe = Probe(request, resources)
            archive = next(filter(None, (read(probe, request) for read in _READERS)), None)
        if archive is not None:
            return ArchiveSource(archive, request)
    held = sorted(entry.name for entry in path.iterdir()) if path.is_dir() else []
    listed = f"; it holds {', '.join(held[:10])}{', ...' * (len(held) > 10)}" if held else ""
    raise FormatError(f"{path} is not an mmbuf buffer, nor an archive of a known format{listed}")
