"""DI-engine's `DequeBuffer`, on disk."""

import ding

from ..common import require_version

require_version("DI-engine", ding.__version__, "0.5.3", "0.6")

from ._buffer import Buffer, SampleError  # noqa: E402
from ._priority import PriorityExperienceReplay  # noqa: E402

__all__ = ["Buffer", "PriorityExperienceReplay", "SampleError"]
