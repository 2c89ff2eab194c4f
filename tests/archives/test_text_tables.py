"""CSV and JSON files, as people write them."""

import csv
import gzip
import io
import json
import re

import numpy as np
import pytest
from helpers import assert_same
from helpers.rollouts import Read, episodes, marked, rollout, with_final, without

from mmbuf import errors
from mmbuf.archives.containers import tables, text
from mmbuf.archives.containers.columns import Column, InMemory
from mmbuf.archives.detect import open_source
from mmbuf.fields import trees
from mmbuf.storage.budget import Budget

ROWS = trees.transform(rollout(), lambda _, a: a.astype(float) if a.dtype.kind == "f" else a)
STEPS = [{name: array[at].tolist() for name, array in ROWS.items()} for at in range(15)]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 400)  # so that each file takes several blocks

    def read(content, name="x.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Read(tmp_path / name, **options)

    return read


def as_csv(steps):
    file = io.StringIO()
    writer = csv.DictWriter(file, steps[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(steps)
    return file.getvalue()


def spread(step):
    cells = {}
    for name, value in step.items():
        is_list = isinstance(value, list)
        cells |= {f"{name}_{at}": x for at, x in enumerate(value)} if is_list else {name: value}
    return cells


def changed(at, **values):
    return [step | values if number == at else step for number, step in enumerate(STEPS)]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


CSV = as_csv(list(map(spread, STEPS)))
HEADER, _, BODY = CSV.partition("\n")


@pytest.mark.parametrize(
    ("header", "fields"),
    [
        ("obs_10,obs_2,obs_0,a", {"obs": ["obs_0", "obs_2", "obs_10"], "a": ["a"]}),
        ("Unnamed: 0,o[0],o[1],a.1,a.2", {"o": ["o[0]", "o[1]"], "a": ["a.1", "a.2"]}),
        ("s,s2,obs,obs2", {name: [name] for name in ("s", "s2", "obs", "obs2")}),
        ("s1,a,s2", {name: [name] for name in ("s1", "a", "s2")}),
        ("s1,s2", {"s": ["s1", "s2"]}),
        ("s0,s1,s20,s21", {"s": ["s0", "s1"], "s2": ["s20", "s21"]}),
        ("s0,s1,s_0,s_1", {"s": ["s0", "s1"], "s_": ["s_0", "s_1"]}),
        ("o_tp10,o_tp11", {"o_tp1": ["o_tp10", "o_tp11"]}),
    ],
)
def test_which_columns_make_a_vector(header, fields):
    random = np.random.default_rng(0)
    table = {name: InMemory(name, random.random(9)) for name in header.split(",")}
    assert tables.fields_of(table) == fields


def test_a_state_beside_the_next_is_no_vector():
    table = {"s1": InMemory("s1", np.arange(9)), "s2": InMemory("s2", np.arange(9) + 1)}
    assert tables.joined(table) == table


def test_a_vector_with_an_unreadable_part_is_unreadable():
    table = {f"o{at}": InMemory("", np.ones(9)) for at in range(2)} | {"o2": Column("", (9,))}
    [vector] = tables.joined(table).values()
    assert not vector.has_rows(9)


SAVED = {
    "clean": CSV,
    "tabs": CSV.replace(",", "\t"),
    "spaces": CSV.replace(",", " "),
    "spaces by savetxt": "# " + CSV.replace(",", " "),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "Windows": "\ufeff" + CSV.replace("\n", "\r\n"),
    "capitals": CSV.upper().replace(",", " , "),
    "empty rows": CSV.replace("\n", ",\n\n,,,\n"),
    "title": "sep=,\nRun,3,2024\nreward,dense\n\n" + CSV,
    "comments": f"# {CSV}# the end\n",
    "appended to": CSV.replace("\n6.0,", f"\n{HEADER}\n6.0,"),
    "index": "".join(f"{at or ''},{line}\n" for at, line in enumerate(CSV.splitlines())),
}


@pytest.mark.parametrize("how", SAVED)
def test_csv_however_it_is_saved(read, how):
    found = read(SAVED[how])
    assert_same(found.rows, marked(ROWS))
    assert not found.notes


def test_gzip(read):
    assert_same(read(gzip.compress(CSV.encode()), "X.CSV.GZ").rows, marked(ROWS))


@pytest.mark.parametrize(
    "printed",
    [
        np.ndarray.tolist,
        str,
        repr,
        lambda obs: tuple(obs.tolist()),
        lambda obs: repr(obs.astype(np.float32)),
        lambda obs: f"[{', '.join(f'np.float32({each})' for each in obs.tolist())}]",
    ],
)
def test_lists_in_cells(read, printed):
    obs = np.arange(-30, 30).reshape(2, 30) / 4  # NumPy breaks these over several lines.
    steps = [{"obs": printed(row), "action": 1} for row in obs]
    assert_same(read(as_csv(steps)).rows["obs"], obs)


def test_matrices_in_cells(read):
    obs = np.arange(12).reshape(2, 2, 3)
    assert_same(read(as_csv([{"obs": row, "action": 1} for row in obs])).rows["obs"], obs)


def test_numbers_are_exact_and_other_columns_are_kept(read):
    others = {"seed": 2**63 - 1, "loss": "", "level": "easy, 2"}
    steps = [step | others for step in STEPS]
    steps[-1] |= {"loss": 0.1 + 0.2, "level": "much harder"}
    rows = read(as_csv(steps)).rows
    assert rows["seed"].tolist() == [2**63 - 1] * 15
    assert_same(rows["loss"], np.array([np.nan] * 14 + [0.1 + 0.2]))
    assert rows["level"].tolist() == ["easy, 2"] * 14 + ["much harder"]


def test_nested_names_and_words(read):
    rows = read("obs.x,obs.y,action,reward\n1,2,left,0\n3,4,up,1\n").rows
    assert_same(rows["obs"], {"x": np.array([1, 3]), "y": np.array([2, 4])})
    assert rows["action"].tolist() == ["left", "up"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (as_csv(changed(12, reward="n/a")), "line 14: reward holds 'n/a'"),
        (as_csv(changed(0, terminated="")), "line 2: terminated has an empty cell"),
        (as_csv(changed(3, action=2**64)), "line 5: action .* not a 64-bit number"),
        (as_csv(changed(3, action="1_0")), "line 5: action holds '1_0'"),
        (as_csv(changed(9, obs=[1, 2])), r"line 11: obs has the shape \(2,\)"),
        (as_csv(changed(9, obs="[1, 2, 3")), "line 11: obs .* not a list"),
        (as_csv(changed(0, obs=np.arange(2000))), 'line 2: obs was cut short with "..."'),
        (CSV.replace("\n1.0,", "\n?,"), r"line 2: obs holds '\?'"),
        (CSV[:-12], "line 16: it has 8 cells, but line 1 has 10"),
        (CSV.replace("obs_1", "obs_0"), "line 1: 2 columns are named 'obs_0'"),
        ("obs\taction\n1,234\t1\n", "line 2: obs holds '1,234'.* decimal point"),
        ("obs;action\n0,5;1\n0,7;1\n1.234;1\n", "line 4: obs holds '1.234'.* decimal comma"),
        (CSV.encode("utf-16"), "not UTF-8"),
        (HEADER, "no rows of numbers"),
        ("obs,action,reward\n[0.5, 1],1,0\n", "line 2: .* a list needs quotes"),
    ],
    ids=range(15),
)
def test_a_bad_csv_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(errors.FormatError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("top", "index"), [("", ""), ("My run\n", ""), ("0,1,2,3,4,5\n", ""), (",0,1,2,3,4,5\n", "9,")]
)
def test_without_a_header_the_advice_works(read, top, index):
    names = ("obs", "action", "reward", "terminated")
    body = as_csv([spread({name: step[name] for name in names}) for step in STEPS])
    content = top + "".join(f"{index}{line}\n" for line in body.splitlines()[1:])
    with pytest.raises(errors.FormatError, match="no header") as refusal:
        read(content)
    rename = dict(re.findall(r"([\d-]+)=(\w+)", str(refusal.value)))
    rows = read(content, rename=rename).rows
    assert_same({name: rows[name] for name in names}, {name: ROWS[name] for name in names})


def test_columns_with_names_of_their_own_make_one_field(read):
    content = "x,v,action\n1,2,0\n3,4,1\n"
    with pytest.raises(errors.FormatError, match="A=obs/A,B=obs/B"):
        read(content)
    parts = read(content, rename={"x": "obs/x", "v": "obs/v"}).rows["obs"]
    assert_same(parts, {"x": np.array([1, 3]), "v": np.array([2, 4])})
    assert read(content, rename={"0-1": "obs"}).rows["obs"].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("rename", [{"0-10": "obs"}, {"0-3": "obs", "3": "action"}, {"2-1": "obs"}])
def test_positions_must_fit(read, rename):
    with pytest.raises(errors.ArgumentError, match="among the columns 0 to 9"):
        read(BODY, rename=rename)


WHOLE = [trees.transform(episode, lambda _, array: array.tolist()) for episode in episodes(ROWS)]
STEP_LISTS = [STEPS[:4], STEPS[4:5], STEPS[5:12], STEPS[12:]]
JSON = {
    "steps.jsonl": as_lines(STEPS),
    "numbered.ndjson": "\ufeff" + as_lines(map(spread, STEPS)).replace("\n", "\r\n\r\n"),
    "array.json": json.dumps(STEPS),
    "indented.json": json.dumps(STEPS, indent=2),
    "columns.json": json.dumps({name: array.tolist() for name, array in ROWS.items()}),
    "episodes.jsonl": as_lines(WHOLE),
    "finals.jsonl": as_lines(
        without(whole, "next_obs") | {"obs": with_final(episode).tolist()}
        for whole, episode in zip(WHOLE, episodes(ROWS), strict=True)
    ),
    "lists.jsonl": as_lines(STEP_LISTS),
    "wrapped.json": json.dumps([{"steps": steps} for steps in STEP_LISTS]),
}


@pytest.mark.parametrize("name", JSON)
def test_json_however_it_is_arranged(read, name):
    assert_same(read(JSON[name], name).rows, marked(ROWS))


def test_json_episodes_of_one_length(read):
    rows = rollout((4, 4, 4), width=2)
    lines = as_lines({name: array.tolist() for name, array in e.items()} for e in episodes(rows))
    found = read(lines, "x.jsonl").rows
    assert found["_first"].tolist() == [True, False, False, False] * 3
    assert found["obs"].tolist() == rows["obs"].tolist()


def test_nested_objects_and_one_that_comes_and_goes(read):
    steps = [{"obs": {"arm": [at, 0.5], "on": True}, "action": at, "info": None} for at in range(4)]
    steps[2]["info"] = {"won": True}
    found = read(as_lines(steps), "x.jsonl")
    arm = np.array([[at, 0.5] for at in range(4)])
    assert_same(found.rows["obs"], {"arm": arm, "on": np.ones(4, bool)})
    assert "left out, as not data of each step: info/won" in found.notes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.jsonl", as_lines(STEPS)[:-9], "line 15: it is not JSON"),
        ("x.jsonl", as_lines(STEPS[:7]) + "{'a': 1}\n" + as_lines(STEPS), "line 8: it is not JSON"),
        ("x.json", json.dumps(STEPS)[:-1], "line 1: it is not JSON"),
        ("x.jsonl", as_lines(changed(9, reward=None)), "line 10: a step has no value for reward"),
        ("x.jsonl", as_lines(changed(9, reward="1")), "line 10: reward is '1'"),
        ("x.jsonl", as_lines(changed(9, obs=[1])), r"line 10: obs is \[1\]"),
        ("x.jsonl", "[[0.5], 1, 0]\n", "line 1: .* has no names"),
        ("x.jsonl", '{"a":' * 50 + "1" + "}" * 50, "nested too deep"),
        ("x.json", '{"obs": {"0": 1, "1": 2}, "action": {"0": 1, "1": 0}}', 'orient="records"'),
    ],
    ids=range(9),
)
def test_bad_json_is_refused_with_the_cause(read, name, content, message):
    with pytest.raises(errors.FormatError, match=message):
        read(content, name)


@pytest.mark.parametrize("name", ["x.csv", "x.jsonl"])
def test_a_line_must_fit_the_budget(tmp_path, name):
    (tmp_path / name).write_bytes(b'{"obs": [' + b"0, " * 200_000)
    with pytest.raises(errors.ArgumentError, match=r"line 1: a record has more than 541,666"):
        open_source(tmp_path / name, Budget(32_000_000))


def test_an_action_with_words_in_it_stays_text(tmp_path):
    lines = ["state,action,reward,next_state", """1,"(1, 'left')",0,2""", """2,"(3, 'up')",1,3"""]
    (tmp_path / "x.csv").write_text("\n".join(lines))
    assert Read(tmp_path / "x.csv").rows["action"].tolist() == ["(1, 'left')", "(3, 'up')"]
