"""`frame_stack`, `store_as` and `compress`."""

import json
import sys

import h5py
import ml_dtypes
import numpy as np
import pytest
from helpers import IS_LINUX, assert_same, ids_at, marked, plain, row, serials, video

import mmbuf
from mmbuf import errors
from mmbuf.cli.main import main
from mmbuf.fields import trees
from mmbuf.storage.kernels import frames

STACKS = [
    ((4, 20, 20), 4, 0, "u1"),
    ((21, 19, 4), 4, -1, "u1"),
    ((9, 12, 12), 3, 0, "u1"),
    ((12, 12, 9), 3, 2, "u1"),
    ((5, 2, 30), 2, 1, ">f4"),
    ((12,), 4, 0, "f8"),
    ((5,), 5, 0, "i2"),
]


def taken(batch, rows):
    return trees.transform(batch, lambda _, array: array[rows])


@pytest.mark.parametrize("compress", [None, "lz4", "zstd"])
@pytest.mark.parametrize(("shape", "depth", "axis", "dtype"), STACKS)
def test_stacks_come_back_exactly(folder, tmp_path, shape, depth, axis, dtype, compress):
    added = video(700, shape, depth, axis, dtype=dtype)
    options = {"frame_stack": {"obs": (depth, axis)}, "compress": compress}
    with mmbuf.ReplayBuffer(folder, 300, **options) as buffer:
        buffer.extend(taken(added, slice(650)))
    with mmbuf.ReplayBuffer(folder, memory="32MB", **options) as buffer:
        for number in range(650, 700):
            buffer.add(row(added, number))
        held = buffer.read()
        assert_same(plain(held), taken(added, slice(400, None)))
        assert (held["_first"] == added["truncated"][399:-1]).all()
        for batch in (buffer.sample(99), buffer.sample_sequences(9, 5, cross_episodes=True)):
            assert_same(plain(batch), taken(added, serials(buffer, batch)))
        for name in ("obs", "next_obs"):
            assert_same(buffer.read(fields=[name])[name], held[name])
    for layout in ("flat", "compact"):
        mmbuf.export_hdf5(folder, tmp_path / "x.h5", layout=layout)
        with mmbuf.import_archive(tmp_path / "x.h5", tmp_path / layout) as copy:
            assert_same(marked(copy.read()), marked(held))
        mmbuf.ReplayBuffer(tmp_path / layout, **options).close()


