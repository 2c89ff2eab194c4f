"""Whether a folder is ahead of a save, behind it, or neither.

The rows cannot tell, since a ring forgets. So a *history* counts the transitions that each run
added, under a random name, oldest first. A load, a `clear` and an adapter's first write each begin
a run. The buffer's attributes hold it, so it goes into every checkpoint.
"""

import uuid
from collections.abc import Mapping
from typing import Any

from ... import ReplayBuffer
from ...errors import disk_errors
from ...storage.format.manifest import Manifest

History = dict[str, int]

_ATTRIBUTE = "mmbuf_history"


def history_of(buffer: ReplayBuffer) -> History:
    return history_in(buffer.attributes, _manifest(buffer), added_to(buffer))


def history_in(attributes: Mapping[str, Any], manifest: Manifest, added: int) -> History:
    """A buffer that records no runs has had one, which is named by its lineage."""
    if (run := _current_run(attributes, manifest)) is None:
        return {manifest.lineage: added}
    return {**run["before"], run["name"]: added - run["start"]}


def newest_run(buffer: ReplayBuffer) -> str | None:
    """Of those that added any transition, if the buffer records them."""
    if _current_run(buffer.attributes, _manifest(buffer)) is None:
        return None
    names = [name for name, count in history_of(buffer).items() if count > 0]
    return names[-1] if names else None


def begin_run(buffer: ReplayBuffer, before: History, start: int) -> None:
    """`before` is the history of the first `start` transitions that were added to the buffer."""
    run = {
        "name": uuid.uuid4().hex,
        "start": start,
        "before": {name: count for name, count in before.items() if count > 0},
        "id_offset": _manifest(buffer).id_offset,
    }
    buffer.set_attributes({_ATTRIBUTE: run})


def includes(later: History, earlier: History) -> bool:
    return all(later.get(name, 0) >= count for name, count in earlier.items())


def added_to(buffer: ReplayBuffer) -> int:
    return int(buffer.bounds()[1].sum())


def _current_run(attributes: Mapping[str, Any], manifest: Manifest) -> Any:
    """A converted copy numbers its rows anew, and so what it inherits does not apply to it."""
    run = attributes.get(_ATTRIBUTE)
    return run if run is not None and run["id_offset"] == manifest.id_offset else None


def _manifest(buffer: ReplayBuffer) -> Manifest:
    with disk_errors(buffer.path):
        return Manifest.read(buffer.path)
