"""Fast arithmetic on 16-bit floats, held as flat, contiguous arrays of uint16.

numpy converts float16 one element at a time and has no bfloat16, but its integer and float32
loops are vectorised. So these functions shift the bits into float32's fields, compute there, and
round by integer addition, one block at a time so that the many passes stay in the cache.
"""

import math
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint16]
Floats = NDArray[np.float32]
Words = NDArray[np.uint32]
HalfKernel = Callable[[Bits, Bits, Bits], object]

_BLOCK = 32768
_TORCH_BLOCK = _BLOCK - 64
"""Under torch's grain size, at which it would start its thread pool."""
_TORCH_MIN = 256
_VECTOR_MIN = 4096
"""Under this many elements, numpy's own float16 loop beats a dozen vectorised calls."""
_SUBNORMAL = 5e-324
_HUGE = 0x477FF000
"""65520 in float32: the least number that float16 rounds to infinity."""
_MOST, _OTHER = (slice(-1), -1) if sys.byteorder == "little" else (slice(1, None), 0)

# An operand that is already an array halves the cost of calling a ufunc.
_u16 = cache(partial(np.array, dtype=np.uint16))
_u32 = cache(partial(np.array, dtype=np.uint32))


class _Scratch(threading.local):
    """Two rows of a block each, as any of three types, and one for a running min or max."""

    def __init__(self) -> None:
        memory = np.empty(2 * _BLOCK + 16, np.uint32)
        start = -memory.ctypes.data % 64 // 4  # vector loops are quickest on whole cache lines
        rows = memory[start : start + 2 * _BLOCK].reshape(2, _BLOCK)
        self.words, self.floats, self.bits = (
            lru_cache(8)(partial(self._cut, rows.view(dtype)))
            for dtype in (np.uint32, np.float32, np.uint16)
        )
        self.chosen = np.empty(_BLOCK, np.uint16)

    @staticmethod
    def _cut(rows: NDArray[Any], count: int) -> tuple[NDArray[Any], ...]:
        return tuple(rows[:, :count])


_scratch = _Scratch()


def _blockwise(apply: Callable[..., None], *arrays: NDArray[Any], block: int = _BLOCK) -> None:
    count = len(arrays[0])
    for array in arrays:
        if len(array) != count:
            raise ValueError(f"arrays of {count} and {len(array)} elements do not match")
    if 0 < count <= block:
        apply(*arrays)
        return
    for start in range(0, count, block):
        apply(*[array[start : start + block] for array in arrays])


_blockwise_quietly = np.errstate(all="ignore")(_blockwise)


def _to_upper(bits: Bits, out: NDArray[Any]) -> None:
    """`out = bits << 16` in one pass: a cast into words that start two bytes off."""
    halves = out.view(np.uint16)
    halves[1:-1].view(np.uint32)[:] = bits[_MOST]
    halves[_OTHER], halves[~_OTHER] = bits[_OTHER], 0


def _from_upper(words: Words, out: Bits) -> None:
    """`out = words >> 16`, likewise."""
    halves = words.view(np.uint16)
    out[_MOST], out[_OTHER] = halves[1:-1].view(np.uint32), halves[_OTHER]


def _round(words: Words, spare: Words, out: Bits) -> None:
    """Keep the upper halves, to nearest even: add half a unit, less one if they are even."""
    np.right_shift(words, _u32(16), spare)
    spare &= _u32(1)
    spare += words
    spare += _u32(0x7FFF)
    _from_upper(spare, out)


def _max(array: NDArray[Any]) -> Any:
    """The maximum, or NaN if there is one. It is quicker than `array.max()`."""
    return array.item(array.argmax())


def largest(bits: Bits) -> Any:
    """The greatest magnitude: positive numbers win as int16, and negative ones as uint16."""
    return max(_max(bits.view(np.int16)), _max(bits) & 0x7FFF)


