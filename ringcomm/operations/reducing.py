"""The collectives that reduce."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ringcomm import reductions
from ringcomm.algorithms.registry import Order
from ringcomm.algorithms.selection import select
from ringcomm.engine import Body, Call, Communicator, Plan, Prepared, Signature, split_evenly
from ringcomm.operations import custom, fused, metrics, two_level
from ringcomm.operations.checks import check_integer, check_out, check_rank
from ringcomm.operations.conversion import compares_layouts, copied
from ringcomm.operations.data_movement import agree_on_parts
from ringcomm.operations.planning import Collective
from ringcomm.operations.precision import Precision, convert, is_direct, load, numbers, store
from ringcomm.reductions import Function, Op, ReduceOp
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY, Array

_NAMED = str, ReduceOp


class _ReducingPlan(Plan):
    def __init__(
        self,
        comm: Communicator,
        collective: str,
        dtype: arrays.Dtype,
        shape: arrays.Shape,
        given: ReduceOp | str | custom.Named,
        name: str | None,
        deterministic: bool | None,
        keyed: bool,
        in_place: bool = False,
        root: int | None = None,
        rows: tuple[int, ...] | None = None,
    ) -> None:
        self._before = collective, dtype
        self._after = given, name, deterministic, keyed, in_place, root
        deterministic = comm.deterministic if deterministic is None else deterministic
        order, size = Order.LEFT_FOLD if deterministic else Order.ANY, math.prod(shape)
        op = given if isinstance(given, custom.Named) else reductions.resolve(given)
        self.comm, self.root, self.rows = comm, root or 0, rows
        self.precision: Precision | None = None
        """`None` for a function of the user's."""
        self.dtype: arrays.Dtype | None = None
        """That of the arrays that the plan runs on, if they need no converting or further work."""
        self.divisor = 0
        """For the average of a scan, which the executors do not know to divide by."""
        self.compares_layouts = rows is None and compares_layouts(comm, shape, dtype.itemsize)
        executors: tuple[Any, ...] = ()
        if isinstance(op, ReduceOp):
            self.precision = Precision.of(op, dtype, deterministic, False)
            choice = select(collective, comm.topology, size * dtype.itemsize, order, name, keyed)
            name, carried = choice.name, self.precision.carried
            if op is ReduceOp.AVG and collective.endswith("scan"):
                self.divisor = comm.rank + (collective == "scan")
            if not (self.precision.converts or self.divisor or self.compares_layouts):
                self.dtype = self.precision.given.dtype
            sizes = size if rows is None else [count * math.prod(shape[1:]) for count in rows]
            whole = Collective(comm, choice, sizes, self.root, in_place, carried)
            executors = two_level.executors(whole)
            dtype = dtype.newbyteorder("=")
        else:  # a user's function gets the bytes as they were sent, so the byte order must agree
            self.algorithm = custom.choose(comm, collective, order, name)
            name = self.algorithm.name
        signature = Signature.of(
            collective,
            arrays.Layout(dtype, shape),
            op=op,
            root=root,
            counts=rows and list(rows),
            deterministic=deterministic or None,
            algorithm=name,
        )
        super().__init__(comm, signature, *executors)

    def of_size(self, size: int) -> "_ReducingPlan":
        """The same for a row of `size` elements."""
        plan: _ReducingPlan = self.comm.plans[_ReducingPlan, *self._before, (size,), *self._after]
        return plan


def _bind(
    plan: _ReducingPlan,
    op: Op,
    model: Any,
    source: Array,
    target: Array | None,
    result: Any,
    key: str | None,
    timeout: float | None,
) -> Prepared[Any]:
    """Reduce `source` into `target`, which is `None` on a rank that gets no result."""
    apart = target is None or target is source or not np.may_share_memory(target, source)
    dtype, into = plan.dtype, source if target is None else target
    if apart and dtype is not None and source.flags.c_contiguous and into.flags.c_contiguous:
        if source.dtype is dtype is into.dtype:
            rows = source.ravel(), EMPTY if target is None else into.ravel()
            return plan, rows, result, key, timeout
        if source.dtype.isnative and into.dtype.isnative:
            rows = numbers(source, dtype), EMPTY if target is None else numbers(into, dtype)
            return plan, rows, result, key, timeout
    return plan, _work(plan, op, model, source, target, result, apart), None, key, timeout


