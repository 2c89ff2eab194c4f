import errno
import multiprocessing
import os
import pickle
from pathlib import Path
from time import monotonic, sleep
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import IS_LINUX, assert_same, assert_uniform, faults_in, start_python

import mmbuf
from mmbuf import errors
from mmbuf.adapters.asl import SharedData
from mmbuf.storage.blocks import Blocks
from mmbuf.storage.files.temporary import scratch_folder
from mmbuf.storage.write.room import Room

ENVS, SHAPE = 3, (4, 6, 8)


def settings(rows=20, **changes):
    fixed = {"train_envs": ENVS, "batch_size": 32, "B_dvc": "cpu", "L_dvc": "cpu"}
    return SimpleNamespace(**{"buffersize": rows * ENVS, **fixed, **changes})


def steps(times, envs, shape=SHAPE, period=7):
    """`s, a, r, dw, ct` as under next-step autoreset. Frames and actions tell time and environment.

    An episode's last observation has a step of its own, in which `ct` is false. Every other
    episode is truncated, and so has no `dw`.
    """
    times, envs = np.broadcast_arrays(times, envs)
    episodes, within = np.divmod(times, period + envs)
    shown = times[:, None] - np.minimum(np.arange(3, -1, -1), within[:, None])
    words = (shown * ENVS + envs[:, None]).astype("<u4")
    s = np.repeat(words[..., None], shape[1] * shape[2] // 4, 2).view(np.uint8)
    left = period + envs - 1 - within
    dw = (left == 1) & (episodes % 2 == 0)
    return s.reshape(-1, *shape), times * ENVS + envs, np.float32(times) / 4, dw, left != 0


def play(shared, start, stop, **options):
    for time in range(start, stop):
        shared.add(*steps(time, np.arange(ENVS), **options))


def checked(batch, size=32, **options):
    """The times of a batch, each of whose rows is a true transition."""
    arrays = tuple(tensor.numpy() for tensor in batch)
    times, envs = np.divmod(arrays[1][:, 0], ENVS)
    s, *columns = steps(times, envs, **options)
    a, r, dw, ct = (column[:, None] for column in columns)
    assert_same(arrays, (s, a, r, steps(times + 1, envs, **options)[0], dw, ct))
    assert len(times) == size
    return times


def drawn(shared, batches=60):
    return set(np.concatenate([checked(shared.sample()) for _ in range(batches)]).tolist())


@pytest.fixture(autouse=True)
def _forked_manager(monkeypatch):
    """Importing TorchRL makes spawning the default, and each manager would import torch anew."""
    if IS_LINUX:
        fork = multiprocessing.get_context("fork")
        monkeypatch.setattr("multiprocessing.managers.get_context", lambda: fork)


@pytest.fixture
def shared(folder):
    with SharedData(settings(), path=folder, obs_shape=SHAPE) as opened:
        yield opened


def act(shared):
    """Goes on until the learner has sampled from ten laps of the ring."""
    time = 0
    while not shared.get_should_download():
        play(shared, time, time + 1)
        time += 1
        shared.set_total_steps(time * ENVS)
    shared.set_t(0.25, 0)
    shared.add_curvepoint(shared.get_net_param()["weight"].tolist())


def learn(shared):
    laps = set()
    try:
        while len(laps) < 10:
            if shared.get_total_steps() >= 2 * ENVS:
                laps.add(checked(shared.sample()).max() // 20)
        shared.set_t(0.5, 1)
        shared.set_net_param({"weight": torch.arange(3)})
        shared.add_eval_model({"weight": torch.ones(2)}, len(laps), 1.5)
    finally:
        shared.set_should_download(True)


def test_a_spawned_actor_and_learner_go_through_many_wraps(shared, folder):
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=job, args=(shared,), daemon=True) for job in (act, learn)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(240)
        assert process.exitcode == 0
    assert (shared.get_t(), shared.get_curve()) == ([0.25, 0.5], [[0, 1, 2]])
    assert shared.get_eval_model()["model"]["weight"].tolist() == [1, 1]  # Its sender has ended.
    newest = shared.get_total_steps() // ENVS - 1
    assert drawn(shared) == set(range(newest - 20, newest))
    shared.close()
    assert faults_in(folder) == []


def test_a_step_waits_for_its_successor(shared):
    play(shared, 0, 1)
    with pytest.raises(errors.NotEnoughDataError):
        shared.sample()
    for time in range(1, 45):
        play(shared, time, time + 1)
        assert drawn(shared, 15) == set(range(max(0, time - 20), time))


def test_draws_are_uniform_and_include_inconsistent_steps(shared):
    play(shared, 0, 51)
    batches = [shared.sample() for _ in range(200)]
    assert_uniform(torch.cat([batch[1][:, 0] for batch in batches]).tolist(), range(90, 150))
    assert not torch.cat([batch[5] for batch in batches]).all()


def test_an_episode_starts_after_each_inconsistent_step(shared):
    play(shared, 0, 21)
    assert set(np.flatnonzero(shared.mmbuf.read(stream=0)["_first"])) >= {0, 7, 14}


def test_the_caller_may_reuse_its_arrays(shared):
    arrays = steps(0, np.arange(ENVS))
    for time in range(5):
        for array, values in zip(arrays, steps(time, np.arange(ENVS)), strict=True):
            array[...] = values
        shared.add(*arrays)
    assert drawn(shared) == set(range(4))


def test_tensors_and_other_dtypes_are_converted(shared):
    for time in range(9):
        s, a, r, dw, ct = steps(time, np.arange(ENVS))
        shared.add(torch.from_numpy(s), np.int32(a), np.float64(r), dw.tolist(), np.float32(ct))
    assert drawn(shared) == set(range(8))


@pytest.mark.skipif(not IS_LINUX, reason="needs sparse files")
@pytest.mark.parametrize(("compress", "frames"), [(None, 1.15), ("lz4", 0.15)])
def test_frames_are_stored_once(folder, compress, frames):
    options = {"shape": (4, 84, 84), "period": 200}
    with SharedData(settings(1000), path=folder, compress=compress) as shared:
        play(shared, 0, 1001, **options)
        checked(shared.sample(), **options)
    with mmbuf.open(folder) as buffer:
        assert buffer.stats()["disk_bytes"] < frames * 84 * 84 * 1000 * ENVS


def test_resuming_joins_no_steps_across_the_gap(shared, folder):
    play(shared, 0, 6)
    shared.close()
    with pytest.raises(errors.ExistsError, match=r"15 transitions .* resume=True"):
        SharedData(settings(), path=folder, obs_shape=SHAPE)
    with SharedData(settings(), path=folder, resume=True, obs_shape=SHAPE) as resumed:
        assert drawn(resumed) == set(range(5))
        play(resumed, 100, 104)
        assert drawn(resumed) == {*range(5), 100, 101, 102}
    for opt, shape, words in [
        (settings(19), SHAPE, "buffersize=60, not buffersize=57;"),
        (settings(train_envs=2), SHAPE, "train_envs=3, not train_envs=2;"),
        (settings(), (4, 2), r"obs_shape=\(4, 6, 8\), not"),
    ]:
        with pytest.raises(errors.ArgumentError, match=words):
            SharedData(opt, path=folder, resume=True, obs_shape=shape)


def test_a_run_starts_an_episode_even_with_the_observation_that_the_last_ended_on(shared, folder):
    play(shared, 0, 3)
    shared.close()
    with SharedData(settings(), path=folder, resume=True, obs_shape=SHAPE) as resumed:
        play(resumed, 2, 5)
        assert resumed.mmbuf.read(stream=0)["_first"].tolist() == [True, False] * 2


def test_a_call_repeated_after_a_full_disk_stores_nothing_twice(shared, monkeypatch):
    def reserve(blocks, log, streams, *span, real=Blocks.reserve):
        if 1 in streams:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(blocks, log, streams, *span)

    play(shared, 0, 1)
    with monkeypatch.context() as patch:
        patch.setattr(Blocks, "reserve", reserve)
        # Where space cannot be reserved for all streams at once, they meet a full disk in turn.
        patch.setattr(Room, "make_in_step", lambda room, streams: room.make(streams[:1]))
        for _ in range(2):
            with pytest.raises(errors.DiskError):
                play(shared, 1, 2)
            assert shared.mmbuf.stats()["stream_lengths"] == [1, 0, 0]
    play(shared, 1, 4)
    assert shared.mmbuf.stats()["stream_lengths"] == [3, 3, 3]
    assert drawn(shared) == {0, 1, 2}


@pytest.mark.skipif(not IS_LINUX, reason="sends SIGKILL")
def test_a_kill_leaves_no_manager_and_so_no_temporary_folder():
    code = """
        import os
        from types import SimpleNamespace
        from mmbuf.adapters.asl import SharedData
        opt = SimpleNamespace(buffersize=9, train_envs=1, batch_size=1, B_dvc="cpu", L_dvc="cpu")
        shared = SharedData(opt)
        print(shared.mmbuf.path.parent, shared._manager._process.pid, flush=True)
        os.kill(os.getpid(), 9)
    """
    with start_python(code) as process:
        home, manager = process.stdout.readline().split()
    deadline = monotonic() + 60
    while Path(home).exists():
        assert monotonic() < deadline, os.kill(int(manager), 9)
        with scratch_folder(Path(home).parent):
            sleep(0.05)


def play_elsewhere(shared):
    with shared:
        play(shared, 100, 103)


@pytest.mark.parametrize("way", ["pickle", *["fork"] * IS_LINUX])
def test_a_copy_inherits_no_waiting_step_and_closes_only_itself(shared, way):
    play(shared, 0, 1)
    if way == "pickle":
        play_elsewhere(pickle.loads(pickle.dumps(shared)))
    else:
        child = multiprocessing.get_context(way).Process(target=play_elsewhere, args=(shared,))
        child.start()
        child.join()
    assert (drawn(shared), shared.get_total_steps()) == ({100, 101}, 0)


def test_a_second_actor_is_refused(shared):
    play(shared, 0, 2)
    with pickle.loads(pickle.dumps(shared)) as other, pytest.raises(errors.BusyError):
        play(other, 50, 52)


@pytest.mark.parametrize("time", [0, 3])
def test_a_bad_step_is_refused_at_once_and_loses_nothing(shared, time):
    play(shared, 0, time)
    good = steps(time, np.arange(ENVS))
    faults = [
        (0, good[0][:, :3]),
        (0, good[0] / 255 + 0.5),
        (1, [0.5] * ENVS),
        (1, [[0], [1, 2], []]),
        (2, [1e300] * ENVS),
        (2, [None] * ENVS),
        (3, [2] * ENVS),
        (4, True),
    ]
    for place, value in faults:
        name = ["s", "a", "r", "dw", "ct"][place]
        with pytest.raises(errors.SchemaError, match=f"^field '{name}' "):
            shared.add(*good[:place], value, *good[place + 1 :])
    play(shared, time, 6)
    assert drawn(shared) == set(range(5))


def test_values_start_as_the_original_has_them_and_are_copied(shared):
    assert (shared.get_total_steps(), shared.get_t(), shared.get_net_param()) == (0, [0, 0], None)
    assert shared.get_should_download() is False
    weights = torch.nn.Linear(2, 2).state_dict()
    expected = weights["bias"].clone()
    shared.set_net_param(weights)
    weights["bias"] += 1
    assert torch.equal(shared.get_net_param()["bias"], expected)
    with pytest.raises(errors.ArgumentError, match="idx"):
        shared.set_t(1.0, 2)


def test_models_and_curve_points_are_taken_once_and_oldest_first(shared):
    for number in range(2):
        shared.add_eval_model({"number": number}, 10 * number, number / 2)
        shared.add_curvepoint([1.0, number, 2.0])
    assert [shared.get_eval_model() for _ in range(3)] == [
        {"model": {"number": 0}, "steps": 0, "time": 0},
        {"model": {"number": 1}, "steps": 10, "time": 0.5},
        None,
    ]
    assert [shared.get_curve(), shared.get_curve()] == [[[1, 0, 2], [1, 1, 2]], []]


def test_batches_go_to_the_learners_device():
    with SharedData(settings(L_dvc="meta", batch_size=5), obs_shape=SHAPE) as shared:
        play(shared, 0, 2)
        assert {(each.device.type, len(each)) for each in shared.sample()} == {("meta", 5)}


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"B_dvc": "cuda:0"}, errors.UnsupportedError),
        ({"buffersize": ENVS - 1}, errors.ArgumentError),
        ({"batch_size": 0}, errors.ArgumentError),
    ],
)
def test_bad_settings_create_nothing(folder, changes, error):
    with pytest.raises(error, match=next(iter(changes))):
        SharedData(settings(**changes), path=folder)
    assert not folder.exists()


def test_closing_ends_the_manager_and_dropping_removes_a_temporary_folder():
    before = set(multiprocessing.active_children())
    shared = SharedData(settings(), obs_shape=SHAPE)
    [manager], path = set(multiprocessing.active_children()) - before, shared.mmbuf.path
    shared.close()
    shared.close()
    manager.join(60)
    assert not manager.is_alive()
    for call in ("sample", "get_total_steps"):
        with pytest.raises(errors.ClosedError):
            getattr(shared, call)()
    with pytest.raises(errors.ClosedError):
        play(shared, 0, 1)
    del shared
    assert not path.exists()


def test_a_larger_buffersize_keeps_the_steps_and_makes_room(shared, folder):
    play(shared, 0, 26)
    shared.close()
    with SharedData(settings(24), path=folder, resume=True, obs_shape=SHAPE) as grown:
        play(grown, 100, 104)
        assert drawn(grown) == {*range(5, 25), 100, 101, 102}
