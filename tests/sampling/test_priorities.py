import itertools

import numpy as np
import pytest
from helpers import (
    assert_frequencies,
    assert_genuine,
    assert_same,
    ids_at,
    marked,
    serials,
    step,
    steps,
)

import mmbuf
from mmbuf import errors
from mmbuf.batching.batcher import Batcher
from mmbuf.sampling.choice import NOTHING, Chooser


@pytest.fixture
def buffer(folder):
    with mmbuf.ReplayBuffer(folder, 100, alpha=0.5, seed=0) as opened:
        yield opened


def priorities(buffer, stream=None):
    return buffer.read(stream=stream)["_priority"].tolist()


@pytest.mark.parametrize("alpha", [0, 0.6, 2])
def test_frequencies_and_weights_across_wrapped_streams(folder, alpha):
    given = np.random.default_rng(0).choice([0, 0.5, 1, 2], 400)
    with mmbuf.ReplayBuffer(folder, 150, streams=3, alpha=alpha, seed=0) as buffer:
        buffer.extend(steps(0, 333), _priority=given[:333], stream=0)
        buffer.extend(steps(333, 360), _priority=given[333:360], stream=2)
        masses = {n: given[n] ** alpha * (given[n] > 0) for n in range(283, 360)}
        batch = buffer.sample(100_000, beta=0.7)
        assert_genuine(batch)
        assert_frequencies(batch["action"].tolist(), masses)
        expected = (given[batch["action"]] ** alpha / 0.5**alpha) ** -0.7
        np.testing.assert_allclose(batch["_weight"], expected, 1e-6)
        assert batch["_weight"].dtype == np.float32
        own = {number: masses[number] for number in range(333, 360)}
        assert_frequencies(buffer.sample(30_000, stream=2)["action"].tolist(), own)
        with pytest.raises(errors.NotEnoughDataError):
            buffer.sample(1, stream=1)


@pytest.mark.parametrize("from_list", [False, True])
@pytest.mark.parametrize("outlier", [4.0, 1e12])
def test_without_replacement_is_one_draw_after_another(folder, monkeypatch, outlier, from_list):
    if from_list:
        monkeypatch.setattr(Batcher, "_sample_quickly", lambda *_: None)
        monkeypatch.setattr(Chooser, "_choose_by_chance", lambda *_: (NOTHING, 0))
    given = [outlier, 1, 2, 3, 0]
    with mmbuf.ReplayBuffer(folder, 5, alpha=1, seed=0) as buffer:
        buffer.extend(action=np.arange(5), _priority=given)
        drawn = [tuple(buffer.sample(2, replace=False)["action"]) for _ in range(2000)]
        with pytest.raises(errors.NotEnoughDataError, match="holds 4"):
            buffer.sample(5, replace=False)
    pairs = itertools.permutations(range(4), 2)
    masses = {(a, b): given[a] * given[b] / (sum(given) - given[a]) for a, b in pairs}
    assert_frequencies(
        drawn, {pair: mass for pair, mass in masses.items() if mass > 1e-6 * outlier}
    )


def test_an_outlier_makes_no_draw_list_the_rows(buffer, monkeypatch):
    buffer.extend(steps(0, 130), _priority=10.0 ** np.linspace(-30, 30, 130))
    buffer.sample(1)
    before = buffer._handle.store.priorities._tree.totals.copy()
    monkeypatch.delattr(Chooser, "_choose_from_list")
    assert sorted(buffer.sample(100, replace=False)["action"]) == list(range(30, 130))
    assert_same(buffer._handle.store.priorities._tree.totals, before)


def test_new_rows_get_the_largest_live_priority(folder):
    with mmbuf.ReplayBuffer(folder, 3, alpha=0.5) as buffer:
        buffer.add(step(0))
        assert priorities(buffer) == [1]
        buffer.add(step(1), _priority=0.25)
        buffer.update_priorities(ids_at(buffer, [0]), [1000])
        buffer.add(step(2))
        assert priorities(buffer) == [1000, 0.25, 1000]
        buffer.update_priorities(ids_at(buffer, [2]), [3])
        buffer.add_batch(steps(3, 4))  # which evicts the outlier
        buffer.extend(steps(4, 5))
        assert priorities(buffer) == [3, 3, 3]
        buffer.clear()
        buffer.add(step(5))
        assert priorities(buffer) == [1]


