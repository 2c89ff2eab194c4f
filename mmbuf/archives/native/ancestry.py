"""Which buffer wrote a checkpoint or an export. Only it, and what is restored from it, replace it.

An *ancestry* is the lineages of the buffers that one was restored from, and last its own.
"""

import errno
from contextlib import suppress
from pathlib import Path

from ...errors import ExistsError, FormatError
from ...storage.files.folder import holds_buffer
from ...storage.format.manifest import Manifest
from .checkpoints.record import Record, is_checkpoint
from .export_reader import ExportSource, is_export
from .minari import describe_minari


def ancestry_of(path: Path) -> tuple[str, ...]:
    """Of the buffer at `path`, or of the one that wrote it. Empty if that cannot be told."""
    with suppress(FormatError):
        if holds_buffer(path):
            return Manifest.read(path).ancestry
        if is_checkpoint(path):
            return Record.read(path).settings.ancestry
        if is_export(path):  # One that names no buffer stands for itself.
            export = ExportSource(path)
            return export.ancestry or (export.name,)
        if description := describe_minari(path):
            return tuple(description.get("ancestry") or [f"minari {description['checksum']}"])
    return ()


def require_own(ancestry: tuple[str, ...], path: Path, writer: str | None, kind: str) -> None:
    """Refuse to replace what `writer` wrote at `path`, unless that is in this `ancestry`."""
    if writer not in ancestry:
        why = (
            f"this is not {kind} of this buffer, nor of one that it was restored from. To go on "
            "from it, restore it with import_archive; to keep it, give another path; to replace "
            "it, pass overwrite=True"
        )
        raise ExistsError(errno.EEXIST, why, str(path))