def _loaded_torch() -> Any:
    """`compile` is defined late, so no thread is halfway through importing a torch that has it."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "compile") else None


class Half(ABC):
    """A 16-bit float format. Every method is thread-safe and raises no floating-point warning."""

    name: str
    _infinity: int
    _nan: int

    def widen(self, bits: Bits, out: Floats | None = None) -> Floats:
        """Convert to float32, which is exact."""
        out = np.empty(len(bits), np.float32) if out is None else out
        _blockwise_quietly(self._widen, bits, out)
        return out

    def narrow(self, floats: Floats, out: Bits | None = None) -> Bits:
        """Round float32 to nearest even. Every NaN becomes the same NaN."""
        out = np.empty(len(floats), np.uint16) if out is None else out
        _blockwise_quietly(self._narrow, floats, out)
        return out

    def add_wide(self, total: Floats, bits: Bits, out: Floats) -> None:
        """`out = total + bits`, in float32. `out` may be `total`."""
        _blockwise_quietly(self._add_wide, total, bits, out)

    def _add_wide(self, total: Floats, bits: Bits, out: Floats) -> None:
        self._widen(bits, term := _scratch.floats(len(bits))[0])
        np.add(total, term, out)

    def kernel(self, ufunc: np.ufunc, portable: bool) -> HalfKernel:
        """Return `kernel(a, b, out)`, which is `fold` of two operands."""
        if ufunc not in (np.add, np.multiply, np.minimum, np.maximum):
            raise ValueError(f"there is no {self.name} kernel for {ufunc.__name__}")
        return lambda a, b, out: self.fold(ufunc, (a, b), out, 0, portable)

    def fold(
        self,
        ufunc: np.ufunc,
        operands: Sequence[Bits],
        out: Bits,
        divisor: float = 0,
        portable: bool = True,
    ) -> None:
        """The left fold of `operands` in float32, divided by any `divisor`, and rounded once.

        `out` may be any one of the operands. torch does the work if the process has loaded it, and
        gives the same numbers. A `portable` fold also gives the same NaN in every process.
        """
        if ufunc is np.minimum or ufunc is np.maximum:
            _blockwise(partial(self._select_among, ufunc), out, *operands)
        elif len(out) >= _TORCH_MIN and (torch := _loaded_torch()) and out.flags.aligned:
            in_torch = partial(self._fold_in_torch, torch, ufunc, divisor, portable)
            _blockwise(in_torch, out, *operands, block=_TORCH_BLOCK)
        elif len(operands) == 2 and not divisor:
            _blockwise_quietly(partial(self._compute, ufunc), *operands, out)
        else:
            _blockwise_quietly(partial(self._fold, ufunc, divisor), out, *operands)

    def _fold(self, ufunc: np.ufunc, divisor: float, out: Bits, *operands: Bits) -> None:
        total = self._accumulate(ufunc, operands)
        if divisor:
            total /= np.float32(divisor)
        self._narrow(total, out)

    def _accumulate(self, ufunc: np.ufunc, operands: Sequence[Bits]) -> Floats:
        """Into the first scratch row."""
        total, term = _scratch.floats(len(operands[0]))
        self._widen(operands[0], total)
        for operand in operands[1:]:
            self._widen(operand, term)
            ufunc(total, term, total)
        return total

    def _select_among(self, ufunc: np.ufunc, out: Bits, *operands: Bits) -> None:
        chosen = operands[0]
        for operand in operands[1:-1]:
            self._select(ufunc, chosen, operand, spare := _scratch.chosen[: len(out)])
            chosen = spare
        self._select(ufunc, chosen, operands[-1], out)

    def _fold_in_torch(
        self,
        torch: Any,
        ufunc: np.ufunc,
        divisor: float,
        portable: bool,
        out: Bits,
        *operands: Bits,
    ) -> None:
        dtype, apply = getattr(torch, self.name), getattr(torch, ufunc.__name__)
        result, first, *others = [
            # torch takes only writable, aligned memory.
            torch.frombuffer(x if x.flags.behaved else x.copy(), dtype=dtype)
            for x in (out, *operands)
        ]
        if len(others) == 1 and not divisor:  # torch's own 16-bit loop rounds one step once
            apply(first, others[0], out=result)
        else:
            total, term = map(torch.from_numpy, _scratch.floats(len(out)))
            total.copy_(first)
            for operand in others:
                apply(total, term.copy_(operand), out=total)
            result.copy_(total.div_(divisor) if divisor else total)
        if portable:
            self._canonicalize_nans(out)

    def _canonicalize_nans(self, bits: Bits) -> None:
        """Processors differ in which NaN they make and pass on."""
        if largest(bits) > self._infinity:
            bits[bits & _u16(0x7FFF) > self._infinity] = self._nan

    @abstractmethod
    def _widen(self, bits: Bits, out: Floats) -> None: ...

    @abstractmethod
    def _narrow(self, floats: Floats, out: Bits) -> None:
        """May be given the first scratch row as `floats`."""

    def _compute(self, ufunc: np.ufunc, a: Bits, b: Bits, out: Bits) -> None:
        self._narrow(self._accumulate(ufunc, (a, b)), out)

    def _select(self, ufunc: np.ufunc, a: Bits, b: Bits, out: Bits) -> None:
        """Floats order as their bits do in int16, but backwards where both are negative."""
        x, flip = _scratch.bits(len(a))
        nans = None
        if max(largest(a), largest(b)) > self._infinity:
            nans = np.maximum(a & 0x7FFF, b & 0x7FFF) > self._infinity
        signed = np.bitwise_and(a, b, flip).view(np.int16)
        signed >>= 15
        np.bitwise_xor(a, flip, x)
        signed = np.bitwise_xor(b, flip, out).view(np.int16)
        ufunc(x.view(np.int16), signed, out=signed)
        out ^= flip
        if nans is not None:
            out[nans] = self._nan


class _BFloat16(Half):
    """The upper half of a float32."""

    name, _infinity, _nan = "bfloat16", 0x7F80, 0x7FC0

    def _widen(self, bits: Bits, out: Floats) -> None:
        _to_upper(bits, out)

    def _narrow(self, floats: Floats, out: Bits) -> None:
        _round(floats.view(np.uint32), _scratch.words(len(out))[1], out)
        if math.isnan(_max(floats)):
            out[np.isnan(floats)] = self._nan


class Float16(Half):
    """IEEE binary16. Its fields, shifted into float32's, give its value times 2**-112.

    That holds for finite numbers only, so numpy converts a block that has any other. It also
    makes subnormals of subnormals, so numpy converts for a thread that flushes those to zero.
    """

    name, _infinity, _nan = "float16", 0x7C00, 0x7E00
    _least_normal = np.full(_BLOCK, 113 << 23, np.uint32)  # A scalar would not be vectorised.

    @staticmethod
    def _can_scale(bits: Bits, limit: int) -> bool:
        return len(bits) >= _VECTOR_MIN and _SUBNORMAL * 2 > 0 and largest(bits) < limit

    @staticmethod
    def _scale(bits: Bits, words: Words) -> Floats:
        words.view(np.int32)[:] = bits.view(np.int16)
        words <<= _u32(13)
        words &= _u32(0x8FFFFFFF)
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
        power, words = _scratch.words(len(out))
        given = floats.view(np.uint32)
        if len(out) < _VECTOR_MIN or _max(np.bitwise_and(given, _u32(0x7FFFFFFF), words)) >= _HUGE:
            out.view(np.float16)[:] = floats
            self._canonicalize_nans(out)
            return
        _from_upper(given, out)
        out &= _u16(0x8000)
        np.bitwise_and(words, _u32(0x7F800000), power)
        np.maximum(power, self._least_normal[: len(out)], out=power)
        power += _u32((13 << 23) + (-126 << 10 & 0xFFFF))  # The low bits undo the exponent's bias.
        total = words.view(np.float32)
        total += power.view(np.float32)
        power >>= _u32(13)
        words += power
        magnitude = power.view(np.uint16)[: len(out)]
        magnitude[:] = words
        out |= magnitude

    def _compute(self, ufunc: np.ufunc, a: Bits, b: Bits, out: Bits) -> None:
        if ufunc is np.add and self._can_scale(a, 0x7800) and self._can_scale(b, 0x7800):
            self._add_scaled(a, b, out)
        elif len(a) >= _VECTOR_MIN:
            super()._compute(ufunc, a, b, out)
        else:
            ufunc(a.view(np.float16), b.view(np.float16), out.view(np.float16))
            self._canonicalize_nans(out)

    def _accumulate(self, ufunc: np.ufunc, operands: Sequence[Bits]) -> Floats:
        """A sum is rescaled once, at the end, which changes none of its roundings."""
        if ufunc is not np.add or not all(self._can_scale(x, self._infinity) for x in operands):
            return super()._accumulate(ufunc, operands)
        first, term = _scratch.words(len(operands[0]))
        total = self._scale(operands[0], first)
        for operand in operands[1:]:
            total += self._scale(operand, term)
        total *= np.float32(2.0**112)
        return total

    def _add_scaled(self, a: Bits, b: Bits, out: Bits) -> None:
        """A sum needs no rescaling, and below 2**15 (0x7800) it cannot overflow."""
        x, y = _scratch.words(len(a))
        total = self._scale(a, x)
        total += self._scale(b, y)
        _from_upper(x, out)
        out &= _u16(0x8000)
        x <<= _u32(3)
        magnitude, _ = _scratch.bits(len(a))
        _round(x, y, magnitude)
        out |= magnitude


FLOAT16: Half = Float16()
BFLOAT16: Half = _BFloat16()
