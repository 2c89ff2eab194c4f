"""Converting archives of two sizes to HDF5 with memory="128MB"; and reading gzip HDF5"""

import json
import multiprocessing
import pickle
import shutil
import time
import warnings
import zipfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np

import mmbuf
from mmbuf.archives.detect import open_source
from mmbuf.archives.source import MemoryPlan
from mmbuf.cli.meter import PeakMemory, make_cold
from mmbuf.storage.budget import Budget

from .measure import alternate, report, require_disk, verdict
from .workloads import pieces

BUDGET = 128_000_000
_SHAPES, _ROW_BYTES, _PIECE_ROWS, _ENVS = {"": (376,)}, 3038, 4096, 4  # as wide as Humanoid
_NAMES = {
    "obs": "observations",
    "next_obs": "next_observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminals",
    "truncated": "timeouts",
}
_MOST_SLOWDOWN = 1.5  # of the time for each byte, that still counts as linear


def run(folder: Path, scale: float) -> None:
    require_disk(folder, 3 * 5e9 * scale)
    for kind, (write, suffix, least) in _KINDS.items():
        (own := folder / "kind").mkdir()
        write(own / f"warm-up{suffix}", 2 * _ENVS)
        paces = []
        for size in (least * scale, 10 * least * scale):
            rows, source = int(size / _ROW_BYTES) // _ENVS * _ENVS, own / f"{size:.0f}{suffix}"
            write(source, rows)
            if kind == "D4RL" and not paces:
                _compare_reading(source)
            make_cold(own)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                growth, seconds = process.submit(_measure, source, rows).result()
            paces.append(seconds / size)
            print(
                f"  {kind:18}{size / 1e9:5g} GB{seconds:7.1f} s{growth / 1e6:7.1f} MB"
                f"  target {BUDGET / 1e6:.0f} MB {verdict(growth <= BUDGET)}",
                flush=True,
            )
        shutil.rmtree(own)
        ratio = paces[1] / paces[0]
        print(f"  {'':18}{ratio:.2f}x the time for each byte; {verdict(ratio <= _MOST_SLOWDOWN)}")


def _measure(source: Path, rows: int) -> tuple[int, float]:
    warnings.simplefilter("ignore")
    target = source.with_name("target.h5")
    mmbuf.convert(source.with_stem("warm-up"), target)  # Memory counts from after compilation.
    target.unlink()
    meter, start = PeakMemory(), time.perf_counter()
    mmbuf.convert(source, target, memory=BUDGET)
    result = meter.growth(), time.perf_counter() - start
    with h5py.File(target) as file:
        np.testing.assert_array_equal(np.sort(file["rewards"]), np.arange(rows))
    target.unlink()
    return result


def _compare_reading(path: Path) -> None:
    def with_mmbuf() -> None:
        with closing(open_source(path, Budget(BUDGET))) as source:
            for _ in source.batches(MemoryPlan(BUDGET - 6_000_000, path.parent)):
                pass

    def with_h5py() -> None:
        with h5py.File(path) as file:
            for name in file:
                file[name][:]

    report(alternate({"mmbuf": with_mmbuf, "h5py": with_h5py}, 7), "s", {"h5py": 2})


def _write_d4rl(path: Path, rows: int) -> None:
    """With gzip and the chunks that h5py chooses, as D4RL's own files have."""
    with h5py.File(path, "w", rdcc_nbytes=1 << 28, rdcc_nslots=10_007) as file:
        datasets = {
            field: file.create_dataset(name, (rows, *like.shape[1:]), like.dtype, compression=1)
            for field, name in _NAMES.items()
            for like in [next(pieces(_SHAPES, 1, 1))[field]]
        }
        for number, piece in enumerate(pieces(_SHAPES, rows, _PIECE_ROWS)):
            for field, array in piece.items():
                datasets[field][number * _PIECE_ROWS : number * _PIECE_ROWS + len(array)] = array


