"""What both ends of a control connection need: a send queue, and a clock for heartbeats."""

import asyncio
import contextlib
import socket
from typing import Protocol

from ringcomm.transport.channel import Channel, Message


def tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class ControlConnection(Protocol):
    def send(self, message: Message) -> None: ...

    def close(self) -> None:
        """Disconnect, once what was sent has gone."""


class SendQueue:
    """Takes messages without waiting. `drain` writes them, and returns after `close`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._queue: asyncio.Queue[Message | None] = asyncio.Queue()
        self.closed = asyncio.Event()

    def send(self, message: Message) -> None:
        if not self.closed.is_set():
            self._queue.put_nowait(message)

    def close(self) -> None:
        self._queue.put_nowait(None)
        self.closed.set()

    async def drain(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports a broken connection
            while message := await self._queue.get():
                await self._channel.send(message)


def heartbeat_interval(timeout: float) -> float:
    return min(1.5, timeout / 5)


async def tick(interval: float) -> float:
    """Sleep, and return the seconds that passed, less any for which this process was not running.

    Otherwise a laptop that wakes from sleep would find everyone else long silent.
    """
    loop = asyncio.get_running_loop()
    start = loop.time()
    await asyncio.sleep(interval)
    return min(loop.time() - start, 2 * interval)
