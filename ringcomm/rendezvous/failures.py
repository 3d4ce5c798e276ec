"""Telling the server of a generation's failures, and asking it before a silent rank is given up.

The server knows only the latest generation. So a loss that an earlier one finds is passed on to the
latest, unless the rank has merely closed its subgroups.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Protocol

from ringcomm.engine import WORLD, Engine, Fault
from ringcomm.errors import DistributedError
from ringcomm.rendezvous import links
from ringcomm.rendezvous.client import Client
from ringcomm.rendezvous.monitor import Monitor
from ringcomm.rendezvous.numbering import Numbering
from ringcomm.transport.service import Tasks

_ASK_EVERY = 0.1


class Latest(Protocol):
    """The job's latest generation."""

    engine: Engine
    regrouping: float | None


class Failures:
    """Runs on the service loop."""

    def __init__(
        self,
        engine: Engine,
        client: Client,
        numbering: Numbering,
        monitor: Monitor,
        tasks: Tasks,
        left: set[int],
        latest: Callable[[], Latest],
    ) -> None:
        """`left` holds the ranks that the server has said have left."""
        self._engine, self._client, self._numbering = engine, client, numbering
        self._monitor, self._tasks, self._left, self._latest = monitor, tasks, left, latest
        self.lost: set[int] = set()
        """The ranks that the server has said are lost."""
        self._untold: list[tuple[int, Fault]] = []
        """The failures that the server may have refused to hear, as the next generation began."""

    def report(self, context: int | None, fault: Fault) -> None:
        """A communicator has failed or, with no `context`, a rank is lost."""
        engine, numbering, latest = self._engine, self._numbering, self._latest()
        if latest.regrouping is not None:
            self._untold += self._caused_by(fault) if context is None else [(context, fault)]
        if numbering.is_earlier:
            if context is None:
                if fault.ranks[0] != engine.rank:
                    self._tasks.start(self._report_earlier_loss, fault)
                elif not engine.leaving:  # it is about to, which its peers take for no loss
                    latest.engine.lose(fault._replace(ranks=(latest.engine.rank,)))
                return
            comm = engine.communicators.get(context)
            if context == WORLD or not (comm and numbering.now_all(comm.members)):
                return
        number = numbering.latest
        self._client.send("fail", generation=number, context=context, fault=fault.encode())

    def repeat_untold(self) -> None:
        """The next generation has begun."""
        untold, self._untold = self._untold, []
        for failure in untold:
            asyncio.get_running_loop().call_soon(self.report, *failure)

    def _caused_by(self, loss: Fault) -> list[tuple[int, Fault]]:
        """A loss outlasts a regroup only in subgroups, since the next generation has new links."""
        places = [(comm, comm.rank_of(loss.ranks[0])) for comm in self._engine.all_communicators()]
        return [(comm.id, comm.lost[rank]) for comm, rank in places if rank in comm.lost]

    async def _report_earlier_loss(self, loss: Fault) -> None:
        rank = loss.ranks[0]
        if not (self._engine.leaving or rank in self.lost or await self._has_closed(rank)):
            now = self._numbering.now(rank)
            assert now is not None
            self._latest().engine.lose(loss._replace(ranks=(now,)))

    async def _has_closed(self, rank: int) -> bool:
        """Whether `rank` has closed this earlier generation, which explains that its links end."""
        while (now := self._numbering.now(rank)) is not None and not self._client.lost:
            if rank in self._left or now in self._latest().engine.losses:
                break
            answers = await self._monitor.ask_all(links.LINKS, now)
            if answers and now == self._numbering.now(rank) and answers[now]:
                return not links.part_of(answers[now], self._numbering.own)
            await asyncio.sleep(_ASK_EVERY)
        return now is None or rank in self._left

    async def await_verdict(self, rank: int, text: str) -> None:
        """Hear from the server before giving up on a rank that does not answer.

        The rank may have died or left, or hung up because of a failure whose news is stuck behind
        data. The server sends those notices before it answers a probe. If the server or the rank
        is frozen, the heartbeat timeout ends the wait.
        """
        if (now := self._numbering.now(rank)) is not None:
            with contextlib.suppress(DistributedError):
                await self._client.request("probe", generation=self._numbering.latest, rank=now)
        if self._numbering.is_earlier and await self._has_closed(rank):
            self._engine.peer_left(rank, False)
        self._engine.no_answer(rank, text)
