"""The rendezvous server without its I/O: messages and ticks of the clock in, messages out."""

from functools import partial
from typing import Any

from ringcomm.errors import FAULTS, ProtocolError
from ringcomm.rendezvous.job import Job
from ringcomm.rendezvous.member import Connection, Member, Request
from ringcomm.support import limits
from ringcomm.transport.channel import Message


class Hub:
    def __init__(self, wildcard: str | None = None) -> None:
        """`wildcard` is the address listened on, if that is every address of the host."""
        self._wildcard = wildcard
        self._members: dict[Member, None] = {}  # ordered, so that simulations replay
        self.jobs: dict[str, list[Job]] = {}
        """By name, oldest first: a name is free again as soon as its ranks begin to leave."""
        self._early_newcomers: list[Member] = []

    def connect(self, connection: Connection) -> Member:
        member = Member(connection)
        self._members[member] = None
        return member

    def receive(self, member: Member, message: Message) -> None:
        """Raises `ProtocolError` for a message that no client sends."""
        if member.fate:
            return
        member.silence = 0.0
        if type(id := message.get("id", 0)) is not int:
            raise ProtocolError("a request's number is not an integer")
        request = Request(member, id)
        match message:
            case {"do": "beat"}:
                member.tell("beat")
            case {"do": "hello", "patience": int() | float() as patience} if patience > 0:
                member.patience = patience
                request.answer({"wildcard": self._wildcard})
            case {"do": "join", "name": str(name), "card": dict(card)} if member.name is None:
                member.name, member.card, member.seat = name, card, request
                self._join(member, name, message)
            case {"do": "give up"}:
                what = member.job.holdup(member) if member.job and member.seat else "the job"
                member.unseat(f"Timed out waiting for {what}")
                if member.job and (member in member.job.newcomers or member.job.generation < 0):
                    self._remove(member, None)
            case {"do": "leave"} if isinstance(ranks := message.get("wrote_to", []), list):
                member.wrote_to = {rank for rank in ranks if type(rank) is int}
                request.answer()
                self._remove(member, None)
            case {"do": "forsake"}:
                if member.job:
                    member.job.blame_host(member.patience)
                self._remove(member, "was lost: it gave up on a silent rendezvous server")
            case {"do": "status"}:
                self._status(request)
            case _ if member.job and member.job.generation >= 0 and member.rank is not None:
                self._receive_in_job(member.job, request, message)
            case _:
                raise ProtocolError("a request cannot be read, or comes before joining")

    def _receive_in_job(self, job: Job, request: Request, message: Message) -> None:
        member = request.member
        match message:
            case {"do": "store", "key": str(key)}:
                job.table.handle(request, key, message)
            case {"do": "forget", "request": int(id)}:
                job.table.forget(Request(member, id))
            case {"generation": int(generation)} if generation != job.generation:
                request.refuse(f"generation {generation} has ended")
            case {"do": "regroup", "card": dict(card), "min_size": int(min_size)}:
                member.card, member.min_size, member.seat = card, min_size, request
                job.regroup(member)
            case {
                "do": "fail",
                "context": int() | None as context,
                "fault": [str(kind), [*ranks], str()] as fault,
            } if (
                kind in FAULTS
                and _are_ranks(ranks, job)
                and (len(ranks) == 1 or context is not None)
            ):
                job.fail(context, list(fault))
            case {"do": "vote", "context": int(context), "call": int(call), "ranks": [*ranks]} if (
                _are_ranks(ranks, job)
            ):
                job.vote(request, context, call, ranks)
            case {"do": "survey", "context": int(context), "call": int(call)}:
                job.survey((context, call), request.answer)
            case {"do": "report", "number": int(number), "report": dict(report)}:
                job.report(member, number, report)
            case _:
                raise ProtocolError("a request cannot be read")

    def _join(self, member: Member, name: str, message: Message) -> None:
        jobs = self.jobs.get(name, [])
        match message:
            case {"late": True} if jobs:
                jobs[-1].admit_newcomer(member)
            case {"late": True}:
                self._early_newcomers.append(member)
            case {"size": int(size), "rank": int() | None as rank} if (
                0 <= (rank or 0) < size <= limits.WORLD_SIZE
            ):
                if objection := _objection(jobs, rank, size):
                    member.unseat(f"cannot join job {name!r}: {objection}")
                else:
                    member.rank = rank
                    self._gathering(name, size).gather(member)
            case _:
                raise ProtocolError("a request to join cannot be read")

    def _gathering(self, name: str, size: int) -> Job:
        jobs = self.jobs.setdefault(name, [])
        if not jobs or jobs[-1].generation >= 0:
            jobs.append(Job(name, size))
            for member in [each for each in self._early_newcomers if each.name == name]:
                self._early_newcomers.remove(member)
                if member.seat:
                    jobs[-1].admit_newcomer(member)
        return jobs[-1]

    def disconnect(self, member: Member) -> None:
        self._remove(member, "was lost: it has died, or dropped its connection to the rendezvous")

    def _remove(self, member: Member, loss: str | None) -> None:
        if member.fate:
            return
        member.fate, member.seat = "lost" if loss else "left", None
        member.connection.close()
        del self._members[member]
        if member in self._early_newcomers:
            self._early_newcomers.remove(member)
        if job := member.job:
            job.depart(member, loss)
            if not job.present():
                self._end(job)

    def _end(self, job: Job) -> None:
        self.jobs[job.name].remove(job)
        if not self.jobs[job.name]:
            del self.jobs[job.name]
        for member in job.newcomers:
            member.job = None
            member.unseat(f"job {job.name!r} ended without a regroup")

    def tick(self, seconds: float) -> None:
        for member in list(self._members):
            member.silence += seconds
            if member.silence > member.patience:
                text = (
                    f"was lost: it sent no heartbeat for {member.patience:g} s,"
                    " so it is frozen or its host is cut off"
                )
                member.tell("evicted", text=text)
                self._remove(member, text)
        for jobs in self.jobs.values():
            for job in jobs:
                job.tick(seconds)

    def shut_down(self) -> None:
        """Tell those who wait what they were waiting for. Another server may take over."""
        for member in self._members:
            if member.job and member.seat:
                waited = member.job.holdup(member)
                member.unseat(f"the server closed while waiting for {waited}", retry=True)
            member.connection.close()

    def _status(self, request: Request) -> None:
        jobs = [job for each in self.jobs.values() for job in each]
        summaries: dict[Job, Message] = {}

        def summarise(job: Job, reports: list[Any]) -> None:
            summaries[job] = _summary(job, reports)
            if len(summaries) == len(jobs):
                request.answer([summaries[job] for job in jobs])

        for job in jobs:
            if job.generation < 0:
                summarise(job, [None] * len(job.members))
            else:
                job.survey((None, 0), partial(summarise, job))
        if not jobs:
            request.answer([])


