"""`ReplayBuffer.batches`: reading ahead on a background thread."""

import inspect
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .arguments import real_number
from .handle import Handle
from .sampling.assembly import Assembler, Plan
from .sampling.choice import Window
from .sampling.epochs import shuffled_pass, still_held
from .sampling.sampler import Request
from .sampling.selection import Batch
from .storage.reader import Reader

Beta = float | Callable[[int], float] | Callable[[], float]


def beta_schedule(beta: Beta) -> Callable[[int], float]:
    """A checked beta for each batch's number. A callable is given that, if it takes it."""
    if not callable(beta):
        constant = real_number("beta", beta)
        return lambda _: constant
    call: Callable[..., float] = beta
    try:
        inspect.signature(call).bind(0)
    except (TypeError, ValueError):
        return lambda _: real_number("beta", call())
    return lambda number: real_number("beta", call(number))


def read_batches(
    handle: Handle, request: Request, beta: Callable[[int], float], epochs: int | None
) -> Iterator[Batch]:
    """The batches in turn. The handle's lock is held to choose rows, but not to read them, so
    `add` and `update_priorities` do not wait for the disk on this thread's behalf."""
    with handle.turn():
        sampler = handle.sampler(request.stream)
        assembler = Assembler(Reader(sampler.reader.files))

    def assemble(plan: Plan) -> Batch | None:
        with handle.reading():
            return assembler.assemble(plan)

    if epochs is None:
        for number in itertools.count():
            batch, this_beta = None, beta(number)
            while batch is None:
                with handle.turn():
                    plan = handle.sampler().draw(request, this_beta)
                batch = assemble(plan)
            yield batch

    window = request.window or Window()
    for _ in range(epochs or 0):
        files, chooser = sampler.reader.files, sampler.chooser
        choices = shuffled_pass(files, chooser, request.n, window, request.stream)
        while True:
            with handle.turn():
                handle.sampler()  # which raises if the buffer has been closed
                if (choice := next(choices, None)) is None:
                    break
                plan = sampler.plan(request, choice)
            while (batch := assemble(plan)) is None:  # Leave out the rows that are gone.
                with handle.turn():
                    choice = still_held(handle.sampler().reader.files, choice)
                    plan = sampler.plan(request, choice)
            if np.size(plan.ids):
                yield batch


def ahead(batches: Iterator[Batch], depth: int) -> Generator[Batch, None, None]:
    """Yield from `batches` while a thread makes the next `depth` of them."""
    if depth == 0:
        yield from batches
        return
    thread = ThreadPoolExecutor(1, "mmbuf-batches")
    try:
        pending = deque(thread.submit(next, batches, None) for _ in range(depth))
        while (batch := pending.popleft().result()) is not None:
            pending.append(thread.submit(next, batches, None))
            yield batch
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
