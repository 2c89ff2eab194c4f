"""Pickles that only torch, TensorDict, joblib and pandas write."""

import pickle
import zipfile
from collections import deque

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from archives.test_pickled_lists import ROWS, objects, steps
from helpers import assert_same, run_python
from helpers.rollouts import FIELDS, Read, episodes, marked, rollout, without
from tensordict import TensorDict

from mmbuf import errors
from mmbuf.fields import trees


def dump(content, path):
    path.write_bytes(pickle.dumps(content))


def tensors(tree):
    return trees.transform(tree, lambda _, array: torch.tensor(array))


def frame(rows):
    columns = {}
    for name, array in rows.items():
        numbered = {f"{name}_{at}": column for at, column in enumerate(array.T)}
        columns |= numbered if array.ndim > 1 else {name: array}
    return pd.DataFrame(columns)


@pytest.mark.parametrize("save", [dump, torch.save])
def test_tensors(tmp_path, save):
    wide = rollout(width=300)
    table = torch.tensor(np.column_stack([wide["obs"], wide["reward"], wide["next_obs"]]))
    views = {"obs": table[:, :300], "reward": table[:, 300], "next_obs": table[:, 301:]}
    others = {
        "obs": torch.tensor(wide["obs"].T.copy()).T,
        "action": torch.arange(15).to(torch.uint32),
    }
    for content, rows in [
        (tensors(ROWS), ROWS),
        (deque(tensors(tuple(steps()))), ROWS),
        (steps(tensors(ROWS)), ROWS),  # Each is a view of one storage.
        (list(map(tensors, episodes(ROWS))), ROWS),
        (steps(wide), wide),
        (wide | views, wide),
        (wide | others, wide | {"action": wide["action"].astype(np.uint32)}),
        (TensorDict(tensors(ROWS), [16]), ROWS),
    ]:
        save(content, tmp_path / "x")
        assert_same(Read(tmp_path / "x").rows, marked(rows))


def test_what_torch_save_wrote_otherwise_is_named(tmp_path):
    torch.save(tensors(ROWS), tmp_path / "x", _use_new_zipfile_serialization=False)
    with pytest.raises(errors.FormatError, match=r"before PyTorch 1\.6"):
        Read(tmp_path / "x")
    torch.save(torch.load(tmp_path / "x"), tmp_path / "y")
    assert_same(Read(tmp_path / "y").rows, marked(ROWS))
    with zipfile.ZipFile(tmp_path / "y") as old, zipfile.ZipFile(tmp_path / "z", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(errors.FormatError, match="has been compressed"):
        Read(tmp_path / "z")


@pytest.mark.parametrize("save", [dump, torch.save, TensorDict.memmap])
def test_a_torchrl_rollout(tmp_path, save):
    outcome = {name: ROWS[name][:, None] for name in ("reward", "terminated", "truncated")}
    outcome |= {"done": outcome["terminated"] | outcome["truncated"]}
    own = {"observation": ROWS["obs"], "action": ROWS["action"], "done": np.zeros((16, 1), bool)}
    content = own | {"next": outcome | {"observation": ROWS["next_obs"]}}
    save(TensorDict(tensors(content), [16]), tmp_path / "x")
    assert_same(Read(tmp_path / "x").rows, marked(ROWS))


@pytest.mark.parametrize("compress", [0, 3, "gzip"])
def test_joblib(tmp_path, compress):
    fortran = ROWS | {"obs": np.asfortranarray(ROWS["obs"])}
    for content in fortran, steps(), episodes(ROWS), {"memory": objects(steps()), "size": 16}:
        joblib.dump(content, tmp_path / "x", compress)
        assert_same(Read(tmp_path / "x").rows, marked(ROWS))


@pytest.mark.parametrize("protocol", [4, 5])
def test_data_frames(tmp_path, protocol):
    named = [frame(ROWS), frame(ROWS)]
    for table, storage in zip(named, ("python", "pyarrow"), strict=True):
        table.columns = table.columns.astype(pd.StringDtype(storage))
    for content in [
        *named,
        frame(ROWS).copy().iloc[:, ::-1],
        pd.DataFrame(ROWS["obs"].copy()).add_prefix("obs_").join(frame(without(ROWS, "obs"))),
        frame(ROWS).assign(kind=pd.Categorical(["a"] * 16)),
        pd.concat([frame(ROWS)[:5], frame(ROWS)[5:]]),
        pd.DataFrame(steps(), columns=FIELDS).astype({"reward": "float32"}),
        pd.DataFrame(steps()).astype({2: "float32"}),
        list(map(frame, episodes(ROWS))),
    ]:
        pd.to_pickle(content, tmp_path / "x.pkl.gz", protocol=protocol)
        assert_same(Read(tmp_path / "x.pkl.gz").rows, marked(ROWS))


def test_a_data_frame_indexed_by_episode(tmp_path):
    parts = [frame(without(own, "next_obs", "terminated", "truncated")) for own in episodes(ROWS)]
    pd.concat(parts, keys=range(4), names=["episode", None]).to_pickle(tmp_path / "x")
    assert_same(Read(tmp_path / "x").rows["_first"], marked(ROWS)["_first"])


def test_no_writer_is_imported(tmp_path):
    torch.save(TensorDict(tensors(ROWS), [16]), tmp_path / "a")
    joblib.dump(frame(ROWS), tmp_path / "b")
    script = """
        mmbuf.convert(sys.argv[1:3], sys.argv[3])
        print(sys.modules.keys() & {"torch", "tensordict", "pandas", "joblib"})
    """
    assert run_python(script, *(tmp_path / name for name in ("a", "b", "c.h5"))).strip() == "set()"
