"""An event loop whose time jumps to the next timer, instead of passing."""

import asyncio
import heapq
import itertools
import math
import selectors
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class _Selector(selectors.SelectSelector):
    def __init__(self, wait: Callable[[float], None]) -> None:
        super().__init__()
        self._wait = wait

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._wait(math.inf if timeout is None else timeout)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Code takes no time here, and no descriptor is ever ready."""

    def __init__(self) -> None:
        self._now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        super().__init__(_Selector(self._wait))
        self._clock_resolution = 1e-9  # asyncio runs timers early by this much: 16 ms on Windows

    def time(self) -> float:
        return self._now

    def schedule(self, when: float, callback: Callable[[], None]) -> None:
        """As `call_at`, for the network's events. It cannot be cancelled, and costs far less."""
        heapq.heappush(self._events, (when, next(self._order), callback))

    def _wait(self, timeout: float) -> None:
        events = self._events
        until = min(self._now + timeout, events[0][0] if events else math.inf)
        if until == math.inf:
            raise RuntimeError("the simulation waits for something that is not simulated")
        self._now = max(self._now, until)
        while events and events[0][0] <= self._now:
            self.call_soon(heapq.heappop(events)[2])

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        """Run `func` at once on this thread, since another thread would make runs unrepeatable."""
        future: asyncio.Future[T] = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future
