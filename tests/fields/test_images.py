"""Images that are kept as JPEG or PNG files, and a codec for each field."""

import io

import numpy as np
import pytest
from helpers import assert_same, faults_in, plain
from PIL import Image

import mmbuf
from mmbuf import errors


def frames(count, shape=(24, 32, 3), dtype="u1"):
    """Smooth ones, as a camera gives, that differ along every axis."""
    slopes = [20 if size <= 4 else 50 / size + axis / size for axis, size in enumerate(shape)]
    ramp = np.tensordot(slopes, np.indices(shape), 1)
    return np.array(
        [(ramp + 7 * (n % 12)) * (np.iinfo(dtype).max // 255) for n in range(count)], dtype
    )


def file_of(frame, codec, **options):
    Image.fromarray(frame).save(file := io.BytesIO(), codec, **options)
    return file.getvalue()


def pixels_of(file):
    return np.asarray(Image.open(io.BytesIO(file)))


def assert_close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert np.abs(found - expected.astype(int)).max() <= 4


@pytest.mark.parametrize("shape", [(24, 32), (24, 32, 1), (1, 24, 32), (24, 32, 3), (3, 24, 32)])
@pytest.mark.parametrize("codec", ["jpeg", "png"])
def test_arrays_come_back_in_their_own_shape(folder, codec, shape):
    added = frames(4, shape)
    with mmbuf.ReplayBuffer(folder, 9, compress={"cam": codec}) as buffer:
        buffer.add(cam=added[0])
        buffer.extend(cam=added[1:])
        assert buffer.schema == {"cam": (shape, np.uint8)}
        (assert_same if codec == "png" else assert_close)(found := buffer.read()["cam"], added)
        assert_same(buffer.take([3, 0])["cam"], found[[3, 0]])


@pytest.mark.parametrize(("shape", "dtype"), [((24, 32, 4), "u1"), ((24, 32), "u2")])
def test_png_keeps_transparency_and_depth(folder, shape, dtype):
    with mmbuf.ReplayBuffer(folder, 9, compress={"cam": "png"}) as buffer:
        buffer.extend(cam=(added := frames(3, shape, dtype)))
        assert_same(buffer.read()["cam"], added)


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, lambda b: np.frombuffer(b, "u1")])
def test_files_are_kept_as_they_are(folder, form):
    first, second, third = frames(3)
    files = file_of(first, "jpeg", quality=30), file_of(second, "png"), file_of(third, "jpeg")
    with mmbuf.ReplayBuffer(folder, 9, compress={"cam": "jpeg"}) as buffer:
        buffer.add(cam=form(files[0]))
        buffer.extend(cam=list(map(form, files[1:])))
        assert_close(buffer.read()["cam"], np.array(list(map(pixels_of, files))))
    assert b"".join(files) in (folder / "segments/bytes-0000.npy").read_bytes()


def test_files_go_into_a_field_with_its_channels_first(folder):
    [frame], schema = frames(1), {"cam": ((3, 24, 32), "u1")}
    with mmbuf.ReplayBuffer(folder, 9, schema=schema, compress={"cam": "png"}) as buffer:
        buffer.extend(cam=[file_of(frame, "png"), file_of(frame, "jpeg"), frame.transpose(2, 0, 1)])
        assert_close(buffer.read()["cam"], np.array([frame.transpose(2, 0, 1)] * 3))


