import errno
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same, assert_uniform

import mmbuf
from mmbuf import errors
from mmbuf.adapters.metarl import MultiTaskReplayBuffer

ENV = SimpleNamespace(
    observation_space=spaces.Box(-1, 1, (3,)), action_space=spaces.Box(0, 1, (2,))
)
TASKS, ROOM = [7, 2, 5], 40
KEYS = ("observations", "actions", "rewards", "terminals", "next_observations")


def rollout(number, length):
    """A path whose rewards tell its number and the step. Odd ones terminate."""
    random, steps = np.random.default_rng(number), np.arange(length)[:, None]
    seen = random.random((length + 1, 3))
    return {
        "observations": seen[:-1],
        "actions": random.random((length, 2), np.float32),
        "rewards": 100.0 * number + steps,
        "terminals": (steps == length - 1) & bool(number % 2),
        "next_observations": seen[1:],
        "agent_infos": [{}] * length,
        "env_infos": [{"sparse_reward": n / 3} if n % 2 else {} for n in range(length)],
    }


def add_by_step(buffer, task, path):
    for *step, info in zip(*(path[key] for key in (*KEYS, "env_infos")), strict=True):
        buffer.add_sample(task, *step, env_info=info, agent_info={})
    buffer.terminate_episode(task)


class Ring:
    """The contract for one task: slots fill in turn, and one `randint` picks among them."""

    def __init__(self):
        self.slots, self.added = {}, 0

    def add(self, path):
        for step, info in enumerate(path["env_infos"]):
            row = {key: np.float64(path[key][step]).reshape(-1) for key in KEYS}
            row["terminals"] = np.uint8(row["terminals"])
            row["sparse_rewards"] = np.float64([info.get("sparse_reward", 0)])
            self.slots[self.added % ROOM] = row
            self.added += 1

    def assert_matches(self, buffer, task, seed):
        np.random.seed(seed)
        rows = [self.slots[slot] for slot in np.random.randint(0, len(self.slots), 16)]
        following = np.random.random()
        np.random.seed(seed)
        expected = {key: np.array([row[key] for row in rows]) for key in rows[0]}
        assert_same(buffer.random_batch(task, 16), expected)
        assert np.random.random() == following
        assert buffer.num_steps_can_sample(task) == len(self.slots)


@pytest.fixture
def buffer(folder):
    with MultiTaskReplayBuffer(ROOM, ENV, TASKS, path=folder) as opened:
        yield opened


def test_batches_equal_the_contracts_through_wraps_and_clears(buffer):
    random, rings = np.random.default_rng(0), {task: Ring() for task in TASKS}
    for number in range(120):
        task, path = random.choice(TASKS), rollout(number, random.integers(1, 50))
        if number % 11 == 10:
            buffer.task_buffers[task].clear() if number % 2 else buffer.clear_buffer(task)
            rings[task] = Ring()
            assert buffer.task_buffers[task].size() == 0
        add_by_step(buffer, task, path) if number % 3 == 0 else buffer.add_paths(task, [path])
        rings[task].add(path)
        rings[task].assert_matches(buffer, task, number)


def test_a_resumed_buffer_draws_as_before(buffer, folder):
    rings = {7: Ring(), 2: Ring()}
    buffer.add_path(2, rollout(0, 13))
    buffer.clear_buffer(2)
    for task, length in [(7, 55), (2, 9)]:
        buffer.add_path(task, rollout(task, length))
        rings[task].add(rollout(task, length))
    buffer.close()
    with MultiTaskReplayBuffer(ROOM, ENV, np.array(TASKS), path=folder, resume=True) as resumed:
        for task, ring in rings.items():
            ring.assert_matches(resumed, task, 0)
            resumed.add_path(task, rollout(1, 35))
            ring.add(rollout(1, 35))
            ring.assert_matches(resumed, task, 1)
    with pytest.raises(errors.ArgumentError, match="same order"):
        MultiTaskReplayBuffer(ROOM, ENV, sorted(TASKS), path=folder, resume=True)


