"""sample(256), small, cached, within the default budget"""

from pathlib import Path

import cpprb
import numpy as np

import mmbuf

from .measure import alternate, report
from .workloads import SMALL, cpprb_fields, slabs


def run(folder: Path, scale: float) -> None:
    rows = int(1_000_000 * scale)
    [data] = slabs(SMALL, rows, rows)
    peer = cpprb.ReplayBuffer(rows, cpprb_fields(data))
    peer.add(**data)
    with mmbuf.ReplayBuffer(folder / "replay", rows) as buffer:
        buffer.extend(data)
        for batch in (buffer.sample(256), peer.sample(256)):
            drawn = batch["reward"].ravel().astype(int)
            np.testing.assert_array_equal(batch["next_obs"], data["next_obs"][drawn])
        calls = {"mmbuf": lambda: buffer.sample(256), "cpprb": lambda: peer.sample(256)}
        alternate(calls, 1, 5000)
        report(alternate(calls, 31, 1000), "µs", {"cpprb": 4})
