"""PyMARL's contract, against a ring of padded tensors. PyMARL is not a package."""

import copy
import importlib
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_frequencies, faults_in

import mmbuf
from mmbuf import errors
from mmbuf.adapters.pymarl import PrioritizedReplayBuffer, ReplayBuffer

STEPS, GROUPS = 9, {"agents": 2}
SCHEME = {
    "obs": {"vshape": 3, "group": "agents"},
    "actions": {"vshape": (1,), "group": "agents", "dtype": torch.long},
    "reward": {"vshape": (1,)},
    "terminated": {"vshape": (1,), "dtype": torch.uint8},
    "name": {"vshape": (1,), "dtype": torch.int, "episode_const": True},
}


class OneHot:
    def infer_output_info(self, vshape, dtype):
        return (4,), torch.float32

    def transform(self, actions):
        return torch.eye(4)[actions[..., 0]]


PREPROCESS = {"actions": ("actions_onehot", [OneHot()])}


class EpisodeBatch:
    """The caller's class, as far as a buffer uses it."""

    def __init__(self, scheme, groups, batch_size, max_seq_length, data=None, device="cpu"):
        self.scheme, self.groups, self.data, self.device = scheme, groups, data, device
        self.batch_size, self.max_seq_length = batch_size, max_seq_length

    @property
    def tensors(self):
        return self.data.transition_data | self.data.episode_data


def episodes(names, lengths=None, steps=STEPS, width=3):
    """An episode's name decides its values, and by default how many rows it fills."""
    names = torch.tensor(list(names))
    lengths = 1 + names * 5 % steps if lengths is None else torch.tensor(lengths)
    times = torch.arange(steps)
    filled = (times < lengths[:, None])[..., None]
    counts = (names[:, None] * 100 + times + 1)[..., None] * filled
    actions = torch.stack([counts % 4, counts % 3], 2)
    data = {
        "obs": counts[..., None] * torch.arange(2.0 * width).reshape(2, width),
        "actions": actions,
        "reward": counts / 7,
        "terminated": (times == lengths[:, None] - 2)[..., None].to(torch.uint8),
        "actions_onehot": OneHot().transform(actions) * filled[..., None],
        "filled": filled.long(),
    }
    data = SimpleNamespace(transition_data=data, episode_data={"name": names[:, None].int()})
    return EpisodeBatch(SCHEME, GROUPS, len(names), steps, data)


def assert_same(found, wanted):
    assert type(found) is EpisodeBatch
    assert (found.batch_size, found.max_seq_length) == (wanted.batch_size, wanted.max_seq_length)
    assert found.data.episode_data.keys() == wanted.data.episode_data.keys()
    torch.testing.assert_close(found.tensors, wanted.tensors, rtol=0, atol=0)


def names_of(batch):
    return batch.tensors["name"].ravel().tolist()


def plain(size=5, **options):
    return ReplayBuffer(SCHEME, GROUPS, size, STEPS, PREPROCESS, **options)


def prioritized(size=5, **options):
    random.seed(0)
    return PrioritizedReplayBuffer(
        SCHEME, GROUPS, size, STEPS, 0.5, 0.4, 100, PREPROCESS, **options
    )


def test_the_scheme_gains_fields_and_the_callers_does_not():
    before = copy.deepcopy(SCHEME)
    assert plain().scheme == before | {
        "actions_onehot": {"vshape": (4,), "dtype": torch.float32, "group": "agents"},
        "filled": {"vshape": (1,), "dtype": torch.long},
    }
    assert before == SCHEME


def test_draws_are_those_of_a_ring_of_slots_across_wraps_and_resuming(folder):
    slots, added = {}, 0
    for count in (1, 2, 1, 3, 12, 2, 1, 4):
        buffer = plain(path=folder, resume=True)
        assert (buffer.episodes_in_buffer, buffer.buffer_index) == (len(slots), added % 5)
        buffer.insert_episode_batch(episodes(range(added, added + count)))
        slots |= {name % 5: name for name in range(added, added + count)}
        added += count
        assert buffer.can_sample(3) == (added >= 3)
        for size in range(1, len(slots) + 1):
            np.random.seed(size)
            is_all = size == len(slots)
            wanted = range(size) if is_all else np.random.choice(len(slots), size, replace=False)
            following = np.random.random()
            np.random.seed(size)
            assert_same(buffer.sample(size), episodes(slots[slot] for slot in wanted))
            assert np.random.random() == following
        if added % 5 >= 2:
            assert names_of(buffer.sample_latest(2)) == [added - 2, added - 1]
        assert buffer.mmbuf.stats()["episodes"] >= len(slots)
        buffer.close()


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
def test_the_disk_follows_the_real_steps_of_the_episodes_held(folder, kind):
    scheme = SCHEME | {"obs": {"vshape": 1000, "group": "agents"}}
    more = (1, 1, 1) if kind is PrioritizedReplayBuffer else ()
    buffer = kind(scheme, GROUPS, 50, 100, *more, PREPROCESS, path=folder)
    for name in range(250):
        buffer.insert_episode_batch(episodes([name], [10], 100, 1000))
    assert buffer.mmbuf.stats()["added"] == 2500
    assert buffer.mmbuf.stats()["disk_bytes"] < 50 * 10 * 8000 + 2_500_000
    assert_same(buffer[:3], episodes([200, 201, 202], [10] * 3, 100, 1000))
    buffer.close()
    assert faults_in(folder) == []


