"""A progress bar, shown only on a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from ..archives.source import Progress


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    with tqdm(
        desc=label, unit=" rows", unit_scale=True, disable=None, leave=False, delay=0.3
    ) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
