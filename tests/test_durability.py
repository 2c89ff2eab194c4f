"""Kills, lost writes, full disks, and readers beside a writer."""

import os
import shutil
import subprocess
import threading

import numpy as np
import pytest
from helpers import (
    assert_genuine,
    assert_same,
    plain,
    run_python,
    snapshot,
    start_python,
    step,
    steps,
)

import mmbuf
from mmbuf import errors
from mmbuf.storage.segments import Segments

ENDLESS_WRITER = """
    with mmbuf.ReplayBuffer(sys.argv[1], 300, alpha=0.5) as buffer:
        number = buffer.stats()["added"]
        while True:
            buffer.add(step(number, 2000))
            print(number, flush=True)
            number += 1
"""


def test_every_add_that_returned_survives_a_kill(folder):
    for lines in (1, 700, 1500):
        with start_python(ENDLESS_WRITER, folder) as writer:
            told = [writer.stdout.readline() for _ in range(lines)]
            writer.kill()
            last = int([*told, *writer.stdout][-1])
        with mmbuf.open(folder) as buffer:
            end = buffer.stats()["added"]
            assert end - last in (1, 2)
            assert_same(plain(buffer.read()), steps(max(0, end - 300), end, 2000))


def test_a_reader_never_sees_a_recycled_row(folder):
    with start_python(ENDLESS_WRITER, folder) as writer:
        drain = threading.Thread(target=writer.stdout.read)
        try:
            writer.stdout.readline()
            drain.start()
            with mmbuf.open(folder, memory="32MB") as reader:
                while reader.stats()["added"] < 6000:
                    assert writer.poll() is None
                    assert_genuine(reader.sample(500), 2000)
                    if len(reader) > 20:
                        for batch in (reader.sample_sequences(9, 10), reader.sample_episodes(9)):
                            assert (batch["action"] % 10 == np.arange(10)).all()
        finally:
            writer.kill()
            drain.join()


def test_a_reader_opened_before_the_first_row_sees_it(buffer):
    with mmbuf.open(buffer.path) as reader:
        assert (len(reader), reader.schema) == (0, None)
        buffer.extend(steps(0, 5))
        assert_same(plain(reader.read()), steps(0, 5))


