"""A communicator's collective methods, on buffers and on objects."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ringcomm.engine import Prepared
from ringcomm.mpi import preparing
from ringcomm.mpi.buffers import blocks, datatype_of, outgoing, typed_vector, vector
from ringcomm.mpi.constants import PROC_NULL, ROOT
from ringcomm.mpi.job import site
from ringcomm.mpi.ops import SUM, Function, Op
from ringcomm.mpi.pickling import pickle
from ringcomm.mpi.requests import Request
from ringcomm.mpi.state import CommBase
from ringcomm.operations import barriers, object_collectives, reducing
from ringcomm.operations.shapes import Labelled
from ringcomm.support.arrays import EMPTY, Array

_BYTE = EMPTY.dtype


def run(prepared: Prepared[Any]) -> Any:
    return prepared[0].complete(prepared, None, None, site())


def start(prepared: Prepared[Any]) -> Request:
    return Request._of(prepared[0].detach(prepared, None, None, site()))


class Collectives(CommBase):
    def Barrier(self) -> None:
        run(barriers.barrier(self._open.comm, False))

    def Ibarrier(self) -> Request:
        return start(barriers.barrier(self._open.comm, False))

    def Bcast(self, buf: Any, root: int = 0) -> None:
        run(preparing.broadcast(self._open, buf, root))

    def Ibcast(self, buf: Any, root: int = 0) -> Request:
        return start(preparing.broadcast(self._open, buf, root))

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        run(preparing.gather(self._open, sendbuf, recvbuf, root))

    def Igather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        return start(preparing.gather(self._open, sendbuf, recvbuf, root))

    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        run(preparing.gather_v(self._open, sendbuf, recvbuf, root))

    def Igatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        return start(preparing.gather_v(self._open, sendbuf, recvbuf, root))

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        run(preparing.scatter(self._open, "Scatter", blocks, sendbuf, recvbuf, root))

    def Iscatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        return start(preparing.scatter(self._open, "Scatter", blocks, sendbuf, recvbuf, root))

    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        run(preparing.scatter(self._open, "Scatterv", vector, sendbuf, recvbuf, root))

    def Iscatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        return start(preparing.scatter(self._open, "Scatterv", vector, sendbuf, recvbuf, root))

    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        run(preparing.gather(self._open, sendbuf, recvbuf, None))

    def Iallgather(self, sendbuf: Any, recvbuf: Any) -> Request:
        return start(preparing.gather(self._open, sendbuf, recvbuf, None))

    def Allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        run(preparing.all_gather_v(self._open, sendbuf, recvbuf))

    def Iallgatherv(self, sendbuf: Any, recvbuf: Any) -> Request:
        return start(preparing.all_gather_v(self._open, sendbuf, recvbuf))

    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        run(preparing.all_to_all(self._open, "Alltoall", blocks, sendbuf, recvbuf))

    def Ialltoall(self, sendbuf: Any, recvbuf: Any) -> Request:
        return start(preparing.all_to_all(self._open, "Alltoall", blocks, sendbuf, recvbuf))

    def Alltoallv(self, sendbuf: Any, recvbuf: Any) -> None:
        run(preparing.all_to_all(self._open, "Alltoallv", vector, sendbuf, recvbuf))

    def Ialltoallv(self, sendbuf: Any, recvbuf: Any) -> Request:
        return start(preparing.all_to_all(self._open, "Alltoallv", vector, sendbuf, recvbuf))

    def Alltoallw(self, sendbuf: Any, recvbuf: Any) -> None:
        run(preparing.all_to_all(self._open, "Alltoallw", typed_vector, sendbuf, recvbuf))

    def Ialltoallw(self, sendbuf: Any, recvbuf: Any) -> Request:
        return start(preparing.all_to_all(self._open, "Alltoallw", typed_vector, sendbuf, recvbuf))

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> None:
        run(preparing.reduce(self._open, sendbuf, recvbuf, op, root))

    def Ireduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> Request:
        return start(preparing.reduce(self._open, sendbuf, recvbuf, op, root))

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        run(preparing.all_reduce(self._open, sendbuf, recvbuf, op))

    def Iallreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Request:
        return start(preparing.all_reduce(self._open, sendbuf, recvbuf, op))

    def Reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        run(preparing.reduce_scatter(self._open, sendbuf, recvbuf, None, op))

    def Ireduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Request:
        return start(preparing.reduce_scatter(self._open, sendbuf, recvbuf, None, op))

    def Reduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM
    ) -> None:
        run(self._reduce_scatter(sendbuf, recvbuf, recvcounts, op))

    def Ireduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM
    ) -> Request:
        return start(self._reduce_scatter(sendbuf, recvbuf, recvcounts, op))

    def Scan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        run(preparing.scan(self._open, reducing.scan, sendbuf, recvbuf, op))

    def Iscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Request:
        return start(preparing.scan(self._open, reducing.scan, sendbuf, recvbuf, op))

    def Exscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        run(preparing.scan(self._open, reducing.exscan, sendbuf, recvbuf, op))

    def Iexscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Request:
        return start(preparing.scan(self._open, reducing.exscan, sendbuf, recvbuf, op))

    def _reduce_scatter(self, sendbuf: Any, recvbuf: Any, counts: Any, op: Op) -> Prepared[Any]:
        if counts is None:
            mine = len(outgoing(recvbuf)) // datatype_of(recvbuf)._open.length
            counts = run(object_collectives.all_gather_object(self._open.intra, False, mine))
        return preparing.reduce_scatter(self._open, sendbuf, recvbuf, counts, op)

    # Objects. Every rank gets copies, even of its own, and reduces them in the order of the ranks.

    barrier = Barrier

    def _share(
        self,
        collective: str,
        name: str,
        root: int | None,
        objs: Mapping[int, Any],
        senders: Sequence[int],
        op: object = None,
    ) -> list[Any]:
        """Send `objs`, and return those of `senders`. Both go by the engine's chunks."""
        comm, found = self._open.comm, dict[int, Any].fromkeys(senders)
        given: dict[int, Array] = {}
        for chunk, obj in objs.items():
            given[chunk] = np.frombuffer(pickle.dumps(obj), _BYTE)
        if collective == "all_to_all" and len(given) + len(found) < 2 * comm.size:
            nothing = dict.fromkeys(range(comm.size), EMPTY)
            given, found = nothing | given, nothing | found
        how: Labelled = comm.plans[Labelled, collective, name, root, None, False, None, op]
        prepared: Prepared[Any] = how.prepare(given, found, None, None)
        prepared[0].complete(prepared, None, None, site())
        return [pickle.loads(found[chunk].data) for chunk in senders]

    def _one_each(self, objs: Any) -> dict[int, Any]:
        peers = self._open.peers
        if len(objs := [None] * len(peers) if objs is None else list(objs)) != len(peers):
            raise ValueError(f"there are {len(objs)} objects for {len(peers)} ranks")
        return dict(zip(peers, objs, strict=True))

    def _from_other_root(self, name: str, objs: Callable[[], Any], root: int) -> Any:
        """On an intercommunicator, one group's root sends to each rank of the other group."""
        state, given = self._open, self._one_each(objs()) if root == ROOT else {}
        senders = [] if root in (ROOT, PROC_NULL) else [state.peers[state.root(root)]]
        return next(iter(self._share("all_to_all", name, None, given, senders)), None)

    def bcast(self, obj: Any, root: int = 0) -> Any:
        if (state := self._open).local:
            return self._from_other_root("bcast", lambda: [obj] * len(state.peers), root)
        if state.comm.rank != (root := state.root(root)):
            return self._share("broadcast", "bcast", root, {}, (0,))[0]
        how: Labelled = state.comm.plans[Labelled, "broadcast", "bcast", root, None, False]
        run(how.prepare({0: np.frombuffer(data := pickle.dumps(obj), _BYTE)}, {}, None, None))
        return pickle.loads(data)

    def scatter(self, sendobj: Any, root: int = 0) -> Any:
        if (state := self._open).local:
            return self._from_other_root("scatter", lambda: sendobj, root)
        rank, root = state.comm.rank, state.root(root)
        given = self._one_each(sendobj) if rank == root else {}
        return self._share("scatter", "scatter", root, given, (rank,))[0]

    def _gather(self, name: str, obj: Any, root: int, op: object = None) -> list[Any]:
        if (state := self._open).local:
            given = {} if root in (ROOT, PROC_NULL) else {state.peers[state.root(root)]: obj}
            return self._share("all_to_all", name, None, given, state.peers if root == ROOT else ())
        rank, root = state.comm.rank, state.root(root)
        return self._share(
            "gather", name, root, {rank: obj}, state.peers if rank == root else (), op
        )

    def _allgather(self, name: str, obj: Any, op: object = None) -> list[Any]:
        if (state := self._open).local:
            given = dict.fromkeys(state.peers, obj)
            return self._share("all_to_all", name, None, given, state.peers)
        return self._share("all_gather", name, None, {state.comm.rank: obj}, state.peers, op)

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        return self._gather("gather", sendobj, root) or None

    def allgather(self, sendobj: Any) -> list[Any]:
        return self._allgather("allgather", sendobj)

    def alltoall(self, sendobj: Any) -> list[Any]:
        return self._share(
            "all_to_all", "alltoall", None, self._one_each(sendobj), self._open.peers
        )

    def reduce(self, sendobj: Any, op: Op | Function = SUM, root: int = 0) -> Any:
        name, function = _on_objects(op)
        objs = self._gather("reduce", sendobj, root, name)
        return reduce(function, objs) if objs else None

    def allreduce(self, sendobj: Any, op: Op | Function = SUM) -> Any:
        name, function = _on_objects(op)
        return reduce(function, self._allgather("allreduce", sendobj, name))

    def scan(self, sendobj: Any, op: Op | Function = SUM) -> Any:
        (name, function), rank = _on_objects(op), self._open.intra.rank
        return reduce(function, self._allgather("scan", sendobj, name)[: rank + 1])

    def exscan(self, sendobj: Any, op: Op | Function = SUM) -> Any:
        (name, function), rank = _on_objects(op), self._open.intra.rank
        objs = self._allgather("exscan", sendobj, name)[:rank]
        return reduce(function, objs) if objs else None


def _on_objects(op: Op | Function) -> tuple[str, Function]:
    """The name that the ranks compare, and the function."""
    return op._open[:2] if isinstance(op, Op) else (getattr(op, "__name__", "function"), op)
