import gc
import pickle
import shutil
import sys
import threading

import numpy as np
import pytest
from helpers import (
    IS_LINUX,
    assert_genuine,
    assert_same,
    ids_at,
    marked,
    plain,
    run_python,
    snapshot,
    step,
    steps,
)

import mmbuf
from mmbuf import errors
from mmbuf.fields import trees
from mmbuf.storage.format.manifest import Manifest


def test_add_returns_ids_and_keeps_the_newest(buffer):
    assert [buffer.add(**step(n)) for n in range(130)] == ids_at(buffer, range(130)).tolist()
    assert len(buffer) == 100
    assert_same(plain(buffer.read()), steps(30, 130))


def test_a_transition_is_given_as_for_dict(buffer):
    buffer.add({"a": 1, "stream": 5}, b=2)
    buffer.add([("a", 3), ("b", 4), ("stream", 6)])
    assert buffer.read()["stream"].tolist() == [5, 6]
    with pytest.raises(errors.SchemaError, match="is a dict, a named tuple"):
        buffer.add(np.zeros(3))


@pytest.mark.parametrize("bounds", [(0, None), (3, 8), (-5, None), (-5, -2), (90, 500), (8, 3)])
def test_read_slices_like_a_list(filled, bounds):
    assert filled.read(*bounds)["action"].tolist() == list(range(50, 150))[slice(*bounds)]


def test_take_reads_by_serial_number_and_stream(folder):
    with mmbuf.ReplayBuffer(folder, 200, streams=2) as buffer:
        assert np.array_equal(buffer.bounds(), [[0, 0], [0, 0]])
        ids = buffer.extend(steps(0, 150)), buffer.extend(steps(1000, 1030), stream=1)
        assert np.array_equal(buffer.bounds(), [[50, 0], [150, 30]])
        batch = buffer.take([[50, 149], [0, 29]], stream=[[0], [1]])
        assert batch["action"].tolist() == [[50, 149], [1000, 1029]]
        assert batch["_id"].tolist() == [[*ids[0][[50, 149]]], [*ids[1][[0, 29]]]]
        assert batch.keys() == buffer.sample(1).keys()
        assert_same(plain(buffer.take(np.arange(5, 9), stream=1)), steps(1005, 1009))
        assert buffer.take(60, stream=0, fields=["obs", "_first"]).keys() == {
            "obs",
            "_first",
            "_id",
        }
        assert buffer.take([], stream=1)["obs"].shape == (0, 3)
        buffer.clear(0)
        assert np.array_equal(buffer.bounds(), [[150, 0], [150, 30]])
        for stream in (None, 2, -1, [0, 1, 1]):
            with pytest.raises(errors.ArgumentError, match="stream"):
                buffer.take([0, 1], stream=stream)


@pytest.mark.parametrize(
    ("wrong", "why"), [(49, "evicted"), (150, "never"), (-1, "never"), (60 + (1 << 40), "never")]
)
def test_take_names_a_row_that_is_not_held(filled, wrong, why):
    with pytest.raises(errors.MissingRowError, match=f"{wrong} of stream 0 .*{why}"):
        filled.take([60, wrong])


def test_locate_gives_the_serial_numbers_and_streams_of_ids(folder):
    with mmbuf.ReplayBuffer(folder, 200, streams=2) as buffer:
        ids = buffer.extend(steps(0, 150)), buffer.extend(steps(1000, 1030), stream=1)
        numbers, streams = buffer.locate([[ids[0][3], ids[0][149]], [ids[1][29], -1]])
    assert (numbers.tolist(), streams.tolist()) == ([[3, 149], [29, -1]], [[0, 0], [1, -1]])


def test_get_keeps_the_shape_and_order_of_ids(filled):
    numbers = [[149, 50], [77, 77]]
    batch = filled.get(ids := ids_at(filled, numbers))
    assert batch["obs"].shape == (2, 2, 3)
    assert (batch["action"].tolist(), batch["_id"].tolist()) == (numbers, ids.tolist())
    assert filled.get(ids[0, 1])["obs"].shape == (3,)
    assert filled.get([])["obs"].shape == (0, 3)


