"""Reading a pickle without running it.

Nothing that the pickle names is imported or called. A class becomes a `PickledName`, and an
object a `StandIn`, which only records what would have been done to it.

`pickletools.genops` would load each array: it took 90 MB for a pickle of 45 MB, and this 8 kB.
"""

import itertools
import pickle
import struct
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...errors import FormatError
from .raw import ByteSource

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
    code: struct.Struct(packed) for code, packed in (_NUMBERS | _TEXTS | _INTEGERS | _BYTES).items()
}
# The operations whose argument is the value that they push.
LITERALS = frozenset(
    [*_TEXTS, *_INTEGERS, *_BYTES, pickle.BININT, pickle.BININT1, pickle.BININT2, pickle.BINFLOAT]
)


def operations(container: ByteSource, start: int) -> Iterator[tuple[bytes, Any]]:
    """Each opcode before STOP, with its argument."""
    with container.open() as file:
        file.seek(start)
        read = file.read
        while (code := read(1)) != pickle.STOP:
            packed = _ARGUMENTS.get(code)
            if packed is not None:
                [number] = packed.unpack(_exactly(read, packed.size))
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


def _sized(file: Any, code: bytes, size: int, container: ByteSource) -> Any:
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


# A pickle remembers every object, in case it comes again. These many of the latest are kept, and
# of the older ones only those that a look ahead has shown to be wanted.
_RECENT = 4096
_MOST_ITEMS = 1024  # that a list keeps; the readers want only arrays, and no long list
_MOST_ENTRIES = 1 << 17  # in a dict, in a set, on the stack, or wanted from far back

_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False}
_TUPLES = {pickle.EMPTY_TUPLE: 0, pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
_GETS, _PUTS = (pickle.BINGET, pickle.LONG_BINGET), (pickle.BINPUT, pickle.LONG_BINPUT)
_IGNORED = (pickle.PROTO, pickle.FRAME, pickle.READONLY_BUFFER)


@dataclass(frozen=True, slots=True)
class PickledName:
    module: str
    name: str


@dataclass(eq=False, repr=False, slots=True)
class StandIn:
    """An object, or a list, whose `items` are None if they were too many."""

    maker: PickledName
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] | None = field(default_factory=list)
    entries: dict[Any, Any] | None = None


LIST, _UNKNOWN = PickledName("builtins", "list"), PickledName("", "")


class _ForgottenError(ValueError):
    pass


class Pickle:
    def __init__(self, container: ByteSource, start: int = 0) -> None:
        self._container, self._start = container, start
        self._last_uses: dict[int, int] | None = None

    def load(self) -> Any:
        [root] = self._walk(None)
        return root

    def states(self, class_name: str) -> Iterator[Any]:
        """The state of each object of a class, as soon as it is whole. None of them is kept."""
        return self._walk(class_name)

    def _walk(self, watched: str | None) -> Iterator[Any]:
        done = 0
        if self._last_uses is None:
            try:
                for found in self._run(watched, {}):
                    done += 1
                    yield found
                return
            except _ForgottenError:
                self._last_uses = self._look_ahead()
        yield from itertools.islice(self._run(watched, self._last_uses), done, None)

    def _look_ahead(self) -> dict[int, int]:
        """For each object that is wanted from far back, the number of the last such operation."""
        last_uses, newest = {}, -1
        for number, (code, argument) in enumerate(operations(self._container, self._start)):
            if code == pickle.MEMOIZE:
                newest += 1
            elif code in _PUTS:
                newest = argument
            elif code in _GETS and argument <= newest - _RECENT:
                last_uses[argument] = number
                _limit(last_uses)
        return last_uses

    def _run(self, watched: str | None, last_uses: dict[int, int]) -> Generator[Any, None, None]:
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}
        newest = -1
        try:
            for number, (code, argument) in enumerate(operations(self._container, self._start)):
                if code == pickle.MEMOIZE or code in _PUTS:
                    newest = newest + 1 if argument is None else argument
                    memo[newest] = stack[-1]
                    if newest - _RECENT not in last_uses:
                        memo.pop(newest - _RECENT, None)
                elif code in _GETS:
                    if argument not in memo:
                        raise _ForgottenError("its pickle refers to an object that it lacks")
                    stack.append(memo[argument])
                    if last_uses.get(argument) == number:
                        del memo[argument]
                elif code in LITERALS:
                    stack.append(argument)
                elif code == pickle.MARK:
                    marks.append(len(stack))
                elif code == pickle.BUILD:
                    state, made = stack.pop(), stack[-1]
                    if made.maker.name == watched:
                        yield state
                    else:
                        made.state = state
                else:
                    _apply(code, argument, stack, marks)
                if not number % 4096:
                    _limit(stack, marks, memo)
            [root] = stack
        except (IndexError, AttributeError, TypeError) as error:
            raise ValueError("the operations of its pickle make no sense") from error
        if watched is None:
            yield root


