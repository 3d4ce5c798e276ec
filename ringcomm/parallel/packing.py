"""Cutting one rank's samples into microbatches under a token cap, which is bin packing."""

import bisect
import heapq
import math
from collections.abc import Sequence

Batches = list[list[int]]

_SEARCHED_SAMPLES = 24
_SEARCH_STEPS = 3000


def pack(samples: list[int], sizes: Sequence[int], cap: float) -> Batches:
    """As few microbatches as best-fit finds, or as a bounded search does for a small share."""
    samples = sorted(samples, key=sizes.__getitem__, reverse=True)
    best = _best_fit(samples, sizes, cap)
    least = max(1, math.ceil(sum(sizes[sample] for sample in samples) / cap))
    while len(samples) <= _SEARCHED_SAMPLES and len(best) > least:
        if not (fewer := _search(samples, sizes, cap, len(best) - 1)):
            break
        best = fewer
    return best


def _best_fit(samples: list[int], sizes: Sequence[int], cap: float) -> Batches:
    """Put each sample in the fullest microbatch that has room for it."""
    batches: Batches = []
    rooms: list[tuple[float, int]] = []
    for sample in samples:
        position = bisect.bisect_left(rooms, (sizes[sample], 0))
        if position < len(rooms):
            room, batch = rooms.pop(position)
        else:
            room, batch = cap, len(batches)
            batches.append([])
        batches[batch].append(sample)
        bisect.insort(rooms, (room - sizes[sample], batch))
    return batches


def _search(samples: list[int], sizes: Sequence[int], cap: float, count: int) -> Batches | None:
    """Backtrack for a way into `count` microbatches. `samples` are longest first."""
    batches: Batches = [[] for _ in range(count)]
    rooms, steps, shortest = [cap] * count, _SEARCH_STEPS, sizes[samples[-1]]

    def place(position: int, spare: float) -> bool:
        """`spare` is how much more room may be wasted in ends too short for any sample."""
        nonlocal steps
        steps -= 1
        if position == len(samples):
            return True
        if spare < 0 or steps < 0:
            return False
        size = sizes[samples[position]]
        for room in sorted({room for room in rooms if room >= size}):
            batch, left = rooms.index(room), room - size
            rooms[batch] = left
            if place(position + 1, spare - left if left < shortest else spare):
                batches[batch].append(samples[position])
                return True
            rooms[batch] = room
        return False

    found = place(0, count * cap - sum(sizes[sample] for sample in samples))
    return [batch for batch in batches if batch] if found else None


def spread(
    batches: Batches, count: int, sizes: Sequence[int], costs: Sequence[float], cap: float
) -> Batches:
    """The same samples in `count` microbatches, no fewer than now, as even as the cap allows.

    The costliest come first, so that synchronized ranks run their slow microbatches together.
    """
    samples = [sample for batch in batches for sample in batch]
    for weights in (costs, sizes):
        result = _greedy_split(samples, weights, count)
        if all(sum(sizes[sample] for sample in batch) <= cap for batch in result):
            break
    else:
        result = list(batches)
        while len(result) < count:
            result.sort(key=len)
            result += _greedy_split(result.pop(), costs, 2)
    return sorted(map(sorted, result), key=lambda batch: -sum(costs[sample] for sample in batch))


def _greedy_split(samples: list[int], weights: Sequence[float], count: int) -> Batches:
    """Put each sample, heaviest first, in the microbatch that is lightest so far."""
    batches: Batches = [[] for _ in range(count)]
    heap = [(0.0, 0, batch) for batch in range(count)]
    for sample in sorted(samples, key=weights.__getitem__, reverse=True):
        load, members, batch = heap[0]
        batches[batch].append(sample)
        heapq.heapreplace(heap, (load + weights[sample], members + 1, batch))
    return batches
