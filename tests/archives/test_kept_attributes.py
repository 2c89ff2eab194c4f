"""The user's JSON goes wherever the rows do."""

import json

import h5py
import numpy as np
import pytest
from helpers import steps

import mmbuf
from mmbuf.cli.main import main

# The last is more than the 64 kB that an HDF5 object's header can hold.
VALUES = {"task": "举起", "seeds": [1, 2**70, None], "env": {"dt": 0.1}, "xml": "<a/>" * 20_000}


@pytest.fixture
def saved(folder):
    with mmbuf.ReplayBuffer(folder, 40) as buffer:
        buffer.extend(steps(0, 40))
        buffer.set_attributes(VALUES)
    return folder


def attributes_of(source, tmp_path, **options):
    with mmbuf.import_archive(source, tmp_path / "copy", overwrite=True, **options) as copy:
        return copy.attributes


@pytest.mark.parametrize("layout", ["flat", "compact", "minari"])
def test_they_survive_an_export(saved, tmp_path, layout):
    mmbuf.export_hdf5(saved, tmp_path / "export", layout=layout)
    assert attributes_of(tmp_path / "export", tmp_path) == VALUES


def test_other_readers_find_them(saved, tmp_path):
    odd = {"fps": 30, "gains": [[0.5, 1]], "nul": "a\0", "mmbuf": 1, "": 2, "env_spec": "Pong-v0"}
    with mmbuf.open(saved, "r+") as buffer:
        buffer.set_attributes(odd | {"author": "Ada"})
    mmbuf.export_hdf5(saved, tmp_path / "x.h5")
    with h5py.File(tmp_path / "x.h5") as file:
        found = dict(file.attrs)
    assert (found["task"], found["xml"], found["fps"]) == ("举起", VALUES["xml"], 30)
    assert found["gains"].tolist() == [[0.5, 1]]
    for name in ("seeds", "env", "nul"):
        assert json.loads(found[name]) == (VALUES | odd)[name]
    assert attributes_of(tmp_path / "x.h5", tmp_path).items() >= odd.items()
    mmbuf.export_hdf5(saved, tmp_path / "minari", layout="minari")
    metadata = json.loads((tmp_path / "minari/data/metadata.json").read_bytes())
    assert metadata.items() >= (VALUES | {"author": ["Ada"]}).items()
    assert "env_spec" not in metadata  # Minari could not parse it.


def test_only_the_first_part_of_an_export_has_them(folder, tmp_path):
    with mmbuf.ReplayBuffer(folder, 300) as buffer:
        buffer.extend(noise=np.random.default_rng(0).integers(0, 256, (300, 5000), np.uint8))
        buffer.set_attributes(VALUES)
        mmbuf.export_hdf5(buffer, tmp_path / "parts", part_size="1MB")
    with h5py.File(tmp_path / "parts/part-00001.h5") as file:
        assert json.loads(file.attrs["mmbuf"])["attributes"] == {}
    assert attributes_of(tmp_path / "parts", tmp_path) == VALUES


@pytest.mark.parametrize(
    "options", [{}, {"capacity": 7}, {"streams": 2}, {"rename": {"obs": "x"}, "fields": ["x"]}]
)
def test_they_survive_a_copy_of_a_buffer_or_a_checkpoint(saved, tmp_path, options):
    mmbuf.checkpoint(saved, tmp_path / "checkpoint")
    mmbuf.convert(tmp_path / "checkpoint", tmp_path / "x.h5", **options)
    assert attributes_of(tmp_path / "x.h5", tmp_path) == VALUES
    for source in (saved, tmp_path / "checkpoint"):
        assert attributes_of(source, tmp_path, **options) == VALUES


def test_a_merge_keeps_those_that_are_not_disputed(saved, tmp_path):
    with mmbuf.import_archive(saved, tmp_path / "other") as other:
        other.set_attributes({"task": "push", "best": float("nan")})
    with pytest.warns(UserWarning, match="on which the sources differ: task$"):
        merged = attributes_of([saved, tmp_path / "other"], tmp_path)
    assert np.isnan(merged.pop("best"))
    assert merged == {name: VALUES[name] for name in ("seeds", "env", "xml")}


def test_damage_is_reported_and_not_copied(saved, tmp_path, capsys):
    file = saved / "attributes.json"
    file.write_bytes(file.read_bytes().replace(b"0.1", b"0.2"))
    assert main(["verify", str(saved)]) == 1
    assert "attributes.json is damaged" in capsys.readouterr().out
    with pytest.raises(mmbuf.errors.FormatError, match=r"attributes\.json is damaged"):
        mmbuf.export_hdf5(saved, tmp_path / "x.h5")


@pytest.mark.parametrize("rows", [0, 3])
def test_info_shows_them_as_text(buffer, tmp_path, capsys, rows):
    values = VALUES | {"a\nb\x1b[2J": "\x9b\u202e\r"}
    if rows:
        buffer.extend({"key\x1b[H": np.arange(rows)})
    buffer.set_attributes(values)
    mmbuf.checkpoint(buffer, tmp_path / "checkpoint")
    for path in (buffer.path, tmp_path / "checkpoint"):
        assert main(["info", str(path)]) == 0
        lines = capsys.readouterr().out.split("\n")
        assert '  task: "举起"' in lines
        assert r'  a\nb\x1b[2J: "\x9b\u202e\r"' in lines
        assert all(line.isprintable() and len(line) < 300 for line in lines)
        assert main(["info", str(path), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["attributes"] == values
