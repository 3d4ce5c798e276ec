"""The collectives of objects, each of which is a piece of bytes."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ringcomm import reductions
from ringcomm.engine import Communicator, Prepared
from ringcomm.operations import custom
from ringcomm.operations.checks import check_rank, one_each
from ringcomm.operations.shapes import Labelled
from ringcomm.support import objects
from ringcomm.support.arrays import EMPTY, Array
from ringcomm.support.iovec import IoVector

_BYTE = EMPTY.dtype


def _encode(obj: Any) -> Any:
    data = objects.pack(obj)
    return data if type(data) is IoVector else np.frombuffer(data, _BYTE)  # type: ignore[arg-type]


def _decode_all(found: dict[int, Array]) -> Any:
    return [objects.loads(each.data) for each in found.values()] or None


def _decode_one(found: dict[int, Array]) -> Any:
    (piece,) = found.values()
    return objects.loads(piece.data)


def broadcast_object(
    comm: Communicator, keyed: bool, obj: Any = None, root: int = 0, algorithm: str | None = None
) -> Prepared[Any]:
    return broadcast_as("broadcast_object", comm, keyed, obj, root, algorithm)


def broadcast_as(
    operation: str, comm: Communicator, keyed: bool, obj: Any, root: int, algorithm: str | None
) -> Prepared[Any]:
    """`broadcast_object` under the name of another `operation`."""
    root = check_rank(comm, "root", root)
    how: Labelled = comm.plans[Labelled, "broadcast", operation, root, algorithm, keyed]
    if comm.rank == root:
        return how.prepare({0: _encode(obj)}, {}, obj, None)
    found = {0: None}
    return how.prepare({}, found, found, _decode_one)


def all_gather_object(
    comm: Communicator, keyed: bool, obj: Any, algorithm: str | None = None
) -> Prepared[list[Any]]:
    return share(comm, keyed, "all_gather_object", obj, algorithm)


def share(
    comm: Communicator,
    keyed: bool,
    operation: str,
    obj: Any,
    algorithm: str | None = None,
    then: Callable[[list[Any]], Any] | None = None,
    op: object = None,
) -> Prepared[Any]:
    """`all_gather_object` under the name of another `operation`, whose result `then` makes."""
    how: Labelled = comm.plans[Labelled, "all_gather", operation, None, algorithm, keyed, None, op]
    found = dict.fromkeys(range(comm.size))
    finish = (lambda found: then(_decode_all(found))) if then else _decode_all
    return how.prepare({comm.rank: _encode(obj)}, found, found, finish)


def all_reduce_object(
    comm: Communicator, keyed: bool, obj: Any, op: Any = operator.add, algorithm: str | None = None
) -> Prepared[Any]:
    function, name = reductions.for_objects(op), custom.describe(op)
    return share(
        comm, keyed, "all_reduce_object", obj, algorithm, lambda each: reduce(function, each), name
    )


def gather_object(
    comm: Communicator, keyed: bool, obj: Any, root: int = 0, algorithm: str | None = None
) -> Prepared[list[Any] | None]:
    root = check_rank(comm, "root", root)
    how: Labelled = comm.plans[Labelled, "gather", "gather_object", root, algorithm, keyed]
    found = dict.fromkeys(range(comm.size * (comm.rank == root)))
    return how.prepare({comm.rank: _encode(obj)}, found, found, _decode_all)


def scatter_object(
    comm: Communicator,
    keyed: bool,
    objs: Sequence[Any] | None = None,
    root: int = 0,
    algorithm: str | None = None,
) -> Prepared[Any]:
    root = check_rank(comm, "root", root)
    given = one_each(comm, "objs", objs) if comm.rank == root else []
    how: Labelled = comm.plans[Labelled, "scatter", "scatter_object", root, algorithm, keyed]
    found = {comm.rank: None}
    return how.prepare(dict(enumerate(map(_encode, given))), found, found, _decode_one)
