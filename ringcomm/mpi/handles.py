"""Handles and errors. A copy of a handle refers to the same thing, and `Free` makes one null."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, NoReturn, Self, TypeVar

from ringcomm.mpi import constants

T = TypeVar("T", bound=type)
_ERRORS = {code: name for name, code in vars(constants).items() if name.startswith("ERR_")}


def getter(function: Callable[[Any], Any]) -> tuple[Any, Any]:
    """A method such as `Get_size`, and the property that goes with it."""
    return function, property(function)


def constant(value: Any) -> Any:
    """A function or a method that ignores its arguments."""
    return lambda *args, **kwargs: value


def Get_error_string(errorcode: int) -> str:
    return f"MPI_{_ERRORS.get(errorcode, 'ERR_UNKNOWN') if errorcode else 'SUCCESS'}"


class MPIError(RuntimeError):
    """`MPI.Exception`: a call that MPI would refuse."""

    Get_error_code, error_code = Get_error_class, error_class = getter(lambda self: self.args[0])
    Get_error_string, error_string = getter(lambda self: str(self))

    def __str__(self) -> str:
        return ": ".join([Get_error_string(self.error_code), *self.args[1:]])


class MissingError(NotImplementedError, AttributeError):
    """Code that looks for a feature with `hasattr` then does without it."""


def missing(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise MissingError(f"ringcomm's stand-in for mpi4py does not have MPI.{name}")

    return refuse


def lacking(names: str, owner: str = "") -> Callable[[T], T]:
    """Give a class methods that raise `NotImplementedError`. A leading dot marks a property."""

    def add(cls: T) -> T:
        for each in names.split():
            refuse = missing(f"{owner or cls.__name__}.{(name := each.lstrip('.'))}")
            setattr(cls, name, staticmethod(refuse) if name == each else property(refuse))
        return cls

    return add


def refuse_c(*args: Any) -> NoReturn:
    raise NotImplementedError(
        "this code hands an MPI object to C, but ringcomm stands in for mpi4py and there is no"
        " MPI library: use a serial build of that extension, or run under a real MPI"
    )


S = TypeVar("S")
PREDEFINED: dict[str, Any] = {}


class Handle(Generic[S]):
    _state: S | None = None  # what it refers to
    _name = ""  # only for a constant of the module
    _ERROR: ClassVar[int]  # what using a null handle raises, which also tells the kinds apart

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

    is_predefined = property(lambda self: self in PREDEFINED.values())

    def Free(self) -> None:
        if self._name or self._state is None:
            raise MPIError(self._ERROR, f"{self._name or 'a null handle'} cannot be freed")
        self._state = None

    def free(self) -> None:
        if self and not self._name:
            self.Free()

    def __bool__(self) -> bool:
        return self._state is not None

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, Handle):
            return NotImplemented
        return self._state is other._state and self._ERROR == other._ERROR

    def __hash__(self) -> int:
        return id(self._state)

    def __reduce__(self) -> Any:
        if not self.is_predefined:
            raise ValueError(f"a {type(self).__name__} cannot be pickled")
        same = (each for each in PREDEFINED.values() if each == self)
        name = f"ringcomm.mpi:{self._name}"
        return (resolve_name, (name,)) if self._name else (type(self), (next(same),))

    handle = property(refuse_c)
    py2f = toint = f2py = fromint = fromhandle = staticmethod(refuse_c)


class Info(dict[str, str]):
    """Hints, which every call accepts and none needs."""

    Create: Any = classmethod(lambda cls, items=(): cls(items or ()))
    Get, Set, Delete, Get_nkeys = dict.get, dict.__setitem__, dict.__delitem__, dict.__len__
    Dup, Free, free = lambda self: Info(self), constant(None), constant(None)
    Get_nthkey, Create_env = lambda self, n: [*self][n], staticmethod(lambda args=None: Info())


File: Any = lacking("Open Delete")(type("File", (), {}))
Session: Any = lacking("Init")(type("Session", (), {}))
