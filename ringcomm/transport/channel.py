"""msgpack messages on a non-blocking socket.

A channel never reads past the message it was asked for, so after a handshake its socket can be
handed to the data path whole.
"""

import asyncio
import os
import socket
import ssl
import struct
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar

import msgpack

from ringcomm.errors import ProtocolError
from ringcomm.support import limits, system
from ringcomm.transport.address import Address

T = TypeVar("T")
Message = dict[str, Any]
SetOptions = Callable[[socket.socket], None]
"""Sets a new socket's options."""
_LENGTH = struct.Struct("<I")
_BURST = 64
_HEAD_START = 0.25


async def ready(sock: socket.socket, *, write: bool = False) -> None:
    loop, fd = asyncio.get_running_loop(), sock.fileno()
    woken = loop.create_future()
    watch = loop.add_writer if write else loop.add_reader
    watch(fd, lambda: None if woken.done() else woken.set_result(None))
    try:
        await woken
    finally:
        (loop.remove_writer if write else loop.remove_reader)(fd)


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.sock = system.private(sock)
        self._messages = 0

    @classmethod
    async def open(
        cls, sock: socket.socket, address: Any, prepare: SetOptions = lambda _: None
    ) -> "Channel":
        """Connect `sock`, or close it."""
        channel = cls(sock)
        try:
            prepare(sock)
            try:
                sock.connect(address)
            except BlockingIOError:
                await ready(sock, write=True)
            if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
            if sock.getsockname() == sock.getpeername():  # retrying a local port can do this
                raise ConnectionRefusedError("nothing listens there")
        except BaseException:
            channel.close()
            raise
        return channel

    @classmethod
    async def dial(cls, address: Address, prepare: SetOptions = lambda _: None) -> "Channel":
        """Connect over TCP to whichever of the name's addresses answers first."""

        async def connect(family: socket.AddressFamily, target: Any) -> Channel:
            return await cls.open(socket.socket(family), target, prepare)

        return await race([partial(connect, *each) for each in await address.resolve()])

    async def start_tls(self, context: ssl.SSLContext, server_hostname: str | None) -> None:
        """Encrypt from here on; without a `server_hostname`, as the server."""
        sock = context.wrap_socket(
            self.sock,
            server_side=server_hostname is None,
            server_hostname=server_hostname,
            do_handshake_on_connect=False,
        )
        self.sock = system.private(sock)
        await self.retry(sock.do_handshake)

    async def retry(self, action: Callable[..., T], *args: Any, write: bool = False) -> T:
        """Call a method of the socket until it no longer would block."""
        while True:
            try:
                return action(*args)
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                blocked = isinstance(error, ssl.SSLWantWriteError) or (
                    write and isinstance(error, BlockingIOError)
                )
            await ready(self.sock, write=blocked)

    async def write(self, data: bytes) -> None:
        # TLS takes no flags. It relies on the service thread's signal mask.
        flags = 0 if isinstance(self.sock, ssl.SSLSocket) else system.NO_SIGPIPE
        rest = memoryview(data)
        while rest:
            rest = rest[await self.retry(self.sock.send, rest, flags, write=True) :]

    async def read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            part = await self.retry(self.sock.recv, min(size - len(data), limits.MIB))
            if not part:
                raise ConnectionResetError("the connection was closed")
            data += part
        return bytes(data)

    async def _share_the_loop(self) -> None:
        """A busy channel never has to wait, and would keep the loop from others' heartbeats."""
        self._messages += 1
        if self._messages % _BURST == 0:
            await asyncio.sleep(0)

    async def send(self, message: Message) -> None:
        await self._share_the_loop()
        data = msgpack.packb(message, unicode_errors="backslashreplace")  # as in file names
        await self.write(_LENGTH.pack(len(data)) + data)

    async def receive(self, limit: int = limits.CONTROL_MESSAGE) -> Message:
        await self._share_the_loop()
        (length,) = _LENGTH.unpack(await self.read(_LENGTH.size))
        if length > limit:
            raise ProtocolError(f"a message of {length} bytes is past the limit of {limit}")
        data = await self.read(length)
        try:
            message = msgpack.unpackb(data)
        except ValueError as error:
            raise ProtocolError(f"a message cannot be read: {error!r}") from None
        if not isinstance(message, dict):
            raise ProtocolError("a message is not a map")
        return message

    def close(self) -> None:
        self.sock.close()


async def race(dials: Sequence[Callable[[], Coroutine[Any, Any, Channel]]]) -> Channel:
    """The first dial to connect. Each starts when the one before has failed or had a head start.

    This is Happy Eyeballs (RFC 8305): an address that drops packets does not hide the others.
    """
    if len(dials) == 1:
        return await dials[0]()
    tasks: list[asyncio.Task[Channel]] = []
    winner = None
    try:
        while not (connected := _connected(tasks)):
            if len(tasks) < len(dials):
                tasks.append(asyncio.create_task(dials[len(tasks)]()))
            if not (running := [task for task in tasks if not task.done()]):
                raise _combined([task.exception() for task in tasks])
            await asyncio.wait(running, timeout=_HEAD_START, return_when=asyncio.FIRST_COMPLETED)
        return (winner := connected[0])
    finally:
        for task in tasks:
            task.cancel()
        for channel in _connected(tasks):
            if channel is not winner:
                channel.close()


def _connected(tasks: list[asyncio.Task[Channel]]) -> list[Channel]:
    ended = (task for task in tasks if task.done() and not task.cancelled())
    return [task.result() for task in ended if not task.exception()]


def _combined(errors: list[Any]) -> OSError:
    """The first error's number, and each different text."""
    texts = dict.fromkeys(getattr(error, "strerror", None) or str(error) for error in errors)
    code = getattr(errors[0], "errno", None)
    return OSError(code, "; ".join(texts)) if code else OSError("; ".join(texts))
