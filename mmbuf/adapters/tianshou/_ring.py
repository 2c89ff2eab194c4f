"""The stock index logic of one environment, which here also stops where a restart cut it."""

from typing import Any

import numpy as np
import tianshou.data

from ._rows import Array


class Ring(tianshou.data.ReplayBuffer):  # type: ignore[misc]
    """A cut episode stays unfinished. To mark it `done` would tell CQL and BCQ that it ended."""

    _cuts: Array  # this ring's part of `Slots.cuts`

    def prev(self, index: Any) -> Any:
        """The index of the step before, or the same one at the start of an episode."""
        before = super().prev(index)
        return np.where(self._cuts[before], index % self._size, before)[()]

    def next(self, index: Any) -> Any:
        """The index of the step after, or the same one at the end of an episode."""
        after = super().next(index)
        return np.where(self._cuts[index], index % self._size, after)[()]

    def unfinished_index(self) -> Array:
        """The last step of each episode that has no end."""
        return np.union1d(super().unfinished_index(), np.flatnonzero(self._cuts))
