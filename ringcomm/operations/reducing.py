"""The collectives that reduce."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ringcomm import reductions
from ringcomm.algorithms.registry import Order
from ringcomm.algorithms.selection import must_widen, select
from ringcomm.engine import (
    Body,
    Call,
    Communicator,
    ComposedPlan,
    Plan,
    Prepared,
    Signature,
    split_evenly,
)
from ringcomm.operations import custom, fused, metrics, two_level
from ringcomm.operations.barriers import plan_barrier
from ringcomm.operations.checks import are_apart, check_integer, check_out, check_rank, with_labels
from ringcomm.operations.containers import CONTAINERS
from ringcomm.operations.conversion import compares_layouts, copied
from ringcomm.operations.data_movement import agree_on_parts
from ringcomm.operations.planning import ONE_WAY, Collective
from ringcomm.operations.precision import Precision, convert, is_direct, load, numbers, store
from ringcomm.reductions import Function, Op, ReduceOp
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY, Array

_NDARRAY = np.ndarray


class _Reducing:
    """What is decided for a reduction of arrays of one dtype and shape."""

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
        self.needs_barrier = keyed and collective in ONE_WAY
        self.precision: Precision | None = None
        """`None` for a function of the user's."""
        self.dtype: arrays.Dtype | None = None
        """That of the arrays that the plan runs on, if they need no converting or further work."""
        self.compares_layouts = rows is None and compares_layouts(comm, shape, dtype.itemsize)

        def sign(dtype: arrays.Dtype, name: str) -> Signature:
            counts, layout = rows and list(rows), arrays.Layout(dtype, shape)
            options = {
                "op": op,
                "root": root,
                "counts": counts,
                "deterministic": deterministic or None,
            }
            return Signature.of(collective, layout, **options, algorithm=name)

        if not isinstance(op, ReduceOp):
            self.algorithm = custom.choose(comm, collective, order, name)
            # A user's function gets the bytes as they were sent, so the byte order must agree.
            self.plan: Plan = ComposedPlan(comm, sign(dtype, self.algorithm.name))
            return
        widen = must_widen(collective, comm.topology, name, keyed)
        self.precision = Precision.of(op, dtype, widen, False)
        carried, nbytes = self.precision.carried, size * dtype.itemsize
        order = self.precision.order(deterministic, name)
        choice = select(collective, comm.topology, nbytes, order, name, keyed, carried.folds)
        terms = comm.rank + (collective == "scan") if collective.endswith("scan") else comm.size
        if not (self.precision.converts or self.compares_layouts):
            self.dtype = self.precision.given.dtype
        sizes = size if rows is None else tuple(count * math.prod(shape[1:]) for count in rows)
        divisor = terms if op is ReduceOp.AVG else 0
        whole = Collective(choice, sizes, self.root, in_place, carried, keyed, divisor=divisor)
        self.plan = two_level.plan(comm, sign(dtype.newbyteorder("="), choice.name), whole)

    def of_size(self, size: int) -> "_Reducing":
        """The same reduction, of a row of `size` elements."""
        same: _Reducing = self.comm.plans[_Reducing, *self._before, (size,), *self._after]
        return same

    def bind(
        self, op: Op, x: Any, source: Array, target: Array | None, result: Any
    ) -> Prepared[Any]:
        """Reduce `source` into `target`, which is `None` on a rank that gets no result."""
        plan, dtype = self.plan if x is source else with_labels(self.plan, x), self.dtype
        apart = target is source or target is None or are_apart(target, source)
        if apart and dtype is not None and source.flags.c_contiguous:
            if target is None and source.dtype is dtype:
                return plan, (source.ravel(), EMPTY), result, None
            if target is not None and source.dtype is dtype is target.dtype and target.flags.carray:
                return plan, (source.ravel(), target.ravel()), result, None
            if source.dtype.isnative and (target is None or is_direct(target)):
                into = EMPTY if target is None else numbers(target, dtype)
                return plan, (numbers(source, dtype), into), result, None
        return plan.composed, _work(self, op, x, source, target, apart), result, None


