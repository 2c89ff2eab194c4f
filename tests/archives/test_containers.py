"""What the kinds of file list, beside plain arrays."""

import json

import numpy as np
from helpers import assert_same
from helpers.rollouts import Read, marked, rollout, wrapped

ROWS = rollout()


def test_a_ring_whose_cursor_is_in_a_sidecar(tmp_path):
    for name, array in ROWS.items():
        np.save(tmp_path / name, np.roll(array, 2, axis=0))
    (tmp_path / "meta.json").write_text(json.dumps({"ptr": 2, "size": 15, "env": "Maze"}))
    assert_same(Read(tmp_path).rows, wrapped(marked(ROWS)))
