"""The folder as `docs/format.md` describes it, and what happens when it is damaged."""

import json
import shutil
import struct

import lz4.block
import numpy as np
import pytest
import xxhash
from helpers import assert_genuine, assert_same, plain, snapshot, steps, video

import mmbuf
from mmbuf import errors
from mmbuf.storage.format.documents import checksum


def read_record(folder, number, stream, record):
    """Written from the format's description, with nothing of mmbuf's."""
    logs = json.loads((folder / "mmbuf.json").read_text())["logs"]
    log = logs[number]
    block, index = divmod(record, log["block_records"])
    table = np.load(folder / "blocks-0.npy")
    (streams, *rings), entries = table[: 1 + len(logs)], table[1 + len(logs) :]
    entry = streams * (sum(rings[:number]) + block % rings[number]) + stream
    segment, slot = divmod(int(entries[entry]) - 1, log["segment_blocks"])
    name = f"frames{number}" if number else "steps"
    return np.load(folder / f"segments/{name}-{segment:04}.npy", "r")[slot, index].tobytes()


def test_another_reader_can_follow_the_description(folder):
    with mmbuf.ReplayBuffer(folder, 6000, streams=2) as buffer:
        for start in range(0, 9000, 500):
            for stream in range(2):
                buffer.extend(steps(start, start + 500), stream=stream)
            buffer.flush()
    assert np.load(folder / "state.npy")[2, :4].tolist() == [9000, 9000, 6000, 0]
    for position in range(6000, 9000, 7):
        step = read_record(folder, 0, 1, position)
        checksum, flags, recovery_count, pointer, action, reward, *ends = struct.unpack(
            "<IBB6sqf??", step
        )
        first, bits = divmod(int.from_bytes(pointer, "little"), 4)
        frames = [read_record(folder, 1, 1, first + part) for part in range(2)]
        expected = steps(position, position + 1)
        assert first == position + position // 10  # Each episode adds one frame more than rows.
        assert bits == (position % 10 > 0)
        assert frames == [expected["obs"].tobytes(), expected["next_obs"].tobytes()]
        assert (action, reward, recovery_count) == (position, position / 2, 0)
        assert flags == (position % 10 == 0) + 2 * any(ends) + 4 * ends[0]
        total = 1 << 47 | position
        for piece in (step[4:], *frames):
            total = (total * 0x9E3779B185EBCA87 + xxhash.xxh64_intdigest(piece)) % 2**64
        assert checksum == total >> 32


def test_another_reader_can_follow_a_compressed_log(folder):
    added = video(50, (4, 20, 20))
    with mmbuf.ReplayBuffer(folder, 50, frame_stack=4, compress="lz4") as buffer:
        buffer.extend(added)
    for position in (0, 1, 49):
        link, size = struct.unpack_from("<QI", read_record(folder, 0, 0, position), 6)
        stored, frames = b"".join(read_record(folder, 1, 0, link // 4 + n) for n in range(size)), []
        while stored:
            end = 4 + int.from_bytes(stored[:4], "little")
            frames.append(lz4.block.decompress(stored[4:end], 400))
            stored = stored[end:]
        assert b"".join(frames[:4]) == added["obs"][position].tobytes()
        assert b"".join(frames[4 if link & 2 else 1 :]) == added["next_obs"][position].tobytes()


def test_a_log_goes_on_in_further_segments(folder, monkeypatch):
    monkeypatch.setattr("mmbuf.storage.format.planning._SEGMENT_BYTES", 1 << 16)
    with mmbuf.ReplayBuffer(folder, 20_000, memory="32MB") as buffer, mmbuf.open(folder) as reader:
        for start in range(0, 50_000, 5000):
            buffer.extend(steps(start, start + 5000, 100))
            assert_genuine(reader.sample(100), 100)
        assert_same(plain(buffer.read()), steps(30_000, 50_000, 100))
    assert 6 < len(list((folder / "segments").iterdir())) < 40


def edit_manifest(folder, change):
    content = json.loads((folder / "mmbuf.json").read_text())
    change(content)
    (folder / "mmbuf.json").write_text(json.dumps(content | {"checksum": checksum(content)}))


def test_a_newer_version_is_refused(closed):
    edit_manifest(closed, lambda content: content.update(version=3))
    before = snapshot(closed)
    with pytest.raises(errors.FormatError, match=r"version 3.*upgrade"):
        mmbuf.ReplayBuffer(closed)
    assert snapshot(closed) == before


FILES = ["mmbuf.json", "state.npy", "blocks-0.npy", "segments/steps-0000.npy"]


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("kept", [None, 0, 0.5])
@pytest.mark.parametrize("name", [*FILES, "segments/frames1-0000.npy", "written-1.npy"])
def test_a_missing_or_cut_off_file_is_an_error(closed, name, kept, mode):
    content = (closed / name).read_bytes()
    (closed / name).unlink()
    if kept is not None:
        (closed / name).write_bytes(content[: int(len(content) * kept)])
    before = snapshot(closed)
    with pytest.raises(errors.FormatError):
        mmbuf.open(closed, mode)
    assert snapshot(closed) == before


def test_a_damaged_row_is_named_when_read_or_exported(closed, tmp_path):
    np.load(closed / "segments/frames1-0000.npy", "r+").reshape(-1, 12)[1100, 5] ^= 1
    with mmbuf.open(closed) as buffer:
        for read in (buffer.read, lambda: mmbuf.export_hdf5(buffer, tmp_path / "x.h5")):
            with pytest.raises(errors.FormatError, match=r"transition 1000 .*check"):
                read()
        assert_genuine(buffer.read(1001))
    assert [path.name for path in tmp_path.iterdir()] == ["replay"]


def assert_right_or_refused(folder):
    try:
        with mmbuf.open(folder, "r+") as buffer:
            assert_same(plain(buffer.read()), steps(0, 5000))
            buffer.extend(steps(5000, 5100))
            assert_genuine(buffer.sample(10))
    except errors.FormatError:
        return False
    return True


@pytest.mark.parametrize("name", FILES[:3])
def test_damaged_metadata_never_misleads(closed, tmp_path, name):
    random, outcomes = np.random.default_rng(0), []
    for _ in range(60):
        copy = shutil.copytree(closed, tmp_path / "copy", dirs_exist_ok=True)
        content = bytearray((copy / name).read_bytes())
        start = {"mmbuf.json": 0, "state.npy": 4096 + 64, "blocks-0.npy": 4096}[name]
        busy = np.flatnonzero(content[start:])
        if name == "blocks-0.npy":  # Two thirds of it are rebuilt by the first writer.
            busy = busy[busy < (len(content) - start) // 3]
        at = start + random.choice(busy) + random.integers(4)
        content[min(at, len(content) - 1)] ^= 1 << random.integers(8)
        (copy / name).write_bytes(content)
        outcomes.append(assert_right_or_refused(copy))
    assert outcomes.count(False) > 30


@pytest.mark.parametrize("value", [-1, 0, 3, 1 << 20, 1 << 70, 2.0, "8", None, [], True])
@pytest.mark.parametrize(
    "key",
    ["record_bytes", "frame_bytes", "depth", "block_records", "ring_blocks", "paired", "fields"],
)
@pytest.mark.long
def test_a_layout_with_a_valid_checksum_is_still_checked(closed, key, value):
    edit_manifest(closed, lambda content: content["logs"][1].update({key: value}))
    is_harmless = (key, value) == ("ring_blocks", 1 << 20)  # The table has its own sizes.
    assert assert_right_or_refused(closed) == (is_harmless or (key == "paired" and value is True))
