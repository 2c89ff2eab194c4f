"""What the kinds of file list, beside plain arrays."""

import gzip
import json

import numpy as np
import pytest
from helpers import assert_same
from helpers.rollouts import Read, marked, rollout, without, wrapped, write_hdf5

ROWS = rollout()


def test_a_ring_whose_cursor_is_in_a_sidecar(tmp_path):
    for name, array in ROWS.items():
        np.save(tmp_path / name, np.roll(array, 2, axis=0))
    (tmp_path / "meta.json").write_text(json.dumps({"ptr": 2, "size": 15, "env": "Maze"}))
    assert_same(Read(tmp_path).rows, wrapped(marked(ROWS)))


@pytest.mark.parametrize("is_hdf5", [False, True])
def test_the_members_of_a_structured_array(tmp_path, is_hdf5):
    steps = np.empty(15, [(name, array.dtype, array.shape[1:]) for name, array in ROWS.items()])
    for name, array in ROWS.items():
        steps[name] = array
    np.save(path := tmp_path / "x.npy", steps)
    path = write_hdf5(tmp_path / "x.h5", {"steps": steps}) if is_hdf5 else path
    assert_same(Read(path).rows, marked(ROWS))


def test_dotted_names_and_flags_at_starts(tmp_path):
    first, arrays = marked(ROWS)["_first"], without(ROWS, "obs", "next_obs")
    np.savez(tmp_path / "x.npz", **arrays, is_first=first, **{"obs.arm": ROWS["obs"]})
    rows = Read(tmp_path / "x.npz").rows
    assert_same((rows["obs"], rows["_first"]), ({"arm": ROWS["obs"]}, first))


def test_numbered_dimensions_in_a_gzipped_table(tmp_path):
    table = b"obs_dim0,obs_dim1,action,reward\n1,2,0,1\n3,4,1,0\n"
    (tmp_path / "x.csv").write_bytes(gzip.compress(table))
    assert Read(tmp_path / "x.csv").rows["obs"].tolist() == [[1, 2], [3, 4]]


def test_a_line_of_json_may_be_a_whole_episode(tmp_path):
    (tmp_path / "ep0.jsonl").write_text('{"obs": [1, 2], "action": [0.5, 1], "reward": 1}')
    assert Read(tmp_path).rows["action"].tolist() == [[0.5, 1]]
