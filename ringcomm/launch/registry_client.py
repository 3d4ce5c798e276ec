"""An agent's session with the rendezvous server. Node 0 hosts that server, unless one is given."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from ringcomm.config import BackendConfig, TcpConfig
from ringcomm.config.checks import generate_token
from ringcomm.errors import ConfigurationError, RendezvousError
from ringcomm.launch.trace import LogCollector, TraceUpload
from ringcomm.rendezvous import agents, joining
from ringcomm.rendezvous.agents import Failure, JobStatus, NodeStatus
from ringcomm.rendezvous.commands import ClientCommand, Replies
from ringcomm.rendezvous.member import Member
from ringcomm.rendezvous.port_mapper import PortMapper
from ringcomm.rendezvous.state import ServerState
from ringcomm.support import system
from ringcomm.transport.address import Address, is_wildcard
from ringcomm.transport.channel import Channel, Message
from ringcomm.transport.handshake import Credentials
from ringcomm.transport.listener import Listener, bind_first_free
from ringcomm.transport.service import ServiceLoop, result_of
from ringcomm.world import WorldInfo

T = TypeVar("T")
_TORCHRUN_PORT = 29500
_LINGER = 10.0
"""Seconds that node 0 waits for the other agents to learn how the job ended."""
_ANSWER_SECONDS = 0.25
"""An agent waits no longer for the server, since it must go on passing on its ranks' output."""


@dataclass(frozen=True)
class NodeLayout:
    per_node: int
    nodes: int = 1
    node: int = 0
    master_addr: str | None = None
    master_port: int | None = None
    rendezvous: str | None = None
    """The addresses of a server that no node hosts."""
    name: str | None = None

    @property
    def world_size(self) -> int:
        return self.nodes * self.per_node

    @property
    def ranks(self) -> range:
        return range(self.node * self.per_node, (self.node + 1) * self.per_node)


class _TracingState(ServerState):
    """Node 0's server also takes the other nodes' traces."""

    verbs = ServerState.verbs | {"trace": TraceUpload}

    def __init__(self, wildcard: str | None, traces: LogCollector | None) -> None:
        super().__init__(wildcard)
        self.traces = traces

    def serve(self, member: Member, command: ClientCommand) -> Replies:
        if not isinstance(command, TraceUpload):
            yield from super().serve(member, command)
        elif self.traces:
            yield self.traces.receive(command)
        else:
            yield command.refuse("node 0 was started without --trace")


