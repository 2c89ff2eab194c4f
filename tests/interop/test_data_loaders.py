"""`Dataset` under PyTorch and Grain, and the pages that need those."""

import multiprocessing

import grain
import numpy as np
import pytest
from helpers import assert_same, steps
from helpers.examples import PAGES_WITH_FRAMEWORKS, run_examples
from torch.utils.data import DataLoader, DistributedSampler

import mmbuf

OFFSETS = {"obs": [-1, 0], "action": range(3)}


@pytest.fixture
def data(buffer):
    """Of transitions 0 to 44, whose writer is still open and has gone on."""
    buffer.extend(steps(0, 45))
    data = mmbuf.Dataset(buffer, offsets=OFFSETS)
    buffer.extend(steps(45, 60))
    return data


def assert_is_an_epoch(batches):
    obs, action = (np.concatenate([batch[name] for batch in batches]) for name in OFFSETS)
    order, own = action[:, 0].argsort(), np.arange(45)[:, np.newaxis]
    first = own // 10 * 10
    assert_same(action[order], np.minimum(own + range(3), np.minimum(first + 9, 44)))
    assert_same(obs[order], steps(0, 45)["obs"][np.maximum(own + OFFSETS["obs"], first)])


@pytest.mark.parametrize("page", PAGES_WITH_FRAMEWORKS, ids=lambda page: page.name)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    run_examples(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_epoch_of_a_worker_has_each_row_once(data, method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"there is no {method} here")
    workers = {"num_workers": 1, "multiprocessing_context": method, "persistent_workers": True}
    loader = DataLoader(data, 8, shuffle=True, **workers)
    for _epoch in range(2):
        assert_is_an_epoch(list(loader))


def test_ranks_share_an_epoch(data):
    samplers = [DistributedSampler(data, num_replicas=3, rank=rank) for rank in range(3)]
    assert_is_an_epoch([batch for each in samplers for batch in DataLoader(data, 4, sampler=each)])


def test_grain_s_threads_share_a_data_set(data):
    shuffled = grain.MapDataset.source(data).shuffle(seed=0)
    assert_is_an_epoch(list(shuffled.to_iter_dataset(grain.ReadOptions(num_threads=4)).batch(8)))
