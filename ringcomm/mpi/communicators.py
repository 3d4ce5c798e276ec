"""The classes of communicator, and the ways to make one from another."""

import itertools
import math
import threading
from collections.abc import Sequence
from operator import index
from typing import Any, Self

import numpy as np

from ringcomm.engine import Communicator, Prepared, Signature, locate
from ringcomm.mpi import constants, job
from ringcomm.mpi.collectives import Collectives, run, start
from ringcomm.mpi.constants import ERR_ARG, ERR_DIMS, ERR_GROUP, ERR_KEYVAL, PROC_NULL, UNDEFINED
from ringcomm.mpi.errors import MPIError, lacking
from ringcomm.mpi.groups import Group
from ringcomm.mpi.handles import ERRORS_RETURN, Errhandler, Info
from ringcomm.mpi.messages import LARGEST_TAG, Messages
from ringcomm.mpi.requests import Request
from ringcomm.mpi.state import State
from ringcomm.operations import barriers, messages, object_collectives, subgroups
from ringcomm.support.arrays import EMPTY

_keyvals: dict[int, tuple[Any, Any]] = {}
"""For each key of attributes, what copies one to a duplicate and what deletes one."""
_next_keyval = itertools.count(100)


def _agreeing(comm: Communicator, name: str, *arguments: object) -> Prepared[None]:
    """A barrier that fails unless all ranks give the same. Its number names what it makes."""
    if job.group:
        job.group._generation.engine.free_dropped()
    signature = Signature.of(name, *arguments)
    return comm.plans[barriers.plan_barrier, None, False, signature], (EMPTY,), None, None


@lacking("""Join Revoke Is_revoked Get_failed Ack_failed Agree Iagree Shrink Ishrink Psend_init
    Precv_init Create_errhandler Flush_buffer Iflush_buffer Barrier_init Bcast_init Gather_init
    Gatherv_init Scatter_init Scatterv_init Allgather_init Allgatherv_init Alltoall_init
    Alltoallv_init Alltoallw_init Reduce_init Allreduce_init Reduce_scatter_block_init
    Reduce_scatter_init Scan_init Exscan_init""")
