"""What `spawn` sends to its ranks: a call, with the caller's command line and `__main__`.

The script is not run again in a rank. Its classes and functions travel by value, and are then put
into the rank's `__main__`, where pickle and `torch.load` look for them. Processes that a rank
starts by multiprocessing's `spawn` or `forkserver` get them in the same way.
"""

import contextlib
import functools
import io
import marshal
import multiprocessing
import pickle
import sys
from collections.abc import Container
from types import CodeType, FunctionType
from typing import Any, Self

import cloudpickle

from ringcomm.support import limits

_UNUSED_CLASS = limits.MIB
"""The most bytes for a class that the call does not refer to, with the globals that it uses."""
_CACHED = type(functools.cache(len))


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
        if type(obj) is _CACHED and obj.__module__ == "__main__":  # it would go by name
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        reduced = super().reducer_override(obj)
        if issubclass(type(obj), type) and reduced is not NotImplemented and len(reduced) == 6:
            create, arguments, state, _, _, set_state = reduced
            named = set_state, state, obj.__qualname__
            return create, arguments, named, None, None, _restore_class
        return reduced


def _cached(function: FunctionType, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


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
    if issubclass(type(obj), (type, FunctionType, _CACHED)) and obj.__module__ == "__main__":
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
    _main().update(used)
    _Script(list(used), unused).install()
    return call


class _Script:
    """Finds the script's definitions that are not in `__main__` yet."""

    def __init__(self, used: list[str], unused: dict[str, bytes], pickled: bytes = b"") -> None:
        """`pickled` holds the `used` ones, all together so that they share their globals."""
        self._used, self._unused, self._pickled = used, unused, pickled

    def install(self) -> Self:
        _main()["__getattr__"] = self._load
        # A child gets a copy of these settings, which it unpickles before its target.
        multiprocessing.current_process()._config["ringcomm"] = self  # type: ignore[attr-defined]
        return self

    def _load(self, name: str) -> object:
        if self._pickled and (name in self._used or name in self._unused):
            pickled, self._pickled = self._pickled, b""
            _main().update(pickle.loads(pickled))
        if name in self._unused:
            _main().setdefault(name, pickle.loads(self._unused[name]))
        if name not in _main():
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return _main()[name]

    def __reduce__(self) -> tuple[Any, ...]:
        pickled = self._pickled
        with contextlib.suppress(Exception):  # a child that needs none of them must still start
            if not pickled:
                _Pickler(file := io.BytesIO()).dump({name: _main()[name] for name in self._used})
                pickled = file.getvalue()
        return _install, (self._used, self._unused, pickled)


def _install(used: list[str], unused: dict[str, bytes], pickled: bytes) -> _Script:
    return _Script(used, unused, pickled).install()
