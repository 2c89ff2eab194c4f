"""`ShardedBuffer` on a real cluster of three nodes, each with a home folder as its own disk."""

import inspect
import itertools
import os
import re
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest
import ray
from helpers import (
    ROOT,
    assert_frequencies,
    assert_same,
    faults_in,
    marked,
    plain,
    row,
    start_python,
    steps,
    video,
)
from ray.cluster_utils import Cluster

import mmbuf
from mmbuf import errors
from mmbuf.adapters.ray import ShardedBuffer, ShardLostError
from mmbuf.adapters.ray._receipts import Receipts
from mmbuf.storage.manifest import VERSION

PAGE = (ROOT / "docs/adapters/ray.md").read_text("utf-8")
# Streams 0 and 3 are on the first shard, 1 and 4 on the second, and the third has 9 rows.
RANGES = [(0, 60), (106, 125), (200, 209), (300, 330), (400, 400)]
HELD = [number for each in RANGES for number in range(*each)]


class Site:
    def __init__(self, folder):
        self.homes, self.nodes = [folder / f"home-{number}" for number in range(3)], {}

    def start(self, *numbers):
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            pytest.fail("Ray would contact other hosts; run this under `unshare --net`")
        if not self.nodes:
            self._cluster = Cluster(enable_token_auth=False)  # Its nodes share no home.
        for number in numbers:
            self.homes[number].mkdir(exist_ok=True)
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("HOME", str(self.homes[number]))
                self.nodes[number] = self._cluster.add_node(
                    include_dashboard=False,
                    object_store_memory=100_000_000,
                    resources={"disk": 1} if number else {},
                )
        if not ray.is_initialized():
            ray.init(self._cluster.address, log_to_driver=False)

    def remove(self, number, gracefully=False):
        self._cluster.remove_node(self.nodes.pop(number), allow_graceful=gracefully)

    def stop(self):
        for number in sorted(self.nodes)[1:]:
            self.remove(number)
        ray.shutdown()
        self._cluster.shutdown()
        self.nodes = {}

    def gather(self, name, target):
        for home in self.homes:
            shutil.copytree(home / name, target, dirs_exist_ok=True)
        return target


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    site.start(0, 1, 2)
    yield site
    site.stop()


@pytest.fixture(scope="module")
def opened(site):
    """Starting actors is slow, so most tests share two buffers."""
    return {
        alpha: ShardedBuffer(f"~/replay-{alpha}", 500_000, shards=3, streams=5, alpha=alpha, seed=0)
        for alpha in (None, 0.5)
    }


def fill(buffer):
    """Transition k has the priority k % 4, but one on the last shard has by far the least."""
    buffer.clear()
    for stream, (start, stop) in enumerate(RANGES):
        marks = {"_priority": priorities(np.arange(start, stop))} if buffer.alpha else {}
        buffer.extend(steps(start, stop), stream=stream, **marks)
    return buffer


def priorities(numbers):
    return np.where(numbers == 204, 1 / 64, numbers % 4)


def masses(buffer, numbers):
    return {k: priorities(k) ** 0.5 if buffer.alpha else 1 for k in numbers}


@pytest.fixture(params=[None, 0.5], ids=["uniform", "prioritized"])
def buffer(request, opened):
    return fill(opened[request.param])


@pytest.fixture
def uniform(opened):
    return fill(opened[None])


@pytest.fixture
def prioritized(opened):
    return fill(opened[0.5])


def pid_of(buffer, shard):
    return buffer.stats()["shards"][shard]["pid"]


def contents(buffer):
    return {stream: buffer.read(stream=stream) for stream in range(buffer.streams)}


def test_the_first_row_fixes_one_schema_on_nodes_of_their_own(site, opened):
    buffer = opened[None]
    assert len({shard["node"] for shard in buffer.stats()["shards"]}) == 3
    assert [len(list(home.glob("replay-None/shard-*"))) for home in site.homes] == [1, 1, 1]
    buffer.clear()
    with pytest.raises(errors.NotEnoughDataError, match="holds no transitions"):
        buffer.sample(1)
    other = buffer.options()
    buffer.add(row(steps(0, 1), 0), stream=1)
    other.add(row(steps(0, 1), 0) | {"obs": [0, 0, 0], "action": np.int8(0)}, stream=2)
    assert_same(plain(buffer.read(stream=2)), steps(0, 1))
    assert buffer.schema["obs"] == ((3,), np.float32)


