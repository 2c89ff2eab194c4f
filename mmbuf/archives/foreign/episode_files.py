"""A folder with a file for each episode, in any container, with its subfolders. Or one of ALOHA's.

Numbered files of one suffix are a *series*. If one of a series has steps then all are read, so
that a damaged episode is an error. Other files are strays, such as a README or statistics.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import FormatError
from ...fields import trees
from ...fields.schema import MAX_DEPTH
from ..containers.listing import natural
from ..streams import agreed
from . import dreamer, episode_groups, episodes, seams, vd4rl
from .common import naming, tuples
from .common.reading import Archive, Reading, Trajectories

MOST_FILES = 100_000

Formats = Sequence[Callable[[Reading], Archive | None]]

_LISTED = 10
_NO_DATA = (".md", ".txt", ".yaml", ".yml", ".json", ".toml", ".py", ".log", "")


class _Series(NamedTuple):
    suffix: str
    is_named_as_episodes: bool
    lone_name: str  # of a file that has no number

    @classmethod
    def of(cls, name: str) -> "_Series":
        stem, suffix = Path(name).stem, Path(name).suffix.lower()
        lone_name = "" if episodes.is_numbered(stem) else name
        return cls(suffix, episodes.is_named_as_one(stem), lone_name)

    @property
    def rank(self) -> tuple[bool, bool]:
        """How likely its names make it one of episodes."""
        return not self.lone_name, self.is_named_as_episodes


class _Sample(NamedTuple):
    """What the first file of a series that has steps is like."""

    format: str
    outline: frozenset[Any]


def read(reading: Reading, libraries: Formats) -> Archive | None:
    """`libraries` are the formats whose files are whole archives, and so no episodes."""
    if not reading.path.is_dir():
        is_aloha = reading.has("action", "observations/qpos")
        return Archive("ALOHA", lambda: _episodes([""], (), reading)) if is_aloha else None
    if _is_container(reading.path, reading):
        return None
    found = _files(reading.path, "", {reading.path.resolve()}, reading)
    if len(names := list(itertools.islice(found, MOST_FILES + 1))) > MOST_FILES:
        raise FormatError(f"{reading.path} has more than {MOST_FILES:,} files; convert it in parts")
    if (archive := dreamer.read_files(names, reading)) is not None:
        return archive
    if not (samples := _samples(names, libraries, reading)):
        return None
    chosen = [name for name in names if _Series.of(name) in samples]
    _require_episodes(chosen, reading)
    _note_strays([name for name in names if _Series.of(name) not in samples], reading)
    formats = ", ".join(sorted({sample.format for sample in samples.values()}))
    if formats == vd4rl.FORMAT:
        return vd4rl.archive(chosen, reading)
    reading.infer("the files are read in the order of their names")
    format = formats if formats == "ALOHA" else f"folder of episodes ({formats})"
    return Archive(format, lambda: seams.joined(_episodes(chosen, libraries, reading), reading))


def _files(folder: Path, prefix: str, seen: set[Path], reading: Reading) -> Iterator[str]:
    """A folder's own, and then those of each subfolder. A store, such as Zarr's, is one file."""
    if prefix.count("/") > MAX_DEPTH:
        raise FormatError(f"{folder} lies more than {MAX_DEPTH} folders deep")
    names = (entry.name for entry in folder.iterdir() if not entry.name.startswith((".", "__")))
    subfolders = []
    for name in sorted(names, key=natural):
        if (folder / name).is_dir() and not _is_container(folder / name, reading):
            subfolders.append(folder / name)
        else:
            yield prefix + name
    for subfolder in subfolders:
        if subfolder.resolve() not in seen:  # A link may lead back.
            seen.add(subfolder.resolve())
            yield from _files(subfolder, f"{prefix}{subfolder.name}/", seen, reading)


def _is_container(folder: Path, reading: Reading) -> bool:
    """An `.npy` may be one field of its folder, but also a stray, or a whole episode."""
    if arrays := [path.stem for path in folder.glob("*.npy")]:
        return "action" in naming.roles_among(arrays, reading)
    with reading.trial(folder) as trial:
        return trial.listing is not None


def _samples(names: list[str], libraries: Formats, reading: Reading) -> dict[_Series, _Sample]:
    """Of each series of episodes. It raises if the likeliest to be one cannot be read."""
    samples: dict[_Series, _Sample] = {}
    faults: dict[_Series, tuple[bool, FormatError]] = {}  # and whether the file has steps
    for name in names:
        if (series := _Series.of(name)) in samples:
            continue
        has_steps = False
        try:
            with reading.trial(reading.path / name) as file:
                has_steps = _has_steps(file)
                if (archive := _archive(file, libraries)) is not None:
                    listing = None if archive.format in episode_groups.FORMATS else file.listing
                    outline = episodes.outline(listing.arrays if listing else {})
                    samples[series] = _Sample(archive.format, outline)
        except FormatError as fault:
            is_field = series.suffix == ".npy" and not series.is_named_as_episodes
            if not (is_field or series.suffix in _NO_DATA):
                faults.setdefault(series, (has_steps, fault))
    best = max((series.rank for series in samples), default=None)
    unread = (series for series in faults if series not in samples)
    for series in sorted(unread, key=lambda series: series.rank, reverse=True):
        has_steps, error = faults[series]
        if best is None or series.rank[0] > best[0] or (has_steps and series.rank >= best):
            raise error
    # Statistics may have the names of observations and actions too.
    known = {sample.outline for series, sample in samples.items() if series.rank == best}
    return {series: sample for series, sample in samples.items() if sample.outline in known}


def _has_steps(file: Reading) -> bool:
    """Whether anything in it, at any depth, is named as the observations or the actions."""
    names: set[str] = set()
    if file.hdf5 is not None:
        file.hdf5.visit(lambda path: names.add(path.rpartition("/")[2]))
    elif file.listing is not None:
        if tuples.are_members(file.listing.arrays):
            return True
        names = {str(key) for keys, _ in trees.walk(file.listing.arrays) for key in keys}
    return episodes.has_steps(names, file)


def _require_episodes(names: list[str], reading: Reading) -> None:
    [(stem, count)] = Counter(name.rpartition(".")[0] or name for name in names).most_common(1)
    if count > 1:
        raise FormatError(
            f"{reading.path} has {stem} in {count} kinds of file; give those of one kind as a list "
            "of sources"
        )
    agents = [name for name in names if episodes.is_named_as_agent(Path(name).stem)]
    if len(agents) > 1 and reading.options.axes is None:
        raise FormatError(
            f"{reading.path} has {naming.listed(agents, 4)}, which may be agents, and not a file "
            "for each episode. Give one of them; or, to read one after another, give --axes steps"
        )


def _note_strays(names: list[str], reading: Reading) -> None:
    """A README or a configuration goes without saying."""
    names = [n for n in names if not (_Series.of(n).lone_name and _Series.of(n).suffix in _NO_DATA)]
    if names:
        reading.note(f"left out, as no episodes: {naming.listed(names, _LISTED)}")


def _archive(file: Reading, libraries: Formats) -> Archive | None:
    """Of one file. None if it is in no container."""
    if not episodes.is_named_as_one(file.path.stem):
        other = next(filter(None, (read(file) for read in libraries)), None)
        if other is not None or file.has("mmbuf"):
            raise FormatError(
                f"{file.path} is a whole archive of {other.format if other else 'mmbuf'}, and no "
                "episode; give that file, or several as a list of sources"
            )
    archive = vd4rl.read(file) or episode_groups.read(file)
    if archive is not None or (listing := file.listing) is None:
        return archive
    file.attributes |= listing.attributes
    format = "ALOHA" if episodes.is_aloha(listing.arrays) else listing.kind
    return Archive.of(format, episodes.trajectories(listing.arrays, file))


def _episodes(names: list[str], libraries: Formats, reading: Reading) -> Trajectories:
    attributes: dict[str, Any] | None = None
    read: set[str] = set()
    faults: dict[str, FormatError] = {}
    for name in names:
        pattern = re.sub(r"\d+", "0", name)  # Only ep0_stats.npz may be a stray beside ep1.npz.
        with reading.part(reading.path / name) as file:
            try:
                archive = _archive(file, libraries)
            except FormatError as fault:
                if file.listing is None or _has_steps(file):
                    raise
                faults.setdefault(pattern, fault)
                reading.leave_out(name)
                continue
            if archive is None:
                raise FormatError(f"{file.path} is of no known format, unlike the other episodes")
            read.add(pattern)
            attributes = (
                file.attributes if attributes is None else agreed(attributes, file.attributes)
            )
            for trajectory in archive.trajectories():
                # Of a file of groups, the data set's own need not be said of each episode.
                shared = reading.attributes if trajectory.name else {}
                own = {key: value for key, value in file.attributes.items() if key not in shared}
                path = f"{name}/{trajectory.name}".strip("/")
                yield replace(trajectory, name=path, attributes=own | trajectory.attributes)
    if unread := sorted(read & faults.keys()):
        raise faults[unread[0]]
    reading.attributes |= attributes or {}
