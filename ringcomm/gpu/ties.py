"""GPU tensors that share memory, as tied weights do.

The operations find such ties among host arrays, and reduce them once, send them once or refuse
them. So the host arrays that describe or stage these tensors must share memory in the same way.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor

from ringcomm.support import arrays, overlap

_ALIGNMENT = 16


def find(given: Iterable[Tensor]) -> list[list[Tensor]]:
    """The sets of tensors that are linked by shared elements. Expanded ones are only ever read."""
    found = [*{id(x): x for x in given if x.numel() and not arrays.is_expanded(x)}.values()]
    if len(found) < 2:
        return []
    sets: dict[int, list[int]] = {}
    for i, j in overlap.overlapping([arrays.footprint(x) for x in found]):
        one, other = sets.setdefault(i, [i]), sets.setdefault(j, [j])
        if one is not other:
            one += other
            sets |= dict.fromkeys(other, one)
    return [[found[n] for n in each] for first, each in sets.items() if each[0] == first]


def on_host(ties: list[list[Tensor]], allocate: Callable[[int], Tensor]) -> dict[int, Tensor]:
    """By the `id` of each tensor, an uninitialised host tensor that lies in its set as it does."""
    placed = {}
    for tied in ties:
        starts, stops = zip(*(byte_bounds(arrays.footprint(x)) for x in tied), strict=True)
        base = min(starts) - min(starts) % _ALIGNMENT
        block = allocate(max(stops) - base)
        for x, start in zip(tied, starts, strict=True):
            place = block.untyped_storage(), (start - base) // x.itemsize, x.shape, x.stride()
            host = block.new_empty(0, dtype=x.dtype).set_(*place)
            host = host.conj() if x.is_conj() else host
            placed[id(x)] = torch._neg_view(host) if x.is_neg() else host
    return placed


def untouched(nbytes: int) -> Tensor:
    """Host memory that is never written, and so takes no room."""
    return torch.from_numpy(np.empty(nbytes, np.uint8))
