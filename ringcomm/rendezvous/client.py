"""A rank's connection to the rendezvous server: requests, notices and heartbeats."""

import asyncio
import itertools
from typing import Any, Protocol

from ringcomm.errors import (
    AuthenticationError,
    PeerLostError,
    ProtocolError,
    RendezvousError,
    printable,
)
from ringcomm.rendezvous import wire
from ringcomm.rendezvous.member import Connection
from ringcomm.support import limits
from ringcomm.transport.address import Address
from ringcomm.transport.channel import Channel, Message
from ringcomm.transport.handshake import Credentials
from ringcomm.transport.service import Tasks, see_through


class Audience(Protocol):
    def notified(self, notice: Message) -> None: ...

    def server_lost(self, reason: str) -> None: ...


class Client:
    """The protocol, over any connection. Lives on one loop."""

    def __init__(self, connection: Connection, address: Address, patience: float) -> None:
        self.address = address
        self.lost: str | None = None
        """Why there is no connection any more."""
        self.worth_retrying = False
        """Whether it was the server that went away, so that another may take its place."""
        self._connection, self._patience = connection, patience
        self._requests: dict[int, asyncio.Future[Any]] = {}
        self._ids = itertools.count(1)
        self._silence = 0.0
        self._audience: Audience | None = None
        self._unheard: list[Message] = []
        self.tasks = Tasks()
        self.tasks.start(self._beat)

    def listen(self, audience: Audience | None) -> None:
        """Notices are kept while there is no audience, since they can outrun a roster's reader."""
        self._audience = audience
        while audience and self._unheard:
            audience.notified(self._unheard.pop(0))
        if audience and self.lost:
            audience.server_lost(self.lost)

    def send(self, verb: str, **fields: Any) -> None:
        if not self.lost:
            self._connection.send({"do": verb, **fields})

    async def request(self, do: str, /, **fields: Any) -> Any:
        if self.lost:
            raise RendezvousError(self.lost)
        id = next(self._ids)
        self._requests[id] = future = asyncio.get_running_loop().create_future()
        self._connection.send({"do": do, "id": id, **fields})
        try:
            return await future
        finally:
            if self._requests.pop(id, None) and do == "store":
                self.send("forget", request=id)

    async def seat(self, verb: str, timeout: float, **fields: Any) -> Message:
        """Wait for a place in a generation. The server judges a timeout, so that both agree."""
        timer = asyncio.get_running_loop().call_later(timeout, self.send, "give up")
        try:
            roster: Message = await self.request(verb, **fields)
            return roster
        finally:
            timer.cancel()

    def receive(self, message: Message) -> None:
        self._silence = 0.0
        match message:
            case {"notice": "beat"}:
                pass
            case {"notice": str(kind)}:
                self._unheard.append(message)
                self.listen(self._audience)
                if kind == "evicted":
                    self.lose(f"this rank was evicted from its job: it {message.get('text')}")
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
            case {"error": str(text)}:
                self.worth_retrying = bool(reply.get("retry"))
                future.set_exception(RendezvousError(printable(text)))
            case {"value": {"seal": _} as roster}:
                self._audience = None  # what follows is for the generation that is not built yet
                future.set_result(roster)
            case _:
                future.set_result(reply.get("value"))

    async def _beat(self) -> None:
        while not self.lost:
            passed = await wire.tick(min(1.5, self._patience / 5))
            self._silence += passed  # read only now: a message may have reset it meanwhile
            self.send("beat")
            if self._silence > self._patience:
                self.send("forsake")  # should it wake, it learns that the fault was its own
                self.server_gone(f"has not answered for {self._patience:g} s")

    def server_gone(self, how: str) -> None:
        self.worth_retrying = True
        self.lose(f"the rendezvous server at {self.address} {how}")

    def lose(self, reason: str) -> None:
        if self.lost:
            return
        self.lost = printable(reason)
        self._connection.close()
        self.listen(self._audience)
        while self._requests:
            future = self._requests.popitem()[1]
            if not future.done():
                future.set_exception(RendezvousError(self.lost))

    async def close(self) -> None:
        self._audience = None
        self.lose("this rank has left its job")
        await self.tasks.close()


class SocketClient(Client):
    def __init__(self, channel: Channel, address: Address, patience: float) -> None:
        outbox = wire.Outbox(channel)
        super().__init__(outbox, address, patience)
        self._channel = channel
        self.local_ip: str = channel.sock.getsockname()[0]
        self.server_ip: str = channel.sock.getpeername()[0]
        self.wildcard: str | None = None
        """The server's listening address, if that is every address of its host."""
        self.tasks.start(outbox.drain)
        self.tasks.start(self._read)

    @classmethod
    async def dial(
        cls, address: Address, credentials: Credentials, patience: float
    ) -> "SocketClient":
        """Try once. Raises `OSError` if it is worth trying again, or else `RendezvousError`."""
        async with asyncio.timeout(limits.HANDSHAKE_SECONDS):
            channel = await Channel.dial(address, wire.tune)
            client: SocketClient | None = None
            try:
                await _introduce(channel, address, credentials)
                client = cls(channel, address, patience)
                client.wildcard = (await client.request("hello", patience=patience))["wildcard"]
            except BaseException as error:
                if not client:
                    channel.close()
                    raise
                await client.close()
                if isinstance(error, RendezvousError):
                    raise ConnectionResetError(str(error)) from None
                raise
        return client

    async def _read(self) -> None:
        try:
            while not self.lost:
                self.receive(await self._channel.receive())
        except (OSError, ProtocolError) as error:
            self.server_gone(f"is gone: {error}")

    async def close(self) -> None:
        try:
            await see_through(super().close())
        finally:
            self._channel.close()


async def _introduce(channel: Channel, address: Address, credentials: Credentials) -> None:
    try:
        await credentials.introduce(channel, address.host)
    except AuthenticationError as error:
        raise AuthenticationError(f"the server at {address} refused this rank: {error}") from None
    except ProtocolError as error:
        raise RendezvousError(f"cannot use {address} as a rendezvous server: {error}") from None
