"""One roster of ranks, with an engine and links of its own.

Of a generation's communicators, only the subgroups whose members all carry over outlive a regroup.
It then lives on as an *earlier* generation, with its own links, until those have been closed. So a
frame of one generation has no way into another.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable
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
from ringcomm.errors import CollectiveTimeoutError, RendezvousError
from ringcomm.rendezvous import events, info, links, reports
from ringcomm.rendezvous.client import Client
from ringcomm.rendezvous.failures import Failures
from ringcomm.rendezvous.monitor import STALLED, WARN_AFTER, Monitor
from ringcomm.rendezvous.numbering import Numbering
from ringcomm.rendezvous.roster import Roster
from ringcomm.support import limits, stacks
from ringcomm.tracing.recorder import Recorder
from ringcomm.transport.channel import Message
from ringcomm.transport.link import Link
from ringcomm.transport.poller import Poller
from ringcomm.transport.service import Tasks, run_threadsafe, run_to_end

log = logging.getLogger("ringcomm")
REGROUPED = "the group has regrouped: use the one that `regroup` returned"
_LOOK_EVERY = 0.1


class GpuRoute(Protocol):
    """A group's way to a GPU library."""

    route: str | None

    def flush(self) -> None: ...
    async def join(self) -> None: ...


class Dialler(Protocol):
    def dial(self, rank: int) -> None: ...
    async def stop(self) -> None: ...
    def close(self) -> None: ...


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
        previous: "Generation | None" = None,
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
            generation=self.number,
        )
        self.engine = Engine(self.rank, settings, poller, self, tracer)
        self.numbering, timeout = Numbering(self.number, roster), config.heartbeat_timeout
        self._monitor = monitor = Monitor(self.engine, client, self.numbering, timeout)
        self._monitor.patience = lambda: self._latest._patience()
        self.links = links.LinkMonitor(
            self.engine, self.numbering, timeout, self.arrivals, monitor.ask_all
        )
        self.earlier: list[Generation] = []
        """While this is the latest generation, those that live on."""
        self._latest = self
        self._ending: asyncio.Task[None] | None = None
        self._left = self.links.left
        self._is_followed = self._expects_changes = False
        self._news, self._watchers = asyncio.Event(), 0
        self._tasks = Tasks()
        self._failures = Failures(
            self.engine,
            client,
            self.numbering,
            monitor,
            self._tasks,
            self._left,
            lambda: self._latest,
        )
        self._tasks.start(monitor.watch)
        if timeout < math.inf:
            self._tasks.start(self.links.watch)
        if previous:
            events.rank_regrouped(self.rank, self.number, len(previous.infos), roster.previous)
            self.earlier = [g for g in (*previous.earlier, previous) if g._live_on(self)]
        else:
            events.rank_joined(self.rank, self.number, len(self.infos))

    @property
    def membership(self) -> object:
        """The same for all the generations of one rank."""
        return self._client

    def device_index(self) -> int:
        return info.device_index(self.roster, self.rank)

    def lasting_info(self) -> Message:
        """What this rank's info in the next generation keeps from this one."""
        joined = info.first_place(self.roster, self.number, self.rank)
        return {"device_index": self.device_index(), "joined": joined}

    def arrivals(self) -> dict[int, links.Arrivals]:
        return self.engine.arrivals()

    # From the engine, on any thread

    def dial(self, rank: int) -> None:
        self._dialled[rank] = self.engine.clock()
        self._dialler.dial(rank)

    def failed(self, context: int | None, fault: Fault) -> None:
        if not self.engine.closed:  # not in a task, which a later request could overtake
            self._loop.call_soon_threadsafe(self._tell_server, context, fault)

    def _tell_server(self, context: int | None, fault: Fault) -> None:
        self._news.set()
        if context is None and not self.numbering.is_earlier:
            events.rank_heard_of_loss(self.rank, fault)
        self._failures.report(context, fault)

    def suspect(self, rank: int) -> None:
        self._tasks.start_threadsafe(self._failures.await_verdict, rank, "")

    def overdue(self, request: Request[Any]) -> None:
        self._tasks.start_threadsafe(self._monitor.judge_timeout, request)

    def disagreement(self, context: int, call: int, sender: int) -> None:
        self._tasks.start_threadsafe(self._monitor.judge_disagreement, context, call, sender)

    def ask(self, verb: str, /, **fields: Any) -> Future[Any]:
        """Make a request of the rendezvous server."""
        return run_threadsafe(self._client.request(verb, **fields), self._loop)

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
        self._tasks.start(self._failures.await_verdict, rank, text)

    def out_of_descriptors(self, error: OSError) -> None:
        text = f"ran out of file descriptors for its connections ({error.strerror})"
        self.engine.lose(Fault("lost", (self.rank,), f"{text}; close files, or raise `ulimit -n`"))

    # From the rendezvous server

    def notified(self, notice: Message) -> None:
        if notice.get("generation", self.number) != self.number:
            return
        match notice:
            case {"notice": "survey", "number": number, "context": about, "call": int(call)}:
                self._client.send("report", number=number, report=self._report(about, call))
                return
            case {"notice": "left", "ranks": [*ranks]}:
                events.rank_heard_of_leavers(self.rank, ranks)
        for generation in self, *self.earlier:
            generation._take(notice)
            generation._news.set()

    def _take(self, notice: Message) -> None:
        """Act on a notice, whose ranks are those of the latest generation."""
        engine, numbering = self.engine, self.numbering
        match notice:
            case {"notice": "failed", "context": None, "fault": fault}:
                loss = Fault.decode(fault)
                if (rank := numbering.then(loss.ranks[0])) is not None:
                    self._failures.lost.add(rank)
                    engine.lose(loss._replace(ranks=(rank,)))
            case {"notice": "failed", "context": int(context), "fault": fault}:
                if context != WORLD or not numbering.is_earlier:
                    engine.revoke(context, Fault.decode(fault))
            case {"notice": "evicted", "text": str(text)}:
                engine.lose(Fault("lost", (self.rank,), text))
            case {"notice": "excluded", "text": str(text)}:
                engine.exclude(text)
            case {"notice": "left", "ranks": [*leavers], "wrote": [*wrote]}:
                for leaver in leavers:
                    if (rank := numbering.then(leaver)) is not None:
                        self._left.add(rank)
                        engine.peer_left(rank, leaver in wrote and not numbering.is_earlier)
            case {"notice": "waiting", "count": int(count)}:
                self.waiting = count
            case {"notice": "regrouping"}:
                self._monitor.regroup_began()

    def _report(self, context: int | None, call: int) -> Message:
        held = [each for each in self.earlier if not each.engine.leaving]
        if context == links.LINKS:
            return {"links": [(g.number, g.links.report(call == self.rank)) for g in (self, *held)]}
        report = reports.of(self.engine, [(g.engine, g.numbering) for g in held], context, call)
        if self.regrouping is not None:
            seconds, fault = self.engine.clock() - self.regrouping, self.engine.world.fault
            report |= {"regrouping": True, "doing": "regroup", "seconds": seconds, "awaits": []}
            report.pop("posted", None)
            report["cause"] = fault and fault.text[:1000]
            # A program that regroups on an error has given up its step, and not so a service.
            report["serving"] = (self._expects_changes or not fault) and stacks.has_several()
        return report

    def server_lost(self, reason: str) -> None:
        engine, host = self.engine, self.roster.server_host
        if engine.leaving or self.rank in engine.losses:
            return
        if host is not None and host != self.rank and not engine.world.has_left(host):
            loss = Fault("lost", (host,), f"was lost: it was the server's host, and {reason}")
            self.notified({"notice": "failed", "context": None, "fault": loss.encode()})
        else:
            level = logging.INFO if host not in (None, self.rank) else logging.WARNING
            log.log(level, "%s; collectives go on without it", reason)

    # Agreement

    async def vote(self, comm: Communicator, call: Call, decided: Completion) -> bool:
        """Whether every rank of `comm` voted. All that hear an answer hear the same.

        A regroup makes all open votes void, so the ranks of a subgroup that lives on vote again.
        """
        try:
            while members := self.numbering.now_all(comm.members):
                latest, ranks = self._latest, None if comm.id == WORLD else list(members)
                try:
                    outcome = await self._client.request(
                        "vote", generation=latest.number, context=comm.id, call=call.id, ranks=ranks
                    )
                except RendezvousError:
                    if not await self._outlives(latest, comm):
                        raise
                    continue
                if outcome["gone"] is not None:
                    comm.fail(comm.departure(members.index(outcome["gone"]), call.describe()))
                if outcome["agreed"] or not await self._outlives(latest, comm):
                    return bool(outcome["agreed"])
            return False
        finally:
            comm.finish(decided)

    async def _outlives(self, generation: "Generation", comm: Communicator) -> bool:
        """Whether `generation` has ended, and `comm` goes on. This waits for a regroup's end."""
        if comm.id == WORLD:
            return False
        await self._until(
            lambda: comm.fault or generation is not self._latest or generation.regrouping is None
        )
        return generation is not self._latest and not comm.fault

    # Changes of membership

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._news.clear()
            with contextlib.suppress(TimeoutError):  # closing a subgroup brings no news
                async with asyncio.timeout(_LOOK_EVERY):
                    await self._news.wait()

    def has_changed(self, comm: Communicator) -> bool:
        self._latest._expects_changes = True
        if comm.lost or self.waiting or any(comm.rank_of(r) is not None for r in [*self._left]):
            return True
        is_regrouping = self._monitor.regroup_begun is not None or self._is_followed
        return comm.id == WORLD and is_regrouping

    async def await_change(self, comm: Communicator, seconds: float) -> None:
        """Returns once `has_changed`, or once `comm` has been closed."""
        self._watchers += 1
        try:
            async with asyncio.timeout(seconds if seconds < math.inf else None):
                await self._until(
                    lambda: self.has_changed(comm) or comm.is_closed or self.engine.closed
                )
        except BaseException as error:
            self._watchers -= 1
            if isinstance(error, TimeoutError):
                text = f"Timed out after {seconds:g} s in changed(): the members are the same"
                raise CollectiveTimeoutError(text) from None
            raise

    def _patience(self) -> float:
        """A rank that watches for changes is likely to regroup as soon as its loop lets it."""
        if self.regrouping is not None:
            return math.inf
        return WARN_AFTER if self._watchers else STALLED

    def _live_on(self, latest: "Generation") -> bool:
        """`latest` has begun. False if this generation had no subgroup, and so may end."""
        engine, numbering = self.engine, self.numbering
        self._latest, self.waiting, self.earlier = latest, latest.waiting, []
        self._is_followed = True
        self._news.set()
        if not self._ending and len(engine.communicators) == 1:
            return False
        numbering.follow(latest.number, latest.roster)
        engine.keep_subgroups(numbering.now_all, REGROUPED)
        for rank in engine.credits():
            if numbering.now(rank) is None and not engine.world.has_left(rank):
                engine.lose(Fault("lost", (rank,), "is no longer in the job"))
        self._monitor.regroup_begun = None
        self._failures.repeat_untold()
        self._ending = self._ending or asyncio.create_task(self._end_with_subgroups())
        return True

    async def _end_with_subgroups(self) -> None:
        comms = self.engine.all_communicators
        await self._until(lambda: all(each.final_fault or not each.members for each in comms()))
        await self._leave(None, self.config.timeout)
        await run_to_end(self._close(REGROUPED))

    # The end

    async def leave(self, error: BaseException | None, timeout: float) -> bool:
        """Flush what was sent and say goodbye; or, given an `error`, tell all the reason.

        Returns whether this rank knew of a failure before the others could know that it leaves.
        """
        generations = [self, *(each for each in self.earlier if not each.engine.closed)]
        return (await asyncio.gather(*[each._leave(error, timeout) for each in generations]))[0]

    async def _leave(self, error: BaseException | None, timeout: float) -> bool:
        engine = self.engine
        knew_of_failure = bool(engine.losses or engine.world.fault)
        if error:
            text = f"left the group on {describe_exception(error)}"
            engine.lose(Fault("aborted", (self.rank,), text))
        engine.world.claim(1)  # for good, since the engine is about to close
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.retire(engine.all_communicators())
                knew_of_failure |= bool(engine.losses) and not error  # while its sends went on
                await _until_ended(engine.world, engine.leave())
        return knew_of_failure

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
        for each in [*self.earlier]:
            assert each._ending
            each._ending.cancel()
            await asyncio.wait([each._ending])
            if not each.engine.closed:
                await each._close(why)
        await self._close(why)

    async def _close(self, why: str) -> None:
        self.engine.close(why)
        self._news.set()
        await self._dialler.stop()
        await self._tasks.close()
        for bridge in self.bridges.values():
            await bridge.join()
        self.engine.release()
        self._dialler.close()
        if self in self._latest.earlier:
            self._latest.earlier.remove(self)
        self._latest = self  # or a user who keeps the first group would keep every generation


async def _until_ended(comm: Communicator, completion: Completion) -> None:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    comm.execute(completion.then, lambda: loop.is_closed() or loop.call_soon_threadsafe(ended.set))
    await ended.wait()
