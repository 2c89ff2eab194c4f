import os
import pickle
import sys

import numpy as np
import pytest
from helpers import assert_same
from helpers.pickle_fuzz import fuzz, samples
from helpers.rollouts import Read, marked, rollout

from mmbuf import errors
from mmbuf.archives.containers.pickle_arrays import array_of
from mmbuf.archives.containers.pickle_parser import Pickle
from mmbuf.archives.containers.raw import in_memory


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_is_called_or_imported(tmp_path):
    rows, trace = rollout(), tmp_path / "trace"
    data = pickle.dumps(rows | {"call": MakesAFolder(trace)}, 3)
    (tmp_path / "x.pkl").write_bytes(data[:-2] + b"X\x01\0\0\0ycthis\ns\nu.")
    read = Read(tmp_path / "x.pkl")
    assert_same(read.rows, marked(rows))
    assert "left out, as not data of each step: call, y" in read.notes
    assert not trace.exists()
    assert "this" not in sys.modules
    pickle.loads(data)
    assert trace.exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "<f2", "<c8", "<U3", "S2"])
def test_arrays_come_out_as_pickle_gives_them(protocol, dtype):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype)
    for each in (array, array.T, array[:, ::2], array[1, 1, 1, ...]):
        found = array_of(Pickle(in_memory("", pickle.dumps(each, protocol))).load())
        assert found.shape == each.shape
        assert (found == each).all()


@pytest.mark.parametrize("protocol", [3, 4])
def test_an_object_from_far_back_is_found_again(protocol):
    shared = np.arange(3)
    data = pickle.dumps({"a": shared, "b": list(map(str, range(9000))), "c": shared}, protocol)
    found = Pickle(in_memory("", data)).load()
    assert found["c"] is found["a"]
    assert found["b"].items is None


def test_protocol_2_is_named(tmp_path):
    (tmp_path / "x.pkl").write_bytes(pickle.dumps(rollout((500, 500)), 2))
    with pytest.raises(errors.FormatError, match="protocol 2"):
        Read(tmp_path / "x.pkl")


def test_a_dict_that_holds_itself_many_times(tmp_path):
    loop = {}
    loop.update(dict.fromkeys("abcdefgh", loop))
    (tmp_path / "x.pkl").write_bytes(pickle.dumps(loop))
    with pytest.raises(errors.FormatError, match="too many members"):
        Read(tmp_path / "x.pkl")


@pytest.mark.filterwarnings("ignore:.*an episode of its own")
def test_damaged_pickles(tmp_path):
    outcomes = fuzz(tmp_path / "x.pkl", samples(), 200, seed=0)
    assert min(outcomes["read"], outcomes["refused"]) > 5
