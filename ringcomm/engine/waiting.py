"""The ways to wait. Operations are written once, as coroutines, and only their waiter differs."""

import asyncio
import contextlib
import inspect
import math
import sys
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any, TypeVar, TypeVarTuple

from ringcomm.engine.progress import SLICE, Progress
from ringcomm.engine.request import EngineRequest
from ringcomm.support.system import monotonic

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_TURNS = 3
"""Enough for a call whose task hands it to another, as `wait_for` does in Python 3.11."""
_MOST_TURNS = 100
"""The earlier call may be waiting on a loop that has stopped."""


class Waiter:
    """Blocks the calling thread, so a coroutine that uses it never suspends."""

    due = math.inf
    """When other tasks should next be allowed to run."""
    made = started = 0
    """The number of the last call that was made, and the highest of any that has started."""

    def may_spin(self, progress: Progress) -> bool:
        return self.made == self.started and progress.may_spin_inline()

    async def wait(self, progress: Progress, request: EngineRequest, deadline: float) -> bool:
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
        self.due, self.made, self.started = 0.0, 0, 0
        self._queued: set[int] = set()
        self.latest: deque[weakref.ref[Any]] = deque(maxlen=256)
        """The coroutines of the latest calls."""
        self._held: deque[weakref.ref[Any]] = deque()

    async def wait(self, progress: Progress, request: EngineRequest, deadline: float) -> bool:
        until = self.due if self.made == self.started else 0.0
        if request.done or (not progress.loop_waiters and progress.spin(request, until)):
            return True
        by_loop = progress.add_loop_waiter(asyncio.get_running_loop())
        try:
            await _Sleep(progress).until(request, deadline)
        finally:
            progress.remove_loop_waiter(by_loop)
        self.due = monotonic() + SLICE
        # The deadline may have passed while the loop was blocked. What has arrived still counts.
        return request.done or progress.spin(request, 0)

    async def result(self, future: Future[T]) -> T:
        return await asyncio.wrap_future(future)

    def in_order(
        self, function: Callable[[*Ts], Awaitable[T]], *args: *Ts
    ) -> Coroutine[Any, Any, T]:
        """A coroutine that awaits `function(*args)` once the calls made before it have started."""
        self.made += 1
        self.latest.append(weakref.ref(coroutine := self._in_order(self.made, function, *args)))
        return coroutine

    async def _in_order(
        self, number: int, function: Callable[[*Ts], Awaitable[T]], *args: *Ts
    ) -> T:
        await self.let_earlier_calls_start(number, sys._getframe())
        return await function(*args)

    async def let_earlier_calls_start(self, number: int, frame: FrameType) -> None:
        """Keep the call that runs in `frame` behind those that were handed to tasks before it.

        Tasks start in the order they were made. So a call that is itself a task's coroutine is
        behind them already, and any other is once the loop has had a few turns.
        """
        task = asyncio.current_task()
        is_task = task and getattr(task.get_coro(), "cr_frame", None) is frame
        for _ in self._turns(number, 0 if is_task else _TURNS):
            await asyncio.sleep(0)

    def _turns(self, number: int, least: int) -> Iterator[bool]:
        """Yields for each turn of the loop that the call with that `number` must wait.

        An earlier call that has not come here after `least` turns is a bare coroutine, which starts
        when it is awaited.
        """
        self._queued.add(number)
        try:
            for turn in range(_MOST_TURNS):
                if number <= self.started + 1 or (turn >= least and number == min(self._queued)):
                    break
                yield True
            if not self._is_any_held():
                self.started = max(self.started, number)
        finally:
            self._queued.discard(number)

    def _is_any_held(self) -> bool:
        """Whether the user still has a call that has not started, and may yet hand it to a task."""
        self._held.extend(self.latest)
        self.latest.clear()
        while self._held and not _is_unstarted(self._held[0]()):
            self._held.popleft()
        return bool(self._held)

    def put_behind_tasks(self, begin: Callable[[], None]) -> bool:
        if self.made == self.started or not (loop := asyncio._get_running_loop()):
            return False
        coroutines = (task.get_coro() for task in asyncio.all_tasks())
        if not (self._behind or self._queued or any(map(_is_unstarted, coroutines))):
            return False
        self._behind, self.made = self._behind + 1, self.made + 1
        turns = self._turns(self.made, _TURNS)

        def in_its_turn() -> None:
            if next(turns, False):
                loop.call_soon(in_its_turn)
            else:
                self._behind -= 1
                begin()

        loop.call_soon(in_its_turn)
        return True

    async def pause(self) -> None:
        if monotonic() > self.due:
            await asyncio.sleep(0)
            self.due = monotonic() + SLICE


def _is_unstarted(coroutine: object) -> bool:
    return inspect.iscoroutine(coroutine) and inspect.getcoroutinestate(coroutine) == "CORO_CREATED"


class SimulatedWaiter(LoopWaiter):
    """Only sleeps, by the loop's clock. The simulated poller makes the progress."""

    def __init__(self) -> None:
        super().__init__()
        self.due = math.inf  # local work takes no simulated time

    async def wait(self, progress: Progress, request: EngineRequest, deadline: float) -> bool:
        await _Sleep(progress).until(request, deadline)
        return request.done


class _Sleep:
    """A task's wait, which any thread may end by calling it."""

    __slots__ = ("_loop", "_progress", "_thread", "_woken")

    def __init__(self, progress: Progress) -> None:
        self._loop = asyncio.get_running_loop()
        self._woken = self._loop.create_future()
        self._progress, self._thread = progress, threading.get_ident()

    async def until(self, request: EngineRequest, deadline: float) -> None:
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
