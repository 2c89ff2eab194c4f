"""Converting archives of 0.5 and 5 GB to HDF5 with memory="128MB"; and reading gzip HDF5"""

import multiprocessing
import pickle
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
    for kind in _WRITERS:
        _WRITERS[kind](folder / "warm-up", 2 * _ENVS)
        paces = []
        for size in (0.5e9 * scale, 5e9 * scale):
            rows = int(size / _ROW_BYTES) // _ENVS * _ENVS
            _WRITERS[kind](folder / "source", rows)
            if kind == "D4RL" and not paces:
                _compare_reading(folder / "source")
            make_cold(folder)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                growth, seconds = process.submit(_measure, folder, rows).result()
            paces.append(seconds / size)
            print(
                f"  {kind:18}{size / 1e9:4g} GB{seconds:7.1f} s{growth / 1e6:7.1f} MB"
                f"  target {BUDGET / 1e6:.0f} MB {verdict(growth <= BUDGET)}",
                flush=True,
            )
            (folder / "target.h5").unlink()
        ratio = paces[1] / paces[0]
        print(f"  {'':18}{ratio:.2f}x the time for each byte; {verdict(ratio <= _MOST_SLOWDOWN)}")


def _measure(folder: Path, rows: int) -> tuple[int, float]:
    warnings.simplefilter("ignore")
    mmbuf.convert(folder / "warm-up", folder / "target.h5")  # Memory counts from after compilation.
    (folder / "target.h5").unlink()
    meter, start = PeakMemory(), time.perf_counter()
    mmbuf.convert(folder / "source", folder / "target.h5", memory=BUDGET)
    result = meter.growth(), time.perf_counter() - start
    with h5py.File(folder / "target.h5") as file:
        np.testing.assert_array_equal(np.sort(file["rewards"]), np.arange(rows))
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


_WRITERS = {"D4RL": _write_d4rl, ".npz": _write_npz, "Stable-Baselines3": _write_sb3}
