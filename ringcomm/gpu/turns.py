"""One message at a time on each rank's GPU.

A kernel of NCCL's spins until its partner runs, and CUDA may run two streams one after the other.
So two ranks that each start a send and then a receive can wait for ever. Instead a transfer first
takes the *turn* of both its ranks. All take them in one order, so that none wait in a circle.

All of this needs the engine's lock.
"""

from collections import OrderedDict
from weakref import WeakKeyDictionary

from ringcomm.engine.goal import Goal


def goes_first(rank: int, other: int) -> bool:
    """Of two ranks of the job.

    In plain order a ring would unwind one rank at a time. Comparing from the lowest bit up makes
    every second rank of a ring go first, whatever its stride.
    """
    return f"{rank:032b}"[::-1] < f"{other:032b}"[::-1]


class Turns:
    """Who has this rank's turn, and who waits for it."""

    def __init__(self) -> None:
        self._queue: OrderedDict[object, Goal] = OrderedDict()

    @staticmethod
    def of(engine: object) -> "Turns":
        """A rank's groups share its GPU, and so its turn."""
        return _turns.setdefault(engine, Turns())

    def take(self, taker: object) -> Goal:
        self._queue[taker] = goal = Goal()
        self._pass_on()
        return goal

    def leave(self, taker: object) -> None:
        """Give the turn up, or the place in the queue, if `taker` has either."""
        self._queue.pop(taker, None)
        self._pass_on()

    def _pass_on(self) -> None:
        if self._queue and not (first := next(iter(self._queue.values()))).done:
            first.finish()


_turns: WeakKeyDictionary[object, Turns] = WeakKeyDictionary()
