"""Telling a user that stored rows do not fit, in the names of the framework's own arguments."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ... import ReplayBuffer
from ...errors import ArgumentError
from ...storage.format.layout import UNLIMITED
from ...storage.format.manifest import checked_capacity


class Settings(NamedTuple):
    """Of a buffer, in the core's terms. None is what is not known, or does not matter."""

    capacity: int | None = None
    streams: int | None = None
    alpha: float | None = None
    schema: Any = None

    @classmethod
    def of(cls, buffer: ReplayBuffer) -> "Settings":
        return cls(checked_capacity(buffer.capacity), buffer.streams, buffer.alpha, buffer.schema)

    @property
    def is_unlimited(self) -> bool:
        return self.capacity == UNLIMITED


# The framework's own arguments that lead to some settings, by the names that its users type.
Arguments = Callable[[Settings], Mapping[str, Any]]


def stream_rows(buffer: ReplayBuffer) -> int:
    """How many rows each stream keeps. It is a number for an unlimited buffer too."""
    return checked_capacity(buffer.capacity) // buffer.streams


def require_same(subject: str, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Name the framework's arguments that differ. One that is None on either side may."""
    if differences(stored, given):
        raise ArgumentError(
            f"{subject} was made with {differences(stored, given)}, not "
            f"{differences(given, stored)}; give the same to go on with its rows, or start a new "
            "buffer with another path"
        )


def differences(these: Mapping[str, Any], those: Mapping[str, Any]) -> str:
    """Those of `these` arguments that `those` has otherwise, as a user would type them."""
    known = [name for name in these if these[name] is not None and those.get(name) is not None]
    return ", ".join(f"{name}={these[name]}" for name in known if these[name] != those[name])
