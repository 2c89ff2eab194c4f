"""Finding a Stable-Baselines3 model, which tells a buffer of a custom class too little."""

import sys
from types import FrameType
from typing import Any


def model_running(method: str) -> Any:
    """The object whose method of that name has led to this call, if any."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != method:
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("self")


def loading_model() -> Any:
    """Only it knows where loaded rows belong: their old folder may be in use, or far away."""
    return model_running("load_replay_buffer")
