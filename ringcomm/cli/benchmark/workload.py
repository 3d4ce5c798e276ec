"""One rank's arrays for a collective, and the answer that numpy gives for them.

Each rank's values are whole numbers, small enough that sums are exact in any order, so results
are compared for equality. They are random, differ by rank, and repeat with a long prime period:
a misplaced chunk or segment shows, yet the answer for a gigabyte is worked out on one period.
"""

import importlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ringcomm.cli.benchmark.units import PARTITIONED
from ringcomm.support.arrays import Array, Dtype

PERIOD = 65521
ROOT = 0

DTYPES = {
    # name: (bits of the whole numbers that it holds exactly, bits before it overflows)
    "float16": (11, 15),
    "bfloat16": (8, 127),
    "float32": (24, 127),
    "float64": (53, 1023),
    "int8": (7, None),
    "uint8": (8, None),
    "int32": (31, None),
    "int64": (62, None),
}


def find_dtype(name: str) -> Dtype:
    kind = importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name
    dtype: Dtype = np.dtype(kind)
    return dtype


class Workload:
    """The input `x` and the output `out` of a collective on a whole array of about `nbytes`.

    An array with a chunk for each rank has a row for each. `out` is `x` where the call works in
    place. `bits` narrows the values, so that they survive a compressed wire. `empty` allocates.
    """

    def __init__(
        self,
        collective: str,
        nbytes: int,
        dtype: str,
        rank: int,
        ranks: int,
        bits: int = 0,
        empty: Callable[[tuple[int, ...], Dtype], Array] = np.empty,
    ) -> None:
        self.collective, self.rank, self.ranks = collective, rank, ranks
        self.grows = collective in ("all_reduce", "reduce")  # they sum in place
        self.dtype = find_dtype(dtype)
        exact, self._overflow_bits = DTYPES[dtype]
        self._bits = bits or exact
        rows = ranks if collective in PARTITIONED else 1
        self._count = max(1, nbytes // self.dtype.itemsize // rows) if nbytes else 0
        self.nbytes = rows * self._count * self.dtype.itemsize
        self._period = min(PERIOD, max(1, rows * self._count))
        self._own = self._values(rank).astype(self.dtype)
        buffers = [empty(shape, self.dtype) for shape in self._shapes()]
        self.x, self.out = buffers[0], buffers[-1]

    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        chunk, whole = (self._count,), (self.ranks, self._count)
        rooted = whole if self.rank == ROOT else (self.ranks, 0)
        return {
            "all_gather": (chunk, whole),
            "gather": (chunk, rooted),
            "scatter": (rooted, chunk),
            "reduce_scatter": (whole, chunk),
            "all_to_all": (whole, whole),
            "scan": (chunk, chunk),
            "exscan": (chunk, chunk),
        }.get(self.collective, (chunk,))

    @property
    def safe_repeats(self) -> int:
        """How many calls may follow a `reset`: each sum in place can multiply by the ranks."""
        if not self.grows or not self._overflow_bits or self.ranks == 1:
            return sys.maxsize
        return 1 + int((self._overflow_bits - self._bits) / math.log2(self.ranks))

    def reset(self) -> None:
        """Put this rank's values in `x`."""
        for block in _blocks(self.x, self._period):
            block[...] = self._own[: block.shape[-1]]

    def clear(self) -> None:
        """Reset, and wipe the last result, so that a call which does nothing cannot pass."""
        self.out.view(np.uint8).fill(0xFF)
        self.reset()

    def count_wrong(self, result: Any = None) -> int:
        """The wrong elements after one call, in `result` if it made a new array, or in `out`."""
        expected = self._expected()
        if not expected:
            return 0
        rows = np.asarray(self.out if result is None else result)
        if rows.size != len(expected) * self._count:
            return len(expected) * self._count
        return sum(
            int(np.count_nonzero(block != period.astype(self.dtype)[: block.shape[-1]]))
            for row, period in zip(rows.reshape(len(expected), -1), expected, strict=True)
            for block in _blocks(row, self._period)
        )

    def _expected(self) -> list[Array]:
        """One period of each row of this rank's result."""
        name, everyone = self.collective, range(self.ranks)
        if name == "barrier" or (name in ("reduce", "gather") and self.rank != ROOT):
            return []
        if name in ("all_gather", "gather", "all_to_all"):
            sources = [range(rank, rank + 1) for rank in everyone]
        elif name in ("broadcast", "scatter"):
            sources = [range(ROOT, ROOT + 1)]
        else:
            prefixes = {"scan": range(self.rank + 1), "exscan": range(self.rank)}
            sources = [prefixes.get(name, everyone)]
        takes_own_chunk = name in ("scatter", "reduce_scatter", "all_to_all")
        start = self.rank * self._count if takes_own_chunk else 0
        zero = np.zeros(self._period, np.int64)
        return [np.roll(sum(map(self._values, ranks), zero), -start) for ranks in sources]

    def _values(self, rank: int) -> Array:
        """One period of a rank's values. Where ranks outnumber the exact sums, they take turns."""
        largest_sum = (1 << self._bits) - 1
        turns = math.ceil(self.ranks / largest_sum)
        largest = max(1, largest_sum // self.ranks)
        values = np.random.default_rng(rank).integers(0, largest, self._period, endpoint=True)
        return np.where(np.arange(self._period) % turns == rank % turns, values, 0)


def _blocks(array: Array, period: int) -> Iterator[Array]:
    """Views of `array`: its whole periods as rows, then what is left."""
    flat = array.reshape(-1)
    whole = flat.size - flat.size % period
    yield flat[:whole].reshape(-1, period)
    yield flat[whole:]
