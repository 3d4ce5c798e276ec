"""Copying between arrays of any strides, a tile at a time, so that other work runs in between."""

import math
from collections.abc import Iterator

import numpy as np

from ringcomm.engine.completion import Completion
from ringcomm.engine.progress import STEP, Progress
from ringcomm.support import limits
from ringcomm.support.arrays import Array

_TILE = 1 << 14
"""Elements of a tile that is transposed, which keeps that within the cache."""
_RUN = limits.MIB
"""The bytes of a tile where the orders agree."""


def _tiles(target: Array, source: Array) -> Iterator[tuple[Array, Array]]:
    """Halve both along the axis that spans the most memory in whichever has it closer together."""
    if source.size <= _TILE and (source.nbytes <= _RUN or not source.ndim):
        yield target, source
        return
    strides = zip(target.strides, source.strides, strict=True)
    steps = [max(1, min(abs(one), abs(other))) for one, other in strides]
    alike = np.argmin(np.abs(target.strides)) == np.argmin(np.abs(source.strides))
    most, stack = max(1, _RUN // max(1, source.itemsize)) if alike else _TILE, [(target, source)]
    while stack:
        into, data = stack.pop()
        if data.size <= most:
            yield into, data
            continue
        axis = max(range(data.ndim), key=lambda n: (data.shape[n] - 1) * steps[n])
        before, half = (slice(None),) * axis, data.shape[axis] // 2
        for part in slice(half, None), slice(half):
            stack.append((into[*before, part], data[*before, part]))


class Copy(Completion):
    """`target[...] = source`, for two arrays of one shape that do not overlap."""

    def __init__(self, progress: Progress, target: Array, source: Array) -> None:
        self._progress, self._tiles = progress, _tiles(target, source)
        self.resume()

    def resume(self, seconds: float = STEP) -> None:
        stop = self._progress.clock() + seconds
        for into, data in () if self.ended else self._tiles:
            into[...] = data
            if self._progress.clock() > stop:
                self._progress.defer(self)
                return
        self.end()

    def flush(self) -> None:
        """Do all the rest now."""
        self.resume(math.inf)
