"""The spaces that Stable-Baselines3's buffers take, and the shapes that they give them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from ...errors import UnsupportedError

_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def each(space: Any, change: Callable[[Any, str | None], Any]) -> Any:
    """A dict of `change(member, key)` for a `Dict`, and otherwise `change(space, None)`."""
    if isinstance(space, spaces.Dict):
        return {key: change(member, key) for key, member in space.spaces.items()}
    return change(space, None)


def leaf(space: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if not isinstance(space, _SPACES):
        raise UnsupportedError(
            f"the space {space} is not supported; use Box, Discrete, MultiDiscrete or MultiBinary, "
            "or for observations one Dict of those"
        )
    return tuple(space.shape or ()), np.dtype(space.dtype)


def described(node: Any) -> Any:
    """A `leaf`, or a dict of them, as a message shows it."""
    if isinstance(node, dict):
        return {key: described(child) for key, child in node.items()}
    return node and f"{node[1]} of shape {node[0]}"


def sampled_shape(space: Any) -> tuple[int, ...]:
    return (1,) if isinstance(space, spaces.Discrete) else tuple(space.shape)
