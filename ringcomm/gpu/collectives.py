"""The collectives that run on the library, as jobs. Data that is only moved travels as bytes."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ringcomm import reductions
from ringcomm.engine.schedule import split_evenly
from ringcomm.gpu import ragged, tensors
from ringcomm.gpu.bridge import Bridge
from ringcomm.gpu.numeric import Arithmetic, can_reduce
from ringcomm.gpu.request import Request
from ringcomm.gpu.worker import Steps, finish
from ringcomm.reductions import ReduceOp
from ringcomm.support import arrays, limits

_ALONE = 4 * limits.MIB
"""In a list to all-reduce, smaller tensors are packed together."""


def suits(request: Request) -> bool:
    """Whether the library can do this. It depends only on what the ranks' calls must agree in."""
    if request["algorithm"] is not None or request.name not in (*_JOBS, *ragged.NAMES):
        return False
    if request.name in ragged.NAMES:
        return True
    given = [_likeness(x) for x in _items(request["x"])]
    if not given or not all(size for _, size in given):
        return False
    if "op" not in request.arguments:
        return True
    deterministic, op = request["deterministic"], reductions.resolve(request["op"])
    if request.context.deterministic if deterministic is None else deterministic:
        return False
    return all(dtype and can_reduce(op, dtype) for dtype, _ in given)


def _likeness(x: Any) -> tuple[torch.dtype | None, int]:
    """The dtype and size of any array."""
    if isinstance(x, Tensor):
        return x.dtype, x.numel()
    array = arrays.view(x)
    try:
        return tensors.torch_dtype(array.dtype), array.size
    except TypeError:
        return None, array.size


async def run(request: Request, bridge: Bridge, ticket: int) -> Any:
    job = await ragged.plan(request) if request.name in ragged.NAMES else _JOBS[request.name]

    def steps() -> Steps:
        return (yield from job(request, bridge.communicator(request)))

    return await bridge.worker.run(request, steps(), ticket)


def _items(x: Any) -> list[Any]:
    """A dict goes by its keys, whatever order the ranks filled it in."""
    if isinstance(x, Mapping):
        return [x[name] for name in sorted(x, key=repr)]
    return list(x) if isinstance(x, list | tuple) else [x]


def _arithmetic(request: Request, dtype: torch.dtype) -> Arithmetic:
    op = cast(ReduceOp, reductions.resolve(request["op"]))
    return Arithmetic(op, dtype, request.context.size, bool(request["compress"]))


def _operand(arithmetic: Arithmetic, source: Tensor, target: Tensor | None) -> Tensor:
    """The encoded numbers, in memory that may be overwritten."""
    row = arithmetic.encode(tensors.row(source))
    return row.clone() if target is not source and tensors.shares_memory(row, source) else row


def _all_reduce(request: Request, library: Any) -> Steps:
    result = request["x"] if request["out"] is None else request["out"]
    packs: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for number, pair in enumerate(zip(_items(request["x"]), _items(result), strict=True)):
        packs.setdefault(number if pair[0].nbytes >= _ALONE else pair[0].dtype, []).append(pair)
    storages = Counter(x.untyped_storage().data_ptr() for x in _items(request["x"]))
    flying = []
    for pairs in packs.values():
        arithmetic = _arithmetic(request, pairs[0][0].dtype)
        if len(pairs) == 1:
            source, target = pairs[0]
            tied = storages[source.untyped_storage().data_ptr()] > 1  # as weights may be
            row = _operand(arithmetic, source, None if tied else target)
        else:
            row = arithmetic.encode(torch.cat([tensors.row(source) for source, _ in pairs]))
        work = library.allreduce([row], arithmetic.options(dist.AllreduceOptions))
        flying.append((work, arithmetic, row, [target for _, target in pairs]))
    for work, arithmetic, row, targets in flying:
        yield from finish(work)
        parts = arithmetic.decode(row).split_with_sizes([target.numel() for target in targets])
        for target, part in zip(targets, parts, strict=True):
            tensors.fill(target, part)
    return result


def _reduce(request: Request, library: Any) -> Steps:
    x, out, root = request["x"], request["out"], int(request["root"])
    target = None if root != request.context.rank else x if out is None else out
    arithmetic = _arithmetic(request, x.dtype)
    row, options = _operand(arithmetic, x, target), arithmetic.options(dist.ReduceOptions)
    options.rootRank = root
    yield from finish(library.reduce([row], options))
    if target is not None:
        tensors.fill(target, arithmetic.decode(row))
    return target


def _reduce_scatter(request: Request, library: Any) -> Steps:
    """The library cuts evenly, so shorter chunks are padded."""
    x, context = request["x"], request.context
    given = request["counts"]
    counts = split_evenly(len(x), context.size) if given is None else [int(n) for n in given]
    arithmetic = _arithmetic(request, x.dtype)
    rows = arithmetic.encode(tensors.row(x)).view(len(x), -1)
    if min(counts) != max(counts):
        chunks, rows = (
            rows.split_with_sizes(counts),
            rows.new_zeros(context.size, max(counts), rows.shape[1]),
        )
        for padded, chunk in zip(rows, chunks, strict=True):
            padded[: len(chunk)] = chunk
    mine = rows.new_empty(max(counts), rows.shape[-1])
    options = arithmetic.options(dist.ReduceScatterOptions)
    yield from finish(library._reduce_scatter_base(mine.view(-1), rows.view(-1), options))
    target = _target(request, (counts[context.rank], *x.shape[1:]))
    tensors.fill(target, arithmetic.decode(mine[: len(target)].view(-1)))
    return target


def _target(request: Request, shape: tuple[int, ...]) -> Tensor:
    return request.new(shape, request["x"].dtype) if request["out"] is None else request["out"]


def _broadcast(request: Request, library: Any) -> Steps:
    x, options = request["x"], dist.BroadcastOptions()
    row, options.rootRank = tensors.raw(x), int(request["root"])
    yield from finish(library.broadcast([row], options))
    if options.rootRank != request.context.rank:
        tensors.fill(x, row)
    return x


def _gather(request: Request, library: Any) -> Steps:
    context, root, mine = request.context, request["root"], tensors.raw(request["x"])
    target, whole = None, mine.new_empty(0)
    if root in (None, context.rank):
        target = _target(request, (context.size, *request["x"].shape))
        whole = tensors.raw(target)
        if tensors.shares_memory(whole, mine):  # commonly `x` is `out[rank]`
            mine = mine.clone()
    if root is None:
        yield from finish(library._allgather_base(whole, mine))
    else:
        sent = [len(mine) * (rank == root) for rank in range(context.size)]
        taken = [len(whole) // context.size] * context.size
        yield from finish(library.alltoall_base(whole, mine, taken, sent, dist.AllToAllOptions()))
    if target is not None:
        tensors.fill(target, whole)
    return target


_JOBS: dict[str, Callable[[Request, Any], Steps]] = {
    "all_reduce": _all_reduce,
    "reduce": _reduce,
    "reduce_scatter": _reduce_scatter,
    "broadcast": _broadcast,
    "all_gather": _gather,
    "gather": _gather,
}
