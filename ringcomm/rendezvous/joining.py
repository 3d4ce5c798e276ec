"""Reaching the rendezvous server, or hosting it. Only a process that hosts loads its code."""

import asyncio
import contextlib
import errno
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ringcomm.errors import AuthenticationError, RendezvousError
from ringcomm.rendezvous import wire
from ringcomm.rendezvous.port_mapper import PortMapper
from ringcomm.rendezvous.socket_client import SocketClient
from ringcomm.support import limits
from ringcomm.transport import interface
from ringcomm.transport.address import Address
from ringcomm.transport.channel import Channel, race
from ringcomm.transport.handshake import Credentials
from ringcomm.transport.listener import bind_first_free
from ringcomm.world import Late, WorldInfo

if TYPE_CHECKING:
    from ringcomm.rendezvous.server import SocketServer

_PROBE_SECONDS = 2.0
_current: Counter[tuple[str | None, str]] = Counter()
_next: Counter[tuple[str | None, str]] = Counter()
"""By launch and name, the numbers of this process's latest job and of its next."""


class Hosting(Enum):
    NO = auto()
    YES = auto()
    UNLESS_RUNNING = auto()


class JoinOptions(NamedTuple):
    """Which job to join, where, and as whom."""

    address: Address
    hosting: Hosting
    name: str
    rank: int | None
    world_size: int | None
    late: Late = False
    launch_id: str | None = None
    """If given, the server takes any port, which the other ranks look up with a port mapper."""
    worker_id: str | None = None
    announce: Callable[[Address], None] | None = None
    """If given, this process hosts the server on any port, and tells the others through this."""
    other_hosts: tuple[str, ...] = ()
    """More names and addresses of a running server's host. The first to answer is used."""
    standbys: tuple[Address, ...] = ()
    """The other servers of the same state."""

    @classmethod
    def of(cls, world: WorldInfo, default_port: int, name: str = "default") -> "JoinOptions":
        world.validate()
        launch_id, standbys = None, list[Address]()
        if world.rendezvous:
            address, *standbys = Address.parse_all(world.rendezvous, default_port)
            hosting, name = Hosting.NO, world.full_name(name)
        elif world.world_size == 1:
            address, hosting = Address("127.0.0.1", 0), Hosting.YES
        else:
            address = Address.parse(world.master_addr, 0)._replace(port=world.master_port)
            if address.host == "localhost" and world.local_world_size == world.world_size:
                address = address._replace(host="127.0.0.1")  # no other host needs to get in
            hosting = Hosting.NO if world.rank or world.late is True else Hosting.UNLESS_RUNNING
            launch_id = world.launch_id
        place = world.rank, world.world_size, world.late
        return cls(
            address, hosting, name, *place, launch_id, world.worker_id, standbys=(*standbys,)
        )

    def port_mapper(self, ports: range | None) -> PortMapper:
        """A script that connects again gets a new server, so its jobs are numbered in the name."""
        key = self.launch_id, self.name
        if self.late is not True:  # a late joiner returns to the job that it was last in
            _current[key] = _next[key]
        name = f"job {self.launch_id}/{self.name}/{_current[key]}"
        return PortMapper(name, self.address.host, ports)

    def count_join(self) -> None:
        if self.launch_id:
            _next[self.launch_id, self.name] = _current[self.launch_id, self.name] + 1


def host_anywhere(host: str, ports: range | None, credentials: Credentials) -> "SocketServer":
    """A server on any free port, for ranks that know this host as `host`."""
    from ringcomm.rendezvous.server import SocketServer

    ip = interface.address_behind(host, authenticated=bool(credentials.token))
    credentials.check_may_listen(ip)
    return SocketServer(bind_first_free(ip, ports or [0], wire.tune), credentials)


async def host(options: JoinOptions, credentials: Credentials) -> "SocketServer | None":
    """The server that this process is to host, if any."""
    if options.hosting is Hosting.NO:
        return None
    from ringcomm.rendezvous.server import SocketServer

    address = options.address
    may_open = credentials.token or credentials.insecure
    if options.hosting is Hosting.UNLESS_RUNNING and may_open:
        ip = interface.address_behind(address.host, authenticated=bool(credentials.token))
        address = address._replace(host=ip)
    try:
        return await SocketServer.start(address, credentials)
    except RendezvousError as error:
        in_use = getattr(error.__cause__, "errno", None) == errno.EADDRINUSE
        optional = in_use and options.hosting is Hosting.UNLESS_RUNNING
        if optional and await _is_server(options.address, credentials):
            return None
        raise


async def _is_server(address: Address, credentials: Credentials) -> bool:
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            await (await SocketClient.dial(address, credentials, _PROBE_SECONDS)).close()
    except AuthenticationError:
        raise
    except (OSError, RendezvousError):
        return False
    return True


async def find_route(hosts: Sequence[str], port: int) -> Address:
    """An address at which a running server answers, given several for its host."""
    try:
        async with asyncio.timeout(limits.HANDSHAKE_SECONDS):
            dials = [partial(Channel.dial, Address(host, port)) for host in hosts]
            with contextlib.closing(await race(dials)) as channel:
                return Address(channel.sock.getpeername()[0], port)
    except OSError as error:
        raise RendezvousError(
            f"cannot reach rank 0 on port {port} of any of {', '.join(hosts)}"
            f" ({str(error) or 'no answer'}). On rank 0, set RINGCOMM_TCP_INTERFACE to an"
            " interface that this host can reach, or RINGCOMM_TCP_ADVERTISE to the address to dial"
        ) from None


async def reach(
    address: Address,
    credentials: Credentials,
    heartbeat_timeout: float,
    deadline: float,
    *,
    is_rank: bool = False,
    standbys: Sequence[Address] = (),
) -> SocketClient:
    """Keep dialling until `deadline`, in the loop's time: ranks may start before their server."""
    pause, trouble = 0.005, "no answer"
    try:
        async with asyncio.timeout_at(deadline):
            if not standbys:
                await address.wait_for_name(deadline - asyncio.get_running_loop().time())
            while True:
                try:
                    return await SocketClient.dial(
                        address, credentials, heartbeat_timeout, is_rank=is_rank, standbys=standbys
                    )
                except OSError as error:
                    trouble = str(error) or trouble
                await asyncio.sleep(pause)
                pause = min(2 * pause, 0.2)
    except TimeoutError:
        where = ",".join(map(str, (address, *standbys)))
        raise RendezvousError(
            f"Timed out: no rendezvous server answers at {where} ({trouble});"
            " if rank 0 is to host it, then rank 0 is missing"
        ) from None
