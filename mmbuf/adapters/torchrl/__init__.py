"""A storage for TorchRL's replay buffers, and samplers that draw from it in bounded memory."""

from . import _version  # noqa: F401
from ._samplers import PrioritizedSampler, PrioritizedSliceSampler, SliceSampler
from ._storage import Storage

__all__ = ["PrioritizedSampler", "PrioritizedSliceSampler", "SliceSampler", "Storage"]
