"""The collectives on buffers. As in mpi4py, `None` means `IN_PLACE` wherever that is allowed."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ringcomm.engine import Prepared
from ringcomm.mpi import buffers
from ringcomm.mpi.buffers import IN_PLACE, Region, Store, incoming, outgoing
from ringcomm.mpi.constants import ERR_ROOT, PROC_NULL, ROOT
from ringcomm.mpi.handles import lacking
from ringcomm.mpi.job import CommBase, State, site
from ringcomm.mpi.ops import SUM, Op
from ringcomm.mpi.requests import Request
from ringcomm.operations import barriers, data_movement, reducing
from ringcomm.operations.checks import are_apart
from ringcomm.operations.object_collectives import all_gather_object
from ringcomm.operations.shapes import Labelled
from ringcomm.support.arrays import EMPTY, Array, Layout

Ready = Prepared[Any]
Parts = dict[int, Any]
Cut = Callable[[Any, int], list[Any]]


def _then(prepared: Ready, store: Store) -> Ready:
    return prepared if store is None else (prepared[0], prepared[1], prepared[2], store)


def _is_in_place(spec: Any) -> bool:
    return spec is IN_PLACE or spec is None or (type(spec) in (list, tuple) and spec[0] is IN_PLACE)


def broadcast(state: State, buf: Any, root: int = 0) -> Ready:
    if state.local:
        mine = buffers.region(None if root == PROC_NULL else buf)
        given = dict.fromkeys(state.peers, mine) if root == ROOT else {}
        wanted = {} if root in (ROOT, PROC_NULL) else {state.peer(root, ERR_ROOT): mine}
        return _between_groups(state, "Bcast", given, wanted)
    comm, root = state.comm, state.peer(root, ERR_ROOT)
    row, store = (outgoing(buf), None) if comm.rank == root else incoming(buf)
    return _then(data_movement.broadcast(comm, False, row, root), store)


def gather(state: State, sendbuf: Any, recvbuf: Any, root: int | None = 0) -> Ready:
    """With no `root`, this is `Allgather`."""
    comm = state.intra
    if root is not None and comm.rank != (root := state.peer(root, ERR_ROOT)):
        return data_movement.gather(comm, False, outgoing(sendbuf), root)
    row, store = incoming(recvbuf, comm.size)
    if _is_in_place(sendbuf):
        mine = row.reshape(comm.size, len(row) // comm.size)[comm.rank].copy()
    elif not are_apart(mine := outgoing(sendbuf), recvbuf if type(recvbuf) is np.ndarray else row):
        mine = mine.copy()
    if mine.nbytes * comm.size != row.nbytes or not buffers.may_receive(mine.dtype, row.dtype):
        text = f"{comm.size} ranks each send {Layout.of(mine)}"
        raise ValueError(f"{text}, but the receive buffer is {Layout.of(row)}")
    name = "all_gather" if root is None else "gather"
    plan = comm.plans[data_movement._plan, name, mine.dtype, mine.shape, root, None, False]
    return plan, (mine.view(np.uint8), row.view(np.uint8)), None, store


def _move(state: State, kind: str, name: str, root: Any, given: Parts, wanted: Parts) -> Ready:
    """Move parts that may differ in length. An empty part has no type, so it fits any other."""
    stores = []
    for rank, part in given.items():
        row = part.pack() if type(part) is Region else part
        given[rank] = row if len(row) else EMPTY
    for rank, part in wanted.items():
        if type(part) is Region:
            part, store = part.room(keep=False)
            stores += [store] if store else []
        wanted[rank] = part if len(part) else EMPTY
    how: Labelled = state.comm.plans[Labelled, kind, name, root, None, False]
    finish = (lambda _: [store(None) for store in stores]) if stores else None
    return how.prepare(given, wanted, None, finish)


def _between_groups(state: State, name: str, given: Parts, wanted: Parts) -> Ready:
    nothing = dict.fromkeys(range(state.comm.size), EMPTY)
    return _move(state, "all_to_all", name, None, {**nothing, **given}, {**nothing, **wanted})


def gather_v(state: State, sendbuf: Any, recvbuf: Any, root: int = 0) -> Ready:
    comm, root = state.intra, state.peer(root, ERR_ROOT)
    wanted = dict(enumerate(buffers.vector(recvbuf, comm.size))) if comm.rank == root else {}
    if comm.rank == root and _is_in_place(sendbuf):
        wanted[root], sendbuf = EMPTY, None
    return _move(state, "gather", "Gatherv", root, {comm.rank: buffers.part(sendbuf)}, wanted)


def all_gather_v(state: State, sendbuf: Any, recvbuf: Any) -> Ready:
    comm = state.intra
    wanted = dict(enumerate(buffers.vector(recvbuf, comm.size)))
    mine = wanted[comm.rank] if _is_in_place(sendbuf) else buffers.part(sendbuf)
    return _move(state, "all_gather", "Allgatherv", None, {comm.rank: mine}, wanted)


def scatter(name: str, cut: Cut, state: State, sendbuf: Any, recvbuf: Any, root: int = 0) -> Ready:
    comm, root = state.intra, state.peer(root, ERR_ROOT)
    given = dict(enumerate(cut(sendbuf, comm.size))) if comm.rank == root else {}
    if comm.rank == root and _is_in_place(recvbuf):
        given[root], recvbuf = EMPTY, None
    return _move(state, "scatter", name, root, given, {comm.rank: buffers.part(recvbuf)})


def _copy(part: buffers.Part) -> Array:
    return (part.pack() if isinstance(part, Region) else part).copy()


def all_to_all(name: str, cut: Cut, state: State, sendbuf: Any, recvbuf: Any) -> Ready:
    wanted, in_place = cut(recvbuf, size := state.intra.size), _is_in_place(sendbuf)
    given = [*map(_copy, wanted)] if in_place else cut(sendbuf, size)
    return _move(state, "all_to_all", name, None, dict(enumerate(given)), dict(enumerate(wanted)))


def all_reduce(state: State, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Ready:
    if state.local:
        return _reduce_other_group(state, sendbuf, recvbuf, op)
    row, store = incoming(recvbuf)
    mine = row if sendbuf is IN_PLACE or _is_in_place(sendbuf) else outgoing(sendbuf)
    prepared = reducing.all_reduce(state.comm, False, mine, op._for_engine(row, recvbuf), row)
    return prepared if store is None else _then(prepared, store)


def _reduce_other_group(state: State, sendbuf: Any, recvbuf: Any, op: Op) -> Ready:
    result, datatype = buffers.region(recvbuf), buffers.datatype_of(recvbuf)
    op._for_engine(row := result.pack(), recvbuf)
    theirs = {rank: np.empty_like(row) for rank in state.peers}
    rows, function = [*theirs.values()], partial(op._open.on_rows, datatype)
    given = dict.fromkeys(state.peers, buffers.region(sendbuf))
    prepared = _between_groups(state, "Allreduce", given, theirs)
    return _then(prepared, lambda _: result.unpack(functools.reduce(function, rows)))


def reduce(state: State, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> Ready:
    comm, root = state.intra, state.peer(root, ERR_ROOT)
    if comm.rank != root:
        mine = outgoing(sendbuf)
        return reducing.reduce(comm, False, mine, root, op._for_engine(mine, sendbuf))
    row, store = incoming(recvbuf)
    mine = row if _is_in_place(sendbuf) else outgoing(sendbuf)
    return _then(reducing.reduce(comm, False, mine, root, op._for_engine(row, recvbuf), row), store)


def _copied_to(row: Array, store: Store, prepared: Ready) -> Ready:
    """For an operation that returns a new array."""

    def finish(result: Array) -> None:
        row[: len(result)] = result
        if store:
            store(None)

    return _then(prepared, finish)


def reduce_scatter_block(
    state: State, sendbuf: Any, recvbuf: Any, op: Op = SUM, counts: Any = None
) -> Ready:
    comm, in_place = state.intra, _is_in_place(sendbuf)
    spec, blocks = recvbuf if in_place else sendbuf, comm.size if counts is None else 1
    mine, (row, store) = outgoing(spec, blocks), incoming(recvbuf, blocks if in_place else 1)
    function = op._for_engine(mine, spec)
    if in_place:
        return _copied_to(row, store, reducing.reduce_scatter(comm, False, mine, function, counts))
    return _then(reducing.reduce_scatter(comm, False, mine, function, counts, row), store)


def reduce_scatter(
    state: State, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM
) -> Ready:
    if recvcounts is None:
        counts = run(all_gather_object(state.intra, False, len(outgoing(recvbuf))))
    else:
        counts = [count * buffers.datatype_of(recvbuf)._open.length for count in recvcounts]
    return reduce_scatter_block(state, sendbuf, recvbuf, op, counts)


def scan(operation: Any, state: State, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Ready:
    mine = outgoing(spec := recvbuf if _is_in_place(sendbuf) else sendbuf)
    prepared: Ready = operation(state.intra, False, mine, op._for_engine(mine, spec))
    if operation is reducing.exscan and not state.comm.rank:
        return prepared
    row, store = incoming(recvbuf)
    if Layout.of(row) != Layout.of(mine):
        raise ValueError(f"the buffers differ: {Layout.of(mine)} and {Layout.of(row)}")
    return _copied_to(row, store, prepared)


def run(prepared: Ready) -> Any:
    return prepared[0].complete(prepared, None, None, site())


def start(prepared: Ready) -> Request:
    return Request._of(prepared[0].detach(prepared, None, None, site()))


def _forms(prepare: Callable[..., Ready]) -> tuple[Any, Any]:
    """The blocking method, and the one that returns a request."""

    def blocking(self: CommBase, *args: Any, **kwargs: Any) -> None:
        (prepared := prepare(self._open, *args, **kwargs))[0].complete(prepared, None, None, site())

    return blocking, lambda self, *args, **kwargs: start(prepare(self._open, *args, **kwargs))


@lacking("""Barrier_init Bcast_init Gather_init Gatherv_init Scatter_init Scatterv_init Reduce_init
    Allgather_init Allgatherv_init Alltoall_init Alltoallv_init Alltoallw_init Allreduce_init
    Reduce_scatter_block_init Reduce_scatter_init Scan_init Exscan_init""", "Comm")  # fmt: skip
class Collectives(CommBase):
    barrier, _ = Barrier, Ibarrier = _forms(lambda state: barriers.barrier(state.comm, False))
    Bcast, Ibcast = _forms(broadcast)
    Gather, Igather = _forms(gather)
    Gatherv, Igatherv = _forms(gather_v)
    Scatter, Iscatter = _forms(partial(scatter, "Scatter", buffers.blocks))
    Scatterv, Iscatterv = _forms(partial(scatter, "Scatterv", buffers.vector))
    Allgather, Iallgather = _forms(lambda it, sendbuf, recvbuf: gather(it, sendbuf, recvbuf, None))
    Allgatherv, Iallgatherv = _forms(all_gather_v)
    Alltoall, Ialltoall = _forms(partial(all_to_all, "Alltoall", buffers.blocks))
    Alltoallv, Ialltoallv = _forms(partial(all_to_all, "Alltoallv", buffers.vector))
    Alltoallw, Ialltoallw = _forms(partial(all_to_all, "Alltoallw", buffers.typed_vector))
    Reduce, Ireduce = _forms(reduce)
    Allreduce, Iallreduce = _forms(all_reduce)
    Reduce_scatter_block, Ireduce_scatter_block = _forms(reduce_scatter_block)
    Reduce_scatter, Ireduce_scatter = _forms(reduce_scatter)
    Scan, Iscan = _forms(partial(scan, reducing.scan))
    Exscan, Iexscan = _forms(partial(scan, reducing.exscan))
