"""What a foreign format is given, and how it describes an archive in return."""

import re
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from ...containers import datasets, npy
from ...containers.columns import Column, Tree
from ...containers.pickles import Pickle
from ...containers.raw import in_file
from ...source import MemoryPlan


@dataclass
class Request:
    """The user's options, and what is to be told to the user in return."""

    path: Path
    plan: MemoryPlan  # for a reader that must look at the data to describe it
    rename: Mapping[str, str]
    max_episode_steps: int | None
    allow_external: bool
    renamed: set[str] = field(default_factory=set)  # the part of `rename` that a reader has done
    left_out: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)

    def leave_out(self, *names: str) -> None:
        self.left_out.update(dict.fromkeys(names))

    def note(self, text: str) -> None:
        self.notes[text] = None


@dataclass
class Run:
    """Consecutive rows of one stream, which end with an episode unless they `go_on`.

    Each column has `rows` rows. Without a `next_obs`, a row's successor is the following `obs`.
    That, and any other field whose `next_` twin is wanted, may then have one row more.
    """

    fields: Tree
    rows: int
    stream: int = 0
    ends: Column | None = None  # of episodes, beside those that the flags show
    skipped: Column | None = None  # rows that are not transitions, and lie between episodes
    keeps_finals: bool = False  # whether the observation after an episode's end is its last
    goes_on: bool = False  # in the stream's next run
    flags_timeouts: bool = False  # whether `terminated` is also set at the user's step limit
    is_wrapped: bool = False  # a ring, which may have lost the start of its first episode


Runs = Generator[Run, None, None]


class Archive(NamedTuple):
    """`runs` is called once to survey and once for each reading. It opens what it needs."""

    format: str
    runs: Callable[[], Runs]

    @classmethod
    def of(cls, format: str, runs: Iterable[Run]) -> "Archive":
        """For runs that hold no file open."""
        kept = list(runs)
        return cls(format, lambda: (run for run in kept))


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """In the order of their names, with 9 before 10. Hidden ones, such as macOS adds, are not."""

    def key(path: Path) -> list[int | str]:
        parts = re.split(r"([0-9]+)", path.name)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    paths = (path for path in folder.iterdir() if path.suffix.lower() in suffixes)
    return sorted((path for path in paths if path.name[0] != "." and path.is_file()), key=key)


class Probe:
    """Each property is None unless the path is a file of that kind."""

    def __init__(self, request: Request, resources: ExitStack) -> None:
        self._path, self._request, self._resources = request.path, request, resources
        self.head = head(self._path)

    @cached_property
    def hdf5(self) -> Any:
        if not (self.head and h5py.is_hdf5(self._path)):
            return None
        opening = datasets.opened(self._path, self._request.allow_external)
        return self._resources.enter_context(opening)

    @cached_property
    def npz(self) -> Tree | None:
        return npy.members(self._path) if self.head.startswith(b"PK") else None

    @cached_property
    def pickled(self) -> Any:
        is_pickle = self.head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
        return Pickle(in_file(self._path)).load() if is_pickle else None

    def has(self, *names: str) -> bool:
        """Whether it is an HDF5 file with all of these."""
        return self.hdf5 is not None and all(name in self.hdf5 for name in names)


def head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(8)
