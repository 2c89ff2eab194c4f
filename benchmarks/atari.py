"""Real games, with frame_stack=4: disk, sample(32) from the page cache, and compact export"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ale_py
import cpprb
import gymnasium
import h5py
import numpy as np
import torch
from stable_baselines3.common import buffers as sb3
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

import mmbuf

from .measure import alternate, report, require_disk, settle, verdict
from .workloads import cpprb_fields

GAMES = ("Pong", "Breakout", "Seaquest", "MsPacman")
_DISK_TARGETS = {None: 8000, "lz4": 2000, "zstd": None}


def episodes(game: str, rows: int) -> Iterator[dict[str, Any]]:
    """Whole episodes under a random policy, with the usual preprocessing: `rows` steps or more."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"{game}NoFrameskip-v4"))
    env.action_space.seed(0)
    while rows > 0:
        frames, steps = [env.reset(seed=rows)[0]] * 4, []
        while not (steps and any(steps[-1][2:])):
            action = env.action_space.sample()
            frame, reward, terminated, truncated, _ = env.step(action)
            frames.append(frame)
            steps.append((action, np.float32(reward), terminated, truncated))
        stacks = np.array(frames)[np.arange(len(steps) + 1)[:, np.newaxis] + np.arange(4)]
        columns = map(np.array, zip(*steps, strict=True))
        named = zip(("action", "reward", "terminated", "truncated"), columns, strict=True)
        yield {"obs": stacks[:-1], "next_obs": stacks[1:], **dict(named)}
        rows -= len(steps)


def run(folder: Path, scale: float) -> None:
    rows = int(20_000 * scale)
    require_disk(folder, rows * 80_000)
    for game in GAMES:
        print(game, flush=True)
        (folder / game).mkdir()
        _run_game(folder / game, list(episodes(game, rows * 3 // 2)), rows)
        shutil.rmtree(folder / game)


def _run_game(folder: Path, played: list[dict[str, Any]], rows: int) -> None:
    ours = {}
    for codec, target in _DISK_TARGETS.items():
        buffer = mmbuf.ReplayBuffer(folder / str(codec), rows, frame_stack=4, compress=codec)
        ours[codec], sizes = buffer, []
        for episode in played:
            buffer.extend(episode)
            stats = buffer.stats()
            sizes += [stats["disk_bytes"] / rows] * (stats["evicted"] > 0)
        np.testing.assert_array_equal(buffer.read(-99)["obs"], played[-1]["obs"][-99:])
        goal = f"; target {target:,} {verdict(max(sizes) <= target)}" if target else ""
        print(f"  compress={codec}: at most {max(sizes):,.0f} bytes a transition, wrapped{goal}")
    _sample(folder, ours, played, rows)
    _export(folder, ours[None])
    for buffer in ours.values():
        buffer.close()


def _sample(folder: Path, ours: dict[Any, Any], played: list[dict[str, Any]], rows: int) -> None:
    fast = cpprb.ReplayBuffer(rows, cpprb_fields(played[0]))
    space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    usual = sb3.ReplayBuffer(rows, space, gymnasium.spaces.Discrete(18), "cpu")
    mapped = TensorDictReplayBuffer(storage=LazyMemmapStorage(rows, scratch_dir=folder / "torchrl"))
    for episode in played:
        fast.add(**episode)
        tensors = {name: torch.from_numpy(array) for name, array in episode.items()}
        mapped.extend(TensorDict(tensors, [len(episode["obs"])]))
        for step in zip(*(episode[name] for name in list(episode)[:5]), strict=True):
            usual.add(*step, [{}])
    settle(folder)
    plain = {
        "mmbuf": lambda: ours[None].sample(32),
        "cpprb": lambda: fast.sample(32),
        "Stable-Baselines3": lambda: usual.sample(32),
    }
    compressed = {
        "mmbuf": lambda: ours["lz4"].sample(32),
        "mmbuf, zstd": lambda: ours["zstd"].sample(32),
        "TorchRL memmap": lambda: mapped.sample(32),
    }
    for title, calls in (("uncompressed", plain), ("lz4", compressed)):
        print(f"  sample(32), {title}")
        alternate(calls, 1, 1000)
        report(alternate(calls, 11, 100), "µs", dict.fromkeys(calls, 1))


def _export(folder: Path, buffer: mmbuf.ReplayBuffer) -> None:
    ours, theirs = folder / "mmbuf.h5", folder / "h5py.h5"
    mmbuf.export_hdf5(buffer, ours, layout="compact")
    with h5py.File(ours) as file:
        frames, newest = file["frames/obs"][:], file["index/next_obs"][-1]
    np.testing.assert_array_equal(frames[newest : newest + 4], buffer.read(-1)["next_obs"][0])

    def write_with_h5py() -> None:
        with h5py.File(theirs, "w") as file:
            file.create_dataset("frames", data=frames, compression="gzip")
        with theirs.open("rb") as written:
            os.fsync(written)

    calls = {
        "mmbuf": lambda: mmbuf.export_hdf5(buffer, ours, layout="compact"),
        "h5py gzip": write_with_h5py,
    }
    print("  compact export")
    report(alternate(calls, 5), "ms", {"h5py gzip": 5})
    ratio = ours.stat().st_size / theirs.stat().st_size
    print(f"  the file is {ratio:.2f}x the size of h5py's; target 1.6x {verdict(ratio <= 1.6)}")
