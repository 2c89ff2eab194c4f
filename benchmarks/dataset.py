"""Each sample of a shuffled DataLoader, cached, against h5py data sets as robomimic and ACT have

Both sides have two persistent workers and the default collate_fn, and give the same arrays.
Neither normalizes or augments. "By batches" has a BatchSampler in the place of the collate_fn,
and "alone" has no worker either. "Reading nothing" is what the DataLoader itself costs.
"""

import shutil
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import mmbuf
from mmbuf.fields import trees

from .cameras import frame
from .measure import alternate, report, settle

WORKERS, EPISODE_ROWS = 2, 100
STATES = {"eef_pos": 3, "eef_quat": 4, "gripper_qpos": 2, "object": 14}
PAST, ACTIONS = 1, 16  # as Diffusion Policy has on robomimic's tasks
ACT_CAMERAS, ACT_CHUNK, ALOHA_QUALITY = ("high", "left_wrist", "right_wrist"), 100, 50

Item = dict[str, Any]


def window(rows: Any, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """One slice of an episode's rows, padded with its edges, and its mask."""
    first, steps = max(start, 0), np.arange(start, stop)
    within, found = steps.clip(0, EPISODE_ROWS - 1), rows[first : min(stop, EPISODE_ROWS)]
    return found if len(found) == len(steps) else found[within - first], within == steps


class RobomimicData:
    """One file, which each worker keeps open. `cached` paths are read into RAM at the start."""

    def __init__(self, path: Path, cached: tuple[str, ...] = ()) -> None:
        self.path, self.file = path, None
        with h5py.File(path) as file:
            self.episodes, self.names = len(file["data"]), list(file["data/demo_0/obs"])
            paths = (f"data/demo_{n}/{key}" for n in range(self.episodes) for key in cached)
            self.cache = {path: file[path][()] for path in paths}

    def __len__(self) -> int:
        return self.episodes * EPISODE_ROWS

    def __getitem__(self, index: int) -> Item:
        episode, step = divmod(index, EPISODE_ROWS)
        obs = {}
        for name in self.names:
            obs[name], has_obs = window(self.rows(episode, f"obs/{name}"), step - PAST, step + 1)
        action, has_action = window(self.rows(episode, "actions"), step, step + ACTIONS)
        return {"obs": obs, "action": action, "_mask": {"obs": has_obs, "action": has_action}}

    def rows(self, episode: int, key: str) -> Any:
        if (path := f"data/demo_{episode}/{key}") in self.cache:
            return self.cache[path]
        if self.file is None:
            self.file = h5py.File(self.path, swmr=True, libver="latest")
        return self.file[path]


class ActData:
    """A file for each episode, which is opened for each item."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths) * EPISODE_ROWS

    def __getitem__(self, index: int) -> Item:
        episode, step = divmod(index, EPISODE_ROWS)
        with h5py.File(self.paths[episode]) as file:
            obs = {name: file[f"observations/images/{name}"][step] for name in ACT_CAMERAS}
            if file.attrs["compress"]:
                obs = {name: cv2.imdecode(each, cv2.IMREAD_COLOR) for name, each in obs.items()}
            obs["qpos"] = file["observations/qpos"][step]
            action, has_action = window(file["action"], step, step + ACT_CHUNK)
        return {"obs": obs, "action": action, "_mask": {"action": has_action}}


def robomimic(episodes: int, cameras: tuple[str, ...], folder: Path) -> dict[str, Any]:
    random, path = np.random.default_rng(0), folder / "demos.hdf5"
    with h5py.File(path, "w") as file:
        for number in range(episodes):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = random.random((EPISODE_ROWS, 7))
            for name, size in STATES.items():
                demo[f"obs/{name}"] = random.random((EPISODE_ROWS, size))
            for name in cameras:
                demo[f"obs/{name}"] = random.integers(
                    256, size=(EPISODE_ROWS, 84, 84, 3), dtype="u1"
                )
    mmbuf.convert(path, folder / "replay")
    offsets = {"obs": range(-PAST, 1), "action": range(ACTIONS)}
    return {
        "mmbuf": mmbuf.Dataset(folder / "replay", offsets=offsets, fields=[]),
        "h5py": RobomimicData(path),
        "h5py, with states in RAM": RobomimicData(path, ("actions", *(f"obs/{n}" for n in STATES))),
    }


def act(episodes: int, is_jpeg: bool, folder: Path) -> dict[str, Any]:
    random = np.random.default_rng(0)
    frames = np.stack([frame(number, random) for number in range(EPISODE_ROWS)])
    if is_jpeg:  # ALOHA pads each file with zeros.
        quality = [cv2.IMWRITE_JPEG_QUALITY, ALOHA_QUALITY]
        files = [cv2.imencode(".jpg", each, quality)[1] for each in frames]
        frames = np.stack([np.pad(each, (0, max(map(len, files)) - len(each))) for each in files])
    paths = [folder / f"episode_{number}.hdf5" for number in range(episodes)]
    for path in paths:
        with h5py.File(path, "w") as file:
            file.attrs["compress"] = is_jpeg
            file["action"], file["observations/qpos"] = random.random((2, EPISODE_ROWS, 14), "f4")
            for name in ACT_CAMERAS:
                own, chunks = random.permutation(frames), (1, *frames.shape[1:])
                file.create_dataset(f"observations/images/{name}", data=own, chunks=chunks)
    mmbuf.convert(paths, folder / "replay")
    data = mmbuf.Dataset(folder / "replay", offsets={"action": range(ACT_CHUNK)}, fields=["obs"])
    return {"mmbuf": data, "h5py": ActData(paths)}


def contents(item: Item) -> dict[Any, bytes]:
    """By the last key, since an import may nest the cameras in its own way."""
    return {(keys[0], keys[-1]): a.tobytes() for keys, a in trees.walk(item) if keys != ("_id",)}


def compare(sources: dict[str, Any], batch_size: int, batches: int, target: float) -> None:
    data = sources["mmbuf"]
    for index in (0, EPISODE_ROWS // 2, len(data) - 1):
        if any(contents(each[index]) != contents(data[index]) for each in sources.values()):
            raise SystemExit("the data sets disagree")
    sources = sources | {"reading nothing": [sources["h5py"][0]] * len(data)}
    for each in sources.values():
        if isinstance(each, RobomimicData):  # A worker must open a file of its own.
            each.file = None

    loader = partial(DataLoader, num_workers=WORKERS, persistent_workers=True)
    order = RandomSampler(data, num_samples=batch_size * batches)
    by_batches = BatchSampler(order, batch_size, drop_last=True)
    loaders = {name: loader(each, batch_size, sampler=order) for name, each in sources.items()}
    loaders["mmbuf, by batches"] = loader(data, None, sampler=by_batches)
    loaders["mmbuf, by batches, alone"] = DataLoader(data, None, sampler=by_batches)
    calls = {name: partial(deque, each, maxlen=0) for name, each in loaders.items()}
    alternate(calls, 1)
    seconds = {
        name: [each / len(order) for each in times] for name, times in alternate(calls, 5).items()
    }
    report(seconds, "µs", {"h5py": target})


def run(folder: Path, scale: float) -> None:
    cv2.setNumThreads(0)
    many, few = max(2, int(200 * scale)), max(2, int(6 * scale))
    cases = {  # with the size of a batch, and the target
        "robomimic, states only": (partial(robomimic, many, ()), 256, 5),
        "robomimic, two raw 84 x 84 cameras": (partial(robomimic, many, ("front", "wrist")), 64, 2),
        "ACT, three raw 480 x 640 cameras": (partial(act, few, False), 8, 2),
        "ACT, three JPEG 480 x 640 cameras": (partial(act, few, True), 8, 2),
    }
    for title, (make, batch_size, target) in cases.items():
        print(f" {title} on both sides, in batches of {batch_size}", flush=True)
        (own := folder / "case").mkdir()
        sources = make(own)
        settle(own)
        compare(sources, batch_size, max(2, int(30 * scale)), target)
        sources["mmbuf"].close()
        shutil.rmtree(own)
