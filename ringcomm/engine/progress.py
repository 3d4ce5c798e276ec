"""Making progress: by a waiting caller, by that caller's event loop, or by the engine's thread.

A hand-off between threads costs more than a small collective. So a caller makes progress itself,
and spins briefly before it sleeps. The engine's thread takes over once no caller has done so for a
while, which is how a rank that is busy elsewhere still takes in messages.
"""

import asyncio
import contextlib
import contextvars
import functools
import math
import threading
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import numpy as np

from ringcomm.engine.request import EngineRequest
from ringcomm.support import system
from ringcomm.support.event import Event
from ringcomm.support.signals import handlers
from ringcomm.support.system import monotonic
from ringcomm.transport.poller import Doorbell, Poller

SLICE = 0.002
"""About the longest that the engine keeps an event loop from its other tasks."""
_LOOP_ITERATIONS = 2
"""What the loop gets after a whole slice. A timer or a socket needs two to run its task."""
_SPIN = 0.0003
_STAND_BY = 0.02
_DEFERRED_SECONDS = 0.0005


class Resumable(Protocol):
    def resume(self) -> None: ...


class Progress:
    def __init__(self, poller: Poller, spins: bool, oversubscribed: bool) -> None:
        self.poller, self.clock = poller, poller.clock
        self.lock = threading.RLock()
        """Guards all of the engine. Callbacks run with it held, and may call its methods."""
        self.crash: Callable[[BaseException], None] = lambda error: None
        """Called if an exception interrupts the engine, whose state cannot then be trusted."""
        self.closed = self.inherited = False
        # Overflow gives inf, as on a GPU, whatever `np.seterr` says on the calling thread.
        arithmetic = contextvars.Context()
        arithmetic.run(np.seterr, all="ignore")
        self.quietly = arithmetic.run
        self.spins = spins and poller.real_time
        self._spin = _SPIN if self.spins else 0.0
        self.yield_after = 0.0 if oversubscribed else 0.00002
        """How long a caller spins before it offers its core to others between tries."""
        self._deferred: dict[Resumable, None] = {}
        self.poll_due = 0.0
        """When a caller must next `poll_now`, because calls that end inline do not poll."""
        self._visits = 0
        self._blocked: set[int] = set()  # threads
        self._pins = 0
        self._thread_waits = False
        self._doorbells: list[Doorbell] = []
        self._sleepers: dict[Doorbell, int] = {}  # with their threads
        self._idle = threading.Condition(self.lock)
        self._wake_thread = Event()
        self._thread: threading.Thread | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._iterations_owed = 0
        self.loop_waiters = 0
        self.woken = EngineRequest()
        """Ends when a task on the loop has been woken, which should then run without delay."""

    def poll(self) -> bool:
        """Do a bounded amount of whatever can be done now. False if there was nothing."""
        with self.lock:
            if self.closed:
                return False
            try:
                if not self._deferred:
                    return self.poller.dispatch()
                self._resume_deferred()  # first, so that their receives are posted in time
                self.poller.dispatch()
                if self._deferred:
                    self.poller.wake()
            except BaseException as error:
                self.crash(error)
                if not isinstance(error, Exception):
                    raise
            return True

    def defer(self, work: Resumable) -> None:
        """Resume `work` in a later `poll`."""
        self._deferred[work] = None
        self.poller.wake()

    def _resume_deferred(self) -> None:
        stop = self.clock() + _DEFERRED_SECONDS
        while self._deferred and self.clock() <= stop:
            del self._deferred[work := next(iter(self._deferred))]
            work.resume()

    def spin(self, request: EngineRequest, until: float) -> bool:
        """Poll while there is work, and a moment longer. True if `request` has ended."""
        poll = self.poll
        self._visits += 1
        idle_since = monotonic()
        while True:
            worked = poll()
            if request.done:
                return True
            now = monotonic()
            if worked:
                idle_since = now
            elif now - idle_since >= self._spin:
                return False
            elif now - idle_since >= self.yield_after:
                system.yield_cpu()
            if now >= until:
                self._iterations_owed = _LOOP_ITERATIONS
                return False

    def poll_now(self, now: float) -> None:
        """Poll in the place of the thread, which then stays out of the way."""
        self.poll_due = now + _STAND_BY / 2
        self._visits += 1
        self.poll()

    def may_spin_inline(self) -> bool:
        """Whether a call may wait for one peer alone, because nothing else needs the engine."""
        return self.spins and not (self.loop_waiters or self._pins)

    def _arm(self, change: int) -> None:
        with self.lock:
            if not self.closed:
                self.poller.arm(change)
                if self._deferred:
                    self.poller.wake()

    # Blocking callers

    def block(self, request: EngineRequest, deadline: float) -> bool:
        """Make progress on this thread until `request` ends. False if the deadline came first."""
        self._blocked.add(thread := threading.get_ident())
        try:
            # Signal handlers may only run during the sleep, which is brief if there is work.
            while not (request.done or self.spin(request, min(deadline, monotonic() + _STAND_BY))):
                if monotonic() >= deadline:
                    return False
                self._sleep(request, deadline)
            return True
        finally:
            self._blocked.discard(thread)
            if self._thread_waits:
                self._wake_thread.set()

    def _sleep(self, request: EngineRequest, deadline: float) -> None:
        with self.lock:
            if request.done or self.closed:
                return
            doorbell = self._doorbells.pop() if self._doorbells else Doorbell()
            self._sleepers[doorbell] = threading.get_ident()
            request.wake = doorbell.ring
            self._arm(1)
            sleep = self.poller.sleeper(doorbell)
        try:
            handlers.allow(sleep, None if deadline == math.inf else max(0, deadline - monotonic()))
        finally:
            with self.lock:
                self._arm(-1)
                request.wake = None
                doorbell.readable()
                self._wake_up(doorbell)

    def _wake_up(self, doorbell: Doorbell) -> None:
        self._idle.notify_all()
        del self._sleepers[doorbell]
        self._doorbells.append(doorbell)

    def refuse_nesting(self) -> None:
        """Raise if this thread is inside the engine, whose state is then half changed."""
        if self.lock._is_owned():  # type: ignore[attr-defined]
            raise RuntimeError(
                "this call was made in the middle of another, as a signal handler's is: have the"
                " handler set a flag, and make the call once the other has returned"
            )

    def recover(self, error: BaseException) -> None:
        """Let go of what this thread still holds, after `error` has left a blocking call."""
        release_all(self.lock)
        with self.lock:
            self._blocked.discard(thread := threading.get_ident())
            self._wake_thread.set()
            for doorbell in [each for each, owner in self._sleepers.items() if owner == thread]:
                self._wake_up(doorbell)
                self.crash(error)

    def disown(self) -> None:
        """In a forked child, never touch the links or the shared memory again."""
        self.closed = self.inherited = True
        self.lock, self._wake_thread, self._loop = threading.RLock(), Event(), None
        self._idle, self._sleepers = threading.Condition(self.lock), {}

    # Event loops

    def add_loop_waiter(self, loop: asyncio.AbstractEventLoop) -> bool:
        """Have `loop` make progress for a task that waits. False if the thread has to instead."""
        if self._loop is loop or self._watch(loop):
            self.loop_waiters += 1
            if self.loop_waiters == 1:
                self._arm(1)
            return True
        self.pin(1)
        return False

    def remove_loop_waiter(self, by_loop: bool) -> None:
        if not by_loop:
            self.pin(-1)
            return
        self.loop_waiters -= 1
        if not self.loop_waiters:
            self._arm(-1)
        if self.closed:
            self.unwatch()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> bool:
        with self.lock:
            if self.closed or (self._loop and not self._loop.is_closed()):
                return False
            if (fd := self.poller.descriptor()) is None:
                return False
            # The loop gets a descriptor of its own, which stays valid until it lets go of it.
            watched = system.Duplicate(fd)
            try:
                loop.add_reader(watched.fileno(), self._on_ready)
            except NotImplementedError:
                return False
            if self.loop_waiters:  # they were on a loop that has been closed
                self._arm(-1)
            self._loop, self._watched, self.loop_waiters = loop, watched, 0
            return True

    def _on_ready(self) -> None:
        if not self.loop_waiters or self.closed:
            self.unwatch()
        elif self._iterations_owed:
            self._iterations_owed -= 1
        else:
            self.woken.done = False
            self._arm(-1)
            try:
                self.spin(self.woken, monotonic() + SLICE)
            finally:
                self._arm(1)

    def unwatch(self) -> None:
        """Let the running loop go, if it is the one that makes progress."""
        if self._loop and self._loop is asyncio._get_running_loop():
            self._loop.remove_reader(self._watched.fileno())
            self._watched.close()
            self._loop = None

    # The thread

    def start(self) -> None:
        self._doorbells.append(Doorbell())  # now, or an idle group would open sockets later on
        self._thread = threading.Thread(target=self._stand_by, name="ringcomm-engine", daemon=True)
        self._thread.start()

    def pin(self, change: int) -> None:
        """Between `pin(1)` and `pin(-1)` the thread makes progress, even if a caller does."""
        with self.lock:
            self._pins += change
        if change > 0:
            self._wake_thread.set()

    def _stand_by(self) -> None:
        never = EngineRequest()
        while not self.closed:
            visits = self._visits
            self._wake_thread.wait(_STAND_BY)
            if self._visits == visits and not self._pins:
                self._wait_for_blocked_callers()
            self._wake_thread.clear()
            while not self.closed and (self._pins or self._unattended_since(visits)):
                if not self.poll():
                    self._sleep(never, math.inf)

    def _wait_for_blocked_callers(self) -> None:
        """While a blocking caller sleeps on the links, there is no need to keep looking."""
        self._thread_waits = True
        if self._blocked:
            self._wake_thread.wait()
        self._thread_waits = False

    def _unattended_since(self, visits: int) -> bool:
        return self._visits == visits and not self._blocked

    def interrupt(self) -> None:
        """Wake every sleeper. Needs the lock."""
        self._wake_thread.set()
        for doorbell in self._sleepers:
            doorbell.ring()

    def stop(self) -> None:
        """Free the descriptors, once `closed` is set. Waits for the sleepers to wake."""
        if self._thread:
            self._thread.join()
        with self._idle, contextlib.closing(self.poller):
            self._idle.wait_for(lambda: not self._sleepers)
            while self._doorbells:
                self._doorbells.pop().close()


def release_all(lock: "threading.RLock") -> None:
    """An exception from a trace function, as a `with` block ends, leaves its lock held."""
    with contextlib.suppress(RuntimeError):
        while True:
            lock.release()


class HasProgress(Protocol):
    progress: Progress


Locked = TypeVar("Locked", bound=HasProgress)
P = ParamSpec("P")
T = TypeVar("T")


def locked(method: Callable[Concatenate[Locked, P], T]) -> Callable[Concatenate[Locked, P], T]:
    """For the methods by which other code enters the engine. They must not raise on purpose."""

    @functools.wraps(method)
    def entered(self: Locked, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self.progress.lock:
            try:
                return method(self, *args, **kwargs)
            except BaseException as error:
                self.progress.crash(error)
                raise

    return entered
