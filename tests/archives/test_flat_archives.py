"""Home-made files, as people save them."""

import pickle
import zipfile

import h5py
import numpy as np
import pytest
from helpers import assert_same
from helpers.rollouts import FIELDS, Read, marked, rollout, without, without_finals, write_hdf5

from mmbuf import errors

ROWS = rollout()


def write_folder(path, tree):
    path.mkdir()
    for name, array in tree.items():
        np.save(path / f"{name}.npy", array)


WRITERS = {
    "flat HDF5": (".h5", write_hdf5),
    "flat .npz": (".npz", lambda path, tree: np.savez_compressed(path, **tree)),
    "folder of .npy": ("", write_folder),
    "flat .npy": (".npy", lambda path, tree: np.save(path, tree)),
    "flat pickle": (".pkl", lambda path, tree: path.write_bytes(pickle.dumps(tree))),
}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    suffix, writer = WRITERS[request.param]

    def write(tree):
        path = tmp_path / f"回放 {len(list(tmp_path.iterdir()))}{suffix}"
        writer(path, tree)
        return path

    write.format = request.param
    return write


@pytest.fixture
def npz(tmp_path):
    def npz(tree):
        np.savez(tmp_path / "x.npz", **tree)
        return tmp_path / "x.npz"

    return npz


@pytest.mark.parametrize(
    "names",
    [
        "obs action reward next_obs terminated truncated",
        "States Actions Rewards NextStates Dones TimeOuts",
        "OBS acts rews obs_next is_terminal truncations",
        "s a r s2 d timeout",
    ],
)
def test_spellings(npz, names):
    read = Read(npz(dict(zip(names.split(), ROWS.values(), strict=True))))
    assert_same(read.rows, marked(ROWS))
    assert not read.notes


def test_columns_float_flags_byte_order_and_fortran_order(write):
    rows = rollout((40, 50, 30), width=6)
    for name in ("obs", "next_obs"):
        rows[name] = rows[name].reshape(-1, 2, 3).astype(">f4")
    stored = rows | {
        "obs": np.asfortranarray(rows["obs"]),
        "reward": rows["reward"][:, None],
        "terminated": rows["terminated"][:, None].astype(">f8"),
        "truncated": rows["truncated"].astype(np.uint8),
    }
    read = Read(write(stored))
    assert_same(read.rows, marked(rows))
    assert (read.format, read.notes) == (write.format, "")


def test_one_more_observation_and_an_unfinished_episode(write):
    rows = rollout()
    rows["truncated"][-1] = False
    stored = without(rows, "next_obs") | {"obs": np.vstack([rows["obs"], rows["next_obs"][-1:]])}
    assert_same(Read(write(stored)).rows, marked(rows, rows["terminated"] | rows["truncated"]))


def test_nested_fields_and_extras(npz):
    stored = without(ROWS, "obs", "next_obs") | {
        "obs/arm": ROWS["obs"],
        "obs/eye": ROWS["action"],
        "../log_prob": ROWS["reward"],
        "seed": np.array(3),
        "infos": np.array([{}] * 15),
    }
    read = Read(npz(stored))
    expected = without_finals(ROWS)
    assert_same(read.rows["next_obs"]["arm"], expected["next_obs"])
    assert_same(read.rows[".."]["log_prob"], ROWS["reward"])
    assert "left out, as not data of each step: seed, infos" in read.notes


def test_states_beside_observations_are_not_taken_for_them(npz):
    stored = without(ROWS, "next_obs") | {"states": -ROWS["obs"], "next_states": -ROWS["next_obs"]}
    expected = without_finals(ROWS) | {name: stored[name] for name in ("states", "next_states")}
    assert_same(Read(npz(stored)).rows, expected)


def test_a_mapped_observation_is_not_paired_with_another_ones_twin(npz):
    read = Read(npz(ROWS | {"eye": -ROWS["obs"]}), rename={"eye": "obs"})
    assert_same(read.rows["next_obs"], -without_finals(ROWS)["next_obs"])
    assert "left out, as not data of each step: obs, next_obs" in read.notes


def test_done_that_counts_timeouts_too(npz):
    done = ROWS["terminated"] | ROWS["truncated"]
    path = npz(without(ROWS, "terminated") | {"dones": done})
    read = Read(path)
    assert_same(read.rows, marked(ROWS))
    assert "--rename dones=terminated" in read.notes
    assert_same(Read(path, rename={"dones": "terminated"}).rows["terminated"], done)


def test_a_discount_beside_end_flags_does_not_make_it_an_episode_file(tmp_path):
    rows = ROWS | {"discount": 1.0 - ROWS["terminated"]}
    np.savez(tmp_path / "run-1.npz", observation=ROWS["obs"], **without(rows, "obs"))
    assert_same(Read(tmp_path / "run-1.npz").rows, marked(rows))


def test_not_done(npz):
    stored = without(ROWS, "terminated") | {"not_done": 1.0 - ROWS["terminated"][:, None]}
    assert_same(Read(npz(stored)).rows, marked(ROWS))


