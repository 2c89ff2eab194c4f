import os
import shutil

import h5py
import numpy as np
import pytest
from helpers import assert_same, marked, plain, run_python, start_python, step, steps

import mmbuf
from mmbuf import errors
from mmbuf.storage import system

LAYOUTS = ["flat", "compact"]


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out" / "replay.h5"


@pytest.fixture
def noisy(folder):
    """Two streams that do not compress, with breaks, in 4 MB."""
    frames = np.random.default_rng(0).integers(256, size=(2001, 1000), dtype=np.uint8)
    with mmbuf.ReplayBuffer(folder, 5000, streams=3) as buffer:
        for stream, kept in ((0, np.arange(1200)), (2, np.flatnonzero(np.arange(900) % 7))):
            buffer.extend(obs=frames[kept], next_obs=frames[kept + 1], action=kept, stream=stream)
        yield buffer


def assert_same_buffers(copy, original):
    assert (copy.capacity, copy.streams) == (original.capacity, original.streams)
    assert copy.schema == original.schema
    for stream in range(original.streams):
        assert_same(marked(copy.read(stream=stream)), marked(original.read(stream=stream)))


def test_flat_is_d4rl_in_standard_gzip(folder, target):
    with mmbuf.ReplayBuffer(folder, 40, streams=2) as buffer:
        buffer.extend(steps(0, 25), stream=0)
        buffer.extend(steps(100, 102), stream=1)
        buffer.extend(steps(105, 107), stream=1)
        mmbuf.export_hdf5(buffer, target)
    numbers = np.array([*range(5, 25), 100, 101, 105, 106])
    names = ["observations", "actions", "rewards", "next_observations", "terminals", "timeouts"]
    with h5py.File(target) as file:
        assert set(file) == {*names, "episode_terminals", "mmbuf"}
        for name, expected in zip(names, steps(0, 107).values(), strict=True):
            assert_same(file[name][:], expected[numbers])
            assert file[name].compression == "gzip"
        assert numbers[file["episode_terminals"][:]].tolist() == [9, 19, 24, 101, 106]


@pytest.mark.parametrize(
    ("flags", "terminals"),
    [({"done": [1, 1, 0]}, [1, 1, 0]), ({"done": [1, 1, 0], "truncated": [0, 1, 0]}, [1, 0, 0])],
)
def test_done_becomes_terminals(buffer, target, flags, terminals):
    buffer.extend(flags, obs={"arm": [1, 2, 3]})
    mmbuf.export_hdf5(buffer, target)
    with h5py.File(target) as file:
        assert file["terminals"][:].tolist() == terminals
        assert file["observations/arm"][:].tolist() == [1, 2, 3]


