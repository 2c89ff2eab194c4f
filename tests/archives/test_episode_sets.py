"""Archives with a group or a file for each episode."""

import io
import pickle
import re
import warnings

import h5py
import numpy as np
import pytest
from helpers import assert_same
from helpers.rollouts import (
    Read,
    cut,
    ends,
    episodes,
    join,
    marked,
    rollout,
    with_final,
    without,
    write_hdf5,
)

import mmbuf
from mmbuf import errors

ROWS = rollout((4, 1, 7, 3, 2))
PARTS = episodes(ROWS)
FEW = rollout((4, 2, 3))


def stored(own):
    """With one observation more than there are steps."""
    flags = {"terminated": own["terminated"], "truncated": own["truncated"]}
    return {"states": with_final(own), "acts": own["action"], "rews": own["reward"], **flags}


def save(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".npy":
        np.save(path, arrays)
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(arrays))
    elif path.suffix:
        write_hdf5(path, arrays)
    else:
        for name, array in arrays.items():
            save(path / f"{name}.npy", array)
    return path


def rename_in(error):
    [advice] = re.findall(r"--rename (\S+)", str(error.value))
    return dict(pair.split("=") for pair in advice.split(","))


@pytest.mark.parametrize("name", ["{}", "runs/cartpole/Episode {}", "take{}", "ep_{}/steps"])
def test_groups_under_any_name(tmp_path, name):
    groups = {name.format(number): stored(own) for number, own in enumerate(PARTS, 8)}
    statistics = {"obs": {"mean": np.ones(3)}, "action": {"mean": np.ones(1)}}
    read = Read(write_hdf5(tmp_path / "x.h5", groups | {"stats": statistics, "fps": 30}))
    assert_same(read.rows, marked(ROWS))
    assert read.notes.endswith("left out, as not data of each step: fps, stats")


def test_groups_in_a_pickle(tmp_path):
    groups = {f"traj{number}": stored(own) for number, own in enumerate(episodes(FEW))}
    assert_same(Read(save(tmp_path / "x.pkl", groups)).rows, marked(FEW))


@pytest.mark.parametrize(
    ("names", "second"),
    [
        (("agent_0", "agent_1"), rollout((5,), 50)),
        (("drone0", "drone1"), rollout((4,), 50)),
        (("test", "train"), rollout((2, 3), 50)),
    ],
)
def test_groups_that_may_be_no_episodes(tmp_path, names, second):
    first = rollout((4,))
    path = write_hdf5(tmp_path / "x.h5", dict(zip(names, (first, second), strict=True)))
    with pytest.raises(errors.FormatError, match=r"may be agents or parts.*--axes steps") as error:
        Read(path)
    assert_same(Read(path, axes="steps").rows, marked(join([first, second])))
    assert_same(Read(path, rename=rename_in(error), fields=list(first)).rows, marked(first))


def test_groups_without_numbers_whose_flags_show_episodes(tmp_path):
    groups = dict(zip(("apple", "berry", "cherry"), episodes(FEW), strict=True))
    assert_same(Read(write_hdf5(tmp_path / "x.h5", groups)).rows, marked(FEW))


@pytest.mark.parametrize("is_folder", [False, True])
def test_unknown_names_are_given_once_for_all_episodes(tmp_path, is_folder):
    groups = {f"ep{n}": {"seen": with_final(e), "did": e["action"]} for n, e in enumerate(PARTS)}
    if is_folder:
        for name, arrays in groups.items():
            save(tmp_path / f"{name}.npz", arrays)
    path = tmp_path if is_folder else write_hdf5(tmp_path / "x.h5", groups)
    with pytest.raises(errors.FormatError, match=r"ep0.* no known layout.* seen \(.*--rename"):
        Read(path)
    read = Read(path, rename={"seen": "obs", "did": "action"})
    assert_same(read.rows, without(marked(ROWS), "reward", "terminated", "truncated"))


