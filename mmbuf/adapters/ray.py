"""A replay buffer across the nodes of a Ray cluster. See docs/adapters/ray.md."""

from ray import __version__ as _installed

from .common import require_version as _require_version

_require_version("ray", _installed, "2.61", "3")

from ..distributed.buffer import ShardedBuffer  # noqa: E402
from ..distributed.client import ShardLostError  # noqa: E402

__all__ = ["ShardLostError", "ShardedBuffer"]

ShardedBuffer.__module__ = ShardLostError.__module__ = __name__  # for pickles and tracebacks
