"""The ranks of a communicator, whether they can still communicate, and what is under way."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Protocol

from ringcomm.algorithms.selection import Medium, Topology
from ringcomm.engine.connection import Connection
from ringcomm.engine.endpoint import Endpoint
from ringcomm.engine.faults import Fault
from ringcomm.engine.matching import Matching
from ringcomm.engine.progress import locked
from ringcomm.engine.schedule import Sizes
from ringcomm.engine.stats import Stats
from ringcomm.support import limits


class ContextState(Enum):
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


_FINAL = {ContextState.FAILED, ContextState.CLOSED}
TRANSITIONS: dict[ContextState, set[ContextState]] = {
    ContextState.UNOPENED: {ContextState.OPEN, *_FINAL},
    ContextState.OPEN: {ContextState.HALTED, ContextState.LOSS_PENDING, *_FINAL},
    ContextState.HALTED: _FINAL,
    ContextState.LOSS_PENDING: {ContextState.LOSS_PENDING, ContextState.LOSS_ACCEPTED, *_FINAL},
    ContextState.LOSS_ACCEPTED: {ContextState.LOSS_PENDING, *_FINAL},
    ContextState.FAILED: set(),
    ContextState.CLOSED: set(),
}

# Call numbers below UNIQUE count the collectives without a key. Those from UNIQUE belong to one
# rank alone, and those from KEYED are hashes of keys.
UNIQUE, KEYED = 1 << 62, 1 << 63
MESSAGE_STREAM = 1 << 45
"""Set in a unique number whose stream is the data of a point-to-point message."""
SYNCHRONOUS = 1 << 44
"""Set in such a number if the sender waits to hear that a receive has matched the message."""
_STAGED = 64 * limits.KIB


class Tracer(Protocol):
    """Sees the `Request`s of users' calls. It is called inside the engine, and may refuse one."""

    def began(self, request: Any) -> None: ...
    def ended(self, request: Any, error: BaseException | None) -> None: ...


class Peers(dict[int, Connection]):
    """The connections by rank in a group. Each is made when it is first used."""

    def __init__(self, endpoint: Endpoint, members: Sequence[int]) -> None:
        self._endpoint, self._members = endpoint, members

    def __missing__(self, rank: int) -> Connection:
        connection = self[rank] = self._endpoint.connection(self._members[rank])
        return connection


class Context:
    """The part of a `Communicator` that its requests and executors see."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "all_ranks",
        "counters",
        "id",
        "is_plain",
        "matching",
        "members",
        "peers",
        "progress",
        "rank",
        "requests",
        "size",
        "topology",
    )

    rank: int
    size: int
    topology: Topology
    peers: Peers
    label = ""
    """What its user calls it, for errors."""

    def __init__(self, endpoint: Endpoint, id: int, tracer: Tracer | None) -> None:
        self.endpoint, self.progress, self.id = endpoint, endpoint.progress, id
        self.timeout, self.strict = endpoint.settings.timeout, endpoint.settings.strict
        self.tracer, self.counters, self.matching = tracer, Stats(), Matching(endpoint)
        self.requests: dict[Any, None] = {}
        """The `Request`s that have not ended, oldest first."""
        self.streams: dict[int, Any] = {}
        """By number, each `Transfer` between two ranks that goes on by itself."""
        self.is_plain = False
        """Whether calls may end inline, since the state is OPEN and nothing traces them."""
        self._unique = itertools.count(1)
        self.members: Sequence[int] = ()
        """Their ranks in the whole job."""
        self.state = ContextState.UNOPENED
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
        self.ranks: Mapping[int, int] | range = {}
        """By rank in the job, each member's rank here."""

    def change(self, state: ContextState, fault: Fault | None = None) -> bool:
        """Enter `state`, if `TRANSITIONS` allows that. A loss or an end comes with a `fault`."""
        if state not in TRANSITIONS[self.state]:
            return False
        self.state, self.halted = state, state is not ContextState.OPEN
        self.is_plain = not (self.halted or self.tracer)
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
    def is_closed(self) -> bool:
        return self.state is ContextState.CLOSED

    @property
    def takes_messages(self) -> bool:
        return not (self.final_fault or self.state is ContextState.HALTED)

    def carries(self, call: int) -> bool:
        """Whether the frames of the call or stream with that number are still sent and taken."""
        if not self.halted:
            return True
        return self.takes_messages and UNIQUE <= call < KEYED and bool(call & MESSAGE_STREAM)

    def open(self, members: Sequence[int]) -> None:
        """`members` is a `range` for the whole job, which then costs no memory for each rank."""
        endpoint = self.endpoint
        ranks: Mapping[int, int] | range
        if isinstance(members, range):
            ranks, self.topology = members, endpoint.settings.topology
        else:
            ranks = {member: rank for rank, member in enumerate(members)}
            self.topology = Topology.of([endpoint.settings.places[each] for each in members])
        self.members, self.peers = members, Peers(endpoint, members)
        self.rank, self.size = ranks[endpoint.rank], len(members)
        self.all_ranks = range(self.size)
        self.ranks = ranks  # last, since a loss needs all of the above once it finds a member here
        self.change(ContextState.OPEN)
        for loss in endpoint.losses.values():
            self.lose(loss)

    def rank_of(self, member: int) -> int | None:
        """The rank here of a rank of the job, if it is a member."""
        try:
            return self.ranks[member]
        except LookupError:
            return None

    def name(self, rank: int) -> str:
        member = self.members[rank]
        return f"rank {rank}" if member == rank else f"rank {rank} (rank {member} of the job)"

    def unique_id(self) -> int:
        """A call number that no other rank will use. Successive ones differ by one."""
        return UNIQUE | self.rank << 46 | next(self._unique)

    def sizes(self, nbytes: int | None = 0, trips: int = 1) -> Sizes:
        """How to cut a transfer of `nbytes` in all, which is `None` if it only makes one hop."""
        settings, topology = self.endpoint.settings, self.topology
        segment = settings.segment_size or topology.segment_size(nbytes, settings.streams, trips)
        inline = limits.FRAME if topology.medium is Medium.MEMORY else _STAGED
        return Sizes(segment, topology.window(segment) * settings.streams, inline + 1)

    def departure(self, rank: int, needed_for: str) -> Fault:
        """The fault of a call that needs `rank`, which has left."""
        text = f"{self.name(rank)} has left, but is needed for {needed_for}"
        # A rank that leaves after a loss is not the first cause.
        return self.message_fault or self.lost.get(rank) or Fault("lost", (rank,), text)

    def halt(self, call: int, sender: int) -> None:
        """The rank `sender` has made another call than this rank's number `call`."""
        if self.change(ContextState.HALTED):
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
            self.change(ContextState.FAILED, fault)

    @locked
    def announce(self, fault: Fault) -> None:
        """Fail the group on the other ranks."""
        self.endpoint.announce(fault, self.id, self.ranks)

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
            self.change(ContextState.FAILED, fault)
        elif not self.change(ContextState.LOSS_PENDING, fault):
            self.fail(fault)  # a halted rank has dropped messages, which the others must know

    def accept_losses(self) -> list[int]:
        with self.progress.lock:
            if self.final_fault:
                raise self.final_fault.error()
            self.change(ContextState.LOSS_ACCEPTED)
            return sorted(self.lost)
