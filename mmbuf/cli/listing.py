"""What `mmbuf info --episodes` lists."""

import json
from collections.abc import Iterator
from typing import IO, Any

from ..archives.criteria import brief

Entry = dict[str, Any]  # with the keys of `episodes()`


class EpisodeList:
    """Every episode, or `only` one. They wait in a file, as there may be millions."""

    def __init__(self, file: IO[str], only: int | None) -> None:
        self._file, self.only = file, only
        self._widths: dict[str, int] = {}

    def add(self, entry: Entry) -> None:
        self._file.write(f"{json.dumps(entry)}\n")
        for title, cell in _cells(entry).items():
            self._widths[title] = max(self._widths.get(title, len(title)), len(cell))

    def __iter__(self) -> Iterator[Entry]:
        self._file.seek(0)
        return map(json.loads, self._file)

    def lines(self) -> Iterator[str]:
        def aligned(cells: dict[str, str]) -> str:
            return "".join(f"  {cells[title]:>{width}}" for title, width in self._widths.items())

        if self._widths:
            yield aligned({title: title for title in self._widths}) + "  attributes"
        for entry in self:
            yield f"{aligned(_cells(entry))}  {attribute_words(entry)}".rstrip()


def attribute_words(entry: Entry) -> str:
    """As `--where` takes them."""
    return " ".join(f"{name}={brief(value)}" for name, value in entry.items() if name[:1] != "_")


def ending(entry: Entry) -> str:
    if not entry["_complete"]:
        return "incomplete"
    return "terminated" if entry["_terminated"] else "truncated"


def _cells(entry: Entry) -> dict[str, str]:
    return {
        "episode": str(entry["_episode"]),
        "stream": str(entry["_stream"]),
        "steps": f"{entry['_length']:,}",
        "return": "-" if entry["_return"] is None else f"{entry['_return']:,.6g}",
        "end": ending(entry),
    }
