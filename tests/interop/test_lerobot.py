"""LeRobot's layouts, built as its writers build them, with pyarrow, pandas and PyAV."""

import io
import json
import re
import shutil
import sys

import av
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same
from helpers.rollouts import Read, ends, rollout, without_finals
from PIL import Image

import mmbuf
from mmbuf import errors

LENGTHS, FPS, CAMERA = [4, 1, 70, 3, 9], 30, "observation.images.top"
ROWS = rollout(LENGTHS)
EPISODES = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
STEPS = np.concatenate([np.arange(length) for length in LENGTHS])
# A row's number is in its frame as a red stripe for each bit, which any codec keeps.
BITS = (ROWS["action"][:, None] >> np.arange(8) & 1).astype(np.uint8)
FRAMES = BITS.repeat(16, 1)[:, None, :, None] * np.tile(np.uint8([255, 0, 0]), (64, 1, 1))
VIDEO_PATHS = {
    "v2": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    "v3": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_video(path, frames, codec="libx264", stored="yuv420p", given="rgb24", **options):
    with av.open(made(path), "w") as file:
        stream = file.add_stream(codec, FPS, options={"g": "12", "crf": "10"} | options)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], stored
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, given)))
        file.mux(stream.encode())


def image(frame, format):
    Image.fromarray(frame).save(data := io.BytesIO(), format)
    return {"bytes": data.getvalue(), "path": "frame.png"}


def save(root, version, coding=None, columns=None, camera=CAMERA, facts=None):
    """`coding` is that of the camera. In version 3, its files and the tables' end apart."""
    columns = columns or {"observation.state": list(ROWS["obs"]), "action": ROWS["action"]}
    times = (STEPS / FPS).astype(np.float32)
    table = pd.DataFrame(columns | {"timestamp": times, "episode_index": EPISODES})
    features = {name: {"dtype": "float32"} for name in table}
    is_video = coding is not None and coding.startswith("lib")
    if coding:
        features[camera] = {"dtype": "video" if is_video else "image", "info": facts}
    if coding and not is_video:
        table[camera] = [image(frame, coding) for frame in FRAMES]
    video_path = VIDEO_PATHS[version[:2]]
    info = {"codebase_version": version, "fps": FPS, "robot_type": "so100", "features": features}
    info |= {"chunks_size": 2, "total_frames": len(table), "video_path": video_path}
    made(root / "meta/info.json").write_text(json.dumps(info))
    if version < "v3":
        (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "lift"}\n')
        for number, own in table.groupby("episode_index"):
            path = root / f"data/chunk-{number // 2:03}/episode_{number:06}.parquet"
            own.to_parquet(made(path), index=False)
            name = video_path.format(
                episode_chunk=number // 2, video_key=camera, episode_index=number
            )
            if is_video:
                write_video(root / name, FRAMES[own.index], coding)
        return root
    pd.DataFrame({"task_index": [0]}, index=["lift"]).to_parquet(root / "meta/tasks.parquet")
    for number, own in table.groupby(EPISODES // 3):
        own.to_parquet(made(root / f"data/chunk-000/file-{number:03}.parquet"), index=False)
    places = {"chunk_index": 0, "file_index": [0, 0, 1, 1, 1]}
    places["from_timestamp"] = np.array([0, 4, 0, 70, 73]) / FPS
    listed = {f"videos/{camera}/{name}": values for name, values in places.items()}
    listed = pd.DataFrame(listed | {"episode_index": range(5)})
    listed.to_parquet(made(root / "meta/episodes/chunk-000/file-000.parquet"))
    for number, frames in enumerate(np.split(FRAMES, [5]) if is_video else []):
        name = video_path.format(video_key=camera, chunk_index=0, file_index=number)
        write_video(root / name, frames, coding)
    return root


def assert_frames(frames, rows=slice(None)):
    assert (frames.shape, frames.dtype) == (FRAMES[rows].shape, np.uint8)
    assert_same(frames[:, 32, 8::16] > 128, FRAMES[rows, 32, 8::16] > 128)


@pytest.mark.parametrize(
    ("version", "coding"),
    [
        *(("v2.0", "JPEG"), ("v2.1", "libx264")),
        *(("v3.0", "PNG"), ("v3.0", "libx264"), ("v3.0", "libsvtav1")),
    ],
)
def test_each_row_has_its_own_frame(tmp_path, version, coding):
    read, expected = Read(save(tmp_path, version, coding)), without_finals(ROWS)
    assert read.format == f"LeRobot {version}"
    assert ("kB as JPEG frames; resize" in read.notes) == coding.startswith("lib")
    assert_frames(read.rows["obs"]["images"]["top"])
    assert_same(read.rows["obs"]["state"], expected["obs"])
    assert_same(read.rows["truncated"], ends(ROWS))
    assert read.rows["_has_next"].all()  # so that each episode's last row is drawn too
    for name in ("action", "_first"):
        assert_same(read.rows[name], expected[name])


def test_an_import_has_each_episode_s_task_and_small_frames(tmp_path):
    columns = {"action": ROWS["action"], "task_index": EPISODES % 2}
    source = save(tmp_path / "set", "v3.0", "libx264", columns)
    tasks = pd.DataFrame({"task_index": [0, 1]}, index=["lift", "drop"])
    tasks.to_parquet(source / "meta/tasks.parquet")
    with pytest.warns(UserWarning, match="as JPEG frames"):
        buffer = mmbuf.import_archive(source, tmp_path / "copy")
    with buffer:
        assert buffer.episodes()["task"].tolist() == ["lift", "drop", "lift", "drop", "lift"]
        assert_frames(buffer.read()["obs"]["images"]["top"])
        assert buffer.stats()["disk_bytes"] < FRAMES.nbytes / 2


def test_one_file_of_a_data_set_finds_its_frames_within_a_video(tmp_path):
    rows = Read(save(tmp_path, "v3.0", "libx264") / "data/chunk-000/file-001.parquet").rows
    assert_frames(rows["obs"]["images"]["top"], EPISODES >= 3)


def test_a_file_away_from_its_data_set(tmp_path):
    columns = {"observation.state": list(ROWS["obs"]), "action": STEPS, "frame_index": STEPS}
    path = save(tmp_path / "set", "v3.0", "PNG", columns) / "data/chunk-000/file-000.parquet"
    rows = Read(path.rename(tmp_path / "x.parquet")).rows
    assert_same(rows["obs"], {"state": ROWS["obs"][:75], "images": {"top": FRAMES[:75]}})
    assert_same(rows["_first"], STEPS[:75] == 0)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_attributes(tmp_path, version):
    with mmbuf.import_archive(save(tmp_path / "set", version), tmp_path / "buffer") as buffer:
        found = [buffer.attributes[name] for name in ("fps", "robot_type", "tasks")]
    assert found == [30, "so100", {"0": "lift"}]


def test_names_and_flags(tmp_path):
    done = ends(ROWS) | np.roll(ends(ROWS), -1)  # as in Push-T
    columns = {f"observation.{name}": list(ROWS["obs"]) for name in ("state", "state.arm.x")}
    columns |= {"action.left": ROWS["action"], "next.reward": ROWS["reward"]}
    columns |= {"next.done": done, "next.truncated": ROWS["truncated"]}
    rows = Read(save(tmp_path, "v3.0", columns=columns)).rows
    assert_same(rows["obs"], dict.fromkeys(["state", "state.arm.x"], ROWS["obs"]))
    assert_same((rows["action"], rows["next.done"]), ({"left": ROWS["action"]}, done))
    for name in ("reward", "terminated", "truncated", "_first"):
        assert_same(rows[name], without_finals(ROWS)[name])


def test_done_can_be_said_to_be_a_timeout(tmp_path):
    columns = {"observation.state": ROWS["reward"], "action": STEPS, "next.done": ends(ROWS)}
    rows = Read(save(tmp_path, "v3.0", columns=columns), rename={"next.done": "truncated"}).rows
    assert "terminated" not in rows
    assert_same(rows["truncated"], ends(ROWS))


def test_cameras_and_state_are_the_observation_where_nothing_is_named_so(tmp_path):
    columns = {"state": list(ROWS["obs"]), "actions": ROWS["action"]}
    rows = Read(save(tmp_path, "v2.0", "PNG", columns, camera="wrist_image")).rows
    assert_same(rows["obs"], {"state": ROWS["obs"], "wrist_image": FRAMES})
    assert_same(rows["action"], ROWS["action"])


def test_without_its_videos_or_pyav_the_other_fields_are_read(tmp_path, monkeypatch):
    save(tmp_path, "v3.0", "libx264")
    for name in ("obs", "next_obs/images", CAMERA):
        assert "as JPEG frames" in Read(tmp_path, fields=[name]).notes
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(errors.FormatError, match="video extra"):
        Read(tmp_path)
    shutil.rmtree(tmp_path / "videos")
    with pytest.raises(errors.FormatError, match=r"file-000\.mp4 is missing") as caught:
        Read(tmp_path)
    read = Read(tmp_path, fields=re.findall(r"--fields (.*)\)", str(caught.value))[0].split(","))
    assert not read.notes
    assert_same(read.rows["obs"], {"state": ROWS["obs"]})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: write_video(path, FRAMES[:4]), "has no frame at 0.1333 s"),
        (lambda path: write_video(path, FRAMES[:5, :32]), "not of shape"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "cannot be decoded"),
        (lambda path: path.write_text("ffconcat version 1.0\nfile file-001.mp4"), "be decoded"),
        (lambda path: path.write_text("version 1"), "git lfs pull"),
    ],
)
def test_a_video_that_does_not_match_is_refused(tmp_path, spoil, cause):
    spoil(next(save(tmp_path, "v3.0", "libx264").rglob("file-000.mp4")))
    with pytest.raises(errors.FormatError, match=cause):
        Read(tmp_path / "data/chunk-000/file-000.parquet")