def test_transitions_are_drawn_across_unequal_shards(buffer):
    batch = buffer.sample(30_000, beta=0.7)
    assert_frequencies(batch["action"].tolist(), masses(buffer, HELD))
    assert_frequencies(batch["action"][:3000].tolist(), masses(buffer, HELD))
    assert_same(plain(batch), row(steps(0, 400), batch["action"]))
    assert all(array.flags.writeable and array.flags.c_contiguous for array in batch.values())
    alone = buffer.sample(3000, beta=0.7, stream=3)
    assert_frequencies(alone["action"].tolist(), masses(buffer, range(300, 330)))
    assert alone["obs"].flags.writeable
    for each in (batch, alone) if buffer.alpha else ():
        assert np.allclose(each["_weight"], (64 * priorities(each["action"])) ** (-0.5 * 0.7))
    assert buffer.sample(0)["obs"].shape == (0, 3)


@pytest.mark.parametrize("prefetch", [0, 2, 8])
def test_batches_follow_the_schedule(prioritized, prefetch):
    drawn, batches = [], prioritized.batches(500, prefetch=prefetch, beta=lambda k: k / 10)
    for number, batch in enumerate(itertools.islice(batches, 7)):
        assert batch["obs"].shape == (500, 3)
        assert np.allclose(batch["_weight"], (64 * priorities(batch["action"])) ** (-number / 20))
        drawn += batch["action"].tolist()
        batch["action"][:] = -1
    assert_frequencies(drawn, masses(prioritized, HELD))


