"""A replay buffer across the nodes of a Ray cluster. See docs/adapters/ray.md."""

from ._buffer import ShardedBuffer
from ._shard import ShardLostError

__all__ = ["ShardLostError", "ShardedBuffer"]
