import json
import os
import shutil

import pytest
from helpers import IS_LINUX

import mmbuf
from mmbuf.cli.main import main
from mmbuf.storage.system import medium

STAGES = ["add", "extend", "sample, cached", "sample, uncached", "export", "import"]


def bench(folder, *flags):
    return main(["bench", str(folder), "--size", "300kB", "--seconds", "0.02", *flags])


def test_it_measures_the_users_shapes_and_cleans_up(tmp_path, capsys):
    flags = "--obs", "pixels=4x8x8:uint8", "--obs", "joints=7", "--frame-stack", "obs/pixels=1"
    assert bench(tmp_path, *flags, "--batch", "16", "--memory", "none", "--json") == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["transition_bytes"], facts["batch"]) == (2 * (256 + 28) + 24 + 4 + 2, 16)
    assert (facts["transitions"], facts["memory_bytes"]) == (300_000 // 598, None)
    assert list(facts["stages"]) == STAGES
    drawn = facts["stages"]["sample, cached"]
    assert drawn["bytes_per_second"] == pytest.approx(598 * drawn["rows_per_second"])
    assert 0 < drawn["median_seconds"] <= drawn["slowest_percent_seconds"]
    if not IS_LINUX or medium(tmp_path) == "memory":
        assert facts["stages"]["sample, uncached"] is None
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--workload=small", "--store-as=float16"],
        ["--workload=atari", "--compress=lz4"],
        ["--obs=16x16x3:uint8", "--compress=obs=jpeg"],
    ],
)
def test_each_preset_gives_a_table_and_a_plot(tmp_path, capsys, flags):
    assert bench(tmp_path, *flags, "--plot", str(tmp_path / "x.png")) == 0
    assert [line[:17].strip() for line in capsys.readouterr().out.splitlines()[3:9]] == STAGES
    assert os.listdir(tmp_path) == ["x.png"]
    assert (tmp_path / "x.png").read_bytes()[1:4] == b"PNG"


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--obs", "3xx"], "--obs takes"),
        (["--obs", "3:text"], "--obs takes"),
        (["--obs", "3:object"], "--obs takes"),
        (["--obs", "3", "--obs", "a=4"], "once for each"),
        (["--batch", "0"], "at least 1"),
        (["--memory", "1MB"], "at least 32"),
        (["--obs", "5", "--frame-stack", "4"], "frame_stack"),
        (["--size", f"{shutil.disk_usage('.').total * 100}"], "B free; lower --size"),
    ],
)
def test_what_cannot_be_done_is_refused_and_leaves_nothing(tmp_path, capsys, flags, why):
    assert bench(tmp_path, *flags) == 1
    assert why in capsys.readouterr().err
    assert os.listdir(tmp_path) == []


def test_a_wrong_batch_is_noticed(tmp_path, capsys, monkeypatch):
    def swapped(buffer, n, sample=mmbuf.ReplayBuffer.sample):
        batch = sample(buffer, n)
        return {**batch, "next_obs": batch["obs"]}

    monkeypatch.setattr(mmbuf.ReplayBuffer, "sample", swapped)
    assert bench(tmp_path, "--obs", "500") == 1
    assert "next_obs differs from what was added" in capsys.readouterr().err
    assert os.listdir(tmp_path) == []
