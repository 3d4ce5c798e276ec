"""The failure detector for calls: it watches for those that stall, and names who is at fault."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from ringcomm.engine import ANY, WORLD, Communicator, Engine, Fault, Request
from ringcomm.errors import DistributedError, name_ranks
from ringcomm.rendezvous import diagnosis, wire
from ringcomm.rendezvous.client import Client
from ringcomm.rendezvous.numbering import Numbering

log = logging.getLogger("ringcomm")

Call = Request[Any]
WARN_AFTER = 30.0
_TICK = 0.2
STALLED = 1.0
_ASK_EVERY = 1.5
_SURVEY_SECONDS = 0.7
_LATECOMERS = 0.5
_CALLS_WATCHED = 256  # of each communicator, oldest first
_INQUIRIES = 4  # each tick


class Monitor:
    def __init__(
        self, engine: Engine, client: Client, numbering: Numbering, heartbeat_timeout: float
    ) -> None:
        self._engine, self._client = engine, client
        self._numbering, self._heartbeat_timeout = numbering, heartbeat_timeout
        self.regroup_begun: float | None = None
        """When this rank heard that some rank has called `regroup` in the latest generation."""
        self.patience: Callable[[], float] = lambda: STALLED
        """How long after that a subgroup's call still waits for a rank that is regrouping."""
        self._asked: dict[Call, float] = {}
        self._warned: set[Call] = set()
        self._silences: dict[int, tuple[int, float]] = {}

    @property
    def _someone_regroups(self) -> bool:
        return self.regroup_begun is not None

    async def watch(self) -> None:
        while True:
            seconds = await wire.tick(_TICK)
            self._engine.tick()
            if self._client.lost:
                self._check_peers(seconds)
            if due := self._due():
                await asyncio.gather(*map(self._look_into, due))

    def _due(self) -> list[Call]:
        """The stalled calls that it is time to ask about."""
        now = self._engine.clock()
        running = self._engine.running(_CALLS_WATCHED)
        stalled = [call for call in running if now - call.started >= self._grace(call)]
        self._asked = {call: self._asked.get(call, 0.0) for call in stalled}
        self._warned &= self._asked.keys()
        due = [call for call in stalled if now - self._asked[call] >= self._interval(call)]
        due = sorted(due, key=self._asked.__getitem__)[:_INQUIRIES]
        self._asked |= dict.fromkeys(due, now)
        return due

    def _interval(self, call: Call) -> float:
        return _ASK_EVERY / 2 if self._someone_regroups or call.context.id else _ASK_EVERY

    def _grace(self, call: Call) -> float:
        return 0.0 if self._someone_regroups and call.partner is None else STALLED

    def regroup_began(self) -> None:
        self.regroup_begun = self._engine.clock()
        self._asked.clear()

    async def _look_into(self, call: Call) -> None:
        comm, age = self._engine.find(call.context.id), self._engine.clock() - call.started
        if call.partner is None:
            reports = await self._survey(comm, call.id)
        elif self._someone_regroups or comm.id or self._should_warn(call, age):
            if call in await self._end_messages_of_departed(
                comm, await self._survey(comm, call.id)
            ):
                return
            reports = diagnosis.Survey((), comm.members, comm.rank)
        else:
            return
        if not self._settle(call, reports) and self._should_warn(call, age):
            self._warned.add(call)
            text = self._explain(call, reports)[1]
            log.warning("%s has waited %.0f s for %s", comm.name(comm.rank), age, text)

    async def _end_messages_of_departed(
        self, comm: Communicator, reports: diagnosis.Reports
    ) -> set[Call]:
        """Fail and return the point-to-point calls whose partners have closed or regrouped.

        A report may overtake messages that were sent before it, so those get time to arrive.
        """
        others = [rank for rank in reports if rank != comm.rank]
        if not (departed := [r for r in others if diagnosis.departure({r: reports[r]}, "", str)]):
            return set()
        drained = self._engine.drain(comm.members[rank] for rank in departed)
        deadline = self._engine.clock() + _SURVEY_SECONDS
        while not drained():
            if self._engine.clock() > deadline:
                return set()
            await asyncio.sleep(0.005)
        failed: set[Call] = set()
        nobody = all(comm.has_left(rank) for rank in set(others) - set(departed))
        for call in self._engine.under_way(comm):
            for rank in departed if call.partner is not None else ():
                if rank in call.waits_for() or (nobody and call.partner == ANY):
                    fault = diagnosis.departure({rank: reports[rank]}, call.describe(), comm.name)
                    assert fault
                    call.fail(fault)
                    failed.add(call)
        return failed

    def _should_warn(self, call: Call, age: float) -> bool:
        """Once for a stall, however many calls are queued behind it. Not if it has no timeout."""
        is_late = age >= WARN_AFTER and call.timeout != math.inf
        return is_late and not any(c.context is call.context for c in self._warned)

    def _settle(self, call: Call, reports: diagnosis.Reports) -> bool:
        """Fail the call if the reports show that it cannot end. True if it needs no more care."""
        fault = diagnosis.mismatch(reports) or diagnosis.departure(
            reports, call.describe(), call.context.name
        )
        if fault:
            call.fail(fault)
        return call.ended or fault is not None

    def _explain(self, call: Call, reports: diagnosis.Survey) -> tuple[list[int], str]:
        if call.partner is not None:
            ranks = {
                n for rank in call.waits_for() for n in diagnosis.blame_for_message(reports, rank)
            }
            return sorted(ranks), f"{call.whom()} in {call.describe()}"
        return diagnosis.explain(reports, call.waits_for(), call.describe(), call.context.name)

    async def judge_timeout(self, call: Call) -> None:
        reports = await self._survey(self._engine.find(call.context.id), call.id)
        if call.partner is not None or not self._settle(call, reports):
            ranks, text = self._explain(call, reports)
            if call.partner is not None and ranks and ranks != call.waits_for():
                text += f", which is held up by {name_ranks(ranks)}"
            text = f"Timed out after {call.timeout:g} s waiting for {text}"
            call.time_out(Fault("timeout", tuple(ranks), text))

    async def judge_disagreement(self, context: int, call_id: int, sender: int) -> None:
        """Ranks that are a moment behind get to make their call, since it may decide the blame."""
        comm, deadline = self._engine.find(context), self._engine.clock() + _LATECOMERS
        while not comm.fault:
            reports = await self._survey(comm, call_id)
            fault = diagnosis.mismatch(reports)
            complete = fault and not diagnosis.absentees(reports)
            if complete or not reports or self._engine.clock() > deadline:
                call = comm.find(call_id)
                mine = call.describe() if call else "a call that ended long ago"
                text = f"{comm.name(sender)} made another call than rank {comm.rank}'s {mine}"
                comm.fail(fault or Fault("mismatch", (sender,), text))
            else:
                await asyncio.sleep(_LATECOMERS / 10)

    async def ask_all(self, context: int, call: int) -> Sequence[Any]:
        """The reports of the latest generation's ranks; none, if the server cannot ask them."""
        generation = self._numbering.latest
        with contextlib.suppress(DistributedError, TimeoutError):
            async with asyncio.timeout(_SURVEY_SECONDS):
                reports: list[Any] = await self._client.request(
                    "survey", generation=generation, context=context, call=call
                )
                return reports if generation == self._numbering.latest else ()
        return ()

    async def _survey(self, comm: Communicator, call_id: int) -> diagnosis.Survey:
        """What the communicator's ranks say; nothing, if the server cannot ask them."""
        heard, numbering = self._client.heard, self._numbering
        reports = await self.ask_all(comm.id, call_id)
        if (members := numbering.now_all(comm.members)) is None:
            return diagnosis.Survey((), comm.members, comm.rank)
        if reports:
            if comm.id != WORLD:
                reports = [each and self._about_subgroup(comm, each) for each in reports]
            return diagnosis.Survey(reports, members, comm.rank)
        is_silent = heard == self._client.heard and not self._client.lost
        is_own = numbering.server_host == numbering.now(self._engine.rank)
        host = numbering.server_host if is_silent and not is_own else None
        return diagnosis.Survey((), members, comm.rank, host)

    def _about_subgroup(self, comm: Communicator, report: dict[str, Any]) -> dict[str, Any]:
        """A rank that regroups may still make a subgroup's call, during the regroup or after it.

        But if this rank does not regroup too, each of the two may be waiting for the other. That
        is in doubt only if the other is `serving` from more tasks or threads, and then a request
        gets half of its timeout. A call with none is taken for an idle listener.
        """
        begun, numbering, patience = self.regroup_begun, self._numbering, self.patience()
        if report.get("serving"):
            timeouts = [c.timeout for c in self._engine.under_way(comm) if c.timeout < math.inf]
            patience = max(patience, max(timeouts, default=0) / 2)
        if begun is None or self._engine.clock() - begun < patience:
            report = report | {"regrouping": False}
        can_open = comm.parent != WORLD and numbering.own in report.get("earlier", ())
        if numbering.is_earlier and "closed" not in report and not can_open:
            report = report | {"closed": True}
        return report

    def _check_peers(self, seconds: float) -> None:
        """With no server to take heartbeats, ranks check on the peers that they deal with."""
        for rank, frames in self._engine.ping().items():
            earlier, silence = self._silences.get(rank, (-1, 0.0))
            silence = silence + seconds if frames == earlier else 0.0
            self._silences[rank] = frames, silence
            if silence > self._heartbeat_timeout:
                text = f"was lost: it has not answered for {self._heartbeat_timeout:g} s"
                self._engine.lose(Fault("lost", (rank,), text))
