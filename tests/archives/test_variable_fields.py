"""Text, varying arrays, image files, mutable fields and attributes, through exports and back."""

import io
import json

import h5py
import numpy as np
import pytest
from PIL import Image

import mmbuf

LAYOUTS = ["flat", "compact"]
OBS = {"cam": ((24, 32, 3), "uint8"), "words": str, "arm": ((2,), "float32")}
SCHEMA = {
    "obs": OBS,
    "next_obs": OBS,
    "action": "int64",
    "reward": "float32",
    "terminated": "bool",
    "points": ((None, 3), "float32"),
    "task": str,
    "latent": ((4,), "float32"),
}


def frame(number, shape=(24, 32, 3)):
    return np.random.default_rng(number).integers(0, 256, shape, np.uint8)


def file_of(pixels, kind="JPEG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def observation(number):
    words = "é→" * (number % 3) + "x" * (number % 4)
    return {"cam": file_of(frame(number)), "words": words, "arm": [number, 0]}


def record(path, rows=23, capacity=100, streams=1):
    """Episodes of five rows, dealt out in turn. Every third has no attributes."""
    options = {"compress": {"obs/cam": "jpeg"}, "mutable": ["latent"], "streams": streams}
    with mmbuf.ReplayBuffer(path, capacity, schema=SCHEMA, **options) as buffer:
        for row in range(rows):
            episode, step = divmod(row, 5)
            labels = {"_attributes": {"seed": episode, "tags": ["a", None]}}
            row_id = buffer.add(
                obs=observation(row + episode),
                next_obs=observation(row + episode + 1),
                action=row,
                reward=1,
                terminated=step == 4,
                points=np.full((row % 4, 3), row),
                task=f"task {episode}",
                latent=np.zeros(4),
                stream=episode % streams,
                **(labels if step == 2 and episode % 3 != 2 else {}),
            )
            if row % 7 == 0:
                buffer.update(row_id, latent=np.full(4, row))
    return path


def contents(path):
    """Each stream's rows, and what its episodes have."""
    with mmbuf.open(path) as buffer:
        rows = [buffer.read(stream=stream) for stream in range(buffer.streams)]
        episodes = buffer.episodes()
    for each in rows:
        del each["_id"]
    del episodes["_episode"], episodes["_start"]
    return rows, episodes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_kinds_of_field_and_attributes_come_back(tmp_path, layout):
    source = record(tmp_path / "a", rows=43, capacity=34, streams=2)  # which cuts episodes off
    mmbuf.export_hdf5(source, tmp_path / "a.h5", layout=layout)
    with mmbuf.import_archive(tmp_path / "a.h5", tmp_path / "b") as copy:
        assert copy.capacity == 34
        assert "seed" in copy.episodes()
    np.testing.assert_equal(contents(tmp_path / "b"), contents(source))


@pytest.mark.parametrize(
    ("layout", "group"), [("flat", "{}observations"), ("compact", "steps/{}obs")]
)
def test_plain_h5py_reads_the_files_and_the_attributes(tmp_path, layout, group):
    mmbuf.export_hdf5(record(tmp_path / "a"), tmp_path / "a.h5", layout=layout)
    with h5py.File(tmp_path / "a.h5") as file:

        def value(name, row):
            start, stop = file[name]["spans"][row]
            return file[name]["values"][start:stop].tobytes()

        own, following = group.format(""), group.format("next_")
        assert value(f"{own}/cam", 6) == value(f"{following}/cam", 5) == observation(7)["cam"]
        assert value(f"{following}/words", 0).decode() == "é→x"
        once = sum(len(observation(number)["cam"]) for number in range(28))
        assert len(file[f"{own}/cam/values"]) == once
        lines = file["mmbuf/episode_attributes"][:].tobytes().splitlines()
    assert len(lines) == 4
    labels = {"seed": 3, "tags": ["a", None]}
    assert json.loads(lines[2]) == {"start": 15, "stop": 20, "attributes": labels}
