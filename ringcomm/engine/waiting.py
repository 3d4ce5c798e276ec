"""The ways to wait. Operations are written once, as coroutines; only their waiter differs."""

import asyncio
import math
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ringcomm.engine.goal import Goal
from ringcomm.engine.progress import SLICE, Progress
from ringcomm.support.system import monotonic

if TYPE_CHECKING:
    from ringcomm.engine.core import Engine

T = TypeVar("T")


class Waiter(Protocol):
    async def wait(self, engine: "Engine", goal: Goal, deadline: float) -> bool:
        """See that the engine runs until `goal` is reached. False if the deadline came first."""

    async def result(self, future: Future[T]) -> T:
        """Wait for work on another thread, and cancel it if interrupted."""

    async def pause(self) -> None:
        """Between two pieces of local work: let others run, if they have waited for long."""


class _Sleep:
    """A task's wait, which any thread may end by calling it."""

    __slots__ = ("_progress", "_thread", "woken")

    def __init__(self, loop: asyncio.AbstractEventLoop, progress: Progress) -> None:
        self.woken = loop.create_future()
        self._progress, self._thread = progress, threading.get_ident()

    def __call__(self) -> None:
        if threading.get_ident() != self._thread:
            if not (loop := self.woken.get_loop()).is_closed():
                loop.call_soon_threadsafe(self)
        elif not self.woken.done():
            self.woken.set_result(None)
            self._progress.woken.done = True


class LoopWaiter:
    """Waits on the running event loop."""

    def __init__(self) -> None:
        self._due = 0.0  # when the loop should next get a turn

    async def wait(self, engine: "Engine", goal: Goal, deadline: float) -> bool:
        progress = engine.progress
        if goal.done or (not progress.loop_waiters and progress.hurry(goal, self._due)):
            if monotonic() > self._due:
                await self.pause()
            return True
        loop = asyncio.get_running_loop()
        sleep = _Sleep(loop, progress)
        with engine.lock:
            if goal.done:
                return True
            goal.wake = sleep
        timer = None if deadline == math.inf else loop.call_later(deadline - monotonic(), sleep)
        by_loop = progress.enlist(loop)
        try:
            await sleep.woken
        finally:
            progress.discharge(by_loop)
            goal.wake = None
            if timer:
                timer.cancel()
        self._due = monotonic() + SLICE
        # A deadline that passed while the loop was blocked must not beat what has arrived since.
        return goal.done or progress.hurry(goal, 0)

    async def result(self, future: Future[T]) -> T:
        return await asyncio.wrap_future(future)

    async def pause(self) -> None:
        if monotonic() > self._due:
            await asyncio.sleep(0)
            self._due = monotonic() + SLICE


class ThreadWaiter:
    """Blocks the calling thread, so that a coroutine using it never suspends."""

    async def wait(self, engine: "Engine", goal: Goal, deadline: float) -> bool:
        return goal.done or engine.progress.block(goal, deadline)

    async def result(self, future: Future[T]) -> T:
        try:
            return future.result()
        finally:
            future.cancel()

    async def pause(self) -> None:
        """Other threads run anyway."""


BLOCKING = ThreadWaiter()


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through `BLOCKING`."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("a blocking call tried to suspend")
