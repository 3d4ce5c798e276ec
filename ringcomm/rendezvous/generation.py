"""One roster of ranks, with an engine and links of its own.

Nothing carries over from one generation to the next but the connection to the rendezvous server,
so a frame from an old one has no way in.
"""

import asyncio
import contextlib
import logging
import operator
import os
import socket
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, Protocol

from ringcomm.config import BackendConfig
from ringcomm.engine import (
    WORLD,
    Call,
    Communicator,
    Completion,
    Engine,
    Fault,
    Request,
    Settings,
    Tracer,
    describe_exception,
)
from ringcomm.errors import DistributedError
from ringcomm.rendezvous.client import Client
from ringcomm.rendezvous.monitor import Monitor
from ringcomm.rendezvous.roster import Roster
from ringcomm.support import limits, memory, system
from ringcomm.tracing.recorder import Recorder
from ringcomm.transport.channel import Message
from ringcomm.transport.connector import Contact
from ringcomm.transport.link import Link
from ringcomm.transport.poller import Poller
from ringcomm.transport.service import Tasks

log = logging.getLogger("ringcomm")


class GpuRoute(Protocol):
    """A group's way to a GPU library."""

    route: str | None

    def flush(self) -> None: ...
    async def join(self) -> None: ...


class Dialler(Protocol):
    def dial(self, rank: int) -> None: ...
    async def stop(self) -> None: ...
    def close(self) -> None: ...


def rank_info(contact: Contact, config: BackendConfig, hosts_server: bool) -> Message:
    """What a rank tells the others about itself."""
    return {
        **contact._asdict(),
        "hostname": socket.gethostname(),
        "pid": os.getpid(),
        "cores": system.cpu_count(),
        "cpu_mask": f"{system.cpu_mask():x}",
        "readers": memory.readers() if contact.local and config.single_copy else None,
        "hosts_server": hosts_server,
        "backend": str(config.backend),
        "early_limit": config.early_limit,
        "segment_size": config.segment_size,
    }


