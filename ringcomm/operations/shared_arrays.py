"""Arrays that the other ranks on a host can read in place."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ringcomm.engine import Call, Communicator, Prepared, Signature
from ringcomm.operations.barriers import plan_barrier
from ringcomm.operations.checks import check_integer
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY


def empty(
    comm: Communicator, keyed: bool, shape: int | Sequence[int], dtype: Any = float
) -> Prepared[Any]:
    lengths = shape if isinstance(shape, Sequence | np.ndarray) else [shape]
    lengths = tuple(check_integer("each length in shape", length) for length in lengths)
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape={shape} has a negative length")
    is_torch = type(dtype).__module__ == "torch"
    kind = arrays.view(np.empty(0, arrays.numpy_type(dtype) if is_torch else dtype))
    lengths += kind.shape[1:]  # a dtype may have a shape of its own
    if (nbytes := math.prod(lengths) * kind.itemsize) > arrays.physical_memory():
        raise ValueError(f"shape={shape} takes {nbytes} bytes, which is more than this machine has")
    array: arrays.Array = np.ndarray(lengths, kind.dtype, comm.allocate(nbytes))
    result = arrays.to_tensor(array) if is_torch else array
    plan = comm.plans[plan_barrier, None, keyed, Signature.of("empty")]

    async def work(call: Call) -> None:
        for _ in range(2):  # the ranks pass their heaps, and then say whose they have got
            comm.share_heap()
            await plan.run(call, (EMPTY,))

    return plan.composed, work, result, None
