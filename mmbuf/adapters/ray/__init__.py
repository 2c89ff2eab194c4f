"""A replay buffer across the nodes of a Ray cluster. See docs/adapters/ray.md."""

from ray import __version__ as _installed

from ..common import require_version as _require_version

_require_version("ray", _installed, "2.61", "3")

from ._buffer import ShardedBuffer  # noqa: E402
from ._shard import ShardLostError  # noqa: E402

__all__ = ["ShardLostError", "ShardedBuffer"]
