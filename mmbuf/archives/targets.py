"""Streaming a source into a target: reshaped as asked, and whole or not at all."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from ..arguments import counted, parse_size, real_number, switch, whole_number
from ..errors import ArgumentError, disk_errors, warn
from ..fields import images
from ..fields.packing import Packing
from ..storage.budget import Budget
from ..storage.files.drafts import drafted
from ..storage.files.folder import require_lasting
from ..storage.format.layout import UNLIMITED
from ..storage.format.manifest import Manifest, checked_capacity
from .native.buffers import write_buffer
from .native.checkpoints.reader import Checkpoint
from .native.checkpoints.record import is_checkpoint
from .native.export_writer import Contents, write_export
from .native.layouts import FILE_LAYOUTS
from .native.minari import write_minari
from .native.minari_layout import minari_codecs
from .recoding import packing_over, recoded
from .source import Accepts, MemoryPlan, Progress, RowBatch, Source, reported, require_disk
from .streams import Dealt, Newest

LAYOUTS = (*FILE_LAYOUTS, "minari")
_MOST_DEFLATION = 1032  # as far as the format can shrink anything


@dataclass
class Target:
    """The caller's options, checked before any source is opened. With no `layout`, a buffer."""

    path: Path
    _: KW_ONLY
    layout: str | None = None
    part_size: int | str | None = None
    capacity: int | str | None = None
    streams: int | None = None
    alpha: float | None = None  # False drops the priorities.
    packing: Packing = field(default_factory=Packing)
    overwrite: bool = False
    progress: Progress | None = None
    ancestry: tuple[str, ...] = ()  # of the source, which a copy of all its rows inherits

    def __post_init__(self) -> None:
        require_lasting(self.path)
        layout, self.overwrite = self.layout, switch("overwrite", self.overwrite)
        if layout is not None and layout not in LAYOUTS:
            raise ArgumentError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
        is_packed = any(self.packing[:2]) or not self.packing.codecs <= set(images.CODECS)
        if layout not in (None, "compact") and is_packed:
            raise ArgumentError(
                "frame_stack, store_as and compress need a buffer as the target, or the compact "
                "layout; the others take only jpeg and png"
            )
        self._drops_priorities = self.alpha is False
        self.alpha = None if self._drops_priorities else self.alpha
        if layout is not None and self.alpha is not None:
            raise ArgumentError("alpha applies only where the target is a buffer")
        if layout == "minari" and self.part_size is not None:
            raise ArgumentError("a Minari data set is one file, so part_size does not apply")
        self._part_bytes = (
            None if self.part_size is None else parse_size("part_size", self.part_size)
        )
        self._capacity = None if self.capacity is None else checked_capacity(self.capacity)
        if self.streams is not None:
            self.streams = whole_number("streams", self.streams, 1)
        if self.alpha is not None:
            self.alpha = real_number("alpha", self.alpha)

    def write(
        self, source: Source, origins: Sequence[Path], budget: Budget, work_bytes: int
    ) -> None:
        streams = self.streams or len(source.lengths)
        if self.layout == "minari":
            source = self._for_minari(source)
        packing = self._packing_for(source)
        asked = Manifest(self._capacity or streams, streams)  # which checks the two
        most_rows = asked.stream_rows if self._capacity else None
        with disk_errors(self.path):
            self._require_apart(origins)
            with drafted(self.path, self.overwrite) as path:
                plan = MemoryPlan.within(work_bytes, source.schema, path.parent)
                require_disk(
                    plan.spill_folder, self._least_bytes(source, packing, most_rows), self.path
                )
                reshaped = self._reshaped(source, streams, most_rows, plan)
                rows = sum(reshaped.lengths)
                contents = self._contents(reshaped, packing, is_whole=rows == sum(source.lengths))
                accepts = Accepts(
                    interleaved=self.layout is None,
                    indexed=self.layout == "compact" and packing[:2] == source.packing[:2],
                )
                with closing(reshaped.batches(plan, accepts)) as batches:
                    kept = reported(batches, rows, self.progress)
                    if self._drops_priorities:
                        kept = (batch._replace(priorities=None) for batch in kept)
                    self._write(kept, contents, path, budget, plan)

    def restores(self, origin: Path) -> bool:
        """Whether `origin` is a checkpoint of the buffer that is asked for, or a smaller one."""
        if self.layout is not None or self._drops_priorities or not is_checkpoint(origin):
            return False
        with disk_errors(origin), closing(Checkpoint(origin)) as saved:
            has_streams = self.streams in (None, saved.record.settings.streams)
            packing, schema = self.packing, saved.record.schema
            if schema is not None:
                packing = packing_over(packing, saved.record.settings.packing, schema)
            return has_streams and saved.suits(self._capacity, self.alpha, packing)

    def restore(self, checkpoint: Path, budget: Budget, work_bytes: int) -> None:
        with (
            disk_errors(self.path),
            closing(Checkpoint(checkpoint)) as saved,
            drafted(self.path, self.overwrite) as path,
        ):
            plan = MemoryPlan.within(work_bytes, saved.record.schema, path.parent)
            saved.restore(path, budget, plan, self.progress, self._capacity)

    def _packing_for(self, source: Source) -> Packing:
        self.packing.encodings(source.schema)  # What is wrong by itself is not the source's fault.
        packing = packing_over(self.packing, source.packing, source.schema)
        try:
            packing.encodings(source.schema)
        except ArgumentError as error:
            remedy = "the source has one of these options; give False for it, to drop it"
            raise ArgumentError(f"{error}; {remedy}") from None
        return packing

    def _for_minari(self, source: Source) -> Source:
        """Files that Minari would not decode are written as their pixels."""
        codecs = minari_codecs(source)
        asked = Packing(compress=self.packing.compress).resolved(source.schema).compress
        if refused := sorted({*(asked or ())} - codecs.keys()):
            raise ArgumentError(
                "Minari decodes only uint8 images of shape (height, width) or (height, width, 3), "
                f"and at least 32 by 32; leave {refused[0]!r} out of compress"
            )
        return recoded(source, codecs, {})

    def _require_apart(self, origins: Sequence[Path]) -> None:
        if self.path.exists() and any(map(self.path.samefile, origins)):
            raise ArgumentError(f"{self.path} is both the source and the target")
        for origin in origins:
            if origin.resolve().is_relative_to(self.path.resolve()):
                raise ArgumentError(f"the target {self.path} holds the source {origin}")

    def _least_bytes(self, source: Source, packing: Packing, most_rows: int | None) -> int:
        """What the target takes if every frame that might be shared is, and compresses fully."""
        schema, rows = source.schema, sum(source.lengths)
        if most_rows is not None and self.streams:
            rows = min(rows, most_rows * self.streams)
        elif most_rows is not None:
            rows = sum(min(length, most_rows) for length in source.lengths)
        owners = [each for each in packing.encodings(schema) if schema.own(each.leaf) is each.leaf]
        size = rows * sum(encoding.frame_bytes for encoding in owners)
        if self.layout is not None:
            return size // _MOST_DEFLATION
        return 0 if packing.compress else size

    def _reshaped(
        self, source: Source, streams: int, most_rows: int | None, plan: MemoryPlan
    ) -> Source:
        lengths = source.lengths
        if streams != len(lengths):
            return Dealt(source, streams, most_rows, plan, self.progress)
        if most_rows is None or max(lengths) <= most_rows:
            return source
        # Cutting each stream would drop rows for which another has space, or spare older ones.
        is_unfair = min(lengths) < most_rows or source.merged_from is not None
        if is_unfair and self.streams:
            return Dealt(source, streams, most_rows, plan, self.progress)
        if is_unfair and streams > 1:
            dropped = sum(max(0, length - most_rows) for length in lengths)
            warn(
                f"each of {streams} streams keeps {counted(most_rows, 'transition')}, which drops "
                f"{dropped:,}; capacity={streams * max(lengths):,} keeps all, and "
                f"streams={streams} deals the episodes out evenly"
            )
        return Newest(source, most_rows)

    def _contents(self, source: Source, packing: Packing, is_whole: bool) -> Contents:
        capacity = self._capacity
        if capacity is None and source.capacity:
            capacity = max(source.capacity, len(source.lengths) * max(1, *source.lengths))
        elif capacity is None and self.layout is None:
            capacity = UNLIMITED
        alpha = source.alpha if self.alpha is None else self.alpha
        return Contents(
            source.schema,
            packing,
            source.lengths,
            capacity,
            None if self._drops_priorities else alpha,
            ancestry=self.ancestry if is_whole else (),
            attributes=source.attributes,
        )

    def _write(
        self,
        batches: Iterable[RowBatch],
        contents: Contents,
        path: Path,
        budget: Budget,
        plan: MemoryPlan,
    ) -> None:
        if self.layout is None:
            write_buffer(batches, contents, path, budget)
        elif self.layout == "minari":
            write_minari(batches, contents, path, self.path.name, plan)
        else:
            write_export(batches, contents, path, self.layout, self._part_bytes, plan)
