"""`mmbuf info`."""

import json
import sys
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

from ..archives.detect import open_source
from ..archives.native.buffers import BufferSource
from ..archives.native.checkpoints.reader import CheckpointSource
from ..archives.native.checkpoints.record import CheckpointRecord, is_checkpoint
from ..archives.native.shards import describe_shards, is_sharded
from ..archives.selection import ReadOptions
from ..archives.source import MemoryPlan, Source, working_bytes
from ..arguments import absolute, counted, format_size
from ..buffer import open
from ..errors import NotEnoughDataError
from ..fields import dtypes
from ..storage import system
from ..storage.budget import Budget
from ..storage.files import attributes
from ..storage.files.episode_attributes import EpisodeAttributes
from ..storage.format.manifest import Manifest, shown_capacity
from .episodes import EpisodeScan, draw, new_figure, newest_values
from .terminal import printable, progress_bar

_NO_EPISODES = {"episodes": 0, "episode_length": None, "episode_return": None}
_ATTRIBUTES = {
    "attributes": "attributes",
    "episode_attributes": "attributes of the newest episodes",
}
_MOST_LETTERS = 200  # of an attribute's value; `--json` has all of it


def inspect(path: str, picture: str | None, memory: str | None, **options: Any) -> dict[str, Any]:
    """What `--json` prints. This reads an archive through; a buffer, only for a `picture`."""
    location, budget = absolute(path), Budget.parse(memory)
    figure = None if picture is None else new_figure(Path(picture))
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            source = open_source(location, budget, ReadOptions.parse(**options))
    except NotEnoughDataError:
        if figure is not None or is_sharded(location):
            raise
        return _facts(path, None) | _NO_EPISODES | {"episode_attributes": {}, "notes": []}
    notes = [str(each.message) for each in caught if each.category is UserWarning]
    with closing(source):
        facts = _facts(path, source)
        facts["notes"] = [note.removeprefix(f"{location}: ") for note in notes]
        # A buffer knows its episodes, unless an option has wrapped it and may mark them anew.
        if isinstance(source, BufferSource) and figure is None:
            with open(location, memory=budget.total) as buffer:
                stats = buffer.stats()
            stored = EpisodeAttributes(location).items(-1, sys.maxsize)
            facts["episode_attributes"] = newest_values(values for _, values in stored)
            return facts | {name: stats[name] for name in _NO_EPISODES}
        plan = MemoryPlan.within(working_bytes(budget), source.schema)
        with progress_bar("reading") as progress:
            episodes = EpisodeScan(source, plan, progress)
    if lost := episodes.without_successor:
        facts["notes"].append(f"{counted(lost, 'transition')} with no next observation")
    if figure is not None:
        title = f"{facts['format']}, {counted(facts['transitions'], 'transition')}"
        if location.name.isascii():  # Matplotlib's own font lacks Chinese, for one.
            title = f"{location.name}: {title}"
        draw(figure, episodes, title, facts["streams"])
        figure.savefig(picture, dpi=110)
    return facts | episodes.facts()


def describe(path: str) -> dict[str, Any]:
    """The facts that need no rows to be read."""
    try:
        with closing(open_source(absolute(path), Budget(None))) as source:
            return _facts(path, source)
    except NotEnoughDataError:
        return _facts(path, None)


def _facts(path: str, source: Source | None) -> dict[str, Any]:
    """A buffer or checkpoint with no schema yet is not a source."""
    location = absolute(path)
    record = CheckpointRecord.read(location) if is_checkpoint(location) else None
    if source is not None:
        kind, capacity, lengths = source.format, source.capacity, source.lengths
        alpha, leaves, packing = source.alpha, source.schema.leaves, source.packing
        values, names = dict(source.attributes), source.stored_names
        read_as = [f"{name} is {own}" for own, name in names.items() if name != own]
        read_as = read_as * (not source.format.startswith("mmbuf")) + list(source.inferences)
    else:
        empty = record.settings if record else Manifest.read(location)
        kind = (CheckpointSource if record else BufferSource).format
        capacity, lengths = empty.capacity, [0] * empty.streams
        alpha, leaves, packing = empty.alpha, [], empty.packing
        values = record.attributes if record else attributes.read(location)
        read_as = []
    shards = describe_shards(location) if is_sharded(location) else {}
    disk_bytes = system.disk_usage(location)
    return {
        "path": path,
        "format": kind,
        "generation": record.generation if record else None,
        "info": record.info if record else shards.get("info"),
        "attributes": values,
        "read_as": read_as,
        "transitions": sum(lengths),
        "capacity": capacity and shown_capacity(capacity),
        "alpha": alpha,
        **{name: value or None for name, value in packing._asdict().items()},
        "streams": len(lengths),
        "stream_lengths": lengths,
        "transition_bytes": sum(leaf.nbytes for leaf in leaves),
        "stored_transition_bytes": round(disk_bytes / sum(lengths), 1) if any(lengths) else None,
        "disk_bytes": disk_bytes,
        "fields": {
            leaf.path: {"dtype": dtypes.name(leaf.field.dtype), "shape": list(leaf.field.shape)}
            for leaf in leaves
        },
    }


