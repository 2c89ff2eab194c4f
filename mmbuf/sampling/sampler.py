"""From a request for a batch to the plan for reading it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..arguments import real_number, switch, whole_number
from ..storage import episodes
from ..storage.kernels.gather import DRAWABLE_ONLY
from ..storage.kernels.tables import OK, Int64s
from ..storage.reader import Reader
from .assembly import Assembler, Plan
from .choice import Choice, Chooser, Window
from .episodes import choose_episodes
from .priorities import Priorities
from .selection import Batch, Names, field_names

MOST_ROWS = 1 << 31  # in one batch; with the largest rows, its size still fits an int64


class Request(NamedTuple):
    """Checked arguments. A `window` of None asks for transitions; a `stream` of -1, for all."""

    n: int
    window: Window | None
    n_step: int | None
    gamma: float
    replace: bool
    stream: int
    fields: Names | None

    @classmethod
    def checked(
        cls,
        n: Any,
        window: Window | None,
        n_step: Any,
        gamma: Any,
        replace: bool,
        stream: int,
        fields: Iterable[str] | None,
    ) -> "Request":
        n = whole_number("n", n, 0, MOST_ROWS)
        if window is not None:
            length = whole_number("length", window.length, 1, MOST_ROWS // max(1, n))
            window = Window(
                length, switch("pad", window.pad), switch("cross_episodes", window.cross_episodes)
            )
        n_step = None if n_step is None else whole_number("n_step", n_step, 1, MOST_ROWS)
        names = None if fields is None else field_names(fields)
        gamma, replace = real_number("gamma", gamma, 1), switch("replace", replace)
        return tuple.__new__(cls, (n, window, n_step, gamma, replace, stream, names))  # quicker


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
