"""Drawing from several buffers as from one, for shards.

Each window is a Poisson process whose rate is its mass, and a proposal has a buffer's first
arrivals. The earliest of several buffers' arrivals are then a draw from them all. No buffer has to
know how many of its windows fit, which only a scan could tell. The buffers' seeds must differ.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..arguments import whole_number
from ..batching.batcher import Sampler
from ..buffer import ReplayBuffer
from ..errors import ArgumentError, MissingRowError
from ..fields.values import Batch, Floats, Int64s
from ..sampling.choice import CANDIDATES, Choice
from ..sampling.episodes import choose_episodes
from ..sampling.request import Request, Window, optional_window
from ..storage.files.state import LAST_CLEARING
from ..storage.kernels.tables import RECLAIMED_BEFORE
from ..storage.read.episodes import held_episodes


class _Arrivals(NamedTuple):
    times: Floats
    starts: Int64s
    counts: Int64s
    masses: Floats

    def joined(self, other: "_Arrivals", n: int, replace: bool) -> "_Arrivals":
        """The earliest `n` of both. Without replacement, a window arrives only once."""
        both = _Arrivals._make(np.concatenate(pair) for pair in zip(self, other, strict=True))
        order = np.argsort(both.times, kind="stable")
        if not replace:
            order = order[np.sort(np.unique(both.starts[order], return_index=True)[1])]
        return _Arrivals._make(each[order[:n]] for each in both)


_NONE = _Arrivals(np.empty(0), np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))


class Proposal(NamedTuple):
    """Draws that have been chosen but not read."""

    times: Floats  # ascending; fewer than were asked for if there is too little to draw from
    starts: Int64s
    counts: Int64s
    masses: Floats
    least_mass: float  # of the whole buffer, above zero; or infinity
    greatest_priority: float  # of the whole buffer, or zero
    last_clearing: int
    lineage: str
    request: Request
    is_episodes: bool


def propose(
    buffer: ReplayBuffer,
    n: int,
    *,
    length: int | None = None,
    episodes: bool = False,
    pad: bool = False,
    cross_episodes: bool = False,
    n_step: int | None = None,
    gamma: float = 0.99,
    replace: bool = True,
    stream: int | None = None,
    fields: Iterable[str] | None = None,
) -> Proposal:
    """Choose up to `n` transitions, sequences or episodes, each with a time, and read none."""
    if episodes and (length, n_step) != (None, None):
        raise ArgumentError("whole episodes have no length or n_step to choose")
    window, stream = optional_window(length, pad, cross_episodes), buffer._stream_or_all(stream)
    window = Window(pad=True) if episodes else window
    request = Request.checked(n, window, n_step, gamma, replace, stream, fields)
    arrivals, extremes = _NONE, (np.inf, 0.0)
    with (handle := buffer._handle).lock():
        origin = last_clearing(buffer), handle.store.manifest.lineage
        sampler = None if handle.store.layout is None else handle.drawing(request)
        if sampler is not None and request.n:
            random = np.random.default_rng(sampler.chooser.ranks(1, 1 << 62))
            arrivals = (_episodes if episodes else _windows)(sampler, request, random)
        if sampler is not None and sampler.priorities is not None:
            extremes = sampler.priorities.extremes()
        return Proposal(*arrivals, *extremes, *origin, request, episodes)


def accept(buffer: ReplayBuffer, proposal: Proposal, count: int) -> Batch:
    """Read the first `count` of this buffer's proposal. The batch has no `_weight`."""
    rows = np.arange(whole_number("count", count, 0, len(proposal.times)))
    choice = Choice(proposal.starts, proposal.counts, proposal.masses).only(rows)
    with (handle := buffer._handle).lock():
        if proposal.lineage != handle.store.manifest.lineage:
            raise ArgumentError("only the buffer that made a proposal can accept it")
        sampler = handle.sampler()
        plan = sampler.plan_episodes if proposal.is_episodes else sampler.plan
        if (batch := sampler.assembler.assemble(plan(proposal.request, choice))) is None:
            raise MissingRowError("some of the proposed transitions have been evicted")
        return batch