def test_everything_in_one_group(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", {"replay": ROWS})
    assert_same(Read(path).rows, marked(ROWS))
    swapped = {"replay/terminated": "truncated", "replay/truncated": "terminated"}
    assert_same(Read(path, rename=swapped).rows["truncated"], ROWS["terminated"])


def test_an_unknown_layout_lists_what_is_there_and_can_be_mapped(write):
    names = ["seen", "did", "got", "then", "died", "late"]
    path = write(dict(zip(names, ROWS.values(), strict=True)))
    with pytest.raises(errors.FormatError, match=r"seen \(float32 of shape \(15, 3\)\).*--rename"):
        Read(path)
    assert_same(Read(path, rename=dict(zip(names, FIELDS, strict=True))).rows, marked(ROWS))


def test_several_arrays_can_be_mapped_into_the_observation(tmp_path):
    stored = without(ROWS, "obs", "next_obs") | {"cam": {"left": ROWS["obs"]}, "q": -ROWS["obs"]}
    read = Read(write_hdf5(tmp_path / "x.h5", stored), rename={"cam/left": "obs/eye", "q": "obs/q"})
    assert_same(read.rows["obs"], {"eye": ROWS["obs"], "q": -ROWS["obs"]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": np.zeros(14)}, r"action .*\(14,\).* 15 steps"),
        ({"OBS": ROWS["obs"]}, "both obs and OBS"),
        ({"obs": np.array([[1], [[2, 3]]] * 7 + [[]], object)}, "obs .*fixed size"),
    ],
)
def test_a_wrong_file_is_named(npz, changes, message):
    with pytest.raises(errors.FormatError, match=message):
        Read(npz(ROWS | changes))


def test_a_cut_off_file(write):
    path = write(rollout((200, 300)))
    file = path / "obs.npy" if path.is_dir() else path
    file.write_bytes(file.read_bytes()[:-900])
    with pytest.raises(errors.FormatError, match=r"cut off|truncated"):
        Read(path)


def test_a_flipped_bit_in_an_npz(npz):
    rows = rollout((2000, 3000))
    path = npz(rows)
    data = bytearray(path.read_bytes())
    data[data.index(rows["obs"][2500].tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(errors.FormatError, match="CRC"):
        Read(path)


def test_a_header_that_declares_more_than_the_file_has(npz):
    with zipfile.ZipFile(path := npz(without(ROWS, "obs")), "a") as archive:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 3)}
        with archive.open("obs.npy", "w") as member:
            np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(errors.FormatError, match=r"cut off.*12\.0 TB"):
        Read(path)


def test_an_hdf5_array_type(tmp_path):
    with h5py.File(path := write_hdf5(tmp_path / "x.h5", without(ROWS, "obs")), "r+") as file:
        file.create_dataset("obs", (15,), np.dtype(("f4", (3,))), chunks=(4,))[:] = ROWS["obs"]
    assert_same(Read(path).rows, marked(ROWS))


def test_a_rename_may_take_a_name_that_another_leaves(npz):
    path = npz(
        ROWS
        | {
            "shaped": ROWS["reward"] + 9,
            "images": ROWS["obs"] * 2,
            "images_next": ROWS["next_obs"] * 2,
        }
    )
    rows = Read(
        path, rename={"reward": "raw", "shaped": "reward", "obs": "state", "images": "obs"}
    ).rows
    moved = {"raw": ROWS["reward"], "state": ROWS["obs"], "next_state": ROWS["next_obs"]}
    taken = {"reward": ROWS["reward"] + 9, "obs": ROWS["obs"] * 2, "next_obs": ROWS["next_obs"] * 2}
    assert_same(rows, marked(ROWS | moved | taken))


def test_not_done_is_inverted_under_any_name(npz):
    path = npz(without(ROWS, "terminated") | {"not_done": ~ROWS["terminated"]})
    assert_same(Read(path, rename={"not_done": "terminated"}).rows, marked(ROWS))


@pytest.mark.parametrize("style", ["JAXRL", "Gym"])
def test_timeouts_that_a_file_shows_do_not_terminate(npz, style):
    done = ROWS["terminated"] | ROWS["truncated"]
    ends = {"dones": done, "infos/TimeLimit.truncated": ROWS["truncated"]}
    if style == "JAXRL":
        ends = {"dones_float": done * 1.0, "masks": 1.0 - ROWS["terminated"]}
    rows = Read(npz(without(ROWS, "terminated", "truncated") | ends)).rows
    assert_same(without(rows, "masks", "infos"), marked(ROWS))


@pytest.mark.parametrize(
    ("dones", "terminated"),
    [
        ([1, 7, 13], [1]),
        ([5, 7, 13], [7]),
        ([1, 4, 13], [1, 4, 13]),  # Not set at the timeout in row 10, so it never means one.
        ([1, 7], [1, 7]),  # The same for row 13.
    ],
)
def test_dones_at_the_step_limit_are_timeouts(npz, dones, terminated):
    rows = without(rollout([15]), "terminated", "truncated")
    read = Read(npz(rows | {"dones": np.isin(range(15), dones)}), max_episode_steps=6)
    assert np.flatnonzero(read.rows["terminated"]).tolist() == terminated
    assert ("--rename dones=terminated" in read.notes) == (terminated != dones)


def test_rows_that_do_not_follow_each_other_are_remarked_on(npz):
    with pytest.warns(UserWarning, match="episode of its own"):
        Read(npz(ROWS | {"next_obs": ROWS["next_obs"] + 0.5}))


@pytest.mark.parametrize("name", ["x.pkl", "x/obs.npy"])
def test_appended_data_is_not_dropped(tmp_path, name):
    write_folder(tmp_path / "x", ROWS)
    (tmp_path / "x.pkl").write_bytes(pickle.dumps(ROWS))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes() * 2)
    with pytest.raises(errors.FormatError, match="several"):
        Read(tmp_path / name.split("/")[0])
