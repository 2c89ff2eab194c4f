import collections

import gymnasium
import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, ids_at, plain, row, run_python, snapshot, step, steps
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import mmbuf
from mmbuf import errors
from mmbuf.fields import values

DTYPES = [
    *("?", "i1", "u1", ">i2", "<u4", "i8", ">u8", "f2", "<f4", ">f4", "f8", "g", "c8", ">c16"),
    *("S5", "<U3", ">U2", "M8[ms]", "m8[s]", "V7"),
    [("x", "<f4", (2,)), ("y", ">i2"), ("z", [("t", "U1")])],
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
]


def noise(dtype, shape):
    """Arbitrary bits, NaN payloads included."""
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    bits = np.random.default_rng(size).integers(2 if dtype.kind == "b" else 256, size=size)
    return bits.astype(np.uint8).view(dtype).reshape(shape)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_comes_back_bit_for_bit(folder, tmp_path, dtype):
    frames = noise(dtype, (7, 2, 3))
    added = {"obs": frames[:-1], "next_obs": frames[1:], "scalar": noise(dtype, (6,))}
    with mmbuf.ReplayBuffer(folder, 10) as buffer:
        buffer.add(row(added, 0))
        buffer.extend({name: array[1:] for name, array in added.items()})
    with mmbuf.open(folder) as buffer:
        assert_same(plain(buffer.read()), added)
    for layout in ("flat", "compact"):
        mmbuf.export_hdf5(folder, tmp_path / "x.h5", layout=layout)
        with mmbuf.import_archive(tmp_path / "x.h5", tmp_path / layout) as copy:
            assert_same(plain(copy.read()), added)


def test_nesting_comes_back_as_it_went_in(buffer, tmp_path):
    one = np.arange(4.0)
    obs = {"arm": (one, {"x/y": one, ".": one, "": one}), 3: one, "none": np.zeros((4, 0))}
    added = {"obs": obs, "next_obs": obs, "info": {}, "mmbuf": one, "actions": one, "action": -one}
    buffer.extend(added)
    assert_same(plain(buffer.read()), added)
    for layout in ("flat", "compact"):
        mmbuf.export_hdf5(buffer, tmp_path / "x.h5", layout=layout)
        with mmbuf.import_archive(tmp_path / "x.h5", tmp_path / layout) as copy:
            assert_same(plain(copy.read()), added)


def test_any_mapping_order_and_memory_layout_will_do(buffer):
    grid = np.arange(6).reshape(2, 3)
    buffer.add(obs={"a": grid, "b": (1, 2)})
    buffer.add(obs=collections.OrderedDict(b=[3, 4], a=np.asfortranarray(grid)[::-1]))
    assert buffer.read()["obs"]["a"].tolist() == [grid.tolist(), grid[::-1].tolist()]
    assert buffer.read()["obs"]["b"][1].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("first", "dtype"),
    [(0, "f4"), (0.0, "f4"), (False, "f4"), (np.int64(0), "f4"), (np.float64(0), "f8")],
)
def test_a_reward_is_always_a_float(buffer, first, dtype):
    buffer.add(reward=first)
    buffer.add(reward=0.5)
    assert_same(buffer.read()["reward"], np.array([0, 0.5], dtype))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("i8", 0.5),
        ("i8", np.nan),
        ("i8", 2**63),
        ("i8", 2.0**63),
        ("i8", 2**70),
        ("u1", 300),
        ("u1", np.int64(-1)),
        ("u8", np.int64(-1)),
        ("?", 2),
        ("f4", 1e39),
        ("f2", 70_000.0),
        ("f4", 2**24 + 1),
        ("f8", 2**53 + 1),
        ("f4", 1j),
        ("f4", "1"),
        ("f4", None),
        ("f4", {"a": 1}),
        ("f4", [1.0]),
        ("U3", "long"),
        ("U3", 1),
        ("M8[s]", np.datetime64(1, "ms")),
        ("bfloat16", 257),
        ("float8_e4m3fn", 1000.0),
    ],
)
def test_a_value_that_does_not_fit_is_refused(folder, dtype, value):
    with mmbuf.ReplayBuffer(folder, 9, schema={"ok": int, "x": dtype}) as buffer:
        with pytest.raises(errors.SchemaError, match="'x'"):
            buffer.add(ok=1, x=value)
        with pytest.raises(errors.SchemaError, match="'x'"):
            buffer.extend(ok=[1], x=[value])
        assert len(buffer) == 0


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *[("u1", 255.0), ("?", 1), ("f4", 0.1), ("f4", np.inf), ("f2", np.nan), ("U3", "a")],
        *[(">f4", 0.1), (">i2", 258), ("c8", 2), ("bfloat16", 0.1), ("i8", np.uint64(5))],
    ],
)
def test_a_value_that_fits_is_cast(folder, dtype, value):
    with mmbuf.ReplayBuffer(folder, 9, schema={"x": dtype}) as buffer:
        buffer.add(x=value)
        buffer.extend(x=[value])
        assert_same(buffer.read()["x"], np.array([value] * 2).astype(dtype))


