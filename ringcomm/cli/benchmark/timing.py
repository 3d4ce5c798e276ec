"""The timing loop. It knows a library only through `Library`, so that peers get the same one."""

import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from ringcomm.cli.benchmark.workload import Workload

Repeat = Callable[[int], Awaitable[Any]]
"""Makes a call that many times. Returns the last result if that is a new array, else `None`."""


class Library(Protocol):
    """One rank of a collectives library."""

    def bind(self, work: Workload, **options: Any) -> Repeat: ...

    async def barrier(self) -> None: ...

    async def maximum(self, value: float) -> float:
        """The largest of every rank's `value`."""


class Trial:
    """A collective on fixed arrays. Every rank calls the same methods and gets the same answers."""

    def __init__(self, library: Library, work: Workload, **options: Any) -> None:
        self._library, self._work = library, work
        self._repeat = library.bind(work, **options)
        self._estimate = float("inf")

    async def check(self) -> int:
        """Make one call, and return the most wrong elements that any rank has."""
        self._work.clear()
        (seconds,), result = await self._burst([1])
        self._estimate = await self._library.maximum(seconds)
        return int(await self._library.maximum(self._work.count_wrong(result)))

    async def warm_up(self, seconds: float) -> None:
        """Learn how many calls fill `seconds`. The first is slow: it connects and prepares."""
        for _ in range(2):
            if self._estimate < seconds:
                await self.time(seconds / 4)

    async def time(self, seconds: float, *, typical: bool = False) -> float:
        """Repeat the call for about `seconds`, and return the slowest rank's mean time for it.

        With `typical`, each call is timed and the median is taken, which leaves out rare stalls.
        """
        calls = max(1, round(seconds / self._estimate))
        laps, stride = [], self._work.safe_repeats
        for done in range(0, calls, stride):
            if self._work.grows:
                self._work.reset()
            burst = min(stride, calls - done)
            laps += (await self._burst([1] * burst if typical else [burst]))[0]
        mean = await self._library.maximum(sum(laps) / calls)
        self._estimate = min(self._estimate, mean)  # one stall must not shorten the later turns
        return await self._library.maximum(statistics.median(laps)) if typical else mean

    async def _burst(self, counts: list[int]) -> tuple[list[float], Any]:
        """The seconds that each count of calls takes, and the last result."""
        # The second barrier keeps a rank that is done from taking a core with untimed work.
        await self._library.barrier()
        laps = []
        for calls in counts:
            start = time.perf_counter()
            result = await self._repeat(calls)
            laps.append(time.perf_counter() - start)
        await self._library.barrier()
        return laps, result
