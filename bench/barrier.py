"""A barrier in shared memory, which starts the ranks of every library in the same way."""

import mmap
import os
from pathlib import Path

from ringcomm.support import system

_STRIDE = 16
"""Words between two ranks' counters, so that they share no cache line."""
_SPIN_LIMIT = 2000


class SpinBarrier:
    """Each rank counts its arrivals in a file that all map, and waits for the others' counts."""

    def __init__(self, path: Path, rank: int, ranks: int) -> None:
        with path.open("a+b") as file:
            file.truncate(8 * _STRIDE * ranks)
            self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._mine = rank * _STRIDE
        self._others = [other * _STRIDE for other in range(ranks) if other != rank]
        self._spin_limit = _SPIN_LIMIT if ranks <= system.cpu_count() else 0

    def wait(self) -> None:
        counts, spins = self._counts, self._spin_limit
        counts[self._mine] = count = counts[self._mine] + 1
        for other in self._others:
            while counts[other] < count:
                if spins:
                    spins -= 1
                else:
                    os.sched_yield()
