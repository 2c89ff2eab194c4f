"""Fields under the names that people give them.

`stored/version-1/spelled` has `rollout(**SPINNING_UP)` as that version stored it: in a buffer, a
flat export and a checkpoint.
"""

import shutil

import h5py
import numpy as np
import pytest
from helpers import assert_same, faults_in, marked, plain, row, serials
from helpers.stored import STORED

import mmbuf
from mmbuf import errors
from mmbuf.cli.main import main

ROWS = 40
SPINNING_UP = {"next_obs": "obs2", "reward": "rews", "terminated": "dones"}
OLD = STORED / "version-1/spelled"


def rollout(**names):
    """Episodes of five steps. Observations chain across them, so only the flag shows an end."""
    numbers = np.arange(ROWS)
    fields = {
        "obs": np.stack([numbers, -numbers], 1).astype("f4"),
        "action": numbers % 3,
        "reward": (numbers + 2).astype("f4"),
        "next_obs": np.stack([numbers + 1, -numbers - 1], 1).astype("f4"),
        "terminated": numbers % 5 == 4,
    }
    return {names.get(name, name): array for name, array in fields.items()}


def assert_draws_rightly(buffer, **names):
    batch, rows = buffer.sample(200, n_step=3, gamma=0.5), rollout()
    starts = serials(buffer, batch)
    lasts = np.minimum(starts + 2, starts // 5 * 5 + 4)
    returns = [
        sum(0.5**k * (start + k + 2) for k in range(last - start + 1))
        for start, last in zip(starts, lasts, strict=True)
    ]
    expected = {name: rows[name][starts] for name in ("obs", "action")}
    expected |= {name: rows[name][lasts] for name in ("next_obs", "terminated")}
    expected["reward"] = np.array(returns, "f4")
    assert_same(plain(batch), {names.get(name, name): array for name, array in expected.items()})
    assert (serials(buffer, buffer.sample_sequences(50, 4))[:, 0] % 5 < 2).all()
    assert buffer.stats()["episode_return"] == {"min": 20, "mean": 107.5, "max": 195}


@pytest.mark.parametrize(
    "names",
    [
        *({"terminated": name} for name in ("terminal", "is_terminal", "terminations", "isLast")),
        SPINNING_UP,
        {"next_obs": "obs_next", "reward": "rew", "terminated": "timeouts", "action": "act"},
        {"obs": "obses", "next_obs": "next_obses", "reward": "rewards", "terminated": "terminals"},
        {"obs": "State", "next_obs": "newState", "reward": "Reward", "terminated": "Done"},
        {"obs": "state", "next_obs": "state_"},
        {"obs": "s", "next_obs": "s2"},
        {"obs": "goal", "next_obs": "goal_next"},
        {"next_obs": "next_observation"},
    ],
    ids=lambda names: "-".join(names.values()),
)
def test_usual_spellings_draw_as_the_standard_ones(buffer, names):
    for number in range(7):
        buffer.add(row(rollout(**names), number))
    buffer.extend({name: array[7:] for name, array in rollout(**names).items()})
    assert_draws_rightly(buffer, **names)
    assert len(buffer._handle.store.layout.schema.pairs) == 1
    buffer.close()
    with mmbuf.open(buffer.path) as reopened:
        assert_draws_rightly(reopened, **names)


@pytest.mark.parametrize("dropped", [(), ("is_first",), ("is_last", "is_terminal")])
def test_dreamers_flags(buffer, dropped):
    steps = np.arange(ROWS) % 5
    flags = {"is_first": steps == 0, "is_last": steps == 4, "is_terminal": np.arange(ROWS) == 9}
    buffer.extend({name: flags[name] for name in flags if name not in dropped}, image=steps)
    assert set(buffer.sample_sequences(99, 4)["image"][:, 0]) == {0, 1}
    assert_same(buffer.read()["_first"], steps == 0)


def test_not_done_is_an_end_flag_turned_over(buffer, tmp_path):
    rows = rollout()
    ends = rows.pop("terminated")
    buffer.extend(rows, not_done=1.0 - ends, not_done_no_max=1.0 - ends)
    batch = buffer.sample(99, n_step=3)
    assert_same(batch["not_done"], 1.0 * (serials(buffer, batch) % 5 < 2))
    assert_same(batch["not_done_no_max"], batch["not_done"])
    mmbuf.export_hdf5(buffer, tmp_path / "x.h5")
    with h5py.File(tmp_path / "x.h5") as file:
        assert_same(file["terminals"][:], ends)


def test_a_reward_is_a_float_by_any_name(tmp_path):
    with mmbuf.ReplayBuffer(tmp_path / "seen", 9) as buffer:
        buffer.add(rewards=0)
        buffer.add(rewards=0.5)
        assert_same(buffer.read()["rewards"], np.array([0, 0.5], "f4"))
    with mmbuf.ReplayBuffer(tmp_path / "declared", 9, schema={"rewards": "int8"}) as buffer:
        buffer.extend(rewards=[100, 101])
        assert sorted(buffer.sample(2, n_step=2, gamma=0.5, replace=False)["rewards"]) == [
            101,
            150.5,
        ]


def test_a_name_is_not_believed_against_the_values(buffer):
    buffer.extend(
        terms=np.arange(9.0)[::-1], terminal=["tty"] * 9, camera=range(9), camera2=range(9)
    )
    assert buffer.sample_sequences(1, 9)["camera2"].tolist() == [list(range(9))]
    assert buffer._handle.store.layout.schema.roles == {}


def test_a_second_agents_observation_is_no_successor(buffer):
    steps = np.arange(9)
    buffer.extend(obs1=steps, obs2=steps, next_obs1=steps + 1, next_obs2=steps + 1, reward=steps)
    batch = buffer.sample(9, n_step=3)
    assert_same(batch["obs2"], batch["obs1"])


def test_a_mask_beside_done_is_doubted_and_can_be_named(folder, tmp_path):
    numbers = np.arange(ROWS)
    masks, ends = 1.0 * (numbers % 10 != 4), 1.0 * (numbers % 5 == 4)
    with mmbuf.ReplayBuffer(folder, ROWS) as buffer:
        buffer.extend(rewards=numbers, masks=masks, dones_float=ends, odd=numbers % 2 > 0)
        assert buffer.sample_episodes(1)["masks"].shape == (1, 5)
        with pytest.raises(errors.SchemaError, match=r"and 'masks' could.*{'not_done': 'masks'}"):
            buffer.sample(1, n_step=3)
    mmbuf.convert(folder, tmp_path / "wrong", roles={"terminated": "masks"})
    roles = {"not_done": "masks"}
    with mmbuf.import_archive(tmp_path / "wrong", tmp_path / "right", roles=roles) as buffer:
        batch = buffer.sample(99, n_step=5)
        assert_same(batch["masks"], 1.0 * (serials(buffer, batch) % 10 > 4))
        assert batch["dones_float"].all()
        mmbuf.export_hdf5(buffer, tmp_path / "x.h5")
    with h5py.File(tmp_path / "x.h5") as file:
        assert_same(file["terminals"][:], masks == 0)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"rew_n": np.ones(3) / 2, "done_n": np.zeros(3, bool)}, "'done_n'.*'rew_n'"),
        ({"obs": np.ones((3, 8)), "reward": 1, "dw": np.zeros(3, bool)}, "'dw' could"),
        ({"reward": 1, "truncated": False, "dw": False}, "'dw' could"),
        ({"rwd": 2, "terminated": False}, "'rwd' could be the reward"),
        ({"next": {"reward": 2.0}, "terminated": False}, "'next/reward'.*'FIELD'"),
    ],
)
def test_other_doubtful_fields(buffer, fields, named):
    buffer.add(fields)
    with pytest.raises(errors.SchemaError, match=named):
        buffer.sample(1, n_step=2)


