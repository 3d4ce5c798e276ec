"""One roster of ranks, with an engine and links of its own.

Nothing carries over from one generation to the next but the connection to the rendezvous server,
so a frame from an old one has no way in.
"""

import asyncio
import contextlib
import logging
import os
import socket
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from ringcomm.algorithms.selection import Place
from ringcomm.config import BackendConfig
from ringcomm.engine import faults
from ringcomm.engine.call import Call
from ringcomm.engine.context import Context
from ringcomm.engine.core import Engine, Settings
from ringcomm.engine.faults import Fault
from ringcomm.engine.goal import Goal
from ringcomm.rendezvous import diagnosis
from ringcomm.rendezvous.client import Client
from ringcomm.rendezvous.monitor import Monitor
from ringcomm.support import memory, system
from ringcomm.tracing.recorder import Recorder
from ringcomm.transport.channel import Message
from ringcomm.transport.connector import Contact
from ringcomm.transport.link import Link
from ringcomm.transport.poller import Poller
from ringcomm.transport.service import Tasks

log = logging.getLogger("ringcomm")
_AWAIT_VERDICT = 0.5
_CLOSED_KEPT = 16
"""Closed subgroups that can still tell a stalled rank what they did. Older ones are freed."""
ROOT = 0
"""The context of the whole job."""


class Bridge(Protocol):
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
        "contact": contact,
        "hostname": socket.gethostname(),
        "pid": os.getpid(),
        "cores": system.cpu_count(),
        "readers": memory.readers() if contact.local and config.single_copy else None,
        "hosts_server": hosts_server,
        "backend": str(config.backend),
        "early_limit": config.early_limit,
        "segment_size": config.segment_size,
    }


def _settings(roster: Message, config: BackendConfig, streams: int) -> Settings:
    """Where the ranks must agree but are configured differently, the smallest value holds."""
    cards = roster["infos"]
    contacts = [Contact(*each["contact"]) for each in cards]
    processes = [(contact.host, each["pid"]) for contact, each in zip(contacts, cards, strict=True)]
    return Settings(
        places=[
            Place(contact.host, each["cores"], contact.local is not None, each["readers"])
            for contact, each in zip(contacts, cards, strict=True)
        ],
        timeout=config.timeout,
        deterministic=config.deterministic,
        early_limit=min(each["early_limit"] for each in cards),
        segment_size=min(filter(None, (each["segment_size"] for each in cards)), default=None),
        streams=streams,
        spin=processes.count(processes[roster["rank"]]) == 1,
    )


