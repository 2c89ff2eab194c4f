"""Several threads, handles and processes on one folder."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import numpy as np
import pytest
from helpers import (
    IS_LINUX,
    ROOT,
    assert_frequencies,
    assert_genuine,
    assert_numbered,
    assert_same,
    faults_in,
    held_ranges,
    ids_at,
    numbered,
    plain,
    run_python,
    start_python,
    step,
    steps,
)

import mmbuf
from mmbuf import errors

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")

ACTOR = """
    import json
    stream, options = int(sys.argv[2]), json.loads(sys.argv[3])
    with mmbuf.ReplayBuffer(sys.argv[1], 4 * 60, streams=4, memory="32MB", **options) as buffer:
        print("open", flush=True)
        sys.stdin.readline()
        for number in range(1500):
            buffer.add(row(numbered(number, number + 1, stream), 0), stream=stream)
"""


@pytest.mark.long
def test_four_actors_lap_a_learner_that_checks_every_row(folder, tmp_path, options):
    with ExitStack() as stack:
        actors = [
            stack.enter_context(
                start_python(ACTOR, folder, n, json.dumps(options), stdin=subprocess.PIPE)
            )
            for n in range(4)
        ]
        assert [actor.stdout.readline() for actor in actors] == ["open\n"] * 4
        learner = stack.enter_context(mmbuf.open(folder, "r+"))
        for actor in actors:
            actor.stdin.close()
        while any(actor.poll() is None for actor in actors):
            if learner.stats()["episodes"] < 2:
                continue
            assert_numbered(batch := learner.sample(30))
            if learner.alpha:
                learner.update_priorities(batch["_id"], 1 + batch["_id"] % 5)
            for batch in (learner.sample_sequences(3, 10), learner.sample_episodes(3)):
                assert (batch["action"] % (1 << 32) % 10 == np.arange(10)).all()
            assert all(len(held) == min(60, held.stop) for held in held_ranges(learner, False))
            mmbuf.checkpoint(learner, tmp_path / "saved")
            with mmbuf.import_archive(tmp_path / "saved", tmp_path / "copy") as copy:
                assert all(len(held) == min(60, held.stop) for held in held_ranges(copy, False))
            shutil.rmtree(tmp_path / "copy")
        assert [actor.returncode for actor in actors] == [0] * 4
        assert held_ranges(learner, False) == [range(1440, 1500)] * 4
    assert faults_in(folder) == []


def test_threads_share_a_handle_or_have_their_own(folder):
    with mmbuf.ReplayBuffer(folder, 8000, streams=4) as shared:

        def work(stream):
            with ExitStack() as stack:
                buffer = stack.enter_context(mmbuf.open(folder, "r+")) if stream % 2 else shared
                for number in range(500):
                    buffer.add(step(number), stream=stream)
                    assert_genuine(buffer.sample(4))

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        for stream in range(4):
            assert_same(plain(shared.read(stream=stream)), steps(0, 500))


def test_a_stream_has_one_writer_until_it_closes(folder):
    with mmbuf.ReplayBuffer(folder, 30, streams=3) as first, mmbuf.open(folder, "r+") as second:
        first.add(step(0), stream=1)
        for refused in (
            lambda: second.add(step(1), stream=1),
            lambda: second.add_batch(steps(0, 3)),
            second.clear,
        ):
            with pytest.raises(errors.BusyError, match="stream 1"):
                refused()
        assert first.add(step(0), stream=0) == ids_at(first, 0)  # The refused call left no claim.
        assert len(second) == 2
        first.close()
        assert second.add(step(1), stream=1) == ids_at(second, 1, stream=1)
        assert second.read(stream=1)["_first"].tolist() == [True, False]


@pytest.mark.parametrize("takes_over", [True, False])
def test_a_dead_writers_claim_lapses(folder, takes_over):
    code = """
        buffer = mmbuf.open(sys.argv[1], "r+")
        buffer.extend(steps(0, 25))
        print("added", flush=True)
        sys.stdin.read()
    """
    with mmbuf.ReplayBuffer(folder, 99) as buffer:
        with start_python(code, folder, stdin=subprocess.PIPE) as writer:
            writer.stdout.readline()
            with pytest.raises(errors.BusyError):
                buffer.add(step(25))
            writer.kill()
            writer.wait()
        if takes_over:
            buffer.extend(steps(25, 40))
        assert_same(plain(buffer.read()), steps(0, 25 + 15 * takes_over))
    assert np.load(folder / "state.npy")[1, 1] == 25 + 15 * takes_over  # Closing made it durable.


def test_an_interrupted_clear_harms_no_later_writer(folder, monkeypatch):
    def interrupt(*_, **__):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with mmbuf.ReplayBuffer(folder, 200, streams=2) as first, mmbuf.open(folder, "r+") as second:
        first.extend(numbered(0, 100))
        first.flush()
        monkeypatch.setattr("mmbuf.storage.blocks.Blocks._free", interrupt)
        with pytest.raises(KeyboardInterrupt):
            first.clear(0)
        second.extend(numbered(100, 200))
        first.extend(numbered(0, 300, 1), stream=1)
        first.flush()
        assert held_ranges(second) == [range(100, 200), range(200, 300)]


def test_priorities_pass_between_handles(folder):
    with (
        mmbuf.ReplayBuffer(folder, 200, streams=2, alpha=1) as actor,
        mmbuf.open(folder, "r+") as learner,
        mmbuf.open(folder) as reader,
    ):
        ids = actor.extend(steps(0, 50))
        for repeats in (1, 1000, 1):  # The second is more than the journal holds.
            priorities = np.random.default_rng(repeats).integers(repeats, 9 * repeats, 50)
            for handle in (actor, reader):
                handle.sample(1)
            learner.update_priorities(np.tile(ids, repeats), np.tile(priorities, repeats))
            for handle in (actor, reader):
                drawn = handle.sample(20_000, stream=0, fields=[])["_id"].tolist()
                assert_frequencies(drawn, dict(zip(ids.tolist(), priorities, strict=True)))
            assert actor.get(actor.add(step(0), stream=1))["_priority"] == priorities.max()
            actor.clear(1)


def test_an_actor_does_not_overwrite_the_learners_random_state(folder, tmp_path):
    with mmbuf.ReplayBuffer(folder, 99, seed=1) as actor:
        actor.extend(steps(0, 99))
        with mmbuf.open(folder, "r+") as learner:
            learner.sample(5)
        with mmbuf.open(folder, seed=1) as reader:
            expected = reader.sample(9)["_id"]
    with mmbuf.open(folder, "r+") as resumed:
        assert_same(resumed.sample(9)["_id"], expected)


def test_a_pickle_is_a_handle_with_its_own_random_stream(filled):
    pickled = pickle.dumps(filled)
    assert len(pickled) < 500
    assert b"ReplayBuffer" in pickled  # and so no private name
    with pickle.loads(pickled) as one, pickle.loads(pickled) as two:
        assert len({each.sample(20)["_id"].tobytes() for each in (one, two, filled)}) == 3
        assert one.stats() == filled.stats()
    with (
        mmbuf.open(filled.path) as reader,
        pickle.loads(pickle.dumps(reader)) as copy,
        pytest.raises(errors.ReadOnlyError),
    ):
        copy.clear()
    filled.close()
    shutil.rmtree(filled.path)
    mmbuf.ReplayBuffer(filled.path, 5).close()
    with pytest.raises(errors.FormatError, match="another buffer"):
        pickle.loads(pickled)


WORKERS = """
import multiprocessing, sys
from helpers import steps
import mmbuf

