"""What tables in text files share: opening them, and spooling their values field by field."""

import gzip
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...errors import ArgumentError, FormatError
from ...fields import trees
from ...fields.roles import NEXT_FORMS, SPELLINGS, STEMS, plain
from ...fields.values import Array
from .columns import Tree
from .listing import Workspace
from .spool import Spool

BLOCK_CHARACTERS = 1 << 17  # that are parsed at a time

_COST = 16  # bytes of memory for each character, once parsed
_LONGEST_TEXT = 1000
_SUCCESSORS = [form.format(stem) for form in NEXT_FORMS for stem in STEMS]
_MAY_BE_WORDS = {*STEMS, *_SUCCESSORS, *SPELLINGS["action"]}
_STANDARD = _MAY_BE_WORDS.union(*SPELLINGS.values())


def suffix_of(path: Path) -> str:
    """Text has no first bytes to be known by."""
    return Path(path.name.lower().removesuffix(".gz")).suffix if path.is_file() else ""


@contextmanager
def opened(path: Path) -> Iterator[IO[str]]:
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise FormatError(f"{path} is not UTF-8 text; save it in that encoding") from None


def longest_record(workspace: Workspace) -> int:
    return workspace.plan.total // _COST


def too_long(path: Path, line: int, workspace: Workspace) -> ArgumentError:
    return ArgumentError(
        f"{path}, line {line}: a record has more than {longest_record(workspace):,} characters; "
        f"allow about {_COST} bytes of memory (--memory) for each, or write a line for each step"
    )


def named_by_user(workspace: Workspace) -> list[str]:
    options = workspace.options
    return list(dict.fromkeys(filter(None, [*options.rename, *options.roles.values()])))


def is_standard(name: str) -> bool:
    """Whether it is a spelling of a standard field, or of a numbered part of one."""
    return not _STANDARD.isdisjoint([plain(name), plain(name).rstrip("0123456789[]")])


class TextSpool:
    """`parse` makes numbers of some values. Its `ValueError` goes on from their field's name.

    A field that cannot be parsed is an error if it is a standard one. Another is kept as text, or
    else is listed as unreadable.
    """

    def __init__(
        self, path: Path, workspace: Workspace, parse: Callable[[Sequence[Any]], Array]
    ) -> None:
        self._path, self._parse, self._spool = path, parse, Spool(workspace)
        self._named = set(named_by_user(workspace))
        self._firsts: dict[trees.Keys, Any] = {}
        self._texts: set[trees.Keys] = set()

    def is_essential(self, keys: trees.Keys) -> bool:
        return is_standard(str(keys[0])) or not self._named.isdisjoint(
            [keys[0], trees.path_of(keys)]
        )

    def append(self, keys: trees.Keys, values: Sequence[Any], lines: Sequence[int]) -> None:
        is_new = keys not in self._firsts
        first = self._firsts.setdefault(keys, values[0])
        try:
            # The first value is parsed again, as all must be like it.
            rows = _as_text(values) if keys in self._texts else self._parse([first, *values])[1:]
        except ValueError:
            if is_new and (not self.is_essential(keys) or _are_words(keys, values)):
                self._texts.add(keys)
            elif self.is_essential(keys):
                self._blame(keys, values, lines)
            rows = _as_text(values)
        self._spool.append(keys, rows)

    def columns(self) -> Tree:
        return self._spool.columns()

    def _blame(self, keys: trees.Keys, values: Sequence[Any], lines: Sequence[int]) -> None:
        for value, line in zip(values, lines, strict=True):
            try:
                self._parse([self._firsts[keys], value])
            except ValueError as error:
                raise FormatError(
                    f"{self._path}, line {line}: {trees.path_of(keys)} {error}"
                ) from None
        raise FormatError(f"{self._path}: the values of {trees.path_of(keys)} are not all alike")


def shown(value: Any) -> str:
    return reprlib.repr(value)


def _are_words(keys: trees.Keys, values: Sequence[Any]) -> bool:
    """An action may be "left". With a digit, it is more likely a number that was misspelled."""
    return plain(str(keys[0])) in _MAY_BE_WORDS and all(
        isinstance(value, str) and re.fullmatch(r"[^\d\[(]+", value) for value in values
    )


def _as_text(values: Sequence[Any]) -> Array:
    if all(isinstance(value, str) and len(value) <= _LONGEST_TEXT for value in values):
        return np.array(values)
    return np.empty(len(values), object)
