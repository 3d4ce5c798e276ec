"""One of a window's arrays: how it is cut over the ranks, and this rank's memory for it."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ringcomm import reductions
from ringcomm.engine import Call, Exposed, Exposure
from ringcomm.operations.precision import convert, numbers
from ringcomm.reductions import ReduceOp
from ringcomm.support import arrays, limits
from ringcomm.support.arrays import Array
from ringcomm.support.half import FLOAT16

_ADDED_AT_ONCE = limits.MIB


class Sharded:
    """Rows here are flat, contiguous and of `reduction.dtype`, whatever the user's arrays are."""

    counts: list[int]
    length: int
    slices: list[slice]

    def __init__(self, name: str, index: int, shard: Any, eager: bool) -> None:
        view = arrays.view(shard)
        if view.ndim != 1:
            raise ValueError(f"the shard {name!r} must be 1-D, but has shape {view.shape}")
        self.name, self.index, self.model = name, index, shard
        self.dtype = view.dtype.newbyteorder("=")
        self.reduction = reductions.reduction(ReduceOp.SUM, self.dtype)
        self._adding = self.reduction._replace(wide=bool(self.reduction.half))
        self._kernel = self._adding.kernel(portable=False)
        self.total = np.zeros(len(view), self.reduction.dtype)
        self.accumulated = self.present(self.total)
        self._running = np.zeros(len(view), "f4") if eager and self._adding.wide else self.total
        """What eager contributions are added to."""
        self.contributions = 0
        self._added = Counter[int]()
        """For each part of the deferred sum, by its start, the contributions that are in it."""

    def cut(self, counts: Sequence[int]) -> None:
        self.counts, self.length = list(counts), sum(counts)
        self.slices = [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]

    def check(self, what: str, x: Any, length: int, *, writable: bool = False) -> Array:
        view = arrays.view(x, writable=writable)
        given, own = map(arrays.dtype_name, (view.dtype.newbyteorder("="), self.dtype))
        if given != own:
            raise TypeError(f"{what} must be {own} for {self.name!r}, not {given}")
        if view.shape != (length,):
            raise ValueError(
                f"{what} must have length {length} for {self.name!r}, not shape {view.shape}"
            )
        return view

    def row(self, what: str, x: Any, length: int) -> Array:
        return numbers(self.check(what, x, length), self.reduction.dtype)

    def present(self, row: Array) -> Any:
        """`row` as the kind of array that the shard is."""
        return arrays.like(self.model, row.view(self.dtype))

    def publish(self, shard: Array) -> Exposed:
        self.shard, self.contributions, self._added = shard, 0, Counter()
        arrays.view(self.accumulated, writable=True)  # which gives a tensor a new version
        self.total[:] = 0
        if self._running is not self.total:
            self._running[:] = 0
        return Exposed(arrays.raw(shard), self._running, self._adding)

    async def add_own(self, call: Call, exposure: Exposure, row: Array) -> None:
        await _by_parts(call, row, partial(exposure.accumulate_locally, self.index))

    async def defer(self, call: Call, row: Array) -> None:
        first, half = self._first, self.reduction.half
        self.contributions += 1

        def add(start: int, part: Array) -> None:
            cut, before = slice(start, start + len(part)), self._added[start]
            self._added[start] += 1
            if not before:
                first[cut] = part
                return
            into = self._sum[cut]
            if half and before == 1:
                half.widen(first[cut], into)
            with np.errstate(all="ignore"):
                self._kernel(into, part, into)

        await _by_parts(call, row, add)

    def needs_float32(self, may_round: bool) -> bool:
        """Whether this rank's deferred sum cannot travel as the 16-bit floats that it is of."""
        if not (self.reduction.half and self.contributions > 1 and self._added):
            return False
        if may_round and self.reduction.half is FLOAT16:
            return not max(self._sum.max(), -self._sum.min()) <= float(np.finfo(np.float16).max)
        return not may_round

    async def deferred(self, call: Call, wide: bool) -> Array:
        """The sum of this rank's contributions in this epoch; if `wide`, as float32."""
        if not self.contributions:
            self._first[:] = 0
        if (half := self.reduction.half) and wide and self.contributions <= 1:
            await convert(call, half.widen, self._first, self._sum)
        elif half and not wide and self.contributions > 1:
            await convert(call, half.narrow, self._sum, self._first)
        return self._sum if wide else self._first.view(self.dtype)

    async def round(self, call: Call, total: Array | None = None) -> None:
        """Store a float32 `total` of 16-bit floats, by default that of the eager contributions."""
        if half := self.reduction.half:
            await convert(call, half.narrow, self._running if total is None else total, self.total)

    @cached_property
    def _first(self) -> Array:
        """The first deferred contribution."""
        return np.empty(self.length, self.reduction.dtype)

    @cached_property
    def _sum(self) -> Array:
        """The sum of several. Only 16-bit floats need room of their own for it."""
        return np.empty(self.length, np.float32) if self.reduction.half else self._first


async def _by_parts(call: Call, row: Array, add: Callable[[int, Array], None]) -> None:
    """Add `row` a part at a time, so that the engine can answer other ranks in between."""
    step = _ADDED_AT_ONCE // row.itemsize
    starts = iter(range(0, len(row), step))
    try:
        for start in starts:
            add(start, row[start : start + step])
            await call.pause()
    finally:  # a call that is given up still adds all of its array
        for start in starts:
            add(start, row[start : start + step])
