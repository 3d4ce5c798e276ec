"""Plain data as msgpack, with the arrays in it left where they lie. Nothing is ever pickled.

An encoded object is a msgpack header, in which each array is replaced by its layout, followed by
the arrays' bytes in the same order. msgpack walks the object in C, and calls back only for what it
has no type for. A tuple, a set or a registered type is a list whose first item is a tag.
"""

import gc
import struct
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import msgpack
import numpy as np

from ringcomm.errors import ProtocolError
from ringcomm.support import arrays, limits, registered
from ringcomm.support.arrays import Array, Layout

_LENGTH = struct.Struct("<Q")
_COMPLEX = struct.Struct("<dd")
_HEADER_START = _LENGTH.size
_pack_length, _unpack_length, _unpack = _LENGTH.pack, _LENGTH.unpack_from, msgpack.unpackb
_ALIGNMENT = 16
_SMALL = 64 * limits.KIB
"""The most items and characters in a small object."""
_CONTAINER_COST = _SMALL // limits.NESTING
"""A container counts as this many items, so a small object has too few to nest too deep."""
_WORTH_REMEMBERING = 64
"""A part smaller than this is measured again each time that it is met."""


class _Tag(IntEnum):
    """msgpack extension codes."""

    ARRAY = 1
    TENSOR = 2
    SCALAR = 3
    INTEGER = 4
    COMPLEX = 5
    TUPLE = 6
    SET = 7
    FROZENSET = 8
    REGISTERED = 16


_TAGGED: dict[type[Any], _Tag] = {tuple: _Tag.TUPLE, set: _Tag.SET, frozenset: _Tag.FROZENSET}
_TAGS = {kind: msgpack.ExtType(tag, b"") for kind, tag in _TAGGED.items()}
_CONTAINERS = frozenset({list, dict, *_TAGGED})
_BASES: dict[type, Callable[[Any], Any]] = {
    float: float.__float__,
    str: str.__str__,
    bytes: bytes.__bytes__,
    bytearray: bytes,
    list: list,
    dict: lambda mapping: dict(mapping.items()),
}
"""For each type that msgpack knows, how an instance of a subclass becomes one of the type."""


def dumps(value: Any, limit: int | None = None) -> bytes | memoryview:
    """`value` as bytes. Raises `TypeError` for anything but plain data, arrays and known types.

    `limit` bounds the whole result. Sizes are checked before anything is copied. If `value` holds
    arrays, each is copied once, and the result is a view of new, writable memory.
    """
    try:
        writer = _idle_writers.pop()
    except IndexError:
        writer = _Writer()
    if limit is None and _is_small_and_plain(value):
        header: bytes = writer.packer.pack(value)
        _idle_writers.append(writer)
        return _pack_length(len(header)) + header
    header, found = writer.write(value, limit)
    if len(header) <= _SMALL:  # a packer never shrinks its buffer
        _idle_writers.append(writer)
    return _join(header, found, limit)


def encode(value: Any, limit: int | None = None) -> Array:
    """`dumps`, as an array."""
    return np.frombuffer(dumps(value, limit), np.uint8)


def _is_small_and_plain(value: Any) -> bool:
    """Whether `value` is so far within every limit that it need not be measured."""
    room, items = _SMALL, [value]
    for item in items:
        kind = type(item)
        if kind is int:
            continue
        if kind is str or kind is bytes:
            room -= len(item)
        elif kind is dict or kind is list or kind is tuple:
            room -= _CONTAINER_COST + len(item)
            if room < 0:
                return False
            items += item
            if kind is dict:
                items += item.values()
        elif not (kind is float or kind is bool or item is None):
            return False
    return room >= 0


def _join(header: bytes, found: list[Array], limit: int | None) -> bytes | memoryview:
    total = end = _HEADER_START + len(header)
    for array in found:
        total += -total % _ALIGNMENT + array.nbytes
    if limit is not None and total > limit:
        raise ValueError(f"the value takes {total} bytes; the limit is {limit}")
    if not found:
        return _pack_length(len(header)) + header
    data = np.empty(total, np.uint8).data
    _LENGTH.pack_into(data, 0, len(header))
    data[_HEADER_START:end] = header
    for array in found:
        start = end + -end % _ALIGNMENT
        data[end:start] = bytes(start - end)
        end = start + array.nbytes
        arrays.copy_bytes(array, data[start:end])
    return data


class _Replacement(NamedTuple):
    original: Any
    """Held so that its id stays its own."""
    packed: Any
    array: Array | None = None


