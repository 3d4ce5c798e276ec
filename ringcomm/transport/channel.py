"""msgpack messages on a non-blocking socket.

A channel never reads past the message it was asked for, so after a handshake its socket can be
handed to the data path whole.
"""

import asyncio
import contextlib
import os
import socket
import ssl
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import msgpack

from ringcomm.errors import ProtocolError
from ringcomm.support import limits, system
from ringcomm.transport.address import Address

T = TypeVar("T")
Message = dict[str, Any]
Prepare = Callable[[socket.socket], None]
"""Sets a new socket's options."""
_LENGTH = struct.Struct("<I")
_BURST = 64


async def ready(sock: socket.socket, *, write: bool = False) -> None:
    loop, fd = asyncio.get_running_loop(), sock.fileno()
    event = asyncio.Event()
    (loop.add_writer if write else loop.add_reader)(fd, event.set)
    try:
        await event.wait()
    finally:
        (loop.remove_writer if write else loop.remove_reader)(fd)


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.sock = system.private(sock)
        self._messages = 0

    @classmethod
    async def open(cls, sock: socket.socket, address: Any) -> "Channel":
        """Connect `sock`, or close it."""
        channel = cls(sock)
        try:
            with contextlib.suppress(BlockingIOError):
                sock.connect(address)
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
    async def dial(cls, address: Address, prepare: Prepare = lambda _: None) -> "Channel":
        """Connect over TCP to the first of the address's hosts that answers."""
        errors = []
        for family, target in await address.resolve():
            try:
                sock = socket.socket(family)
                prepare(sock)
                return await cls.open(sock, target)
            except OSError as error:
                errors.append(error)
        raise errors[0]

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
        rest = memoryview(data)
        while rest:
            rest = rest[await self.retry(self.sock.send, rest, write=True) :]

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
