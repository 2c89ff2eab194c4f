"""The attributes of a data set and of its episodes, where Minari looks for them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...storage.format.documents import PARSE_ERRORS
from .plain_attributes import plain_attributes

_BOUNDS = re.compile(r', "(low|high)": \[[^"{}]*\]')  # As lists, an image's would be very large.


def metadata_of(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """All but those with which Minari would not load the data set."""
    kept = {name: value for name, value in attributes.items() if not name.startswith("mmbuf")}
    for name in kept.keys() & {"author", "author_email", "requirements", "combined_datasets"}:
        kept[name] = kept[name] if isinstance(kept[name], list) else [kept[name]]
        if not all(isinstance(each, str) for each in kept[name]):
            del kept[name]
    for name in kept.keys() & {"env_spec", "eval_env_spec"}:
        if not _is_env_spec(kept[name]):
            del kept[name]
    return kept


def _is_env_spec(text: Any) -> bool:
    try:
        return bool(json.loads(text).keys() >= {"id", "entry_point", "additional_wrappers"})
    except (*PARSE_ERRORS, AttributeError):
        return False


def space_of(recorded: Any, own: str) -> str:
    """The space that a data set came with has the true bounds, if it still suits the rows."""
    try:
        forms = [_form(json.loads(_BOUNDS.sub("", text))) for text in (recorded, own)]
    except (*PARSE_ERRORS, AttributeError):
        return own
    return recorded if forms[0] == forms[1] else own


def _form(space: dict[str, Any]) -> Any:
    """The nesting, and each array's shape and dtype."""
    kind, inner = space["type"], space.get("subspaces", ())
    if kind == "Dict":
        return {key: _form(each) for key, each in inner.items()}
    if kind == "Tuple":
        return list(map(_form, inner))
    if kind == "MultiBinary":
        return tuple(np.ravel(space["n"]).tolist()), "int8"
    shape = np.shape(space["nvec"]) if kind == "MultiDiscrete" else tuple(space.get("shape", ()))
    return kind if kind == "Text" else (shape, space["dtype"])


def group_attributes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Of an episode. Minari nests names that have a "/", and takes the seed for an integer."""
    kept = {name: value for name, value in values.items() if name not in ("id", "total_steps")}
    if type(kept.get("seed")) is not int:
        kept.pop("seed", None)
    return plain_attributes(dict(_flattened(kept, "")))


def _flattened(values: Mapping[str, Any], lead: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = lead + key.replace("/", "%2F")
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{name}/")
        elif value is not None:
            yield name, value
