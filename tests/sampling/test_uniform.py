import itertools
import shutil
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from helpers import assert_genuine, assert_same, assert_uniform, plain, serials, step, steps

import mmbuf
from mmbuf import errors
from mmbuf.fields import trees
from mmbuf.fields.schema import Schema
from mmbuf.storage.budget import Budget
from mmbuf.storage.format.manifest import Manifest


@pytest.fixture
def uneven(folder):
    """Four streams: wrapped, empty, short and half full."""
    with mmbuf.ReplayBuffer(folder, 400, streams=4, seed=1) as buffer:
        for stream, span in {0: (0, 250), 2: (1000, 1003), 3: (2000, 2050)}.items():
            buffer.extend(steps(*span), stream=stream)
        yield buffer


HELD = [*range(150, 250), *range(1000, 1003), *range(2000, 2050)]


def test_every_row_is_as_likely_whatever_its_stream(uneven):
    batch = uneven.sample(100_000)
    assert_genuine(batch)
    assert_uniform(batch["action"].tolist(), HELD)
    assert uneven.get(batch["_id"])["action"].tolist() == batch["action"].tolist()


def test_one_stream(uneven):
    assert_uniform(uneven.sample(20_000, stream=3)["action"].tolist(), range(2000, 2050))
    with pytest.raises(errors.NotEnoughDataError, match="stream 1"):
        uneven.sample(1, stream=1)


def test_without_replacement(uneven):
    assert sorted(uneven.sample(len(HELD), replace=False)["action"]) == HELD
    with pytest.raises(errors.NotEnoughDataError, match=r"154.*153"):
        uneven.sample(154, replace=False)


@pytest.mark.parametrize("undrawable", [0, 2])
def test_every_order_is_as_likely_without_replacement(buffer, undrawable):
    buffer.extend(action=np.arange(5 + undrawable), _has_next=np.arange(5 + undrawable) < 5)
    drawn = [tuple(buffer.sample(3, replace=False)["action"]) for _ in range(4000)]
    assert_uniform(drawn, itertools.permutations(range(5), 3))


@pytest.mark.parametrize(
    ("flags", "drawable"),
    [
        ({"terminated": [1, 0, 0], "truncated": [0, 1, 0]}, {0}),
        ({"done": [1, 1, 0]}, {0, 1}),
        ({"done": [1, 1, 0], "truncated": [0, 1, 0]}, {0}),
        ({"done": [1, 1, 0], "terminated": [0, 1, 0]}, {1}),
        ({"terminated": [[1, 1], [1, 0], [0, 0]], "truncated": [0, 1, 0]}, {0}),
    ],
)
def test_a_row_without_a_successor_is_drawn_only_if_terminated(buffer, flags, drawable):
    buffer.extend(flags, _has_next=[False] * 3)
    assert set(serials(buffer, buffer.sample(200))) == drawable


def test_a_few_drawable_rows_among_many_are_found(folder):
    with mmbuf.ReplayBuffer(folder, 200_000, streams=2, seed=0) as buffer:
        for stream in range(2):
            numbers = np.arange(100_000) + stream * 100_000
            buffer.extend(action=numbers, _has_next=numbers % 50_000 == 7, stream=stream)
        rare = [7, 50_007, 100_007, 150_007]
        assert_uniform(buffer.sample(2000)["action"].tolist(), rare)
        assert sorted(buffer.sample(4, replace=False)["action"]) == rare
        with pytest.raises(errors.NotEnoughDataError, match="holds 2 transitions that"):
            buffer.sample(3, replace=False, stream=1)


def test_nothing_to_draw(buffer):
    for prepare in (lambda: None, lambda: buffer.add(step(0), _has_next=False), buffer.clear):
        prepare()
        with pytest.raises(errors.NotEnoughDataError, match="no transitions"):
            buffer.sample(1)


@pytest.mark.parametrize("arguments", [{"n": -1}, {"n": 1.5}, {"n": 1, "stream": 1}])
def test_bad_arguments(filled, arguments):
    with pytest.raises(errors.ArgumentError):
        filled.sample(**arguments)


def test_fields(buffer):
    def obs(value):
        return {"eye": np.full(20_000, value, np.uint8), "arm": (value, value + 10)}

    buffer.add(obs=obs(1), next_obs=obs(2), reward=3)
    assert list(buffer.sample(1)) == ["obs", "next_obs", "reward", "_id"]
    assert list(buffer.sample(1, fields="reward")) == ["reward", "_id"]
    assert list(buffer.sample(1, fields=[])) == ["_id"]
    batch = buffer.sample(2, fields=["next_obs/eye", "obs/arm/1", "_first"])
    assert list(batch["next_obs"]) == ["eye"]
    assert (batch["next_obs"]["eye"] == 2).all()
    assert batch["obs"]["arm"][1].tolist() == [11, 11]
    assert batch["_first"].all()
    with pytest.raises(errors.SchemaError, match=r"'obs/ey'.*obs/eye"):
        buffer.sample(1, fields=["obs/ey"])


