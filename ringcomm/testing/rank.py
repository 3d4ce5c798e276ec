"""A simulated process: the real group, membership and engine, with no thread and no socket."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from ringcomm.backend import TcpBackend
from ringcomm.config import BackendConfig
from ringcomm.engine import ON_LOOP, Tracer
from ringcomm.group import ProcessGroup
from ringcomm.rendezvous.generation import Generation
from ringcomm.rendezvous.joining import Hosting, JoinOptions
from ringcomm.rendezvous.membership import Membership
from ringcomm.testing.control import ADDRESS, SimulatedServer
from ringcomm.testing.network import Node
from ringcomm.testing.transport import MemoryDialler
from ringcomm.transport.service import ServiceLoop


class Actor(Tracer, Protocol):
    def reach(self, operation: str) -> None:
        """The process begins an operation that the engine does not see as a call."""


class _SimulatedGeneration(Generation):
    _dialler: MemoryDialler

    def arrivals(self) -> dict[int, list[Any]]:
        now = self.engine.clock()
        return {
            rank: [*arrivals, now] if self._dialler.is_moving(rank) else arrivals
            for rank, arrivals in super().arrivals().items()
        }


class _SimulatedMembership(Membership):
    def __init__(
        self, config: BackendConfig, server: SimulatedServer, node: Node, tracer: Actor
    ) -> None:
        super().__init__(config)
        self._simulated, self._node, self._tracer = server, node, tracer
        self.address = ADDRESS

    async def join(self, options: JoinOptions) -> None:
        self._client = await self._simulated.reach(self._node, self.config)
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
        self.generation = _SimulatedGeneration(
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
        options = JoinOptions(ADDRESS, Hosting.NO, "default", rank, world_size, late=rank is None)
        await self._join(options, ON_LOOP)
        return ProcessGroup(self)

    def cut_off(self) -> None:
        """Drop every connection, so that leaving has nothing to wait for."""
        if isinstance(self._membership, _SimulatedMembership):
            self._membership.cut_off()

    async def disconnect(self, error: BaseException | None) -> None:
        await self._leave(error, ON_LOOP)