def stored_bytes(folder, added, **options):
    with mmbuf.ReplayBuffer(folder, len(added["obs"]) // 2, **options) as buffer:
        buffer.extend(added)
        buffer.flush()
        assert_same(plain(buffer.read(-50)), taken(added, slice(-50, None)))
        return buffer.stats()["disk_bytes"] / len(buffer)


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.skipif(not IS_LINUX, reason="freed space may stay taken")
def test_each_frame_is_stored_once(tmp_path, paired):
    added = video(3000, (4, 40, 50), episode=500)
    added = added if paired else {"obs": added["obs"]}
    assert 2000 < stored_bytes(tmp_path / "stacked", added, frame_stack=4) < 2200
    assert stored_bytes(tmp_path / "lz4", added, frame_stack=4, compress="lz4") < 650


@pytest.mark.parametrize("compress", ["lz4", "zstd"])
@pytest.mark.skipif(not IS_LINUX, reason="freed space may stay taken")
def test_noise_costs_little_more(tmp_path, compress):
    frames = np.random.default_rng(0).integers(256, size=(20_001, 1000), dtype=np.uint8)
    added = {"obs": frames[:-1], "next_obs": frames[1:]}
    plain_bytes = stored_bytes(tmp_path / "plain", added)
    assert stored_bytes(tmp_path / "packed", added, compress=compress) < 1.02 * plain_bytes


@pytest.mark.parametrize("rows", [100, 3000])
def test_the_warning_of_a_short_or_long_extend_names_the_caller(folder, rows):
    with mmbuf.ReplayBuffer(folder, 3000, frame_stack=4) as buffer:
        with pytest.warns(UserWarning, match="frame_stack looks wrong") as caught:
            buffer.extend(video(rows, (12, 12, 4), axis=2))
        assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("paired", [True, False])
def test_stacks_that_do_not_shift_are_exact_and_warn_once(folder, paired):
    added = video(400, (12, 12, 4), axis=2)
    added = added if paired else {"obs": added["obs"]}
    with mmbuf.ReplayBuffer(folder, 300, frame_stack=4) as buffer:
        with pytest.warns(UserWarning, match="frame_stack looks wrong for obs") as caught:
            ids = [buffer.add(row(added, number)) for number in range(400)]
        assert [each.filename for each in caught] == [__file__]
        assert_same(plain(buffer.get(ids[100:])), taken(added, slice(100, None)))


def test_a_number_finds_the_stacks_of_a_dict(folder):
    added = video(99, (4, 8, 8))
    for name in ("obs", "next_obs"):
        added[name] = {"eye": added[name], "arm": np.ones((99, 8)), "grip": np.ones((99, 3, 2))}
    with mmbuf.ReplayBuffer(folder, 99, frame_stack=4) as buffer:
        buffer.extend(added)
        assert_same(plain(buffer.read()), added)
    mmbuf.ReplayBuffer(folder, frame_stack={"next_obs/eye": (4, -3)}).close()


@pytest.mark.parametrize("dtype", ["f4", ">f8"])
@pytest.mark.parametrize(
    "code",
    ["float16", ("uint8", -1, 1), ("uint16", -1, 1), ("uint8", 0.1, 0.7), ("uint16", 1e3, 1001)],
)
def test_narrowed_values_keep_their_bound(folder, tmp_path, dtype, code):
    low, high = (-65504, 65504) if code == "float16" else code[1:]
    values = np.random.default_rng(0).uniform(low, high, (300, 200))
    values[:, :2] = low, high
    if code == "float16":
        values *= np.logspace(0, -14, 300)[:, np.newaxis]
    values = values.astype(dtype)
    added = {"obs": values[:-1], "next_obs": values[1:], "action": values[1:, :3]}
    added |= {"plan": np.tile(values[1:], 3), "reward": values[1:, 5]}
    with mmbuf.ReplayBuffer(folder, 299, store_as=dict.fromkeys(added, code)) as buffer:
        buffer.add(row(added, 0))
        buffer.extend(taken(added, slice(1, None)), _has_next=np.arange(298) < 297)
        held = buffer.read()
        assert buffer.stats()["episode_return"]["max"] == pytest.approx(
            held["reward"].sum(dtype="f8")
        )
    for name, array in added.items():
        exact = array.astype("f8")
        if code == "float16":
            bound = np.maximum(abs(exact) / 2**11, 2.0**-25)
        else:
            bound = (high - low) / 2 / np.iinfo(code[0]).max + np.spacing(abs(array).max())
        assert held[name].dtype == array.dtype
        assert (abs(held[name] - exact) <= bound).all()
    for layout in ("flat", "compact"):
        mmbuf.export_hdf5(folder, tmp_path / "x.h5", layout=layout)
        with mmbuf.import_archive(tmp_path / "x.h5", tmp_path / layout) as copy:
            assert_same(plain(copy.read()), plain(held))
    with h5py.File(tmp_path / "x.h5") as file:
        assert file["frames/obs"].dtype == (code if code == "float16" else code[0])


@pytest.mark.skipif(not IS_LINUX, reason="freed space may stay taken")
def test_bytes_take_a_quarter(tmp_path):
    values = np.random.default_rng(0).choice(np.array([-1, 1], "f4"), (4001, 1000))
    added = {"obs": values[:-1], "next_obs": values[1:]}
    narrow = stored_bytes(tmp_path / "narrow", added, store_as=("uint8", -1, 1))
    assert narrow < 0.27 * stored_bytes(tmp_path / "plain", added)


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize(
    ("dtype", "code"), [("f4", "float16"), (ml_dtypes.bfloat16, ("uint8", 0, 255))]
)
def test_all_three_combine(folder, axis, dtype, code):
    added = video(200, (8, 20, 8), axis=axis, dtype=dtype)
    options = {"frame_stack": {"obs": (4, axis)}, "store_as": code, "compress": "lz4"}
    with mmbuf.ReplayBuffer(folder, 150, alpha=1, **options) as buffer:
        buffer.extend(added)
        batch = buffer.sample(50, n_step=2)
        assert_same(batch["obs"], added["obs"][serials(buffer, batch)])
        lasts = serials(buffer, batch) + (batch["_discount"] < 0.985)
        assert_same(batch["next_obs"], added["next_obs"][lasts])


@pytest.mark.parametrize(
    ("code", "value"),
    [*[(("uint8", -1, 1), each) for each in (1.0001, -2, np.nan, np.inf)], ("float16", 7e4)],
)
def test_a_value_that_cannot_be_kept_stores_nothing(folder, code, value):
    values = np.zeros((3000, 100), "f4")
    values[-1, -1] = value
    with mmbuf.ReplayBuffer(folder, 9000, store_as=code) as buffer:
        for held in range(2):
            for add in (lambda: buffer.extend(obs=values), lambda: buffer.add(obs=values[-1])):
                with pytest.raises(errors.SchemaError, match=f"'obs' is stored as .*{value:g}"):
                    add()
            assert (len(buffer), buffer.schema is None) == (held, not held)
            buffer.add(obs=values[0])


def test_float16_keeps_what_is_not_finite(folder):
    values = np.array([np.nan, np.inf, -np.inf, -0.0], "f4")
    with mmbuf.ReplayBuffer(folder, 9, store_as="float16") as buffer:
        buffer.add(obs=values)
        assert_same(buffer.read()["obs"][0], values)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("frame_stack", 0, "at least 1"),
        ("frame_stack", True, "whole number"),
        ("frame_stack", (4, 0), "needs a field"),
        ("frame_stack", 3, r"cannot cut axis 0 of 'obs', of shape \(4, 2\)"),
        ("frame_stack", {"obs": (2, 2)}, "cannot cut axis 2"),
        ("frame_stack", {"pixels": 4}, "the fields are obs"),
        ("frame_stack", {"reward": 2}, "cannot apply"),
        ("frame_stack", {"obs": 2, "next_obs": 4}, "two settings"),
        ("store_as", "uint8", "low, high"),
        ("store_as", ("uint8", 1, 1), "low < high"),
        ("store_as", ("uint8", 0, np.inf), "finite"),
        ("store_as", ("uint8", 0, 1e300), "cannot hold"),
        ("store_as", {"action": "float16"}, "wider float"),
        ("compress", "gzip", "lz4"),
        ("compress", True, "lz4"),
    ],
)
def test_a_bad_option_leaves_no_folder(folder, name, value, message):
    schema = {"obs": ((4, 2), "f4"), "next_obs": ((4, 2), "f4"), "action": int, "reward": (2, "f4")}
    with pytest.raises(errors.ArgumentError, match=message):
        mmbuf.ReplayBuffer(folder, 9, schema=schema, **{name: value})
    assert not folder.exists()


