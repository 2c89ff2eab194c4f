"""Finding NumPy arrays, torch tensors and dicts among the stand-ins of a pickle."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...fields import dtypes
from ...fields.schema import MAX_DEPTH, MAX_LEAVES
from ...fields.values import Array
from .columns import Column
from .listing import Listing, Workspace, head
from .pickle_parser import LIST, LongText, Payload, Pickle, StandIn
from .raw import ByteSource, RawArray, in_file, in_memory

HEADS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")

_TORCH_TYPES = {
    **{"Bool": "?", "Byte": "u1", "Char": "i1", "Short": "<i2", "Int": "<i4", "Long": "<i8"},
    **{"Half": "<f2", "Float": "<f4", "Double": "<f8", "BFloat16": "bfloat16"},
}
# A tensor's storage is pickles of its own that name its type, then a count, then its items.
_STORAGE = re.compile(rb"ctorch\n(\w+)Storage\n.*?\x80\x02\]q\x00X.{4}\d+q\x01a\.(.{8})", re.DOTALL)
_STORAGE_HEAD_BYTES = 512

Fetch = Callable[[Payload], bytes]


class _ArrayBytes(NamedTuple):
    """Where the items of an array are. `strides` are in bytes, and None in C's order."""

    shape: tuple[int, ...]
    dtype: dtypes.DType
    data: bytes | Payload
    offset: int = 0
    strides: tuple[int, ...] | None = None


def list_arrays(path: Path, workspace: Workspace) -> Listing | None:
    if not head(path).startswith(HEADS):
        return None
    root = Pickle(in_file(path)).load()
    found, name = columns_in(root, in_file(path)), class_name(root)
    return Listing("pickle", found if type(found) is dict else {name: Column(name or "one value")})


def class_name(node: Any) -> str:
    return node.maker.name if type(node) is StandIn else ""


def entries(node: Any) -> dict[Any, Any] | None:
    """The members of a dict, or of an object that serves as one, such as a Tianshou `Batch`."""
    for _ in range(4):
        if type(node) is not StandIn:
            break
        if class_name(node) == "_reconstruct":  # `np.save` wraps a dict in an array of no axes.
            items = node.state[4].items if type(node.state[4]) is StandIn else None
            node = items[0] if items and node.state[1] == () else None
        elif node.maker.module.startswith("tree") and type(node.state) is tuple:
            node = node.state[0]  # A treetensor's state is its members and a constraint.
        else:
            node = node.entries or node.state or ({} if class_name(node) == "Batch" else None)
    return node if type(node) is dict else None


def columns_in(node: Any, container: ByteSource, name: str = "") -> Any:
    """The tree of columns at `node`."""

    def fetch(payload: Payload) -> bytes:
        with container.open() as file:
            file.seek(payload.offset)
            return bytes(file.read(payload.size))

    def column(leaf: Any, path: str) -> Column:
        stored = _stored(leaf, fetch)
        if stored is None:
            return Column(path)
        shape, dtype, data, offset, strides = stored
        is_fortran = strides is not None
        if is_fortran and strides != _strides(shape[::-1], dtype)[::-1]:
            return Column(path)
        if isinstance(data, Payload):
            return RawArray(path, shape, dtype, container, data.offset + offset, is_fortran)
        return RawArray(path, shape, dtype, in_memory(path, data), offset, is_fortran)

    return _tree(node, column, name, 0, iter(range(16 * MAX_LEAVES)))


def arrays_in(node: Any, fetch: Fetch) -> Any:
    """The tree of arrays at `node`, in memory, with None for anything else."""
    return _tree(node, lambda leaf, _: array_of(leaf, fetch), "", 0, iter(range(16 * MAX_LEAVES)))


def array_of(node: Any, fetch: Fetch | None = None) -> Array | None:
    if type(node) in (bool, float) or (type(node) is int and abs(node) < 1 << 63):
        return np.asarray(node)
    if type(node) is StandIn and node.maker == LIST:
        is_plain = node.items and all(type(item) in (bool, int, float) for item in node.items)
        return np.asarray(node.items) if is_plain else None
    stored = _stored(node, fetch)
    if stored is None:
        return None
    shape, dtype, data, offset, strides = stored
    if isinstance(data, Payload):
        if fetch is None:
            return None
        if strides is None:  # A tensor may be a small view of a large storage.
            data, offset = Payload(data.offset + offset, math.prod(shape) * dtype.itemsize), 0
        data = fetch(data)
    return np.ndarray(shape, dtype, data, offset, strides)


