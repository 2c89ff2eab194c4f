import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from helpers.pickle_fuzz import fuzz, samples
from helpers.rollouts import rollout


@pytest.mark.parametrize("seed", [1, 2])
def test_damaged_pickles(tmp_path, seed):
    warnings.filterwarnings("ignore", ".*an episode of its own")  # A damaged value is a break.
    tensors = {name: torch.tensor(array) for name, array in rollout().items()}
    outcomes = fuzz(tmp_path / "x.pkl", [*samples(), pickle.dumps(tensors)], 4000, seed)
    assert min(outcomes["read"], outcomes["refused"]) > 100


def test_damaged_npz_files(tmp_path):
    originals = []
    for save in (np.savez, np.savez_compressed):
        for members in (rollout(), {"safe": True, "version": 1, "Nstep": False, "data": rollout()}):
            save(file := io.BytesIO(), **members)
            originals.append(file.getvalue())
    assert fuzz(tmp_path / "x.npz", originals, 1500, seed=3)["refused"] > 100
