"""Reduction operators, and the kernels that apply them to each dtype."""

import inspect
import operator
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache, lru_cache, partial
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from ringcomm.support import arrays, partial_sums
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
OpName = Literal[
    "sum", "product", "prod", "min", "max", "avg", "band", "bor", "bxor",
    "SUM", "PRODUCT", "PROD", "MIN", "MAX", "AVG", "BAND", "BOR", "BXOR",
]  # fmt: skip
Op = ReduceOp | OpName | Function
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

_NAMED = {op.value: op for op in ReduceOp} | {"prod": ReduceOp.PRODUCT}
_OF_UFUNC = {ufunc: op for op, ufunc in _UFUNCS.items() if op is not ReduceOp.AVG}
_LIBRARIES = frozenset(
    {"builtins", "math", "statistics", "numpy", "scipy", "pandas", "torch", "jax", "cupy"}
)
_MEANINGS = _NAMED | {
    "fsum": ReduceOp.SUM,
    "amin": ReduceOp.MIN,
    "amax": ReduceOp.MAX,
    **dict.fromkeys(["mean", "fmean", "average"], ReduceOp.AVG),
}
"""What the libraries' functions of these names do to a whole collection."""
_NOT_VALUES = frozenset({"axis", "dim", "ord", "p", "q", "mu", "xbar", "weights", "return_index"})
"""What the libraries' other functions of one collection call their second parameter."""
_OF_ONE = frozenset({
    "all", "any", "argmax", "argmin", "cumprod", "cumsum", "logsumexp", "median", "mode", "nanmean",
    "nanmedian", "nansum", "set", "std", "var",
})  # fmt: skip
"""The names of such functions that are compiled, as torch's are, and so tell no parameters."""
_ON_OBJECTS: dict[ReduceOp, Function] = {
    ReduceOp.PRODUCT: operator.mul,
    ReduceOp.BAND: operator.and_,
    ReduceOp.BOR: operator.or_,
    ReduceOp.BXOR: operator.xor,
}


def resolve(op: Op | str) -> ReduceOp | Function:
    """The built-in operator that `op` means, or else the user's function of two values."""
    if isinstance(op, ReduceOp):
        return op
    if isinstance(op, str):
        if (named := _NAMED.get(op) or _NAMED.get(op.lower())) is None:
            raise ValueError(f"unknown op {op!r}: use {', '.join(map(str, ReduceOp))}")
        return named
    if not callable(op):
        raise TypeError(f"op must be a ReduceOp, its name or a function, not {type(op).__name__}")
    if isinstance(owner := getattr(op, "__self__", None), np.ufunc) and op.__name__ == "reduce":
        op = owner
    if isinstance(op, np.ufunc):
        if (op.nin, op.nout) != (2, 1):
            raise TypeError(f"op={op.__name__} is not a function of two values to one")
        return _OF_UFUNC.get(op, op)
    module = getattr(getattr(op, "__objclass__", op), "__module__", None)
    return _meaning(op) if str(module).partition(".")[0] in _LIBRARIES else op


@lru_cache(256)
def _meaning(function: Function) -> ReduceOp | Function:
    """`sum` and its like take one collection, so as `f(a, b)` they would give nonsense."""
    name = getattr(function, "__name__", "")
    if name in _MEANINGS:
        return _MEANINGS[name]
    if name in _OF_ONE or not _takes_two_values(function):
        raise TypeError(
            f"op={name} works on one collection, not on two values: pass a function f(a, b) such as"
            " np.logical_or or np.fmin, or gather the values first"
        )
    return function


def _takes_two_values(function: Function) -> bool:
    try:
        signature = inspect.signature(function)
    except ValueError:  # compiled code may not say
        return True
    try:
        return _NOT_VALUES.isdisjoint(signature.bind(None, None).arguments)
    except TypeError:
        return False


def for_objects(op: Op | str) -> Function:
    """`op` as a function of two objects. Python's `min` and `max` compare whole objects."""
    resolved = resolve(op)
    if resolved is ReduceOp.SUM or op is operator.add:
        return partial(_count, op if isinstance(op, np.ufunc) else operator.add)
    if not isinstance(resolved, ReduceOp):
        return resolved
    if op is min or op is max or isinstance(op, np.ufunc):
        return cast(Function, op)
    if resolved is ReduceOp.AVG:
        raise ValueError("objects cannot be averaged two at a time: sum them, and then divide")
    if resolved in _ON_OBJECTS:
        return _ON_OBJECTS[resolved]
    return partial(_select, resolved)


def _count(add: Function, a: Any, b: Any) -> Any:
    """numpy's sum of two bools is their logical or."""
    are_bools = isinstance(a, bool | np.bool_) and isinstance(b, bool | np.bool_)
    return add(int(a) if are_bools else a, b)


def _select(op: ReduceOp, a: Any, b: Any) -> Any:
    """Arrays go element by element, and other objects whole."""
    if arrays.is_tensor(a):
        return a.minimum(b) if op is ReduceOp.MIN else a.maximum(b)
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return _UFUNCS[op](a, b)
    return min(a, b) if op is ReduceOp.MIN else max(a, b)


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
    wide: bool = False
    """For a sum of 16-bit floats: the kernel's first operand and its result are float32."""

    @property
    def folds(self) -> bool:
        """Whether each step would round to 16 bits, so that all operands should meet in `fold`."""
        return bool(self.half) and self.op not in (ReduceOp.MIN, ReduceOp.MAX)

    def kernel(self, *, portable: bool, lone: bool = True) -> Kernel:
        """A `portable` kernel gives the same bits in every process, NaN payloads included.

        `lone` says that it may be given arrays of a single element.
        """
        ufunc = _UFUNCS[self.op]
        if self.half:
            return self.half.add_wide if self.wide else self.half.kernel(ufunc, portable)
        if portable and self.dtype.char in ("fdgFDG" if lone else "gFDG"):
            return partial(_out_of_place, ufunc)
        if self.op in (ReduceOp.MIN, ReduceOp.MAX):
            return lambda a, b, out: ufunc(a, b, out=out)  # these two refuse a positional `out`
        return ufunc

    def fold(
        self, operands: Sequence[Array], out: Array, divisor: float = 0, *, portable: bool = True
    ) -> None:
        """For 16-bit floats: the left fold in float32, divided by any `divisor`, rounded once.

        The arrays are contiguous rows of equal length, and `out` may be any one of the operands.
        """
        assert self.half
        self.half.fold(_UFUNCS[self.op], operands, out, divisor, portable)

    def by_host(self, ranks: int) -> "tuple[Reduction, Reduction]":
        """Its step within hosts of up to that many `ranks`, and its step between them."""
        if self.half is not FLOAT16 or self.op is not ReduceOp.SUM or ranks == 1:
            return self, self
        within, between = partial_sums.formats(ranks)
        return self._replace(half=within), self._replace(half=between)

    def divide(self, values: Array, count: float) -> None:
        if self.half:
            self.half.fold(np.add, [values], values, count)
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
