"""The ways in which home-made files lay out their steps. Each piece of advice is followed."""

import re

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
    without_finals,
    wrapped,
    write_hdf5,
)

from mmbuf import errors
from mmbuf.cli.main import _parser, _reading, main
from mmbuf.fields import trees

LENGTHS = np.array([4, 2, 7, 3])
ROWS, STOPS = rollout(LENGTHS), np.cumsum(LENGTHS)
COUNT, FLAGS = STOPS[-1], ("terminated", "truncated")
BARE = without(ROWS, "next_obs", *FLAGS)
EVEN = rollout([6] * 4)


@pytest.fixture(params=[".npz", pytest.param(".h5", marks=pytest.mark.slow)])
def save(request, tmp_path):
    def save(tree):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}{request.param}"
        if request.param == ".h5":
            return write_hdf5(path, tree)
        np.savez(path, **{trees.path_of(keys): array for keys, array in trees.walk(tree)})
        return path

    return save


def following(path, advice):
    """Read a file that is refused, with the option in its error that matches `advice`."""
    with pytest.raises(errors.FormatError) as refusal:
        Read(path)
    [words] = set(re.findall(advice, str(refusal.value)))
    options = _reading(_parser().parse_args(["info", str(path), *words.split()]))
    return Read(path, **without(options, "memory"))


def stacked(parts, axis=0, width=None):
    """Padded with zeros to `width` steps."""

    def padded(array, extra):
        room = 0 if width is None else width + extra - len(array)
        return np.pad(array, [(0, room)] + [(0, 0)] * (array.ndim - 1))

    return {
        name: np.stack([padded(p[name], len(p[name]) - len(p["action"])) for p in parts], axis)
        for name in parts[0]
    }


def with_finals(rows):
    return [without(each, "next_obs") | {"obs": with_final(each)} for each in episodes(rows)]


NUMBERS = np.repeat([7, 3, 9, 4], LENGTHS)
STEPS = np.concatenate([np.arange(length) for length in LENGTHS])


@pytest.mark.parametrize(
    "edges",
    [
        {"episode_starts": STEPS == 0},
        {"Episode-Starts": (STEPS == 0)[:, None].astype("f4")},
        {"episode_starts": STOPS - LENGTHS},
        {"episode_ends": STOPS},
        {"meta": {"episode_ends": STOPS.astype("u4")}},
        {"episode_ends": STOPS - 1},
        {"episode_terminals": ends(ROWS)},
        {"traj_lengths": LENGTHS},
        {"ep_lens": np.array([4, 0, 2, 7, 3], "f8")},
        {"episode_index": NUMBERS},
        {"infos": {"TRAJ_ID": NUMBERS[:, None]}},
        {"episode": NUMBERS.astype("S")},
        {"step": STEPS + 1},
    ],
    ids=str,
)
def test_no_successor_crosses_an_edge(save, edges):
    read = Read(save(BARE | edges))
    assert_same(without(read.rows, *edges), without(without_finals(ROWS), *FLAGS))
    assert "the episodes are those of" in read.inferences
    assert not read.notes


def test_the_steps_may_be_in_a_group_beside_their_edges(save):
    rows = Read(save({"data": BARE, "meta": {"episode_ends": STOPS}})).rows
    assert_same(rows, without(without_finals(ROWS), *FLAGS))


@pytest.mark.parametrize("counter", [np.arange(COUNT), np.arange(COUNT) * 4, np.arange(COUNT) / 50])
def test_a_clock_is_no_edge(save, counter):
    assert Read(save(BARE | {"t": counter})).rows["_first"].sum() == 1


def test_edges_that_do_not_add_up(save):
    path = save(BARE | {"episode_lengths": LENGTHS[:-1]})
    expected = without(without_finals(cut(ROWS, 0, 13)), *FLAGS)
    assert_same(following(path, r"--rows \d+").rows, expected)
    assert following(path, r"--rename \w+=other").rows["_first"].sum() == 1


