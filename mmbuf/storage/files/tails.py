"""The files of the streams' tails, in which `kernels/tails.py` gathers small records."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from ...fields.values import Int64s
from .. import system
from ..format.layout import Layout
from ..kernels.tables import HEADER_BYTES, Records
from .npy import MappedArray
from .table import Keep

WRITTEN, HEAD = range(2)
_ALL = 1 << 62  # are written, in a stream that no writer has claimed yet


class Tails:
    """Only the counts are ever synced. A record becomes durable in its block."""

    def __init__(self, folder: Path, layout: Layout, writable: bool, keep: Keep) -> None:
        self._layout, self._logs = layout, _logs_with_tails(layout)
        self._files = [keep(MappedArray(folder / n, *kind, writable)) for n, kind in _files(layout)]

    @staticmethod
    def create(folder: Path, layout: Layout) -> None:
        counts = np.zeros((len(_logs_with_tails(layout)), 2, layout.streams), "<i8")
        counts[:, WRITTEN] = _ALL
        for (name, kind), content in zip(_files(layout), (counts.tobytes(), b""), strict=False):
            MappedArray.create(folder / name, *kind, content)

    @staticmethod
    def remove_others(folder: Path, layout: Layout) -> None:
        for path in (*folder.glob("written-*.npy"), *folder.glob("tails-*.npy")):
            if path.name not in dict(_files(layout)):
                with suppress(PermissionError):
                    path.unlink()

    def describe(self, entries: Records, is_mapped: bool) -> None:
        """Fill in the logs' `LOG` records."""
        offset = HEADER_BYTES
        for index, number in enumerate(self._logs):
            log, entry = self._layout.logs[number], entries[number]
            descriptor, address, _ = self._files[1].view
            entry["tail_records"], entry["tails_at"] = log.tail_records, offset
            entry["tail_descriptor"] = system.kernel_handle(descriptor)
            entry["tail_address"] = address * is_mapped
            entry["written"] = self._files[0].array[index].ctypes.data
            offset += self._layout.streams * log.tail_records * log.record_bytes

    def end_at(self, streams: Int64s, heads: Int64s, least: Int64s) -> None:
        """Say where some streams' records end, and that those before `least` are in their blocks.

        Both are of shape (streams, logs). Hold `BLOCKS`.
        """
        for index, number in enumerate(self._logs):
            counts = self._files[0].array[index]
            written = counts[WRITTEN, streams]
            counts[HEAD, streams] = heads[:, number]
            counts[WRITTEN, streams] = written.clip(least[:, number], heads[:, number])

    def sync(self) -> None:
        for counts in self._files[:1]:
            counts.sync()


def _logs_with_tails(layout: Layout) -> list[int]:
    return [number for number, log in enumerate(layout.logs) if log.tail_records]


def _files(layout: Layout) -> list[tuple[str, tuple[str, tuple[int, ...]]]]:
    """They are named by the number of streams, so that `resize` can make the next ones first."""
    streams, count = layout.streams, len(_logs_with_tails(layout))
    size = streams * sum(log.tail_records * log.record_bytes for log in layout.logs)
    counts = f"written-{streams}.npy", ("<i8", (count, 2, streams))
    return [counts, (f"tails-{streams}.npy", ("|u1", (size,)))] if count else []
