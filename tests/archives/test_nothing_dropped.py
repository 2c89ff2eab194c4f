"""Other people's files keep their episodes' attributes, their text, their lists and their JPEGs."""

import json
import pickle

import h5py
import numpy as np
import pytest
from helpers import assert_same
from helpers.rollouts import Read, episodes, rollout, with_final, without, write_hdf5

import mmbuf
from mmbuf import errors
from mmbuf.fields import images

ROWS = rollout([4, 2, 7])
PARTS, COUNT = episodes(ROWS), 13
TEXTS = ["", "举起 3 blocks", "a b" * 2000, *(f"step {number} of it" for number in range(10))]
LISTS = [np.arange(2 * (n % 4), dtype=float).reshape(-1, 2) + n for n in range(COUNT + 1)]


@pytest.fixture
def imported(tmp_path):
    """The rows and the table of episodes."""

    def imported(source, **options):
        with mmbuf.import_archive(source, tmp_path / ".copy", overwrite=True, **options) as buffer:
            return buffer.read(), {n: column.tolist() for n, column in buffer.episodes().items()}

    return imported


def test_robomimic_s_attributes_and_masks(tmp_path, imported):
    demos = {f"demo_{n}": {"obs": p["obs"], "actions": p["action"]} for n, p in enumerate(PARTS)}
    masks = {"train": [b"demo_0", b"demo_2"], "worse": [b"demo_2"]}
    path = write_hdf5(tmp_path / "x.hdf5", {"data": demos, "mask": masks})
    with h5py.File(path, "a") as file:
        for number in range(3):
            file[f"data/demo_{number}"].attrs.update(ep_meta=f'{{"id": {number}}}', _seed=number)
        file["data/demo_1"].attrs["model_file"] = "<a/>" * 300_000
    with pytest.warns(UserWarning, match="model_file is too large"):
        _, table = imported(path)
    assert table["mask"] == [["train"], [], ["train", "worse"]]
    assert (table["ep_meta"][2], table["seed"]) == ('{"id": 2}', [0, 1, 2])


def test_minari_s_seed_and_options(tmp_path, imported):
    groups = {
        f"episode_{number}": {
            **{"observations": with_final(own), "actions": own["action"], "rewards": own["reward"]},
            **{"terminations": own["terminated"], "truncations": own["truncated"]},
        }
        for number, own in enumerate(PARTS)
    }
    with h5py.File(write_hdf5(tmp_path / "main_data.hdf5", groups), "a") as file:
        for number, group in enumerate(file.values()):
            group.attrs.update({"id": number, "seed": np.uint64(2**63 + number)})
            group.attrs["options/goal"] = [number, 1]
    _, table = imported(tmp_path)
    assert table["seed"] == [2**63 + number for number in range(3)]
    assert (table["options"][2], "id" in table) == ({"goal": [2, 1]}, False)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".h5", ".npz", ".pkl"])
def test_the_single_values_of_an_episode_s_file(tmp_path, imported, suffix):
    for number, own in enumerate(PARTS):
        path, values = tmp_path / f"episode_{number}{suffix}", {"task": TEXTS[number + 1]}
        tree = own | {"success": number == 1, "goal": np.full(20, number / 2)}
        if suffix == ".h5":
            write_hdf5(path, tree | {"operator": "Ada"}, values)
        elif suffix == ".npz":
            np.savez(path, **tree, **values)
        else:
            path.write_bytes(pickle.dumps(tree | values))
    _, table = imported(tmp_path)
    assert (table["task"], table["success"]) == (TEXTS[1:4], [False, True, False])
    assert table["goal"][1] == [0.5] * 20


@pytest.mark.slow
def test_an_array_with_a_row_for_each_episode(tmp_path, imported):
    np.savez(tmp_path / "x.npz", **ROWS, seeds=[5, 6, 7])
    assert imported(tmp_path / "x.npz")[1]["seeds"] == [5, 6, 7]
    listed = [own | {"task": TEXTS[n], "goal": [n, 1]} for n, own in enumerate(PARTS)]
    (tmp_path / "x.pkl").write_bytes(pickle.dumps(listed))
    _, table = imported(tmp_path / "x.pkl")
    assert (table["task"], table["goal"]) == (TEXTS[:3], [[0, 1], [1, 1], [2, 1]])


def save_steps(path, columns):
    steps = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if path.stem == "dicts":
        path.write_bytes(pickle.dumps(steps))
    elif path.stem == "lists":
        path.write_bytes(pickle.dumps(columns))
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(json.dumps(s, default=lambda x: x.tolist()) for s in steps))
    elif path.suffix == ".csv":
        cells = ([f'"{np.asarray(value).tolist()}"' for value in s.values()] for s in steps)
        path.write_text("\n".join(map(",".join, [columns, *cells])), "utf-8")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dicts.pkl", "lists.pkl", "x.jsonl", "x.csv"])
