"""The numbers in CSV cells: single ones, and lists as Python, NumPy or torch print them."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ...fields.values import Array
from .text import shown

_TRUTHS = {"true": "1", "false": "0"}
_SCALAR = re.compile(r"[-+]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf)|true|false", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")
_CALL = re.compile(r"\b(?:np\.\w+|array|tensor)\(([^()=]*?)(?:,\s*\w+=[^()]*)?\)")
_ITEM = re.compile(r"[^\s,\[\]]+")
_SQUARE = str.maketrans("()", "[]")
_MARKS_SWAPPED = str.maketrans(",.", ".,")


def parsed(cells: Sequence[Any], has_commas: bool = False) -> Array:
    """A row for each cell, or for each list of cells. `has_commas`: as decimal marks."""
    if isinstance(cells[0], list):
        items = [item for cell in cells for item in cell]
        return _numbers(items, has_commas).reshape(len(cells), -1)
    if not is_list(cells[0]):
        return _numbers(cells, has_commas)
    lists = [_listed(cell) for cell in cells]
    for shape, _ in lists:
        if shape != lists[0][0]:
            raise ValueError(f"has the shape {shape}, but {lists[0][0]} in the first row")
    numbers = _numbers([item for _, items in lists for item in items], False)
    return numbers.reshape(len(cells), *lists[0][0])


def is_list(cell: str) -> bool:
    return cell.startswith(("[", "(", "array(", "tensor(", "np."))


def is_value(cell: str) -> bool:
    """Whether it looks like one, as opposed to a name, or to a piece of a list."""
    return bool(_SCALAR.fullmatch(cell)) or (is_list(cell) and cell.endswith(("]", ")")))


def has_decimal_commas(cells: Iterable[str], delimiter: str) -> bool:
    """Only semicolons between the cells show that 1,234 is not over a thousand."""
    numbers = list(filter(_SCALAR.fullmatch, cells))
    commas = [number for number in numbers if "," in number]
    if delimiter != ";" and all(map(_THOUSANDS.fullmatch, commas)):
        return False
    return len(commas) > sum("." in number for number in numbers)


def _numbers(items: Sequence[str], has_commas: bool) -> Array:
    """Of the first of bool, int64 and float64 that holds them all."""
    texts = [item.translate(_MARKS_SWAPPED) for item in items] if has_commas else items
    with suppress(ValueError):
        return _ints_or_floats(texts)
    words = [text.lower() for text in texts]
    if _TRUTHS.keys() >= set(words):
        return np.array([word == "true" for word in words])
    digits = [_TRUTHS.get(word, word) for word in words]
    with suppress(ValueError):
        return _ints_or_floats(digits)
    for item, text in zip(items, digits, strict=True):
        try:
            _ints_or_floats([text])
        except ValueError:
            mark = "comma" if has_commas else "point"
            hint = f" with a decimal {mark} and no other" if re.search(r"\d[.,]\d", item) else ""
            fault = f"holds {shown(item)}, which is not a 64-bit number{hint}"
            raise ValueError(fault if item else "has an empty cell") from None
    raise ValueError("holds numbers that no one type can")


def _ints_or_floats(texts: Sequence[str]) -> Array:
    if "_" in "".join(texts):
        raise ValueError("Python alone takes 1_2 for 12")
    try:
        return np.array(list(map(int, texts)), np.int64)
    except OverflowError as error:
        raise ValueError(error) from None
    except ValueError:
        return np.array(list(map(float, texts)), np.float64)


def _listed(cell: str) -> tuple[tuple[int, ...], list[str]]:
    """Its shape and its items."""
    if "..." in cell:
        raise ValueError(
            'was cut short with "..." when it was printed, so numbers are lost; '
            "write it again with tolist()"
        )
    if not is_list(cell):
        raise ValueError(f"holds {shown(cell)}, but a list in the first row")
    text = _CALL.sub(r"\1", cell).translate(_SQUARE) if "(" in cell else cell
    if text.count("[") == 1 and text.endswith("]"):
        items = text[1:-1].replace(",", " ").split()
        return (len(items),), items
    # The brackets alone tell the shape, once they are JSON.
    outline = "".join(_ITEM.sub("0", text).replace(",", " ").split())
    try:
        shape = np.shape(json.loads(re.sub(r"(?<=[0\]])(?=[0\[])", ",", outline)))
    except (ValueError, RecursionError):
        raise ValueError(f"holds {shown(cell)}, which is not a list of a regular shape") from None
    return shape, _ITEM.findall(text)