@pytest.mark.parametrize("suffix", [".npz", ".pkl", ".h5", ".npy", ""])
def test_files_with_subfolders_and_strays(tmp_path, suffix):
    names = ["ep9", "ep10_retry", "ep_last", "day2/ep1", "day10/a/ep0"]
    for name, own in zip(names, PARTS, strict=True):
        save(tmp_path / f"{name}{suffix}", stored(own))
    (tmp_path / "README.md").write_text("Collected by hand")
    (tmp_path / "config.json").write_text('{"seed": 1}')
    (tmp_path / "ep8.mp4").write_bytes(b"a video")
    (tmp_path / "broken.pkl").write_bytes(pickle.dumps({"a": 1})[:-3])
    save(tmp_path / "mean.npy", np.ones(3))
    save(tmp_path / "stats.npz", {"obs": np.ones((3, 2)), "action": np.ones((3, 2))})
    read = Read(tmp_path)
    assert_same(read.rows, marked(ROWS))
    assert read.notes.endswith("as no episodes: broken.pkl, ep8.mp4, mean.npy, stats.npz")


def test_a_file_keeps_the_episodes_in_it(tmp_path):
    save(tmp_path / "traj_0.npz", join(PARTS[:4]))
    save(tmp_path / "traj_1.npz", cut(ROWS, 0, 0))
    save(tmp_path / "traj_1_notes.npz", {"seed": np.arange(3)})
    save(tmp_path / "traj_2.npz", join(PARTS[4:]))
    read = Read(tmp_path)
    assert_same(read.rows, marked(ROWS))
    assert "traj_1_notes.npz" in read.notes


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("content", [b"", b"PK\3\4 cut off", {"states": FEW["obs"]}])
def test_a_damaged_episode_is_named(tmp_path, number, content):
    save(tmp_path / f"episode_{1 - number}.npz", stored(PARTS[0]))
    path = tmp_path / f"episode_{number}.npz"
    save(path, content) if type(content) is dict else path.write_bytes(content)
    with pytest.raises(errors.FormatError, match=path.name):
        Read(tmp_path)


@pytest.mark.parametrize(
    ("names", "arrays", "cause"),
    [
        (["ep0.npz", "ep0.pkl"], FEW, "ep0 in 2 kinds of file"),
        (["agent_0.npz", "agent_1.npz"], FEW, "may be agents.*--axes steps"),
        (
            ["0.npz", "1.npz"],
            {"obs": np.ones(9), "action": np.ones(9)},
            "single step.*--axes steps",
        ),
    ],
)
def test_files_that_may_be_no_episodes(tmp_path, names, arrays, cause):
    for name in names:
        save(tmp_path / name, arrays)
    with pytest.raises(errors.FormatError, match=cause):
        Read(tmp_path)
    if "--axes" in cause:
        assert len(Read(tmp_path, axes="steps").rows["obs"]) == 18


def test_a_stray_does_not_stand_in_for_episodes_that_are_refused(tmp_path):
    save(tmp_path / "stats.npz", {"obs": np.ones((3, 2)), "action": np.ones((3, 2))})
    save(tmp_path / "ep0.npz", FEW | {"obs": FEW["obs"][:2]})
    with pytest.raises(errors.FormatError, match=r"ep0\.npz: obs"):
        Read(tmp_path)


