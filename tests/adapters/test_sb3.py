"""The adapter beside Stable-Baselines3's own buffers."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same, marked, snapshot
from helpers.sb3 import BOX, DICT, IMAGE, Noise, assert_same_draws, cut, fill, model_of, pair
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

import mmbuf
from mmbuf import errors
from mmbuf.adapters.gymnasium import Record
from mmbuf.adapters.sb3 import ReplayBuffer
from mmbuf.fields import trees

ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


@pytest.mark.parametrize(
    ("algorithm", "space", "n_envs", "is_normalized", "options"),
    [
        (DQN, BOX, 1, False, {}),
        (DQN, spaces.Discrete(5), 3, False, {"n_steps": 3}),
        (DQN, DICT, 2, False, {}),
        (DQN, BOX, 2, False, {"optimize_memory_usage": True}),
        (SAC, DICT, 2, True, {}),
        (SAC, BOX, 3, True, {"n_steps": 4}),
        (TD3, BOX, 2, True, {}),
        (TD3, spaces.Discrete(5), 1, False, {"n_steps": 2}),
    ],
)
def test_training_gives_the_same_weights(algorithm, space, n_envs, is_normalized, options):
    weights, is_lean = [], "optimize_memory_usage" in options
    for kind in (None, ReplayBuffer):
        own, settings = {"handle_timeout_termination": not is_lean}, {**options, "gamma": 0.9}
        model = model_of(algorithm, space, n_envs, is_normalized, kind, own, **settings)
        untrained = model.policy.parameters_to_vector()
        model.learn(66)
        if not kind and "n_steps" in options:
            cut(model.replay_buffer)
        model.learn(24, reset_num_timesteps=not is_lean)
        assert model.replay_buffer.full
        weights.append(model.policy.parameters_to_vector())
    assert not np.array_equal(untrained, weights[0])
    assert_same(*weights)


@pytest.mark.parametrize(
    ("space", "action_space", "options"),
    [
        (BOX, spaces.Box(-1, 1, (2, 3), np.float64), {}),
        (spaces.Box(-1, 1, (2,), np.float64), spaces.MultiBinary(3), {"n_steps": 20}),
        (DICT, spaces.MultiDiscrete([3, 4]), {}),
        (spaces.Discrete(4), spaces.Discrete(3), {"handle_timeout_termination": False}),
        (spaces.MultiDiscrete([2, 3]), BOX, {"n_steps": 3, "handle_timeout_termination": False}),
        (spaces.MultiBinary([2, 3]), BOX, {"n_steps": 3, "gamma": 0.5}),
    ],
)
def test_batches_counters_and_arrays_match(space, action_space, options):
    ours, theirs = pair(space, action_space, **options)
    for count in (1, 8, 1, 13, 0, 12):
        if count == 0:
            ours.reset()
            theirs = pair(space, action_space, **options)[1]
        else:
            fill([ours, theirs], count, seed=count)
            assert_same_draws(ours, theirs)
        for name in ("pos", "full", "buffer_size", "obs_shape", "action_dim", "device"):
            assert getattr(ours, name) == getattr(theirs, name)
        for name in ARRAYS:
            read = trees.transform(getattr(ours, name), lambda _, view: np.asarray(view))
            assert_same(read, getattr(theirs, name))


def test_gamma_is_the_models_unless_given():
    for options, gamma in (({}, 0.9), ({"gamma": 0.5}, 0.5)):
        assert model_of(gamma=0.9, options=options).replay_buffer.gamma == gamma


@pytest.mark.parametrize("frame_stack", [None, 2])
def test_n_step_returns_stop_at_a_break_and_only_there(frame_stack):
    options = {"n_steps": 3, "gamma": 1, "frame_stack": frame_stack}
    ours = ReplayBuffer(9, spaces.Box(0, 99, (2,)), spaces.Discrete(2), **options)
    for number, reward in ((0, 1), (1, 2), (7, 4), (8, 8), (9, 16)):
        ours.add(np.full(2, number), np.full(2, number + 1), [0], [reward], [False], [{}])
    batch = ours._get_samples(np.arange(5))
    assert batch.rewards.ravel().tolist() == [3, 2, 28, 24, 16]
    assert batch.next_observations[:, 0].tolist() == [2, 2, 10, 10, 10]


def test_n_steps_with_dict_observations():
    ours = pair(spaces.Dict({"x": BOX}), n_steps=3)[0]
    theirs = pair(BOX, n_steps=3)[1]
    fill([theirs], 7)
    for slot in range(7):
        obs, next_obs, action, reward, done, timeouts = (getattr(theirs, n)[slot] for n in ARRAYS)
        infos = [{"TimeLimit.truncated": timeout} for timeout in timeouts]
        ours.add({"x": obs}, {"x": next_obs}, action, reward, done, infos)
    np.random.seed(0)
    batch = ours.sample(50)
    np.random.seed(0)
    for found, expected in zip(batch, theirs.sample(50), strict=True):
        assert torch.equal(found["x"] if isinstance(found, dict) else found, expected)


def test_views_index_as_arrays_do():
    ours, theirs = pair()
    fill([ours, theirs], 7)
    view, array, slots = ours.observations, theirs.observations, np.array([[9, 2], [2, -4]])
    assert (view.shape, view.dtype, view.ndim, len(view)) == (array.shape, array.dtype, 3, 10)
    for key in [
        *(3, -1, np.int64(2), [], [4, 1], slots, (slots, [0, 1]), (slots, slice(None), 1)),
        *(np.s_[::-2], np.s_[2:5, 1], np.s_[..., 0], np.s_[None], np.s_[1, 1, 2], ()),
        *(theirs.dones > 0, theirs.rewards[:, 0] > 0),
    ]:
        assert_same(np.asarray(view[key]), np.asarray(array[key]))
    assert (view == array).all()
    for key in (10, -11, 0.5, np.ones(3, bool), (0, 2)):
        with pytest.raises(IndexError):
            view[key]


def test_what_cannot_be_done_is_refused():
    ours = pair()[0]
    with pytest.raises(errors.NotEnoughDataError):
        ours.sample(1)
    fill([ours], 3)
    for name in ("pos", "full"):
        with pytest.raises(errors.UnsupportedError, match=name):
            setattr(ours, name, 1)
    for name in ARRAYS:
        with pytest.raises(errors.UnsupportedError):
            getattr(ours, name)[2] = True
    with pytest.raises(errors.UnsupportedError):
        ours.rewards *= 2
    for space in (spaces.Tuple([BOX]), spaces.Dict({"inner": DICT}), spaces.Text(3)):
        with pytest.raises(errors.UnsupportedError, match="space"):
            ReplayBuffer(10, space, BOX)
    for options in ({"n_steps": 0}, {"gamma": 2}, {"path": 3}, {"resume": "no"}, {"n_envs": 0}):
        with pytest.raises(errors.ArgumentError):
            ReplayBuffer(10, BOX, BOX, **options)
    ours.close()
    with pytest.raises(errors.ClosedError):
        ours.size()


@pytest.mark.parametrize(
    "fault",
    [
        {"obs": np.zeros((3, 2))},
        {"next_obs": np.zeros(3)},
        {"action": np.zeros(3)},
        {"action": np.array([0.5, 1])},
        {"reward": 1.0},
        {"done": np.array([0.5, 0])},
        {"infos": [{}]},
    ],
)
def test_a_step_that_does_not_fit_stores_nothing(fault):
    ours, zeros = pair()[0], np.zeros(2)
    step = dict.fromkeys(("obs", "next_obs"), np.zeros((2, 3)))
    step |= {"action": zeros, "reward": zeros, "done": zeros, "infos": [{}, {}]}
    ours.add(**step)
    with pytest.raises(errors.SchemaError):
        ours.add(**step | fault)
    assert len(ours.mmbuf) == 2


@pytest.mark.parametrize("shape", [(1, 3, 2), (2, 2, 3), (6,)])
def test_a_lone_observation_is_not_reshaped_to_fit(shape):
    ours = ReplayBuffer(5, spaces.Box(0, 1, (2, 3)), spaces.Discrete(2))
    ours.add(np.zeros((1, 2, 3)), np.zeros((2, 3)), [0], [0], [False], [{}])
    with pytest.raises(errors.SchemaError, match="obs"):
        ours.add(np.zeros(shape), np.zeros((2, 3)), [0], [0], [False], [{}])


def test_a_second_learn_under_optimize_memory_usage_keeps_the_last_step():
    model = model_of(optimize_memory_usage=True).learn(9)
    buffer = model.replay_buffer
    before = buffer.mmbuf.read()
    assert not buffer.dones[8]
    model.learn(2)
    assert_same(buffer.mmbuf.read(0, 9), before)
    assert buffer.mmbuf.read(9)["_first"][0]
    with pytest.raises(errors.UnsupportedError):
        buffer.dones[0] = True


@pytest.mark.parametrize("steps", [4, 13])
def test_a_folder_resumes(folder, steps):
    ours, theirs = pair(path=folder, n_steps=2)
    assert (ours.size(), ours.rewards[0].any(), folder.exists()) == (0, False, False)
    fill([ours, theirs], steps)
    ours.close()
    ours = pair(path=folder, resume=True, n_steps=2)[0]
    assert_same_draws(ours, theirs)
    cut(theirs)
    fill([ours, theirs], 9, seed=1)
    assert_same_draws(ours, theirs)


def test_streams_of_unequal_length_resume(folder):
    ours, theirs = pair(path=folder)
    row = {"obs": np.zeros(3), "next_obs": np.zeros(3), "action": 0, "reward": 0}
    for _ in range(2):
        ours.mmbuf.add(row, terminated=False, truncated=False)
    ours.close()
    ours = pair(path=folder, resume=True)[0]
    with pytest.warns(UserWarning, match="from 0 to 2"):
        assert ours.size() == 0
    for count in (3, 11):
        fill([ours, theirs], count)
        assert_same_draws(ours, theirs)


def test_a_missing_next_observation_is_not_sampled_as_zeros():
    ours = ReplayBuffer(5, BOX, spaces.Discrete(2))
    row = {"obs": np.ones(3), "next_obs": np.zeros(3), "action": 0, "reward": 0}
    ours.mmbuf.add(row, terminated=False, truncated=False, _has_next=False)
    with pytest.raises(errors.UnsupportedError, match="no next observation"):
        ours.sample(1)


def test_loading_a_model_leaves_a_buffer_in_use_alone(folder, tmp_path):
    model = model_of(options={"path": folder}).learn(20)
    model.save(tmp_path / "model")
    model.replay_buffer.mmbuf.flush()
    before, rows = snapshot(folder), model.replay_buffer.mmbuf.read()
    DQN.load(tmp_path / "model").predict(BOX.sample())
    assert snapshot(folder) == before

    loaded = DQN.load(tmp_path / "model", Noise(BOX, model.action_space))
    assert loaded.replay_buffer.size() == 20
    for write in (lambda: loaded.learn(1), loaded.replay_buffer.reset):
        with pytest.raises(errors.BusyError):
            write()
    assert_same(model.replay_buffer.mmbuf.read(), rows)
    model.learn(4)
    del model
    assert loaded.learn(4).replay_buffer.size() == 28


def test_stacked_frames_are_stored_once():
    class Frames(Noise):
        longest, end_chance = 200, 0

    env = make_vec_env(lambda: Frames(IMAGE, spaces.Discrete(2)), 2, seed=0)
    env = VecTransposeImage(VecFrameStack(env, 4))
    models = [
        DQN("MlpPolicy", env, buffer_size=1000, learning_starts=2000, seed=0, **options).learn(1000)
        for options in (
            {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"frame_stack": 4}},
            {},
        )
    ]
    ours, theirs = (model.replay_buffer for model in models)
    assert_same_draws(ours, theirs)
    assert_same(ours.next_observations[:], theirs.next_observations)
    assert ours.mmbuf.stats()["disk_bytes"] < 1.2 * 1000 * 84 * 84


@pytest.mark.parametrize("handles_timeouts", [True, False])
def test_an_export_has_the_usual_fields(tmp_path, handles_timeouts):
    env = gymnasium.make("CartPole-v1", max_episode_steps=15)
    recorded = mmbuf.ReplayBuffer(tmp_path / "recorded", 100)
    options = {"handle_timeout_termination": handles_timeouts}
    model = DQN(
        "MlpPolicy",
        Record(env, recorded),
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs=options,
        seed=0,
    ).learn(100)
    mmbuf.export_hdf5(model.replay_buffer.mmbuf, tmp_path / "replay.h5")
    expected = recorded.read()
    expected["truncated"] &= ~expected["terminated"]
    assert expected["truncated"].any()
    assert expected["terminated"].any()
    with recorded, mmbuf.import_archive(tmp_path / "replay.h5", tmp_path / "copy") as copy:
        assert_same(marked(copy.read()), marked(expected))


def test_a_converted_stock_pickle_resumes(folder, tmp_path):
    model = model_of(n_envs=2, kind=None).learn(20)
    model.save_replay_buffer(tmp_path / "stock.pkl")
    mmbuf.convert(tmp_path / "stock.pkl", folder, capacity=model.buffer_size)
    ours = model_of(n_envs=2, options={"path": folder, "resume": True}).replay_buffer
    assert_same_draws(ours, model.replay_buffer)
