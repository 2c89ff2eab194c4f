"""Merging, keeping the newest rows, dealing out to streams, renaming, and the minari layout."""

import json
import os
import shutil
import sys

import h5py
import numpy as np
import pytest
from helpers import assert_same, steps
from helpers.rollouts import Read, cut, episodes, join, marked, rollout, without, write_hdf5

import mmbuf
from mmbuf import errors
from mmbuf.cli.main import main

OLD, NEW = rollout((4, 1, 7, 3, 9, 2)), rollout((5, 6, 2, 8), 100)


@pytest.fixture
def old(tmp_path):
    return write_hdf5(tmp_path / "old.h5", OLD)


@pytest.fixture
def new(tmp_path):
    np.savez(tmp_path / "new.npz", **NEW)
    return tmp_path / "new.npz"


@pytest.fixture
def vector(folder):
    """Two streams of unequal lengths, with priorities."""
    with mmbuf.ReplayBuffer(folder, 100, streams=2, alpha=0.5) as buffer:
        for stream, rows in enumerate((OLD, NEW)):
            buffer.extend(rows, _priority=rows["action"] + 1.0, stream=stream)
    return folder


@pytest.fixture(params=["out.h5", "out"])
def target(request, tmp_path):
    return tmp_path / request.param


def test_single_streams_are_joined_and_the_newest_rows_kept(old, new, target):
    mmbuf.convert([old, new], target, capacity=30)
    assert_same(Read(target).rows, cut(marked(join([OLD, NEW])), -30))


def test_an_unfinished_episode_does_not_run_into_the_next_source(tmp_path, folder):
    with mmbuf.ReplayBuffer(folder, 2) as buffer:
        buffer.extend(action=[1, 2, 3])  # The start of this episode is evicted.
    mmbuf.convert([folder, folder], tmp_path / "out.h5")
    assert Read(tmp_path / "out.h5").rows["_first"].tolist() == [False, False, True, False]


def test_merged_streams_stay_apart_and_dtypes_widen(vector, tmp_path):
    wide = OLD | {"reward": OLD["reward"] + np.float64(0.1)}
    other = write_hdf5(tmp_path / "x.h5", without(wide, "obs") | {"eye": OLD["obs"]})
    with mmbuf.import_archive([vector, other], tmp_path / "out", rename={"eye": "obs"}) as merged:
        assert merged.stats()["stream_lengths"] == [26, 21, 26]
        assert_same(merged.read(stream=2)["reward"], wide["reward"])
        assert merged.read(stream=1)["_priority"].tolist() == (NEW["action"] + 1).tolist()
        assert set(merged.read(stream=2)["_priority"]) == {1}


