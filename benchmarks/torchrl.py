"""TorchRL's DQN loop on 28 kB images, with memory="64MB", each storage in a process of its own"""

import logging
import multiprocessing
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np

from mmbuf.cli.meter import PeakMemory

from .measure import require_disk, verdict

BUDGET = 64_000_000
_STEPS, _SHAPE = 30_000, (4, 84, 84)
_COLLECTED, _SAMPLED, _UPDATES = 100, 32, 4
_OBS_BYTES = int(np.prod(_SHAPE))


class _Noise(gymnasium.Env):
    """Costs next to nothing, and gives images that share no frames."""

    observation_space = gymnasium.spaces.Box(0, 255, _SHAPE, np.uint8)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._image(), {}

    def step(self, action):
        return self._image(), float(action == 0), self.np_random.random() < 0.005, False, {}

    def _image(self):
        return self.np_random.bit_generator.random_raw(_OBS_BYTES // 8).view("u1").reshape(_SHAPE)


def run(folder: Path, scale: float) -> None:
    steps = max(2, int(_STEPS * scale) // _COLLECTED) * _COLLECTED
    require_disk(folder, 2.5 * steps * _OBS_BYTES)
    print(f"  {steps:,} steps, and {steps * _OBS_BYTES / 1e9:.2f} GB of observations")
    speeds = {}
    for name in ("LazyMemmapStorage", "mmbuf", "mmbuf, priorities", "mmbuf, slices"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            growth, seconds, disk = process.submit(_measure, name, folder, steps).result()
        speeds[name] = steps / seconds
        line = f"  {name:20}{speeds[name]:7.0f} steps/s"
        line += f" ({speeds[name] / speeds['LazyMemmapStorage']:4.0%})"
        line += f"{disk / 1e6:8.0f} MB of disk{growth / 1e6:8.1f} MB of memory"
        if name.startswith("mmbuf"):
            # The collector holds its steps, the batch that it stacks them into, and the one before.
            allowed = BUDGET + (3 * _COLLECTED + _SAMPLED) * 2 * _OBS_BYTES
            line += f"; target {allowed / 1e6:.1f} MB {verdict(growth <= allowed)}"
        print(line, flush=True)


def _measure(name: str, folder: Path, steps: int) -> tuple[int, float, int]:
    _train(name, folder / "warm-up", 2 * _COLLECTED)  # The promise counts from after compilation.
    meter, start = PeakMemory(), time.perf_counter()
    _train(name, folder / "replay", steps)
    growth, seconds = meter.growth(), time.perf_counter() - start
    disk = sum(path.stat().st_blocks * 512 for path in (folder / "replay").rglob("*"))
    for each in ("warm-up", "replay"):
        shutil.rmtree(folder / each)
    return growth, seconds, disk


def _train(name: str, folder: Path, steps: int) -> None:
    import torch
    from torchrl.collectors import Collector
    from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer
    from torchrl.envs import GymWrapper
    from torchrl.modules import QValueActor
    from torchrl.objectives import DQNLoss, SoftUpdate

    from mmbuf.adapters.torchrl import PrioritizedSampler, SliceSampler, Storage

    class Network(torch.nn.Linear):
        """Small, so that it hides little of the storage's time."""

        def forward(self, obs):
            return super().forward(obs[..., ::6, ::6].flatten(-3) / 255)

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    env = GymWrapper(_Noise(), categorical_action_encoding=True)
    policy = QValueActor(Network(4 * 14 * 14, 4), spec=env.action_spec)
    loss = DQNLoss(policy, action_space=env.action_spec)
    optimizer, target = torch.optim.Adam(loss.parameters()), SoftUpdate(loss, eps=0.99)
    sampler = {
        "mmbuf, priorities": PrioritizedSampler(steps, alpha=0.6, beta=0.4),
        "mmbuf, slices": SliceSampler(slice_len=8),
    }.get(name)
    if name == "LazyMemmapStorage":
        storage = LazyMemmapStorage(steps, scratch_dir=folder)
    else:
        storage = Storage(steps, path=folder, memory=BUDGET)
    buffer = TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=_SAMPLED)
    collector = Collector(
        env,
        policy,
        frames_per_batch=_COLLECTED,
        total_frames=steps,
        auto_register_policy_transforms=False,
    )
    for data in collector:
        buffer.extend(data)
        for _ in range(_UPDATES):
            batch = buffer.sample()
            optimizer.zero_grad()
            loss(batch)["loss"].backward()
            optimizer.step()
            target.step()
            buffer.update_tensordict_priority(batch)
    collector.shutdown()
    if isinstance(storage, Storage):
        storage.close()
