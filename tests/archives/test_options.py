"""An option means the same for every source, and what a target accepts reaches through wrappers."""

import h5py
import numpy as np
import pytest
from helpers import assert_same, steps
from helpers.rollouts import Read, marked, rollout, without, without_finals, write_hdf5

import mmbuf
from mmbuf import errors
from mmbuf.archives import streams
from mmbuf.archives.native import buffers
from mmbuf.archives.native.shards import write_shards

ROWS = rollout()
D4RL_NAMES = ["observations", "actions", "rewards", "next_observations", "terminals", "timeouts"]


@pytest.fixture
def d4rl(tmp_path):
    datasets = dict(zip(D4RL_NAMES, ROWS.values(), strict=True))
    return write_hdf5(tmp_path / "d4rl.h5", datasets | {"infos": {"goal": ROWS["reward"] + 1}})


@pytest.fixture
def export(d4rl, tmp_path):
    mmbuf.convert(d4rl, tmp_path / "export.h5")
    return tmp_path / "export.h5"


@pytest.mark.parametrize(
    ("options", "moved"),
    [
        ({"rename": {"actions": "action"}}, {}),
        ({"rename": {"actions": "push"}}, {"push": "action"}),
        ({"rename": {"action": "push"}}, {"push": "action"}),
        ({"rename": {"observations": "eye"}}, {"eye": "obs", "next_eye": "next_obs"}),
        (
            {"rename": {"terminals": "truncated", "timeouts": "terminated"}},
            {"truncated": "terminated", "terminated": "truncated"},
        ),
        (
            {"rename": {"timeouts": "terminated"}},
            {"terminated": "truncated", "terminals": "terminated"},
        ),
        ({"roles": {"reward": "rewards"}}, {"rewards": "reward"}),
    ],
)
def test_a_file_and_its_export_take_the_same_names(d4rl, export, options, moved):
    expected = without(marked(ROWS), *moved.values()) | {new: ROWS[moved[new]] for new in moved}
    for source in (d4rl, export):
        assert_same(without(Read(source, **options).rows, "infos"), expected)


def test_fields_go_by_either_name(d4rl, export):
    for source in (d4rl, export):
        rows = Read(source, fields=["observations", "action", "infos/goal"]).rows
        assert set(rows) == {"obs", "action", "infos", "_first", "_has_next"}


def test_one_rename_serves_a_merge_of_a_file_and_its_export(d4rl, export, tmp_path):
    with mmbuf.import_archive([d4rl, export], tmp_path / "b", rename={"actions": "push"}) as both:
        assert both.read()["push"].tolist() == 2 * ROWS["action"].tolist()


def test_a_format_with_fixed_names_takes_them_too(d4rl, tmp_path):
    mmbuf.convert(d4rl, tmp_path / "set", layout="minari")
    assert_same(Read(tmp_path / "set", rename={"actions": "push"}).rows["push"], ROWS["action"])
    with h5py.File(tmp_path / "set/data/main_data.hdf5", "r+") as file:
        del file.attrs["mmbuf_minari"]
    read = Read(tmp_path / "set", rename={"actions": "push"})
    assert read.format == "Minari"
    assert_same(read.rows["push"], ROWS["action"])


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"actions": "a", "action": "b"}, "two names"),
        ({"actions": "obs/x", "rewards": "obs/x"}, "taken"),
        ({"acts": "action"}, "unknown field 'acts'"),
    ],
)
def test_a_wrong_rename_is_refused_alike(d4rl, export, rename, message):
    for source in (d4rl, export):
        with pytest.raises(errors.SchemaError, match=message):
            Read(source, rename=rename)


def test_not_done_is_inverted_in_a_buffer_as_in_a_file(buffer):
    buffer.extend(without(ROWS, "terminated"), not_done=1.0 - ROWS["terminated"])
    assert_same(Read(buffer.path, rename={"not_done": "terminated"}).rows, marked(ROWS))


