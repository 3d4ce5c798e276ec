"""An agent's connection to the agent registry. On node 0, it also hosts the server."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from ringcomm.config import BackendConfig, TcpConfig
from ringcomm.config.checks import generate_token
from ringcomm.errors import ConfigurationError, RendezvousError
from ringcomm.launch.agent_registry import AgentRegistry, Failure, JobStatus, NodeStatus
from ringcomm.launch.trace import LogCollector
from ringcomm.rendezvous import joining
from ringcomm.rendezvous.port_mapper import PortMapper
from ringcomm.support import system
from ringcomm.transport.address import Address, is_wildcard
from ringcomm.transport.handshake import Credentials
from ringcomm.transport.service import ServiceLoop
from ringcomm.world import WorldInfo

T = TypeVar("T")
_TORCHRUN_PORT = 29500
_LINGER = 10.0
"""Seconds that node 0 waits for the other agents to learn how the job ended."""


@dataclass(frozen=True)
class NodeLayout:
    per_node: int
    nodes: int = 1
    node: int = 0
    master_addr: str | None = None
    master_port: int | None = None

    @property
    def world_size(self) -> int:
        return self.nodes * self.per_node

    @property
    def ranks(self) -> range:
        return range(self.node * self.per_node, (self.node + 1) * self.per_node)


class RegistryClient:
    """A context manager, entered once this node can reach the server."""

    def __init__(self, layout: NodeLayout, traces: LogCollector | None) -> None:
        self._layout, self._traces = layout, traces
        self._config = config = BackendConfig()
        config.validate()
        self._host = Address.parse(layout.master_addr or "127.0.0.1", 0).host
        self.token = config.token or (generate_token() if layout.nodes == 1 else None)
        self._credentials = Credentials(self.token, None, config.insecure)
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
        return system.result_of(self._thread.submit(coroutine))

    async def _open(self) -> None:
        config, ports = self._config, TcpConfig.from_backend_config(self._config).ports
        port_mapper = PortMapper(f"the job with --master-port {self._port}", self._host, ports)
        deadline = asyncio.get_running_loop().time() + config.timeout
        if self._layout.node:
            self._address = await port_mapper.look_up(config.timeout)
        else:
            self._address = await self._host_server(port_mapper, ports)
        self._client = await joining.reach(
            self._address, self._credentials, config.heartbeat_timeout, deadline
        )
        self._resources.push_async_callback(self._client.close)

    async def _host_server(self, port_mapper: PortMapper, ports: range | None) -> Address:
        single_node = self._layout.nodes == 1
        server = joining.host_anywhere(
            "127.0.0.1" if single_node else self._host, ports, self._credentials
        )
        wildcard = server.address.host if is_wildcard(server.address.host) else None
        registry = AgentRegistry(wildcard, self._layout.nodes, self._layout.per_node, self._traces)
        server.state = registry
        self._resources.push_async_callback(server.close)
        self._resources.push_async_callback(_wait_for_agents, registry)
        if not single_node:
            await port_mapper.publish(server.address)
            self._resources.push_async_callback(port_mapper.close)
        return server.address._replace(host="127.0.0.1") if wildcard else server.address

    def world(self, rank: int) -> WorldInfo:
        layout = self._layout
        place = rank, layout.world_size, rank - layout.ranks.start, layout.per_node
        return WorldInfo(*place, self._host, self._port, rendezvous=str(self._address))

    def rpc(self, verb: str, /, **fields: Any) -> Any:
        return self._call(self._client.request(verb, **fields))

    def exchange(self, report: NodeStatus) -> JobStatus:
        layout = self._layout
        fields = {"node": layout.node, "shape": [layout.nodes, layout.per_node], "report": report}
        try:
            return JobStatus.decode(self.rpc("agent", **fields))
        except RendezvousError as error:
            if not self._client.lost:
                raise ConfigurationError(str(error)) from None
            cause = Failure(f"node 0's launcher was lost: {error}", 1)
            return JobStatus(0, False, cause, True, False, [], [])


async def _wait_for_agents(registry: AgentRegistry) -> None:
    start, traces = time.monotonic(), registry.traces
    while registry.agents_connected():
        if time.monotonic() > max(start, traces.last_received if traces else 0) + _LINGER:
            return
        await asyncio.sleep(0.005)
