"""Checking the numbers, paths and byte sizes that callers pass, and writing them for people."""

import json
import math
import operator
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from .errors import ArgumentError

PathArgument = str | PathLike[str]

_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE)


def whole_number(name: str, value: Any, least: int | None = 0, most: int | None = None) -> int:
    """Return `value` as an int within the bounds. A whole float, such as 1e6, counts."""
    number = value if type(value) is int else _integer(name, value)
    if least is not None and number < least:
        raise ArgumentError(f"{name} must be at least {least:,}, not {number:,}")
    if most is not None and number > most:
        raise ArgumentError(f"{name} must be at most {most:,}, not {number:,}")
    return number


def _integer(name: str, value: Any) -> int:
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        is_whole_float = isinstance(value, float) and value.is_integer()
        return int(value) if is_whole_float else operator.index(value)
    except TypeError:
        raise ArgumentError(f"{name} must be a whole number, not {value!r}") from None


def real_number(name: str, value: Any, most: float = math.inf) -> float:
    """Return `value` as a finite float from zero to `most`."""
    if type(value) is float and 0 <= value < most:  # The usual case, quickly.
        return value
    try:
        number = math.nan if isinstance(value, str | bytes | bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number <= most or number == math.inf:
        span = "of at least 0" if most == math.inf else f"from 0 to {most:g}"
        raise ArgumentError(f"{name} must be a number {span}, not {value!r}")
    return number


def switch(name: str, value: Any) -> bool:
    """Return `value` as a bool. Text such as "edge" or "false" would be true, and is refused."""
    if value is True or value is False:
        return value
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise ArgumentError(f"{name} must be True or False, not {value!r}")


def absolute(path: PathArgument) -> Path:
    """A path that stays the same if the working directory changes."""
    if not isinstance(path, str | PathLike) or not fspath(path) or "\0" in str(path):
        raise ArgumentError(f"expected a path, not {path!r}")
    return Path(path).expanduser().absolute()


def field_names(fields: Iterable[str], option: str = "fields") -> tuple[str, ...]:
    try:
        names = (fields,) if isinstance(fields, str) else tuple(fields)
        if not isinstance(fields, Mapping) and all(isinstance(name, str) for name in names):
            return names
    except TypeError:
        pass
    raise ArgumentError(f"{option} must be a list of names, not {fields!r}")


def checked_json(name: str, value: Any) -> Any:
    """Return `value` as JSON gives it back. NumPy's and torch's values become numbers and lists."""
    try:
        return json.loads(json.dumps(value, default=_plain_number))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} must be JSON: {error}") from error


def _plain_number(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # as NumPy's and torch's values have
        raise TypeError(f"a {type(value).__name__} is not a number, text, a list or a dict")
    return value.tolist()


def checked_seed(seed: Any) -> int | None:
    return None if seed is None else whole_number("seed", seed)


def parse_size(name: str, value: int | str) -> int:
    """Return the bytes in a number or in text such as "256MB" (10**6) or "1GiB" (2**30)."""
    if not isinstance(value, str):
        return whole_number(name, value)
    match = _SIZE.fullmatch(value)
    if match is None:
        raise ArgumentError(f'{name} must be a size such as "256MB" or "2GiB", not {value!r}')
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def counted(count: int, noun: str) -> str:
    """Write "1 transition" or "1,000 transitions"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_size(size: float) -> str:
    """Write a number of bytes in decimal units, to three significant figures."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
