"""Kills, failed I/O steps and power losses while a buffer is updated, cut, labelled and resized."""

import copy
import itertools
import os
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
import pytest
from helpers import IS_LINUX, PYTHONPATH, faults_in, snapshot
from helpers.changes import EPISODE_ROWS, SETTINGS, tagged, tags_of, values, versions_in
from helpers.disks import SEED, Disk, Failure, skip_syncs, stride, watch

import mmbuf
from mmbuf import errors
from mmbuf.storage.kernels import mutable
from mmbuf.storage.recovery.audit import UNSYNCED

pytestmark = pytest.mark.usefixtures("no_background")


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    """So that a few rows reuse blocks, outgrow the block table, and take several chunks."""
    sizes = {
        "format.planning._WAITING_BYTES": 60_000,
        "format.planning._LEAST_BLOCK_BYTES": 2048,
        "format.planning._BYTE_BLOCK_BYTES": (512, 512, 512),
        "format.planning._UNLIMITED_BYTES": 1 << 20,
        "format.planning._FIRST_RING_ENTRIES": 256,
        "format.ids._DROPS_IN_A_JUMP": 2,
        "files.logs._CHUNK_ROWS": 4,
        "blocks.MANY_STREAMS": 3,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(f"mmbuf.storage.{name}", size)
    skip_syncs(monkeypatch)


@dataclass
class Contents:
    """What the buffer holds between two calls."""

    capacity: int | str = 24
    tags: list = field(default_factory=lambda: [[], []])  # for each stream, by serial number
    oldest: list = field(default_factory=lambda: [0, 0])
    versions: dict = field(default_factory=dict)  # by tag
    labels: dict = field(default_factory=dict)  # by episode

    def evict(self):
        if self.capacity != "unlimited":
            rows = self.capacity // len(self.tags)
            self.oldest = [
                max(o, len(t) - rows) for o, t in zip(self.oldest, self.tags, strict=True)
            ]


@dataclass
class Promise:
    """The contents before and after each call so far. The last call may not have returned."""

    history: list = field(default_factory=lambda: [Contents()])
    returned: int = 0  # These three are places in the history.
    flushed: int = 0
    last_drops: dict = field(default_factory=dict)  # by stream
    ids: set = field(default_factory=set)
    episodes: set = field(default_factory=set)

    def copy(self):
        return Promise(*map(copy.copy, vars(self).values()))

    def check(self, folder, is_power_lost):
        """The folder opens, has what was promised, and goes on."""
        before = snapshot(folder)
        with mmbuf.open(folder) as reader:
            seen = self._checked(reader, is_power_lost)
        assert all(line.endswith(UNSYNCED) for line in faults_in(folder))
        assert snapshot(folder) == before
        with mmbuf.ReplayBuffer(folder) as buffer:
            resumed = self._checked(buffer, is_power_lost)
            buffer.flush()
            assert self._checked(buffer, is_power_lost) == resumed
            assert resumed.keys() == seen.keys()
            self._go_on(buffer, is_power_lost)
        assert faults_in(folder) == []

    def _checked(self, buffer, is_power_lost):
        """The version of each row, by its tag."""
        recent, found = self.history[self.returned :], {}
        settings = [(each.capacity, len(each.tags)) for each in recent]
        assert (buffer.capacity, buffer.streams) in settings
        since = self.flushed if is_power_lost else self.returned
        for stream, (oldest, end) in enumerate(zip(*buffer.bounds(), strict=True)):
            batch = buffer.read(stream=stream)
            tags = batch["action"].tolist()
            found |= dict(zip(tags, versions_in(batch).tolist(), strict=True))
            possible = self.history[max(since, self.last_drops.get(stream, 0)) :]
            possible = [each for each in possible if stream < len(each.tags)]
            assert any(each.tags[stream][oldest:end] == tags for each in possible)
            assert end >= min(len(each.tags[stream]) for each in possible)
            assert possible[0].oldest[stream] <= oldest <= possible[-1].oldest[stream]
        for tag, version in found.items():
            assert version in {each.versions.get(tag, 0) for each in self.history[since:]}, tag
        for episode, label in labels_in(buffer).items():
            assert label in {each.labels.get(episode, "") for each in recent}
        return found

    def _go_on(self, buffer, is_power_lost):
        earlier = labels_in(buffer)
        for stream, end in enumerate(buffer.bounds()[1].tolist()):
            ids = buffer.extend(tagged(tags_of(stream, end, end + 6, 99)), stream=stream)
            assert not self.ids & set(ids.tolist())
            batch = buffer.read(stream=stream)
            buffer.update(batch["_id"], values(batch["action"], 999))
            assert (versions_in(buffer.read(stream=stream)) == 999).all()
        new = {key: label for key, label in labels_in(buffer).items() if key not in earlier}
        assert set(new.values()) == {""}
        assert is_power_lost or not self.episodes & new.keys()
        versions_in(buffer.sample(20))


def labels_in(buffer):
    table = buffer.episodes()
    labels = table["label"].tolist() if "label" in table else itertools.repeat("")
    return dict(zip(table["_episode"].tolist(), labels, strict=False))


class Life:
    def __init__(self, folder):
        self.buffer = mmbuf.ReplayBuffer(folder, 24, streams=2, **SETTINGS)
        self.promise, self.attempt, self.after_call = Promise(), 0, lambda: None

    @contextmanager
    def call(self, flushes=False):
        """Yields the contents to come, which are to be changed before the buffer is."""
        promise = self.promise
        promise.history.append(copy.deepcopy(promise.history[-1]))
        yield promise.history[-1]
        promise.returned = len(promise.history) - 1
        if flushes:
            promise.flushed = promise.returned
        self.after_call()

    def add(self, stream, count):
        with self.call() as contents:
            end = len(contents.tags[stream])
            tags = tags_of(stream, end, end + count, self.attempt)
            contents.tags[stream] += tags.tolist()
            contents.evict()
            self.promise.ids |= set(self.buffer.extend(tagged(tags), stream=stream).tolist())

    def add_batch(self):
        with self.call() as contents:
            for stream, own in enumerate(contents.tags):
                own += tags_of(stream, len(own), len(own) + 1, self.attempt).tolist()
            contents.evict()
            ids = self.buffer.add_batch(tagged([own[-1] for own in contents.tags]))
            self.promise.ids |= set(ids.tolist())

    def update(self, stream, rows=slice(None)):
        batch, version = self.buffer.read(stream=stream), len(self.promise.history)
        with self.call() as contents:
            contents.versions |= dict.fromkeys(batch["action"][rows].tolist(), version)
            self.buffer.update(batch["_id"][rows], values(batch["action"][rows], version))

    def label(self, stream):
        episode = int(self.buffer.episodes(stream)["_episode"][-1])
        self.promise.episodes.add(episode)
        with self.call() as contents:
            contents.labels[episode] = f"call {len(self.promise.history)}"
            self.buffer.set_attributes({"label": contents.labels[episode]}, episode=episode)

    def drop(self, stream, count):
        self.attempt += 1
        with self.call() as contents:
            del contents.tags[stream][-count:]
            self.buffer.clear(stream, since=len(contents.tags[stream]))
            self.promise.last_drops[stream] = len(self.promise.history) - 1

    def resize(self, capacity, streams):
        with self.call(flushes=True) as contents:
            added = streams - len(contents.tags)
            contents.capacity = capacity
            contents.tags += [[] for _ in range(added)]
            contents.oldest += [0] * added
            contents.evict()
            self.buffer.resize(capacity=capacity, streams=streams)

    def flush(self):
        with self.call(flushes=True):
            self.buffer.flush()

    def close(self):
        with self.call(flushes=True):
            self.buffer.close()

    def updating(self):
        self.add(0, 9)
        self.add(1, 5)
        self.update(0)
        self.flush()
        for rows in (slice(6), slice(3, None), slice(None, None, 2)):
            self.update(0, rows)
        self.flush()
        for _ in range(2):
            self.add(0, 7)
            self.update(0)
            self.update(1)
        self.close()

    def dropping(self):
        self.add(0, 16)
        self.add(1, 7)
        self.label(1)
        for count in (3, EPISODE_ROWS + 2, 1):
            self.label(0)
            self.update(0)
            self.drop(0, count)
            self.add(0, 4)
        self.add(1, 20)
        self.label(1)
        self.close()

    def resizing(self):
        self.add(0, 17)
        self.label(0)
        self.update(0)
        self.resize(45, 3)
        self.add(2, 30)
        self.update(2)
        self.resize("unlimited", 3)
        self.add(0, 40)
        self.update(0)
        self.resize(21, 3)
        self.add(1, 9)
        self.close()

    def stepping(self):
        self.resize(18, 3)
        for number in range(20):
            self.add_batch()
            if number % 7 == 6:
                self.flush()
                self.update(1)
        self.close()


STORIES = ["updating", "dropping", "resizing", "stepping"]


@pytest.mark.skipif(not IS_LINUX, reason="the model of the disk keeps folders open")
@pytest.mark.parametrize("story", STORIES)
@pytest.mark.slow
@pytest.mark.parametrize("is_power_lost", [False, True], ids=["kill", "power"])
def test_a_crash_after_each_step(tmp_path, monkeypatch, is_power_lost, story):
    life, wrecks, random = Life(tmp_path / "replay"), [], np.random.default_rng(SEED)
    with monkeypatch.context() as patch, closing(Disk(life.buffer.path)) as disk:

        def after(step="call", arguments=()):
            disk.after(step, arguments)
            if random.integers(stride(90)) < (4 if step == "call" else 1):
                wrecks.append((tmp_path / str(len(wrecks)), life.promise.copy()))
                disk.wreck(wrecks[-1][0], random, is_power_lost)

        watch(patch, lambda _: disk.look(), after)
        life.after_call = after
        getattr(life, story)()
    assert wrecks
    for folder, promise in wrecks:
        promise.check(folder, is_power_lost)
        shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.parametrize("story", STORIES)
def test_each_step_fails_in_turn(folder, monkeypatch, story):
    for number in itertools.count(SEED, stride(151)):
        life, failure = Life(folder), Failure(number)
        with monkeypatch.context() as patch, suppress(errors.DiskError):
            watch(patch, failure)
            getattr(life, story)()
        with suppress(errors.DiskError):
            life.buffer.close()
        life.promise.check(folder, is_power_lost=False)
        shutil.rmtree(folder)
        if not failure.has_happened:
            break
    assert number > 50


@pytest.mark.slow
@pytest.mark.parametrize("capacity", ["180", "unlimited"])
def test_kills_beside_readers(folder, capacity):
    command = [sys.executable, "-m", "helpers.kills_in_changes", folder, capacity, "10"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": PYTHONPATH}
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.long
@pytest.mark.parametrize("is_alone", [True, False])
def test_a_kill_in_the_midst_of_writing_a_value(folder, tmp_path, monkeypatch, is_alone):
    """It is a second update since the last flush, so it overwrites the first in place."""
    tags = tags_of(0, 0, 3)

    def torn(view, journal, ids, records):
        halves = records.copy()
        halves[:, 4096:] = 0
        monkeypatch.setattr(mutable, "apply", apply)
        apply(view, journal, ids, halves)
        shutil.copytree(folder, tmp_path / "killed")
        raise KeyboardInterrupt

    with mmbuf.ReplayBuffer(folder, 9, **SETTINGS) as buffer:
        ids, apply = buffer.extend(tagged(tags)), mutable.apply
        buffer.update(ids, values(tags, 1))
        monkeypatch.setattr(mutable, "apply", torn)
        with pytest.raises(KeyboardInterrupt):
            buffer.update(ids[:2], values(tags[:2], 2))
        left = tmp_path / "killed" if is_alone else folder
        with mmbuf.open(left) as reader:
            assert versions_in(reader.read()).tolist() == [2, 2, 1]
            with mmbuf.ReplayBuffer(left) as other:
                other.update(ids[1:], values(tags[1:], 3))
            assert versions_in(reader.read()).tolist() == [2, 3, 3]
    assert faults_in(left) == []


@pytest.mark.parametrize("lost", ["values5", "values6", "versions", "bytes"])
def test_a_power_loss_takes_the_newest_blocks_of_one_log(folder, tmp_path, lost):
    with mmbuf.ReplayBuffer(folder, 200, **SETTINGS) as buffer:
        buffer.extend(tagged(range(3)))
        buffer.flush()
        durable = (folder / (name := f"segments/{lost}-0000.npy")).read_bytes()
        buffer.extend(tagged(range(3, 90)))
        wreck = shutil.copytree(folder, tmp_path / "wreck")
    (wreck / name).write_bytes(durable)
    with mmbuf.ReplayBuffer(wreck) as buffer:
        assert len(buffer) >= 3
        buffer.update((batch := buffer.read())["_id"], values(batch["action"], 1))
        assert versions_in(buffer.read()).all()
    assert faults_in(wreck) == []
