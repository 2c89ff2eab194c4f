"""`ReplayBuffer.batches`: reading ahead on a background thread."""

import inspect
import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from ..arguments import real_number
from ..errors import NotEnoughDataError
from ..fields.values import Batch
from ..handle import Handle
from ..sampling.choice import Choice
from ..sampling.epochs import shuffled_pass
from ..sampling.request import Request, Window
from ..storage.files.state import LAST_CLEARING
from ..storage.read.reader import Reader
from .assembly import Assembler, Plan
from .batcher import Sampler
from .tensors import Device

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


class Read(NamedTuple):
    """What a job returns. The batch is None if none of its rows are left."""

    batch: Batch | None
    is_stale: Callable[[], bool]  # whether some of its rows have been cleared since


Job = Callable[[], Read]  # It may be run again, on any thread, to replace a stale batch.


def batch_jobs(
    handle: Handle, request: Request, beta: Callable[[int], float], epochs: int | None
) -> Iterator[Job]:
    """A job for each batch. The handle's lock is held to choose rows, but not to read them, so
    `add` and `update_priorities` do not wait for the disk on a job's behalf."""
    with handle.lock():
        sampler = handle.drawing(request)
        assembler = Assembler(Reader(sampler.reader.files))

    def read(make_plan: Callable[[Sampler], Plan]) -> Read:
        batch = None
        while batch is None:
            with handle.lock():
                clearing = handle.store.state.header.item(LAST_CLEARING)
                plan = make_plan(handle.drawing(request))
            with handle.reading():
                _ = handle.store
                batch = assembler.assemble(plan)

        def is_stale() -> bool:
            with handle.reading():
                state = handle.store.state
                return state.header[LAST_CLEARING] != clearing and not state.holds(plan.ids).all()

        return Read(batch if plan.ids.size else None, is_stale)

    def drawn(beta: float, sampler: Sampler) -> Plan:
        return sampler.draw(request, beta)

    def chosen(choice: Choice, sampler: Sampler) -> Plan:
        return sampler.plan(request, choice.only(sampler.reader.files.state.holds(choice.starts)))

    if epochs is None:
        yield from (partial(read, partial(drawn, beta(number))) for number in itertools.count())
    window = request.window or Window()
    for _ in range(epochs or 0):
        files, chooser = sampler.reader.files, sampler.chooser
        choices = shuffled_pass(files, chooser, request.n, window, request.stream)
        while True:
            with handle.lock():
                handle.drawing(request)  # which raises if the buffer has been closed
                if (choice := next(choices, None)) is None:
                    break
            yield partial(read, partial(chosen, choice))


def ahead(jobs: Iterator[Job], depth: int, device: Device | None) -> Generator[Batch, None, None]:
    """Yield the jobs' batches, while a thread runs the next `depth` of them."""

    def run(job: Job) -> Read:
        read = job()
        if device is None or read.batch is None:
            return read
        return read._replace(batch=device.staged(read.batch))

    with closing(_Backlog(run)) as backlog:
        backlog.extend(itertools.islice(jobs, depth))
        while (read := backlog.take(jobs)) is not None:
            if read.batch is not None:
                yield read.batch if device is None else device.moved(read.batch)


class _Backlog:
    """Jobs that a thread runs in turn. A fork loses that thread, so the child starts its own."""

    def __init__(self, run: Callable[[Job], Read]) -> None:
        self._run = run
        self._pending: deque[tuple[Job, Future[Read]]] = deque()
        self._start()

    def extend(self, jobs: Iterable[Job]) -> None:
        self._pending.extend((job, self._thread.submit(self._run, job)) for job in jobs)

    def take(self, jobs: Iterator[Job]) -> Read | None:
        """The oldest job's batch as of now. The next of `jobs` takes its place."""
        if self._process != os.getpid():
            inherited = [job for job, _ in self._pending]
            self._start()
            self.extend(inherited)
        if not self._pending:
            job = next(jobs, None)
            return None if job is None else self._run(job)
        (job, future), read = self._pending.popleft(), None
        with suppress(NotEnoughDataError):  # It may have run between a `clear` and the next add.
            read = future.result()
        if read is None or read.is_stale():
            read = self._run(job)
        self.extend(itertools.islice(jobs, 1))
        return read

    def close(self) -> None:
        if self._process == os.getpid():
            self._thread.shutdown(wait=False, cancel_futures=True)

    def _start(self) -> None:
        self._thread, self._process = ThreadPoolExecutor(1, "mmbuf-batches"), os.getpid()
        self._pending.clear()
