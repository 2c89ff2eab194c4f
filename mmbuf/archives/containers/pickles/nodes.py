"""What stands for the objects of a pickle. Numbers, text, tuples and dicts stand for themselves."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class PickledName(NamedTuple):
    """A class or a function."""

    module: str
    name: str


class Payload(NamedTuple):
    """Bytes that were left in the file, or that are in the scratch file."""

    offset: int
    size: int
    is_in_scratch: bool = False


class LongText(NamedTuple):
    """UTF-8 that was left in the file, being too long for a name."""

    offset: int
    size: int


class StoredArray(NamedTuple):
    """An array or a tensor. `strides` are in bytes, and None in C's order."""

    shape: tuple[int, ...]
    dtype: str
    data: bytes | Payload
    strides: tuple[int, ...] | None = None


@dataclass(eq=False, repr=False, slots=True)
class StandIn:
    """An object or a list, as what would have been done to make it."""

    maker: PickledName
    arguments: tuple[Any, ...] = ()
    state: Any = None
    entries: dict[Any, Any] | None = None
    batches: list[tuple[int, int]] | None = None  # of items: the place on the shelf, and how many


LIST, UNKNOWN = PickledName("builtins", "list"), PickledName("", "")


def class_name(node: Any) -> str:
    return node.maker.name if type(node) is StandIn else ""


def entries(node: Any) -> dict[Any, Any] | None:
    """The members of a dict, or of an object that serves as one, such as a Tianshou `Batch`."""
    for _ in range(4):
        if type(node) is not StandIn:
            break
        if node.maker.name == "_make_td":
            node = node.arguments[1]
        elif type(node.state) is not tuple or len(node.state) != 2:
            node = node.entries or node.state or ({} if class_name(node) == "Batch" else None)
        elif node.maker.module.startswith("tree"):
            node = node.state[0]  # A treetensor's state is its members and a constraint.
        elif type(node.state[1]) is dict:
            node = (node.state[0] or {}) | node.state[1]  # Those in `__slots__` come second.
    if type(node) is not dict:
        return None
    return node["_tensordict"] if type(node.get("_tensordict")) is dict else node