class Generation:
    """The engine's observer, the connector's subscriber and the handler of the server's notices."""

    def __init__(
        self,
        answer: Message,
        config: BackendConfig,
        streams: int,
        client: Client,
        dialler: Dialler,
        poller: Poller,
        tracer: Tracer | None = None,
    ) -> None:
        """`answer` is the server's, to a join or a regroup."""
        self.number: int = answer["generation"]
        self.rank: int = answer["rank"]
        self.waiting: int = answer["waiting"]
        self.roster = roster = Roster.shared(answer["roster"])
        self.previous_ranks, self.infos = roster.previous, roster.infos
        self.regrouping: float | None = None
        """When this rank began to wait for the next generation."""
        self._loop = asyncio.get_running_loop()
        self.config = config
        self.bridges: dict[int, GpuRoute] = {}
        """By context, for those that have seen a GPU tensor."""
        self._client, self._dialler = client, dialler
        self._dialled: dict[int, float] = {}
        self._redialled: set[int] = set()
        tracer = tracer or Recorder.if_asked(self.rank, self.number, answer["nonce"])
        settings = Settings(
            places=roster.places,
            topology=roster.topology,
            timeout=config.timeout,
            deterministic=config.deterministic,
            early_limit=roster.early_limit,
            segment_size=roster.segment_size,
            streams=streams,
            strict=config.strict,
            spin=roster.has_own_process(self.rank),
        )
        self.engine = Engine(self.rank, settings, poller, self, tracer)
        self._monitor = Monitor(
            self.engine, client, self.number, config.heartbeat_timeout, roster.server_host
        )
        self._tasks = Tasks()
        self._tasks.start(self._monitor.watch)

    def device_index(self) -> int:
        """Which GPU of its host is this process's. Newcomers take the lowest that are free."""
        hosts = self.engine.world.topology.hosts
        local = [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]
        kept: dict[int, int | None] = {rank: self.infos[rank].get("device_index") for rank in local}
        if (mine := kept[self.rank]) is not None:
            return mine
        newcomers = [rank for rank in local if kept[rank] is None]
        return sorted(set(range(len(local))) - set(kept.values()))[newcomers.index(self.rank)]

    # From the engine, on any thread

    def dial(self, rank: int) -> None:
        self._dialled[rank] = self.engine.clock()
        self._dialler.dial(rank)

    def failed(self, context: int | None, fault: Fault) -> None:
        if not self.engine.closed:  # not in a task, which a later request could overtake
            self._loop.call_soon_threadsafe(self._tell_server, context, fault)

    def _tell_server(self, context: int | None, fault: Fault) -> None:
        self._client.send("fail", generation=self.number, context=context, fault=fault.encode())

    def suspect(self, rank: int) -> None:
        self._tasks.start_threadsafe(self._await_verdict, rank, "")

    async def _await_verdict(self, rank: int, text: str) -> None:
        """Hear from the server before giving up on a rank that does not answer.

        The rank may have died or left, or hung up because of a failure whose news is stuck behind
        data. The server sends those notices before it answers a probe. If the server or the rank
        is frozen, the heartbeat timeout ends the wait.
        """
        with contextlib.suppress(DistributedError):
            await self._client.request("probe", generation=self.number, rank=rank)
        self.engine.no_answer(rank, text)

    def overdue(self, request: Request[Any]) -> None:
        self._tasks.start_threadsafe(self._monitor.judge_timeout, request)

    def disagreement(self, context: int, call: int, sender: int) -> None:
        self._tasks.start_threadsafe(self._monitor.judge_disagreement, context, call, sender)

    def ask(self, verb: str, /, **fields: Any) -> Future[Any]:
        """Make a request of the rendezvous server."""
        return asyncio.run_coroutine_threadsafe(self._client.request(verb, **fields), self._loop)

    # From the connector

    def attach(self, rank: int, link: Link) -> None:
        self.engine.attach(rank, link)

    def unreachable(self, rank: int, reason: str) -> None:
        # A handshake expires if either rank holds the GIL through it. A dial that nothing answers
        # ends right at the deadline, so that case gets only one more try.
        now = self.engine.clock()
        overdue = now - self._dialled.get(rank, now) - limits.HANDSHAKE_SECONDS
        if overdue >= (1.0 if rank in self._redialled else 0.0) and rank not in self.engine.losses:
            self._redialled.add(rank)
            self.dial(rank)
            return
        text = f"cannot be reached from rank {self.rank}, which dialled {reason}"
        self._tasks.start(self._await_verdict, rank, text)

    def out_of_descriptors(self, error: OSError) -> None:
        text = f"ran out of file descriptors for its connections ({error.strerror})"
        self.engine.lose(Fault("lost", (self.rank,), f"{text}; close files, or raise `ulimit -n`"))

    # From the rendezvous server

    def notified(self, notice: Message) -> None:
        engine = self.engine
        if notice.get("generation", self.number) != self.number:
            return
        match notice:
            case {"notice": "failed", "context": None, "fault": fault}:
                engine.lose(Fault.decode(fault))
            case {"notice": "failed", "context": int(context), "fault": fault}:
                engine.revoke(context, Fault.decode(fault))
            case {"notice": "evicted", "text": str(text)}:
                engine.lose(Fault("lost", (self.rank,), text))
            case {"notice": "excluded", "text": str(text)}:
                engine.exclude(text)
            case {"notice": "left", "ranks": [*ranks], "wrote": [*wrote]}:
                for rank in ranks:
                    engine.peer_left(rank, rank in wrote)
            case {"notice": "waiting", "count": int(count)}:
                self.waiting = count
            case {"notice": "regrouping"}:
                self._monitor.regroup_began()
            case {"notice": "survey", "number": number, "context": about, "call": int(call)}:
                self._client.send("report", number=number, report=self._report(about, call))

    def _report(self, context: int | None, call: int) -> Message:
        report, fault = self.engine.report(context, call), self.engine.world.fault
        if self.regrouping is not None:
            seconds = self.engine.clock() - self.regrouping
            report |= {"regrouping": True, "doing": "regroup", "seconds": seconds, "awaits": []}
            report["cause"] = fault and fault.text[:1000]
        return report

    def server_lost(self, reason: str) -> None:
        engine, host = self.engine, self.roster.server_host
        if engine.leaving or self.rank in engine.losses:
            return
        if host is not None and host != self.rank and not engine.world.has_left(host):
            engine.lose(Fault("lost", (host,), f"was lost: it hosted {reason}"))
        else:
            level = logging.INFO if host not in (None, self.rank) else logging.WARNING
            log.log(level, "%s; collectives go on without it", reason)

    # Agreement

    async def vote(self, comm: Communicator, call: Call, decided: Completion) -> bool:
        """Whether every rank of `comm` voted. All that hear an answer hear the same."""
        try:
            ranks = None if comm.id == WORLD else list(comm.members)
            outcome = await self._client.request(
                "vote", generation=self.number, context=comm.id, call=call.id, ranks=ranks
            )
            if outcome["gone"] is not None:
                comm.fail(comm.departure(comm.members.index(outcome["gone"]), call.describe()))
            return bool(outcome["agreed"])
        finally:
            comm.finish(decided)

    # The end

    def check_excluded(self, exclude: Iterable[int]) -> list[int]:
        """The distinct ranks in `regroup`'s argument."""
        try:
            ranks = sorted(set(map(operator.index, exclude)))
        except TypeError:
            raise TypeError(f"exclude must be a list of ranks, not {exclude!r}") from None
        for rank in ranks:
            if not 0 <= rank < len(self.infos):
                raise ValueError(
                    f"exclude has {rank}, but the ranks are 0 to {len(self.infos) - 1}"
                )
            if rank == self.roster.server_host:
                raise ValueError(
                    f"rank {rank} cannot be excluded, since it hosts the rendezvous server: start"
                    " the job with `ringcomm run`, or give it a server from `ringcomm serve`"
                )
        return ranks

    async def leave(self, error: BaseException | None, timeout: float) -> None:
        """Flush what was sent and say goodbye; or, given an `error`, tell all the reason."""
        engine = self.engine
        if error:
            text = f"left the group on {describe_exception(error)}"
            engine.lose(Fault("aborted", (self.rank,), text))
        engine.world.claim(1)  # for good, since the engine is about to close
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.retire(engine.all_communicators())
                await _until_ended(engine.world, engine.leave())

    async def retire(self, comms: list[Communicator]) -> None:
        """Close communicators on this rank, once their sends that are under way have ended."""
        try:
            while any(comm.mailbox.sending for comm in comms):
                for comm in comms:
                    if bridge := self.bridges.get(comm.id):
                        bridge.flush()
                await asyncio.sleep(0.002)
        finally:
            for comm in comms:
                self.engine.free(comm)

    async def close(self, why: str) -> None:
        self.engine.close(why)
        await self._dialler.stop()
        await self._tasks.close()
        for bridge in self.bridges.values():
            await bridge.join()
        self.engine.release()
        self._dialler.close()


async def _until_ended(comm: Communicator, completion: Completion) -> None:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    comm.execute(completion.then, lambda: loop.is_closed() or loop.call_soon_threadsafe(ended.set))
    await ended.wait()
