"""`checkpoint.json`: what a checkpoint holds, and in which files."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....errors import damaged
from ....fields.schema import Schema
from ....fields.values import Int64s
from ....storage.format.documents import PARSE_ERRORS, Document
from ....storage.format.manifest import Manifest
from ....storage.kernels.tables import COUNTERS, SERIAL_MASK

NAME, DRAFT_NAME, LOCK_NAME = "checkpoint.json", "checkpoint.json.draft", "checkpoint.lock"
DATA_NAME = re.compile(r"(rows-\d+-\d+|priorities-\d+)\.h5")
TAILS = 3  # how many lengths of a stream's tail have a checksum
FORMAT = Document("mmbuf checkpoint", version=2, most_bytes=1 << 27, indent=None)


class Part(NamedTuple):
    """A file. One of rows is a compact export, which has the next `lengths` rows of each stream."""

    name: str
    token: str  # the random name inside it
    size: int
    lengths: list[int]


class CheckpointRecord(NamedTuple):
    """Each stream's rows from `oldest` up to `ends` are the last of those in `parts`."""

    settings: Manifest  # with the lineage of the buffer, and no layout
    schema: Schema | None
    generation: int
    inode: int  # of the buffer's state file, which tells the buffer from a copy of its folder
    oldest: Int64s
    ends: Int64s
    recovery_counts: Int64s
    tail_checksums: Int64s  # (streams, TIPS): of each stream's newest rows
    header: list[int]  # that of the state file
    parts: list[Part]
    priorities: Part | None  # for the live rows, in the order of `parts`
    info: Any
    attributes: dict[str, Any]  # those of the buffer

    @property
    def files(self) -> list[Part]:
        return [*self.parts, *([self.priorities] if self.priorities else [])]

    def parts_with_newest(self, counts: Int64s) -> list[Part]:
        """The parts that hold any of the last `counts` rows of each stream."""
        live = live_lengths(lengths_of(self.parts, len(self.ends)), counts)
        return [part for part, lengths in zip(self.parts, live, strict=True) if lengths.any()]

    def write(self, folder: Path) -> None:
        content = {
            **self.settings.describe(),
            "generation": self.generation,
            "info": self.info,
            "attributes": self.attributes,
            "schema": self.schema and self.schema.to_json(),
            "inode": self.inode,
            "oldest": self.oldest.tolist(),
            "ends": self.ends.tolist(),
            "eras": self.recovery_counts.tolist(),
            "tips": self.tail_checksums.tolist(),
            "header": self.header,
            "parts": [part._asdict() for part in self.parts],
            "priorities": self.priorities and self.priorities._asdict(),
        }
        FORMAT.write(folder / NAME, content)

    @classmethod
    def read(cls, folder: Path) -> "CheckpointRecord":
        content = FORMAT.read(folder / NAME)
        try:
            oldest, ends, recovery_counts = np.array(
                [content[name] for name in ("oldest", "ends", "eras")], np.int64
            )
            tail_checksums = np.array(content["tips"], np.int64).reshape(len(ends), TAILS)
            record = cls(
                Manifest.described(content, len(ends)),
                None if content["schema"] is None else Schema.from_json(content["schema"]),
                int(content["generation"]),
                int(content["inode"]),
                oldest,
                ends,
                recovery_counts,
                tail_checksums,
                np.array(content["header"], np.int64).reshape(-1).tolist(),
                [Part(**part) for part in content["parts"]],
                None if content["priorities"] is None else Part(**content["priorities"]),
                content["info"],
                dict(content.get("attributes", {})),
            )
            record._check()
            if record.schema is not None:
                record.settings.packing.encodings(record.schema)
        except (*PARSE_ERRORS, AttributeError) as error:
            raise damaged(folder / NAME, str(error)) from error
        return record

    def _check(self) -> None:
        held, lengths = self.ends - self.oldest, lengths_of(self.parts, len(self.ends))
        is_sound = (
            (self.oldest >= 0)
            & (self.ends <= SERIAL_MASK)
            & (self.recovery_counts >= 0)
            & (held >= 0)
        )
        is_sound &= (held <= lengths.sum(axis=0)) & (held <= self.settings.stream_rows)
        if not is_sound.all() or (lengths < 0).any() or len(self.header) != COUNTERS:
            raise ValueError("its counts do not add up")
        counts = [self.settings.capacity, *(part.size for part in self.files)]
        counts += [] if self.priorities is None else self.priorities.lengths
        if not all(type(count) is int for count in counts):
            raise TypeError("a count is not an integer")
        if not all(DATA_NAME.fullmatch(part.name) for part in self.files):
            raise ValueError("it names a file that is not a checkpoint's")
        if held.any() and (
            self.schema is None or bool(self.priorities) == (self.settings.alpha is None)
        ):
            raise ValueError("it lacks the schema or the priorities")


def is_checkpoint(path: Path) -> bool:
    return (path / NAME).is_file()


def lengths_of(parts: list[Part], streams: int) -> Int64s:
    return np.array([part.lengths for part in parts], np.int64).reshape(len(parts), streams)


def live_lengths(lengths: Int64s, held: Int64s) -> Int64s:
    """How many of each part's rows of each stream are among the stream's last `held`."""
    later = lengths.sum(axis=0) - np.cumsum(lengths, axis=0)
    live: Int64s = np.clip(held - later, 0, lengths)
    return live
