"""What all of a rank's communicators share: its settings, connections and notices of failure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import msgpack

from ringcomm.algorithms.selection import Place, Topology
from ringcomm.engine.connection import Connection, ConnectionEvent
from ringcomm.engine.faults import Fault
from ringcomm.engine.progress import Progress
from ringcomm.transport import cma, frames
from ringcomm.transport.heap import Heap
from ringcomm.transport.poller import Poller


@dataclass(frozen=True)
class Settings:
    places: Sequence[Place]
    """Where each rank of the job runs."""
    topology: Topology
    """That of the whole job."""
    timeout: float
    deterministic: bool
    early_limit: int
    segment_size: int | None
    streams: int
    strict: bool
    """Every send is synchronous."""
    spin: bool
    """Whether a waiting caller spins before it sleeps. That is useless if peers share its GIL."""
    generation: int = 0
    """Keeps the context ids of subgroups apart from those that have outlived a regroup."""


class Observer(Protocol):
    """What the engine asks of the control plane. It is called on any thread, and must not block."""

    def dial(self, rank: int) -> None:
        """Bring about `Engine.attach` or `Engine.no_answer` for a rank of the job."""

    def failed(self, context: int | None, fault: Fault) -> None:
        """Tell every rank that a communicator has failed or, with none, that a rank is lost."""

    def suspect(self, rank: int) -> None:
        """A rank has hung up. Call `Engine.no_answer` once the server has had time to explain."""

    def overdue(self, request: Any) -> None:
        """A `Request` is past its deadline. Find whose fault that is, and call its `time_out`."""

    def disagreement(self, context: int, call: int, sender: int) -> None:
        """What `sender` sent does not fit this rank's call. Soon fail the communicator."""


class Endpoint:
    def __init__(self, rank: int, settings: Settings, poller: Poller, observer: Observer) -> None:
        self.rank, self.settings, self.observer = rank, settings, observer
        self.progress = Progress(poller, settings.spin, settings.topology.oversubscribed)
        self.descriptors, self.heap = cma.Descriptors(), Heap()
        self.connections: dict[int, Connection] = {}
        """By rank in the job, for the peers that have been dealt with so far."""
        self.losses: dict[int, Fault] = {}
        self._notices: list[tuple[int, int, bytes, Collection[int] | None]] = []

    def connection(self, rank: int) -> Connection:
        if rank not in self.connections:
            made = Connection(rank, self.settings.early_limit, self.observer.dial)
            self.connections[rank] = made
            if rank == self.rank:
                made.change(ConnectionEvent.ATTACH)  # so that it is never dialled
        return self.connections[rank]

    def announce(self, fault: Fault, context: int | None, members: Collection[int] | None) -> None:
        """Tell `members` that their communicator has failed; or else all that a rank is lost.

        The notice goes over the links as well as through the server. It then arrives before this
        rank's own connections end, and arrives even if there is no server.
        """
        kind = frames.LOSS if context is None else frames.FAULT
        self._notices.append((kind, context or 0, msgpack.packb(fault.encode()), members))
        for connection in self.connections.values():
            if connection.links:
                self.tell(connection, len(self._notices) - 1)
        self.observer.failed(context, fault)

    def forget_notices(self, context: int) -> None:
        self._notices = [each for each in self._notices if each[1] != context]

    def tell(self, connection: Connection, first: int = 0) -> None:
        """Send a peer the notices that concern it, from the `first` on."""
        for kind, context, payload, members in self._notices[first:]:
            if members is None or connection.rank in members:
                connection.send((kind, context, 0, 0, 0, 0), payload)