@pytest.mark.parametrize(
    "rename", [{"terminated": "over"}, {"next_obs": "after", "reward": "pay"}, {"obs": "seen"}]
)
def test_a_role_follows_its_renamed_field(buffer, tmp_path, rename):
    buffer.extend(rollout())
    with mmbuf.import_archive(buffer.path, tmp_path / "copy", rename=rename) as copy:
        assert_draws_rightly(copy, **rename, **{"next_obs": "next_seen"} if "obs" in rename else {})


def test_fields_that_gain_roles_keep_their_rows_and_episodes(folder, tmp_path):
    rows = rollout(next_obs="after", terminated="over")
    rows |= {"obs": rows["obs"] / 3, "after": rows["after"] / 3, "over": 1.0 * rows["over"]}
    rows |= {
        "next_over": rows["over"],
        "done": np.zeros((ROWS, 2), bool),
        "cut": np.zeros((ROWS, 3)),
    }
    with mmbuf.ReplayBuffer(
        folder, ROWS, store_as=dict.fromkeys(["obs", "over"], "float16")
    ) as old:
        old.extend(rows)
    roles = {"next_obs": "after", "terminated": "over", "truncated": "cut"}
    with mmbuf.import_archive(folder, tmp_path / "new", roles=roles) as new:
        assert_same(new.read()["_first"], np.arange(ROWS) % 5 == 0)


