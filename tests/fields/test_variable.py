"""Text, and arrays whose first axis varies."""

import gymnasium
import numpy as np
import pytest
from helpers import assert_same, faults_in, marked, plain, row, steps

import mmbuf
from mmbuf import errors

POINTS = (None, 2), "f4"
SEEN = {"say": str, "points": POINTS, "arm": ((), "i8")}
SCHEMA = {"obs": SEEN, "next_obs": SEEN, "action": int, "reward": "f4", "terminated": bool}


def seen(numbers):
    return {
        "say": ["日本" * (n % 4) + "x" * (n % 3) for n in numbers],
        "points": [np.full((n % 5, 2), n + 1, "f4") for n in numbers],
        "arm": np.zeros(len(numbers), int),
    }


def rows(start, stop):
    """In episodes of ten."""
    numbers = np.arange(start, stop)
    others = {"action": numbers, "reward": numbers * 0, "terminated": numbers % 10 == 9}
    return {"obs": seen(numbers), "next_obs": seen(numbers + 1), **others}


def assert_seen(batch, name, numbers):
    """The rows that are padding have nothing."""
    found, lengths = batch[name], batch["_length"][name]["points"]
    assert found["points"].shape == (*numbers.shape, lengths.max(initial=0), 2)
    for index in np.ndindex(numbers.shape):
        expected = seen([numbers[index] * (batch["_id"][index] != -1)])
        assert found["say"][index] == expected["say"][0]
        assert_same(found["points"][index][: lengths[index]], expected["points"][0])
        assert not found["points"][index][lengths[index] :].any()


@pytest.fixture
def varied(folder):
    """It holds rows 20 to 49."""
    with mmbuf.ReplayBuffer(folder, 30, schema=SCHEMA, seed=0) as buffer:
        buffer.extend(rows(0, 50))
        yield buffer


