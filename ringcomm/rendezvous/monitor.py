"""The failure detector for calls: it watches for those that stall, and names who is at fault."""

import asyncio
import contextlib
import logging
import math
from typing import Any

from ringcomm.engine import ANY, Communicator, Engine, Fault, Request
from ringcomm.errors import DistributedError, name_ranks
from ringcomm.rendezvous import diagnosis, wire
from ringcomm.rendezvous.client import Client

log = logging.getLogger("ringcomm")

Call = Request[Any]
WARN_AFTER = 30.0
_TICK = 0.2
_STALLED = 1.0
_ASK_EVERY = 1.5
_SURVEY_SECONDS = 0.7
_LATECOMERS = 0.5
_CALLS_WATCHED = 256  # of each communicator, oldest first
_INQUIRIES = 4  # each tick


class Monitor:
    def __init__(
        self,
        engine: Engine,
        client: Client,
        generation: int,
        heartbeat_timeout: float,
        server_host: int | None,
    ) -> None:
        self._server_host = server_host
        self._engine, self._client = engine, client
        self._generation, self._heartbeat_timeout = generation, heartbeat_timeout
        self._someone_regroups = False
        self._asked: dict[Call, float] = {}
        self._warned: set[Call] = set()
        self._silences: dict[int, tuple[int, float]] = {}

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
        return 0.0 if self._someone_regroups and call.partner is None else _STALLED

    def regroup_began(self) -> None:
        self._someone_regroups = True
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
            whom = "any rank" if call.partner == ANY else call.context.name(call.partner)
            ranks = {
                n for rank in call.waits_for() for n in diagnosis.blame_for_message(reports, rank)
            }
            return sorted(ranks), f"{whom} in {call.describe()}"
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

    async def _survey(self, comm: Communicator, call_id: int) -> diagnosis.Survey:
        """What the communicator's ranks say; nothing, if the server cannot ask them."""
        heard = self._client.heard
        with contextlib.suppress(DistributedError, TimeoutError):
            async with asyncio.timeout(_SURVEY_SECONDS):
                reports = await self._client.request(
                    "survey", generation=self._generation, context=comm.id, call=call_id
                )
                return diagnosis.Survey(reports, comm.members, comm.rank)
        is_silent = heard == self._client.heard and not self._client.lost
        host = self._server_host if is_silent and self._server_host != self._engine.rank else None
        return diagnosis.Survey((), comm.members, comm.rank, host)

    def _check_peers(self, seconds: float) -> None:
        """With no server to take heartbeats, ranks check on the peers that they deal with."""
        for rank, frames in self._engine.ping().items():
            earlier, silence = self._silences.get(rank, (-1, 0.0))
            silence = silence + seconds if frames == earlier else 0.0
            self._silences[rank] = frames, silence
            if silence > self._heartbeat_timeout:
                text = f"was lost: it has not answered for {self._heartbeat_timeout:g} s"
                self._engine.lose(Fault("lost", (rank,), text))
