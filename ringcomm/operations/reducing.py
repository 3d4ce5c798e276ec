"""The collectives that reduce."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ringcomm import reductions
from ringcomm.algorithms.registry import Algorithm, Order
from ringcomm.algorithms.selection import choose
from ringcomm.engine.call import Call, Spec
from ringcomm.engine.context import Context
from ringcomm.engine.schedule import Schedule, split_evenly
from ringcomm.operations import custom, fused
from ringcomm.operations.common import check_integer, check_out, check_rank, lay_out
from ringcomm.operations.numeric import Precision, is_direct, numbers, store
from ringcomm.reductions import Function, Op, ReduceOp
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY, Array


class _Request(NamedTuple):
    """All that a reduction's recipe depends on."""

    collective: str
    dtype: arrays.Dtype
    shape: arrays.Shape
    op: Op
    algorithm: str | None
    deterministic: bool | None
    in_place: bool = False
    root: int | None = None
    rows: tuple[int, ...] | None = None


class _Recipe(NamedTuple):
    spec: Spec
    algorithm: Algorithm
    op: ReduceOp | Function
    precision: Precision | None = None
    """`None`, like `schedule`, for a function of the user's."""
    schedule: Schedule | None = None


def _recipe(context: Context, request: _Request) -> _Recipe:
    op = reductions.resolve(request.op)
    if isinstance(op, ReduceOp) and request in context.cache:
        cached: _Recipe = context.cache[request]
        return cached
    collective, dtype, shape, _, name, deterministic, in_place, root, rows = request
    if deterministic is None:
        deterministic = context.deterministic
    order = Order.LEFT_FOLD if deterministic else Order.ANY
    size = math.prod(shape)
    if isinstance(op, ReduceOp):
        precision = Precision.of(op, dtype, deterministic, False)
        algorithm = choose(collective, context.topology, size * dtype.itemsize, order, name)
    else:
        algorithm = custom.choose(context, collective, order, name)
    spec = Spec.of(
        collective,
        # A user's function gets the bytes as they were sent, so there the byte order must agree.
        arrays.Layout(dtype.newbyteorder("=") if isinstance(op, ReduceOp) else dtype, shape),
        op=op if isinstance(op, ReduceOp) else custom.name_of(op),
        root=root,
        counts=rows and list(rows),
        deterministic=deterministic or None,
        algorithm=algorithm.name,
    )
    if not isinstance(op, ReduceOp):
        return _Recipe(spec, algorithm, op)
    sizes = size if rows is None else [count * math.prod(shape[1:]) for count in rows]
    schedule = lay_out(
        context, algorithm, sizes, root=root or 0, in_place=in_place, reduction=precision.carried
    )
    recipe = _Recipe(spec, algorithm, op, precision, schedule)
    context.remember(request, recipe)
    return recipe


async def _run(
    call: Call,
    request: _Request,
    source: Array,
    target: Array | None,
    key: str | None,
    timeout: float | None,
    model: Any,
) -> None:
    """Reduce `source` into `target`, which is `None` on a rank that gets no result."""
    spec, algorithm, op, precision, schedule = _recipe(call.context, request)
    with call.collective(spec, key, timeout):
        if not isinstance(op, ReduceOp):
            chunks = np.split(source, np.cumsum(request.rows[:-1])) if request.rows else [source]
            result = await custom.run(call, algorithm, request.root or 0, op, chunks, model)
            if target is not None and result is not None:
                target[...] = result.view(target.dtype)
            return
        assert precision
        assert schedule
        mine = precision.encode(numbers(source, precision.given.dtype))
        direct = target is not None and is_direct(target) and not precision.converts
        if request.in_place:
            row = mine
        elif target is None:
            row = EMPTY
        elif direct := direct and not np.may_share_memory(target, source):
            row = numbers(target, schedule.dtype)
        else:
            row = np.empty(target.size, schedule.dtype)
        await call.run(schedule, (mine, row))
        if op is ReduceOp.AVG and request.collective.endswith("scan") and target is not None:
            count = call.context.rank + (request.collective == "scan")
            with np.errstate(all="ignore"):
                precision.carried.divide(row, count)
        if target is not None and not direct:
            store(target, precision.decode(row))