class Generation:
    """The engine's observer, the connector's subscriber and the rendezvous client's audience."""

    def __init__(
        self,
        roster: Message,
        config: BackendConfig,
        streams: int,
        client: Client,
        dialler: Dialler,
        poller: Poller,
    ) -> None:
        self.number: int = roster["generation"]
        self.rank: int = roster["rank"]
        self.previous_ranks: list[int | None] = roster["previous"]
        self.waiting: int = roster["waiting"]
        self.cards: list[Message] = roster["infos"]
        self.regrouping: float | None = None
        """When this rank began to wait for the next generation."""
        self._loop = asyncio.get_running_loop()
        self.config = config
        self.bridges: dict[int, Bridge] = {}
        """By context, for those that have seen a GPU tensor."""
        self._client, self._dialler = client, dialler
        self.engine = Engine(self.rank, _settings(roster, config, streams), poller, self)
        self.engine.tap = Recorder.if_asked(self.rank, self.number, roster["nonce"])
        self.context = self.engine.context(ROOT)
        self.context.open(range(len(self.cards)))
        self._monitor = Monitor(self.engine, client, self.number, config.heartbeat_timeout)
        self._closed: deque[int] = deque()
        self._tasks = Tasks()
        self._tasks.start(self._monitor.watch)

    # From the engine, on any thread

    def dial(self, rank: int) -> None:
        self._dialler.dial(rank)

    def failed(self, context: int | None, fault: Fault) -> None:
        if not self.engine.closed:  # not in a task, which a later request could overtake
            self._loop.call_soon_threadsafe(self._tell_server, context, fault)

    def _tell_server(self, context: int | None, fault: Fault) -> None:
        self._client.send("fail", generation=self.number, context=context, fault=fault.encode())

    def suspect(self, loss: Fault) -> None:
        self._tasks.start_threadsafe(self._lose_unless_excused, loss)

    async def _lose_unless_excused(self, loss: Fault) -> None:
        """The server's word comes first. It tells of a death at once, and it knows whether the
        peer has left, or has hung up on an earlier failure whose news was stuck behind data."""
        if not self._client.lost:
            await asyncio.sleep(_AWAIT_VERDICT)
        with self.engine.lock:
            peer = self.engine.peer(loss.ranks[0])
            if peer.frames_heard or not peer.gone:  # or it answered as it left, and owed nothing
                self.engine.lose(loss)

    def overdue(self, call: Call) -> None:
        self._tasks.start_threadsafe(self._monitor.judge_timeout, call)

    def disagreement(self, context: Context, call: int, sender: int) -> None:
        self._tasks.start_threadsafe(self._monitor.judge_disagreement, context, call, sender)

    def ask(self, verb: str, /, **fields: Any) -> Future[Any]:
        """Make a request of the rendezvous server."""
        return asyncio.run_coroutine_threadsafe(self._client.request(verb, **fields), self._loop)

    # From the connector

    def attach(self, rank: int, link: Link) -> None:
        with self.engine.lock:
            self.engine.attach(rank, link)

    def unreachable(self, rank: int, reason: str) -> None:
        self._tasks.start(self._give_up_on, rank, reason)

    async def _give_up_on(self, rank: int, reason: str) -> None:
        await asyncio.sleep(_AWAIT_VERDICT)  # usually it has died or left, as the server will say
        with self.engine.lock:
            peer = self.engine.peer(rank)
            if not (peer.gone or peer.links):
                text = f"cannot be reached from rank {self.rank}, which dialled {reason}"
                self.engine.lose(Fault("lost", (rank,), text))

    # From the rendezvous server

    def notified(self, notice: Message) -> None:
        engine = self.engine
        if notice.get("generation", self.number) != self.number:
            return
        with engine.lock:
            match notice:
                case {"notice": "failed", "context": None, "fault": fault}:
                    engine.lose(Fault.decode(fault))
                case {"notice": "failed", "context": int(context), "fault": fault}:
                    engine.context(context).fail(Fault.decode(fault))
                case {"notice": "evicted", "text": str(text)}:
                    engine.lose(Fault("lost", (self.rank,), text))
                case {"notice": "left", "rank": int(rank)}:
                    self._heard_of_leaving(rank, bool(notice.get("wrote")))
                case {"notice": "waiting", "count": int(count)}:
                    self.waiting = count
                case {"notice": "regrouping"}:
                    self._monitor.regroup_began()
                case {"notice": "survey", "number": number, "context": about, "call": int(call)}:
                    self._client.send("report", number=number, report=self._report(about, call))

    def _heard_of_leaving(self, rank: int, wrote: bool) -> None:
        """The server's word excuses no rank that wrote to this one: only its goodbye does."""
        peer = self.engine.peer(rank)
        if not wrote:
            self.engine.peer_left(rank)
        elif not (peer.links or peer.gone):  # so that has not come, and cannot
            text = f"was lost: it left, but its last messages may not have reached rank {self.rank}"
            self.engine.lose(Fault("lost", (rank,), text))

    def _report(self, context: int | None, call: int) -> Message:
        report = diagnosis.report(self.engine, context, call)
        if self.regrouping is not None:
            seconds = self.engine.clock() - self.regrouping
            report |= {"regrouping": True, "doing": "regroup", "seconds": seconds, "awaits": []}
            report["cause"] = self.context.fault and self.context.fault.text[:1000]
        return report

    def server_lost(self, reason: str) -> None:
        hosts = [rank for rank, each in enumerate(self.cards) if each["hosts_server"]]
        with self.engine.lock:
            if self.engine.leaving or self.rank in self.engine.losses:
                return
            if hosts and hosts[0] != self.rank and not self.engine.peer(hosts[0]).gone:
                self.engine.lose(Fault("lost", (hosts[0],), f"was lost: it hosted {reason}"))
            else:
                log.warning("%s; collectives go on without it", reason)

    # Agreement

    async def vote(self, call: Call, decided: Goal) -> bool:
        """Whether every rank of the call's group voted. All that hear an answer hear the same."""
        context = call.context
        try:
            ranks = [peer.rank for peer in context.peers]
            outcome = await self._client.request(
                "vote", generation=self.number, context=context.id, call=call.id, ranks=ranks
            )
            if outcome["gone"] is not None:
                with self.engine.lock:
                    call.deserted_by(self.engine.peer(outcome["gone"]))
            return bool(outcome["agreed"])
        finally:
            with self.engine.lock:
                decided.finish()

    # The end

    async def leave(self, error: BaseException | None, timeout: float) -> None:
        """Flush what was sent and say goodbye; or, given an `error`, tell all the reason."""
        engine = self.engine
        with engine.lock:
            if error:
                reason = faults.describe_exception(error)
                engine.lose(Fault("aborted", (self.rank,), f"left the group on {reason}"))
            contexts = list(engine.contexts.values())
        with engine.progress.pinned(), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.retire(contexts)
                await self._reached(engine.leave)

    def wrote_to(self) -> list[int]:
        """The ranks that may not know of a message from this one, had their link broken."""
        with self.engine.lock:
            return [rank for rank, peer in self.engine.peers.items() if peer.holds_credit]

    async def retire(self, contexts: list[Context]) -> None:
        """Close groups on this rank, once the sends that are under way in them have ended."""
        engine = self.engine
        try:
            while any(context.sending for context in contexts):
                with engine.lock:
                    for context in contexts:
                        if bridge := self.bridges.get(context.id):
                            bridge.flush()
                await asyncio.sleep(0.002)
        finally:
            with engine.lock:
                for context in contexts:
                    context.close()
                self._closed += (context.id for context in contexts if context.id != ROOT)
                while len(self._closed) > _CLOSED_KEPT:
                    engine.free(self._closed.popleft())

    async def _reached(self, start: Callable[[], Goal]) -> None:
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        with self.engine.lock:
            goal = start()
            if goal.done:
                return
            goal.wake = lambda: loop.call_soon_threadsafe(event.set)
        try:
            await event.wait()
        finally:
            goal.wake = None

    async def close(self, why: str) -> None:
        with self.engine.lock:
            self.engine.leave()  # lest a peer that is slower to regroup take this for a death
            self.engine.close(faults.closed(why))
        await self._dialler.stop()
        await self._tasks.close()
        for bridge in self.bridges.values():
            await bridge.join()
        self.engine.release()
        self._dialler.close()