def as_json(facts: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, which a return may be, so those become null."""
    return json.dumps(json.loads(json.dumps(facts), parse_constant=lambda _: None), indent=2)


def summary(facts: dict[str, Any]) -> str:
    return (
        f"{facts['path']}: {facts['format']}, {counted(facts['transitions'], 'transition')}, "
        f"{format_size(facts['disk_bytes'])} on disk"
    )


def render(facts: dict[str, Any]) -> str:
    lengths, row_bytes = facts["stream_lengths"], facts["transition_bytes"]
    lines = [summary(facts)]
    if facts["generation"] is not None:
        lines.append(f"saved     generation {facts['generation']:,}")
    if facts["info"] is not None:
        lines.append(f"info      {json.dumps(facts['info'])}")
    if (capacity := facts["capacity"]) is not None:
        lines.append(f"capacity  {capacity:{',' * (capacity != 'unlimited')}}")
    if facts["alpha"] is not None:
        lines.append(f"alpha     {facts['alpha']:g}")
    spread = f", of {min(lengths):,} to {counted(max(lengths), 'transition')}"
    lines.append(f"streams   {len(lengths):,}{spread if len(lengths) > 1 else ''}")
    varies = any(f["dtype"] == "str" or None in f["shape"] for f in facts["fields"].values())
    lines.append(
        f"as added  {format_size(row_bytes * facts['transitions'])}, "
        f"at {format_size(row_bytes)} for each transition{', and what varies in size' * varies}"
    )
    if stored := facts["stored_transition_bytes"]:
        lines.append(
            f"as stored {format_size(facts['disk_bytes'])}, "
            f"at {format_size(stored)} for each transition"
        )
    if isinstance(facts["compress"], str):
        lines.append(f"compress  {facts['compress']}")
    lines += _episode_lines(facts)
    lines.append("fields" if facts["fields"] else "fields    none yet")
    width = max(map(len, facts["fields"]), default=0)
    for path, field in facts["fields"].items():
        kind = f"{field['dtype']:8} {tuple(field['shape'])}"
        lines.append(f"  {path:{width}}  {kind}{_packing_words(facts, path)}")
    for key, title in _ATTRIBUTES.items():
        if facts[key]:
            lines += [title, *(f"  {name}: {_shown(value)}" for name, value in facts[key].items())]
    if facts["read_as"]:
        lines += ["read as", *(f"  {line}" for line in facts["read_as"])]
    if facts["notes"]:
        lines += ["in a conversion", *(f"  {note}" for note in facts["notes"])]
    return "\n".join(map(printable, lines))


def _episode_lines(facts: dict[str, Any]) -> list[str]:
    lengths, returns = facts["episode_length"], facts["episode_return"]
    if not lengths:
        return ["episodes  none complete"]
    spread = "of {min:,} to {}, mean {mean:,.1f}".format(counted(lengths["max"], "step"), **lengths)
    lines = [f"episodes  {facts['episodes']:,}, {spread}"]
    if returns:
        lines.append("returns   {min:,.6g} to {max:,.6g}, mean {mean:,.6g}".format(**returns))
    return lines


def _packing_words(facts: dict[str, Any], path: str) -> str:
    stack, code = ((facts[name] or {}).get(path) for name in ("frame_stack", "store_as"))
    words = ", {} frames along axis {}".format(*stack) if stack else ""
    if code:
        words += f", stored as {code[0]}"
    if code and len(code) > 1:
        words += " from {:g} to {:g}".format(*code[1:])
    if isinstance(facts["compress"], dict) and path in facts["compress"]:
        words += f", {facts['compress'][path]}"
    if path in (facts["mutable"] or ()):
        words += ", mutable"
    return words


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MOST_LETTERS else f"{text[:_MOST_LETTERS]}..."
