"""The failure detector for links: it finds two ranks that reach the server, but not each other.

A rank pings a peer whose TCP links have fallen silent. While the answer is missing, it asks that
peer through the server how much has arrived there. The link is dead if for `heartbeat_timeout` the
peer has answered, and no byte has arrived at either end. So a slow link is not dead, since some
bytes arrive; and nor is that of a rank which holds the GIL, since the rank does not answer.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ringcomm.engine import Engine, Fault
from ringcomm.rendezvous import wire
from ringcomm.rendezvous.numbering import Numbering

LINKS = -1
"""The context of a survey about links. Its call is the rank that is to report its arrivals."""
_INQUIRIES = 4  # each round

Arrivals = list[Any]
"""Changes whenever a byte arrives from a peer."""
Reports = Sequence[Any]


@dataclass
class _Silence:
    ours: Arrivals
    theirs: Arrivals | None = None
    seconds: float = 0.0
    asked: int = 0


class LinkMonitor:
    def __init__(
        self,
        engine: Engine,
        numbering: Numbering,
        timeout: float,
        arrivals: Callable[[], dict[int, Arrivals]],
        survey: Callable[[int, int], Awaitable[Reports]],
    ) -> None:
        self._engine, self._numbering, self._timeout = engine, numbering, timeout
        self._arrivals, self._survey = arrivals, survey
        self._silences: dict[int, _Silence] = {}
        self.left: set[int] = set()
        """The ranks that have left the job."""

    async def watch(self) -> None:
        for number in itertools.count():
            seconds = await wire.tick(wire.heartbeat_interval(self._timeout))
            self._look()
            unanswered = []
            for rank, silence in self._silences.items():
                if self._engine.leaving or self._engine.awaits_pong(rank):  # a goodbye is as a ping
                    unanswered.append(rank)
                    continue
                if silence.seconds + seconds >= self._timeout / 5:
                    self._engine.drain([rank])
                silence.seconds += seconds
            unanswered.sort(key=lambda rank: self._silences[rank].asked)
            for rank in unanswered[_INQUIRIES:]:  # a later answer vouches for this time too
                self._silences[rank].seconds += seconds * (self._silences[rank].theirs is not None)
            if due := unanswered[:_INQUIRIES]:
                await asyncio.gather(*[self._look_into(rank, number, seconds) for rank in due])

    def _look(self) -> None:
        """End each silence that has been broken."""
        before, self._silences = self._silences, {}
        for rank, arrivals in self._arrivals().items():
            is_unbroken = rank in before and before[rank].ours == arrivals
            self._silences[rank] = before[rank] if is_unbroken else _Silence(arrivals)

    async def _look_into(self, rank: int, number: int, seconds: float) -> None:
        if not (silence := self._silences.get(rank)) or (now := self._numbering.now(rank)) is None:
            return
        silence.asked, answer = number, None
        reports = () if rank in self.left else await self._survey(LINKS, now)
        if rank not in self.left:  # or else it cannot answer, but its goodbye should have come
            if self._numbering.now(rank) != now or not (reports and reports[now]):
                return
            answer = part_of(reports[now], self._numbering.own)
        theirs = dict(answer["arrivals"] if answer else ()).get(self._engine.rank, [])
        silence.seconds = silence.seconds + seconds if silence.theirs in (None, theirs) else 0.0
        silence.theirs = theirs
        if silence.seconds >= self._timeout:
            self._engine.poll()
            self._look()
            if self._silences.get(rank) is silence:
                if answer:
                    self._engine.lose(self._blame(rank, reports))
                text = f"was lost: its last frames have not reached rank {self._engine.rank}"
                self._engine.lose(Fault("lost", (rank,), text))  # which ends the link in any case

    def _blame(self, peer: int, reports: Reports) -> Fault:
        """Both ends name the same: that with more dead links, or else the higher rank.

        But a rank that hosts the server wins a tie, since it could not be excluded.
        """
        numbering, me = self._numbering, self._engine.rank
        parts = (part_of(report, numbering.own) for report in reports)
        pairs = {frozenset((p["rank"], other)) for p in parts if p for other in p["silent"]}
        dead = Counter(itertools.chain.from_iterable(pairs))
        other, guilty = sorted(
            (me, peer), key=lambda r: (dead[r], numbering.now(r) != numbering.server_host, r)
        )
        text = (
            f"was lost: its link to rank {numbering.now(other)} of the job has carried nothing for"
            f" {self._timeout:g} s, though both reach the rendezvous server"
        )
        return Fault("lost", (guilty,), text)

    def report(self, in_detail: bool) -> dict[str, Any]:
        """This rank's answer to a survey about links, in this generation's numbering."""
        if in_detail:
            self._engine.poll()  # or a ping might wait for a thread that the system has not run
        silent = [r for r, each in self._silences.items() if each.seconds > self._timeout / 2]
        arrivals = list(self._arrivals().items()) if in_detail else []
        return {"rank": self._engine.rank, "silent": silent, "arrivals": arrivals}


def part_of(report: Any, generation: int) -> Any:
    """What a rank's report says of that generation's links, unless the rank has closed those."""
    return report and dict(report["links"]).get(generation)
