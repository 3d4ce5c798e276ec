"""The rendezvous server's state: plain data with no I/O, changed only by `apply`."""

from typing import Any

from ringcomm.errors import FAULTS, ProtocolError
from ringcomm.rendezvous import commands
from ringcomm.rendezvous.commands import ClientCommand, Command, Join, Replies, Reply
from ringcomm.rendezvous.job import Job, StatusQuery
from ringcomm.rendezvous.member import (
    ACTIVE,
    CONNECTED,
    JOINING,
    LATE,
    LEFT,
    LOST,
    REGROUPING,
    Member,
)
from ringcomm.support import limits


class ServerState:
    verbs = commands.VERBS
    """The messages that it understands. A subclass may add to them."""

    def __init__(self, wildcard: str | None = None) -> None:
        """`wildcard` is the address listened on, if that is every address of the host."""
        self._wildcard = wildcard
        self.members: dict[int, Member] = {}
        self.jobs: dict[str, list[Job]] = {}
        """By name, oldest first. A name is free again as soon as its ranks begin to leave."""
        self._job_of: dict[Member, Job] = {}
        self._changed: dict[Job, None] = {}
        """The jobs whose membership the command under way has touched."""

    def apply(self, command: Command) -> list[Reply]:
        """Raises `ProtocolError`, and changes nothing, for a command that no client would send."""
        replies = list(self._execute(command))
        while self._changed:
            replies += self._advance(self._changed.popitem()[0])
        return replies

    def _execute(self, command: Command) -> Replies:
        match command:
            case ClientCommand(member=id) if member := self.members.get(id):
                yield from self.serve(member, command)
                member.silence = 0.0
            case commands.Connect(id, seed):
                self.members[id] = Member(id, seed)
            case commands.Disconnect(id) if member := self.members.get(id):
                loss = "was lost: it has died, or dropped its connection to the rendezvous"
                yield from self._remove(member, loss)
            case commands.Alive(id) if member := self.members.get(id):
                member.silence = 0.0
            case commands.Tick(seconds):
                yield from self._tick(seconds)
            case commands.ShutDown():
                yield from self._shut_down()

    def serve(self, member: Member, command: ClientCommand) -> Replies:
        """The part of `apply` that a subclass extends."""
        job = self._job_of.get(member)
        match command:
            case commands.Heartbeat():
                yield member.notify("heartbeat")
            case commands.Hello() if command.heartbeat_timeout > 0:
                member.heartbeat_timeout = command.heartbeat_timeout
                yield command.answer({"wildcard": self._wildcard})
            case Join() if member.state is CONNECTED:
                yield from self._join(member, command)
            case commands.Expire():
                awaited = job.awaited_by(member) if job and member.pending else "the job"
                yield from self._refuse(member, f"Timed out waiting for {awaited}")
            case commands.Leave():
                member.wrote_to = command.wrote_to
                member.secondary |= command.secondary
                yield command.answer()
                yield from self._remove(member, None)
            case commands.Abandon():
                yield from job.blame_host(member.heartbeat_timeout) if job else ()
                yield from self._remove(
                    member, "was lost: it gave up on a silent rendezvous server"
                )
            case commands.GetStatus():
                jobs = [each for named in self.jobs.values() for each in named]
                query = StatusQuery(command, dict.fromkeys(jobs))
                for each in jobs:
                    yield from each.survey((None, 0), query)
                if not jobs:
                    yield command.answer([])
            case _ if job and member.rank is not None:
                yield from self._serve_rank(job, member, command)
            case _:
                raise ProtocolError("a request cannot be read, or comes before joining")

    def _serve_rank(self, job: Job, member: Member, command: ClientCommand) -> Replies:
        match command:
            case commands.StoreAccess():
                yield from job.store.access(command)
            case commands.CancelGet():
                job.store.cancel(member.id, command.request)
            case commands.Pong():
                yield from job.answer_probes(member, 1)
            case commands.Report():
                yield from job.report(member, command.number, command.report)
            case commands.InGeneration() if command.generation != job.generation:
                yield command.refuse(f"generation {command.generation} has ended")
            case commands.Probe() if _are_ranks([command.rank], job):
                yield from job.probe(command)
            case commands.Regroup() if _are_ranks(command.exclude, job):
                member.change(REGROUPING, command)
                self._changed[job] = None
                yield from job.regroup(member)
            case commands.Fail(context=context, fault=[str(kind), [*ranks], str()]) if (
                kind in FAULTS
                and _are_ranks(ranks, job)
                and (len(ranks) == 1 or context is not None)
            ):
                yield from job.fail(context, command.fault)
            case commands.Vote() if _are_ranks(command.ranks or [], job):
                yield from job.vote(command)
            case commands.Survey():
                yield from job.survey((command.context, command.call), command)
            case _:
                raise ProtocolError("a request cannot be read")

    def _join(self, member: Member, join: Join) -> Replies:
        jobs = self.jobs.get(join.name, [])
        if join.late:
            member.change(LATE, join)
        elif not (join.size and 0 <= (join.rank or 0) < join.size <= limits.WORLD_SIZE):
            raise ProtocolError("a request to join cannot be read")
        elif objection := _objection(jobs, join.rank, join.size):
            yield join.refuse(f"cannot join job {join.name!r}: {objection}")
            return
        else:
            member.change(JOINING, join)
            if not jobs or jobs[-1].generation >= 0:
                jobs = self.jobs[join.name] = [*jobs, Job(join.name, join.size, member.seed)]
                for waiting in self.members.values():  # a late joiner may come before its job
                    match waiting.pending:
                        case Join(late=True, name=join.name) if waiting not in self._job_of:
                            yield from self._add(jobs[-1], waiting)
        if jobs:
            yield from self._add(jobs[-1], member)

    def _add(self, job: Job, member: Member) -> Replies:
        self._job_of[member], self._changed[job] = job, None
        return job.add(member)

    def _refuse(self, member: Member, reason: str) -> Replies:
        """End the member's wait for a roster, if it is waiting."""
        if member.pending:
            yield member.pending.refuse(reason)
            member.change(ACTIVE if member.state is REGROUPING else CONNECTED)
            if member.state is CONNECTED:
                yield from self._detach(member, None)
            else:
                self._job_of[member].withdraw(member)

    def _remove(self, member: Member, loss: str | None) -> Replies:
        member.change(LOST if loss else LEFT)
        del self.members[member.id]
        yield Reply(member.id, None)
        yield from self._detach(member, loss)

    def _detach(self, member: Member, loss: str | None) -> Replies:
        if job := self._job_of.pop(member, None):
            self._changed[job] = None
            yield from job.remove(member, loss)

    def _advance(self, job: Job) -> Replies:
        """Drop the excluded ranks. Then regroup if all are ready, or end a job with no ranks."""
        for member, by in job.to_exclude():
            text = f"was excluded from the job by rank {by.rank}; it may return with late=True"
            yield member.notify("excluded", rank=member.rank, text=text)
            yield from self._remove(member, text)
        yield from job.try_regroup()
        self._changed.pop(job, None)
        if not job.present:
            self.jobs[job.name].remove(job)
            if not self.jobs[job.name]:
                del self.jobs[job.name]
            for late in job.late:
                del self._job_of[late]
                yield from self._refuse(late, f"job {job.name!r} ended without a regroup")

    def _tick(self, seconds: float) -> Replies:
        for member in list(self.members.values()):
            member.silence += seconds
            if member.silence > member.heartbeat_timeout:
                text = (
                    f"was lost: it sent no heartbeat for {member.heartbeat_timeout:g} s,"
                    " so it is frozen or its host is cut off"
                )
                yield member.notify("evicted", text=text)
                yield from self._remove(member, text)
        for jobs in self.jobs.values():
            for job in jobs:
                yield from job.tick(seconds)

    def _shut_down(self) -> Replies:
        """Tell those who wait what they were waiting for. Another server may take over."""
        for member in self.members.values():
            if member.pending and (job := self._job_of.get(member)):
                reason = f"the server closed while waiting for {job.awaited_by(member)}"
                yield member.pending.refuse(reason, retry=True)
            yield Reply(member.id, None)


def _are_ranks(ranks: list[Any], job: Job) -> bool:
    return all(type(rank) is int and 0 <= rank < job.size for rank in ranks)


def _objection(jobs: list[Job], rank: int | None, size: int) -> str | None:
    for job in jobs:
        if rank is not None and (holder := job.holder(rank)):
            owner = f"pid {holder.info.get('pid')} on {holder.info.get('hostname')}"
            return f"duplicate rank {rank}, already taken by {owner}; give each job its own name="
    if jobs and jobs[-1].generation < 0 and jobs[-1].size != size:
        return (
            f"this rank's world size is {size}, but that of the ranks before it is {jobs[-1].size}"
        )
    if jobs and jobs[-1].generation >= 0 and len(jobs[-1].present) == jobs[-1].size:
        return (
            f"it is running with its full world size of {jobs[-1].size}; late=True joins it later"
        )
    return None
