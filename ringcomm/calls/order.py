"""The order of an async group's calls.

1. Calls match in the order in which their methods were called. A coroutine touches nothing until it
   starts, so when one does, those that were made before it and have not started do so first.
2. Collectives without a key come from one task at a time, since two tasks may interleave
   differently on each rank.
"""

import weakref
from collections import deque
from collections.abc import Coroutine
from contextvars import ContextVar
from operator import attrgetter
from types import CoroutineType
from typing import Any

from ringcomm.engine import Communicator, Request, Site, locate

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

    forcing = False
    """Whether a call is being made to start. It must then suspend as soon as it has."""

    def __init__(self) -> None:
        try:
            self.seen, self.made = _unused.pop()
        except IndexError:
            self.seen, self.made = ContextVar("last_collective", default=0), 0
        """`seen` is the last collective that this task, or those that led to it, have made."""
        self.started = self.last_collective = self.made
        self.unstarted: deque[weakref.ref[Any]] = deque()
        """The coroutines with the numbers after `started`."""
        self.unfinished: dict[int, tuple[Site, weakref.ref[Any]]] = {}
        """The coroutine or the request of each collective without a key."""

    def __del__(self) -> None:
        _unused.append((self.seen, self.made))

    def start_through(self, number: int) -> None:
        """Start the calls up to that one. One that has been closed or dropped takes no place."""
        while self.started < number:
            coroutine = self.unstarted[0]()
            if coroutine is None or coroutine.cr_frame is None:
                self.started += 1
                self.unstarted.popleft()
                self.unfinished.pop(self.started, None)
                continue
            self.forcing = True
            try:
                coroutine.send(None)
            finally:
                self.forcing = False

    def next_collective(self, comm: Communicator | None, site: Site) -> int:
        """The number of a collective without a key. Raises if another task's is unfinished."""
        if (seen := self.seen.get()) != self.last_collective and comm and not comm.fault:
            for number, (theirs, call) in reversed(self.unfinished.copy().items()):
                if number <= seen:
                    break
                if _is_unfinished(call()):
                    text = (
                        f"made a collective at {locate(site)} while another task's, at"
                        f" {locate(theirs)}, was unfinished. Ranks could start the two in"
                        " different orders: give the calls of each task a key= of their own"
                    )
                    comm.abort(text)
                    raise RuntimeError(f"This task {text}")
        self.last_collective = self.made = number = self.made + 1
        self.seen.set(number)
        return number

    def note_request(self, number: int, site: Site, request: Request[Any]) -> None:
        """A collective that `group.start` has begun counts until its request is dropped."""
        unfinished = self.unfinished
        unfinished[number] = site, weakref.ref(request, lambda _: unfinished.pop(number, None))


def _is_unfinished(call: Any) -> bool:
    """A call that has ended still counts until the task that waits for it has gone on."""
    if isinstance(call, Request):
        return not call.ended or call.awaiters > 0
    return call is not None and call.cr_frame is not None
