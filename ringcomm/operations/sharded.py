"""One of a window's arrays: how it is cut over the ranks, and this rank's memory for it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ringcomm import reductions
from ringcomm.engine import Call, Exposed, Exposure
from ringcomm.operations.precision import numbers
from ringcomm.reductions import ReduceOp
from ringcomm.support import arrays, limits
from ringcomm.support.arrays import Array

_ADDED_AT_ONCE = limits.MIB


class Sharded:
    """Rows here are flat, contiguous and of `reduction.dtype`, whatever the user's arrays are."""

    counts: list[int]
    length: int
    slices: list[slice]

    def __init__(self, name: str, index: int, shard: Any) -> None:
        view = arrays.view(shard)
        if view.ndim != 1:
            raise ValueError(f"the shard {name!r} must be 1-D, but has shape {view.shape}")
        self.name, self.index, self.model = name, index, shard
        self.dtype = view.dtype.newbyteorder("=")
        self.reduction = reductions.reduction(ReduceOp.SUM, self.dtype)
        self._kernel = self.reduction.kernel(portable=False)
        self.total = np.zeros(len(view), self.reduction.dtype)
        self.contributions = self._filled = 0
        """`_filled` is how much of the deferred sum has had its first contribution."""
        self._deferred: Array | None = None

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
        self.shard, self.contributions, self._filled = shard, 0, 0
        self.total[:] = 0
        return Exposed(arrays.raw(shard), self.total, self.reduction)

    async def add_own(self, call: Call, exposure: Exposure, row: Array) -> None:
        await _by_parts(call, row, partial(exposure.accumulate_locally, self.index))

    async def defer(self, call: Call, row: Array) -> None:
        total, self.contributions = self._buffer(), self.contributions + 1

        def add(start: int, part: Array) -> None:
            into = total[start : start + len(part)]
            if start >= self._filled:
                into[:], self._filled = part, start + len(part)
            else:
                with np.errstate(all="ignore"):
                    self._kernel(into, part, into)

        await _by_parts(call, row, add)

    def deferred(self) -> Array:
        """The sum of this rank's contributions in this epoch."""
        if not self.contributions:
            self._buffer()[:] = 0
        return self._buffer()

    def _buffer(self) -> Array:
        if self._deferred is None:
            self._deferred = np.empty(self.length, self.reduction.dtype)
        return self._deferred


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
