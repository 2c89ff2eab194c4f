"""Each format's layout, built by hand. `interop` has files that the libraries themselves write."""

import gzip
import io
import json
import pickle
import sys

import h5py
import numpy as np
import pytest
from helpers import assert_same
from helpers.rollouts import (
    Read,
    cut,
    ends,
    episodes,
    join,
    marked,
    rollout,
    save_dopamine,
    with_final,
    without,
    without_finals,
    wrapped,
    write_hdf5,
)

import mmbuf
from mmbuf import errors
from mmbuf.fields import trees

ROWS = rollout((4, 1, 7, 3, 2, 2, 3, 1, 2, 6, 2, 9))  # More than ten, to be sorted as numbers.


def in_ring(rows, slots):
    """The slots of a ring after `rows` have been added to it."""

    def place(_, array):
        ring = np.zeros((slots, *array.shape[1:]), array.dtype)
        ring[np.arange(len(array)) % slots] = array
        return ring

    return trees.transform(rows, place)


def test_robomimic(tmp_path):
    demos = {
        f"demo_{number}": {
            "obs": {"arm": own["obs"]},
            "next_obs": {"arm": own["next_obs"]},
            "actions": own["action"],
            "rewards": own["reward"],
            "dones": np.full(len(own["obs"]), own["terminated"][-1], np.int64),
            "initial_state": np.ones((1, 2)),
        }
        for number, own in enumerate(episodes(ROWS), 1)
    }
    read = Read(write_hdf5(tmp_path / "x.hdf5", {"data": demos, "mask": {"train": [b"demo_1"]}}))
    expected = without(marked(ROWS), "truncated")
    expected |= {name: {"arm": ROWS[name]} for name in ("obs", "next_obs")}
    expected["dones"] = join([demo["dones"] for demo in demos.values()])
    assert_same(read.rows, expected)
    assert read.notes.endswith("each step: initial_state")  # One episode has only one step.
    with pytest.warns(UserWarning, match="left out"):
        buffer = mmbuf.import_archive(tmp_path / "x.hdf5", tmp_path / "replay")
    with buffer:  # `dones` is set on every successful step, and ends no episode there either.
        assert_same(buffer.read()["_first"], expected["_first"])
        assert len(buffer.sample(4, n_step=2)["reward"]) == 4


def test_demonstrations_that_disagree(tmp_path):
    demos = {f"demo_{n}": {"obs": np.ones((3, 2 + n)), "actions": np.ones(3)} for n in range(2)}
    with pytest.raises(errors.FormatError, match=r"obs is \(\(2,\).* and \(\(3,\)"):
        Read(write_hdf5(tmp_path / "x.hdf5", {"data": demos}))


def jpeg(frame):
    image = pytest.importorskip("PIL.Image").fromarray(frame)
    image.save(encoded := io.BytesIO(), "JPEG", quality=95)
    return np.frombuffer(encoded.getvalue(), np.uint8)


def padded_jpegs(frames):
    rows = [jpeg(frame) for frame in frames]
    return np.stack([np.pad(row, (0, 900 - len(row))) for row in rows])


def colours(numbers):
    colour = np.stack([numbers * 4, numbers * 0 + 30, 255 - numbers], axis=1).astype(np.uint8)
    return np.broadcast_to(colour[:, None, None], (len(numbers), 16, 24, 3))


@pytest.fixture
def aloha(tmp_path):
    for number, own in enumerate(episodes(ROWS)):
        # OpenCV writes the first channel as blue.
        images = {"top": padded_jpegs(colours(own["action"])[..., ::-1])}
        tree = {"action": own["action"], "observations": {"qpos": own["obs"], "images": images}}
        write_hdf5(tmp_path / f"episode_{number}.hdf5", tree | {"compress_len": np.ones((1, 4))})
    return tmp_path


def test_aloha(aloha):
    read, expected = Read(aloha), marked(ROWS)
    assert (read.format, read.notes) == ("ALOHA", "")
    assert np.abs(read.rows["obs"]["images"]["top"] - 1.0 * colours(ROWS["action"])).max() < 3
    assert_same(read.rows["obs"]["qpos"], expected["obs"])
    expected = without(expected, "obs", "reward", "next_obs", "terminated")
    assert_same(without(read.rows, "obs"), expected | {"truncated": ends(ROWS)})
    assert len(Read(aloha / "episode_2.hdf5").rows["action"]) == 7


