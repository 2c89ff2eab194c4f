"""Episodes of several tasks, which MAML's workers write and its trainer reads.

Pickles name `Receipt` and `Episodes`, so they must stay in this module.
"""

import copy
import errno
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ...arguments import PathArgument, absolute, counted, real_number, switch, whole_number
from ...errors import (
    ArgumentError,
    BusyError,
    NotEnoughDataError,
    NotFoundError,
    SchemaError,
    UnsupportedError,
)
from .._backing import Settings, holds_buffer, open_buffer
from ..common import rows_of

_Rows = dict[str, NDArray[Any]]
_Result = TypeVar("_Result")

_PATIENCE_SECONDS = 60
_MOST_DRAWS = 100
_CHECKED = "action", "reward", "advantage"


class Receipt(NamedTuple):
    """Where `EpisodeStore.add` put a batch. Send it through a queue in the batch's place."""

    task: int
    start: int
    stop: int
    logs: dict[str, Any]
    checksum: int | None = None  # Another store has the same serial numbers. Format 1 has none.


class Episodes:
    """What a trainer reads of a `BatchEpisodes`: float32 tensors `[T, B, ...]`, zero-padded."""

    def __init__(self, episodes: list[_Rows], device: torch.device, logs: dict[str, Any]) -> None:
        self.lengths = [len(episode["reward"]) for episode in episodes]
        self.batch_size, self.device, self.logs = len(episodes), device, dict(logs)

        def padded(columns: list[NDArray[Any]]) -> torch.Tensor:
            array = np.zeros((len(self), len(columns), *columns[0].shape[1:]), np.float32)
            for number, column in enumerate(columns):
                array[: len(column), number] = column
            return torch.from_numpy(array).to(device)

        self.observations, self.actions, self.rewards, self.returns, self.advantages = (
            padded([episode[name] for episode in episodes])
            for name in ("obs", "action", "reward", "return", "advantage")
        )
        self.mask = padded([np.ones(length) for length in self.lengths])
        self.observation_shape = self.observations.shape[2:]
        self.action_shape = self.actions.shape[2:]

    def __len__(self) -> int:
        return max(self.lengths)

    def log(self, key: str, value: Any) -> None:
        self.logs[key] = value

    def append(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError("stored episodes do not change; collect in MAML's BatchEpisodes")

    def compute_advantages(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError("stored episodes do not change; compute advantages before add()")


class EpisodeStore:
    """Keeps the newest `steps_per_task` steps of each of `tasks` tasks, numbered from zero.

    Pass it to the workers: any of them may add to any task. To go on with the episodes in
    `path`, give `resume`, or neither number.
    """

    def __init__(
        self,
        tasks: int | None = None,
        steps_per_task: int | None = None,
        *,
        path: PathArgument | None = None,
        resume: bool = False,
        memory: int | str | None = "auto",
        device: Any = "cpu",
        seed: int | None = None,
        frame_stack: int | Mapping[str, Any] | None = None,
        store_as: Any = None,
        compress: str | None = None,
    ) -> None:
        capacity, self._device = None, torch.device(device)
        if tasks is not None or steps_per_task is not None or path is None:
            tasks = whole_number("tasks", tasks, 1)
            capacity = tasks * whole_number("steps_per_task", steps_per_task, 1)
        elif not holds_buffer(absolute(path)):
            why = "there is no store here; give tasks and steps_per_task to create one"
            raise NotFoundError(errno.ENOENT, why, str(absolute(path)))
        self.mmbuf = open_buffer(
            self,
            path,
            capacity,
            resume=switch("resume", resume) or capacity is None,
            arguments=_arguments,
            streams=tasks,
            memory=memory,
            seed=seed,
            frame_stack=frame_stack,
            store_as=store_as,
            compress=compress,
        )

    def add(self, task: int, episodes: Any) -> Receipt:
        """Durably store a `BatchEpisodes` whose advantages have been computed."""
        stream, rows = self._stream(task), _unpadded(episodes)
        count, room = len(rows["done"]), self.mmbuf.capacity // self.mmbuf.streams
        if count > room:
            raise ArgumentError(
                f"the episodes have {counted(count, 'step')}, but steps_per_task is {room:,}"
            )
        logs = dict(getattr(episodes, "logs", {}))
        # A handle keeps a stream until it closes, and another worker may get this task next.
        with copy.copy(self.mmbuf) as writer:
            _in_turn(lambda: writer.extend(rows, stream=stream))
            stop = int(writer.bounds()[1][stream])
            stored = writer.take(np.arange(stop - count, stop), stream=stream, fields=_CHECKED)
        return Receipt(stream, stop - count, stop, logs, _checksum(stored))

    def get(self, receipt: Receipt) -> Episodes:
        """The batch that `add` stored, or `MissingRowError` if newer ones have displaced it."""
        if not isinstance(receipt, Receipt):
            raise ArgumentError(f"get takes what add returned, not {receipt!r}")
        rows = self.mmbuf.take(np.arange(receipt.start, receipt.stop), stream=receipt.task)
        stops = (np.flatnonzero(rows["done"]) + 1).tolist()
        if stops[-1:] != [len(rows["done"])] or receipt.checksum not in (None, _checksum(rows)):
            raise ArgumentError(f"this receipt is not from the store in {self.mmbuf.path}")
        spans = map(slice, [0, *stops], stops)
        return Episodes([rows_of(rows, span) for span in spans], self._device, receipt.logs)

    def sample(self, task: int, n: int, *, replace: bool = True) -> Episodes:
        """Draw `n` of a task's whole episodes, uniformly."""
        stream, n = self._stream(task), whole_number("n", n, 1)
        chosen: dict[int, _Rows] = {}
        # To the buffer, what a killed worker left of an episode is one that ended in a break.
        for _ in range(_MOST_DRAWS):
            batch = self.mmbuf.sample_episodes(n, replace=replace, stream=stream)
            for number in np.flatnonzero(batch["done"].any(axis=1)):
                key = len(chosen) if replace else batch["_id"][number, 0]
                chosen[key] = rows_of(batch, (number, slice(batch["_mask"][number].sum())))
                if len(chosen) == n:
                    return Episodes(list(chosen.values()), self._device, {})
        raise NotEnoughDataError(f"task {stream} has too few whole episodes to draw {n:,}")

    def clear(self, task: int | None = None) -> None:
        """Drop the episodes of one task, or of all."""
        stream = None if task is None else self._stream(task)
        _in_turn(lambda: self.mmbuf.clear(stream))

    def close(self) -> None:
        self.mmbuf.close()

    def __enter__(self) -> "EpisodeStore":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(self, task: Any) -> int:
        if isinstance(task, Mapping):
            raise ArgumentError("give the task's number, such as its index in your list of tasks")
        return whole_number("task", task, 0, self.mmbuf.streams - 1)


def _arguments(settings: Settings) -> dict[str, Any]:
    capacity, tasks = settings.capacity, settings.streams
    return {"tasks": tasks, "steps_per_task": capacity and tasks and capacity // tasks}


def _checksum(rows: _Rows) -> int:
    return zlib.crc32(b"".join(rows[name].tobytes() for name in _CHECKED))


def _in_turn(write: Callable[[], _Result]) -> _Result:
    """Wait for a worker that is adding to the same task."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return write()
        except BusyError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.002)


def _unpadded(episodes: Any) -> _Rows:
    """The steps of one episode after another.

    `compute_advantages` deletes the `mask` and `returns` of a `BatchEpisodes`, so they are derived.
    """
    try:
        lengths = np.array([whole_number("a length", each, 1) for each in episodes.lengths], int)
        gamma = np.float32(real_number("gamma", episodes.gamma, 1))
        padded = {
            name: torch.as_tensor(getattr(episodes, attribute)).detach().cpu().float().numpy()
            for name, attribute in [
                ("obs", "observations"),
                ("action", "actions"),
                ("reward", "rewards"),
                ("advantage", "advantages"),
            ]
        }
    except (AttributeError, TypeError, ValueError) as error:
        raise ArgumentError(f"add takes a BatchEpisodes with its advantages: {error}") from error
    if not len(lengths):
        raise ArgumentError("add needs at least one episode")
    steps = np.arange(lengths.max())[:, np.newaxis]
    mask = steps < lengths
    for name, array in padded.items():
        if (array.shape[:2] if name in ("obs", "action") else array.shape) != mask.shape:
            raise SchemaError(
                f"field {name!r} has shape {array.shape}, but by the lengths [T, B] is {mask.shape}"
            )
    returns = np.where(mask, padded["reward"], np.float32(0))
    following = np.zeros(len(lengths), np.float32)
    for row in returns[::-1]:
        row += gamma * following
        following = row
    padded |= {"return": returns, "done": steps == lengths - 1, "_first": mask & (steps == 0)}
    return {name: array.swapaxes(0, 1)[mask.T] for name, array in padded.items()}
