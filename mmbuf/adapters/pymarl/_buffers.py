"""Rings of episodes, which are found by searching the rows for their numbers."""

import importlib
import random
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from ...arguments import PathArgument, counted, real_number, whole_number
from ...errors import ArgumentError, NotEnoughDataError, UnsupportedError
from .._backing import Settings, open_buffer
from ..common import chunks, column, greatest_priority, search
from ._layout import EPISODE, STEP, Layout, described, numbered

# Freeing rows takes a sync, so replaced episodes wait until they are this much, and this share.
_WAITING_BYTES, _WAITING_SHARE = 1 << 20, 32


class ReplayBuffer:
    """Keeps the newest `buffer_size` episodes, in `path` or in a temporary folder.

    Episodes that are already at `path` are used only with `resume`. Batches come back on `device`,
    and the buffer itself keeps nothing there.
    """

    _alpha: float | None = None

    def __init__(
        self,
        scheme: Mapping[str, Any],
        groups: Mapping[str, int],
        buffer_size: int,
        max_seq_length: int,
        preprocess: Mapping[str, Any] | None = None,
        device: Any = "cpu",
        *,
        path: PathArgument | None = None,
        resume: bool = False,
        memory: int | str | None = "auto",
        store_as: Any = None,
        compress: str | None = None,
    ) -> None:
        self.buffer_size = self.batch_size = whole_number("buffer_size", buffer_size, 1)
        self.max_seq_length = whole_number("max_seq_length", max_seq_length, 1)
        self.groups, self.preprocess, self.device = groups, preprocess or {}, device
        self._layout = Layout(scheme, groups, self.preprocess, self.max_seq_length)
        self.scheme = self._layout.scheme
        self._batch_class: Any = None
        self.mmbuf = open_buffer(
            self,
            path,
            (self.buffer_size + 1) * self.max_seq_length,  # The oldest stays until it is replaced.
            resume=resume,
            arguments=self._arguments,
            streams=1,
            memory=memory,
            schema=self._layout.schema,
            roles=self._layout.roles,
            seed=None if self._alpha is None else random.getrandbits(63),
            alpha=self._alpha,
            store_as=store_as,
            compress=compress,
        )
        self._waiting_rows = _WAITING_BYTES // self.mmbuf.stats()["transition_bytes"]
        self._held = range(0)  # the numbers of the episodes
        self._start = 0  # the serial number of the first one's first row
        self._recount()

    @property
    def episodes_in_buffer(self) -> int:
        return len(self._held)

    @property
    def buffer_index(self) -> int:
        return self._held.stop % self.buffer_size

    def insert_episode_batch(self, ep_batch: Any) -> None:
        """Store each episode, less the rows of zeros at its end."""
        episodes = self._layout.episodes(ep_batch)
        self._batch_class = type(ep_batch)
        for episode in episodes:
            rows = numbered(episode, self._held.stop)
            try:
                self.mmbuf.extend(rows, **self._marks(rows["done"]))
            finally:
                self._recount()

    def can_sample(self, batch_size: int) -> bool:
        return self.episodes_in_buffer >= batch_size

    def sample(self, batch_size: int) -> Any:
        """Distinct episodes, drawn with NumPy's global generator as the original draws them."""
        batch_size = self._require(batch_size)
        if batch_size == self.episodes_in_buffer:
            return self[:batch_size]
        return self[np.random.choice(self.episodes_in_buffer, batch_size, replace=False)]

    uni_sample = sample

    def sample_latest(self, batch_size: int) -> Any:
        """The newest episodes; but a uniform draw where their slots would wrap, as in pymarl2."""
        batch_size, stop = self._require(batch_size), self._held.stop
        if batch_size > self.buffer_index:
            return self.uni_sample(batch_size)
        return self[np.arange(stop - batch_size, stop) % self.episodes_in_buffer]

    def __getitem__(self, item: Any) -> Any:
        """The episodes in some slots, and perhaps a slice of their time."""
        slots, *times = item if isinstance(item, tuple) else (item,)
        if isinstance(slots, str):
            raise UnsupportedError(
                f"buffer[{slots!r}] would read every episode; use buffer[slots][{slots!r}]"
            )
        if isinstance(slots, slice):
            slots = range(self.episodes_in_buffer)[slots]
        batch = self._read(self._last_rows(slots))
        return batch[:, times[0]] if times else batch

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("stored episodes do not change; change a batch, and insert that")

    extend = to = update

    def close(self) -> None:
        self.mmbuf.close()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a pickle or a copy would hold no episodes; give the buffer a path=, "
            "or call mmbuf.checkpoint(buffer.mmbuf, folder)"
        )

    def __repr__(self) -> str:
        held = f"{self.episodes_in_buffer}/{self.buffer_size} episodes"
        return f"{type(self).__name__}({held} in {str(self.mmbuf.path)!r})"

    def _arguments(self, settings: Settings) -> dict[str, Any]:
        """A folder records only the product of the two sizes. Either may explain another one."""
        rows, slots, steps = settings.capacity or 0, self.buffer_size + 1, self.max_seq_length
        sizes = {"(buffer_size + 1) * max_seq_length": rows}
        if rows % steps == 0 and rows % slots:
            sizes = {"buffer_size": rows // steps - 1}
        elif rows % slots == 0 and rows % steps:
            sizes = {"max_seq_length": rows // slots}
        elif rows == slots * steps:
            sizes |= {"buffer_size": self.buffer_size, "max_seq_length": steps}
        kind = ReplayBuffer if settings.alpha is None else PrioritizedReplayBuffer
        fields = described(settings.schema or {})
        return {"class": kind.__name__, "alpha": settings.alpha, **sizes, **fields}

    def _marks(self, is_last: Any) -> dict[str, Any]:
        return {}

    def _retire(self, start: int, stop: int) -> None:
        """These rows belong to episodes that have been replaced."""

    def _recount(self) -> None:
        """Learn from the rows which episodes are whole, and free those that were replaced."""
        oldest, end = (int(each[0]) for each in self.mmbuf.bounds())
        if oldest == end:
            self._held = range(0)
            return
        edges = self.mmbuf.take([oldest, end - 1], fields=[EPISODE, STEP, "done"])
        first, last = edges["pymarl"]["episode"].tolist()
        stop = last + bool(edges["done"][1])
        first += bool(edges["pymarl"]["step"][0])
        self._held = range(min(max(first, stop - self.buffer_size), stop), stop)
        start = int(search(self.mmbuf, EPISODE, self._held.start)[0])
        self._retire(max(oldest, self._start), start)
        self._start = start
        if start - oldest > max(self._waiting_rows, (end - start) // _WAITING_SHARE):
            self.mmbuf.clear(before=start)

    def _require(self, batch_size: int) -> int:
        batch_size = whole_number("batch_size", batch_size, 1)
        if not self.can_sample(batch_size):
            raise NotEnoughDataError(
                f"cannot draw {counted(batch_size, 'episode')} from {self.episodes_in_buffer:,}"
            )
        return batch_size

    def _last_rows(self, slots: Any) -> Any:
        slots, held = np.asarray(slots).ravel(), self._held
        if slots.size and (
            slots.dtype.kind not in "iu" or slots.min() < 0 or slots.max() >= len(held)
        ):
            raise ArgumentError(f"slots must be whole numbers from 0 to {len(held) - 1}")
        episodes = held.start + (slots.astype(np.int64) - held.start) % max(1, len(held))
        return search(self.mmbuf, EPISODE, episodes + 1) - 1

    def _read(self, last_rows: Any) -> Any:
        count, steps = len(last_rows), self.max_seq_length
        starts = last_rows - column(self.mmbuf, STEP, last_rows)
        if (longest := (last_rows + 1 - starts).max(initial=0)) > steps:
            raise ArgumentError(
                f"a stored episode has {longest} rows, but max_seq_length is {steps}; "
                "resume with the buffer_size and max_seq_length that the folder was made with"
            )
        episodes = map(self.mmbuf.take, map(np.arange, starts, last_rows + 1))
        data = self._layout.data(episodes, count, self.device)
        kind = self._batch_class or _usual_batch_class()
        return kind(self.scheme, self.groups, count, steps, data=data, device=self.device)


class PrioritizedReplayBuffer(ReplayBuffer):
    """pymarl2's buffer with priorities. An episode's priority is that of its last row."""

    def __init__(
        self,
        scheme: Mapping[str, Any],
        groups: Mapping[str, int],
        buffer_size: int,
        max_seq_length: int,
        alpha: float,
        beta: float,
        t_max: float,
        preprocess: Mapping[str, Any] | None = None,
        device: Any = "cpu",
        *,
        path: PathArgument | None = None,
        resume: bool = False,
        memory: int | str | None = "auto",
        store_as: Any = None,
        compress: str | None = None,
    ) -> None:
        self.alpha = self._alpha = real_number("alpha", alpha)
        self.beta = self.beta_original = real_number("beta", beta)
        self.beta_increment = (1 - self.beta) / whole_number("t_max", t_max, 1)
        super().__init__(
            scheme,
            groups,
            buffer_size,
            max_seq_length,
            preprocess,
            device,
            path=path,
            resume=resume,
            memory=memory,
            store_as=store_as,
            compress=compress,
        )
        self.max_priority = max(1.0, greatest_priority(self.mmbuf))

    def sample(self, batch_size: int, t: float) -> tuple[Any, list[int], Any]:  # type: ignore[override]
        """A batch drawn with replacement, its slots, and its importance weights at step `t`."""
        batch_size = self._require(batch_size)
        self.beta = self.beta_original + t * self.beta_increment
        drawn = self.mmbuf.sample(batch_size, beta=self.beta, fields=[EPISODE])
        slots = drawn["pymarl"]["episode"] % self.episodes_in_buffer
        return self[slots], slots.tolist(), drawn["_weight"].astype(np.float64)

    def update_priorities(self, idxes: Any, priorities: Any) -> None:
        values = torch.as_tensor(priorities, dtype=torch.float64).detach().cpu().numpy().ravel()
        last_rows = self._last_rows(idxes)
        if len(values) != len(last_rows) or not (values > 0).all():
            raise ArgumentError("each slot needs one priority, greater than zero")
        self.mmbuf.update_priorities(column(self.mmbuf, "_id", last_rows), values)
        self.max_priority = float(values.max(initial=self.max_priority))

    def _marks(self, is_last: Any) -> dict[str, Any]:
        return {"_priority": is_last * self.max_priority}

    def _retire(self, start: int, stop: int) -> None:
        for serials in chunks(start, stop):
            self.mmbuf.update_priorities(column(self.mmbuf, "_id", serials), 0)


def _usual_batch_class() -> Any:
    """For a resumed buffer, which has not yet seen the caller's class."""
    try:
        return importlib.import_module("components.episode_buffer").EpisodeBatch
    except ImportError as error:
        raise UnsupportedError(
            "components.episode_buffer cannot be imported; insert a batch first, to show its class"
        ) from error
