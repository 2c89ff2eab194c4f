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
            alpha, leaves, packing = source.alpha, source.schema.leaves, source.packing
    except NotEnoughDataError:
        with open(location) as empty:
            kind, capacity, lengths = BufferSource.format, empty.capacity, [0] * empty.streams
            alpha, leaves, packing = empty.alpha, [], empty._handle.store.manifest.packing
    disk_bytes = system.disk_usage(location)
    return {
        "path": path,
        "format": kind,
        "transitions": sum(lengths),
        "capacity": capacity,
        "alpha": alpha,
        **{name: value or None for name, value in packing._asdict().items()},
        "streams": len(lengths),
        "stream_lengths": lengths,
        "transition_bytes": sum(leaf.nbytes for leaf in leaves),
        "stored_transition_bytes": round(disk_bytes / sum(lengths), 1) if any(lengths) else None,
        "disk_bytes": disk_bytes,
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
    if stored := facts["stored_transition_bytes"]:
        lines.append(
            f"as stored {format_size(facts['disk_bytes'])}, "
            f"at {format_size(stored)} for each transition"
        )
    if facts["compress"]:
        lines.append(f"compress  {facts['compress']}")
    lines.append("fields" if facts["fields"] else "fields    none yet")
    width = max(map(len, facts["fields"]), default=0)
    for path, field in facts["fields"].items():
        lines.append(
            f"  {path:{width}}  {field['dtype']:8} {tuple(field['shape'])}{_form(facts, path)}"
        )
    return "\n".join(lines)


def _form(facts: dict[str, Any], path: str) -> str:
    stack, code = ((facts[name] or {}).get(path) for name in ("frame_stack", "store_as"))
    words = ", {} frames along axis {}".format(*stack) if stack else ""
    if code:
        words += f", stored as {code[0]}" + (
            " from {:g} to {:g}".format(*code[1:]) if code[1:] else ""
        )
    return words
