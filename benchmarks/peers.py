"""mmbuf and its peers behind the same few calls, each with its best ordinary settings.

The peers keep whole observations and next observations, which is their fastest way. Each imports
its library only when it is made, in a process of its own.
"""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mmbuf.cli.workloads import Rollout
from mmbuf.fields import trees

from .workloads import cpprb_fields, nested

Call = Callable[[], object]


def flat(tree: dict[str, Any]) -> dict[str, Any]:
    return {trees.path_of(keys): array for keys, array in trees.walk(tree)}


class Contender:
    """It is made full."""

    is_on_disk = False

    def adder(self, place: int) -> Call:
        """A call that adds this row of the rollout, which is already in the form that it takes."""
        raise NotImplementedError

    def sample(self, n: int) -> Any:
        raise NotImplementedError

    def plain(self, batch: Any) -> dict[str, Any]:
        """A batch under the rollout's names."""
        return batch


class Mmbuf(Contender):
    is_on_disk = True

    def __init__(self, folder: Path, rollout: Rollout, rows: int, **options: Any) -> None:
        import mmbuf

        self.rollout, self.buffer = rollout, mmbuf.ReplayBuffer(folder / "replay", rows, **options)
        for stream in range(self.buffer.streams):
            for piece in rollout.batches(rows // self.buffer.streams):
                self.buffer.extend(piece, stream=stream)
        self.buffer.flush()
        self.sample = self.buffer.sample

    def adder(self, place: int) -> Call:
        return partial(self.buffer.add, **self.rollout.at(place))


class Cpprb(Contender):
    def __init__(self, folder: Path, rollout: Rollout, rows: int) -> None:
        import cpprb

        self.rollout, self.buffer = (
            rollout,
            cpprb.ReplayBuffer(rows, cpprb_fields(flat(rollout.steps))),
        )
        for piece in rollout.batches(rows):
            self.buffer.add(**flat(piece))
        self.sample, self.plain = self.buffer.sample, nested

    def adder(self, place: int) -> Call:
        return partial(self.buffer.add, **flat(self.rollout.at(place)))


class StableBaselines3(Contender):
    def __init__(self, folder: Path, rollout: Rollout, rows: int) -> None:
        from gymnasium import spaces
        from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

        def box(_: Any, array: Any) -> Any:
            return spaces.Box(0, 1, array.shape[1:], array.dtype)

        obs, action = trees.transform(rollout.steps["obs"], box), rollout.steps["action"]
        action = spaces.Discrete(18) if action.ndim == 1 else box((), action)
        self.rollout = rollout
        if isinstance(obs, dict):
            self.buffer = DictReplayBuffer(rows, spaces.Dict(obs), action, "cpu")
        else:
            self.buffer = ReplayBuffer(rows, obs, action, "cpu")
        calls = [self.adder(place) for place in range(min(rollout.rows, 1000))]
        for call in itertools.islice(itertools.cycle(calls), rows):
            call()
        self.sample = self.buffer.sample

    def adder(self, place: int) -> Call:
        step = self.rollout.at(slice(place, place + 1))
        values = (step[name] for name in ("obs", "next_obs", "action", "reward", "terminated"))
        return partial(self.buffer.add, *values, [{}])

    def plain(self, batch: Any) -> dict[str, Any]:
        return dict(zip(("obs", "action", "next_obs", "terminated", "reward"), batch, strict=False))


class Tianshou(Contender):
    NAMES = (("action", "act"), ("reward", "rew"), ("next_obs", "obs_next"))

    def __init__(self, folder: Path, rollout: Rollout, rows: int) -> None:
        from tianshou.data import ReplayBuffer

        self.rollout = rollout
        whole = self._batch(rollout.at(np.arange(rows) % rollout.rows))
        whole.done = whole.terminated | whole.truncated
        self.buffer = ReplayBuffer.from_data(**dict(whole.items()))
        self.sample = self.buffer.sample

    def adder(self, place: int) -> Call:
        return partial(self.buffer.add, self._batch(self.rollout.at(place)))

    def plain(self, batch: Any) -> dict[str, Any]:
        def as_dict(value: Any) -> Any:
            return value if isinstance(value, np.ndarray) else dict(value.items())

        return {ours: as_dict(batch[0][own]) for ours, own in (*self.NAMES, ("obs", "obs"))}

    def _batch(self, steps: dict[str, Any]) -> Any:
        from tianshou.data import Batch

        return Batch({dict(self.NAMES).get(name, name): value for name, value in steps.items()})


class TorchRL(Contender):
    is_on_disk = True

    def __init__(self, folder: Path, rollout: Rollout, rows: int) -> None:
        from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

        storage = LazyMemmapStorage(rows, scratch_dir=folder / "replay")
        self.rollout, self.buffer = rollout, TensorDictReplayBuffer(storage=storage)
        for piece in rollout.batches(rows):
            self.buffer.extend(self._tensors(piece))
        self.sample = self.buffer.sample

    def adder(self, place: int) -> Call:
        return partial(self.buffer.add, self._tensors(self.rollout.at(slice(place, place + 1)))[0])

    def plain(self, batch: Any) -> dict[str, Any]:
        return batch.to_dict()

    def _tensors(self, steps: dict[str, Any]) -> Any:
        from tensordict import TensorDict

        return TensorDict(steps, [len(steps["reward"])])


class Memmap(Contender):
    """A plain `np.memmap` for each field. It checks nothing, and a kill can tear a row."""

    is_on_disk = True

    def __init__(self, folder: Path, rollout: Rollout, rows: int) -> None:
        self.rollout, self.rows, self.added, self.random = (
            rollout,
            rows,
            0,
            np.random.default_rng(0),
        )
        self.maps = {
            path: np.memmap(
                folder / path.replace("/", "."), array.dtype, "w+", shape=(rows, *array.shape[1:])
            ).view(np.ndarray)
            for path, array in flat(rollout.steps).items()
        }
        for piece in rollout.batches(rows):
            start, self.added = self.added, self.added + len(piece["reward"])
            for path, array in flat(piece).items():
                self.maps[path][start : self.added] = array
        self.plain = nested

    def adder(self, place: int) -> Call:
        return partial(self._add, flat(self.rollout.at(place)))

    def sample(self, n: int) -> Any:
        drawn = self.random.integers(self.rows, size=n)
        return {path: array.take(drawn, axis=0) for path, array in self.maps.items()}

    def _add(self, step: dict[str, Any]) -> None:
        row, self.added = self.added % self.rows, self.added + 1
        for path, value in step.items():
            self.maps[path][row] = value


PEERS: dict[str, Callable[[Path, Rollout, int], Contender]] = {
    "cpprb": Cpprb,
    "Stable-Baselines3": StableBaselines3,
    "Tianshou": Tianshou,
    "TorchRL memmap": TorchRL,
    "np.memmap": Memmap,
}
