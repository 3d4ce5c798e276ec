"""Running a call in the background, while its caller does other things.

The call starts on the caller's thread, so that calls keep their order, and runs until it must wait.
It is then *parked*: the engine's thread makes progress, and a worker resumes the call when its
request ends or its deadline passes. A caller that comes back for the result takes the call over.
"""

import asyncio
import contextlib
import math
import queue
import threading
import types
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from ringcomm.engine.call import Call, Prepared, Site
from ringcomm.engine.communicator import Communicator
from ringcomm.engine.faults import FORKED
from ringcomm.engine.progress import Progress, release_all
from ringcomm.engine.request import EngineRequest
from ringcomm.engine.waiting import Waiter
from ringcomm.errors import DistributedError
from ringcomm.support import system
from ringcomm.support.event import Event
from ringcomm.support.system import monotonic

T = TypeVar("T")
_Callback = Callable[[], object]


@types.coroutine
def _suspend(
    request: EngineRequest, deadline: float
) -> Generator[tuple[EngineRequest, float], bool, bool]:
    return (yield request, deadline)


def _seconds_until(moment: float) -> float:
    return min(max(0.0, moment - monotonic()), threading.TIMEOUT_MAX)


class Background(Waiter):
    """The waiter of the background calls of one engine. It has no threads until one is parked."""

    def __init__(self, comm: Communicator) -> None:
        """`comm` is any communicator of that engine."""
        self.progress = comm.progress
        self.calls: dict[BackgroundCall, None] = {}
        """Those that have not ended, oldest first."""
        self.workers = _Workers()
        self.submit: Callable[[_Callback], object] = self.workers.submit
        self._alarm = math.inf  # no parked call is due before this
        self._alarm_moved = Event()
        self._watching = self._closed = False
        system.disown_in_children(self)

    def disown(self) -> None:
        for each in self.calls:
            each.done, each.error = True, FORKED.error()

    async def wait(self, progress: Progress, request: EngineRequest, deadline: float) -> bool:
        return request.done or await _suspend(request, deadline)

    async def result(self, future: Future[T]) -> T:
        ended = EngineRequest()

        def finish(_: object) -> None:
            with self.progress.lock:
                ended.finish()

        future.add_done_callback(finish)
        await self.wait(self.progress, ended, math.inf)
        return future.result()

    def set_alarm(self, deadline: float) -> None:
        """See that parked calls are looked at by `deadline`."""
        with self.progress.lock:
            first, self._watching = not self._watching, True
            if deadline < self._alarm:
                self._alarm = deadline
                self._alarm_moved.set()
        if first:
            self.workers.start()
            self.workers.submit(self._watch)

    def _watch(self) -> None:
        while not self._closed:
            self._alarm_moved.wait(_seconds_until(self._alarm))
            with self.progress.lock:
                self._alarm_moved.clear()
                self._alarm = self._resume_overdue()

    def _resume_overdue(self) -> float:
        """Returns the earliest deadline of the other calls."""
        now, earliest = self.progress.clock(), math.inf
        for call in list(self.calls):
            if call.deadline <= now:
                self.submit(call.resume)
            else:
                earliest = min(earliest, call.deadline)
        return earliest

    def close(self, seconds: float) -> None:
        """End the threads, once the engine has closed and so has given every call its fault."""
        with self.progress.lock:
            self._closed = True
            self._alarm_moved.set()
        self.workers.stop(seconds)


