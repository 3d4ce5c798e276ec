"""Watching for calls that stall, and naming who is at fault."""

import asyncio
import contextlib
import itertools
import logging

from ringcomm.engine import kinds
from ringcomm.engine.call import Call
from ringcomm.engine.context import Context
from ringcomm.engine.core import Engine
from ringcomm.engine.faults import Fault
from ringcomm.errors import RendezvousError
from ringcomm.rendezvous import diagnosis, wire
from ringcomm.rendezvous.client import Client
from ringcomm.transport.frames import Frame

log = logging.getLogger("ringcomm")

WARN_AFTER = 30.0
_TICK = 0.2
_STALLED = 1.0
_ASK_EVERY = 1.5
_SURVEY_SECONDS = 0.7
_LATECOMERS = 0.5
_CALLS_WATCHED = 256  # of each context, oldest first
_INQUIRIES = 4  # each tick


class Monitor:
    def __init__(self, engine: Engine, client: Client, generation: int, patience: float) -> None:
        self._engine, self._client = engine, client
        self._generation, self._patience = generation, patience
        self._someone_regroups = False
        self._asked: dict[Call, float] = {}
        self._warned: set[Call] = set()
        self._silences: dict[int, tuple[int, float]] = {}

    async def watch(self) -> None:
        while True:
            seconds = await wire.tick(_TICK)
            with self._engine.lock:
                if self._client.lost:
                    self._listen_for_peers(seconds)
                due = self._due()
            if due:
                await asyncio.gather(*map(self._look_into, due))

    def _due(self) -> list[Call]:
        """The stalled calls that it is time to ask about."""
        now = self._engine.clock()
        stalled = [
            call
            for context in self._engine.contexts.values()
            for call in itertools.islice(context.calls.values(), _CALLS_WATCHED)
            if call.waiter and now - call.started >= self._grace(call)
            if call.partner is not None or not all(goal.done for goal in call.goals)
        ]
        self._asked = {call: self._asked.get(call, 0.0) for call in stalled}
        self._warned &= self._asked.keys()
        due = [call for call in stalled if now - self._asked[call] >= _ASK_EVERY]
        due = sorted(due, key=self._asked.__getitem__)[:_INQUIRIES]
        self._asked |= dict.fromkeys(due, now)
        return due

    def _grace(self, call: Call) -> float:
        return 0.0 if self._someone_regroups and call.partner is None else _STALLED

    def regroup_began(self) -> None:
        self._someone_regroups = True
        self._asked.clear()

    async def _look_into(self, call: Call) -> None:
        context, age = call.context, self._engine.clock() - call.started
        if call.partner is None:
            reports = await self._survey(context, call.id)
        elif self._someone_regroups or context.id or self._should_warn(call, age):
            reports = await self._survey(context, call.id)
            reports = {rank: each for rank, each in reports.items() if rank == call.partner}
        else:
            return
        with self._engine.lock:
            if not self._settle(call, reports) and self._should_warn(call, age):
                self._warned.add(call)
                text = self._explain(call, reports)[1]
                log.warning("%s has waited %.0f s for %s", context.name(context.rank), age, text)

    def _should_warn(self, call: Call, age: float) -> bool:
        """Once for a stall, however many calls are queued behind it."""
        return age >= WARN_AFTER and not any(c.context is call.context for c in self._warned)

    def _settle(self, call: Call, reports: diagnosis.Reports) -> bool:
        """Fail the call if the reports show that it cannot end. True if it needs no more care."""
        context = call.context
        if context.calls.get(call.id) is not call:
            return True
        fault = diagnosis.mismatch(reports) or diagnosis.desertion(
            reports, call.describe(), context.name
        )
        if fault and call.partner is None:
            context.fail(fault)
        elif fault:
            call.stop(fault)
        return fault is not None

    def _explain(self, call: Call, reports: diagnosis.Reports) -> tuple[list[int], str]:
        if call.partner is not None:
            whom = "any rank" if call.partner < 0 else call.context.name(call.partner)
            return call.awaited(), f"{whom} in {call.describe()}"
        return diagnosis.explain(reports, call.awaited(), call.describe(), call.context.name)

    async def judge_timeout(self, call: Call) -> None:
        reports = await self._survey(call.context, call.id)
        with self._engine.lock:
            if not self._settle(call, reports):
                ranks, text = self._explain(call, reports)
                text = f"Timed out after {call.timeout:g} s waiting for {text}"
                call.context.fail(Fault("timeout", tuple(ranks), text))

    async def judge_disagreement(self, context: Context, call_id: int, sender: int) -> None:
        """Ranks that are a moment behind get to make their call, since it may decide the blame."""
        deadline = self._engine.clock() + _LATECOMERS
        while True:
            reports = await self._survey(context, call_id)
            fault = diagnosis.mismatch(reports)
            complete = fault and not diagnosis.absentees(reports)
            if complete or not reports or self._engine.clock() > deadline:
                break
            await asyncio.sleep(_LATECOMERS / 10)
        with self._engine.lock:
            call = context.find(call_id)
            mine = call.describe() if call else "a call that ended long ago"
            text = f"{context.name(sender)} made another call than rank {context.rank}'s {mine}"
            context.fail(fault or Fault("mismatch", (sender,), text))

    async def _survey(self, context: Context, call_id: int) -> diagnosis.Reports:
        """What the group's ranks say; nothing, if the server cannot ask them."""
        with contextlib.suppress(RendezvousError, TimeoutError):
            async with asyncio.timeout(_SURVEY_SECONDS):
                reports = await self._client.request(
                    "survey", generation=self._generation, context=context.id, call=call_id
                )
                return {rank: reports[peer.rank] for rank, peer in enumerate(context.peers)}
        return {}

    def _listen_for_peers(self, seconds: float) -> None:
        """With no server to take heartbeats, ranks check on the peers they deal with."""
        for peer in [peer for peer in self._engine.peers.values() if peer.links or peer.dialling]:
            heard, silence = self._silences.get(peer.rank, (-1, 0.0))
            silence = silence + seconds if heard == peer.frames_heard else 0.0
            self._silences[peer.rank] = peer.frames_heard, silence
            if silence > self._patience:
                text = f"was lost: it has not answered for {self._patience:g} s"
                self._engine.lose(Fault("lost", (peer.rank,), text))
            elif not self._engine.leaving:
                peer.send(Frame(kinds.PING))
