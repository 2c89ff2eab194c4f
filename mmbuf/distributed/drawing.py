"""Drawing from all the shards as from one buffer.

Each shard proposes `n` timed draws, as `sampling/choice.py` explains, and then reads those that are
among the `n` earliest of all. The shard's side comes first here, and needs no Ray.
"""

import itertools
import uuid
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..batching.prefetch import Job, PrefetchedBatch, ahead
from ..batching.tensors import Device
from ..buffer import ReplayBuffer
from ..errors import Error, MissingRowError, NotEnoughDataError
from ..fields import trees
from ..fields.values import Batch, Bools, Floats, Int64s
from ..sampling.choice import NOTHING, Choice
from ..sampling.request import Request
from ..storage.files.state import LAST_CLEARING
from ..storage.format.ids import ALL_STREAMS, serials_and_streams
from ..storage.kernels.sum_tree import weigh

if TYPE_CHECKING:
    from .client import ShardClient

_MOST_COPIES = 2  # A batch is copied only shortly before it is due, so that memory is reused.


class Proposal(NamedTuple):
    """Draws that have been chosen but not read."""

    request: Request
    choice: Choice  # by ascending time; fewer than were asked for if there is too little
    least_mass: float  # of the whole shard, above zero; or infinity
    greatest_priority: float  # of the whole shard, or zero
    last_clearing: int


def propose(buffer: ReplayBuffer, request: Request) -> Proposal:
    handle, choice, extremes = buffer._handle, NOTHING, (np.inf, 0.0)
    with handle.lock():
        clearing = last_clearing(buffer)
        if handle.store.layout is not None and request.n:
            choice = handle.drawing(request).chooser.choose_up_to(request, timed=True)
        if (priorities := handle.store.priorities) is not None:
            extremes = priorities.extremes()
        return Proposal(request, choice, *extremes, clearing)


def accept(buffer: ReplayBuffer, proposal: Proposal, count: int) -> Batch:
    """Read the first `count` of this buffer's proposal. The batch has no `_weight`."""
    with buffer._handle.lock():
        batcher = buffer._handle.drawing(proposal.request)
        plan = batcher.plan(proposal.request, proposal.choice.only(slice(count)))
        if (batch := batcher.assembler.assemble(plan)) is None:
            raise MissingRowError("some of the proposed transitions have been evicted")
        return batch


def last_clearing(buffer: ReplayBuffer) -> int:
    """A number that each `clear` changes. It does not wait for another thread's call."""
    with buffer._handle.reading():
        return int(buffer._handle.store.state.header[LAST_CLEARING])


class PriorityHint(NamedTuple):
    """The greatest priority on the other shards, which a shard may give to its new rows."""

    last_clearing: int  # of the shard that is told; a later one puts the hint out of date
    greatest: float

    def exceeds_own(self, buffer: ReplayBuffer) -> bool:
        if not self.greatest or self.last_clearing != last_clearing(buffer):
            return False
        return self.greatest > propose(buffer, Request(0)).greatest_priority


class ShardPass:
    """One shard's shuffled pass over its `rows`, handed out in pieces of any size."""

    def __init__(self, buffer: ReplayBuffer, request: Request) -> None:
        self._handle, self._request = buffer._handle, request
        with self._handle.lock():
            self._batcher = self._handle.drawing(request)
            self.rows = self._batcher.index.rows(request.stream).total
            self._choices = self._batcher.chooser.shuffled_pass(request)
            self._waiting = next(self._choices, NOTHING)  # The first fixes its rows.

    def take(self, count: int) -> Batch | None:
        """None once it is over."""
        batcher, waiting, batch = self._batcher, self._waiting, None
        with self._handle.lock():
            while batch is None:  # A writer may overtake the rows that were chosen.
                waiting = waiting.only(batcher.index.holds(waiting.starts))
                while waiting.size < count and (more := next(self._choices, None)) is not None:
                    waiting = waiting.joined(more)
                plan = batcher.plan(self._request, waiting.only(slice(count)))
                batch = batcher.assembler.assemble(plan)
        self._waiting = waiting.only(slice(count, None))
        return batch if waiting.size else None


class _Draw(NamedTuple):
    """The shards' rows, still in Ray's object store, and their ascending places in the draw."""

    parts: list[Batch]
    places: list[Int64s]
    masses: Floats | None  # for each place; None without priorities
    least_mass: float
    clearings: dict[int, int]  # the last of each shard that gave rows

    def batch(self, start: int, stop: int, beta: float) -> Batch:
        cuts = [slice(*np.searchsorted(each, [start, stop])) for each in self.places]
        parts = [trees.rows_of(part, cut) for part, cut in zip(self.parts, cuts, strict=True)]
        places = [each[cut] - start for each, cut in zip(self.places, cuts, strict=True)]
        batch = joined(parts, places)
        if self.masses is not None:
            batch["_weight"] = np.empty(stop - start, np.float32)
            weigh(self.masses[start:stop], self.least_mass, beta, batch["_weight"])
        return batch


