"""As `test_stored.py`, for the rarer things that the format can hold.

The files under `stored/*/odd` are never changed, and neither is `rows`.
"""

import shutil
import tempfile
from unittest import mock

import numpy as np
import pytest
from helpers import assert_same, faults_in, plain, stored_ids
from helpers.stored import STORED, VERSIONS

import mmbuf
from mmbuf.fields import dtypes
from mmbuf.storage.format.manifest import FORMAT

HELD, CRASH, END = 12, 4295, 4300  # enough rows for the rings of blocks to go round
SETTINGS = {
    "streams": 2,
    "alpha": 1.0,
    "frame_stack": {"obs": (2, 1), "history": 3},
    "store_as": {"obs": "float16"},
    "compress": "lz4",
}
RECORD = np.dtype({"names": ["a", "b"], "formats": [("<i2", (2,)), "S3"], "offsets": [0, 4]})


def noise(numbers, size):
    words = (numbers[:, None] * 1009 + np.arange(size)).astype("u8") * np.uint64(0x9E3779B97F4A7C15)
    return (words * (words >> np.uint64(29)) >> np.uint64(40)).astype("u1")


def rows(stream, start, stop):
    """Stacks of narrowed frames three channels deep, of which every fourth next one is no shift; a
    stack and a wide field with no twin; frames that will not compress; and rare dtypes."""
    numbers = np.arange(start, stop)
    serials = numbers + 7 * stream

    def stack(at, gap=1):
        frames = [noise(each, 150).reshape(-1, 50, 3) % 2 for each in (at, at + gap)]
        return np.concatenate(frames, axis=2).astype("f4")

    is_apart = (numbers % 4 == 0)[:, None, None]
    return {
        "obs": stack(serials),
        "next_obs": np.where(is_apart, stack(serials + 50, 2), stack(serials + 1)),
        "reward": (serials % 64 + 0x3F80).astype("<u2").view(dtypes.small_float("bfloat16")),
        "done": np.stack([numbers % 5 == 4, numbers % 5 > 2], axis=1),
        "history": np.stack([noise(serials + each, 300) for each in range(3)], axis=1),
        "wide": noise(serials, 600),
        "tiny": (serials % 100).astype("u1").view(dtypes.small_float("float8_e4m3fn")),
        "record": noise(serials, 7).view(RECORD)[:, 0],
        "nothing": np.zeros((len(numbers), 0, 2), "f4"),
        "_has_next": numbers % 7 != 3,
        "_priority": (numbers % 3).astype("f4"),
    }


def assert_holds(buffer, keeps_ids):
    assert (buffer.capacity, buffer.streams, buffer.alpha) == (2 * HELD, 2, 1)
    numbers = np.arange(END - HELD, END)
    for stream in range(2):
        found = buffer.read(stream=stream)
        assert_same(plain(found, ("_has_next", "_priority")), rows(stream, END - HELD, END))
        before = numbers - 1
        assert_same(found["_first"], (before % 4 == 0) | (before % 5 == 4) | (before % 7 == 3))
        if keeps_ids:
            ids = stored_ids(buffer, found["_id"])
            assert_same(ids, (stream << 47) + ((numbers >= CRASH) << 40) + numbers)
    drawn = buffer.sample(500, fields=["_has_next", "_priority", "done"])
    assert (drawn["_has_next"] | drawn["done"].all(axis=1)).all()
    assert drawn["_priority"].all()


@pytest.fixture(params=VERSIONS)
def odd(request, tmp_path):
    return shutil.copytree(STORED / request.param / "odd", tmp_path / "odd")


def test_the_buffer_opens_and_goes_on(odd):
    assert faults_in(odd / "buffer") == []
    with mmbuf.ReplayBuffer(odd / "buffer", **SETTINGS) as buffer:
        assert_holds(buffer, keeps_ids=True)
        buffer.extend(rows(0, END, END + 5))
        assert_same(plain(buffer.read(stream=0)), plain(rows(0, END + 5 - HELD, END + 5)))
    assert faults_in(odd / "buffer") == []


@pytest.mark.parametrize("name", ["checkpoint", "flat.h5", "parts"])
def test_its_copies_import(odd, folder, name):
    assert faults_in(odd / name) == []
    with mmbuf.import_archive(odd / name, folder) as buffer:
        assert_holds(buffer, keeps_ids=name == "checkpoint")


def store(target):
    target.mkdir()  # which refuses to replace a version
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.multiple(
            "mmbuf.storage.format.planning", _SEGMENT_BYTES=1, _SEGMENT_FILES=1 << 30
        ),
        mmbuf.ReplayBuffer(scratch, 2 * HELD, **SETTINGS) as buffer,
    ):
        for start in range(0, CRASH, 5):
            for stream in range(2):
                buffer.extend(rows(stream, start, start + 5), stream=stream)
            buffer.flush()
        shutil.copytree(scratch, target / "buffer")  # as a kill would leave it
    with mmbuf.ReplayBuffer(target / "buffer") as buffer:
        for stream in range(2):
            buffer.extend(rows(stream, CRASH, END), stream=stream)
        mmbuf.checkpoint(buffer, target / "checkpoint")
        mmbuf.export_hdf5(buffer, target / "flat.h5")
        mmbuf.export_hdf5(buffer, target / "parts", layout="compact", part_size="275kB")


if __name__ == "__main__":
    store(STORED / f"version-{FORMAT.version}" / "odd")
