"""The simulated control plane: the real server and client, on simulated connections."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Callable

import msgpack

from ringcomm.config import BackendConfig
from ringcomm.errors import RendezvousError
from ringcomm.rendezvous.client import Client, Connection
from ringcomm.rendezvous.commands import Disconnect, Tick
from ringcomm.rendezvous.info import rank_info
from ringcomm.rendezvous.sessions import Server
from ringcomm.rendezvous.state import ServerState
from ringcomm.rendezvous.storage import Records
from ringcomm.testing.network import Network, Node, Pipe
from ringcomm.testing.transport import MemoryDialler
from ringcomm.transport.address import Address
from ringcomm.transport.channel import Message
from ringcomm.transport.connector import Contact

ADDRESS = Address("simulation", 0)
_TICK = 0.1


class SimulatedServer(Server):
    """The real server, on a node of its own. A dict stands in for its storage."""

    def __init__(self, network: Network, node: Node, config: BackendConfig, durable: bool) -> None:
        super().__init__(ServerState())
        self.network, self.node = network, node
        self.info = rank_info(Contact("", None, None, None), config, False) | {"cores": sys.maxsize}
        """What the infos of all its ranks have in common."""
        self.diallers: list[MemoryDialler] = []
        """By the port in their ranks' infos."""
        self.nodes: dict[int, Node] = {}
        """Those that have dialled it, by number."""
        self._links: dict[_PipeConnection, _PipeConnection] = {}
        """The server's end of each open connection, by the client's end."""
        self._records: Records = {}
        if durable:
            self._start_from_records()
        network.loop.call_later(_TICK, self._tick)

    def _tick(self) -> None:
        if not self.node.dead:
            for id in list(self.state.members):
                self._check_on(id)
            self.apply(Tick(_TICK))
        self.network.loop.call_later(_TICK, self._tick)

    def _check_on(self, id: int) -> None:
        """As a real server dials the listener of a member that has no connection."""
        member = None if self.node.dead else self.out_of_reach(id)
        node = member and self.nodes.get(member.info.get("pid", -1))
        if node and node.dead:
            self.apply(Disconnect(id))

    def changed(self) -> None:
        if self.needs_write:
            self.network.loop.call_soon(self._write)

    def _write(self) -> None:
        """A server may die before a write is stored, or after that and before it has answered."""
        if self.node.dead or not self.needs_write:
            return
        (changes, end_write), node = self.begin_write(), self.node

        def store() -> None:
            if not node.dead:
                merged = self._records | changes
                self._records = {key: value for key, value in merged.items() if value is not None}
                self.network.loop.call_later(self.network.delay(), answer)

        def answer() -> None:
            if not node.dead:
                end_write()
                self._write()

        self.network.loop.call_later(self.network.delay(), store)

    def _start_from_records(self) -> None:
        self.restore(self._records)
        self._write()

    def restart(self, seconds: float) -> None:
        """Kill the server, and start another on what it had stored."""

        def start() -> None:
            self.node = Node(dead.number, dead.host, bytes_sent=dead.bytes_sent)
            self._start_from_records()

        if not (dead := self.node).dead:
            dead.kill()
            self.hang_up()
            self.network.loop.call_later(seconds, start)

    def reset(self, node: Node) -> None:
        """Both ends see `node`'s connection end at once, and what was in flight is dropped."""
        for client, server in list(self._links.items()):
            if client.pipe.source is node:
                client.reset()
                server.reset()

    async def reach(self, node: Node, config: BackendConfig) -> Client:
        """As a real rank, this waits for a server that is not there yet."""
        deadline = self.network.loop.time() + config.timeout
        while self.network.loop.time() < deadline:
            client = _SimulatedClient(self, node, config.heartbeat_timeout)
            try:
                await client.open()
                return client
            except BaseException as error:
                await client.close()
                if not isinstance(error, OSError):
                    raise
            await asyncio.sleep(_TICK)
        raise RendezvousError(f"Timed out: no rendezvous server answers at {ADDRESS}")

    @contextlib.asynccontextmanager
    async def connect(self, node: Node) -> AsyncIterator[Connection]:
        if self.node.dead:
            raise ConnectionRefusedError("nothing listens there")
        self.nodes[node.number] = node
        host, id, is_first = self.node, None, True

        def serve(message: Message | None) -> None:
            nonlocal id, is_first
            if host.dead:
                return
            if message and is_first:
                id, is_first = self.accept(server, message), False
            elif message and id is not None:
                self.receive(id, server, message)
            elif id is not None and self.interrupt(id, server):
                self.network.loop.call_later(2 * self.network.delay(), self._check_on, id)

        client = _PipeConnection(Pipe(self.network, node, host, data=False))
        server = _PipeConnection(Pipe(self.network, host, node, data=False), serve)
        client.pipe.receiver, server.pipe.receiver = server.arrived, client.arrived
        self._links[client] = server
        try:
            yield client
        finally:
            del self._links[client]
            client.close()


def _transcribe(message: Message) -> tuple[Message, int]:
    """What msgpack makes of a message, and its size. All ranks share one copy of a roster."""
    data = msgpack.packb(message)
    copy = msgpack.unpackb(data)
    match message:
        case {"value": {"roster": roster}}:
            copy["value"]["roster"] = roster
    return copy, len(data)


class _PipeConnection:
    """One end of a control connection. What arrives goes to `deliver`, or waits for `receive`."""

    def __init__(self, pipe: Pipe, deliver: Callable[[Message | None], None] | None = None) -> None:
        self.pipe, self._has_ended = pipe, False
        self._inbox = asyncio.Queue[Message | None]()
        self._deliver = deliver or self._inbox.put_nowait

    def send(self, message: Message) -> None:
        self.pipe.send(*_transcribe(message))

    def close(self) -> None:
        self.pipe.close()

    def arrived(self, message: Message | None) -> None:
        if not self._has_ended:
            self._has_ended = message is None
            self._deliver(message)

    def reset(self) -> None:
        self.arrived(None)
        self.close()

    async def receive(self) -> Message:
        if (message := await self._inbox.get()) is None:
            raise ConnectionResetError("the connection was closed")
        return message


class _SimulatedClient(Client):
    def __init__(self, server: SimulatedServer, node: Node, heartbeat_timeout: float) -> None:
        super().__init__([ADDRESS], heartbeat_timeout)
        self._server, self._node = server, node

    def _connect(self, address: Address) -> contextlib.AbstractAsyncContextManager[Connection]:
        return self._server.connect(self._node)

    def _welcomed(self, connection: Connection, welcome: Message) -> None:
        self._refusal_is_final = not self.durable
