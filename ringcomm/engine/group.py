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
    FAILED = auto()
    CLOSED = auto()


TRANSITIONS: dict[GroupState, set[GroupState]] = {
    GroupState.UNOPENED: {GroupState.OPEN, GroupState.FAILED, GroupState.CLOSED},
    GroupState.OPEN: {GroupState.HALTED, GroupState.FAILED, GroupState.CLOSED},
    GroupState.HALTED: {GroupState.FAILED, GroupState.CLOSED},
    GroupState.FAILED: set(),
    GroupState.CLOSED: set(),
}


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
        """Nothing may complete any more: the state is HALTED, FAILED or CLOSED."""
        self.fault: Fault | None = None
        """What calls raise, once the state is FAILED or CLOSED."""
        self.at_end: list[Callable[[Fault], None]] = []
        """Called inside the engine, in order, as the state becomes FAILED or CLOSED."""
        self._ranks: Mapping[int, int] | range = {}

    def change(self, state: GroupState, fault: Fault | None = None) -> bool:
        """Enter `state`, if `TRANSITIONS` allows that. FAILED and CLOSED come with a `fault`."""
        if state not in TRANSITIONS[self.state]:
            return False
        self.state, self.fault, self.halted = state, fault, state is not GroupState.OPEN
        while fault and self.at_end:
            self.at_end.pop(0)(fault)
        return True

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
        """Fail the group on every rank, unless it has ended already."""
        if not self.fault:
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
        """Fail the group on this rank if the lost rank of the job is a member."""
        if (rank := self.rank_of(loss.ranks[0])) is not None:
            self.change(
                GroupState.FAILED, Fault(loss.kind, (rank,), f"{self.name(rank)} {loss.text}")
            )
