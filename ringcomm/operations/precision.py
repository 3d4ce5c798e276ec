"""Arrays as the flat numbers that a reduction works on, and in which precision."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ringcomm import reductions
from ringcomm.algorithms.registry import Order
from ringcomm.engine import Call
from ringcomm.operations.conversion import copied
from ringcomm.reductions import ReduceOp, Reduction
from ringcomm.support.arrays import Array, Dtype
from ringcomm.support.half import BFLOAT16, FLOAT16

_FLOAT32 = np.dtype(np.float32)
_CONVERTED = 1 << 18
"""The elements that are converted before other tasks may run."""


def numbers(array: Array, dtype: Dtype) -> Array:
    """The elements as a row of `dtype`, a `Reduction`'s. A view, where `is_direct`."""
    row = array.ravel()
    if row.dtype is dtype:
        return row
    return row.astype(row.dtype.newbyteorder("="), copy=False).view(dtype)


def is_direct(array: Array) -> bool:
    return array.flags.c_contiguous and array.dtype.isnative


async def load(call: Call, array: Array, dtype: Dtype) -> Array:
    """As `numbers`, for an array that may be large and need converting."""
    if not is_direct(array):
        array = await copied(call, array, array.dtype.newbyteorder("="))
    return numbers(array, dtype)


async def store(call: Call, target: Array, row: Array) -> None:
    """The inverse of `load`."""
    await call.copy(target, row.view(target.dtype.newbyteorder("=")).reshape(target.shape))


async def convert(
    call: Call, step: Callable[[Array, Array], Array], row: Array, out: Array
) -> Array:
    """`Precision.encode` or `decode` a `row` that may be large."""
    for start in range(0, len(row), _CONVERTED):
        step(row[start : start + _CONVERTED], out[start : start + _CONVERTED])
        await call.pause()
    return out


class Precision(NamedTuple):
    """A reduction as the caller sees it, and as the ranks carry it out."""

    given: Reduction
    carried: Reduction

    @classmethod
    def of(cls, op: ReduceOp, dtype: Dtype, widen: bool, compress: bool) -> "Precision":
        """With `widen`, 16-bit floats that would be rounded on their way travel as float32."""
        given = reductions.reduction(op, dtype)
        if compress and given.dtype == _FLOAT32:
            return cls(given, Reduction(op, np.dtype(np.uint16), BFLOAT16))
        if given.folds and widen:
            return cls(given, reductions.reduction(op, _FLOAT32))
        return cls(given, given)

    @property
    def converts(self) -> bool:
        return self.given is not self.carried

    def order(self, deterministic: bool, algorithm: str | None) -> Order:
        """A host's own product may be far out of float16's range, so that is never rounded."""
        is_narrow = self.carried.half is FLOAT16 and self.carried.op is ReduceOp.PRODUCT
        return Order.LEFT_FOLD if deterministic or (is_narrow and not algorithm) else Order.ANY

    def encode(self, row: Array, out: Array | None = None) -> Array:
        return _convert(row, self.given, self.carried, out) if self.converts else row

    def decode(self, row: Array, out: Array | None = None) -> Array:
        return _convert(row, self.carried, self.given, out) if self.converts else row


def _convert(row: Array, old: Reduction, new: Reduction, out: Array | None = None) -> Array:
    if old.half:
        return old.half.widen(row, out)
    assert new.half
    return new.half.narrow(row, out)
