"""The kernel that stages Python objects, against the plain Python that it stands in for."""

import pickle
import sys

import numpy as np
import pytest
from helpers import assert_same, plain, video

import mmbuf
from mmbuf.fields.packing import Packing
from mmbuf.fields.schema import Schema
from mmbuf.storage.format.planning import planned
from mmbuf.storage.kernels.objects import MISSHAPEN, ONE, knows_the_objects
from mmbuf.storage.write.stage import Stage

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ">i4", ">f8", "c8"]
EDGES = [sign * (2**bits + step) for sign in (1, -1) for step in (-1, 0, 1) for bits in range(66)]
NUMBERS = [
    *EDGES,
    *(True, False, np.True_, 0.5, -0.0, 0.1, 1e-50, 3.4028235e38, 3.5e38, 1e300, np.inf, np.nan),
    *(np.float64(0.1), np.float64(1e300), 1j, "1", None, [1], b"1"),
    *(np.dtype(dtype).type(3) for dtype in DTYPES),
    *(np.array(3, dtype) for dtype in DTYPES),
]


def stage_of(schema, **options):
    packing = Packing.parse(options.get("frame_stack"), options.get("store_as"), None)
    return Stage(planned(Schema.declare(schema), packing, 1, 100, False), None)


def outcome(stage, fields, rows):
    stage.memory[:], stage.rewards[:] = 0, 0
    try:
        stage.put(fields, rows)
    except mmbuf.errors.SchemaError as error:
        return str(error)
    return stage.memory[: 1 << 12].tobytes(), (stage.rewards[:4] + 0).tobytes()


@pytest.fixture
def compare(monkeypatch):
    def both_ways(schema, cases, rows=ONE, **options):
        quick = stage_of(schema, **options)
        with monkeypatch.context() as patch:
            patch.setattr("mmbuf.storage.write.stage.knows_the_objects", lambda: False)
            slow = stage_of(schema, **options)
        for fields in cases:
            assert outcome(quick, fields, rows) == outcome(slow, fields, rows), fields
        return [quick._table.stage_objects(id(fields), rows) for fields in cases]

    return both_ways


def test_the_objects_are_laid_out_as_expected():
    assert knows_the_objects()


@pytest.mark.parametrize("dtype", DTYPES)
def test_numbers_are_staged_or_refused_alike(compare, dtype):
    name = "reward" if np.dtype(dtype).kind == "f" else "x"
    left = compare({name: dtype}, [{name: number} for number in NUMBERS])
    assert (0 in left) == (np.dtype(dtype).isnative and dtype != "c8")


@pytest.mark.parametrize("lead", [(), (1,), (3,)])
def test_arrays_are_staged_or_refused_alike(compare, lead):
    def grid(*shape):
        return np.arange(np.prod((*lead, *shape)), dtype="f4").reshape(*lead, *shape)

    right = grid(2, 3)
    arrays = [right, pickle.loads(pickle.dumps(right)), right.astype(">f4"), right.astype("i4")]
    arrays += [grid(3, 2), grid(3, 2).swapaxes(-1, -2), grid(2, 6)[..., ::2], grid(6), right[None]]
    arrays += [np.broadcast_to(np.float32(1), right.shape), np.ma.array(right), right.tolist()]
    arrays += [np.zeros((2, 2, 3), "f4"), np.zeros((0, 2, 3), "f4"), np.float32(1), 1.0]
    left = compare({"x": ((2, 3), "f4")}, [{"x": each} for each in arrays], *lead)
    assert left == [0, 0] + [1] * 14


def test_nesting_is_followed_or_refused_alike(compare):
    schema = {"a": {"b": "i8", 3: ("i2", {"c": "f4"})}, "reward": ((2,), "f4")}
    reward = np.array([1, 2], "f4")
    cases = [
        {"reward": reward, "a": {3: (2, {"c": 0.5}), "b": 1}},
        {"reward": [1, 2], "a": {3: (2, {"c": 0.5}), "b": np.int8(1)}},
        {"reward": reward, "a": {3: [2, {"c": 0.5}], "b": 1}},
        {"reward": reward, "a": {3: (2,), "b": 1}},
        {"reward": reward, "a": {3: (2, {"c": 0.5}, 1), "b": 1}},
        {"reward": reward, "a": {3: (2, {"d": 0.5}), "b": 1}},
        {"reward": reward, "a": {3: (2, {"c": 0.5, "d": 1}), "b": 1}},
        {"reward": reward, "a": {3: {0: 2, 1: {"c": 0.5}}, "b": 1}},
        {"reward": reward, "a": 1},
        {"reward": reward},
    ]
    counts = sys.getrefcount(reward)
    assert compare(schema, cases) == [0, 2] + [MISSHAPEN] * 8
    assert sys.getrefcount(reward) == counts


@pytest.mark.parametrize(("shape", "axis"), [((4, 5), 0), ((8, 5), 0), ((5, 4), 1)])
def test_stacks_that_share_a_log_come_back(folder, shape, axis):
    rows = video(20, shape, axis=axis)
    for name in ("obs", "next_obs"):
        rows[name] = {"left": rows[name].copy(), "right": rows[name].astype("f4")}
    stacking = dict.fromkeys(("obs/left", "obs/right"), (4, axis))
    with mmbuf.ReplayBuffer(folder, 20, frame_stack=stacking) as buffer:
        buffer.extend(rows)
        assert_same(plain(buffer.read()), rows)


def test_frames_are_compressed_once_though_room_must_be_made(folder):
    frames = np.random.default_rng(0).integers(256, size=(41, 84, 84), dtype="u1")
    with mmbuf.ReplayBuffer(folder, 100, compress="lz4") as buffer:
        buffer.add(obs=frames[0])
        writer, resumed = buffer._handle.store.writer, []
        kernel = writer._kernel
        writer._kernel = lambda *given: (resumed.append(given[-1]), kernel(*given))[1]
        for frame in frames[1:]:
            buffer.add(obs=frame)
        assert (resumed.count(False), any(resumed)) == (40, True)
        assert_same(buffer.read()["obs"], frames)
