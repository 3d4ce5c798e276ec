"""Finding the links that are ready, and sleeping until one is."""

import contextlib
import selectors
import socket
from collections.abc import Callable
from functools import partial
from typing import Protocol

from ringcomm.support import system
from ringcomm.support.system import READABLE, WRITABLE, monotonic


class Source(Protocol):
    def fileno(self) -> int: ...
    def readable(self) -> None: ...
    def writable(self) -> None: ...


class Alarm(Source, Protocol):
    """A source that is readable from `ring` until `readable` is called."""

    def ring(self) -> None: ...
    def close(self) -> None: ...


class Poller(Protocol):
    """All that an engine knows of the system under it, so that a simulation can stand in."""

    clock: Callable[[], float]
    real_time: bool
    """Whether anything can arrive while a caller spins."""

    def new_alarm(self) -> Alarm: ...
    def add(self, source: Source) -> None: ...
    def remove(self, source: Source) -> None: ...
    def want_write(self, source: Source, wanted: bool) -> None: ...
    def close(self) -> None: ...

    def dispatch(self) -> bool:
        """Serve every source that is ready now. False if none was."""

    def descriptor(self) -> int | None:
        """One descriptor that is readable whenever a source is ready, if this system has such."""

    def sleeper(self, doorbell: "Doorbell") -> Callable[[float | None], None]:
        """A function, to call with no lock held, that waits for a source or for `doorbell`."""


def new_poller() -> Poller:
    return _Epoll() if system.HAS_EPOLL else _Select()


class Doorbell:
    """Wakes whoever polls it, from any thread."""

    def __init__(self) -> None:
        self._in, self._out = map(system.private, socket.socketpair())
        self._in.setblocking(False)
        self._out.setblocking(False)
        self._rung = False

    def ring(self) -> None:
        if not self._rung:
            self._rung = True
            self._out.send(b"\0")

    def fileno(self) -> int:
        return self._in.fileno()

    def readable(self) -> None:
        if self._rung:
            with contextlib.suppress(BlockingIOError):
                self._in.recv(64)
                self._rung = False

    def writable(self) -> None:
        """A doorbell is never polled for writing."""

    def close(self) -> None:
        self._in.close()
        self._out.close()


class _Real:
    clock: Callable[[], float] = monotonic
    real_time = True

    def new_alarm(self) -> Alarm:
        return Doorbell()


class _Epoll(_Real):
    """Linux. `selectors` would add a fifth to the time of a small collective."""

    def __init__(self) -> None:
        self._epoll = system.new_epoll()
        self._sources: dict[int, Source] = {}
        system.private(self)

    def fileno(self) -> int:
        return self._epoll.fileno()

    descriptor = fileno

    def add(self, source: Source) -> None:
        self._sources[source.fileno()] = source
        self._epoll.register(source, READABLE)

    def remove(self, source: Source) -> None:
        del self._sources[source.fileno()]
        self._epoll.unregister(source)

    def want_write(self, source: Source, wanted: bool) -> None:
        self._epoll.modify(source, READABLE | (WRITABLE if wanted else 0))

    def dispatch(self) -> bool:
        events, sources = self._epoll.poll(0, 32), self._sources
        for fd, mask in events:
            if mask != WRITABLE and fd in sources:
                sources[fd].readable()
            if mask & WRITABLE and fd in sources:
                sources[fd].writable()
        return bool(events)

    def sleeper(self, doorbell: Doorbell) -> Callable[[float | None], None]:
        return partial(system.wait_for_io, (self.fileno(), doorbell.fileno()), ())

    def close(self) -> None:
        self._epoll.close()


class _Select(_Real):
    """Any system. A sleeper waits on the sources of that moment, so changes must wake it."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._doorbells: set[Doorbell] = set()

    def descriptor(self) -> int | None:
        return None

    def add(self, source: Source) -> None:
        self._selector.register(source.fileno(), selectors.EVENT_READ, source)
        self._changed()

    def remove(self, source: Source) -> None:
        self._selector.unregister(source.fileno())
        self._changed()

    def want_write(self, source: Source, wanted: bool) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if wanted else 0)
        self._selector.modify(source.fileno(), events, source)
        self._changed()

    def _changed(self) -> None:
        while self._doorbells:
            self._doorbells.pop().ring()

    def dispatch(self) -> bool:
        events, sources = self._selector.select(0), self._selector.get_map()
        for key, mask in events:
            if mask & selectors.EVENT_READ and key.fd in sources:
                key.data.readable()
            if mask & selectors.EVENT_WRITE and key.fd in sources:
                key.data.writable()
        return bool(events)

    def sleeper(self, doorbell: Doorbell) -> Callable[[float | None], None]:
        self._doorbells.add(doorbell)
        keys = self._selector.get_map().values()
        writers = [key.fd for key in keys if key.events & selectors.EVENT_WRITE]
        return partial(system.wait_for_io, [doorbell.fileno(), *(key.fd for key in keys)], writers)

    def close(self) -> None:
        self._selector.close()
