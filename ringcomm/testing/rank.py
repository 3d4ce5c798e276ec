"""A simulated process: the real group, session and engine, with no thread and no socket."""

import asyncio
import math
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, Protocol

import msgpack

from ringcomm.backend import TcpBackend
from ringcomm.config import BackendConfig
from ringcomm.engine.core import Engine, Tap
from ringcomm.engine.goal import Goal
from ringcomm.engine.waiting import LoopWaiter
from ringcomm.group import ProcessGroup
from ringcomm.rendezvous.client import Client
from ringcomm.rendezvous.generation import Generation, card
from ringcomm.rendezvous.joining import Hosting, JoinOptions
from ringcomm.rendezvous.membership import Membership
from ringcomm.rendezvous.state import Hub
from ringcomm.testing.network import Network, Node, Pipe
from ringcomm.testing.transport import MemoryDialler
from ringcomm.transport.address import Address
from ringcomm.transport.channel import Message
from ringcomm.transport.connector import Contact
from ringcomm.transport.service import ServiceLoop

_ADDRESS = Address("simulation", 0)
_TICK = 0.1


class Actor(Tap, Protocol):
    def reach(self, operation: str) -> None:
        """The process begins an operation that is no call of the engine's."""


class Server:
    """The real hub, on a node of its own."""

    def __init__(self, network: Network, node: Node) -> None:
        self.network, self.node = network, node
        self.diallers: list[MemoryDialler] = []
        """By the port on their cards."""
        self._hub = Hub()
        self._cards: tuple[object, Any, int] = None, None, 0
        network.loop.call_later(_TICK, self._tick)

    def _tick(self) -> None:
        if not self.node.dead:
            self._hub.tick(_TICK)
            self.network.loop.call_later(_TICK, self._tick)

    def connect(self, node: Node, patience: float) -> Client:
        hub = self._hub
        up = Pipe(self.network, node, self.node, data=False)
        down = Pipe(self.network, self.node, node, data=False)
        member = hub.connect(_Connection(self, down))
        client = Client(_Connection(self, up), _ADDRESS, patience)
        up.receiver = lambda got: hub.receive(member, got) if got else hub.disconnect(member)
        down.receiver = lambda got: client.receive(got) if got else client.server_gone("is gone")
        return client

    def transcribe(self, message: Message) -> tuple[Message, int]:
        """What msgpack makes of a message, and its size. All ranks share one copy of the cards."""
        match message:
            case {"value": {"seal": _, "cards": cards} as roster}:
                if self._cards[0] is not cards:
                    self._cards = cards, *_transcribe(cards)
                return {**message, "value": {**roster, "cards": self._cards[1]}}, self._cards[2]
        return _transcribe(message)


def _transcribe(value: Any) -> tuple[Any, int]:
    data = msgpack.packb(value)
    return msgpack.unpackb(data), len(data)


class _Connection:
    def __init__(self, server: Server, pipe: Pipe) -> None:
        self._server, self._pipe = server, pipe

    def send(self, message: Message) -> None:
        self._pipe.send(*self._server.transcribe(message))

    def close(self) -> None:
        self._pipe.close()


class _Membership(Membership):
    def __init__(self, config: BackendConfig, server: Server, node: Node, tap: Actor) -> None:
        super().__init__(config)
        self._simulated, self._node, self._tap = server, node, tap
        self.address = _ADDRESS

    async def join(self, ticket: JoinOptions) -> None:
        patience = self.config.heartbeat_timeout
        self._client = self._simulated.connect(self._node, patience)
        await self._client.request("hello", patience=patience)
        request = {"name": ticket.name, "rank": ticket.rank, "size": ticket.world_size}
        await self._seat("join", self.config.timeout, late=ticket.late, **request)

    async def regroup(self, min_size: int, timeout: float) -> None:
        self._tap.reach("regroup")
        await super().regroup(min_size, timeout)

    async def _seat(self, verb: str, timeout: float, **request: Any) -> None:
        node, diallers = self._node, self._simulated.diallers
        dialler = MemoryDialler(self._simulated.network, node)
        mine = card(Contact(node.host.name, None, len(diallers), None), self.config, False)
        mine |= {"hostname": node.host.name, "pid": node.number, "cores": 1}
        diallers.append(dialler)
        roster = await self.client.seat(verb, timeout, card=mine, **request)
        self.generation = Generation(roster, self.config, 1, self.client, dialler, dialler.poller)
        self.generation.engine.tap = self._tap
        dialler.poller.turn = self.generation.engine.turn
        others = [diallers[each["contact"][2]] for each in roster["cards"]]
        dialler.start(roster["rank"], others, self.generation)
        self.client.listen(self.generation)


class _SharedLoop(ServiceLoop):
    """The running loop, in the place of a backend's own."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()

    def finish(self, last: Coroutine[Any, Any, None]) -> Future[None]:
        finished: Future[None] = Future()
        finished.set_running_or_notify_cancel()
        self.submit(last).add_done_callback(lambda done: finished.set_result(done.result()))
        return finished

    def join(self) -> None:
        """There is no thread."""


class _Waiter(LoopWaiter):
    """Only sleeps: the poller drives the engine."""

    async def wait(self, engine: Engine, goal: Goal, deadline: float) -> bool:
        if not goal.done:
            woken = asyncio.Event()
            goal.wake = woken.set
            loop = asyncio.get_running_loop()
            timer = None if deadline == math.inf else loop.call_at(deadline, woken.set)
            try:
                await woken.wait()
            finally:
                goal.wake = None
                if timer:
                    timer.cancel()
        return goal.done

    async def pause(self) -> None:
        """Local work takes no time, so nobody has waited for long."""


class SimulatedBackend(TcpBackend):
    def __init__(self, config: BackendConfig, server: Server, node: Node, tap: Actor) -> None:
        super().__init__(config)
        self._parts = server, node, tap

    def _assemble(self) -> tuple[ServiceLoop, Membership]:
        return _SharedLoop(), _Membership(self.config, *self._parts)

    async def connect(self, rank: int | None, world_size: int | None) -> ProcessGroup:
        """With no `rank`, as a late joiner."""
        waiter = _Waiter()
        ticket = JoinOptions(_ADDRESS, Hosting.NO, "default", rank, world_size, late=rank is None)
        await self._join(ticket, waiter)
        group = ProcessGroup(self)
        group._waiter = waiter
        return group

    async def disconnect(self, error: BaseException | None) -> None:
        await self._leave(error, _Waiter())
