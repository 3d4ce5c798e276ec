"""Who drives the engine: a waiting caller, that caller's event loop, or a thread of last resort.

A hand-off between threads costs more than a small collective, so a caller drives the engine
itself, and polls briefly before it sleeps. The thread stands by, and takes over once no caller has
driven for a while. That is how a rank that is busy elsewhere still takes in messages.
"""

import asyncio
import contextlib
import math
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ringcomm.algorithms.selection import Topology
from ringcomm.engine.goal import Goal
from ringcomm.support import system
from ringcomm.support.system import monotonic
from ringcomm.transport.poller import Doorbell

if TYPE_CHECKING:
    from ringcomm.engine.core import Engine

SLICE = 0.002
"""The longest that the engine keeps an event loop from its other tasks, give or take a turn."""
_HOPS = 2
"""Turns that the loop gets after a whole slice: a timer or a socket takes two to run its task."""
_SPIN = 0.0003
_STAND_BY = 0.02


class Progress:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._sprints = engine.settings.spin and engine.poller.real_time
        oversubscribed = Topology.of(engine.settings.places).oversubscribed
        self._spin = _SPIN if self._sprints and not oversubscribed else 0.0
        self._visits = 0
        self._turn_due = 0.0
        self._blocked: set[Goal] = set()
        self._pins = 0
        self._dozing = False
        self._bells: list[Doorbell] = []
        self._ringing: set[Doorbell] = set()
        self._idle = threading.Condition(engine.lock)
        self._kick = threading.Event()
        self._thread: threading.Thread | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._turns_owed = 0
        self.loop_waiters = 0
        self.woken = Goal()
        """Reached when a task on the loop has been woken, which should then run without delay."""

    def hurry(self, goal: Goal, until: float) -> bool:
        """Drive while there is work, and a moment longer. True if `goal` was reached."""
        turn = self._engine.turn
        self._visits += 1
        patience = monotonic() + self._spin
        while True:
            worked = turn()
            if goal.done:
                return True
            now = monotonic()
            if worked:
                patience = now + self._spin
            elif now >= patience:
                return False
            else:
                system.yield_cpu()
            if now >= until:
                self._turns_owed = _HOPS
                return False

    def may_sprint(self, waiters: int = 0) -> bool:
        """Whether nobody needs the engine but those `waiters` on the loop. Needs the lock."""
        return self._sprints and self.loop_waiters <= waiters and not self._pins

    def begin_sprint(self, now: float) -> bool:
        """As `may_sprint`. A sprint reads only its own links, so the others get a turn at times."""
        if not self.may_sprint():
            return False
        if now > self._turn_due:
            self._turn_due = now + _STAND_BY / 2
            self._visits += 1
            self._engine.poller.dispatch()
        return True

    # Blocking callers

    def block(self, goal: Goal, deadline: float) -> bool:
        """Drive on this thread until `goal` is reached, or the deadline."""
        self._blocked.add(goal)
        try:
            while not (goal.done or self.hurry(goal, deadline)):
                if monotonic() >= deadline:
                    return False
                self._sleep(goal, deadline)
            return True
        finally:
            self._blocked.discard(goal)
            if self._dozing:
                self._kick.set()

    def _sleep(self, goal: Goal, deadline: float) -> None:
        engine = self._engine
        with engine.lock:
            if goal.done or engine.closed:
                return
            bell = self._bells.pop() if self._bells else Doorbell()
            self._ringing.add(bell)
            goal.wake = bell.ring
            sleep = engine.poller.sleeper(bell)
        try:
            sleep(None if deadline == math.inf else max(0.0, deadline - monotonic()))
        finally:
            with engine.lock:
                goal.wake = None
                bell.readable()
                self._ringing.remove(bell)
                self._bells.append(bell)
                self._idle.notify_all()

    # Event loops

    def enlist(self, loop: asyncio.AbstractEventLoop) -> bool:
        """Have `loop` drive until `discharge`. False if it cannot, and so the thread does."""
        if self._loop is loop or self._watch(loop):
            self.loop_waiters += 1
            return True
        with self._engine.lock:
            self.pin(1)
        return False

    def discharge(self, by_loop: bool) -> None:
        if not by_loop:
            with self._engine.lock:
                self.pin(-1)
            return
        self.loop_waiters -= 1
        if self._engine.closed:
            self.unwatch()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> bool:
        with self._engine.lock:
            if self._engine.closed or (self._loop and not self._loop.is_closed()):
                return False
            if (fd := self._engine.poller.descriptor()) is None:
                return False
            # The loop gets a descriptor of its own, which stays valid until it lets go of it.
            watched = system.Duplicate(fd)
            try:
                loop.add_reader(watched.fileno(), self._on_ready)
            except NotImplementedError:
                return False
            self._loop, self._watched, self.loop_waiters = loop, watched, 0
            return True

    def _on_ready(self) -> None:
        if not self.loop_waiters or self._engine.closed:
            self.unwatch()
        elif self._turns_owed:
            self._turns_owed -= 1
        else:
            self.woken.done = False
            self.hurry(self.woken, monotonic() + SLICE)

    def unwatch(self) -> None:
        """Let the running loop go, if it is the one that drives."""
        if self._loop and self._loop is asyncio._get_running_loop():
            self._loop.remove_reader(self._watched.fileno())
            self._watched.close()
            self._loop = None

    # The thread

    def start(self) -> None:
        self._bells.append(Doorbell())  # now, or an idle group would open sockets some time later
        self._thread = threading.Thread(target=self._stand_by, name="ringcomm-engine", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Have the thread drive meanwhile, without waiting to see whether a caller does."""
        with self._engine.lock:
            self.pin(1)
        try:
            yield
        finally:
            with self._engine.lock:
                self.pin(-1)

    def pin(self, change: int) -> None:
        """Enter `pinned` with 1 or leave it with -1, for those who hold the lock."""
        self._pins += change
        if change > 0:
            self._kick.set()

    def _stand_by(self) -> None:
        engine, never = self._engine, Goal()
        while not engine.closed:
            visits = self._visits
            self._kick.wait(_STAND_BY)
            if self._visits == visits and not self._pins:
                self._doze()
            self._kick.clear()
            while not engine.closed and (self._pins or self._unattended_since(visits)):
                if not engine.turn():
                    self._sleep(never, math.inf)

    def _doze(self) -> None:
        """While a blocking caller sleeps on the links, there is no need to keep looking."""
        self._dozing = True
        if self._blocked:
            self._kick.wait()
        self._dozing = False

    def _unattended_since(self, visits: int) -> bool:
        return self._visits == visits and not self._blocked

    def interrupt(self) -> None:
        """Wake every sleeper. Needs the lock."""
        self._kick.set()
        for bell in self._ringing:
            bell.ring()

    def stop(self) -> None:
        if self._thread:
            self._thread.join()
        with self._idle:
            self._idle.wait_for(lambda: not self._ringing)
            while self._bells:
                self._bells.pop().close()