def _apply(code: bytes, argument: Any, stack: list[Any], marks: list[int]) -> None:
    if code in _TUPLES:
        stack.append(tuple(_take(stack, len(stack) - _TUPLES[code])))
    elif code in _CONSTANTS:
        stack.append(_CONSTANTS[code])
    elif code == pickle.TUPLE:
        stack.append(tuple(_take(stack, marks.pop())))
    elif code in (pickle.REDUCE, pickle.NEWOBJ, pickle.NEWOBJ_EX):
        maker, arguments, *_ = _take(stack, len(stack) - 2 - (code == pickle.NEWOBJ_EX))
        if type(arguments) is not tuple:
            raise TypeError
        stack.append(StandIn(maker if type(maker) is PickledName else _UNKNOWN, arguments))
    elif code == pickle.EMPTY_DICT:
        stack.append({})
    elif code in (pickle.SETITEM, pickle.SETITEMS):
        items = _take(stack, len(stack) - 2 if code == pickle.SETITEM else marks.pop())
        _set_entries(stack[-1], items)
    elif code == pickle.EMPTY_LIST:
        stack.append(StandIn(LIST))
    elif code in (pickle.APPEND, pickle.APPENDS):
        items = _take(stack, len(stack) - 1 if code == pickle.APPEND else marks.pop())
        kept = stack[-1].items
        # Lists of lists could fill the memory. Only `np.save` has one object in a list.
        most = 1 if any(type(item) in (StandIn, dict, tuple) for item in items) else _MOST_ITEMS
        is_short = kept is not None and len(kept) + len(items) <= most
        stack[-1].items = kept + items if is_short else None
    elif code in (pickle.GLOBAL, pickle.STACK_GLOBAL):
        module, name = argument or _take(stack, len(stack) - 2)
        stack.append(PickledName(module, name) if type(module) is type(name) is str else _UNKNOWN)
    elif code == pickle.EMPTY_SET:  # A set is kept as a dict of its members.
        stack.append({})
    elif code in (pickle.ADDITEMS, pickle.FROZENSET):
        members = _take(stack, marks.pop())
        if code == pickle.FROZENSET:
            stack.append({})
        _set_entries(stack[-1], [each for member in members for each in (member, member)])
    elif code == pickle.BINPERSID:
        stack.append(StandIn(_UNKNOWN, (stack.pop(),)))
    elif code in (pickle.POP, pickle.POP_MARK):
        _take(stack, len(stack) - 1 if code == pickle.POP else marks.pop())
    elif code not in _IGNORED:
        raise ValueError(f"its pickle has the opcode {code!r}, which protocols 2 to 5 do not use")


def _take(stack: list[Any], start: int) -> list[Any]:
    if not 0 <= start <= len(stack):
        raise IndexError
    items = stack[start:]
    del stack[start:]
    return items


def _set_entries(target: Any, items: list[Any]) -> None:
    if type(target) is StandIn:
        target.entries = target.entries or {}
        target = target.entries
    for key, value in zip(items[::2], items[1::2], strict=True):
        # Hashing a tuple recurses without a limit, and no reader wants one as a key.
        target[StandIn(_UNKNOWN) if type(key) in (tuple, dict) else key] = value
    _limit(target)


def _limit(*collections: Any) -> None:
    if max(map(len, collections)) > _MOST_ENTRIES:
        raise ValueError("its pickle holds too many separate objects to be read in bounded memory")