class Comm(Messages, Collectives):
    @property
    def _own(self) -> Communicator:
        """That of this rank's group."""
        return (self._open.local or self._open).comm

    def Get_rank(self) -> int:
        return self._own.rank

    def Get_size(self) -> int:
        return self._own.size

    def Get_group(self) -> Group:
        return Group._with(self._own.members)

    def Get_name(self) -> str:
        return self._open.name

    def Set_name(self, name: str) -> None:
        self._open.name = name

    def Is_inter(self) -> bool:
        return self._open.local is not None

    def Is_intra(self) -> bool:
        return self._open.local is None

    def Get_topology(self) -> int:
        return UNDEFINED if self._open.dims is None else constants.CART

    rank, size, group = property(Get_rank), property(Get_size), property(Get_group)
    is_inter, is_intra, name = property(Is_inter), property(Is_intra), property(Get_name, Set_name)
    topology, is_topo = property(Get_topology), property(lambda self: self.topology != UNDEFINED)

    def Compare(self, comm: "Comm") -> int:
        if self == comm:
            return constants.IDENT
        wholes = [Group._with(each._open.comm.members) for each in (self, comm)]
        return max(constants.CONGRUENT, self.group.Compare(comm.group), Group.Compare(*wholes))

    # Making others

    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        state = self._open
        request = start(_agreeing(state.comm, "Dup"))
        twin = self._of(state.duplicate(("number", state.comm.count)))
        for key, value in state.attributes.items():
            if copy := _keyvals[key][0]:
                value = value if copy is True else copy(self, key, value)
                if value is not NotImplemented:
                    twin._open.attributes[key] = value
        return twin, request

    def Dup(self, info: Info | None = None) -> Self:
        twin, request = self.Idup()
        request.Wait()
        return twin

    Clone, Dup_with_info, Idup_with_info = Dup, Dup, Idup

    def _subset(self, ranks: Sequence[int], origin: object) -> State | None:
        comm = self._open.intra
        return State.of(comm.derive(origin, ranks)) if comm.rank in ranks else None

    def _agree(self, name: str, *arguments: object) -> object:
        run(_agreeing(comm := self._open.intra, name, *arguments))
        return "number", comm.count

    def _ranks_of(self, group: Group) -> list[int]:
        if UNDEFINED in (ranks := group.Translate_ranks(None, self.group)):
            raise MPIError(ERR_GROUP, "the group has a rank that the communicator has not")
        return ranks

    def _intracomm(self, state: State | None) -> Any:
        keeps_class = isinstance(self, Intracomm) and not isinstance(self, Topocomm)
        return (type(self) if keeps_class else Intracomm)._of(state)

    def Create(self, group: Group) -> Any:
        return self._intracomm(self._subset(self._ranks_of(group), self._agree("Create")))

    def Split(self, color: int = 0, key: int = 0) -> Any:
        if (color := index(color)) < 0 and color != UNDEFINED:
            raise MPIError(ERR_ARG, f"a color is MPI.UNDEFINED or at least 0, not {color}")
        chosen = None if color == UNDEFINED else color
        made = run(subgroups.split(self._open.intra, False, chosen, index(key), None))
        return self._intracomm(made and State.of(made))

    def Split_type(self, split_type: int, key: int = 0, info: Info | None = None) -> Any:
        if split_type not in (UNDEFINED, constants.COMM_TYPE_SHARED):
            raise NotImplementedError("MPI.Comm.Split_type only takes COMM_TYPE_SHARED here")
        hosts = self._own.topology.hosts
        return self.Split(UNDEFINED if split_type == UNDEFINED else hosts[self.rank], key)

    def Free(self) -> None:
        for key in reversed([*self._open.attributes]) if not self._name else ():
            self.Delete_attr(key)
        super().Free()

    Disconnect = Free

    @classmethod
    def Get_parent(cls) -> "Intercomm":
        return Intercomm()

    # Attributes

    @classmethod
    def Create_keyval(
        cls, copy_fn: Any = None, delete_fn: Any = None, nopython: bool = False
    ) -> int:
        _keyvals[key := next(_next_keyval)] = copy_fn, delete_fn
        return key

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        return constants.KEYVAL_INVALID

    def Get_attr(self, keyval: int) -> Any:
        builtin = {constants.TAG_UB: LARGEST_TAG, constants.WTIME_IS_GLOBAL: 0}
        return self._open.attributes.get(keyval, builtin.get(keyval))

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        self.Delete_attr(keyval)
        self._open.attributes[keyval] = attrval

    def Delete_attr(self, keyval: int) -> None:
        if keyval not in _keyvals:
            raise MPIError(ERR_KEYVAL, f"{keyval} does not come from Create_keyval")
        if keyval in (attributes := self._open.attributes):
            if delete := _keyvals[keyval][1]:
                delete(self, keyval, attributes[keyval])
            del attributes[keyval]

    # Errors and hints

    def Abort(self, errorcode: int = 0) -> None:
        job.abort(errorcode, locate(job.site()))

    def Call_errhandler(self, errorcode: int) -> None:
        """Errors are raised, so there is no handler to call."""

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        """Errors are raised, which ends the job unless they are caught."""

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(ERRORS_RETURN)

    def Set_info(self, info: Info) -> None:
        """No hint is used."""

    def Get_info(self) -> Info:
        return Info.Create()


@lacking("""Spawn Spawn_multiple Accept Connect Create_from_group Create_graph Create_dist_graph
    Create_dist_graph_adjacent Cart_map Graph_map""")
class Intracomm(Comm):
    def Create_group(self, group: Group, tag: int = 0) -> Any:
        ranks, made = self._ranks_of(group), self._open.subgroups
        made[key := (tag, *ranks)] += 1
        return self._intracomm(self._subset(ranks, ("group", tag, made[key])))

    def Create_cart(
        self, dims: Sequence[int], periods: Any = None, reorder: bool = False
    ) -> "Cartcomm":
        dims = [*map(index, dims)]
        periods = np.broadcast_to(np.asarray(periods, bool), len(dims)).astype(int).tolist()
        if min(dims, default=1) < 1 or math.prod(dims) > self.size:
            raise MPIError(ERR_DIMS, f"{self.size} ranks cannot fill a grid of {dims}")
        origin = self._agree("Create_cart", dims, periods)
        return Cartcomm._grid(self._subset(range(math.prod(dims)), origin), dims, periods)

    def Create_intercomm(
        self, local_leader: int, peer_comm: "Intracomm", remote_leader: int, tag: int = 0
    ) -> "Intercomm":
        own, world, sides = self._own, job.world(), None
        if own.rank == self._open.root(local_leader):  # the leaders swap their groups
            mine = [world.unique_id(), *own.members]
            peers, leader = peer_comm._open.hidden.comm, peer_comm._open.peer(remote_leader)
            where, timeout = job.site(), job.MESSAGE_TIMEOUT
            messages.send_object(peers, mine, leader, tag).start(where, timeout)
            sides = sorted(
                [mine, messages.recv_object(peers, leader, tag).complete(where, timeout)]
            )
        low, high = run(object_collectives.broadcast_object(own, False, sides, local_leader))
        if {*low[1:]} & {*high[1:]}:
            raise MPIError(ERR_GROUP, "the two groups of an intercommunicator must not overlap")
        state = State.of(world.derive(("between", low[0]), low[1:] + high[1:]))
        border, size = len(low) - 1, state.comm.size
        state.peers = range(border, size) if state.comm.rank < border else range(border)
        state.local = State.of(own.derive(("within", low[0]), range(own.size)))
        return Intercomm._of(state)


