"""One rank's listeners, and the dialling of its peers on first use.

When two ranks dial each other at once, the lower rank's call is the one that is answered.
"""

import asyncio
import contextlib
import errno
import logging
import os
import secrets
import socket
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

from ringcomm.config import Backend, TcpConfig
from ringcomm.errors import ConfigurationError, DistributedError, ProtocolError
from ringcomm.support import limits, memory, system
from ringcomm.transport.address import Address, is_loopback, is_wildcard
from ringcomm.transport.channel import Channel, Message
from ringcomm.transport.handshake import Credentials
from ringcomm.transport.link import Link, link_of
from ringcomm.transport.listener import Listener, bind_first_free
from ringcomm.transport.ring import RING_SIZE, RingStream, map_ring
from ringcomm.transport.service import Tasks
from ringcomm.transport.shared import OUTBOX_SIZE, Outbox, SharedLink, map_whole
from ringcomm.transport.streams import stream_of

log = logging.getLogger("ringcomm")
_TCP = socket.AF_INET, socket.AF_INET6
_OTHER_NAMESPACE = (
    "it is on this machine, but in another network namespace; give the containers the same one,"
    " or choose Backend.TCP"
)


class Contact(NamedTuple):
    """How to reach a rank."""

    host: str
    """Equal for ranks on one host."""
    ip: str | None
    """`None` for a rank on the rendezvous server's host: dial it where you dialled that."""
    port: int | None
    local: str | None
    """The name of its local socket, if it has shared memory."""


class Subscriber(Protocol):
    def attach(self, rank: int, link: Link) -> None: ...
    def unreachable(self, rank: int, reason: str) -> None: ...
    def out_of_descriptors(self, error: OSError) -> None: ...


def tune(config: TcpConfig, sock: socket.socket, *, loopback: bool) -> None:
    """Set a data socket's options. The buffers only count if set before listen or connect."""
    if loopback:
        system.disable_pacing(sock)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, config.nodelay)
    if config.keepalive:
        system.enable_keepalive(sock)
    if config.socket_buffer_size:
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            sock.setsockopt(socket.SOL_SOCKET, option, config.socket_buffer_size)


