"""JSON values as HDF5 attributes, for other readers. mmbuf itself reads its own description."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")  # in HDF5's text
_MOST_LETTERS = 1000  # of a name


def is_plain_text(text: str) -> bool:
    return not _UNSTORABLE.search(text)


def plain_attributes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Text, numbers and arrays of numbers as they are, and anything else as JSON text."""
    return {
        name: _plain(value)
        for name, value in values.items()
        if 0 < len(name) <= _MOST_LETTERS and is_plain_text(name) and not name.startswith("mmbuf")
    }


def _plain(value: Any) -> Any:
    if isinstance(value, str) and is_plain_text(value):
        return value
    kinds = set(map(type, _items(value)))
    try:
        array = np.array(value) if kinds in ({bool}, {int}, {float}, {int, float}) else None
    except ValueError:  # Its lists differ in length.
        array = None
    is_exact = array is not None and array.dtype.kind in "biuf" and array.ndim <= 32
    if array is not None and is_exact and (kinds == {float} or array.tolist() == value):
        return array
    return json.dumps(value)


def _items(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _items(item)
    else:
        yield value


def stored_bytes(attributes: Mapping[str, Any]) -> int:
    """The most that plain ones add to a file, whose heaps grow by doubling."""
    sizes = (
        len(name.encode()) + (len(value.encode()) if isinstance(value, str) else value.nbytes) + 256
        for name, value in attributes.items()
    )
    return 2 * sum(sizes) + 8192 * bool(attributes)
