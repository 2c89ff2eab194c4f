"""From a request to a batch: choose the windows, plan which rows to read, and assemble them."""

import numpy as np

from ..fields.values import Batch
from ..sampling.choice import Choice, Chooser
from ..sampling.request import Names, Request, Window
from ..storage.index import Index
from ..storage.read.reader import Reader
from .assembly import Assembler, BatchPlan


class Batcher:
    """Not thread-safe."""

    def __init__(self, index: Index, reader: Reader) -> None:
        self.index, self.chooser, self.assembler = index, Chooser(index), Assembler(reader)

    def sample(self, request: Request) -> Batch:
        batch = None
        if not (request.window or request.n_step or request.whole_episodes or request.shares):
            batch = self._sample_quickly(request)
        while batch is None:  # A writer may overtake the rows that were chosen.
            batch = self.assembler.assemble(self.draw(request))
        return batch

    def draw(self, request: Request) -> BatchPlan:
        choice = self.chooser.choose(request)
        plan = self.plan(request, choice)
        if request.whole_episodes:
            return plan
        return plan._replace(
            weights=self.chooser.selector(request).weights(choice.masses, request.beta)
        )

    def plan(self, request: Request, choice: Choice) -> BatchPlan:
        ids, window, mask, steps = choice.starts, request.window, None, None
        row_keys: Names = ("_first", "_has_next") if window and window.cross_episodes else ()
        if request.whole_episodes:
            window, row_keys = Window(int(choice.counts.max(initial=0)), pad=True), ("_has_next",)
        if window is not None:
            offsets = np.arange(window.length)
            if window.pad:
                mask = offsets < choice.counts[:, np.newaxis]
                offsets = np.minimum(offsets, choice.counts[:, np.newaxis] - 1)
            ids = ids[:, np.newaxis] + offsets
        if request.n_step is not None:
            steps = np.maximum(self.index.reach(ids.ravel(), request.n_step), 1)
        return BatchPlan(ids, request.fields, row_keys, mask, steps, request.gamma)

    def _sample_quickly(self, request: Request) -> Batch | None:
        """The same transitions as `draw` gives, in a third of the time, if no candidate is
        rejected. The gather finds that out as it copies. Otherwise it takes its draw back."""
        selector, random = self.chooser.selector(request), self.index.random.state
        before = random.item()
        drawn = selector.draw(request.n, request.replace, request.stream, 0) if request.n else None
        if drawn is not None and len(drawn[0]) == request.n:
            batch = self.assembler.assemble_if_drawable(drawn[0], request.fields)
            if batch is not None:
                if (weights := selector.weights(drawn[1], request.beta)) is not None:
                    batch["_weight"] = weights
                return batch
        random[0] = before
        return None
