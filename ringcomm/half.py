"""Fast arithmetic on 16-bit floats, held as flat, contiguous arrays of uint16.

numpy converts float16 one element at a time and has no bfloat16, but its integer and float32
loops are vectorised. So these functions shift the bits into float32's fields, compute there, and
round by integer addition, one block at a time so that the many passes stay in the cache.
"""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint16]
Floats = NDArray[np.float32]
Words = NDArray[np.uint32]
Kernel = Callable[[Bits, Bits, Bits], object]

_BLOCK = 32768 - 64
"""Elements in a block. torch starts its thread pool for 32,768 or more."""
_TORCH_PAYS = 512
_TRICKS_PAY = 2048
"""Under this many elements, numpy's own float16 loop beats a dozen vectorised calls."""
_SUBNORMAL = 5e-324


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.rows = tuple(np.empty((2, _BLOCK), np.uint32))

    def words(self, count: int) -> tuple[Words, Words]:
        return self.rows[0][:count], self.rows[1][:count]

    def bits(self, count: int) -> tuple[Bits, Bits]:
        return self.rows[0].view(np.uint16)[:count], self.rows[1].view(np.uint16)[:count]


_scratch = _Scratch()


def _blocks(*arrays: NDArray[Any]) -> Iterator[list[NDArray[Any]]]:
    count = len(arrays[0])
    for array in arrays:
        if len(array) != count:
            raise ValueError(f"arrays of {count} and {len(array)} elements do not match")
    for start in range(0, count, _BLOCK):
        yield [array[start : start + _BLOCK] for array in arrays]


def _round(words: Words, dropped: int, out: Words) -> None:
    """Shift right, to nearest even: add half a unit, less one if the lowest kept bit is 0."""
    np.right_shift(words, dropped, out)
    out &= 1
    out += words
    out += (1 << dropped - 1) - 1
    out >>= dropped


def _largest(bits: Bits) -> int:
    """The greatest magnitude: positive numbers win as int16, and negative ones as uint16."""
    return max(int(bits.view(np.int16).max()), int(bits.max()) & 0x7FFF)


class Half(ABC):
    """A 16-bit float format. Every method is thread-safe and raises no floating-point warning."""

    name: str
    _infinity: int
    _nan: int

    def widen(self, bits: Bits, out: Floats | None = None) -> Floats:
        """Convert to float32, which is exact."""
        out = np.empty(len(bits), np.float32) if out is None else out
        with np.errstate(all="ignore"):
            for block in _blocks(bits, out):
                self._widen(*block)
        return out

    def narrow(self, floats: Floats, out: Bits | None = None) -> Bits:
        """Round float32 to nearest even. Every NaN becomes the same NaN."""
        out = np.empty(len(floats), np.uint16) if out is None else out
        with np.errstate(all="ignore"):
            for block in _blocks(floats, out):
                self._narrow(*block)
        return out

    def kernel(self, ufunc: np.ufunc, portable: bool) -> Kernel:
        """Return `kernel(a, b, out)`: `ufunc` in float32, rounded once. `out` may be `a` or `b`.

        A portable kernel gives the same bits in every process, for NaN and signed zeros too.
        Any other uses torch, if the process has loaded it, and may differ in which NaN it gives.
        """
        if ufunc not in (np.add, np.multiply, np.minimum, np.maximum):
            raise ValueError(f"there is no {self.name} kernel for {ufunc.__name__}")
        selects = ufunc in (np.minimum, np.maximum)
        apply = self._select if selects else self._compute
        may_use_torch = not (portable or selects)

        def kernel(a: Bits, b: Bits, out: Bits) -> None:
            torch = sys.modules.get("torch") if may_use_torch and len(a) >= _TORCH_PAYS else None
            if hasattr(torch, "compile"):  # Defined late, so no thread is halfway through import.
                for block in _blocks(a, b, out):
                    self._compute_in_torch(torch, ufunc, *block)
                return
            with np.errstate(all="ignore"):
                for block in _blocks(a, b, out):
                    apply(ufunc, *block)

        return kernel

    @abstractmethod
    def _widen(self, bits: Bits, out: Floats) -> None: ...

    @abstractmethod
    def _narrow(self, floats: Floats, out: Bits) -> None:
        """May be given the first scratch row as `floats`."""

    def _compute(self, ufunc: np.ufunc, a: Bits, b: Bits, out: Bits) -> None:
        x, y = (words.view(np.float32) for words in _scratch.words(len(a)))
        self._widen(a, x)
        self._widen(b, y)
        self._narrow(ufunc(x, y, x), out)

    def _select(self, ufunc: np.ufunc, a: Bits, b: Bits, out: Bits) -> None:
        """Floats order as their bits do in int16, but backwards where both are negative."""
        x, flip = _scratch.bits(len(a))
        np.maximum(np.bitwise_and(a, 0x7FFF, x), np.bitwise_and(b, 0x7FFF, flip), out=x)
        nans = x > self._infinity if x.max() > self._infinity else None
        signed = np.bitwise_and(a, b, flip).view(np.int16)
        signed >>= 15
        np.bitwise_xor(a, flip, x)
        signed = np.bitwise_xor(b, flip, out).view(np.int16)
        ufunc(x.view(np.int16), signed, out=signed)
        out ^= flip
        if nans is not None:
            out[nans] = self._nan

    def _compute_in_torch(self, torch: Any, ufunc: np.ufunc, a: Bits, b: Bits, out: Bits) -> None:
        """torch takes only writable, aligned memory, so anything else goes through scratch."""
        if not (a.flags.behaved and b.flags.behaved and out.flags.behaved):
            x, y = _scratch.bits(len(a))
            x[:], y[:] = a, b
            self._compute_in_torch(torch, ufunc, x, y, x)
            out[:] = x
            return
        dtype = getattr(torch, self.name)
        left, right, result = (torch.frombuffer(array, dtype=dtype) for array in (a, b, out))
        getattr(torch, ufunc.__name__)(left, right, out=result)