def _work(
    plan: _Reducing, op: Op, model: Any, source: Array, target: Array | None, apart: bool
) -> Body[None]:
    """For arrays that the plan cannot run on as they are."""
    comm = plan.comm

    async def by_function(call: Call) -> None:
        assert callable(op)
        chunks = np.split(source, np.cumsum(plan.rows[:-1])) if plan.rows else [source]
        reduced = await custom.run(comm, call, plan.algorithm, plan.root, op, chunks, model)
        if plan.needs_barrier:
            await comm.plans[plan_barrier, None, True].run(call, (EMPTY,))
        if target is not None and reduced is not None:
            target[...] = reduced.view(target.dtype)

    async def through_copies(call: Call) -> None:
        given = source if apart else await copied(call, source)
        if not plan.compares_layouts:
            return await _run_converted(call, plan, given, target)
        for part, into in await agree_on_parts(comm, call, given, target):
            await _run_converted(call, plan.of_size(part.size), part, into)
        return None

    return through_copies if plan.precision else by_function


async def _run_converted(call: Call, plan: _Reducing, source: Array, target: Array | None) -> None:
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
    await plan.plan.run(call, (mine, row))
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
    keyed: bool,
    x: Any,
    op: Op = "sum",
    out: Any = None,
    compress: str | None = None,
    deterministic: bool | None = None,
    algorithm: str | None = None,
) -> Prepared[Any]:
    if type(x) is _NDARRAY and type(op) is str and out is compress is None and x.flags.carray:
        plain = comm.plans[
            _Reducing, "all_reduce", x.dtype, x.shape, op, algorithm, deterministic, keyed, True
        ]
        if plain.dtype is x.dtype:  # with nothing to adapt, the rest would be a sixth of the call
            return plain.plan, (x.ravel(),), x, None
    elif type(x) is not _NDARRAY or compress is not None:
        if isinstance(x, metrics.NUMBERS) and out is compress is None:
            return metrics.of_number(comm, keyed, x, "all_reduce", op, None, algorithm)
        if not metrics.is_flat(x) and _returns_new(x, out):
            fused.check_compress(compress)

            def again(x: Any, out: Any) -> Any:
                return all_reduce(comm, keyed, x, op, out, compress, deterministic, algorithm)

            return metrics.prepare(comm, keyed, x, again, "all_reduce", op, None, algorithm)
        if compress is not None or isinstance(x, CONTAINERS):
            options = fused.Options(reductions.resolve(op), compress, deterministic, algorithm)
            return fused.all_reduce(comm, keyed, x, out, options)
    source = arrays.view(x, writable=(in_place := out is None or out is x))
    dtype, shape, given = source.dtype, source.shape, op if type(op) is str else custom.describe(op)
    plan: _Reducing = comm.plans[
        _Reducing, "all_reduce", dtype, shape, given, algorithm, deterministic, keyed, in_place
    ]
    if in_place:
        return plan.bind(op, x, source, source, x)
    return plan.bind(op, x, source, check_out(out, dtype, shape, x), out)


def reduce(
    comm: Communicator,
    keyed: bool,
    x: Any,
    root: int = 0,
    op: Op = "sum",
    out: Any = None,
    deterministic: bool | None = None,
    algorithm: str | None = None,
) -> Prepared[Any]:
    root = check_rank(comm, "root", root)
    if type(x) is not _NDARRAY and isinstance(x, metrics.METRICS) and _returns_new(x, out):
        again = partial(_reduce_arrays, comm, keyed, root, op, deterministic, algorithm)
        return metrics.prepare(comm, keyed, x, again, "reduce", op, root, algorithm)
    return _reduce_arrays(comm, keyed, root, op, deterministic, algorithm, x, out)


def _reduce_arrays(
    comm: Communicator,
    keyed: bool,
    root: int,
    op: Op,
    deterministic: bool | None,
    name: str | None,
    x: Any,
    out: Any,
) -> Prepared[Any]:
    is_root = comm.rank == root
    in_place = is_root and (out is None or out is x)
    source = arrays.view(x, writable=in_place)
    dtype, shape, given = source.dtype, source.shape, op if type(op) is str else custom.describe(op)
    target = source if in_place else check_out(out, dtype, shape, x) if is_root else None
    plan: _Reducing = comm.plans[
        _Reducing, "reduce", dtype, shape, given, name, deterministic, keyed, in_place, root
    ]
    return plan.bind(op, x, source, target, x if in_place else out if is_root else None)


