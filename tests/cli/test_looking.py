"""Listing, measuring, plotting and choosing episodes with the command."""

import json

import numpy as np
import pytest
from helpers import assert_same, steps

import mmbuf
from mmbuf.archives.source import MemoryPlan
from mmbuf.cli.main import main


@pytest.fixture
def labelled(folder):
    """Half of episode 0, two whole ones, and the start of another."""
    schema = {"cam": ((16, 16, 3), "uint8"), "points": ((None, 2), "float32"), "note": str}
    schema |= {name: (rows.shape[1:], rows.dtype) for name, rows in steps(0, 1).items()}
    with mmbuf.ReplayBuffer(folder, 28, schema=schema, compress={"cam": "png"}) as buffer:
        buffer.extend(
            steps(0, 33),
            cam=np.broadcast_to(np.arange(33).reshape(-1, 1, 1, 1) * [7, 1, 0], (33, 16, 16, 3)),
            points=[np.full((n % 3, 2), n) for n in range(33)],
            note=["a"] * 33,
        )
        buffer.set_attributes({"success": True, "task": "lift: 1"}, episode=1)
        yield buffer


def facts(capsys, *words):
    capsys.readouterr()
    assert main(["info", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("batch_bytes", [1, 600])
def test_episodes_and_statistics_are_the_buffer_s(
    labelled, tmp_path, capsys, monkeypatch, batch_bytes
):
    mmbuf.export_hdf5(labelled, tmp_path / "x.h5")
    monkeypatch.setattr(MemoryPlan, "batch_bytes", batch_bytes)
    table = labelled.episodes()
    for source, only in ((labelled.path, None), (tmp_path / "x.h5", None), (labelled.path, 1)):
        found = facts(capsys, source, "--statistics", f"--episode={only}" if only else "--episodes")
        rows = slice(1, 2) if only else slice(None)
        for key in ("_episode", "_stream", "_length", "_return", "_complete", "_terminated"):
            assert [entry[key] for entry in found["episode_table"]] == table[key][rows].tolist()
        expected = labelled.statistics(episodes=only and [only])
        assert found["statistics"].keys() == expected.keys()
        for path, values in expected.items():
            for name, array in values.items():
                np.testing.assert_allclose(found["statistics"][path][name], array)


def test_the_text_has_a_line_for_each_episode_and_component(labelled, capsys):
    assert main(["info", str(labelled.path), "--episodes", "--statistics"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert '1 0 10 72.5 truncated success=true task="lift: 1"' in lines
    assert any(line.startswith("cam[1] 7,168 5 32 18.5 ") for line in lines)


@pytest.mark.parametrize(
    "choice",
    [
        ["--episodes", "1"],
        ["--episodes", "0-1,3", "--where", "success=True"],
        ["--where", "success=1,task=lift: 1"],
    ],
)
def test_the_flags_choose_and_add(labelled, tmp_path, choice):
    added = '--add logp=0.0,h=1:2x3:float16 --add from="a:b,c=d" --mutable h'
    assert main(["convert", str(labelled.path), str(tmp_path / "x"), *choice, *added.split()]) == 0
    with mmbuf.open(tmp_path / "x") as copy:
        rows = copy.read()
    assert (rows["action"].tolist(), rows["from"][0]) == ([*range(10, 20)], "a:b,c=d")
    assert_same(rows["logp"], np.zeros(10, np.float32))
    assert_same(rows["h"], np.ones((10, 2, 3), np.float16))


@pytest.mark.slow
def test_an_episode_plays(labelled, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    from PIL import Image, ImageSequence

    facts(capsys, labelled.path, "--episode", 2, "--plot", tmp_path / "x.svg")
    assert "step 9" in (tmp_path / "x.svg").read_text("utf-8")
    facts(capsys, labelled.path, "--episode", 2, "--plot", tmp_path / "x.gif")
    with Image.open(tmp_path / "x.gif") as film:
        middle = film.width // 2, film.height // 5
        reds = [each.convert("RGB").getpixel(middle)[0] for each in ImageSequence.Iterator(film)]
    np.testing.assert_allclose(reds, 7 * np.arange(20, 30), atol=3)
