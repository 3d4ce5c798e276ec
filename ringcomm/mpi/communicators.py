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
from ringcomm.mpi.groups import Group
from ringcomm.mpi.handles import Info, MPIError, constant, getter, lacking
from ringcomm.mpi.job import State
from ringcomm.mpi.messages import LARGEST_TAG, Messages
from ringcomm.mpi.objects import ObjectCollectives
from ringcomm.mpi.requests import Request
from ringcomm.operations import barriers, messages, object_collectives, subgroups
from ringcomm.support.arrays import EMPTY

_keyvals: dict[int, tuple[Any, Any]] = {}  # the functions that copy and delete an attribute
_next_keyval = itertools.count(100)


def _agreeing(comm: Communicator, name: str, *arguments: object) -> Prepared[None]:
    """A barrier that fails unless all ranks give the same. Its number names what it makes."""
    if job.group:
        job.group._generation.engine.free_dropped()
    signature = Signature.of(name, *arguments)
    return comm.plans[barriers.plan_barrier, None, False, signature], (EMPTY,), None, None


@lacking("Join Revoke Is_revoked Get_failed Ack_failed Agree Iagree Shrink Ishrink")
class Comm(Messages, Collectives, ObjectCollectives):
    _own = property(lambda self: (self._open.local or self._open).comm)  # of this rank's group
    Get_rank, rank = getter(lambda self: self._own.rank)
    Get_size, size = getter(lambda self: self._own.size)
    Get_group, group = getter(lambda self: Group._with(self._own.members))
    Is_inter, is_inter = getter(lambda self: self._open.local is not None)
    Is_intra, is_intra = getter(lambda self: self._open.local is None)
    Get_topology, topology = getter(lambda self: constants.CART if self._open.grid else UNDEFINED)
    Get_name, Set_name = lambda it: it._open.name, lambda it, name: setattr(it._open, "name", name)
    name, is_topo = property(Get_name, Set_name), property(lambda self: bool(self._open.grid))
    Get_parent = staticmethod(lambda: Intercomm())
    # Errors are always raised, and no hint is used.
    Set_errhandler = Get_errhandler = Call_errhandler = Set_info = constant(None)
    Create_errhandler, (Get_info, info) = constant(None), getter(lambda self: Info())

    def Abort(self, errorcode: int = 0) -> None:
        job.abort(errorcode, locate(job.site()))

    def Compare(self, comm: "Comm") -> int:
        if self == comm:
            return constants.IDENT
        wholes = [Group._with(each._open.comm.members) for each in (self, comm)]
        return max(constants.CONGRUENT, self.group.Compare(comm.group), Group.Compare(*wholes))

    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        state = self._open
        request = start(_agreeing(state.comm, "Dup"))
        twin = self._of(state.duplicate(("number", state.comm.count)))
        for key, value in state.attributes.items():
            value = copy(self, key, value) if callable(copy := _keyvals[key][0]) else value
            if copy and value is not NotImplemented:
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

    def Create(self, group: Group) -> Any:
        return Intracomm._of(self._subset(self._ranks_of(group), self._agree("Create")))

    def Split(self, color: int = 0, key: int = 0) -> Any:
        if (color := index(color)) < 0 and color != UNDEFINED:
            raise MPIError(ERR_ARG, f"a color is MPI.UNDEFINED or at least 0, not {color}")
        chosen = None if color == UNDEFINED else color
        made = run(subgroups.split(self._open.intra, False, chosen, index(key), None))
        return Intracomm._of(made and State.of(made))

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
    Free_keyval = staticmethod(constant(constants.KEYVAL_INVALID))

    @staticmethod
    def Create_keyval(copy_fn: Any = None, delete_fn: Any = None, nopython: bool = False) -> int:
        _keyvals[key := next(_next_keyval)] = copy_fn, delete_fn
        return key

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


@lacking("""Spawn Spawn_multiple Accept Connect Create_from_group Create_graph Create_dist_graph
    Create_dist_graph_adjacent Cart_map Graph_map""")
