"""`mmbuf info`."""

from contextlib import closing
from typing import Any

from .. import dtypes
from ..archives.detect import open_source
from ..archives.folders import BufferSource
from ..arguments import format_size
from ..buffer import open
from ..errors import NotEnoughDataError
from ..handle import absolute
from ..storage import system
from ..storage.budget import Budget


def describe(path: str, allow_external: bool = False) -> dict[str, Any]:
    """What `--json` prints."""
    location = absolute(path)
    try:
        with closing(open_source(location, Budget(None), allow_external=allow_external)) as source:
            kind, capacity, lengths = source.format, source.capacity, source.lengths
            alpha, leaves = source.alpha, source.schema.leaves
    except NotEnoughDataError:
        with open(location) as empty:
            kind, capacity, lengths = BufferSource.format, empty.capacity, [0] * empty.streams
            alpha, leaves = empty.alpha, []
    return {
        "path": path,
        "format": kind,
        "transitions": sum(lengths),
        "capacity": capacity,
        "alpha": alpha,
        "streams": len(lengths),
        "stream_lengths": lengths,
        "transition_bytes": sum(leaf.nbytes for leaf in leaves),
        "disk_bytes": system.disk_usage(location),
        "fields": {
            leaf.path: {"dtype": dtypes.name(leaf.dtype), "shape": list(leaf.shape)}
            for leaf in leaves
        },
    }


def summary(facts: dict[str, Any]) -> str:
    return (
        f"{facts['path']}: {facts['format']}, {facts['transitions']:,} transitions, "
        f"{format_size(facts['disk_bytes'])} on disk"
    )


def render(facts: dict[str, Any]) -> str:
    lengths, row_bytes = facts["stream_lengths"], facts["transition_bytes"]
    spread = f", of {min(lengths):,} to {max(lengths):,} transitions" if len(lengths) > 1 else ""
    lines = [summary(facts)]
    if facts["capacity"] is not None:
        lines.append(f"capacity  {facts['capacity']:,}")
    if facts["alpha"] is not None:
        lines.append(f"alpha     {facts['alpha']:g}")
    lines.append(f"streams   {facts['streams']:,}{spread}")
    lines.append(
        f"as added  {format_size(row_bytes * facts['transitions'])}, "
        f"at {format_size(row_bytes)} for each transition"
    )
    lines.append("fields" if facts["fields"] else "fields    none yet")
    width = max(map(len, facts["fields"]), default=0)
    for path, field in facts["fields"].items():
        lines.append(f"  {path:{width}}  {field['dtype']:8} {tuple(field['shape'])}")
    return "\n".join(lines)
