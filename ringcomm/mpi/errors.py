"""`MPI.Exception`, and the errors of what the stand-in does not have."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from ringcomm.mpi import constants

T = TypeVar("T", bound=type)
_NAMES = {code: name for name, code in vars(constants).items() if name.startswith("ERR_")}


def Get_error_string(errorcode: int) -> str:
    return f"MPI_{_NAMES.get(errorcode, 'ERR_UNKNOWN') if errorcode else 'SUCCESS'}"


def Get_error_class(errorcode: int) -> int:
    return errorcode


class MPIError(RuntimeError):
    """`MPI.Exception`: a call that MPI would refuse. It equals its error code."""

    def __init__(self, ierr: int = constants.SUCCESS, text: str = "") -> None:
        super().__init__(ierr, text)
        self.error_code = self.error_class = ierr
        self.error_string = Get_error_string(ierr) + (text and f": {text}")

    def Get_error_code(self) -> int:
        return self.error_code

    Get_error_class = __int__ = __hash__ = Get_error_code

    def Get_error_string(self) -> str:
        return self.error_string

    __str__ = Get_error_string

    def __eq__(self, other: object) -> bool:
        return self.error_code == getattr(other, "error_code", other)


def missing(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"ringcomm's stand-in for mpi4py does not have MPI.{name}")

    return refuse


def lacking(names: str) -> Callable[[T], T]:
    """Give a class methods with those names, each of which raises `NotImplementedError`."""

    def add(cls: T) -> T:
        for name in names.split():
            setattr(cls, name, staticmethod(missing(f"{cls.__name__}.{name}")))
        return cls

    return add


def refuse_c(*args: Any) -> NoReturn:
    raise NotImplementedError(
        "this code hands an MPI object to C, but ringcomm stands in for mpi4py and there is no"
        " MPI library: use a serial build of that extension, or run under a real MPI"
    )
