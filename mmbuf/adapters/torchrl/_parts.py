"""The other parts of a TorchRL replay buffer: which of them fit, and keeping them in step."""

import inspect
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torchrl.data.replay_buffers import samplers, writers

from ...errors import UnsupportedError


class OwnSampler:
    """Marks the samplers that draw through mmbuf."""

    _alpha: float | None = None


def refuse(part: Any, options: Mapping[str, Any], originals: Iterable[Any], remedy: str) -> None:
    """An option at TorchRL's default asks for nothing, and configurations pass many such."""
    known = [
        each for kind in originals for each in inspect.signature(kind.__init__).parameters.values()
    ]
    idle = {p.name for p in known if p.name in options and options[p.name] is p.default}
    if listed := ", ".join(sorted(options.keys() - idle)):
        raise UnsupportedError(f"{type(part).__name__} does not support {listed}; {remedy}")


def adopt(owner: Any) -> float | None:
    """Check a replay buffer that is being built, and return the alpha that its sampler needs."""
    sampler, writer = owner._sampler, owner._writer
    if not isinstance(writer, writers.RoundRobinWriter | writers.ImmutableDatasetWriter):
        raise UnsupportedError(
            f"{type(writer).__name__} would replace stored rows; use the default writer"
        )
    if isinstance(writer, writers.RoundRobinWriter):
        for load in ("loads", "load_state_dict"):
            setattr(writer, load, partial(_load_writer, owner, load))
    if isinstance(sampler, OwnSampler) or owner._storage._buffer is None:
        # It would give every row the default priority, over those that the folder has kept, and
        # would count the rows before a load could say that they are this run's.
        owner._initialize_prioritized_sampler = _keep_priorities
    if isinstance(sampler, OwnSampler):
        return sampler._alpha
    name = type(sampler).__name__
    if isinstance(sampler, samplers.ConsumingSampler):
        raise UnsupportedError(f"{name} would replace stored rows; use SamplerWithoutReplacement")
    if isinstance(
        sampler,
        samplers.SliceSampler | samplers.StalenessAwareSampler | samplers.PromptGroupSampler,
    ):
        raise UnsupportedError(
            f"TorchRL's {name} would read the whole storage; "
            "use a sampler from mmbuf.adapters.torchrl"
        )
    return None


def _keep_priorities() -> None:
    pass


def _load_writer(owner: Any, load: str, *arguments: Any, **options: Any) -> None:
    """The writer is loaded last, and the storage may have rows that came after its save."""
    writer = owner._writer
    getattr(type(writer), load)(writer, *arguments, **options)
    ring, counted = writer._storage._ring(), writer._write_count
    writer._cursor, writer._write_count = ring.cursor, max(counted, ring.written)
    newer = min(ring.written - counted, ring.held)
    if newer > 0 and not isinstance(owner._sampler, OwnSampler):
        slots = torch.arange(ring.cursor - newer, ring.cursor) % ring.size
        owner.mark_update(writer._replicate_index(slots))


def adds_index(owners: Iterable[Any]) -> bool:
    """Whether a writer puts each row's slot under "index", which then need not be stored."""
    return any(isinstance(owner._writer, writers.TensorDictRoundRobinWriter) for owner in owners)


def move_writers(owners: Iterable[Any], cursor: int, written: int) -> None:
    for owner in owners:
        if isinstance(owner._writer, writers.RoundRobinWriter):
            owner._writer._cursor, owner._writer._write_count = cursor, written