def test_any_array_can_be_named_as_the_edges(save):
    rows = Read(save(BARE | {"cuts": STOPS}), rename={"cuts": "episode_ends"}).rows
    assert_same(rows, without(without_finals(ROWS), *FLAGS))


@pytest.mark.parametrize(
    ("flag", "advice"),
    [(ends(ROWS), "terminated"), (1.0 - ends(ROWS), "not_done"), (STEPS == 0, "episode_starts")],
)
def test_an_unknown_flag_is_not_overlooked(save, flag, advice):
    path = save(BARE | {"mark": flag})
    rows = following(path, f"--rename mark={advice}").rows
    assert_same(without(rows, *FLAGS), without(without_finals(ROWS), *FLAGS))
    assert following(path, "--roles terminated=none").rows["_first"].sum() == 1


@pytest.mark.parametrize("edges", [{}, {"episode_lengths": LENGTHS}])
def test_a_final_observation_in_each_episode(save, edges):
    assert_same(Read(save(join(with_finals(ROWS)) | edges)).rows, marked(ROWS))


def test_imitations_layout(save):
    stored = without(join(with_finals(ROWS)), *FLAGS)
    stored |= {"indices": STOPS[:-1], "terminal": ROWS["terminated"][STOPS - 1]}
    assert_same(Read(save(stored)).rows, marked(ROWS))


@pytest.mark.parametrize(
    "stored",
    [
        stacked(with_finals(EVEN)),
        stacked(episodes(EVEN)),
        without(stacked(with_finals(EVEN)), *FLAGS) | {"terminal": EVEN["terminated"][5::6]},
    ],
)
def test_episodes_as_the_first_axis(save, stored):
    read = Read(save(stored))
    assert_same(read.rows, marked(EVEN))
    assert "the first axis counts episodes" in read.inferences


def test_flags_can_show_that_the_first_axis_is_episodes(save):
    assert_same(Read(save(without(stacked(episodes(EVEN)), "next_obs"))).rows, without_finals(EVEN))


@pytest.mark.parametrize("parts", [episodes(ROWS), with_finals(ROWS)])
@pytest.mark.parametrize("told_by", ["nothing", "lengths", "filled"])
def test_padding_is_left_out(save, parts, told_by):
    stored = stacked(parts, width=8)
    if told_by != "nothing":
        stored["action"][np.arange(8) >= LENGTHS[:, None]] = -1
        stored[told_by] = LENGTHS if told_by == "lengths" else np.arange(8) < LENGTHS[:, None]
    assert_same(without(Read(save(stored)).rows, "filled"), marked(ROWS))


def test_two_axes_that_nothing_explains(save):
    parts = episodes(EVEN)
    path = save(without(stacked(parts), "next_obs", *FLAGS))
    expected = without(without_finals(EVEN), *FLAGS)
    assert_same(following(path, "--axes episodes,steps").rows, expected)
    assert following(path, "--axes steps(?!,)").rows["obs"].shape == (4, 6, 3)

    streams = [ROWS, rollout([9, 7], start=100)]
    read = following(save(stacked(streams, axis=1)), "--axes steps,environments")
    for found, rows in zip(read.streams, streams, strict=True):
        assert_same(found, marked(rows))


def test_a_second_axis_that_is_shared_by_chance_or_by_agents(save):
    joints = {"obs": ROWS["obs"], "action": -ROWS["obs"]}
    frames = {"obs": np.ones((COUNT, 3, 4, 4), "u1"), "action": ROWS["obs"]}
    agents = stacked([BARE, BARE], axis=1) | {"done": ends(ROWS)}
    for stored in joints, frames, agents:
        assert_same(Read(save(stored)).rows["obs"], stored["obs"])
    with pytest.raises(errors.ArgumentError, match="do not share two axes"):
        Read(save(ROWS), axes="episodes,steps")