class _Writer:
    """Measures an object, and then gives msgpack a replacement for each part that it cannot pack.

    A part that occurs many times is measured once, so measuring takes time in proportion to the
    object's memory, however large its encoding would be.
    """

    def __init__(self) -> None:
        self.packer = msgpack.Packer(
            default=self.pack, strict_types=True, unicode_errors="surrogatepass"
        )
        self._limit = limits.OBJECT
        self._arrays: list[Array] = []
        self._sizes: dict[tuple[int, int], int] = {}
        self._replacements: dict[int, _Replacement] = {}

    def write(self, value: Any, limit: int | None) -> tuple[bytes, list[Array]]:
        """The header, and the arrays that follow it."""
        self._limit = limits.OBJECT if limit is None else min(limit, limits.OBJECT)
        try:
            self.check(self.measure_items((value,), 0))
            header = self.packer.pack(value)
            self.check(len(header))
            return header, self._arrays
        finally:
            self._arrays, self._sizes, self._replacements = [], {}, {}

    def check(self, size: int) -> None:
        if size > self._limit:
            raise ValueError(f"the object takes {size} bytes or more; the limit is {self._limit}")

    def measure_items(self, items: Any, depth: int) -> int:
        """A close lower bound on the bytes that `items` take in the header."""
        size, sizes = 0, self._sizes
        for item in items:
            kind = type(item)
            if (kind is str and item.isascii()) or kind is bytes or kind is bytearray:
                size += 1 + len(item)
            elif kind is int:
                size += 1 + (item.bit_length() >> 3)
            elif kind is float:
                size += 9
            elif kind is bool or item is None:
                size += 1
            elif sizes and (id(item), depth) in sizes:
                size += sizes[id(item), depth]
            else:
                if kind not in _CONTAINERS:
                    part = self._measure_other(item, depth)
                elif depth < limits.NESTING:
                    inner = chain(item, item.values()) if kind is dict else item
                    part = 1 + self.measure_items(inner, depth + 1)
                else:
                    raise ValueError(
                        f"the object nests more than {limits.NESTING} deep, or contains itself"
                    )
                size += part
                if part > _WORTH_REMEMBERING:
                    sizes[id(item), depth] = part
                    self.check(size)
        return size

    def _measure_other(self, value: Any, depth: int) -> int:
        if type(value) is str:
            return 1 + len(value.encode(errors="surrogatepass"))
        if type(value) is _Extension:
            return 2 + len(value.data)
        return self.measure_items((self._replace(value).packed,), depth)

    def _replace(self, value: Any) -> _Replacement:
        if (found := self._replacements.get(id(value))) is None:
            found = self._replacements[id(value)] = _replacement(value)
        return found

    def pack(self, value: Any) -> Any:
        """msgpack's `default` hook."""
        if type(value) in _TAGS:
            return [_TAGS[type(value)], *value]
        if type(value) is not _Extension:
            _, value, array = self._replace(value)
            if array is not None:
                self._arrays.append(array)
        return msgpack.ExtType(*value) if type(value) is _Extension else value


_idle_writers: list[_Writer] = []
"""A call takes a writer out while it works, so no other thread or nested call can share it."""


class _Extension(NamedTuple):
    """Becomes a msgpack `ExtType`. Being a type of our own, it cannot come from the user's data."""

    code: int
    data: bytes


def _replacement(value: Any) -> _Replacement:
    if codec := registered.by_type.get(type(value)):
        tag = _Extension(_Tag.REGISTERED, codec.name.encode())
        return _Replacement(value, [tag, codec.encode(value)])
    if isinstance(value, np.ndarray | np.generic) or hasattr(type(value), "__dlpack__"):
        array = arrays.view(value)
        code = _Tag.SCALAR if isinstance(value, np.generic) else _Tag.ARRAY
        code = _Tag.TENSOR if arrays.is_tensor(value) else code
        return _Replacement(value, _Extension(code, Layout.of(array).encode()), array)
    if type(value) is msgpack.ExtType:  # a tuple, but msgpack would pack it as one of our tags
        raise _refusal(value)
    return _Replacement(value, _as_base_type(value))


def _as_base_type(value: Any) -> Any:
    if isinstance(value, int):
        if -(1 << 63) <= (number := int.__index__(value)) < 1 << 64:
            return number
        data = number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)
        return _Extension(_Tag.INTEGER, data)
    if isinstance(value, complex):
        return _Extension(_Tag.COMPLEX, _COMPLEX.pack(value.real, value.imag))
    for kind, convert in _BASES.items():
        if isinstance(value, kind):
            return convert(value)
    for kind, tag in _TAGGED.items():
        if isinstance(value, kind):
            return [_Extension(tag, b""), *value]
    raise _refusal(value)


