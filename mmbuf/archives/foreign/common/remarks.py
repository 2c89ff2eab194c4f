"""The warnings about some archives. Each comes once, however many of them it is true of."""

from pathlib import Path

from ....arguments import counted, format_size
from ....errors import warn
from .naming import listed
from .reading import Reading

_LISTED = 20
_LEFT_OUT = "left out, as not data of each step: {}"
_VIDEO = "its video takes about {} as JPEG frames; resize (--resize FIELD=HxW) makes them smaller"


class Remarks:
    def __init__(self) -> None:
        self._paths: dict[str, list[Path]] = {}  # of the archives that each note is true of
        self._left_out: dict[str, None] = {}
        self._video_bytes = 0
        self._given: set[str] = set()

    def add(self, reading: Reading, video_bytes: int) -> None:
        self._left_out |= reading.left_out
        self._video_bytes += video_bytes
        notes = [_LEFT_OUT] if reading.left_out else []
        notes += [*reading.notes, _VIDEO] if video_bytes else reading.notes
        for note in notes:
            self._paths.setdefault(note, []).append(reading.path)

    def give(self) -> None:
        """Warn of all that has been added."""
        filled = {
            _LEFT_OUT: _LEFT_OUT.format(listed(list(self._left_out), _LISTED)),
            _VIDEO: _VIDEO.format(format_size(self._video_bytes)),
        }
        for note, (first, *others) in self._paths.items():
            more = f" and {counted(len(others), 'other source')}" if others else ""
            warn(f"{first}{more}: {filled.get(note, note)}")

    def give_now(self, path: Path, note: str) -> None:
        """For what shows only as the rows are read."""
        if note not in self._given:
            self._given.add(note)
            warn(f"{path}: {note}")
