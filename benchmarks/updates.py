"""update of 16 x 64 consecutive rows of 16 kB against reading them, cached, in 256 MB"""

import statistics
from pathlib import Path

import numpy as np

import mmbuf

from .measure import alternate, verdict


def run(folder: Path, scale: float) -> None:
    pieces, random = max(2, int(32 * scale)), np.random.default_rng(0)
    piece = {"deter": random.random((1024, 4096), np.float32), "action": np.arange(1024)}
    latents = random.random((16, 64, 4096), np.float32)
    options = {"capacity": 1024 * pieces, "memory": "256MB"}
    with (
        mmbuf.ReplayBuffer(folder / "mutable", **options, mutable=["deter"]) as buffer,
        mmbuf.ReplayBuffer(folder / "plain", **options) as plain,
    ):
        for _ in range(pieces):
            buffer.extend(piece)
            plain.extend(piece)

        def windows(of: mmbuf.ReplayBuffer) -> np.ndarray:
            return of.sample_sequences(16, 64, fields=[])["_id"]

        calls = {
            "update": lambda: buffer.update(windows(buffer), deter=latents),
            "reading them": lambda: buffer.get(windows(buffer), fields=["deter"]),
            "reading a field that is not mutable": lambda: plain.get(
                windows(plain), fields=["deter"]
            ),
        }
        alternate(calls, 4 * pieces)
        times = {name: statistics.median(each) for name, each in alternate(calls, 101).items()}
    own = times.pop("update")
    print(f"  {'update':38}{own * 1e3:6.2f} ms")
    for name, peer in times.items():
        target = f"; target at most 2x {verdict(own <= 2 * peer)}" * (name == "reading them")
        print(f"  {name:38}{peer * 1e3:6.2f} ms; update takes {own / peer:.2f}x{target}")
