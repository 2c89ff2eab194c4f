"""Reading the values of the command's flags."""

import argparse
import json
import re
from contextlib import suppress
from typing import Any

import numpy as np

from ..archives.additions import as_array
from ..errors import ArgumentError, Error
from ..fields import dtypes
from ..fields.packing import CODECS
from ..fields.values import fit, to_array

_PYTHON_WORDS = {
    "True": True,
    "False": False,
    "None": None,
    "nan": np.nan,
    "inf": np.inf,
    "-inf": -np.inf,
}


def by_field(flag: str, given: list[str] | None) -> Any:
    """`A:B` as a tuple, `FIELD=A:B` as a dict of those, and `none` as False."""
    if given is None:
        return None
    if given == ["none"]:
        return False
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
        raise argparse.ArgumentTypeError(f"it takes pairs of names, as in A=B, not {text!r}")
    return pairs


def codecs(text: str) -> list[str]:
    """`CODEC`, or `FIELD=CODEC,FIELD=CODEC`."""
    if "=" not in text and text not in (*CODECS, "none"):
        raise argparse.ArgumentTypeError(
            f"give {', '.join(CODECS)}, none, or a field's own, as in obs/cam=jpeg; not {text!r}"
        )
    return names(text)


def sizes(text: str) -> list[tuple[str, tuple[int, int]]]:
    """`FIELD=HxW,FIELD=HxW`."""
    matches = [re.fullmatch(r"(.+)=(\d+)[xX](\d+)", each) for each in names(text)]
    if not all(matches):
        raise argparse.ArgumentTypeError(
            f"give a field, its height and its width, as in obs/cam=240x320; not {text!r}"
        )
    return [(match[1], (int(match[2]), int(match[3]))) for match in matches if match]


def capacity(text: str) -> int | str:
    try:
        return text if text == "unlimited" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"give a number or unlimited, not {text!r}") from None


def alpha(text: str) -> float:
    try:
        return text != "none" and float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"give a number or none, not {text!r}") from None


def memory(text: str) -> str | None:
    return None if text == "none" else text


def episodes(text: str) -> list[range]:
    """`0-49,60`."""
    matches = [re.fullmatch(r"(-?\d+)(?:-(\d+))?", each) for each in names(text)]
    ranges = [range(int(each[1]), int(each[2] or each[1]) + 1) for each in matches if each]
    if len(ranges) < len(matches) or not all(ranges):
        raise argparse.ArgumentTypeError(f"give numbers or ranges, as in 0-49,60; not {text!r}")
    return ranges


def conditions(text: str) -> list[tuple[str, Any]]:
    """`NAME=VALUE,NAME=VALUE`."""
    return [(name, _value(value)) for name, value in _named(text, "success=true")]


def additions(text: str) -> list[tuple[str, Any]]:
    """`NAME=VALUE[:SHAPE][:DTYPE],...`."""
    return [(name, _added(name, value)) for name, value in _named(text, "logp=0.0")]


def _added(name: str, text: str) -> Any:
    """What starts like a number or a list, and is none, is a slip and no text."""
    first, *forms = text.split(":")
    if isinstance(value := _value(first), str) and not re.match(r"[-+.\d\[(]", text):
        return _value(text)
    try:
        if isinstance(value, str):
            raise ValueError
        is_shape = bool(forms) and re.fullmatch(r"\d+(x\d+)*", forms[0])
        shape = tuple(map(int, forms.pop(0).split("x"))) if is_shape else None
        array = as_array(value, name)
        if forms:
            array = fit(to_array(value, name), dtypes.decode(":".join(forms)), name)
        return array if shape is None else np.broadcast_to(array, shape)
    except (TypeError, ValueError, SyntaxError) as error:
        why = f": {error}" * isinstance(error, Error)
        raise argparse.ArgumentTypeError(
            "give VALUE[:SHAPE][:DTYPE], as in 0:2x256:float32, or text in double quotes; not "
            f"{text!r}{why}"
        ) from None


def once_each(flag: str, pairs: list[tuple[str, Any]] | None) -> dict[str, Any]:
    if len(by_name := dict(pairs or ())) < len(pairs or ()):
        raise ArgumentError(f"give {flag} once for each name")
    return by_name


def _named(text: str, example: str) -> list[tuple[str, str]]:
    """A comma separates only before another name, and outside of double quotes."""
    parts = re.split(r',(?=\s*[\w/.-]+=)(?=(?:[^"]*"[^"]*")*[^"]*$)', text)
    pairs = [part.partition("=") for part in parts]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise argparse.ArgumentTypeError(f"give a name and a value, as in {example}; not {text!r}")
    return [(name.strip(), value) for name, _, value in pairs]


def _value(text: str) -> Any:
    """JSON, or as Python spells it; or else the text itself."""
    with suppress(ValueError):
        return json.loads(text)
    if re.fullmatch(r"-?(\d+\.|\.\d+)", text):
        return float(text)
    return _PYTHON_WORDS.get(text, text)
