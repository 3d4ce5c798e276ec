"""One run of a simulation: its processes, and the triggers of its scripted faults."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ringcomm.config import BackendConfig
from ringcomm.engine import Request
from ringcomm.group import ProcessGroup
from ringcomm.testing.control import SimulatedServer
from ringcomm.testing.network import Host, Network, Node
from ringcomm.testing.rank import SimulatedBackend

RankProgram = Callable[[ProcessGroup], Awaitable[Any]]


@dataclass(frozen=True)
class Killed:
    """The result of a rank that the script killed, at this simulated time."""

    time: float


@dataclass(eq=False)
class ScriptedFault:
    """Call `inject` `after` seconds from when `rank` starts its `nth` call of `at`, or connects."""

    text: str
    rank: int
    at: str | None
    nth: int
    after: float
    inject: Callable[["Cluster"], object]


class Process:
    """One simulated rank. It observes its engine's calls, and counts them to trigger faults."""

    def __init__(self, cluster: "Cluster", node: Node, config: BackendConfig) -> None:
        self.node, self._cluster = node, cluster
        self.result: Any = None
        self.error: BaseException | None = None
        self.last_call: Request[Any] | None = None
        self.backend = SimulatedBackend(config, cluster.server, node, self)
        self._calls: Counter[str | None] = Counter()

    def start(self, program: RankProgram, rank: int | None, world_size: int | None) -> None:
        self.main = asyncio.create_task(self._run(program, rank, world_size))
        self.supervisor = asyncio.create_task(self._supervise())

    async def _run(self, program: RankProgram, rank: int | None, world_size: int | None) -> Any:
        group = await self.backend.connect(rank, world_size)
        self.reach(None)
        return await program(group)

    async def _supervise(self) -> None:
        error: BaseException | None = None
        try:
            result = await self.main
        except BaseException as caught:  # pytest's outcomes are no Exceptions
            result = error = caught
        if not self.node.dead:
            self.result, self.error = result, error
            if error:
                self._cluster.failed.append(self)
        await self.backend.disconnect(error)
        self.node.kill()

    def kill(self) -> None:
        if not (self.main.done() or self.node.dead):
            self.result = Killed(self._cluster.network.loop.time())
        self.node.kill()
        self.main.cancel()

    def reach(self, operation: str | None) -> None:
        if not self.node.dead:
            self._calls[operation] += 1
            self._cluster.trigger(self.node.number, operation, self._calls[operation])
        if self.node.dead:
            raise asyncio.CancelledError

    def began(self, request: Request[Any]) -> None:
        self.last_call = request
        self.reach(request.signature.operation.partition("[")[0])

    def ended(self, request: Request[Any], error: BaseException | None) -> None:
        """Only the start of a call triggers a fault."""


class Cluster:
    def __init__(
        self,
        network: Network,
        bandwidth: float,
        config: BackendConfig,
        faults: list[ScriptedFault],
        durable: bool,
    ) -> None:
        self.network, self._bandwidth, self._config = network, bandwidth, config
        self.server = SimulatedServer(network, Node(-1, Host("server", bandwidth)), config, durable)
        self.processes: dict[int, Process] = {}
        self.failed: list[Process] = []
        """In the order that they raised."""
        self.pending_faults = list(faults)
        self._hosts: dict[int, Host] = {}

    def add(self, number: int, host: int) -> Process:
        machine = self._hosts.setdefault(host, Host(f"host{host}", self._bandwidth))
        self.processes[number] = Process(self, Node(number, machine), self._config)
        return self.processes[number]

    def trigger(self, rank: int, operation: str | None, nth: int) -> None:
        for fault in [
            f for f in self.pending_faults if (f.rank, f.at, f.nth) == (rank, operation, nth)
        ]:
            if fault.after:
                self.network.loop.call_later(fault.after, self._inject, fault)
            else:
                self._inject(fault)

    def _inject(self, fault: ScriptedFault) -> None:
        if self.running():
            self.pending_faults.remove(fault)
            fault.inject(self)

    def running(self) -> list[Process]:
        return [process for process in self.processes.values() if not process.main.done()]

    async def wait(self, limit: float) -> list[str]:
        """Wait for every program to end. Returns a line for each that has not, at the `limit`."""
        loop = self.network.loop
        while (running := self.running()) and loop.time() < limit:
            await asyncio.wait([each.main for each in running], timeout=limit - loop.time())
        return [
            f"rank {each.node.number}, whose last call was "
            + (each.last_call.describe() if each.last_call else "to connect")
            for each in running
        ]

    async def stop(self) -> None:
        """Kill every process. Closing a thousand groups cleanly would take longer than the run."""
        await asyncio.sleep(0)  # for the last results to be noted
        self.server.node.dead = True
        for process in self.processes.values():
            process.node.dead = True
            process.main.cancel()
            process.backend.cut_off()
        await asyncio.gather(*(process.supervisor for process in self.processes.values()))
