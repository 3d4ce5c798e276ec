"""MPI's objects are handles: a copy refers to the same thing, and freeing one makes it null."""

from collections.abc import Iterator, MutableMapping
from typing import Any, ClassVar, Generic, Self, TypeVar

from ringcomm.mpi.constants import ERR_ARG, ERR_INFO
from ringcomm.mpi.errors import MPIError, lacking, refuse_c

S = TypeVar("S")
PREDEFINED: dict[str, "Handle[Any]"] = {}
"""By name, the module's constants."""


class Handle(Generic[S]):
    _state: S | None = None
    """What it refers to."""
    _name = ""
    """Set only for a constant of the module."""
    _ERROR: ClassVar[int] = ERR_ARG
    """What using a null handle raises. It also tells the kinds of handle apart."""

    def __new__(cls, other: "Handle[S] | None" = None) -> Self:
        if other is not None and getattr(other, "_ERROR", None) != cls._ERROR:
            raise TypeError(f"cannot make a {cls.__name__} from a {type(other).__name__}")
        return cls._of(None if other is None else other._state)

    @classmethod
    def _of(cls, state: S | None) -> Self:
        handle = object.__new__(cls)
        handle._state = state
        return handle

    @classmethod
    def _predefine(cls, name: str, state: S | None = None) -> Self:
        handle = PREDEFINED[name] = cls._of(state)
        handle._name = name
        return handle

    @property
    def _open(self) -> S:
        if (state := self._state) is None:
            raise MPIError(self._ERROR, f"this {type(self).__name__} is null, or has been freed")
        return state

    def _constant(self) -> "Handle[S] | None":
        return next((each for each in PREDEFINED.values() if each == self), None)

    @property
    def is_predefined(self) -> bool:
        return self._constant() is not None

    def Free(self) -> None:
        if self._name or self._state is None:
            raise MPIError(self._ERROR, f"{self._name or 'a null handle'} cannot be freed")
        self._state = None

    def free(self) -> None:
        if self and not self._name:
            self.Free()

    def __bool__(self) -> bool:
        return self._state is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Handle):
            return NotImplemented
        return self._state is other._state and self._ERROR == other._ERROR

    def __hash__(self) -> int:
        return id(self._state)

    def __reduce__(self) -> Any:
        if self._name:
            return _look_up, (self._name,)
        if (constant := self._constant()) is None:
            raise ValueError(f"a {type(self).__name__} cannot be pickled")
        return type(self), (constant,)

    def __repr__(self) -> str:
        return f"MPI.{self._name}" if self._name else f"<MPI.{type(self).__name__}>"

    handle = property(refuse_c)
    py2f = toint = f2py = fromint = fromhandle = staticmethod(refuse_c)


def _look_up(name: str) -> Handle[Any]:
    return PREDEFINED[name]


class Info(Handle[dict[str, str]], MutableMapping[str, str]):
    """Hints, which every call accepts and none needs."""

    _ERROR = ERR_INFO

    @classmethod
    def Create(cls, items: Any = None) -> Self:
        return cls._of(dict(items or ()))

    def Dup(self) -> Self:
        return self.Create(self._open)

    def Get(self, key: str) -> str | None:
        return self._open.get(key)

    def Set(self, key: str, value: str) -> None:
        self._open[key] = value

    def Delete(self, key: str) -> None:
        del self._open[key]

    def Get_nkeys(self) -> int:
        return len(self._state or ())

    def Get_nthkey(self, n: int) -> str:
        return [*self][n]

    def __getitem__(self, key: str) -> str:
        return (self._state or {})[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._state or ())

    copy, __setitem__, __delitem__, __len__ = Dup, Set, Delete, Get_nkeys


class Errhandler(Handle[object]):
    """Whichever is set, errors are raised."""


@lacking("Open Delete")
class File(Handle[object]):
    _ERROR = -1


@lacking("Init")
class Session(Handle[object]):
    _ERROR = -2


INFO_NULL, INFO_ENV = Info._predefine("INFO_NULL"), Info._predefine("INFO_ENV", {})
ERRORS_RETURN = Errhandler._predefine("ERRORS_RETURN", object())
Errhandler._predefine("ERRORS_ARE_FATAL", object())
Errhandler._predefine("ERRORS_ABORT", object())
for _kind in Errhandler, File, Session:
    _kind._predefine(f"{_kind.__name__.upper()}_NULL")
