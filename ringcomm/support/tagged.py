"""msgpack with tags, for the values that msgpack has no type for.

msgpack walks a value in C, and calls back for each such part. A tuple, a set or a registered type
becomes a list whose first item is a tag. An array becomes a tag that points into a list of arrays,
which travels apart. Arrays over the very same elements have one entry there, and so arrive tied.
"""

import gc
import struct
import sys
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import msgpack
import numpy as np

from ringcomm.support import arrays, limits, registered
from ringcomm.support.arrays import Array, Layout

_COMPLEX = struct.Struct("<dd")
_REFERENCE = struct.Struct("<II")
"""An array's entry in the list, and a number that tells apart the objects which share an entry."""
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
    BYTEARRAY = 9
    REGISTERED = 16


_TAGGED: dict[type[Any], _Tag] = {tuple: _Tag.TUPLE, set: _Tag.SET, frozenset: _Tag.FROZENSET}
_TAGS = {kind: msgpack.ExtType(tag, b"") for kind, tag in _TAGGED.items()}
_CONTAINERS = frozenset({list, dict, *_TAGGED})


def pack(value: Any, limit: int) -> tuple[bytes, list[Array]]:
    """`value` as msgpack, and its arrays. One that is sure to pass `limit` is refused unpacked."""
    writer = _Writer(limit)
    return writer.pack(value), writer.arrays


def unpack(data: memoryview, found: Sequence[Array]) -> Any:
    """The inverse of `pack`."""
    return _Reader(found).unpack(data)


class _Extension(NamedTuple):
    """Becomes a msgpack `ExtType`. Being a type of our own, it cannot come from the user's data."""

    code: int
    data: bytes


class _Writer:
    """Measures a value, and then gives msgpack a replacement for each part that it cannot pack.

    A part that occurs many times is measured once, so measuring takes time in proportion to the
    value's memory, however large its encoding would be.
    """

    def __init__(self, limit: int) -> None:
        self.arrays: list[Array] = []
        self._limit = limit
        self._sizes: dict[tuple[int, int], int] = {}
        self._replacements: dict[int, Any] = {}
        self._replaced: list[Any] = []  # held so that their ids stay their own
        self._entries: dict[tuple[Any, ...], int] = {}
        self._references = 0
        self._has_bytearrays = False

    def pack(self, value: Any) -> bytes:
        self._check(self._measure_items((value,), 0))
        packed: bytes = msgpack.packb(
            _hide(value) if self._has_bytearrays else value,
            default=self._packable_hiding if self._has_bytearrays else self._packable,
            strict_types=True,
            unicode_errors="surrogatepass",
        )
        return packed

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise ValueError(f"the object takes {size} bytes or more; the limit is {self._limit}")

    def _measure_items(self, items: Any, depth: int) -> int:
        """A close lower bound on the bytes that `items` take when packed."""
        size, sizes = 0, self._sizes
        for item in items:
            kind = type(item)
            if (kind is str and item.isascii()) or kind is bytes:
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
                    part = 1 + self._measure_items(inner, depth + 1)
                else:
                    raise ValueError(
                        f"the object nests more than {limits.NESTING} deep, or contains itself"
                    )
                size += part
                if part > _WORTH_REMEMBERING:
                    sizes[id(item), depth] = part
                    self._check(size)
        return size

    def _measure_other(self, value: Any, depth: int) -> int:
        if type(value) is str:
            return 1 + len(value.encode(errors="surrogatepass"))
        if type(value) is _Extension:
            return 2 + len(value.data)
        if type(value) is bytearray:
            self._has_bytearrays = True
            return 2 + len(value)
        replacement = self._replace(value)
        try:
            return self._measure_items((replacement,), depth)
        except TypeError as error:
            error.add_note(f"It is inside a {registered.type_name(type(value))}.")
            raise

    def _replace(self, value: Any) -> Any:
        if id(value) not in self._replacements:
            self._replaced.append(value)
            self._replacements[id(value)] = self._replacement(value)
        return self._replacements[id(value)]

    def _replacement(self, value: Any) -> Any:
        if type(value) is int:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            return _Extension(_Tag.INTEGER, data)
        if type(value) is complex:
            return _Extension(_Tag.COMPLEX, _COMPLEX.pack(value.real, value.imag))
        if codec := registered.codec_for(value):
            parts = codec.encode(value) if codec.has_parts else (codec.encode(value),)
            return [_Extension(_Tag.REGISTERED, codec.name.encode()), *parts]
        tag, array = _array_tag(value), arrays.view(value)
        if tag is _Tag.SCALAR:
            return _Extension(tag, msgpack.packb([Layout.of(array).encode(), array.tobytes()]))
        self._references += 1
        return _Extension(tag, _REFERENCE.pack(self._entry(array), self._references))

    def _entry(self, array: Array) -> int:
        """Goes by address, since a `state_dict` has a new tensor for each use of a tied weight."""
        elements = array.ctypes.data, array.dtype, array.shape, array.strides
        if elements not in self._entries:
            self._entries[elements] = len(self.arrays)
            self.arrays.append(array)
        return self._entries[elements]

    def _packable(self, value: Any) -> Any:
        """msgpack's `default` hook."""
        if type(value) in _TAGS:
            return [_TAGS[type(value)], *value]
        if type(value) is not _Extension:
            value = self._replace(value)
        return msgpack.ExtType(*value) if type(value) is _Extension else value

    def _packable_hiding(self, value: Any) -> Any:
        """The hook for a value with a bytearray, which msgpack would pack as bytes unasked."""
        value = value.value if type(value) is _Hidden else self._packable(value)
        if type(value) is bytearray:
            return msgpack.ExtType(_Tag.BYTEARRAY, bytes(value))
        if type(value) is dict:
            return {key: _hide(item) for key, item in value.items()}
        return list(map(_hide, value)) if type(value) is list else value