@lacking("Create_from_groups")
class Intercomm(Comm):
    def Get_remote_size(self) -> int:
        return len(self._open.peers)

    def Get_remote_group(self) -> Group:
        return Group._with(self._open.comm.members[rank] for rank in self._open.peers)

    remote_size, remote_group = property(Get_remote_size), property(Get_remote_group)

    def Merge(self, high: bool = False) -> Intracomm:
        return Intracomm._of(
            State.of(run(subgroups.split(self._open.comm, False, 0, int(high), None)))
        )


@lacking("""Neighbor_allgather Neighbor_allgatherv Neighbor_alltoall Neighbor_alltoallv
    Neighbor_alltoallw Ineighbor_allgather Ineighbor_allgatherv Ineighbor_alltoall
    Ineighbor_alltoallv Ineighbor_alltoallw neighbor_allgather neighbor_alltoall""")
class Topocomm(Intracomm):
    pass


class Cartcomm(Topocomm):
    """Ranks are numbered row by row, so the last axis varies fastest."""

    @classmethod
    def _grid(cls, state: State | None, dims: list[int], periods: list[int]) -> Self:
        if state:
            state.dims, state.periods = dims, periods
        return cls._of(state)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        return self.dims, self.periods, self.coords

    def Get_dim(self) -> int:
        return len(self.dims)

    @property
    def dims(self) -> list[int]:
        if (dims := self._open.dims) is None:
            raise MPIError(constants.ERR_TOPOLOGY, "this communicator has no Cartesian topology")
        return list(dims)

    topo, dim, ndim = property(Get_topo), property(Get_dim), property(Get_dim)
    periods = property(lambda self: list(self._open.periods))
    coords = property(lambda self: self.Get_coords(self.rank))

    def Get_coords(self, rank: int) -> list[int]:
        return [*map(int, np.unravel_index(self._open.peer(rank), self.dims))]

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        rank = 0
        for place, length, is_periodic in zip(coords, self.dims, self.periods, strict=True):
            if not (is_periodic or 0 <= place < length):
                raise MPIError(ERR_ARG, f"{list(coords)} lies outside the grid of {self.dims}")
            rank = rank * length + index(place) % length
        return rank

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        def neighbour(step: int) -> int:
            (coords := self.coords)[direction] += step
            exists = self.periods[direction] or 0 <= coords[direction] < self.dims[direction]
            return self.Get_cart_rank(coords) if exists else PROC_NULL

        return neighbour(-disp), neighbour(disp)

    def Sub(self, remain_dims: Sequence[bool]) -> "Cartcomm":
        kept = [*map(bool, remain_dims)]
        cut = [slice(None) if keep else at for keep, at in zip(kept, self.coords, strict=True)]
        ranks = np.arange(self.size).reshape(self.dims)[tuple(cut)].ravel().tolist()
        dims, periods = ([*itertools.compress(each, kept)] for each in (self.dims, self.periods))
        return self._grid(self._subset(ranks, self._agree("Sub", kept)), dims, periods)


def _alone() -> Communicator:
    return (world := job.world()).derive("self", [world.rank])


Comm._predefine("COMM_NULL")
COMM_SELF = Intracomm._predefine("COMM_SELF", State(_alone, "MPI_COMM_SELF"))
Intracomm._predefine("COMM_WORLD", State(job.world, "MPI_COMM_WORLD"))


# The private names that mpi4py's own Python modules import


def _comm_lock(comm: Comm, key: object = None) -> Any:
    return comm._open.locks.setdefault(key, threading.Lock())


def _commctx_intra(comm: Comm) -> tuple[Intracomm, int]:
    return Intracomm._of(comm._open.hidden), 0


def _commctx_inter(comm: Comm) -> tuple[Intercomm, int, Intracomm, bool]:
    hidden = comm._open.hidden
    return Intercomm._of(hidden), 0, Intracomm._of(hidden.local), hidden.peers.start > 0