class RegistryClient:
    """A context manager, entered once this node can reach the server."""

    def __init__(
        self, layout: NodeLayout, traces: LogCollector | None, log: Callable[[str], None]
    ) -> None:
        self._layout, self._traces, self._log = layout, traces, log
        self._config = config = BackendConfig()
        config.validate()
        self._host = Address.parse(layout.master_addr or "127.0.0.1", 0).host
        is_private = layout.nodes == 1 and not layout.rendezvous
        self.token = config.token or (generate_token() if is_private else None)
        self._credentials = Credentials(self.token, config.tls, config.insecure)
        self._contact: Message | None = None
        self._asking: Future[Any] | None = None
        self._asked = self._answered = NodeStatus(layout.per_node, True, None)
        """The report that `_asking` carries, and the one that `_status` answers."""
        self._is_alone = False
        self.finished: list[int] = []
        """This node's ranks that have exited with code 0."""
        self._resources = contextlib.AsyncExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._port = self._layout.master_port or _TORCHRUN_PORT
            if self._layout.nodes == 1 and not self._layout.master_port:
                self._port = stack.enter_context(system.reserved_port())
            self._thread = ServiceLoop("ringcomm-launcher")
            stack.callback(self._thread.stop)
            stack.callback(lambda: self._call(self._resources.aclose()))
            self._call(self._open())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return result_of(self._thread.submit(coroutine))

    async def _open(self) -> None:
        config, ports = self._config, TcpConfig.from_backend_config(self._config).ports
        port_mapper = PortMapper(f"the job with --master-port {self._port}", self._host, ports)
        deadline = asyncio.get_running_loop().time() + config.timeout
        if rendezvous := self._layout.rendezvous:
            self._addresses = Address.parse_all(rendezvous, config.tcp_port)
        elif self._layout.node:
            self._addresses = [await port_mapper.look_up(config.timeout)]
        else:
            self._addresses = [await self._host_server(port_mapper, ports)]
        first, *others = self._addresses
        self._client = await joining.reach(
            first, self._credentials, config.heartbeat_timeout, deadline, standbys=others
        )
        self._resources.push_async_callback(self._client.close)
        if rendezvous or self._layout.node:
            self._listen(self._client.local_ip, ports)
        self._status = await self._register(deadline)

    def _listen(self, ip: str, ports: range | None) -> None:
        """Only so that the server finds the port closed at once, should this process be killed."""

        async def drop(channel: Channel, message: Message) -> bool:
            return False

        self._credentials.check_may_listen(ip)
        sock = bind_first_free(ip, ports or [0])
        self._resources.push_async_callback(Listener(sock, self._credentials, drop).close)
        known_as = TcpConfig.from_backend_config(self._config).advertise or ip
        port = sock.getsockname()[1]
        self._contact = {"host": system.host_identity(), "ip": known_as, "port": port}

    async def _register(self, deadline: float) -> JobStatus:
        """Take this node's place, which its last launcher may hold until that is found lost."""
        said = None
        while True:
            try:
                return await self._report(self._asked)
            except RendezvousError as error:
                if self._client.lost:
                    raise
                if not self._client.worth_retrying or asyncio.get_running_loop().time() > deadline:
                    raise ConfigurationError(str(error)) from None
                if said != (said := str(error)):
                    self._log(f"{error}; waiting")
            await asyncio.sleep(_ANSWER_SECONDS)

    async def _report(self, report: NodeStatus) -> JobStatus:
        layout = self._layout
        place = {"name": layout.name or "", "node": layout.node, "contact": self._contact}
        ranks = {"shape": [layout.nodes, layout.per_node], "finished": sorted(self.finished)}
        return JobStatus.decode(
            await self._client.request("agent", report=report, **place, **ranks)
        )

    async def _host_server(self, port_mapper: PortMapper, ports: range | None) -> Address:
        single_node = self._layout.nodes == 1
        server = joining.host_anywhere(
            "127.0.0.1" if single_node else self._host, ports, self._credentials
        )
        wildcard = server.address.host if is_wildcard(server.address.host) else None
        server.state = state = _TracingState(wildcard, self._traces)
        self._resources.push_async_callback(server.close)
        self._resources.push_async_callback(_wait_for_agents, state)
        if not single_node:
            await port_mapper.publish(server.address)
            self._resources.push_async_callback(port_mapper.close)
        return server.address._replace(host="127.0.0.1") if wildcard else server.address

    def world(self, rank: int) -> WorldInfo:
        layout = self._layout
        place = rank, layout.world_size, rank - layout.ranks.start, layout.per_node
        servers = ",".join(map(str, self._addresses))
        return WorldInfo(*place, self._host, self._port, rendezvous=servers, name=layout.name)

    def worker_id(self, serial: int) -> str:
        return agents.worker_id(self._client.session[0], serial)

    def rpc(self, verb: str, /, **fields: Any) -> Any:
        return self._call(self._client.request(verb, **fields))

    def exchange(self, report: NodeStatus) -> JobStatus:
        """While the server is away, this is its last answer, with this node's news worked in."""
        # What an exit means depends on whether the job has started, so that may not be guessed.
        must_know = report != self._answered and not self._status.started
        try:
            if self._asking and (must_know or self._asking.done()):
                self._collect(self._asking)
            if not self._asking:
                self._asking, self._asked = self._thread.submit(self._report(report)), report
                if must_know or wait([self._asking], _ANSWER_SECONDS).done:
                    return self._collect(self._asking)
        except RendezvousError as error:
            if not self._layout.rendezvous:
                cause = Failure(f"node 0's launcher was lost: {error}", 1)
                return JobStatus(0, False, cause, True, False, [], [])
            if not self._is_alone:
                self._log(f"{error}; this node's ranks go on, and none is replaced")
            self._is_alone = True
        status = self._status
        return status._replace(
            alive=status.alive - self._answered.alive + report.alive,
            busy=report.busy or not self._is_alone,
            cause=status.cause or report.cause,
            started=status.started or self._is_alone,
            running=status.running and not self._is_alone,
        )

    def _collect(self, asking: Future[JobStatus]) -> JobStatus:
        self._asking = None
        self._status, self._answered = result_of(asking), self._asked
        return self._status


async def _wait_for_agents(state: _TracingState) -> None:
    start, traces = time.monotonic(), state.traces
    while state.agents.connected():
        if time.monotonic() > max(start, traces.last_received if traces else 0) + _LINGER:
            return
        await asyncio.sleep(0.005)
