"""The collectives on buffers, as ringcomm's operations. Each serves two methods, such as `Bcast`
and `Ibcast`. As in mpi4py, `None` means `IN_PLACE` wherever that is allowed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ringcomm.engine import Prepared
from ringcomm.mpi import buffers
from ringcomm.mpi.buffers import Region, Store, incoming, outgoing
from ringcomm.mpi.constants import PROC_NULL, ROOT
from ringcomm.mpi.memory import IN_PLACE
from ringcomm.mpi.ops import Op
from ringcomm.mpi.state import State
from ringcomm.operations import data_movement, reducing
from ringcomm.operations.shapes import Labelled
from ringcomm.support.arrays import EMPTY, Array, Layout

Cut = Callable[[Any, int], list[Region]]
"""Cuts a buffer into a part for each rank."""
_NOTHING = Region(EMPTY)


def _then(prepared: Prepared[Any], store: Store) -> Prepared[Any]:
    return prepared if store is None else (prepared[0], prepared[1], prepared[2], store)


def _is_in_place(spec: Any) -> bool:
    return spec is IN_PLACE or spec is None or (type(spec) in (list, tuple) and spec[0] is IN_PLACE)


def broadcast(state: State, buf: Any, root: int) -> Prepared[Any]:
    if state.local:
        mine = buffers.region(None if root == PROC_NULL else buf)
        given = dict.fromkeys(state.peers, mine) if root == ROOT else {}
        wanted = {} if root in (ROOT, PROC_NULL) else {state.peers[state.root(root)]: mine}
        return _between_groups(state, "Bcast", given, wanted)
    comm, root = state.comm, state.root(root)
    row, store = (outgoing(buf), None) if comm.rank == root else incoming(buf)
    return _then(data_movement.broadcast(comm, False, row, root), store)


def gather(state: State, sendbuf: Any, recvbuf: Any, root: int | None) -> Prepared[Any]:
    """With no `root`, this is `Allgather`."""
    comm = state.intra
    if root is not None and comm.rank != (root := state.root(root)):
        return data_movement.gather(comm, False, outgoing(sendbuf), root)
    row, store = incoming(recvbuf, comm.size)
    rows = row.reshape(comm.size, len(row) // comm.size)
    mine = rows[comm.rank] if _is_in_place(sendbuf) else outgoing(sendbuf)
    if mine.dtype is not rows.dtype or len(mine) != rows.shape[1]:
        if mine.nbytes != rows[0].nbytes or not buffers.may_receive(mine.dtype, rows.dtype):
            text = f"each rank sends {Layout.of(mine)}, but has room for {Layout.of(rows[0])}"
            raise ValueError(f"{text} in the receive buffer")
        rows = rows.view(mine.dtype)
    if root is None:
        return _then(data_movement.all_gather(comm, False, mine, rows), store)
    return _then(data_movement.gather(comm, False, mine, root, rows), store)


def _move(
    state: State,
    collective: str,
    name: str,
    root: int | None,
    given: Mapping[int, Region],
    wanted: Mapping[int, Region],
) -> Prepared[Any]:
    """Move parts that may differ in length. An empty part has no type, so it fits any other."""
    sources = {rank: part.pack() if part.view.size else EMPTY for rank, part in given.items()}
    targets, stores = dict.fromkeys(wanted, EMPTY), []
    for rank, part in wanted.items():
        if part.view.size:
            targets[rank], store = part.room(keep=False)
            if store:
                stores.append(store)
    how: Labelled = state.comm.plans[Labelled, collective, name, root, None, False]
    finish = (lambda _: [store(None) for store in stores]) if stores else None
    return how.prepare(sources, targets, None, finish)


def _between_groups(
    state: State, name: str, given: Mapping[int, Region], wanted: Mapping[int, Region]
) -> Prepared[Any]:
    nothing = dict.fromkeys(range(state.comm.size), _NOTHING)
    return _move(state, "all_to_all", name, None, {**nothing, **given}, {**nothing, **wanted})


def gather_v(state: State, sendbuf: Any, recvbuf: Any, root: int) -> Prepared[Any]:
    comm, root = state.intra, state.root(root)
    wanted = dict(enumerate(buffers.vector(recvbuf, comm.size))) if comm.rank == root else {}
    if comm.rank == root and _is_in_place(sendbuf):
        wanted[root], sendbuf = _NOTHING, None
    return _move(state, "gather", "Gatherv", root, {comm.rank: buffers.region(sendbuf)}, wanted)


def all_gather_v(state: State, sendbuf: Any, recvbuf: Any) -> Prepared[Any]:
    comm = state.intra
    wanted = dict(enumerate(buffers.vector(recvbuf, comm.size)))
    mine = wanted[comm.rank] if _is_in_place(sendbuf) else buffers.region(sendbuf)
    return _move(state, "all_gather", "Allgatherv", None, {comm.rank: mine}, wanted)


def scatter(
    state: State, name: str, cut: Cut, sendbuf: Any, recvbuf: Any, root: int
) -> Prepared[Any]:
    comm, root = state.intra, state.root(root)
    given = dict(enumerate(cut(sendbuf, comm.size))) if comm.rank == root else {}
    if comm.rank == root and _is_in_place(recvbuf):
        given[root], recvbuf = _NOTHING, None
    return _move(state, "scatter", name, root, given, {comm.rank: buffers.region(recvbuf)})


def all_to_all(state: State, name: str, cut: Cut, sendbuf: Any, recvbuf: Any) -> Prepared[Any]:
    wanted = cut(recvbuf, size := state.intra.size)
    if _is_in_place(sendbuf):
        given = [Region(part.pack().copy()) for part in wanted]
    else:
        given = cut(sendbuf, size)
    return _move(state, "all_to_all", name, None, dict(enumerate(given)), dict(enumerate(wanted)))


def all_reduce(state: State, sendbuf: Any, recvbuf: Any, op: Op) -> Prepared[Any]:
    if state.local:
        return _reduce_other_group(state, sendbuf, recvbuf, op)
    row, store = incoming(recvbuf)
    mine = row if sendbuf is IN_PLACE or _is_in_place(sendbuf) else outgoing(sendbuf)
    prepared = reducing.all_reduce(state.comm, False, mine, op._for_engine(row, recvbuf), row)
    return prepared if store is None else _then(prepared, store)


def _reduce_other_group(state: State, sendbuf: Any, recvbuf: Any, op: Op) -> Prepared[Any]:
    result, datatype = buffers.region(recvbuf), buffers.datatype_of(recvbuf)
    op._for_engine(row := result.pack(), recvbuf)
    theirs = {rank: Region(np.empty_like(row)) for rank in state.peers}

    def fold(_: object) -> None:
        total, *others = [part.view for part in theirs.values()]
        for each in others:
            total = op._open.on_rows(datatype, total, each)
        result.unpack(total)

    given = dict.fromkeys(state.peers, buffers.region(sendbuf))
    return _then(_between_groups(state, "Allreduce", given, theirs), fold)


def reduce(state: State, sendbuf: Any, recvbuf: Any, op: Op, root: int) -> Prepared[Any]:
    comm, root = state.intra, state.root(root)
    if comm.rank != root:
        mine = outgoing(sendbuf)
        return reducing.reduce(comm, False, mine, root, op._for_engine(mine, sendbuf))
    row, store = incoming(recvbuf)
    mine = row if _is_in_place(sendbuf) else outgoing(sendbuf)
    return _then(reducing.reduce(comm, False, mine, root, op._for_engine(row, recvbuf), row), store)


def _copied_to(row: Array, store: Store, prepared: Prepared[Any]) -> Prepared[Any]:
    """For an operation that returns a new array."""

    def finish(result: Array) -> None:
        row[: len(result)] = result
        if store:
            store(None)

    return _then(prepared, finish)


def reduce_scatter(
    state: State, sendbuf: Any, recvbuf: Any, counts: Sequence[int] | None, op: Op
) -> Prepared[Any]:
    """With no `counts` the parts are equal."""
    comm, in_place = state.intra, _is_in_place(sendbuf)
    spec, blocks = recvbuf if in_place else sendbuf, comm.size if counts is None else 1
    mine, (row, store) = outgoing(spec, blocks), incoming(recvbuf, blocks if in_place else 1)
    if counts is not None:
        counts = [count * buffers.datatype_of(spec)._open.length for count in counts]
    function = op._for_engine(mine, spec)
    if in_place:
        return _copied_to(row, store, reducing.reduce_scatter(comm, False, mine, function, counts))
    return _then(reducing.reduce_scatter(comm, False, mine, function, counts, row), store)


def scan(state: State, operation: Any, sendbuf: Any, recvbuf: Any, op: Op) -> Prepared[Any]:
    comm, spec = state.intra, recvbuf if _is_in_place(sendbuf) else sendbuf
    prepared: Prepared[Any] = operation(
        comm, False, mine := outgoing(spec), op._for_engine(mine, spec)
    )
    if operation is reducing.exscan and not comm.rank:
        return prepared
    row, store = incoming(recvbuf)
    if Layout.of(row) != Layout.of(mine):
        raise ValueError(f"the buffers differ: {Layout.of(mine)} and {Layout.of(row)}")
    return _copied_to(row, store, prepared)