def number(node: Any) -> int:
    """A Python or NumPy integer."""
    array = array_of(node)
    if array is None or array.size != 1 or array.dtype.kind not in "biu":
        raise ValueError("its pickle has something else where a whole number should be")
    return int(array.item())


def _tree(
    node: Any, leaf: Callable[[Any, str], Any], path: str, depth: int, left: Iterator[int]
) -> Any:
    """`left` runs out if objects that refer to each other would make the tree vast."""
    if next(left, None) is None:
        raise ValueError("its pickle has too many members")
    members = dict(enumerate(node)) if type(node) is tuple and node else entries(node)
    members = members if depth < MAX_DEPTH // 2 else None
    if members is None or len(members) > MAX_LEAVES:
        return leaf(node, path)
    return {
        str(key): _tree(child, leaf, f"{path}/{key}".lstrip("/"), depth + 1, left)
        for key, child in members.items()
        if type(key) in (str, int)
    }


def _stored(node: Any, fetch: Fetch | None) -> _ArrayBytes | None:
    if type(node) is not StandIn:
        return None
    package, maker = node.maker.module.partition(".")[0], node.maker.name
    if (package, maker) == ("torch", "_rebuild_tensor_v2"):
        return _tensor(node, fetch)
    if (package, maker) == ("numpy", "_reconstruct"):
        _, shape, kind, is_fortran, data = node.state
    elif (package, maker) == ("numpy", "_frombuffer") and node.arguments[3] in ("C", "F"):
        data, kind, shape, order = node.arguments[:4]
        is_fortran = order == "F"
    elif (package, maker) == ("numpy", "scalar"):
        (kind, data), shape, is_fortran = node.arguments, (), False
    else:
        return None
    dtype, data = _dtype(kind), _bytes(data)
    if dtype is None or data is None:
        return None
    if math.prod(_sizes(shape)) * dtype.itemsize != _size(data):
        raise ValueError(f"its pickle has {_size(data):,} bytes for {dtype} of shape {shape}")
    return _ArrayBytes(
        shape, dtype, data, 0, _strides(shape[::-1], dtype)[::-1] if is_fortran else None
    )


def _tensor(node: StandIn, fetch: Fetch | None) -> _ArrayBytes | None:
    storage, first, shape, steps = node.arguments[:4]
    data = _bytes(storage.arguments[0]) if class_name(storage) == "_load_from_bytes" else None
    head = data
    if isinstance(data, Payload):
        head = fetch(Payload(data.offset, _STORAGE_HEAD_BYTES)) if fetch else None
    found = _STORAGE.search(head) if isinstance(head, bytes) else None
    if data is None or found is None or found[1].decode() not in _TORCH_TYPES:
        return None
    dtype = dtypes.decode(_TORCH_TYPES[found[1].decode()])
    count = int.from_bytes(found[2], "little")
    pairs = zip(_sizes(shape), _sizes(steps), strict=True)
    last = _sizes((first,))[0] + sum((size - 1) * step for size, step in pairs)
    if found.end() + count * dtype.itemsize != _size(data) or (all(shape) and last >= count):
        raise ValueError("its pickle has a tensor that does not fit its storage")
    strides = tuple(step * dtype.itemsize for step in steps)
    offset = found.end() + first * dtype.itemsize
    is_plain = strides == _strides(shape, dtype)
    return _ArrayBytes(shape, dtype, data, offset, None if is_plain else strides)


def _dtype(node: Any) -> dtypes.DType | None:
    code, order = node.arguments[0], node.state[1]
    if type(code) is not str or not re.fullmatch(r"[biufcSU][1-9]\d{0,5}", code):
        return None
    if order not in ("<", ">", "|"):
        raise ValueError("its pickle has a dtype with no byte order")
    dtype: dtypes.DType = np.dtype(order + code)
    return dtype


def _bytes(node: Any) -> bytes | Payload | None:
    if class_name(node) == "encode":  # Protocol 2 has no bytes, and spells them as text.
        if isinstance(node.arguments[0], LongText):
            raise ValueError("arrays pickled with protocol 2 cannot be streamed; use 3 or later")
        return str.encode(node.arguments[0], "latin-1")
    return node if type(node) in (bytes, Payload) else None


def _size(data: bytes | Payload) -> int:
    return data.size if isinstance(data, Payload) else len(data)


def _sizes(sizes: Any) -> tuple[int, ...]:
    if type(sizes) is not tuple or not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError("its pickle has an array with no proper shape")
    return sizes


def _strides(shape: tuple[int, ...], dtype: dtypes.DType) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
