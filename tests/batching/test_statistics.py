import numpy as np
import pytest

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