def test_sources_that_differ_are_named(old, tmp_path):
    other = write_hdf5(tmp_path / "x.h5", rollout(width=4) | {"extra": np.ones(15)})
    with pytest.raises(errors.SchemaError, match=r"has extra.*--fields"):
        mmbuf.convert([old, other], tmp_path / "out")
    with pytest.raises(errors.SchemaError, match=r"'obs' is \(\(3,\).*old.h5.*\(\(4,\)"):
        mmbuf.convert([old, other], tmp_path / "out", fields=["obs"])
    with pytest.raises(errors.ArgumentError, match="both the source and the target"):
        mmbuf.convert([other, old], old, fields=["action"], overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["old.h5", "x.h5"]


def actions_by_episode(streams):
    return [
        part.tolist()
        for rows in streams
        for part in np.split(rows["action"], np.flatnonzero(rows["_first"]))
        if len(part)
    ]


def test_whole_episodes_are_dealt_out_in_order_of_age(old, target):
    mmbuf.convert(old, target, streams=3)
    streams = Read(target).streams
    assert [len(rows["action"]) for rows in streams] == [9, 9, 8]
    assert sorted(actions_by_episode(streams)) == [own["action"].tolist() for own in episodes(OLD)]
    for rows in streams:
        assert (np.diff(rows["action"]) > 0).all()
        assert_same(rows, {name: array[rows["action"]] for name, array in marked(OLD).items()})


def test_streams_that_ran_side_by_side_are_interleaved_by_age(vector, target):
    mmbuf.convert(vector, target, streams=1)
    firsts = [episode[0] for episode in actions_by_episode([Read(target).rows])]
    assert firsts == [0, 4, 100, 5, 105, 12, 111, 15, 24, 113]
    with mmbuf.import_archive(target, target.with_name("copy")) as copy:
        assert copy.capacity == 100
        assert copy.read()["_priority"].tolist() == (copy.read()["action"] + 1).tolist()


@pytest.mark.parametrize(("streams", "capacity"), [(2, 26), (3, 27), (3, 20), (13, 26), (4, 5)])
def test_dealing_drops_nothing_that_fits(old, tmp_path, streams, capacity):
    mmbuf.convert(old, tmp_path / "out.h5", streams=streams, capacity=capacity)
    held = [rows["action"] for rows in Read(tmp_path / "out.h5").streams]
    assert max(map(len, held)) <= capacity // streams
    assert sorted(np.concatenate(held)) == list(range(26))[-(capacity // streams * streams) :]


def test_unequal_streams_are_evened_out_only_if_asked(vector, tmp_path):
    with pytest.warns(UserWarning, match="drops 2;.*streams=2"):
        mmbuf.convert(vector, tmp_path / "cut", capacity=48)
    mmbuf.convert(vector, tmp_path / "dealt", capacity=48, streams=2)
    assert sum(len(rows["action"]) for rows in Read(tmp_path / "dealt").streams) == 47


def test_renaming_and_selecting(old, tmp_path):
    rename = {"obs": "obs/arm", "action": "reward_hint", "reward": "bonus/main"}
    mmbuf.convert(old, tmp_path / "out", rename=rename, fields=["obs", "next_obs", "bonus"])
    expected = {name: {"arm": OLD[name]} for name in ("obs", "next_obs")}
    rows = without(Read(tmp_path / "out").rows, "_first", "_has_next")
    assert_same(rows, expected | {"bonus": {"main": OLD["reward"]}})


def test_packing_follows_a_renamed_field_and_narrows_no_other_source(old, folder, tmp_path):
    with mmbuf.ReplayBuffer(folder, 50, store_as="float16") as buffer:
        buffer.extend(NEW)
    with mmbuf.import_archive(folder, tmp_path / "a", rename={"obs": "eye"}) as renamed:
        renamed.extend(without(OLD, "obs", "next_obs"), eye=OLD["obs"], next_eye=OLD["next_obs"])
        assert_same(renamed.read(21)["eye"], OLD["obs"].astype("f2").astype("f4"))
    with mmbuf.import_archive([folder, old], tmp_path / "b") as merged:
        assert_same(merged.read(21)["obs"], OLD["obs"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"nope": "x"}}, "unknown field 'nope'"),
        ({"rename": {"action": "a", "reward": "a"}}, "taken"),
        ({"rename": ["action"]}, "must be a dict"),
        ({"streams": 0}, "streams must be at least 1"),
        ({"streams": 5, "capacity": 4}, "capacity"),
        ({"layout": "minari", "fields": ["obs"]}, "needs the fields obs and action"),
        ({"layout": "minari", "part_size": "1MB"}, "part_size"),
    ],
)
def test_wrong_options_leave_nothing(old, tmp_path, options, message):
    with pytest.raises(mmbuf.Error, match=message):
        mmbuf.convert(old, tmp_path / "out", **options)
    assert os.listdir(tmp_path) == ["old.h5"]


@pytest.mark.skipif(sys.platform == "win32", reason="files are not sparse unless asked")
@pytest.mark.parametrize("name", ["out", "out.h5"])
def test_a_declared_size_that_the_disk_cannot_hold(tmp_path, name):
    """A sparse file declares it, and takes no space."""
    size = (
        1100 * shutil.disk_usage(tmp_path).free
        if name == "out.h5"
        else 2 * shutil.disk_usage(tmp_path).free
    )
    copies = size // 10**12 + 1
    (source := tmp_path / "source").mkdir()
    rows = size // copies // 10**6
    for field, width in (("obs", 10**6), ("action", 1)):
        np.lib.format.open_memmap(source / f"{field}.npy", "w+", np.uint8, (rows, width))
    with pytest.raises(errors.DiskError, match=r"needs at least .* free"):
        mmbuf.convert([source] * copies, tmp_path / name, max_episode_steps=9)
    assert os.listdir(tmp_path) == ["source"]


def test_the_minari_layout_is_minaris(vector, tmp_path):
    mmbuf.export_hdf5(vector, tmp_path / "walk", layout="minari")
    assert main(["verify", str(tmp_path / "walk")]) == 0
    metadata = json.loads((tmp_path / "walk/data/metadata.json").read_bytes())
    assert (metadata["dataset_id"], metadata["total_episodes"]) == ("walk-v0", 10)
    assert json.loads(metadata["action_space"])["n"] == 121
    with mmbuf.import_archive(
        inner := tmp_path / "walk/data/main_data.hdf5", tmp_path / "c"
    ) as copy:
        assert (copy.streams, copy.alpha) == (2, 0.5)
    with h5py.File(inner, "r+") as file:
        del file.attrs["mmbuf_minari"]
    rows = without(Read(inner).rows, "mmbuf")
    assert_same(rows, marked(join([OLD, NEW])))


