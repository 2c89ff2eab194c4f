"""Splitting a pickle into its operations, and stepping over its large payloads."""

import pickle
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...errors import FormatError
from .raw import Container

_HELD_BYTES = 1024  # A larger payload stays in the file.


class Payload(NamedTuple):
    """Bytes that were left where they are."""

    offset: int
    size: int


class LongText:
    """Stands for text that was too long to be a name."""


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
    pickle.SHORT_BINSTRING: "<B",
    pickle.BINSTRING: "<I",
}
_ARGUMENTS = {
    code: struct.Struct(form) for code, form in (_NUMBERS | _TEXTS | _INTEGERS | _BYTES).items()
}
# The operations whose argument is the value that they push.
LITERALS = frozenset(
    [*_TEXTS, *_INTEGERS, *_BYTES, pickle.BININT, pickle.BININT1, pickle.BININT2, pickle.BINFLOAT]
)


def operations(container: Container, start: int) -> Iterator[tuple[bytes, Any]]:
    """Each opcode before STOP, with its argument."""
    with container.open() as file:
        file.seek(start)
        read = file.read
        while (code := read(1)) != pickle.STOP:
            form = _ARGUMENTS.get(code)
            if form is not None:
                [number] = form.unpack(_exactly(read, form.size))
                yield code, number if code in _NUMBERS else _sized(file, code, number, container)
            elif code == pickle.GLOBAL:
                yield code, [file.readline(_HELD_BYTES).decode().rstrip("\n") for _ in range(2)]
            elif code:
                yield code, None
            else:
                raise EOFError("its pickle is cut off")
        if read(1) == pickle.PROTO:  # Only at its end does a compressed stream check its checksum.
            raise FormatError(f"{container.name} has several pickles; save each to its own file")


def _exactly(read: Any, size: int) -> bytes:
    data: bytes = read(size)
    if len(data) != size:
        raise EOFError("its pickle is cut off")
    return data


def _sized(file: Any, code: bytes, size: int, container: Container) -> Any:
    if size > _HELD_BYTES:
        offset = file.tell()
        if offset + size > (container.size or 1 << 62):
            raise EOFError(f"its pickle is cut off, within an array of {size:,} bytes")
        file.seek(offset + size)
        return Payload(offset, size) if code in _BYTES else LongText()
    data = _exactly(file.read, size)
    if code in _TEXTS:
        return data.decode(errors="surrogatepass")
    return int.from_bytes(data, "little", signed=True) if code in _INTEGERS else data
