"""The open files behind a layout, and the tables through which the kernels reach them."""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DiskError, Error, FormatError, NotFoundError, damaged, disk_errors, stated
from .. import system
from ..budget import Budget
from ..format import manifest
from ..format.layout import Layout
from ..kernels.frames import zstd
from ..kernels.jit import read_only
from ..kernels.tables import (
    FRAMES,
    GONE,
    JOURNAL_IDS,
    JOURNAL_IDS_AT,
    LOG,
    LZ4,
    MATCHES,
    MATCHES_BYTES,
    MOST_RANGES,
    NO_LOG,
    OK,
    RANGES,
    SEGMENT,
    SLACK_BYTES,
    UNKNOWN_BLOCK,
    WAS_COLD,
    ZSTD,
    ZSTD_PACK,
    ZSTD_PACKER,
    ZSTD_UNPACK,
    ZSTD_UNPACKER,
    StoreView,
)
from . import segments
from .npy import MappedArray
from .state import State

TABLE_NAME, OWNERS_NAME, JOURNAL_NAME = "blocks.npy", "owners.npy", "updates.npy"
_SCRATCH_BYTES = 256 * 1024  # small enough to stay in the processor's cache
_CODECS = {"lz4": LZ4, "zstd": ZSTD}


class LogFiles:
    def __init__(
        self, folder: Path, layout: Layout, state: State, budget: Budget, writable: bool
    ) -> None:
        self.folder, self.layout, self.state = folder, layout, state
        self.refreshing = threading.RLock()
        self._failure: OSError | None = None
        with ExitStack() as self._resources:
            self._open(budget, writable)
            self._resources = self._resources.pop_all()

    def _open(self, budget: Budget, writable: bool) -> None:
        folder, layout, state = self.folder, self.layout, self.state
        mapped_records = budget.mapped_records(layout)
        counts = [-(-layout.most_blocks(log) // log.segment_blocks) for log in layout.logs]
        entries, rows = np.zeros(len(layout.logs), LOG), np.zeros(sum(counts), SEGMENT)
        if not (folder / segments.FOLDER).is_dir():
            raise damaged(folder, f"{segments.FOLDER}/ is missing")
        self.table, owners, *journal = (
            self._resources.enter_context(closing(MappedArray(folder / name, *kind, writable)))
            for name, kind in _tables(layout).items()
        )
        # For each log and slot: the stream that has it, plus one.
        self.owners = np.split(
            owners.array, np.cumsum([layout.most_blocks(log) for log in layout.logs])
        )
        self.journal = journal[0].array if journal else np.empty(0, np.int64)
        self._inner = inner = self._resources.enter_context(
            closing(system.OpenFolder(folder / segments.FOLDER))
        )
        self.segments: list[segments.Segments] = []
        self.rings = []  # each log's columns of the block table
        ring_start = first_segment = 0
        for number, log in enumerate(layout.logs):
            entry = entries[number]
            _describe(entry, layout, number)
            entry["ring_start"], entry["ring_mask"] = ring_start, log.ring_blocks - 1
            entry["first_segment"], entry["mapped_records"] = first_segment, mapped_records[number]
            own_rows = rows[first_segment : first_segment + counts[number]]
            self.segments.append(segments.Segments(inner, number, log, entry, own_rows, writable))
            self._resources.callback(self.segments[-1].close)
            self.rings.append(self.table.array[:, ring_start : ring_start + log.ring_blocks])
            ring_start += log.ring_blocks
            first_segment += counts[number]
        if state.watch is not None:
            maps = [each.view for each in (self.table, owners, *journal)]
            state.watch.views += [maps.copy, *(log.views for log in self.segments)]
        table = read_only(self.table.array)
        shared = StoreView(
            state.view,
            state.hidden,
            state.stream_rows,
            table,
            entries,
            layout.episode_log,
            NO_LOG if layout.priority_log is None else layout.priority_log,
            rows,
            np.empty(0, np.uint8),
            np.empty(0, np.int64),
        )
        self._scratch = Scratch(layout, shared)
        self.view = self._scratch.view

    @staticmethod
    def create(folder: Path, layout: Layout) -> None:
        (folder / segments.FOLDER).mkdir(exist_ok=True)
        for name, kind in _tables(layout).items():
            MappedArray.create(folder / name, *kind)

    @property
    def known_blocks(self) -> int:
        return sum(self.view.logs["blocks"].tolist())

    def refresh(self, known: int = 0) -> bool:
        """Take note of blocks that a writer has added. Returns whether there are now more than
        `known`, which may also be another thread's doing."""
        with self.refreshing, disk_errors(self.folder):
            for log in self.segments:
                log.refresh()
        return self.known_blocks > known

    def run(
        self, kernel: Callable[..., int], *arguments: Any, view: StoreView | None = None
    ) -> None:
        """Call a kernel that takes the view and returns a status, again if a writer outran it."""
        known = -1
        while (status := kernel(view or self.view, *arguments)) != OK:
            if status != GONE and not (status == UNKNOWN_BLOCK and self.refresh(known)):
                raise self.fault(status, "an episode or a priority")
            known = self.known_blocks if status == UNKNOWN_BLOCK else -1

    def sync(self, logs: "list[segments.Segments] | None" = None) -> None:
        """Some logs or all, and then the block table."""
        with self._syncing():
            for log in self.segments if logs is None else logs:
                log.sync()
            self.table.sync()

    def sync_state(self) -> None:
        with self._syncing():
            self.state.file.sync()

    def require_undeleted(self) -> None:
        """Open files take writes and syncs long after they have lost their names.

        The manifest is looked for beside the segments, so a folder may be moved.
        """
        with suppress(FileNotFoundError):
            os.close(self._inner.open(f"../{manifest.NAME}", False))
            if not any(log.is_deleted() for log in self.segments):
                return
        raise deleted(self.folder)

    def require_sound(self) -> None:
        if self._failure is not None:
            why = (
                f"{self._failure.strerror}, in an earlier sync; close the buffer and open it again"
            )
            raise DiskError(self._failure.errno, why, str(self.folder))

    @contextmanager
    def _syncing(self) -> Iterator[None]:
        """After a failed sync the system may drop the data, and let the next sync succeed."""
        self.require_sound()
        try:
            yield
        except OSError as error:
            self._failure = OSError(error.errno, error.strerror)
            raise

    def close(self) -> None:
        self._resources.close()

    def fault(self, status: int, subject: str, **facts: Any) -> Error:
        """The error for a kernel's status. `subject` is a template, for the `facts`."""
        if status < 0:
            return DiskError(-status, os.strerror(-status), str(self.folder))
        why = (
            "lies in a missing or cut-off segment" if status == UNKNOWN_BLOCK else "fails its check"
        )
        template = f"{{path}} is damaged: {subject} {why}"
        return stated(FormatError, template, path=self.folder, **facts)


class Scratch:
    """One thread's working memory. `view` has addresses that last only as long as this object."""

    def __init__(self, layout: Layout, shared: StoreView) -> None:
        widest = max(log.row_records * log.record_bytes for log in layout.logs)
        scratch = np.empty(max(_SCRATCH_BYTES, widest), np.uint8)
        addresses = np.zeros(WAS_COLD + len(layout.logs), np.int64)
        self._memory: list[Any] = [np.zeros((1 + MOST_RANGES, 2), np.int64)]
        addresses[RANGES] = self._memory[0].ctypes.data
        if compressed := [log.parts * log.frame_bytes for log in layout.logs if log.is_compressed]:
            for name, size in ((FRAMES, max(compressed) + SLACK_BYTES), (MATCHES, MATCHES_BYTES)):
                self._memory.append(np.empty(size, np.uint8))
                addresses[name] = self._memory[-1].ctypes.data
        if layout.packing.compress == "zstd":
            ffi, lib = zstd()
            pointers = {
                ZSTD_PACK: ffi.addressof(lib, "ZSTD_compressCCtx"),
                ZSTD_PACKER: ffi.gc(lib.ZSTD_createCCtx(), lib.ZSTD_freeCCtx),
                ZSTD_UNPACK: ffi.addressof(lib, "ZSTD_decompressDCtx"),
                ZSTD_UNPACKER: ffi.gc(lib.ZSTD_createDCtx(), lib.ZSTD_freeDCtx),
            }
            if not all(pointers.values()):
                raise MemoryError
            self._memory += pointers.values()
            addresses[list(pointers)] = [int(ffi.cast("intptr_t", p)) for p in pointers.values()]
        self.view = shared._replace(scratch=scratch, workspace=addresses)


def deleted(folder: Path) -> NotFoundError:
    why = (
        "the buffer's files were deleted while it was open, so nothing that is added can last. "
        "This handle can still read the rows: copy them to a new buffer before you close it"
    )
    return NotFoundError(errno.ENOENT, why, str(folder))


def _describe(entry: Any, layout: Layout, number: int) -> None:
    """Fill in what the layout says of a log, in its `LOG` record."""
    log, schema = layout.logs[number], layout.schema
    for name in ("record_bytes", "frame_bytes", "depth", "parts", "overlap"):
        entry[name] = getattr(log, name)
    entry["link_at"] = layout.links_at[number]
    if log.is_compressed:
        entry["codec"] = _CODECS[layout.packing.compress]
    if log.paired:
        entry["is_observation"] = schema.numbers[log.fields[0]] in schema.under(schema.observation)
    entry["block_shift"] = log.block_records.bit_length() - 1
    entry["segment_shift"] = (log.segment_blocks * log.block_records).bit_length() - 1


def _tables(layout: Layout) -> dict[str, tuple[str, tuple[int, ...]]]:
    tables: dict[str, tuple[str, tuple[int, ...]]] = {
        TABLE_NAME: ("<i4", layout.table_shape),
        OWNERS_NAME: ("<i4", (sum(map(layout.most_blocks, layout.logs)),)),
    }
    if layout.priority_log is not None:
        tables[JOURNAL_NAME] = "<i8", (JOURNAL_IDS_AT + JOURNAL_IDS,)
    return tables
