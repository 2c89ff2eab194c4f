"""Kill processes at random moments while they add, drop, label, update and read.

PYTHONPATH=tests python -m helpers.kills_in_changes FOLDER CAPACITY KILLS [MEAN_SECONDS]
"""

import multiprocessing
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

import mmbuf
from helpers import IS_LINUX, faults_in, row
from helpers.changes import EPISODE_ROWS, SETTINGS, tagged, tags_of, values, versions_in
from mmbuf import errors
from mmbuf.storage import blocks
from mmbuf.storage.format import planning

STREAMS, ROWS = 3, 60
STILL = 2  # the stream that is never added to, and whose every row each update changes
# In the memory that the processes share, after each stream's end: counts that only rise.
ATTEMPTS, VERSION, READS = STREAMS, 2 * STREAMS, 2 * STREAMS + 1


def opened(folder, capacity=None):
    """Its blocks are small, so that they are soon recycled, and its table is soon outgrown."""
    planning._WAITING_BYTES, planning._FIRST_RING_ENTRIES, blocks.MANY_STREAMS = 200_000, 256, 1
    planning._BYTE_BLOCK_BYTES, planning._UNLIMITED_BYTES = (512, 512, 512), 1 << 20
    return mmbuf.ReplayBuffer(folder, capacity, streams=STREAMS, **SETTINGS)


def write(folder, promised, stream):
    buffer, random = opened(folder), np.random.default_rng()
    end = int(buffer.bounds()[1][stream])
    assert end >= promised[stream]
    while True:
        promised[ATTEMPTS + stream] += 1
        count = int(random.choice([1, 1, 1, 20]))
        tags = tags_of(stream, end, end + count, promised[ATTEMPTS + stream] % 1000)
        label = {"start": (end + count - 1) // EPISODE_ROWS} if random.random() < 0.2 else None
        buffer.extend(tagged(tags), stream=stream, _attributes=label)
        promised[stream] = end = end + count
        if random.random() < 0.1 and end > 9:
            promised[stream] = max(end - int(random.integers(9)), buffer.bounds()[0][stream] + 1)
            buffer.clear(stream, since=(end := promised[stream]))


def learn(folder, promised, _):
    buffer, version = opened(folder), promised[VERSION] + 1
    still = buffer.read(stream=STILL)
    while True:
        drawn, version = buffer.sample(20), version + 1
        ids, tags = (np.append(drawn[name], still[name]) for name in ("_id", "action"))
        buffer.update(ids, values(tags, version))
        promised[VERSION] = version
        buffer.update_priorities(ids, 1 + tags % 3)
        if version % 20 == 0:
            buffer.flush()


def read(folder, promised, _):
    buffer = mmbuf.open(folder, memory="32MB")
    for batch in buffer.batches(10, length=3, cross_episodes=True):
        versions_in(row(batch, 9))
        check(buffer, promised[VERSION])
        versions_in(drawn := buffer.sample(30))
        with suppress(errors.MissingRowError):
            assert (buffer.get(drawn["_id"])["action"] == drawn["action"]).all()
        promised[READS] += 1


def check(buffer, version):
    assert versions_in(buffer.read(stream=STILL)).min() >= version
    for stream in range(STILL):
        versions_in(batch := buffer.read(-ROWS, stream=stream))
        assert (batch["action"] % (1 << 24) == buffer.locate(batch["_id"])[0]).all()
    if "start" in (table := buffer.episodes()):
        assert not (abs(table["start"] - table["_start"] // EPISODE_ROWS) > 0).any()


def run(folder, capacity, kills, mean_seconds):
    context = multiprocessing.get_context("fork" if IS_LINUX else "spawn")
    random, promised = np.random.default_rng(0), context.RawArray("q", READS + 1)
    with opened(folder, capacity) as buffer:  # This also compiles, so that no child does.
        ids = buffer.extend(tagged(tags := tags_of(STILL, 0, ROWS)), stream=STILL)
        buffer.update(ids, values(tags, 0))
        buffer.update_priorities(ids, 1)
        buffer.sample_sequences(1, 3)
        check(buffer, 0)

    def start(role):
        target = (write, write, learn, read)[role]
        process = context.Process(target=target, args=(folder, promised, role))
        process.start()
        return process

    def kill(role):
        """Once it has got something done, or else while it opens and recovers."""
        count, process = (ATTEMPTS, ATTEMPTS + 1, VERSION, READS)[role], processes[role]
        if random.random() < 0.7:
            before = promised[count]
            while promised[count] == before and process.is_alive():
                time.sleep(0.002)
        time.sleep(random.exponential(mean_seconds))
        assert process.is_alive()
        process.kill()
        process.join()

    for _ in range(kills // 5):
        processes = [start(role) for role in range(4)]
        try:
            kill(role := int(random.integers(3)))
            processes[role] = start(role)  # while the others live
            for role in random.permutation(4):
                kill(role)
        finally:
            for process in processes:
                process.kill()
        with mmbuf.open(folder) as buffer:
            assert (buffer.bounds()[1] >= promised[:STREAMS]).all()
            check(buffer, promised[VERSION])
        assert faults_in(folder) == []
    return sum(promised[:STREAMS]), promised[VERSION], promised[READS]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder, capacity, kills, mean_seconds, *_ = *sys.argv[1:], 0.03
    capacity = int(capacity) if capacity.isdigit() else capacity
    counts = run(Path(folder), capacity, int(kills), float(mean_seconds))
    print("{} rows, {} updates and {} reads; none lost or torn".format(*counts))
