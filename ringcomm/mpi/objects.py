"""The collectives on objects. Ranks get copies, and reduce them in the order of the ranks."""

from collections.abc import Callable
from functools import reduce
from typing import Any, cast

import numpy as np

from ringcomm.mpi.collectives import run
from ringcomm.mpi.constants import ERR_ROOT, PROC_NULL, ROOT
from ringcomm.mpi.job import CommBase, site
from ringcomm.mpi.ops import SUM, Function, Op
from ringcomm.mpi.pickling import pickle
from ringcomm.operations.shapes import Labelled
from ringcomm.support.arrays import EMPTY

_BYTE = EMPTY.dtype


def _encode(obj: Any) -> Any:
    """Floats, which most sums are, need no pickle. Python's have no axis, and numpy's have one."""
    if (kind := type(obj)) is float or kind is np.float64:
        return np.array(obj if kind is float else [obj])
    return np.frombuffer(pickle.dumps(obj), _BYTE)


def _decode(row: Any) -> Any:
    return pickle.loads(row.data) if row.itemsize == 1 else row[0] if row.ndim else row.item()


class ObjectCollectives(CommBase):
    def _share(
        self, collective: str, name: str, root: Any, objs: Any, senders: Any, op: object = None
    ) -> list[Any]:
        """Send `objs`, and return those of `senders`. Both go by the engine's chunks."""
        comm, found = self._open.comm, cast(Any, dict.fromkeys(senders))
        given = dict(zip(objs, map(_encode, objs.values()), strict=True))
        if collective == "all_to_all" and len(given) + len(found) < 2 * comm.size:
            nothing = dict.fromkeys(range(comm.size), EMPTY)
            given, found = nothing | given, dict.fromkeys(nothing)
        how: Labelled = comm.plans[Labelled, collective, name, root, None, False, None, op]
        run(how.prepare(given, found, found, None))
        return [*map(_decode, map(found.get, senders))]

    def _one_each(self, objs: Any) -> dict[int, Any]:
        peers = self._open.peers
        if len(objs := [None] * len(peers) if objs is None else list(objs)) != len(peers):
            raise ValueError(f"there are {len(objs)} objects for {len(peers)} ranks")
        return dict(zip(peers, objs, strict=True))

    def _from_other_root(self, name: str, objs: Callable[[], Any], root: int) -> Any:
        """On an intercommunicator, one group's root sends to each rank of the other group."""
        state, given = self._open, self._one_each(objs()) if root == ROOT else {}
        senders = [] if root in (ROOT, PROC_NULL) else [state.peer(root, ERR_ROOT)]
        return next(iter(self._share("all_to_all", name, None, given, senders)), None)

    def bcast(self, obj: Any, root: int = 0) -> Any:
        if (state := self._open).local:
            return self._from_other_root("bcast", lambda: [obj] * len(state.peers), root)
        if state.comm.rank != (root := state.peer(root, ERR_ROOT)):
            return self._share("broadcast", "bcast", root, {}, (0,))[0]
        how: Labelled = state.comm.plans[Labelled, "broadcast", "bcast", root, None, False]
        run(how.prepare({0: (row := _encode(obj))}, {}, None, None))
        return _decode(row)

    def scatter(self, sendobj: Any, root: int = 0) -> Any:
        if (state := self._open).local:
            return self._from_other_root("scatter", lambda: sendobj, root)
        rank, root = state.comm.rank, state.peer(root, ERR_ROOT)
        given = self._one_each(sendobj) if rank == root else {}
        return self._share("scatter", "scatter", root, given, (rank,))[0]

    def _gather(self, name: str, obj: Any, root: int, op: object = None) -> list[Any]:
        if (state := self._open).local:
            given = {} if root in (ROOT, PROC_NULL) else {state.peer(root, ERR_ROOT): obj}
            return self._share("all_to_all", name, None, given, state.peers if root == ROOT else ())
        senders = state.peers if state.comm.rank == (root := state.peer(root, ERR_ROOT)) else ()
        return self._share("gather", name, root, {state.comm.rank: obj}, senders, op)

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
        given = self._one_each(sendobj)
        return self._share("all_to_all", "alltoall", None, given, given)

    def reduce(self, sendobj: Any, op: Op | Function = SUM, root: int = 0) -> Any:
        name, function = _on_objects(op)
        objs = self._gather("reduce", sendobj, root, name)
        return reduce(function, objs) if objs else None

    def allreduce(self, sendobj: Any, op: Op | Function = SUM) -> Any:
        name, function = _on_objects(op)
        if (state := self._state or self._open).local:
            return reduce(function, self._allgather("allreduce", sendobj, name))
        comm, found = state.comm, dict.fromkeys(state.peers)
        how = comm.plans[Labelled, "all_gather", "allreduce", None, None, False, None, name]
        prepared = how.prepare({comm.rank: _encode(sendobj)}, found, found, None)
        prepared[0].complete(prepared, None, None, site())
        return reduce(function, map(_decode, found.values()))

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
