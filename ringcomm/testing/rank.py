"""A simulated process: the real group, membership and engine, with no thread and no socket."""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import msgpack

from ringcomm.backend import TcpBackend
from ringcomm.config import BackendConfig
from ringcomm.engine import ON_LOOP, Tracer
from ringcomm.group import ProcessGroup
from ringcomm.rendezvous.client import Client
from ringcomm.rendezvous.commands import Disconnect, Tick
from ringcomm.rendezvous.generation import Generation, rank_info
from ringcomm.rendezvous.joining import Hosting, JoinOptions
from ringcomm.rendezvous.membership import Membership
from ringcomm.rendezvous.server import Server
from ringcomm.rendezvous.state import ServerState
from ringcomm.testing.network import Network, Node, Pipe
from ringcomm.testing.transport import MemoryDialler
from ringcomm.transport.address import Address
from ringcomm.transport.channel import Message
from ringcomm.transport.connector import Contact
from ringcomm.transport.service import ServiceLoop

_ADDRESS = Address("simulation", 0)
_TICK = 0.1


class Actor(Tracer, Protocol):
    def reach(self, operation: str) -> None:
        """The process begins an operation that the engine does not see as a call."""


class SimulatedServer(Server):
    """The real server, on a node of its own."""

    def __init__(self, network: Network, node: Node, config: BackendConfig) -> None:
        super().__init__(ServerState())
        self.network, self.node = network, node
        self.info = rank_info(Contact("", None, None, None), config, False) | {"cores": sys.maxsize}
        """What the infos of all its ranks have in common."""
        self.diallers: list[MemoryDialler] = []
        """By the port in their ranks' infos."""
        network.loop.call_later(_TICK, self._tick)

    def _tick(self) -> None:
        if not self.node.dead:
            self.apply(Tick(_TICK))
            self.network.loop.call_later(_TICK, self._tick)

    def connect(self, node: Node, heartbeat_timeout: float) -> Client:
        up = Pipe(self.network, node, self.node, data=False)
        down = Pipe(self.network, self.node, node, data=False)
        id = self.accept(_PipeConnection(down))
        client = Client(_PipeConnection(up), _ADDRESS, heartbeat_timeout)
        up.receiver = lambda got: self.receive(id, got) if got else self.apply(Disconnect(id))
        down.receiver = lambda got: client.receive(got) if got else client.server_gone("is gone")
        return client


def _transcribe(message: Message) -> tuple[Message, int]:
    """What msgpack makes of a message, and its size. All ranks share one copy of a roster."""
    data = msgpack.packb(message)
    copy = msgpack.unpackb(data)
    match message:
        case {"value": {"roster": roster}}:
            copy["value"]["roster"] = roster
    return copy, len(data)


class _PipeConnection:
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe

    def send(self, message: Message) -> None:
        self._pipe.send(*_transcribe(message))

    def close(self) -> None:
        self._pipe.close()


class _SimulatedMembership(Membership):
    def __init__(
        self, config: BackendConfig, server: SimulatedServer, node: Node, tracer: Actor
    ) -> None:
        super().__init__(config)
        self._simulated, self._node, self._tracer = server, node, tracer
        self.address = _ADDRESS

    async def join(self, options: JoinOptions) -> None:
        heartbeat_timeout = self.config.heartbeat_timeout
        self._client = self._simulated.connect(self._node, heartbeat_timeout)
        await self._client.request("hello", heartbeat_timeout=heartbeat_timeout)
        request = {"name": options.name, "rank": options.rank, "size": options.world_size}
        await self._enter_generation("join", self.config.timeout, late=options.late, **request)

    def cut_off(self) -> None:
        if hasattr(self, "generation"):
            for each in self.generation, *self.generation.earlier:
                each.engine.close("the group has been closed")
        if self._client:
            self._client.set_handler(None)
            self._client.lose("the simulation has ended")

    async def regroup(self, min_size: int, timeout: float, exclude: Sequence[int] = ()) -> None:
        self._tracer.reach("regroup")
        await super().regroup(min_size, timeout, exclude)

    async def _enter_generation(self, verb: str, timeout: float, **request: Any) -> None:
        node, diallers = self._node, self._simulated.diallers
        dialler = MemoryDialler(self._simulated.network, node)
        host, port = node.host.name, len(diallers)
        info = self._simulated.info | {
            "host": host,
            "hostname": host,
            "port": port,
            "pid": node.number,
        }
        diallers.append(dialler)
        if previous := getattr(self, "generation", None):
            info["joined"] = previous.lasting_info()["joined"]
        answer = await self.client.request_roster(verb, timeout, info=info, **request)
        self.generation = Generation(
            answer, self.config, 1, self.client, dialler, dialler.poller, self._tracer, previous
        )
        dialler.poller.poll = self.generation.engine.poll
        contacts = self.generation.roster.contacts
        dialler.start(answer["rank"], lambda r: diallers[contacts[r].port or 0], self.generation)
        self.client.set_handler(self.generation)


class _SharedLoop(ServiceLoop):
    """The running loop, in the place of a backend's own."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()

    def finish(self, last: Callable[[], Coroutine[Any, Any, None]]) -> Future[None]:
        finished: Future[None] = Future()
        finished.set_running_or_notify_cancel()
        self.submit(last()).add_done_callback(lambda done: finished.set_result(done.result()))
        return finished

    def join(self) -> None:
        """There is no thread."""


class SimulatedBackend(TcpBackend):
    def __init__(
        self, config: BackendConfig, server: SimulatedServer, node: Node, tracer: Actor
    ) -> None:
        super().__init__(config)
        self._parts = server, node, tracer

    def _assemble(self) -> tuple[ServiceLoop, Membership]:
        return _SharedLoop(), _SimulatedMembership(self.config, *self._parts)

    async def connect(self, rank: int | None, world_size: int | None) -> ProcessGroup:
        """With no `rank`, as a late joiner."""
        options = JoinOptions(_ADDRESS, Hosting.NO, "default", rank, world_size, late=rank is None)
        await self._join(options, ON_LOOP)
        return ProcessGroup(self)

    def cut_off(self) -> None:
        """Drop every connection, so that leaving has nothing to wait for."""
        if isinstance(self._membership, _SimulatedMembership):
            self._membership.cut_off()

    async def disconnect(self, error: BaseException | None) -> None:
        await self._leave(error, ON_LOOP)
