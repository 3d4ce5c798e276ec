"""A rank's connection to the rendezvous server: requests, notices and heartbeats."""

import asyncio
import itertools
import math
import os
from typing import Any, Protocol

from ringcomm.errors import (
    AuthenticationError,
    PeerLostError,
    ProtocolError,
    RendezvousError,
    printable,
)
from ringcomm.rendezvous import watchdog, wire
from ringcomm.support import limits
from ringcomm.support.liveness import ProcessWatch
from ringcomm.transport.address import Address
from ringcomm.transport.channel import Channel, Message
from ringcomm.transport.handshake import Credentials
from ringcomm.transport.service import Tasks, run_to_end


class NoticeHandler(Protocol):
    def notified(self, notice: Message) -> None: ...

    def server_lost(self, reason: str) -> None: ...


class Client:
    """The protocol, over any connection. Lives on one loop."""

    def __init__(
        self, connection: wire.ControlConnection, address: Address, heartbeat_timeout: float
    ) -> None:
        self.address = address
        self.lost: str | None = None
        """Why there is no connection any more."""
        self.worth_retrying = False
        """Whether the server went away, in which case another may take its place."""
        self._connection, self._heartbeat_timeout = connection, heartbeat_timeout
        self._requests: dict[int, asyncio.Future[Any]] = {}
        self._ids = itertools.count(1)
        self.heard = 0
        """How many messages have come from the server."""
        self._silence = 0.0
        self._neighbour: ProcessWatch | None = None
        """The server's process, if it is another one on this host."""
        self._excluded_as: int | None = None
        self._handler: NoticeHandler | None = None
        self._notices: list[Message] = []
        self.tasks = Tasks()
        self.tasks.start(self._send_heartbeats)

    def set_handler(self, handler: NoticeHandler | None) -> None:
        """Notices are queued while there is no handler, as between a roster and its generation."""
        self._handler = handler
        while handler and self._notices:
            handler.notified(self._notices.pop(0))
        if handler and self.lost:
            handler.server_lost(self.lost)

    def send(self, verb: str, **fields: Any) -> None:
        if not self.lost:
            self._connection.send({"do": verb, **fields})

    async def request(self, do: str, /, **fields: Any) -> Any:
        if self.lost:
            raise self._error()
        id = next(self._ids)
        self._requests[id] = future = asyncio.get_running_loop().create_future()
        self._connection.send({"do": do, "id": id, **fields})
        try:
            return await future
        finally:
            if self._requests.pop(id, None) and do == "store":
                self.send("cancel", request=id)

    async def request_roster(self, verb: str, timeout: float, **fields: Any) -> Message:
        """Join or regroup. The server decides whether that has timed out, so both ends agree."""
        timer = asyncio.get_running_loop().call_later(timeout, self.send, "expire")
        try:
            roster: Message = await self.request(verb, **fields)
            return roster
        finally:
            timer.cancel()

    def receive(self, message: Message) -> None:
        self._silence, self.heard = 0.0, self.heard + 1
        match message:
            case {"notice": "heartbeat"}:
                pass
            case {"notice": "ping"}:
                self.send("pong")
            case {"notice": str(kind)}:
                self._notices.append(message)
                self.set_handler(self._handler)
                if kind == "evicted":
                    self.lose(f"this rank was evicted from its job: it {message.get('text')}")
                elif kind == "excluded":
                    self._excluded_as = message["rank"]
                    self.lose(f"rank {message['rank']} {message['text']}")
            case {"id": int(id)}:
                future = self._requests.pop(id, None)
                if future and not future.done():
                    self._settle(future, message)
            case _:
                raise ProtocolError("a message from the server cannot be read")

    def _settle(self, future: asyncio.Future[Any], reply: Message) -> None:
        match reply:
            case {"error": str(text), "lost": int(rank)}:
                future.set_exception(PeerLostError(printable(text), ranks=[rank]))
            case {"error": str(text), "limit": True}:
                future.set_exception(ValueError(printable(text)))
            case {"error": str(text)}:
                self.worth_retrying = bool(reply.get("retry"))
                future.set_exception(RendezvousError(printable(text)))
            case {"value": {"nonce": _} as roster}:
                self._handler = None  # what follows is for the generation that is not built yet
                future.set_result(roster)
            case _:
                future.set_result(reply.get("value"))

    async def _send_heartbeats(self) -> None:
        while not self.lost:
            heard = self.heard
            passed = await wire.tick(wire.heartbeat_interval(self._heartbeat_timeout))
            self._silence += passed  # read only now: a message may have reset it meanwhile
            if self._neighbour and self.heard != heard:
                self._neighbour.reset()
            elif self._neighbour and self._neighbour.has_run():
                self._silence = 0.0
            self.send("heartbeat")
            if self._silence > self._heartbeat_timeout:
                self.send("abandon")  # if the server wakes, it learns that it was at fault
                self.server_gone(f"has not answered for {self._heartbeat_timeout:g} s")

    def server_gone(self, how: str) -> None:
        self.worth_retrying = True
        self.lose(f"the rendezvous server at {self.address} {how}")

    def lose(self, reason: str) -> None:
        if self.lost:
            return
        self.lost = printable(reason)
        self._connection.close()
        self.set_handler(self._handler)
        while self._requests:
            future = self._requests.popitem()[1]
            if not future.done():
                future.set_exception(self._error())

    def _error(self) -> Exception:
        if self._excluded_as is None:
            return RendezvousError(self.lost)
        return PeerLostError(self.lost or "", ranks=[self._excluded_as])

    async def close(self) -> None:
        self._handler = None
        self.lose("this rank has left its job")
        await self.tasks.close()


