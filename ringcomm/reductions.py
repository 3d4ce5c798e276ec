"""Reduction operators, and the kernels that apply them to each dtype."""

from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ringcomm.support import arrays
from ringcomm.support.arrays import Array, Dtype
from ringcomm.support.half import BFLOAT16, FLOAT16, Half


class ReduceOp(Enum):
    SUM = "sum"
    PRODUCT = "product"
    MIN = "min"
    MAX = "max"
    AVG = "avg"
    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"

    __hash__ = object.__hash__  # Enum's own is written in Python, and ops key the hottest cache

    def __str__(self) -> str:
        return self.value


Function = Callable[[Any, Any], Any]
Op = ReduceOp | str | Function
Kernel = Callable[[Array, Array, Array], object]
"""`kernel(a, b, out)`, where `out` may be either operand."""

_UFUNCS: dict[ReduceOp, np.ufunc] = {
    ReduceOp.AVG: np.add,
    ReduceOp.SUM: np.add,
    ReduceOp.PRODUCT: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
    ReduceOp.BAND: np.bitwise_and,
    ReduceOp.BOR: np.bitwise_or,
    ReduceOp.BXOR: np.bitwise_xor,
}
_BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
_PADDED = np.finfo(np.longdouble).nmant == 63
"""On x86 a long double is ten bytes, followed by whatever lay there before."""


def resolve(op: Op) -> ReduceOp | Function:
    """The built-in operator that `op` means, or else the user's function."""
    if isinstance(op, ReduceOp):
        return op
    if isinstance(op, str):
        if op.upper() not in ReduceOp.__members__:
            raise ValueError(f"unknown op {op!r}: use {', '.join(map(str, ReduceOp))}")
        return ReduceOp[op.upper()]
    if not callable(op):
        raise TypeError(f"op must be a ReduceOp, its name or a function, not {type(op).__name__}")
    return next((known for known in ReduceOp if _UFUNCS[known] is op), op)


def half_format(dtype: Dtype) -> Half | None:
    if dtype.type is np.float16:
        return FLOAT16
    return BFLOAT16 if arrays.foreign_name(dtype) == "bfloat16" else None


class Reduction(NamedTuple):
    """A built-in operator on one type of number, in this machine's byte order."""

    op: ReduceOp
    dtype: Dtype
    """What the kernels see. 16-bit floats are handled as their bits."""
    half: Half | None = None

    def kernel(self, *, portable: bool, lone: bool = True) -> Kernel:
        """A `portable` kernel gives the same bits in every process, NaN payloads included.

        `lone` says that it may be given arrays of a single element.
        """
        ufunc = _UFUNCS[self.op]
        if self.half:
            return self.half.kernel(ufunc, portable)
        if portable and self.dtype.char in ("fdgFDG" if lone else "gFDG"):
            return partial(_out_of_place, ufunc)
        if self.op in (ReduceOp.MIN, ReduceOp.MAX):
            return lambda a, b, out: ufunc(a, b, out=out)  # these two refuse a positional `out`
        return ufunc

    def divide(self, values: Array, count: int) -> None:
        if self.half:
            self.half.narrow(self.half.widen(values) / np.float32(count), values)
        else:
            np.divide(values, count, out=values)


def _out_of_place(ufunc: np.ufunc, a: Array, b: Array, out: Array) -> None:
    """For one element, or complex ones, numpy picks its loop by which operand `out` is."""
    out[...] = ufunc(a, b)
    if out.dtype.char in "gG" and _PADDED:
        out.view(np.uint8).reshape(-1, np.dtype("g").itemsize)[:, 10:] = 0


@cache
def reduction(op: ReduceOp, dtype: Dtype) -> Reduction:
    """Raises `TypeError` or `ValueError` if `op` has no meaning for `dtype`."""
    name, half = arrays.dtype_name(dtype), half_format(dtype)
    kind = "f" if half else "?" if arrays.foreign_name(dtype) else dtype.kind
    if kind not in "biufc":
        raise TypeError(f"cannot reduce {name}: it is not a type that ringcomm has arithmetic for")
    if op is ReduceOp.AVG and kind in "biu":
        raise _Meaningless(f"AVG of {name} would be rounded: convert to a float type first")
    if op in _BITWISE and kind in "fc":
        raise _Meaningless(f"{op.name} needs integers or booleans, not {name}")
    return Reduction(op, np.dtype(np.uint16 if half else dtype.type), half)


class _Meaningless(TypeError, ValueError):
    """The wrong dtype for the op, or the wrong op for the dtype: callers may expect either."""


def identity(op: ReduceOp, dtype: Dtype) -> Array:
    """The value that `op` leaves every other unchanged by, as a 0-d array of `dtype`."""
    if half := half_format(dtype):
        bits = half.narrow(identity(op, np.dtype(np.float32)).reshape(1))
        return bits.view(dtype.newbyteorder("=")).astype(dtype).reshape(())
    if op is ReduceOp.BAND:
        return np.asarray(~np.zeros((), dtype), dtype)
    if op not in (ReduceOp.MIN, ReduceOp.MAX):
        return np.asarray(op is ReduceOp.PRODUCT, dtype)
    low: object
    high: object
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind == "c":
        low, high = complex(-np.inf, -np.inf), complex(np.inf, np.inf)
    else:
        low, high = (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
    return np.asarray(high if op is ReduceOp.MIN else low, dtype)
