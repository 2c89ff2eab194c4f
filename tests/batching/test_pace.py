import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import start_python, steps

import mmbuf
from mmbuf import errors


def test_a_learner_waits_for_its_share_and_the_actors_for_the_learner(buffer):
    with pytest.raises(TimeoutError, match=r"holds 0 transitions.* 20 more"):
        next(buffer.batches(4, min_size=20, timeout=0))
    assert buffer.wait_for_learner(0)
    batches = buffer.batches(8, min_size=20, samples_per_insert=2, timeout=0)
    for number in range(10):
        while buffer.wait_for_learner(0):
            buffer.add(x=0)
        assert len(buffer) == 28 + 4 * number
        next(batches)
    assert len(list(itertools.islice(batches, 2))) == 2
    with pytest.raises(errors.TimedOutError, match="4 more"):
        next(batches)
    buffer.extend(x=np.zeros(99, int))
    assert buffer.wait_for_learner(0)


def test_min_size_also_waits_for_a_window_to_fit(buffer):
    buffer.extend(steps(0, 3))
    actor = threading.Timer(0.05, buffer.extend, [steps(3, 10)])
    batches = buffer.batches(2, length=10, min_size=1, timeout=60)
    actor.start()
    assert next(batches)["action"].tolist() == [list(range(10))] * 2
    actor.join()


def test_rows_from_before_earn_no_samples_and_a_closed_learner_holds_nobody(filled):
    with mmbuf.open(filled.path) as learner:
        batches = learner.batches(4, samples_per_insert=1, timeout=0)
        next(batches)
        filled.extend(steps(150, 170))
        assert not filled.wait_for_learner(0)
    assert filled.wait_for_learner(0)


def in_a_thread(call):
    (thread := threading.Thread(target=call)).start()
    thread.join()


def test_a_learner_waits_for_any_living_thread_but_its_own(buffer, monkeypatch):
    monkeypatch.setattr("mmbuf.storage.pace._PROBE_SECONDS", 0)
    needy, paced = (buffer.batches(1, min_size=n, samples_per_insert=1, timeout=0) for n in (9, 1))
    buffer.add(x=0)
    with ThreadPoolExecutor(1) as actor:
        actor.submit(buffer.add, x=1).result()
        in_a_thread(lambda: buffer.add(x=2))
        with pytest.raises(errors.TimedOutError):
            next(needy)
    assert len(list(itertools.islice(paced, 20))) == 20


def test_a_wait_that_cannot_end_says_why(folder):
    with mmbuf.ReplayBuffer(folder, 100, streams=3) as buffer:
        buffer.extend(steps(0, 30))
        with pytest.raises(errors.ArgumentError, match="can hold 66"):
            buffer.batches(1, min_size=67, stream=[0, 1])
        with pytest.raises(errors.TimedOutError, match="no windows of 20 steps"):
            next(buffer.batches(1, length=20, min_size=1, timeout=0))


def test_a_transform_runs_on_the_reading_thread(filled):
    batches = filled.batches(
        4, transform=lambda batch: (threading.current_thread(), len(batch["_id"]))
    )
    thread, rows = next(batches)
    assert (thread is threading.current_thread(), rows) == (False, 4)
    with pytest.raises(errors.ArgumentError, match="returned None"):
        next(filled.batches(4, transform=lambda batch: None))


@pytest.mark.long
def test_neither_waits_for_a_dead_process(folder):
    acts = """
        buffer = mmbuf.open(sys.argv[1], "r+")
        while buffer.wait_for_learner():
            buffer.add(x=1)
    """
    learns = """
        batches = mmbuf.open(sys.argv[1]).batches(4, samples_per_insert=1)
        print(flush=True)
        threading.Event().wait()
    """
    with mmbuf.ReplayBuffer(folder, 10_000, schema={"x": int}) as buffer:
        batches = buffer.batches(10, min_size=50, samples_per_insert=5, timeout=60)
        with start_python(acts, folder) as actor:
            for number in range(200):
                next(batches)
                assert 50 + 2 * number <= len(buffer) <= 56 + 2 * number
            actor.kill()
        assert len(list(itertools.islice(batches, 100))) == 100
        batches.close()
        with pytest.raises(errors.NotEnoughDataError, match="died"):
            next(buffer.batches(1, min_size=9000))
        with start_python("\n        import threading" + learns, folder) as learner:
            learner.stdout.readline()
            buffer.extend(x=np.arange(100))
            assert not buffer.wait_for_learner(0.01)
            learner.kill()
        assert buffer.wait_for_learner(60)
