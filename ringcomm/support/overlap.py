"""Finding elements that share memory, so that a write to one would change another."""

from collections.abc import Collection, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

_MOST_WORK = 100_000
"""numpy's exact test can take exponential time. Strides that need more count as overlapping."""


class NoMemory(bytearray):
    """The one element under an array that only stands for a GPU tensor, and is never written."""


def _share(one: NDArray[Any], other: NDArray[Any]) -> bool:
    try:
        if not np.shares_memory(one, other, _MOST_WORK):  # type: ignore[arg-type]
            return False
    except np.exceptions.TooHardError:
        return True
    owner: object = one
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return one is other or not isinstance(owner, NoMemory)


def overlaps_itself(array: NDArray[Any]) -> bool:
    """Strides are the same everywhere, so each axis need only be compared with its first row."""
    while array.ndim and array.size:
        if _share(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def overlapping(arrays: Sequence[NDArray[Any]]) -> list[tuple[int, int]]:
    """The numbers of each two arrays that share memory, in order. Columns of one array do not."""
    count = len(arrays)
    if count <= 8:  # finding an address takes longer than several such tests
        pairs = [*combinations(range(count), 2)]
    elif len({id(each) for each in arrays if each.flags.owndata}) == count:
        return []
    else:
        pairs, reaching = [], list[tuple[int, int]]()
        for (start, stop), j in sorted((byte_bounds(x), n) for n, x in enumerate(arrays)):
            reaching = [(end, i) for end, i in reaching if end > start]
            pairs += [(min(i, j), max(i, j)) for _, i in reaching]
            reaching.append((stop, j))
        pairs.sort()
    return [(i, j) for i, j in pairs if _share(arrays[i], arrays[j])]


def check_apart(outputs: Collection[NDArray[Any]]) -> None:
    if len(outputs) == 2:
        one, other = outputs
        if not np.may_share_memory(one, other):
            return
    if pairs := overlapping([*outputs]):
        raise refusal(*pairs[0])


def refusal(one: int, other: int) -> ValueError:
    return ValueError(
        f"outputs {one} and {other} share memory, so one result would overwrite the other: give"
        " each an array of its own"
    )
