"""Drawing from all the shards as from one buffer."""

import itertools
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...errors import Error, MissingRowError, NotEnoughDataError
from ...sampling.choice import Window, too_few
from ...sampling.sampler import Request
from .._columns import rows_of
from ._batches import Batch, joined
from ._links import Links
from ._plan import Int64s


class _Drawn(NamedTuple):
    """The shards' rows, still in Ray's object store, and their ascending places in the draw."""

    parts: list[Batch]
    places: list[Int64s]
    ratios: Any  # for each place, the least mass over its own; None without priorities

    def batch(self, start: int, stop: int, beta: float) -> Batch:
        cuts = [slice(*np.searchsorted(each, [start, stop])) for each in self.places]
        parts = [rows_of(part, cut) for part, cut in zip(self.parts, cuts, strict=True)]
        places = [each[cut] - start for each, cut in zip(self.places, cuts, strict=True)]
        batch = joined(parts, places if len(parts) > 1 else None)
        if self.ratios is not None:
            batch["_weight"] = (self.ratios[start:stop] ** beta).astype(np.float32)
        return batch


class Draws:
    """Each shard proposes `n` draws, and reads those that are among the `n` earliest of all."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._greatest: dict[int, float] = {}  # each shard's priority, as of the last draw

    def draw(self, request: Request, beta: float | None) -> Batch:
        """With no `beta`, whole episodes."""
        return self._fetch(request, beta is None).batch(0, request.n, beta or 0)

    def endless(
        self,
        request: Request,
        beta: Callable[[int], float],
        deliver: Callable[[Batch], Any],
        prefetch: int,
    ) -> Generator[Batch, None, None]:
        """At most `prefetch` batches ahead. While a shard reads one draw, another travels.

        Much of a call's cost is fixed, so where there is room, a draw is cut into several batches.
        One thread copies them, each only shortly before it is due, so that memory is reused.
        """
        if prefetch == 0:
            yield from (deliver(self.draw(request, beta(number))) for number in itertools.count())
        n, size = request.n, max(1, (prefetch + 1) // 3) if request.replace else 1

        def copy(draw: Future[_Drawn], start: int, beta: float) -> Any:
            return deliver(draw.result().batch(start, start + n, beta))

        fetchers, copier = (ThreadPoolExecutor(count, "mmbuf-batches") for count in (prefetch, 1))
        asked: deque[tuple[Future[_Drawn], int]] = deque()
        copies: deque[Future[Batch]] = deque()
        numbers = itertools.count()
        try:
            while True:
                while len(asked) + len(copies) + size <= prefetch + 1:
                    draw = fetchers.submit(self._fetch, request._replace(n=n * size), False)
                    asked.extend((draw, start) for start in range(0, n * size, n))
                while asked and len(copies) < 3:
                    copies.append(copier.submit(copy, *asked.popleft(), beta(next(numbers))))
                yield copies.popleft().result()
        finally:
            for threads in (fetchers, copier):
                threads.shutdown(wait=False, cancel_futures=True)

    def shuffled_pass(self, request: Request, random: np.random.Generator) -> Iterator[Batch]:
        """Each shard makes a pass of its own, and gives to a batch by the rows that it has left."""
        links, name, sources = self._links, uuid.uuid4().hex, self._sources(request)
        left = np.zeros(links.plan.shards, np.int64)
        try:
            for shard in sources:
                with suppress(NotEnoughDataError):
                    call = "begin_pass", name, request.n, _options(request)
                    left[shard] = links.each({shard: call}, links.skips).get(shard, 0)
            if not left.any():
                raise too_few(request.n, 0, request.stream, (request.window or Window()).name)
            while parts := self._next_of_pass(name, left, request.n, random):
                sizes = np.cumsum([len(part["_id"]) for part in parts])
                yield joined(parts, np.split(random.permutation(sizes[-1]), sizes[:-1]))
        finally:
            with suppress(Error):
                links.attempt(dict.fromkeys(sources, ("end_pass", name)), patient=False)

    def _next_of_pass(
        self, name: str, left: Int64s, wanted: int, random: np.random.Generator
    ) -> list[Batch]:
        parts = []
        while count := min(wanted, left.sum()):
            ranks = random.choice(left.sum(), count, replace=False)
            shares = np.bincount(np.searchsorted(np.cumsum(left), ranks, "right")).tolist()
            calls = {s: ("continue_pass", name, share) for s, share in enumerate(shares) if share}
            answers = self._links.each(calls, self._links.skips)
            for shard in calls:
                if (part := answers.get(shard)) is None:
                    left[shard] = 0
                else:
                    parts.append(part)
                    left[shard], wanted = left[shard] - len(part["_id"]), wanted - len(part["_id"])
        return parts

    def _sources(self, request: Request) -> list[int]:
        shards = self._links.plan.shards
        return list(range(shards)) if request.stream < 0 else [request.stream % shards]

    def _fetch(self, request: Request, episodes: bool) -> _Drawn:
        while True:
            with suppress(MissingRowError):  # A writer overtook a proposal.
                if (drawn := self._attempt(request, episodes)) is not None:
                    return drawn

    def _attempt(self, request: Request, episodes: bool) -> _Drawn | None:
        links, wanted, sources = self._links, max(1, request.n), self._sources(request)
        is_weighted = links.plan.alpha is not None and not episodes
        options = _options(request) | {"episodes": episodes}
        hints = self._greatest_elsewhere()
        calls = {s: ("propose", wanted, options, hints.get(s), len(sources) == 1) for s in sources}
        if is_weighted:  # The least mass may be on any shard.
            for shard in set(range(links.plan.shards)) - set(sources):
                calls[shard] = "propose", 0, {"stream": None}, hints.get(shard), False
        answers = links.each(calls, links.skips)
        if answers.keys().isdisjoint(sources):
            raise links.lost(sources[0], "no other shard can give this draw")
        shards, proposals = list(answers), [proposal for proposal, _ in answers.values()]
        if is_weighted:
            self._greatest = {
                s: p.greatest_priority for s, p in zip(shards, proposals, strict=True)
            }

        times = np.concatenate([proposal.times for proposal in proposals])
        if len(times) < wanted:
            what = "complete episodes" if episodes else (request.window or Window()).name
            what += " with a priority above zero" * is_weighted
            raise too_few(request.n, 0 if request.replace else len(times), request.stream, what)
        earliest = np.argsort(times, kind="stable")[:wanted]
        owners = np.repeat(shards, [len(proposal.times) for proposal in proposals])[earliest]
        places = links.plan.routes(owners)
        if len(sources) == 1:
            parts = {shard: answers[shard][1] for shard in sources}
        else:
            accepts = {s: ("accept", answers[s][0], len(each)) for s, each in places.items()}
            if len(parts := links.each(accepts, links.skips)) < len(places):
                return None
        least = min(proposal.least_mass for proposal in proposals)
        masses = np.concatenate([proposal.masses for proposal in proposals])[earliest]
        ratios = np.minimum(least / masses, 1) if is_weighted else None
        return _Drawn(list(parts.values()), list(places.values()), ratios)

    def _greatest_elsewhere(self) -> dict[int, float]:
        """For the shards to give to new rows, where it exceeds their own."""
        known = self._greatest
        *_, second, first = sorted([0.0, 0.0, *known.values()])
        return {shard: second if own == first else first for shard, own in known.items()}


def _options(request: Request) -> dict[str, Any]:
    options = {name: getattr(request, name) for name in ("n_step", "gamma", "replace", "fields")}
    options["stream"] = None if request.stream < 0 else request.stream
    return options | (request.window._asdict() if request.window else {})
