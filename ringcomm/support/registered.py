"""The types that may travel in objects beside plain data, each with a way to and from plain data.

A message names a type, and the receiver looks the name up here. So a message can neither import a
module nor build a type that the receiver has not registered.
"""

import collections
import datetime
import enum
import importlib
import os
import pathlib
import sys
import uuid
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ringcomm.support import instances

T = TypeVar("T")
PLAIN_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, bytearray}
    | {list, tuple, dict, set, frozenset}
)


class Codec(NamedTuple):
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    has_parts: bool = False
    """`encode` gives a list, whose items travel beside the name, so they nest one level less."""


by_type: dict[type, Codec] = {}
by_name: dict[str, Codec] = {}
inherited: dict[type, Codec] = {}
"""What `spawn` hands to its ranks: the registrations that no import would repeat there."""


def register_type(
    cls: type[T],
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
) -> type[T]:
    """Let instances of exactly `cls` travel in objects. Returns `cls`, so it is also a decorator.

    `encode` turns an instance into an object that can travel, and `decode` turns that back.
    Dataclasses, enums, named tuples and other subclasses of plain data need neither. Ranks match
    types by module and name, and both the sender and the receiver must have registered the type.

    `register_type(cls, pickle.dumps, pickle.loads)` serves for any class that can be pickled, and
    lets every rank of the job run code in this process.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not an instance of {type(cls).__name__}")
    if cls in PLAIN_TYPES:
        raise ValueError(f"{cls.__name__} is plain data, and travels without being registered")
    if encode is None and decode is None:
        codec = _default_codec(cls, type_name(cls))
    elif callable(encode) and callable(decode):
        codec = Codec(type_name(cls), encode, decode)
    else:
        raise TypeError("encode and decode must both be functions, or both be left out")
    add({cls: codec})
    if "<locals>" in codec.name or sys._getframe(1).f_globals.get("__name__") == "__main__":
        inherited[cls] = codec
    return cls


def add(codecs: dict[type, Codec]) -> None:
    by_type.update(codecs)
    by_name.update((codec.name, codec) for codec in codecs.values())


def type_name(cls: type) -> str:
    """multiprocessing's children know the main script as `__mp_main__`."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{cls.__qualname__}".removeprefix("builtins.")


def codec_for(value: Any) -> Codec | None:
    """`None` for what is not registered, and for a tensor that is nothing but its numbers."""
    kind = type(value)
    if (codec := by_type.get(kind)) or not kind.__module__.startswith(_OPTIONAL):
        return codec
    name = type_name(kind)
    if name == "torch.Tensor":
        return _TENSOR if value.requires_grad or vars(value) else None
    return _BY_FULL_NAME.get(name)


def refusal(cls: type) -> TypeError:
    """The error for sending an instance of a class that is not registered."""
    needs = "" if _needs_no_functions(cls) else ", encode, decode"
    advice = f"call ringcomm.register_type({cls.__name__}{needs}) on every rank"
    for base in cls.__mro__:
        if base in PLAIN_TYPES or type_name(base) in ("numpy.ndarray", "torch.Tensor"):
            return TypeError(
                f"cannot send a {type_name(cls)}, which would arrive as a plain {base.__name__}:"
                f" convert it to one, or {advice}"
            )
    return TypeError(
        f"cannot send a {type_name(cls)}: ringcomm never pickles. Objects are None, numbers,"
        f" strings, bytes, arrays, and lists, tuples, sets and dicts of those. To add it, {advice}"
    )


def _needs_no_functions(cls: type) -> bool:
    return issubclass(cls, enum.Enum) or instances.can_take_apart(cls)


def _default_codec(cls: Any, name: str) -> Codec:
    if not _needs_no_functions(cls):
        raise TypeError(
            f"{name} is not a dataclass, an enum or a subclass of plain data whose content can be"
            " read, so it needs functions: register_type(cls, encode, decode)"
        )
    if issubclass(cls, enum.Flag):
        return Codec(name, lambda flags: flags.value, cls)
    if issubclass(cls, enum.Enum):
        return Codec(name, lambda member: member.name, lambda member: cls[member])
    parts = instances.Parts(cls)
    return Codec(name, parts.take_apart, parts.build, has_parts=True)


