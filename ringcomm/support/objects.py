"""Objects as bytes: plain data as msgpack, and arrays as they lie. Nothing is ever pickled.

An object is a header and the data of its arrays. The header is a prefix, the value as msgpack, and
the arrays' layouts. `dumps` copies the arrays behind the header, and `pack` only refers to them.

A small value of plain data is packed by msgpack alone, unless it has both lists and tuples. The
prefix then says which of the two it has. Any other value needs the tags of `tagged`.
"""

import struct
from collections.abc import Sequence
from typing import Any, NoReturn

import msgpack
import numpy as np

from ringcomm.errors import ProtocolError
from ringcomm.support import arrays, limits, tagged
from ringcomm.support.arrays import Array, Layout
from ringcomm.support.iovec import IoVector

_PREFIX = struct.Struct("<BII")
"""The form, and the offsets at which the value and the layouts end."""
_TAGGED_FORM, _LIST_FORM, _TUPLE_FORM = 0, 1, 2
_START = _PREFIX.size
_ALIGNMENT = 16
_PADDING = np.zeros(_ALIGNMENT, np.uint8)
_COPIED = 256 * limits.KIB
"""Up to this many bytes, one copy of an object's arrays is quicker than an `IoVector` of them."""
_SMALL = 64 * limits.KIB
"""The most items and characters in a small value."""
_CONTAINER_COST = _SMALL // limits.NESTING
"""A container counts as this many items, so a small value has too few to nest too deep."""
_MALFORMED = ValueError, TypeError, LookupError, AttributeError, struct.error

_are_numbers = frozenset({int, float}).issuperset
_idle_packers: list[Any] = []
"""A call takes a packer out while it works, so no other thread or nested call can share it."""


def dumps(value: Any, limit: int | None = None) -> bytes | memoryview:
    """With arrays, this is a view of new, writable memory.

    Raises `TypeError` for anything but plain data, arrays and registered types, and `ValueError`
    for more than `limit` bytes. Sizes are checked before anything is copied.
    """
    if header := _pack_small(value, limits.OBJECT if limit is None else limit):
        return header
    return _join(*_pack_tagged(value, limit))


def pack(value: Any) -> bytes | memoryview | IoVector:
    """As `dumps`, but long arrays stay where they lie, and must not change until they are sent."""
    if header := _pack_small(value, limits.OBJECT):
        return header
    header, found = _pack_tagged(value, None)
    if sum([array.nbytes for array in found]) <= _COPIED:
        return _join(header, found)
    parts, end = [np.frombuffer(header, np.uint8)], len(header)
    for array, place in zip(found, _places(end, found), strict=True):
        parts += _PADDING[: place.start - end], array
        end = place.stop
    return IoVector(parts)


def _join(header: bytes, found: list[Array]) -> bytes | memoryview:
    if not found:
        return header
    places = _places(len(header), found)
    data = np.empty(places[-1].stop, np.uint8).data
    data[: len(header)], end = header, len(header)
    for array, place in zip(found, places, strict=True):
        data[end : place.start], end = bytes(place.start - end), place.stop
        arrays.write_raw(array, data[place])
    return data


def encode(value: Any, limit: int | None = None) -> Array:
    """`dumps`, as an array."""
    return np.frombuffer(dumps(value, limit), np.uint8)


def _pack_small(value: Any, limit: int) -> bytes | None:
    """The header, or `None` if `value` needs tags or is too large."""
    if not (form := _form(value)):
        return None
    try:
        packer = _idle_packers.pop()
    except IndexError:
        packer = msgpack.Packer(unicode_errors="surrogatepass")
    try:
        packed: bytes = packer.pack(value)
    except OverflowError:  # an integer of more than 64 bits needs a tag
        return None
    _idle_packers.append(packer)
    end = _START + len(packed)
    return _PREFIX.pack(form, end, end) + packed if end <= limit else None


