"""What a second run takes over from a first, and what it must not."""

import importlib
import pickle
import sys
import threading
import warnings
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import stable_baselines3
from gymnasium import spaces
from helpers.sb3 import BOX, CHOICE, DICT, PROCESSES, Noise, assert_same_draws, fill, model_of, pair
from stable_baselines3 import DQN

import mmbuf
from mmbuf import errors
from mmbuf.adapters.sb3 import ReplayBuffer


class Counting(gymnasium.Env):
    """It never ends and always looks the same, and its reward counts the steps since a reset."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return 0, {}

    def step(self, action):
        self._steps += 1
        return 0, self._steps, False, False, {}


@pytest.fixture
def saved(folder, tmp_path):
    """A model that has left 8 transitions in `folder`."""
    options = {"path": folder, "n_steps": 3, "gamma": 0.5, "frame_stack": 3, "memory": "50MB"}
    model = model_of(options=options).learn(8)
    model.save(tmp_path / "model")
    model.replay_buffer.close()
    return tmp_path / "model"


def test_a_new_model_does_not_take_over_rows(saved, folder):
    with pytest.raises(errors.ExistsError, match=r"8 transitions.*resume=True.*another path"):
        model_of(options={"path": folder}).learn(2)
    model = model_of(options={"path": folder, "resume": True}).learn(2)
    assert model.replay_buffer.size() == 10
    model.replay_buffer.close()
    model = model_of(options={"path": folder})
    model.replay_buffer.reset()
    assert model.learn(2).replay_buffer.size() == 2


def test_two_new_models_do_not_share_a_folder(folder):
    first, second = (model_of(options={"path": folder}) for _ in range(2))
    assert len(first.replay_buffer.mmbuf) == 0
    with pytest.raises(errors.BusyError, match="a path of its own"):
        second.learn(2)


def test_a_model_that_has_no_copy_of_its_options_resumes(saved):
    DQN.load(saved).save(saved, exclude=["_mmbuf_kwargs"])
    assert DQN.load(saved).replay_buffer.size() == 8


@pytest.mark.parametrize("has_snapshot", [False, True])
def test_runs_that_branch_from_one_model_share_no_rows(folder, tmp_path, has_snapshot):
    def loaded(**options):
        model = DQN.load(tmp_path / "model", Noise(BOX, CHOICE), replay_buffer_kwargs=options)
        if has_snapshot:
            model.load_replay_buffer(tmp_path / "saved")
        return model

    def rows_after(model):
        with closing(model.learn(2).replay_buffer) as buffer:
            return buffer.size()

    warnings.filterwarnings("ignore", "the run in")
    model = model_of(options={"path": folder, "resume": True}).learn(8)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "saved")
    assert rows_after(model) == 10
    assert rows_after(loaded()) == 12  # as after a kill
    with pytest.raises(errors.ExistsError, match=r"resume(=|': )True.* path"):
        rows_after(loaded())
    assert rows_after(loaded(path=tmp_path / "branch")) == 2 + 8 * has_snapshot
    model = loaded(resume=True)
    assert rows_after(model) == 14
    model.save(tmp_path / "model")
    assert rows_after(loaded()) == 16
    with pytest.raises(errors.ExistsError):
        rows_after(loaded())


def test_a_branch_that_waited_for_another_does_not_take_its_rows(saved):
    first, second = (DQN.load(saved, Noise(BOX, CHOICE)) for _ in range(2))
    assert second.replay_buffer.size() == 8
    first.learn(2).replay_buffer.close()
    with pytest.raises(errors.ExistsError, match="path of its own"):
        second.learn(2)
    second.replay_buffer.reset()
    assert second.learn(2).replay_buffer.size() == 2


def test_options_outlast_a_load_that_gives_others(saved, folder, tmp_path):
    model = DQN.load(saved, replay_buffer_kwargs={"memory": "60MB"})
    assert (model.replay_buffer.size(), model.replay_buffer.mmbuf.path) == (8, folder)
    model.save(saved)
    given = {"path": tmp_path / "other"}
    buffer = DQN.load(saved, Noise(BOX, CHOICE), replay_buffer_kwargs=given).learn(2).replay_buffer
    assert (buffer.n_steps, buffer.gamma, buffer.size(), len(given)) == (3, 0.5, 2, 1)
    assert buffer.mmbuf.stats()["memory_bytes"] == 60_000_000
    mmbuf.ReplayBuffer(given["path"], frame_stack=3).close()  # which refuses another
    buffer = DQN.load(saved, replay_buffer_kwargs={"n_steps": 1, "path": None}).replay_buffer
    assert (buffer.n_steps, buffer.size()) == (1, 0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"buffer_size": 30}, "buffer_size=31, not buffer_size=30;"),
        ({"n_envs": 2}, "n_envs=1, not n_envs=2;"),
        ({"space": DICT}, r"observation_space=float32 of shape \(3,\), not observation_space=\{"),
    ],
)
def test_errors_name_the_models_arguments(saved, folder, settings, words):
    with pytest.raises(errors.ArgumentError, match=words):
        model_of(options={"path": folder, "resume": True}, **settings).learn(2)


def test_a_copy_resumes_with_another_size_and_more_environments(folder, tmp_path):
    model = model_of(options={"path": folder}).learn(30)
    model.save(tmp_path / "model")
    mmbuf.convert(folder, bigger := tmp_path / "bigger", capacity=120, streams=2)
    changes = {"buffer_size": 120, "replay_buffer_kwargs": {"path": bigger}}
    model = DQN.load(tmp_path / "model", model_of(n_envs=2).env, **changes)
    with pytest.warns(UserWarning, match="from 14 to 16 transitions"):
        assert len(model.learn(4).replay_buffer.mmbuf) == 34


@pytest.mark.parametrize("how", ["learn", "set_env", "load", "load_replay_buffer", "not at all"])
def test_n_step_returns_stop_where_the_environment_was_reset(folder, tmp_path, how):
    options = {"path": folder, "n_steps": 3, "gamma": 1}
    model = DQN(
        "MlpPolicy",
        Counting(),
        buffer_size=20,
        train_freq=1,
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs=options,
    ).learn(3)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "saved")
    if how == "set_env":
        model.set_env(Counting())
    elif how == "load":
        model.replay_buffer.close()
        model = DQN.load(tmp_path / "model", Counting())
    elif how == "load_replay_buffer":
        model = DQN.load(tmp_path / "model", Counting(), replay_buffer_kwargs={"path": None})
        model.load_replay_buffer(tmp_path / "saved")
    buffer = model.learn(3, reset_num_timesteps=how == "learn").learn(3).replay_buffer
    returns = buffer._get_samples(np.arange(9)).rewards.ravel().tolist()
    assert returns == ([6, 9, 12, 15, 11, 6, 6, 5, 3] if how == "not at all" else [6, 5, 3] * 3)


def train_and_wait(pipe):
    model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer).learn(8)
    pipe.send(model.replay_buffer.mmbuf.path)
    threading.Event().wait()


@pytest.mark.parametrize("end", ["terminate", "kill"])
def test_the_next_run_removes_the_temporary_folder_of_a_dead_one(end):
    ours, theirs = PROCESSES.Pipe()
    (process := PROCESSES.Process(target=train_and_wait, args=(theirs,))).start()
    try:
        assert ours.poll(300)
        folder, living = ours.recv(), model_of().learn(2)
        with mmbuf.open(folder) as buffer:
            assert len(buffer) == 8
    finally:
        getattr(process, end)()
        process.join()
    model_of().learn(2)
    assert not folder.parent.exists()
    assert living.replay_buffer.mmbuf.path.exists()


@pytest.mark.parametrize("version", ["2.7.1", "2.8.0", "3.0.0a1"])
def test_another_version_is_refused_at_import(monkeypatch, version):
    monkeypatch.setattr(stable_baselines3, "__version__", version)
    monkeypatch.delitem(sys.modules, "mmbuf.adapters.sb3")
    with pytest.raises(errors.UnsupportedError, match=f"{version} is installed; run pip install"):
        importlib.import_module("mmbuf.adapters.sb3")


def test_a_models_buffer_can_still_be_replaced_and_deleted(folder):
    model, own = model_of(kind=None), ReplayBuffer(31, BOX, CHOICE, path=folder)
    model.replay_buffer = own
    assert model.learn(2).replay_buffer is own
    assert (own.size(), model.replay_buffer_kwargs) == (2, {})
    del model.replay_buffer
    assert not hasattr(model, "replay_buffer")


def test_a_ring_that_has_wrapped_grows_and_draws_as_the_original(folder):
    with ReplayBuffer(12, BOX, CHOICE, "cpu", 2, path=folder) as small:
        fill([small], 9)
    grown, stock = pair(path=folder, resume=True)
    for slot in range(6):
        infos = [{"TimeLimit.truncated": each} for each in grown.timeouts[slot]]
        views = grown.observations, grown.next_observations, grown.actions, grown.rewards
        stock.add(*(view[slot] for view in (*views, grown.dones)), infos)
    assert (grown.rewards[0] == grown.mmbuf.take(3, stream=[0, 1])["reward"]).all()
    for seed in range(4):
        assert_same_draws(grown, stock)
        assert_same_draws(pickle.loads(pickle.dumps(grown)), stock)
        assert grown.full == stock.full == (seed > 1)
        fill([grown, stock], 3, seed)


def test_a_loaded_model_takes_a_larger_buffer_size_and_rewards_may_be_rewritten(folder, tmp_path):
    model = model_of(options={"path": folder, "mutable": ["reward"]}).learn(40)
    model.save(tmp_path / "model")
    ids = model.replay_buffer.mmbuf.read()["_id"]
    model.replay_buffer.close()
    model = DQN.load(tmp_path / "model", model.get_env(), buffer_size=50)
    buffer = model.learn(10, reset_num_timesteps=False).replay_buffer
    assert (buffer.size(), buffer.pos, buffer.full) == (41, 41, False)
    buffer.mmbuf.update(ids, reward=np.arange(31))
    assert buffer.rewards[:31, 0].tolist() == list(range(31))
