"""A host's sum of float16, in 16 bits, though it may be too large for float16.

It is float16 up to 65504. The 1,024 codes that float16 spends on infinity and NaN then go on to the
largest sum that the host's ranks can have, but for two that keep those meanings. Each doubling of
the range takes its share of them, so such a sum has 11 significant bits with 2 ranks on a host, 10
with up to 4, and 9 with up to 16.
"""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from ringcomm.support.half import Bits, Float16, Floats, Half, largest

_FIRST, _INFINITY, _NAN, _SIGN = 0x7C00, 0x7FFE, 0x7FFF, 0x8000
_FIRST_IN_FLOAT32 = 0x47800000
"""65536, for which the `_FIRST` code stands."""


class _PartialSums(Float16):
    _ordinary = _FIRST
    """Operands below this magnitude are added as those of any sum of float16 are."""

    def __init__(self, doublings: int) -> None:
        self._shift = 13 + (doublings - 1).bit_length()
        """The bits of a float32 that a code leaves out."""

    def fold(
        self,
        ufunc: np.ufunc,
        operands: Sequence[Bits],
        out: Bits,
        divisor: float = 0,
        portable: bool = True,
    ) -> None:
        if len(out) and max(map(largest, operands)) >= self._ordinary:
            with np.errstate(all="ignore"):
                self._add(operands, out)
        else:
            super().fold(ufunc, operands, out, divisor, portable)

    def _add(self, operands: Sequence[Bits], out: Bits) -> None:
        raise NotImplementedError


class _Within(_PartialSums):
    """Adds float16, and gives a partial sum."""

    def __init__(self, doublings: int) -> None:
        super().__init__(doublings)
        self._ordinary = _FIRST - (doublings << 10)

    def _add(self, operands: Sequence[Bits], out: Bits) -> None:
        total = self.widen(operands[0])
        for operand in operands[1:]:
            self.add_wide(total, operand, total)
        large = np.flatnonzero(self.narrow(total, out) & _NAN >= _FIRST)
        sums = total[large]
        beyond = np.abs(sums).view(np.int32).astype(np.int64) - _FIRST_IN_FLOAT32
        codes = np.clip(_FIRST + np.rint(beyond / (1 << self._shift)), _FIRST, _INFINITY - 1)
        codes[np.isinf(sums)], codes[np.isnan(sums)] = _INFINITY, _NAN
        out[large] = codes + _SIGN * (sums < 0)


class _Between(_PartialSums):
    """Adds partial sums, and gives float16."""

    @cached_property
    def _values(self) -> Floats:
        """What each code stands for."""
        values = self.widen(np.arange(_SIGN, dtype=np.uint16))
        steps = np.arange(_SIGN - _FIRST, dtype=np.uint32) << self._shift
        values[_FIRST:] = (steps + _FIRST_IN_FLOAT32).view(np.float32)
        values[_INFINITY], values[_NAN] = np.inf, np.nan
        return np.concatenate([values, -values])

    def _add(self, operands: Sequence[Bits], out: Bits) -> None:
        total = self._values[operands[0]]
        for operand in operands[1:]:
            total += self._values[operand]
        self.narrow(total, out)


@cache
def formats(ranks: int) -> tuple[Half, Half]:
    """For the sum within a host of up to that many `ranks`, and for the one between hosts."""
    doublings = (ranks - 1).bit_length()
    return _Within(doublings), _Between(doublings)