def test_without_replacement(buffer):
    drawable = [k for k, mass in masses(buffer, HELD).items() if mass]
    assert sorted(buffer.sample(len(drawable), replace=False)["action"]) == drawable
    with pytest.raises(errors.NotEnoughDataError, match=f"holds {len(drawable)} transitions"):
        buffer.sample(len(drawable) + 1, replace=False)
    batches = itertools.islice(buffer.batches(30, replace=False, fields=["action"]), 80)
    drawn = np.array([batch["action"] for batch in batches])
    assert all(len(set(each)) == 30 for each in drawn)
    shares = dict.fromkeys(range(4), 0)
    for k, mass in masses(buffer, HELD).items():
        shares[k // 100] += mass
    assert_frequencies((drawn[:, 0] // 100).tolist(), shares)


def test_sequences_and_episodes(buffer):
    starts = [k for k in HELD if k + 6 in HELD and k % 10 < 4]
    batch = buffer.sample_sequences(10_000, 7, n_step=2, gamma=0.5)
    assert_frequencies(batch["action"][:, 0].tolist(), masses(buffer, starts))
    assert (np.diff(batch["action"]) == 1).all()
    assert (batch["_discount"][:, 0] == 0.25).all()
    padded = buffer.sample_sequences(10_000, 7, pad=True)
    assert_frequencies(padded["action"][:, 0].tolist(), masses(buffer, HELD))
    assert ((padded["_id"] == -1) == ~padded["_mask"]).all()

    batch = buffer.sample_episodes(3000)
    firsts = [*range(0, 60, 10), 106, 110, 300, 310, 320]
    assert_frequencies(batch["action"][:, 0].tolist(), dict.fromkeys(firsts, 1))
    buffer.clear(1)
    buffer.extend(steps(106, 110), stream=1)  # All of this shard's episodes are now short.
    batch = buffer.sample_episodes(10, replace=False)
    short = row(batch, batch["action"][:, 0].tolist().index(106))
    assert short["action"].tolist() == [106, 107, 108, 109] + [0] * 6
    assert (short["_id"] == -1).tolist() == (~short["_mask"]).tolist() == [False] * 4 + [True] * 6


def test_epochs_and_tensors(uniform):
    batches = [batch["action"].tolist() for batch in uniform.batches(50, epochs=2)]
    assert [len(batch) for batch in batches] == [50, 50, 18] * 2
    passes = [list(itertools.chain(*batches[at : at + 3])) for at in (0, 3)]
    assert sorted(passes[0]) == sorted(passes[1]) == HELD != passes[0] != passes[1]
    windows = np.concatenate([b["action"][:, 0] for b in uniform.batches(4, length=10, epochs=1)])
    assert sorted(windows) == [*range(0, 60, 10), 110, 300, 310, 320]
    assert next(uniform.batches(8, device="cpu"))["obs"].device.type == "cpu"


def test_ids_route(prioritized):
    buffer = prioritized
    ids = buffer.add_batch(steps(500, 504), streams=[4, 2, 0, 3])
    assert buffer.get(ids.reshape(2, 2))["action"].tolist() == [[500, 501], [502, 503]]
    assert (buffer.take(buffer.bounds()[1][[4, 2]] - 1, stream=[4, 2])["_id"] == ids[:2]).all()
    buffer.update_priorities(np.concatenate([each["_id"] for each in contents(buffer).values()]), 0)
    buffer.update_priorities([*ids, -1], [1, 4, 9, 0, 7])
    assert_frequencies(buffer.sample(3000)["action"].tolist(), {500: 1, 501: 2, 502: 3})
    buffer.sample(1)
    assert buffer.get(buffer.add(row(steps(0, 1), 0), stream=1))["_priority"] == 9

    serials, streams = buffer.locate(ids)
    assert streams.tolist() == [4, 2, 0, 3]
    buffer.clear(3, before=serials[3] - 1)
    assert buffer.read(stream=3)["action"].tolist() == [329, 503]

    with pytest.raises(errors.MissingRowError, match=f"id {ids[0] + 1} was never stored"):
        buffer.get(ids[0] + 1)
    with pytest.raises(errors.MissingRowError, match="never stored"):
        buffer.update_priorities([1 << 60], 1)


def test_bad_input_changes_no_shard(prioritized):
    buffer, before = prioritized, contents(prioritized)
    for fault in ({"action": [0, 1, 2, 3, 0.5]}, {"obs": np.zeros((4, 3))}, {"other": range(5)}):
        with pytest.raises(errors.SchemaError):
            buffer.add_batch(steps(0, 5) | fault)
    with pytest.raises(errors.ArgumentError, match="priority must be"):
        buffer.add_batch(steps(0, 5), _priority=[1, 1, 1, 1, -1])
    with pytest.raises(errors.ArgumentError, match="priority must be"):
        buffer.update_priorities([before[0]["_id"][0], before[1]["_id"][0]], [5, np.nan])
    with pytest.raises(errors.SchemaError, match="unknown field 'other'"):
        buffer.sample(4, fields=["other"])
    assert_same(contents(buffer), before)


def test_bad_settings(opened, tmp_path):
    (tmp_path / "notes.txt").touch()
    for path, settings, error, message in [
        ("~/replay-None", {"shards": 2}, errors.ArgumentError, "has shards=3, not 2"),
        ("~/new", {}, errors.ArgumentError, "give a capacity and shards"),
        ("~/new", {"capacity": 9, "shards": 3, "streams": 2}, errors.ArgumentError, "each shard"),
        ("~/new", {"capacity": 9, "shards": 1, "resource": "x"}, errors.ArgumentError, "resource"),
        ("~/new", {"on_lost": "ignore"}, errors.ArgumentError, "on_lost"),
        (tmp_path, {"capacity": 9, "shards": 1}, errors.FormatError, "other files"),
    ]:
        with pytest.raises(error, match=message):
            ShardedBuffer(path, **settings)


def test_odd_fields_and_packing_come_back_as_from_one_buffer(site, tmp_path):
    rows = video(6, (4, 20, 20)) | {
        "more": {"pair": (np.arange(6, dtype=">i4"), np.array(list("abcdef"))), 3: np.ones((6, 0))},
        "record": np.ones(6, [("a", "u1"), ("b", "<f8")]),
        "narrow": np.linspace(0, 1, 6),
    }
    options = {"frame_stack": 4, "compress": "lz4", "store_as": {"narrow": ("uint8", 0, 1)}}
    with (
        ShardedBuffer("~/odd", 60, shards=2, streams=6, **options) as buffer,
        mmbuf.ReplayBuffer(tmp_path / "local", 60, streams=6, **options) as local,
    ):
        with pytest.raises(errors.SchemaError, match="narrow"):
            buffer.add_batch(rows | {"narrow": np.float32([0, 0, 0, 0, 0, 2])})
        assert (len(buffer), buffer.schema) == (0, None)
        with pytest.raises(errors.BusyError, match="another ShardedBuffer"):
            ShardedBuffer("~/odd")
        ids = buffer.add_batch(rows)
        assert (ids == local.add_batch(rows)).all()
        assert_same(buffer.get(ids), local.get(ids))
        batch = buffer.sample(20)
        assert_same(plain(batch), plain(local.get(batch["_id"])))


def test_stats_are_those_of_one_buffer(uniform, tmp_path):
    with mmbuf.ReplayBuffer(tmp_path / "local", 500_000, streams=5) as local:
        expected, found = fill(local).stats(), uniform.stats()
    assert found.keys() == {*expected, "shards"}
    assert found["added"] - found["evicted"] == len(uniform) == len(HELD)
    for name in expected.keys() - {"added", "evicted", "disk_bytes", "memory_bytes"}:
        assert found[name] == pytest.approx(expected[name]), name


def test_a_shard_is_killed_among_writers(uniform):
    buffer, size = uniform, 40_000
    buffer.clear()

    @ray.remote
    class Writer:
        def write(self, buffer, streams, until):
            ids = []
            while len(ids) < until:
                actions = np.full(len(streams), len(ids))
                rows = {name: array[:1].repeat(len(streams), 0) for name, array in first.items()}
                ids.append(buffer.add_batch(rows | {"action": actions}, streams=streams))
            return np.array(ids)

    first, shard = steps(0, 1), buffer.stats()["shards"][0]
    writers = [Writer.remote() for _ in range(2)]
    ray.get([writer.write.remote(buffer, [3], 0) for writer in writers])
    with mmbuf.open(shard["path"]) as view, ThreadPoolExecutor(1) as thread:
        process, is_cut = psutil.Process(shard["pid"]), False
        others = [
            w.write.remote(buffer, s, 300) for w, s in zip(writers, ([3, 1], [2]), strict=True)
        ]
        while not is_cut:  # Stop it in the middle of the call, to be sure that it dies there.
            buffer.clear(0)
            start = view.bounds()[1][0]
            long = thread.submit(buffer.extend, steps(0, size))
            while view.bounds()[1][0] == start and not long.done():
                pass
            process.suspend()
            while process.status() != psutil.STATUS_STOPPED:
                pass
            is_cut = start < view.bounds()[1][0] < start + size
            process.kill() if is_cut else process.resume()
            ids = long.result()
    assert pid_of(buffer, 0) != shard["pid"]
    assert_same(plain(buffer.read(stream=0), ["_id"]), steps(0, size) | {"_id": ids})
    for stream, given in zip([3, 1, 2], np.hstack(ray.get(others)).T, strict=True):
        rows = buffer.read(stream=stream)
        assert (rows["action"].tolist(), rows["_id"].tolist()) == (list(range(300)), given.tolist())


@pytest.mark.parametrize("stored", [1, 3])
def test_a_write_is_completed_once_wherever_it_was_cut(tmp_path, stored):
    """The instants that a timed kill is unlikely to hit, with another writer in between."""
    code = """
        import os, signal
        from pathlib import Path
        from mmbuf.adapters.ray._receipts import Receipts
        folder, stored = Path(sys.argv[1]), int(sys.argv[2])
        buffer = mmbuf.ReplayBuffer(folder, 3, streams=3, schema={"x": int})

        def store(start):
            buffer.add_batch(x=np.arange(stored), streams=np.arange(stored))
            os.kill(os.getpid(), signal.SIGKILL)

        Receipts(folder, "session").write(buffer, "cut", 0, np.arange(3), store)
    """
    with start_python(code, tmp_path, stored) as process:
        assert process.wait() == -signal.SIGKILL
    with mmbuf.ReplayBuffer(tmp_path) as buffer, closing(Receipts(tmp_path, "session")) as receipts:

        def write(writer, streams):
            def store(start):
                return buffer.add_batch(x=streams[start:], streams=streams[start:])

            return receipts.write(buffer, writer, 0, streams, store).tolist()

        kept = buffer.take([0] * stored, stream=np.arange(stored))["_id"].tolist()
        write("other", np.array([0, 2]))
        ids = write("cut", np.arange(3))
        assert write("cut", np.arange(3)) == ids
        assert (ids[:stored], buffer.bounds()[1].tolist()) == (kept, [2, 1, 2])
        assert buffer.get(ids[stored:])["x"].tolist() == [0, 1, 2][stored:]


def test_a_silent_shard_times_out_and_nothing_piles_up(uniform):
    process, step = psutil.Process(pid_of(uniform, 1)), row(steps(125, 126), 0)
    process.suspend()
    try:
        with pytest.raises(ShardLostError, match=r"shard 1 .* did not answer within 0\.2 s"):
            uniform.options(timeout=0.2).add(step, stream=1)
        for _ in range(10):
            with pytest.raises(ShardLostError, match="earlier call"):
                uniform.options(timeout=0.01).add(step, stream=1)
        drawn = uniform.options(on_lost="skip").sample(5000)["action"].tolist()
        assert_frequencies(drawn, {k: k // 100 != 1 for k in HELD})
    finally:
        process.resume()
    assert uniform.read(stream=1)["action"].tolist() == list(range(106, 126))
    assert len(uniform.options(on_lost="skip")) == len(HELD) + 1


def test_the_parts_are_one_archive(site, prioritized, tmp_path):
    buffer = prioritized
    buffer.checkpoint("~/saved")
    earlier = {path.stat().st_ino for home in site.homes for path in home.glob("saved/*/rows*")}
    first = shutil.copytree(site.homes[0] / "saved", tmp_path / "first")
    buffer.extend(steps(400, 420), stream=4)
    buffer.checkpoint("~/saved", info={"step": np.int64(2)})
    assert earlier < {p.stat().st_ino for home in site.homes for p in home.glob("saved/*/rows*")}
    buffer.export_hdf5(tmp_path / "shared", layout="compact", part_size="1MB")
    buffer.export_hdf5(tmp_path / "shared")
    with pytest.raises(errors.ExistsError, match="neither a sharded export"):
        buffer.export_hdf5("~/saved")
    with pytest.raises(errors.ArgumentError, match="layout"):
        buffer.export_hdf5(tmp_path / "shared", layout="other")

    expected = contents(buffer)
    for folder in (site.gather("saved", tmp_path / "gathered"), tmp_path / "shared"):
        assert (len(list(folder.iterdir())), faults_in(folder)) == (4, [])
        with mmbuf.import_archive(folder, f"{folder}-copy") as copy:
            assert (copy.capacity, copy.alpha) == (500_000, 0.5)
            for stream, rows in expected.items():
                assert_same(marked(copy.read(stream=stream)), marked(rows))
    with pytest.raises(errors.FormatError, match="lacks shard-"):
        mmbuf.import_archive(site.homes[0] / "saved", tmp_path / "partial")

    # One node has yet to learn of the second save, as when that is cut short.
    aside = shutil.move(site.homes[0] / "saved", tmp_path / "aside")
    shutil.copytree(first, site.homes[0] / "saved")
    with pytest.raises(errors.FormatError, match="different archives"):
        ShardedBuffer.restore("~/saved", "~/restored")
    shutil.move(next(aside.glob("shard-*")), site.homes[0] / "saved")
    with ShardedBuffer.restore("~/saved", "~/restored") as restored:
        assert_same(contents(restored), expected)
        assert_same(restored.sample(64), buffer.sample(64))
        other = restored.options()
    for handle in (restored, other):
        with pytest.raises(errors.ClosedError):
            len(handle)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_the_folder_of_each_version_resumes(site, tmp_path, version):
    """It has `steps(100 * stream, 100 * stream + 7)` in each stream, and never changes."""
    path = shutil.copytree(ROOT / f"tests/adapters/stored/version-{version}/ray", tmp_path / "old")
    with ShardedBuffer(path) as buffer:
        assert (buffer.capacity, buffer.shards, buffer.streams) == (15, 2, 3)
        for stream, start in enumerate((0, 100, 200)):
            buffer.extend(steps(start + 7, start + 8), stream=stream)
            assert_same(plain(buffer.read(stream=stream)), steps(start + 3, start + 8))


def test_the_docs(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)), {})
    assert (tmp_path / "whole").is_dir()
    for name in ("options", "export_hdf5", "checkpoint", "restore", ""):
        parameters = inspect.signature(getattr(ShardedBuffer, name, ShardedBuffer)).parameters
        bare = [p.replace(annotation=p.empty) for p in parameters.values() if p.name != "self"]
        assert f"{name}{inspect.Signature(bare)}`".replace("'", '"') in PAGE
    for name, call in inspect.getmembers(ShardedBuffer, inspect.isfunction):
        if name[0] != "_" and hasattr(mmbuf.ReplayBuffer, name):
            own, local = (
                [(each.name, each.default) for each in inspect.signature(f).parameters.values()]
                for f in (call, getattr(mmbuf.ReplayBuffer, name))
            )
            assert own == local
            assert f"`{name}`" in PAGE


def test_a_cluster_is_stopped_and_resumed_and_loses_a_node(site):
    """It comes last, since it ends the other tests' buffers."""
    settings = {"capacity": 1000, "shards": 2, "streams": 5, "alpha": 0.5, "resource": "disk"}
    buffer = fill(ShardedBuffer("~/resumed", **settings))
    expected, before = contents(buffer), buffer.stats()["shards"]
    site.stop()
    with pytest.raises(errors.ClosedError):
        len(buffer)

    site.start(0)  # which has no shard
    with pytest.raises(ShardLostError, match="no live node has shard-00000, shard-00001"):
        ShardedBuffer("~/resumed", **settings, timeout=0.5)
    assert not list(site.homes[0].glob("resumed/shard-*"))
    site.start(2, 1)
    copy = shutil.copytree(before[0]["path"], site.homes[0] / "resumed/shard-00000")
    with pytest.raises(errors.FormatError, match="different copies of shard-00000"):
        ShardedBuffer("~/resumed")
    shutil.rmtree(copy)

    buffer = ShardedBuffer("~/resumed")
    for old, new in zip(before, buffer.stats()["shards"], strict=True):
        assert (old["path"], old["node"] != new["node"]) == (new["path"], True)
    assert_same(contents(buffer), expected)

    process = psutil.Process(pid_of(buffer, 1))
    # Ray then knows at once, so that no timeout has to pass.
    site.remove(1 if "home-1" in before[1]["path"] else 2, gracefully=True)
    with suppress(psutil.NoSuchProcess):
        process.kill()  # It would outlive its node by a moment.
    with pytest.raises(ShardLostError, match=r'shard 1 .* node is gone.*on_lost="skip"'):
        buffer.sample(8)
    rest, kept = buffer.options(on_lost="skip"), [k for k in HELD if k // 100 % 2 == 0]
    assert_frequencies(rest.sample(5000)["action"].tolist(), masses(buffer, kept))
    assert (len(rest), rest.stats()["shards"][1]) == (len(kept), None)
    with pytest.raises(ShardLostError):
        rest.add(row(steps(0, 1), 0), stream=1)

    pid = pid_of(rest, 0)
    shutil.rmtree(before[0]["path"])
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(ShardLostError, match="shard 0 is no longer in"):
        buffer.read(stream=0)
    assert not os.path.exists(before[0]["path"])
