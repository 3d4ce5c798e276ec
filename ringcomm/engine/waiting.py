"""Waiting on an event loop, and for the control plane's thread."""

import asyncio
import contextlib
import math
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from ringcomm.engine.completion import Completion
from ringcomm.engine.progress import SLICE, Progress
from ringcomm.errors import DistributedError
from ringcomm.support import totals
from ringcomm.support.system import monotonic
from ringcomm.transport.service import result_of

T = TypeVar("T")
OnCancel = Callable[[], object] | None


class Watch:
    """Has the running loop make progress, and calls back on it whenever `completion` needs that.

    It does so when it ends, has an errand, or is past its deadline. The callback may run inside
    the engine, so it should only schedule work.
    """

    _timer: asyncio.TimerHandle | None = None

    def __init__(
        self, progress: Progress, completion: Completion, callback: Callable[[], object]
    ) -> None:
        self._progress, self._completion, self._callback = progress, completion, callback
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._by_loop = progress.add_loop_waiter(self._loop) if progress.poller.real_time else None
        with progress.lock:
            completion.then(self)
        if completion.errand:
            self()
        elif completion.deadline != math.inf:
            self._timer = self._loop.call_later(completion.deadline - progress.clock(), self)

    def __call__(self) -> None:
        if threading.get_ident() == self._thread:
            self._progress.woken.ended = True
            self._callback()
        elif not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self)

    def close(self) -> None:
        with self._progress.lock:
            self._completion.forget(self)
        if self._timer:
            self._timer.cancel()
        if self._by_loop is not None:
            self._progress.remove_loop_waiter(self._by_loop)


class _Suspension(asyncio.Future[None]):
    """`Task.cancel` calls this future's at once. The task itself only hears of it a turn later."""

    def __init__(self, on_cancel: OnCancel) -> None:
        super().__init__()
        self._on_cancel = on_cancel

    def cancel(self, msg: Any = None) -> bool:
        if self._on_cancel:
            self._on_cancel()
        return super().cancel(msg)

    def wake(self) -> None:
        if not self.done():
            self.set_result(None)


@types.coroutine
def next_turn(on_cancel: OnCancel) -> Generator[Any, None, None]:
    """As `asyncio.sleep(0)`. Awaiting a future that is done would not suspend the task."""
    (suspension := _Suspension(on_cancel)).wake()
    suspension._asyncio_future_blocking = True
    yield suspension


async def until_ended(
    progress: Progress, completion: Completion, spin: bool = True, on_cancel: OnCancel = None
) -> None:
    """Without `spin`, other tasks have calls to start, so the loop goes to them at once."""
    is_real = progress.poller.real_time
    while not completion.ended:
        spins = is_real and not progress.loop_waiters
        if not (spins and progress.spin(completion, progress.pause_due if spin else 0.0)):
            woken = _Suspension(on_cancel)
            watch = Watch(progress, completion, woken.wake)
            try:
                await woken
            finally:
                watch.close()
            if is_real:
                progress.pause_due = monotonic() + SLICE
                # The deadline may have passed while the loop was blocked. What has come counts.
                if not completion.ended:
                    progress.spin(completion, 0.0)
        completion.attend()


async def pause(progress: Progress, on_cancel: OnCancel) -> None:
    """Let other tasks run, after calls that have ended without doing so."""
    await next_turn(on_cancel)
    progress.pause_due = monotonic() + SLICE


class Waiter:
    """Waits for the control plane by blocking, so a coroutine that uses it never suspends."""

    async def result(self, future: Future[T]) -> T:
        """Wait for work on another thread, and cancel it if interrupted."""
        try:
            return result_of(future)
        except DistributedError as error:
            totals.count_error(error)
            raise
        except BaseException:
            # Ctrl-C can land between taking the future's lock and the block that would release it.
            # The other thread would then wait for that lock for ever.
            with contextlib.suppress(RuntimeError):
                future._condition.release()
            future.cancel()
            raise


class _LoopWaiter(Waiter):
    async def result(self, future: Future[T]) -> T:
        try:
            return await asyncio.wrap_future(future)
        except DistributedError as error:
            totals.count_error(error)
            raise


BLOCKING, ON_LOOP = Waiter(), _LoopWaiter()


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine whose waiter blocks."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("a blocking call tried to suspend")
