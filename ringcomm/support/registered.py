"""The types that may travel in objects beside plain data, each with a way to and from plain data.

A message names a type, and the receiver looks the name up here. So a message can neither import a
module nor build a type that the receiver has not registered.
"""

import collections
import dataclasses
import datetime
import decimal
import enum
import os
import pathlib
import sys
import uuid
import zoneinfo
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
PLAIN_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, bytearray}
    | {list, tuple, dict, set, frozenset}
)


class Codec(NamedTuple):
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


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
    Dataclasses, enums and named tuples need neither. Ranks match types by module and name, and
    both the sender and the receiver must have registered the type.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not an instance of {type(cls).__name__}")
    if cls in PLAIN_TYPES:
        raise ValueError(f"{cls.__name__} is plain data, and travels without being registered")
    if encode is None and decode is None:
        encode, decode = _default_functions(cls)
    if not (callable(encode) and callable(decode)):
        raise TypeError("encode and decode must both be functions, or both be left out")
    codec = Codec(type_name(cls), encode, decode)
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


def _default_functions(cls: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    if issubclass(cls, enum.Flag):
        return lambda flags: flags.value, cls
    if issubclass(cls, enum.Enum):
        return lambda member: member.name, lambda name: cls[name]
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
        return lambda x: {name: getattr(x, name) for name in names}, partial(_fill, cls, names)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return cls._asdict, lambda fields: cls._make(_in_order(cls._fields, fields))
    raise TypeError(
        f"{type_name(cls)} is not a dataclass, an enum or a named tuple, so it needs functions:"
        " register_type(cls, encode, decode)"
    )


def _in_order(names: list[str], fields: dict[str, Any]) -> list[Any]:
    if fields.keys() != set(names):
        raise ValueError(f"the sender's has the fields {list(fields)}, not {list(names)}")
    return [fields[name] for name in names]


def _fill(cls: Any, names: list[str], fields: dict[str, Any]) -> Any:
    """Like `copy.copy`, this skips `__init__`, whose effects the fields already hold."""
    instance = cls.__new__(cls)
    for name, value in zip(names, _in_order(names, fields), strict=True):
        object.__setattr__(instance, name, value)
    return instance


# The standard library's value types


def _encode_time(t: datetime.time | datetime.datetime) -> list[Any]:
    return [t.replace(tzinfo=None).isoformat(), t.tzinfo, t.fold]


def _decode_time(cls: Any, parts: list[Any]) -> Any:
    text, zone, fold = parts
    return cls.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _decode_timezone(parts: list[Any]) -> datetime.timezone:
    offset, name = parts
    unnamed = datetime.timezone(offset)
    return unnamed if unnamed.tzname(None) == name else datetime.timezone(offset, name)


_zones = cache(zoneinfo.available_timezones)


def _check_zone(key: str | None) -> str:
    """`ZoneInfo` would try to import a package that is named after an unknown key."""
    if key not in _zones():
        raise ValueError(f"this host has no time zone called {key!r}")
    return key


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
        (
            zoneinfo.ZoneInfo,
            lambda zone: _check_zone(zone.key),
            lambda key: zoneinfo.ZoneInfo(_check_zone(key)),
        ),
        (collections.Counter, dict, collections.Counter),
        (decimal.Decimal, str, decimal.Decimal),
        (uuid.UUID, str, uuid.UUID),
        (pathlib.PurePosixPath, str, pathlib.PurePosixPath),
        (pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
        # A path from another kind of system can only be a pure one here.
        (pathlib.PosixPath, str, pathlib.PurePosixPath if os.name == "nt" else pathlib.Path),
        (pathlib.WindowsPath, str, pathlib.Path if os.name == "nt" else pathlib.PureWindowsPath),
    ]
    # These go by bare name, since their modules differ between versions of Python.
    add({cls: Codec(cls.__name__, encode, decode) for cls, encode, decode in standard})


_add_standard_types()
