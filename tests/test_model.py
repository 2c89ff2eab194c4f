"""Random sequences of operations, against a buffer made of lists."""

import itertools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, faults_in, ids_at, marked, plain, row
from helpers.reference import Reference
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import mmbuf
from mmbuf import errors
from mmbuf.fields import trees

# One frame log with many rows in a block; several logs with a row in each; no pair at all.
SCHEMAS = [
    {"obs": ((3,), "f4"), "next_obs": ((3,), "f4")},
    {
        **{key: {"eye": ((70_000,), "u1"), "arm": (((2,), "f8"),)} for key in ("obs", "next_obs")},
        **dict.fromkeys(("state", "next_state"), ((900,), "i2")),
        "plan": ((600,), "u1"),
    },
    {"obs": ((2000,), "f4")},
]
VARIABLE = {"words": str, "next_words": str, "tokens": ((None, 2), "i2"), "cam": ((4, 5, 3), "u1")}
MUTABLE = {"latent": ((700,), "f4"), "count": "i1"}
STREAMS, ROWS = st.integers(0, 2), st.sampled_from([1, 4, 30, "unlimited"])


class Model(RuleBasedStateMachine):
    @initialize(
        schema=st.sampled_from(SCHEMAS),
        streams=st.integers(1, 3),
        rows=ROWS,
        varies=st.booleans(),
        changes=st.booleans(),
        memory=st.sampled_from(["35MB", None]),
        alpha=st.sampled_from([None, 0.5]),
        axis=st.sampled_from([None, 0, 1]),
        code=st.sampled_from([None, "float16", ("uint8", 0, 255), ("uint16", 0, 65535)]),
        compress=st.sampled_from([None, "lz4", "zstd"]),
        seed=st.integers(0, 1000),
    )
    def create(
        self, schema, streams, rows, varies, changes, memory, alpha, axis, code, compress, seed
    ):
        view = ((6, 150), "f4")  # stacked, narrowed and compressed, or not
        schema = schema | {"view": view} | ({"next_view": view} if "state" not in schema else {})
        self.axis, self.mutable = axis or 0, list(MUTABLE) * changes
        self.fixed = [*schema, *self.mutable, "reward", "terminated", "truncated"]
        schema |= MUTABLE if changes else {}
        if varies:
            compress = {"cam": "png"} | dict.fromkeys(
                schema.keys() - MUTABLE if compress else (), compress
            )
            schema |= VARIABLE
        self.home, self.memory, self.rows = Path(tempfile.mkdtemp()), memory, rows
        self.random = np.random.default_rng(seed)
        self.buffer = mmbuf.ReplayBuffer(
            self.home / "0",
            capacity_for(streams, rows),
            streams=streams,
            schema={**schema, "reward": "f4", "terminated": bool, "truncated": bool},
            memory=memory,
            seed=seed,
            alpha=alpha,
            frame_stack=None if axis is None else {"view": (3, axis)},
            store_as=code and {"view": code},
            compress=compress,
            mutable=self.mutable or None,
        )
        self.held = [[] for _ in range(streams)]  # of (id, transition)
        self.issued, self.interrupted = set(), set()
        self.episodes = {}  # by number: the dict of attributes that all its transitions share

    def teardown(self):
        if hasattr(self, "buffer"):
            self.buffer.close()
            shutil.rmtree(self.home)

    def invent(self, stream, previous):
        """A transition to add, and the same with the marks that it should come back with."""
        chance = self.random.random
        added = trees.transform(self.buffer.schema, lambda _, field: self.value(field))
        added |= {name: np.array(chance() < 0.1) for name in ("terminated", "truncated")}
        first = previous is None or any(
            [previous["terminated"], previous["truncated"], not previous["_has_next"]]
        )
        for name in ("obs", "state", "words"):
            if previous and f"next_{name}" in added:
                if chance() < 0.8:
                    added[name] = previous[f"next_{name}"]
                elif name == "obs":
                    first = True
        frames = self.frames(3)
        if previous and chance() < 0.8:
            frames = np.split(previous.get("next_view", previous["view"]), 3, self.axis)
            frames = frames if "next_view" in added else frames[1:] + self.frames(1)
        added["view"] = np.concatenate(frames, self.axis)
        if "next_view" in added:
            frames = frames[1:] + self.frames(1) if chance() < 0.9 else self.frames(3)
            added["next_view"] = np.concatenate(frames, self.axis)
        asked = previous is None or chance() < 0.05
        first |= asked or (stream in self.interrupted and "next_obs" not in added)
        self.interrupted.discard(stream)
        added |= {"_first": np.array(asked), "_has_next": np.array(chance() < 0.9)}
        added["reward"] = np.array(self.random.integers(-9, 9), np.float32)
        if self.buffer.alpha:
            added["_priority"] = np.array(self.random.integers(4), np.float32)
        attributes = {} if first else previous["_attributes"]
        return added, {**added, "_first": np.array(first), "_attributes": attributes}

    def value(self, field):
        length = int(self.random.choice([0, 1, 9, 3000]))
        if field.is_text:
            return np.array(f"é{self.random.random()}" * length)
        shape = [length if size is None else size for size in field.shape]
        size = int(np.prod(shape)) * field.dtype.itemsize
        return np.frombuffer(self.random.bytes(size), field.dtype).reshape(shape)

    def label(self, expected, chance=0.3):
        """Perhaps some attributes, which the model's episode of this transition gets at once."""
        if self.random.random() > chance:
            return None
        attributes = {str(self.random.choice(["task", "site"])): str(self.random.random())}
        expected["_attributes"] |= attributes
        return attributes

    def frames(self, count):
        """Whole numbers that each code keeps exactly: noise, or nearly all zeros."""
        shape, share = (count, *[(2, 150), (6, 50)][self.axis]), self.random.choice([0.02, 1])
        values = self.random.integers(256, size=shape) * (self.random.random(shape) < share)
        return list(values.astype(np.float32))

    def newest(self, stream):
        return self.held[stream][-1][1] if self.held[stream] else None

    def record(self, stream, row_id, expected):
        assert row_id not in self.issued
        self.issued.add(row_id)
        self.held[stream].append((row_id, expected))
        self.evict()

    def evict(self):
        if self.rows != "unlimited":
            self.held = [rows[-self.rows :] for rows in self.held]

    @rule(stream=STREAMS)
    def add(self, stream):
        stream %= len(self.held)
        added, expected = self.invent(stream, self.newest(stream))
        row_id = self.buffer.add(added, stream=stream, _attributes=self.label(expected))
        self.record(stream, row_id, expected)

    @rule(stream=STREAMS, count=st.integers(1, 45))
    def extend(self, stream, count):
        stream %= len(self.held)
        pairs = [self.invent(stream, self.newest(stream))]
        while len(pairs) < count:
            pairs.append(self.invent(stream, pairs[-1][1]))
        rows, label = stack([added for added, _ in pairs]), self.label(pairs[-1][1])
        ids = self.buffer.extend(rows, stream=stream, _attributes=label)
        for row_id, (_, expected) in zip(ids, pairs, strict=True):
            self.record(stream, row_id, expected)

    @rule(streams=st.lists(STREAMS, min_size=1))
    def add_batch(self, streams):
        streams = list(dict.fromkeys(stream % len(self.held) for stream in streams))
        pairs = [self.invent(stream, self.newest(stream)) for stream in streams]
        rows, labels = stack([added for added, _ in pairs]), [self.label(each) for _, each in pairs]
        ids = self.buffer.add_batch(rows, streams=streams, _attributes=labels)
        for stream, row_id, (_, expected) in zip(streams, ids, pairs, strict=True):
            self.record(stream, row_id, expected)

    @rule(stream=STREAMS)
    def clear(self, stream):
        self.buffer.clear(stream % len(self.held))
        self.held[stream % len(self.held)] = []

    @rule(stream=STREAMS, kept=st.integers(0, 35))
    def clear_before(self, stream, kept):
        stream %= len(self.held)
        self.buffer.clear(stream, before=max(0, self.buffer.bounds()[1][stream] - kept))
        self.held[stream] = self.held[stream][-kept:] if kept else []

    @rule(stream=STREAMS, count=st.integers(1, 35))
    def clear_since(self, stream, count):
        stream %= len(self.held)
        self.buffer.clear(stream, since=max(0, self.buffer.bounds()[1][stream] - count))
        del self.held[stream][-count:]
        self.interrupted.add(stream)

    @rule(rows=ROWS, more_streams=st.integers(0, 1))
    def resize(self, rows, more_streams):
        streams = min(3, len(self.held) + more_streams)
        self.buffer.resize(capacity=capacity_for(streams, rows), streams=streams)
        self.rows, self.held = rows, self.held + [[] for _ in range(streams - len(self.held))]
        self.evict()

    @precondition(lambda self: self.mutable and self.issued)
    @rule(names=st.lists(st.sampled_from(list(MUTABLE)), min_size=1, unique=True))
    def update(self, names):
        held = dict(pair for rows in self.held for pair in rows)
        ids = [*list(held)[-6:], -1, *self.random.choice(sorted(self.issued), 6)]
        values = [{name: self.value(self.buffer.schema[name]) for name in names} for _ in ids]
        self.buffer.update(ids, stack(values))
        for row_id, new in zip(ids, values, strict=True):
            held.get(row_id, {}).update(new)

    @precondition(lambda self: any(self.held))
    @rule()
    def set_attributes(self):
        episode = self.random.choice(self.buffer.episodes()["_episode"])
        label = self.label({"_attributes": self.episodes[episode]}, chance=1)
        self.buffer.set_attributes(label, episode=episode)

    @rule()
    def flush(self):
        self.buffer.flush()

    @rule()
    def reopen(self):
        self.buffer.close()
        self.buffer = mmbuf.ReplayBuffer(self.buffer.path, memory=self.memory)
        self.interrupted = set(range(len(self.held)))

    @rule(layout=st.sampled_from(["flat", "compact"]), part_size=st.sampled_from([None, "1MB"]))
    def export_and_import(self, layout, part_size):
        mmbuf.export_hdf5(self.buffer, self.home / "x.h5", layout=layout, part_size=part_size)
        old, path = self.buffer, self.home / str(int(self.buffer.path.name) + 1)
        self.buffer = mmbuf.import_archive(self.home / "x.h5", path, memory=self.memory)
        old.close()
        assert (self.buffer.capacity, self.buffer.streams) == (old.capacity, old.streams)
        self.held = [
            [(ids_at(self.buffer, n, stream), expected) for n, (_, expected) in enumerate(rows)]
            for stream, rows in enumerate(self.held)
        ]
        self.issued, self.episodes = {row_id for rows in self.held for row_id, _ in rows}, {}
        self.interrupted = set(range(len(self.held)))

    @rule(restore=st.booleans())
    def checkpoint(self, restore):
        mmbuf.checkpoint(self.buffer, self.home / "saved")
        if restore:
            self.buffer.close()
            path = self.home / str(int(self.buffer.path.name) + 1)
            self.buffer = mmbuf.import_archive(self.home / "saved", path, memory=self.memory)
            self.interrupted = set(range(len(self.held)))
        assert faults_in(self.buffer.path) == []

    @rule(n=st.integers(1, 12), replace=st.booleans())
    def sample(self, n, replace):
        drawable = {
            row_id: expected
            for rows in self.held
            for row_id, expected in rows
            if (expected["_has_next"] or expected["terminated"]) and expected.get("_priority", 1)
        }
        if len(drawable) < (1 if replace else n):
            with pytest.raises(errors.NotEnoughDataError):
                self.buffer.sample(n, replace=replace)
            return
        batch = self.buffer.sample(n, replace=replace, fields=[*self.buffer.schema, *MARKS])
        assert replace or len(set(batch["_id"])) == n
        assert_rows(batch, [drawable[row_id] for row_id in batch["_id"]])

    @precondition(lambda self: self.buffer.alpha and self.issued)
    @rule()
    def update_priorities(self):
        ids, priorities = (
            self.random.choice(sorted(self.issued), 9),
            self.random.integers(4, size=9),
        )
        self.buffer.update_priorities(ids, priorities)
        held = dict(pair for rows in self.held for pair in rows)
        for row_id, priority in zip(ids, priorities, strict=True):
            held.get(row_id, {})["_priority"] = np.array(priority, np.float32)

    @rule(length=st.integers(1, 4), pad=st.booleans(), n_step=st.sampled_from([None, 3]))
    def sample_sequences(self, length, pad, n_step):
        reference = Reference(self.buffer)
        starts = reference.starts(length, pad)
        starts = [each for each in starts if reference.transition(each).get("_priority", 1)]
        options = {
            "pad": pad,
            "n_step": n_step,
            "gamma": 0.5,
            "replace": False,
            "fields": self.fixed,
        }
        with pytest.raises(errors.NotEnoughDataError):
            self.buffer.sample_sequences(len(starts) + 1, length, **options)
        if starts:
            batch = self.buffer.sample_sequences(len(starts), length, **options)
            drawn = batch["_id"][:, 0].tolist()
            assert sorted(drawn) == starts
            reference.check(batch, [reference.window(each, length) for each in drawn], n_step, 0.5)

    @rule()
    def sample_episodes(self):
        reference, stats = Reference(self.buffer), self.buffer.stats()
        episodes = {episode[0]: episode for episode in reference.episodes()}
        assert stats["episodes"] == len(episodes)
        if episodes:
            batch = self.buffer.sample_episodes(len(episodes), replace=False, fields=self.fixed)
            reference.check(batch, [episodes.pop(start) for start in batch["_id"][:, 0]])
            assert stats["episode_return"]["mean"] == pytest.approx(batch["reward"].sum(1).mean())

    @precondition(lambda self: len(self.issued) > len(self.buffer))
    @rule()
    def evicted_ids_are_refused(self):
        with pytest.raises(errors.MissingRowError):
            self.buffer.get(max(self.issued - {row_id for rows in self.held for row_id, _ in rows}))

    @invariant()
    def holds_what_the_model_holds(self):
        assert len(self.buffer) == sum(map(len, self.held))
        for stream, rows in enumerate(self.held):
            batch = self.buffer.read(stream=stream)
            assert batch["_id"].tolist() == [row_id for row_id, _ in rows]
            assert_rows(batch, [expected for _, expected in rows])

    @invariant()
    def lists_the_episodes_of_the_model(self):
        table = self.buffer.episodes()
        labels = [expected["_attributes"] for rows in self.held for _, expected in rows]
        episodes = [list(group) for _, group in itertools.groupby(labels, id)]
        assert table["_length"].tolist() == list(map(len, episodes))
        for index, [attributes, *_] in enumerate(episodes):
            assert self.episodes.setdefault(table["_episode"][index], attributes) is attributes
            own = {name: column[index] for name, column in plain(table).items() if column[index]}
            assert own == attributes


MARKS = ("_first", "_has_next", "_priority")


def capacity_for(streams, rows):
    return rows if rows == "unlimited" else streams * (rows + 1) - 1


def stack(rows):
    def joined(keys, _):
        values = [each[keys] for each in leaves]
        return values if keys[0] in VARIABLE else np.stack(values)

    leaves = [dict(trees.walk(each)) for each in rows]
    return trees.transform(rows[0], joined)


def assert_rows(batch, rows):
    for index, expected in enumerate(rows):
        found = row(marked(batch), index)
        if "tokens" in found:
            found["tokens"] = found["tokens"][: batch["_length"]["tokens"][index]]
            found |= {name: np.array(found[name].item()) for name in ("words", "next_words")}
        assert_same(found, marked(expected))


TestModel = Model.TestCase
pytestmark = pytest.mark.filterwarnings("ignore:frame_stack looks wrong")
TestModel.settings = settings(max_examples=5, stateful_step_count=30)


@pytest.mark.slow
def test_at_length():
    run_state_machine_as_test(Model, settings=settings(max_examples=40, stateful_step_count=30))
