"""The collectives that run on the library. Data that is only moved travels as bytes."""

from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ringcomm import reductions
from ringcomm.engine import split_evenly
from ringcomm.gpu import staging, tensors, vcollectives
from ringcomm.gpu.bridge import Bridge
from ringcomm.gpu.invocation import Invocation
from ringcomm.gpu.numeric import Arithmetic, can_reduce
from ringcomm.gpu.worker import GpuSteps, finish
from ringcomm.operations.barriers import barrier
from ringcomm.operations.containers import named_items
from ringcomm.reductions import ReduceOp
from ringcomm.support import arrays, limits

_ALONE = 4 * limits.MIB
"""In a list to all-reduce, smaller tensors are packed together."""


def suits(invocation: Invocation) -> bool:
    """Whether the library can do this. It depends only on what the ranks' calls must agree in."""
    if invocation["algorithm"] is not None or invocation.name not in (*_STEPS, *vcollectives.NAMES):
        return False
    if invocation.name in vcollectives.NAMES:
        return True
    if invocation.nests:
        return False
    given = [_dtype_and_size(x) for x in named_items(invocation["x"])[1]]
    if not given or not all(size for _, size in given):
        return False
    if "op" not in invocation.arguments:
        return True
    deterministic, op = invocation["deterministic"], reductions.resolve(invocation["op"])
    if invocation.comm.deterministic if deterministic is None else deterministic:
        return False
    return all(dtype and can_reduce(op, dtype) for dtype, _ in given)


def _dtype_and_size(x: Any) -> tuple[torch.dtype | None, int]:
    if isinstance(x, Tensor):
        return x.dtype, x.numel()
    array = arrays.view(x)
    try:
        return tensors.torch_dtype(array.dtype), array.size
    except TypeError:
        return None, array.size


async def run(invocation: Invocation, bridge: Bridge) -> Any:
    """On the library if the ranks agree to that, and otherwise staged.

    A kernel that is aborted passes on garbage as if it were data, and its neighbours' kernels then
    end normally. So a result stands only once every rank has seen its own kernel end unaborted.
    """
    if (sequence := await bridge.agree(invocation)) is None:
        return await staging.collective(invocation, bridge)
    collective = _STEPS.get(invocation.name) or await vcollectives.exchange_layouts(invocation)

    def steps() -> GpuSteps:
        return (yield from collective(invocation, bridge.library(invocation)))

    result = await bridge.worker.run(invocation, steps(), sequence)
    await invocation.call.perform(barrier(invocation.comm, False))
    return result


def _arithmetic(invocation: Invocation, dtype: torch.dtype) -> Arithmetic:
    op = cast(ReduceOp, reductions.resolve(invocation["op"]))
    return Arithmetic(op, dtype, invocation.comm.size, bool(invocation["compress"]))


def _operand(arithmetic: Arithmetic, source: Tensor, target: Tensor | None) -> Tensor:
    """The encoded numbers, in memory that may be overwritten."""
    row = arithmetic.encode(tensors.row(source))
    return row.clone() if target is not source and tensors.shares_memory(row, source) else row


def _all_reduce(invocation: Invocation, library: Any) -> GpuSteps:
    result = invocation["x"] if invocation["out"] is None else invocation["out"]
    packs: dict[object, list[tuple[Tensor, Tensor]]] = {}
    (_, sources), (_, targets) = named_items(invocation["x"]), named_items(result)
    for number, pair in enumerate(zip(sources, targets, strict=True)):
        packs.setdefault(number if pair[0].nbytes >= _ALONE else pair[0].dtype, []).append(pair)
    storages = Counter(x.untyped_storage().data_ptr() for x in sources)
    ties = {id(x) for each in invocation.ties for x in each}  # as DLPack's, in other storages
    running = []
    for pairs in packs.values():
        arithmetic = _arithmetic(invocation, pairs[0][0].dtype)
        if len(pairs) == 1:
            source, target = pairs[0]
            tied = id(source) in ties or storages[source.untyped_storage().data_ptr()] > 1
            row = _operand(arithmetic, source, None if tied else target)
        else:
            row = arithmetic.encode(torch.cat([tensors.row(source) for source, _ in pairs]))
        work = library.allreduce([row], arithmetic.options(dist.AllreduceOptions))
        running.append((work, arithmetic, row, [target for _, target in pairs]))
    for work, arithmetic, row, targets in running:
        yield from finish(work)
        parts = arithmetic.decode(row).split_with_sizes([target.numel() for target in targets])
        for target, part in zip(targets, parts, strict=True):
            tensors.fill(target, part)
    return result


