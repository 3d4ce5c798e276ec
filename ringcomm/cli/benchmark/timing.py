"""The timing loop. It knows a library only through `Library`, so that peers get the same one."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, Protocol

from ringcomm.cli.benchmark.workload import Workload


class Library(Protocol):
    """One rank of a collectives library."""

    is_async: bool

    def bind(self, work: Workload, **options: Any) -> Callable[[], Any]:
        """A function that makes the call on the arrays of `work`."""

    async def barrier(self) -> None: ...

    async def maximum(self, value: float) -> float:
        """The largest of every rank's `value`."""


class Trial:
    """An operation on fixed arrays. Every rank calls the same methods and gets the same answers.

    `align` is a blocking barrier that starts the ranks' clocks together. Without one, the
    library's own barrier does that.
    """

    def __init__(
        self,
        library: Library,
        work: Workload,
        align: Callable[[], None] | None = None,
        **options: Any,
    ) -> None:
        self._library, self._work, self._align = library, work, align
        self._call = library.bind(work, **options)
        self._interval = math.inf
        """The least time yet from one call to the next, with the untimed work between them."""
        self.wrong = 0
        """The most wrong elements that any rank has had in the last result of a round."""

    async def warm_up(self, seconds: float) -> None:
        """Check a first call, which also connects, and learn how many calls fill `seconds`."""
        self._work.clear()
        await self.time(0)
        for _ in range(2):
            if self._interval < seconds:
                await self.time(seconds / 4)

    async def time(self, seconds: float) -> float:
        """Repeat the call for about `seconds`, and return the slowest rank's median call."""
        library, calls = self._library, max(1, round(seconds / self._interval))
        start = time.perf_counter()
        laps, result = await self._repeat(calls)
        interval = await library.maximum((time.perf_counter() - start) / calls)
        self._interval = min(self._interval, interval)  # one stall must not shorten later rounds
        self.wrong = max(self.wrong, int(await library.maximum(self._work.count_wrong(result))))
        return await library.maximum(statistics.median(laps))

    async def _repeat(self, calls: int) -> tuple[list[float], Any]:
        """The seconds that each call takes, and what the last one returned."""
        library, call, align, clock = self._library, self._call, self._align, time.perf_counter
        laps = []
        for _ in range(calls):
            result = None  # freeing it is not timed
            self._work.reset()  # an input that never changes stays in the other cores' caches
            if align:
                align()
            else:
                await library.barrier()
            if library.is_async:
                start = clock()
                result = await call()
                end = clock()
            else:
                start = clock()
                call()
                end = clock()
            laps.append(end - start)
            # A rank that is done must not take a core, or memory bandwidth, for untimed work.
            await library.barrier()
        return laps, result
