"""Taking an instance of a class apart into plain data, and building it again.

The parts are the names of the class's fields, the content that a built-in base holds, and the
attributes in `__dict__` and in `__slots__`. Like `copy.copy`, building skips `__init__`, whose
effects the parts already hold.
"""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

_FACTORIES: dict[str | None, Any] = {None: None} | {
    kind.__name__: kind
    for kind in (bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset)
}
"""The `default_factory`s that a `defaultdict` can travel with."""


def _default_dict_content(mapping: defaultdict[Any, Any]) -> list[Any]:
    for name, factory in _FACTORIES.items():
        if mapping.default_factory is factory:
            return [name, dict(dict.items(mapping))]
    raise TypeError(
        f"cannot send a defaultdict whose default_factory is {mapping.default_factory!r}: send"
        " dict(x), or give its class functions with ringcomm.register_type(cls, encode, decode)"
    )


_CONTENTS: dict[type, Callable[[Any], Any]] = {
    object: lambda _: None,
    int: int.__index__,
    float: float.__float__,
    complex: complex.__complex__,
    str: str.__str__,
    bytes: bytes.__bytes__,
    bytearray: lambda data: bytes(memoryview(data)),
    tuple: lambda items: list(tuple.__iter__(items)),
    list: list.copy,
    set: lambda items: list(set.__iter__(items)),
    frozenset: lambda items: list(frozenset.__iter__(items)),
    dict: lambda mapping: dict(dict.items(mapping)),
    OrderedDict: lambda mapping: dict(OrderedDict.items(mapping)),
    defaultdict: _default_dict_content,
    BaseException: lambda error: list(error.args),
}
"""For each built-in base, what an instance holds there, read past any method of the subclass."""


def _with_content(cls: Any, base: Any, content: Any) -> Any:
    if base in (int, float, complex, str, bytes, tuple, frozenset):
        return base.__new__(cls, content)
    instance = base.__new__(cls)
    if base is OrderedDict:
        for key, value in content.items():
            OrderedDict.__setitem__(instance, key, value)
    elif base is defaultdict:
        base.__init__(instance, _FACTORIES[content[0]], content[1])
    elif base is BaseException:
        instance.args = content
    elif base is not object:
        base.__init__(instance, content)
    return instance


def _built_in_base(cls: type) -> type | None:
    """`None` if that is a compiled class whose content cannot be read."""
    for base in cls.__mro__:
        if base in _CONTENTS:
            return base
        is_compiled = isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        is_bare_error = issubclass(base, BaseException) and (
            base.__basicsize__ == BaseException.__basicsize__
        )
        if is_compiled and not is_bare_error:
            break
    return None


def can_take_apart(cls: type) -> bool:
    """Whether `cls` is a dataclass or a subclass of plain data, and holds nothing out of reach."""
    base = _built_in_base(cls)
    if base in (object, BaseException):
        return dataclasses.is_dataclass(cls)
    return base is not None


class Parts:
    """The two functions for one class that `can_take_apart`."""

    def __init__(self, cls: Any) -> None:
        self._cls, self._base = cls, _built_in_base(cls) or object
        names = getattr(cls, "_fields", ()) if self._base is tuple else ()
        if dataclasses.is_dataclass(cls):
            names = sorted(field.name for field in dataclasses.fields(cls))
        self._fields = " ".join(names)

    def take_apart(self, instance: Any) -> list[Any]:
        state: Any = object.__getstate__(instance)
        attributes, slots = state if type(state) is tuple else (state, None)
        if self._base is dict and getattr(instance, "__dict__", None) is instance:
            attributes = True  # its items are its attributes
        elif attributes and "__orig_class__" in attributes:  # left by calling `Box[int](...)`
            attributes = {name: x for name, x in attributes.items() if name != "__orig_class__"}
        return [self._fields, _CONTENTS[self._base](instance), attributes, slots]

    def build(self, parts: list[Any]) -> Any:
        fields, content, attributes, slots = parts
        if fields != self._fields:
            raise ValueError(
                f"the sender's has the fields {fields.split()}, not {self._fields.split()}"
            )
        instance = _with_content(self._cls, self._base, content)
        if attributes is True:
            object.__setattr__(instance, "__dict__", instance)
        elif attributes:
            vars(instance).update(attributes)
        for name, value in (slots or {}).items():
            object.__setattr__(instance, name, value)
        return instance