@pytest.mark.parametrize(
    ("wrong", "why"),
    [(49, "evicted"), (150, "never"), (1 << 47, "never"), (60 + (1 << 40), "never")],
)
def test_get_names_an_id_that_is_not_held(filled, wrong, why):
    with pytest.raises(errors.MissingRowError, match=f"{ids_at(filled, wrong)} .*{why}"):
        filled.get(ids_at(filled, [60, wrong]))


def test_streams_keep_their_own_newest_rows(folder):
    with mmbuf.ReplayBuffer(folder, 32, streams=3) as buffer:
        ids = buffer.add_batch(steps(0, 3))
        buffer.add_batch(steps(3, 5), streams=[2, 0])
        buffer.extend(steps(10, 50), stream=1)
        assert buffer.get(ids[[0, 2]])["action"].tolist() == [0, 2]
        held = [buffer.read(stream=stream)["action"].tolist() for stream in range(3)]
        assert held == [[0, 4], list(range(40, 50)), [2, 3]]
        with pytest.raises(errors.ArgumentError, match="stream="):
            buffer.read()


def test_add_batch_with_more_streams_than_the_stage_holds(folder):
    with mmbuf.ReplayBuffer(folder, 600, streams=300) as buffer:
        ids = buffer.add_batch(steps(0, 300, width=1000))
        assert_same(plain(buffer.get(ids)), steps(0, 300, width=1000))


@pytest.mark.parametrize("streams", [[True, False], [0, 0], [0, 2], [-1, 0], [0.0, 1.0], [[0, 1]]])
def test_add_batch_takes_only_distinct_stream_numbers(folder, streams):
    with mmbuf.ReplayBuffer(folder, 10, streams=2) as buffer:
        with pytest.raises(errors.ArgumentError, match="streams"):
            buffer.add_batch(steps(0, 2), streams=streams)
        assert len(buffer) == 0


def test_no_rows_are_no_change(filled):
    assert filled.extend(steps(0, 0)).tolist() == []
    assert filled.add_batch(steps(0, 0), streams=[]).tolist() == []
    assert filled.stats()["added"] == 150


def test_batches_belong_to_the_caller(folder):
    with mmbuf.ReplayBuffer(folder, 10) as buffer:
        added = steps(0, 7)
        buffer.extend(added)
        added["obs"][:] = -1
        batch = buffer.sample(5)
        buffer.read()["obs"][:] = -2
        assert_genuine(buffer.sample(50))
    shutil.rmtree(folder)
    assert_genuine(batch)
    for _, array in trees.walk(batch):
        assert type(array) is np.ndarray
        assert array.flags.c_contiguous
        assert array.flags.writeable
        assert array.flags.aligned


def test_reading_one_buffer_extends_another(filled, tmp_path):
    filled.extend(steps(150, 153), _has_next=[True, False, True])
    with mmbuf.ReplayBuffer(tmp_path / "other", 100) as other:
        other.extend(filled.read())
        assert_same(marked(other.read()), marked(filled.read()))


def test_clear_before_drops_only_the_oldest_rows_and_frees_them(folder):
    with mmbuf.ReplayBuffer(folder, 10**4, streams=2) as buffer, mmbuf.open(folder) as reader:
        for stream, count in enumerate((2000, 10)):
            buffer.extend(steps(0, count, 1000), stream=stream)
        full = buffer.stats()["disk_bytes"]
        for before in (1905, 7):
            buffer.clear(0, before=before)
        assert_same(plain(reader.read(stream=0)), steps(1905, 2000, 1000))
        assert reader.stats()["stream_lengths"] == [95, 10]
        assert sys.platform != "linux" or buffer.stats()["disk_bytes"] < full / 4
        for stream, before in ((None, 1), (0, -1), (0, 0.5)):
            with pytest.raises(errors.ArgumentError):
                buffer.clear(stream, before=before)
        buffer.clear(1, before=10**30)
        assert reader.stats()["stream_lengths"] == [95, 0]


