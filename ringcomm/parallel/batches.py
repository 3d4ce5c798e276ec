"""Assigning a minibatch's samples to ranks, and cutting each share into microbatches."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, Literal

from ringcomm.config import check_range
from ringcomm.parallel.packing import pack, spread
from ringcomm.parallel.partition import partition
from ringcomm.support import limits


def plan_batches(
    lengths: Iterable[int],
    world_size: int,
    max_tokens: int | None,
    *,
    mode: Literal["decoupled", "aligned"] = "decoupled",
    cost: Callable[[int], float] | Iterable[float] | None = None,
) -> list[list[list[int]]]:
    """For each rank its microbatches, costliest first, each a list of indices into `lengths`.

    The ranks' total costs are as even as can be found, and no microbatch holds more than
    `max_tokens` (`None` for no cap). `cost` is a function of a sample's length, or a number for
    each sample; by default it is the length. The same arguments always give the same result.

    In `"decoupled"` mode ranks get any number of samples and microbatches, none included. In
    `"aligned"` mode sample counts differ by at most one and microbatch counts are equal, so a rank
    that runs out of samples gets an empty microbatch.
    """
    if mode not in ("decoupled", "aligned"):
        raise ValueError(f"mode must be 'decoupled' or 'aligned', not {mode!r}")
    check_range("world_size", world_size, 1, limits.WORLD_SIZE)
    cap = math.inf if max_tokens is None else _count("max_tokens", max_tokens, 1)
    sizes = [_count(f"the length of sample {i}", n, 0) for i, n in enumerate(lengths)]
    for sample, size in enumerate(sizes):
        if size > cap:
            raise ValueError(f"sample {sample} has {size} tokens, more than max_tokens = {cap}")
    costs = _costs(sizes, cost)

    shares = partition(costs, world_size, equal_counts=mode == "aligned")
    packed = [pack(share, sizes, cap) for share in shares]
    most = max(map(len, packed))
    return [
        spread(batches, most if mode == "aligned" else len(batches), sizes, costs, cap)
        for batches in packed
    ]


def _count(what: str, value: Any, least: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
    if count < least:
        raise ValueError(f"{what} must be at least {least}, not {count}")
    return count


def _costs(sizes: list[int], cost: Callable[[int], float] | Iterable[float] | None) -> list[float]:
    given = sizes if cost is None else map(cost, sizes) if callable(cost) else cost
    costs = [float(value) for value in given]
    if len(costs) != len(sizes):
        raise ValueError(f"there are {len(sizes)} samples but {len(costs)} costs")
    for sample, value in enumerate(costs):
        if not 0 <= value < math.inf:
            raise ValueError(f"the cost of sample {sample} must be finite and >= 0, not {value}")
    return costs
