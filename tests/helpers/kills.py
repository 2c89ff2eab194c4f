"""Kill processes at random moments while they open, add, update and checkpoint.

PYTHONPATH=tests python -m helpers.kills FOLDER KILLS [NAME_OF_OPTIONS ...]
"""

import multiprocessing
import shutil
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import mmbuf
from helpers import IS_LINUX, OPTIONS, faults_in, held_ranges, numbered, row

ROWS, STREAMS, MOST_AT_ONCE = 150, 2, 30


def write(home, options, stream, returned, started):
    started.release()
    buffer = mmbuf.ReplayBuffer(home / "replay", ROWS * STREAMS, streams=STREAMS, **options)
    newest = buffer.read(-1, stream=stream)["action"] if buffer.schema else []
    number = newest[0] % (1 << 32) + 1 if len(newest) else 0
    for count in np.random.default_rng().choice([1, 1, 1, MOST_AT_ONCE], 10**5).tolist():
        rows = numbered(number, number + count, stream, buffer.alpha)
        if count == 1:
            buffer.add(row(rows, 0), stream=stream)
        else:
            buffer.extend(rows, stream=stream)
        returned[stream] = number = number + count


def learn(home, options, _, returned, started):
    started.release()
    buffer = mmbuf.ReplayBuffer(home / "replay", ROWS * STREAMS, streams=STREAMS, **options)
    while True:
        if buffer.alpha and len(buffer) > 10:
            batch = buffer.sample(64)
            buffer.update_priorities(batch["_id"], batch["action"] % (1 << 32) % 7)
        mmbuf.checkpoint(buffer, home / "saved")


def check(home, returned):
    if not (home / "replay/mmbuf.json").exists():
        assert not any(returned)
        return
    with mmbuf.open(home / "replay") as buffer:
        for stream, held in enumerate(held_ranges(buffer)):
            assert 0 <= held.stop - returned[stream] <= 2 * MOST_AT_ONCE
            assert len(held) == min(held.stop, ROWS)
            returned[stream] = held.stop
    assert faults_in(home / "replay") == []
    if (home / "saved/checkpoint.json").exists():
        with mmbuf.import_archive(home / "saved", home / "restored") as restored:
            assert all(len(held) == min(held.stop, ROWS) for held in held_ranges(restored))
        shutil.rmtree(home / "restored")


def run(home, kills, options):
    context, random = (
        multiprocessing.get_context("fork" if IS_LINUX else "spawn"),
        np.random.default_rng(0),
    )
    with mmbuf.ReplayBuffer(home / "warm", 9, **options) as warm:  # so that no child compiles
        warm.extend(numbered(0, 20, 0, warm.alpha))
        ids = warm.sample(1)["_id"]
        if warm.alpha:
            warm.update_priorities(ids, 1)
        mmbuf.checkpoint(warm, home / "warm-saved")
    returned = context.RawArray("q", STREAMS)

    def start(role):
        started = context.Semaphore(0)
        arguments = home, options, role, returned, started
        process = context.Process(target=write if role < STREAMS else learn, args=arguments)
        process.start()
        assert started.acquire(timeout=120)
        return process

    def kill(process):
        time.sleep(random.exponential(0.03))
        assert process.exitcode is None
        process.kill()
        process.join()

    for _ in range(kills // 4):
        processes = [start(role) for role in range(STREAMS + 1)]
        try:
            role = int(random.integers(len(processes)))
            kill(processes[role])
            processes[role] = start(role)  # while the others live
            for role in random.permutation(len(processes)):
                kill(processes[role])
        finally:
            for process in processes:
                process.kill()
        check(home, returned)
    return sum(returned)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    names = sys.argv[3:] or list(OPTIONS)
    for name in names:
        count = int(sys.argv[2]) // len(names)
        added = run(Path(sys.argv[1], name), count, OPTIONS[name])
        print(f"{name}: {count // 4 * 4} kills, {added} rows added, none lost or torn", flush=True)
