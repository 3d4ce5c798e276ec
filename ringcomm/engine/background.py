"""The third way to wait: not at all. The operation goes on while its caller does other things.

A *flight* is an operation's coroutine. It starts on the caller's thread, so that calls keep their
order, and runs until it must wait. It is then *parked*: the engine's thread drives, and a worker
resumes it when its goal is reached or its deadline passes. A caller that comes back for the result
takes the flight over and drives the engine itself.
"""

import contextlib
import math
import queue
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from ringcomm.engine.call import Call
from ringcomm.engine.goal import Goal
from ringcomm.support.system import monotonic

if TYPE_CHECKING:
    from ringcomm.engine.core import Engine

T = TypeVar("T")
Job = Callable[[], object]


@types.coroutine
def _suspend(goal: Goal, deadline: float) -> Generator[tuple[Goal, float], bool, bool]:
    return (yield goal, deadline)


def _seconds_until(moment: float) -> float:
    return min(max(0.0, moment - monotonic()), threading.TIMEOUT_MAX)


class Background:
    """The waiter of one engine's flights. It has no threads until the first is parked."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.flights: dict[Flight, None] = {}
        """Those that have not ended, oldest first."""
        self.workers = _Workers()
        self._alarm = math.inf  # no parked flight is due before this
        self._alarm_moved = threading.Event()
        self._watching = self._closed = False

    async def wait(self, engine: "Engine", goal: Goal, deadline: float) -> bool:
        return goal.done or await _suspend(goal, deadline)

    async def result(self, future: Future[T]) -> T:
        ended = Goal()

        def finish(_: object) -> None:
            with self.engine.lock:
                ended.finish()

        future.add_done_callback(finish)
        await self.wait(self.engine, ended, math.inf)
        return future.result()

    async def pause(self) -> None:
        """Other threads run anyway."""

    def set_alarm(self, deadline: float) -> None:
        """See that parked flights are looked at by `deadline`."""
        with self.engine.lock:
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
            with self.engine.lock:
                self._alarm_moved.clear()
                now, self._alarm = monotonic(), math.inf
                for flight in list(self.flights):
                    if flight.deadline <= now:
                        self.workers.submit(flight.resume)
                    else:
                        self._alarm = min(self._alarm, flight.deadline)

    def close(self, patience: float) -> None:
        """End the threads, once the engine has closed and so given every flight its fault."""
        with self.engine.lock:
            self._closed = True
            self._alarm_moved.set()
        self.workers.stop(patience)


class Flight:
    """Runs `coroutine`, whose `call` has `background` for its waiter, as far as it will go."""

    def __init__(
        self, background: Background, call: Call, coroutine: Coroutine[Any, Any, Any]
    ) -> None:
        self.call, self._background, self._coroutine = call, background, coroutine
        self.done = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.deadline = math.inf
        self._goal = Goal()
        self._turn = threading.Lock()  # held by the thread that advances the flight
        self._pin = contextlib.ExitStack()
        self._callbacks: list[Job] = []
        background.flights[self] = None
        with self._turn:
            self._step(None)
            self._advance(None)

    def join(self, until: float = math.inf) -> bool:
        """Drive on this thread until the flight ends. False if `until` came first."""
        if not self.done and self._turn.acquire(timeout=_seconds_until(until)):
            self._advance_and_release(until)
        return self.done

    def resume(self) -> None:
        self._turn.acquire()
        self._advance_and_release(None)

    def when_done(self, callback: Job) -> None:
        """Call back now if the flight has ended, or else on the thread that ends it."""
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
            self._turn.release()
        self._call_back()

    def _advance(self, until: float | None) -> None:
        """Go on while goals are reached, driving the engine up to `until`, if that is given."""
        progress = self._background.engine.progress
        try:
            while not self.done:
                if until is not None:
                    progress.block(self._goal, min(self.deadline, until))
                reached = self._goal.done
                if not reached and monotonic() < self.deadline:
                    return
                self._step(reached)
        finally:
            if not self.done:
                self._park()

    def _step(self, reached: bool | None) -> None:
        try:
            self._goal, self.deadline = self._coroutine.send(reached)
            return
        except StopIteration as stop:
            self.value = stop.value
        except BaseException as error:
            self.error = error
        self.done = True
        del self._background.flights[self]
        if self.error and not isinstance(self.error, Exception):
            raise self.error

    def _park(self) -> None:
        background = self._background
        background.set_alarm(self.deadline)
        self._pin.enter_context(background.engine.progress.pinned())
        with background.engine.lock:
            self._goal.wake = self._wake
            if self._goal.done:
                self._wake()

    def _wake(self) -> None:
        self._background.workers.submit(self.resume)

    def _unpark(self) -> None:
        with self._background.engine.lock:
            self._goal.wake = None
        self._pin.close()


class _Workers:
    """Threads of which one is always idle, since a job may wait for one that comes after it."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.submit: Callable[[Job], None] = self._jobs.put
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)  # counts the idle threads beyond the one

    def start(self) -> None:
        thread = threading.Thread(target=self._work, name="ringcomm-background", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _work(self) -> None:
        while job := self._jobs.get():
            if not self._idle.acquire(blocking=False):
                with contextlib.suppress(RuntimeError):  # no new threads as Python exits
                    self.start()
            job()
            del job  # it holds the caller's arrays
            self._idle.release()
        self._jobs.put(None)

    def stop(self, patience: float) -> None:
        self._jobs.put(None)
        deadline = monotonic() + patience
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(_seconds_until(deadline))
