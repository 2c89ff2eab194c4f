"""Keeping some episodes, and adding fields."""

import shutil

import h5py
import numpy as np
import pytest
from helpers import assert_same, marked, steps
from helpers.stored import STORED

import mmbuf
from mmbuf.archives import curation
from mmbuf.archives.source import MemoryPlan
from mmbuf.errors import ArgumentError, ExistsError, MissingRowError, SchemaError

SECOND = 1 << 40  # the first episode of stream 1


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(MemoryPlan, "batch_bytes", 700)
    monkeypatch.setattr(curation, "_MOST_CELLS", 16)


@pytest.fixture
def wrapped(folder):
    """Stream 0 has half of episode 1, then 2, 3, 5 and 6, as 4 was dropped. Stream 1 has three."""
    with mmbuf.ReplayBuffer(folder, 90, streams=2, alpha=1) as buffer:
        buffer.extend(steps(0, 45), stream=0)
        buffer.clear(0, since=40)
        buffer.extend(steps(40, 60), _priority=np.arange(1.0, 21), stream=0)
        buffer.extend(steps(100, 125), stream=1)
        for number in (1, 5, SECOND + 1):
            buffer.set_attributes({"success": True, "seed": number % 7}, episode=number)
        yield buffer


@pytest.fixture
def demos(tmp_path):
    """As robomimic has them: four of five steps, with no end flag set."""
    with h5py.File(tmp_path / "demos.h5", "w") as file:
        for n, success in enumerate([1, 0, 1, 0]):
            group = file.create_group(f"data/demo_{n}")
            group["actions"], group["obs/arm"] = np.full((5, 1), n), np.zeros((5, 2))
            group.attrs.update(success=success, task="ab"[n // 2], gain=np.float32(n / 10))
        file["mask/train"], file["mask/valid"] = [b"demo_0", b"demo_1", b"demo_3"], [b"demo_2"]
    return tmp_path / "demos.h5"


def kept(source, tmp_path, **options):
    with mmbuf.import_archive(source, tmp_path / "copy", overwrite=True, **options) as copy:
        return copy.read(stream=0)["action"].ravel()[copy.episodes(0)["_start"]].tolist()


@pytest.mark.parametrize("kind", ["buffer", "checkpoint", "export"])
@pytest.mark.parametrize("by_number", [True, False])
def test_episodes_keep_their_rows_attributes_and_priorities(wrapped, tmp_path, kind, by_number):
    assert wrapped.episodes()["_episode"].tolist() == [1, 2, 3, 5, 6, *range(SECOND, SECOND + 3)]
    source, numbers = tmp_path / "saved", [SECOND + 1, 5, 1, 5]
    if kind == "buffer":
        source = wrapped
    elif kind == "checkpoint":
        mmbuf.checkpoint(wrapped, source)
    else:
        mmbuf.export_hdf5(wrapped, source)
        numbers = np.array([0, 3, 6])
    options = {"episodes": numbers} if by_number else {"where": {"success": True}}
    mmbuf.convert(source, tmp_path / "some.h5", layout="compact", **options)
    with mmbuf.import_archive(tmp_path / "some.h5", tmp_path / "copy") as copy:
        table = copy.episodes()
        assert table["_length"].tolist() == [5, 10, 10]
        assert table["seed"].tolist() == [1, 5, (SECOND + 1) % 7]
        for stream, rows in enumerate([np.r_[0:5, 25:35], np.r_[10:20]]):
            whole = marked(wrapped.read(stream=stream))
            assert_same(marked(copy.read(stream=stream)), {n: a[rows] for n, a in whole.items()})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"episodes": [range(2), 3]}, [0, 1, 3]),
        ({"where": {"success": True}}, [0, 2]),
        ({"where": {"mask": "train", "success": False}}, [1, 3]),
        ({"where": {"gain": [0.1, 0.3]}}, [1, 3]),
        ({"where": {"task": "b"}, "episodes": range(0, 4, 3)}, [3]),
    ],
)
def test_demonstrations_stay_apart(demos, tmp_path, options, expected):
    assert kept(demos, tmp_path, **options) == expected


