"""Exports, read by the libraries that they are for."""

import h5py
import numpy as np
import pytest
from archives.test_variable_fields import file_of, frame
from helpers import assert_same
from helpers.rollouts import Read, cut, ends, episodes, join, rollout, with_final

import mmbuf
from mmbuf.cli.main import main
from mmbuf.fields.images import REVERSED

ENVS = [rollout((5, 9, 3, 13)), cut(rollout((11, 2, 10, 7), 100), 0, 27)]
EPISODES = [*episodes(ENVS[0]), *episodes(ENVS[1]), cut(ENVS[1], 23)]  # The last is unfinished.


def fill(folder, change=lambda rows: rows):
    with mmbuf.ReplayBuffer(folder, 100, streams=2) as buffer:
        for stream, rows in enumerate(ENVS):
            buffer.extend(change(rows), stream=stream)
    return folder


def with_rich_observations(rows):
    def rich(obs):
        frames = (obs[:, 0, None, None, None] * np.ones((32, 36, 3))).astype(np.uint8)
        word = np.char.add("步", obs[:, 0].astype(int).astype("U3"))
        return {"eye": frames, "parts": (obs, obs[:, 0] > 9), "word": word}

    return rows | {"obs": rich(rows["obs"]), "next_obs": rich(rows["next_obs"]), "x": rows["obs"]}


@pytest.mark.parametrize("change", [lambda rows: rows, with_rich_observations])
def test_minari_loads_the_minari_layout(folder, tmp_path, monkeypatch, change):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    mmbuf.export_hdf5(fill(folder, change), tmp_path / "sets/walk-v1", layout="minari")
    dataset = minari.load_dataset("walk-v1")
    assert (dataset.total_episodes, dataset.total_steps, dataset.spec.version) == (8, 57, 1)
    assert list(minari.list_local_datasets()) == ["walk-v1"]
    for loaded, own in zip(dataset, map(change, EPISODES), strict=True):
        obs, expected = loaded.observations, with_final(own)
        if "x" in own:
            assert obs.pop("word") == expected.pop("word").tolist()
            assert dataset.observation_space["eye"].contains(obs["eye"][0])
            assert dataset.observation_space["word"].contains("步1")
            assert_same(loaded.infos, {"x": own["x"]})
        assert_same(obs, expected)
        assert all(map(dataset.action_space.contains, loaded.actions))
        assert_same((loaded.actions, loaded.rewards), (own["action"], own["reward"]))
        assert_same(loaded.terminations, own["terminated"])
        is_last = np.arange(len(loaded)) == len(loaded) - 1
        assert_same(loaded.truncations, is_last & ~own["terminated"])


def test_minari_loads_files_text_and_attributes(folder, tmp_path):
    import minari

    frames = [file_of(frame(number, (32, 40, 3))) for number in range(4)]
    frames[2] += REVERSED
    masks, tiny = frame(0, (4, 32, 32)), frame(1, (4, 3, 8, 8))
    obs = {"cam": frames, "mask": masks, "tiny": tiny, "word": ["", "举起", "a", "bc"]}
    space = '{"type": "Box", "dtype": "float32", "shape": [1], "low": [-2], "high": [2]}'
    options = {"seed": 7, "options": {"goal": {"at": [1, 2]}}, "task": "lift"}
    with mmbuf.ReplayBuffer(folder, 9, compress={"obs/cam": "jpeg", "obs/tiny": "png"}) as buffer:
        buffer.extend(
            obs={name: values[:-1] for name, values in obs.items()},
            next_obs={name: values[1:] for name, values in obs.items()},
            action=np.zeros((3, 1), np.float32),
            reward=np.ones(3),
            _attributes=options | {"id": "mine"},
        )
        buffer.set_attributes({"action_space": space, "observation_space": space, "author": "Ada"})
        mmbuf.export_hdf5(buffer, tmp_path / "lift", layout="minari")
        rows = buffer.read()
    dataset = minari.MinariDataset(tmp_path / "lift/data")
    found = dataset[0].observations
    assert found.pop("word") == obs["word"]
    np.testing.assert_allclose(found.pop("cam")[1:], rows["next_obs"]["cam"], atol=2)
    assert_same(found, {"mask": masks, "tiny": tiny})
    assert dataset.observation_space["word"].contains("举起")
    assert (dataset.action_space.high, dataset.storage.metadata["author"]) == (2, {"Ada"})
    [metadata] = dataset.storage.get_episode_metadata([0])
    np.testing.assert_equal(
        {name: metadata[name] for name in ("id", *options)}, options | {"id": 0}
    )
    with h5py.File(tmp_path / "lift/data/main_data.hdf5") as file:
        assert file["episode_0/observations/cam"][3].tobytes() == frames[3]


def test_episodes_that_minari_adds_to_an_export_are_read(folder, tmp_path):
    import minari

    mmbuf.export_hdf5(fill(folder), tmp_path / "walk", layout="minari")
    own = EPISODES[0]
    episode = minari.data_collector.EpisodeBuffer(
        observations=with_final(own),
        actions=own["action"],
        rewards=own["reward"],
        terminations=own["terminated"],
        truncations=own["truncated"],
    )
    minari.MinariDataset(tmp_path / "walk/data").update_dataset_from_buffer([episode])
    assert_same(Read(tmp_path / "walk").rows["next_obs"], join([*ENVS, own])["next_obs"])


def test_d3rlpy_loads_the_flat_layout(folder, tmp_path):
    import d3rlpy

    mmbuf.export_hdf5(fill(folder), tmp_path / "x.h5")
    with (tmp_path / "x.h5").open("rb") as file:
        loaded = d3rlpy.dataset.load_v1(file)
    for episode, own in zip(loaded, EPISODES, strict=True):
        assert_same(episode.observations, own["obs"])
        assert_same((episode.actions[:, 0], episode.rewards[:, 0]), (own["action"], own["reward"]))
        assert episode.terminated == own["terminated"][-1]


def test_tianshou_loads_the_flat_layout(folder, tmp_path):
    from tianshou.data import ReplayBuffer

    mmbuf.export_hdf5(fill(folder), tmp_path / "x.h5")
    names = ["observations", "actions", "rewards", "terminals", "timeouts", "episode_terminals"]
    with h5py.File(tmp_path / "x.h5") as file:
        buffer = ReplayBuffer.from_data(*(file[name] for name in (*names, "next_observations")))
    rows, batch = join(ENVS), buffer[np.arange(57)]
    assert_same(
        (batch.obs, batch.act, batch.obs_next), (rows["obs"], rows["action"], rows["next_obs"])
    )
    assert_same(batch.done, np.append(ends(rows)[:-1], True))


@pytest.mark.parametrize("change", [lambda rows: rows, with_rich_observations])
def test_the_plot_has_a_strip_of_frames_for_images(folder, tmp_path, change):
    assert main(["info", str(fill(folder, change)), "--plot", str(tmp_path / "x.svg")]) == 0
    drawing = (tmp_path / "x.svg").read_text(encoding="utf-8")
    assert "Episode return" in drawing
    assert drawing.count("<image") == (8 if change is with_rich_observations else 0)
    assert main(["info", str(folder), "--plot", str(tmp_path / "x.nope")]) == 1
