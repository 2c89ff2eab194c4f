"""A true rollout to put in archives, and reading archives back to compare with it."""

import gzip
import warnings
from contextlib import closing

import h5py
import numpy as np

from mmbuf.archives.detect import open_source
from mmbuf.archives.selection import ReadOptions
from mmbuf.archives.source import MemoryPlan
from mmbuf.fields import images, trees
from mmbuf.storage.budget import Budget

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def rollout(lengths=(4, 1, 7, 3), start=0, width=3):
    """Episodes that terminate and time out in turn. No observation is zero, or comes twice."""
    episode = np.repeat(np.arange(len(lengths)), lengths)
    numbers = start + np.arange(len(episode))
    is_last = np.append(episode[1:] != episode[:-1], True)
    obs = (2 * start + 1 + numbers - start + episode)[:, None] + np.arange(width) / width
    return {
        "obs": obs.astype(np.float32),
        "action": numbers,
        "reward": (numbers / 2).astype(np.float32),
        "next_obs": (obs + 1).astype(np.float32),
        "terminated": is_last & (episode % 2 == 0),
        "truncated": is_last & (episode % 2 == 1),
    }


def cut(rows, start, stop=None):
    return trees.transform(rows, lambda _, array: array[start:stop])


def join(parts):
    leaves = [dict(trees.walk(part)) for part in parts]
    return trees.transform(
        parts[0], lambda keys, one: np.concatenate([own[keys] for own in leaves], dtype=one.dtype)
    )


def ends(rows):
    return rows["terminated"] | rows["truncated"]


def episodes(rows):
    stops = (np.flatnonzero(ends(rows)) + 1).tolist()
    return [cut(rows, start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


def with_final(episode):
    """An episode's N + 1 observations."""
    return join([episode["obs"], cut(episode["next_obs"], -1)])


def marked(rows, lost=None):
    """The rows as a reader gives them, if those in `lost` have lost their successors."""
    lost = np.zeros(len(rows["action"]), bool) if lost is None else lost
    own = dict(trees.walk(rows["obs"]))
    following = trees.transform(
        rows["next_obs"],
        lambda keys, array: np.where(lost, own[keys].T, array.T).T.astype(array.dtype),
    )
    first = np.append(True, ends(rows)[:-1])
    return rows | {"next_obs": following, "_first": first, "_has_next": ~lost}


def without_finals(rows):
    lost = ends(rows)
    lost[-1] = True
    return marked(rows, lost)


def wrapped(rows, is_wrapped=True):
    """A ring that has wrapped cannot say that its oldest row starts an episode."""
    return rows | {"_first": np.append(not is_wrapped, rows["_first"][1:])}


def without(rows, *names):
    return {name: node for name, node in rows.items() if name not in names}


def write_hdf5(path, tree, attributes=None, **options):
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes or {})
        for keys, array in trees.walk(tree):
            own = options if getattr(array, "ndim", 0) and array.size else {}
            file.create_dataset(trees.path_of(keys), data=array, **own)
    return path


class _Cramped(MemoryPlan):
    """Batches so short that small archives cross many of their edges."""

    def batch_rows(self, schema, encodings=()):
        return 5


def _with_pixels(encoding, rows):
    leaf = encoding.leaf
    return images.decode(rows, leaf.shape, leaf.dtype) if encoding.codec in images.CODECS else rows


def _as_text(_, rows):
    return rows.astype(str) if rows.dtype.hasobject and isinstance(rows[0], str) else rows


class Read:
    """An archive's format, its streams, and the warnings that it gave."""

    def __init__(self, path, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            source = open_source(path, Budget(None), ReadOptions.parse(**options))
        self.format, self.notes = source.format, "\n".join(str(each.message) for each in caught)
        self.inferences = "\n".join(source.inferences)
        parts = [[] for _ in source.lengths]
        with closing(source):
            for batch in source.batches(_Cramped(26_000_000, path.parent)):
                assert not any(parts[batch.stream + 1 :])
                arrays = map(_with_pixels, source.packing.encodings(source.schema), batch.arrays)
                rows = trees.fill(source.schema.template, list(arrays))
                parts[batch.stream].append(
                    rows | {"_first": batch.first, "_has_next": batch.has_next}
                )
        assert [sum(len(rows["_first"]) for rows in own) for own in parts] == source.lengths
        self.streams = [trees.transform(join(own), _as_text) if own else None for own in parts]

    @property
    def rows(self):
        [rows] = self.streams
        return rows


def save_dopamine(folder, suffix, rows, **others):
    names = {"observation": "obs", "action": "action", "reward": "reward", "terminal": "terminated"}
    stores = {f"$store$_{name}": rows[field] for name, field in names.items()}
    for name, array in (stores | others).items():
        with gzip.open(folder / f"{name}_ckpt.{suffix}.gz", "wb", 0) as file:
            np.save(file, array)