def test_jpeg_without_pillow_names_the_extra(aloha, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(errors.FormatError, match="jpeg extra"):
        Read(aloha)


def test_minari_0_4_with_jpeg_rows_of_one_length(tmp_path):
    tree = {
        f"episode_{number}": {
            "observations": {"_index_0": with_final(own), "_index_1": padded_jpegs(frames)},
            "actions": own["action"],
            "rewards": own["reward"][:, None],
            "terminations": own["terminated"][:, None],
            "truncations": own["truncated"][:, None],
            "infos": {"x": -with_final(own)},
        }
        for number, own in enumerate(episodes(ROWS))
        for frames in [colours(np.arange(len(own["obs"]) + 1))]
    }
    (tmp_path / "data").mkdir()
    write_hdf5(tmp_path / "data/main_data.hdf5", tree, {"total_episodes": 13})
    read = Read(tmp_path)
    rows = read.rows | {name: read.rows[name][0] for name in ("obs", "next_obs")}
    infos = {"infos": {"x": -ROWS["obs"]}, "next_infos": {"x": -ROWS["next_obs"]}}
    assert_same(rows, marked(ROWS) | infos)
    assert read.rows["obs"][1].shape == (42, 16, 24, 3)
    assert "holds 12 episodes, and declares 13" in read.notes


def test_d3rlpy_1_splits_on_episode_terminals_only(tmp_path):
    terminals = ROWS["terminated"] | (ROWS["action"] == 7)
    tree = {"observations": ROWS["obs"], "actions": ROWS["action"], "rewards": ROWS["reward"]}
    tree |= {"terminals": terminals * 1.0, "episode_terminals": ends(ROWS) * 1.0}
    read = Read(write_hdf5(tmp_path / "x.h5", tree | {"discrete_action": True, "version": "1.0"}))
    assert_same(read.rows, without_finals(ROWS) | {"terminals": terminals})


def test_an_old_tianshou_ring_with_chunks_across_the_cursor(tmp_path):
    rows = rollout((30, 41, 20, 9), width=4000)
    meta = {"obs": rows["obs"], "obs_next": rows["next_obs"], "act": rows["action"]}
    meta |= {"rew": rows["reward"], "done": ends(rows)}
    meta = in_ring(meta | {"info": {"TimeLimit.truncated": rows["truncated"]}}, 64)
    settings = {"maxsize": 64, "_size": 64, "_index": 100 % 64}
    path = write_hdf5(tmp_path / "x.h5", {"_meta": meta}, settings, compression=1)
    assert_same(without(Read(path).rows, "info"), wrapped(marked(cut(rows, 36))))


def test_stable_baselines3_with_two_environments(tmp_path):
    envs = [ROWS, rollout((20, 22), 100)]
    names = ["observations", "actions", "rewards", "next_observations", "dones", "timeouts"]
    state = {"buffer_size": 30, "n_envs": 2, "pos": 12, "full": True}
    for name, field in zip(names, ROWS, strict=True):
        stored = [ends(rows) if name == "dones" else rows[field] for rows in envs]
        state[name] = in_ring(np.stack(stored, axis=1), 30)
    (tmp_path / "x.pkl").write_bytes(pickle.dumps(state))
    expected = tuple(wrapped(marked(cut(rows, 12))) for rows in envs)
    assert_same(tuple(Read(tmp_path / "x.pkl").streams), expected)


def test_ogbench(tmp_path):
    parts = episodes(ROWS)
    np.savez(
        path := tmp_path / "maze-v0.npz",
        observations=join([with_final(own) for own in parts]),
        actions=join([np.append(own["action"], -1) for own in parts]),
        terminals=join([np.append(own["action"] < 0, True) for own in parts]),
    )
    expected = without(marked(ROWS), "reward", "terminated") | {"truncated": ends(ROWS)}
    assert_same(Read(path).rows, expected)
    assert len(Read(path, rename={"terminals": "terminated"}).rows["action"]) == 42 + 12


def arrivals(own):
    """An episode's rows as Dreamer has them, each with the reward for reaching it."""
    return {
        "image": with_final(own),
        "reward": np.append(np.float32(0), own["reward"]),
        "is_first": np.append(True, own["action"] < 0),
        "is_last": np.append(False, ends(own)),
        "is_terminal": np.append(False, own["terminated"]),
    }


def test_drq(tmp_path):
    for number, own in enumerate(episodes(ROWS)):
        np.savez_compressed(
            tmp_path / f"20240101T0000{50 - number}_{number}_{len(own['obs'])}.npz",
            observation=with_final(own),
            action=np.append(0, own["action"]),
            reward=arrivals(own)["reward"][:, None],
            discount=np.append(1, 1.0 - own["terminated"])[:, None],
        )
    np.savez(tmp_path / "a_summary.npz", returns=np.ones(12))
    expected = marked(ROWS) | {"discount": 1.0 - ROWS["terminated"]}
    assert_same(Read(tmp_path).rows, expected)
    assert_same(Read(tmp_path / "20240101T000050_0_4.npz").rows, cut(expected, 0, 4))


def test_dreamer_2(tmp_path):
    for number, own in enumerate(episodes(ROWS)):
        path = tmp_path / f"20240101T0000{number:02}-ab{99 - number}-{len(own['obs'])}.npz"
        np.savez(path, **arrivals(own), action=np.append(0, own["action"]))
    assert_same(Read(tmp_path).rows, marked(ROWS))
    with pytest.raises(errors.FormatError, match="which step a reward belongs to"):
        Read(path.rename(tmp_path / "renamed.npz"))


def test_dreamer_3_follows_each_chain_of_chunks(tmp_path):
    envs = [ROWS, rollout((9, 8), 100)]
    for env, rows in enumerate(envs):
        steps = join(
            [arrivals(own) | {"action": np.append(own["action"], 0)} for own in episodes(rows)]
        )
        for number, start in enumerate(range(0, len(steps["action"]), 5)):
            chunk, names = cut(steps, start, start + 5), f"e{env}n{number}-e{env}n{number + 1}"
            np.savez(
                tmp_path / f"20240101T{number}F{env}-{names}-{len(chunk['action'])}.npz", **chunk
            )
            np.savez(tmp_path / f"20240101T{number}F{env}-e{env}n{number}-0-1.npz", **chunk)
    read = Read(tmp_path)
    assert read.format == "DreamerV3"
    assert_same(tuple(read.streams), tuple(map(marked, envs)))


def dopamine_checkpoint(folder, suffix, added, slots, padding=3):
    parts = [
        join([trees.transform(cut(ROWS, 0, padding), lambda _, a: a * False), own])
        for own in episodes(ROWS)
    ]
    ring = in_ring(cut(join(parts), 0, added), slots)
    invalid = (added - 1 + np.arange(5)) % slots
    save_dopamine(folder, suffix, ring, add_count=np.array(added), invalid_range=invalid)
    with gzip.open(folder / f"episode_end_indices_ckpt.{suffix}.gz", "wb") as file:
        pickle.dump(set(np.flatnonzero(ends(ring))), file)


@pytest.mark.parametrize("padding", [3, 0])
def test_dopamine_joins_checkpoints_that_overlap(tmp_path, padding):
    total = 42 + 12 * padding
    for suffix, added in ((8, 20), (9, total // 2 + 2), (10, total)):
        dopamine_checkpoint(tmp_path, suffix, added, total // 2 + 1, padding)
    assert_same(Read(tmp_path).rows, without_finals(ROWS))


def test_dopamine_unwraps_one_checkpoint(tmp_path):
    dopamine_checkpoint(tmp_path, 0, 20, 50)
    dopamine_checkpoint(tmp_path, 1, 78, 50)  # The oldest slots are the last two of a padding.
    assert_same(Read(tmp_path / "$store$_action_ckpt.1.gz").rows, without_finals(cut(ROWS, 15)))
    (tmp_path / "add_count_ckpt.1.gz").unlink()
    with pytest.raises(errors.FormatError, match=r"add_count_ckpt\.1\.gz is missing"):
        Read(tmp_path)


@pytest.mark.parametrize(("added", "is_known"), [(30, True), (35, False), (9, True), (12, False)])
def test_cpprb_is_rotated_only_where_a_break_shows_the_cursor(tmp_path, added, is_known):
    rows = cut(ROWS, max(0, added - 20), added)
    if added == 35:
        rows = cut(rollout((15, 20)), 15)
    data = in_ring(cut(rollout((15, 20)) if added == 35 else ROWS, 0, added), min(20, added))
    np.savez(tmp_path / "x.npz", safe=True, version=1, data=data, Nstep=False, cache=None)
    read = Read(tmp_path / "x.npz")
    assert_same(read.rows["action"], (rows if is_known else data)["action"])
    assert ("order of its rows is unknown" not in read.notes) == is_known


class BufferedData:
    def __init__(self, data, env):
        self.data, self.meta = data, {"env": env}


@pytest.mark.parametrize("dropped", [(), ("next_obs",)])
def test_di_engine_sorts_out_environments(tmp_path, dropped):
    """Wide and long enough to be stacked in several goes. Each episode has a number of its own."""
    envs = [rollout((60, 50, 40), 1000 * env, 600) for env in range(2)]
    items = []
    for at in range(150):
        for env, rows in enumerate(envs):
            step = {name: array[at] for name, array in without(rows, *dropped).items()}
            step["done"] = bool(step.pop("terminated") | step.pop("truncated"))
            items.append(BufferedData(step, env + 2 * int(ends(rows)[:at].sum())))
    deque = np.frombuffer(pickle.dumps(items, 4), np.uint8)
    read = Read(write_hdf5(tmp_path / "x.hkl", {"data/data0": deque}, {"HICKLE_VERSION": "5.0.3"}))
    for found, rows in zip(read.streams, envs, strict=True):
        expected = without_finals(rows) if dropped else marked(rows)
        assert_same(found, without(expected, "truncated") | {"terminated": ends(rows)})


def test_a_torchrl_key_is_never_a_path(tmp_path):
    (storage := tmp_path / "buffer/storage").mkdir(parents=True)
    (tmp_path / "secret.memmap").write_bytes(bytes(4))
    meta = {"../../secret": {"shape": [4], "dtype": "torch.uint8"}, "shape": [4]}
    (storage / "meta.json").write_bytes(json.dumps(meta).encode())
    (storage / "storage_metadata.json").write_bytes(b'{"is_pytree": false, "len": 4}')
    with pytest.raises(errors.FormatError, match=r"the file for \.\./\.\./secret is missing"):
        Read(tmp_path / "buffer")


def test_an_episode_in_another_file_is_not_followed(tmp_path):
    write_hdf5(tmp_path / "other.h5", {"demo": {"actions": np.ones(3)}})
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["data/demo_0"] = h5py.ExternalLink(tmp_path / "other.h5", "demo")
    with pytest.raises(errors.FormatError, match="allow_external"):
        Read(tmp_path / "x.h5")


def test_torchrl_without_next_observations_or_terminated(tmp_path):
    def dump(folder, tree):
        folder.mkdir(parents=True)
        meta = {"shape": [len(rows["obs"]) + 1]}
        for key, node in tree.items():
            if isinstance(node, dict):
                dump(folder / key, node)
                meta[key] = {"type": "TensorDict"}
            else:
                padded = np.concatenate([node, node[:1]])
                padded.tofile(folder / f"{key}.memmap")
                meta[key] = {"shape": padded.shape, "dtype": f"torch.{node.dtype}"}
        (folder / "meta.json").write_text(json.dumps(meta))

    rows = rollout()
    count, done = np.arange(len(rows["obs"])), rows["terminated"] | rows["truncated"]
    after = {
        "step_count": count + 1,
        "reward": rows["reward"],
        "done": done,
        "truncated": rows["truncated"],
    }
    tree = {
        "observation": rows["obs"],
        "action": rows["action"],
        "step_count": count,
        "next": after,
    }
    dump(tmp_path / "storage", tree)
    held = {"is_pytree": False, "len": len(count)}
    (tmp_path / "storage/storage_metadata.json").write_text(json.dumps(held))
    assert_same(without(Read(tmp_path).rows, "step_count", "next"), without_finals(rows))
