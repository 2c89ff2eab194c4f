import numpy as np
import pytest
from helpers import steps

import mmbuf
from mmbuf import errors


def assert_describes(found, values):
    """`values` has a column for each component."""
    values = np.asarray(values, float)
    finite = np.where(np.isfinite(values), values, np.nan)
    expected = {
        "count": np.isfinite(values).sum(axis=0),
        "min": np.nanmin(finite, axis=0),
        "max": np.nanmax(finite, axis=0),
        "mean": np.nanmean(finite, axis=0),
        "std": np.nanstd(finite, axis=0),
        "q01": np.nanquantile(finite, 0.01, axis=0),
        "q99": np.nanquantile(finite, 0.99, axis=0),
        "nan": np.isnan(values).sum(axis=0),
        "inf": np.isinf(values).sum(axis=0),
    }
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert found[name].shape == array.shape
        np.testing.assert_allclose(found[name], array, rtol=1e-7, err_msg=name)


def test_they_are_numpys_for_each_component_and_each_channel(folder):
    random = np.random.default_rng(0)
    state = random.normal(1e6, 1, (3000, 2, 3))
    state[::7, 0, 0], state[::9, 1, 1] = np.nan, -np.inf
    last, first = (
        random.integers(256, size=(3000, 8, 9, 3), dtype="u1"),
        random.random((3000, 2, 8, 8)),
    )
    done = np.arange(3000) % 100 == 99
    with mmbuf.ReplayBuffer(folder, 3000) as buffer:
        buffer.extend(obs={"state": state, "last": last, "first": first}, done=done)
        found, some = buffer.statistics(), buffer.statistics(["obs/state"], episodes=[4, 2])
    assert_describes(found["obs"]["state"], state)
    assert_describes(found["obs"]["last"], last.reshape(-1, 3))
    assert_describes(found["obs"]["first"], np.moveaxis(first, 1, -1).reshape(-1, 2))
    assert_describes(found["done"], done)
    assert (list(some), list(some["obs"])) == (["obs"], ["state"])
    assert_describes(some["obs"]["state"], np.concatenate([state[200:300], state[400:500]]))


def test_padding_and_text_are_left_out(folder):
    points = [np.random.default_rng(n).random((n % 9, 2)) for n in range(200)]
    with mmbuf.ReplayBuffer(
        folder, 200, schema={"points": ((None, 2), "f8"), "task": str}
    ) as buffer:
        assert np.isnan(buffer.statistics()["points"]["mean"]).all()
        buffer.extend(points=points, task=["lift"] * 200)
        [found] = buffer.statistics().values()
        with pytest.raises(errors.SchemaError, match="'task'"):
            buffer.statistics(["task"])
    assert_describes(found, np.concatenate(points))


def test_sampled_percentiles_are_close_though_the_data_drifts(folder, monkeypatch):
    monkeypatch.setattr("mmbuf.batching.statistics._KEPT_VALUES", 100)
    with mmbuf.ReplayBuffer(folder, 200_000) as buffer:
        buffer.extend(x=np.arange(200_000) / 200_000)
        found = buffer.statistics()["x"]
    assert [found["q01"], found["q99"]] == pytest.approx([0.01, 0.99], abs=0.002)
    assert found["mean"] == pytest.approx(0.5, abs=1e-5)


def test_wide_rows_are_taken_in_strips(folder, monkeypatch):
    monkeypatch.setattr("mmbuf.batching.statistics._STRIP_COLUMNS", 4)
    random = np.random.default_rng(0)
    wide, stacks = random.random((301, 10), "f4"), random.integers(9, size=(301, 2, 3, 8, 8))
    with mmbuf.ReplayBuffer(folder, 301) as buffer:
        buffer.extend(wide=wide, stacks=stacks)
        found = buffer.statistics()
    assert_describes(found["wide"], wide)
    assert_describes(found["stacks"], np.moveaxis(stacks, 2, -1).reshape(-1, 3))


def test_each_episode_is_found_after_evictions_and_drops(folder):
    with mmbuf.ReplayBuffer(folder, 90, streams=3) as buffer:
        buffer.extend(steps(0, 45))
        buffer.extend(steps(100, 125), stream=2)
        buffer.clear(2, since=10)
        buffer.extend(steps(200, 211), stream=2)
        numbers = buffer.episodes()["_episode"]
        found = [buffer.statistics(["action"], episodes=[n, n])["action"] for n in numbers]
        for gone in (0, 5, 1 << 40, (2 << 40) + 1, 3 << 40, -9):
            with pytest.raises(errors.MissingRowError, match=f"episode {gone} is not held"):
                buffer.statistics(episodes=[2, gone])
    assert [each["min"] for each in found] == [15, 20, 30, 40, 100, 200, 210]
    assert [each["count"] for each in found] == [5, 10, 10, 5, 10, 10, 1]