class _Hidden(NamedTuple):
    """Makes msgpack call its hook for a value that it would pack by itself."""

    value: Any


def _hide(value: Any) -> Any:
    return _Hidden(value) if type(value) in (bytearray, list, dict) else value


def _array_tag(value: Any) -> _Tag:
    """Raises `TypeError` unless `value` is an array or a numpy scalar, of no subclass."""
    kind = type(value)
    if isinstance(value, np.ndarray):
        code, is_plain = _Tag.ARRAY, kind is np.ndarray or kind is np.memmap
    elif isinstance(value, np.generic):
        code, is_plain = _Tag.SCALAR, kind is value.dtype.type
    elif arrays.is_tensor(value):
        code, is_plain = _Tag.TENSOR, kind is sys.modules["torch"].Tensor
    else:  # JAX's arrays are used as numpy's are, but Arrow's are not
        code = _Tag.ARRAY
        is_plain = hasattr(kind, "__dlpack__") and not hasattr(kind, "__arrow_c_array__")
    if not is_plain:
        raise registered.refusal(kind)
    return code


def check_nesting(value: Any) -> None:
    """`get_referents` lists the items of many containers in one call, which keeps this quick."""
    level = [value]
    for _ in range(limits.NESTING + 1):
        if not (level := [item for item in level if type(item) in _CONTAINERS]):
            return
        level = gc.get_referents(*level)
    raise ValueError(f"it nests more than {limits.NESTING} deep")


class UnbuiltError(Exception):
    """A well-formed object holds a type that this process cannot build."""


class _Constructor(NamedTuple):
    """What a tag is read as: the function that takes the rest of its list."""

    build: Callable[[list[Any]], Any]


_BUILDERS = {int(tag): _Constructor(kind) for kind, tag in _TAGGED.items()}


def _build_registered(name: str, parts: list[Any]) -> Any:
    if not (codec := registered.by_name.get(name)):
        raise UnbuiltError(
            f"received a {name}, which is not registered here: call ringcomm.register_type on it"
        )
    try:
        (content,) = [parts] if codec.has_parts else parts
        return codec.decode(content)
    except Exception as error:  # the user's function may raise anything
        raise UnbuiltError(f"received a {name}, but cannot build it: {error!r}") from error


class _Reader:
    """msgpack's hooks. It calls them in the order of the data, innermost lists first."""

    def __init__(self, found: Sequence[Array]) -> None:
        self._arrays, self._open_tags = found, 0
        self._referenced: dict[bytes, Any] = {}

    def unpack(self, data: memoryview) -> Any:
        value = msgpack.unpackb(
            data,
            ext_hook=self._extension,
            list_hook=self._sequence,
            strict_map_key=False,
            timestamp=1,
            unicode_errors="surrogatepass",
        )
        if self._open_tags:
            raise ValueError("a tag is not at the start of a list")
        return value

    def _sequence(self, items: list[Any]) -> Any:
        if items and type(items[0]) is _Constructor:
            self._open_tags -= 1
            return items.pop(0).build(items)
        return items

    def _extension(self, code: int, payload: bytes) -> Any:
        if code in _BUILDERS:
            self._open_tags += 1
            return _BUILDERS[code]
        if (tag := _Tag(code)) is _Tag.REGISTERED:
            self._open_tags += 1
            return _Constructor(partial(_build_registered, payload.decode()))
        if tag is _Tag.INTEGER:
            return int.from_bytes(payload, "little", signed=True)
        if tag is _Tag.COMPLEX:
            return complex(*_COMPLEX.unpack(payload))
        if tag is _Tag.BYTEARRAY:
            return bytearray(payload)
        if tag is _Tag.SCALAR:
            description, data = msgpack.unpackb(payload)
            dtype = Layout.decode(description).dtype
            return arrays.to_numpy(np.ndarray((), dtype, bytearray(data)))[()]
        if payload not in self._referenced:
            entry, _ = _REFERENCE.unpack(payload)
            convert = arrays.to_tensor if tag is _Tag.TENSOR else arrays.to_numpy
            self._referenced[payload] = convert(self._arrays[entry].view())
        return self._referenced[payload]
