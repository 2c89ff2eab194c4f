"""Every reader stays within the smallest budget, on archives several times that size."""

import gzip
import json
import pickle
import shutil
from collections import deque
from itertools import pairwise

import h5py
import numpy as np
import pytest
from archives.test_foreign import BufferedData, arrivals, padded_jpegs
from helpers import run_python
from helpers.rollouts import cut, episodes, rollout, save_dopamine, with_final, write_hdf5

MEASURE = """
    import json, warnings
    from mmbuf.cli.meter import PeakMemory
    warnings.simplefilter("ignore")
    home, suffix, options = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
    mmbuf.convert(home / "small/x", home / f"small/out{suffix}", memory="32MB", **options)
    meter = PeakMemory()
    mmbuf.convert(home / "large/x", home / f"large/out{suffix}", memory="32MB", **options)
    print(meter.growth())
"""


def npz(path, tree):
    with path.open("wb") as file:
        np.savez(file, **tree)


def fortran_npz(path, rows):
    npz(path, rows | {"obs": np.asfortranarray(rows["obs"])})


def cpprb(path, rows):
    npz(path, {"safe": True, "version": 1, "Nstep": False, "data": rows})


def sb3(path, rows):
    """With a dict for each step, as a hindsight buffer has."""
    names = ["observations", "actions", "rewards", "next_observations", "dones", "timeouts"]
    state = {
        name: array.reshape(-1, 2, *array.shape[1:])
        for name, array in zip(names, rows.values(), strict=True)
    }
    slots = len(state["dones"])
    state["infos"] = np.array([{"step": step} for step in range(100 * slots)])
    path.write_bytes(
        pickle.dumps(state | {"buffer_size": slots, "n_envs": 2, "pos": 7, "full": True})
    )


def tianshou(path, rows):
    meta = {"obs": rows["obs"], "obs_next": rows["next_obs"], "act": rows["action"]}
    size = len(rows["obs"])
    settings = {"maxsize": size, "_size": size, "_index": size // 3}
    write_hdf5(path, {"_meta": meta}, settings, compression=1)


def minari(path, rows):
    """A thousand episodes."""
    with h5py.File(path, "w") as file:
        for number in range(len(rows["obs"]) // 4):
            own, group = (
                cut(rows, 4 * number, 4 * number + 4),
                file.create_group(f"episode_{number}"),
            )
            group["observations"], group["actions"] = with_final(own), own["action"]
            group["rewards"], group["terminations"] = own["reward"], own["terminated"]


def aloha(path, rows):
    path.mkdir()
    frames = padded_jpegs(np.zeros((1, 80, 80, 3), np.uint8))
    for number, own in enumerate(episodes(rows)):
        observed = {"qpos": own["reward"], "images": {"top": frames.repeat(len(own["obs"]), 0)}}
        tree = {"action": own["action"], "observations": observed}
        write_hdf5(path / f"episode_{number}.hdf5", tree)


def dreamer(path, rows):
    path.mkdir()
    for number, own in enumerate(episodes(rows)):
        steps = arrivals(own) | {"action": np.append(own["action"], 0)}
        npz(path / f"0T0-n{number}-n{number + 1}-{len(steps['action'])}.npz", steps)


def dopamine(path, rows):
    path.mkdir()
    save_dopamine(path, 0, rows, add_count=np.array(len(rows["obs"]) + 9))


def torchrl(path, rows):
    (storage := path / "storage").mkdir(parents=True)
    meta = {"shape": [len(rows["obs"])]}
    for name, array in rows.items():
        array.tofile(storage / f"{name}.memmap")
        meta[name] = {"shape": array.shape, "dtype": f"torch.{array.dtype}"}
    held = {"is_pytree": False, "len": len(rows["obs"])}
    (storage / "meta.json").write_bytes(json.dumps(meta).encode())
    (storage / "storage_metadata.json").write_bytes(json.dumps(held).encode())


def di_engine(path, rows):
    """Many small steps, of two environments, with each observation shared by two steps."""
    count = 3 * len(rows["obs"])
    frames = [np.full(240, step, np.float32) for step in range(count + 2)]
    items = [
        BufferedData({"obs": frames[at], "next_obs": frames[at + 2], "done": False}, at % 2)
        for at in range(count)
    ]
    pickled = np.frombuffer(pickle.dumps(items, 4), np.uint8)
    write_hdf5(path, {"data/data0": pickled}, {"HICKLE_VERSION": "5.0.3"})


def shared_lists(path, rows):
    """Each next observation refers back to an observation from far earlier in the pickle."""
    frames = [np.full(240, step, np.float32) for step in range(8 * len(rows["obs"]))]
    steps = {"obs": frames[:-1], "next_obs": frames[1:], "action": [0] * (len(frames) - 1)}
    path.write_bytes(pickle.dumps(steps))


def tuples(path, rows):
    frames = [np.full(240, step, np.float32) for step in range(8 * len(rows["obs"]))]
    steps = deque((own, 0, 0.5, following, False) for own, following in pairwise(frames))
    path.write_bytes(gzip.compress(pickle.dumps(steps), 1))


def growth(home, write, suffix, **options):
    for name, lengths in (("small", (20, 20)), ("large", (2600, 1400))):
        (home / name).mkdir()
        write(home / name / "x", rollout(lengths, width=4000))
    try:
        return int(run_python(MEASURE, home, suffix, json.dumps(options)))
    finally:
        shutil.rmtree(home / "large")


@pytest.mark.parametrize(
    "write",
    [
        fortran_npz,
        cpprb,
        sb3,
        tianshou,
        minari,
        aloha,
        dreamer,
        dopamine,
        torchrl,
        di_engine,
        shared_lists,
        tuples,
    ],
)
def test_each_reader(tmp_path, write):
    assert growth(tmp_path, write, ".h5") <= 32e6


@pytest.mark.parametrize(
    ("write", "suffix", "options"),
    [
        (sb3, "", {"streams": 3}),
        (sb3, ".h5", {"streams": 1, "capacity": 3000}),
        (npz, "", {"layout": "minari"}),
        (minari, "", {"layout": "minari"}),
    ],
)
def test_reshaping(tmp_path, write, suffix, options):
    assert growth(tmp_path, write, suffix, **options) <= 32e6