def test_resuming_keeps_the_options(folder):
    mmbuf.ReplayBuffer(folder, 9, frame_stack=4, compress="lz4").close()
    with mmbuf.ReplayBuffer(folder, frame_stack=4) as buffer:
        buffer.add(obs=np.ones((4, 99)))
    for option in ({"frame_stack": 2}, {"compress": "zstd"}, {"store_as": "float16"}):
        with pytest.raises(errors.ArgumentError, match=f"has {next(iter(option))}=.*convert"):
            mmbuf.ReplayBuffer(folder, **option)


def test_an_option_that_misfits_the_first_row_can_be_corrected(folder):
    with (
        mmbuf.ReplayBuffer(folder, 9, frame_stack=3) as buffer,
        pytest.raises(errors.ArgumentError),
    ):
        buffer.add(obs=np.ones((4, 99)))
    with mmbuf.ReplayBuffer(folder, 9, frame_stack=4) as buffer:
        assert buffer.add(obs=np.ones((4, 99))) == ids_at(buffer, 0)


def test_zstd_names_its_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    frames.zstd.cache_clear()
    with pytest.raises(errors.ArgumentError, match="extra named zstd"):
        mmbuf.ReplayBuffer(folder, 9, compress="zstd")
    assert not folder.exists()


@pytest.mark.parametrize("compress", [None, "lz4", "zstd"])
def test_damaged_frames_and_links_are_errors(folder, tmp_path, compress):
    added, random = video(60, (4, 20, 20)), np.random.default_rng(0)
    with mmbuf.ReplayBuffer(folder, 60, frame_stack=4, compress=compress) as buffer:
        buffer.extend(added)
        buffer.flush()
        for name in ("frames1", "steps") * 8:
            stored = np.load(folder / f"segments/{name}-0000.npy", "r+").reshape(-1)
            at = random.choice(np.flatnonzero(stored), 9)
            before, stored[at] = stored[at], ~stored[at]
            for read in (
                buffer.read,
                lambda: mmbuf.export_hdf5(buffer, tmp_path / "x", layout="compact"),
            ):
                with pytest.raises(errors.FormatError):
                    read()
            stored[at] = before
        assert_same(plain(buffer.read()), added)