def draws(buffer):
    return buffer.sample(20)["_id"].tolist()


@pytest.mark.parametrize("seed", [None, 7])
def test_resuming_continues_the_random_stream(closed, seed):
    with mmbuf.open(closed, seed=7) as unbroken:
        expected = [draws(unbroken) for _ in range(2)]
    with mmbuf.ReplayBuffer(closed, seed=7) as buffer:
        assert draws(buffer) == expected[0] != expected[1]
    for mode in ("r", "r", "r+") if seed else ("r+",):
        with mmbuf.open(closed, mode, seed=seed) as buffer:
            assert draws(buffer) == expected[1]


def test_another_seed_starts_afresh_and_no_seed_is_random(closed):
    with (
        mmbuf.open(closed) as one,
        mmbuf.open(closed) as other,
        mmbuf.open(closed, seed=8) as eight,
    ):
        assert draws(one) != draws(other)
        expected = draws(eight)
    mmbuf.ReplayBuffer(closed, seed=7).close()
    with mmbuf.ReplayBuffer(closed, seed=8) as buffer:
        assert draws(buffer) == expected


@pytest.mark.parametrize("store_as", [None, {"obs/b": "float16"}])
@pytest.mark.parametrize(
    "fields", [None, ["obs"], ["next_obs"], ["obs/b", "next_obs/b"], ["next_obs/a", "obs", "plan"]]
)
@pytest.mark.long
def test_large_fields_that_are_not_mapped_come_to_their_places(folder, fields, store_as):
    random = np.random.default_rng(0)
    frames = {
        name: random.integers(100, size=(601, size)).astype(dtype)
        for name, size, dtype in (("a", 2501, "u1"), ("b", 1500, "f8"), ("c", 1000, "i4"))
    }
    rows = {
        "obs": {name: array[:-1] for name, array in frames.items()},
        "plan": frames["c"][:-1] + 1,
        "next_obs": {name: array[1:] for name, array in frames.items()},
    }
    with mmbuf.ReplayBuffer(folder, 500, memory="32MB", store_as=store_as) as buffer:
        buffer.extend(rows)
        batch = buffer.sample(300, fields=fields)
    expected = trees.transform(rows, lambda _, array: array[serials(buffer, batch)])
    assert_same(plain(batch), trees.prune(expected, fields) if fields else expected)


def test_many_streams_leave_room_to_map_their_frames():
    obs = (17,), "f4"
    schema = Schema.declare({"obs": obs, "next_obs": obs, "action": ((6,), "f4")})
    layout = Manifest(1_000_000, 1024).with_schema(schema).layout
    assert min(Budget.parse("256MB").shares(layout).mapped_records[:2]) > 1_090_000


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_workers_that_open_a_seeded_buffer_draw_apart(closed, mode):
    mmbuf.ReplayBuffer(closed, seed=7).close()
    drawn = set()
    for _epoch in range(2):
        with ExitStack() as stack:
            workers = [stack.enter_context(mmbuf.open(closed, mode)) for _ in range(3)]
            drawn |= {tuple(draws(worker)) for worker in workers}
    assert len(drawn) == 6


def test_a_worker_that_never_closes_leaves_another_state_to_the_next(closed, tmp_path):
    mmbuf.ReplayBuffer(closed, seed=7).close()
    with mmbuf.ReplayBuffer(closed) as worker:
        drawn, killed = draws(worker), shutil.copytree(closed, tmp_path / "killed")
    with mmbuf.ReplayBuffer(killed) as worker:
        assert worker.sample(20)["action"].tolist() != worker.get(drawn)["action"].tolist()


@pytest.mark.parametrize(
    "wrong", [{"gamma": 5}, {"gamma": "x"}, {"beta": -1}, {"replace": "no"}, {"n_step": 0}]
)
def test_every_draw_checks_every_argument(filled, wrong):
    for draw in (filled.sample, partial(filled.sample_sequences, length=2), filled.batches):
        with pytest.raises(errors.ArgumentError, match=next(iter(wrong))):
            draw(4, **wrong)


@pytest.mark.parametrize("name", ["pad", "cross_episodes"])
def test_a_word_is_not_taken_for_true(filled, name):
    for draw in (filled.sample_sequences, filled.batches):
        with pytest.raises(errors.ArgumentError, match=f"{name} must be True or False, not 'edge'"):
            draw(4, length=2, **{name: "edge"})


def test_one_is_counted_in_the_singular(buffer):
    buffer.add(done=True)
    for draw, noun in ((buffer.sample, "transition"), (buffer.sample_episodes, "complete episode")):
        with pytest.raises(errors.NotEnoughDataError, match=rf"holds 1 {noun}\b"):
            draw(2, replace=False)
