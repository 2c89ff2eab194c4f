"""What each version of the format stored must open, whole, in every later release.

The files under `stored/` never change once their version is released. Running this file, and then
`test_stored_odd.py` and `test_stored_changes.py`, adds a folder for a new one.
"""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import RELEASED_VERSIONS, assert_same, faults_in, plain, snapshot, stored_ids
from helpers.stored import ADDED, CAPACITY, SETTINGS, STORED, STREAMS, VERSIONS, priorities, rows

import mmbuf
from mmbuf.fields import trees
from mmbuf.storage.format.manifest import FORMAT, Manifest


def add(buffer, stream, start, stop):
    marks = {} if buffer.alpha is None else {"_priority": priorities(stream, start, stop)}
    return buffer.extend(rows(stream, start, stop), stream=stream, **marks)


def assert_holds(buffer, added=ADDED, keeps_ids=True):
    assert (buffer.capacity, buffer.streams) == (CAPACITY, STREAMS)
    for stream, stop in enumerate(added):
        start, found = max(0, stop - CAPACITY // STREAMS), buffer.read(stream=stream)
        assert_same(plain(found), rows(stream, start, stop))
        assert_same(found["_first"], np.arange(start, stop) % 5 == 0)
        if buffer.alpha is not None:
            assert_same(found["_priority"], priorities(stream, start, stop))
        if keeps_ids:
            assert_same(stored_ids(buffer, found["_id"]), (stream << 47) + np.arange(start, stop))


def assert_next_draw(buffer, version):
    assert buffer.sample(8)["_id"].tolist() == json.loads((version / "draw.json").read_text())


@pytest.fixture(params=VERSIONS)
def version(request):
    before = snapshot(STORED / request.param)
    yield STORED / request.param
    assert snapshot(STORED / request.param) == before


def test_every_version_is_stored():
    assert [f"version-{number + 1}" for number in range(FORMAT.version)] == VERSIONS
    assert set(range(1, FORMAT.version)) <= set(RELEASED_VERSIONS)


def test_a_pickled_handle_of_version_1_opens():
    """It holds an absolute path, so it is made here as that release made it."""
    path = STORED / "version-1" / next(iter(SETTINGS))
    state = pickle.dumps((str(path), False, None, Manifest.read(path).lineage), protocol=0)
    with pickle.loads(b"cmmbuf.buffer\n_reopen\n" + state[:-1] + b"R.") as buffer:
        assert_holds(buffer)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_buffer_opens_and_goes_on(version, folder, name):
    shutil.copytree(version / name, folder)
    assert faults_in(folder) == []
    with mmbuf.open(folder) as buffer:
        assert_holds(buffer)
        assert buffer.stats()["episode_return"] == {"min": 1.25, "mean": 4.375, "max": 7.5}
    with mmbuf.ReplayBuffer(folder, CAPACITY, streams=STREAMS, **SETTINGS[name]) as buffer:
        if name == "lz4":
            assert_next_draw(buffer, version)
        for stream, start in enumerate(ADDED):
            add(buffer, stream, start, start + 7)
        assert_holds(buffer, [count + 7 for count in ADDED], keeps_ids=name != "killed")
    assert faults_in(folder) == []


def test_a_buffer_with_no_schema_opens(version, folder):
    shutil.copytree(version / "empty", folder)
    with mmbuf.ReplayBuffer(folder) as buffer:
        assert (buffer.schema, buffer.alpha) == (None, 0.5)
        for stream, stop in enumerate(ADDED):
            add(buffer, stream, 0, stop)
        assert_holds(buffer)
    assert json.loads((folder / "mmbuf.json").read_text())["compress"] == "lz4"


def test_a_checkpoint_restores(version, tmp_path, folder):
    saved = shutil.copytree(version / "checkpoint", tmp_path / "saved")
    assert faults_in(saved) == []
    with mmbuf.import_archive(saved, folder) as buffer:
        assert_holds(buffer)
        assert buffer.alpha == 0.5
        assert_next_draw(buffer, version)


@pytest.mark.parametrize(("name", "alpha"), [("flat.h5", 0.5), ("compact.h5", None)])
def test_an_export_imports(version, folder, name, alpha):
    with mmbuf.import_archive(version / name, folder) as buffer:
        assert buffer.alpha == alpha
        assert_holds(buffer, keeps_ids=False)


def test_a_minari_export_imports(version, folder):
    with mmbuf.import_archive(version / "minari", folder) as buffer:
        for stream, stop in enumerate(ADDED):
            expected = rows(stream, max(0, stop - CAPACITY // STREAMS), stop)
            assert_same(
                plain(buffer.read(stream=stream)), trees.prune(expected, list(expected)[:6])
            )


def store(target):
    target.mkdir(parents=True)  # which refuses to replace a version
    mmbuf.ReplayBuffer(target / "empty", CAPACITY, streams=STREAMS, **SETTINGS["lz4"]).close()
    scratch = Path(tempfile.mkdtemp())
    for name, settings in SETTINGS.items():
        with mmbuf.ReplayBuffer(
            scratch / name, CAPACITY, streams=STREAMS, seed=1, **settings
        ) as buffer:
            for stream, stop in enumerate(ADDED):
                add(buffer, stream, 0, stop - 3)
                buffer.flush()
                if name == "lz4":
                    buffer.sample(1)
                    mmbuf.checkpoint(buffer, target / "checkpoint")
                add(buffer, stream, stop - 3, stop)
            if name == "killed":  # A copy of an open folder is what a kill leaves.
                shutil.copytree(buffer.path, target / name)
            if name == "lz4":
                mmbuf.checkpoint(buffer, target / "checkpoint", info={"step": 23})
        if name != "killed":
            shutil.copytree(buffer.path, target / name)
    with mmbuf.ReplayBuffer(scratch / "lz4") as buffer:
        (target / "draw.json").write_text(json.dumps(buffer.sample(8)["_id"].tolist()))
    mmbuf.export_hdf5(scratch / "lz4", target / "flat.h5")
    mmbuf.export_hdf5(scratch / "zstd", target / "compact.h5", layout="compact")
    mmbuf.convert(
        scratch / "plain", target / "minari", layout="minari", fields=[*rows(0, 0, 1)][:6]
    )
    shutil.rmtree(scratch)


if __name__ == "__main__":
    store(STORED / f"version-{FORMAT.version}")