def test_convert_applies_and_removes_them(folder, tmp_path, capsys):
    def info(*arguments):
        assert main(["convert", *map(str, arguments)]) == 0
        capsys.readouterr()
        assert main(["info", str(arguments[1]), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    added = video(500, (20, 20, 4), axis=2, episode=100, dtype="f4")
    with mmbuf.ReplayBuffer(folder, 500) as buffer:
        buffer.extend(added)
    flags = ["--frame-stack", "obs=4:-1", "--store-as", "uint8:0:255", "--compress", "lz4"]
    small = info(folder, tmp_path / "small", *flags)
    assert small["transition_bytes"] == 12_801
    assert small["stored_transition_bytes"] < 350
    for source, more in ((folder, flags), (tmp_path / "small", [])):
        facts = info(source, tmp_path / "x.h5", "--layout", "compact", "--force", *more)
        assert (facts["frame_stack"], facts["compress"]) == ({"obs": [4, 2]}, "lz4")
        with h5py.File(tmp_path / "x.h5") as file:
            frames, index = file["frames/obs"][:], file["index/next_obs"][:]
        assert len(frames) < 540
        assert (np.moveaxis(frames[index[:, None] + range(4)], 1, 3) == added["next_obs"]).all()
    whole = info(
        tmp_path / "x.h5",
        tmp_path / "whole",
        *[word for flag in flags[::2] for word in (flag, "none")],
    )
    assert whole["stored_transition_bytes"] > 6400
    assert info(tmp_path / "small", tmp_path / "some", "--fields", "next_obs")["store_as"]
    for name in ("small", "whole"):
        with mmbuf.open(tmp_path / name) as copy:
            assert_same(plain(copy.read()), added)
    assert main(["info", str(tmp_path / "small")]) == 0
    assert "4 frames along axis 2, stored as uint8 from 0 to 255" in capsys.readouterr().out
    assert main(["convert", str(folder), str(tmp_path / "flat.h5"), *flags]) == 1


@pytest.mark.parametrize("shape", [(4, 85, 83), (70, 50, 12)])
@pytest.mark.slow
def test_video_exports_in_parts(folder, tmp_path, shape):
    axis = 0 if shape[0] == 4 else 2
    added = video(700, shape, axis=axis, episode=60)
    with mmbuf.ReplayBuffer(folder, 700, frame_stack={"obs": (4, axis)}, memory="32MB") as buffer:
        buffer.extend(added)
        mmbuf.export_hdf5(buffer, tmp_path / "parts", layout="compact", part_size="500kB")
    sizes = [path.stat().st_size for path in (tmp_path / "parts").iterdir()]
    assert len(sizes) > 1
    assert max(sizes) <= 500_000
    with mmbuf.import_archive(tmp_path / "parts", tmp_path / "copy", memory="32MB") as copy:
        assert_same(plain(copy.read()), added)