@pytest.mark.parametrize("dropped", [(), ("next_obs", "terminated")])
def test_the_minari_layout_round_trips_exactly(folder, tmp_path, dropped):
    rows = rollout((9, 700, 1, 5), width=300)
    rows["truncated"][-1] = False
    rows["obs"][3] += 0.5  # A break.
    for name in ("obs", "next_obs"):
        rows[name] = {"a/b": (rows[name].astype(">f4"),), "word": rows[name][:, 0].astype("U7")}
    rows |= {"done": rows["truncated"] * 1.0, "time": rows["action"].astype("m8[s]")}
    rows |= {"_has_next": rows["action"] != 20, "_priority": rows["reward"]}
    with mmbuf.ReplayBuffer(folder, 3 * 713, streams=3, alpha=1) as buffer:
        buffer.extend(without(rows, *dropped), stream=0)
        buffer.extend(cut(without(rows, *dropped), 0, 30), stream=2)
        for _ in range(2):  # An earlier export is replaced.
            mmbuf.export_hdf5(buffer, tmp_path / "out", layout="minari", memory="32MB")
        with mmbuf.import_archive(tmp_path / "out", tmp_path / "copy") as copy:
            assert (copy.capacity, copy.alpha, copy.streams) == (3 * 713, 1, 3)
            for stream in range(3):
                pair = (without(each.read(stream=stream), "_id") for each in (copy, buffer))
                assert_same(*pair)
    with h5py.File(tmp_path / "out/data/main_data.hdf5") as file:
        assert all(own["terminations"][-1] or own["truncations"][-1] for own in file.values())


def test_the_commands(old, new, tmp_path, capsys):
    odd = without(NEW, "action") | {"did": NEW["action"], "seed": np.array(1)}
    np.savez(new, **odd)
    assert main(["info", str(new), "--rename", "did=action", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    returns = [own["reward"].sum() for own in episodes(NEW)]
    assert (facts["format"], facts["episodes"]) == ("flat .npz", 4)
    assert facts["episode_length"] == {"min": 2, "mean": 5.25, "max": 8}
    assert list(facts["episode_return"].values()) == [min(returns), np.mean(returns), max(returns)]
    assert facts["notes"] == ["left out, as not data of each step: seed"]
    line = [old, new, tmp_path / "out", "--rename", "did=action,reward=gain", "--streams", "2"]
    assert main(["convert", *map(str, line)]) == 0
    output = capsys.readouterr()
    assert "47 transitions" in output.out
    assert output.err == f"mmbuf: warning: {new}: {facts['notes'][0]}\n"
    assert main(["info", str(tmp_path / "out")]) == 0
    assert "episodes  10, of 1 to 9 steps" in capsys.readouterr().out


def test_info_counts_episodes_as_a_buffer_does(folder, tmp_path, capsys):
    """The first has lost its start, the last is unfinished, and some cross several batches."""
    with mmbuf.ReplayBuffer(folder, 2400, streams=2) as buffer:
        for stream in range(2):
            rows = rollout((50, 700, 1, 1, 400, 90 + stream), width=1000)
            buffer.extend(cut(rows, 0, len(rows["obs"]) - stream), stream=stream)
        stats = buffer.stats()
    mmbuf.export_hdf5(folder, tmp_path / "x.h5")
    assert main(["info", str(tmp_path / "x.h5"), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert stats["episodes"] == 9
    for name in ("episodes", "episode_length", "episode_return"):
        assert facts[name] == stats[name]


def test_a_later_source_displaces_an_earlier_one(tmp_path):
    for name, start in (("old", 0), ("new", 100)):
        with mmbuf.ReplayBuffer(tmp_path / name, 40, streams=2) as buffer:
            for stream in range(2):
                buffer.extend(steps(start + 20 * stream, start + 20 * stream + 20), stream=stream)
    sources = [tmp_path / "old", tmp_path / "new"]
    with mmbuf.import_archive(sources, tmp_path / "both", capacity=40, streams=4) as both:
        assert sorted(both.sample(40, replace=False)["action"]) == list(range(100, 140))


def test_a_target_that_holds_the_source_is_refused(filled, tmp_path):
    mmbuf.export_hdf5(filled, tmp_path / "parts", part_size="1MB")
    with pytest.raises(errors.ArgumentError, match="holds the source"):
        mmbuf.convert(tmp_path / "parts/part-00000.h5", tmp_path / "parts", overwrite=True)