class Connector:
    """Lives on the service loop, except for `dial`. Listens at `ip` from the moment it is made."""

    _subscriber: Subscriber

    def __init__(
        self,
        backend: Backend,
        config: TcpConfig,
        credentials: Credentials,
        ip: str,
        known_as: str | None = None,
        heartbeat_timeout: float = 0.0,
    ) -> None:
        """A peer may take `heartbeat_timeout` to answer a dial, since it may be silent so long."""
        self._heartbeat_timeout = heartbeat_timeout
        self._backend, self._config, self._credentials = backend, config, credentials
        self._prepare = partial(tune, config, loopback=is_loopback(ip))
        self._tasks = Tasks()
        self._listeners: list[Listener] = []
        self._started = asyncio.Event()
        self._dialling: set[int] = set()
        self._linked: set[int] = set()
        self._reported: set[str] = set()
        self._outbox: Outbox | None = None
        port = None if backend is Backend.CPU else self._listen_on_tcp(ip)
        local = None if backend is Backend.TCP else self._listen_locally()
        known_as = config.advertise or known_as or (None if is_wildcard(ip) else ip)
        self.contact = Contact(system.host_identity(), known_as, port, local)

    def _listen_on_tcp(self, ip: str) -> int:
        self._credentials.check_may_listen(ip)
        sock = bind_first_free(ip, self._config.ports or [0], self._prepare)
        self._listeners.append(Listener(sock, self._credentials, self._answer, self._exhausted))
        return int(sock.getsockname()[1])

    def _listen_locally(self) -> str | None:
        try:
            self._outbox = Outbox()
        except OSError as error:
            self._do_without_shared_memory(str(error))
            return None
        name, sock = secrets.token_hex(16), system.local_socket()
        sock.bind(system.local_address(name))
        sock.listen(socket.SOMAXCONN)
        self._listeners.append(
            Listener(sock, Credentials(self._credentials.token), self._answer, self._exhausted)
        )
        return name

    def _do_without_shared_memory(self, reason: str) -> None:
        if self._backend is Backend.CPU:
            raise ConfigurationError(f"Backend.CPU needs shared memory, but {reason}")
        level = logging.WARNING if system.HAS_LOCAL_ADDRESSES else logging.INFO
        log.log(level, "using TCP instead of shared memory, which is slower: %s", reason)

    def start(
        self,
        rank: int,
        contacts: Sequence[Contact],
        nonce: bytes,
        server_ip: str,
        subscriber: Subscriber,
    ) -> None:
        """Begin to link up with the ranks that were given the same `nonce`."""
        self._rank, self._contacts, self._nonce = rank, contacts, nonce
        self._server_ip, self._subscriber = server_ip, subscriber
        self._started.set()
        for peer, contact in enumerate(contacts):
            if not self.shares_memory(peer) and None in (contact.port, self.contact.port):
                raise ConfigurationError(
                    f"Backend.CPU needs shared memory, but ranks {rank} and {peer} have none in"
                    " common: they are on different hosts, or in different containers"
                )

    def shares_memory(self, rank: int) -> bool:
        theirs, mine = self._contacts[rank], self.contact
        return bool(theirs.local and mine.local and theirs.host == mine.host)

    def _exhausted(self, error: Exception) -> bool:
        """Report a lack of descriptors, which is this rank's fault and not a peer's."""
        if not (isinstance(error, OSError) and system.is_out_of_descriptors(error)):
            return False
        if self._started.is_set():
            self._subscriber.out_of_descriptors(error)
        return True

    # Dialling

    def dial(self, rank: int) -> None:
        """From any thread. Ends in the subscriber's `attach` or `unreachable`."""
        self._tasks.start_threadsafe(self._dial, rank)

    async def _dial(self, rank: int) -> None:
        if rank in self._linked:
            return
        self._dialling.add(rank)
        contact, where = self._contacts[rank], "its local socket"
        refusal: OSError | None = None
        try:
            shares = self.shares_memory(rank)
            if shares and (refusal := await self._dial_locally(rank, contact)) is None:
                return
            address = Address(contact.ip or self._server_ip, contact.port or 0)
            where = str(address)
            for stream in range(self._config.streams):
                async with asyncio.timeout(limits.HANDSHAKE_SECONDS):
                    channel = await Channel.dial(address, self._prepare)
                if not await self._call(rank, stream, channel, self._credentials, address.host):
                    break
            self._explain_tcp(rank, refusal)  # only now is it known that the rank had not left
        except (OSError, DistributedError) as error:
            if not self._exhausted(error):
                self._subscriber.unreachable(rank, f"{where}: {str(error) or 'no answer'}")
        finally:
            self._dialling.discard(rank)

    def _explain_tcp(self, rank: int, refusal: OSError | None) -> None:
        """Within a machine, warn once for each cause. A rank with no shared memory says its own."""
        theirs, mine = self._contacts[rank], self.contact
        if not (theirs.local and mine.local):
            return
        if not (refusal or system.same_kernel(mine.host, theirs.host)):
            log.info("using TCP, as rank %d is on another host", rank)
        elif (cause := str(refusal or _OTHER_NAMESPACE)) not in self._reported:
            self._reported.add(cause)
            log.warning("using TCP, as rank %d's shared memory is out of reach: %s", rank, cause)

    async def _dial_locally(self, rank: int, contact: Contact) -> OSError | None:
        """Why memory is not shared, if it is not: hosts cloned from one image can look like one."""
        try:
            address = system.local_address(contact.local or "")
            channel = await Channel.open(system.local_socket(), address)
            await self._call(rank, 0, channel, Credentials(self._credentials.token), "")
        except OSError as error:
            if None in (contact.port, self.contact.port):
                raise
            return error
        return None

    async def _call(
        self, rank: int, stream: int, channel: Channel, credentials: Credentials, host: str
    ) -> bool:
        """False if the peer's own call to this rank takes the place of this one."""
        answered = False
        try:
            async with asyncio.timeout(max(6 * limits.HANDSHAKE_SECONDS, self._heartbeat_timeout)):
                await credentials.introduce(channel, host)
                hello = {"nonce": self._nonce, "from": self._rank, "to": rank, "stream": stream}
                await channel.send(hello)
                if (await channel.receive(limits.KIB)).get("answered"):
                    answered = await self._attach(rank, channel)
        finally:
            if not answered:
                channel.close()
        return answered

    # Answering

    async def _answer(self, channel: Channel, hello: Message) -> bool:
        await self._started.wait()
        rank = hello.get("from")
        if (hello.get("nonce"), hello.get("to")) != (self._nonce, self._rank):
            raise ProtocolError("it is from another job, or another generation")
        if type(rank) is not int or not 0 <= rank < len(self._contacts):
            raise ProtocolError("it names no rank of this group")
        first = not hello.get("stream")
        if first and (rank in self._linked or (rank in self._dialling and self._rank < rank)):
            await channel.send({"answered": False})
            return False
        self._linked.add(rank)
        try:
            await channel.send({"answered": True})
            return await self._attach(rank, channel)
        except OSError as error:
            if channel.sock.family in _TCP or self.contact.port is None:
                self._exhausted(error)
            if first:  # it will try again over TCP
                self._linked.discard(rank)
            raise

    async def _attach(self, rank: int, channel: Channel) -> bool:
        sock, size = channel.sock, self._config.buffer_size
        if sock.family in _TCP:
            self._prepare(sock)
            link = link_of(stream_of(sock), size)
        else:
            link = await self._share_memory(channel)
        self._linked.add(rank)
        self._subscriber.attach(rank, link)
        return True

    async def _share_memory(self, channel: Channel) -> SharedLink:
        assert self._outbox
        if not system.same_user(channel.sock):
            raise PermissionError("it runs as another user")
        with contextlib.ExitStack() as stack:
            ring = stack.enter_context(memory.create_shared_memory(RING_SIZE)).fileno()
            system.send_descriptors(channel.sock, b"\0", [self._outbox.fd, ring])
            data, files = await channel.retry(system.receive_files, channel.sock, 1, 2)
            fds = [stack.enter_context(file).fileno() for file in files]
            if data and len(fds) < 2:  # the kernel drops those that it has no free number for
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            sizes = [os.fstat(fd).st_size for fd in fds]
            if sizes != [OUTBOX_SIZE, RING_SIZE]:
                raise ConnectionResetError("no shared memory came with the handshake")
            stream = RingStream(channel.sock, map_ring(ring), map_ring(fds[1]))
            theirs = map_whole(fds[0]).data
        # Each end says that it has the memory, so that both turn to TCP if one has not.
        await channel.write(b"\0")
        await channel.read(1)
        return SharedLink(stream, self._outbox, theirs, system.process_at(channel.sock))

    async def stop(self) -> None:
        """Make and take no more calls."""
        await self._tasks.close()
        while self._listeners:  # TCP's first, or a peer that dials now would fall back to it
            await self._listeners.pop(0).close()

    def close(self) -> None:
        """Give up the shared memory, once every link has been closed."""
        if self._outbox:
            self._outbox.close()
            self._outbox = None
