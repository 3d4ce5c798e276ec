"""Several arrays as one row of bytes, as the `iovec`s of a `writev` are.

Executors send a row a segment at a time, so they can send this one with no copy of the whole.
"""

import bisect
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from ringcomm.support.arrays import EMPTY, Array, raw


class IoVector:
    """The bytes of its parts in C order, end to end. It has what a sender uses of a flat array."""

    dtype, flags, base = EMPTY.dtype, EMPTY.flags, None

    def __init__(self, parts: Sequence[Array]) -> None:
        self._parts = parts
        self._starts = [*itertools.accumulate((part.nbytes for part in parts), initial=0)]
        self._offset, self.nbytes = 0, self._starts[-1]

    def __len__(self) -> int:
        return self.nbytes

    @property
    def shape(self) -> tuple[int]:
        return (self.nbytes,)

    def ravel(self) -> Self:
        return self

    def view(self, dtype: type[np.uint8]) -> Self:
        return self

    def __getitem__(self, span: slice) -> Self:
        start, stop, _ = span.indices(self.nbytes)
        window = copy.copy(self)
        window._offset, window.nbytes = self._offset + start, max(0, stop - start)
        return window

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A view if all of it lies in one contiguous part, and else a copy."""
        rows = list(self._rows())
        return rows[0] if len(rows) == 1 and not copy else np.concatenate([EMPTY, *rows])

    @property
    def data(self) -> memoryview:
        return self.__array__().data

    def __bytes__(self) -> bytes:
        return bytes(self.data)

    def copy(self) -> Array:
        return self.__array__(copy=True)

    def _rows(self) -> Iterator[Array]:
        starts, at, end = self._starts, self._offset, self._offset + self.nbytes
        while at < end:
            index = bisect.bisect(starts, at) - 1
            stop = min(end, starts[index + 1])
            yield from _span(self._parts[index], at - starts[index], stop - starts[index])
            at = stop


def _span(array: Array, start: int, stop: int) -> Iterator[Array]:
    """`raw(array)[start:stop]`, in rows. Of a strided array, little more than that is copied."""
    if array.flags.c_contiguous:
        yield raw(array)[start:stop]
        return
    step = array.nbytes // len(array)
    first, last = start // step, -(-stop // step)
    if step <= stop - start or array.ndim == 1:
        yield raw(array[first:last])[start - first * step : stop - first * step]
        return
    for index in range(first, last):
        yield from _span(array[index], max(0, start - index * step), min(step, stop - index * step))
