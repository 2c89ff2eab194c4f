import multiprocessing
import pickle
import threading
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same, assert_uniform, faults_in

from mmbuf import errors
from mmbuf.adapters.metarl import EpisodeStore

TENSORS = ("observations", "actions", "rewards", "advantages", "returns", "mask")


def length_of(number):
    return 1 + number * 5 % 9


def episodes(numbers, action_shape=(2,)):
    """Time-major and zero-padded. An episode's values follow from its number, which it shows."""
    lengths = [length_of(number) for number in numbers]
    shapes = {"observations": (3,), "actions": action_shape}
    tensors = {n: torch.zeros(max(lengths), len(numbers), *shapes.get(n, ())) for n in TENSORS}
    for column, (number, length) in enumerate(zip(numbers, lengths, strict=True)):
        own = {name: tensor[:length, column] for name, tensor in tensors.items()}
        random, later = torch.Generator().manual_seed(number), 0
        for name in TENSORS[:4]:
            own[name][:] = torch.randn(own[name].shape, generator=random)
        own["observations"][:, 0], own["mask"][:] = number, 1
        for step in reversed(range(length)):
            own["returns"][step] = later = own["rewards"][step] + 0.9 * later
    return SimpleNamespace(**tensors, lengths=lengths, gamma=0.9, logs={"first": numbers[0]})


def collected(numbers, **options):
    """As a worker has them, once the advantages are computed."""
    batch = episodes(numbers, **options)
    del batch.returns, batch.mask
    return batch


def numbers_in(batch, **options):
    """Having checked that each episode is whole, and exact to the bit."""
    numbers = batch.observations[0, :, 0].int().tolist()
    expected = episodes(numbers, **options)
    for name in TENSORS:
        assert getattr(batch, name).is_contiguous()
        assert_same(getattr(batch, name).numpy(), getattr(expected, name).numpy(), name)
    assert (batch.lengths, batch.batch_size) == (expected.lengths, len(numbers))
    assert len(batch) == max(expected.lengths)
    return numbers


def policy_gradient_loss(batch):
    means = batch.observations.view(-1, 3)[:, 1:]
    scores = -(batch.actions.view(-1, 2) - means).square().sum(1).view(batch.advantages.shape)
    return -((scores * batch.advantages).sum(0) / torch.tensor(batch.lengths)).mean()


@pytest.fixture
def store(folder):
    with EpisodeStore(3, 200, path=folder, seed=0) as opened:
        yield opened


def batch_of(worker, turn, task):
    return [1000 * task + 100 * worker + 4 * turn + each for each in range(4)]


def work(store, worker, together, receipts):
    for turn in range(3):
        for task in range(3):
            together.wait(240)  # Both then want the same task.
            receipt = store.add(task, collected(batch_of(worker, turn, task)))
            receipts.put(((worker, turn, task), receipt))


def test_spawned_workers_write_and_the_parent_reads_and_reopens(store, folder):
    spawn = multiprocessing.get_context("spawn")
    together, queue, receipts = spawn.Barrier(2), spawn.Queue(), {}
    workers = [
        spawn.Process(target=work, args=(store, n, together, queue), daemon=True) for n in range(2)
    ]
    for worker in workers:
        worker.start()
    for _ in range(18):
        key, receipts[key] = queue.get(timeout=240)
        batch, numbers = store.get(receipts[key]), batch_of(*key)
        assert (numbers_in(batch), batch.logs) == (numbers, {"first": numbers[0]})
        assert policy_gradient_loss(batch) == policy_gradient_loss(episodes(numbers))
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0
    store.close()
    assert faults_in(folder) == []
    with EpisodeStore(path=folder) as reopened:
        assert numbers_in(reopened.get(receipts[1, 2, 0])) == batch_of(1, 2, 0)
        for task in range(3):
            added = [number for key in receipts if key[2] == task for number in batch_of(*key)]
            assert sorted(numbers_in(reopened.sample(task, 24, replace=False))) == sorted(added)


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_any_shape_of_action_comes_back_and_no_padding_is_stored(store, shape):
    batch = store.get(store.add(1, collected([0, 7, 3], action_shape=shape)))
    assert numbers_in(batch, action_shape=shape) == [0, 7, 3]
    assert (batch.observation_shape, batch.action_shape) == ((3,), shape)
    assert store.mmbuf.stats()["stream_lengths"] == [0, 1 + 9 + 7, 0]


def test_a_receipt_and_the_store_pickle_small(store):
    receipt = store.add(0, collected(range(30)))
    pickled = pickle.dumps((store, receipt))
    assert len(pickled) < 1000
    for private in (b"_maml", b"common"):
        assert private not in pickled + pickle.dumps(store.get(receipt))
    other, receipt = pickle.loads(pickled)
    with other:
        assert numbers_in(other.get(receipt)) == list(range(30))