class Intracomm(Comm):
    def Create_group(self, group: Group, tag: int = 0) -> Any:
        ranks, made = self._ranks_of(group), self._open.subgroups
        made[key := (tag, *ranks)] += 1
        return Intracomm._of(self._subset(ranks, ("group", tag, made[key])))

    def Create_cart(self, dims: Any, periods: Any = None, reorder: bool = False) -> "Cartcomm":
        dims = [*map(index, dims)]
        periods = np.broadcast_to(np.asarray(periods, bool), len(dims)).astype(int).tolist()
        if min(dims, default=1) < 1 or math.prod(dims) > self.size:
            raise MPIError(ERR_DIMS, f"{self.size} ranks cannot fill a grid of {dims}")
        origin = self._agree("Create_cart", dims, periods)
        return Cartcomm._grid(self._subset(range(math.prod(dims)), origin), dims, periods)

    def Create_intercomm(
        self, local_leader: int, peer_comm: Comm, remote_leader: int, tag: int = 0
    ) -> Any:
        own, world, sides = self._own, job.world(), None
        if own.rank == self._open.peer(local_leader):  # the leaders swap their groups
            mine = [world.unique_id(), *own.members]
            peers, leader = peer_comm._open.hidden.comm, peer_comm._open.peer(remote_leader)
            where, timeout = job.site(), job.MESSAGE_TIMEOUT
            messages.send_object(peers, mine, leader, tag).start(where, timeout)
            theirs = messages.recv_object(peers, leader, tag).complete(where, timeout)
            sides = sorted([mine, theirs])
        low, high = run(object_collectives.broadcast_object(own, False, sides, local_leader))
        if {*low[1:]} & {*high[1:]}:
            raise MPIError(ERR_GROUP, "the two groups of an intercommunicator must not overlap")
        state = State.of(world.derive(("between", low[0]), low[1:] + high[1:]))
        border, size = len(low) - 1, state.comm.size
        state.peers = range(border, size) if state.comm.rank < border else range(border)
        state.local = State.of(own.derive(("within", low[0]), range(own.size)))
        return Intercomm._of(state)


@lacking("""Create_from_groups Create Split Split_type Gather Igather Gatherv Igatherv Scatter
    Iscatter Scatterv Iscatterv Allgather Iallgather Allgatherv Iallgatherv Alltoall Ialltoall
    Alltoallv Ialltoallv Alltoallw Ialltoallw Reduce Ireduce Reduce_scatter Ireduce_scatter
    Reduce_scatter_block Ireduce_scatter_block""")
class Intercomm(Comm):
    Get_remote_size, remote_size = getter(lambda self: len(self._open.peers))
    Get_remote_group, remote_group = getter(
        lambda self: Group._with(self._open.comm.members).Incl(self._open.peers)
    )

    def Merge(self, high: bool = False) -> Intracomm:
        merged = run(subgroups.split(self._open.comm, False, 0, int(high), None))
        return Intracomm._of(State.of(merged))


@lacking("""Neighbor_allgather Neighbor_allgatherv Neighbor_alltoall Neighbor_alltoallv
    Neighbor_alltoallw Ineighbor_allgather Ineighbor_allgatherv Ineighbor_alltoall
    Ineighbor_alltoallv Ineighbor_alltoallw neighbor_allgather neighbor_alltoall .degrees .indegree
    .outdegree .inedges .outedges .inoutedges Neighbor_allgather_init Neighbor_allgatherv_init
    Neighbor_alltoall_init Neighbor_alltoallv_init Neighbor_alltoallw_init""")
class Cartcomm(Intracomm):
    """Ranks are numbered row by row, so the last axis varies fastest."""

    dims, periods = property(lambda x: [*x._open.grid[0]]), property(lambda x: [*x._open.grid[1]])
    coords = property(lambda self: self.Get_coords(self.rank))
    Get_topo, topo = getter(lambda self: (self.dims, self.periods, self.coords))
    Get_dim, dim = _, ndim = getter(lambda self: len(self.dims))

    @classmethod
    def _grid(cls, state: State | None, dims: list[int], periods: list[int]) -> Self:
        if state:
            state.grid = dims, periods
        return cls._of(state)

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


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Fill in the zeros of `dims` with lengths that are as even as can be, the largest first."""
    given = [*map(int, dims)] if hasattr(dims, "__len__") else [0] * int(dims)  # type: ignore[arg-type]
    rest, remainder = divmod(nnodes, math.prod(filter(None, given)))
    if remainder or rest < 1 or (free := _factors(rest, given.count(0), rest)) is None:
        raise MPIError(ERR_DIMS, f"{nnodes} ranks do not make a grid of {given}")
    return [length or free.pop(0) for length in given]


def _factors(product: int, count: int, most: int) -> list[int] | None:
    for first in (n for n in range(1, min(most, product) + 1) if count and not product % n):
        if (rest := _factors(product // first, count - 1, first)) is not None:
            return [first, *rest]
    return [] if (product, count) == (1, 0) else None


Comm._predefine("COMM_NULL")
_alone = State(lambda: job.world().derive("self", [job.world().rank]), "MPI_COMM_SELF")
COMM_SELF = Intracomm._predefine("COMM_SELF", _alone)
Intracomm._predefine("COMM_WORLD", State(job.world, "MPI_COMM_WORLD"))


def _comm_lock(comm: Comm, key: object = None) -> Any:
    """This and the next two are private names that mpi4py's own Python modules import."""
    return comm._open.locks.setdefault(key, threading.Lock())


def _commctx_intra(comm: Comm) -> tuple[Intracomm, int]:
    return Intracomm._of(comm._open.hidden), 0


def _commctx_inter(comm: Comm) -> tuple[Intercomm, int, Intracomm, bool]:
    hidden = comm._open.hidden
    return Intercomm._of(hidden), 0, Intracomm._of(hidden.local), hidden.peers.start > 0