@given(
    arrays.arrays(arrays.integer_dtypes() | arrays.unsigned_integer_dtypes(), 1)
    | arrays.arrays(arrays.floating_dtypes(), 1),
    st.sampled_from(["?", "i1", "u1", "i4", "u4", "i8", "u8"]),
)
def test_fit_agrees_with_exact_arithmetic(array, dtype):
    value = array.item()
    low, high = (0, 1) if dtype == "?" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if low <= value <= high and value == int(value):
        assert values.fit(array, np.dtype(dtype), "x").item() == value
    else:
        with pytest.raises(errors.SchemaError):
            values.fit(array, np.dtype(dtype), "x")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": None}, "missing field 'reward'"),
        ({"extra": 1}, "unknown field 'extra'"),
        ({"_weight": 1}, "unknown field '_weight'"),
        ({"obs": np.zeros((7, 3))}, r"'obs'.*\(3,\).*\(7, 3\)"),
        ({"obs": np.zeros(1, np.float32)}, r"'obs'.*\(3,\).*\(1,\)"),
        ({"obs": [[1], [2, 3]]}, "'obs'"),
        ({"_first": 2}, "'_first'"),
    ],
)
def test_a_bad_transition_changes_nothing(filled, change, message):
    before = snapshot(filled.path)
    bad = {key: value for key, value in {**step(150), **change}.items() if value is not None}
    with pytest.raises(errors.SchemaError, match=message):
        filled.add(bad)
    assert snapshot(filled.path) == before
    filled.add(step(150))
    assert_same(plain(filled.read()), steps(51, 151))


def test_a_bad_last_row_of_a_long_extend_stores_none(filled):
    added = steps(150, 200_000)
    added["action"] = np.append(added["action"][:-1], 0.5)
    with pytest.raises(errors.SchemaError, match=r"'action'.*0\.5"):
        filled.extend(added)
    with pytest.raises(errors.SchemaError, match=r"'reward'.*\(5,\).*\(4,\)"):
        filled.extend(steps(0, 5), reward=np.zeros(4))
    assert filled.stats()["added"] == 150


@pytest.mark.parametrize(
    "first",
    [
        {},
        {"obs": object()},
        {"_secret": 1},
        {1: 1},
        {"\ud800": 1},
        {"obs": {1.5: 1}},
        {"a/b": 1, "a": {"b": 1}},
        {"obs": np.zeros(2), "next_obs": np.zeros(3)},
        {"obs": 1, "next_obs": 1.5},
        {"done": "yes"},
        {"reward": "high"},
        {f"x{index}": 1 for index in range(1025)},
    ],
)
def test_a_bad_first_transition_sets_no_schema(buffer, first):
    with pytest.raises(errors.SchemaError):
        buffer.add(first)
    assert buffer.schema is None
    assert buffer.add(step(0)) == ids_at(buffer, 0)


