"""A storage for TorchRL's replay buffers, and samplers that draw from it in bounded memory."""

from ..common import import_framework as _import_framework

_import_framework("torchrl", "0.15", "0.16")

from ._samplers import PrioritizedSampler, PrioritizedSliceSampler, SliceSampler  # noqa: E402
from ._storage import Storage  # noqa: E402

__all__ = ["PrioritizedSampler", "PrioritizedSliceSampler", "SliceSampler", "Storage"]