def test_a_refused_row_evicts_nothing_from_the_tree(folder):
    with mmbuf.ReplayBuffer(folder, 2, alpha=1) as buffer:
        buffer.extend(action=[0, 1], _priority=[1, 0])
        with pytest.raises(errors.SchemaError):
            buffer.add(action=0.5)
        assert buffer.sample(9)["action"].tolist() == [0] * 9


def test_updates_for_evicted_rows_and_padding_are_ignored(buffer):
    buffer.extend(steps(0, 150))
    buffer.update_priorities(
        ids_at(buffer, [[3, 60], [-1, 60], [49, 50]]), [[9, 8], [np.nan, 7], [6, 5]]
    )
    assert priorities(buffer)[:11] == [5, *[1] * 9, 7]
    assert buffer.stats()["ignored_updates"] == 2


@pytest.mark.parametrize("wrong", [np.nan, np.inf, -1e-9, 1e39])
def test_a_bad_priority_changes_nothing(buffer, wrong):
    buffer.extend(steps(0, 2))
    with pytest.raises(errors.ArgumentError, match="priority"):
        buffer.update_priorities(ids_at(buffer, [0, 1]), [5, wrong])
    with pytest.raises(errors.ArgumentError, match="priority"):
        buffer.extend(steps(2, 4), _priority=[5, wrong])
    assert priorities(buffer) == [1, 1]


def test_bad_updates(buffer, tmp_path):
    buffer.extend(steps(0, 4))
    for wrong in (4, 1 << 47):
        with pytest.raises(errors.MissingRowError):
            buffer.update_priorities(ids_at(buffer, [0, wrong]), [5, 5])
    with pytest.raises(errors.ArgumentError, match=r"ids\[:, 0\]"):
        buffer.update_priorities(ids_at(buffer, [[0, 1], [2, 3]]), [5, 5])
    with mmbuf.open(buffer.path) as reader, pytest.raises(errors.ReadOnlyError):
        reader.update_priorities(ids_at(buffer, [0]), [5])
    assert priorities(buffer) == [1] * 4
    with mmbuf.ReplayBuffer(tmp_path / "uniform", 9) as uniform:
        with pytest.raises(errors.SchemaError, match="alpha"):
            uniform.add(step(0), _priority=2)
        uniform.extend(buffer.read())
        with pytest.raises(errors.ArgumentError, match="alpha"):
            uniform.update_priorities([0], [5])


def test_zero_is_never_drawn_and_a_tiny_priority_is(buffer):
    buffer.extend(steps(0, 50), _priority=np.zeros(50))
    with pytest.raises(errors.NotEnoughDataError, match="above zero"):
        buffer.sample(1)
    buffer.update_priorities(ids_at(buffer, np.array([[7]])), np.array([1e-300]))
    assert set(buffer.sample(100)["action"]) == {7}


def test_an_update_does_not_make_a_row_without_a_successor_drawable(buffer):
    buffer.extend(steps(0, 2), _has_next=[False, True])
    buffer.update_priorities(ids_at(buffer, [0, 1]), 0)
    buffer.update_priorities(ids_at(buffer, [0, 1]), [100, 1])
    assert set(buffer.sample(100)["action"]) == {1}


