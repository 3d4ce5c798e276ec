"""Finding a job's rendezvous when all that its ranks share is a host and a name for the job.

The server takes any free port, and the port mapper tells every caller the name's digest and that
port. Within one Linux host it is a local socket named by the digest. Otherwise the name hashes to a
few ports, the mapper takes the first that is free, and the other ranks try those few until they
read their own digest. Callers send nothing and gain no access, so the mapper needs no token.
"""

import asyncio
import contextlib
import hashlib
import os
import socket
import struct
from collections.abc import Awaitable, Callable
from functools import partial

from ringcomm.errors import RendezvousError
from ringcomm.support import system
from ringcomm.transport.address import Address, is_wildcard
from ringcomm.transport.channel import Channel, ready
from ringcomm.transport.listener import bind_first_free
from ringcomm.transport.service import Tasks

PORTS = range(20000, 29000)
"""Below the ports that systems hand out, and below torch's and ringcomm's defaults."""
_CANDIDATES = 8
_ANSWER = struct.Struct("<32sH")
_READ_SECONDS = 5.0


class PortMapper:
    """The server's host calls `publish`, and the other ranks call `look_up`."""

    def __init__(self, name: str, host: str, ports: range | None = None) -> None:
        self._name, self._host = name, host
        self._digest = hashlib.sha256(b"ringcomm port mapper " + os.fsencode(name)).digest()
        self._local = None
        if system.HAS_LOCAL_ADDRESSES and host == "127.0.0.1":
            self._local = system.local_address(self._digest.hex())
        ports = ports or PORTS
        start = int.from_bytes(self._digest[:8]) % max(1, len(ports) - _CANDIDATES + 1)
        self.ports = ports[start : start + _CANDIDATES]
        self._serving: tuple[socket.socket, Tasks] | None = None
        self._error = "no answer"

    async def publish(self, server: Address) -> None:
        """Give out the port of a server on this host, until closed."""
        if self._local:
            sock = self._bind_locally()
        else:
            sock = bind_first_free(server.host, self.ports)
            try:
                await self._refuse_duplicate(sock)
            except BaseException:
                sock.close()
                raise
        sock.setblocking(False)
        tasks = Tasks()
        tasks.start(_answer, system.private(sock), _ANSWER.pack(self._digest, server.port))
        self._serving = sock, tasks

    async def _refuse_duplicate(self, sock: socket.socket) -> None:
        """Raise if a port that was passed over holds a port mapper with this name."""
        ip, port = sock.getsockname()[:2]
        host = "127.0.0.1" if is_wildcard(ip) else ip
        dials = [partial(Channel.dial, Address(host, p)) for p in range(self.ports.start, port)]
        async with asyncio.TaskGroup() as group:  # at once, since each may be silent
            answers = [group.create_task(self._ask(dial)) for dial in dials]
        if any(answer.result() for answer in answers):
            raise self._duplicate()

    def _duplicate(self) -> RendezvousError:
        return RendezvousError(f"{self._name} is already running on this host")

    def _bind_locally(self) -> socket.socket:
        sock = system.local_socket()
        try:
            sock.bind(self._local or "")
        except OSError:
            sock.close()
            raise self._duplicate() from None
        sock.listen(socket.SOMAXCONN)
        return sock

    async def close(self) -> None:
        if self._serving:
            (sock, tasks), self._serving = self._serving, None
            await tasks.close()
            sock.close()

    async def look_up(self, seconds: float) -> Address:
        """The server's address, once it has been published."""
        dials: list[Callable[[], Awaitable[Channel]]]
        if self._local:
            dials, where = [self._dial_locally], "this host"
        else:
            addresses = [Address(self._host, port) for port in self.ports]
            await addresses[0].wait_for_name(seconds)
            dials = [partial(Channel.dial, address) for address in addresses]
            where = f"{addresses[0]}-{self.ports[-1]}"
        polls = [asyncio.create_task(self._poll(dial)) for dial in dials]
        try:
            done, _ = await asyncio.wait(polls, timeout=seconds, return_when="FIRST_COMPLETED")
        finally:
            for poll in polls:
                poll.cancel()
            await asyncio.wait(polls)
        if not done:
            raise RendezvousError(
                f"Timed out after {seconds:g} s looking for rank 0 on {where}: {self._error}"
            )
        return Address(self._host, done.pop().result())

    async def _dial_locally(self) -> Channel:
        channel = await Channel.open(system.local_socket(), self._local)
        if not system.same_user(channel.sock):
            channel.close()
            raise PermissionError("another user's process has taken the job's name")
        return channel

    async def _poll(self, dial: Callable[[], Awaitable[Channel]]) -> int:
        pause = 0.01
        while not (port := await self._ask(dial)):
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, 0.25)
        return port

    async def _ask(self, dial: Callable[[], Awaitable[Channel]]) -> int | None:
        try:
            async with asyncio.timeout(_READ_SECONDS):
                with contextlib.closing(await dial()) as channel:
                    digest, port = _ANSWER.unpack(await channel.read(_ANSWER.size))
        except OSError as error:
            self._error = str(error) or self._error
            return None
        return port if digest == self._digest else None


async def _answer(sock: socket.socket, answer: bytes) -> None:
    while True:
        await ready(sock)
        try:
            with sock.accept()[0] as caller:
                caller.send(answer, system.NO_SIGPIPE)
        except OSError:
            await asyncio.sleep(0.01)