async def all_reduce(
    call: Call,
    x: Any,
    op: Op = "sum",
    *,
    out: Any = None,
    compress: str | None = None,
    deterministic: bool | None = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Any:
    """Reduce `x` over all ranks, in place or into `out`, and return that.

    `x` may be a list or dict of arrays, which are reduced as one call. `compress="bf16"` sends
    float32 as bfloat16. Cancelling this, as any collective, fails the group on every rank.
    """
    if compress is not None or (
        type(x) is not np.ndarray and isinstance(x, list | tuple | Mapping)
    ):
        options = fused.Options(reductions.resolve(op), compress, deterministic, algorithm)
        return await fused.all_reduce(call, x, out, options, key, timeout)
    in_place = out is None or out is x
    source = target = arrays.view(x, writable=in_place)
    fields = "all_reduce", source.dtype, source.shape, op, algorithm, deterministic, in_place
    if in_place and source.flags.c_contiguous and type(op) in (str, ReduceOp):
        # The commonest call of all, with nothing to convert and its recipe at hand.
        recipe = call.context.cache.get((*fields, None, None))
        if recipe and recipe.schedule.dtype is source.dtype:
            with call.collective(recipe.spec, key, timeout):
                await call.run(recipe.schedule, (source.ravel(),))
            return x
    if not in_place:
        target = check_out(out, source.dtype, source.shape)
    await _run(call, _Request(*fields), source, target, key, timeout, x)
    return x if in_place else out


async def reduce(
    call: Call,
    x: Any,
    root: int = 0,
    op: Op = "sum",
    *,
    out: Any = None,
    deterministic: bool | None = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Any:
    """As `all_reduce` on `root`. Elsewhere `x` and `out` are untouched, and this is `None`."""
    root = check_rank(call.context, "root", root)
    is_root = call.context.rank == root
    in_place = is_root and (out is None or out is x)
    source = arrays.view(x, writable=in_place)
    target = source if in_place else check_out(out, source.dtype, source.shape) if is_root else None
    request = _Request(
        "reduce", source.dtype, source.shape, op, algorithm, deterministic, in_place, root
    )
    await _run(call, request, source, target, key, timeout, x)
    return x if in_place else out if is_root else None


async def reduce_scatter(
    call: Call,
    x: Any,
    op: Op = "sum",
    *,
    counts: Sequence[int] | None = None,
    out: Any = None,
    deterministic: bool | None = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Any:
    """This rank's rows of the reduction: `counts[rank]` of them, or as `np.array_split` cuts."""
    context, source = call.context, arrays.view(x)
    rows = _rows(source, counts, context.size)
    shape = rows[context.rank], *source.shape[1:]
    target = np.empty(shape, source.dtype) if out is None else check_out(out, source.dtype, shape)
    request = _Request(
        "reduce_scatter", source.dtype, source.shape, op, algorithm, deterministic, rows=rows
    )
    await _run(call, request, source, target, key, timeout, x)
    return arrays.like(x, target) if out is None else out


def _rows(source: Array, counts: Sequence[int] | None, ranks: int) -> tuple[int, ...]:
    if not source.ndim:
        raise ValueError("reduce_scatter splits the first axis, and a 0-d array has none")
    if counts is None:
        return tuple(split_evenly(len(source), ranks))
    rows = tuple(check_integer("each of counts", count) for count in counts)
    if len(rows) != ranks or min(rows) < 0 or sum(rows) != len(source):
        raise ValueError(
            f"counts={list(rows)} does not split {len(source)} rows over {ranks} ranks"
        )
    return rows


async def scan(
    call: Call,
    x: Any,
    op: Op = "sum",
    *,
    deterministic: bool | None = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Any:
    """A new array: the reduction over the ranks up to and including this one."""
    source = arrays.view(x)
    target = np.empty(source.shape, source.dtype)
    request = _Request("scan", source.dtype, source.shape, op, algorithm, deterministic)
    await _run(call, request, source, target, key, timeout, x)
    return arrays.like(x, target)


async def exscan(
    call: Call,
    x: Any,
    op: Op = "sum",
    *,
    deterministic: bool | None = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Any:
    """A new array: the reduction over the ranks before this one; on rank 0, the op's identity."""
    source = arrays.view(x)
    target = np.empty(source.shape, source.dtype)
    identity = _identity(reductions.resolve(op), source.dtype)
    request = _Request("exscan", source.dtype, source.shape, op, algorithm, deterministic)
    await _run(call, request, source, target if call.context.rank else None, key, timeout, x)
    if not call.context.rank:
        target[...] = identity
    return arrays.like(x, target)


def _identity(op: ReduceOp | Function, dtype: arrays.Dtype) -> Any:
    if isinstance(op, ReduceOp):
        reductions.reduction(op, dtype)
        return reductions.identity(op, dtype)
    if (identity := getattr(op, "identity", None)) is None:
        raise ValueError("exscan needs an identity for rank 0: give the op an `identity` attribute")
    return identity