def test_the_largest_draw_gives_a_live_row(folder):
    """The random state is the one from which SplitMix64 returns all ones."""
    word = 2**64 - 1
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        word = (word ^ word >> shift ^ word >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
    with mmbuf.ReplayBuffer(folder, 500, alpha=1) as buffer:
        buffer.extend(steps(0, 100), _priority=[*np.geomspace(1e-3, 0.7, 98), 0, 0])
        buffer._handle.random.view(np.uint64)[0] = (word - 0x9E3779B97F4A7C15) % 2**64
        assert buffer.sample(1)["action"].tolist() == [97]


@pytest.mark.parametrize(("rows", "memory"), [(3000, None), (600_000, "32MB")])
def test_the_tree_cannot_drift(folder, rows, memory):
    """With the small budget, most priorities are not mapped."""
    random, expected = np.random.default_rng(0), np.ones(rows + 500, np.float32)
    with mmbuf.ReplayBuffer(folder, rows, alpha=1, memory=memory) as buffer:
        buffer.extend(action=np.arange(rows + 500, dtype=np.int32))
        for _ in range(200 if memory is None else 10):
            ids, given = random.integers(500, rows + 500, 5000), 10 ** random.uniform(-9, 9, 5000)
            buffer.update_priorities(ids_at(buffer, ids), given)
            expected[ids] = given
        assert_same(buffer.read()["_priority"], expected[500:])
        batch = buffer.sample(99, beta=1)
        np.testing.assert_allclose(
            batch["_weight"], expected[500:].min() / expected[serials(buffer, batch)], 1e-6
        )
        tree = buffer._handle.store.priorities._tree
    with mmbuf.open(folder) as rebuilt:
        rebuilt.sample(1)
        assert_same(rebuilt._handle.store.priorities._tree[:3], tree[:3])
    assert tree.totals[1] == pytest.approx(expected[500:].sum(dtype=np.float64), rel=1e-12)


def test_a_reader_follows_adds_and_updates(buffer):
    buffer.extend(steps(0, 5), _priority=[1, 0, 0, 0, 0])
    with mmbuf.open(buffer.path) as reader:
        assert set(reader.sample(50)["action"]) == {0}
        buffer.update_priorities(ids_at(buffer, [0, 3]), [0, 1])
        assert set(reader.sample(50)["action"]) == {3}
        buffer.extend(steps(5, 50_000), _priority=np.arange(5, 50_000) == 49_990)
        assert set(reader.sample(50)["action"]) == {49_990}


@pytest.mark.parametrize("layout", ["flat", "compact"])
def test_priorities_survive_reopening_export_and_import(buffer, tmp_path, layout):
    buffer.extend(steps(0, 130), _priority=np.random.default_rng(0).random(130))
    buffer.update_priorities(ids_at(buffer, [50, 51]), [0, 9])
    expected = marked(buffer.read())
    buffer.close()
    with pytest.raises(errors.ArgumentError, match=r"alpha=0\.5, not 0\.7"):
        mmbuf.ReplayBuffer(buffer.path, alpha=0.7)
    mmbuf.export_hdf5(buffer.path, tmp_path / "x.h5", layout=layout)
    with mmbuf.import_archive(tmp_path / "x.h5", tmp_path / "copy") as copy:
        assert copy.alpha == 0.5
        assert_same(marked(copy.read()), expected)


def test_resuming_draws_what_an_unbroken_run_would(tmp_path):
    def run(folder, pause):
        buffer, drawn = mmbuf.ReplayBuffer(folder, 70, alpha=0.6, seed=3), []
        for turn in range(6):
            buffer.extend(steps(30 * turn, 30 * turn + 30))
            drawn += (batch := buffer.sample(20))["action"].tolist()
            buffer.update_priorities(batch["_id"], np.arange(20.0))
            if pause:
                buffer.close()
                buffer = mmbuf.ReplayBuffer(folder)
        buffer.close()
        return drawn

    assert run(tmp_path / "paused", True) == run(tmp_path / "unbroken", False)


def test_an_import_can_add_priorities(closed, tmp_path):
    with mmbuf.import_archive(closed, tmp_path / "copy", alpha=0.6) as copy:
        assert set(priorities(copy)) == set(copy.sample(9)["_weight"]) == {1}


def test_a_damaged_priority_is_an_error(buffer):
    buffer.extend(steps(0, 5))
    buffer.close()
    np.load(buffer.path / "segments/priorities-0000.npy", "r+")[0, 2] = 255
    with mmbuf.open(buffer.path) as reader, pytest.raises(errors.FormatError, match="priority"):
        reader.sample(1)