def test_a_cycle_is_refused(buffer):
    loop = {}
    loop["again"] = loop
    for add in (buffer.add, buffer.extend):
        with pytest.raises(errors.SchemaError):
            add(obs=loop)


def test_a_schema_from_spaces(folder):
    spaces = gymnasium.spaces
    obs = spaces.Dict(
        eye=spaces.Box(0, 255, (4, 4), np.uint8),
        rest=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]),
    )
    declared = {"obs": obs, "next_obs": obs, "action": spaces.MultiDiscrete([2, 3]), "reward": "f4"}
    with mmbuf.ReplayBuffer(folder, 5, schema=declared) as buffer:
        expected = {"eye": ((4, 4), "u1"), "rest": (((), "i8"), ((2,), "i1"))}
        assert buffer.schema["obs"] == buffer.schema["next_obs"] == expected
        assert buffer.read()["action"].shape == (0, 2)
        buffer.add(obs=obs.sample(), next_obs=obs.sample(), action=(1, 2), reward=1)
        assert buffer.read()["action"].tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "field", [(3, 4), ((-1,), "f4"), "nonsense", "M8", object, ((2,), str), ((2, None), "f4"), None]
)
def test_a_bad_declaration_is_refused(folder, field):
    with pytest.raises(errors.SchemaError, match="'x"):
        mmbuf.ReplayBuffer(folder, 5, schema={"x": field})


@pytest.mark.slow
def test_bfloat16_keeps_its_bits_without_ml_dtypes(folder):
    with mmbuf.ReplayBuffer(folder, 5) as buffer:
        buffer.add(x=ml_dtypes.bfloat16(1.5))
    code = """
        sys.modules["ml_dtypes"] = None
        with mmbuf.open(sys.argv[1], "r+") as buffer:
            buffer.extend(buffer.read())
            print(buffer.read()["x"].dtype.names, hex(buffer.read()["x"].view("u2")[1]))
    """
    assert run_python(code, folder) == "('bfloat16',) 0x3fc0\n"


def test_tensors(buffer):
    torch = pytest.importorskip("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    grid = torch.arange(6.0, device=device).reshape(2, 3)
    added = {
        "graded": grid.clone().requires_grad_() * 1,
        "turned": grid.T.T.flip(1),
        "brain": grid.bfloat16(),
        "sparse": grid.to_sparse(),
        "conjugate": (grid * 1j).conj(),
        "listed": list(grid.clone().requires_grad_()),
    }
    buffer.add(added)
    buffer.add_batch({name: [value] for name, value in added.items()})
    expected = np.stack([np.arange(6, dtype=np.float32).reshape(2, 3)] * 2)
    assert_same(
        plain(buffer.read()),
        {
            **dict.fromkeys(("graded", "sparse", "listed"), expected),
            "turned": expected[:, :, ::-1],
            "brain": expected.astype(ml_dtypes.bfloat16),
            "conjugate": (expected * np.complex64(1j)).conj(),
        },
    )
    with pytest.raises(errors.SchemaError, match="'graded'"):
        buffer.add(added, graded=grid.to("meta"))


@pytest.mark.parametrize("name", ["done", "terminated", "reward"])
def test_a_flag_or_reward_with_a_next_twin_reopens(folder, name):
    added = {"obs": ((), np.zeros(3)), name: np.float32([0, 1, 0]), f"next_{name}": np.ones(3)}
    with mmbuf.ReplayBuffer(folder, 9) as buffer:
        buffer.extend(added)
    with mmbuf.open(folder) as buffer:
        assert_same(plain(buffer.read()), added)
        assert buffer.read()["_first"].tolist() == [True, False, name != "reward"]


def test_a_declared_pair_must_agree(folder):
    with pytest.raises(errors.SchemaError, match="same dtypes"):
        mmbuf.ReplayBuffer(folder, 9, schema={"obs": "f2", "next_obs": "f8"})
