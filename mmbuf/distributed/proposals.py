"""Drawing from several buffers as from one: each proposes a timed draw, as `sampling/choice.py`
explains, and reads the part of it that is accepted."""

from typing import NamedTuple

import numpy as np

from ..buffer import ReplayBuffer
from ..errors import ArgumentError, MissingRowError
from ..fields.values import Batch
from ..sampling.choice import NOTHING, Choice
from ..sampling.request import Request
from ..storage.files.state import LAST_CLEARING


class Proposal(NamedTuple):
    """Draws that have been chosen but not read."""

    request: Request
    choice: Choice  # by ascending time; fewer than were asked for if there is too little
    least_mass: float  # of the whole buffer, above zero; or infinity
    greatest_priority: float  # of the whole buffer, or zero
    last_clearing: int
    lineage: str


def propose(buffer: ReplayBuffer, request: Request) -> Proposal:
    choice, extremes = NOTHING, (np.inf, 0.0)
    with (handle := buffer._handle).lock():
        origin = last_clearing(buffer), handle.store.manifest.lineage
        if handle.store.layout is not None and request.n:
            choice = handle.drawing(request).chooser.choose_up_to(request, timed=True)
        if (priorities := handle.store.priorities) is not None:
            extremes = priorities.extremes()
        return Proposal(request, choice, *extremes, *origin)


def accept(buffer: ReplayBuffer, proposal: Proposal, count: int) -> Batch:
    """Read the first `count` of this buffer's proposal. The batch has no `_weight`."""
    with (handle := buffer._handle).lock():
        if proposal.lineage != handle.store.manifest.lineage:
            raise ArgumentError("only the buffer that made a proposal can accept it")
        batcher = handle.drawing(proposal.request)
        plan = batcher.plan(proposal.request, proposal.choice.only(slice(count)))
        if (batch := batcher.assembler.assemble(plan)) is None:
            raise MissingRowError("some of the proposed transitions have been evicted")
        return batch


def last_clearing(buffer: ReplayBuffer) -> int:
    """A number that each `clear` changes. It does not wait for another thread's turn."""
    with (handle := buffer._handle).reading():
        return int(handle.store.state.header[LAST_CLEARING])
