"""Pickles of the adapter: what they hold, and where their rows go."""

import copy
import gc
import os
import pickle
import shutil
import signal
import warnings
import zlib
from pathlib import Path

import pytest
from gymnasium import spaces
from helpers import IS_LINUX, assert_same, marked
from helpers.sb3 import BOX, CHOICE, DICT, PROCESSES, Noise, assert_same_draws, fill, model_of, pair
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import CheckpointCallback

import mmbuf
from mmbuf import errors
from mmbuf.adapters.sb3 import ReplayBuffer
from mmbuf.storage import system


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
    ours.n_steps = other.n_steps = 1  # since only the copy starts new episodes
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
        env, options = model_of(n_envs=2).env, options and {"path": tmp_path / "back"}
        model = DQN.load(saved / "rl_model_40_steps", env, replay_buffer_kwargs=options)
        model.load_replay_buffer(saved / "rl_model_replay_buffer_40_steps")
        weights.append(model.learn(20, reset_num_timesteps=False).policy.parameters_to_vector())
    assert_same(*weights)


def save(model, home):
    model.save(home / "model")
    model.save_replay_buffer(home / "saved")
    return model


def resumed(home, **options):
    """The standard way."""
    model = DQN.load(home / "model", Noise(BOX, CHOICE), **options)
    model.load_replay_buffer(home / "saved")
    return model


def ended(model):
    """Close its buffer, and return the rows."""
    rows = marked(model.replay_buffer.mmbuf.read())
    model.replay_buffer.close()
    return rows


def rows_in(folder):
    with mmbuf.open(folder) as buffer:
        return marked(buffer.read())


@pytest.mark.parametrize("is_fresh_disk", [False, True])
def test_resumes_leave_one_folder_and_drop_no_rows(folder, tmp_path, is_fresh_disk):
    rows = ended(save(model_of(options={"path": folder}).learn(8), tmp_path))
    if is_fresh_disk:
        shutil.rmtree(folder)
    for later in (0, 40, 42):  # By the second, the ring has no row of the snapshot's left.
        with warnings.catch_warnings(record=True) as said:
            warnings.filterwarnings("always", "the run in")
            model = resumed(tmp_path, replay_buffer_kwargs={"resume": later > 0})
        assert [f"for {later} transitions" in str(each.message) for each in said] == [True][:later]
        assert_same(marked(model.replay_buffer.mmbuf.read()), rows)
        model.learning_starts = 99
        rows = ended(model.learn(2 if later else 40))
        assert names_in(tmp_path) == ["model.zip", "replay", "saved.pkl"]
    assert ended(resumed(tmp_path, replay_buffer_kwargs={"path": None}))["obs"].shape == (8, 3)


def test_a_snapshot_replaces_only_a_folder_that_it_went_on_from(folder, tmp_path):
    ended(save(model_of(options={"path": folder}).learn(8), tmp_path))
    shutil.copytree(folder, fork := tmp_path / "fork")
    forked = ended(DQN.load(tmp_path / "model", Noise(BOX, CHOICE), **at(fork)).learn(2))
    rows = ended(save(resumed(tmp_path, **at(tmp_path / "elsewhere")).learn(4), tmp_path))

    with pytest.raises(errors.ExistsError, match="the save lacks"):
        resumed(tmp_path, **at(fork))
    assert_same(rows_in(fork), forked)
    (folder / "notes.txt").touch()
    with pytest.raises(errors.ExistsError, match=r"notes\.txt"):
        resumed(tmp_path, **at(folder))
    (folder / "notes.txt").unlink()
    with mmbuf.open(folder, "r+"), pytest.raises(errors.BusyError):
        resumed(tmp_path, **at(folder))
    assert_same(ended(resumed(tmp_path, **at(folder))), rows)
    assert names_in(tmp_path) == ["elsewhere", "fork", "model.zip", "replay", "saved.pkl"]


def at(path):
    return {"replay_buffer_kwargs": {"path": path}}


@pytest.mark.parametrize("loader", ["the same model", "a new model", "after a new run's reset"])
def test_going_back_is_refused_until_the_rows_are_dropped(folder, tmp_path, loader):
    model = save(model_of(options={"path": folder}).learn(8), tmp_path)
    saved = marked(model.replay_buffer.mmbuf.read())
    model.learn(4)
    if loader != "the same model":
        ended(model)
        model = model_of(options={"path": folder})
    if "reset" in loader:
        model.replay_buffer.reset()
        ended(model.learn(10))
        model = DQN.load(tmp_path / "model", Noise(BOX, CHOICE))
    rows = rows_in(folder)
    with pytest.raises(errors.ExistsError, match=r"another path.*replay_buffer\.reset\(\)"):
        model.load_replay_buffer(tmp_path / "saved")
    assert_same(rows_in(folder), rows)
    model.replay_buffer.reset()
    model.load_replay_buffer(tmp_path / "saved")
    assert_same(rows_in(folder), saved)
    assert model.learn(2).replay_buffer.size() == 10