def reduce_scatter(
    comm: Communicator,
    keyed: bool,
    x: Any,
    op: Op = "sum",
    counts: Sequence[int] | None = None,
    out: Any = None,
    deterministic: bool | None = None,
    algorithm: str | None = None,
) -> Prepared[Any]:
    source = arrays.view(x)
    dtype, given = source.dtype, op if type(op) is str else custom.describe(op)
    rows = counts if counts is None else tuple(check_integer("each of counts", n) for n in counts)
    found: tuple[_Reducing, arrays.Shape] = comm.plans[
        _plan_rows, dtype, source.shape, rows, given, algorithm, deterministic, keyed
    ]
    plan, shape = found
    target = np.empty(shape, dtype) if out is None else check_out(out, dtype, shape)
    return plan.bind(op, x, source, target, arrays.like(x, target) if out is None else out)


def _plan_rows(
    comm: Communicator,
    dtype: arrays.Dtype,
    shape: arrays.Shape,
    rows: tuple[int, ...] | None,
    op: ReduceOp | str | custom.Named,
    name: str | None,
    deterministic: bool | None,
    keyed: bool,
) -> tuple[_Reducing, arrays.Shape]:
    """The plan of a reduce-scatter, and the shape of this rank's result."""
    if not shape:
        raise ValueError("reduce_scatter splits the first axis, and a 0-d array has none")
    if rows is None:
        rows = tuple(split_evenly(shape[0], comm.size))
    elif len(rows) != comm.size or min(rows) < 0 or sum(rows) != shape[0]:
        text = f"counts={list(rows)} does not split {shape[0]} rows over {comm.size} ranks"
        raise ValueError(text)
    plan = _Reducing(
        comm, "reduce_scatter", dtype, shape, op, name, deterministic, keyed, rows=rows
    )
    return plan, (rows[comm.rank], *shape[1:])


def scan(
    comm: Communicator,
    keyed: bool,
    x: Any,
    op: Op = "sum",
    deterministic: bool | None = None,
    algorithm: str | None = None,
) -> Prepared[Any]:
    return _scan(comm, keyed, "scan", op, deterministic, algorithm, x)


def exscan(
    comm: Communicator,
    keyed: bool,
    x: Any,
    op: Op = "sum",
    deterministic: bool | None = None,
    algorithm: str | None = None,
) -> Prepared[Any]:
    return _scan(comm, keyed, "exscan", op, deterministic, algorithm, x)


def _scan(
    comm: Communicator,
    keyed: bool,
    name: str,
    op: Op,
    deterministic: bool | None,
    algorithm: str | None,
    x: Any,
    out: None = None,
) -> Prepared[Any]:
    if type(x) is not _NDARRAY and isinstance(x, metrics.METRICS):
        again = partial(_scan, comm, keyed, name, op, deterministic, algorithm)
        return metrics.prepare(comm, keyed, x, again, name, op, None, algorithm)
    source, is_exclusive = arrays.view(x), name == "exscan"
    dtype, shape = source.dtype, source.shape
    identity = _identity(reductions.resolve(op), dtype) if is_exclusive else None
    plan: _Reducing = comm.plans[
        _Reducing, name, dtype, shape, custom.describe(op), algorithm, deterministic, keyed
    ]
    result = arrays.like(x, target := np.empty(shape, dtype))
    if is_exclusive and not comm.rank:
        target[...] = identity
        return plan.bind(op, x, source, None, result)
    return plan.bind(op, x, source, target, result)


def _identity(op: ReduceOp | Function, dtype: arrays.Dtype) -> Any:
    if isinstance(op, ReduceOp):
        reductions.reduction(op, dtype)
        return reductions.identity(op, dtype)
    return custom.identity(op)
