"""Where the rows of a snapshot go. They never replace rows that it has not seen."""

import errno
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ... import import_archive, open
from ...archives.native.export_reader import ExportSource
from ...arguments import counted
from ...errors import ArgumentError, ExistsError, disk_errors, warn
from ...storage import system
from .._backing import holds_buffer, remove_temporary, require_no_writer, temporary_folder
from .history import FILE_NAME, History, begin_stretch, history_of, includes


class Snapshot:
    """The export in a pickle, on its way to a buffer of `capacity` with these `options`."""

    def __init__(
        self, export: Path, history: History | None, capacity: int, options: dict[str, Any]
    ) -> None:
        self._export, self._capacity, self._options = export, capacity, options
        source = ExportSource(export)
        self._rows = sum(source.lengths)
        # One that records no history is related only to the folders that were made from it.
        self.history = {source.name: 1} if history is None else history
        if (least := max(source.lengths) * len(source.lengths)) > capacity:
            raise ArgumentError(
                f"the snapshot holds {counted(self._rows, 'transition')}, and buffer_size="
                f"{capacity} has no room for all; give the model buffer_size={least} or more"
            )

    def unpack(self, within: Path | None = None) -> Path:
        """To a buffer in a new `temporary_folder`."""
        folder = temporary_folder(within)
        try:
            folder.rmdir()
            options = {"capacity": self._capacity, **self._options}
            with import_archive(self._export, folder, **options) as buffer:
                begin_stretch(buffer, self.history)
        except BaseException:
            remove_temporary(folder)
            raise
        return folder

    def unpack_to(self, path: Path, is_resuming: bool, let_go: Callable[[], None]) -> None:
        """Unless the folder holds these rows already or, for a run that is resuming, later ones.

        `let_go` closes the caller's own handle on the folder.
        """
        if holds_buffer(path) and self._yields_to(path, is_resuming):
            return
        with disk_errors(path := path.resolve()):
            path.parent.mkdir(parents=True, exist_ok=True)
            folder = self.unpack(path.parent)
            try:
                let_go()
                if is_taken := path.exists():
                    _require_free(path, folder)
                if not (holds_buffer(path) and self._yields_to(path, is_resuming)):  # once more
                    system.rename(folder, path, swap=is_taken)
                    system.sync_path(path.parent)
            finally:
                remove_temporary(folder)

    def _yields_to(self, path: Path, is_resuming: bool) -> bool:
        with open(path, memory=self._options["memory"]) as stored:
            rows, capacity, history = len(stored), stored.capacity, history_of(stored)
        is_ahead = includes(history, self.history)
        if rows == 0 or includes(self.history, history):
            return is_ahead and rows > 0 and (rows, capacity) == (self._rows, self._capacity)
        if not (is_ahead and is_resuming):
            why = (
                "this folder holds transitions that the snapshot lacks. To go on with them, leave "
                "out load_replay_buffer, and give resume=True in replay_buffer_kwargs; to go on "
                "with the snapshot's, give another path, or drop them first with "
                "replay_buffer.reset()"
            )
            raise ExistsError(errno.EEXIST, why, str(path))
        later = sum(history.values()) - sum(self.history.values())
        warn(
            f"the run in {path} went on for {counted(later, 'transition')} after this snapshot, "
            "and resumes from there; to go back to the snapshot, give another path, or call "
            "replay_buffer.reset() first"
        )
        return True


def _require_free(path: Path, new: Path) -> None:
    ours = {each.name for each in new.iterdir()} | {f"{FILE_NAME}.draft"}
    names = {each.name for each in path.iterdir()}
    if others := names - ours if holds_buffer(path) else names:
        why = f"a load would replace this folder, which holds {min(others)}; move that elsewhere"
        raise ExistsError(errno.EEXIST, why, str(path))
    require_no_writer(path, "another buffer has this folder open; close it, or give another path")
