import importlib
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import DictInfoToList

import mmbuf
from mmbuf import errors
from mmbuf.adapters.gymnasium import Record, RecordVector


class Counter(gymnasium.Env):
    """Counts an episode's steps in one array that it reuses, and logs what really happened."""

    observation_space = spaces.Dict(
        clock=spaces.Box(0, 1e6, (2,)), rest=spaces.Tuple([spaces.Discrete(99)])
    )
    action_space = spaces.Discrete(5)

    def __init__(self, length):
        self.length, self.clock, self.log = length, np.zeros(2, np.float32), []

    def observe(self):
        return {"clock": self.clock, "rest": (int(self.clock[1]),)}

    def reset(self, *, seed=None, options=None):
        self.clock = np.array([self.clock[0] + 1, 0], np.float32)
        return self.observe(), {}

    def step(self, action):
        before = self.clock.tolist()
        self.clock[1] += 1
        ended, odd = bool(self.clock[1] == self.length), bool(self.clock[0] % 2)
        flags = ended and odd, ended and not odd
        self.log.append((before, action, self.clock.tolist(), *flags, before[1] == 0))
        return self.observe(), action / 2, *flags, {}


def assert_recorded(buffer, stream, log):
    rows = buffer.read(stream=stream)
    columns = [rows["obs"]["clock"], rows["action"], rows["next_obs"]["clock"]]
    columns += [rows["terminated"], rows["truncated"], rows["_first"]]
    assert list(zip(*(column.tolist() for column in columns), strict=True)) == log
    assert (rows["next_obs"]["rest"][0] == rows["next_obs"]["clock"][:, 1]).all()
    assert (rows["reward"] == rows["action"] / 2).all()


@pytest.mark.parametrize("autoreset", [False, True])
def test_one_environment(buffer, autoreset):
    inner = Counter(3)
    env = Record(gymnasium.wrappers.Autoreset(inner) if autoreset else inner, buffer)
    env.reset()
    for turn in range(30):
        _, _, terminated, truncated, _ = env.step(turn % 5)
        if turn == 13 or (not autoreset and (terminated or truncated)):
            env.reset()
    assert_recorded(buffer, 0, inner.log)


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_vector_in_every_autoreset_mode(folder, mode, copy):
    makers = [lambda length=length: Counter(length) for length in (1, 3, 4)]
    inner = gymnasium.vector.SyncVectorEnv(makers, copy=copy, autoreset_mode=mode)
    gymnasium.vector.SyncVectorEnv(makers)  # Another one's mode must not count.
    with mmbuf.ReplayBuffer(folder, 400, streams=4) as buffer:
        envs = RecordVector(inner if copy else DictInfoToList(inner), buffer, streams=[3, 0, 1])
        envs.reset()
        for turn in range(30):
            _, _, terminated, truncated, _ = envs.step(tuple((np.arange(3) + turn) % 5))
            if turn == 13:
                envs.reset()
            elif mode == AutoresetMode.DISABLED and (terminated | truncated).any():
                envs.reset(options={"reset_mask": terminated | truncated})
        for stream, env in zip([3, 0, 1], inner.envs, strict=True):
            assert_recorded(buffer, stream, env.log)


def test_steps_past_the_end_are_kept_where_nothing_resets(buffer):
    env = Record(inner := Counter(2), buffer)
    env.reset()
    for _ in range(4):
        env.step(1)
    assert len(buffer) == len(inner.log) == 4


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_new_run_starts_an_episode_even_where_the_last_one_stood(folder, is_vector):
    def still():
        return gymnasium.wrappers.TransformObservation(Counter(9), lambda _: 0, spaces.Discrete(1))

    for _ in range(2):
        with mmbuf.ReplayBuffer(folder, 10) as buffer:
            vector = gymnasium.vector.SyncVectorEnv([still])
            env = RecordVector(vector, buffer) if is_vector else Record(still(), buffer)
            env.reset()
            for _ in range(2):
                env.step(np.ones(1, int) if is_vector else 1)
            firsts = buffer.read()["_first"].tolist()
    assert firsts == [True, False] * 2


@pytest.mark.parametrize("version", ["1.0.0", "2.0.0"])
def test_another_version_is_refused_before_what_it_lacks_is_missed(monkeypatch, version):
    monkeypatch.setattr(gymnasium, "__version__", version)
    monkeypatch.delattr(gymnasium.vector, "AutoresetMode")
    monkeypatch.delitem(sys.modules, Record.__module__)
    with pytest.raises(errors.UnsupportedError, match=f"gymnasium .* {version} is installed"):
        importlib.import_module(Record.__module__)


def test_misuse(buffer):
    with pytest.raises(errors.ArgumentError, match="own stream"):
        RecordVector(gymnasium.make_vec("CartPole-v1", 2), buffer)
    with pytest.raises(gymnasium.error.ResetNeeded):
        Record(Counter(2), buffer).step(0)


def test_text_observations_may_grow_longer(folder):
    class Telling(gymnasium.Env):
        observation_space = gymnasium.spaces.Dict({"mission": gymnasium.spaces.Text(9)})
        action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self._text = "a"
            return {"mission": self._text}, {}

        def step(self, action):
            self._text += "b"
            return {"mission": self._text}, 0.0, False, False, {}

    with mmbuf.ReplayBuffer(folder, 9) as buffer:
        env = Record(Telling(), buffer)
        env.reset()
        for _ in range(2):
            env.step(0)
        assert buffer.read()["next_obs"]["mission"].tolist() == ["ab", "abb"]


class Counting(gymnasium.Env):
    """Its info has `count` at each step, and the rest only at the third, which is the last."""

    observation_space = action_space = gymnasium.spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return 0, {"count": -1}

    def step(self, action):
        self.count += 1
        last = {"won": True, "team": {"goals": 2}} if self.count == 3 else {}
        return self.count, 0.0, bool(last), False, {"count": self.count, **last}


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_keys_of_info_are_kept(folder, mode):
    with mmbuf.ReplayBuffer(folder, 99) as buffer:
        info = {"count": 0, "won": False, "team": {"goals": 0}}
        if mode is None:
            env, action = Record(gymnasium.wrappers.Autoreset(Counting()), buffer, info=info), 0
        else:
            vector = gymnasium.vector.SyncVectorEnv([Counting], autoreset_mode=mode)
            env, action = RecordVector(vector, buffer, info=info), [0]
        env.reset()
        while len(buffer) < 5:
            env.step(action)
        kept = buffer.read()["info"]
        assert (kept["count"].tolist(), kept["won"].tolist()) == ([1, 2, 3, 1, 2], [0, 0, 1, 0, 0])
        assert kept["team"]["goals"].tolist() == [0, 0, 2, 0, 0]
        env = Record(Counting(), buffer, info=["count", "won"])
        env.reset()
        with pytest.raises(mmbuf.errors.SchemaError, match="no 'won'"):
            env.step(0)
