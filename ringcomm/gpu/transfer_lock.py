"""One message at a time on each rank's GPU.

A kernel of NCCL's spins until its partner runs, and CUDA may run two streams one after the other.
So two ranks that each start a send and then a receive can wait for ever. Instead a transfer first
takes a lock on each of its two ranks. All take them in one order, so that none wait in a circle.
"""

import threading
from collections import OrderedDict
from weakref import WeakKeyDictionary

from ringcomm.engine import Communicator, Completion
from ringcomm.rendezvous import info
from ringcomm.rendezvous.generation import Generation


def lasting_number(generation: Generation, member: int) -> int:
    """Stands for a rank of the job, and stays the same when a regroup numbers the ranks anew."""
    joined, rank = info.first_place(generation.roster, generation.number, member)
    return joined << 32 | rank


def goes_first(number: int, other: int) -> bool:
    """Whether the lock of the rank with that lasting `number` is taken before that of `other`.

    In plain order a ring would unwind one rank at a time. Comparing from the lowest bit up makes
    every second rank of a ring go first, whatever its stride.
    """
    return f"{number:064b}"[::-1] < f"{other:064b}"[::-1]


class TransferLock:
    """Granted in the order of asking. Each owner uses it inside the engine of its own group."""

    def __init__(self) -> None:
        self._queue: OrderedDict[object, tuple[Communicator, Completion]] = OrderedDict()
        self._mutex = threading.Lock()

    def acquire(self, owner: object, comm: Communicator) -> Completion:
        granted = Completion()
        with self._mutex:
            self._queue[owner] = comm, granted
        self._grant()
        return granted

    def release(self, owner: object) -> None:
        """Give up the lock, or the place in the queue, if `owner` has either."""
        with self._mutex:
            self._queue.pop(owner, None)
        self._grant()

    def _grant(self) -> None:
        with self._mutex:
            if not self._queue:
                return
            comm, granted = next(iter(self._queue.values()))
        comm.finish_soon(granted)


_locks: WeakKeyDictionary[object, TransferLock] = WeakKeyDictionary()


def lock_of(generation: Generation) -> TransferLock:
    """A rank's groups share its GPU, and so its lock, even subgroups that outlive a regroup."""
    return _locks.setdefault(generation.membership, TransferLock())
