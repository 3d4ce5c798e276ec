"""The collectives whose pieces are arrays that may differ in shape."""

from functools import partial
from operator import attrgetter
from typing import Any

from ringcomm.engine import Communicator, Prepared
from ringcomm.operations.checks import check_rank, one_each
from ringcomm.operations.shapes import Labelled
from ringcomm.support import arrays, overlap
from ringcomm.support.array_labels import shard_labels
from ringcomm.support.arrays import Array

_DTYPE = attrgetter("dtype")


def _like(model: Any, found: dict[int, Array]) -> list[Any] | None:
    like = arrays.to_tensor if arrays.is_tensor(model) else arrays.to_numpy
    return [*map(like, found.values())] or None


def all_gather_v(
    comm: Communicator, keyed: bool, x: Any, algorithm: str | None = None
) -> Prepared[Any]:
    source, found = arrays.view(x), dict.fromkeys(range(comm.size))
    labels = None if x is source else shard_labels(x, ragged=True)
    how: Labelled = comm.plans[
        Labelled, "all_gather", "all_gather_v", None, algorithm, keyed, source.dtype, None, labels
    ]
    return how.prepare({comm.rank: source}, found, found, partial(_like, x))


def gather_v(
    comm: Communicator, keyed: bool, x: Any, root: int = 0, algorithm: str | None = None
) -> Prepared[Any]:
    source, root = arrays.view(x), check_rank(comm, "root", root)
    found = dict.fromkeys(range(comm.size * (comm.rank == root)))
    labels = None if x is source else shard_labels(x, ragged=True)
    how: Labelled = comm.plans[
        Labelled, "gather", "gather_v", root, algorithm, keyed, source.dtype, None, labels
    ]
    return how.prepare({comm.rank: source}, found, found, partial(_like, x))


def scatter(
    comm: Communicator,
    keyed: bool,
    pieces: Any,
    root: int = 0,
    out: Any = None,
    algorithm: str | None = None,
) -> Prepared[Any]:
    root, me = check_rank(comm, "root", root), comm.rank
    given = one_each(comm, "pieces", pieces) if me == root else ()
    sources = arrays.views(given) if given else {}
    how: Labelled = comm.plans[Labelled, "scatter", "scatter", root, algorithm, keyed]
    if out is not None:
        return how.prepare(sources, {me: arrays.view(out, writable=True)}, out, None)
    found: dict[int, Any] = {me: None}
    model = given[root] if given else None
    return how.prepare(sources, found, found, lambda found: arrays.like(model, found[me]))


def all_to_all(
    comm: Communicator, keyed: bool, pieces: Any, out: Any = None, algorithm: str | None = None
) -> Prepared[Any]:
    given = one_each(comm, "pieces", pieces)
    sources = arrays.views(given)
    dtypes = {*map(_DTYPE, sources.values())}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    how: Labelled = comm.plans[Labelled, "all_to_all", "all_to_all", None, algorithm, keyed, dtype]
    if out is None:
        found = dict.fromkeys(sources)
        return how.prepare(sources, found, found, partial(_like, given[0]))
    outs = one_each(comm, "out", out)
    targets = arrays.views(outs, writable=True)
    overlap.check_apart(targets.values())
    return how.prepare(sources, targets, out if isinstance(out, list) else outs, None)
