"""Reductions in terms that NCCL has, with the results that they have on the CPU.

NCCL has no int16 and no complex numbers, and its float MIN and MAX skip NaN. So floats are compared
as integers that sort the same way, with every NaN made the integer that wins.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ringcomm.reductions import ReduceOp

_EXTREMES = (ReduceOp.MIN, ReduceOp.MAX)
_ARITHMETIC = (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PRODUCT, *_EXTREMES)
_REAL = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


def can_reduce(op: object, dtype: torch.dtype) -> bool:
    if dtype in (torch.complex64, torch.complex128):
        return op in (ReduceOp.SUM, ReduceOp.AVG)
    return op in _ARITHMETIC and dtype in _REAL


class Arithmetic(NamedTuple):
    op: ReduceOp
    dtype: torch.dtype
    ranks: int
    compress: bool = False

    def options(self, kind: Any) -> Any:
        """Fresh options of that `kind`, with the library's operator for the encoded numbers."""
        name = "SUM" if self.op is ReduceOp.AVG else self.op.name
        if self.dtype is torch.bool:
            name = {"SUM": "MAX", "PRODUCT": "MIN"}.get(name, name)
        options = kind()
        options.reduceOp = getattr(dist.ReduceOp, name)
        return options

    def encode(self, row: Tensor) -> Tensor:
        """Over the same memory, where the library can reduce the numbers as they are."""
        if self.dtype is torch.bool:
            return row.view(torch.uint8)
        if self.dtype is torch.int16:
            return row.int()
        if self.dtype.is_complex:
            return row.view(self.dtype.to_real())
        if self.compress and self.dtype is torch.float32:
            row = row.bfloat16()
        if self.dtype.is_floating_point and self.op in _EXTREMES:
            wide = row if self.dtype is torch.float64 else row.float()
            keys = _flip(wide.view(torch.int64 if self.dtype is torch.float64 else torch.int32))
            limits = torch.iinfo(keys.dtype)
            return keys.masked_fill_(row.isnan(), getattr(limits, self.op.value))
        # A sum of float16 may overflow where its average does not.
        return row.float() if self.dtype is torch.float16 and self.op is ReduceOp.AVG else row

    def decode(self, row: Tensor) -> Tensor:
        if self.op is ReduceOp.AVG:
            row.div_(self.ranks)
        if self.dtype is torch.bool or self.dtype.is_complex:
            return row.view(self.dtype)
        if self.dtype.is_floating_point and self.op in _EXTREMES:
            row = _flip(row).view(torch.float64 if self.dtype is torch.float64 else torch.float32)
        return row.to(self.dtype)


def _flip(bits: Tensor) -> Tensor:
    """A negative float's bits sort backwards: turn them round. This is its own inverse."""
    limits = torch.iinfo(bits.dtype)
    return bits ^ ((bits >> (limits.bits - 1)) & limits.max)
