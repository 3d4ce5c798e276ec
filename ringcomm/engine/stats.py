"""Counters of what a communicator's calls have moved and waited for."""

import operator
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ringcomm.support import totals


@dataclass(eq=False)
class Traffic:
    """The bytes that one run of a program moves, by rank."""

    sent: Mapping[int, int]
    received: Mapping[int, int]


class Counters:
    """Those of one operation. The maps are by rank in the communicator."""

    __slots__ = ("added", "calls", "received", "runs", "seconds", "sent", "waited")

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.calls, self.seconds = 0, 0.0
        self.added: tuple[float, ...] = 0, 0, 0, 0
        """What the process's totals have been given."""
        self.sent: defaultdict[int, int] = defaultdict(int)
        self.received: defaultdict[int, int] = defaultdict(int)
        self.waited: defaultdict[int, float] = defaultdict(float)
        self.runs: defaultdict[Traffic, int] = defaultdict(int)
        """Bytes that are not yet in `sent` and `received`. Counting runs is cheaper.

        Making a program settles them, so this holds no more than the programs in use.
        """

    def settle(self) -> None:
        while self.runs:
            traffic, runs = self.runs.popitem()
            for total, each in (self.sent, traffic.sent), (self.received, traffic.received):
                for rank, nbytes in each.items():
                    total[rank] += runs * nbytes


class Stats(dict[str, Counters]):
    """The counters by operation."""

    def __missing__(self, operation: str) -> Counters:
        counters = self[operation] = Counters()
        return counters

    def settle(self) -> None:
        for counters in list(self.values()):
            counters.settle()

    def add_to_totals(self) -> None:
        self.settle()
        for name, c in list(self.items()):
            now = c.calls, c.seconds, sum(c.sent.values()), sum(c.received.values())
            if now != c.added:
                before, c.added = c.added, now
                totals.add(name, map(operator.sub, now, before))

    def read(self, reset: bool) -> dict[str, Any]:
        self.add_to_totals()
        used = {name: c for name, c in sorted(self.items()) if c.calls or c.sent or c.received}
        operations = {
            name: {
                "calls": counters.calls,
                "seconds": counters.seconds,
                "bytes_sent": sum(counters.sent.values()),
                "bytes_received": sum(counters.received.values()),
                "peers": _by_peer([counters]),
            }
            for name, counters in used.items()
        }
        stats = {"operations": operations, "peers": _by_peer(list(used.values()))}
        for counters in used.values() if reset else ():
            counters.reset()  # in place, because plans and running calls hold them
        return stats


def _by_peer(counters: list[Counters]) -> dict[int, dict[str, float]]:
    ranks = {rank for c in counters for rank in (*c.sent, *c.received, *c.waited)}
    return {
        rank: {
            "bytes_sent": sum(c.sent.get(rank, 0) for c in counters),
            "bytes_received": sum(c.received.get(rank, 0) for c in counters),
            "seconds_waited": sum(c.waited.get(rank, 0.0) for c in counters),
        }
        for rank in sorted(ranks)
    }
