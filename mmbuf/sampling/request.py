"""What a caller asks of a draw, checked once."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ..arguments import field_names, real_number, switch, whole_number
from ..errors import ArgumentError

Names = tuple[str, ...]
MOST_ROWS = 1 << 31  # in one batch; with the largest rows, its size still fits an int64


class Window(NamedTuple):
    length: int = 1
    pad: bool = False
    cross_episodes: bool = False

    @property
    def least_rows(self) -> int:
        return 1 if self.pad else self.length

    @property
    def name(self) -> str:
        """For `too_few`."""
        if self.least_rows == 1:
            return "transition{s} that may be drawn"
        return f"window{{s}} of {self.length:,} steps" + " within one episode" * (
            not self.cross_episodes
        )


class Request(NamedTuple):
    """Checked arguments. A `window` of None asks for transitions; a `stream` of -1, for all."""

    n: int
    window: Window | None
    n_step: int | None
    gamma: float
    replace: bool
    stream: int
    fields: Names | None

    @classmethod
    def checked(
        cls,
        n: Any,
        window: Window | None,
        n_step: Any,
        gamma: Any,
        replace: bool,
        stream: int,
        fields: Iterable[str] | None,
    ) -> "Request":
        n = whole_number("n", n, 0, MOST_ROWS)
        if window is not None:
            length = whole_number("length", window.length, 1, MOST_ROWS // max(1, n))
            window = Window(
                length, switch("pad", window.pad), switch("cross_episodes", window.cross_episodes)
            )
        n_step = None if n_step is None else whole_number("n_step", n_step, 1, MOST_ROWS)
        names = None if fields is None else field_names(fields)
        gamma, replace = real_number("gamma", gamma, 1), switch("replace", replace)
        return tuple.__new__(cls, (n, window, n_step, gamma, replace, stream, names))  # quicker


def optional_window(length: int | None, pad: bool, cross_episodes: bool) -> Window | None:
    if length is None and (pad or cross_episodes):
        raise ArgumentError("pad and cross_episodes need a length")
    return None if length is None else Window(length, pad, cross_episodes)
