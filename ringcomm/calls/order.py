"""The order of an async group's calls.

1. Calls match in the order in which their methods were called. A coroutine touches nothing until it
   starts, so when one does, those that were made before it and have not started do so first.
2. Collectives without a key come from one task at a time, since two tasks may interleave
   differently on each rank.

Any thread may make a call, as for `asyncio.run_coroutine_threadsafe`. So a number is checked and
taken with no function call in between, since Python only changes threads after one.
"""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from types import CoroutineType
from typing import Any, TypeVar

from ringcomm.engine import (
    BRIEF_SPIN,
    Communicator,
    Request,
    Site,
    locate,
    next_turn,
    pause,
    until_ended,
)
from ringcomm.support.system import monotonic

T = TypeVar("T")
_unused: list[tuple[ContextVar[int], int]] = []
"""The variables of groups that are gone, with their last numbers. A task never forgets one."""


class Ordered:
    """The coroutine of a call. Unlike a native one, it can be awaited after it was made to start.

    It passes for a native one, and each of its methods is that of `inner`.
    """

    __slots__ = ("__weakref__", "inner")
    inner: Coroutine[Any, Any, Any]
    __await__ = property(attrgetter("inner.__await__"))
    send = property(attrgetter("inner.send"))
    throw = property(attrgetter("inner.throw"))
    close = property(attrgetter("inner.close"))
    __class__ = property(lambda self: CoroutineType)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __repr__(self) -> str:
        return repr(self.inner)


Coroutine.register(Ordered)


class Order:
    """Calls are numbered as they are made."""

    def __init__(self) -> None:
        self.forcing = False
        """Whether a call is being made to start. It must then suspend as soon as it has."""
        try:
            self.seen, self.made = _unused.pop()
        except IndexError:
            self.seen, self.made = ContextVar("last_collective", default=0), 0
        """`seen` is the last collective that this task, or those that led to it, have made."""
        self.started = self.made
        self.newest: Callable[[], Any] = lambda: None
        """The coroutine with the number `made`."""
        self._older: deque[Callable[[], Any]] = deque()
        """The coroutines between `started` and that one."""
        self.unfinished: dict[int, tuple[weakref.ref[Any] | None, Site]] = {}
        """By number, the collectives without a key that have started and did not end at once."""
        self._latest = 0
        """The highest number that `unfinished` has had."""

    def __del__(self) -> None:
        _unused.append((self.seen, self.made))

    def add(
        self, number: int, coroutine: Any, comm: Communicator | None, site: Site | None
    ) -> bool:
        """Add a call while others have not ended. False if another thread has taken its number.

        A collective without a key gives its `site`.
        """
        try:
            if site:
                self.refuse_conflict(comm, site)
        except RuntimeError:
            coroutine.close()
            raise
        newest = weakref.ref(coroutine)
        if self.made >= number:
            coroutine.close()
            return False
        older, self.newest, self.made = self.newest, newest, number
        if number > self.started + 1:
            self._older.append(older)
        return True

    def refuse_conflict(self, comm: Communicator | None, site: Site) -> None:
        """Raise, and fail the group, if another task's collective is unfinished."""
        if comm and not comm.fault and (theirs := self._conflict()):
            text = (
                f"made a collective at {locate(site)} while another task's, at {locate(theirs)},"
                " was unfinished. Ranks could start the two in different orders: give the calls"
                " of each task a key= of their own"
            )
            comm.abort(text)
            raise RuntimeError(f"This task {text}")

    def _conflict(self) -> Site | None:
        seen = self.seen.get()
        for number in range(self.made, max(seen, self.started), -1):
            if number > self.started:  # the loop's thread may have started it meanwhile
                call = self.newest if number == self.made else self._older[number - self.made]
                if site := _site_of_collective(call()):
                    return site
        unfinished = self.unfinished.copy() if self._latest > seen else {}  # finalizers change it
        for number, (held, site) in reversed(unfinished.items()):
            if number <= seen:
                break
            if held is None or _is_unfinished(held()):
                return site
            self.unfinished.pop(number, None)
        return None

    async def take_turn(self, number: int) -> asyncio.CancelledError | None:
        """The call with that number starts, so those before it do first.

        Those in tasks get the chance to do so themselves, since a task that has been cancelled only
        then closes its call. Returns this call's own cancellation meanwhile, for once it has begun.
        """
        cancellation = None
        if self.started + 1 < number:
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError as error:
                cancellation = error
            self.start_through(number - 1)
        self._pass()
        return cancellation

    def start_through(self, number: int) -> None:
        """Start the calls up to that one. One that has been closed or dropped takes no place."""
        while self.started < number:
            coroutine = (self._older[0] if self._older else self.newest)()
            if coroutine is None or coroutine.cr_frame is None:
                self._pass()
                continue
            self.forcing = True
            try:
                coroutine.send(None)
            finally:
                self.forcing = False

    def _pass(self) -> None:
        self.started += 1
        if self._older:
            self._older.popleft()

    def note_request(self, site: Site, request: Request[T]) -> Request[T]:
        """A collective that `group.start` has begun counts until its request is dropped."""
        self.started = self.made = self._latest = number = self.made + 1
        self.seen.set(number)
        unfinished = self.unfinished
        unfinished[number] = weakref.ref(request, lambda _: unfinished.pop(number, None)), site
        return request

    async def suspend_if_forced(self) -> None:
        if self.forcing:
            await asyncio.sleep(0)

    async def wait(
        self, number: int, site: Site | None, comm: Communicator, request: Request[Any] | None
    ) -> None:
        """For a call that has started: wait for its `request`, and let other tasks run if due.

        A collective without a key gives its `site`. A message is given up as soon as its task is
        cancelled, or a receive that is made right after that would get the next but one.
        """
        if site:
            self.unfinished[number], self._latest = (None, site), number
        on_cancel = None
        if request and request.partner is not None:
            on_cancel = partial(_cancel, request)
        try:
            if self.forcing:
                await asyncio.sleep(0)
            elif self.made != self.started:
                if site and request and comm.progress.spins:  # so that the next may end inline
                    comm.progress.spin(request, monotonic() + 2 * BRIEF_SPIN)
                await next_turn(on_cancel)
            if request:
                await until_ended(comm.progress, request, self.made == self.started, on_cancel)
            if monotonic() > comm.progress.pause_due:
                await pause(comm.progress, on_cancel)
        finally:
            self.unfinished.pop(number, None)


def _cancel(request: Request[Any]) -> None:
    request.abandon_soon(asyncio.CancelledError())


def _site_of_collective(coroutine: Any) -> Site | None:
    """Of one that has not started. Noting this for each call would cost more than looking."""
    arguments = frame.f_locals if (frame := coroutine and coroutine.cr_frame) else {}
    return arguments.get("site") if arguments.get("key") is None else None


def _is_unfinished(request: Request[Any] | None) -> bool:
    """A call that has ended still counts until the task that waits for it has gone on."""
    return request is not None and (not request.ended or request.awaiters > 0)