def test_episodes_too_wide_to_read_whole(tmp_path):
    obs = np.random.default_rng(0).integers(1, 255, (2, 7, 800_000), "u1")
    stored = {"obs": obs, "action": np.ones((2, 6), int), "lengths": np.array([6, 5])}
    rows = Read(write_hdf5(tmp_path / "x.h5", stored)).rows
    assert_same(rows["next_obs"], np.concatenate([obs[0, 1:], obs[1, 1:6]]))


def test_environments_that_take_turns(save):
    streams = [
        rows
        | {
            "env_id": np.full(COUNT, number),
            "episode": np.cumsum(marked(rows)["_first"]) * 2 + number,
        }
        for number, rows in enumerate([ROWS, rollout([9, 7], start=100)])
    ]
    stored = {n: rows.reshape(-1, *rows.shape[2:]) for n, rows in stacked(streams, axis=1).items()}
    stored["worker"] = stored.pop("env_id")
    with pytest.raises(errors.FormatError, match=r"back and forth.* environments apart to env"):
        Read(save(without(stored, "next_obs")))
    read = Read(save(stored), rename={"worker": "env"})
    for found, rows in zip(read.streams, streams, strict=True):
        assert_same(without(found, "env"), marked(without(rows, "env_id")))


def in_slots(rows, slots):
    """As a ring holds them after they were all added."""
    stored = {name: np.zeros((slots, *a.shape[1:]), a.dtype) for name, a in rows.items()}
    for name, array in rows.items():
        stored[name][np.arange(len(array)) % slots] = array
    return stored


@pytest.mark.parametrize(
    "counters",
    [
        {"ptr": 16, "size": 16},
        {"_top": 16},
        {"mem_cntr": 16, "mem_size": 20},
        {"pos": 16, "size": 20},
    ],
    ids=str,
)
def test_a_part_filled_ring(save, counters):
    read = Read(save(in_slots(ROWS, 20) | {name: np.array(n) for name, n in counters.items()}))
    assert_same(read.rows, marked(ROWS))


@pytest.mark.parametrize("slots", [9, 11, 12])
@pytest.mark.parametrize("names", ["ptr size", "idx full", "mem_cntr", "position"])
def test_a_wrapped_ring(save, slots, names):
    counts = {"size": slots, "full": True, "mem_cntr": COUNT}
    counters = {name: np.array(counts.get(name, COUNT % slots)) for name in names.split()}
    read = Read(save(in_slots(ROWS, slots) | counters))
    assert_same(read.rows, wrapped(cut(marked(ROWS), COUNT - slots)))