def test_another_handles_priorities_and_episodes_follow_clear_before(folder):
    numbers = np.arange(100)
    with mmbuf.ReplayBuffer(folder, 200, alpha=1) as buffer, mmbuf.open(folder) as reader:
        buffer.extend(x=numbers, done=numbers % 10 == 9, _priority=np.where(numbers < 75, 1e9, 1))
        assert (reader.sample(9)["x"].max() < 75, reader.stats()["episodes"]) == (True, 10)
        buffer.clear(before=75)
        assert (reader.sample(99)["x"].min() >= 75, reader.stats()["episodes"]) == (True, 2)


def test_clear_frees_rows_and_never_reuses_ids(folder):
    with mmbuf.ReplayBuffer(folder, 2000, streams=2) as buffer:
        old = buffer.extend(steps(0, 995, 1000))
        buffer.extend(steps(0, 5, 1000), stream=1)
        buffer.clear(0)
        assert buffer.stats()["stream_lengths"] == [0, 5]
        assert buffer.stats()["disk_bytes"] < 250_000 or not IS_LINUX
        with pytest.raises(errors.MissingRowError):
            buffer.get(old[-1])
        assert buffer.add(step(995, 1000)) == ids_at(buffer, 995) > old[-1]
        assert buffer.read(stream=0)["_first"].tolist() == [True]
        buffer.clear()
    with mmbuf.open(folder, "r+") as buffer:
        assert len(buffer) == 0
        assert buffer.add(step(0, 1000)) == ids_at(buffer, 996)
        assert_genuine(buffer.read(stream=0), 1000)


def test_stats(filled):
    stats = filled.stats()
    assert 0 < stats.pop("disk_bytes") < 200_000
    assert 32_000_000 <= stats.pop("memory_bytes") <= 1 << 30
    assert stats == {
        "transitions": 100,
        "capacity": 100,
        "streams": 1,
        "stream_lengths": [100],
        "added": 150,
        "evicted": 50,
        "transition_bytes": 38,
        "episodes": 10,
        "episode_length": {"min": 10, "mean": 10, "max": 10},
        "episode_return": {"min": 272.5, "mean": 497.5, "max": 722.5},
        "ignored_updates": 0,
    }


def test_resuming_keeps_rows_and_settings(closed, tmp_path):
    moved = closed.rename(tmp_path / "moved 回放")
    for _ in range(3):
        with mmbuf.ReplayBuffer(moved) as buffer:
            assert (len(buffer), buffer.capacity, buffer.streams) == (5000, 5000, 1)
            schema = buffer.schema
    with mmbuf.ReplayBuffer(moved, 5e3, streams=1, schema=schema) as buffer:
        assert buffer.add(step(5000)) == ids_at(buffer, 5000)
        assert_same(plain(buffer.read()), steps(1, 5001))


@pytest.mark.parametrize(
    ("setting", "both"),
    [
        ({"capacity": 7}, "capacity=5000, not 7"),
        ({"streams": 2}, "streams=1, not 2"),
        ({"schema": {"obs": "int8"}}, "float32.*not.*int8"),
    ],
)
def test_a_setting_that_disagrees_names_both_values(closed, setting, both):
    before = snapshot(closed)
    with pytest.raises(errors.ArgumentError, match=f"{both}.*leave"):
        mmbuf.ReplayBuffer(closed, **setting)
    assert snapshot(closed) == before


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"capacity": 0},
        {"capacity": 2.5},
        {"capacity": True},
        {"capacity": 1 << 50},
        {"capacity": 3, "streams": 4},
        {"capacity": 10**6, "streams": 70_000},
        {"capacity": 9, "memory": "31MB"},
        {"capacity": 9, "memory": "lots"},
        {"capacity": 9, "seed": -1},
        {"capacity": 9, "memory": "32MB", "schema": {"obs": (10**8, "uint8")}},
    ],
)
def test_bad_arguments_create_nothing(folder, arguments):
    with pytest.raises(errors.ArgumentError):
        mmbuf.ReplayBuffer(folder, **arguments)
    assert not folder.exists()


