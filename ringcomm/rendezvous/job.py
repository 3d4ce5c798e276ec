"""One job: who is in it, what has failed, and the decisions that its ranks must share.

The server alone decides membership. That is why survivors always agree on it, and why at most one
side of a partition goes on.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from ringcomm.engine import WORLD
from ringcomm.errors import name_ranks
from ringcomm.rendezvous import events, roster
from ringcomm.rendezvous.commands import GetStatus, Join, Probe, Replies, Survey, Vote
from ringcomm.rendezvous.key_value import KeyValueStore
from ringcomm.rendezvous.member import ACTIVE, LATE, Member
from ringcomm.rendezvous.regrouping import Regrouping
from ringcomm.transport.channel import Message

_SURVEY_SECONDS = 0.4
_FAILED_KEPT = 1024
"""A service may cancel requests for weeks. The ranks have long heard of all but the latest."""
Question = tuple[int | None, int]
"""The context and call that a survey asks about."""


@dataclass
class StatusQuery:
    """A status request, which is answered once every job has added its summary."""

    request: GetStatus
    summaries: "dict[Job, Message | None]"


@dataclass
class _OpenSurvey:
    number: int
    silent: set[Member]
    reports: list[Any]
    askers: list[Survey | StatusQuery] = field(default_factory=list)
    age: float = 0.0


class Job:
    def __init__(self, name: str, size: int, seed: bytes) -> None:
        self.name, self.size, self._seed = name, size, seed
        self.generation = -1
        """-1 until the first ranks have all joined."""
        self.members: list[Member] = []
        """By rank, including those that are gone. Before generation 0, in order of arrival."""
        self.present: dict[Member, None] = {}
        """The same, without those that are gone."""
        self.late: list[Member] = []
        self.roster = b""
        self.store = KeyValueStore()
        self._claimed: dict[int, Member | None] = {}
        """By the rank that each joined as. `None` where one left before generation 0."""
        self._regrouping: Regrouping | None = None
        self._probes: dict[Member, list[Probe]] = {}
        self._failed: dict[int, None] = {}
        """The contexts, oldest first."""
        self._lost: dict[int, None] = {}
        self._gone: set[int] = set()
        """The ranks that are lost or have left."""
        self._votes: dict[tuple[int, int], list[Vote]] = {}
        self._surveys: dict[Question, _OpenSurvey] = {}
        self._surveyed = 0
        self._leavers: list[Member] = []
        """Announced at the next tick. By then most ranks of a job that is ending have gone too."""

    def save(self) -> dict[str, Any]:
        """What must outlast the server. Clients repeat the requests that were still unanswered."""
        claimed = self._claimed.items()
        return {
            "seed": self._seed,
            "generation": self.generation,
            "roster": self.roster,
            "members": [member.save() for member in self.members],
            "claimed": [[rank, each.rank] for rank, each in claimed if each and not each.gone],
            "failed": list(self._failed),
            "lost": sorted(self._lost),
            "gone": sorted(self._gone),
            "leavers": [member.rank for member in self._leavers],
        }

    @classmethod
    def restore(
        cls, name: str, saved: dict[str, Any], member: Callable[[Message], Member], surveyed: int
    ) -> Self:
        """`surveyed` is above the number of any survey that an earlier server made."""
        job = cls(name, len(saved["members"]), saved["seed"])
        job.generation, job.roster, job._surveyed = saved["generation"], saved["roster"], surveyed
        job.members = members = [member(each) for each in saved["members"]]
        job.present = {each: None for each in members if not each.gone}
        job._claimed = {first: members[rank] for first, rank in saved["claimed"]}
        job._failed, job._lost = dict.fromkeys(saved["failed"]), dict.fromkeys(saved["lost"])
        job._gone = set(saved["gone"])
        job._leavers = [members[rank] for rank in saved["leavers"]]
        return job

    def _notify_all(self, notice: str, **fields: Any) -> Replies:
        for member in self.present:
            yield member.notify(notice, generation=self.generation, **fields)

    # Membership

    def holder(self, rank: int) -> Member | None:
        """The member that joined as `rank`, if it is still here."""
        member = self._claimed.get(rank)
        return member if member and not member.gone else None

    def _missing(self) -> list[int]:
        """The ranks that keep the first generation from beginning."""
        empty = [rank for rank in range(self.size) if not self.holder(rank)]
        return empty[sum(_rank_of(each) is None for each in self.members) :]

    def add(self, member: Member) -> Replies:
        events.joined(self.name, member, member.state is LATE)
        if member.state is LATE:
            self.late.append(member)
            yield from self._announce_late()
            return
        self.members.append(member)
        self.present[member] = None
        if (rank := _rank_of(member)) is not None:
            self._claimed[rank] = member

    def try_start(self) -> Replies:
        """Begin the first generation, if all its ranks have joined."""
        if self.generation < 0 and len(self.members) == self.size:
            anonymous = (each for each in self.members if _rank_of(each) is None)
            ranked = [self.holder(rank) or next(anonymous) for rank in range(self.size)]
            self._claimed = dict(enumerate(ranked))
            yield from self._begin(ranked)

    def regroup(self, member: Member) -> Replies:
        if not self._regrouping:
            self._regrouping = Regrouping(self.members)
            yield from self._notify_all("regrouping")
        self._regrouping.add(member)

    def withdraw(self, member: Member) -> None:
        """`member` is gone, or its regroup has timed out."""
        self._regrouping = self._regrouping and self._regrouping.without(member)

    def to_exclude(self) -> list[tuple[Member, Member]]:
        """The ranks that must go now, each with the rank that excluded it.

        They stay until all others have called regroup. An earlier loss would fail the calls that
        those still have to finish.
        """
        if not self._regrouping or self._regrouping.awaited:
            return []
        return [(member, by) for member, by in self._regrouping.excluded.items() if not member.gone]

    def try_regroup(self) -> Replies:
        regrouping = self._regrouping
        size = len(self.present) + len(self.late)
        if regrouping and not regrouping.awaited and size >= regrouping.min_size:
            members, self.late = [*self.present, *self.late], []
            yield from self._begin(members)

    def _begin(self, members: list[Member]) -> Replies:
        for key in list(self._votes):
            yield from self._decide(key, False, None)
        for question in list(self._surveys):
            yield from self._conclude(question)
        for member in self.members:
            member.outlived = member.gone
        self.generation += 1
        events.began(self.name, self.generation, self.size, [m.rank for m in members])
        self.members, self.present, self.size = members, dict.fromkeys(members), len(members)
        self._regrouping = None
        self._failed, self._lost, self._gone, self._leavers = {}, {}, set(), []
        for member in members:
            assert member.pending
            member.info = member.pending.info
        self.roster = roster.encode([m.info for m in members], [m.rank for m in members])
        answer = {
            "generation": self.generation,
            "roster": self.roster,
            "waiting": len(self.late),
            "nonce": hashlib.blake2b(b"%d" % self.generation, key=self._seed).digest()[:16],
        }
        for rank, member in enumerate(members):
            assert member.pending
            yield member.pending.answer({"rank": rank, **answer})
            member.rank, member.secondary = rank, False
            member.change(ACTIVE)

    def _announce_leavers(self) -> Replies:
        leavers, self._leavers = self._leavers, []
        ranks, writers = [leaver.rank for leaver in leavers], defaultdict(list)
        for leaver in leavers:
            for rank in leaver.wrote_to:
                writers[rank].append(leaver.rank)
        for member in self.present if leavers else ():
            wrote = writers[member.rank or 0]
            yield member.notify("left", generation=self.generation, ranks=ranks, wrote=wrote)

    def _announce_late(self) -> Replies:
        if self.generation >= 0:
            yield from self._notify_all("waiting", count=len(self.late))

    def awaited_by(self, member: Member) -> str:
        """What `member`'s join or regroup is waiting for."""
        if member.state is LATE:
            return f"job {self.name!r} to regroup"
        if regrouping := self._regrouping:
            if absent := [each.rank or 0 for each in regrouping.awaited]:
                return f"{name_ranks(absent)} to call regroup"
            size = len(self.present) + len(self.late)
            return f"min_size={regrouping.min_size} ranks: there are {size}"
        text = f"job {self.name!r}, which {len(self.members)} of {self.size} ranks have joined"
        empty = [rank for rank in range(self.size) if not self.holder(rank)]
        if never := [rank for rank in empty if rank not in self._claimed]:
            by_arrival = sum(_rank_of(each) is None for each in self.members)
            return f"{text}; missing: {name_ranks(never[by_arrival:] or empty)}"
        return f"{text}; {name_ranks(empty)} joined and then left"

    def remove(self, member: Member, loss: str | None) -> Replies:
        """`loss` tells how the member was lost, unless it went of its own accord."""
        self.present.pop(member, None)
        if not loss:
            events.left(self.name, member)
        elif member.rank is None:
            events.lost(self.name, member, loss)
        if member in self.late:
            self.late.remove(member)
            yield from self._announce_late()
        elif member.rank is None:
            self.members.remove(member)
            self._claimed |= {r: None for r, each in self._claimed.items() if each is member}
        else:
            self.store.cancel_all(member.id)
            self.withdraw(member)
            if loss:
                yield from self.fail(None, ["lost", [member.rank], loss])
            else:
                self._leavers.append(member)
                yield from self._refuse_votes(member.rank)
            for survey in list(self._surveys.values()):
                yield from self.report(member, survey.number, None)
            yield from self.answer_probes(member)

    # Failure and agreement

    def fail(self, context: int | None, fault: list[Any]) -> Replies:
        """Pass on the first news that a context has failed or, with none, that a rank is lost."""
        known, subject = (self._lost, fault[1][0]) if context is None else (self._failed, context)
        if subject in known:
            return
        is_first = not (self._lost or WORLD in self._failed)
        if is_first and context in (None, WORLD) and fault[0] in ("lost", "aborted"):
            for member in self.present:
                member.secondary = member.rank not in fault[1]
        known[subject] = None
        if len(self._failed) > _FAILED_KEPT:
            del self._failed[next(each for each in self._failed if each != WORLD)]
        yield from self._notify_all("failed", context=context, fault=fault)
        if context is None:
            events.lost(self.name, self.members[subject], fault[2])
            yield from self.store.fail_readers(subject, fault[2])
            yield from self._refuse_votes(subject)
        for key in [key for key in self._votes if key[0] == context]:
            yield from self._decide(key, False, None)

    def blame_host(self, seconds: float) -> Replies:
        """A member has had no answer from this server. If a rank hosts it, that rank was stuck."""
        for rank, member in enumerate(self.members):
            if self.generation >= 0 and member.info.get("hosts_server"):
                text = f"was lost: its rendezvous server did not answer for {seconds:g} s"
                yield from self.fail(None, ["lost", [rank], text])

    def vote(self, vote: Vote) -> Replies:
        """Agreed once all of its ranks have voted, and refused for all if a failure comes first."""
        key, ranks = (vote.context, vote.call), vote.ranks or range(self.size)
        self._votes.setdefault(key, []).append(vote)
        gone = min((rank for rank in self._gone if rank in ranks), default=None)
        if gone is not None or vote.context in self._failed:
            yield from self._decide(key, False, gone)
        elif len(self._votes[key]) == len(ranks):
            yield from self._decide(key, True, None)

    def _refuse_votes(self, gone: int) -> Replies:
        self._gone.add(gone)
        for key, (first, *_) in list(self._votes.items()):
            if not first.ranks or gone in first.ranks:
                yield from self._decide(key, False, gone)

    def _decide(self, key: tuple[int, int], agreed: bool, gone: int | None) -> Replies:
        events.served["commits"] += agreed
        for vote in self._votes.pop(key):
            yield vote.answer({"agreed": agreed, "gone": gone})

    def probe(self, probe: Probe) -> Replies:
        """Answer once all that the rank has told the server, or its end, has been passed on."""
        member = self.members[probe.rank]
        self._probes.setdefault(member, []).append(probe)
        if member.gone:
            yield from self.answer_probes(member)
        else:
            yield member.notify("ping")

    def is_probed(self, member: Member) -> bool:
        return member in self._probes

    def answer_probes(self, member: Member, most: int | None = None) -> Replies:
        waiting = self._probes.pop(member, [])
        if most and waiting[most:]:
            self._probes[member] = waiting[most:]
        if waiting and member.gone:
            yield from self._announce_leavers()
        yield from (probe.answer() for probe in waiting[:most])

    # Surveys

    def survey(self, question: Question, asker: Survey | StatusQuery) -> Replies:
        """Ask every rank what it is doing. Those who ask the same at once share the answers."""
        if self.generation < 0:
            yield from self._tell_asker(asker, [None] * len(self.members))
            return
        if question not in self._surveys:
            number = self._surveyed = self._surveyed + 1
            self._surveys[question] = _OpenSurvey(number, set(self.present), [None] * self.size)
            yield from self._notify_all(
                "survey", number=number, context=question[0], call=question[1]
            )
        self._surveys[question].askers.append(asker)

    def report(self, member: Member, number: int, report: Any) -> Replies:
        for question, survey in list(self._surveys.items()):
            if survey.number == number and member in survey.silent:
                survey.silent.remove(member)
                survey.reports[member.rank or 0] = report
                if not survey.silent:
                    yield from self._conclude(question)

    def tick(self, seconds: float) -> Replies:
        yield from self._announce_leavers()
        for question, survey in list(self._surveys.items()):
            survey.age += seconds
            if survey.age >= _SURVEY_SECONDS:
                yield from self._conclude(question)

    def _conclude(self, question: Question) -> Replies:
        survey = self._surveys.pop(question)
        for member in self.present:  # only the server knows of a wait for a key
            report, key = survey.reports[member.rank or 0], self.store.awaited_key(member.id)
            if report and key is not None:
                survey.reports[member.rank or 0] = report | {"key": key[:200]}
        for asker in survey.askers:
            yield from self._tell_asker(asker, survey.reports)

    def _tell_asker(self, asker: Survey | StatusQuery, reports: list[Any]) -> Replies:
        if isinstance(asker, Survey):
            yield asker.answer(reports)
            return
        asker.summaries[self] = {
            "name": self.name,
            "generation": self.generation,
            "world_size": self.size,
            "waiting": len(self.late),
            "missing": self._missing() if self.generation < 0 else [],
            "ranks": [_summary(*each) for each in zip(self.members, reports, strict=True)],
        }
        if all(asker.summaries.values()):
            yield asker.request.answer(list(asker.summaries.values()))


def _rank_of(member: Member) -> int | None:
    """The rank that it has, or that it asks for."""
    return member.pending.rank if isinstance(member.pending, Join) else member.rank


def _summary(member: Member, report: Any) -> Message:
    return {
        "rank": _rank_of(member),
        "hostname": member.info.get("hostname"),
        "pid": member.info.get("pid"),
        "fate": member.state.name.lower() if member.gone else None,
        "silence": member.silence,
        "report": report,
    }
