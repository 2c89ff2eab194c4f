"""Whether a folder is ahead of a snapshot, behind it, or neither.

The rows cannot tell, since a ring forgets. So a *history* counts the transitions that were added
in each stretch of a run, under a random name. A load, a `reset` and a run's first step each begin
a stretch.
"""

import json
import uuid

from ... import ReplayBuffer
from ...errors import disk_errors
from ...storage.format.manifest import Manifest
from ...storage.system import write_durably

History = dict[str, int]

FILE_NAME = "history.json"


def history_of(buffer: ReplayBuffer) -> History:
    with disk_errors(file := buffer.path / FILE_NAME):
        if not file.exists():
            return {Manifest.read(buffer.path).lineage: _added(buffer)}
        stretch = json.loads(file.read_bytes())
    return {**stretch["before"], stretch["name"]: _added(buffer) - stretch["start"]}


def newest_stretch(buffer: ReplayBuffer) -> str | None:
    """Of those that added any transition, if the folder records them."""
    history = history_of(buffer) if (buffer.path / FILE_NAME).exists() else {}
    return next((name for name in reversed(history) if history[name] > 0), None)


def begin_stretch(buffer: ReplayBuffer, before: History, added: int = 0) -> None:
    """`before` is the history of the rows that the buffer holds, but for the `added` newest."""
    before = {name: count for name, count in before.items() if count > 0}
    stretch = {"name": uuid.uuid4().hex, "start": _added(buffer) - added, "before": before}
    with disk_errors(file := buffer.path / FILE_NAME):
        write_durably(file, file.with_suffix(".json.draft"), json.dumps(stretch).encode())


def includes(later: History, earlier: History) -> bool:
    return all(later.get(name, 0) >= count for name, count in earlier.items())


def _added(buffer: ReplayBuffer) -> int:
    return int(buffer.bounds()[1].sum())
