"""The collectives that move arrays whose shape every rank knows, and the barrier."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ringcomm.algorithms.selection import select
from ringcomm.engine import Call, Communicator, Plan, Prepared, Signature
from ringcomm.operations import two_level
from ringcomm.operations.checks import check_out, check_rank
from ringcomm.operations.conversion import (
    blocks,
    compares_layouts,
    contiguous,
    copied,
    copy,
    room_for,
)
from ringcomm.operations.planning import Collective
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY, Array, Layout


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
    sizes = [layout.nbytes] * comm.size if gathers else whole
    signature = Signature.of(collective, layout, root=root, algorithm=choice.name)
    moved = Collective(comm, choice, sizes, root or 0, not gathers)
    return Plan(comm, signature, *two_level.executors(moved))


def plan_barrier(
    comm: Communicator, name: str | None, keyed: bool, signature: Signature | None = None
) -> Plan:
    """With a `signature`, it is a barrier that fails unless all ranks give the same one."""
    choice = select("barrier", comm.topology, 0, name=name, keyed=keyed)
    signature = signature or Signature.of("barrier", algorithm=choice.name)
    return Plan(comm, signature, *two_level.executors(Collective(comm, choice, 0, in_place=True)))


def barrier(
    comm: Communicator,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[None]:
    """Return once every rank has called this."""
    return comm.plans[plan_barrier, algorithm, key is not None], (EMPTY,), None, key, timeout


async def all_agree(comm: Communicator, call: Call, yes: bool) -> bool:
    """Whether all ranks say `yes`. This is a further phase of a collective that is running."""
    return bool((await call.perform(all_gather(comm, np.array(yes)))).all())


async def agree_on_parts(
    comm: Communicator, call: Call, source: Array, target: Array | None
) -> Iterator[tuple[Array, Array | None]]:
    """The parts of both arrays on which all ranks then run an elementwise collective, in turn."""
    both = [source] if target is None else [source, target]
    mine = [all(x.flags[order] and x.dtype.isnative for x in both) for order in ("C", "F")]
    in_c, in_fortran = (await call.perform(all_gather(comm, np.array(mine)))).all(axis=0)
    if in_fortran:
        both = [x.T for x in both]

    def cut(index: Any) -> tuple[Array, Array | None]:
        part = both[0][index]
        return part, None if target is None else part if target is source else both[1][index]

    return map(cut, [...] if in_c or in_fortran else blocks(source.shape, source.itemsize))


def broadcast(
    comm: Communicator,
    x: Any,
    root: int = 0,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[Any]:
    """Fill `x` with the root's, and return it."""
    root = check_rank(comm, "root", root)
    array = arrays.view(x, writable=comm.rank != root)
    plan = comm.plans[
        _plan, "broadcast", array.dtype, array.shape, root, algorithm, key is not None
    ]
    compares = array.ndim > 1 and compares_layouts(comm, array.shape, array.itemsize)
    if array.flags.c_contiguous and not compares:
        return plan, (arrays.raw(array), EMPTY), x, key, timeout

    async def through_copies(call: Call) -> Any:
        for part, _ in (
            await agree_on_parts(comm, call, array, None) if compares else [(array, None)]
        ):
            work = await contiguous(call, part) if comm.rank == root else room_for(part)
            description = part.dtype, part.shape, root, algorithm, key is not None
            await call.run(comm.plans[_plan, "broadcast", *description], (arrays.raw(work), EMPTY))
            if work is not part and comm.rank != root:
                await copy(call, part, work)
        return x

    return plan, through_copies, None, key, timeout


def all_gather(
    comm: Communicator,
    x: Any,
    *,
    out: Any = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[Any]:
    """Every rank's `x`, stacked into shape `(world_size, *x.shape)`."""
    return _gather(comm, "all_gather", x, None, out, algorithm, key, timeout)


def gather(
    comm: Communicator,
    x: Any,
    root: int = 0,
    *,
    out: Any = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Prepared[Any]:
    """As `all_gather` on `root`; `None` elsewhere."""
    return _gather(comm, "gather", x, check_rank(comm, "root", root), out, algorithm, key, timeout)


def _gather(
    comm: Communicator,
    collective: str,
    x: Any,
    root: int | None,
    out: Any,
    algorithm: str | None,
    key: str | None,
    timeout: float | None,
) -> Prepared[Any]:
    source = arrays.view(x)
    plan = comm.plans[
        _plan, collective, source.dtype, source.shape, root, algorithm, key is not None
    ]
    target: Array
    if root is not None and root != comm.rank:
        target, out = EMPTY, None
    elif out is None:
        target = np.ndarray((comm.size, *source.shape), source.dtype)  # `empty` widens S0
        out = arrays.like(x, target)
    else:
        target = check_out(out, source.dtype, (comm.size, *source.shape))
    overlaps = np.may_share_memory(target, source)  # commonly `x` is `out[rank]`
    if source.flags.c_contiguous and target.flags.c_contiguous and not overlaps:
        return plan, (arrays.raw(source), arrays.raw(target)), out, key, timeout

    async def through_copies(call: Call) -> Any:
        work = room_for(target)
        mine = await (copied if overlaps else contiguous)(call, source)
        await call.run(plan, (arrays.raw(mine), arrays.raw(work)))
        if work is not target:
            await copy(call, target, work)
        return out

    return plan, through_copies, None, key, timeout