class ShardedSampler:
    """The caller's side. Threads may share it."""

    def __init__(self, client: "ShardClient", seed: int | None) -> None:
        self._client, self._sharding = client, client.sharding
        self._random = np.random.default_rng(seed)
        self._hints: dict[int, PriorityHint] = {}  # as of the last draw

    def sample(self, request: Request) -> Batch:
        return self._draw(request).batch(0, request.n, request.beta)

    def batches(
        self,
        request: Request,
        beta: Callable[[int], float],
        epochs: int | None,
        prefetch: int,
        device: Device | None,
    ) -> Generator[Batch, None, None]:
        if epochs is None:
            depth = min(prefetch, _MOST_COPIES)
            jobs = self._endless_jobs(request, beta, prefetch, prefetch - depth)
        else:
            depth, jobs = prefetch, self._epoch_jobs(request, epochs)
        with closing(jobs):
            yield from ahead(jobs, depth, device)

    def _draw(self, request: Request) -> _Draw:
        while True:
            with suppress(MissingRowError):  # A writer overtook a proposal.
                if (draw := self._try_draw(request)) is not None:
                    return draw

    def _try_draw(self, request: Request) -> _Draw | None:
        """None if a shard was lost, and skipped, between proposing and reading."""
        client, sources = self._client, self._sources(request)
        is_weighted = self._sharding.alpha is not None and not request.whole_episodes
        asked = request._replace(n=max(1, request.n))  # Even for none, there must be something.
        calls = {s: ("propose", asked, self._hints.get(s), len(sources) == 1) for s in sources}
        if is_weighted:  # The least mass may be on any shard.
            for shard in set(range(self._sharding.shards)) - set(sources):
                calls[shard] = "propose", Request(0), self._hints.get(shard), False
        answers = client.each(calls, client.skips_lost)
        if answers.keys().isdisjoint(sources):
            raise client.lost(sources[0], "no other shard can give this draw")
        proposals = {shard: proposal for shard, (proposal, _) in answers.items()}
        if is_weighted:
            self._hints = _priority_hints(proposals)

        choices = [proposal.choice for proposal in proposals.values()]
        times = np.concatenate([choice.times for choice in choices])
        if len(times) < asked.n:
            raise request.too_few(len(times), is_weighted)
        earliest = np.argsort(times, kind="stable")[: asked.n]
        owners = np.repeat(list(proposals), [choice.size for choice in choices])[earliest]
        places = self._sharding.routes(owners)
        if len(sources) == 1:
            parts = {shard: answers[shard][1] for shard in sources}
        else:
            accepts = {s: ("accept", proposals[s], len(each)) for s, each in places.items()}
            if len(parts := client.each(accepts, client.skips_lost)) < len(places):
                return None
        masses = np.concatenate([choice.masses for choice in choices])[earliest]
        return _Draw(
            list(parts.values()),
            list(places.values()),
            masses if is_weighted else None,
            min(proposal.least_mass for proposal in proposals.values()),
            {shard: proposals[shard].last_clearing for shard in places},
        )

    def _endless_jobs(
        self, request: Request, beta: Callable[[int], float], prefetch: int, lead: int
    ) -> Generator[Job, None, None]:
        """Draws are `lead` batches ahead of the jobs. While a shard reads one, another travels.

        Much of a call's cost is fixed, so where there is room, a draw is cut into several batches.
        """
        n, per_draw = request.n, max(1, (prefetch + 1) // 3) if request.replace else 1

        def read(unused: list[tuple[Future[_Draw], int]], beta: float) -> PrefetchedBatch:
            self._client.require_open()
            future, start = unused.pop() if unused else (None, 0)  # Run again, it draws afresh.
            draw = self._draw(request) if future is None else future.result()
            return self._watched(draw.batch(start, start + n, beta), draw.clearings)

        if prefetch == 0:
            yield from (partial(read, [], beta(number)) for number in itertools.count())
        threads = ThreadPoolExecutor(prefetch, "mmbuf-batches")
        asked: deque[tuple[Future[_Draw], int]] = deque()  # each batch's draw, and its start there
        try:
            for number in itertools.count():
                while len(asked) + per_draw <= lead + 1:
                    future = threads.submit(self._draw, request._replace(n=n * per_draw))
                    asked.extend((future, start) for start in range(0, n * per_draw, n))
                yield partial(read, [asked.popleft()], beta(number))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _epoch_jobs(self, request: Request, epochs: int) -> Generator[Job, None, None]:
        """Each shard makes a pass of its own, and gives to a batch by the rows that it has left.

        Only the answers tell when a pass is over, so its last few jobs find nothing.
        """
        client, sources = self._client, self._sources(request)

        def read(name: str, left: Int64s, done: list[PrefetchedBatch]) -> PrefetchedBatch:
            if done and (batch := done[0].batch):  # Run again, it drops what was cleared.
                is_held = self._are_held(batch)
                return PrefetchedBatch(
                    trees.rows_of(batch, is_held) if is_held.any() else None, lambda: False
                )
            done.append(self._continue_pass(name, left, request.n))
            return done[0]

        for _ in range(epochs):
            name, left = uuid.uuid4().hex, np.zeros(self._sharding.shards, np.int64)
            try:
                for shard in sources:
                    with suppress(NotEnoughDataError):
                        call = "begin_pass", name, request, client.lifeline()
                        left[shard] = client.each({shard: call}, client.skips_lost).get(shard, 0)
                if not left.any():
                    raise request.too_few(0)
                while left.any():
                    yield partial(read, name, left, [])
            finally:
                with suppress(Error):
                    client.attempt(dict.fromkeys(sources, ("end_pass", name)), patient=False)

    def _continue_pass(self, name: str, left: Int64s, wanted: int) -> PrefetchedBatch:
        """The next batch. It counts down each shard's rows in `left`."""
        parts: list[Batch] = []
        clearings: dict[int, int] = {}
        while count := min(wanted, left.sum()):
            ranks = self._random.choice(left.sum(), count, replace=False)
            shares = np.bincount(np.searchsorted(np.cumsum(left), ranks, "right")).tolist()
            calls = {s: ("continue_pass", name, share) for s, share in enumerate(shares) if share}
            answers = self._client.each(calls, self._client.skips_lost)
            for shard in calls:
                part, clearing = answers.get(shard, (None, 0))
                if part is None:
                    left[shard] = 0
                    continue
                parts.append(part)
                clearings.setdefault(shard, clearing)
                left[shard] -= len(part["_id"])
                wanted -= len(part["_id"])
        if not parts:
            return PrefetchedBatch(None, lambda: False)
        ends = np.cumsum([len(part["_id"]) for part in parts])
        places = np.split(self._random.permutation(ends[-1]), ends[:-1])
        return self._watched(joined(parts, places), clearings)

    def _watched(self, batch: Batch, clearings: dict[int, int]) -> PrefetchedBatch:
        """Any client may clear rows before the batch is due, so only the shards can tell."""

        def is_stale() -> bool:
            is_unchanged = self._client.last_clearings(clearings).items() <= clearings.items()
            return not is_unchanged and not self._are_held(batch).all()

        return PrefetchedBatch(batch, is_stale)

    def _are_held(self, batch: Batch) -> Bools:
        """Rows go oldest first, so a window is held while its first row is."""
        sharding, ids = self._sharding, batch["_id"]
        firsts = ids if ids.ndim == 1 else ids[:, 0]
        serials, streams = serials_and_streams(sharding.ids.resolve(firsts))
        calls = dict.fromkeys(sharding.routes(streams), ("bounds",))
        oldest = np.zeros(sharding.streams, np.int64)
        for shard, (own, _) in self._client.each(calls, self._client.skips_lost).items():
            oldest[shard :: sharding.shards] = own
        return serials >= oldest[streams]

    def _sources(self, request: Request) -> list[int]:
        shards = self._sharding.shards
        return list(range(shards)) if request.stream == ALL_STREAMS else [request.stream % shards]


def _priority_hints(proposals: dict[int, Proposal]) -> dict[int, PriorityHint]:
    *_, second, first = sorted([0.0, 0.0, *(each.greatest_priority for each in proposals.values())])
    return {
        shard: PriorityHint(own.last_clearing, second if own.greatest_priority == first else first)
        for shard, own in proposals.items()
    }


def joined(parts: Sequence[Batch], places: Sequence[Int64s]) -> Batch:
    """A batch with each part's rows at its `places`. Episodes are padded to the longest.

    Its arrays are new, since those in Ray's object store are read-only.
    """
    size = sum(len(part["_id"]) for part in parts)
    leaves = [dict(trees.walk(part)) for part in parts]
    # A lone part keeps its order, since a slice is copied faster.
    targets: Sequence[Any] = places if len(parts) > 1 else [slice(None)]

    def join(keys: trees.Keys, first: Any) -> Any:
        arrays = [each[keys] for each in leaves]
        shapes = {array.shape[1:] for array in arrays}
        whole = np.empty((size, *max(shapes)), first.dtype)
        if len(shapes) > 1 or first.dtype.names:  # Copying skips the gaps in a record.
            whole.view(np.uint8)[...] = 0xFF if keys == ("_id",) else 0
        for target, array in zip(targets, arrays, strict=True):
            steps = [slice(length) for length in array.shape[1:2]]
            whole[(target, *steps)] = array
        return whole

    batch: Batch = trees.transform(parts[0], join)
    return batch
