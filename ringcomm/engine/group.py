"""The ranks of a communicator, and whether they can still communicate."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto

from ringcomm.algorithms.selection import Topology
from ringcomm.engine.connection import Connection
from ringcomm.engine.endpoint import Endpoint
from ringcomm.engine.faults import Fault
from ringcomm.engine.progress import locked


class GroupState(Enum):
    UNOPENED = auto()
    """A peer has mentioned its context id, but this rank has not yet made it."""
    OPEN = auto()
    HALTED = auto()
    """Calls are known to disagree. None may complete while the details are gathered."""
    LOSS_PENDING = auto()
    """A member is lost, and every new call raises. Messages between the living are kept."""
    LOSS_ACCEPTED = auto()
    """The user knows of every loss. Point-to-point calls run, and collectives raise."""
    FAILED = auto()
    CLOSED = auto()


_FINAL = {GroupState.FAILED, GroupState.CLOSED}
TRANSITIONS: dict[GroupState, set[GroupState]] = {
    GroupState.UNOPENED: {GroupState.OPEN, *_FINAL},
    GroupState.OPEN: {GroupState.HALTED, GroupState.LOSS_PENDING, *_FINAL},
    GroupState.HALTED: _FINAL,
    GroupState.LOSS_PENDING: {GroupState.LOSS_PENDING, GroupState.LOSS_ACCEPTED, *_FINAL},
    GroupState.LOSS_ACCEPTED: {GroupState.LOSS_PENDING, *_FINAL},
    GroupState.FAILED: set(),
    GroupState.CLOSED: set(),
}

# Call numbers below UNIQUE count the collectives without a key. Those from UNIQUE belong to one
# rank alone, and those from KEYED are hashes of keys.
UNIQUE, KEYED = 1 << 62, 1 << 63
MESSAGE_STREAM = 1 << 45
"""Set in a unique number whose stream is the data of a point-to-point message."""


class Peers(dict[int, Connection]):
    """The connections by rank in a group. Each is made when it is first used."""

    def __init__(self, endpoint: Endpoint, members: Sequence[int]) -> None:
        self._endpoint, self._members = endpoint, members

    def __missing__(self, rank: int) -> Connection:
        connection = self[rank] = self._endpoint.connection(self._members[rank])
        return connection


class Group:
    """The part of a `Communicator` that its calls and executors see."""

    rank: int
    size: int
    topology: Topology
    peers: Peers

    def __init__(self, endpoint: Endpoint, id: int) -> None:
        self.endpoint, self.progress, self.id = endpoint, endpoint.progress, id
        self.timeout = endpoint.settings.timeout
        self.members: Sequence[int] = ()
        """Their ranks in the whole job."""
        self.state = GroupState.UNOPENED
        self.halted = False
        """No collective may complete any more: the state is past OPEN."""
        self.fault: Fault | None = None
        """The first fault, which collectives raise."""
        self.message_fault: Fault | None = None
        """The first fault that has not been accepted, which point-to-point calls raise."""
        self.final_fault: Fault | None = None
        """What made the state FAILED or CLOSED."""
        self.lost: dict[int, Fault] = {}
        """By rank, what a call that names a lost member raises."""
        self.at_end: list[Callable[[Fault], None]] = []
        """Called inside the engine, in order, at the first fault."""
        self._ranks: Mapping[int, int] | range = {}

    def change(self, state: GroupState, fault: Fault | None = None) -> bool:
        """Enter `state`, if `TRANSITIONS` allows that. A loss or an end comes with a `fault`."""
        if state not in TRANSITIONS[self.state]:
            return False
        self.state, self.halted = state, state is not GroupState.OPEN
        self.fault, self.message_fault = (
            self.fault or fault,
            fault and (self.message_fault or fault),
        )
        self.final_fault = fault if state in _FINAL else None
        if fault:
            self.stop_calls()
        while fault and self.at_end:
            self.at_end.pop(0)(fault)
        return True

    def stop_calls(self) -> None:
        """Stop whatever cannot go on after the latest fault."""

    @property
    def takes_messages(self) -> bool:
        return not (self.final_fault or self.state is GroupState.HALTED)

    def carries(self, call: int) -> bool:
        """Whether the frames of the call or stream with that number are still sent and taken."""
        if not self.halted:
            return True
        return self.takes_messages and UNIQUE <= call < KEYED and bool(call & MESSAGE_STREAM)

    def open(self, members: Sequence[int]) -> None:
        """`members` is a `range` for the whole job, which then costs no memory for each rank."""
        endpoint = self.endpoint
        if isinstance(members, range):
            self._ranks, self.topology = members, endpoint.settings.topology
        else:
            self._ranks = {member: rank for rank, member in enumerate(members)}
            self.topology = Topology.of([endpoint.settings.places[each] for each in members])
        self.members, self.peers = members, Peers(endpoint, members)
        self.rank, self.size = self._ranks[endpoint.rank], len(members)
        self.change(GroupState.OPEN)
        for loss in endpoint.losses.values():
            self.lose(loss)

    def rank_of(self, member: int) -> int | None:
        """The rank here of a rank of the job, if it is a member."""
        try:
            return self._ranks[member]
        except LookupError:
            return None

    def name(self, rank: int) -> str:
        member = self.members[rank]
        return f"rank {rank}" if member == rank else f"rank {rank} (rank {member} of the job)"

    def halt(self, call: int, sender: int) -> None:
        """The rank `sender` has made another call than this rank's number `call`."""
        if self.change(GroupState.HALTED):
            self.endpoint.observer.disagreement(self.id, call, sender)

    @locked
    def fail(self, fault: Fault) -> None:
        """Fail the group on every rank, unless it has a fault, from which this one may follow."""
        if not self.fault:
            self.revoke(fault)

    @locked
    def revoke(self, fault: Fault) -> None:
        """As `fail`, but this also ends the messages that would go on after a loss."""
        if not self.final_fault:
            self.announce(fault)
            self.change(GroupState.FAILED, fault)

    @locked
    def announce(self, fault: Fault) -> None:
        """Fail the group on the other ranks."""
        self.endpoint.announce(fault, self.id, self._ranks)

    def abort(self, reason: str) -> None:
        """Fail the group, and take the blame. `reason` follows this rank's name."""
        self.fail(Fault("aborted", (self.rank,), f"{self.name(self.rank)} {reason}"))

    def lose(self, loss: Fault) -> None:
        """Take note of a lost rank of the job, if it is a member."""
        if (rank := self.rank_of(loss.ranks[0])) is None:
            return
        fault = Fault(loss.kind, (rank,), f"{self.name(rank)} {loss.text}")
        self.lost[rank] = fault._replace(kind="lost")
        if rank == self.rank:
            self.change(GroupState.FAILED, fault)
        elif not self.change(GroupState.LOSS_PENDING, fault):
            self.fail(fault)  # a halted rank has dropped messages, which the others must know

    def accept_losses(self) -> list[int]:
        with self.progress.lock:
            if self.final_fault:
                raise self.final_fault.error()
            self.change(GroupState.LOSS_ACCEPTED)
            return sorted(self.lost)
