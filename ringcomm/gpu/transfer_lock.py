"""One message at a time on each rank's GPU.

A kernel of NCCL's spins until its partner runs, and CUDA may run two streams one after the other.
So two ranks that each start a send and then a receive can wait for ever. Instead a transfer first
takes a lock on each of its two ranks. All take them in one order, so that none wait in a circle.
"""

from collections import OrderedDict

from ringcomm.engine import Completion


def goes_first(rank: int, other: int) -> bool:
    """Whether the lock of `rank` is taken before that of `other`. Both are ranks of the job.

    In plain order a ring would unwind one rank at a time. Comparing from the lowest bit up makes
    every second rank of a ring go first, whatever its stride.
    """
    return f"{rank:032b}"[::-1] < f"{other:032b}"[::-1]


class TransferLock:
    """Granted in the order of asking. It is only used inside the engine."""

    def __init__(self) -> None:
        self._queue: OrderedDict[object, Completion] = OrderedDict()

    def acquire(self, owner: object) -> Completion:
        self._queue[owner] = granted = Completion()
        self._grant()
        return granted

    def release(self, owner: object) -> None:
        """Give up the lock, or the place in the queue, if `owner` has either."""
        self._queue.pop(owner, None)
        self._grant()

    def _grant(self) -> None:
        if self._queue and not (first := next(iter(self._queue.values()))).ended:
            first.end()
