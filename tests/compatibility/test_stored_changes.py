"""What format 2 added must open in every later release too. See `test_stored.py`."""

import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import assert_same, faults_in, plain, snapshot
from helpers.stored import STORED, VERSIONS

import mmbuf
from mmbuf.storage.format.manifest import FORMAT

VIEW = {"cam": ((8, 8, 3), "u1"), "mask": ((8, 8), "u1"), "points": ((None, 2), "i2")}
SCHEMA = {"obs": VIEW, "next_obs": VIEW, "words": str, "deter": ((3,), "f4"), "done": bool}
SETTINGS = {"compress": {"obs/cam": "jpeg", "obs/mask": "png"}, "mutable": ["deter"]}


def view(number):
    """JPEG holds a plain grey exactly."""
    return {
        "cam": np.full((8, 8, 3), 10 * number, "u1"),
        "mask": np.eye(8, dtype="u1") * number,
        "points": np.full((number % 3, 2), number, "i2"),
    }


def add(buffer, number, stream=0):
    """Episodes have three steps."""
    own = {"obs": view(number), "next_obs": view(number + 1), "words": "é" * number}
    labels = {"task": f"task {number // 3}"}
    return buffer.add(own, deter=[0, 0, 0], done=number % 3 == 2, _attributes=labels, stream=stream)


def assert_holds(buffer, numbers):
    assert (buffer.capacity, buffer.streams) == ("unlimited", 2)
    for stream, held in enumerate([[0, 1, 2, 6, 7, 8], [9, 10]]):
        for at, number in enumerate(held):
            found = buffer.read(at, at + 1, stream=stream)
            for name, own in (("obs", view(number)), ("next_obs", view(number + 1))):
                assert_same(found[name], {key: array[np.newaxis] for key, array in own.items()})
            assert (found["words"][0], found["deter"][0, 0]) == ("é" * number, number)
    table = buffer.episodes()
    assert (table["task"].tolist(), table["_episode"].tolist()) == (
        ["task 0", "task 2", "task 3"],
        numbers,
    )


@pytest.fixture(params=VERSIONS[1:])
def version(request):
    before = snapshot(path := STORED / request.param / "changes")
    yield path
    assert snapshot(path) == before


@pytest.mark.parametrize("name", ["closed", "killed", "checkpoint", "flat.h5", "compact.h5"])
def test_it_opens_and_goes_on(version, folder, name):
    if name in ("closed", "killed"):
        shutil.copytree(version / name, folder)
    else:
        mmbuf.convert(version / name, folder)
    assert faults_in(folder) == []
    ids = np.load(version / "ids.npy")
    with mmbuf.ReplayBuffer(folder, schema=SCHEMA, **SETTINGS) as buffer:
        assert_holds(buffer, [0, 1 if name.endswith(".h5") else 101, 1 << 40])
        if not name.endswith(".h5"):
            assert_same(plain(buffer.get(ids)), plain(buffer.read(stream=0)))
        buffer.update(added := add(buffer, 11, stream=1), deter=[5, 5, 5])
        assert buffer.get(added)["deter"].tolist() == [5, 5, 5]


def store(target):
    target.mkdir()  # which refuses to replace a version
    scratch = Path(tempfile.mkdtemp())
    small = mock.patch.multiple(
        "mmbuf.storage.format.planning", _BYTE_BLOCK_BYTES=(4096,) * 3, _LEAST_BLOCK_BYTES=1024
    )
    with small, mmbuf.ReplayBuffer(scratch / "b", 20, schema=SCHEMA, **SETTINGS) as buffer:
        ids = [add(buffer, number) for number in range(3)]
        for _ in range(100):  # which makes the ids jump
            add(buffer, 3)
            buffer.clear(since=3)
        buffer.resize(capacity="unlimited", streams=2)
        buffer.update(ids, deter=np.ones((3, 3)))
        mmbuf.checkpoint(buffer, target / "checkpoint")
        ids += [add(buffer, number) for number in (6, 7, 8)]
        others = [add(buffer, number, stream=1) for number in (9, 10)]
        buffer.update(ids + others, deter=np.repeat([[0, 1, 2, 6, 7, 8, 9, 10]], 3, axis=0).T)
        shutil.copytree(buffer.path, target / "killed")
        mmbuf.checkpoint(buffer, target / "checkpoint")
        for layout in ("flat", "compact"):
            mmbuf.export_hdf5(buffer, target / f"{layout}.h5", layout=layout)
    shutil.copytree(buffer.path, target / "closed")
    np.save(target / "ids.npy", ids)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    store(STORED / f"version-{FORMAT.version}/changes")
