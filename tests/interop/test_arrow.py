"""Parquet and Arrow tables, as pyarrow, pandas and Minari write them."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from gymnasium import spaces
from helpers import assert_same, run_python
from helpers.environments import SPACES, as_image, as_nested
from helpers.rollouts import Read, cut, episodes, marked, rollout, with_final, without
from pyarrow import parquet

import mmbuf
from mmbuf import errors
from mmbuf.fields import trees

ROWS = rollout((40, 1, 70, 30))


def table_of(rows):
    return pa.table({name: pa.array(list(array)) for name, array in rows.items()})


def write_arrow(table, path, new=pa.ipc.new_file, compression=None):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=50)


@pytest.mark.parametrize(
    "write",
    [
        lambda table, path: parquet.write_table(table, path, row_group_size=50),
        write_arrow,
        lambda table, path: write_arrow(table, path, compression="lz4"),
        lambda table, path: write_arrow(table, path, pa.ipc.new_stream),
    ],
    ids=["parquet", "file", "feather", "stream"],
)
def test_each_type_of_column(tmp_path, monkeypatch, write):
    monkeypatch.setattr("mmbuf.archives.containers.arrow._PIECE_BYTES", 1000)
    obs, words = ROWS["obs"], np.array([f"步{number}" for number in ROWS["action"]])
    grids = obs[:, None] * np.ones((2, 1), np.float32)
    columns = {
        "fixed": pa.FixedSizeListArray.from_arrays(obs.ravel(), 3),
        "grid": pa.array(grids.tolist(), pa.large_list(pa.list_(pa.float32()))),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(grids),
        "hand": pa.StructArray.from_arrays([pa.array(list(obs)), words], ["at", "word"]),
        "label": pa.array(words).dictionary_encode(),
        "gaps": pa.array([None, *ROWS["reward"][1:]], pa.float32()),
        "ragged": pa.array([[0] * (number % 3) for number in ROWS["action"]]),
    }
    table = table_of(ROWS)
    for name, column in columns.items():
        table = table.append_column(name, column)
    write(table, tmp_path / "x.arrow")
    read = Read(tmp_path / "x.arrow")
    others = {"fixed": obs, "grid": grids, "tensor": grids, "label": words}
    assert_same(
        without(read.rows, "gaps", "ragged"),
        marked(ROWS) | others | {"hand": {"at": obs, "word": words}},
    )
    assert np.isnan(read.rows["gaps"]).tolist() == [True] + [False] * 140
    assert [row.tolist() for row in read.rows["ragged"]] == columns["ragged"].to_pylist()


def test_a_data_frame_with_numbered_columns(tmp_path):
    columns = {f"{name}_{at}": ROWS[name][:, at] for name in ("obs", "next_obs") for at in range(3)}
    frame = pd.DataFrame(columns | without(ROWS, "obs", "next_obs"), index=ROWS["action"] ** 2)
    frame.to_parquet(tmp_path / "x.parquet")
    read = Read(tmp_path / "x.parquet")
    assert (read.format, read.notes) == ("flat Parquet", "")
    assert_same(read.rows, marked(ROWS))


@pytest.mark.parametrize("name", ["part.{}.parquet", "train-{:05}-of-00012.parquet"])
def test_episodes_go_on_across_parts(tmp_path, name):
    for number in range(12):
        part = table_of(cut(ROWS, 12 * number, 12 * number + 12))
        parquet.write_table(part, tmp_path / name.format(number))
    assert_same(Read(tmp_path).rows, marked(ROWS))
    parquet.write_table(part.drop_columns("reward"), tmp_path / name.format(11))
    with pytest.raises(errors.FormatError, match="do not both have reward"):
        Read(tmp_path)


@pytest.mark.parametrize("write", [parquet.write_table, write_arrow])
def test_a_row_for_each_episode(tmp_path, write):
    own = [without(each, "next_obs") | {"obs": with_final(each)} for each in episodes(ROWS)]
    table = pa.Table.from_pylist([trees.transform(each, lambda _, x: x.tolist()) for each in own])
    write(table, tmp_path / "x")
    rows = Read(tmp_path / "x").rows
    assert {name: rows[name].tolist() for name in rows} == {
        name: array.tolist() for name, array in marked(ROWS).items()
    }


def test_splits_are_not_joined(tmp_path):
    for split in ("train", "test"):
        parquet.write_table(table_of(ROWS), tmp_path / f"{split}-00000-of-00001.parquet")
    with pytest.raises(errors.FormatError, match="test and train; give the files of one"):
        Read(tmp_path)
    assert_same(Read(tmp_path / "test-00000-of-00001.parquet").rows, marked(ROWS))


def test_a_missing_observation_is_refused(tmp_path):
    table = table_of(ROWS).set_column(0, "obs", pa.array([*ROWS["obs"].tolist()[1:], None]))
    parquet.write_table(table, tmp_path / "x")
    with pytest.raises(errors.FormatError, match=r"obs .* must have a row of fixed size"):
        Read(tmp_path / "x")


@pytest.mark.parametrize("write", [parquet.write_table, write_arrow])
def test_a_file_that_was_cut_short_is_refused(tmp_path, write):
    write(table_of(ROWS), path := tmp_path / "x")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(errors.FormatError, match="x cannot be read"):
        Read(path)


def test_a_page_beyond_the_budget_names_the_memory_that_it_needs(tmp_path):
    noise = [np.random.default_rng(number).bytes(60_000) for number in range(141)]
    table = table_of(ROWS).append_column("noise", pa.array(noise))
    parquet.write_table(table, tmp_path / "x", dictionary_pagesize_limit=1 << 24)
    with pytest.raises(errors.ArgumentError, match=r"page of 8\.46 MB in noise") as caught:
        mmbuf.convert(tmp_path / "x", tmp_path / "out", memory="32MB")
    [memory] = re.findall(r"at least (\d+ MB)", str(caught.value))
    mmbuf.convert(tmp_path / "x", tmp_path / "out", memory=memory)


def test_one_large_group_of_rows_is_read_within_the_budget(tmp_path):
    for size, rows in (("small", 500), ("large", 110_000)):
        obs = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(50 * rows), 50)
        table = pa.table({"obs": obs, "action": np.arange(rows), "timeouts": np.zeros(rows, bool)})
        parquet.write_table(
            table, tmp_path / f"{size}.parquet", compression="none", use_dictionary=False
        )
        with pa.ipc.new_file(tmp_path / f"{size}.arrow", table.schema) as writer:
            writer.write_table(table)
    code = """
        from mmbuf.archives.detect import open_source
        from mmbuf.cli.meter import PeakMemory
        from mmbuf.storage.budget import Budget
        for size in ("small", "large"):
            meter = PeakMemory()
            for path in Path(sys.argv[1]).glob(f"{size}.*"):
                open_source(path, Budget(32_000_000)).close()  # which spools the rows
        print(meter.growth())
    """
    assert int(run_python(code, tmp_path)) < 32_000_000


def counts_and_grids(obs):
    counts = obs.astype(np.int64)
    return {"counts": counts, "bits": (counts % 2).astype(np.int8)[:, None], "grid": obs[:, None]}


GRIDS = spaces.Dict(
    counts=spaces.MultiDiscrete([999] * 3),
    bits=spaces.MultiBinary([1, 3]),
    grid=spaces.Box(0, 999, (1, 3)),
)


def text_as_lists(_, array):
    return array.tolist() if array.dtype.kind == "U" else array


def save_minari(name, view, **options):
    """Twelve episodes, so that their names do not sort as their numbers do."""
    import minari

    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=trees.transform(view(with_final(own)), text_as_lists),
            actions=own["action"],
            rewards=own["reward"],
            terminations=own["terminated"],
            truncations=own["truncated"],
            infos={"x": with_final(own)[:, 0].tolist(), "hand": {"at": with_final(own)[:, None]}},
        )
        for own in episodes(rollout((3, 1, 2) * 4))
    ]
    options |= {"observation_space": SPACES.get(view, GRIDS), "action_space": spaces.Discrete(99)}
    return minari.create_dataset_from_buffers(name, buffers, algorithm_name="chance", **options)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari's, of metadata that is not given
@pytest.mark.parametrize(
    ("kind", "view", "jpeg"),
    [
        ("arrow", counts_and_grids, False),
        ("arrow", as_nested, True),
        ("parquet", as_nested, False),
        ("parquet", as_image, True),
    ],
)
def test_minari_s_tables_read_as_its_hdf5_does(tmp_path, monkeypatch, kind, view, jpeg):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    save_minari("table-v0", view, data_format=kind, jpeg_encoding=jpeg)
    twin = save_minari("twin-v0", view, data_format="hdf5", jpeg_encoding=jpeg)
    read = Read(tmp_path / "table-v0")
    assert read.format == f"Minari ({kind})"
    assert read.rows["next_infos"]["hand"]["at"].shape == (24, 1, 3)
    assert_same(read.rows, Read(tmp_path / "twin-v0").rows)

    mmbuf.convert(tmp_path / "table-v0", tmp_path / "again-v0", layout="minari")
    assert_same(minari.load_dataset("again-v0")[3].infos, twin[3].infos)
    with mmbuf.import_archive(tmp_path / "again-v0", tmp_path / "buffer") as buffer:
        space = minari.serialization.deserialize_space(buffer.attributes["observation_space"])
        assert (space, buffer.attributes["algorithm_name"]) == (twin.observation_space, "chance")
