"""CSV files and their relatives, with a line for each step."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ...arguments import counted
from ...errors import ArgumentError, FormatError
from ...fields import trees
from . import cells, tables, text
from .columns import Column, InMemory
from .listing import Listing, Workspace

_SUFFIXES = (".csv", ".tsv", ".txt")
_DELIMITERS = "\t;|, "  # The last two also occur within numbers and lists.
_SAMPLE_ROWS, _BLOCK_ROWS = 100, 1000
_MOST_COLUMNS = 20_000
_POSITIONS = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)


class _Row(NamedTuple):
    line: int
    cells: list[str]


def list_arrays(path: Path, workspace: Workspace) -> Listing | None:
    if text.suffix_of(path) not in _SUFFIXES:
        return None
    delimiter = _delimiter(path, workspace)
    with closing(_rows(path, delimiter, workspace)) as rows:
        header, sample = _split_at_header(_sample(rows))
        if not sample:
            raise FormatError(f"{path} has no rows of numbers, as a CSV file of steps would")
        if len(sample[0].cells) > _MOST_COLUMNS:
            raise FormatError(f"{path} has more than {_MOST_COLUMNS:,} columns")
        if header and delimiter == " " and header.cells[0] == "#":  # as np.savetxt writes it
            del header.cells[0]
        steps = _steps(path, itertools.chain(sample, rows), header or sample[0], bool(header))
        sample = [next(steps, sample[0]), *_sample(steps)]
        commas = cells.has_decimal_commas((c for row in sample for c in row.cells), delimiter)
        parse = partial(cells.parsed, has_commas=commas)
        fields = _fields(path, header, sample, parse, workspace)
        spool = text.TextSpool(path, workspace, parse)
        steps = itertools.chain(sample, steps)
        while block := _some(steps, _BLOCK_ROWS, text.BLOCK_CHARACTERS):
            lines = [row.line for row in block]
            for keys, place in fields.items():
                if isinstance(place, int):
                    spool.append(keys, [row.cells[place] for row in block], lines)
                else:
                    spool.append(keys, [[row.cells[at] for at in place] for row in block], lines)
    return Listing("CSV", spool.columns())


def _rows(path: Path, delimiter: str, workspace: Workspace) -> Generator[_Row, None, None]:
    """Those that are not empty, without the spaces around their cells."""
    most, line, size = text.longest_record(workspace), 1, 0

    def lines(file: IO[str]) -> Iterator[str]:
        nonlocal size
        while found := file.readline(most + 1):
            if (size := size + len(found)) > most:
                raise text.too_long(path, line, workspace)
            yield found

    with text.opened(path) as file:
        reader = csv.reader(lines(file), delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                if any(stripped := list(map(str.strip, row))):
                    yield _Row(line, stripped)
                line, size = reader.line_num + 1, 0
        except csv.Error as error:
            raise FormatError(f"{path}, line {line}: {error}; is a quote left open?") from None


def _some(rows: Iterator[_Row], most_rows: int, most_characters: int) -> list[_Row]:
    taken, size = [], 0
    for row in itertools.islice(rows, most_rows):
        taken.append(row)
        if (size := size + len(row.cells) + sum(map(len, row.cells))) > most_characters:
            break
    return taken


def _sample(rows: Iterator[_Row]) -> list[_Row]:
    return _some(rows, _SAMPLE_ROWS, 2 * text.BLOCK_CHARACTERS)


def _delimiter(path: Path, workspace: Workspace) -> str:
    """The first that cuts most lines into numbers."""
    counts = dict.fromkeys(_DELIMITERS, 0)
    for delimiter in _DELIMITERS:
        # A wrong one may make a cell too long. A fault of the file shows again when it is read.
        with suppress(FormatError), closing(_rows(path, delimiter, workspace)) as rows:
            counts[delimiter] = sum(_count_values(row) > 1 for row in _sample(rows))
    return next((each for each, count in counts.items() if 2 * count > max(counts.values())), ",")


def _count_values(row: _Row) -> int:
    return sum(map(cells.is_value, row.cells))


def _split_at_header(rows: list[_Row]) -> tuple[_Row | None, list[_Row]]:
    """The header, if there is one, and the rows of steps. What is above them is a title."""
    filled = [sum(map(bool, row.cells)) for row in rows]
    known = [sum(map(text.is_standard, row.cells)) for row in rows]
    widest = max(filled, default=0)

    def is_step(at: int) -> bool:
        values = _count_values(rows[at])
        return values > 1 and known[at] < 2 and (values == filled[at] or 2 * filled[at] > widest)

    first = next(filter(is_step, range(len(rows))), len(rows))
    if any(known[:first]):
        header = max(range(first), key=known.__getitem__)
        return rows[header], rows[header + 1 :]
    if first < len(rows) and _counts_columns(rows[first]):
        return rows[first], rows[first + 1 :]
    if first and 2 * filled[first - 1] > widest:
        return rows[first - 1], rows[first:]
    return None, rows[first:]


def _counts_columns(row: _Row) -> bool:
    """As pandas does in the header of a table without names."""
    names = list(filter(None, row.cells))
    return names == [str(number) for number in range(len(names))]


def _steps(path: Path, rows: Iterable[_Row], top: _Row, is_header: bool) -> Iterator[_Row]:
    """Without comments, nor the header again, as it is in a file that was appended to."""
    width = max(at for at, cell in enumerate(top.cells, 1) if cell)
    for row in rows:
        is_comment = row.cells[0].startswith("#") and len(row.cells) != len(top.cells)
        if is_comment or (is_header and row.cells == top.cells):
            continue
        if len(row.cells) < width or any(row.cells[width:]):
            is_split = any(cells.is_list(cell) and not cells.is_value(cell) for cell in row.cells)
            raise FormatError(
                f"{path}, line {row.line}: it has {counted(len(row.cells), 'cell')}, but line "
                f"{top.line} has {width}{'; a list needs quotes around it' if is_split else ''}"
            )
        yield _Row(row.line, row.cells[:width])


def _fields(
    path: Path, header: _Row | None, sample: list[_Row], parse: text.Parse, workspace: Workspace
) -> dict[trees.Keys, int | list[int]]:
    """The position of each field's column, or those of a vector's columns."""
    width = len(sample[0].cells)
    columns = list(zip(*(row.cells for row in sample), strict=True))
    names = _names(path, header) if header else [""] * width
    # Where the header numbers the columns, the user counts as it does, and not pandas' index.
    start = names.index("0") if "0" in names else 0
    fields = _by_position(path, range(start, width), workspace)
    if not fields and not any(name and not name.isdigit() for name in names):
        first = sample[0].cells[start:]
        raise FormatError(
            f"{path} is a CSV file with no header, so its columns have no names. Say what they are "
            f"with rename, counting from 0 to {len(first) - 1}, as in --rename {_example(first)}; "
            "and name next_obs and truncated too, if it has them"
        )
    taken = {at for place in fields.values() for at in np.ravel(place)}
    places = {
        name or str(at): at
        for at, name in enumerate(names[:width])
        # With no name in a header, the first column is pandas' index, and an empty one a margin.
        if at not in taken and (name or not header or (at and any(columns[at])))
    }
    table = {name: _preview(name, columns[at], parse) for name, at in places.items()}
    for name, parts in tables.fields_of(table).items():
        fields[name] = places[name] if parts == [name] else [places[part] for part in parts]
    return {tables.keys_of(name, fields): place for name, place in fields.items()}


def _names(path: Path, header: _Row) -> list[str]:
    first, *others = header.cells
    names = [first.lstrip("# "), *others]  # np.savetxt makes a comment of the header.
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise FormatError(f"{path}, line {header.line}: {count} columns are named {name!r}")
    return names


def _by_position(path: Path, places: range, workspace: Workspace) -> dict[str, int | list[int]]:
    """The fields that the options call by their columns' positions, such as "4" or "0-3"."""
    fields: dict[str, int | list[int]] = {}
    taken: set[int] = set()
    for name in text.named_by_user(workspace):
        if match := _POSITIONS.fullmatch(name):
            span = range(int(match[1]), int(match[2] or match[1]) + 1)
            if not span or span.stop > len(places) or taken.intersection(span):
                raise ArgumentError(
                    f"{name} must be among the columns 0 to {len(places) - 1} of {path}, and "
                    "overlap no others"
                )
            taken.update(span)
            fields[name] = [places[at] for at in span] if match[2] else places[span.start]
    return fields


def _example(row: list[str]) -> str:
    if any(map(cells.is_list, row)):
        return "0=obs,1=action,2=reward"
    others = ["action", "reward", "terminated"][: len(row) - 1]
    last = len(row) - len(others) - 1
    pairs = (f"{at}={name}" for at, name in enumerate(others, last + 1))
    return ",".join([f"0-{last}=obs" if last else "0=obs", *pairs])


def _preview(name: str, column: Sequence[str], parse: text.Parse) -> Column:
    with suppress(ValueError):
        return InMemory(name, parse(column))
    # Its vector is joined all the same, so that the error is about the bad cell.
    has_numbers = any(map(cells.is_value, column)) and not cells.is_list(column[0])
    return InMemory(name, np.zeros(len(column))) if has_numbers else Column(name, (len(column),))