@pytest.mark.parametrize("codec", ["jpeg", "png"])
def test_a_file_that_is_cut_off_or_unlike_the_field_stores_nothing(folder, codec):
    whole = file_of(frames(1)[0], codec)
    wrong = {
        whole[: len(whole) * 3 // 4]: "cannot be decoded",
        whole[:20]: "cannot be decoded",
        b"GIF89a": "neither a JPEG nor a PNG",
        file_of(frames(1, (32, 24, 3))[0], codec): r"but the image is uint8 of shape \(32, 24, 3\)",
        file_of(frames(1, (24, 32))[0], codec): r"but the image is uint8 of shape \(24, 32\)",
    }
    with mmbuf.ReplayBuffer(folder, 9, compress={"cam": codec}) as buffer:
        buffer.add(cam=whole)
        for file, words in wrong.items():
            with pytest.raises(errors.SchemaError, match=words):
                buffer.extend(cam=[whole, file])
        with pytest.raises(errors.SchemaError, match="cannot hold"):
            buffer.add(cam=frames(1)[0] / 255)
        assert len(buffer) == 1


def test_files_with_no_codec_say_how_to_keep_them(buffer):
    file = file_of(frames(1)[0], "jpeg")
    with pytest.raises(errors.SchemaError, match=r"give compress=\{'cam': 'jpeg'\}"):
        buffer.add(cam=file)
    assert buffer.schema is None


@pytest.mark.parametrize("codec", ["jpeg", "png"])
def test_a_successor_is_stored_once_and_a_break_starts_an_episode(folder, codec):
    seen = frames(9)
    obs, next_obs = seen[[0, 1, 2, 5, 6, 7]], seen[[1, 2, 3, 6, 7, 8]]
    with mmbuf.ReplayBuffer(folder, 9, compress={"obs/cam": codec}) as buffer:
        buffer.extend(obs={"cam": obs[:4]}, next_obs={"cam": next_obs[:4]})
    with mmbuf.ReplayBuffer(folder) as buffer:
        for own, following in zip(obs[4:], next_obs[4:], strict=True):
            buffer.add(obs={"cam": own}, next_obs={"cam": following})
        batch = buffer.read()
        assert_close(batch["obs"]["cam"], obs)
        assert_close(batch["next_obs"]["cam"], next_obs)
        assert batch["_first"].tolist() == [1, 0, 0, 1, 0, 0]
    mark = {"jpeg": b"\xff\xd8\xff", "png": b"\x89PNG"}[codec]
    assert (folder / "segments/bytes-0000.npy").read_bytes().count(mark) == 8


def test_padding_is_black_and_large_batches_keep_their_order(folder):
    """There are enough pixels for several threads."""
    added, numbers = frames(14, (128, 160, 3)), np.arange(14)
    with mmbuf.ReplayBuffer(folder, 12, compress={"cam": "png"}, seed=0) as buffer:
        buffer.extend(cam=added, action=numbers, truncated=numbers % 4 == 3)
        batch = buffer.sample_sequences(6, 5, pad=True)
        assert_same(batch["cam"], added[batch["action"]] * batch["_mask"][..., None, None, None])
        assert_same(buffer.get([-1])["cam"], added[:1] * 0)


def test_each_field_has_its_own_codec(folder):
    added = {name: frames(5) // 64 for name in ("png", "lz4", "zstd", "plain")}
    with mmbuf.ReplayBuffer(folder, 9, compress={name: name for name in list(added)[:3]}) as buffer:
        buffer.extend(added)
        assert_same(plain(buffer.read()), added)
        logs = buffer._handle.store.layout.logs
    found = {log.fields[0]: log.codec for log in logs if log.kind == "frames"}
    assert found == {"lz4": "lz4", "zstd": "zstd", "plain": None}
    assert faults_in(folder) == []
    with pytest.raises(errors.ArgumentError, match="has compress="):
        mmbuf.ReplayBuffer(folder, compress="lz4")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"compress": "jpeg"}, "or a dict such as"),
        ({"compress": {"cam": "jpg"}}, 'takes "jpeg", "png"'),
        ({"compress": {"camera": "png"}}, "the fields are cam, depth, stack"),
        ({"compress": {"depth": "png"}}, "cannot keep 'depth' as png"),
        ({"compress": {"stack": "jpeg"}}, "cannot keep 'stack' as jpeg"),
        ({"compress": {"stack": "png"}, "frame_stack": {"stack": 4}}, "both png and in frame_st"),
        ({"compress": {"cam": "png"}, "mutable": ["cam"]}, "both mutable and in compress"),
    ],
)
def test_what_cannot_be_an_image(folder, options, words):
    schema = {"cam": ((8, 8, 3), "u1"), "depth": ((8, 8), "f4"), "stack": ((4, 8, 8), "u1")}
    with pytest.raises(errors.ArgumentError, match=words):
        mmbuf.ReplayBuffer(folder, 9, schema=schema, **options)
