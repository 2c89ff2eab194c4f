"""The command line's spelling of `frame_stack`, `store_as`, `fields`, `rename` and `memory`."""

from argparse import ArgumentTypeError
from contextlib import suppress
from typing import Any

from ..errors import ArgumentError


def by_field(flag: str, given: list[str] | None) -> Any:
    """`A:B` as a tuple, `FIELD=A:B` as a dict of those, and `none` as False."""
    if given is None or given == ["none"]:
        return given and False
    settings = {}
    for text in given:
        field, _, setting = text.rpartition("=")
        members = tuple(map(_number_or_word, setting.split(":")))
        settings[field] = members if len(members) > 1 else members[0]
    if len(settings) < len(given) or ("" in settings and len(settings) > 1):
        raise ArgumentError(f"give {flag} once, or once for each field as FIELD=...")
    return settings.get("", settings)


def _number_or_word(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def names(text: str) -> list[str]:
    """`A,B`."""
    return [name.strip() for name in text.split(",")]


def renamings(text: str) -> list[tuple[str, str]]:
    """`A=B,A=B`."""
    pairs = [(old.strip(), new.strip()) for old, _, new in (n.rpartition("=") for n in names(text))]
    if not all(map(all, pairs)):
        raise ArgumentTypeError(f"it takes pairs of names, as in A=B, not {text!r}")
    return pairs


def memory(text: str) -> str | None:
    return None if text == "none" else text
