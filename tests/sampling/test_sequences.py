"""n-step transitions, sequences and episodes."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_frequencies, assert_uniform, ids_at, serials, steps
from helpers.reference import Reference

import mmbuf
from mmbuf import errors
from mmbuf.batching.batcher import Batcher
from mmbuf.fields import trees
from mmbuf.sampling.choice import NOTHING, Chooser
from mmbuf.sampling.selectors import Prioritized


def add_episodes(buffer, lengths, stream=0):
    """Episodes that end in turn by termination, truncation, a break, and a lost successor."""
    for number, length in enumerate(lengths):
        start = buffer.stats()["added"]
        obs = np.arange(start, start + length, dtype=np.float32) + 1000 * number
        last = np.arange(length) == length - 1
        buffer.extend(
            obs={"eye": obs[:, None].repeat(2, 1)},
            next_obs={"eye": obs[:, None].repeat(2, 1) + 1},
            action=obs.astype(int),
            reward=np.stack([obs % 7, -obs], 1),
            terminated=last & (number % 4 == 0),
            truncated=last & (number % 4 == 1),
            _has_next=~(last & (number % 4 == 3)),
            stream=stream,
        )


@pytest.fixture(params=[None, 1], ids=["uniform", "prioritized"])
def wrapped(folder, request):
    with mmbuf.ReplayBuffer(folder, 120, streams=3, alpha=request.param, seed=0) as buffer:
        add_episodes(buffer, [1, 3, 7] * 7 + [4, 5], stream=0)
        add_episodes(buffer, [6, 1, 2, 4], stream=2)
        if request.param:
            ids = list(Reference(buffer).places)
            buffer.update_priorities(ids, np.arange(len(ids)) % 4)
        yield buffer


def masses(reference, starts):
    return {each: float(reference.transition(each).get("_priority", 1)) for each in starts}


def test_n_step_stops_at_a_truncation(buffer):
    buffer.extend(
        obs=[0, 1, 0],
        next_obs=[1, 99, 1],
        reward=[1, 1, 50],
        truncated=[False, True, False],
        action=[4, 5, 6],
    )
    batch = buffer.sample(3, replace=False, n_step=3, gamma=0.5)
    first = trees.transform(batch, lambda _, array: array[np.argmin(batch["_id"])].item())
    assert first == {
        "obs": 0,
        "next_obs": 99,
        "reward": 1.5,
        "truncated": True,
        "action": 4,
        "_id": ids_at(buffer, 0),
        "_discount": 0.25,
    }


@pytest.mark.parametrize("n_step", [1, 3, 100])
def test_n_step(wrapped, n_step):
    reference, batch = Reference(wrapped), wrapped.sample(20_000, n_step=n_step, gamma=0.5)
    assert_frequencies(batch["_id"].tolist(), masses(reference, reference.starts(1)))
    some = trees.transform(batch, lambda _, array: array[:300, np.newaxis])
    reference.check(some, some["_id"].tolist(), n_step, 0.5)
    assert batch["reward"].flags.c_contiguous


@pytest.mark.parametrize("cross_episodes", [False, True])
@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize(("length", "n_step"), [(1, None), (3, None), (7, None), (3, 2)])
def test_sequences(wrapped, length, n_step, pad, cross_episodes):
    options = {"pad": pad, "cross_episodes": cross_episodes, "n_step": n_step, "gamma": 0.5}
    reference, batch = Reference(wrapped), wrapped.sample_sequences(10_000, length, **options)
    starts, expected = batch["_id"][:, 0].tolist(), reference.starts(length, pad, cross_episodes)
    expected = masses(reference, expected)
    if wrapped.alpha:  # A row that may not be drawn has no mass, so it starts no window.
        expected = {each: mass for each, mass in expected.items() if reference.window(each, 1)}
        np.testing.assert_allclose(
            batch["_weight"], [expected[each] ** -0.4 for each in starts], 1e-6
        )
    assert_frequencies(starts, expected)
    windows = [reference.window(each, length, cross_episodes) for each in starts[:150]]
    reference.check(batch, windows, n_step, 0.5)
    assert ("_mask" in batch, "_first" in batch) == (pad, cross_episodes)


def test_sequences_without_replacement_from_one_stream(wrapped):
    reference = Reference(wrapped)
    own = [
        each
        for each, mass in masses(reference, reference.starts(2)).items()
        if mass and wrapped.locate(each)[1]
    ]
    batch = wrapped.sample_sequences(len(own), 2, replace=False, stream=2, fields=["action"])
    assert sorted(batch["_id"][:, 0]) == own
    with pytest.raises(errors.NotEnoughDataError, match=f"holds {len(own)} windows of 2"):
        wrapped.sample_sequences(len(own) + 1, 2, replace=False, stream=2)


def test_where_no_window_fits(wrapped):
    with pytest.raises(errors.NotEnoughDataError, match="no windows of 8 steps within one episode"):
        wrapped.sample_sequences(1, 8)
    with pytest.raises(errors.NotEnoughDataError, match="no windows of 41 steps"):
        wrapped.sample_sequences(1, 41, cross_episodes=True)


@pytest.mark.parametrize("alpha", [None, 1])
@pytest.mark.slow
def test_the_few_windows_among_many_short_episodes_are_found(folder, alpha):
    numbers = np.arange(150_000)
    ends = (numbers % 50_000 > 10) & (numbers % 2 == 1)  # Three episodes of 12, and the rest of 2.
    with mmbuf.ReplayBuffer(folder, 150_000, alpha=alpha, seed=0, memory="32MB") as buffer:
        buffer.extend(action=numbers, done=ends)
        expected = {
            start + at: 1 + at * bool(alpha) for start in numbers[::50_000] for at in (0, 1)
        }
        if alpha:
            buffer.update_priorities(ids_at(buffer, list(expected)), list(expected.values()))
        drawn = [buffer.sample_sequences(150, 11)["action"][:, 0] for _ in range(8)]
    assert_frequencies(np.concatenate(drawn).tolist(), expected)


def test_episodes(wrapped):
    reference, batch = Reference(wrapped), wrapped.sample_episodes(5000)
    episodes = {episode[0]: episode for episode in reference.episodes()}
    assert_uniform(batch["_id"][:, 0].tolist(), episodes)
    reference.check(batch, [episodes[start] for start in batch["_id"][:100, 0]])
    own = wrapped.sample_episodes(4, stream=2, replace=False)
    assert sorted(own["_mask"].sum(axis=1)) == [1, 2, 4, 6]
    assert own["obs"]["eye"].shape == (4, 6, 2)
    with pytest.raises(errors.NotEnoughDataError, match="no complete episodes"):
        wrapped.sample_episodes(1, stream=1)


def test_a_cut_off_or_unfinished_episode_is_not_complete(folder):
    with mmbuf.ReplayBuffer(folder, 20) as buffer:
        buffer.extend(steps(0, 25))
        assert buffer.sample_episodes(9)["action"].tolist() == [list(range(10, 20))] * 9
        assert buffer.stats()["episodes"] == 1


def test_episode_statistics(wrapped):
    reference, stats = Reference(wrapped), wrapped.stats()
    episodes = reference.episodes()
    assert stats["episodes"] == len(episodes)
    for name, values in {
        "episode_length": [len(episode) for episode in episodes],
        "episode_return": [wrapped.get(episode)["reward"].sum() for episode in episodes],
    }.items():
        assert stats[name] == pytest.approx(
            {"min": min(values), "mean": np.mean(values), "max": max(values)}
        )


@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8", "bfloat16"])
def test_a_return_spans_reopening(folder, dtype):
    for start in (0, 3, 6):
        with mmbuf.ReplayBuffer(
            folder, 99, schema={"obs": int, "next_obs": int, "reward": dtype}
        ) as buffer:
            for number in range(start, start + 3):
                buffer.add(
                    obs=number, next_obs=number + 1, reward=number, _first=number in (0, 1, 5, 7)
                )
            stats = buffer.stats()
    assert stats["episode_return"] == {"min": 0, "mean": 7, "max": 11}


@pytest.mark.parametrize(
    "options", [{"length": 0}, {"n_step": 0}, {"gamma": 1.1}, {"gamma": np.nan}, {"beta": -1}]
)
def test_bad_arguments(filled, options):
    with pytest.raises(errors.ArgumentError, match=next(iter(options))):
        filled.sample_sequences(**{"n": 1, "length": 2, **options})


def test_no_rows_asked_for(wrapped):
    assert wrapped.sample(0, n_step=2)["reward"].shape == (0, 2)
    assert wrapped.sample_sequences(0, 3, pad=True)["_mask"].shape == (0, 3)
    assert wrapped.sample_episodes(0)["_id"].shape == (0, 0)


def test_a_row_evicted_after_it_was_chosen_keeps_its_steps(folder, monkeypatch):
    plan = Batcher.plan
    with mmbuf.ReplayBuffer(folder, 5) as writer, mmbuf.open(folder) as reader:
        writer.extend(reward=np.ones(5))
        monkeypatch.setattr(
            Batcher, "plan", lambda *given: (writer.extend(reward=np.ones(5)), plan(*given))[1]
        )
        assert reader.sample(9, n_step=3, gamma=1)["reward"].tolist() == [3] * 9


def test_a_list_that_a_writer_overtook_is_made_again(folder, monkeypatch):
    masses = Prioritized.masses

    def lapped(*given):
        monkeypatch.undo()
        writer.extend(action=[2, 3], _priority=[1e12, 1])
        writer.flush()
        return masses(*given)

    with mmbuf.ReplayBuffer(folder, 2, alpha=1) as writer, mmbuf.open(folder) as reader:
        writer.extend(action=[0, 1], _priority=[1e12, 1])
        monkeypatch.setattr(Batcher, "_sample_quickly", lambda *_: None)
        monkeypatch.setattr(Chooser, "_choose_by_chance", lambda *_: (NOTHING, 0))
        monkeypatch.setattr(Prioritized, "masses", lapped)
        assert reader.sample(2, replace=False)["action"].tolist() == [2, 3]


def test_a_flush_changes_no_draw(tmp_path):
    drawn = []
    for flushes in (False, True):
        with mmbuf.ReplayBuffer(tmp_path / str(flushes), 2000, seed=1) as buffer:
            buffer.extend(done=(np.arange(60_012) % 2 == 1) & (np.arange(60_012) < 60_000))
            if flushes:
                buffer.flush()
            drawn.append(
                [serials(buffer, buffer.sample_sequences(4, 8)).tolist() for _ in range(3)]
            )
    assert drawn[0] == drawn[1]


def test_a_monte_carlo_return_takes_little_memory(folder):
    with mmbuf.ReplayBuffer(folder, 30_000) as buffer:
        buffer.extend(reward=np.ones(30_000))
        buffer.sample(1, n_step=2)
        tracemalloc.start()
        batch = buffer.sample(256, n_step=30_000, gamma=1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert batch["reward"].tolist() == (30_000 - serials(buffer, batch)).tolist()
    assert peak < 5e6
