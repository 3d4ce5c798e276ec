"""The rendezvous server: connections and a clock around its `ServerState`."""

import asyncio
import errno
import itertools
import os
import socket
from typing import Self

from ringcomm.config import Tls
from ringcomm.config.checks import check_range, check_token
from ringcomm.errors import NotInitializedError, RendezvousError
from ringcomm.rendezvous import commands, watchdog, wire
from ringcomm.rendezvous.member import Member
from ringcomm.rendezvous.state import ServerState
from ringcomm.transport.address import Address, is_wildcard
from ringcomm.transport.channel import Channel, Message
from ringcomm.transport.handshake import Credentials
from ringcomm.transport.interface import is_mine
from ringcomm.transport.listener import Listener, bind_tcp
from ringcomm.transport.service import ServiceLoop, Tasks

_TICK = 0.1
_LINGER = 1.0
"""Seconds for which a closing connection may go on sending what is queued."""


class Server:
    """Turns what arrives on connections of any kind into commands, and sends out the replies."""

    def __init__(self, state: ServerState) -> None:
        self.state = state
        self._connections: dict[int, wire.ControlConnection] = {}
        self._ids = itertools.count()

    def accept(self, connection: wire.ControlConnection) -> int:
        """Returns the new member's id."""
        self._connections[member := next(self._ids)] = connection
        self.apply(commands.Connect(member, os.urandom(32)))
        return member

    def receive(self, member: int, message: Message) -> None:
        self.apply(commands.parse(member, message, self.state.verbs))

    def apply(self, command: commands.Command) -> None:
        for member, message in self.state.apply(command):
            if member not in self._connections:
                continue
            if message:
                self._connections[member].send(message)
            else:
                self._connections.pop(member).close()


class SocketServer(Server):
    """Serves on the running loop."""

    def __init__(self, sock: socket.socket, credentials: Credentials) -> None:
        self.address = Address(*sock.getsockname()[:2])
        super().__init__(ServerState(self.address.host if is_wildcard(self.address.host) else None))
        self._listener = Listener(sock, credentials, self._serve)
        self._writers: set[asyncio.Task[None]] = set()
        self._watch = watchdog.ClientWatch(self._member, self._vouch_for)
        self._tasks = Tasks()
        self._tasks.start(self._keep_time)

    @classmethod
    async def start(cls, address: Address, credentials: Credentials) -> "SocketServer":
        try:
            found = await address.resolve()
            family, target = next((each for each in found if is_mine(each[1][0])), found[0])
            credentials.check_may_listen(target[0])
            return cls(bind_tcp(family, target, wire.tune), credentials)
        except OSError as error:
            in_use = error.errno == errno.EADDRINUSE
            reason = f"port {address.port} is already in use" if in_use else error
            raise RendezvousError(f"cannot host the rendezvous at {address}: {reason}") from error

    def _member(self, id: int) -> Member | None:
        return self.state.members.get(id)

    def _vouch_for(self, id: int) -> None:
        self.apply(commands.Alive(id))

    async def _keep_time(self) -> None:
        while True:
            seconds = await wire.tick(_TICK)
            self._watch.check_neighbours()
            self.apply(commands.Tick(seconds))

    async def _serve(self, channel: Channel, first: Message) -> bool:
        if first.get("do") == "watchdog":
            await self._watch.serve(channel, first)
            return False
        queue = wire.SendQueue(channel)
        member = self.accept(queue)
        writer = asyncio.create_task(queue.drain())
        self._writers.add(writer)
        reader = asyncio.create_task(self._read(channel, member, first))
        try:
            await queue.closed.wait()
            await asyncio.wait([writer], timeout=_LINGER)
        finally:
            self._writers.remove(writer)
            reader.cancel()
            writer.cancel()
            await asyncio.gather(reader, writer, return_exceptions=True)
        return False

    async def _read(self, channel: Channel, member: int, message: Message) -> None:
        try:
            if notice := self._watch.add(member, channel, message):
                self._connections[member].send(notice)
            while True:
                self.receive(member, message)
                message = await channel.receive()
        finally:  # on the end of the stream, or on anything that a client should not have sent
            self._watch.remove(member)
            self.apply(commands.Disconnect(member))

    async def close(self) -> None:
        await self._tasks.close()
        self.apply(commands.ShutDown())
        if self._writers:
            await asyncio.wait(self._writers, timeout=_LINGER)
        await self._listener.close()
        self._watch.close()


class RendezvousServer:
    """Lets the ranks of any number of jobs find each other. Use `async with`, or `with`.

    It runs on a thread of its own, so it goes on serving while its host's loop is busy. Listening
    beyond loopback takes a `token`, or `insecure=True`.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        insecure: bool = False,
    ) -> None:
        check_range("port", port, 0, 65535)
        check_token(token)
        self._wanted = Address(host.removeprefix("[").removesuffix("]") or "0.0.0.0", port)
        self._credentials = Credentials(token, tls, insecure)
        self._running: tuple[ServiceLoop, SocketServer] | None = None

    @property
    def address(self) -> str:
        """`host:port`, for `connect`."""
        if not self._running:
            raise NotInitializedError("the server is not running: enter it with `async with`")
        return str(self._running[1].address)

    def __enter__(self) -> Self:
        if self._running:
            raise RendezvousError("the server is running already")
        thread = ServiceLoop("ringcomm-server")
        try:
            service = thread.submit(SocketServer.start(self._wanted, self._credentials)).result()
        except BaseException:
            thread.stop()
            raise
        self._running = thread, service
        return self

    def __exit__(self, *exception: object) -> None:
        if self._running:
            (thread, service), self._running = self._running, None
            try:
                thread.submit(service.close()).result()
            finally:
                thread.stop()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()
