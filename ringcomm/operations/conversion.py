"""Converting arrays to and from the contiguous form that executors need, without holding the loop.

A large array of several axes is converted a block at a time, as it is reduced or broadcast, so that
it needs no temporary of its own size.
"""

import math
from collections.abc import Iterator

import numpy as np

from ringcomm.engine import Call, Communicator
from ringcomm.support import limits
from ringcomm.support.arrays import Array, Dtype, Shape

_VOTE_FROM = 4 * limits.MIB
_BLOCK = 2 * limits.MIB


async def copied(call: Call, array: Array, dtype: Dtype | None = None) -> Array:
    """A new contiguous copy; with `dtype`, in that byte order."""
    made: Array = np.ndarray(array.shape, array.dtype if dtype is None else dtype)
    await call.copy(made, array)
    return made


async def contiguous(call: Call, array: Array) -> Array:
    return array if array.flags.c_contiguous else await copied(call, array)


def room_for(target: Array) -> Array:
    """Contiguous memory to receive in: `target`, or else an array to copy to it afterwards."""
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
