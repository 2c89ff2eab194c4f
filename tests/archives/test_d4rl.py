import h5py
import numpy as np
import pytest
from helpers import SHARED, assert_same, plain, steps

import mmbuf
from mmbuf import errors

NAMES = ["observations", "actions", "rewards", "next_observations", "terminals", "timeouts"]


@pytest.fixture
def write(tmp_path):
    def write(rows=25, width=3, options=None, **changes):
        datasets = dict(zip(NAMES, steps(0, rows, width).values(), strict=True)) | changes
        with h5py.File(tmp_path / "数据 set.hdf5", "w") as file:
            for name, data in datasets.items():
                if isinstance(data, np.ndarray):
                    file.create_dataset(name, data=data, **(options or {}) if data.ndim > 1 else {})
                elif data is not None:
                    file[name] = data
        return tmp_path / "数据 set.hdf5"

    return write


@pytest.fixture
def load(folder):
    def load(path, **options):
        with mmbuf.import_archive(path, folder, memory="32MB", **options) as buffer:
            assert buffer.capacity == "unlimited"
            return buffer.read()

    return load


@pytest.mark.parametrize(
    "options",
    [
        None,
        {"compression": "gzip"},
        {"chunks": (1000, 300)},
        {"chunks": (7, 300), "compression": 1, "shuffle": True},
        {"chunks": (700, 128), "compression": 1},
        {"chunks": (4999, 37), "compression": 1, "shuffle": True},
        {"chunks": (999, 100), "compression": "lzf", "fletcher32": True},
    ],
)
@pytest.mark.slow
def test_any_chunking(write, load, options):
    frames = np.arange(6001 * 300, dtype=">f4").reshape(6001, 300)
    batch = load(
        write(6000, options=options, observations=frames[:-1], next_observations=frames[1:])
    )
    assert_same(plain(batch), steps(0, 6000) | {"obs": frames[:-1], "next_obs": frames[1:]})
    assert np.flatnonzero(batch["_first"]).tolist() == list(range(0, 6000, 10))


def test_columns_float_flags_and_extras(write, load):
    expected = steps(0, 25)
    path = write(
        rewards=expected["reward"][:, None],
        terminals=expected["terminated"][:, None].astype(np.float32),
        **{"infos/qpos": np.ones((25, 2)), "infos/seed": 3, "metadata/weights": np.ones(25)},
    )
    with pytest.warns(UserWarning, match="left out.*infos/seed, metadata"):
        assert_same(plain(load(path)), expected | {"infos": {"qpos": np.ones((25, 2))}})


@pytest.mark.parametrize("limit", [None, 10])
def test_without_next_observations(write, load, limit):
    """Wide enough to take several batches."""
    changes = {"timeouts": None} if limit else {}
    path = write(1005, 1000, next_observations=None, **changes)
    batch, expected = load(path, max_episode_steps=limit), steps(0, 1005, 1000)
    last = (np.arange(1005) % 10 == 9) | (np.arange(1005) == 1004)
    expected["next_obs"][last] = expected["obs"][last]
    expected["truncated"] |= expected["terminated"] & bool(limit)
    assert_same(plain(batch), expected)
    assert_same(batch["_has_next"], ~last)
    assert_same(batch["_first"], np.roll(last, 1))


def test_the_step_limit_counts_from_each_episode_start(write, load):
    path = write(12, next_observations=None, timeouts=None, terminals=np.arange(12) == 1)
    assert np.flatnonzero(load(path, max_episode_steps=4)["truncated"]).tolist() == [5, 9]


def test_episode_terminals_end_episodes(write, load):
    ends = (np.arange(25) == 3).astype(np.float32)
    batch = load(write(next_observations=None, timeouts=None, episode_terminals=ends))
    assert np.flatnonzero(batch["_first"]).tolist() == [0, 4, 10]


