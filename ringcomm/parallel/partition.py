"""Splitting costs into shares with even sums: Karmarkar-Karp differencing, then swaps.

Differencing keeps partial splits in a heap, and joins the two most uneven so that the heaviest
share of one meets the lightest of the other. If each partial split starts with one sample for
every share, counts stay equal. Swaps between pairs of shares then remove most of what is left.
"""

import heapq
from collections.abc import Sequence
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

_Split = list[tuple[float, list[int]]]
"""(load, samples) for each share that has any, heaviest first."""

_PAIRS_TRIED = 4000
"""Bounds the refinement by work, not by time, so that every rank reaches the same result."""


def partition(costs: Sequence[float], count: int, *, equal_counts: bool) -> list[list[int]]:
    """`count` lists of indices into `costs`. With `equal_counts` their lengths differ by <= 1."""
    shares = _difference(costs, count, count if equal_counts else 1)
    shares += [[] for _ in range(count - len(shares))]
    _refine(shares, np.array([*costs, 0.0]), equal_counts)
    return shares


def _difference(costs: Sequence[float], count: int, start_with: int) -> list[list[int]]:
    def entry(split: _Split, serial: int) -> tuple[float, int, _Split]:
        lightest = split[-1][0] if len(split) == count else 0
        return lightest - split[0][0], serial, split

    order = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    heap = [
        entry([(costs[sample], [sample]) for sample in order[first : first + start_with]], first)
        for first in range(0, len(order), start_with)
    ]
    heapq.heapify(heap)
    while len(heap) > 1:
        (_, serial, a), (_, _, b) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, entry(_join(a, b, count), serial))
    return [samples for _, samples in heap[0][2]] if heap else []


def _join(a: _Split, b: _Split, count: int) -> _Split:
    """With `a` lined up heaviest first and `b` heaviest last, add the shares that overlap."""
    alone_in_a, alone_in_b = count - len(b), count - len(a)
    joined = a[:alone_in_a] + b[:alone_in_b]
    for (x, xs), (y, ys) in zip(a[alone_in_a:], b[alone_in_b:][::-1], strict=True):
        xs.extend(ys)
        joined.append((x + y, xs))
    joined.sort(key=itemgetter(0), reverse=True)
    return joined


def _refine(shares: list[list[int]], costs: NDArray[np.float64], equal_counts: bool) -> None:
    """Swap samples between heavy and light shares until no swap makes a pair more even."""
    loads = [float(costs[share].sum()) for share in shares]
    tries, swapped = _PAIRS_TRIED, True
    while swapped:
        swapped = False
        order = sorted(range(len(shares)), key=loads.__getitem__)
        for heavy in reversed(order):
            for light in order:
                gap = loads[heavy] - loads[light]
                if gap <= 1e-9 * loads[heavy]:
                    break
                if (tries := tries - 1) < 0:
                    return
                may_move = not equal_counts or len(shares[heavy]) > len(shares[light])
                if moved := _swap(shares[heavy], shares[light], costs, gap, may_move):
                    loads[heavy] -= moved
                    loads[light] += moved
                    swapped = True
                    break


def _swap(
    heavy: list[int], light: list[int], costs: NDArray[np.float64], gap: float, may_move: bool
) -> float:
    """Make the swap that moves closest to half of `gap`, if any narrows it. Returns what moved.

    Moving a sample without taking one back is a swap for sample -1, whose cost is zero.
    """
    candidates = np.array([*light, -1] if may_move else light)
    candidates = candidates[costs[candidates].argsort(kind="stable")]
    given, taken = costs[heavy], costs[candidates]
    above = taken.searchsorted(given - gap / 2)
    nearest = np.array([np.maximum(above - 1, 0), np.minimum(above, len(taken) - 1)])
    moves = given - taken[nearest]
    side, position = divmod(int(np.abs(moves - gap / 2).argmin()), len(heavy))
    moved = float(moves[side, position])
    if not 1e-9 < moved / gap < 1 - 1e-9:
        return 0.0
    light.append(heavy.pop(position))
    if (sample := int(candidates[nearest[side, position]])) >= 0:
        light.remove(sample)
        heavy.append(sample)
    return moved