def test_a_checkpoint_becomes_a_folder_to_resume(folder, tmp_path):
    old = prioritized()
    for names in (range(4), range(4, 7)):
        old.insert_episode_batch(episodes(names))
        mmbuf.checkpoint(old.mmbuf, tmp_path / "saved")
    mmbuf.import_archive(tmp_path / "saved", folder).close()
    new = prioritized(path=folder, resume=True)
    new.insert_episode_batch(episodes([7]))
    assert_same(new[:], episodes([5, 6, 7, 3, 4]))


def test_values_past_the_filled_rows_are_not_lost():
    buffer, batch = plain(), episodes([1, 2], [2, 2])
    batch.tensors["obs"][0, 6, 1, 2] = 5
    batch.tensors["reward"][1, 4] = -0.0
    buffer.insert_episode_batch(batch)
    assert_same(buffer.sample(2), batch)
    assert len(buffer.mmbuf) == 7 + 5


def test_a_derived_field_that_the_batch_lacks_is_computed_and_short_batches_are_padded():
    buffer, batch = plain(), episodes([1, 2], [2, 4], steps=4)
    del batch.data.transition_data["actions_onehot"]
    buffer.insert_episode_batch(batch)
    assert_same(buffer.sample(2), episodes([1, 2], [2, 4]))


def test_batches_go_to_the_device_and_the_buffer_keeps_no_tensor():
    buffer = plain(device="meta")
    batch = episodes([1, 2])
    batch.tensors["obs"].requires_grad_()
    buffer.insert_episode_batch(batch)
    assert {tensor.device.type for tensor in buffer.sample(2).tensors.values()} == {"meta"}
    assert not any(isinstance(each, torch.Tensor | EpisodeBatch) for each in vars(buffer).values())


@pytest.mark.parametrize("make", [plain, prioritized])
def test_episodes_that_a_crash_cut_short_are_never_drawn(folder, make):
    """`extend` keeps its earlier rows. Enough of those displace the start of a whole episode."""
    buffer = make(3, path=folder)
    buffer.insert_episode_batch(episodes(range(4), [STEPS] * 4))
    for _ in range(2):
        rows = buffer.mmbuf.read(-STEPS, -1)
        rows["pymarl"]["episode"][:], rows["pymarl"]["step"][:] = 4, range(STEPS - 1)
        buffer.mmbuf.extend(rows | {"done": np.zeros(STEPS - 1, bool), "_priority": np.zeros(8)})
        buffer.close()
        buffer = make(3, path=folder, resume=True)
    assert (buffer.episodes_in_buffer, buffer.buffer_index) == (2, 2)
    buffer._batch_class = EpisodeBatch
    assert names_of(buffer.sample_latest(1)) == [3]
    buffer.insert_episode_batch(episodes([4], [2]))
    assert_same(buffer[:], episodes([2, 3, 4], [STEPS, STEPS, 2]))
    if make is prioritized:
        assert {name for _ in range(30) for name in names_of(buffer.sample(3, 0)[0])} == {2, 3, 4}


def test_a_resumed_buffer_finds_the_batch_class_where_pymarl_has_it(folder, tmp_path, monkeypatch):
    buffer = plain(path=folder)
    buffer.insert_episode_batch(episodes([1]))
    buffer.close()
    buffer = plain(path=folder, resume=True)
    with pytest.raises(errors.UnsupportedError, match="insert a batch first"):
        buffer.sample(1)
    (tmp_path / "components").mkdir()
    (tmp_path / "components/episode_buffer.py").write_text(f"from {__name__} import EpisodeBatch")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    assert_same(buffer.sample(1), episodes([1]))
    del sys.modules["components"], sys.modules["components.episode_buffer"]


