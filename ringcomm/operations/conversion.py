"""Converting arrays to and from the contiguous form that executors need, without holding the loop.

A copy goes a tile at a time, and other tasks may run in between. Tiles also keep a transposing copy
within the cache. A large array of several axes is converted a block at a time, as it is reduced or
broadcast, so that it needs no temporary of its own size.
"""

import math
from collections.abc import Iterator

import numpy as np

from ringcomm.engine import Call, Communicator
from ringcomm.support import limits
from ringcomm.support.arrays import Array, Dtype, Shape

_TILE = 1 << 14
"""Elements of a tile that is transposed. Where the orders agree, a tile has `_RUN` bytes."""
_RUN = limits.MIB
_VOTE_FROM = 4 * limits.MIB
_BLOCK = 2 * limits.MIB


def _tiles(target: Array, source: Array) -> Iterator[tuple[Array, Array]]:
    """Halve both along the axis that spans the most memory in whichever has it closer together."""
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


async def copy(call: Call, target: Array, source: Array) -> None:
    """`target[...] = source`, for two arrays of one shape that do not overlap."""
    assert call.waiter
    if source.nbytes <= _TILE or not source.ndim:
        target[...] = source
        return
    for into, data in _tiles(target, source):
        into[...] = data
        await call.waiter.pause()


async def copied(call: Call, array: Array, dtype: Dtype | None = None) -> Array:
    """A new contiguous copy; with `dtype`, in that byte order."""
    made: Array = np.ndarray(array.shape, array.dtype if dtype is None else dtype)
    await copy(call, made, array)
    return made


async def contiguous(call: Call, array: Array) -> Array:
    return array if array.flags.c_contiguous else await copied(call, array)


def room_for(target: Array) -> Array:
    """Contiguous memory to receive in: `target`, or else an array to `copy` to it afterwards."""
    return target if target.flags.c_contiguous else np.ndarray(target.shape, target.dtype)


def blocks(shape: Shape, itemsize: int) -> Iterator[tuple[int | slice, ...]]:
    """The indices that cut an array into blocks, each of which is contiguous in C order."""
    axis, nbytes = 0, math.prod(shape[1:]) * itemsize
    while nbytes > _BLOCK and axis + 1 < len(shape):
        axis, nbytes = axis + 1, nbytes // shape[axis + 1]
    step = max(1, _BLOCK // nbytes)
    for before in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield *before, slice(start, start + step)


def compares_layouts(comm: Communicator, shape: Shape, itemsize: int) -> bool:
    """Whether the ranks of an elementwise collective should first tell each other their layouts.

    They can then run it on the memory as it lies if all have one order, and otherwise in `blocks`.
    That takes a round of its own, which only a large array is worth.
    """
    is_large = math.prod(shape) * itemsize >= _VOTE_FROM
    return is_large and comm.size > 1 and sum(length > 1 for length in shape) > 1
