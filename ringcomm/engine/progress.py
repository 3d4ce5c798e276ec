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
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import numpy as np

from ringcomm.engine.completion import Completion
from ringcomm.engine.workers import Workers
from ringcomm.support import system
from ringcomm.support.event import Event
from ringcomm.support.signals import held
from ringcomm.support.system import monotonic
from ringcomm.transport.link import Link
from ringcomm.transport.poller import Doorbell, Poller

SLICE = 0.002
"""About the longest that the engine keeps an event loop from its other tasks."""
STEP = 0.0005
"""About the longest that deferred work runs before the links are served."""
SPIN = 0.0002
"""How long a caller spins on the one flag or link that it needs, before it polls everything."""
BRIEF_SPIN = 0.00003
"""How long it does so if it has other things to do, or if other calls need the engine."""
_POLLING = 0.0003
_LOOP_ITERATIONS = 2
"""What the loop gets after a whole slice. A timer or a socket needs two to run its task."""
_STAND_BY, _PINNED_STAND_BY = 0.02, 0.001
_LONGEST_SLEEP = 86400.0
_WORKERS_END = 2.0

P = ParamSpec("P")
T = TypeVar("T")
_Sleeper = tuple[int, Completion]
"""A thread, and what it waits for."""


class Resumable(Protocol):
    def resume(self) -> None: ...


