"""One rank's arrays for a collective, and the answer that numpy gives for them.

Each rank's values are whole numbers, small enough that sums are exact in any order, so results
are compared for equality. They are random, differ by rank, and repeat with a long prime period:
a misplaced chunk or segment shows, yet the answer for a gigabyte is worked out on one period.
"""

import importlib
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ringcomm.algorithms.registry import ALGORITHMS
from ringcomm.cli.benchmark.units import PARTITIONED
from ringcomm.errors import ConfigurationError
from ringcomm.support.arrays import Array, Dtype

PERIOD = 65521
ROOT = 0
ROUND_TRIP = "send_recv"
"""Each even rank sends the array to the next rank, which sends it back."""
OPERATIONS = [*ALGORITHMS, ROUND_TRIP]
RETURNS_NEW = ("scan", "exscan")
"""The async API returns their results in a new array."""

DTYPES = {
    "float16": 11,
    "bfloat16": 8,
    "float32": 24,
    "float64": 53,
    "int8": 7,
    "uint8": 8,
    "int32": 31,
    "int64": 62,
}
"""For each, the bits of the whole numbers that it holds exactly."""


def find_dtype(name: str) -> Dtype:
    kind = importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name
    dtype: Dtype = np.dtype(kind)
    return dtype


class Workload:
    """The input `x` and the output `out` of a collective on a whole array of about `nbytes`.

    An array with a chunk for each rank has a row for each. `out` is `x` where the call works in
    place. `bits` narrows the values, so that they survive a compressed wire.
    """

    def __init__(
        self,
        collective: str,
        nbytes: int,
        dtype: str,
        rank: int,
        ranks: int,
        bits: int = 0,
    ) -> None:
        self.collective, self.rank, self.ranks = collective, rank, ranks
        if collective == ROUND_TRIP and ranks % 2:
            raise ConfigurationError(f"{ROUND_TRIP} needs an even number of ranks, not {ranks}")
        self.dtype = find_dtype(dtype)
        self._bits = bits or DTYPES[dtype]
        rows = ranks if collective in PARTITIONED else 1
        self._count = max(1, nbytes // self.dtype.itemsize // rows) if nbytes else 0
        self.nbytes = rows * self._count * self.dtype.itemsize
        self._period = min(PERIOD, max(1, rows * self._count))
        self._own = self._values(rank).astype(self.dtype)
        buffers = [np.empty(shape, self.dtype) for shape in self._shapes()]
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
            ROUND_TRIP: (chunk, chunk),
        }.get(self.collective, (chunk,))

    def reset(self) -> None:
        """Put this rank's values in `x`."""
        for block, values in self._resets:
            block[...] = values

    @cached_property
    def _resets(self) -> list[tuple[Array, Array]]:
        blocks = [block for block in _blocks(self.x, self._period) if block.size]
        return [(block, self._own[: block.shape[-1]]) for block in blocks]

    def clear(self) -> None:
        """Reset, and wipe the last result, so that a call which does nothing cannot pass."""
        self.out.view(np.uint8).fill(0xFF)
        self.reset()

    def count_wrong(self, result: Any = None) -> int:
        """The wrong elements after one call, in `out`, or in `result` if that is a new array."""
        expected = self._expected
        if not expected:
            return 0
        is_new = result is not None and self.collective in RETURNS_NEW
        rows = np.asarray(result if is_new else self.out)
        if rows.size != len(expected) * self._count:
            return len(expected) * self._count
        return sum(
            int(np.count_nonzero(block != period.astype(self.dtype)[: block.shape[-1]]))
            for row, period in zip(rows.reshape(len(expected), -1), expected, strict=True)
            for block in _blocks(row, self._period)
        )

    @cached_property
    def _expected(self) -> list[Array]:
        """One period of each row of this rank's result."""
        name, everyone = self.collective, range(self.ranks)
        if name == "barrier" or (name in ("reduce", "gather") and self.rank != ROOT):
            return []
        if name == ROUND_TRIP:
            return [self._values(self.rank & -2)]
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
        """One period of a rank's values. With very many ranks, zeros keep the sums exact."""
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
