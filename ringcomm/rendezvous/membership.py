"""A process's life in a job: joining it, regrouping, and leaving."""

import asyncio
import contextlib
import math
from collections.abc import Coroutine, Sequence
from typing import TYPE_CHECKING, Any

from ringcomm.config import BackendConfig, TcpConfig
from ringcomm.errors import RendezvousError
from ringcomm.rendezvous import joining, local_status, wire
from ringcomm.rendezvous.client import Client
from ringcomm.rendezvous.generation import REGROUPED, Generation
from ringcomm.rendezvous.info import rank_info
from ringcomm.rendezvous.joining import Hosting, JoinOptions
from ringcomm.rendezvous.port_mapper import PortMapper
from ringcomm.rendezvous.socket_client import SocketClient
from ringcomm.support import exits
from ringcomm.transport import interface
from ringcomm.transport.address import Address, is_loopback, is_wildcard
from ringcomm.transport.channel import Message
from ringcomm.transport.connector import Connector
from ringcomm.transport.handshake import Credentials
from ringcomm.transport.poller import new_poller
from ringcomm.transport.service import run_to_end

if TYPE_CHECKING:
    from ringcomm.rendezvous.server import SocketServer

_QUICK_EXIT = 1.0


class Membership:
    generation: Generation
    address: Address
    """Of the rendezvous server."""
    standbys: Sequence[Address] = ()
    lingers = True
    """Whether a server hosted here outlasts this rank, for the sake of the others."""

    def __init__(self, config: BackendConfig) -> None:
        self.config = config
        self.tcp = TcpConfig.from_backend_config(config)
        self._credentials = Credentials(config.token, config.tls, config.insecure)
        self._server: SocketServer | None = None
        self._client: Client | None = None
        self._port_mapper: PortMapper | None = None
        self._entering: asyncio.Task[None] | None = None
        self._name = ""
        self._worker_id: str | None = None

    @property
    def client(self) -> Client:
        assert self._client
        return self._client

    async def join_unless_left(self, options: JoinOptions) -> None:
        await self._unless_left(self.join(options))

    async def _unless_left(self, entering: Coroutine[Any, Any, None]) -> None:
        """Only `leave` cancels a join or a regroup, once, so that it always gets to clean up."""
        self._entering = task = asyncio.create_task(entering)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    async def join(self, options: JoinOptions) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.config.timeout
        self._name, self._worker_id = options.name, options.worker_id
        self.address, self.standbys = await self._locate(options), options.standbys
        earlier: RendezvousError | None = None
        while True:
            try:
                self._client = await joining.reach(
                    self._dialable(),
                    self._credentials,
                    self.config.heartbeat_timeout,
                    deadline,
                    is_rank=True,
                    standbys=self.standbys,
                )
            except RendezvousError as error:
                raise earlier or error from None
            self._client.tasks.start(local_status.serve, self._client, options.name)
            try:
                request = {"name": options.name, "rank": options.rank, "size": options.world_size}
                await self._enter_generation(
                    "join", deadline - loop.time(), late=options.late, **request
                )
                options.count_join()
                return
            except RendezvousError as error:
                if not self._client.worth_retrying or loop.time() >= deadline:
                    raise
                earlier = error  # its host may be about to start the next job's server
                await self._client.close()

    async def _locate(self, options: JoinOptions) -> Address:
        """The server's address, once it is hosted here or looked up, as `options` say."""
        if options.announce:
            host, ports = options.address.host, self.tcp.ports
            self._server = joining.host_anywhere(host, ports, self._credentials)
            options.announce(self._server.address)
            return self._server.address
        if options.other_hosts:
            host, port = options.address
            return await joining.find_route([host, *options.other_hosts], port)
        if not options.launch_id:
            self._server = await joining.host(options, self._credentials)
            return self._server.address if self._server else options.address
        self._port_mapper = options.port_mapper(self.tcp.ports)
        if options.hosting is Hosting.NO:
            return await self._port_mapper.look_up(self.config.timeout)
        self._server = joining.host_anywhere(
            options.address.host, self.tcp.ports, self._credentials
        )
        await self._port_mapper.publish(self._server.address)
        return self._server.address

    def _dialable(self) -> Address:
        if self._server and is_wildcard(self.address.host):
            return self.address._replace(host="::1" if ":" in self.address.host else "127.0.0.1")
        return self.address

    async def regroup(self, min_size: int, timeout: float, exclude: Sequence[int] = ()) -> None:
        await self._unless_left(self._regroup(min_size, timeout, exclude))

    async def _regroup(self, min_size: int, timeout: float, exclude: Sequence[int]) -> None:
        old = self.generation
        try:
            await self._enter_generation(
                "regroup", timeout, generation=old.number, min_size=min_size, exclude=exclude
            )
        finally:
            old.regrouping = None
            if self.generation is not old and old not in self.generation.earlier:
                await run_to_end(old.close(REGROUPED))

    async def _enter_generation(self, verb: str, timeout: float, **request: Any) -> None:
        """Open new listeners, wait for the next roster, and build its generation."""
        client = self._client
        assert isinstance(client, SocketClient)
        # A rank that reached the server over loopback must still be open to whoever can reach that.
        ip = (
            client.wildcard if client.wildcard and is_loopback(client.local_ip) else client.local_ip
        )
        if self.tcp.interface:
            ip = interface.address_of(self.tcp.interface, like=ip)
        # A rank that gives the others no address is dialled at the server's host.
        known_as = client.local_ip if is_wildcard(ip) and not is_loopback(client.local_ip) else None
        connector = Connector(
            self.config.backend,
            self.tcp,
            self._credentials,
            ip,
            known_as,
            math.inf,  # a busy peer may take any time to answer, and the server tells of a lost one
        )
        try:
            info = rank_info(connector.contact, self.config, self._server is not None)
            info["worker_id"] = self._worker_id
            if verb == "regroup":
                info |= self.generation.lasting_info()
            answer = await client.request_roster(verb, timeout, info=info, **request)
        except BaseException:
            with contextlib.closing(connector):
                await run_to_end(connector.stop())
            raise
        self._begin(answer, client, connector)

    def _begin(self, answer: Message, client: SocketClient, connector: Connector) -> None:
        previous = getattr(self, "generation", None)
        self.generation = generation = Generation(
            answer, self.config, self.tcp.streams, client, connector, new_poller(), None, previous
        )
        generation.engine.start()
        client.set_handler(generation)
        contacts = generation.roster.contacts
        connector.start(answer["rank"], contacts, answer["nonce"], client.server_ip, generation)

    async def leave(self, error: BaseException | None) -> None:
        """Safe at any point. With an `error`, the others are told of it, and quickly."""
        if self._entering:
            await asyncio.sleep(0)  # lets it take its first step
            self._entering.cancel()
            await asyncio.gather(self._entering, return_exceptions=True)
        timeout = _QUICK_EXIT if error else self.config.timeout
        async with contextlib.AsyncExitStack() as stack:
            if self._server:
                stack.push_async_callback(self._server.close)
                stack.push_async_callback(self._await_other_ranks, self._server, timeout)
            if self._port_mapper:
                stack.push_async_callback(self._port_mapper.close)
            if self._client:
                stack.push_async_callback(self._client.close)
            if hasattr(self, "generation"):
                stack.push_async_callback(self.generation.close, "the group has been closed")
                knew_of_failure = await self.generation.leave(error, timeout)
                await asyncio.sleep(0)  # news of a failure goes first
                await self.client.leave(
                    timeout,
                    wrote_to=self.generation.engine.unacknowledged(),
                    secondary=exits.is_secondary(error),
                    knew_of_failure=knew_of_failure,
                )

    async def _await_other_ranks(self, server: "SocketServer", timeout: float) -> None:
        """The rank that hosts the server may finish first, while the others still need it."""
        jobs = [job for job in server.state.jobs.get(self._name, ()) if job.generation >= 0]
        left = timeout if self.lingers else 0.0
        while left > 0 and jobs and hasattr(self, "generation") and jobs[0].present:
            left -= await wire.tick(0.005)
