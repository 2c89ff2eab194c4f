"""What a caller asks of a draw."""

from typing import NamedTuple

from ..errors import NotEnoughDataError
from ..storage.index import ALL_STREAMS

Names = tuple[str, ...]


class Window(NamedTuple):
    """Consecutive rows of one stream. A transition is a window of one row."""

    length: int = 1
    pad: bool = False
    cross_episodes: bool = False

    @property
    def least_rows(self) -> int:
        return 1 if self.pad else self.length


TRANSITION = Window()


class Request(NamedTuple):
    """Checked arguments. With no `window` it asks for transitions, or for `whole_episodes`."""

    n: int
    window: Window | None = None
    n_step: int | None = None
    gamma: float = 1.0
    beta: float = 0.0
    replace: bool = True
    stream: int = ALL_STREAMS
    fields: Names | None = None
    whole_episodes: bool = False

    def too_few(self, found: int, by_priority: bool = False) -> NotEnoughDataError:
        """The error for when only `found` of the `n` draws could be made."""
        window, s = self.window or TRANSITION, "" if found == 1 and not self.replace else "s"
        if self.whole_episodes:
            what = f"complete episode{s}"
        elif window.least_rows == 1:
            what = f"transition{s} that may be drawn"
        elif window.cross_episodes:
            what = f"window{s} of {window.length:,} steps"
        else:
            what = f"window{s} of {window.length:,} steps within one episode"
        if by_priority and not self.whole_episodes:
            what += " with a priority above zero"
        place = "the buffer" if self.stream == ALL_STREAMS else f"stream {self.stream}"
        if self.replace or not found:
            return NotEnoughDataError(f"cannot sample: {place} holds no {what}")
        return NotEnoughDataError(
            f"cannot sample {self.n:,} without replacement: {place} holds {found:,} {what}"
        )