def test_a_video_outside_the_folder_is_refused(tmp_path):
    info = save(tmp_path / "set", "v3.0", "libx264") / "meta/info.json"
    (tmp_path / "set/videos").rename(tmp_path / "videos")
    info.write_text(info.read_text().replace("videos/", "../videos/"))
    with pytest.raises(errors.FormatError, match="outside its folder"):
        Read(tmp_path / "set")


def test_a_download_in_part_is_remarked_on(tmp_path):
    shutil.rmtree(save(tmp_path, "v2.1") / "data/chunk-001")
    assert "holds 14 frames, and declares 87" in Read(tmp_path).notes


@pytest.mark.parametrize(("is_log", "middle"), [(True, 3), (False, 3.75)])
def test_depth_is_in_metres(tmp_path, is_log, middle):
    facts = {"depth_min": 1.5, "depth_max": 6, "shift": 0, "use_log": is_log}
    save(tmp_path, "v3.0", "libx264", facts={f"video.{key}": facts[key] for key in facts})
    codes = np.tile(np.uint16([0, 2048, 4095, 0]), (82, 64, 16))
    for path in tmp_path.rglob("*.mp4"):
        lossless = {"x265-params": "lossless=1:log-level=none", "preset": "ultrafast"}
        write_video(path, codes, "libx265", "gray12le", "gray12le", **lossless)
    depths = Read(tmp_path).rows["obs"]["images"]["top"]
    assert np.allclose(depths[:, 0, :3, 0], [1.5, middle, 6], atol=0.001)
