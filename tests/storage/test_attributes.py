"""The user's JSON, kept with a buffer."""

import numpy as np
import pytest

import mmbuf
from mmbuf import errors


def test_values_are_merged_by_name_and_last(buffer):
    assert buffer.attributes == {}
    buffer.set_attributes({"step": np.int64(7), "tasks": [{"goal": np.ones(2)}]})
    with mmbuf.open(buffer.path, "r+") as other:
        other.set_attributes({"step": 8, "name {0}": "é"})
    expected = {"step": 8, "tasks": [{"goal": [1.0, 1.0]}], "name {0}": "é"}
    buffer.attributes.clear()
    assert buffer.attributes == expected
    buffer.clear()
    buffer.close()
    with mmbuf.open(buffer.path) as reader:
        assert reader.attributes == expected
        with pytest.raises(errors.ReadOnlyError):
            reader.set_attributes({"step": 9})


@pytest.mark.parametrize(
    ("values", "cause"),
    [([1], "a dict"), ({1: 2}, "keys are text"), ({"a": {1}}, "JSON"), ({"a": "x" * 2**22}, "MB")],
)
def test_what_is_refused_changes_nothing(buffer, values, cause):
    buffer.set_attributes({"a": 1})
    with pytest.raises(errors.ArgumentError, match=cause):
        buffer.set_attributes(values)
    assert buffer.attributes == {"a": 1}


def test_an_edited_file_is_damaged(buffer):
    buffer.set_attributes({"step": 17})
    path = buffer.path / "attributes.json"
    path.write_text(path.read_text().replace('"step": 17', '"step": 18'))
    with pytest.raises(errors.FormatError, match="checksum"):
        _ = buffer.attributes
