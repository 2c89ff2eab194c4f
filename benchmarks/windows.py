"""Choosing 256 windows of 32 steps, in episodes of 1,000, within the default budget"""

import statistics
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import SliceSampler, TensorStorage

import mmbuf
from mmbuf.sampling.request import Request, Window

from .measure import alternate, require_disk, verdict

_WINDOWS, _LENGTH, _EPISODE = 256, 32, 1000


def run(folder: Path, scale: float) -> None:
    sizes = {"small": 100_000, "large": max(100_000, int(100_000 * scale) * _EPISODE)}
    require_disk(folder, 20 * sizes["large"])
    calls = {}
    with ExitStack() as stack:
        for size, rows in sizes.items():
            done = np.zeros(rows, bool)
            done[_EPISODE - 1 :: _EPISODE] = True
            buffer = stack.enter_context(mmbuf.ReplayBuffer(folder / size, rows))
            for start in range(0, rows, 10**6):
                buffer.extend(done=done[start : start + 10**6])
            # Like the peer's sampler, this gives the rows and reads none of them.
            choose = buffer._handle.batcher().chooser.choose
            calls["mmbuf", size] = partial(choose, Request(_WINDOWS, Window(_LENGTH)))
            calls["mmbuf, with reading", size] = partial(buffer.sample_sequences, _WINDOWS, _LENGTH)
            flags = TensorDict({"next": {"done": torch.from_numpy(done)[:, None]}}, [rows])
            peer = SliceSampler(slice_len=_LENGTH, end_key=("next", "done"), cache_values=True)
            calls["TorchRL, cached", size] = partial(
                peer.sample, TensorStorage(flags), _WINDOWS * _LENGTH
            )
        alternate(calls, 1, 300)
        times = {
            key: statistics.median(each) * 1e6 for key, each in alternate(calls, 21, 30).items()
        }
    for name in dict.fromkeys(name for name, _ in calls):
        cells = [f"{times[name, size]:8.0f} µs among {rows:,}" for size, rows in sizes.items()]
        print(f"  {name:20}{''.join(cells)}")
    growth = times["mmbuf", "large"] / times["mmbuf", "small"]
    is_ahead = all(times["mmbuf", size] < times["TorchRL, cached", size] for size in sizes)
    print(f"  {growth:.1f}x the time; target at most 3x {verdict(growth <= 3)}")
    print(f"  target ahead of SliceSampler {verdict(is_ahead)}")
