"""The open files behind a layout, and the tables through which the kernels reach them."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DiskError, Error, disk_errors
from . import segments
from .budget import Budget
from .kernels.tables import GONE, LOG, LZ4, OK, SEGMENT, UNKNOWN_BLOCK, ZSTD, Disk
from .layout import Layout
from .npy import MappedArray, damaged, read_only
from .state import State
from .tools import Tools

TABLE_NAME = "blocks.npy"
_CODECS = {"lz4": LZ4, "zstd": ZSTD}


class Files:
    def __init__(
        self, folder: Path, layout: Layout, state: State, budget: Budget, writable: bool
    ) -> None:
        self.folder, self.layout, self.state = folder, layout, state
        mapped_records = budget.mapped_records(layout)
        counts = [-(-layout.most_blocks(log) // log.segment_blocks) for log in layout.logs]
        entries, rows = np.zeros(len(layout.logs), LOG), np.zeros(sum(counts), SEGMENT)
        if not (folder / segments.FOLDER).is_dir():
            raise damaged(folder, f"{segments.FOLDER}/ is missing")
        self.table = MappedArray(folder / TABLE_NAME, "<i4", layout.table_shape, writable)
        self._descriptor = os.open(folder / segments.FOLDER, os.O_RDONLY)
        self.segments: list[segments.Segments] = []
        self.rings = []  # each log's columns of the block table
        ring_start = first_segment = 0
        for number, log in enumerate(layout.logs):
            entry, schema = entries[number], layout.schema
            for name in ("record_bytes", "frame_bytes", "depth", "parts", "overlap"):
                entry[name] = getattr(log, name)
            entry["link_at"] = layout.links_at[number]
            if log.is_compressed:
                entry["codec"] = _CODECS[layout.packing.compress]
            entry["is_observation"] = (
                log.paired
                and schema.leaves[schema.numbers[log.fields[0]]].name == schema.observation
            )
            entry["block_shift"] = log.block_records.bit_length() - 1
            entry["segment_shift"] = (log.segment_blocks * log.block_records).bit_length() - 1
            entry["ring_start"], entry["ring_mask"] = ring_start, log.ring_blocks - 1
            entry["first_segment"], entry["mapped_records"] = first_segment, mapped_records[number]
            own_rows = rows[first_segment : first_segment + counts[number]]
            self.segments.append(
                segments.Segments(self._descriptor, number, log, entry, own_rows, writable)
            )
            self.rings.append(self.table.array[:, ring_start : ring_start + log.ring_blocks])
            ring_start += log.ring_blocks
            first_segment += counts[number]
        table = read_only(self.table.array)
        shared = Disk(
            state.view,
            state.hidden,
            state.stream_rows,
            table,
            entries,
            layout.episode_log,
            rows,
            np.empty(0, np.uint8),
            np.empty(0, np.int64),
        )
        self._tools = Tools(layout, shared)
        self.disk = self._tools.disk
        self.refreshing = threading.Lock()

    @staticmethod
    def create(folder: Path, layout: Layout) -> None:
        (folder / segments.FOLDER).mkdir(exist_ok=True)
        MappedArray.create(folder / TABLE_NAME, "<i4", layout.table_shape)

    def refresh(self) -> bool:
        """Take note of blocks that a writer has added. Returns whether there are any."""
        with self.refreshing, disk_errors(self.folder):
            grown = [log.refresh() for log in self.segments]
        return any(grown)

    def run(self, kernel: Callable[..., int], *arguments: Any) -> None:
        """Call a kernel that takes the disk and returns a status, again if a writer outran it."""
        while (status := kernel(self.disk, *arguments)) != OK:
            if status != GONE and not (status == UNKNOWN_BLOCK and self.refresh()):
                raise self.fault(status, "an episode or a priority")

    def sync(self) -> None:
        for log in self.segments:
            log.sync()
        self.table.sync()

    def close(self) -> None:
        for log in self.segments:
            log.close()
        self.table.close()
        os.close(self._descriptor)

    def fault(self, status: int, subject: str) -> Error:
        """The error for a kernel's status."""
        if status < 0:
            return DiskError(-status, os.strerror(-status), str(self.folder))
        if status == UNKNOWN_BLOCK:
            return damaged(self.folder, f"{subject} lies in a missing or cut-off segment")
        return damaged(self.folder, f"{subject} fails its check")