def _work(
    plan: _ReducingPlan,
    op: Op,
    model: Any,
    source: Array,
    target: Array | None,
    result: Any,
    apart: bool,
) -> Body[Any]:
    """For arrays that the plan cannot run on as they are."""

    async def by_function(call: Call) -> Any:
        assert callable(op)
        chunks = np.split(source, np.cumsum(plan.rows[:-1])) if plan.rows else [source]
        reduced = await custom.run(plan.comm, call, plan.algorithm, plan.root, op, chunks, model)
        if target is not None and reduced is not None:
            target[...] = reduced.view(target.dtype)
        return result

    async def through_copies(call: Call) -> Any:
        given = source if apart else await copied(call, source)
        if not plan.compares_layouts:
            await _run_converted(call, plan, given, target)
            return result
        for part, into in await agree_on_parts(plan.comm, call, given, target):
            await _run_converted(call, plan.of_size(part.size), part, into)
        return result

    return through_copies if plan.precision else by_function


async def _run_converted(
    call: Call, plan: _ReducingPlan, source: Array, target: Array | None
) -> None:
    """`target` is `source`, or else does not overlap it."""
    precision = plan.precision
    assert precision
    mine = row = await load(call, source, precision.given.dtype)
    if precision.converts:
        room = np.empty(len(row), precision.carried.dtype)
        mine = row = await convert(call, precision.encode, row, room)
    in_target = target is not None and is_direct(target) and not precision.converts
    if target is None:
        row = EMPTY
    elif target is not source:
        dtype = precision.carried.dtype
        row = numbers(target, dtype) if in_target else np.empty(target.size, dtype)
    await call.run(plan, (mine, row))
    if plan.divisor:
        with np.errstate(all="ignore"):
            precision.carried.divide(row, plan.divisor)
    if target is not None and not in_target:
        if precision.converts:
            room = np.empty(len(row), precision.given.dtype)
            row = await convert(call, precision.decode, row, room)
        await store(call, target, row)


def _returns_new(x: Any, out: Any) -> bool:
    """For a scalar or a container. A numpy scalar may also be reduced into a 0-d `out`."""
    if out is not None and not isinstance(x, np.generic):
        raise TypeError(f"out= is for arrays: the result for this {type(x).__name__} is returned")
    return out is None