@pytest.mark.filterwarnings("ignore:.*an episode of its own")
def test_a_pair_of_two_dtypes_loses_nothing(write, load):
    precise = np.full((25, 3), 0.1)
    assert_same(load(write(next_observations=precise))["next_obs"], precise)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": np.zeros(24)}, r"actions.*\(24,\).*25 steps"),
        ({"observations": np.zeros((26, 3))}, r"observations.*\(26, 3\)"),
        ({"actions": None}, r"no known layout.*rewards \(float32 of shape \(25,\)\).*--rename"),
        ({"terminals": np.full(25, 0.5)}, r"terminated.*0\.5"),
        ({"infos": h5py.SoftLink("/nowhere")}, "leads nowhere"),
    ],
)
def test_a_wrong_file_is_named(write, load, folder, changes, message):
    with pytest.raises(mmbuf.Error, match=message):
        load(write(**changes))
    assert not folder.exists()


def test_observations_that_were_never_written_are_not_zeros(write, load):
    with h5py.File(path := write(observations=None), "r+") as file:
        file.create_dataset("observations", (25, 3), "f4", chunks=(5, 3))[:10] = 1
    with pytest.raises(errors.FormatError, match="never written"):
        load(path)


def test_other_files(tmp_path, write, load):
    (tmp_path / "text.h5").write_text("hello")
    with pytest.raises(errors.FormatError, match="not an mmbuf"):
        load(tmp_path / "text.h5")
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "nothing.h5")
    path = write()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(errors.FormatError, match="truncated"):
        load(path)


def test_a_missing_filter_is_named(write, load):
    with h5py.File(path := write(actions=None), "r+") as file:
        file.create_dataset("actions", (25,), "f4", compression=32015, allow_unknown_filter=True)
    with pytest.raises(errors.FormatError, match="filter 32015"):
        load(path)


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_other_files_are_read_only_if_allowed(write, load, tmp_path, kind):
    other, actions = tmp_path / "other", np.arange(25) * 2
    if kind == "storage":
        actions.tofile(other)
    else:
        with h5py.File(other, "w") as file:
            file["a"] = actions
    with h5py.File(path := write(actions=None), "r+") as file:
        if kind == "link":
            file["actions"] = h5py.ExternalLink(other, "a")
        elif kind == "storage":
            file.create_dataset("actions", (25,), "i8", external=[(other, 0, 200)])
        else:
            layout = h5py.VirtualLayout((25,), "i8")
            layout[:] = h5py.VirtualSource(str(other), "a", (25,))
            file.create_virtual_dataset("actions", layout)
    with pytest.raises(errors.FormatError, match="allow_external"):
        load(path)
    away = other.rename(tmp_path / "away")
    with pytest.raises(errors.FormatError, match=r"missing|nowhere"):
        load(path, allow_external=True)
    away.rename(other)
    assert_same(load(path, allow_external=True)["action"], actions)


@pytest.mark.filterwarnings("ignore:.*(no timeouts|step limit)")
@pytest.mark.parametrize("name", ["fetchpush_infos_dataset", "maze2d_no_next_no_timeouts"])
def test_public_files(load, name):
    path = SHARED / f"archives/public/d4rl_{name}.hdf5"
    if not path.exists():
        pytest.skip("the public D4RL files are not here")
    batch = load(path)
    with h5py.File(path) as file:
        for field, dataset in zip(steps(0, 0), NAMES, strict=True):
            if dataset in file:
                assert_same(batch[field], file[dataset][:])
        if "next_observations" not in file:
            going_on = np.flatnonzero(batch["_has_next"])
            assert_same(batch["next_obs"][going_on], file["observations"][:][going_on + 1])


def test_flags_that_were_never_written_read_as_false_with_a_warning(write, load):
    with h5py.File(path := write(timeouts=None), "r+") as file:
        file.create_dataset("timeouts", (25,), bool, chunks=(5,))[19] = True
    with pytest.warns(UserWarning, match="timeouts were never written"):
        assert_same(plain(load(path)), steps(0, 25))