def test_priorities_weights_and_resuming(folder):
    buffer = prioritized(path=folder)
    buffer.insert_episode_batch(episodes(range(7)))
    buffer.update_priorities([0, 1, 2, 3, 4], [4.0, 9.0, 2.0, 0.25, 1.0])
    buffer.close()
    buffer = prioritized(path=folder, resume=True)
    buffer.insert_episode_batch(episodes([7]))  # It takes slot 2, and the greatest priority.
    masses, drawn = np.sqrt([4, 9, 9, 0.25, 1]), []
    for _ in range(300):
        batch, slots, weights = buffer.sample(5, 50)
        assert names_of(batch) == [[5, 6, 7, 3, 4][slot] for slot in slots]
        assert weights == pytest.approx((masses[slots] / masses.min()) ** -0.7, rel=1e-5)
        drawn += slots
    assert_frequencies(drawn, dict(enumerate(masses)))
    for slots, priorities in (([0], [0.0]), ([0], [np.inf]), ([5], [1.0]), ([0, 1], [1.0])):
        with pytest.raises(errors.ArgumentError):
            buffer.update_priorities(slots, priorities)
    assert buffer.max_priority == 9
    buffer.close()
    with pytest.raises(errors.ArgumentError, match="made with class=PrioritizedReplayBuffer"):
        plain(path=folder, resume=True)


@pytest.mark.parametrize("make", [plain, prioritized])
def test_a_new_run_is_refused_the_folder_of_an_earlier_one(folder, make):
    first = make(path=folder)
    with pytest.raises(errors.BusyError, match="a path of its own"):
        make(path=folder)
    first.insert_episode_batch(episodes([1, 2]))
    first.close()
    with pytest.raises(errors.ExistsError, match=r"resume=True.*another path"):
        make(path=folder)
    assert make(path=folder, resume=True).episodes_in_buffer == 2


def test_other_settings_are_named_as_pymarl_names_them(folder):
    def resumed(scheme=SCHEME, size=60, steps=26):
        return ReplayBuffer(scheme, GROUPS, size, steps, PREPROCESS, path=folder, resume=True)

    buffer = resumed()
    buffer.insert_episode_batch(episodes([1], [20], 26))
    buffer.close()
    wider = SCHEME | {"obs": {"vshape": 4, "group": "agents"}}
    for call, why in (
        (lambda: resumed(size=59, steps=52), "with buffer_size=60, not buffer_size=59;"),
        (lambda: resumed(size=121, steps=13), "with max_seq_length=26, not max_seq_length=13;"),
        (lambda: resumed(wider), r"scheme\['obs'\]=\(\(2, 3\).* not scheme\['obs'\]=\(\(2, 4\)"),
        (lambda: resumed(SCHEME | {"state": {"vshape": 1}}), "not scheme=.*'state'"),
        (lambda: prioritized(path=folder, resume=True), "with class=ReplayBuffer"),
    ):
        with pytest.raises(errors.ArgumentError, match=why):
            call()
    with resumed() as buffer:
        assert buffer.episodes_in_buffer == 1
    (folder / "attributes.json").unlink()  # Format 1 records only the product of the sizes.
    with pytest.raises(errors.ArgumentError, match=r"\(buffer_size \+ 1\) \* max_seq_length=1586,"):
        resumed(size=9, steps=9)
    with pytest.raises(errors.ArgumentError, match="20 rows, but max_seq_length is 13"):
        resumed(size=121, steps=13).sample(1)


@pytest.mark.parametrize("make", [plain, prioritized])
def test_a_larger_buffer_size_brings_back_no_replaced_episode(folder, make):
    with make(path=folder) as small:
        small.insert_episode_batch(episodes(range(7)))
    buffer, slots = make(8, path=folder, resume=True), dict(enumerate(range(2, 8)))
    buffer.insert_episode_batch(episodes([7]))
    for name in range(8, 13):
        assert (names_of(buffer[:]), buffer.buffer_index) == ([*slots.values()], (name - 2) % 8)
        if make is prioritized:
            batch, drawn, _ = buffer.sample(5, 0)
            assert names_of(batch) == [slots[slot] for slot in drawn]
        slots[buffer.buffer_index] = name
        buffer.insert_episode_batch(episodes([name]))
    assert make is prioritized or names_of(buffer.sample_latest(2)) == [11, 12]


def test_bad_input_and_unsupported_calls_change_nothing():
    buffer, lacking = plain(), episodes([1])
    buffer.insert_episode_batch(episodes([3]))
    del lacking.data.transition_data["reward"]
    for error, call in (
        (errors.SchemaError, lambda: buffer.insert_episode_batch(lacking)),
        (errors.SchemaError, lambda: buffer.insert_episode_batch(episodes([1], width=4))),
        (errors.ArgumentError, lambda: buffer.insert_episode_batch(episodes([1, 2], [2, 10], 12))),
        (errors.NotEnoughDataError, lambda: buffer.sample(2)),
        (errors.ArgumentError, lambda: buffer[1]),
        (errors.UnsupportedError, lambda: buffer["obs"]),
        (errors.UnsupportedError, lambda: copy.deepcopy(buffer)),
        (errors.UnsupportedError, lambda: buffer.update({"reward": 1})),
        (errors.SchemaError, lambda: ReplayBuffer({"filled": {"vshape": 1}}, {}, 1, 1)),
        (errors.SchemaError, lambda: ReplayBuffer(SCHEME, {}, 1, 1)),
    ):
        with pytest.raises(error):
            call()
    assert_same(buffer[:], episodes([3]))