def _are_ranks(ranks: list[Any], job: Job) -> bool:
    return all(type(rank) is int and 0 <= rank < job.size for rank in ranks)


def _objection(jobs: list[Job], rank: int | None, size: int) -> str | None:
    for job in jobs:
        if rank is not None and (holder := job.holder(rank)):
            owner = f"pid {holder.card.get('pid')} on {holder.card.get('hostname')}"
            return f"duplicate rank {rank}, already taken by {owner}; give each job its own name="
    if jobs and jobs[-1].generation < 0 and jobs[-1].size != size:
        return (
            f"this rank's world size is {size}, but that of the ranks before it is {jobs[-1].size}"
        )
    if jobs and jobs[-1].generation >= 0 and len(jobs[-1].present()) == jobs[-1].size:
        return (
            f"it is running with its full world size of {jobs[-1].size}; late=True joins it later"
        )
    return None


def _summary(job: Job, reports: list[Any]) -> Message:
    ranks = [
        {
            "rank": member.rank,
            "hostname": member.card.get("hostname"),
            "pid": member.card.get("pid"),
            "fate": member.fate,
            "silence": member.silence,
            "report": report,
        }
        for member, report in zip(job.members, reports, strict=True)
    ]
    return {
        "name": job.name,
        "generation": job.generation,
        "world_size": job.size,
        "waiting": len(job.newcomers),
        "missing": job.missing() if job.generation < 0 else [],
        "ranks": ranks,
    }