def test_a_model_goes_on_after_loading_what_it_just_saved(folder, tmp_path):
    model = save(model_of(options={"path": folder}).learn(8), tmp_path)
    old = model.replay_buffer
    model.load_replay_buffer(tmp_path / "saved")
    assert model.learn(2).replay_buffer.size() == 10
    with pytest.raises(errors.ClosedError):
        old.size()


def test_a_snapshot_with_no_history_resumes_again(folder):
    stored = Path(__file__).parent / "stored/version-1/sb3.pkl"
    settings = {"space": spaces.Box(-99, 99, (2,)), "n_envs": 2, "buffer_size": 11}
    model = model_of(options={"path": folder}, **settings)
    model.load_replay_buffer(stored)
    assert (model.replay_buffer.n_steps, model.replay_buffer.gamma) == (2, 0.5)
    model.learn(4).replay_buffer.close()
    model = model_of(options={"path": folder, "resume": True}, **settings)
    with pytest.warns(UserWarning, match="went on for 4 transitions"):
        model.load_replay_buffer(stored)


def load_and_die(home, module, name, is_after):
    call = getattr(module, name)

    def fatal(*arguments, **options):
        if name != "rename" or arguments[1] == home / "replay":
            if is_after:
                call(*arguments, **options)
            os.kill(os.getpid(), signal.SIGKILL)
        call(*arguments, **options)

    setattr(module, name, fatal)
    resumed(home, **at(home / "replay"))


@pytest.mark.skipif(not IS_LINUX, reason="needs fork")
def test_a_killed_load_is_whole_or_not_at_all_and_the_next_tidies_up(folder, tmp_path):
    old = ended(save(model_of(options={"path": folder}).learn(8), tmp_path))
    new = ended(save(resumed(tmp_path, replay_buffer_kwargs={"path": None}).learn(2), tmp_path))
    for *moment, rows in [
        (mmbuf.archives.native.buffers, "add_batch", True, old),
        (system, "rename", False, old),
        (system, "rename", True, new),
    ]:
        (process := PROCESSES.Process(target=load_and_die, args=(tmp_path, *moment))).start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert_same(rows_in(folder), rows)
    assert_same(ended(resumed(tmp_path, **at(folder))), new)
    assert names_in(tmp_path) == ["model.zip", "replay", "saved.pkl"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"n_envs": 8}, "n_envs=2, not n_envs=8"),
        ({"n_envs": 8, "kind": None, "options": None}, "n_envs=2, not n_envs=8"),
        ({"space": DICT}, r"observation_space=float32 of shape \(3,\), not"),
        ({"buffer_size": 7}, "8 transitions.*buffer_size=8 or more"),
    ],
)
def test_a_snapshot_that_does_not_fit_is_refused(folder, tmp_path, settings, words):
    model_of(n_envs=2).learn(8).save_replay_buffer(tmp_path / "saved")
    model = model_of(**{"n_envs": 2, "options": {"path": folder}, **settings})
    with pytest.raises(errors.ArgumentError, match=words):
        model.load_replay_buffer(tmp_path / "saved")
    assert names_in(tmp_path) == ["saved.pkl"]


def test_the_loading_models_settings_apply(folder, tmp_path):
    saving = model_of(buffer_size=8, options={"n_steps": 2}).learn(10)
    saving.save_replay_buffer(tmp_path / "saved")
    options = {"path": folder, "handle_timeout_termination": False}
    model = model_of(buffer_size=12, n_steps=3, gamma=0.5, options=options)
    model.load_replay_buffer(tmp_path / "saved")
    buffer = model.replay_buffer
    assert (buffer.n_steps, buffer.gamma, buffer.handle_timeout_termination) == (3, 0.5, False)
    assert (buffer.buffer_size, buffer.size(), buffer.pos) == (12, 8, 8)
    assert_same(ended(model), ended(saving))
    model.save(tmp_path / "model")
    assert DQN.load(tmp_path / "model").replay_buffer.size() == 8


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
        data[data.index(pickle.BININT1 + b"\1", data.index(b"EmbeddedFile")) + 1] = 2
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
        + b"cmmbuf.adapters.common\nEmbeddedFile\nK\x01\x85R("
        + body(*numbers)
        + b"e"
        + body("pos", 3, "memory", "auto", "attributes", attributes)
        + b"ub."
    )
    assert_same_draws(loaded, theirs)
    assert vars(loaded).keys() == vars(ours).keys()
