"""What `spawn` sends to its ranks: a call, with the caller's command line and `__main__`.

The script is not run again in a rank. Its classes and functions travel by value, and are then put
into the rank's `__main__`, where pickle and `torch.load` look for them.
"""

import contextlib
import io
import marshal
import pickle
import sys
from collections.abc import Container
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from ringcomm.support import limits

_UNUSED_CLASS = limits.MIB
"""The most bytes for a class that the call does not refer to, with the globals that it uses."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, sent: Container[str] = ()) -> None:
        """The script's definitions with the names in `sent` are in the rank already."""
        super().__init__(file)
        self._sent = sent
        self.definitions: dict[str, object] = {}
        """The script's classes and functions that have been pickled."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle drops the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if name := _name_in_script(obj):
            if name in self._sent:
                return _from_main, (name,)
            self.definitions[name] = obj
        reduced = super().reducer_override(obj)
        if issubclass(type(obj), type) and reduced is not NotImplemented and len(reduced) == 6:
            create, arguments, state, _, _, set_state = reduced
            named = set_state, state, obj.__qualname__
            return create, arguments, named, None, None, _restore_class
        return reduced


def _restore_class(cls: type, named: tuple[Any, Any, str]) -> None:
    """cloudpickle drops the qualified name, by which pickle finds a nested class."""
    set_state, state, cls.__qualname__ = named
    set_state(cls, state)


class _SmallFile(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > _UNUSED_CLASS:
            raise pickle.PicklingError("too large")
        return super().write(data)


def _main() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _from_main(name: str) -> object:
    return _main()[name]


def _name_in_script(obj: object) -> str | None:
    if issubclass(type(obj), type | FunctionType) and obj.__module__ == "__main__":
        name: str = getattr(obj, "__qualname__", "")
        return name if _main().get(name) is obj else None
    return None


def encode(call: object) -> bytes:
    file = io.BytesIO()
    pickle.dump(sys.argv, file)
    pickler = _Pickler(file)
    pickler.dump(call)
    pickler.dump((pickler.definitions, _unused_classes(pickler.definitions)))
    return file.getvalue()


def _unused_classes(used: Container[str]) -> dict[str, bytes]:
    """A rank may load a checkpoint that holds one. Each is unpickled only if that happens."""
    pickles = {}
    for name, obj in list(_main().items()):
        if issubclass(type(obj), type) and name not in used and _name_in_script(obj) == name:
            with contextlib.suppress(Exception):  # a call that does not use it must still run
                _Pickler(file := _SmallFile(), used).dump(obj)
                pickles[name] = file.getvalue()
    return pickles


def decode(data: bytes) -> Any:
    """In a rank: take on the caller's command line and `__main__`, and return the call."""
    file = io.BytesIO(data)
    sys.argv[:] = pickle.load(file)  # first, as a module may parse it when it is imported
    unpickler = pickle.Unpickler(file)
    call = unpickler.load()
    used, unused = unpickler.load()  # the same unpickler, so these are the objects in the call

    def load_unused(name: str) -> object:
        if name not in unused:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return _main().setdefault(name, pickle.loads(unused[name]))

    _main().update(used, __getattr__=load_unused)
    return call
