"""Real Atari transitions from ale-py, as stacks of four grey frames of 84 by 84."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import Error

STACK_SHAPE = (4, 84, 84)
_FRAME_SKIP = 4


def play(game: str, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Endless transitions under a random policy."""
    try:
        import ale_py
        from ale_py import roms
    except ImportError:
        raise Error("Atari frames need ale-py: install it, or mmbuf's extra named demo") from None
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    console = ale_py.ALEInterface()
    console.setInt("random_seed", seed)
    console.setInt("frame_skip", _FRAME_SKIP)
    console.loadROM(str(roms.get_rom_path(game)))
    return _transitions(console, np.random.default_rng(seed))


def _transitions(console: Any, random: np.random.Generator) -> Iterator[dict[str, Any]]:
    actions = console.getMinimalActionSet()
    sizes = zip(console.getScreenDims(), STACK_SHAPE[1:], strict=True)
    rows, columns = (np.arange(small) * large // small for large, small in sizes)

    def screen() -> Any:
        return console.getScreenGrayscale()[rows][np.newaxis, :, columns]

    while True:
        console.reset_game()
        obs = np.repeat(screen(), STACK_SHAPE[0], axis=0)
        while not console.game_over():
            action = int(random.integers(len(actions)))
            reward = console.act(actions[action])
            next_obs = np.concatenate([obs[1:], screen()])
            yield {
                "obs": obs,
                "action": action,
                "reward": reward,
                "next_obs": next_obs,
                "terminated": console.game_over(with_truncation=False),
                "truncated": console.game_truncated(),
            }
            obs = next_obs
