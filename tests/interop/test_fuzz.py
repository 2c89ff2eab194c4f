import pickle

import pytest
import torch
from pickle_fuzz import fuzz, samples
from rollouts import rollout


@pytest.mark.parametrize("seed", [1, 2])
def test_damaged_pickles(tmp_path, seed):
    tensors = {name: torch.tensor(array) for name, array in rollout().items()}
    outcomes = fuzz(tmp_path / "x.pkl", [*samples(), pickle.dumps(tensors)], 6000, seed)
    assert min(outcomes["read"], outcomes["refused"]) > 100
