"""The rendezvous server's state: plain data with no I/O, changed only by `apply`."""

import hashlib
from typing import Any

from ringcomm.errors import FAULTS, ProtocolError, name_ranks
from ringcomm.rendezvous import commands
from ringcomm.rendezvous.agents import AgentRegistry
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

_DIED = "was lost: it has died, or dropped its connection to the rendezvous"


class ServerState:
    verbs = commands.VERBS
    """The messages that it understands. A subclass may add to them."""

    def __init__(self, wildcard: str | None = None) -> None:
        """`wildcard` is the address listened on, if that is every address of the host."""
        self.wildcard = wildcard
        self.members: dict[int, Member] = {}
        self.jobs: dict[str, list[Job]] = {}
        """By name: the job that is running, and then the one whose ranks gather to follow it."""
        self.agents = AgentRegistry(self.running)
        self.touched: list[Job] = []
        """The jobs whose membership or failures the last command may have changed."""
        self._job_of: dict[Member, Job] = {}
        self._changed: dict[Job, None] = {}
        """The jobs whose membership the command under way has touched."""

    def apply(self, command: Command) -> list[Reply]:
        """Raises `ProtocolError`, and changes nothing, for a command that no client would send."""
        self.touched = []
        replies = list(self._execute(command))
        while self._changed:
            self.touched.append(job := self._changed.popitem()[0])
            replies += self._advance(job)
        return replies

    def running(self, name: str) -> Job | None:
        """One name is one job: the next of a name begins only when this one has ended."""
        return next((job for job in self.jobs.get(name, ()) if job.generation >= 0), None)

    def _gathering(self, name: str) -> Job | None:
        return next((job for job in self.jobs.get(name, ()) if job.generation < 0), None)

    def job_of(self, id: int) -> Job | None:
        return self._job_of.get(self.members[id]) if id in self.members else None

    def adopt(self, job: Job) -> None:
        """Take up a job from a stored state."""
        self.jobs[job.name] = [job]
        self._job_of |= dict.fromkeys(job.present, job)

    def _execute(self, command: Command) -> Replies:
        match command:
            case ClientCommand(member=id) if member := self.members.get(id):
                yield from self.serve(member, command)
                member.silence = 0.0
            case commands.Connect(id, seed, heartbeat_timeout):
                self.members[id] = Member(id, seed, heartbeat_timeout=heartbeat_timeout)
            case commands.Disconnect(id, loss) if member := self.members.get(id):
                yield from self._evict(member, loss or _DIED)
            case commands.Unreachable(id) if job := self.job_of(id):
                if job.is_probed(self.members[id]):  # so a peer's link to it has ended too
                    yield from self._evict(self.members[id], _DIED)
            case commands.Hidden(id) if member := self.members.get(id):
                member.hidden = True
                self.touched += filter(None, [self.job_of(id)])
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
            case commands.Quit():
                yield from self._remove(member, _DIED)
            case commands.AgentReport():
                yield self.agents.receive(member, command)
                yield from self._refuse_if_unfillable(command)
            case Join(late=bool() | "auto") if member.state is CONNECTED:
                yield from self._join(member, command)
                self.agents.joined(member, command)
            case commands.Expire():
                awaited = self._awaited_by(job, member) if job and member.pending else "the job"
                yield from self._refuse(member, f"Timed out waiting for {awaited}")
            case commands.Leave():
                member.wrote_to = command.wrote_to
                member.secondary = command.secondary or member.secondary & command.knew_of_failure
                yield command.answer()
                yield from self._remove(member, None)
            case commands.Abandon():
                yield from job.blame_host(member.heartbeat_timeout) if job else ()
                yield from self._remove(
                    member, "was lost: it gave up on a silent rendezvous server"
                )
            case commands.GetStatus():
                jobs = [each for named in self.jobs.values() for each in named]
                jobs = [each for each in jobs if command.name in (None, each.name)]
                rank = -1 if command.stacks_of is None else command.stacks_of
                query = StatusQuery(command, dict.fromkeys(jobs))
                for each in jobs:
                    yield from each.survey((None, rank), query)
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
                self.touched.append(job)
                yield from job.fail(context, command.fault)
            case commands.Vote() if _are_ranks(command.ranks or [], job):
                yield from job.vote(command)
            case commands.Survey():
                yield from job.survey((command.context, command.call), command)
            case _:
                raise ProtocolError("a request cannot be read")

    def _join(self, member: Member, join: Join) -> Replies:
        may_found = join.late is not True
        if may_found and not (join.size and 0 <= (join.rank or 0) < join.size <= limits.WORLD_SIZE):
            raise ProtocolError("a request to join cannot be read")
        running, job = self.running(join.name), self._gathering(join.name)
        if not may_found or (join.late and running):
            member.change(LATE, join)
            if job := running or job:
                yield from self._add(job, member)
        elif objection := _objection(running, job, join):
            yield join.refuse(f"cannot join job {join.name!r}: {objection}")
        else:
            member.change(JOINING, join)
            if not job:
                job = Job(join.name, join.size or 0, member.seed)
                member.seed = hashlib.blake2s(member.seed).digest()  # it may found another
                self.jobs.setdefault(join.name, []).append(job)
                for waiting in self.members.values():  # a late joiner may come before its job
                    match waiting.pending:
                        case Join(late=True, name=join.name) if waiting not in self._job_of:
                            yield from self._add(job, waiting)
            yield from self._add(job, member)
            if not running:
                yield from job.try_start()

    def _refuse_if_unfillable(self, report: commands.AgentReport) -> Replies:
        """A launch's own job cannot begin once one of its ranks has exited."""
        job, (nodes, per_node) = self._gathering(report.name or "default"), report.shape
        if not job or job.size != nodes * per_node:
            return
        if absent := [rank for rank in report.finished or () if not job.holder(rank)]:
            reason = f"cannot join job {job.name!r}: {name_ranks(absent)} exited without joining it"
            for member in list(filter(None, map(job.holder, range(job.size)))):
                yield from self._refuse(member, reason)

    def _awaited_by(self, job: Job, member: Member) -> str:
        if member.state is JOINING and (running := self.running(job.name)):
            return (
                f"the running job {job.name!r} to end, with {len(running.present)} ranks still in"
                ' it; to join that job instead, pass late="auto"'
            )
        return job.awaited_by(member)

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

    def _evict(self, member: Member, loss: str) -> Replies:
        yield member.notify("evicted", text=loss)
        yield from self._remove(member, loss)

    def _remove(self, member: Member, loss: str | None) -> Replies:
        member.change(LOST if loss else LEFT)
        del self.members[member.id]
        self.agents.note_removal()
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
            yield from self._end(job)

    def _end(self, job: Job) -> Replies:
        """The next job of its name may begin. Late joiners turn to that, or may found one."""
        self.jobs[job.name].remove(job)
        if not self.jobs[job.name]:
            del self.jobs[job.name]
        if (following := self._gathering(job.name)) and not self.running(job.name):
            yield from following.try_start()
        for late in job.late:
            del self._job_of[late]
            join = late.pending
            assert isinstance(join, Join)
            if join.late == "auto" or following:
                late.change(CONNECTED)
                yield from self._join(late, join)
            else:
                yield from self._refuse(late, f"job {job.name!r} ended without a regroup")

    def _tick(self, seconds: float) -> Replies:
        for member in list(self.members.values()):
            member.silence += seconds
            if member.silence > member.heartbeat_timeout:
                text = (
                    f"was lost: it sent no heartbeat for {member.heartbeat_timeout:g} s,"
                    " so it is frozen or its host is cut off"
                )
                yield from self._evict(member, text)
        for jobs in self.jobs.values():
            for job in jobs:
                yield from job.tick(seconds)

    def _shut_down(self) -> Replies:
        """Tell those who wait what they were waiting for. Another server may take over."""
        for running in filter(None, map(self.running, self.jobs)):
            yield from running.tick(0.0)  # who has left, or else this server's host counts as lost
        for member in self.members.values():
            if member.pending and (job := self._job_of.get(member)):
                reason = f"the server closed while waiting for {self._awaited_by(job, member)}"
                yield member.pending.refuse(reason, retry=True)


def _are_ranks(ranks: list[Any], job: Job) -> bool:
    return all(type(rank) is int and 0 <= rank < job.size for rank in ranks)


def _objection(running: Job | None, gathering: Job | None, join: Join) -> str | None:
    for job in filter(None, (running, gathering)):
        if join.rank is not None and (holder := job.holder(join.rank)):
            owner = f"pid {holder.info.get('pid')} on {holder.info.get('hostname')}"
            return (
                f"duplicate rank {join.rank}, already taken by {owner}; give each job its own name="
            )
    if gathering and gathering.size != join.size:
        return (
            f"this rank's world size is {join.size}, but that of the ranks before it is"
            f" {gathering.size}"
        )
    if gathering and len(gathering.members) == gathering.size:
        return "it is running, and all ranks of the next job of that name are waiting already"
    if running and not gathering and len(running.present) == running.size:
        return f"it is running with its full world size of {running.size}; late=True joins it later"
    return None