def test_compact_holds_each_frame_once(filled, target):
    mmbuf.export_hdf5(filled, target, layout="compact")
    with h5py.File(target) as file:
        frames, index = file["frames/obs"][:], file["index/obs"][:]
    assert len(frames) == 110
    assert_same(frames[index], steps(50, 150)["obs"])
    assert_same(frames[index + 1], steps(50, 150)["next_obs"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("part_size", [None, 600_000])
def test_round_trip(noisy, target, tmp_path, layout, part_size):
    seen = []
    mmbuf.export_hdf5(
        noisy, target, layout=layout, part_size=part_size, progress=lambda *now: seen.append(now)
    )
    assert seen[-1] == (len(noisy), len(noisy))
    assert os.listdir(target.parent) == [target.name]
    assert part_size or system.disk_usage(target) < 1.02 * target.stat().st_size + 8192
    if part_size:
        sizes = [path.stat().st_size for path in sorted(target.iterdir())]
        assert len(sizes) > 3
        assert 0.7 * part_size < min(sizes[:-1]) <= max(sizes) <= part_size
    with mmbuf.import_archive(target, tmp_path / "copy", memory="32MB") as copy:
        assert_same_buffers(copy, noisy)


def test_parts_do_not_end_episodes(noisy, target):
    mmbuf.export_hdf5(noisy, target, part_size="600kB")
    with h5py.File(target / "part-00000.h5") as file:
        assert not file["episode_terminals"][:].any()


@pytest.mark.slow
def test_without_isal(noisy, target, tmp_path):
    code = """
        import zlib
        for name in [name for name in sys.modules if name.startswith(("mmbuf", "isal"))]:
            del sys.modules[name]
        sys.modules["isal"] = None
        import mmbuf
        assert mmbuf.archives.containers.hdf5_filters.zlib is zlib
        mmbuf.export_hdf5(sys.argv[1], sys.argv[3] + ".h5")
        mmbuf.convert(sys.argv[3] + ".h5", sys.argv[2])
    """
    run_python(code, noisy.path, target, tmp_path / "between")
    with mmbuf.import_archive(target, tmp_path / "copy") as copy:
        assert_same_buffers(copy, noisy)


def test_import_options(filled, target, tmp_path):
    mmbuf.export_hdf5(filled, target)
    with mmbuf.import_archive(
        target, tmp_path / "a", capacity=15, fields=["obs", "action"]
    ) as copy:
        assert list(copy.schema) == ["obs", "action"]
        assert copy.read()["action"].tolist() == list(range(135, 150))
        assert np.flatnonzero(copy.read()["_first"]).tolist() == [5]
    with pytest.raises(FileExistsError):
        mmbuf.import_archive(target, tmp_path / "a")


def test_convert_between_every_kind(filled, tmp_path):
    source = filled
    for name in ("a", "b.h5", "c.hdf5", "d"):
        mmbuf.convert(source, tmp_path / name)
        source = tmp_path / name
    with mmbuf.open(source) as copy:
        assert_same_buffers(copy, filled)


@pytest.mark.parametrize(
    "options", [{"layout": "round"}, {"part_size": 10}, {"part_size": "big"}, {"memory": "1MB"}]
)
def test_bad_options_leave_nothing(filled, tmp_path, options):
    with pytest.raises(errors.ArgumentError):
        mmbuf.export_hdf5(filled, tmp_path / "x.h5", **options)
    assert os.listdir(tmp_path) == ["replay"]


def test_only_an_export_is_replaced_unasked(filled, target, tmp_path):
    for part_size in (None, "1MB", "1MB", None):
        filled.add(step(filled.stats()["added"]))
        mmbuf.export_hdf5(filled, target, part_size=part_size)
    with h5py.File(target) as file:
        assert file["actions"][-1] == 153
    target.write_text("mine")
    with pytest.raises(errors.ExistsError):
        mmbuf.export_hdf5(filled, target)
    assert target.read_text() == "mine"
    with pytest.raises(errors.ExistsError, match="other files"):
        mmbuf.export_hdf5(filled, target.parent, overwrite=True)
    mmbuf.export_hdf5(filled, target, overwrite=True)
    with pytest.raises(errors.BusyError):
        mmbuf.convert(target, filled.path, overwrite=True)
    with pytest.raises(errors.ArgumentError, match="both"):
        mmbuf.export_hdf5(filled, filled.path, overwrite=True)


def test_a_killed_export_leaves_the_previous_one(noisy, target, tmp_path):
    mmbuf.export_hdf5(noisy, target)
    before = target.read_bytes()
    code = """
        def stall(done, total):
            if done > 1000:
                print(flush=True)
                sys.stdin.read()
        mmbuf.export_hdf5(sys.argv[1], sys.argv[2], memory="32MB", progress=stall)
    """
    with start_python(code, noisy.path, target, stdin=-1) as exporter:
        exporter.stdout.readline()
        with pytest.raises(errors.BusyError):
            mmbuf.export_hdf5(noisy, target)
        exporter.kill()
    assert target.read_bytes() == before
    with pytest.raises(errors.FormatError):
        mmbuf.import_archive(f"{target}.partial/output", tmp_path / "copy")
    mmbuf.export_hdf5(noisy, target)
    assert os.listdir(target.parent) == [target.name]


def cut(path):
    path.write_bytes(path.read_bytes()[:-5000])


def flip(path):
    with h5py.File(path) as file:
        at = file["observations"].id.get_chunk_info(0).byte_offset + 900
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def shorten(path):
    with h5py.File(path, "r+") as file:
        file["actions"].resize(3, axis=0)


def blank(path):
    with h5py.File(path, "r+") as file:
        rows = len(file["actions"])
        file["actions"].resize(0, axis=0)
        file["actions"].resize(rows, axis=0)


def swap(path):
    shutil.copy(path.with_name("part-00000.h5"), path)


@pytest.mark.parametrize("harm", [cut, flip, shorten, blank, swap, os.unlink])
def test_a_damaged_part_is_an_error_and_leaves_no_buffer(noisy, target, harm):
    mmbuf.export_hdf5(noisy, target, part_size="1MB")
    harm(target / "part-00002.h5")
    with pytest.raises(errors.FormatError, match="part-00002"):
        mmbuf.import_archive(target, target.parent / "copy")
    assert os.listdir(target.parent) == [target.name]


def test_one_part_does_not_pass_for_the_whole(noisy, target):
    mmbuf.export_hdf5(noisy, target, part_size="1MB")
    with pytest.raises(errors.FormatError, match="one part"):
        mmbuf.import_archive(target / "part-00000.h5", target.parent / "copy")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_emptied_buffer_keeps_its_schema(filled, target, tmp_path, layout):
    filled.clear()
    mmbuf.export_hdf5(filled, target, layout=layout)
    with mmbuf.import_archive(target, tmp_path / "copy") as copy:
        assert_same(plain(copy.read()), steps(0, 0))


@pytest.mark.slow
def test_no_flipped_bit_in_an_export_goes_unnoticed(filled, target, tmp_path):
    mmbuf.export_hdf5(filled, target)
    content, expected, refused = target.read_bytes(), marked(filled.read()), 0
    random = np.random.default_rng(0)
    for at in random.choice(np.flatnonzero(np.frombuffer(content, np.uint8)), 150):
        target.write_bytes(
            content[:at] + bytes([content[at] ^ 1 << random.integers(8)]) + content[at + 1 :]
        )
        try:
            with mmbuf.import_archive(target, tmp_path / "copy") as copy:
                assert_same(marked(copy.read()), expected)
            shutil.rmtree(tmp_path / "copy")
        except errors.FormatError:
            refused += 1
    assert refused > 100


def test_dropping_rows_while_a_stream_has_room_warns(noisy, tmp_path):
    with pytest.warns(UserWarning, match="drops 200; capacity=3,600"):
        mmbuf.convert(noisy, tmp_path / "copy", capacity=3000)


def test_a_users_file_deep_in_a_buffer_is_not_overwritten(closed, tmp_path):
    mmbuf.export_hdf5(closed, tmp_path / "x.h5")
    (closed / "segments/mine.wav").touch()
    with pytest.raises(errors.ExistsError, match="other files"):
        mmbuf.convert(tmp_path / "x.h5", closed, overwrite=True)


@pytest.mark.parametrize("part", ["segments", "state.npy", "segments/steps-0000.npy"])
def test_no_part_of_a_buffer_is_overwritten(closed, part):
    with pytest.raises(errors.ExistsError, match="belongs to the buffer"):
        mmbuf.export_hdf5(closed, closed / part, overwrite=True)
    with mmbuf.open(closed) as buffer:
        assert len(buffer.read()["_id"]) == 5000


@pytest.mark.parametrize("layout", ["flat", "minari"])
def test_hdf5_itself_checks_every_chunk(filled, tmp_path, layout):
    mmbuf.export_hdf5(filled, tmp_path / "x", layout=layout)
    datasets = []
    with h5py.File(tmp_path / ("x" if layout == "flat" else "x/data/main_data.hdf5")) as file:
        file.visititems(lambda _, node: datasets.append(node) if hasattr(node, "dtype") else None)
        assert all(dataset.fletcher32 and dataset[:].size for dataset in datasets)
    assert len(datasets) > 4
