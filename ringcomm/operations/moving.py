"""The collectives that move arrays whose shape every rank knows."""

from typing import Any

import numpy as np

from ringcomm.algorithms.selection import choose
from ringcomm.engine.call import Call, Spec
from ringcomm.engine.context import Context
from ringcomm.engine.schedule import Schedule
from ringcomm.operations.common import check_out, check_rank, lay_out, room
from ringcomm.support import arrays
from ringcomm.support.arrays import EMPTY, Array, Layout


def _recipe(
    context: Context, collective: str, array: Array, root: int | None, name: str | None
) -> tuple[Spec, Schedule]:
    request = collective, array.dtype, array.shape, root, name
    recipe: tuple[Spec, Schedule] | None = context.cache.get(request)
    if recipe is None:
        gathers = collective.endswith("gather")
        whole = array.nbytes * (context.size if gathers else 1)
        algorithm = choose(collective, context.topology, whole, name=name)
        sizes = [array.nbytes] * context.size if gathers else whole
        layout = () if collective == "barrier" else (Layout.of(array),)
        recipe = (
            Spec.of(collective, *layout, root=root, algorithm=algorithm.name),
            lay_out(context, algorithm, sizes, root=root or 0, in_place=not gathers),
        )
        context.remember(request, recipe)
    return recipe


async def barrier(
    call: Call,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> None:
    """Return once every rank has called this."""
    await agree(call, None, algorithm, key, timeout)


async def agree(
    call: Call, spec: Spec | None, algorithm: str | None, key: str | None, timeout: float | None
) -> None:
    """A barrier that fails unless all ranks give the same `spec`."""
    plain, schedule = _recipe(call.context, "barrier", EMPTY, None, algorithm)
    with call.collective(spec or plain, key, timeout):
        await call.run(schedule, (EMPTY,))


async def poll(call: Call, yes: bool) -> bool:
    """Whether all ranks say `yes`. This is a further phase of a collective that is running."""
    mine, votes = np.array([yes], np.uint8), np.empty(call.context.size, np.uint8)
    _, schedule = _recipe(call.context, "all_gather", mine, None, None)
    await call.run(schedule, (mine, votes))
    return bool(votes.all())


async def broadcast(
    call: Call,
    x: Any,
    root: int = 0,
    *,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Any:
    """Fill `x` with the root's, and return it."""
    root = check_rank(call.context, "root", root)
    receives = call.context.rank != root
    target = arrays.view(x, writable=receives)
    spec, schedule = _recipe(call.context, "broadcast", target, root, algorithm)
    work = room(target) if receives else target
    with call.collective(spec, key, timeout):
        await call.run(schedule, (arrays.raw(work), EMPTY))
    if work is not target:
        target[...] = work
    return x


async def all_gather(
    call: Call,
    x: Any,
    *,
    out: Any = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Any:
    """Every rank's `x`, stacked into shape `(world_size, *x.shape)`."""
    return await _gather(call, "all_gather", x, None, out, algorithm, key, timeout)


async def gather(
    call: Call,
    x: Any,
    root: int = 0,
    *,
    out: Any = None,
    algorithm: str | None = None,
    key: str | None = None,
    timeout: float | None = None,
) -> Any:
    """As `all_gather` on `root`; `None` elsewhere."""
    root = check_rank(call.context, "root", root)
    return await _gather(call, "gather", x, root, out, algorithm, key, timeout)


async def _gather(
    call: Call,
    collective: str,
    x: Any,
    root: int | None,
    out: Any,
    algorithm: str | None,
    key: str | None,
    timeout: float | None,
) -> Any:
    context, source = call.context, arrays.view(x)
    spec, schedule = _recipe(context, collective, source, root, algorithm)
    shape = context.size, *source.shape
    if root not in (None, context.rank):
        target = work = EMPTY
    elif out is None:
        target = work = np.empty(shape, source.dtype)
    else:
        target = check_out(out, source.dtype, shape)
        work = room(target)
        if np.may_share_memory(work, source):  # commonly `x` is `out[rank]`
            source = source.copy()
    with call.collective(spec, key, timeout):
        await call.run(schedule, (arrays.raw(source), arrays.raw(work)))
    if work is not target:
        target[...] = work
    return None if target is EMPTY else arrays.like(x, target) if out is None else out
