"""DI-engine's priority middleware, reduced to its settings. The buffer keeps the priorities."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from ding.data.buffer import middleware

from ... import ReplayBuffer
from ...errors import UnsupportedError
from .._backing import require_same
from ._rows import POWER, has_power, scan

_KEYS = ("priority", "priority_idx", "priority_IS")


class PriorityExperienceReplay(middleware.PriorityExperienceReplay):  # type: ignore[misc]
    """Takes the arguments of the original, and allocates no trees even for a moment."""

    def __init__(self, buffer: Any, *settings: Any, **named: Any) -> None:
        if not hasattr(buffer, "mmbuf"):
            raise UnsupportedError("for this buffer, use DI-engine's own PriorityExperienceReplay")
        super().__init__(SimpleNamespace(size=2), *settings, **named)
        self.buffer, self.buffer_size = buffer, buffer.size

    def __call__(self, action: str, chain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return chain(*args, **kwargs)


def stand_in(original: Any, buffer: Any) -> PriorityExperienceReplay:
    """Free the trees of `original`, and return what tells the fetcher to send priorities."""
    if type(original) not in (PriorityExperienceReplay, middleware.PriorityExperienceReplay):
        raise UnsupportedError(
            f"the methods of {type(original).__name__} would never be called; "
            "use PriorityExperienceReplay itself"
        )
    original.sum_tree = original.min_tree = None
    return PriorityExperienceReplay(buffer)


def require_power(buffer: ReplayBuffer, power: float, subject: str) -> None:
    """Priorities are stored raised to their power, and would mean something else under another."""
    for powers in scan(buffer, POWER) if has_power(buffer) else ():
        if len(others := powers[~np.isnan(powers) & (powers != np.float32(power))]):
            stored = {"priority_power_factor": str(others[0])}
            require_same(subject, stored, dict.fromkeys(stored, power))


def without_priority(meta: dict[str, Any]) -> dict[str, Any]:
    """The part of a meta that is stored with its row."""
    return {key: value for key, value in meta.items() if key not in _KEYS}