def test_threads_share_a_handle(folder):
    with mmbuf.ReplayBuffer(folder, 8000, streams=4) as buffer:

        def work(stream):
            for number in range(500):
                buffer.add(step(number), stream=stream)
                assert_genuine(buffer.sample(4))

        threads = [threading.Thread(target=work, args=[stream]) for stream in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for stream in range(4):
            assert_same(plain(buffer.read(stream=stream)), steps(0, 500))


def test_a_forked_child_reads_with_its_own_random_stream(closed):
    code = """
        import os
        with mmbuf.open(sys.argv[1], "r+", seed=0) as buffer:
            buffer.sample(1)
            if child := os.fork():
                os.waitpid(child, 0)
            print(buffer.sample(9)["_id"], flush=True)
            try:
                print(buffer.add(step(5000)), flush=True)
            except mmbuf.errors.ReadOnlyError:
                print("refused", flush=True)
    """
    child_ids, refusal, parent_ids, added = run_python(code, closed).splitlines()
    assert (refusal, added) == ("refused", "5000")
    assert child_ids != parent_ids


@pytest.mark.parametrize("seed", range(12))
def test_losing_any_unsynced_pages_loses_no_flushed_row(folder, tmp_path, seed):
    random, lost = np.random.default_rng(seed), tmp_path / "lost"
    with mmbuf.ReplayBuffer(folder, 2000) as buffer:
        buffer.extend(steps(0, 2500, 20))
        buffer.flush()
        durable = snapshot(folder)
        issued = buffer.extend(steps(2500, 3400, 20))
        shutil.copytree(folder, lost)
    for path, old in durable.items():
        copy = lost / path.relative_to(folder)
        pages = bytearray(copy.read_bytes())
        old = old.ljust(len(pages), b"\0")
        for at in range(0, len(pages), 4096):
            if random.random() < 0.1:
                pages[at : at + 4096] = old[at : at + 4096]
        copy.write_bytes(pages)

    before = snapshot(lost)
    with mmbuf.open(lost) as reader:
        end = reader.stats()["added"]
        assert end >= 2500
        assert_same(plain(reader.read()), steps(end - 2000, end, 20))
        assert_genuine(reader.sample(3000), 20)
        assert reader.stats()["episodes"] == 200 - (end % 10 > 0)
        assert snapshot(lost) == before
        with mmbuf.open(lost, "r+") as buffer:
            new = buffer.extend(steps(end, 4000, 20))
            assert not set(new) & set(issued)
            assert_same(plain(reader.read()), steps(2000, 4000, 20))
            episodes = reader.sample_episodes(200, replace=False)["action"]
            assert np.sort(episodes, axis=None).tolist() == list(range(2000, 4000))
            if end < 3400:
                with pytest.raises(errors.MissingRowError, match="lost"):
                    buffer.get(issued[-1])


def test_rows_that_one_recovery_dropped_do_not_return_in_the_next(folder, tmp_path):
    with mmbuf.ReplayBuffer(folder, 100, alpha=1) as buffer:
        buffer.extend(action=np.arange(10))
        once = shutil.copytree(folder, tmp_path / "once")
    np.load(once / "segments/steps-0000.npy", "r+")[0, 4] = 0
    with mmbuf.open(once, "r+") as buffer:
        buffer.extend(action=np.array([40]))
        buffer.update_priorities([3, 4], [7, 7])  # The id 4 was that of a lost row.
        assert buffer.read()["_priority"].tolist() == [1, 1, 1, 7, 1]
        twice = shutil.copytree(once, tmp_path / "twice")
    np.load(twice / "state.npy", "r+")[1, 0] = 10  # as if the counter alone had reached the disk
    with mmbuf.open(twice, "r+") as buffer:
        assert buffer.read()["action"].tolist() == [0, 1, 2, 3, 40]


def test_calls_from_a_signal_handler_harm_nothing(folder, monkeypatch):
    """The handler runs at the worst moment: just before a segment grows."""
    buffer, grow = mmbuf.ReplayBuffer(folder, 5000), Segments.grow
    buffer.extend(steps(0, 10, 1000))
    buffer.flush()

    def interrupted(self):
        monkeypatch.undo()
        with pytest.raises(errors.BusyError, match="signal"):
            buffer.add(step(0, 1000))
        buffer.flush()
        buffer.close()
        grow(self)

    monkeypatch.setattr(Segments, "grow", interrupted)
    buffer.extend(steps(10, 900, 1000))
    with pytest.raises(errors.ClosedError):
        len(buffer)
    buffer.close()
    with mmbuf.ReplayBuffer(folder) as reopened:
        assert_same(plain(reopened.read()), steps(0, 900, 1000))


def test_a_handle_keeps_to_its_buffer_when_another_takes_its_path(folder, tmp_path):
    with mmbuf.ReplayBuffer(folder, 9, schema={"x": int}) as old, mmbuf.open(folder) as reader:
        folder.rename(tmp_path / "moved")
        with mmbuf.ReplayBuffer(folder, 9) as new:
            new.add(x=0.5)
            old.add(x=7)
            assert (new.read()["x"], reader.read()["x"]) == (0.5, 7)
        with pytest.raises(errors.FormatError, match="another buffer"):
            mmbuf.export_hdf5(old, tmp_path / "x.h5")


def test_a_long_fill_becomes_durable_as_it_goes(folder, monkeypatch):
    monkeypatch.setattr("mmbuf.storage.writer._UNSYNCED_BYTES", 2_000_000)
    with mmbuf.ReplayBuffer(folder, 5000) as buffer:
        buffer.extend(steps(0, 3000, 1000))
        assert np.load(folder / "state.npy")[1, 1] > 2000


FULL_DISK = """
    import errno, os, subprocess, warnings
    disk = Path(sys.argv[1])
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "none", disk], check=True)
    (disk / "ballast").write_bytes(bytes(3_000_000))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        buffer = mmbuf.ReplayBuffer(disk / "replay", 10**6, alpha=1)
        buffer.add(step(0, 500))
    print(caught[0].message)

    def refused(call):
        try:
            call()
        except mmbuf.errors.DiskError as error:
            return error.errno == errno.ENOSPC

    assert refused(lambda: buffer.extend(steps(1, 5000, 500)))
    assert refused(lambda: [buffer.add(step(len(buffer), 500)) for _ in range(5000)])
    held = len(buffer)
    assert held > 1000
    buffer.update_priorities(np.arange(held), 2)
    assert_same(plain(buffer.read()), steps(0, held, 500))
    (disk / "ballast").unlink()
    buffer.extend(steps(held, held + 500, 500))
    assert_same(plain(buffer.read()), steps(0, held + 500, 500))
    with mmbuf.ReplayBuffer(disk.parent / "noise", 9000) as noise:
        noise.extend(obs=np.random.default_rng(0).random((9000, 100)))
        assert refused(lambda: mmbuf.export_hdf5(noise, disk / "x.h5"))
    with mmbuf.ReplayBuffer(disk.parent / "small", 200) as small:
        small.extend(steps(0, 200))
        for spare in [0, 4096, 30_000, *range(380_000, 540_000, 8192)]:
            (disk / "ballast").write_bytes(b"")
            free = os.statvfs(disk).f_bavail * os.statvfs(disk).f_frsize
            (disk / "ballast").write_bytes(bytes(free - spare))
            if not refused(lambda: mmbuf.export_hdf5(small, disk / "x.h5")):
                assert spare > 4096
                mmbuf.convert(disk / "x.h5", disk.parent / f"copy{spare}")
                (disk / "x.h5").unlink()
    assert sorted(os.listdir(disk)) == ["ballast", "replay"]
"""


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path):
    private = ["unshare", "-m"] if os.geteuid() == 0 else ["unshare", "-rm"]
    (tmp_path / "disk").mkdir()
    trial = [*private, "mount", "-t", "tmpfs", "none", tmp_path / "disk"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("cannot mount a small file system here")
    assert "when full" in run_python(FULL_DISK, tmp_path / "disk", prefix=private)
