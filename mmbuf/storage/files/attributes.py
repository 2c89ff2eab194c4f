"""`attributes.json`: the JSON values that the user keeps with a buffer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...arguments import checked_json, format_size
from ...errors import ArgumentError
from ..format.documents import Document, parsing

NAME = "attributes.json"
FORMAT = Document("mmbuf attributes", version=1, most_bytes=1 << 22, indent=None)


def checked(values: Any) -> dict[str, Any]:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise ArgumentError("attributes must be a dict whose keys are text")
    return dict(checked_json("attributes", dict(values)))


def read(folder: Path) -> dict[str, Any]:
    try:
        content = FORMAT.read(folder / NAME)
    except FileNotFoundError:
        return {}
    with parsing(folder / NAME):
        return dict(content["values"])


def update(folder: Path, values: dict[str, Any]) -> None:
    """In one durable step. Hold `GATE`."""
    members = {"values": read(folder) | values}
    if (size := len(FORMAT.dumps(members))) >= FORMAT.most_bytes:
        raise ArgumentError(
            f"attributes may take {format_size(FORMAT.most_bytes)} as JSON, not "
            f"{format_size(size)}; keep larger values in a file of their own"
        )
    FORMAT.write(folder / NAME, members)
