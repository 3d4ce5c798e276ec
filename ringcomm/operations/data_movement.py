"""The collectives that move arrays whose shape every rank knows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ringcomm.algorithms.selection import select
from ringcomm.engine import Call, Communicator, Plan, Prepared, Signature, digest
from ringcomm.operations import metrics, two_level
from ringcomm.operations.checks import are_apart, check_out, check_rank, with_labels
from ringcomm.operations.containers import CONTAINERS, flatten
from ringcomm.operations.conversion import blocks, compares_layouts, contiguous, copied, room_for
from ringcomm.operations.object_collectives import broadcast_as
from ringcomm.operations.planning import Collective
from ringcomm.support import arrays, limits, overlap
from ringcomm.support.array_labels import shard_labels
from ringcomm.support.arrays import EMPTY, Array, Layout, raw

_NDARRAY = np.ndarray
_ALONE, _BUCKET = 256 * limits.KIB, 2 * limits.MIB
"""Of many arrays to broadcast, the shorter ones are packed into buckets of about that size."""


def _plan(
    comm: Communicator,
    collective: str,
    dtype: arrays.Dtype,
    shape: arrays.Shape,
    root: int | None,
    name: str | None,
    keyed: bool,
) -> Plan:
    layout, gathers = Layout(arrays.portable(dtype), shape), collective.endswith("gather")
    whole = layout.nbytes * (comm.size if gathers else 1)
    choice = select(collective, comm.topology, whole, name=name, keyed=keyed)
    sizes = (layout.nbytes,) * comm.size if gathers else whole
    signature = Signature.of(collective, layout, root=root, algorithm=choice.name)
    moved = Collective(choice, sizes, root or 0, not gathers, keyed=keyed)
    return two_level.plan(comm, signature, moved)


async def agree_on_parts(
    comm: Communicator, call: Call, source: Array, target: Array | None
) -> Iterator[tuple[Array, Array | None]]:
    """The parts of both arrays on which all ranks then run an elementwise collective, in turn."""
    both = [source] if target is None else [source, target]
    mine = [all(x.flags[order] and x.dtype.isnative for x in both) for order in ("C", "F")]
    voting = all_gather(comm, call.key is not None, np.array(mine))
    in_c, in_fortran = (await call.perform(voting)).all(axis=0)
    if in_fortran:
        both = [x.T for x in both]

    def cut(index: Any) -> tuple[Array, Array | None]:
        part = both[0][index]
        return part, None if target is None else part if target is source else both[1][index]

    return map(cut, [...] if in_c or in_fortran else blocks(source.shape, source.itemsize))


def broadcast(
    comm: Communicator, keyed: bool, x: Any, root: int = 0, algorithm: str | None = None
) -> Prepared[Any]:
    root = check_rank(comm, "root", root)
    if type(x) is not _NDARRAY:
        if isinstance(x, CONTAINERS):
            return _broadcast_many(comm, keyed, x, root, algorithm)
        if isinstance(x, metrics.SCALARS) or (x is None and comm.rank != root):
            return broadcast_as("broadcast[scalar]", comm, keyed, x, root, algorithm)
    array = arrays.view(x, writable=comm.rank != root)
    plan = comm.plans[_plan, "broadcast", array.dtype, array.shape, root, algorithm, keyed]
    plan = plan if x is array else with_labels(plan, x)
    compares = array.ndim > 1 and compares_layouts(comm, array.shape, array.itemsize)
    if array.flags.c_contiguous and not compares:
        return plan, (raw(array), EMPTY), x, None

    async def through_copies(call: Call) -> None:
        parts = await agree_on_parts(comm, call, array, None) if compares else [(array, None)]
        for part, _ in parts:
            work = await contiguous(call, part) if comm.rank == root else room_for(part)
            description = part.dtype, part.shape, root, algorithm, keyed
            await comm.plans[_plan, "broadcast", *description].run(call, (raw(work), EMPTY))
            if work is not part and comm.rank != root:
                await call.copy(part, work)

    return plan.composed, through_copies, x, None


def _broadcast_many(
    comm: Communicator, keyed: bool, x: Any, root: int, name: str | None
) -> Prepared[Any]:
    is_root, items = comm.rank == root, list[Any]()
    text, _ = flatten(x, items, _describe_array)
    views = [arrays.view(item, writable=not is_root) for item in items]
    # Arrays that share memory come in copies, which show whether the root's agree as they must.
    pairs = [] if is_root else overlap.overlapping(views)
    tied = {n: views[n] for pair in pairs for n in pair}
    for n, view in tied.items():
        views[n] = np.ndarray(view.shape, view.dtype)
    if len(items) > 6:
        text = f"{text[:150]}... {len(items)} arrays #{digest(text):x}"
    signature = Signature.of("broadcast", text, root=root, algorithm=name)
    first = comm.plans[_plan, "broadcast", EMPTY.dtype, (0,), root, name, keyed]
    plan = with_labels(first.signed(signature), *items)
    plan.is_small &= sum(view.nbytes for view in views) < _ALONE

    async def move(call: Call, bucket: list[Array]) -> None:
        sizes = [view.nbytes for view in bucket]
        # A power of two, so that lists of other lengths share the plans.
        packed = np.zeros(1 << max(0, sum(sizes) - 1).bit_length(), np.uint8)
        parts = np.split(packed[: sum(sizes)], np.cumsum(sizes[:-1], dtype=int))
        for view, part in zip(bucket, parts, strict=False) if is_root else ():
            part[:] = raw(view)
        await call.perform(broadcast(comm, keyed, packed, root, name))
        for view, part in () if is_root else zip(bucket, parts, strict=False):
            arrays.fill(view, part.data)

    async def work(call: Call) -> None:
        bucket, filled = list[Array](), 0
        for view in views:
            if view.nbytes >= _ALONE:
                await call.perform(broadcast(comm, keyed, view, root, name))
                continue
            if filled + view.nbytes > _BUCKET:
                await move(call, bucket)
                bucket, filled = [], 0
            bucket.append(view)
            filled += view.nbytes
        await move(call, bucket)
        for n, view in tied.items():
            await call.copy(view, views[n])

    def check_tied(_: None) -> Any:
        for pair in pairs:
            if not all(np.array_equal(raw(tied[n]), raw(views[n])) for n in pair):
                raise overlap.refusal(*pair)
        return x

    return (plan.composed, work, None, check_tied) if pairs else (plan.composed, work, x, None)


def _describe_array(leaf: Any) -> str:
    if isinstance(leaf, metrics.SCALARS):
        raise TypeError(
            "broadcast fills the arrays of a list or dict in place, and cannot fill a"
            f" {type(leaf).__name__}: use broadcast_object"
        )
    return str(Layout.of(arrays.view(leaf)))


def all_gather(
    comm: Communicator, keyed: bool, x: Any, out: Any = None, algorithm: str | None = None
) -> Prepared[Any]:
    return _gather(comm, keyed, "all_gather", x, None, out, algorithm)


def gather(
    comm: Communicator,
    keyed: bool,
    x: Any,
    root: int = 0,
    out: Any = None,
    algorithm: str | None = None,
) -> Prepared[Any]:
    return _gather(comm, keyed, "gather", x, check_rank(comm, "root", root), out, algorithm)


def _gather(
    comm: Communicator,
    keyed: bool,
    collective: str,
    x: Any,
    root: int | None,
    out: Any,
    algorithm: str | None,
) -> Prepared[Any]:
    if type(x) is not _NDARRAY and isinstance(x, metrics.SCALARS):
        if isinstance(x, metrics.NUMBERS):
            into = out if root in (None, comm.rank) else None
            return metrics.gather_number(comm, keyed, x, collective, root, into, algorithm)
        x = np.array(x)
    source = arrays.view(x)
    dtype, shape = source.dtype, source.shape
    plan = comm.plans[_plan, collective, dtype, shape, root, algorithm, keyed]
    if x is not source and (labels := shard_labels(x, ragged=False)):
        plan = plan.signed(plan.signature.adding(f"with {labels}"))
    target: Array
    if root is not None and root != comm.rank:
        target, out, apart = EMPTY, None, True
    elif out is None:
        target = np.ndarray((comm.size, *shape), dtype)  # `empty` widens S0
        out, apart = target if x is source and not dtype.names else arrays.like(x, target), True
    else:
        target = check_out(out, dtype, (comm.size, *shape))
        apart = are_apart(target, source)  # commonly `x` is `out[rank]`
    if apart and source.flags.c_contiguous and target.flags.c_contiguous:
        return plan, (raw(source), raw(target)), out, None

    async def through_copies(call: Call) -> None:
        work = room_for(target)
        mine = await (contiguous if apart else copied)(call, source)
        await plan.run(call, (raw(mine), raw(work)))
        if work is not target:
            await call.copy(target, work)

    return plan.composed, through_copies, out, None
