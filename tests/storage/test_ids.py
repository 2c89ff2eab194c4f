"""An id reaches its own row, or raises."""

import numpy as np
import pytest
from helpers import assert_same, plain, steps

import mmbuf
from mmbuf import errors
from mmbuf.storage.format.ids import Ids, new_offset


def filled_with_streams(folder):
    buffer = mmbuf.ReplayBuffer(folder, 800, streams=8, alpha=1, seed=0)
    for stream in range(8):
        buffer.extend(steps(0, 100), stream=stream)
    return buffer


@pytest.fixture
def buffer(folder):
    with filled_with_streams(folder) as opened:
        yield opened


@pytest.mark.parametrize(
    ("harm", "why"),
    [
        (lambda ids: ids.astype("i4"), "cut to int32, as JAX"),
        (lambda ids: ids.astype("u4"), "cut to uint32"),
        (lambda ids: ids.astype("i4").astype("i8"), "cut to 32 bits"),
        (lambda ids: ids.astype("i4").tolist(), "cut to 32 bits"),
        (lambda ids: np.arange(len(ids), dtype="i8"), "a row's number"),
        (lambda ids: ids.astype("f8"), "went through float64"),
        (lambda ids: ids.astype("f8").tolist(), "float64"),
        (lambda ids: ids.astype("f8").astype("i8"), "went through a float"),
        (lambda ids: ids.astype("f4").astype("i8"), "went through a float"),
    ],
)
def test_a_damaged_id_raises_and_changes_nothing(buffer, harm, why):
    ids = harm(buffer.sample(256)["_id"])
    for call in (buffer.get, buffer.locate, lambda ids: buffer.update_priorities(ids, 9)):
        for at in range(0, 256, 16):
            with pytest.raises(errors.Error, match=why):
                call(ids[at : at + 1])
    assert (buffer.sample(999, fields=["_priority"])["_priority"] == 1).all()


def test_an_id_of_another_buffer_raises(buffer, tmp_path):
    mmbuf.convert(buffer, tmp_path / "copy")
    with filled_with_streams(tmp_path / "twin") as twin, mmbuf.open(tmp_path / "copy") as copy:
        for other in (twin, copy):
            mixed = np.append(buffer.sample(9)["_id"], other.sample(1)["_id"])
            with pytest.raises(errors.MissingRowError, match=f"{mixed[-1]} .*another buffer's"):
                buffer.update_priorities(mixed, 9)
    assert (buffer.sample(999, fields=["_priority"])["_priority"] == 1).all()


def test_ids_may_come_in_any_container_that_holds_them(buffer):
    ids = buffer.sample(6)["_id"]
    expected = buffer.get(ids)
    frozen = np.frombuffer(ids.tobytes(), np.int64)
    for given in (ids.tolist(), ids.astype("u8"), ids.astype(">i8"), ids.repeat(2)[::2], frozen):
        assert_same(buffer.get(given), expected)
    assert_same(buffer.get(ids.reshape(2, 3).T)["_id"], ids.reshape(2, 3).T)


def test_get_gives_padding_for_padding(buffer):
    batch = buffer.sample_sequences(32, 8, pad=True)
    assert not batch["_mask"].all()
    assert_same(plain(buffer.get(batch["_id"]), ["_id"]), plain(batch, ["_id"]))
    buffer.clear()
    assert_same(buffer.get([-1, -1])["obs"], np.zeros((2, 3), "f4"))


def test_no_updates_need_no_rows(buffer, tmp_path):
    with mmbuf.ReplayBuffer(tmp_path / "new", 9, alpha=1) as new:
        new.update_priorities([], [])
        new.update_priorities([-1], [1])
        with pytest.raises(errors.MissingRowError):
            new.update_priorities(buffer.sample(1)["_id"], [1])


@pytest.mark.parametrize("offset", [0, 1 << 61 | 1, (1 << 62) - 1, new_offset()], ids=range(4))
def test_every_stored_id_comes_back(offset):
    ids = Ids(offset, 1 << 16)
    parts = np.meshgrid([0, 1, (1 << 16) - 1], [0, 127], [0, 1, ids.serials - 1])
    stored = (parts[0].astype("i8") << 47 | parts[1].astype("i8") << 40 | parts[2]).ravel()
    issued = ids.issue(stored)
    assert issued.tolist() == [ids.issue_one(each) for each in stored.tolist()]
    assert issued.min() >= 0
    assert_same(ids.resolve(issued), stored)
