"""Minari's infos and metadata, on their way in and out again."""

import json
import sys

import h5py
import pytest
from helpers import assert_same
from helpers.rollouts import Read, episodes, rollout, with_final, write_hdf5

import mmbuf
from mmbuf import errors

ROWS = rollout()


def save_minari(folder, **metadata):
    tree = {
        f"episode_{number}": {
            "observations": with_final(own),
            "actions": own["action"],
            "rewards": own["reward"],
            "terminations": own["terminated"],
            "truncations": own["truncated"],
            "infos": {"x": -with_final(own), "hand": {"y": 2 * with_final(own)}},
        }
        for number, own in enumerate(episodes(ROWS))
    }
    (folder / "data").mkdir(parents=True)
    write_hdf5(folder / "data/main_data.hdf5", tree, {"author": "Ada"})
    (folder / "data/metadata.json").write_bytes(json.dumps(metadata).encode())
    return folder


def test_infos_come_out_as_they_went_in(tmp_path):
    mmbuf.convert(save_minari(tmp_path / "in"), tmp_path / "out", layout="minari")
    with h5py.File(tmp_path / "out/data/main_data.hdf5") as file:
        infos, observations = file["episode_2/infos"], with_final(episodes(ROWS)[2])
        assert set(infos) == {"x", "hand"}
        assert_same((infos["x"][:], infos["hand/y"][:]), (-observations, 2 * observations))
    assert_same(Read(tmp_path / "out").rows, Read(tmp_path / "in").rows)


def test_infos_stay_apart_from_a_field_that_has_the_name_of_one(tmp_path):
    source = write_hdf5(tmp_path / "x.h5", ROWS | {"x": ROWS["obs"], "infos": {"x": -ROWS["obs"]}})
    mmbuf.convert(source, tmp_path / "out", layout="minari")
    assert_same(Read(tmp_path / "out").rows, Read(source).rows)


def test_metadata_becomes_attributes_as_far_as_they_fit(tmp_path):
    metadata = {"env_spec": "{}", "total_steps": 15, "observation_space": "0" * 5_000_000}
    source = save_minari(tmp_path / "in", **metadata)
    with pytest.warns(UserWarning, match="observation_space is too large, and is left out"):
        buffer = mmbuf.import_archive(source, tmp_path / "out")
    with buffer:
        assert buffer.attributes == {"author": "Ada", "env_spec": "{}"}


def test_tables_without_pyarrow_name_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    spaces = dict.fromkeys(["observation_space", "action_space"], "{}")
    (tmp_path / "metadata.json").write_bytes(json.dumps(spaces | {"data_format": "arrow"}).encode())
    (tmp_path / "0").mkdir()
    (tmp_path / "0/part-0.arrow").write_bytes(b"ARROW1")
    with pytest.raises(errors.FormatError, match="arrow extra"):
        Read(tmp_path)