def test_two_spellings_in_each_episode_are_settled_by_rename(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", {"ep0": FEW | {"obs": -FEW["obs"], "OBS": FEW["obs"]}})
    with pytest.raises(errors.FormatError, match="both OBS and obs"):
        Read(path)
    assert_same(Read(path, rename={"OBS": "obs"}).rows["obs"], FEW["obs"])


def test_a_folder_of_whole_buffers_is_refused(tmp_path):
    mmbuf.convert(save(tmp_path / "x.npz", FEW), tmp_path / "exports/step_100.h5")
    with pytest.raises(errors.FormatError, match="whole archive of mmbuf"):
        Read(tmp_path / "exports")


def demonstration(own):
    return {"action": own["action"], "observations": {"qpos": own["obs"]}, "compress_len": [[1]]}


def test_every_row_of_a_demonstration_is_drawn(tmp_path):
    for number, own in enumerate(episodes(FEW)):
        save(tmp_path / f"demos/episode_{number}.hdf5", demonstration(own))
    with mmbuf.import_archive(tmp_path / "demos", tmp_path / "replay") as buffer:
        batch = buffer.sample(1000)
        assert (set(batch["action"]), "next_obs" in batch) == (set(FEW["action"]), False)
        assert buffer.stats()["episodes"] == 3
    rows = Read(tmp_path / "demos", fields=["obs", "action", "next_obs"]).rows
    assert_same(rows["_has_next"], ~ends(FEW))
    assert_same(rows["next_obs"]["qpos"][:3], FEW["next_obs"][:3])


def test_a_flag_that_stays_set_ends_one_episode(tmp_path):
    tree = demonstration(PARTS[2]) | {"done": np.arange(7) >= 4}
    rows = Read(save(tmp_path / "episode_0.hdf5", tree)).rows
    assert_same((rows["terminated"], rows["_first"]), (np.arange(7) == 6, np.arange(7) == 0))


@pytest.mark.parametrize("kind", ["padded", "fixed", "varying"])
def test_png_frames_of_many_sources_give_one_warning(tmp_path, kind):
    frames = np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), np.uint8)
    frames[0], files, paths = 0, [], []
    for frame in frames:
        pytest.importorskip("PIL.Image").fromarray(frame).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    fixed = np.array(files)
    varying = np.array([np.frombuffer(each, np.uint8) for each in files], h5py.vlen_dtype(np.uint8))
    column = {"padded": fixed.view(np.uint8).reshape(4, -1), "fixed": fixed, "varying": varying}
    for number in range(3):
        tree = {
            "action": np.arange(4),
            "observations": {"qpos": FEW["obs"][:4], "top": column[kind]},
        }
        paths.append(save(tmp_path / f"episode_{number}.hdf5", tree | {"log": np.ones(2000)}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mmbuf.convert(paths, tmp_path / "all.h5")
    assert [str(each.message).partition("episode_0.hdf5 ")[2] for each in caught] == [
        "and 2 other sources: left out, as not data of each step: log",
    ]
    assert_same(Read(tmp_path / "all.h5").rows["obs"]["top"][4:8], frames[..., ::-1])


@pytest.mark.parametrize("is_folder", [False, True])
@pytest.mark.parametrize("dtypes", [(np.uint8, np.float32), (np.float16, np.uint8)])
def test_images_of_two_scales_are_not_merged(tmp_path, is_folder, dtypes):
    paths = []
    for number, dtype in enumerate(dtypes):
        tree = demonstration(PARTS[0])
        tree["observations"]["top"] = np.ones((4, 2, 2), dtype)
        paths.append(save(tmp_path / f"demos/episode_{number}.hdf5", tree))
    source = tmp_path / "demos" if is_folder else paths
    with pytest.raises(mmbuf.Error, match=r"obs/top.*episode_1.*scales may differ.*--fields"):
        mmbuf.convert(source, tmp_path / "x.h5")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        mmbuf.convert(source, tmp_path / "x.h5", fields=["obs/qpos", "action"])
    assert Read(tmp_path / "x.h5").rows["obs"]["qpos"].shape == (8, 3)


def write_demos(path, demos, **attributes):
    with h5py.File(write_hdf5(path, {"data": demos}), "a") as file:
        file["data"].attrs.update(attributes)
    return path


def test_robomimic_keeps_its_episodes_and_attributes(tmp_path):
    rows = FEW | {"next_obs": FEW["next_obs"] + 9}
    demos = {
        name: {"obs": own["obs"], "next_obs": own["next_obs"], "actions": own["action"]}
        for name, own in zip(("demo_9", "demo_10-fixed", "demo_11"), episodes(rows), strict=True)
    }
    path = write_demos(tmp_path / "x.hdf5", demos, env_args='{"type": 1}', total=9)
    mmbuf.convert(path, tmp_path / "x.h5")
    with mmbuf.import_archive(tmp_path / "x.h5", tmp_path / "replay") as buffer:
        assert buffer.attributes == {"env_args": '{"type": 1}'}
        expected = without(marked(rows), "reward", "terminated", "truncated")
        assert_same(without(buffer.read(), "_id"), expected)


def test_isaac_lab_with_demonstrations_that_were_reset_at_once(tmp_path):
    start = {"initial_state": {"robot": {"joint_position": np.ones((1, 2))}}}
    demos = {"demo_0": start, "demo_2": start}
    demos["demo_1"] = start | {"actions": FEW["action"], "obs": {"actions": FEW["obs"]}}
    read = Read(write_demos(tmp_path / "x.hdf5", demos))
    assert_same(read.rows["obs"], {"actions": FEW["obs"]})
    assert "data/demo_0, data/demo_2" in read.notes


def test_maniskill_goes_on_after_success(tmp_path):
    own, success = PARTS[2], np.array([0, 0, 1, 0, 0, 1, 1], bool)
    group = {"env_states": {"cube": with_final(own)}, "actions": own["action"]}
    group |= {"success": success, "terminated": success, "truncated": np.arange(7) >= 3}
    rows = Read(write_hdf5(tmp_path / "x.h5", {"traj_0": group})).rows
    assert_same(rows["next_env_states"]["cube"], own["next_obs"])
    assert_same((rows["terminated"], rows["success"]), (np.arange(7) == 6, success))
    assert rows["_first"].sum() == 1


@pytest.mark.parametrize(
    ("observed", "attributes", "is_late"),
    [
        ("next_obs", {}, True),
        ("obs", {"problem_info": "{}"}, False),
        ("", {"problem_info": "{}"}, True),
    ],
)
def test_libero_observes_after_the_action_unless_its_states_deny_it(
    tmp_path, observed, attributes, is_late
):
    own = PARTS[2]
    demo = {"actions": own["action"], "rewards": own["reward"], "dones": own["terminated"]}
    demo["obs"] = {"joint_states" if observed else "ee_pos": own[observed or "next_obs"]}
    demo["states"] = np.column_stack([own["action"], own["obs"]])
    demo["robot_states"] = own[observed or "next_obs"]
    path = write_demos(tmp_path / "task_demo.hdf5", {"demo_0": demo}, **attributes)
    rows, true = Read(tmp_path).rows, cut(own, int(is_late))
    found = [*rows["obs"].values(), rows["robot_states"], rows["action"], rows["terminated"]]
    assert_same(tuple(found), (true["obs"], true["obs"], true["action"], true["terminated"]))
    assert rows["_has_next"][-1] == is_late
    assert_same(Read(path, rename={"obs": "obs"}).rows["action"], own["action"])


@pytest.mark.parametrize("edges", [[], [3, 5, 6, 8]])
def test_v_d4rl_shards_which_may_part_an_episode(tmp_path, edges):
    steps = join(
        [
            {
                "observation": with_final(own),
                "action": np.append(0, own["action"]),
                "reward": np.append(np.float32(0), own["reward"]),
                "discount": np.append(1, 1.0 - own["terminated"]),
                "step_type": np.append(0, 1.0 + ends(own)),
            }
            for own in PARTS
        ]
    )
    for number, (start, stop) in enumerate(zip([0, *edges], [*edges, None], strict=True)):
        path = write_hdf5(tmp_path / f"shard_{number}.hdf5", cut(steps, start, stop))
    read = Read(tmp_path if edges else path)
    assert_same(read.rows, marked(ROWS) | {"discount": 1.0 - ROWS["terminated"]})


def shards(rows, size):
    return [cut(rows, at, at + size) for at in range(0, len(rows["action"]), size)]


@pytest.mark.parametrize(
    ("name", "dropped"),
    [("rollout_{}", ()), ("log{}", ("next_obs",)), ("{}", ("next_obs", "terminated", "truncated"))],
)
@pytest.mark.parametrize("is_folder", [False, True])
def test_shards_of_one_run_read_as_the_whole_would(tmp_path, name, dropped, is_folder):
    rows = without(rollout((3, 11, 2)), *dropped)
    if "terminated" in dropped:
        rows["episode_id"] = np.repeat([0, 1, 2], (3, 11, 2))
    parts = {name.format(number): own for number, own in enumerate(shards(rows, 5))}
    for stem, own in parts.items():
        save(tmp_path / "parts" / f"{stem}.npz", own)
    path = tmp_path / "parts" if is_folder else write_hdf5(tmp_path / "x.h5", parts)
    read = Read(path, axes="steps")
    assert_same(read.rows, Read(save(tmp_path / "whole.npz", rows)).rows)


@pytest.mark.parametrize(("name", "dropped"), [("chunk{}", ()), ("seed{}", ("next_obs",))])
def test_an_unfinished_episode_does_not_lead_into_another_run(tmp_path, name, dropped):
    for number in range(2):
        own = cut(rollout((3, 4), 50 * number), 0, 5)
        save(tmp_path / f"{name.format(number)}.npz", without(own, *dropped))
    assert np.flatnonzero(Read(tmp_path).rows["_first"]).tolist() == [0, 3, 5, 8]


@pytest.mark.parametrize("lengths", [(1, 5, 4), (5, 4, 1)])
def test_a_file_of_one_tuple_is_read_as_the_others_are(tmp_path, lengths):
    rows = rollout(lengths)
    for number, own in enumerate(episodes(rows)):
        steps = zip(own["obs"], own["action"], own["reward"], own["next_obs"], strict=True)
        save(tmp_path / f"episode_{number}.pkl", list(steps))
    assert_same(Read(tmp_path).rows, without(marked(rows), "terminated", "truncated"))


@pytest.mark.parametrize("number", [0, 2])
def test_only_a_file_with_another_kind_of_name_is_left_out(tmp_path, number):
    save(tmp_path / "ep1.npz", FEW)
    stray = save(tmp_path / f"ep{number}_camera.npz", {"seen": FEW["obs"]})
    assert stray.name in Read(tmp_path).notes
    stray.rename(tmp_path / f"ep{number}.npz")
    with pytest.raises(errors.FormatError, match=rf"ep{number}\.npz has no known layout"):
        Read(tmp_path)


@pytest.mark.parametrize(
    ("name", "lengths"), [("{}/ep{}", (3, 3)), ("{}/{}", (4, 2)), ("{}_{}", (4, 2, 3))]
)
@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_arrays_named_by_field_and_then_by_episode(tmp_path, name, lengths, suffix):
    rows = rollout(lengths)
    parts = enumerate(episodes(rows))
    arrays = {name.format(field, number): own[field] for number, own in parts for field in own}
    assert_same(Read(save(tmp_path / f"x{suffix}", arrays)).rows, marked(rows))


def test_numbered_arrays_of_one_length_may_be_of_agents(tmp_path):
    rows = rollout((3, 3))
    arrays = {f"{field}_{n}": own[field] for n, own in enumerate(episodes(rows)) for field in own}
    path = save(tmp_path / "x.npz", arrays)
    with pytest.raises(errors.FormatError, match=r"episodes or of agents.*--axes steps") as error:
        Read(path)
    assert_same(Read(path, axes="steps").rows, marked(rows))
    assert_same(Read(path, rename=rename_in(error)).rows["obs"]["1"], rows["obs"][3:])


def test_a_group_for_each_step_is_refused(tmp_path):
    steps = {f"step_{n}": {name: FEW[name][n] for name in FEW} for n in range(3)}
    with pytest.raises(errors.FormatError, match="step_0 holds a single step"):
        Read(write_hdf5(tmp_path / "x.h5", steps))


@pytest.mark.parametrize("axes", [None, "steps"])
def test_members_of_tuples_are_no_episodes(tmp_path, axes):
    pairs = {name: (FEW[name], -FEW[name]) for name in ("obs", "action", "next_obs")}
    read = Read(write_hdf5(tmp_path / "x.h5", FEW | pairs), axes=axes)
    assert_same(read.rows["reward"], FEW["reward"])


@pytest.mark.parametrize("has_room_for_finals", [False, True])
def test_blank_rows_after_each_episode_are_padding(tmp_path, has_room_for_finals):
    def padded(name, array):
        size = 6 + (has_room_for_finals and name == "states")
        return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])

    parts = enumerate(map(stored, episodes(FEW)))
    groups = {f"ep{n}": {name: padded(name, own[name]) for name in own} for n, own in parts}
    rows = Read(write_hdf5(tmp_path / "x.h5", groups)).rows
    assert_same(rows, marked(FEW, None if has_room_for_finals else ends(FEW)))
