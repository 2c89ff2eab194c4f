"""Pickles of the adapter: what they hold, and where their rows go."""

import copy
import gc
import pickle
import shutil
import zlib

import pytest
from helpers import assert_same, marked, snapshot
from sb3_helpers import BOX, CHOICE, DICT, Noise, assert_same_draws, fill, model_of, pair
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import CheckpointCallback

import mmbuf
from mmbuf import errors
from mmbuf.adapters.sb3 import ReplayBuffer


class Labelled(ReplayBuffer):
    label = None


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(("steps", "protocol"), [(0, 5), (4, 0), (13, 2), (27, 5)])
def test_a_pickle_goes_on_as_the_original_would(folder, steps, protocol):
    ours, theirs = pair(DICT, path=folder)
    fill([ours], 3)
    ours.reset()
    fill([ours, theirs], steps)
    pickled = pickle.dumps(ours, protocol)
    ours.close()
    shutil.rmtree(folder)
    loaded = pickle.loads(pickled)
    for count in (0, 8)[steps == 0 :]:
        fill([loaded, theirs], count, seed=1)
        assert_same_draws(loaded, theirs)
    temporary = loaded.mmbuf.path
    del loaded
    assert not temporary.exists()
    assert names_in(folder.parent) == []


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_settings_and_is_independent(duplicate):
    ours = Labelled(20, BOX, CHOICE, n_envs=2, n_steps=2, memory="40MB", store_as="float16")
    ours.label = "mine"
    fill([ours], 14)
    other = duplicate(ours)
    assert (other.label, other.mmbuf.stats()["memory_bytes"]) == ("mine", 40_000_000)
    assert_same_draws(other, ours)
    fill([ours, other], 2)
    assert_same_draws(other, ours)
    other.reset()
    assert ours.full


def test_training_from_a_checkpoint_gives_the_same_weights(tmp_path):
    weights = []
    for kind, options in ((None, {}), (ReplayBuffer, {"path": tmp_path / "replay"})):
        saved = tmp_path / str(len(weights))
        callback = CheckpointCallback(20, saved, save_replay_buffer=True)
        model_of(n_envs=2, kind=kind, options=options).learn(70, callback)
        model = model_of(n_envs=2, kind=kind, options=options)
        model = DQN.load(saved / "rl_model_40_steps", model.env)
        model.load_replay_buffer(saved / "rl_model_replay_buffer_40_steps")
        weights.append(model.learn(20, reset_num_timesteps=False).policy.parameters_to_vector())
    assert_same(*weights)


def test_loading_beside_a_buffer_in_use_loses_nothing(folder, tmp_path):
    options = {"path": folder}
    model = model_of(options=options).learn(8)
    model.save_replay_buffer(tmp_path / "saved")
    old = model.learn(4).replay_buffer
    old.mmbuf.flush()
    before = snapshot(folder)
    for number in (1, 2):
        with pytest.warns(UserWarning, match=rf"is in \S*replay.restored-{number}$"):
            model.load_replay_buffer(tmp_path / "saved")
    assert (snapshot(folder), options) == (before, {"path": folder})
    assert_same(model.replay_buffer.mmbuf.read(), old.mmbuf.read(0, 8))
    model.learn(6).save(tmp_path / "model")
    model.replay_buffer.close()
    assert DQN.load(tmp_path / "model", Noise(BOX, CHOICE)).learn(2).replay_buffer.size() == 16
    folders = ["replay", "replay.restored-1", "replay.restored-2"]
    assert names_in(tmp_path) == ["model.zip", *folders, "saved.pkl"]


@pytest.mark.parametrize("is_there", [False, True])
def test_rows_go_where_the_loading_model_keeps_them(tmp_path, is_there):
    saving, path = model_of(options={"path": tmp_path / "old"}).learn(8), tmp_path / "runs/new"
    saving.save_replay_buffer(tmp_path / "saved")
    if is_there:
        path.mkdir(parents=True)
    model = model_of(options={"path": path, "memory": "50MB", "compress": "lz4"})
    model.load_replay_buffer(tmp_path / "saved")
    assert (model.replay_buffer.mmbuf.path, names_in(path.parent)) == (path, ["new"])
    assert model.replay_buffer.mmbuf.stats()["memory_bytes"] == 50_000_000
    assert_same_draws(model.replay_buffer, saving.replay_buffer)

    for kind in (None, ReplayBuffer):
        model = model_of(kind=kind)
        model.load_replay_buffer(tmp_path / "saved")
        assert not model.replay_buffer.mmbuf.path.is_relative_to(tmp_path)
        assert_same_draws(model.replay_buffer, saving.replay_buffer)