def _write_npz(path: Path, rows: int) -> None:
    """As `np.savez` does."""
    with zipfile.ZipFile(path, "w") as archive:
        for field, array in _mapped(path, rows).items():
            with archive.open(f"{_NAMES[field]}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    _remove_maps(path)


def _write_sb3(path: Path, rows: int) -> None:
    """A real buffer of four environments that has wrapped, pickled as `save_replay_buffer` does."""
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    buffer = ReplayBuffer(_ENVS, Box(-9, 9, _SHAPES[""]), Box(-1, 1, (6,)), n_envs=_ENVS)
    buffer.buffer_size, buffer.pos, buffer.full = rows // _ENVS, rows // _ENVS // 3, True
    for field, array in _mapped(path, rows).items():
        name = "dones" if field == "terminated" else _NAMES[field]
        setattr(buffer, name, np.asarray(array).reshape(-1, _ENVS, *array.shape[1:]))
    with path.open("wb") as file:
        pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)
    del buffer, array
    _remove_maps(path)


def _write_tuples(path: Path, rows: int) -> None:
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    steps = []
    for piece in pieces(_SHAPES, rows, _PIECE_ROWS):
        steps += zip(*(piece[name] for name in names), strict=True)
    with path.open("wb") as file:
        pickle.dump(steps, file)


def _write_torch(path: Path, rows: int) -> None:
    import torch

    torch.save({name: torch.from_numpy(each) for name, each in _mapped(path, rows).items()}, path)
    _remove_maps(path)


def _write_csv(path: Path, rows: int) -> None:
    [like] = pieces(_SHAPES, 1, 1)
    names = [
        f"{name}_{at}" if array.ndim > 1 else name
        for name, array in like.items()
        for at in range(array.size)
    ]
    with path.open("w") as file:
        print(*names, sep=",", file=file)
        for piece in pieces(_SHAPES, rows, _PIECE_ROWS):
            np.savetxt(file, np.column_stack(list(piece.values())), "%.8g", ",")


def _write_json_lines(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for piece in pieces(_SHAPES, rows, _PIECE_ROWS):
            for step in zip(*(array.tolist() for array in piece.values()), strict=True):
                print(json.dumps(dict(zip(piece, step, strict=True))), file=file)


def _write_parquet(path: Path, rows: int) -> None:
    import pyarrow.parquet

    parts = [
        pyarrow.table({name: list(array) for name, array in piece.items()})
        for piece in pieces(_SHAPES, rows, _PIECE_ROWS)
    ]
    pyarrow.parquet.write_table(pyarrow.concat_tables(parts), path)


def _write_zarr(path: Path, rows: int) -> None:
    import zarr

    zarr.save_group(str(path), **_mapped(path, rows))
    _remove_maps(path)


def _write_episode_files(path: Path, rows: int) -> None:
    path.mkdir()
    for number, piece in enumerate(pieces(_SHAPES, rows, 1000)):
        np.savez(path / f"episode_{number}.npz", **piece)


def _mapped(path: Path, rows: int) -> dict[str, np.ndarray]:
    """The transitions in files, so that making an archive needs no more memory than reading it."""
    arrays = {
        field: np.memmap(f"{path}.{field}.map", like.dtype, "w+", shape=(rows, *like.shape[1:]))
        for field, like in next(pieces(_SHAPES, 1, 1)).items()
    }
    for number, piece in enumerate(pieces(_SHAPES, rows, _PIECE_ROWS)):
        for field, array in piece.items():
            arrays[field][number * _PIECE_ROWS : number * _PIECE_ROWS + len(array)] = array
    return arrays


def _remove_maps(path: Path) -> None:
    for file in path.parent.glob("*.map"):
        file.unlink()


# For each: its writer, its suffix, and the bytes of the transitions at the smaller size.
_KINDS = {
    "D4RL": (_write_d4rl, ".hdf5", 0.5e9),
    ".npz": (_write_npz, ".npz", 0.5e9),
    "Stable-Baselines3": (_write_sb3, ".pkl", 0.5e9),
    "Pickled tuples": (_write_tuples, ".pkl", 0.1e9),
    "torch.save": (_write_torch, ".pt", 0.1e9),
    "Parquet": (_write_parquet, ".parquet", 0.1e9),
    "Zarr": (_write_zarr, ".zarr", 0.1e9),
    "Episodes as .npz": (_write_episode_files, "", 0.1e9),
    "CSV": (_write_csv, ".csv", 0.02e9),
    "JSON Lines": (_write_json_lines, ".jsonl", 0.02e9),
}
