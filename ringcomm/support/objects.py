"""Plain data as msgpack, with the arrays in it left where they lie. Nothing is ever pickled.

An encoded object is a msgpack header, in which each array is replaced by its layout, followed by
the arrays' bytes in the same order.
"""

import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import msgpack
import numpy as np

from ringcomm.errors import ProtocolError
from ringcomm.support import arrays, limits
from ringcomm.support.arrays import Array, Layout

_LENGTH = struct.Struct("<Q")
_COMPLEX = struct.Struct("<dd")
_ALIGNMENT = 16
_SCALARS = frozenset({type(None), bool, float, str, bytes})


class _Tag(IntEnum):
    """msgpack extension codes. A container's tag is the first item of a list."""

    ARRAY = 1
    TENSOR = 2
    SCALAR = 3
    INTEGER = 4
    COMPLEX = 5
    TUPLE = 6
    SET = 7
    FROZENSET = 8
    DICT = 9


_CONTAINERS: dict[int, Callable[[Any], Any]] = {
    _Tag.TUPLE: tuple,
    _Tag.SET: set,
    _Tag.FROZENSET: frozenset,
    _Tag.DICT: lambda items: dict(zip(items[::2], items[1::2], strict=True)),
}


def encode(value: Any) -> Array:
    """`value` as bytes. Raises `TypeError` for anything but plain data and arrays."""
    found: list[Array] = []
    header = msgpack.packb(_replace_arrays(value, found, 0), unicode_errors="surrogatepass")
    if len(header) > limits.OBJECT:
        raise ValueError(f"the object takes {len(header)} bytes; the limit is {limits.OBJECT}")
    head = np.frombuffer(_LENGTH.pack(len(header)) + header, np.uint8)
    if not found:
        return head
    parts: list[Array] = []
    for part in (head, *found):
        parts += part, np.zeros(-len(part) % _ALIGNMENT, np.uint8)
    return np.concatenate(parts)


def _replace_arrays(value: Any, found: list[Array], depth: int) -> Any:
    if type(value) in _SCALARS or (type(value) is int and -(1 << 63) <= value < 1 << 64):
        return value
    if not isinstance(value, list | tuple | dict | set | frozenset):
        return _leaf(value, found)
    if depth >= limits.NESTING:
        raise ValueError(f"the object nests more than {limits.NESTING} deep, or contains itself")
    items = [part for pair in value.items() for part in pair] if isinstance(value, dict) else value
    replaced = [_replace_arrays(item, found, depth + 1) for item in items]
    if isinstance(value, list):
        return replaced
    kind = next(kind for kind in (tuple, dict, set, frozenset) if isinstance(value, kind))
    return [msgpack.ExtType(_Tag[kind.__name__.upper()], b""), *replaced]


def _leaf(value: Any, found: list[Array]) -> Any:
    if isinstance(value, np.ndarray | np.generic) or arrays.is_tensor(value):
        array = arrays.view(value)
        found.append(arrays.raw(array))
        tag = _Tag.SCALAR if isinstance(value, np.generic) else _Tag.ARRAY
        tag = _Tag.TENSOR if arrays.is_tensor(value) else tag
        return msgpack.ExtType(tag, Layout.of(array).encode())
    if isinstance(value, int):
        size = value.bit_length() // 8 + 1
        return msgpack.ExtType(_Tag.INTEGER, value.to_bytes(size, "little", signed=True))
    if isinstance(value, complex):
        return msgpack.ExtType(_Tag.COMPLEX, _COMPLEX.pack(value.real, value.imag))
    if isinstance(value, float | str | bytes | bytearray):
        return value
    raise TypeError(
        f"cannot send a {type(value).__name__}: objects are None, numbers, strings, bytes, arrays,"
        " and lists, tuples, sets and dicts of those (ringcomm never pickles)"
    )


def decode(data: Array) -> Any:
    """The object in `data`, which the caller must not reuse: the arrays are views of it."""
    try:
        (length,) = _LENGTH.unpack_from(data.data)
        if length > limits.OBJECT:
            raise ValueError(f"it takes {length} bytes; the limit is {limits.OBJECT}")
        end = _LENGTH.size + length
        header = msgpack.unpackb(data[_LENGTH.size : end].data, unicode_errors="surrogatepass")
        return _Reader(data, end).restore(header, 0)
    except (ValueError, TypeError, KeyError, AttributeError, struct.error) as error:
        raise ProtocolError(f"an object cannot be read: {error}") from None


class _Reader:
    def __init__(self, data: Array, position: int) -> None:
        self.data, self.position = data, position

    def restore(self, node: Any, depth: int) -> Any:
        if type(node) in _SCALARS or type(node) is int:
            return node
        if isinstance(node, msgpack.ExtType):
            return self._leaf(_Tag(node.code), node.data)
        if not isinstance(node, list):
            raise TypeError(f"it holds a {type(node).__name__}")
        if depth >= limits.NESTING:
            raise ValueError(f"it nests more than {limits.NESTING} deep")
        if node and isinstance(node[0], msgpack.ExtType) and node[0].code in _CONTAINERS:
            return _CONTAINERS[node[0].code]([self.restore(each, depth + 1) for each in node[1:]])
        return [self.restore(each, depth + 1) for each in node]

    def _leaf(self, tag: _Tag, payload: bytes) -> Any:
        if tag is _Tag.INTEGER:
            return int.from_bytes(payload, "little", signed=True)
        if tag is _Tag.COMPLEX:
            return complex(*_COMPLEX.unpack(payload))
        layout = Layout.decode(payload)
        start = self.position + -self.position % _ALIGNMENT
        self.position = start + layout.nbytes
        array: Array = np.ndarray(layout.shape, layout.dtype, self.data[start : self.position].data)
        if tag is _Tag.TENSOR:
            return arrays.to_tensor(array)
        return arrays.to_numpy(array)[() if tag is _Tag.SCALAR else ...]
