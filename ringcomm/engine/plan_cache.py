"""The cache of what a communicator has decided for the calls that it has seen."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ringcomm.engine.context import Context
from ringcomm.support import limits

_BUDGET = 16 * limits.MIB
# Upper estimates of what a plan holds: by itself, for each rank, and for each item of its key.
_PLAN, _RANK, _ITEM = 24 * limits.KIB, 256, 256


class Plans(dict[tuple[Hashable, ...], Any]):
    """`plans[make, *description]` is `make(comm, *description)`. The oldest go once it is full.

    It has no lock: any thread may change it, and an exception may come between any two steps.
    """

    def __init__(self, comm: Context) -> None:
        self._comm = comm
        self._weights: dict[tuple[Hashable, ...], int] = {}

    def __missing__(self, key: tuple[Any, ...]) -> Any:
        made, weights = key[0](self._comm, *key[1:]), self._weights
        weight, older = _PLAN + _RANK * self._comm.size + _weigh(key), weights.copy()
        excess = sum(older.values()) + weight - _BUDGET
        for oldest, its_weight in older.items():
            if excess <= 0:
                break
            self.pop(oldest, None)
            weights.pop(oldest, None)
            excess -= its_weight
        weights[key], self[key] = weight, made
        return made

    def clear(self) -> None:
        self._weights.clear()
        super().clear()


def _weigh(item: object) -> int:
    if isinstance(item, tuple):
        return _ITEM + sum(map(_weigh, item))
    if isinstance(item, np.dtype):
        return _ITEM * len(item.names or ())
    return 2 * len(item) if isinstance(item, str) else 32