def last_clearing(buffer: ReplayBuffer) -> int:
    """A number that each `clear` changes. It does not wait for another thread's turn."""
    with (handle := buffer._handle).reading():
        return int(handle.store.state.header[LAST_CLEARING])


def _episodes(sampler: Sampler, request: Request, random: np.random.Generator) -> _Arrivals:
    files = sampler.reader.files
    held = held_episodes(files, request.stream)
    if not (total := int((held.complete - held.low).sum())):
        return _NONE
    rates = np.full(request.n, total) if request.replace else total - np.arange(request.n)
    rates = rates[rates > 0]
    choice = choose_episodes(files, sampler.chooser, len(rates), request.replace, request.stream)
    return _Arrivals(np.cumsum(random.exponential(1 / rates)), *choice)


def _windows(sampler: Sampler, request: Request, random: np.random.Generator) -> _Arrivals:
    """As `Chooser.choose` does: by rejection, and from the list where that finds too few."""
    chooser, window, n = sampler.chooser, request.window or Window(), request.n
    found, now, tried, size, patience = _NONE, 0.0, 0, n + n // 4, None
    while len(found.times) < n:
        if tried >= 4 * n and patience is None:
            fits_any = len(found.times) > 0 or chooser.fits_any(window, request.stream)
            patience = chooser.patience(fits_any, request.stream)
        if patience is not None and tried >= patience:
            return _completed(sampler, request, found, now, random)
        if (candidates := _candidates(sampler, size, window, request.stream)) is None:
            break
        starts, masses, rate = candidates
        times = now + np.cumsum(random.exponential(1 / rate, size))
        counts = chooser.counts(starts, window)
        fits = counts >= window.least_rows
        more = _Arrivals(times[fits], starts[fits], counts[fits], masses[fits])
        found, now, tried = found.joined(more, n, request.replace), times[-1], tried + size
        size = min(tried, CANDIDATES)
    return found


def _candidates(
    sampler: Sampler, size: int, window: Window, stream: int
) -> tuple[Int64s, Floats, float] | None:
    """Rows that might start a window, their masses, and the mass of all such rows."""
    chooser, priorities, trim = sampler.chooser, sampler.priorities, window.least_rows - 1
    if priorities is not None:
        drawn = priorities.draw(size, stream, sampler.random)
        return None if drawn is None else (*drawn, priorities.total(stream))
    oldest, ends = sampler.reader.files.state.bounds()
    rows = np.maximum(ends - oldest - trim, 0)
    total = rows.sum() if stream < 0 else rows[stream]
    starts = chooser.uniform(size, True, stream, trim)
    return None if starts is None or not total else (starts, np.ones(size), float(total))


def _completed(
    sampler: Sampler, request: Request, found: _Arrivals, now: float, random: np.random.Generator
) -> _Arrivals:
    """Arrivals have no memory, so those after `now` can be drawn afresh from the list."""
    state = sampler.reader.files.state
    while True:
        floors, result = state.view[:, RECLAIMED_BEFORE].copy(), found
        for more in _listed(sampler, request, random):
            result = result.joined(
                more._replace(times=now + more.times), request.n, request.replace
            )
        if (floors == state.view[:, RECLAIMED_BEFORE]).all():  # No writer overtook the list.
            return result


def _listed(sampler: Sampler, request: Request, random: np.random.Generator) -> Iterator[_Arrivals]:
    for listed in sampler.chooser.listed(request.window or Window(), request.stream):
        masses = sampler.chooser.masses(listed.starts)
        if not (listed := listed._replace(masses=masses).only(masses > 0)).starts.size:
            continue
        if request.replace:
            total = listed.masses.sum()
            picks = random.choice(len(listed.starts), request.n, p=listed.masses / total)
            times = np.cumsum(random.exponential(1 / total, request.n))
            yield _Arrivals(times, *listed.only(picks))
        else:
            yield _Arrivals(random.exponential(1 / listed.masses), *listed)
