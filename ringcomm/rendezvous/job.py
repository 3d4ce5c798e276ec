"""One job: who is in it, what has failed, and the decisions that its ranks must share.

The server is the only judge of membership. That is why survivors always agree on it, and why at
most one side of a partition goes on.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ringcomm.errors import name_ranks
from ringcomm.rendezvous.key_value import Table
from ringcomm.rendezvous.member import Member, Request

_SURVEY_SECONDS = 0.4
Question = tuple[int | None, int]
"""The context and call that a survey asks about."""


@dataclass
class _Survey:
    number: int
    silent: set[Member]
    reports: list[Any]
    askers: list[Callable[[list[Any]], None]] = field(default_factory=list)
    age: float = 0.0


@dataclass
class _Ballot:
    ranks: list[int]
    votes: list[Request] = field(default_factory=list)


class Job:
    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.generation = -1
        """-1 while the first ranks gather."""
        self.members: list[Member] = []
        """By rank, the departed included. Before generation 0: whoever is there, by arrival."""
        self.newcomers: list[Member] = []
        self.table = Table()
        self._claimed: dict[int, Member] = {}
        self._failed: set[int] = set()
        self._lost: set[int] = set()
        self._ballots: dict[tuple[int, int], _Ballot] = {}
        self._surveys: dict[Question, _Survey] = {}
        self._surveyed = 0
        self._leavers: list[int] = []
        """Told at the next tick: by then most of a job that is ending has gone too."""

    def present(self) -> list[Member]:
        return [member for member in self.members if not member.fate]

    def tell_all(self, notice: str, **fields: Any) -> None:
        for member in self.members:
            member.tell(notice, generation=self.generation, **fields)

    # Membership

    def holder(self, rank: int) -> Member | None:
        """The member that joined as `rank`, if it is still here."""
        member = self._claimed.get(rank)
        return member if member and not member.fate else None

    def missing(self) -> list[int]:
        """The ranks that keep the first generation from beginning."""
        empty = [rank for rank in range(self.size) if not self.holder(rank)]
        return empty[sum(each.rank is None for each in self.members) :]

    def gather(self, member: Member) -> None:
        member.job = self
        self.members.append(member)
        if member.rank is not None:
            self._claimed[member.rank] = member
        if len(self.members) == self.size:
            anonymous = (each for each in self.members if each.rank is None)
            seated = [self.holder(rank) or next(anonymous) for rank in range(self.size)]
            self._claimed = dict(enumerate(seated))
            self._begin(seated, [None] * self.size)

    def regroup(self, member: Member) -> None:
        if not any(other.seat for other in self.members if other is not member):
            self.tell_all("regrouping")
        self.try_regroup()

    def try_regroup(self) -> None:
        survivors = self.present() if self.generation >= 0 else []
        if survivors and all(member.seat for member in survivors):
            members = survivors + self.newcomers
            if len(members) >= max(member.min_size for member in survivors):
                previous = [each.rank for each in survivors] + [None] * len(self.newcomers)
                self.newcomers = []
                self._begin(members, previous)

    def _begin(self, members: list[Member], previous: list[int | None]) -> None:
        self._refuse_ballots(lambda _: True, None)
        for question in list(self._surveys):
            self._conclude(question)
        self.generation += 1
        self.members, self.size = members, len(members)
        self._failed, self._lost, self._leavers = set(), set(), []
        roster = {
            "generation": self.generation,
            "cards": [member.card for member in members],
            "previous": previous,
            "waiting": len(self.newcomers),
            "seal": os.urandom(16),
        }
        for rank, member in enumerate(members):
            assert member.seat
            member.seat.answer({"rank": rank, **roster})
            member.job, member.rank, member.seat = self, rank, None

    def admit_newcomer(self, member: Member) -> None:
        member.job = self
        self.newcomers.append(member)
        self._count_newcomers()
        self.try_regroup()

    def _count_newcomers(self) -> None:
        if self.generation >= 0:
            self.tell_all("waiting", count=len(self.newcomers))

    def holdup(self, member: Member) -> str:
        """What `member`'s seat is waiting for."""
        if member in self.newcomers:
            return f"job {self.name!r} to regroup"
        if self.generation >= 0:
            if late := [each.rank or 0 for each in self.present() if not each.seat]:
                return f"{name_ranks(late)} to call regroup"
            wanted = max(each.min_size for each in self.present())
            return f"min_size={wanted} ranks: there are {len(self.present() + self.newcomers)}"
        text = f"job {self.name!r}, which {len(self.members)} of {self.size} ranks have joined"
        empty = [rank for rank in range(self.size) if not self.holder(rank)]
        if never := [rank for rank in empty if rank not in self._claimed]:
            by_arrival = sum(each.rank is None for each in self.members)
            return f"{text}; missing: {name_ranks(never[by_arrival:] or empty)}"
        return f"{text}; {name_ranks(empty)} joined and then left"

    def depart(self, member: Member, loss: str | None) -> None:
        """`member` is gone: cleanly, or else as the text `loss` tells."""
        if member in self.newcomers:
            self.newcomers.remove(member)
            self._count_newcomers()
        elif self.generation < 0:
            self.members.remove(member)
        else:
            assert member.rank is not None
            if loss:
                self.fail(None, ["lost", [member.rank], loss])
            else:
                self._leavers.append(member.rank)
                self._refuse_ballots(lambda ballot: member.rank in ballot.ranks, member.rank)
            for survey in list(self._surveys.values()):
                self.report(member, survey.number, None)
            self.try_regroup()

    # Failure and agreement

    def fail(self, context: int | None, fault: list[Any]) -> None:
        """Pass on the first news of a context's failure or, with none, of a rank's loss."""
        known, subject = (self._lost, fault[1][0]) if context is None else (self._failed, context)
        if subject in known:
            return
        known.add(subject)
        self.tell_all("failed", context=context, fault=fault)
        if context is None:
            self.table.abandon(subject, fault[2])
            self._refuse_ballots(lambda ballot: subject in ballot.ranks, subject)
        for key in [key for key in self._ballots if key[0] == context]:
            self._decide(key, False, None)

    def blame_host(self, seconds: float) -> None:
        """A member has had no answer from this server. If a rank hosts it, that rank was stuck."""
        for rank, member in enumerate(self.members):
            if self.generation >= 0 and member.card.get("hosts_server"):
                text = f"was lost: its rendezvous server did not answer for {seconds:g} s"
                self.fail(None, ["lost", [rank], text])

    def vote(self, request: Request, context: int, call: int, ranks: list[int]) -> None:
        """Agreed once all of `ranks` have voted; refused for all if a failure comes first."""
        ballot = self._ballots.setdefault((context, call), _Ballot(ranks))
        ballot.votes.append(request)
        gone = next((r for r in ranks if r in self._lost or self.members[r].fate), None)
        if gone is not None or context in self._failed:
            self._decide((context, call), False, gone)
        elif len(ballot.votes) == len(ranks):
            self._decide((context, call), True, None)

    def _refuse_ballots(self, doomed: Callable[[_Ballot], bool], gone: int | None) -> None:
        for key in [key for key, ballot in self._ballots.items() if doomed(ballot)]:
            self._decide(key, False, gone)

    def _decide(self, key: tuple[int, int], agreed: bool, gone: int | None) -> None:
        for vote in self._ballots.pop(key).votes:
            vote.answer({"agreed": agreed, "gone": gone})

    # Surveys

    def survey(self, question: Question, asker: Callable[[list[Any]], None]) -> None:
        """Ask every rank what it is doing. Those who ask the same at once share the answers."""
        if question not in self._surveys:
            self._surveyed += 1
            silent = set(self.present())
            self._surveys[question] = _Survey(self._surveyed, silent, [None] * self.size)
            self.tell_all("survey", number=self._surveyed, context=question[0], call=question[1])
        self._surveys[question].askers.append(asker)

    def report(self, member: Member, number: int, report: Any) -> None:
        for question, survey in list(self._surveys.items()):
            if survey.number == number and member in survey.silent:
                survey.silent.remove(member)
                survey.reports[member.rank or 0] = report
                if not survey.silent:
                    self._conclude(question)

    def tick(self, seconds: float) -> None:
        while self._leavers:
            leaver = self.members[self._leavers.pop(0)]
            for member in self.members:
                wrote = member.rank in leaver.wrote_to
                member.tell("left", generation=self.generation, rank=leaver.rank, wrote=wrote)
        for question, survey in list(self._surveys.items()):
            survey.age += seconds
            if survey.age >= _SURVEY_SECONDS:
                self._conclude(question)

    def _conclude(self, question: Question) -> None:
        survey = self._surveys.pop(question)
        for asker in survey.askers:
            asker(survey.reports)
