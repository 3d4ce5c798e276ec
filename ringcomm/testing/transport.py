"""What stands in for sockets, the poller and the connector under a simulated rank's engine."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import NoReturn

from ringcomm.support import limits
from ringcomm.testing.network import Network, Node, Pipe
from ringcomm.transport.connector import Subscriber
from ringcomm.transport.link import Link
from ringcomm.transport.poller import Doorbell, EventSource, MemorySource

_SOCKET_BUFFER = 4 * limits.MIB
_STAGING = 4 * limits.KIB


class MemoryPoller:
    """Nobody has to wait on it: it has the loop run `poll` whenever a source is ready."""

    poll: Callable[[], object]
    real_time = False

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.clock: Callable[[], float] = self._loop.time
        self._numbers = itertools.count()
        self._ends: dict[int, _MemoryDescriptor] = {}
        self._sources: dict[int, EventSource] = {}
        self._writing: set[int] = set()
        self._ready: dict[int, None] = {}

    def enrol(self, end: "_MemoryDescriptor") -> int:
        self._ends[number := next(self._numbers)] = end
        return number

    def mark_ready(self, number: int) -> None:
        """Have the next `dispatch` look at this source."""
        if not self._ready:
            self._loop.call_soon(lambda: self.poll())
        self._ready[number] = None

    def wake(self) -> None:
        self.mark_ready(-1)

    def arm(self, sleepers: int) -> None:
        """Nobody sleeps on it."""

    def watch(self, source: MemorySource) -> NoReturn:
        raise RuntimeError("simulated ranks share no memory")

    unwatch = watch

    def add(self, source: EventSource, data: bool = True) -> None:
        self._sources[source.fileno()] = source
        self.mark_ready(source.fileno())

    def remove(self, source: EventSource) -> None:
        del self._sources[source.fileno()]

    def want_write(self, source: EventSource, wanted: bool) -> None:
        (self._writing.add if wanted else self._writing.discard)(source.fileno())
        self.mark_ready(source.fileno())

    def dispatch(self) -> bool:
        ready, self._ready = self._ready, {}
        for number in ready:
            if self._can_read(number):
                self._sources[number].readable()
            if self._can_write(number):
                self._sources[number].writable()
            if self._can_read(number) or self._can_write(number):
                self.mark_ready(number)
        return bool(ready)

    def _can_read(self, number: int) -> bool:
        return number in self._sources and self._ends[number].has_input()

    def _can_write(self, number: int) -> bool:
        return number in self._sources and number in self._writing and self._ends[number].room > 0

    def descriptor(self) -> None:
        return None

    def sleeper(self, doorbell: Doorbell) -> NoReturn:
        raise RuntimeError("a simulated rank cannot block: use the async API")

    def close(self) -> None:
        self._sources.clear()


class _MemoryDescriptor:
    """What a descriptor would stand for."""

    room = 0

    def __init__(self, poller: MemoryPoller) -> None:
        self._poller, self._number = poller, poller.enrol(self)
        self._input: deque[memoryview] = deque()

    def fileno(self) -> int:
        return self._number

    def has_input(self) -> bool:
        return bool(self._input)

    def arrived(self, data: bytes | None) -> None:
        """An empty piece, which is never taken away, marks the end of a stream."""
        self._input.append(memoryview(data or b""))
        self._poller.mark_ready(self._number)


class _MemoryStream(_MemoryDescriptor):
    other: "_MemoryStream"
    room = _SOCKET_BUFFER

    def __init__(self, poller: MemoryPoller, pipe: Pipe) -> None:
        super().__init__(poller)
        self.pipe = pipe

    def sendmsg(self, buffers: Sequence[bytes | memoryview], *_: object) -> int:
        if not (data := b"".join(buffers)[: self.room]):
            raise BlockingIOError
        self.room -= len(data)
        self.pipe.send(data, len(data))
        return len(data)

    def recv_into(self, buffer: memoryview, /) -> int:
        if not self._input:
            raise BlockingIOError
        piece = self._input[0]
        count = min(len(piece), len(buffer))
        buffer[:count] = piece[:count]
        if count < len(piece):
            self._input[0] = piece[count:]
        elif count:
            self._input.popleft()
        self.other.drained(count)
        return count

    def drained(self, count: int) -> None:
        if count and not self.room:
            self._poller.mark_ready(self._number)
        self.room += count

    def close(self) -> None:
        self.pipe.close()


class MemoryDialler:
    """One rank's, for one generation. A link takes one round trip to make."""

    def __init__(self, network: Network, node: Node) -> None:
        self._network, self._node = network, node
        self.poller = MemoryPoller()
        self._subscriber: Subscriber | None = None
        self._unanswered: list[Callable[[], None]] = []
        self._called: set[MemoryDialler] = set()
        self._timers: dict[MemoryDialler, asyncio.TimerHandle] = {}
        self._stopped = False
        self._pipes: dict[MemoryDialler, tuple[Pipe, Pipe]] = {}

    def start(
        self, rank: int, dialler_of: Callable[[int], "MemoryDialler"], subscriber: Subscriber
    ) -> None:
        self._rank, self._dialler_of, self._subscriber = rank, dialler_of, subscriber
        while self._unanswered:
            self._unanswered.pop(0)()

    def dial(self, rank: int) -> None:
        other, network = self._dialler_of(rank), self._network
        self._timers[other] = network.loop.call_later(limits.HANDSHAKE_SECONDS, self._fail, rank)
        if self in other._called:
            return
        self._called.add(other)
        mine = _MemoryStream(self.poller, Pipe(network, self._node, other._node, data=True))
        theirs = _MemoryStream(other.poller, Pipe(network, other._node, self._node, data=True))
        mine.other, theirs.other = theirs, mine
        self._pipes[other] = other._pipes[self] = mine.pipe, theirs.pipe
        mine.pipe.receiver = lambda _: other._answer(self._rank, theirs)
        theirs.pipe.receiver = lambda hello: self._attach(rank, mine) if hello else self._fail(rank)
        mine.pipe.send(True, 0)

    def is_moving(self, rank: int) -> bool:
        return any(pipe.is_moving for pipe in self._pipes.get(self._dialler_of(rank), ()))

    def _answer(self, rank: int, stream: _MemoryStream) -> None:
        stream.other.pipe.receiver = stream.arrived
        if self._stopped:
            stream.close()
        elif self._subscriber:
            stream.pipe.send(True, 0)
            self._attach(rank, stream)
        else:
            self._unanswered.append(lambda: self._answer(rank, stream))

    def _attach(self, rank: int, stream: _MemoryStream) -> None:
        assert self._subscriber
        stream.other.pipe.receiver = stream.arrived
        if timer := self._timers.pop(self._dialler_of(rank), None):
            timer.cancel()
        self._subscriber.attach(rank, Link(stream, _STAGING))

    def _fail(self, rank: int) -> None:
        if self._subscriber and not self._stopped:
            self._subscriber.unreachable(
                rank, f"{self._dialler_of(rank)._node.host.name}: no answer"
            )

    async def stop(self) -> None:
        self._stopped = True
        while self._unanswered:
            self._unanswered.pop(0)()

    def close(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()
