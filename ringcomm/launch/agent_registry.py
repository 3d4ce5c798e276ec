"""The agent registry: the state that a job's agents share, kept in node 0's rendezvous server.

Each agent regularly sends the `NodeStatus` of its own ranks, and gets the `JobStatus` in reply.
So all nodes stop for the same cause, and end with the same code.
"""

from typing import Any, NamedTuple

from ringcomm.errors import ProtocolError
from ringcomm.launch.trace import LogCollector, TraceUpload
from ringcomm.rendezvous.commands import ClientCommand, Join, Replies, Reply
from ringcomm.rendezvous.member import Member
from ringcomm.rendezvous.state import ServerState


class Failure(NamedTuple):
    text: str
    code: int
    secondary: bool = False
    """It only reports the failure of another rank. Only the registry knows, and sets it."""
    worker_id: str = ""
    """Of the process that failed, if one did."""


class NodeStatus(NamedTuple):
    alive: int
    """Ranks that are running or have succeeded."""
    busy: bool
    cause: Failure | None
    """The node's latest failure."""


class JobStatus(NamedTuple):
    alive: int
    busy: bool
    cause: Failure | None
    started: bool
    """Whether the ranks have ever formed a group."""
    running: bool
    """Whether any of them is still in a group."""
    admitted: list[str]
    """The worker ids of the asking node's processes that have been admitted to a group."""
    frozen: list[str]
    """Of those, the ones that were evicted for missing their heartbeats."""

    @classmethod
    def decode(cls, fields: list[Any]) -> "JobStatus":
        status = cls(*fields)
        return status._replace(cause=status.cause and Failure(*status.cause))


def worker_id(node: int, serial: int) -> str:
    return f"{node}/{serial}"


class AgentReport(ClientCommand):
    node: int
    shape: list[int]
    report: list[Any]


class AgentRegistry(ServerState):
    verbs = ServerState.verbs | {"agent": AgentReport, "trace": TraceUpload}

    def __init__(
        self, wildcard: str | None, nodes: int, per_node: int, traces: LogCollector | None
    ) -> None:
        super().__init__(wildcard)
        self.traces = traces
        self._shape = [nodes, per_node]
        self._nodes = [NodeStatus(per_node, True, None)] * nodes
        self._agents: dict[int, Member] = {}
        self._workers: dict[str, Member] = {}
        self._admitted: set[str] = set()
        self._cause: Failure | None = None

    def agents_connected(self) -> int:
        return sum(not member.gone for member in self._agents.values())

    def serve(self, member: Member, command: ClientCommand) -> Replies:
        match command:
            case AgentReport():
                yield self._receive_status(member, command)
            case TraceUpload() if self.traces:
                yield self.traces.receive(command)
            case TraceUpload():
                yield command.refuse("node 0 was started without --trace")
            case _:
                yield from super().serve(member, command)
        if isinstance(command, Join) and isinstance(worker := command.info.get("worker_id"), str):
            if worker in self._workers and self._workers[worker].rank is not None:
                self._admitted.add(worker)
            self._workers[worker] = member

    def _receive_status(self, member: Member, request: AgentReport) -> Reply:
        node, shape = request.node, request.shape
        match shape, request.report:
            case [_, _], [int(alive), bool(busy), None | [str(), int(), bool(), str()] as cause]:
                status = NodeStatus(alive, busy, Failure(*cause) if cause else None)
            case _:
                raise ProtocolError("an agent's report cannot be read")
        if shape != self._shape or not 0 <= node < len(self._nodes):
            return request.refuse(
                f"node {node} was started with --nnodes {shape[0]} -n {shape[1]},"
                f" but node 0 with --nnodes {self._shape[0]} -n {self._shape[1]}"
            )
        if self._agents.setdefault(node, member) is not member:
            return request.refuse(f"another launcher has taken --node-rank {node}")
        self._update(node, status)
        return request.answer(self._job_status(node))

    def _update(self, node: int, report: NodeStatus) -> None:
        cause = report.cause
        if cause and cause != self._nodes[node].cause:
            member = self._workers.get(cause.worker_id)
            cause = cause._replace(secondary=bool(member and member.secondary))
            if self._is_better_cause(cause):
                self._cause = cause
        self._nodes[node] = report

    def _is_better_cause(self, new: Failure) -> bool:
        """Keep the first root cause, unless the ranks have since regrouped without its process."""
        old = self._cause
        if old and self._was_survived(old):
            return not (new.secondary and self._was_survived(new))
        return not old or (old.secondary and not new.secondary)

    def _was_survived(self, cause: Failure) -> bool:
        if not cause.worker_id:
            return False
        member = self._workers.get(cause.worker_id)
        if member and member.rank is not None:
            return member.outlived
        return bool(self._admitted)

    def _job_status(self, asking_node: int) -> JobStatus:
        for node, agent in self._agents.items():
            if agent.gone and self._nodes[node].busy:
                self._update(
                    node, NodeStatus(0, False, Failure(f"node {node}'s launcher was lost", 1))
                )
        self._admitted |= {
            worker for worker, member in self._workers.items() if member.rank is not None
        }
        own = {t: m for t, m in self._workers.items() if t.startswith(f"{asking_node}/")}
        return JobStatus(
            alive=sum(report.alive for report in self._nodes),
            busy=any(report.busy for report in self._nodes),
            cause=self._cause,
            started=bool(self._admitted),
            running=any(job.generation >= 0 for jobs in self.jobs.values() for job in jobs),
            admitted=[worker for worker in own if worker in self._admitted],
            frozen=[
                worker for worker, m in own.items() if m.gone and m.silence > m.heartbeat_timeout
            ],
        )