def _refusal(value: Any) -> TypeError:
    return TypeError(
        f"cannot send a {registered.type_name(type(value))}: ringcomm never pickles. Objects are"
        " None, numbers, strings, bytes, arrays, and lists, tuples, sets and dicts of those."
        " ringcomm.register_type adds a class"
    )


def loads(data: bytes | memoryview) -> Any:
    """The object in `data`. Its arrays are writable: views of `data` if that is, or else copies.

    So pass memory that will be reused as a read-only view. Raises `TypeError` for a type that is
    not registered here, or that cannot be built.
    """
    try:
        reader = _idle_readers.pop()
    except IndexError:
        reader = _Reader()
    try:
        (length,) = _unpack_length(data)
        if length > _SMALL:
            if length > limits.OBJECT:
                raise ValueError(f"it takes {length} bytes; the limit is {limits.OBJECT}")
            data = memoryview(data)
        reader.data = data
        reader.position = end = _HEADER_START + length
        value = _unpack(
            data[_HEADER_START:end],
            ext_hook=reader.extension,
            list_hook=reader.sequence,
            strict_map_key=False,
            timestamp=1,  # as a float, so that no message builds msgpack's own class
            unicode_errors="surrogatepass",
        )
        if reader.open_tags:
            raise ValueError("a tag is not at the start of a list")
        if length > limits.NESTING:
            _check_nesting(value)
    except _UnbuiltError as error:
        raise TypeError(str(error)) from error.__cause__
    except (ValueError, TypeError, KeyError, AttributeError, struct.error) as error:
        raise ProtocolError(f"an object cannot be read: {error}") from None
    reader.data = b""
    _idle_readers.append(reader)
    return value


def decode(data: Array) -> Any:
    """`loads`, from an array."""
    return loads(data.data)


def _check_nesting(value: Any) -> None:
    """`get_referents` lists the items of many containers in one call, which keeps this quick."""
    level = [value]
    for _ in range(limits.NESTING + 1):
        if not (level := [item for item in level if type(item) in _CONTAINERS]):
            return
        level = gc.get_referents(*level)
    raise ValueError(f"it nests more than {limits.NESTING} deep")


class _UnbuiltError(Exception):
    """A well-formed object holds a type that this process cannot build."""


class _Constructor:
    """What a tag is read as: the function that takes the rest of its list."""

    def __init__(self, build: Callable[[list[Any]], Any]) -> None:
        self.build = build


_BUILDERS = {int(tag): _Constructor(kind) for kind, tag in _TAGGED.items()}


def _build_registered(name: str, items: list[Any]) -> Any:
    (content,) = items
    if not (codec := registered.by_name.get(name)):
        raise _UnbuiltError(
            f"received a {name}, which is not registered here: call ringcomm.register_type on it"
        )
    try:
        return codec.decode(content)
    except Exception as error:  # the user's function may raise anything
        raise _UnbuiltError(f"received a {name}, but cannot build it: {error!r}") from error


class _Reader:
    """msgpack's hooks. It calls them in the order of the header, innermost lists first."""

    def __init__(self) -> None:
        self.data: bytes | memoryview = b""
        self.position = self.open_tags = 0

    def sequence(self, items: list[Any]) -> Any:
        if items and type(items[0]) is _Constructor:
            self.open_tags -= 1
            return items.pop(0).build(items)
        return items

    def extension(self, code: int, payload: bytes) -> Any:
        if code in _BUILDERS:
            self.open_tags += 1
            return _BUILDERS[code]
        if (tag := _Tag(code)) is _Tag.REGISTERED:
            self.open_tags += 1
            return _Constructor(partial(_build_registered, payload.decode()))
        if tag is _Tag.INTEGER:
            return int.from_bytes(payload, "little", signed=True)
        if tag is _Tag.COMPLEX:
            return complex(*_COMPLEX.unpack(payload))
        layout = Layout.decode(payload)
        start = self.position + -self.position % _ALIGNMENT
        self.position = start + layout.nbytes
        memory = memoryview(self.data)[start : self.position]
        array: Array = np.ndarray(layout.shape, layout.dtype, memory)
        if memory.readonly or not array.flags.aligned:
            array = np.ndarray(layout.shape, layout.dtype, np.array(memory).data)
        if tag is _Tag.TENSOR:
            return arrays.to_tensor(array)
        return arrays.to_numpy(array)[() if tag is _Tag.SCALAR else ...]


_idle_readers: list[_Reader] = []
"""As `_idle_writers`. A reader that fails is dropped."""