def test_a_foreign_folder_is_left_alone(folder):
    folder.mkdir()
    (folder / "state.npy").write_text("mine")
    for attempt in (lambda: mmbuf.ReplayBuffer(folder, 5), lambda: mmbuf.open(folder, "r+")):
        with pytest.raises(errors.FormatError, match=r"mmbuf\.json"):
            attempt()
    assert snapshot(folder) == {folder / "state.npy": b"mine"}
    with pytest.raises(FileExistsError):
        mmbuf.ReplayBuffer(folder / "state.npy", 5)
    with pytest.raises(FileNotFoundError):
        mmbuf.open(folder / "nothing")


def test_a_read_only_handle_changes_nothing(closed):
    before = snapshot(closed)
    with mmbuf.open(closed, seed=3) as buffer:
        assert_genuine(buffer.sample(10))
        for write in (
            lambda: buffer.add(step(0)),
            lambda: buffer.extend(steps(0, 2)),
            buffer.clear,
        ):
            with pytest.raises(errors.ReadOnlyError):
                write()
        buffer.flush()
    assert snapshot(closed) == before


def test_a_closed_buffer_raises(filled):
    ids = filled.sample(1)["_id"]
    filled.close()
    filled.close()
    for name, arguments in {
        "add": [step(0)],
        "add_batch": [steps(0, 1)],
        "extend": [steps(0, 1)],
        "sample": [1],
        "get": [ids],
        "sample_sequences": [1, 2],
        "sample_episodes": [1],
        **{name: [] for name in ("read", "stats", "clear", "flush", "__len__")},
    }.items():
        with pytest.raises(errors.ClosedError):
            getattr(filled, name)(*arguments)


def test_a_forgotten_buffer_closes_itself(folder):
    mmbuf.ReplayBuffer(folder, 5).add(step(0))
    gc.collect()  # Compiling a kernel leaves cycles.
    with mmbuf.ReplayBuffer(folder) as buffer:
        assert buffer.add(step(1)) == ids_at(buffer, 1)


def test_a_buffer_may_be_collected_while_another_opens(folder, monkeypatch):
    cycle, read = [mmbuf.ReplayBuffer(folder, 5)], Manifest.read
    cycle[0].add(step(0))
    cycle.append(cycle)
    with monkeypatch.context() as patch:
        patch.setattr(Manifest, "read", lambda path: (gc.collect(), read(path))[1])
        del cycle
        reader = mmbuf.open(folder)
    for thread in threading.enumerate():
        if "(abandon)" in thread.name:
            thread.join()
    with reader, mmbuf.ReplayBuffer(folder) as buffer:
        assert buffer.add(step(1)) == ids_at(buffer, 1)


def test_every_error_is_also_a_built_in():
    for name in set(errors.__all__) - {"Error"}:
        assert issubclass(getattr(errors, name), mmbuf.Error)
        assert issubclass(
            getattr(errors, name), ValueError | OSError | NotImplementedError | LookupError
        )


def test_importing_brings_no_framework():
    modules = run_python("print(*sys.modules)").split()
    assert "mmbuf" in modules
    assert not {"torch", "gymnasium", "ale_py", "ml_dtypes"} & set(modules)


def test_nothing_is_stored_in_rays_copy_of_the_code(filled, tmp_path, monkeypatch):
    job = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1f"
    job.mkdir(parents=True)
    monkeypatch.chdir(job)
    for store in (
        lambda: mmbuf.ReplayBuffer("replay", 9),
        lambda: mmbuf.checkpoint(filled, "saved"),
        lambda: mmbuf.export_hdf5(filled, "x.h5"),
    ):
        with pytest.raises(errors.ArgumentError, match="Ray's cache"):
            store()
    assert not any(job.iterdir())


def test_an_error_keeps_its_facts_and_can_be_told_with_others(tmp_path):
    with mmbuf.ReplayBuffer(tmp_path / "{x}", 4, streams=2) as buffer:
        buffer.add(x=1, stream=1)
        with mmbuf.open(buffer.path, "r+") as other, pytest.raises(errors.BusyError) as caught:
            other.add(x=2, stream=1)
    told = errors.restated(pickle.loads(pickle.dumps(caught.value)), stream=7)
    assert (type(told), told.facts["stream"]) == (errors.BusyError, 7)
    assert str(told) == str(caught.value).replace("stream 1", "stream 7")
