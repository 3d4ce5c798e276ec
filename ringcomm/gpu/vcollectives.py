"""The library's collectives whose pieces may differ in shape.

The ranks first tell each other the layouts over their own links. The pieces then travel packed into
one row of bytes, each padded so that the next begins where any dtype may.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ringcomm.engine import check_fit
from ringcomm.gpu import tensors
from ringcomm.gpu.invocation import Invocation
from ringcomm.gpu.worker import GpuSteps, finish
from ringcomm.operations import vcollectives as host
from ringcomm.support.arrays import Array, Layout

NAMES = ("all_gather_v", "gather_v", "all_to_all", "scatter")
_ALIGNMENT = 16


async def exchange_layouts(invocation: Invocation) -> Callable[[Invocation, Any], GpuSteps]:
    """Learn what is coming, and return the function that fetches it."""
    comm, call, ranks = invocation.comm, invocation.call, range(invocation.comm.size)
    if invocation.name == "all_gather_v":
        labels = await call.perform(host.all_gather_v(comm, False, _label(invocation["x"])))
        return partial(_all_gather, _read(labels))
    if invocation.name == "gather_v":
        gathered = await call.perform(
            host.gather_v(comm, False, _label(invocation["x"]), invocation["root"])
        )
        pieces = [invocation["x"] if rank == invocation["root"] else None for rank in ranks]
        return partial(_exchange, pieces, _read(gathered or []))
    if invocation.name == "scatter":
        given = list(invocation["pieces"]) if comm.rank == invocation["root"] else []
        label = await call.perform(
            host.scatter(comm, False, [*map(_label, given)], invocation["root"])
        )
        (layout,) = _read([label])
        if (out := invocation["out"]) is not None:
            check_fit(comm.rank, tensors.layout_of(out), layout)
        return partial(_scatter, given or [None for _ in ranks], layout)
    pieces = list(invocation["pieces"])
    layouts = _read(await call.perform(host.all_to_all(comm, False, [*map(_label, pieces)])))
    if invocation["out"] is not None:
        for number, (out, layout) in enumerate(zip(invocation["out"], layouts, strict=True)):
            check_fit(number, tensors.layout_of(out), layout)
    return partial(_exchange, pieces, layouts)


def _label(piece: Any) -> Array:
    return np.frombuffer(tensors.layout_of(piece).encode(), np.uint8)


def _read(labels: list[Array]) -> list[Layout]:
    return [Layout.decode(label.tobytes()) for label in labels]


def _padded(nbytes: int) -> int:
    """Never 0, so that the library always has something to do."""
    return max(_ALIGNMENT, nbytes + -nbytes % _ALIGNMENT)


def _pack(invocation: Invocation, pieces: Sequence[Tensor | None], sizes: list[int]) -> Tensor:
    packed = invocation.model.new_empty(sum(sizes), dtype=torch.uint8)
    for room, piece in zip(packed.split_with_sizes(sizes), pieces, strict=True):
        if piece is not None and piece.numel():
            room[: piece.nbytes] = tensors.raw(piece)
    return packed


def _room(invocation: Invocation, layout: Layout) -> Tensor:
    return invocation.new(layout.shape, tensors.torch_dtype(layout.dtype))


def _unpack(invocation: Invocation, packed: Tensor, sizes: list[int], layouts: list[Layout]) -> Any:
    targets = invocation["out"]
    if targets is None:
        targets = [_room(invocation, layout) for layout in layouts]
    for target, part in zip(targets, packed.split_with_sizes(sizes), strict=True):
        tensors.fill(target, part[: target.nbytes])
    return targets


def _all_gather(layouts: list[Layout], invocation: Invocation, library: Any) -> GpuSteps:
    size = _padded(max(layout.nbytes for layout in layouts))
    mine = _pack(invocation, [invocation["x"]], [size])
    whole = mine.new_empty(size * len(layouts))
    yield from finish(library._allgather_base(whole, mine))
    return _unpack(invocation, whole, [size] * len(layouts), layouts)


def _exchange(
    pieces: list[Tensor | None], layouts: list[Layout], invocation: Invocation, library: Any
) -> GpuSteps:
    """Give `pieces[r]` to rank `r`, and take from each rank; from none, if given no `layouts`."""
    taken = [_padded(layout.nbytes) for layout in layouts] or [0] * len(pieces)
    theirs = yield from _swap(invocation, library, pieces, taken)
    return _unpack(invocation, theirs, taken, layouts) if layouts else None


def _scatter(
    pieces: Sequence[Tensor | None], layout: Layout, invocation: Invocation, library: Any
) -> GpuSteps:
    taken = [_padded(layout.nbytes) * (rank == invocation["root"]) for rank in range(len(pieces))]
    theirs = yield from _swap(invocation, library, pieces, taken)
    target = _room(invocation, layout) if invocation["out"] is None else invocation["out"]
    tensors.fill(target, theirs[: target.nbytes])
    return target


def _swap(
    invocation: Invocation, library: Any, pieces: Sequence[Tensor | None], taken: list[int]
) -> GpuSteps:
    """Returns one row, with `taken[r]` bytes from each rank `r`."""
    sent = [0 if piece is None else _padded(piece.nbytes) for piece in pieces]
    mine = _pack(invocation, pieces, sent)
    theirs = mine.new_empty(sum(taken))
    yield from finish(library.alltoall_base(theirs, mine, taken, sent, dist.AllToAllOptions()))
    return theirs
