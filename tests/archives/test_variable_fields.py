"""Text, varying arrays, image files, mutable fields and attributes, through exports and back."""

import io
import json

import h5py
import numpy as np
import pytest
from helpers import faults_in, run_python
from PIL import Image

import mmbuf

LAYOUTS = ["flat", "compact"]
OBS = {"cam": ((32, 32, 3), "uint8"), "words": str, "arm": ((2,), "float32")}
SCHEMA = {
    "obs": OBS,
    "next_obs": OBS,
    "action": "int64",
    "reward": "float32",
    "terminated": "bool",
    "points": ((None, 3), "float32"),
    "task": str,
    "latent": ((4,), "float32"),
}


def frame(number, shape=(32, 32, 3)):
    return np.random.default_rng(number).integers(0, 256, shape, np.uint8)


def file_of(pixels, kind="JPEG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def observation(number):
    words = "é→" * (number % 3) + "x" * (number % 4)
    return {"cam": file_of(frame(number)), "words": words, "arm": [number, 0]}


def record(path, rows=23, capacity=100, streams=1):
    """Episodes of five rows, dealt out in turn. Every third has no attributes."""
    options = {"compress": {"obs/cam": "jpeg"}, "mutable": ["latent"], "streams": streams}
    with mmbuf.ReplayBuffer(path, capacity, schema=SCHEMA, **options) as buffer:
        for row in range(rows):
            episode, step = divmod(row, 5)
            labels = {"_attributes": {"seed": episode, "tags": ["a", None]}}
            row_id = buffer.add(
                obs=observation(row + episode),
                next_obs=observation(row + episode + 1),
                action=row,
                reward=1,
                terminated=step == 4,
                points=np.full((row % 4, 3), row),
                task=f"task {episode}",
                latent=np.zeros(4),
                stream=episode % streams,
                **(labels if step == 2 and episode % 3 != 2 else {}),
            )
            if row % 7 == 0:
                buffer.update(row_id, latent=np.full(4, row))
    return path


def contents(path):
    """Each stream's rows, and what its episodes have."""
    with mmbuf.open(path) as buffer:
        rows = [buffer.read(stream=stream) for stream in range(buffer.streams)]
        episodes = buffer.episodes()
    for each in rows:
        del each["_id"]
    del episodes["_episode"], episodes["_start"]
    return rows, episodes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_kinds_of_field_and_attributes_come_back(tmp_path, layout):
    source = record(tmp_path / "a", rows=43, capacity=34, streams=2)  # which cuts episodes off
    mmbuf.export_hdf5(source, tmp_path / "a.h5", layout=layout)
    with mmbuf.import_archive(tmp_path / "a.h5", tmp_path / "b") as copy:
        assert copy.capacity == 34
        assert "seed" in copy.episodes()
    np.testing.assert_equal(contents(tmp_path / "b"), contents(source))


@pytest.mark.parametrize(
    ("layout", "group"), [("flat", "{}observations"), ("compact", "steps/{}obs")]
)
def test_plain_h5py_reads_the_files_and_the_attributes(tmp_path, layout, group):
    mmbuf.export_hdf5(record(tmp_path / "a"), tmp_path / "a.h5", layout=layout)
    with h5py.File(tmp_path / "a.h5") as file:

        def value(name, row):
            start, stop = file[name]["spans"][row]
            return file[name]["values"][start:stop].tobytes()

        own, following = group.format(""), group.format("next_")
        assert value(f"{own}/cam", 6) == value(f"{following}/cam", 5) == observation(7)["cam"]
        assert value(f"{following}/words", 0).decode() == "é→x"
        once = sum(len(observation(number)["cam"]) for number in range(28))
        assert len(file[f"{own}/cam/values"]) == once
        lines = file["mmbuf/episode_attributes"][:].tobytes().splitlines()
    assert len(lines) == 4
    labels = {"seed": 3, "tags": ["a", None]}
    assert json.loads(lines[2]) == {"start": 15, "stop": 20, "attributes": labels}


def labels_by_action(path):
    """Each row's seed, or None."""
    found = {}
    with mmbuf.open(path) as buffer:
        episodes = buffer.episodes()
        for stream, start, length, tags, seed in zip(
            *(episodes[name] for name in ("_stream", "_start", "_length", "tags", "seed")),
            strict=True,
        ):
            actions = buffer.take(np.arange(start, start + length), stream=stream)["action"]
            found |= dict.fromkeys(actions.tolist(), seed if tags else None)
    return found


def expected_labels(rows):
    return {row: None if row // 5 % 3 == 2 else row // 5 for row in rows}


@pytest.mark.parametrize(
    ("options", "rows"), [({"streams": 3}, range(23)), ({"capacity": 7}, range(16, 23))]
)
@pytest.mark.long
def test_rows_keep_their_values_and_attributes_when_dealt_or_cut(tmp_path, options, rows):
    mmbuf.convert(record(tmp_path / "a"), tmp_path / "a.h5", layout="compact", **options)
    mmbuf.convert(tmp_path / "a.h5", tmp_path / "b")
    assert labels_by_action(tmp_path / "b") == expected_labels(rows)
    [whole], _ = contents(tmp_path / "a")
    for dealt in contents(tmp_path / "b")[0]:
        at = dealt["action"]
        for name in ("cam", "words"):
            assert np.array_equal(dealt["next_obs"][name], whole["next_obs"][name][at])
        assert np.array_equal(dealt["points"], whole["points"][at])


@pytest.mark.long
def test_options_follow_their_fields(tmp_path):
    options = {"rename": {"obs/cam": "eye", "latent": "z"}, "fields": ["eye", "next_eye", "z"]}
    mmbuf.convert(record(tmp_path / "a"), tmp_path / "b", **options)
    assert settings(tmp_path / "b") == ({"eye": "jpeg"}, ["z"])
    assert files_in(tmp_path / "b", "eye")[0] == observation(0)["cam"]


def settings(folder):
    manifest = json.loads((folder / "mmbuf.json").read_text())
    return manifest["compress"], manifest["mutable"]


def files_in(source, name):
    mmbuf.convert(source, path := source.with_name("files.h5"), overwrite=True)
    with h5py.File(path) as file:
        return [file[name]["values"][slice(*span)].tobytes() for span in file[name]["spans"]]


@pytest.mark.long
def test_compress_changes_only_what_it_names(tmp_path):
    source, target = record(tmp_path / "a", rows=6), tmp_path / "b"

    def converted(compress, **options):
        mmbuf.convert(source, target, compress=compress, overwrite=True, **options)
        np.testing.assert_equal(contents(target), contents(source))
        return settings(target)

    assert converted(False) == (False, ["latent"])
    assert converted({"obs/cam": "png"}, mutable=["reward"]) == ({"obs/cam": "png"}, ["reward"])
    assert files_in(target, "observations/cam")[0] == observation(0)["cam"]
    assert converted({"obs/arm": "lz4"})[0] == {"obs/cam": "jpeg", "obs/arm": "lz4"}
    assert converted("lz4")[0].items() >= {"obs/cam": "jpeg", "obs/arm": "lz4"}.items()


def save_frames(path, shape, dtype="uint8", **others):
    frames = np.stack([frame(number, shape) for number in range(4)]).astype(dtype)
    np.savez(path, obs=frames[:-1], next_obs=frames[1:], action=[0, 1, 2], **others)
    return frames


def test_a_flat_export_encodes_arrays(tmp_path):
    frames = save_frames(tmp_path / "a.npz", (3, 8, 10))
    mmbuf.convert(tmp_path / "a.npz", tmp_path / "a.h5", compress={"obs": "png"})
    assert files_in(tmp_path / "a.h5", "next_observations")[2].startswith(b"\x89PNG")
    with mmbuf.import_archive(tmp_path / "a.h5", tmp_path / "b") as copy:
        assert np.array_equal(copy.read()["next_obs"], frames[1:])
        assert copy.capacity == "unlimited"
    with pytest.raises(mmbuf.errors.ArgumentError, match="take only jpeg and png"):
        mmbuf.convert(tmp_path / "a.npz", tmp_path / "b.h5", compress={"obs": "lz4"})


def test_a_merge_loses_nothing_of_sources_that_are_stored_otherwise(tmp_path):
    file, pixels = file_of(frame(0)), frame(1)
    cam = {"cam": OBS["cam"], "z": "float32"}
    schema = cam | {"task": str, "tokens": ((None,), "int16")}
    with mmbuf.ReplayBuffer(tmp_path / "a", 5, schema=schema, compress={"cam": "jpeg"}) as first:
        first.add(cam=file, z=0, task="a long task", tokens=[1], _attributes={"by": "a"})
        decoded = first.read()["cam"][0]
    schema = cam | {"task": "U2", "tokens": ((2,), "int32")}
    with mmbuf.ReplayBuffer(tmp_path / "b", 5, schema=schema, mutable=["z"]) as second:
        second.add(cam=pixels, z=1, task="go", tokens=[2, 10**6], _attributes={"by": "b"})
    sources = [tmp_path / "a", tmp_path / "b"]
    with mmbuf.import_archive(sources, tmp_path / "c") as merged:
        rows = merged.read()
        assert merged.episodes()["by"].tolist() == ["a", "b"]
    assert np.array_equal(rows["cam"], [decoded, pixels])
    assert rows["task"].tolist() == ["a long task", "go"]
    assert rows["tokens"].tolist() == [[1, 0], [2, 10**6]]
    assert settings(tmp_path / "c") == ({"cam": "png"}, ["z"])
    mmbuf.convert(sources, tmp_path / "d", compress={"cam": "jpeg"})
    kept, encoded = files_in(tmp_path / "d", "cam")
    assert (kept, encoded[:2]) == (file, b"\xff\xd8")


@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    [((8, 12), "uint16", 0), ((8, 12, 4), "uint8", 0), ((4, 8, 12), "float32", 1)],
)
def test_resize_scales_each_channel(tmp_path, shape, dtype, axis):
    frames = save_frames(tmp_path / "a.npz", shape, dtype)
    with mmbuf.import_archive(tmp_path / "a.npz", tmp_path / "b", resize={"obs": (4, 3)}) as copy:
        found = np.moveaxis(copy.read()["next_obs"][2], (axis, axis + 1), (0, 1))
    plane = np.moveaxis(frames[3], (axis, axis + 1), (0, 1)).reshape(8, 12, -1)[..., 0]
    expected = Image.fromarray(plane.astype("float32")).resize((3, 4), Image.BILINEAR)
    np.testing.assert_allclose(found.reshape(4, 3, -1)[..., 0], expected, atol=1)


@pytest.mark.long
def test_resize_encodes_files_again_and_refuses_what_is_no_image(tmp_path):
    source = record(tmp_path / "a", rows=6)
    mmbuf.convert(source, tmp_path / "b", resize={"obs/cam": (12, 8)})
    with Image.open(io.BytesIO(files_in(tmp_path / "b", "next_observations/cam")[5])) as image:
        assert (image.format, image.height, image.width) == ("JPEG", 12, 8)
    for resize, why in [
        ({"obs": (2, 2)}, "cannot scale 'obs/words'"),
        ({"eye": (2, 2)}, "unknown field 'eye'"),
        ({"obs/cam": "2x2"}, "resize must be a dict"),
        ({"obs/cam": (0, 2)}, "a height in resize"),
    ]:
        with pytest.raises(mmbuf.errors.Error, match=why):
            mmbuf.convert(source, tmp_path / "c", resize=resize)


@pytest.mark.long
def test_the_minari_layout_holds_all_but_varying_arrays(tmp_path):
    source, target = record(tmp_path / "a", rows=12, capacity=11), tmp_path / "minari"
    with pytest.raises(mmbuf.errors.ArgumentError, match="no place for 'points'"):
        mmbuf.export_hdf5(source, target, layout="minari")
    fields = SCHEMA.keys() - {"points"}
    mmbuf.convert(source, target, layout="minari", fields=fields)
    mmbuf.convert(target, tmp_path / "b")
    [expected], episodes = contents(source)
    del expected["points"], expected["_length"]
    np.testing.assert_equal(contents(tmp_path / "b"), ([expected], episodes))
    assert settings(tmp_path / "b") == ({"obs/cam": "jpeg"}, ["latent"])
    main = target / "data/main_data.hdf5"
    main.write_bytes(main.read_bytes().replace(b"task 1", b"task 7"))
    assert "does not match its checksum" in faults_in(target)[0]


@pytest.mark.long
def test_parts_keep_their_size_and_each_has_its_episodes_attributes(folder, tmp_path):
    random = np.random.default_rng(0)
    with mmbuf.ReplayBuffer(folder, 99, schema={"blob": ((None,), "uint8")}) as buffer:
        for episode, sizes in enumerate([[9, 200_000, 0, 200_000, 250_000], [150_000, 1]]):
            labels = {"noise": random.bytes(20_000).hex(), "number": episode}
            blobs = [random.integers(0, 256, size, np.uint8) for size in sizes]
            buffer.extend(blob=blobs, _first=np.arange(len(sizes)) == 0, _attributes=labels)
    with pytest.raises(mmbuf.errors.ArgumentError, match="cannot hold one transition"):
        mmbuf.export_hdf5(folder, tmp_path / "parts", part_size="300kB")
    mmbuf.export_hdf5(folder, tmp_path / "parts", part_size="500kB")
    parts = list((tmp_path / "parts").iterdir())
    assert len(parts) > 2
    for part in parts:
        assert part.stat().st_size <= 500_000
        with h5py.File(part) as file:
            assert b'"start": 0' in file["mmbuf/episode_attributes"][:20].tobytes()
    mmbuf.convert(tmp_path / "parts", tmp_path / "b")
    np.testing.assert_equal(contents(tmp_path / "b"), contents(folder))


@pytest.mark.long
def test_large_values_and_attributes_stay_within_the_least_budget(tmp_path):
    code = """
        from mmbuf.cli.meter import PeakMemory
        home = Path(sys.argv[1])
        for name, episodes in (("small", 3), ("large", 40)):
            with mmbuf.ReplayBuffer(home / name, 10**4, schema={"text": str}) as buffer:
                for number in range(episodes):
                    texts = [f"{number} {row}" * 75_000 for row in range(4)]
                    labels = {"xml": str(number) * 400_000}
                    buffer.extend(text=texts, _first=np.arange(4) == 0, _attributes=labels)
            meter = PeakMemory()
            mmbuf.convert(home / name, home / f"{name}.h5", memory="32MB", streams=2)
            mmbuf.convert(home / f"{name}.h5", home / f"{name}-copy", memory="32MB")
        print(meter.growth())
    """
    assert int(run_python(code, tmp_path)) < 32_000_000


def test_files_are_not_deflated_and_still_have_checksums(folder, tmp_path):
    files = [file_of(frame(number, (200, 200, 3)), "PNG") for number in range(3)]
    with mmbuf.ReplayBuffer(folder, 9, compress={"cam": "png"}) as buffer:
        buffer.extend(cam=files)
    assert files_in(folder, "cam") == files
    path = tmp_path / "files.h5"
    assert not faults_in(path)
    stored = path.read_bytes()
    assert len(stored) < 1.1 * sum(map(len, files))
    at = stored.index(files[1]) + 999
    path.write_bytes(stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :])
    assert "is damaged" in faults_in(path)[0]