def all_reduce(
    comm: Communicator,
    x: Any,
    op: Op = "sum",
    *,
    out: Any = None,
    compress: str | None = None,
    deterministic: bool | None = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[Any]:
    """Reduce `x` over all ranks, in place or into `out`, and return that.

    `x` may be a list or dict of arrays, which are reduced as one call. For a scalar, or for lists
    and dicts that nest or hold scalars, new ones are returned. `compress="bf16"` sends float32 as
    bfloat16. Cancelling this, as any collective, fails the group on every rank.
    """
    keyed = key is not None
    if type(x) is np.ndarray and type(op) in _NAMED and out is compress is None and x.flags.carray:
        plan = comm.plans[
            _ReducingPlan, "all_reduce", x.dtype, x.shape, op, algorithm, deterministic, keyed, True
        ]
        if plan.dtype is x.dtype:  # there is nothing to adapt or convert
            return plan, (x.ravel(),), x, key, timeout
    if isinstance(x, metrics.NUMBERS) and out is compress is None:
        return metrics.of_number(comm, x, "all_reduce", op, None, algorithm, key, timeout)
    if not metrics.is_flat(x) and _returns_new(x, out):
        fused.check_compress(compress)
        again = partial(all_reduce, op=op, compress=compress, deterministic=deterministic)
        return metrics.prepare(comm, x, again, "all_reduce", op, None, algorithm, key, timeout)
    if compress is not None or isinstance(x, metrics.CONTAINERS):
        options = fused.Options(reductions.resolve(op), compress, deterministic, algorithm)
        return fused.all_reduce(comm, x, out, options, key, timeout)
    in_place = out is None or out is x
    source = arrays.view(x, writable=in_place)
    target = source if in_place else check_out(out, source.dtype, source.shape)
    description = source.dtype, source.shape, custom.describe(op), algorithm, deterministic, keyed
    plan = comm.plans[_ReducingPlan, "all_reduce", *description, in_place]
    return _bind(plan, op, x, source, target, x if in_place else out, key, timeout)


def reduce(
    comm: Communicator,
    x: Any,
    root: int = 0,
    op: Op = "sum",
    *,
    out: Any = None,
    deterministic: bool | None = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[Any]:
    """As `all_reduce` on `root`. Elsewhere `x` and `out` are untouched, and this is `None`."""
    root = check_rank(comm, "root", root)
    if type(x) is not np.ndarray and isinstance(x, metrics.METRICS) and _returns_new(x, out):
        again = partial(reduce, root=root, op=op, deterministic=deterministic)
        return metrics.prepare(comm, x, again, "reduce", op, root, algorithm, key, timeout)
    is_root = comm.rank == root
    in_place = is_root and (out is None or out is x)
    source = arrays.view(x, writable=in_place)
    dtype, shape, given = source.dtype, source.shape, op if type(op) is str else custom.describe(op)
    target = source if in_place else check_out(out, dtype, shape) if is_root else None
    description = dtype, shape, given, algorithm, deterministic, key is not None
    plan = comm.plans[_ReducingPlan, "reduce", *description, in_place, root]
    result = x if in_place else out if is_root else None
    return _bind(plan, op, x, source, target, result, key, timeout)


def reduce_scatter(
    comm: Communicator,
    x: Any,
    op: Op = "sum",
    *,
    counts: Sequence[int] | None = None,
    out: Any = None,
    deterministic: bool | None = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[Any]:
    """This rank's rows of the reduction: `counts[rank]` of them, or as `np.array_split` cuts."""
    source = arrays.view(x)
    dtype, given = source.dtype, op if type(op) is str else custom.describe(op)
    rows = counts if counts is None else tuple(check_integer("each of counts", n) for n in counts)
    plan, shape = comm.plans[
        _plan_rows, dtype, source.shape, rows, given, algorithm, deterministic, key is not None
    ]
    target = np.empty(shape, dtype) if out is None else check_out(out, dtype, shape)
    result = arrays.like(x, target) if out is None else out
    return _bind(plan, op, x, source, target, result, key, timeout)


def _plan_rows(
    comm: Communicator,
    dtype: arrays.Dtype,
    shape: arrays.Shape,
    rows: tuple[int, ...] | None,
    op: ReduceOp | str | custom.Named,
    name: str | None,
    deterministic: bool | None,
    keyed: bool,
) -> tuple[_ReducingPlan, arrays.Shape]:
    """The plan of a reduce-scatter, and the shape of this rank's result."""
    if not shape:
        raise ValueError("reduce_scatter splits the first axis, and a 0-d array has none")
    if rows is None:
        rows = tuple(split_evenly(shape[0], comm.size))
    elif len(rows) != comm.size or min(rows) < 0 or sum(rows) != shape[0]:
        text = f"counts={list(rows)} does not split {shape[0]} rows over {comm.size} ranks"
        raise ValueError(text)
    plan = _ReducingPlan(
        comm, "reduce_scatter", dtype, shape, op, name, deterministic, keyed, rows=rows
    )
    return plan, (rows[comm.rank], *shape[1:])


def scan(
    comm: Communicator,
    x: Any,
    op: Op = "sum",
    *,
    deterministic: bool | None = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[Any]:
    """A new array or scalar: the reduction over the ranks up to and including this one."""
    return _scan(comm, x, op, "scan", deterministic, algorithm, key, timeout)


def exscan(
    comm: Communicator,
    x: Any,
    op: Op = "sum",
    *,
    deterministic: bool | None = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[Any]:
    """As `scan`, over the ranks before this one; on rank 0, the op's identity."""
    return _scan(comm, x, op, "exscan", deterministic, algorithm, key, timeout)


def _scan(
    comm: Communicator,
    x: Any,
    op: Op,
    name: str,
    deterministic: bool | None,
    algorithm: str | None,
    key: str | None,
    timeout: float | None,
) -> Prepared[Any]:
    if type(x) is not np.ndarray and isinstance(x, metrics.METRICS):
        again = partial(_scan, op=op, name=name, deterministic=deterministic)
        return metrics.prepare(comm, x, again, name, op, None, algorithm, key, timeout)
    source, is_exclusive = arrays.view(x), name == "exscan"
    dtype, shape = source.dtype, source.shape
    identity = _identity(reductions.resolve(op), dtype) if is_exclusive else None
    description = dtype, shape, custom.describe(op), algorithm, deterministic, key is not None
    plan = comm.plans[_ReducingPlan, name, *description]
    result = arrays.like(x, target := np.empty(shape, dtype))
    if is_exclusive and not comm.rank:
        target[...] = identity
        return _bind(plan, op, x, source, None, result, key, timeout)
    return _bind(plan, op, x, source, target, result, key, timeout)


def _identity(op: ReduceOp | Function, dtype: arrays.Dtype) -> Any:
    if isinstance(op, ReduceOp):
        reductions.reduction(op, dtype)
        return reductions.identity(op, dtype)
    return custom.identity(op)
