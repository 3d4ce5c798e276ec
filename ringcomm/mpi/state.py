"""What all the handles of one communicator share."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from operator import index
from typing import Any

from ringcomm.engine import WORLD, Communicator
from ringcomm.mpi import job
from ringcomm.mpi.constants import ERR_COMM, ERR_RANK, ERR_ROOT
from ringcomm.mpi.errors import MPIError
from ringcomm.mpi.handles import Handle


class State:
    """An intercommunicator is one of the engine's communicators, with both groups in it."""

    local: "State | None" = None
    """Of an intercommunicator, this rank's own group."""
    dims: list[int] | None = None
    periods: list[int]

    def __init__(self, make: Callable[[], Communicator], name: str = "") -> None:
        """`make` is put off, so that `COMM_WORLD` can exist before this process has joined."""
        self._make, self.name = make, name
        self.attributes: dict[int, Any] = {}
        self.locks: dict[Any, Any] = {}
        self.subgroups: Counter[Any] = Counter()

    @classmethod
    def of(cls, comm: Communicator) -> "State":
        state = cls(lambda: comm)
        state.comm = comm
        return state

    @cached_property
    def comm(self) -> Communicator:
        return self._make()

    @cached_property
    def intra(self) -> Communicator:
        """For the calls that only an intracommunicator has here."""
        if self.local:
            raise NotImplementedError("ringcomm does not have this call on an MPI.Intercomm")
        return self.comm

    @cached_property
    def peers(self) -> range:
        """The engine's numbers for the ranks that a call can name."""
        return range(self.comm.size)

    @cached_property
    def hidden(self) -> "State":
        """The same ranks, for messages that the user's receives must not see."""
        return self.duplicate("hidden")

    def duplicate(self, origin: object) -> "State":
        twin = State.of(self.comm.derive(origin, range(self.comm.size)))
        twin.peers, twin.local = (
            self.peers,
            self.local and self.local.duplicate((origin, twin.comm.id)),
        )
        if self.dims is not None:
            twin.dims, twin.periods = self.dims, self.periods
        return twin

    def peer(self, rank: int) -> int:
        if 0 <= rank < len(peers := self.peers):
            return peers[rank]
        raise MPIError(ERR_RANK, f"there is no rank {rank} among {len(peers)}")

    def root(self, root: int) -> int:
        if 0 <= root < len(self.peers):
            return index(root)
        raise MPIError(ERR_ROOT, f"there is no rank {root} among {len(self.peers)}")

    def __del__(self) -> None:
        """The engine frees it once what was begun in it has ended, so `Free` is optional."""
        if (comm := vars(self).get("comm")) and comm.id != WORLD and job.group:
            job.group._generation.engine.dropped.append(comm)


class CommBase(Handle[State]):
    _ERROR = ERR_COMM
