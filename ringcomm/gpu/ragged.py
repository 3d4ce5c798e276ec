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

from ringcomm.gpu import tensors
from ringcomm.gpu.request import Request
from ringcomm.gpu.worker import Steps, finish
from ringcomm.operations import uneven
from ringcomm.operations.ragged import check_fit
from ringcomm.support.arrays import Array, Layout

NAMES = ("all_gather_v", "gather_v", "all_to_all", "scatter")
_ALIGNMENT = 16


async def plan(request: Request) -> Callable[[Request, Any], Steps]:
    """Learn what is coming, and return the job that fetches it."""
    call, ranks = request.call, range(request.context.size)
    if request.name == "all_gather_v":
        return partial(_all_gather, _read(await uneven.all_gather_v(call, _label(request["x"]))))
    if request.name == "gather_v":
        labels = await uneven.gather_v(call, _label(request["x"]), request["root"])
        pieces = [request["x"] if rank == request["root"] else None for rank in ranks]
        return partial(_exchange, pieces, _read(labels or []))
    if request.name == "scatter":
        given = list(request["pieces"]) if request.context.rank == request["root"] else []
        label = await uneven.scatter(call, [_label(piece) for piece in given], request["root"])
        (layout,) = _read([label])
        if (out := request["out"]) is not None:
            check_fit(call, request.context.rank, tensors.layout_of(out), layout)
        return partial(_scatter, given or [None for _ in ranks], layout)
    pieces = list(request["pieces"])
    layouts = _read(await uneven.all_to_all(call, [_label(piece) for piece in pieces]))
    if request["out"] is not None:
        _check_outs(request, layouts)
    return partial(_exchange, pieces, layouts)


def _label(piece: Any) -> Array:
    return np.frombuffer(tensors.layout_of(piece).encode(), np.uint8)


def _read(labels: list[Array]) -> list[Layout]:
    return [Layout.decode(label.tobytes()) for label in labels]


def _check_outs(request: Request, layouts: list[Layout]) -> None:
    for number, (out, layout) in enumerate(zip(request["out"], layouts, strict=True)):
        check_fit(request.call, number, tensors.layout_of(out), layout)


def _padded(nbytes: int) -> int:
    """Never 0, so that the library always has something to do."""
    return max(_ALIGNMENT, nbytes + -nbytes % _ALIGNMENT)


def _pack(request: Request, pieces: Sequence[Tensor | None], sizes: list[int]) -> Tensor:
    packed = request.model.new_empty(sum(sizes), dtype=torch.uint8)
    for room, piece in zip(packed.split_with_sizes(sizes), pieces, strict=True):
        if piece is not None and piece.numel():
            room[: piece.nbytes] = tensors.raw(piece)
    return packed


def _room(request: Request, layout: Layout) -> Tensor:
    return request.new(layout.shape, tensors.torch_dtype(layout.dtype))


def _unpack(request: Request, packed: Tensor, sizes: list[int], layouts: list[Layout]) -> Any:
    targets = request["out"]
    if targets is None:
        targets = [_room(request, layout) for layout in layouts]
    for target, part in zip(targets, packed.split_with_sizes(sizes), strict=True):
        tensors.fill(target, part[: target.nbytes])
    return targets


def _all_gather(layouts: list[Layout], request: Request, library: Any) -> Steps:
    size = _padded(max(layout.nbytes for layout in layouts))
    mine = _pack(request, [request["x"]], [size])
    whole = mine.new_empty(size * len(layouts))
    yield from finish(library._allgather_base(whole, mine))
    return _unpack(request, whole, [size] * len(layouts), layouts)


def _exchange(
    pieces: list[Tensor | None], layouts: list[Layout], request: Request, library: Any
) -> Steps:
    """Give `pieces[r]` to rank `r`, and take from each rank; from none, if given no `layouts`."""
    taken = [_padded(layout.nbytes) for layout in layouts] or [0] * len(pieces)
    theirs = yield from _swap(request, library, pieces, taken)
    return _unpack(request, theirs, taken, layouts) if layouts else None


def _scatter(
    pieces: Sequence[Tensor | None], layout: Layout, request: Request, library: Any
) -> Steps:
    taken = [_padded(layout.nbytes) * (rank == request["root"]) for rank in range(len(pieces))]
    theirs = yield from _swap(request, library, pieces, taken)
    target = _room(request, layout) if request["out"] is None else request["out"]
    tensors.fill(target, theirs[: target.nbytes])
    return target


def _swap(
    request: Request, library: Any, pieces: Sequence[Tensor | None], taken: list[int]
) -> Steps:
    """Returns one row, with `taken[r]` bytes from each rank `r`."""
    sent = [0 if piece is None else _padded(piece.nbytes) for piece in pieces]
    mine = _pack(request, pieces, sent)
    theirs = mine.new_empty(sum(taken))
    yield from finish(library.alltoall_base(theirs, mine, taken, sent, dist.AllToAllOptions()))
    return theirs
