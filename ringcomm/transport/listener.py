"""Accepting connections, and dropping those that are not from members."""

import asyncio
import errno
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ringcomm.errors import ConfigurationError, DistributedError
from ringcomm.support import limits, system
from ringcomm.transport.channel import Channel, Message, SetOptions
from ringcomm.transport.handshake import Credentials
from ringcomm.transport.service import Tasks

log = logging.getLogger("ringcomm")
_FIRST_MESSAGE = 64 * limits.KIB
_ACCEPT_TRIES = 3


def bind_tcp(family: socket.AddressFamily, address: Any, prepare: SetOptions) -> socket.socket:
    """A listening socket. Connections inherit the options that `prepare` sets on it."""
    sock = socket.socket(family)
    try:
        system.allow_rebinding(sock)
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        prepare(sock)
        sock.bind(address)
        sock.listen(socket.SOMAXCONN)
    except OSError:
        sock.close()
        raise
    return sock


def bind_first_free(
    ip: str, ports: Sequence[int], prepare: SetOptions = lambda _: None
) -> socket.socket:
    """A socket that listens on the first of `ports` that is not in use."""
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    for port in ports:
        try:
            return bind_tcp(family, (ip, port), prepare)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise ConfigurationError(f"cannot listen on {ip}: {error.strerror}") from None
    raise ConfigurationError(f"all of the ports {ports[0]}-{ports[-1]} are in use on {ip}")


class Listener:
    """Calls `serve` with each connection that proves itself in time, and its first message.

    The channel is closed when `serve` ends, unless it returns true to keep it. `exhausted` gets the
    error once a connection has waited a second to be accepted, as for lack of descriptors.
    """

    def __init__(
        self,
        sock: socket.socket,
        credentials: Credentials,
        serve: Callable[[Channel, Message], Awaitable[bool]],
        exhausted: Callable[[OSError], object] = lambda _: None,
    ) -> None:
        sock.setblocking(False)
        self.sock = system.private(sock)
        self._credentials, self._serve, self._exhausted = credentials, serve, exhausted
        self._pending: dict[asyncio.Timeout, None] = {}  # oldest first
        self._loop, self._serving, self._failures = asyncio.get_running_loop(), Tasks(), 0
        self._listen()

    def _listen(self) -> None:
        self._pause: asyncio.TimerHandle | None = None
        self._loop.add_reader(self.sock.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            self._serving.start(self._authenticate_and_serve, Channel(self.sock.accept()[0]))
            self._failures = 0
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:  # the connection waits in the backlog
            self._loop.remove_reader(self.sock.fileno())
            self._pause = self._loop.call_later(0.5, self._listen)
            # Unfinished handshakes may be what uses the descriptors up, and those end soon.
            self._failures = 0 if self._pending else self._failures + 1
            if self._failures >= _ACCEPT_TRIES:
                self._exhausted(error)
            log.warning("cannot accept a connection: %s", error)

    async def _authenticate_and_serve(self, channel: Channel) -> None:
        kept = False
        try:
            kept = await self._serve(channel, await self._first_message(channel))
        except (OSError, DistributedError) as error:
            log.info("dropped a connection: %r", error)
        finally:
            if not kept:
                channel.close()

    async def _first_message(self, channel: Channel) -> Message:
        # A rank may hold the GIL halfway through. Being dropped would cost it its shared memory.
        is_local = channel.sock.family not in (socket.AF_INET, socket.AF_INET6)
        is_patient = is_local and system.same_user(channel.sock)
        async with asyncio.timeout(None if is_patient else limits.HANDSHAKE_SECONDS) as deadline:
            if len(self._pending) >= limits.PENDING_CONNECTIONS:
                # Drop the oldest, so that idle connections cannot lock members out.
                oldest = next(iter(self._pending))
                del self._pending[oldest]
                if not oldest.expired():
                    oldest.reschedule(0)
            self._pending[deadline] = None
            try:
                await self._credentials.admit(channel)
                return await channel.receive(_FIRST_MESSAGE)
            finally:
                self._pending.pop(deadline, None)

    async def close(self) -> None:
        if self._pause:  # accepting ends first, so that no connection is left without a task
            self._pause.cancel()
        elif self.sock.fileno() >= 0:
            self._loop.remove_reader(self.sock.fileno())
        await self._serving.close()
        self.sock.close()