class SimulatedBackground(Background):
    """The running loop stands in for the threads."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._loop = asyncio.get_running_loop()
        self.submit = self._loop.call_soon

    def set_alarm(self, deadline: float) -> None:
        if deadline < self._alarm:
            self._alarm = deadline
            self._loop.call_at(deadline, self._ring)

    def _ring(self) -> None:
        self._alarm = math.inf
        self.set_alarm(self._resume_overdue())


class BackgroundCall:
    """Starts a prepared call, and runs it as far as it goes without waiting."""

    def __init__(
        self, background: Background, comm: Communicator, prepared: Prepared[Any], site: Site | None
    ) -> None:
        comm.progress.refuse_nesting()
        self._background, self.comm, self.site = background, comm, site
        self.call: Call | None = None
        """`None` if it ended as it started."""
        self.done = True
        self.value: Any = None
        self.error: BaseException | None = None
        self._callbacks: list[_Callback] = []
        try:
            self.call = comm.start(prepared, background, site)
        except DistributedError as error:
            self.error = error
            return
        if not self.call:
            try:
                self.value = prepared[2]
            except Exception as error:
                self.error = error
            return
        self.done, self._parked, self.deadline = False, False, math.inf
        self._coroutine, self._request = self.call.complete(prepared), EngineRequest()
        self._advancing = threading.RLock()
        background.calls[self] = None
        with self._advancing:
            self._step(None)
            self._advance(None)

    def join(self, until: float = math.inf) -> bool:
        """Make progress on this thread until the call ends. False if `until` came first."""
        try:
            if not self.done and self._advancing.acquire(timeout=_seconds_until(until)):
                self._advance_and_release(until)
        except BaseException as error:  # interrupted, at whatever line: the call goes on
            self._background.progress.recover(error)
            release_all(self._advancing)
            self._background.set_alarm(math.inf)
            self._wake()
            raise
        return self.done

    def expire_in(self, seconds: float) -> None:
        """Give a point-to-point call a deadline, if it has none."""
        if (call := self.call) and call.partner is not None and call.timeout == math.inf:
            with self._advancing:
                call.timeout = round(self.comm.progress.clock() - call.started, 1) + seconds
                self.deadline = call.started + call.timeout
                if not self.done:
                    self._background.set_alarm(self.deadline)

    @property
    def may_block(self) -> bool:
        """False in a simulation, where nothing arrives while a thread waits."""
        return self.comm.progress.poller.real_time

    async def wait(self, waiter: Waiter) -> None:
        """As `join`, by that waiter."""
        self.when_done(partial(self.comm.finish, ended := EngineRequest()))
        await waiter.wait(self.comm.progress, ended, math.inf)

    def resume(self) -> None:
        self._advancing.acquire()
        self._advance_and_release(None)

    def when_done(self, callback: _Callback) -> None:
        """Call back now if the call has ended, or else on the thread that ends it."""
        self._callbacks.append(callback)
        self._call_back()

    def _call_back(self) -> None:
        while self.done and self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # another thread took it
                return
            callback()

    def _advance_and_release(self, until: float | None) -> None:
        try:
            self._unpark()
            self._advance(until)
        finally:
            self._advancing.release()
        self._call_back()

    def _advance(self, until: float | None) -> None:
        """Go on while requests have ended. If `until` is given, make progress up to then."""
        try:
            while not self.done:
                if until is not None:
                    self._background.progress.block(self._request, min(self.deadline, until))
                ended = self._request.done
                if not ended and self.comm.progress.clock() < self.deadline:
                    return
                self._step(ended)
        finally:
            if not self.done:
                self._park()

    def _step(self, ended: bool | None) -> None:
        try:
            self._request, self.deadline = self._coroutine.send(ended)
            return
        except StopIteration as stop:
            self.value = stop.value
        except BaseException as error:
            self.error = error
            self.comm.recover(self.call, error)
        self.done = True
        self._background.calls.pop(self, None)
        if self.error and not isinstance(self.error, Exception):
            raise self.error

    def _park(self) -> None:
        background = self._background
        background.set_alarm(self.deadline)
        with background.progress.lock:
            background.progress.pin(1)
            self._parked, self._request.wake = True, self._wake
            if self._request.done:
                self._wake()

    def _wake(self) -> None:
        self._background.submit(self.resume)

    def _unpark(self) -> None:
        with self._background.progress.lock:
            self._background.progress.pin(-self._parked)
            self._parked, self._request.wake = False, None


class _Workers:
    """Threads of which one is always idle, since one piece of work may wait for a later one."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[_Callback | None] = queue.SimpleQueue()
        self.submit: Callable[[_Callback], None] = self._queue.put
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)  # counts the idle threads beyond the one

    def start(self) -> None:
        thread = threading.Thread(target=self._serve, name="ringcomm-background", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _serve(self) -> None:
        while work := self._queue.get():
            if not self._idle.acquire(blocking=False):
                with contextlib.suppress(RuntimeError):  # no new threads as Python exits
                    self.start()
            work()
            del work  # it holds the caller's arrays
            self._idle.release()
        self._queue.put(None)

    def stop(self, seconds: float) -> None:
        self._queue.put(None)
        deadline = monotonic() + seconds
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(_seconds_until(deadline))
