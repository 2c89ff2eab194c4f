"""Drawing from all the shards as from one buffer."""

import itertools
import uuid
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...batching.prefetch import Job, Read, ahead
from ...batching.tensors import Device
from ...distributed.proposals import Proposal
from ...errors import Error, MissingRowError, NotEnoughDataError
from ...fields.values import Int64s
from ...sampling.request import Request
from ...storage.format.ids import serials_and_streams
from ..common import rows_of
from ._batches import Batch, first_ids, joined
from ._links import LAST_CLEARING, Links, require_own_ray
from ._shard import Hint

_MOST_COPIES = 2  # A batch is copied only shortly before it is due, so that memory is reused.


class _Drawn(NamedTuple):
    """The shards' rows, still in Ray's object store, and their ascending places in the draw."""

    parts: list[Batch]
    places: list[Int64s]
    ratios: Any  # for each place, the least mass over its own; None without priorities
    clearings: dict[int, int]  # the last of each shard that gave rows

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
        self._hints: dict[int, Hint] = {}  # as of the last draw

    def draw(self, request: Request) -> Batch:
        return self._fetch(request).batch(0, request.n, request.beta)

    def batches(
        self,
        request: Request,
        beta: Callable[[int], float],
        epochs: int | None,
        random: np.random.Generator,
        prefetch: int,
        device: Device | None,
    ) -> Generator[Batch, None, None]:
        if epochs is None:
            depth = min(prefetch, _MOST_COPIES)
            jobs = self._endless(request, beta, prefetch, prefetch - depth)
        else:
            depth, jobs = prefetch, self._passes(request, epochs, random)
        with closing(jobs):
            yield from ahead(jobs, depth, device)

    def _endless(
        self, request: Request, beta: Callable[[int], float], prefetch: int, lead: int
    ) -> Generator[Job, None, None]:
        """Draws are `lead` batches ahead of the jobs. While a shard reads one, another travels.

        Much of a call's cost is fixed, so where there is room, a draw is cut into several batches.
        """
        n, size = request.n, max(1, (prefetch + 1) // 3) if request.replace else 1

        def read(pieces: list[tuple[Future[_Drawn], int]], beta: float) -> Read:
            require_own_ray()
            draw, start = pieces.pop() if pieces else (None, 0)  # Run again, it draws afresh.
            drawn = self._fetch(request) if draw is None else draw.result()
            return self._read(drawn.batch(start, start + n, beta), drawn.clearings)

        if prefetch == 0:
            yield from (partial(read, [], beta(number)) for number in itertools.count())
        fetchers = ThreadPoolExecutor(prefetch, "mmbuf-batches")
        asked: deque[tuple[Future[_Drawn], int]] = deque()
        try:
            for number in itertools.count():
                while len(asked) + size <= lead + 1:
                    draw = fetchers.submit(self._fetch, request._replace(n=n * size))
                    asked.extend((draw, start) for start in range(0, n * size, n))
                yield partial(read, [asked.popleft()], beta(number))
        finally:
            fetchers.shutdown(wait=False, cancel_futures=True)

    def _passes(
        self, request: Request, epochs: int, random: np.random.Generator
    ) -> Generator[Job, None, None]:
        """Each shard makes a pass of its own, and gives to a batch by the rows that it has left.

        Only the answers tell when a pass is over, so its last few jobs find nothing.
        """
        links, sources = self._links, self._sources(request)

        def read(name: str, left: Int64s, done: list[Read]) -> Read:
            if done and (batch := done[0].batch):  # Run again, it drops what was cleared.
                is_held = self._are_held(batch)
                return Read(rows_of(batch, is_held) if is_held.any() else None, bool)
            done.append(self._next_of_pass(name, left, request.n, random))
            return done[0]

        for _ in range(epochs):
            name, left = uuid.uuid4().hex, np.zeros(links.plan.shards, np.int64)
            try:
                for shard in sources:
                    with suppress(NotEnoughDataError):
                        call = "begin_pass", name, request.n, _options(request), links.pulse()
                        left[shard] = links.each({shard: call}, links.skips).get(shard, 0)
                if not left.any():
                    raise request.too_few(0)
                while left.any():
                    yield partial(read, name, left, [])
            finally:
                with suppress(Error):
                    links.attempt(dict.fromkeys(sources, ("end_pass", name)), patient=False)

    def _next_of_pass(
        self, name: str, left: Int64s, wanted: int, random: np.random.Generator
    ) -> Read:
        parts: list[Batch] = []
        clearings: dict[int, int] = {}
        while count := min(wanted, left.sum()):
            ranks = random.choice(left.sum(), count, replace=False)
            shares = np.bincount(np.searchsorted(np.cumsum(left), ranks, "right")).tolist()
            calls = {s: ("continue_pass", name, share) for s, share in enumerate(shares) if share}
            answers = self._links.each(calls, self._links.skips)
            for shard in calls:
                part, clearing = answers.get(shard, (None, 0))
                if part is None:
                    left[shard] = 0
                else:
                    parts.append(part)
                    clearings.setdefault(shard, clearing)
                    left[shard], wanted = left[shard] - len(part["_id"]), wanted - len(part["_id"])
        if not parts:
            return Read(None, bool)
        sizes = np.cumsum([len(part["_id"]) for part in parts])
        batch = joined(parts, np.split(random.permutation(sizes[-1]), sizes[:-1]))
        return self._read(batch, clearings)

    def _read(self, batch: Batch, clearings: dict[int, int]) -> Read:
        """Any client may have cleared rows, so only the shards can tell."""

        def is_stale() -> bool:
            now = self._links.each(dict.fromkeys(clearings, LAST_CLEARING), self._links.skips)
            return not (now.items() <= clearings.items() or self._are_held(batch).all())

        return Read(batch, is_stale)

    def _are_held(self, batch: Batch) -> Any:
        links, plan = self._links, self._links.plan
        serials, streams = serials_and_streams(plan.ids.resolve(first_ids(batch)))
        calls, oldest = (
            dict.fromkeys(plan.routes(streams), ("bounds",)),
            np.zeros(plan.streams, int),
        )
        for shard, bounds in links.each(calls, links.skips).items():
            oldest[shard :: plan.shards] = bounds[0]
        return serials >= oldest[streams]

    def _sources(self, request: Request) -> list[int]:
        shards = self._links.plan.shards
        return list(range(shards)) if request.stream < 0 else [request.stream % shards]

    def _fetch(self, request: Request) -> _Drawn:
        while True:
            with suppress(MissingRowError):  # A writer overtook a proposal.
                if (drawn := self._attempt(request)) is not None:
                    return drawn

    def _attempt(self, request: Request) -> _Drawn | None:
        links, wanted, sources = self._links, max(1, request.n), self._sources(request)
        is_weighted = links.plan.alpha is not None and not request.whole_episodes
        hints, asked = self._hints, request._replace(n=wanted)
        calls = {s: ("propose", asked, hints.get(s), len(sources) == 1) for s in sources}
        if is_weighted:  # The least mass may be on any shard.
            for shard in set(range(links.plan.shards)) - set(sources):
                calls[shard] = "propose", Request(0), hints.get(shard), False
        answers = links.each(calls, links.skips)
        if answers.keys().isdisjoint(sources):
            raise links.lost(sources[0], "no other shard can give this draw")
        shards, proposals = list(answers), [proposal for proposal, _ in answers.values()]
        if is_weighted:
            self._hints = _hints(dict(zip(shards, proposals, strict=True)))

        times = np.concatenate([proposal.choice.times for proposal in proposals])
        if len(times) < wanted:
            raise request.too_few(len(times), is_weighted)
        earliest = np.argsort(times, kind="stable")[:wanted]
        owners = np.repeat(shards, [proposal.choice.size for proposal in proposals])[earliest]
        places = links.plan.routes(owners)
        if len(sources) == 1:
            parts = {shard: answers[shard][1] for shard in sources}
        else:
            accepts = {s: ("accept", answers[s][0], len(each)) for s, each in places.items()}
            if len(parts := links.each(accepts, links.skips)) < len(places):
                return None
        least = min(proposal.least_mass for proposal in proposals)
        masses = np.concatenate([proposal.choice.masses for proposal in proposals])[earliest]
        ratios = np.minimum(least / masses, 1) if is_weighted else None
        clearings = {shard: answers[shard][0].last_clearing for shard in places}
        return _Drawn(list(parts.values()), list(places.values()), ratios, clearings)


def _hints(proposals: dict[int, Proposal]) -> dict[int, Hint]:
    """For the shards to give to new rows, where it exceeds their own."""
    *_, second, first = sorted([0.0, 0.0, *(each.greatest_priority for each in proposals.values())])
    return {
        shard: (own.last_clearing, second if own.greatest_priority == first else first)
        for shard, own in proposals.items()
    }


def _options(request: Request) -> dict[str, Any]:
    options = {name: getattr(request, name) for name in ("n_step", "gamma", "replace", "fields")}
    options["stream"] = None if request.stream < 0 else request.stream
    return options | (request.window._asdict() if request.window else {})