# torch's types, which have no entry in `by_type` because torch may not be loaded


def _encode_tensor(tensor: Any) -> list[Any]:
    is_parameter = type(tensor) is sys.modules["torch"].nn.Parameter
    return [tensor.detach(), is_parameter, tensor.requires_grad, dict(vars(tensor))]


def _decode_tensor(parts: list[Any]) -> Any:
    """Changes the bare tensor in place, so a parameter that occurs twice arrives as one."""
    tensor, is_parameter, requires_grad, attributes = parts
    if is_parameter:
        tensor.__class__ = sys.modules["torch"].nn.Parameter
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)


_TENSOR = Codec("Tensor", _encode_tensor, _decode_tensor, has_parts=True)
_SIZE = Codec("Size", list, lambda sizes: importlib.import_module("torch").Size(sizes), True)


# The value types of the standard library and of numpy


def _encode_time(t: datetime.time | datetime.datetime) -> list[Any]:
    return [t.replace(tzinfo=None).isoformat(), t.tzinfo, t.fold]


def _decode_time(cls: Any, parts: list[Any]) -> Any:
    text, zone, fold = parts
    return cls.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _decode_timezone(parts: list[Any]) -> datetime.timezone:
    offset, name = parts
    unnamed = datetime.timezone(offset)
    return unnamed if unnamed.tzname(None) == name else datetime.timezone(offset, name)


@cache
def _zones() -> set[str]:
    import zoneinfo

    return zoneinfo.available_timezones()


def _check_zone(key: str | None) -> str:
    """`ZoneInfo` would try to import a package that is named after an unknown key."""
    if key not in _zones():
        raise ValueError(f"this host has no time zone called {key!r}")
    return key


_OPTIONAL = "torch", "decimal", "zoneinfo"
"""The modules that are not loaded until a value of theirs arrives."""
_BY_FULL_NAME = {
    "torch.nn.parameter.Parameter": _TENSOR,
    "torch.Size": _SIZE,
    "decimal.Decimal": Codec(
        "Decimal", str, lambda text: importlib.import_module("decimal").Decimal(text)
    ),
    "zoneinfo.ZoneInfo": Codec(
        "ZoneInfo",
        lambda zone: _check_zone(zone.key),
        lambda key: importlib.import_module("zoneinfo").ZoneInfo(_check_zone(key)),
    ),
}


def _add_standard_types() -> None:
    standard: list[tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = [
        (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
        (datetime.time, _encode_time, partial(_decode_time, datetime.time)),
        (datetime.datetime, _encode_time, partial(_decode_time, datetime.datetime)),
        (
            datetime.timedelta,
            lambda span: [span.days, span.seconds, span.microseconds],
            lambda parts: datetime.timedelta(*parts),
        ),
        (datetime.timezone, lambda z: [z.utcoffset(None), z.tzname(None)], _decode_timezone),
        (uuid.UUID, str, uuid.UUID),
        (pathlib.PurePosixPath, str, pathlib.PurePosixPath),
        (pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
        # A path from another kind of system can only be a pure one here.
        (pathlib.PosixPath, str, pathlib.PurePosixPath if os.name == "nt" else pathlib.Path),
        (pathlib.WindowsPath, str, pathlib.Path if os.name == "nt" else pathlib.PureWindowsPath),
        (np.matrix, np.asarray, lambda array: array.view(np.matrix)),
        (np.recarray, np.asarray, lambda array: array.view(np.recarray)),
        (np.record, np.asarray, lambda array: array.view(np.recarray)[()]),
        # As items of an array, these would lose their trailing zeros.
        (np.str_, str.__str__, np.str_),
        (np.bytes_, bytes.__bytes__, np.bytes_),
    ]
    # These go by bare name, since their modules differ between versions of Python.
    add({cls: Codec(cls.__name__, encode, decode) for cls, encode, decode in standard})
    mappings = collections.Counter, collections.OrderedDict, collections.defaultdict
    add({cls: _default_codec(cls, cls.__name__) for cls in mappings})
    by_name.update((codec.name, codec) for codec in _BY_FULL_NAME.values())


_add_standard_types()