@pytest.mark.parametrize("save", [mmbuf.checkpoint, mmbuf.export_hdf5])
def test_a_saved_copy_knows_its_tasks(buffer, tmp_path, save):
    buffer.add_path(2, rollout(0, 3))
    save(buffer.mmbuf, tmp_path / "saved")
    mmbuf.import_archive(tmp_path / "saved", copy := tmp_path / "copy").close()
    with pytest.raises(errors.ArgumentError, match="same order"):
        MultiTaskReplayBuffer(ROOM, ENV, sorted(TASKS), path=copy, resume=True)
    with MultiTaskReplayBuffer(ROOM, ENV, TASKS, path=copy, resume=True) as resumed:
        assert resumed.num_steps_can_sample(2) == 3


def test_the_tasks_of_format_1_are_taken_over_whole_or_not_at_all(folder, monkeypatch):
    def resume(tasks):
        MultiTaskReplayBuffer(ROOM, ENV, tasks, path=folder, resume=True).close()

    def fail(*_):
        raise OSError(errno.ENOSPC, "the disk is full")

    resume(TASKS)
    (folder / "attributes.json").unlink()
    (folder / "tasks.json").write_text("[")
    with pytest.raises(errors.FormatError, match="damaged"):
        resume(TASKS)
    (folder / "tasks.json").write_text('["7", "2", "5"]')
    with monkeypatch.context() as patch:
        patch.setattr("mmbuf.storage.system.replace", fail)
        with pytest.raises(errors.DiskError, match="full"):
            resume(TASKS)
    assert not (folder / "attributes.json").exists()
    resume(TASKS)
    (folder / "tasks.json").unlink()
    with pytest.raises(errors.ArgumentError, match="same order"):
        resume(sorted(TASKS))


def test_only_a_resumed_run_takes_over_steps_and_it_starts_an_episode(buffer, folder):
    with pytest.raises(errors.BusyError, match="of its own"):
        MultiTaskReplayBuffer(ROOM, ENV, TASKS, path=folder)
    step = 7, [0] * 3, [0, 0], 0, False, [0] * 3
    buffer.add_sample(*step)
    buffer.close()
    with pytest.raises(errors.ExistsError, match=r"1 transition of .* resume=True"):
        MultiTaskReplayBuffer(ROOM, ENV, TASKS, path=folder)
    narrow = SimpleNamespace(observation_space=ENV.action_space, action_space=ENV.action_space)
    for arguments, words in [
        ((20, ENV, TASKS), "max_replay_buffer_size=40, not max_replay_buffer_size=20;"),
        ((ROOM, ENV, [7]), r"len\(tasks\)=3, not"),
        ((ROOM, narrow, TASKS), r"observation_space of flat shape=\(3,\), not"),
    ]:
        with pytest.raises(errors.ArgumentError, match=words):
            MultiTaskReplayBuffer(*arguments, path=folder, resume=True)
    with MultiTaskReplayBuffer(ROOM, ENV, TASKS, path=folder, resume=True) as resumed:
        for _ in range(2):
            resumed.add_sample(*step)
        assert resumed.mmbuf.read(stream=0)["_first"].tolist() == [True, True, False]


