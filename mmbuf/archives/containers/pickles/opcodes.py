"""The opcodes of a pickle, with large arguments left in the file.

`pickletools.genops` would load each array: it took 90 MB for a pickle of 45 MB, and this 8 kB.
"""

import pickle
import struct
from collections.abc import Iterator
from typing import IO, Any

from .nodes import LongText, Payload

HEADS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")

_HELD_BYTES, _HELD_TEXT = 64, 1024  # What is longer stays in the file.

_NUMBERS = {
    pickle.PROTO: "<B",
    pickle.FRAME: "<Q",
    pickle.BININT: "<i",
    pickle.BININT1: "<B",
    pickle.BININT2: "<H",
    pickle.BINFLOAT: ">d",
    pickle.BINGET: "<B",
    pickle.LONG_BINGET: "<I",
    pickle.BINPUT: "<B",
    pickle.LONG_BINPUT: "<I",
}
_TEXTS = {pickle.SHORT_BINUNICODE: "<B", pickle.BINUNICODE: "<I", pickle.BINUNICODE8: "<Q"}
_INTEGERS = {pickle.LONG1: "<B", pickle.LONG4: "<I"}
_BYTES = {
    pickle.SHORT_BINBYTES: "<B",
    pickle.BINBYTES: "<I",
    pickle.BINBYTES8: "<Q",
    pickle.BYTEARRAY8: "<Q",
}
_PYTHON_2_STRINGS = {pickle.SHORT_BINSTRING: "<B", pickle.BINSTRING: "<I"}
_SIZED = _TEXTS | _INTEGERS | _BYTES | _PYTHON_2_STRINGS
_ARGUMENTS = {code: struct.Struct(packed) for code, packed in (_NUMBERS | _SIZED).items()}
# The operations whose argument is the value that they push.
LITERALS = frozenset([*_SIZED, pickle.BININT, pickle.BININT1, pickle.BININT2, pickle.BINFLOAT])


def operations(file: IO[bytes], end: int) -> Iterator[tuple[bytes, Any]]:
    """Each opcode before STOP, with its argument. `end` is the file's size."""
    read = file.read
    while (code := read(1)) != pickle.STOP:
        packed = _ARGUMENTS.get(code)
        if packed is not None:
            [number] = packed.unpack(_exactly(read, packed.size))
            yield code, number if code in _NUMBERS else _sized(file, code, number, end)
        elif code == pickle.GLOBAL:
            yield code, [file.readline(_HELD_TEXT).decode().rstrip("\n") for _ in range(2)]
        elif code:
            yield code, None
        else:
            raise EOFError("its pickle is cut off")


def skipped(file: IO[bytes], size: int, end: int) -> Payload:
    offset = file.tell()
    if offset + size > end:
        raise EOFError(f"its pickle is cut off, within an array of {size:,} bytes")
    file.seek(offset + size)
    return Payload(offset, size)


def _exactly(read: Any, size: int) -> bytes:
    data: bytes = read(size)
    if len(data) != size:
        raise EOFError("its pickle is cut off")
    return data


def _sized(file: IO[bytes], code: bytes, size: int, end: int) -> Any:
    if code in _BYTES:
        return skipped(file, size, end) if size > _HELD_BYTES else _exactly(file.read, size)
    if size > _HELD_TEXT:
        payload = skipped(file, size, end)
        return payload if code in _PYTHON_2_STRINGS else LongText(payload.offset, size)
    data = _exactly(file.read, size)
    if code in _INTEGERS:
        return int.from_bytes(data, "little", signed=True)
    return data.decode("utf-8" if code in _TEXTS else "latin-1", "surrogatepass")