def test_roles_tell_a_home_made_file_s_arrays_apart(tmp_path):
    roles = {"obs": "seen", "action": "did", "terminated": "died", "truncated": "late"}
    stored = {roles.get(name, name): ROWS[name] for name in without(ROWS, "next_obs")}
    np.savez(tmp_path / "x.npz", **stored)
    names = roles | {"next_obs": "next_seen"}
    expected = {names.get(name, name): array for name, array in without_finals(ROWS).items()}
    assert_same(Read(tmp_path / "x.npz", roles=roles).rows, expected)
    read = Read(tmp_path / "x.npz", roles=roles | {"terminated": "dw"}, rename={"died": "dw"})
    assert_same(read.rows, without(expected, "died") | {"dw": ROWS["terminated"]})


def test_a_new_name_alone_does_not_change_a_file_s_format(tmp_path):
    path = tmp_path / "20220101T000000_0_3.npz"
    counts = np.arange(4.0)
    np.savez(path, observation=counts, action=counts, reward=counts, discount=np.ones(4))
    read = Read(path, rename={"reward": "gain"})
    assert (read.format, read.rows["gain"].tolist()) == ("DrQ-v2", [1, 2, 3])


@pytest.fixture
def stacks(folder):
    frames = np.arange(60 * 5, dtype=np.float32).reshape(60, 5)
    starts = np.arange(30) + 5 * (np.arange(30) // 10)
    windows = starts[:, None] + np.arange(3)
    with mmbuf.ReplayBuffer(folder, 30, frame_stack=3) as buffer:
        buffer.extend(steps(0, 30) | {"obs": frames[windows], "next_obs": frames[windows + 1]})
    return folder


@pytest.mark.parametrize(
    ("copies", "options", "assembles_stacks"),
    [
        (1, {}, False),
        (1, {"rename": {"action": "push"}, "capacity": 17}, False),
        (1, {"fields": ["obs", "next_obs", "reward"]}, False),
        (2, {}, False),
        (1, {"fields": ["obs", "reward"]}, True),  # Its frames lie among those of next_obs.
        (1, {"rename": {"next_obs": "after"}, "roles": {"next_obs": None}}, True),
        (1, {"streams": 2}, True),
    ],
)
def test_stored_frames_pass_through_wrappers(
    stacks, tmp_path, monkeypatch, copies, options, assembles_stacks
):
    mmbuf.convert([stacks] * copies, tmp_path / "flat.h5", **options)
    calls, plain = [], buffers._plain_batches
    monkeypatch.setattr(buffers, "_plain_batches", lambda *given: calls.append(1) or plain(*given))
    mmbuf.convert([stacks] * copies, tmp_path / "compact.h5", layout="compact", **options)
    assert bool(calls) == assembles_stacks
    pairs = zip(*(Read(tmp_path / name).streams for name in ("compact.h5", "flat.h5")), strict=True)
    for compact, flat in pairs:
        assert_same(compact, flat)


@pytest.mark.parametrize(
    ("copies", "options"), [(1, {"rename": {"action": "push"}}), (1, {"capacity": 24}), (2, {})]
)
def test_interleaved_streams_reach_a_buffer_through_wrappers(
    tmp_path, monkeypatch, copies, options
):
    (sharded := tmp_path / "sharded").mkdir()
    parts = [f"shard-{number}.h5" for number in range(2)]
    for number, part in enumerate(parts):
        with mmbuf.ReplayBuffer(tmp_path / str(number), 20, streams=2) as buffer:
            for stream in range(2):
                start = 10 * (number + 2 * stream)
                buffer.extend(steps(start, start + 10), stream=stream)
            mmbuf.export_hdf5(buffer, sharded / part)
    write_shards(sharded, sharded / "draft", {"capacity": 40, "streams": 4, "parts": parts})
    calls, sort = [], streams.sorted_on_disk
    monkeypatch.setattr(streams, "sorted_on_disk", lambda *given: calls.append(1) or sort(*given))
    mmbuf.convert([sharded] * copies, tmp_path / "direct", **options)
    assert not calls
    mmbuf.convert([sharded] * copies, tmp_path / "sorted.h5", **options)
    assert calls
    pairs = zip(*(Read(tmp_path / name).streams for name in ("direct", "sorted.h5")), strict=True)
    for direct, by_disk in pairs:
        assert_same(direct, by_disk)