def test_draws_are_uniform_over_the_whole_episodes_that_remain(store):
    first = store.add(2, collected(range(30)))
    store.add(2, collected(range(30, 61)))
    held = [n for n in range(61) if sum(map(length_of, range(n, 61))) <= 200]
    assert sum(map(length_of, held)) < 200  # One more is held in part.
    assert_uniform(numbers_in(store.sample(2, 1000)), held)
    with pytest.raises(errors.MissingRowError, match="evicted"):
        store.get(first)
    with pytest.raises(errors.NotEnoughDataError):
        store.sample(2, len(held) + 1, replace=False)
    with pytest.raises(errors.NotEnoughDataError):
        store.sample(0, 1)


def test_an_episode_that_a_kill_cut_short_is_never_drawn(store):
    store.add(0, collected([7]))
    with pickle.loads(pickle.dumps(store.mmbuf)) as writer:
        for _ in range(2):
            writer.extend(writer.read(0, 4, stream=0), stream=1)
    with pytest.raises(errors.NotEnoughDataError, match="whole"):
        store.sample(1, 1)
    store.add(1, collected([1, 2]))
    assert set(numbers_in(store.sample(1, 50))) == {1, 2}
    assert sorted(numbers_in(store.sample(1, 2, replace=False))) == [1, 2]


def test_add_waits_for_another_writer_of_the_task(store, monkeypatch):
    store.add(0, collected([1]))
    with pickle.loads(pickle.dumps(store.mmbuf)) as writer:
        writer.extend(writer.read(stream=0), stream=0)
        with monkeypatch.context() as patch:
            patch.setattr("mmbuf.adapters.metarl._maml._PATIENCE_SECONDS", 0.01)
            with pytest.raises(errors.BusyError):
                store.add(0, collected([2]))
        threading.Timer(0.2, writer.close).start()
        assert numbers_in(store.get(store.add(0, collected([3])))) == [3]


def test_clearing_drops_one_task_or_all(store):
    receipts = [store.add(task, collected([task])) for task in range(3)]
    store.clear(1)
    assert store.mmbuf.stats()["stream_lengths"] == [1, 0, 2]
    store.clear()
    assert numbers_in(store.get(store.add(0, collected([9])))) == [9]
    with pytest.raises(errors.MissingRowError):
        store.get(receipts[0])


def test_only_a_resumed_run_takes_over_episodes(store, folder):
    receipt = store.add(0, collected([0]))
    store.close()
    with pytest.raises(errors.ExistsError, match=r"1 transition of .* resume=True"):
        EpisodeStore(3, 200, path=folder)
    with pytest.raises(errors.ArgumentError, match="tasks=3, steps_per_task=200, not tasks=2, "):
        EpisodeStore(2, 300, path=folder, resume=True)
    with EpisodeStore(3, 200, path=folder, resume=True) as resumed:
        assert numbers_in(resumed.get(receipt)) == [0]
    with pytest.raises(errors.NotFoundError, match="steps_per_task"):
        EpisodeStore(path=folder.with_name("none"))


def test_a_receipt_of_another_store_is_refused(store):
    with EpisodeStore(3, 200, store_as={"action": "float16"}) as other:
        own, foreign = store.add(0, collected([1])), other.add(0, collected([10]))
        assert (own[:3], other.get(foreign).lengths) == (foreign[:3], [6])
    with pytest.raises(errors.ArgumentError, match="not from the store"):
        store.get(foreign)


def test_bad_input_is_named_and_stores_nothing(store):
    receipt = store.add(0, collected([1, 2]))

    def changed(**changes):
        return SimpleNamespace(**vars(collected([1, 2])) | changes)

    without = collected([1])
    del without.advantages
    for task, batch, error, words in [
        (3, changed(), errors.ArgumentError, "at most 2"),
        ({"goal": 1}, changed(), errors.ArgumentError, "task's number"),
        (0, without, errors.ArgumentError, "advantages"),
        (0, changed(lengths=[6, 0]), errors.ArgumentError, "at least 1"),
        (0, changed(lengths=[]), errors.ArgumentError, "one episode"),
        (0, changed(lengths=[7, 2]), errors.SchemaError, "lengths"),
        (0, changed(rewards=torch.zeros(6, 2, 1)), errors.SchemaError, "reward"),
        (0, collected([1], action_shape=(5,)), errors.SchemaError, "action"),
        (0, collected(range(50)), errors.ArgumentError, "steps_per_task"),
    ]:
        with pytest.raises(error, match=words):
            store.add(task, batch)
    assert len(store.mmbuf) == 8
    for wrong in (0, receipt._replace(stop=3)):
        with pytest.raises(errors.ArgumentError):
            store.get(wrong)
    for call in (store.get(receipt).append, store.get(receipt).compute_advantages):
        with pytest.raises(errors.UnsupportedError):
            call(None)


def test_a_temporary_store_takes_the_options_and_goes_with_its_owner():
    with pytest.raises(errors.ArgumentError, match="steps_per_task"):
        EpisodeStore(3)
    store = EpisodeStore(1, 50, device="meta", store_as="float16")
    batch, path = store.get(store.add(0, collected([1]))), store.mmbuf.path
    assert {getattr(batch, name).device.type for name in TENSORS} == {"meta"}
    assert (store.mmbuf.read()["obs"] == episodes([1]).observations[:, 0].half().numpy()).all()
    del store
    assert not path.exists()