LETTERS = {"obs": "s", "action": "a", "reward": "r", "next_obs": "ns", "terminated": "dw"}


def test_roles_name_any_field_and_go_wherever_the_rows_do(folder, tmp_path):
    mmbuf.ReplayBuffer(folder, ROWS, roles=LETTERS).close()
    with mmbuf.ReplayBuffer(folder) as buffer:
        buffer.extend(rollout(**LETTERS))
        assert_draws_rightly(buffer, **LETTERS)
    mmbuf.ReplayBuffer(folder, roles=LETTERS).close()
    mmbuf.checkpoint(folder, tmp_path / "checkpoint")
    for layout in ("flat", "compact", "minari"):
        mmbuf.export_hdf5(folder, tmp_path / layout, layout=layout)
    for name in ("checkpoint", "flat", "compact", "minari"):
        with mmbuf.import_archive(tmp_path / name, tmp_path / f"from-{name}") as copy:
            assert_draws_rightly(copy, **LETTERS)
    with h5py.File(tmp_path / "flat") as file:
        assert {"observations", "next_observations", "actions", "rewards", "terminals"} < set(file)


@pytest.mark.parametrize("dtype", [bool, "f4", "i8"])
def test_a_draw_is_refused_while_a_field_could_be_the_end_flag(folder, tmp_path, dtype):
    rows = rollout(terminated="dw")
    with mmbuf.ReplayBuffer(folder, ROWS) as buffer:
        buffer.extend(rows | {"dw": rows["dw"].astype(dtype)}, logp=np.linspace(0, 1, ROWS))
        for draw in (
            lambda: buffer.sample(4, n_step=2),
            lambda: buffer.sample_sequences(4, 2),
            lambda: buffer.sample_episodes(1),
            lambda: next(buffer.batches(4, length=2, epochs=1)),
        ):
            with pytest.raises(errors.SchemaError, match=r"and 'dw' could.*{'terminated': 'dw'}"):
                draw()
        assert len(buffer.sample(4)["dw"]) == len(
            buffer.sample_sequences(4, 9, cross_episodes=1)["dw"]
        )
    with pytest.raises(errors.ArgumentError, match=r"convert.*roles"):
        mmbuf.ReplayBuffer(folder, roles={"terminated": "dw"})
    assert main(["convert", str(folder), str(tmp_path / "x.h5"), "--roles", "terminated=dw"]) == 0
    with h5py.File(tmp_path / "x.h5") as file:
        assert_same(file["episode_terminals"][:], rows["dw"])
    with mmbuf.import_archive(folder, tmp_path / "copy", roles={"terminated": "dw"}) as copy:
        assert copy.sample_episodes(3)["dw"].shape == (3, 5)

    mmbuf.checkpoint(folder, tmp_path / "saved")
    mmbuf.ReplayBuffer(folder, roles={"terminated": None}).close()
    mmbuf.checkpoint(folder, tmp_path / "saved")
    with mmbuf.import_archive(tmp_path / "saved", tmp_path / "restored") as restored:
        assert restored.sample_sequences(1, ROWS)["dw"].sum() == 8


