"""The state that the agents of `ringcomm run` share, one on each node of a launch.

Each agent regularly sends the `NodeStatus` of its own ranks, and gets the `JobStatus` in reply.
So all nodes stop for the same cause, and end with the same code.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from ringcomm.errors import ProtocolError
from ringcomm.rendezvous.commands import AgentReport, Join, Reply
from ringcomm.rendezvous.member import Member

_OVERDUE = 1.0
"""An agent that has not reported for so many seconds may be about to be lost."""


class Failure(NamedTuple):
    text: str
    code: int
    secondary: bool = False
    """It only reports the failure of another rank. Only the server knows, and sets it."""
    worker_id: str = ""
    """Of the process that failed, if one did."""


class NodeStatus(NamedTuple):
    alive: int
    """Ranks that are running or have succeeded."""
    busy: bool
    cause: Failure | None
    """The node's latest failure."""

    @classmethod
    def decode(cls, fields: list[Any]) -> "NodeStatus":
        match fields:
            case [int(alive), bool(busy), None | [str(), int(), bool(), str()] as cause]:
                return cls(alive, busy, Failure(*cause) if cause else None)
        raise ProtocolError("an agent's report cannot be read")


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


def worker_id(agent: int, serial: int) -> str:
    """`agent` is the id of the agent's session, so a node that returns gives out new ones."""
    return f"{agent}/{serial}"


class Launch:
    def __init__(self, shape: list[int]) -> None:
        """`shape` is the number of nodes, and of ranks on each."""
        self._shape = shape
        self._nodes: dict[int, NodeStatus] = {}
        self.agents: dict[int, Member] = {}
        """By node."""
        self._workers: dict[str, Member] = {}
        self._admitted: set[str] = set()
        self._started = False
        self._jobs: set[str] = set()
        """The names that its workers have asked to join."""
        self._cause: Failure | None = None
        self.has_changed = True

    def add_worker(self, worker: str, member: Member, job: str) -> None:
        self._note_admissions()
        self._workers[worker] = member
        self._jobs.add(job)
        self.has_changed = True

    def _note_admissions(self) -> None:
        self._admitted |= {w for w, member in self._workers.items() if member.rank is not None}
        self._started |= bool(self._admitted)

    def receive(
        self, member: Member, request: AgentReport, is_running: Callable[[str], object]
    ) -> Reply:
        node, shape, status = request.node, request.shape, NodeStatus.decode(request.report)
        if shape != self._shape:
            first = next(iter(self.agents), 0)
            return request.refuse(
                f"node {node} was started with --nnodes {shape[0]} -n {shape[1]},"
                f" but node {first} with --nnodes {self._shape[0]} -n {self._shape[1]}"
            )
        self._note_admissions()
        for each, agent in self.agents.items():
            if agent.gone and self._nodes[each].busy:
                lost = Failure(f"node {each}'s launcher was lost", 1)
                self._update(each, NodeStatus(0, False, lost))
        running = any(map(is_running, self._jobs))
        if (holder := self.agents.setdefault(node, member)) is not member:
            if not holder.gone:
                text = f"another launcher has taken --node-rank {node}"
                return request.refuse(text, retry=holder.silence > _OVERDUE)
            if self._started and not running:
                text = f"node {node} has run already, and the job is still ending on other nodes"
                return request.refuse(text, retry=True)
            self._take_over(node, member)
        self._update(node, status)
        return request.answer(self._status(member, running))

    def _take_over(self, node: int, member: Member) -> None:
        """The node has returned, so the job has outlived whatever became of it."""
        prefix = f"{self.agents[node].id}/"
        self._workers = {w: m for w, m in self._workers.items() if not w.startswith(prefix)}
        self._admitted &= self._workers.keys()
        if self._cause and self._cause.worker_id not in self._workers:
            self._cause = None
        self.agents[node], self.has_changed = member, True

    def _update(self, node: int, report: NodeStatus) -> None:
        before, cause = self._nodes.get(node), report.cause
        if cause and cause != (before and before.cause):
            member = self._workers.get(cause.worker_id)
            cause = cause._replace(secondary=bool(member and member.secondary))
            if self._is_better_cause(cause):
                self._cause = cause
        self._nodes[node] = report
        self.has_changed |= report != before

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
        return self._started

    def _status(self, agent: Member, running: bool) -> JobStatus:
        own = {w: m for w, m in self._workers.items() if w.startswith(f"{agent.id}/")}
        nodes, per_node = self._shape
        to_come = nodes - len(self._nodes)
        return JobStatus(
            alive=to_come * per_node + sum(report.alive for report in self._nodes.values()),
            busy=to_come > 0 or any(report.busy for report in self._nodes.values()),
            cause=self._cause,
            started=self._started,
            running=running,
            admitted=[worker for worker in own if worker in self._admitted],
            frozen=[w for w, m in own.items() if m.gone and m.silence > m.heartbeat_timeout],
        )

    def save(self) -> dict[str, Any]:
        self._note_admissions()
        return {
            "shape": self._shape,
            "nodes": [[node, self._nodes[node], each.save()] for node, each in self.agents.items()],
            "workers": {worker: member.save() for worker, member in self._workers.items()},
            "admitted": sorted(self._admitted),
            "started": self._started,
            "jobs": sorted(self._jobs),
            "cause": self._cause,
        }

    @classmethod
    def restore(cls, saved: dict[str, Any], member: Callable[[dict[str, Any]], Member]) -> Self:
        launch = cls(saved["shape"])
        for node, status, agent in saved["nodes"]:
            launch._nodes[node], launch.agents[node] = NodeStatus.decode(status), member(agent)
        launch._workers = {worker: member(each) for worker, each in saved["workers"].items()}
        launch._admitted, launch._started = set(saved["admitted"]), saved["started"]
        launch._jobs, launch._cause = (
            set(saved["jobs"]),
            saved["cause"] and Failure(*saved["cause"]),
        )
        return launch


class AgentRegistry:
    """The launches on one server, by name. Each lasts for as long as any of its agents."""

    def __init__(self, is_running: Callable[[str], object]) -> None:
        self.launches: dict[str, Launch] = {}
        self._is_running = is_running

    def connected(self) -> int:
        return sum(not m.gone for each in self.launches.values() for m in each.agents.values())

    def receive(self, member: Member, request: AgentReport) -> Reply:
        NodeStatus.decode(request.report)
        if len(request.shape) != 2 or not 0 <= request.node < request.shape[0]:
            raise ProtocolError("an agent's report cannot be read")
        if request.name not in self.launches:
            self.launches[request.name] = Launch(request.shape)
        if request.contact and member.rank is None:
            member.info = request.contact
        return self.launches[request.name].receive(member, request, self._is_running)

    def joined(self, member: Member, join: Join) -> None:
        if isinstance(worker := join.info.get("worker_id"), str):
            agent = worker.partition("/")[0]
            for launch in self.launches.values():
                if any(str(each.id) == agent for each in launch.agents.values()):
                    launch.add_worker(worker, member, join.name)

    def note_removal(self) -> None:
        for name, launch in list(self.launches.items()):
            launch.has_changed = True
            if all(agent.gone for agent in launch.agents.values()):
                del self.launches[name]
