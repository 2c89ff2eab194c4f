"""What the files under `stored/` hold. None of it may change."""

import numpy as np

from helpers import ROOT

STORED = ROOT / "tests/stored"
VERSIONS = sorted(path.name for path in STORED.glob("*"))
CAPACITY, STREAMS, ADDED = 20, 2, (17, 6)
STACKS = {"obs/first": 4, "obs/last": (3, -1)}
NARROW = {"obs/joints": ("uint8", -1, 1), "action": "float16", "force": ("uint16", 0, 65535)}
SETTINGS = {
    "plain": {},
    "lz4": {"alpha": 0.5, "frame_stack": STACKS, "compress": "lz4"},
    "zstd": {"store_as": NARROW, "compress": "zstd"},
    "killed": {"alpha": 1.0, "frame_stack": STACKS},
}


def rows(stream, start, stop):
    """Episodes of five steps, in values that `NARROW` keeps exactly."""
    numbers = np.arange(start, stop)
    serials = 100 * stream + numbers + 4 * (numbers // 5)

    def obs(at):
        frames = (at[:, None, None] + np.arange(4)[:, None]) * (np.arange(300) % 7)
        return {
            "first": frames.astype("u1"),
            "last": frames[:, :3, :5].swapaxes(1, 2).astype("<i2"),
            "joints": (at[:, None] % [2, 3] > 0).astype("f4") * 2 - 1,
        }

    return {
        "obs": obs(serials),
        "action": (serials / 4).astype("f4"),
        "reward": numbers / 8,
        "next_obs": obs(serials + 1),
        "terminated": numbers % 10 == 4,
        "truncated": numbers % 10 == 9,
        "force": serials.astype("f8"),
        "info": (serials.astype(">i4"), {7: serials.astype("U3"), "a/b": serials.astype("M8[s]")}),
    }


def priorities(stream, start, stop):
    return (1 + stream + np.arange(start, stop) % 4).astype("f4")
