"""Other people's archives. A new format is one module here, and one line in `LIBRARIES`.

The module has a function `read(reading: Reading) -> Archive | None`, which returns None for what
is not its own. It reads no rows: it describes them as `Trajectory`s of lazy columns, under the
standard names. `common/reading.py` defines those three classes, and `ogbench.py` is a short
example. The schema, the episodes' edges and the memory are then worked out in `common/source.py`,
alike for all formats. A new kind of file, such as Parquet, goes in `containers/`.
"""

from collections.abc import Callable
from functools import partial

from . import (
    cpprb,
    d3rlpy,
    di_engine,
    diffusion_policy,
    dopamine,
    dreamer,
    episode_files,
    episode_groups,
    flat,
    lerobot,
    minari,
    ogbench,
    sb3,
    tianshou,
    torchrl,
    vd4rl,
)
from .common.reading import Archive, Reading

LIBRARIES: list[Callable[[Reading], Archive | None]] = [
    minari.read,
    lerobot.read,
    tianshou.read,
    d3rlpy.read,
    di_engine.read,
    sb3.read,
    cpprb.read,
    ogbench.read,
    torchrl.read,
    dopamine.read,
    dreamer.read,
    diffusion_policy.read,
]
# They are tried in this order. `flat` takes any named arrays, so it comes last.
FORMATS: list[Callable[[Reading], Archive | None]] = [
    *LIBRARIES,
    vd4rl.read,
    partial(episode_files.read, libraries=LIBRARIES),
    episode_groups.read,
    torchrl.read_steps,
    flat.read,
]
