"""The simulated network: one-way pipes between nodes, through one NIC a host.

A packet queues for its sender's NIC, travels for the latency plus a seeded jitter, and queues for
its receiver's NIC. As with TCP, a blocked packet is delayed and never lost.
"""

import asyncio
import hashlib
import random
import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ringcomm.testing.clock import VirtualLoop

_RECORD = struct.Struct("<dqqq")


@dataclass(eq=False)
class Host:
    name: str
    bandwidth: float
    sends_until: float = 0.0
    receives_until: float = 0.0


@dataclass(eq=False)
class Node:
    """A process."""

    number: int
    host: Host
    dead: bool = False
    bytes_sent: int = 0
    pipes: "dict[Pipe, None]" = field(default_factory=dict)
    """The open pipes that it sends on."""

    def kill(self) -> None:
        """As the kernel does: what was written is still delivered, then the connections end."""
        for pipe in list(self.pipes):
            pipe.close()
        self.dead = True


Filter = Callable[["Pipe"], bool]


class Network:
    def __init__(self, rng: random.Random, latency: float, jitter: float) -> None:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, VirtualLoop)
        self.loop = loop
        self._rng, self._latency, self._jitter = rng, latency, jitter
        self._filters: list[Filter] = []
        self._cuts: list[Filter] = []
        self._held: dict[Pipe, None] = {}
        self.history = hashlib.blake2b(digest_size=8)
        """A hash of the time, ends and size of every delivery."""

    def delay(self) -> float:
        return self._latency * (1 + self._rng.expovariate(1) * self._jitter)

    def block(self, blocks: Filter, seconds: float | None) -> None:
        """Hold up the pipes for which `blocks` is true, for a time or for ever."""
        self._filters.append(blocks)
        if seconds is not None:
            self.loop.call_later(seconds, self._unblock, blocks)

    def cut(self, blocks: Filter, seconds: float | None) -> None:
        """As `block`, but such a pipe is dead, where one that is only held up counts as slow."""
        self._cuts.append(blocks)
        self.block(blocks, seconds)

    def is_cut(self, pipe: "Pipe") -> bool:
        return any(blocks(pipe) for blocks in self._cuts if blocks in self._filters)

    def _unblock(self, blocks: Filter) -> None:
        self._filters.remove(blocks)
        held, self._held = self._held, {}
        for pipe in held:
            pipe.flush()

    def holds(self, pipe: "Pipe") -> bool:
        if self._filters and any(blocks(pipe) for blocks in self._filters):
            self._held[pipe] = None
            return True
        return False


class Pipe:
    """Hands its packets to `receiver` in order, then `None` if it is closed."""

    receiver: Callable[[Any], None]

    def __init__(self, network: Network, source: Node, target: Node, *, data: bool) -> None:
        self.source, self.target, self.data = source, target, data
        self._network = network
        self._in_flight: deque[tuple[Any, int]] = deque()
        self._arriving: deque[tuple[Any, int]] = deque()
        self._arrived = 0
        self._last = 0.0
        source.pipes[self] = None

    @property
    def is_moving(self) -> bool:
        """Whether some of a packet's bytes would be arriving. Here it arrives only as a whole."""
        return bool(self._in_flight or self._arriving) and not self._network.is_cut(self)

    def _duration(self, size: int, host: Host) -> float:
        return 0.0 if self.source.host is self.target.host else size / host.bandwidth

    def send(self, packet: Any, size: int) -> None:
        if self.source.dead or self not in self.source.pipes:
            return
        loop, host = self._network.loop, self.source.host
        start = loop.time()
        if duration := self._duration(size, host):
            start = max(start, host.sends_until)
            host.sends_until = start + duration
        self.source.bytes_sent += size
        self._in_flight.append((packet, size))
        self._last = max(self._last, start + self._network.delay())
        loop.schedule(self._last, self._arrive)

    def close(self) -> None:
        self.send(None, 0)
        self.source.pipes.pop(self, None)

    def _arrive(self) -> None:
        """A packet's first byte is here. Its last comes no faster than the slower NIC allows."""
        self._arriving.append(self._in_flight.popleft())
        loop, host, size = self._network.loop, self.target.host, self._arriving[-1][1]
        end = loop.time()
        if self.source.host is not host:
            host.receives_until = max(end, host.receives_until) + self._duration(size, host)
            end = max(host.receives_until, end + self._duration(size, self.source.host))
        if end > loop.time():
            loop.schedule(end, self._finish_arriving)
        else:
            self._finish_arriving()

    def _finish_arriving(self) -> None:
        self._arrived += 1
        self.flush()

    def flush(self) -> None:
        network = self._network
        while self._arrived and not network.holds(self):
            self._arrived -= 1
            packet, size = self._arriving.popleft()
            if not self.target.dead:
                ends = self.source.number, self.target.number
                network.history.update(_RECORD.pack(network.loop.time(), *ends, size))
                self.receiver(packet)
