"""What the launchers of one job know together, kept by the rendezvous server that node 0 hosts.

Each launcher keeps sending a `Report` of its own ranks, and gets back a `View` of the whole job.
So all nodes stop for the same cause, and end with the same code.
"""

from typing import Any, NamedTuple

from ringcomm.errors import ProtocolError
from ringcomm.launch.trace import Inbox
from ringcomm.rendezvous.member import Member, Request
from ringcomm.rendezvous.state import Hub
from ringcomm.transport.channel import Message


class Cause(NamedTuple):
    text: str
    code: int
    follows: bool = False
    """It only reports the failure of another rank."""
    badge: str = ""
    """Of the process that failed, if one did."""


class Report(NamedTuple):
    alive: int
    """Ranks that are running or have succeeded."""
    busy: bool
    cause: Cause | None
    """The node's latest failure."""


class View(NamedTuple):
    alive: int
    busy: bool
    cause: Cause | None
    began: bool
    """Whether the ranks have ever met."""
    running: bool
    """Whether any of them is still in a group."""
    seated: list[str]
    """The badges of the asking node's processes that have had a place in a group."""
    frozen: list[str]
    """Of those, the ones that were evicted for their silence."""

    @classmethod
    def decode(cls, fields: list[Any]) -> "View":
        view = cls(*fields)
        return view._replace(cause=view.cause and Cause(*view.cause))


def badge(node: int, serial: int) -> str:
    return f"{node}/{serial}"


class Register(Hub):
    def __init__(
        self, wildcard: str | None, nodes: int, per_node: int, traces: Inbox | None
    ) -> None:
        super().__init__(wildcard)
        self.traces = traces
        self._shape = [nodes, per_node]
        self._reports = [Report(per_node, True, None)] * nodes
        self._launchers: dict[int, Member] = {}
        self._holders: dict[str, Member] = {}
        self._seated: set[str] = set()
        self._cause: Cause | None = None

    def launchers_present(self) -> int:
        return sum(not member.fate for member in self._launchers.values())

    def receive(self, member: Member, message: Message) -> None:
        match message:
            case {"do": "launcher"}:
                self._hear_launcher(member, message)
            case {"do": "trace", "id": int(id)} if self.traces:
                self.traces.hear(Request(member, id), message)
            case {"do": "trace", "id": int(id)}:
                Request(member, id).refuse("node 0 was started without --trace")
            case _:
                super().receive(member, message)
        if message.get("do") == "join" and isinstance(held := member.card.get("badge"), str):
            if held in self._holders and _is_seated(self._holders[held]):
                self._seated.add(held)
            self._holders[held] = member

    def _hear_launcher(self, member: Member, message: Message) -> None:
        match message:
            case {
                "id": int(id),
                "node": int(node),
                "shape": [int(), int()] as shape,
                "report": [int(alive), bool(busy), None | [str(), int(), bool(), str()] as cause],
            }:
                request = Request(member, id)
            case _:
                raise ProtocolError("a launcher's report cannot be read")
        if shape != self._shape or not 0 <= node < len(self._reports):
            request.refuse(
                f"node {node} was started with --nnodes {shape[0]} -n {shape[1]},"
                f" but node 0 with --nnodes {self._shape[0]} -n {self._shape[1]}"
            )
        elif self._launchers.setdefault(node, member) is not member:
            request.refuse(f"another launcher has taken --node-rank {node}")
        else:
            self._file(node, Report(alive, busy, Cause(*cause) if cause else None))
            request.answer(self._view(node))

    def _file(self, node: int, report: Report) -> None:
        cause = report.cause
        if cause and cause != self._reports[node].cause and self._explains_more(cause):
            self._cause = cause
        self._reports[node] = report

    def _explains_more(self, new: Cause) -> bool:
        """The first true cause stands, until the ranks have gone on without its process."""
        old = self._cause
        if old and self._is_outlived(old):
            return not (new.follows and self._is_outlived(new))
        return not old or (old.follows and not new.follows)

    def _is_outlived(self, cause: Cause) -> bool:
        if not cause.badge:
            return False
        member = self._holders.get(cause.badge)
        if member and member.job and _is_seated(member):
            return member not in member.job.members
        return bool(self._seated)

    def _view(self, asker: int) -> View:
        for node, launcher in self._launchers.items():
            if launcher.fate and self._reports[node].busy:
                self._file(node, Report(0, False, Cause(f"node {node}'s launcher was lost", 1)))
        self._seated |= {held for held, member in self._holders.items() if _is_seated(member)}
        own = {t: m for t, m in self._holders.items() if t.startswith(f"{asker}/")}
        return View(
            alive=sum(report.alive for report in self._reports),
            busy=any(report.busy for report in self._reports),
            cause=self._cause,
            began=bool(self._seated),
            running=any(job.generation >= 0 for jobs in self.jobs.values() for job in jobs),
            seated=[held for held in own if held in self._seated],
            frozen=[held for held, m in own.items() if m.fate and m.silence > m.patience],
        )


def _is_seated(member: Member) -> bool:
    return member.job is not None and member.job.generation >= 0 and member.rank is not None