class Progress:
    # CPython is slower with every attribute of an object whose dict has 30, so some are slots.
    __slots__ = (
        *("__dict__", "__weakref__"),
        *("clock", "lock", "pause_due", "poll_due", "spins", "yield_cpu"),
    )

    def __init__(self, poller: Poller, spins: bool, oversubscribed: bool) -> None:
        self.poller, self.clock = poller, poller.clock
        self.lock = threading.RLock()
        """Guards all of the engine. Callbacks run with it held, and may call its methods."""
        self.is_inside: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        self.crash: Callable[[BaseException], None] = lambda error: None
        """Called if an exception interrupts the engine, whose state cannot then be trusted."""
        self.closed = self.inherited = False
        # Overflow gives inf, as on a GPU, whatever `np.seterr` says on the calling thread.
        arithmetic = contextvars.Context()
        arithmetic.run(np.seterr, all="ignore")
        self.quietly = arithmetic.run
        self.spins = spins and poller.real_time
        self.longest_spin = SPIN * self.spins
        self.yield_after = 0.0 if oversubscribed else 0.00002
        """How long a caller spins before it offers its core to others between tries."""
        self.yield_cpu = system.yield_cpu
        self._deferred: dict[Resumable, None] = {}
        self.poll_due = 0.0
        """When a caller must next `poll_now`, because calls that end inline do not poll."""
        self.pause_due = 0.0 if poller.real_time else math.inf
        """When a task whose calls end inline must next let other tasks run."""
        self.first_deadline = math.inf
        """No request that its caller has left to itself is due before this."""
        self.workers = Workers()
        self.submit: Callable[[Callable[[], object]], object] = self.workers.submit
        """Has a function called soon, outside the engine."""
        if not poller.real_time:
            self.submit = asyncio.get_running_loop().call_soon
        self._visits = self._pins = self._claims = 0
        self._thread_waits = False
        self._doorbells: list[Doorbell] = []
        self._sleepers: dict[_Sleeper, Doorbell] = {}
        self._closers: set[int] = set()
        self._idle = threading.Condition(self.lock)
        self._wake_thread = Event()
        self._thread: threading.Thread | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._iterations_owed = self.loop_waiters = self._loop_sleeps = 0
        self.woken = Completion()
        """Ends when a task on the loop has been woken, which should then run without delay."""

    # Entering the engine

    def enter(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` inside the engine. It must not raise on purpose."""
        with self.lock:
            try:
                return function(*args)
            except BaseException as error:
                self.crash(error)
                raise

    def shielded(self, function: Callable[[], T]) -> T:
        """As `enter`, with signal handlers held back so that none can interrupt the engine."""
        return held(self.enter, function)

    def recover(self) -> None:
        """Let go of what this thread still holds, after an exception has left a blocking call."""
        with contextlib.suppress(RuntimeError):  # one from a trace function may skip a release
            while True:
                self.lock.release()
        for sleeper in [each for each in [*self._sleepers] if each[0] == threading.get_ident()]:
            held(self._get_up, sleeper)

    def disown(self) -> None:
        """In a forked child, never touch the links or the shared memory again."""
        self.closed = self.inherited = True
        self.lock, self._wake_thread, self._loop = threading.RLock(), Event(), None
        self.is_inside = self.lock._is_owned  # type: ignore[attr-defined]
        self._idle, self._sleepers = threading.Condition(self.lock), {}

    # Polling

    def poll(self) -> bool:
        """Do a bounded amount of whatever can be done now. False if there was nothing."""
        with self.lock:
            if self.closed:
                return False
            try:
                worked = self.poller.dispatch()
                if not self._deferred:
                    return worked
                self.resume_deferred(self.clock() + STEP)
            except BaseException as error:
                self.crash(error)
                if not isinstance(error, Exception):
                    raise
            return True

    def poll_now(self) -> None:
        """Poll in the place of the thread, which then stays out of the way."""
        self.poll_due = self.clock() + (_PINNED_STAND_BY if self._pins else _STAND_BY) / 2
        self._visits += 1
        self.poll()

    def defer(self, work: Resumable) -> None:
        """Resume `work` at the end of a `poll`, where no link is in the middle of a frame."""
        if self.closed:
            self.submit(functools.partial(self.enter, work.resume))
        else:
            self._deferred[work] = None
            self.poller.wake()

    def resume_deferred(self, stop: float) -> None:
        while self._deferred and self.clock() <= stop:
            del self._deferred[work := next(iter(self._deferred))]
            work.resume()

    def listen(self, links: Sequence[Link], since: float, spin: float, atomic: bool) -> bool:
        """Spin on `links` alone, which is quicker than polling everything. True if frames came.

        With `atomic` only a frame that takes one step is received, and any other is left.
        """
        yield_after = self.yield_after
        while self.spins and links:
            for link in links:
                if not link.await_frame:
                    if link.poll():
                        return True
                elif link.await_frame() if yield_after else link.ready():
                    return link.receive(True) if atomic else link.poll()
            waited = monotonic() - since
            if waited > spin or waited > self.longest_spin or self._deferred:
                return False
            if waited >= yield_after:
                self.yield_cpu()
        return False

    def spin(self, completion: Completion, until: float) -> bool:
        """Poll while there is work, and a moment longer. True if `completion` needs no more."""
        idle_since = monotonic()
        while True:
            self._visits += 1
            worked = self.poll()
            if completion.ended or completion.errand:
                return True
            now = monotonic()
            if worked:
                idle_since = now
            elif now - idle_since >= _POLLING * self.spins:
                return False
            elif now - idle_since >= self.yield_after:
                self.yield_cpu()
            if now >= until:
                self._iterations_owed = _LOOP_ITERATIONS
                return False

    def _arm(self, change_of_loop: int = 0) -> None:
        """Count the sleepers anew, so that one which was interrupted cannot upset their number."""
        with self.lock:
            self._loop_sleeps += change_of_loop
            if not self.closed:
                self.poller.arm(len(self._sleepers) + self._loop_sleeps)
                if self._deferred:
                    self.poller.wake()

    def _limit_spin(self) -> None:
        is_shared = self.loop_waiters or self._pins or self._claims
        self.longest_spin = (BRIEF_SPIN if is_shared else SPIN) * self.spins

    # Blocking callers

    def block(self, completion: Completion, until: float, shield: bool) -> None:
        """Make progress on this thread until `completion` ends, or `until`.

        With `shield`, signal handlers only run during the sleep, which is brief if there is work.
        The caller must `recover` after an exception.
        """
        sleeper = threading.get_ident(), completion
        while not completion.ended:
            if sleep := (
                held(self._turn, sleeper, until) if shield else self._turn(sleeper, until)
            ):
                seconds = min(until, completion.deadline) - monotonic()
                sleep(max(0, min(seconds, _LONGEST_SLEEP)))
            elif not completion.ended:
                completion.attend()
                if monotonic() >= until:
                    return
        if sleeper in self._sleepers:
            held(self._get_up, sleeper) if shield else self._get_up(sleeper)

    def sleep_of(self, thread: int) -> tuple[object, int]:
        return next((each for own, each in self._sleepers if own == thread), None), self._visits

    def _turn(self, sleeper: _Sleeper, until: float) -> Callable[[float | None], None] | None:
        """Spin, and then return the function to sleep in, unless the caller has things to do."""
        self._get_up(sleeper)
        until = min(until, sleeper[1].deadline)
        if self.spin(sleeper[1], min(until, monotonic() + _STAND_BY)) or monotonic() >= until:
            return None
        return self.enter(self._lie_down, sleeper)

    def _lie_down(self, sleeper: _Sleeper) -> Callable[[float | None], None] | None:
        if (completion := sleeper[1]).ended or completion.errand:
            return None
        doorbell = self._doorbells.pop() if self._doorbells else Doorbell()
        self._sleepers[sleeper] = doorbell
        completion.wakers += (doorbell.ring,)
        if self.closed:  # another thread will end it
            return functools.partial(system.wait_for_io, [doorbell.fileno()], ())
        self._arm()
        return self.poller.sleeper(doorbell)

    def _get_up(self, sleeper: _Sleeper) -> None:
        if sleeper in self._sleepers:
            with self.lock:
                self._doorbells.append(doorbell := self._sleepers.pop(sleeper))
                self._idle.notify_all()
                self._arm()
                sleeper[1].forget(doorbell.ring)
                doorbell.readable()
                if self.closed:
                    self._doorbells.pop().close()
            if self._thread_waits:
                self._wake_thread.set()

    # Event loops

    def add_loop_waiter(self, loop: asyncio.AbstractEventLoop) -> bool:
        """Have `loop` make progress for a task that waits. False if the thread has to instead."""
        if self._loop is loop or self._watch(loop):
            self.loop_waiters += 1
            if self.loop_waiters == 1:
                self._arm(1)
                self._limit_spin()
            return True
        self.claim(1)
        return False

    def remove_loop_waiter(self, by_loop: bool) -> None:
        if not by_loop:
            self.claim(-1)
            return
        self.loop_waiters -= 1
        if not self.loop_waiters:
            self._arm(-1)
            self._limit_spin()
        if self.closed:
            self.unwatch()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> bool:
        with self.lock:
            if self.closed or (self._loop and not self._loop.is_closed()):
                return False
            if (fd := self.poller.descriptor()) is None:
                return False
            # The loop gets a descriptor of its own, which stays valid until it lets go of it.
            watched = system.duplicate(fd)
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
            self.woken.ended = False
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
        """Between `pin(1)` and `pin(-1)` the thread takes over as soon as callers stop polling."""
        self._pins += change
        self._limit_spin()
        if self._pins == change:
            self.poll_due = 0.0
            self._wake_thread.set()

    def claim(self, change: int) -> None:
        """Between `claim(1)` and `claim(-1)` the thread makes progress even if a caller does."""
        with self.lock:
            self._claims += change
            self._limit_spin()
        if change > 0:
            self._wake_thread.set()

    def _stand_by(self) -> None:
        sleeper = threading.get_ident(), Completion()
        while not self.closed:
            visits = self._visits
            self._wake_thread.wait(_PINNED_STAND_BY if self._pins else _STAND_BY)
            # While a blocking caller sleeps on the links, there is no need to keep looking.
            self._thread_waits = True
            if self._visits == visits and self._sleepers and not self._claims:
                self._wake_thread.wait()
            self._thread_waits = False
            self._wake_thread.clear()
            while not self.closed and (
                self._claims or (self._visits == visits and not self._sleepers)
            ):
                if not self.poll() and (sleep := self.enter(self._lie_down, sleeper)):
                    sleep(0 if self.closed else None)
                    self._get_up(sleeper)

    def close(self) -> None:
        """End what is deferred, which has had its fault, and wake every sleeper. Needs the lock."""
        self.resume_deferred(math.inf)
        self.closed = True
        self._wake_thread.set()
        for doorbell in self._sleepers.values():
            doorbell.ring()

    def note_closer(self) -> None:
        """This thread will wait for `stop`. If it is in a signal handler, it may be a sleeper."""
        self._closers.add(threading.get_ident())

    def stop(self) -> None:
        """After `close`, free the threads and the descriptors. Waits for the sleepers to wake."""
        if loop := self._loop:
            with contextlib.suppress(RuntimeError):  # it has closed
                loop.call_soon_threadsafe(self.unwatch)
        self.workers.close(_WORKERS_END)
        if self._thread:
            self._thread.join()
        with self._idle, contextlib.closing(self.poller):
            self._idle.wait_for(
                lambda: all(thread in self._closers for thread, _ in self._sleepers), _WORKERS_END
            )
            while self._doorbells:
                self._doorbells.pop().close()


def refuse_nesting() -> RuntimeError:
    """The error for a thread that is inside the engine, whose state is then half changed."""
    return RuntimeError(
        "this call was made in the middle of another, as a signal handler's is: have the"
        " handler set a flag, and make the call once the other has returned"
    )


class HasProgress(Protocol):
    progress: Progress


Locked = TypeVar("Locked", bound=HasProgress)


def locked(method: Callable[Concatenate[Locked, P], T]) -> Callable[Concatenate[Locked, P], T]:
    """For the methods by which other code enters the engine. They must not raise on purpose."""

    @functools.wraps(method)
    def entered(self: Locked, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.progress.enter(functools.partial(method, self, *args, **kwargs))

    return entered