def test_slots_that_hdf5_never_wrote(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for name, rows in ROWS.items():
            shape = (10**9, *rows.shape[1:])
            file.create_dataset(name, shape, rows.dtype, chunks=(4096, *shape[1:]))[:COUNT] = rows
    assert_same(following(tmp_path / "x.h5", "--rows 16 ").rows, marked(ROWS))
    with h5py.File(tmp_path / "x.h5", "r+") as file:
        file.attrs["size"] = COUNT
    assert_same(Read(tmp_path / "x.h5").rows, marked(ROWS))


def test_a_number_that_only_may_be_a_cursor_or_a_size(save):
    assert_same(Read(save(ROWS | {"index": np.array(2)})).rows, marked(ROWS))
    assert_same(following(save(ROWS | {"size": np.array(5)}), "--rows 16").rows, marked(ROWS))
    path = save(without(in_slots(ROWS, 11), "next_obs") | {"idx": np.array(5)})
    expected = wrapped(cut(without_finals(ROWS), 5))
    assert_same(following(path, "--rename idx=cursor").rows, expected)


def test_zeros_at_the_end_may_be_data(save):
    assert len(following(save(in_slots(ROWS, 20)), "--rows 20").rows["obs"]) == 20


@pytest.mark.parametrize(
    "names",
    [
        "s a r s_ term trunc",
        "state action reward state' terminal timeout",
        "obs1_buf acts_buf rews_buf obs2_buf done_buf trunc_buf",
        "state_memory action_memory reward_memory new_state_memory terminal_memory timeouts",
        "_observations _actions _rewards _next_obs _terminals _timeouts",
        "obs action reward afterwards terminated truncated",
        "seen action reward then terminated truncated",
    ],
)
def test_names_with_fillers_and_names_that_the_data_tells(save, names):
    assert_same(Read(save(dict(zip(names.split(), ROWS.values(), strict=True)))).rows, marked(ROWS))


@pytest.mark.parametrize(
    "flags",
    [
        {"not_dones": 1.0 - ends(ROWS), "not_dones_no_max": 1.0 - ROWS["terminated"]},
        {"done": ends(ROWS), "done_no_max": ROWS["terminated"]},
        {"dones": ends(ROWS), "terminals": ROWS["terminated"]},
        {"masks": 1.0 - ROWS["terminated"], "timeouts": ROWS["truncated"]},
    ],
    ids=lambda flags: "-".join(flags),
)
def test_timeouts_are_told_from_terminations(save, flags):
    rows = Read(save(without(ROWS, *FLAGS) | flags)).rows
    assert_same({name: rows[name] for name in marked(ROWS)}, marked(ROWS))


@pytest.mark.parametrize("noise", [1e-9, 0.01])
def test_an_observation_that_was_rounded_or_read_again_starts_no_episode(save, noise):
    stored = without(ROWS, *FLAGS) | {"next_obs": ROWS["next_obs"].astype("f8") + noise}
    rows = Read(save(stored)).rows
    assert_same(rows["_first"], marked(ROWS)["_first"])
    assert_same(rows["next_obs"], stored["next_obs"])


def test_info_says_what_was_taken_for_what(save, capsys):
    main(["info", str(save({"S": BARE["obs"], "acts": BARE["action"], "ends": STOPS}))])
    shown = capsys.readouterr().out
    assert re.search(r"read as\n(  .*\n)*  S is obs\n", shown)
    assert "the episodes are those of ends" in shown


@pytest.mark.parametrize("is_for_episodes", [False, True])
def test_a_flag_that_is_also_set_at_the_step_limit(save, is_for_episodes):
    lengths = np.array([7, 20, 3, 20])
    rows = rollout(lengths)
    stored = without(rows, *FLAGS) | {"terminal": ends(rows)}
    if is_for_episodes:
        stored |= {"terminal": np.ones(4, bool), "lengths": lengths}
    assert "give --max-episode-steps 20 " in Read(save(stored)).notes
    read = Read(save(stored), max_episode_steps=20)
    assert_same(read.rows, marked(rows))
    assert "--rename terminal=terminated" in read.notes
    read = Read(save(stored), max_episode_steps=20, rename={"terminal": "terminated"})
    assert_same(read.rows["terminated"], ends(rows))


@pytest.mark.parametrize("has_final", [False, True])
def test_an_unfilled_slot_is_no_final_observation(save, has_final):
    rows = rollout([9])
    stored = in_slots(without(rows, "next_obs"), 20) | {"ptr": np.array(9)}
    stored |= in_slots({"obs": with_final(rows) if has_final else rows["obs"]}, 21)
    assert_same(Read(save(stored)).rows, marked(rows) if has_final else without_finals(rows))


def test_a_pointer_of_git_lfs_is_named(tmp_path):
    (tmp_path / "x.csv").write_text("version https://git-lfs.github.com/spec/v1\nsize 12345\n")
    with pytest.raises(errors.FormatError, match="git lfs pull"):
        Read(tmp_path / "x.csv")


def test_a_successor_whose_keys_are_in_another_order(save):
    own = {"arm": ROWS["obs"], "eye": -ROWS["obs"]}
    rows = ROWS | {"obs": own, "next_obs": {"eye": -ROWS["next_obs"], "arm": ROWS["next_obs"]}}
    assert_same(Read(save(rows)).rows["_first"], marked(ROWS)["_first"])


@pytest.mark.parametrize("outcome", [{"reward": np.ones(4)}, {"done": np.arange(4) % 2 == 0}])
def test_one_outcome_for_each_episode_does_not_make_it_a_step(save, outcome):
    path = save(without(stacked(episodes(EVEN)), "next_obs", "reward", *FLAGS) | outcome)
    assert_same(following(path, "--axes episodes,steps").rows["obs"], EVEN["obs"])


def test_padding_that_repeats_the_last_step(save):
    places = np.minimum(np.arange(8), LENGTHS[:, None] - 1) + (STOPS - LENGTHS)[:, None]
    assert_same(Read(save({name: rows[places] for name, rows in ROWS.items()})).rows, marked(ROWS))


def test_a_part_filled_ring_of_whole_numbers(save):
    rows = ROWS | {name: ROWS[name][:, 0].astype(int) for name in ("obs", "next_obs")}
    assert_same(Read(save(in_slots(rows, 20) | {"ptr": np.array(COUNT)})).rows, marked(rows))


@pytest.mark.parametrize("name", ["_insert_index", "buffer_counter", "where"])
def test_the_data_confirms_a_cursor_of_any_name(save, name):
    read = Read(save(in_slots(ROWS, 11) | {name: np.array(5.0), "seed": np.array(3)}))
    assert_same(read.rows, wrapped(cut(marked(ROWS), 5)))


def test_slots_of_junk_are_no_older_rows(save):
    junk = {
        name: np.random.default_rng(0).permutation(rows) for name, rows in rollout([30]).items()
    }
    junk["next_obs"], junk["truncated"][-1] = junk["next_obs"] * 7, True
    path = save(join([ROWS, junk]) | {"ptr": np.array(COUNT)})
    assert_same(following(path, "--rows 16").rows, marked(ROWS))


def test_a_previous_observation_is_the_observation_unless_it_is_a_history(save):
    stored = without(ROWS, "next_obs") | {"prev_obs": ROWS["obs"], "obs": ROWS["next_obs"]}
    assert_same(Read(save(stored)).rows, marked(ROWS))
    history = np.roll(ROWS["obs"], 1, axis=0) * (STEPS > 0)[:, None].astype("f4")
    rows = Read(save(without(ROWS, "next_obs") | {"prev_obs": history})).rows
    assert_same(without(rows, "prev_obs"), without_finals(ROWS))


def test_a_sparse_reward_is_no_successor_of_a_cell(save):
    stored = {"obs": np.arange(40) % 4 // 3, "action": np.ones(40, int), "bonus": np.zeros(40, int)}
    assert "bonus" in Read(save(stored)).rows


def test_flags_in_the_first_row_of_the_following_episode(save):
    rows = Read(save(BARE | {"step": STEPS, "dones": np.append(False, ends(ROWS)[:-1])})).rows
    assert_same(rows["_first"], marked(ROWS)["_first"])
    assert_same(rows["terminated"][:-1], ends(ROWS)[:-1])


def test_steps_start_again_within_one_number(save):
    rows = Read(save(BARE | {"step": STEPS, "episode": NUMBERS * 0})).rows
    assert_same(rows["_first"], marked(ROWS)["_first"])


@pytest.mark.parametrize("place", ["first", "last", "last, with the flags"])
def test_a_row_that_holds_only_an_observation(save, place):
    rows, parts = ROWS | {"action": ROWS["action"] * 1.0}, []
    for episode in with_finals(rows):
        for name in ("action", "reward", *FLAGS):
            is_first = place == "first" or (name in FLAGS and "flags" in place)
            filler = False if name in FLAGS else np.nan
            episode[name] = np.insert(episode[name], 0 if is_first else len(episode[name]), filler)
        parts.append(episode)
    assert_same(Read(save(join(parts))).rows, marked(rows))


def test_a_step_limit_beside_the_rows_is_no_cursor(save):
    rows = rollout([5, 2])
    stored = without(rows, *FLAGS) | {"done": np.arange(7) == 6, "horizon": np.array(5)}
    assert_same(Read(save(stored)).rows["obs"], rows["obs"])
