"""The rendezvous server: sockets and a clock around the `Hub`."""

import asyncio
import errno
import socket
from typing import Self

from ringcomm.config import Tls
from ringcomm.config.checks import check_integer, check_token
from ringcomm.errors import NotInitializedError, RendezvousError
from ringcomm.rendezvous import wire
from ringcomm.rendezvous.member import Member
from ringcomm.rendezvous.state import Hub
from ringcomm.transport.address import Address, is_wildcard
from ringcomm.transport.channel import Channel, Message
from ringcomm.transport.handshake import Credentials
from ringcomm.transport.listener import Listener, bind_tcp
from ringcomm.transport.service import ServiceLoop, Tasks

_TICK = 0.1
_LAST_WORDS = 1.0


class Service:
    """Serves on the running loop."""

    def __init__(self, sock: socket.socket, credentials: Credentials) -> None:
        self.address = Address(*sock.getsockname()[:2])
        self.hub = Hub(self.address.host if is_wildcard(self.address.host) else None)
        self._listener = Listener(sock, credentials, self._serve)
        self._writers: set[asyncio.Task[None]] = set()
        self._tasks = Tasks()
        self._tasks.start(self._keep_time)

    @classmethod
    async def start(cls, address: Address, credentials: Credentials) -> "Service":
        try:
            family, target = (await address.resolve())[0]
            credentials.check_may_listen(target[0])
            return cls(bind_tcp(family, target, wire.tune), credentials)
        except OSError as error:
            in_use = error.errno == errno.EADDRINUSE
            reason = f"port {address.port} is already in use" if in_use else error
            raise RendezvousError(f"cannot host the rendezvous at {address}: {reason}") from error

    async def _keep_time(self) -> None:
        while True:
            self.hub.tick(await wire.tick(_TICK))

    async def _serve(self, channel: Channel, first: Message) -> bool:
        outbox = wire.Outbox(channel)
        member = self.hub.connect(outbox)
        writer = asyncio.create_task(outbox.drain())
        self._writers.add(writer)
        reader = asyncio.create_task(self._read(channel, member, first))
        try:
            await outbox.closed.wait()
            await asyncio.wait([writer], timeout=_LAST_WORDS)
        finally:
            self._writers.remove(writer)
            reader.cancel()
            writer.cancel()
            await asyncio.gather(reader, writer, return_exceptions=True)
        return False

    async def _read(self, channel: Channel, member: Member, message: Message) -> None:
        try:
            while True:
                self.hub.receive(member, message)
                message = await channel.receive()
        finally:  # on the end of the stream, or on anything that a client should not have sent
            self.hub.disconnect(member)

    async def close(self) -> None:
        await self._tasks.close()
        self.hub.shut_down()
        if self._writers:
            await asyncio.wait(self._writers, timeout=_LAST_WORDS)
        await self._listener.close()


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
        check_integer("port", port, 0, 65535)
        check_token(token)
        self._wanted = Address(host.removeprefix("[").removesuffix("]") or "0.0.0.0", port)
        self._credentials = Credentials(token, tls, insecure)
        self._running: tuple[ServiceLoop, Service] | None = None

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
            service = thread.submit(Service.start(self._wanted, self._credentials)).result()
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