def test_every_kind_of_draw(varied):
    ids = varied.read()["_id"]
    for batch in (
        varied.read(),
        varied.read(0, 0),
        varied.sample(9),
        varied.sample(0),
        varied.sample_sequences(4, 3),
        varied.sample_sequences(4, 12, pad=True),
        varied.sample_episodes(2),
        varied.get([[ids[4], -1], [-1, ids[1]]]),
        varied.get([-1, -1]),
        varied.take([[21], [40]]),
        *varied.batches(16, epochs=1),
    ):
        assert_seen(batch, "obs", batch["action"])
        assert_seen(batch, "next_obs", batch["action"] + 1)
    batch = varied.sample(30, n_step=3, replace=False)
    assert_seen(batch, "obs", numbers := batch["action"])
    assert_seen(batch, "next_obs", np.minimum(numbers + 3, numbers // 10 * 10 + 10))


def test_lengths_come_only_with_the_arrays_that_vary(varied):
    assert varied.sample(2, fields=["obs/say", "action"]).keys() == {"obs", "action", "_id"}
    batch = varied.take([23], fields=["next_obs"])
    assert_same(batch["_length"], {"next_obs": {"points": np.array([4])}})


@pytest.mark.parametrize("schema", [SCHEMA, None])
@pytest.mark.parametrize("call", ["extend", "add", "add_batch"])
def test_a_batch_goes_into_another_buffer_without_its_padding(varied, tmp_path, schema, call):
    batch = varied.read()
    with mmbuf.ReplayBuffer(tmp_path / "copy", 30, schema=schema) as copy:
        for part in {"extend": [slice(30)], "add": range(30)}.get(call, np.arange(30)[:, None]):
            getattr(copy, call)(row(batch, part))
        assert copy.schema == varied.schema
        assert_same(marked(copy.read()), marked(batch))
        assert_same(copy.read()["_length"], batch["_length"])


def test_lengths_in_a_tuple_go_back_too(folder):
    with mmbuf.ReplayBuffer(folder, 9, schema={"x": (("i8"), POINTS, str, POINTS)}) as buffer:
        for size in (1, 3):
            buffer.add(x=(size, np.ones((size, 2)), "a" * size, np.ones((4 - size, 2))))
        buffer.extend(first := buffer.read())
        assert_same(plain(buffer.read(2), ["_length"]), plain(first, ["_length"]))


def test_each_stream_of_a_batch_keeps_its_own_values(folder):
    with mmbuf.ReplayBuffer(folder, 30, streams=3, schema=SCHEMA) as buffer:
        for number in range(25):
            buffer.add_batch(rows(number, number + 3), streams=[2, 0, 1])
        for shift, stream in enumerate([2, 0, 1]):
            batch = buffer.read(stream=stream)
            assert_seen(batch, "next_obs", np.arange(16, 26) + shift)
            assert (batch["_first"] == (batch["action"] % 10 == 0)).all()
    assert faults_in(folder) == []


def test_inferred_text_has_any_length_and_declared_text_keeps_its_width(folder, tmp_path):
    texts = ["", "a\0b", "\ud800 😀", "long" * 5000]
    with mmbuf.ReplayBuffer(folder, 9) as buffer:
        for text in texts:
            buffer.add(task=text)
        buffer.extend(task=np.array(texts))
        assert buffer.read()["task"].tolist() == texts * 2
    with (
        mmbuf.ReplayBuffer(tmp_path / "fixed", 9, schema={"task": "U8"}) as fixed,
        pytest.raises(errors.SchemaError, match="cannot hold"),
    ):
        fixed.add(task="more than eight")


def test_gymnasium_spaces_that_vary(folder):
    spaces = gymnasium.spaces
    schema = {"say": spaces.Text(9), "cloud": spaces.Sequence(spaces.Box(0, 1, (2,)), seed=0)}
    with mmbuf.ReplayBuffer(folder, 9, schema=schema) as buffer:
        for count in (0, 2):
            buffer.add(say="hi", cloud=(np.ones(2, "f4"),) * count)
        assert buffer.read()["_length"]["cloud"].tolist() == [0, 2]


@pytest.mark.parametrize("name", ["say", "points"])
def test_an_observation_that_is_not_the_last_successor_starts_an_episode(varied, name):
    varied.extend(rows(50, 53))
    varied.close()
    with mmbuf.ReplayBuffer(varied.path) as buffer:
        added = rows(53, 57)
        added["obs"][name][2] = seen([8])[name][0]
        buffer.extend(added)
        assert buffer.read(-7)["_first"].tolist() == [1, 0, 0, 0, 0, 1, 0]


def test_values_take_only_their_own_bytes_and_a_successor_none(folder):
    sizes = np.tile([300_000, 0, 10, 10], 40)
    tokens = [np.full(size, number, "u1") for number, size in enumerate(sizes)]
    schema = dict.fromkeys(["obs", "next_obs"], ((None,), "u1"))
    with mmbuf.ReplayBuffer(folder, 1000, schema=schema) as buffer:
        buffer.extend(obs=tokens[:-1], next_obs=tokens[1:])
        assert buffer.stats()["disk_bytes"] < 1.3 * sizes.sum()
        assert_same(buffer.read(fields=["next_obs"])["_length"]["next_obs"], sizes[1:])


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("say", ["a", 3], "is text, and cannot take int"),
        ("say", ["a", b"b"], "cannot take bytes"),
        ("say", ["a", "b\0"], "final NUL"),
        ("say", "ab", "'next_obs/say' must be a list with a value for each of 2 rows"),
        ("points", [np.ones((1, 2))], "for each of 2 rows"),
        ("points", [np.ones((1, 2)), np.ones((1, 3))], r"must have shape \(None, 2\), not \(1, 3"),
        ("points", [[], [["a", "b"]]], "cannot take"),
    ],
)
def test_a_wrong_value_stores_nothing(varied, name, values, words):
    added = rows(50, 52)
    added["next_obs"][name] = values
    with pytest.raises(errors.SchemaError, match=words):
        varied.extend(added)
    assert varied.bounds()[1] == 50


@pytest.mark.parametrize("lengths", [[1, 99], [-1, 0], [1]])
def test_lengths_must_fit_their_arrays(varied, lengths):
    batch = varied.read(-2)
    batch["_length"]["obs"]["points"] = lengths
    with pytest.raises(errors.SchemaError, match="'_length' of field 'obs/points'"):
        varied.extend(batch)


def test_an_array_that_varies_unannounced_says_how_to_declare_it(buffer):
    buffer.add(tokens=[1, 2])
    for tokens in ([[1, 2, 3]], [[1], [1, 2]]):
        with pytest.raises(errors.SchemaError, match="None as the first axis"):
            buffer.extend(tokens=tokens)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"schema": {"x": ((2, None), "f4")}}, "only the first axis"),
        ({"schema": {"x": POINTS}, "roles": {"reward": "x"}}, "cannot vary"),
        ({"schema": {"x": POINTS}, "mutable": ["x"]}, "whose size varies"),
        ({"schema": {"x": str}, "compress": {"x": "lz4"}}, "whose size varies"),
    ],
)
def test_what_cannot_vary(folder, options, words):
    with pytest.raises(errors.Error, match=words):
        mmbuf.ReplayBuffer(folder, 9, **options)
    assert not folder.exists()


def test_a_damaged_value_is_never_returned(folder):
    with mmbuf.ReplayBuffer(folder, 9) as buffer:
        buffer.extend(steps(0, 3), task=["lift", "push", "pour"])
    path = folder / "segments/bytes-0000.npy"
    path.write_bytes(path.read_bytes().replace(b"push", b"pull"))
    assert faults_in(folder) == ["stream 0, transition 1: the checksum fails"]
    with mmbuf.open(folder) as reader, pytest.raises(errors.FormatError, match="transition 1"):
        reader.take([1])
