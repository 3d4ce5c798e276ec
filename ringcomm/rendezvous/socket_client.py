"""A client's connections over TCP, and its watch on the server's process."""

import asyncio
import contextlib
import math
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any

from ringcomm.errors import (
    AuthenticationError,
    DistributedError,
    ProtocolError,
    RendezvousError,
)
from ringcomm.rendezvous import watchdog, wire
from ringcomm.rendezvous.client import Client, Connection
from ringcomm.support import limits
from ringcomm.support.liveness import ProcessWatch
from ringcomm.transport.address import Address
from ringcomm.transport.channel import Channel, Message
from ringcomm.transport.handshake import Credentials
from ringcomm.transport.service import run_to_end

_LINGER = 0.2
"""Seconds for which a closing connection may go on sending what is queued."""


class _SocketConnection(wire.SendQueue):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self.local_ip, self.local_port = channel.sock.getsockname()[:2]
        self.server_ip: str = channel.sock.getpeername()[0]

    async def receive(self) -> Message:
        return await self._channel.receive()


class SocketClient(Client):
    local_ip: str
    server_ip: str
    wildcard: str | None
    """The server's listening address, if that is every address of its host."""

    def __init__(
        self,
        addresses: Sequence[Address],
        credentials: Credentials,
        heartbeat_timeout: float,
        watched: bool,
    ) -> None:
        super().__init__(addresses, heartbeat_timeout)
        self._credentials, self._watched = credentials, watched
        self._watchdog = watchdog.Watchdog()
        self._watching: asyncio.Task[Any] | None = None
        self._is_watched = asyncio.Event()

    @classmethod
    async def dial(
        cls,
        address: Address,
        credentials: Credentials,
        heartbeat_timeout: float,
        *,
        is_rank: bool = False,
        standbys: Sequence[Address] = (),
    ) -> "SocketClient":
        """Try once. Raises `OSError` if it is worth trying again, or else `RendezvousError`.

        A rank and its server watch each other's processes, as either may hold the GIL for long.
        """
        watched = is_rank and heartbeat_timeout < math.inf
        client = cls([address, *standbys], credentials, heartbeat_timeout, watched)
        try:
            await client.open()
            if client._watching:
                await client._is_watched.wait()
        except BaseException:
            await client.close()
            raise
        return client

    @contextlib.asynccontextmanager
    async def _connect(self, address: Address) -> AsyncIterator[Connection]:
        with contextlib.closing(await Channel.dial(address, wire.tune)) as channel:
            await _introduce(channel, address, self._credentials)
            connection = _SocketConnection(channel)
            writer = asyncio.create_task(connection.drain())
            try:
                yield connection
            finally:
                connection.close()
                timer = asyncio.get_running_loop().call_later(_LINGER, writer.cancel)
                while not writer.done():  # it uses the channel, so no cancellation may skip this
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.wait([writer])
                timer.cancel()

    def _describe(self, connection: Connection) -> Message:
        assert isinstance(connection, _SocketConnection)
        process = watchdog.process_table(), os.getpid(), connection.local_port
        return {"process": process} if self._watched else {}

    def _welcomed(self, connection: Connection, welcome: Message) -> None:
        assert isinstance(connection, _SocketConnection)
        if not self._opened.done():
            self.local_ip, self.server_ip = connection.local_ip, connection.server_ip
            self.wildcard = welcome.get("wildcard")
            if self._watched and (self.durable or welcome.get("watch") == "watchdog"):
                interval = wire.heartbeat_interval(self._heartbeat_timeout)
                self._watchdog.stand_in(self.session, self._addresses, interval)
        # A proxy may refuse connections for a while, though the server behind it lives.
        is_direct = welcome.get("port") == connection.local_port and len(self._addresses) == 1
        self._refusal_is_final = is_direct and not self.durable
        if isinstance(watch := welcome.get("watch"), int):
            self._neighbour = ProcessWatch(watch)
        elif watch:
            self._watching = self.tasks.start(self._exchange_watchdogs, connection.server_ip)

    async def _exchange_watchdogs(self, ip: str) -> None:
        """Open the second connection, and listen on it for as long as the first one lasts."""
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, DistributedError):
            stack.callback(self._is_watched.set)
            async with asyncio.timeout(limits.HANDSHAKE_SECONDS):
                channel = await Channel.dial(self.address._replace(host=ip), wire.tune)
                stack.callback(channel.close)
                stack.callback(watchdog.disconnect, channel)
                await _introduce(channel, self.address, self._credentials)
                await channel.send({"do": "watchdog", "member": self.session[0]})
                await channel.receive(limits.KIB)
            self._watchdog.add(channel, wire.heartbeat_interval(self._heartbeat_timeout))
            self._is_watched.set()
            await watchdog.listen(channel, self._server_runs)

    def _server_runs(self) -> None:
        self._silence = 0.0

    def _is_awake(self) -> None:
        self._watchdog.is_awake()

    def lose(self, reason: str) -> None:
        super().lose(reason)
        self._watchdog.close()

    def _hang_up(self) -> None:
        super()._hang_up()
        if self._watching:
            self._watching.cancel()
            self._watching = None
            self._is_watched.set()

    async def close(self) -> None:
        try:
            await run_to_end(super().close())
        finally:
            self._watchdog.close()


async def _introduce(channel: Channel, address: Address, credentials: Credentials) -> None:
    try:
        await credentials.introduce(channel, address.host)
    except AuthenticationError as error:
        raise AuthenticationError(f"the server at {address} refused this rank: {error}") from None
    except ProtocolError as error:
        raise RendezvousError(f"cannot use {address} as a rendezvous server: {error}") from None
