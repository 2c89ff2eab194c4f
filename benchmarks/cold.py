"""sample(256), wide, not in the page cache"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

import mmbuf
from mmbuf.cli.meter import disk_bytes_read, make_cold

from .measure import alternate, report, require_disk
from .workloads import WIDE, WIDE_BYTES, nested, pieces


def run(folder: Path, scale: float) -> None:
    rows = int(100_000 * scale)
    require_disk(folder, 5.5 * rows * WIDE_BYTES)
    storage = LazyMemmapStorage(rows, scratch_dir=folder / "torchrl")
    torchrl = TensorDictReplayBuffer(storage=storage, batch_size=256)
    maps: dict[str, Any] = {}
    with mmbuf.ReplayBuffer(folder / "replay", rows, memory="64MB") as buffer:
        for piece in pieces(WIDE, rows, 1000):
            start, count = len(buffer), len(piece["reward"])
            buffer.extend(nested(piece))
            tensors = {path: torch.from_numpy(array) for path, array in piece.items()}
            torchrl.extend(TensorDict(nested(tensors), [count]))
            for path, array in piece.items():
                if path not in maps:
                    file = folder / f"{path.replace('/', '.')}.bin"
                    maps[path] = np.memmap(file, array.dtype, "w+", shape=(rows, *array.shape[1:]))
                maps[path][start : start + count] = array
        random = np.random.default_rng(0)

        def plain() -> dict[str, Any]:
            drawn = random.integers(rows, size=256)
            return nested({path: array[drawn] for path, array in maps.items()})

        calls = {
            "mmbuf": lambda: buffer.sample(256),
            "np.memmap": plain,
            "TorchRL LazyMemmapStorage": torchrl.sample,
        }
        for name, call in calls.items():
            print(f"  {name} read {disk_bytes_read(folder, call) / 1e6:.0f} MB for one batch")
            batch = call()
            expected = maps["next_obs/agent_state"][np.asarray(batch["reward"]).astype(int)]
            np.testing.assert_array_equal(np.asarray(batch["next_obs"]["agent_state"]), expected)
        seconds = alternate(calls, 15, before=lambda: make_cold(folder))
    report(seconds, "ms", {"np.memmap": 10, "TorchRL LazyMemmapStorage": 20})
