"""The hand-written multi-agent buffer of MADDPG code, with `store` and `sample`."""

import random
from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arguments import PathArgument, counted, whole_number
from ..errors import NotEnoughDataError, SchemaError, UnsupportedError
from ._backing import open_buffer
from .common import Ring

__all__ = ["Buffer"]

_FIELDS = ("obs", "action", "reward", "done", "next_obs")


class Buffer:
    """Keeps the newest `max_size` steps. A row is one step of all the agents.

    Steps that are already at `path` are used only with `resume`.
    """

    def __init__(
        self,
        max_size: int,
        batch_size: int,
        *,
        path: PathArgument | None = None,
        resume: bool = False,
        memory: int | str | None = "auto",
        store_as: Any = None,
        compress: str | None = None,
    ) -> None:
        self.max_size = whole_number("max_size", max_size, 1)
        self.batch_size = whole_number("batch_size", batch_size, 1, self.max_size)
        options = {"memory": memory, "store_as": store_as, "compress": compress}
        self.mmbuf = open_buffer(
            self,
            path,
            self.max_size,
            resume=resume,
            arguments=lambda settings: {"max_size": settings.capacity},
            streams=1,
            **options,
        )
        self._marks = {"_first": True}  # An earlier run's last episode does not go on.

    def __len__(self) -> int:
        return len(self.mmbuf)

    @property
    def position(self) -> int:
        """The slot that the next step would take in a ring."""
        return self._ring().cursor

    @property
    def over_batch_size(self) -> bool:
        """Whether there are enough steps to sample."""
        return len(self) >= self.batch_size

    def store(self, obs: Any, actions: Any, r: Any, done: Any, obs_: Any) -> None:
        """Add a step. Each argument has one entry for each agent, in the same order."""
        given = {"obs": obs, "actions": actions, "r": r, "done": done, "obs_": obs_}
        entries = {name: _entries(name, value) for name, value in given.items()}
        counts = {name: len(each) for name, each in entries.items()}
        if len(set(counts.values())) > 1 or not counts["obs"]:
            raise SchemaError(f"each argument needs one entry for each agent, not {counts}")
        for name in ("r", "done"):
            if any(entry.ndim for entry in entries[name]):
                raise SchemaError(f"{name} needs a single number for each agent")
        if any(entry.item() not in (0, 1) for entry in entries["done"]):
            raise SchemaError("done must be true or false for each agent; apply any discount later")
        # The first step fixes the dtypes, and its whole numbers say nothing of the later ones.
        seen = np.result_type(*{entry.dtype for entry in entries["obs"] + entries["obs_"]})
        dtype = seen if seen in (np.uint8, np.float32) else np.float64
        self.mmbuf.add(
            self._marks,
            obs=_joined(entries["obs"], dtype),
            action=_joined(entries["actions"], np.float64),
            reward=_joined(entries["r"], np.float64),
            done=_joined(entries["done"], np.bool_),
            next_obs=_joined(entries["obs_"], dtype),
        )
        self._marks = {}

    def sample(self) -> tuple[Any, ...]:
        """`obs, actions, r, done, obs_` of distinct steps, as float64 `[agents, batch_size, ...]`.

        Where the agents' sizes differ, it is a list with a `[batch_size, ...]` array for each.
        """
        ring = self._ring()
        if ring.held < self.batch_size:
            raise NotEnoughDataError(
                f"a batch needs {counted(self.batch_size, 'step')}, and the buffer holds "
                f"{ring.held:,}; wait for over_batch_size"
            )
        # Slots from the global generator, so that `random.seed` keeps its meaning.
        slots = np.array(random.sample(range(ring.held), self.batch_size))
        batch = self.mmbuf.take(ring.serials(slots))
        return tuple(_by_agent(batch[name]) for name in _FIELDS)

    def close(self) -> None:
        """Flush, and let go of the folder."""
        self.mmbuf.close()

    def __getstate__(self) -> dict[str, Any]:
        """A new process gets a handle to the same folder. Anyone else would expect a copy."""
        if get_spawning_popen() is None:
            raise UnsupportedError(
                "a pickle of this buffer would hold none of its steps: give it a path=, "
                "or call mmbuf.checkpoint(buffer.mmbuf, folder)"
            )
        return vars(self)

    def _ring(self) -> Ring:
        return Ring.in_step(*self.mmbuf.bounds(), self.max_size)


def _entries(name: str, value: Any) -> list[NDArray[Any]]:
    if isinstance(value, Mapping):
        raise SchemaError(f"{name} must list the agents in a fixed order, and cannot be a dict")
    try:
        entries = [np.asarray(e.detach().cpu() if hasattr(e, "detach") else e) for e in value]
    except (TypeError, ValueError) as error:
        raise SchemaError(f"{name} needs an array or a number for each agent: {error}") from error
    if any(entry.dtype.kind not in "biuf" for entry in entries):
        raise SchemaError(f"{name} must hold real numbers")
    return entries


def _joined(entries: list[NDArray[Any]], dtype: Any) -> Any:
    if len({entry.shape for entry in entries}) == 1:
        return np.array(entries, dtype)
    return tuple(entry.astype(dtype) for entry in entries)


def _by_agent(field: Any) -> Any:
    if isinstance(field, tuple):
        return [array.astype(np.float64) for array in field]
    return np.ascontiguousarray(field.swapaxes(0, 1), np.float64)
