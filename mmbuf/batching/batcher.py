"""From a request for a batch to the plan for reading it."""

import numpy as np

from ..fields.values import Batch, Int64s
from ..sampling.choice import Choice, Chooser
from ..sampling.episodes import choose_episodes
from ..sampling.request import Request, Window
from ..storage.kernels.gather import DRAWABLE_ONLY
from ..storage.kernels.tables import OK
from ..storage.priorities import Priorities
from ..storage.read import episodes
from ..storage.read.reader import Reader
from .assembly import Assembler, Plan


class Sampler:
    """Not thread-safe."""

    def __init__(self, reader: Reader, random: Int64s, alpha: float | None) -> None:
        self.reader, self.assembler, self.random = reader, Assembler(reader), random
        self.priorities = None if alpha is None else Priorities(reader, alpha)
        self.chooser = Chooser(reader, random, self.priorities)

    def quick(self, request: Request, beta: float) -> Batch | None:
        """Transitions in two kernel calls. None if they meet anything out of the way."""
        n, _, _, _, replace, stream, fields = request
        selection = self.assembler.selection(fields)
        if self.priorities is None:
            ids = self.chooser.uniform(n, replace, stream)
        elif replace and (drawn := self.priorities.draw(n, stream, self.random)):
            ids, masses = drawn
        else:
            return None
        if ids is None:
            return None
        status, _, arrays = self.reader.attempt(ids, selection.columns, DRAWABLE_ONLY)
        if status != OK:
            return None
        batch = selection.batch(ids, arrays)
        if self.priorities is not None:
            batch["_weight"] = self.priorities.weights(masses, beta)
        return batch

    def sample(self, request: Request, beta: float) -> Batch:
        while (batch := self.assembler.assemble(self.draw(request, beta))) is None:
            pass
        return batch

    def sample_episodes(self, request: Request) -> Batch:
        while True:
            choice = choose_episodes(
                self.reader.files, self.chooser, request.n, request.replace, request.stream
            )
            if (batch := self.assembler.assemble(self.plan_episodes(request, choice))) is not None:
                return batch

    def plan_episodes(self, request: Request, choice: Choice) -> Plan:
        window = Window(int(choice.counts.max(initial=0)), pad=True)
        return self.plan(request._replace(window=window), choice)._replace(marks=("_has_next",))

    def draw(self, request: Request, beta: float) -> Plan:
        window = request.window or Window()
        choice = self.chooser.choose(request.n, window, request.replace, request.stream)
        plan = self.plan(request, choice)
        if self.priorities is None:
            return plan
        return plan._replace(weights=self.priorities.weights(choice.masses, beta))

    def plan(self, request: Request, choice: Choice) -> Plan:
        ids, window, mask, steps = choice.starts, request.window, None, None
        if window is not None:
            offsets = np.arange(window.length)
            if window.pad:
                mask = offsets < choice.counts[:, np.newaxis]
                offsets = np.minimum(offsets, choice.counts[:, np.newaxis] - 1)
            ids = ids[:, np.newaxis] + offsets
        if request.n_step is not None:
            steps = np.maximum(episodes.reaches(self.reader.files, ids.ravel(), request.n_step), 1)
        marks = ("_first", "_has_next") if window and window.cross_episodes else ()
        return Plan(ids, request.fields, marks, mask, steps, request.gamma)