class SocketClient(Client):
    def __init__(self, channel: Channel, address: Address, heartbeat_timeout: float) -> None:
        queue = wire.SendQueue(channel)
        super().__init__(queue, address, heartbeat_timeout)
        self._channel = channel
        self.local_ip: str = channel.sock.getsockname()[0]
        self.server_ip: str = channel.sock.getpeername()[0]
        self.wildcard: str | None = None
        """The server's listening address, if that is every address of its host."""
        self._watchdog = watchdog.Watchdog()
        self._watchdog_request: Message | None = None
        self._watchdog_channel: Channel | None = None
        self.tasks.start(queue.drain)
        self.tasks.start(self._read)

    @classmethod
    async def dial(
        cls,
        address: Address,
        credentials: Credentials,
        heartbeat_timeout: float,
        *,
        is_rank: bool = False,
    ) -> "SocketClient":
        """Try once. Raises `OSError` if it is worth trying again, or else `RendezvousError`.

        A rank and its server watch each other's processes, as either may hold the GIL for long.
        """
        async with asyncio.timeout(limits.HANDSHAKE_SECONDS):
            channel = await Channel.dial(address, wire.tune)
            client: SocketClient | None = None
            try:
                await _introduce(channel, address, credentials)
                client = cls(channel, address, heartbeat_timeout)
                await client._greet(credentials, is_rank and heartbeat_timeout < math.inf)
            except BaseException as error:
                if not client:
                    channel.close()
                    raise
                await client.close()
                if isinstance(error, RendezvousError):
                    raise ConnectionResetError(str(error)) from None
                raise
        return client

    async def _greet(self, credentials: Credentials, watched: bool) -> None:
        hello: Message = {"heartbeat_timeout": self._heartbeat_timeout}
        if watched:
            port = self._channel.sock.getsockname()[1]
            hello["process"] = watchdog.process_table(), os.getpid(), port
        self.wildcard = (await self.request("hello", **hello))["wildcard"]
        if self._watchdog_request:
            address = self.address._replace(host=self.server_ip)
            self._watchdog_channel = channel = await Channel.dial(address, wire.tune)
            await _introduce(channel, self.address, credentials)
            await channel.send(self._watchdog_request)
            await channel.receive(limits.KIB)
            self._watchdog.add(channel, wire.heartbeat_interval(self._heartbeat_timeout))
            self.tasks.start(watchdog.listen, channel, self._server_runs)

    def _server_runs(self) -> None:
        self._silence = 0.0

    def receive(self, message: Message) -> None:
        match message:
            case {"notice": "watch", "pid": int(pid)}:
                self._neighbour = ProcessWatch(pid)
            case {"notice": "watch", "member": member}:
                self._watchdog_request = {"do": "watchdog", "member": member}
            case _:
                super().receive(message)

    async def _read(self) -> None:
        try:
            while not self.lost:
                self.receive(await self._channel.receive())
        except (OSError, ProtocolError) as error:
            self.server_gone(f"is gone: {error}")

    async def close(self) -> None:
        try:
            await run_to_end(super().close())
        finally:
            self._channel.close()
            self._watchdog.close()
            if self._watchdog_channel:
                self._watchdog_channel.close()


async def _introduce(channel: Channel, address: Address, credentials: Credentials) -> None:
    try:
        await credentials.introduce(channel, address.host)
    except AuthenticationError as error:
        raise AuthenticationError(f"the server at {address} refused this rank: {error}") from None
    except ProtocolError as error:
        raise RendezvousError(f"cannot use {address} as a rendezvous server: {error}") from None