def work(buffer, stream, results):
    try:
        buffer.extend(steps(0, 50), stream=0)
    except mmbuf.errors.BusyError:
        buffer.extend(steps(0, 50), stream=stream)
    results.put(buffer.sample(20, stream=0)["_id"].tolist())

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[2])
    with mmbuf.ReplayBuffer(sys.argv[1], 300, streams=3, seed=0, alpha=1) as buffer:
        buffer.extend(steps(0, 49))
        buffer.sample(1)
        results = context.Queue()
        workers = [context.Process(target=work, args=(buffer, n, results)) for n in (1, 2)]
        for worker in workers:
            worker.start()
        drawn = [results.get(timeout=100) for _ in workers]
        for worker in workers:
            worker.join()
        drawn.append(buffer.sample(20, stream=0)["_id"].tolist())
        buffer.extend(steps(49, 50))
        print(len(set(map(tuple, drawn))), buffer.stats()["stream_lengths"])
"""


@pytest.mark.parametrize("method", ["spawn", pytest.param("fork", marks=needs_fork)])
@pytest.mark.long
def test_workers_add_and_draw_on_their_own(folder, tmp_path, method):
    (tmp_path / "workers.py").write_text(WORKERS)
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    command = [sys.executable, tmp_path / "workers.py", folder, method]
    assert subprocess.check_output(command, env=os.environ | paths, text=True) == "3 [50, 50, 50]\n"
    assert faults_in(folder) == []


@needs_fork
@pytest.mark.long
def test_a_forked_child_does_not_keep_its_dead_parents_claim(folder):
    code = """
        import os
        buffer = mmbuf.ReplayBuffer(sys.argv[1], 9)
        buffer.add(step(0))
        if os.fork():
            os._exit(0)
        print("forked", flush=True)
        sys.stdin.read()
    """
    with start_python(code, folder, stdin=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.wait()
        with mmbuf.ReplayBuffer(folder) as buffer:
            buffer.add(step(1))
            assert len(buffer) == 2


def test_an_export_delays_reuse_and_then_the_writer(folder, tmp_path):
    with mmbuf.ReplayBuffer(folder, 2000, memory="32MB") as buffer, ThreadPoolExecutor(1) as pool:
        buffer.extend(steps(0, 2000, 1000))
        laps = []

        def lap(*_):
            if not laps:
                buffer.extend(steps(2000, 4000, 1000))
                buffer.flush()
                with pytest.raises(errors.BusyError, match="interrupts"):
                    buffer.clear()
                laps.append(pool.submit(buffer.extend, steps(4000, 9000, 1000)))
                assert not wait(laps, 0.3).done

        mmbuf.export_hdf5(buffer, tmp_path / "x.h5", progress=lap)
        laps[0].result(60)
        assert_same(plain(buffer.read()), steps(7000, 9000, 1000))
    with mmbuf.import_archive(tmp_path / "x.h5", tmp_path / "copy") as copy:
        assert_same(plain(copy.read()), steps(0, 2000, 1000))


@pytest.mark.skipif(not IS_LINUX, reason="it sets a limit on open files")
@pytest.mark.slow
def test_many_streams_and_any_size_need_few_files(folder, tmp_path):
    code = """
        import resource, warnings
        from mmbuf.storage.format import planning
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        planning._SEGMENT_BYTES = 1  # as many segments as the largest buffer has
        home = Path(sys.argv[1])
        options = OPTIONS["everything"]
        with mmbuf.ReplayBuffer(home / "a", 1024 * 3, streams=1024, **options) as buffer:
            for turn in range(8):
                buffer.add_batch(numbered(1024 * turn, 1024 * turn + 1024))
            with mmbuf.open(buffer.path) as reader:
                assert_numbered(reader.sample(500))
                mmbuf.checkpoint(buffer, home / "saved")
                with mmbuf.import_archive(home / "saved", home / "b") as copy:
                    assert_same(copy.sample(99), buffer.sample(99))
        with mmbuf.ReplayBuffer(home / "c", 3000) as buffer:
            buffer.extend(obs=np.ones((9000, 3000), "u1"), next_obs=np.zeros((9000, 3000), "u1"))
        print(len(list(home.glob("c/segments/*"))))
    """
    assert 8 < int(run_python(code, tmp_path)) < 40


@pytest.mark.slow
@pytest.mark.skipif(not IS_LINUX, reason="it mounts the package read-only")
def test_a_read_only_install_with_no_home(folder, tmp_path):
    site = tmp_path / "site"
    shutil.copytree(ROOT / "mmbuf", site / "mmbuf", ignore=shutil.ignore_patterns("__pycache__"))
    private = ["unshare", "-m" if os.geteuid() == 0 else "-rm", "sh", "-c"]
    mount = f"mount --bind -o ro {site} {site} && cd {site}"
    if subprocess.run([*private, mount], capture_output=True).returncode:
        pytest.skip("cannot mount here")
    code = f"import mmbuf; b = mmbuf.ReplayBuffer('{folder}', 9); b.add(x=7); "
    code += "print(b.sample(1)['x'], mmbuf.__file__)"
    command = [*private, f'{mount} && {sys.executable} -c "{code}"']
    output = subprocess.check_output(
        command, env={"HOME": str(site / "none"), "PATH": os.environ["PATH"]}, text=True
    )
    assert output.startswith(f"[7] {site}")
