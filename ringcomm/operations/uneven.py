"""The collectives whose pieces may differ in shape: arrays first, then objects."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ringcomm.engine.call import Call
from ringcomm.engine.context import Context
from ringcomm.operations.common import check_rank
from ringcomm.operations.ragged import exchange, route
from ringcomm.support import arrays, objects
from ringcomm.support.arrays import Array


def _one_each(context: Context, name: str, pieces: Any) -> list[Any]:
    if not hasattr(pieces, "__len__") or isinstance(pieces, str | Mapping):
        raise TypeError(f"{name} must be a list with an entry for each rank, not {pieces!r:.40}")
    if len(pieces) != context.size:
        raise ValueError(f"{name} has {len(pieces)} entries for {context.size} ranks")
    if isinstance(pieces, np.ndarray):
        return [pieces[rank, ...] for rank in range(context.size)]
    return list(pieces)


def _everyone(context: Context, root: int | None = None) -> dict[int, None]:
    """Every rank's piece is wanted, unless there is a `root` and this is not it."""
    return dict.fromkeys(range(context.size) if root in (None, context.rank) else ())


def _apart_from(targets: Sequence[Array], pieces: list[Any]) -> dict[int, Array]:
    """The pieces by rank, as copies where they overlap a target."""
    sources = dict(enumerate(map(arrays.view, pieces)))
    # Pieces are often rows of one array, and then one look at that settles it.
    ours, theirs = _wholes(sources.values()), _wholes(targets)
    if any(itertools.starmap(np.may_share_memory, itertools.product(ours, theirs))):
        for rank, source in sources.items():
            if any(np.may_share_memory(target, source) for target in targets):
                sources[rank] = source.copy()
    return sources


def _wholes(parts: Iterable[Array]) -> Iterable[Array]:
    wholes = [each.base if type(each.base) is np.ndarray else each for each in parts]
    return {id(whole): whole for whole in wholes}.values()


async def all_gather_v(
    call: Call,
    x: Any,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> list[Any]:
    """Every rank's `x`, as a list. The shapes may differ."""
    context, source = call.context, arrays.view(x)
    way = route(context, "all_gather", "all_gather_v", None, algorithm, source.dtype)
    results = await exchange(call, way, {context.rank: source}, _everyone(context), key, timeout)
    return [arrays.like(x, result) for result in results]


async def gather_v(
    call: Call,
    x: Any,
    root: int = 0,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> list[Any] | None:
    """As `all_gather_v` on `root`; `None` elsewhere."""
    context, source = call.context, arrays.view(x)
    root = check_rank(context, "root", root)
    way = route(context, "gather", "gather_v", root, algorithm, source.dtype)
    wanted = _everyone(context, root)
    results = await exchange(call, way, {context.rank: source}, wanted, key, timeout)
    return [arrays.like(x, result) for result in results] or None


async def scatter(
    call: Call,
    pieces: Any,
    root: int = 0,
    *,
    out: Any = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Any:
    """The root's `pieces[rank]`. The shapes may differ. Off the root, pass `None`."""
    context = call.context
    root = check_rank(context, "root", root)
    given = _one_each(context, "pieces", pieces) if context.rank == root else []
    target = None if out is None else arrays.view(out, writable=True)
    sources = _apart_from([] if target is None else [target], given)
    way = route(context, "scatter", "scatter", root, algorithm)
    (result,) = await exchange(call, way, sources, {context.rank: target}, key, timeout)
    return arrays.like(given[root] if given else None, result) if out is None else out


async def all_to_all(
    call: Call,
    pieces: Any,
    *,
    out: Any = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> list[Any]:
    """A list whose entry `r` is rank `r`'s `pieces[rank]`. The shapes may differ."""
    context = call.context
    given = _one_each(context, "pieces", pieces)
    outs = [] if out is None else _one_each(context, "out", out)
    targets = [arrays.view(each, writable=True) for each in outs]
    sources = _apart_from(targets, given)
    dtypes = {source.dtype for source in sources.values()}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    way = route(context, "all_to_all", "all_to_all", None, algorithm, dtype)
    wanted = dict(enumerate(targets)) or _everyone(context)
    results = await exchange(call, way, sources, wanted, key, timeout)
    if out is None:
        return [arrays.like(given[0], result) for result in results]
    return out if isinstance(out, list) else outs


async def broadcast_object(
    call: Call,
    obj: Any = None,
    root: int = 0,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Any:
    """The root's `obj`: plain data, arrays included. Nothing is ever pickled."""
    root = check_rank(call.context, "root", root)
    way = route(call.context, "broadcast", "broadcast_object", root, algorithm)
    if call.context.rank == root:
        await exchange(call, way, {0: objects.encode(obj)}, {}, key, timeout)
        return obj
    return objects.decode((await exchange(call, way, {}, {0: None}, key, timeout))[0])


async def all_gather_object(
    call: Call,
    obj: Any,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> list[Any]:
    """Every rank's `obj`, as a list."""
    return await share(call, "all_gather_object", obj, algorithm, key, timeout)


async def share(
    call: Call,
    operation: str,
    obj: Any,
    algorithm: str | None,
    key: str | None,
    timeout: float | None,
) -> list[Any]:
    """`all_gather_object` under the name of another `operation`."""
    context = call.context
    way = route(context, "all_gather", operation, None, algorithm)
    mine = {context.rank: objects.encode(obj)}
    results = await exchange(call, way, mine, _everyone(context), key, timeout)
    return [objects.decode(result) for result in results]


async def gather_object(
    call: Call,
    obj: Any,
    root: int = 0,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> list[Any] | None:
    """As `all_gather_object` on `root`; `None` elsewhere."""
    context = call.context
    root = check_rank(context, "root", root)
    way = route(context, "gather", "gather_object", root, algorithm)
    mine = {context.rank: objects.encode(obj)}
    results = await exchange(call, way, mine, _everyone(context, root), key, timeout)
    return [objects.decode(result) for result in results] or None


async def scatter_object(
    call: Call,
    objs: Sequence[Any] | None = None,
    root: int = 0,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Any:
    """The root's `objs[rank]`. Off the root, pass `None`."""
    context = call.context
    root = check_rank(context, "root", root)
    given = _one_each(context, "objs", objs) if context.rank == root else []
    way = route(context, "scatter", "scatter_object", root, algorithm)
    sources = {rank: objects.encode(obj) for rank, obj in enumerate(given)}
    (result,) = await exchange(call, way, sources, {context.rank: None}, key, timeout)
    return objects.decode(result)
