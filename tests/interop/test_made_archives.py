"""Archives that the real libraries wrote, against the rollouts that their environments gave."""

import json

import h5py
import numpy as np
import pytest
from helpers import SHARED
from helpers.rollouts import Read, join

from mmbuf.fields import trees

MADE = SHARED / "archives/made"
CASES = sorted(path.parent for path in MADE.glob("*/*/case.json"))
FORMATS = {"sb3": "Stable-Baselines3", "d3rlpy": "d3rlpy 2"}


def archives(case):
    if (case / "data").is_dir():
        return [case]
    return [path for path in case.iterdir() if path.name not in ("case.json", "expected.npz")]


def as_stored(expected, differs, read):
    """The true rollout as its case says it differs, its ends, and the rows with no successor."""
    if "agent_state" in expected:
        states = {name: expected.pop(name) for name in ("agent_state", "global_state")}
        expected |= {f"obs.{name}": rows[:-1] for name, rows in states.items()}
        expected |= {f"next_obs.{name}": rows[1:] for name, rows in states.items()}
        expected |= {"terminated": expected.pop("done"), "reward": expected["reward"][:, 0]}
    ended = expected["terminated"] | expected.get("truncated", False)
    lost = np.zeros(len(ended), bool)
    for field, how in differs.items():
        if "lost" in how or "overwritten" in how:
            lost = np.append(ended[:-1], "lost" in how)
        elif "NOT terminated" in how:
            expected["truncated"] &= ~expected["terminated"]
        elif how == "dones also counts timeouts":
            expected |= {"terminated": ended, "truncated": np.zeros_like(ended)}
        elif "channels-first" in how:
            expected[field] = expected[field].transpose(0, 3, 1, 2)
        elif "scaled" in how:
            assert "scaled to [-1, 1]" in read.notes
            expected["action"] = expected["action"] / 2
        elif "unnamed tuple" in how:
            renamed = {key.replace("cart", "0").replace("pole", "1"): key for key in expected}
            expected = {new: expected[old] for new, old in renamed.items()}
    for key in [key for key in expected if key.startswith("next_obs")]:
        expected[key] = expected[key].copy()
        expected[key][lost] = expected[key.removeprefix("next_")][lost]
    return expected, ended, lost


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.name}/{case.name}")
def test_each_matches_its_rollout(case):
    facts = json.loads((case / "case.json").read_bytes())
    for path in archives(case):
        read = Read(path)
        assert read.format.lower() == FORMATS.get(case.parent.name, case.parent.name).lower()
        lengths = [len(rows["_first"]) for rows in read.streams]
        assert lengths == facts["rows_per_env"]
        found = {".".join(map(str, keys)): rows for keys, rows in trees.walk(join(read.streams))}
        found["env"] = np.repeat(np.arange(len(lengths)), lengths)
        with np.load(case / "expected.npz") as file:
            expected, ended, lost = as_stored(dict(file), facts["differs"], read)
        for key, rows in expected.items():
            assert found[key].shape == rows.shape, key
            if "JPEG" in facts["differs"].get(key, ""):
                assert np.abs(found[key] - rows.astype(float)).mean() < 8
            elif key == "reward" or "scaled" in facts["differs"].get(key, ""):
                np.testing.assert_allclose(found[key], rows, rtol=1e-6, atol=1e-7, err_msg=key)
            else:
                assert found[key].dtype == rows.dtype, key
                np.testing.assert_array_equal(found[key], rows, key)
        is_oldest = np.diff(found["env"], prepend=-1) != 0
        starts = np.where(is_oldest, "wrapped" not in case.name, np.roll(ended, 1))
        np.testing.assert_array_equal(found["_first"], starts)
        np.testing.assert_array_equal(found["_has_next"], ~lost)


def test_a_public_robosuite_demonstration():
    path = SHARED / "archives/public/robosuite_wipe_demo.hdf5"
    if not path.exists():
        pytest.skip("the public files are not here")
    rows = Read(path).rows
    assert set(rows) == {"action", "states", "joint_torques", "_first", "_has_next"}
    with h5py.File(path) as file:
        np.testing.assert_array_equal(rows["states"], file["data/demo_1/states"])
