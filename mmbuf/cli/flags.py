"""The command line's spelling of `frame_stack`, `store_as` and `rename`."""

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
    try:
        return float(text)
    except ValueError:
        return text


def renaming(given: list[str] | None) -> dict[str, str]:
    """What `--rename OLD=NEW,OLD=NEW` says, given once or more."""
    pairs = [pair.rpartition("=") for text in given or () for pair in text.split(",")]
    for old, sign, new in pairs:
        if not (old.strip() and new.strip()):
            raise ArgumentError(f"--rename takes OLD=NEW, not {old + sign + new!r}")
    return {old.strip(): new.strip() for old, _, new in pairs}
