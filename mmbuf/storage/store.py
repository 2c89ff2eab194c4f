"""A buffer's folder: creating it, opening it for reading or writing, and closing it."""

import errno
import shutil
import threading
import warnings
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ..arguments import format_size
from ..errors import (
    ExistsError,
    FormatError,
    MissingRowError,
    NotFoundError,
    ReadOnlyError,
    disk_errors,
)
from . import claim, manifest, recovery, state, system
from .budget import Budget
from .files import Files
from .kernels.tables import COMMITTED, DURABLE, DURABLE_EPISODES, EPISODES, ERA, FLOOR, Int64s
from .layout import Layout
from .manifest import Manifest
from .npy import damaged
from .reader import Reader
from .state import WRITING, State
from .writer import Writer

_HOPEFUL_RATIO = 30  # of compression, about that of Pong


def holds_buffer(folder: Path) -> bool:
    with disk_errors(folder):
        return (folder / manifest.NAME).is_file()


class Store:
    """One handle's view of a folder. Not thread-safe.

    `reader` and `writer` are None until the schema is known. With `new`, the folder is created
    unless it already holds a buffer.
    """

    def __init__(
        self, folder: Path, budget: Budget, *, writable: bool, new: Manifest | None = None
    ) -> None:
        system.require_supported()
        self.folder, self.budget, self.writable = folder, budget, writable
        self.reader: Reader | None = None
        self.writer: Writer | None = None
        self._claim: claim.Claim | None = None
        self._resources = ExitStack()
        try:
            with disk_errors(folder):
                self._open(new)
        except BaseException:
            self._let_go()
            raise

    @property
    def layout(self) -> Layout | None:
        """The layout, which another handle may have set since this one was opened."""
        if self.reader is None and not self.writable:
            layout = self.require_in_place().layout
            if layout is not None:
                with disk_errors(self.folder):
                    self._attach(layout)
        return None if self.reader is None else self.reader.layout

    def require_in_place(self) -> Manifest:
        """The manifest at this handle's path, which must still be that of its buffer."""
        with disk_errors(self.folder):
            latest = Manifest.read(self.folder)
        if latest.lineage != self.manifest.lineage:
            raise FormatError(f"{self.folder} now holds another buffer; open it again")
        return latest

    def set_schema(self, planned: Manifest) -> Writer:
        """Give a buffer its schema, for good."""
        assert planned.layout is not None
        self.budget.mapped_records(planned.layout)
        self.require_in_place()
        with disk_errors(self.folder):
            self._warn_if_it_will_not_fit(planned.layout)
            Files.create(self.folder, planned.layout)
            planned.write(self.folder)
            self.manifest = planned
            self._attach(planned.layout)
        assert self.writer is not None
        return self.writer

    def set_packing(self, changed: Manifest) -> None:
        with disk_errors(self.folder):
            changed.write(self.folder)
        self.manifest = changed

    def require_writable(self) -> None:
        if not self.writable:
            raise ReadOnlyError(
                errno.EBADF,
                'this handle is read-only: it was opened with mode="r", or inherited by a fork',
                str(self.folder),
            )

    def flush(self, cleared: Int64s | None = None) -> None:
        with disk_errors(self.folder):
            if self.writer is None:
                self.state.file.sync()
            else:
                self.writer.flush(np.empty(0, np.int64) if cleared is None else cleared)

    def sync(self) -> None:
        """Make the committed rows survive a power loss, and nothing else. Safe inside any call."""
        with disk_errors(self.folder):
            if self.reader is not None:
                self.reader.files.sync()
            self.state.file.sync()

    def close(self) -> None:
        try:
            if self.writable:
                self.flush()
                self.state.header[WRITING] = 0
                with disk_errors(self.folder):
                    self.state.file.sync()
        finally:
            self._let_go()

    def disown(self) -> None:
        """Become a reader, in a forked child, and leave the writing to the parent."""
        if self._claim is not None:
            self._claim.disown()
        self.writable, self.writer, self._claim = False, None, None
        if self.reader is not None:  # Another of the parent's threads may have held it.
            self.reader.files.refreshing = threading.Lock()

    def _let_go(self) -> None:
        self.writable, self.reader, self.writer = False, None, None
        self._resources.close()
        vars(self).pop("state", None)
        if self._claim is not None:
            self._claim.release()
            self._claim = None

    def _open(self, new: Manifest | None) -> None:
        if not holds_buffer(self.folder):
            self._prepare_folder(new)
        elif self.writable:
            Manifest.read(self.folder)  # Leave no lock file in a folder that is not ours.
        if self.writable:
            self._claim = claim.Claim(self.folder)
        if new is not None and not holds_buffer(self.folder):
            State.create(self.folder, new)
            new.write(self.folder)
            system.sync_path(self.folder.parent)
        self.manifest = Manifest.read(self.folder)
        self.state = State(self.folder, self.manifest, self.writable)
        self._resources.callback(self.state.file.close)
        if self.manifest.layout is not None:
            self._attach(self.manifest.layout)
        elif self.state.view[:, COMMITTED].any() and (self.writable or self.layout is None):
            raise damaged(self.folder, "it counts rows, but has no schema")
        if self._claim is not None:
            self.state.header[WRITING] = 1
            self.state.file.sync()
            self._claim.vouch()

    def _prepare_folder(self, new: Manifest | None) -> None:
        if not self.folder.exists():
            if new is None:
                raise NotFoundError(errno.ENOENT, "there is no buffer here", str(self.folder))
            self.folder.mkdir(parents=True, exist_ok=True)
        elif new is None:
            raise FormatError(f"{self.folder} is not an mmbuf buffer: it has no {manifest.NAME}")
        elif not self.folder.is_dir():
            raise ExistsError(errno.EEXIST, "this is a file, not a folder", str(self.folder))
        names = {entry.name for entry in self.folder.iterdir()}
        if claim.NAME in names:  # A creation is under way, or was cut short.
            names -= {claim.NAME, state.NAME, manifest.DRAFT_NAME}
        if names and not holds_buffer(self.folder):
            raise FormatError(
                f"{self.folder} holds other files ({min(names)}) and no {manifest.NAME}; "
                "a new buffer needs a new or empty folder"
            )

    def _attach(self, layout: Layout) -> None:
        files = Files(self.folder, layout, self.state, self.budget, self.writable)
        self._resources.callback(files.close)
        files.refresh()
        reader = Reader(files)
        if self.writable:
            self._resume(files, reader)
        elif not claim.is_vouched_for(self.folder):
            self._inspect(reader)
        self.reader = reader

    def _resume(self, files: Files, reader: Reader) -> None:
        counters = self.state.counters
        ends, episodes = recovery.whole_ends(reader)
        tails, heads = recovery.survey(reader, ends, episodes)
        if self.state.header[WRITING] and self._claim and not claim.is_vouched_for(self.folder):
            # The last writer may have issued ids for rows that are lost: start a new era.
            files.sync()
            counters[:, COMMITTED] = ends
            counters[:, EPISODES] = episodes
            counters[:, DURABLE_EPISODES] = episodes
            counters[:, DURABLE] = ends
            counters[:, ERA] += 1
        elif (counters[:, [COMMITTED, EPISODES]] != counters[:, [DURABLE, DURABLE_EPISODES]]).any():
            raise damaged(self.folder / state.NAME, "a closed buffer counts rows it never synced")
        self.writer = Writer(files, reader, tails, heads)

    def _inspect(self, reader: Reader) -> None:
        """Recover and check as a writer would, but change nothing."""
        before = self.state.view.copy()
        ends, episodes = recovery.whole_ends(reader)
        try:
            recovery.survey(reader, ends, episodes)
        except (FormatError, MissingRowError):
            if (self.state.view[:, [FLOOR, ERA]] == before[:, [FLOOR, ERA]]).all():
                raise
            return  # A writer has come meanwhile, and has checked the same.
        torn = (ends != before[:, COMMITTED]) | (episodes != before[:, EPISODES])
        torn &= not claim.is_vouched_for(self.folder)
        self.state.hidden[torn] = np.stack([before[:, ERA], ends, episodes], axis=1)[torn]

    def _warn_if_it_will_not_fit(self, layout: Layout) -> None:
        row_bytes = sum(
            log.frame_bytes // (_HOPEFUL_RATIO if log.is_compressed else 1)
            for log in layout.logs
            if log.kind != "episodes"
        )
        needed = row_bytes * layout.stream_rows * layout.streams
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            warnings.warn(
                f"when full, the buffer in {self.folder} will take at least {format_size(needed)}, "
                f"but the disk has {format_size(free)} free",
                stacklevel=5,
            )