def test_a_number_is_doubted_from_its_first_one_until_it_is_something_else(buffer):
    buffer.extend(d=np.zeros(9))
    assert buffer.sample_sequences(1, 9)["d"].shape == (1, 9)
    buffer.add(d=1)
    with pytest.raises(errors.SchemaError, match="'d' could be an end flag"):
        buffer.sample_sequences(1, 9)
    buffer.add(d=2.5)
    assert buffer.sample_sequences(1, 11)["d"].sum() == 3.5


def test_n_step_is_refused_while_a_field_could_be_the_reward(folder):
    with mmbuf.ReplayBuffer(folder, ROWS) as buffer:
        buffer.extend(rollout(reward="r"))
        assert buffer.sample_sequences(2, 5)["r"].shape == (2, 5)
        with pytest.raises(errors.SchemaError, match=r"such as {'reward': 'r'}"):
            buffer.sample(4, n_step=3)
    with mmbuf.ReplayBuffer(folder, roles={"reward": None}) as buffer:
        batch = buffer.sample(9, n_step=3)
        assert_same(batch["r"], batch["obs"][:, 0] + 2)


@pytest.mark.parametrize(
    ("roles", "why"),
    [
        ("dw", "must be a dict"),
        ({"dw": "terminated"}, "no role.*'terminated': 'dw'"),
        ({"terminated": "dw", "done": "dw"}, "two roles"),
        ({"terminated": "DW"}, "'DW', but the top-level fields are .*dw"),
        ({"terminated": "name"}, "end flag, and cannot be"),
    ],
)
def test_bad_roles_store_nothing(folder, roles, why):
    with (
        pytest.raises(errors.Error, match=why),
        mmbuf.ReplayBuffer(folder, 9, roles=roles) as buffer,
    ):
        buffer.add(dw=False, name="x")
    with mmbuf.ReplayBuffer(folder, 9, roles={"terminated": "dw"}) as buffer:
        buffer.add(dw=True, name="x")
        assert buffer.stats()["episodes"] == 1


def test_what_version_1_stored_under_such_names_opens_and_says_how_to_draw(folder, tmp_path):
    shutil.copytree(OLD / "buffer", folder)
    assert faults_in(folder) == []
    with mmbuf.ReplayBuffer(folder) as buffer:
        assert_same(plain(buffer.read()), rollout(**SPINNING_UP))
        mmbuf.checkpoint(buffer, tmp_path / "again")
    for source in (OLD / "checkpoint", tmp_path / "again"):
        mmbuf.convert(source, tmp_path / f"{source.name}-restored")
    for old in (folder, *tmp_path.glob("*-restored")):
        with mmbuf.open(old) as buffer:
            assert len(buffer.sample(4)["dones"]) == 4
            with pytest.raises(errors.SchemaError, match=r"'dones'.*mmbuf.convert"):
                buffer.sample(4, n_step=3)
    mmbuf.export_hdf5(folder, tmp_path / "x.h5")
    copies = []
    for number, source in enumerate((folder, OLD / "flat.h5", tmp_path / "x.h5")):
        with mmbuf.import_archive(source, tmp_path / str(number)) as copy:
            assert_draws_rightly(copy, **SPINNING_UP)
            copies.append(marked(copy.read()))
    assert_same(copies[0], copies[1])
