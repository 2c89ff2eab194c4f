"""Writing a folder that Minari loads, and that mmbuf reads back exactly."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from ...storage import system
from ..containers import hdf5
from ..containers.hdf5_writer import ChunkWriter
from ..foreign.minari import MAIN_FILE, METADATA_FILE
from ..source import Continuity, MemoryPlan, RowBatch
from .export_writer import Contents, attribute_of
from .minari_layout import MinariLayout

ATTRIBUTE = "mmbuf_minari"
# Minari 0.5.3 takes every image for JPEG, and refuses what says that it is newer.
_VERSION, _VERSION_WITH_IMAGES = "0.5.0", "0.5.4"


def write_minari(
    batches: Iterable[RowBatch], contents: Contents, folder: Path, name: str, plan: MemoryPlan
) -> None:
    """Write to a new `folder`, durably. `name` is the data set's."""
    schema = contents.schema
    layout = MinariLayout(schema, contents.alpha is not None)
    layout.warn()
    data, episodes = folder / "data", 0
    data.mkdir(parents=True)
    main = data / MAIN_FILE
    with hdf5.write_errors(main), hdf5.NewFile(main, 16_384 * len(layout.datasets)) as file:
        for _, pieces in itertools.groupby(_numbered(batches, layout), lambda piece: piece[0]):
            _write_episode(file, episodes, (batch for _, batch in pieces), layout, plan)
            episodes += 1
        counts = {"episodes": episodes, "stream_lengths": contents.lengths}
        description = attribute_of(contents.describe() | counts)
        file.reserve(2 * len(description))
        file.h5.attrs[ATTRIBUTE] = description
    has_images = any(leaf.dtype == np.uint8 and len(leaf.shape) > 1 for leaf in schema.leaves)
    name = re.sub(r"[^\w-]", "_", name)
    metadata = {
        "dataset_id": name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0",
        "total_episodes": episodes,
        "total_steps": sum(contents.lengths),
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "dataset_size": round(main.stat().st_size / 1e6, 1),
        "minari_version": _VERSION_WITH_IMAGES if has_images else _VERSION,
        "observation_space": layout.space("obs"),
        "action_space": layout.space("action"),
    }
    with (data / METADATA_FILE).open("w", encoding="utf-8") as text_file:
        json.dump(metadata, text_file)
    for path in (main, data / METADATA_FILE, data, folder):
        system.sync_path(path)


def _numbered(batches: Iterable[RowBatch], layout: MinariLayout) -> Iterator[tuple[int, RowBatch]]:
    """Batches cut wherever one list of observations cannot go on, with their group's number."""
    continuity, number, stream, has_next = Continuity(), 0, -1, True
    for batch in batches:
        starts = batch.first | ~np.append(has_next and batch.stream == stream, batch.has_next[:-1])
        if layout.following:
            pair = (
                [batch.arrays[n] for n in numbers] for numbers in (layout.own, layout.following)
            )
            starts |= ~continuity.continues(*pair)
        stream, has_next = batch.stream, bool(batch.has_next[-1])
        edges = np.flatnonzero(np.concatenate([[True], starts[1:], [True]]))
        for start, stop in itertools.pairwise(map(int, edges)):
            number += bool(starts[start])
            yield number, batch.slice(start, stop)


def _write_episode(
    file: hdf5.NewFile,
    number: int,
    batches: Iterator[RowBatch],
    layout: MinariLayout,
    plan: MemoryPlan,
) -> None:
    batch, following = next(batches), next(batches, None)
    # Chunks are no longer than a short episode needs, which is then seen whole.
    most_rows = sum(len(each.first) for each in (batch, following) if each is not None) + 1
    file.reserve(0)
    group, is_first, rows = file.h5.create_group(f"episode_{number}"), batch.first[0], 0
    with closing(ChunkWriter(file, len(layout.datasets), 0, plan.writing)) as writer:
        datasets = {
            name: writer.dataset(f"episode_{number}/{name}", shape, dtype, most_rows)
            for name, (shape, dtype) in layout.datasets.items()
        }
        while following is not None:
            for name, array in layout.split(batch).items():
                datasets[name].append(array)
            rows += len(batch.first)
            batch, following = following, next(batches, None)
        arrays = layout.split(batch)
        # Those who read Minari's episodes end to end need a flag on the last row of each.
        is_cut_off = not (arrays["terminations"][-1] or arrays["truncations"][-1])
        arrays["truncations"][-1] |= is_cut_off
        for name, array in (*arrays.items(), *layout.finals(batch)):
            datasets[name].append(array)
        writer.finish()
    group.attrs["id"], group.attrs["total_steps"] = number, rows + len(batch.first)
    group.attrs["mmbuf"] = np.array([batch.stream, is_first, batch.has_next[-1], is_cut_off], "<i4")
