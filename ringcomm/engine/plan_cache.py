"""The cache of what a communicator has decided for the calls that it has seen."""

import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

from ringcomm.engine.context import Context
from ringcomm.support import limits

_BUDGET = 16 * limits.MIB
# Upper estimates of what a plan holds: by itself, for each rank, and for each item of its key.
_PLAN, _RANK, _ITEM = 24 * limits.KIB, 256, 256


class Plans(dict[tuple[Hashable, ...], Any]):
    """`plans[make, *description]` is `make(comm, *description)`. The oldest go once it is full."""

    def __init__(self, comm: Context) -> None:
        self._comm, self._changing = comm, threading.RLock()
        self._weights: dict[tuple[Hashable, ...], int] = {}
        self.nbytes = 0

    def __missing__(self, key: tuple[Any, ...]) -> Any:
        made = key[0](self._comm, *key[1:])
        weight = _PLAN + _RANK * self._comm.size + _weigh(key)
        with self._changing:
            self.nbytes += weight - self._weights.get(key, 0)
            self[key], self._weights[key] = made, weight
            while self.nbytes > _BUDGET and len(self._weights) > 1:
                self.pop(oldest := next(iter(self._weights)), None)
                self.nbytes -= self._weights.pop(oldest)
        return made

    def clear(self) -> None:
        with self._changing:
            super().clear()
            self._weights.clear()
            self.nbytes = 0


def _weigh(item: object) -> int:
    if isinstance(item, tuple):
        return _ITEM + sum(map(_weigh, item))
    if isinstance(item, np.dtype):
        return _ITEM * len(item.names or ())
    return 2 * len(item) if isinstance(item, str) else 32