def test_text_and_lists_of_any_length(tmp_path, imported, name):
    columns = ROWS | {"obs": LISTS[1:], "next_obs": [*LISTS[2:], LISTS[0]], "said": TEXTS}
    with pytest.warns(UserWarning, match="rows of obs differ in length"):
        rows, table = imported(save_steps(tmp_path / name, columns))
    assert (rows["said"].tolist(), table["_length"]) == (TEXTS, [4, 2, 7])
    for key in ("obs", "next_obs"):
        for row, length, own in zip(rows[key], rows["_length"][key], columns[key], strict=True):
            assert_same(row[:length], own)


@pytest.mark.slow
def test_hdf5_s_objects_are_steps_only_if_that_is_clear(tmp_path, imported):
    tokens = np.array([np.arange(n % 3 + 1) for n in range(COUNT)], h5py.vlen_dtype(np.int64))
    tree = {"obs": tokens, "action": tokens, "said": np.array(TEXTS, h5py.string_dtype())}
    path = write_hdf5(tmp_path / "x.h5", without(ROWS, "next_obs") | tree)
    with pytest.raises(errors.FormatError, match="--axes steps"):
        Read(path)
    rows, _ = imported(path, axes="steps")
    assert (rows["said"].tolist(), rows["action"][2].tolist()) == (TEXTS, [0, 1, 2])
    assert rows["_length"]["next_obs"][:4].tolist() == [2, 3, 1, 1]


def test_pickled_tokens_are_steps_only_if_the_user_says_so(tmp_path):
    path = save_steps(tmp_path / "lists.pkl", {"obs": LISTS, "action": LISTS, "reward": [1] * 14})
    with pytest.raises(errors.FormatError, match="--axes steps"):
        Read(path)
    assert_same(tuple(Read(path, axes="steps").rows["action"]), tuple(LISTS))


def test_one_odd_row_is_a_list_only_if_the_user_says_so(tmp_path):
    path = save_steps(tmp_path / "x.csv", ROWS | {"action": [[1, 2]] * 12 + [[3]]})
    with pytest.raises(errors.FormatError, match=r"line 14: action .* give --axes steps"):
        Read(path)
    assert Read(path, axes="steps").rows["action"][-1].tolist() == [3]


@pytest.mark.slow
def test_episodes_with_more_and_fewer_entities(tmp_path, imported):
    groups = {
        f"episode_{n}": without(own, "next_obs") | {"obs": np.ones((len(own["obs"]), 8 + n, 2))}
        for n, own in enumerate(PARTS)
    }
    rows, _ = imported(write_hdf5(tmp_path / "x.h5", groups))
    assert rows["_length"]["obs"].tolist() == [8] * 4 + [9] * 2 + [10] * 7


def save_aloha(folder, frames, encoded=(0, 1)):
    """As Mobile ALOHA does: OpenCV takes the first channel for blue, and rows are padded."""
    folder.mkdir()
    for number, own in enumerate(np.split(frames, 2)):
        files = [images.encode("jpeg", frame[..., ::-1]).ljust(20_000, b"\0") for frame in own]
        top = np.array([np.frombuffer(file, np.uint8) for file in files])
        observed = {"qpos": ROWS["obs"][:6], "top": top if number in encoded else own}
        tree = {"action": np.ones((6, 2)), "observations": observed}
        write_hdf5(folder / f"episode_{number}.hdf5", tree, {"sim": False, "compress": True})
    return folder


@pytest.fixture
def frames():
    pytest.importorskip("simplejpeg")
    grey = np.random.default_rng(0).integers(0, 50, (12, 64, 96, 1))
    return (grey + np.array([200, 100, 0])).astype(np.uint8)


def test_aloha_s_files_are_kept_without_their_padding(tmp_path, imported, frames):
    source, target = save_aloha(tmp_path / "aloha", frames), tmp_path / "x.h5"
    mmbuf.convert(source, target)
    with h5py.File(source / "episode_1.hdf5") as file, h5py.File(target) as export:
        original = bytes(file["observations/top"][5]).rstrip(b"\0")
        assert original in bytes(export["observations/top/values"][:])
    assert target.stat().st_size < 12 * 20_000 / 2
    for each in source, target:
        rows, table = imported(each)
        assert np.abs(rows["obs"]["top"] - 1.0 * frames).mean() < 2
        assert (table["sim"], "compress" in table) == ([False, False], False)


@pytest.mark.slow
def test_files_beside_pixels_are_decoded(tmp_path, imported, frames):
    rows, _ = imported(save_aloha(tmp_path / "aloha", frames, encoded=[0]))
    assert np.abs(rows["obs"]["top"][:6] - 1.0 * frames[:6]).mean() < 2
    assert_same(rows["obs"]["top"][6:], frames[6:])


@pytest.mark.slow
def test_a_frame_that_is_cut_off_names_its_file(tmp_path, frames):
    source = save_aloha(tmp_path / "aloha", frames)
    with h5py.File(source / "episode_1.hdf5", "a") as file:
        file["observations/top"][3, 1000:] = 0
    with pytest.raises(errors.FormatError, match=r"episode_1.*cut off"):
        mmbuf.convert(source, tmp_path / "x.h5")