def test_parts_that_have_nothing_to_keep_are_passed_over(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(MemoryPlan, "batch_bytes", 200_000)
    noise = np.random.default_rng(0).integers(0, 256, (120, 20_000), np.uint8)
    with mmbuf.ReplayBuffer(folder, 120) as buffer:
        buffer.extend(steps(0, 120), noise=noise)
        mmbuf.export_hdf5(buffer, tmp_path / "parts", layout="compact", part_size="1MB")
    with mmbuf.import_archive(tmp_path / "parts", tmp_path / "copy", episodes=[10, 11]) as copy:
        assert_same(copy.read()["noise"], noise[100:])


def test_merged_sources_are_numbered_through(demos, tmp_path):
    assert kept([demos, demos, demos], tmp_path, episodes=[3, 8, 9]) == [3, 0, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"episodes": range(2, 10**15)}, MissingRowError, "no episode 4; .* 1 to 3, 5 to 6, 10995"),
        ({"episodes": []}, ArgumentError, "empty"),
        ({"episodes": [True, False]}, ArgumentError, "flatnonzero"),
        ({"where": {"succes": True}}, ArgumentError, "they have success, seed"),
        ({"where": {"seed": "5"}}, ArgumentError, 'seed="5"; .* seed has 1, 5, 3'),
        ({"add": {"reward": 0.0}}, SchemaError, "a field already"),
        ({"add": {"obs/x": 0.0}}, SchemaError, "taken"),
        ({"add": {"next_action": 0}}, SchemaError, "successor"),
    ],
)
def test_an_error_says_what_there_is(wrapped, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        mmbuf.convert(wrapped, tmp_path / "copy", **options)
    assert not (tmp_path / "copy").exists()


def test_numbers_are_refused_where_an_old_buffer_s_episodes_are_marked_anew(folder, tmp_path):
    shutil.copytree(STORED / "version-1/spelled/buffer", folder)
    with pytest.raises(ArgumentError, match="convert all of it first"):
        mmbuf.convert(folder, tmp_path / "copy", episodes=0)


def test_a_choice_may_not_replace_the_export_of_its_source(wrapped, tmp_path):
    mmbuf.export_hdf5(wrapped, tmp_path / "all.h5")
    mmbuf.convert(wrapped, tmp_path / "some", episodes=2)
    with pytest.raises(ExistsError):
        mmbuf.export_hdf5(tmp_path / "some", tmp_path / "all.h5")


def test_every_row_of_a_checkpoint_gets_new_fields(wrapped, tmp_path):
    mmbuf.checkpoint(wrapped, tmp_path / "saved")
    add = {"logp": 0.5, "state": {"h": np.ones((2, 3), np.float16)}, "task": "lift"}
    options = {"add": add, "mutable": ["state"]}
    with mmbuf.import_archive(tmp_path / "saved", tmp_path / "copy", **options) as copy:
        rows = marked(copy.read(stream=1))
        assert_same(rows.pop("logp"), np.full(25, 0.5, np.float32))
        assert_same(rows.pop("state"), {"h": np.ones((25, 2, 3), np.float16)})
        assert rows.pop("task").tolist() == ["lift"] * 25
        assert_same(rows, marked(wrapped.read(stream=1)))
        copy.update(copy.sample(1)["_id"], state={"h": np.zeros((1, 2, 3))})


def test_a_merge_adds_a_field_only_where_it_is_lacking(buffer, tmp_path):
    buffer.extend(obs={"a": np.arange(3)}, next_obs={"a": np.arange(1, 4)})
    mmbuf.convert(buffer, tmp_path / "new.h5", add={"obs/goal": 7})
    sources = [buffer.path, tmp_path / "new.h5"]
    with mmbuf.import_archive(sources, tmp_path / "both", add={"obs/goal": 0}) as both:
        assert both.read()["next_obs"]["goal"].tolist() == [0, 0, 0, 7, 7, 7]


def test_an_added_flag_that_is_set_ends_every_episode(demos, tmp_path):
    mmbuf.convert(demos, tmp_path / "x.h5", fields=["action"], add={"terminated": True})
    assert kept(tmp_path / "x.h5", tmp_path, episodes=[4, 19]) == [0, 3]