def _reduce(invocation: Invocation, library: Any) -> GpuSteps:
    x, out, root = invocation["x"], invocation["out"], int(invocation["root"])
    target = None if root != invocation.comm.rank else x if out is None else out
    arithmetic = _arithmetic(invocation, x.dtype)
    row, options = _operand(arithmetic, x, target), arithmetic.options(dist.ReduceOptions)
    options.rootRank = root
    yield from finish(library.reduce([row], options))
    if target is not None:
        tensors.fill(target, arithmetic.decode(row))
    return target


def _reduce_scatter(invocation: Invocation, library: Any) -> GpuSteps:
    """The library cuts evenly, so shorter chunks are padded."""
    x, comm = invocation["x"], invocation.comm
    given = invocation["counts"]
    counts = split_evenly(len(x), comm.size) if given is None else [int(n) for n in given]
    arithmetic = _arithmetic(invocation, x.dtype)
    rows = arithmetic.encode(tensors.row(x)).view(len(x), -1)
    if min(counts) != max(counts):
        chunks, rows = (
            rows.split_with_sizes(counts),
            rows.new_zeros(comm.size, max(counts), rows.shape[1]),
        )
        for padded, chunk in zip(rows, chunks, strict=True):
            padded[: len(chunk)] = chunk
    mine = rows.new_empty(max(counts), rows.shape[-1])
    options = arithmetic.options(dist.ReduceScatterOptions)
    yield from finish(library._reduce_scatter_base(mine.view(-1), rows.view(-1), options))
    target = _target(invocation, (counts[comm.rank], *x.shape[1:]))
    tensors.fill(target, arithmetic.decode(mine[: len(target)].view(-1)))
    return target


def _target(invocation: Invocation, shape: tuple[int, ...]) -> Tensor:
    out: Tensor | None = invocation["out"]
    return invocation.new(shape, invocation["x"].dtype) if out is None else out


def _broadcast(invocation: Invocation, library: Any) -> GpuSteps:
    x, options = invocation["x"], dist.BroadcastOptions()
    row, options.rootRank = tensors.raw(x), int(invocation["root"])
    yield from finish(library.broadcast([row], options))
    if options.rootRank != invocation.comm.rank:
        tensors.fill(x, row)
    return x


def _gather(invocation: Invocation, library: Any) -> GpuSteps:
    comm, root, mine = invocation.comm, invocation["root"], tensors.raw(invocation["x"])
    target, whole = None, mine.new_empty(0)
    if root in (None, comm.rank):
        target = _target(invocation, (comm.size, *invocation["x"].shape))
        whole = tensors.raw(target)
        if tensors.shares_memory(whole, mine):  # commonly `x` is `out[rank]`
            mine = mine.clone()
    if root is None:
        yield from finish(library._allgather_base(whole, mine))
    else:
        sent = [len(mine) * (rank == root) for rank in range(comm.size)]
        taken = [len(whole) // comm.size] * comm.size
        yield from finish(library.alltoall_base(whole, mine, taken, sent, dist.AllToAllOptions()))
    if target is not None:
        tensors.fill(target, whole)
    return target


_STEPS: dict[str, Callable[[Invocation, Any], GpuSteps]] = {
    "all_reduce": _all_reduce,
    "reduce": _reduce,
    "reduce_scatter": _reduce_scatter,
    "broadcast": _broadcast,
    "all_gather": _gather,
    "gather": _gather,
}