class _BFloat16(Half):
    """The upper half of a float32."""

    name, _infinity, _nan = "bfloat16", 0x7F80, 0x7FC0

    def _widen(self, bits: Bits, out: Floats) -> None:
        words = out.view(np.uint32)
        words[:] = bits
        words <<= 16

    def _narrow(self, floats: Floats, out: Bits) -> None:
        rounded = _scratch.rows[1][: len(out)]
        _round(floats.view(np.uint32), 16, rounded)
        out[:] = rounded
        if (top := floats.max()) != top:
            out[np.isnan(floats)] = self._nan


class _Float16(Half):
    """IEEE binary16. Its fields, shifted into float32's, spell its value times 2**-112.

    That holds for finite numbers only, so numpy converts a block that has any other. It also
    makes subnormals of subnormals, so numpy converts for a thread that flushes those to zero.
    """

    name, _infinity, _nan = "float16", 0x7C00, 0x7E00
    _least_normal = np.full(_BLOCK, 113 << 23, np.uint32)  # A scalar would not be vectorised.

    @staticmethod
    def _can_scale(bits: Bits, limit: int) -> bool:
        return len(bits) >= _TRICKS_PAY and _SUBNORMAL * 2 > 0 and _largest(bits) < limit

    @staticmethod
    def _scale(bits: Bits, words: Words) -> Floats:
        words.view(np.int32)[:] = bits.view(np.int16)
        words <<= 13
        words &= 0x8FFFFFFF
        return words.view(np.float32)

    def _widen(self, bits: Bits, out: Floats) -> None:
        if self._can_scale(bits, self._infinity):
            np.multiply(self._scale(bits, out.view(np.uint32)), 2.0**112, out)
        else:
            out[:] = bits.view(np.float16)

    def _narrow(self, floats: Floats, out: Bits) -> None:
        """Add a power of two whose last place is the result's, and the processor does the rounding.

        The sum's low bits are then the significand, and the power tells the exponent.
        """
        if len(out) < _TRICKS_PAY or not -65520 < floats.min() <= floats.max() < 65520:
            out.view(np.float16)[:] = floats
            self._settle_nans(out)
            return
        words, power = _scratch.words(len(out))
        out[:] = np.right_shift(floats.view(np.uint32), 16, power)
        out &= 0x8000
        np.bitwise_and(floats.view(np.uint32), 0x7FFFFFFF, words)
        np.bitwise_and(words, 0x7F800000, power)
        np.maximum(power, self._least_normal[: len(out)], out=power)
        power += (13 << 23) + (-126 << 10 & 0xFFFF)  # The low bits undo the exponent's bias.
        total = words.view(np.float32)
        total += power.view(np.float32)
        power >>= 13
        words += power
        magnitude = power.view(np.uint16)[: len(out)]
        magnitude[:] = words
        out |= magnitude

    def _compute(self, ufunc: np.ufunc, a: Bits, b: Bits, out: Bits) -> None:
        if ufunc is np.add and self._can_scale(a, 0x7800) and self._can_scale(b, 0x7800):
            self._add_scaled(a, b, out)
        elif len(a) >= _TRICKS_PAY:
            super()._compute(ufunc, a, b, out)
        else:
            ufunc(a.view(np.float16), b.view(np.float16), out.view(np.float16))
            self._settle_nans(out)

    def _add_scaled(self, a: Bits, b: Bits, out: Bits) -> None:
        """A sum needs no rescaling, and below 2**15 (0x7800) it cannot overflow."""
        x, y = _scratch.words(len(a))
        total = self._scale(a, x)
        total += self._scale(b, y)
        _round(x, 13, y)
        x >>= 16
        x &= 0x8000
        x |= y
        out[:] = x

    def _settle_nans(self, bits: Bits) -> None:
        """Processors differ in which NaN they make and pass on."""
        bits[bits & 0x7FFF > self._infinity] = self._nan


FLOAT16: Half = _Float16()
BFLOAT16: Half = _BFloat16()
