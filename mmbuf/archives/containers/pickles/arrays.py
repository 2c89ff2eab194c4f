"""How NumPy and torch pickle their arrays, and reading those from where they lie."""

import codecs
import math
import re
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ....fields import dtypes
from ....fields.values import Array
from ..columns import Column
from ..hdf5_reader import ChunkReader, Pieces
from ..raw import RawArray, in_memory
from .nodes import LongText, Payload, PickledName, StoredArray, class_name
from .shelf import Shelf

MAKERS = frozenset(
    [
        *("_reconstruct", "_frombuffer", "scalar", "encode", "bytearray"),
        *("_load_from_bytes", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter"),
    ]
)
PIECE_BYTES = 1 << 19

_TORCH_TYPES = {
    **{"Bool": "?", "Byte": "u1", "Char": "i1", "Short": "<i2", "Int": "<i4", "Long": "<i8"},
    **{"Half": "<f2", "Float": "<f4", "Double": "<f8", "BFloat16": "bfloat16", "Untyped": "u1"},
}
# Outside `torch.save`, a storage is pickles of its own that name its type, a count, and its items.
_STORAGE = re.compile(
    rb"ctorch(?:\.storage)?\n(\w+)\n.*?\x80\x02\]q\x00X.{4}\d+q\x01a\.(.{8})", re.DOTALL
)
_STORAGE_HEAD_BYTES = 512
_DTYPE_CODE = re.compile(r"[biufcSU][1-9]\d{0,5}")
_GAP_BYTES = 1 << 14  # Reading this much to get past it takes about as long as another call.

decoded = lru_cache(64)(dtypes.decode)


def made_by(maker: PickledName, arguments: tuple[Any, ...], shelf: Shelf) -> Any:
    """What one of `MAKERS` would return. None if that is not known, or not yet."""
    match maker.module.partition(".")[0], maker.name:
        case "numpy", "scalar":
            return _numpy_array((), arguments[0], arguments[1], False, shelf)
        case "numpy", "_frombuffer":
            data, dtype, shape, order = arguments[:4]
            array = _numpy_array(shape, dtype, data, order == "F", shelf)
            return _in_axis_order(array, arguments[4]) if array and order == "K" else array
        case _, "encode" | "bytearray":
            return _bytes(arguments[0], shelf) if arguments else b""
        case "torch", "_load_from_bytes":
            return _embedded_storage(arguments[0], shelf)
        case "torch", "_rebuild_tensor_v2":
            return _tensor(*arguments[:4])
        case "torch", "_rebuild_tensor_v3":
            return _tensor(*arguments[:4], dtype=arguments[6].name)
        case "torch", "_rebuild_parameter":
            return arguments[0]
    return None


def reconstructed(state: Any, shelf: Shelf) -> StoredArray | None:
    """None for an array of objects or of records, and for a masked one."""
    if len(state) != 5:
        return None
    _, shape, dtype, is_fortran, data = state
    return _numpy_array(shape, dtype, data, is_fortran, shelf)


def contiguous(shape: Any, dtype: str, data: bytes | Payload, is_fortran: bool) -> StoredArray:
    if math.prod(sizes(shape)) * decoded(dtype).itemsize != _size(data):
        raise ValueError(f"its pickle has {_size(data):,} bytes for {dtype} of shape {shape}")
    return StoredArray(shape, dtype, data, _fortran_strides(shape, dtype) if is_fortran else None)


def storage(kind: str, data: bytes | Payload) -> StoredArray | None:
    """torch's storage, as the flat array of which tensors are views."""
    if (dtype := _TORCH_TYPES.get(kind.removesuffix("Storage"))) is None:
        return None
    return StoredArray((_size(data) // decoded(dtype).itemsize,), dtype, data)


def dtype_of(node: Any) -> str | None:
    code, order = node.arguments[0], node.state[1]
    if type(code) is not str or not _DTYPE_CODE.fullmatch(code):
        return None
    if order not in ("<", ">", "|"):
        raise ValueError("its pickle has a dtype with no byte order")
    return str(order + code)


def sizes(shape: Any) -> tuple[int, ...]:
    if type(shape) is not tuple or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("its pickle has an array with no proper shape")
    return shape


def number(node: Any) -> int:
    """A Python or NumPy integer."""
    if type(node) is StoredArray and type(node.data) is bytes and math.prod(node.shape) == 1:
        node = np.frombuffer(node.data, decoded(node.dtype), 1).item()
    if type(node) not in (int, bool):
        raise ValueError("its pickle has something else where a whole number should be")
    return int(node)


def rows_of(array: StoredArray, start: int, stop: int, axis: int = 0) -> StoredArray:
    strides = _strides_of(array)
    shape = (*array.shape[:axis], stop - start, *array.shape[axis + 1 :])
    return StoredArray(shape, array.dtype, _from(array.data, start * strides[axis]), strides)


def row_of(array: StoredArray, index: int) -> StoredArray:
    row = rows_of(array, index, index + 1)
    return row._replace(shape=row.shape[1:], strides=_strides_of(row)[1:])


def side_by_side(parts: list[Any]) -> StoredArray | None:
    """One view with these as its columns, if they are alike and evenly spaced."""
    if not all(type(part) is StoredArray and type(part.data) is Payload for part in parts):
        return None
    kinds = {(part.shape, part.dtype, _strides_of(part), part.data.is_in_scratch) for part in parts}
    step, *others = {later.data.offset - part.data.offset for part, later in pairwise(parts)}
    if len(kinds) > 1 or others or step < 0:
        return None
    shape, dtype, data, _ = parts[0]
    whole = data._replace(size=data.size + step * len(parts))
    return StoredArray((*shape, len(parts)), dtype, whole, (*_strides_of(parts[0]), step))


def bytes_in(array: StoredArray) -> int:
    return math.prod(array.shape) * decoded(array.dtype).itemsize


def read(array: StoredArray, shelf: Shelf) -> Array:
    """The items of a view are gathered in parts, since much else may lie between them."""
    size = bytes_in(array)
    shelf.spend(size // 1024)
    if array.strides is None or not size:
        return np.ndarray(array.shape, decoded(array.dtype), shelf.read(array.data, 0, size))
    reaches = _reaches(array)
    span = sum(reaches) + decoded(array.dtype).itemsize
    if span <= max(size, min(16 * size + _GAP_BYTES, PIECE_BYTES)):
        data = shelf.read(array.data, 0, span)
        return np.ndarray(array.shape, decoded(array.dtype), data, 0, array.strides).copy()
    axis = max((step, axis) for axis, step in enumerate(array.strides) if reaches[axis])[1]
    middle, end = array.shape[axis] // 2, array.shape[axis]
    halves = rows_of(array, 0, middle, axis), rows_of(array, middle, end, axis)
    return np.concatenate([read(half, shelf) for half in halves], axis)


def column(array: StoredArray, name: str, shelf: Shelf) -> Column:
    shape, dtype, data, strides = array
    is_fortran = _strides_of(array) != _c_strides(shape, dtype)
    if is_fortran and strides != _fortran_strides(shape, dtype):
        return _StridedColumn(name, array, shelf)
    if isinstance(data, bytes):
        return RawArray(name, shape, decoded(dtype), in_memory(name, data), 0, is_fortran)
    source = shelf.scratch.source() if data.is_in_scratch else shelf.source
    return RawArray(name, shape, decoded(dtype), source, data.offset, is_fortran)


class _StridedColumn(Column):
    def __init__(self, name: str, array: StoredArray, shelf: Shelf) -> None:
        super().__init__(name, array.shape, decoded(array.dtype))
        self._array, self._shelf = array, shelf

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        for rows in self.steps(reader, start, stop):
            yield read(rows_of(self._array, rows.start, rows.stop), self._shelf)


def _numpy_array(
    shape: Any, dtype_node: Any, data_node: Any, is_fortran: bool, shelf: Shelf
) -> StoredArray | None:
    dtype = dtype_of(dtype_node)
    if dtype is None or (data := _bytes(data_node, shelf)) is None:
        return None
    return contiguous(shape, dtype, data, is_fortran)


def _in_axis_order(array: StoredArray, axes: tuple[int, ...]) -> StoredArray:
    """NumPy pickles a transposed array as it lies in memory, and the order of its axes."""
    shape, strides = (
        tuple(each[axis] for axis in axes) for each in (array.shape, _strides_of(array))
    )
    return array._replace(shape=shape, strides=strides)


def _bytes(node: Any, shelf: Shelf) -> bytes | Payload | None:
    """Protocol 2 has no bytes, and spells them as text."""
    if type(node) is str:
        return node.encode("latin-1")
    if type(node) is LongText:
        text, decoder = Payload(*node), codecs.getincrementaldecoder("utf-8")()
        shelf.spend(text.size)
        offset = shelf.scratch.size
        for start in range(0, text.size, PIECE_BYTES):
            piece = decoder.decode(shelf.read(text, start, PIECE_BYTES))
            shelf.scratch.append(piece.encode("latin-1"))
        return Payload(offset, shelf.scratch.size - offset, True)
    if class_name(node) == "bytes" and not node.arguments:
        return b""
    return node if type(node) in (bytes, Payload) else None


def _embedded_storage(data: bytes | Payload, shelf: Shelf) -> StoredArray | None:
    found = _STORAGE.search(shelf.read(data, 0, _STORAGE_HEAD_BYTES))
    array = storage(found[1].decode(), _from(data, found.end())) if found else None
    if found and array and array.shape[0] != int.from_bytes(found[2], "little"):
        raise ValueError("its pickle has a storage that is cut off")
    return array


def _tensor(*parts: Any, dtype: str | None = None) -> StoredArray | None:
    whole, first, shape, steps = parts
    if type(whole) is not StoredArray:
        return None
    dtype = dtype or whole.dtype
    itemsize = decoded(dtype).itemsize
    strides = tuple(step * itemsize for step in sizes(steps))
    data = _from(whole.data, sizes((first,))[0] * itemsize)
    array = StoredArray(sizes(shape), dtype, data, strides)
    if all(shape) and sum(_reaches(array)) + itemsize > _size(data):
        raise ValueError("its pickle has a tensor that does not fit its storage")
    return array._replace(strides=None) if strides == _c_strides(shape, dtype) else array


def _reaches(array: StoredArray) -> list[int]:
    """The bytes from the first item to the last, along each axis."""
    return [(size - 1) * step for size, step in zip(array.shape, _strides_of(array), strict=True)]


def _from(data: bytes | Payload, start: int) -> bytes | Payload:
    if isinstance(data, bytes):
        return data[start:]
    return Payload(data.offset + start, data.size - start, data.is_in_scratch)


def _size(data: bytes | Payload) -> int:
    return len(data) if isinstance(data, bytes) else data.size


def _strides_of(array: StoredArray) -> tuple[int, ...]:
    return array.strides or _c_strides(array.shape, array.dtype)


@lru_cache(64)
def _c_strides(shape: tuple[int, ...], dtype: str) -> tuple[int, ...]:
    itemsize = decoded(dtype).itemsize
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def _fortran_strides(shape: tuple[int, ...], dtype: str) -> tuple[int, ...]:
    return _c_strides(shape[::-1], dtype)[::-1]
