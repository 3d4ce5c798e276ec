"""Finding the links that are ready, and sleeping until one is."""

import contextlib
import io
import os
import selectors
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Protocol

from ringcomm.support import system
from ringcomm.support.system import READABLE, WRITABLE, monotonic

_SELDOM = 0.0002


class EventSource(Protocol):
    def fileno(self) -> int: ...
    def readable(self) -> None: ...
    def writable(self) -> None: ...


class MemorySource(Protocol):
    """Work that is found by reading shared memory."""

    def poll(self) -> bool:
        """Do a bounded amount of it. False if there was none."""

    def ready(self) -> bool: ...

    def arm(self, armed: bool) -> None:
        """While armed, whoever makes more work must also ring a doorbell."""


class Poller(Protocol):
    """All that an engine knows of the system under it, so that a simulation can stand in."""

    clock: Callable[[], float]
    real_time: bool
    """Whether anything can arrive while a caller spins."""

    def add(self, source: EventSource, data: bool = True) -> None:
        """A source with no `data` only wakes sleepers, so a caller that spins polls it seldom."""

    def remove(self, source: EventSource) -> None: ...
    def want_write(self, source: EventSource, wanted: bool) -> None: ...
    def unwatch(self, source: MemorySource) -> None: ...
    def close(self) -> None: ...

    def watch(self, source: MemorySource) -> None:
        """Poll `source` too. Call this again if it may have become ready with no doorbell."""

    def arm(self, sleepers: int) -> None:
        """There are now so many. While there is one, all work wakes it."""

    def wake(self) -> None:
        """Wake the sleepers, if there are any."""

    def dispatch(self) -> bool:
        """Serve every source that is ready now. False if none was."""

    def descriptor(self) -> int | None:
        """One descriptor that is readable whenever a source is ready, if this system has such."""

    def sleeper(self, doorbell: "Doorbell") -> Callable[[float | None], None]:
        """A function, to call with no lock held, that waits for a source or for `doorbell`."""


def new_poller() -> Poller:
    return _Epoll() if system.HAS_EPOLL else _Select()


class Doorbell:
    """Wakes whoever polls it, from any thread. Where there is `eventfd`, it needs no socket."""

    def __init__(self) -> None:
        self._in: io.FileIO | socket.socket
        self._out: io.FileIO | socket.socket
        if hasattr(os, "eventfd"):
            counter = system.owned(os.eventfd, 0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            self._in = self._out = system.private(counter)
            self._write: Callable[[], object] = partial(
                counter.write, (1).to_bytes(8, sys.byteorder)
            )
            self._read: Callable[[int], object] = counter.read
        else:
            self._in, self._out = map(system.private, socket.socketpair())
            self._in.setblocking(False)
            self._out.setblocking(False)
            self._write = partial(self._out.send, b"\0", system.NO_SIGPIPE)
            self._read = self._in.recv
        self._rung = False

    def ring(self) -> None:
        try:
            if not self._rung:
                self._rung = True
                self._write()
        except BaseException:  # such as Ctrl-C before the write, which must not silence the next
            self._rung = False
            raise

    def fileno(self) -> int:
        return self._in.fileno()

    def readable(self) -> None:
        self._rung = False  # first, for the same reason
        with contextlib.suppress(BlockingIOError):
            self._read(64)

    def writable(self) -> None:
        """A doorbell is never polled for writing."""

    def close(self) -> None:
        self._in.close()
        self._out.close()


class _Real:
    clock: Callable[[], float] = monotonic
    real_time = True

    def __init__(self) -> None:
        self._watched: tuple[MemorySource, ...] = ()
        self._with_data: set[EventSource] = set()
        self._sleepers, self._sockets_due = 0, 0.0
        self._alarm = Doorbell()
        self.add(self._alarm, data=False)

    def add(self, source: EventSource, data: bool = True) -> None:
        if data:
            self._with_data.add(source)

    def remove(self, source: EventSource) -> None:
        self._with_data.discard(source)

    def watch(self, source: MemorySource) -> None:
        if source not in self._watched:
            self._watched += (source,)
            if self._sleepers:
                source.arm(True)
        if self._sleepers and source.ready():
            self._alarm.ring()

    def unwatch(self, source: MemorySource) -> None:
        self._watched = tuple(each for each in self._watched if each is not source)
        source.arm(False)

    def arm(self, sleepers: int) -> None:
        before, self._sleepers, self._sockets_due = self._sleepers, sleepers, 0.0
        if not (before and sleepers):
            for source in self._watched:
                source.arm(sleepers > 0)
        self._wake_if_ready()

    def wake(self) -> None:
        if self._sleepers:
            self._alarm.ring()

    def _wake_if_ready(self) -> None:
        if self._sleepers and any(source.ready() for source in self._watched):
            self._alarm.ring()

    def dispatch(self) -> bool:
        worked = False
        if self._with_data or self._sleepers:
            worked = self._dispatch_sockets()
        elif (now := monotonic()) > self._sockets_due:
            worked, self._sockets_due = self._dispatch_sockets(), now + _SELDOM
        for source in self._watched:  # after the sockets, whose doorbells tell of work here
            worked |= source.poll()
        if worked and self._sleepers:
            self._wake_if_ready()
        return worked

    def _dispatch_sockets(self) -> bool:
        raise NotImplementedError

    def close(self) -> None:
        self._alarm.close()


class _Epoll(_Real):
    """Linux. `selectors` would add a fifth to the time of a small collective."""

    def __init__(self) -> None:
        self._epoll = system.new_epoll()
        self._sources: dict[int, EventSource] = {}
        system.private(self)
        super().__init__()

    def fileno(self) -> int:
        return self._epoll.fileno()

    descriptor = fileno

    def add(self, source: EventSource, data: bool = True) -> None:
        super().add(source, data)
        self._sources[source.fileno()] = source
        self._epoll.register(source, READABLE)

    def remove(self, source: EventSource) -> None:
        super().remove(source)
        del self._sources[source.fileno()]
        self._epoll.unregister(source)

    def want_write(self, source: EventSource, wanted: bool) -> None:
        self._epoll.modify(source, READABLE | (WRITABLE if wanted else 0))

    def _dispatch_sockets(self) -> bool:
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
        super().close()
        self._epoll.close()


class _Select(_Real):
    """Any system. A sleeper waits on the sources of that moment, so changes must wake it."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._doorbells: set[Doorbell] = set()
        super().__init__()

    def descriptor(self) -> int | None:
        return None

    def add(self, source: EventSource, data: bool = True) -> None:
        super().add(source, data)
        self._selector.register(source.fileno(), selectors.EVENT_READ, source)
        self._changed()

    def remove(self, source: EventSource) -> None:
        super().remove(source)
        self._selector.unregister(source.fileno())
        self._changed()

    def want_write(self, source: EventSource, wanted: bool) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if wanted else 0)
        self._selector.modify(source.fileno(), events, source)
        self._changed()

    def _changed(self) -> None:
        while self._doorbells:
            self._doorbells.pop().ring()

    def _dispatch_sockets(self) -> bool:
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
        super().close()
        self._selector.close()