@pytest.mark.parametrize("add", [MultiTaskReplayBuffer.add_path, add_by_step])
def test_sequences_are_whole_episodes_end_to_end(buffer, add):
    lengths = [9, 9, 8, 1, 12, 7, 5]  # The first two are displaced, one of them in part.
    for number, length in enumerate(lengths):
        add(buffer, 2, rollout(number, length))
    whole = range(2, 6 if add is add_by_step else 7)
    starts = []
    for _ in range(100):
        batch = buffer.random_batch(2, 30, sequence=True)
        numbers = [int(reward) // 100 for reward in batch["rewards"][:, 0] if reward % 100 == 0]
        paths = [rollout(number, lengths[number]) for number in numbers]
        for key in KEYS:
            assert np.array_equal(batch[key], np.concatenate([path[key] for path in paths])[:30])
        assert batch["sparse_rewards"].shape == (30, 1)
        starts += numbers[:3]
    assert_uniform(starts, whole)


def test_sequences_repeat_under_numpys_seed():
    def drawn(seed):
        np.random.seed(seed)
        with MultiTaskReplayBuffer(ROOM, ENV, TASKS) as buffer:
            buffer.add_paths(7, [rollout(number, 2) for number in range(20)])
            return buffer.random_batch(7, 30, sequence=True)["rewards"].tolist()

    assert drawn(1) == drawn(1) != drawn(2)


def test_terminate_episode_parts_steps_that_would_join(buffer):
    for step in range(6):
        buffer.add_sample(7, [step] * 3, [0, 0], step, False, [step + 1] * 3)
        if step % 2:
            buffer.terminate_episode(7)
    assert buffer.mmbuf.read(stream=0)["_first"].tolist() == [True, False] * 3


def test_discrete_actions_are_one_hot_and_observations_flat():
    seen = spaces.Tuple([spaces.Box(0, 1, (2, 2)), spaces.Discrete(2)])
    env = SimpleNamespace(observation_space=seen, action_space=spaces.Discrete(3))
    flat = np.zeros((2, 6))
    path = dict(zip(KEYS, (flat, [[0], [1]], [0, 0], [0, 0], flat), strict=True))
    with MultiTaskReplayBuffer(5, env, ["a"]) as buffer:
        buffer.add_path("a", path)
        buffer.add_sample("a", flat[0], 2, 0, False, flat[0])
        buffer.add_sample("a", flat[0], [1, 0, 0], 0, False, flat[0])
        with pytest.raises(errors.SchemaError, match="0 to 2"):
            buffer.add_sample("a", flat[0], -1, 0, False, flat[0])
        assert (buffer.mmbuf.read()["action"] == np.eye(3)[[0, 1, 2, 0]]).all()


def test_observations_are_stored_once_and_may_be_narrowed():
    env = SimpleNamespace(
        observation_space=spaces.Box(0, 1, (1000,)), action_space=ENV.action_space
    )
    seen = np.random.default_rng(0).random((2001, 1000))
    path = rollout(0, 2000) | {"observations": seen[:-1], "next_observations": seen[1:]}
    with MultiTaskReplayBuffer(2000, env, [0], store_as="float16") as buffer:
        buffer.add_path(0, path)
        assert buffer.mmbuf.stats()["disk_bytes"] < 1.5 * seen.size * 2
        assert buffer.random_batch(0, 4)["observations"].dtype == np.float64


def test_bad_input_is_named_and_stores_nothing(buffer):
    path = rollout(0, 2)
    for changes in [
        {"observations": path["observations"].T},
        {"actions": path["actions"][:1]},
        {"actions": [[0, 1], [2]]},
        {"rewards": [None, 1]},
        {"terminals": [0, 0.5]},
        {"env_infos": [{}]},
        {"env_infos": {"sparse_reward": [0, 1]}},
    ]:
        with pytest.raises(errors.SchemaError):
            buffer.add_path(7, path | changes)
    with pytest.raises(errors.SchemaError, match="no 'rewards'"):
        buffer.add_path(7, {})
    with pytest.raises(errors.ArgumentError, match="tasks"):
        buffer.add_path(0, path)
    buffer.add_path(7, rollout(0, 0))
    for sequence in (False, True):
        with pytest.raises(errors.NotEnoughDataError):
            buffer.random_batch(7, 1, sequence)


def test_what_is_unsupported_says_so(buffer):
    with pytest.raises(errors.UnsupportedError, match="checkpoint"):
        pickle.dumps(buffer)
    env = SimpleNamespace(observation_space=spaces.Dict(a=spaces.Discrete(2)), action_space=None)
    with pytest.raises(errors.UnsupportedError, match="flatten"):
        MultiTaskReplayBuffer(5, env, [0])


def test_a_ring_that_has_wrapped_grows_with_its_oldest_step_in_the_first_slot(folder):
    ring, path = Ring(), rollout(1, 27)
    with MultiTaskReplayBuffer(20, ENV, TASKS, path=folder) as small:
        small.add_path(2, path)
    ring.add({key: values[7:] for key, values in path.items()})
    with MultiTaskReplayBuffer(ROOM, ENV, TASKS, path=folder, resume=True) as grown:
        for number in range(2, 7):
            ring.assert_matches(grown, 2, number)
            ring.add(rollout(number, 9))
            grown.add_path(2, rollout(number, 9))
