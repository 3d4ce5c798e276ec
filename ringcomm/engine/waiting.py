"""The ways to wait. Operations are written once, as coroutines, and only their waiter differs."""

import asyncio
import contextlib
import inspect
import math
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from types import FrameType
from typing import Any, TypeVar, TypeVarTuple

from ringcomm.engine.progress import SLICE, Progress
from ringcomm.engine.request import Request
from ringcomm.support.system import monotonic

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Waiter:
    """Blocks the calling thread, so a coroutine that uses it never suspends."""

    due = math.inf
    """When other tasks should next be allowed to run."""
    unstarted = 0
    """How many calls have been made and have not started, such as those just handed to tasks."""

    def may_spin(self, progress: Progress) -> bool:
        return not self.unstarted and progress.may_spin_inline()

    async def wait(self, progress: Progress, request: Request, deadline: float) -> bool:
        """Make progress until `request` ends. False if the deadline came first."""
        return request.done or progress.block(request, deadline)

    async def result(self, future: Future[T]) -> T:
        """Wait for work on another thread, and cancel it if interrupted."""
        try:
            return future.result()
        except BaseException:
            # Ctrl-C can land between taking the future's lock and the block that would release it.
            # The other thread would then wait for that lock for ever.
            with contextlib.suppress(RuntimeError):
                future._condition.release()
            future.cancel()
            raise

    async def pause(self) -> None:
        """Between two pieces of local work, let other tasks run if they are `due`."""

    def put_behind_tasks(self, begin: Callable[[], None]) -> bool:
        """If calls that were handed to tasks have yet to start, call `begin` once they have."""
        return False


BLOCKING = Waiter()


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine whose waiter blocks."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("a blocking call tried to suspend")


class LoopWaiter(Waiter):
    """Waits on the running event loop."""

    _behind = 0

    def __init__(self) -> None:
        self.due = 0.0

    async def wait(self, progress: Progress, request: Request, deadline: float) -> bool:
        until = 0.0 if self.unstarted else self.due
        if request.done or (not progress.loop_waiters and progress.spin(request, until)):
            return True
        by_loop = progress.enlist(asyncio.get_running_loop())
        try:
            await _Sleep(progress).until(request, deadline)
        finally:
            progress.discharge(by_loop)
        self.due = monotonic() + SLICE
        # The deadline may have passed while the loop was blocked. What has arrived still counts.
        return request.done or progress.spin(request, 0)

    async def result(self, future: Future[T]) -> T:
        return await asyncio.wrap_future(future)

    def in_order(
        self, function: Callable[[*Ts], Awaitable[T]], *args: *Ts
    ) -> Coroutine[Any, Any, T]:
        """A coroutine that awaits `function(*args)` once the calls made before it have started."""
        self.unstarted += 1
        return self._in_order(function, *args)

    async def _in_order(self, function: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> T:
        self.unstarted = max(0, self.unstarted - 1)
        if self.unstarted:
            await self.let_earlier_calls_start(sys._getframe())
        return await function(*args)

    async def let_earlier_calls_start(self, frame: FrameType) -> None:
        """Keep the call that runs in `frame` behind those that were handed to tasks before it.

        Tasks start in the order they were made. So a call that is itself a task's coroutine is
        behind them already, and any other is once the loop has had a turn.
        """
        task = asyncio.current_task()
        if not task or getattr(task.get_coro(), "cr_frame", None) is not frame:
            await asyncio.sleep(0)
            self.unstarted = 0  # the rest are bare coroutines, which start when they are awaited

    def put_behind_tasks(self, begin: Callable[[], None]) -> bool:
        if not ((self._behind or self.unstarted) and (loop := asyncio._get_running_loop())):
            return False
        if not (self._behind or any(map(_is_unstarted, asyncio.all_tasks()))):
            return False

        def in_its_turn() -> None:
            self._behind, self.unstarted = self._behind - 1, max(0, self.unstarted - 1)
            begin()

        self._behind, self.unstarted = self._behind + 1, self.unstarted + 1
        loop.call_soon(in_its_turn)
        return True

    async def pause(self) -> None:
        if monotonic() > self.due:
            await asyncio.sleep(0)
            self.due = monotonic() + SLICE


def _is_unstarted(task: asyncio.Task[Any]) -> bool:
    coroutine = task.get_coro()
    return inspect.iscoroutine(coroutine) and inspect.getcoroutinestate(coroutine) == "CORO_CREATED"


class SimulatedWaiter(LoopWaiter):
    """Only sleeps, by the loop's clock. The simulated poller makes the progress."""

    def __init__(self) -> None:
        self.due = math.inf  # local work takes no simulated time

    async def wait(self, progress: Progress, request: Request, deadline: float) -> bool:
        await _Sleep(progress).until(request, deadline)
        return request.done


class _Sleep:
    """A task's wait, which any thread may end by calling it."""

    __slots__ = ("_loop", "_progress", "_thread", "_woken")

    def __init__(self, progress: Progress) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken = self._loop.create_future()
        self._progress, self._thread = progress, threading.get_ident()

    async def until(self, request: Request, deadline: float) -> None:
        with self._progress.lock:
            if request.done:
                return
            request.wake = self
        seconds = deadline - self._progress.clock()
        timer = None if seconds == math.inf else self._loop.call_later(seconds, self)
        try:
            await self._woken
        finally:
            request.wake = None
            if timer:
                timer.cancel()

    def __call__(self) -> None:
        if threading.get_ident() != self._thread:
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self)
        elif not self._woken.done():
            self._woken.set_result(None)
            self._progress.woken.done = True