@pytest.mark.parametrize("name", ["replay.h5", "replay.pkl"])
def test_rows_go_to_a_folder_that_is_named_like_a_file(tmp_path, name):
    saving, model = model_of().learn(8), model_of(options={"path": tmp_path / name})
    saving.save_replay_buffer(tmp_path / "saved")
    model.load_replay_buffer(tmp_path / "saved")
    assert model.replay_buffer.mmbuf.path == tmp_path / name
    assert_same_draws(model.replay_buffer, saving.replay_buffer)


@pytest.mark.parametrize("fault", ["cut", "flipped", "newer"])
def test_a_bad_snapshot_is_refused_and_leaves_nothing(folder, tmp_path, fault):
    data = bytearray(pickle.dumps(model_of().learn(8).replay_buffer, 5))
    if fault == "cut":
        del data[len(data) // 2 :]
    elif fault == "flipped":
        data[data.index(b"\x89HDF") + 500] ^= 1
    else:
        data[data.index(pickle.BININT1 + b"\1", data.index(b"Parcel")) + 1] = 2
    (saved := tmp_path / "saved.pkl").write_bytes(data)
    model, words = model_of(options={"path": folder}), {"flipped": "checksum", "newer": "upgrade"}
    with pytest.raises((errors.FormatError, pickle.UnpicklingError), match=words.get(fault)):
        model.load_replay_buffer(saved)
    with pytest.raises(errors.FormatError, match=words.get(fault, "cut off")):
        mmbuf.convert(saved, folder)
    gc.collect()
    assert names_in(tmp_path) == ["saved.pkl"]
    assert model.learn(2).replay_buffer.size() == 2


def test_a_snapshot_is_an_archive(folder, tmp_path):
    ours = pair(DICT)[0]
    fill([ours], 14)
    (saved := tmp_path / "saved.pkl").write_bytes(pickle.dumps(ours))
    with mmbuf.import_archive(saved, folder) as imported:
        assert imported.capacity == 21
        for stream in range(2):
            assert_same(*(marked(each.read(stream=stream)) for each in (imported, ours.mmbuf)))
    for several in ((ours, ours), {"buffer": ours, "step": 3}):
        saved.write_bytes(pickle.dumps(several))
        with pytest.raises(errors.FormatError, match="inside another object"):
            mmbuf.convert(saved, tmp_path / "other")


def test_the_format_is_as_documented(tmp_path):
    """Built as the docs describe it, and not by the code under test."""
    ours, theirs = pair()
    fill([ours, theirs], 13)
    mmbuf.export_hdf5(ours.mmbuf, tmp_path / "rows.h5", layout="compact")
    data = (tmp_path / "rows.h5").read_bytes()
    pieces = [data[start : start + 1000] + b"\1" for start in range(0, len(data), 1000)]
    numbers = [*(int.from_bytes(piece, "little") for piece in pieces), -1 - zlib.crc32(data)]
    names = "buffer_size n_envs observation_space action_space obs_shape action_dim device"
    names += " optimize_memory_usage handle_timeout_termination"
    attributes = {name: getattr(theirs, name) for name in names.split()}
    attributes |= {"_capacity": 21, "n_steps": 1, "gamma": 0.99}

    def body(*values):
        return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)

    loaded = pickle.loads(
        b"\x80\x02cmmbuf.adapters.sb3\nReplayBuffer\n)\x81}("
        + body("rows")
        + b"cmmbuf.adapters._parcel\nParcel\nK\x01\x85R("
        + body(*numbers)
        + b"e"
        + body("pos", 3, "memory", "auto", "attributes", attributes)
        + b"ub."
    )
    assert_same_draws(loaded, theirs)
    assert vars(loaded).keys() == vars(ours).keys()