def _form(value: Any) -> int:
    """The form for `value`. Only an object that is far within every limit gets an untagged one."""
    room, items, sequence = _SMALL, [value], None
    for item in items:
        kind = type(item)
        if kind is str or kind is bytes:
            room -= len(item)
        elif kind is int or kind is float:
            pass
        elif kind is dict:
            room -= _CONTAINER_COST + len(item)
            if room < 0:
                return _TAGGED_FORM
            items += item
            items += item.values()
        elif kind is list or kind is tuple:
            room -= _CONTAINER_COST + (count := len(item))
            if room < 0 or (sequence and sequence is not kind):
                return _TAGGED_FORM
            sequence = kind
            if count < 6 or not _are_numbers(map(type, item)):
                items += item
        elif not (kind is bool or item is None):
            return _TAGGED_FORM
    if room < 0:
        return _TAGGED_FORM
    return _TUPLE_FORM if sequence is tuple else _LIST_FORM


def _pack_tagged(value: Any, limit: int | None) -> tuple[bytes, list[Array]]:
    packed, found = tagged.pack(value, min(limit or limits.OBJECT, limits.OBJECT))
    layouts = msgpack.packb([Layout.of(array).encode() for array in found]) if found else b""
    value_end = _START + len(packed)
    end = value_end + len(layouts)
    if end > limits.OBJECT:
        raise ValueError(f"the object takes {end} bytes; the limit is {limits.OBJECT}")
    if limit is not None and (total := _places(end, found)[-1].stop if found else end) > limit:
        raise ValueError(f"the value takes {total} bytes; the limit is {limit}")
    return b"".join([_PREFIX.pack(_TAGGED_FORM, value_end, end), packed, layouts]), found


def _places(end: int, contents: Sequence[Array | Layout]) -> list[slice]:
    """Where `dumps` puts each array, after a header of `end` bytes."""
    places = []
    for content in contents:
        start = end + -end % _ALIGNMENT
        end = start + content.nbytes
        places.append(slice(start, end))
    return places


def loads(data: bytes | memoryview) -> Any:
    """The object that `dumps` or `pack` made `data` of.

    Its arrays are views of that memory if it is writable, and else copies. So pass memory that
    will be reused as a read-only view. Raises `TypeError` for a type that is not registered here,
    or that cannot be built.
    """
    try:
        form, value_end, end = _PREFIX.unpack_from(data)
        if end > limits.OBJECT:
            raise ValueError(f"it takes {end} bytes; the limit is {limits.OBJECT}")
        if form == _TAGGED_FORM:
            view = memoryview(data)
            value = tagged.unpack(view[_START:value_end], _arrays(view, end))
        elif form <= _TUPLE_FORM:
            value = msgpack.unpackb(
                data[_START:end],
                ext_hook=_refuse_tag,
                use_list=form == _LIST_FORM,
                strict_map_key=False,
                timestamp=1,  # as a float, so that no message builds msgpack's own class
                unicode_errors="surrogatepass",
            )
        else:
            raise ValueError(f"it has the unknown form {form}")
        if end > limits.NESTING:
            tagged.check_nesting(value)
        return value
    except tagged.UnbuiltError as error:
        raise TypeError(str(error)) from error.__cause__
    except _MALFORMED as error:
        raise ProtocolError(f"an object cannot be read: {error}") from None


def decode(data: Array) -> Any:
    """`loads`, from an array."""
    return loads(data.data)


def _refuse_tag(code: int, payload: bytes) -> NoReturn:
    raise ValueError("it has a tag, though its form has none")


def _layouts(header: bytes | memoryview) -> list[Layout]:
    _, start, end = _PREFIX.unpack_from(header)
    return list(map(Layout.decode, msgpack.unpackb(header[start:end]))) if start < end else []


def _arrays(data: memoryview, header_end: int) -> list[Array]:
    layouts = _layouts(data)
    places = zip(layouts, _places(header_end, layouts), strict=True)
    return [_array(layout, data[place]) for layout, place in places]


def _array(layout: Layout, memory: memoryview) -> Array:
    array: Array = np.ndarray(layout.shape, layout.dtype, memory)
    if memory.readonly or not array.flags.aligned:
        return np.ndarray(layout.shape, layout.dtype, np.array(memory).data)
    return array
