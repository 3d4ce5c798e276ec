"""Choosing an algorithm, from nothing but what every rank of a call agrees on."""

import math
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from ringcomm.algorithms.registry import ALGORITHMS, Algorithm, Order
from ringcomm.limits import KIB, MIB


class Place(NamedTuple):
    """Where a rank runs."""

    host: str
    cores: int
    shared_memory: bool


class Medium(Enum):
    MEMORY = "shared memory"
    LOOPBACK = "TCP on one host"
    NETWORK = "one rank on each host"
    CLUSTER = "several ranks on a host, and several hosts"


class Fabric(NamedTuple):
    """What connects the ranks of a group."""

    hosts: tuple[int, ...]
    medium: Medium
    crowded: bool
    """Some host has more ranks than cores, so the total work counts, not the longest path."""

    @classmethod
    def of(cls, places: Sequence[Place]) -> "Fabric":
        ranks = Counter(place.host for place in places)
        numbers = {host: number for number, host in enumerate(ranks)}
        if len(ranks) > 1:
            medium = Medium.NETWORK if len(ranks) == len(places) else Medium.CLUSTER
        else:
            medium = Medium.MEMORY if all(p.shared_memory for p in places) else Medium.LOOPBACK
        # A rank that is bound to cores of its own sees only those.
        crowded = any(1 < place.cores < ranks[place.host] for place in places)
        return cls(tuple(numbers[place.host] for place in places), medium, crowded)

    @property
    def segment_size(self) -> int:
        return {Medium.MEMORY: MIB, Medium.LOOPBACK: 512 * KIB}.get(self.medium, 128 * KIB)

    @property
    def window(self) -> int:
        """Segments of one transfer that are under way at once."""
        return 2 if self.medium in (Medium.MEMORY, Medium.LOOPBACK) else 16


Ladder = Sequence[tuple[float, str]]
"""Algorithms, each with the largest array, in bytes, that it is chosen for."""
_REST = math.inf


def _crossovers(collective: str, fabric: Fabric) -> Ladder:
    """As measured by `python -m bench.algorithms`."""
    size, medium = len(fabric.hosts), fabric.medium
    local = medium in (Medium.MEMORY, Medium.LOOPBACK)
    large = "hierarchical" if medium is Medium.CLUSTER else "ring"
    match collective:
        case "all_reduce" if local and fabric.crowded:
            return (512 * KIB, "tree"), (_REST, "halving_doubling")
        case "all_reduce" if local:
            small = 512 * KIB if size == 2 else 64 * KIB
            return (small, "recursive_doubling"), (2 * MIB, "halving_doubling"), (_REST, "ring")
        case "all_reduce" if medium is Medium.CLUSTER:
            return (16 * KIB, "tree"), (_REST, large)
        case "all_reduce":
            middle = "halving_doubling" if size.bit_count() == 1 else "double_tree"
            return (8 * KIB, "recursive_doubling"), (size * 32 * KIB, middle), (_REST, large)
        case "broadcast" | "reduce":
            return ((_REST, "tree"),) if local else ((64 * KIB, "tree"), (_REST, large))
        case "all_gather":
            return (size * 16 * KIB, "recursive_doubling"), (_REST, large)
        case "reduce_scatter":
            return (size * 16 * KIB, "halving_doubling"), (_REST, large)
        case "gather" | "scatter":
            return (64 * KIB if size > 16 else 0, "tree"), (_REST, "linear")
        case "all_to_all":
            return (size * 64 * KIB, "linear"), (_REST, "pairwise")
        case "scan" | "exscan":
            return (0 if fabric.crowded else 64 * KIB, "recursive_doubling"), (_REST, "ring")
        case _:
            return ((_REST, "tree" if fabric.crowded else "dissemination"),)


_IN_ORDER: dict[str, Ladder] = {
    "all_reduce": ((64 * KIB, "linear"), (_REST, "ordered")),
    "reduce": ((_REST, "linear"),),
    "reduce_scatter": ((_REST, "ordered"),),
    "scan": ((_REST, "ring"),),
    "exscan": ((_REST, "ring"),),
}


def choose(
    collective: str, fabric: Fabric, nbytes: int, order: Order = Order.ANY, name: str | None = None
) -> Algorithm:
    """The algorithm called `name`, or else the fastest that keeps to `order`."""
    known = ALGORITHMS[collective]
    if name is None:
        best = known[_climb(_crossovers(collective, fabric), nbytes)]
        return best if best.order >= order else known[_climb(_IN_ORDER[collective], nbytes)]
    if not isinstance(name, str):
        raise TypeError(f"algorithm must be a name, not {type(name).__name__}")
    if name not in known:
        raise ValueError(f"{collective} has no algorithm {name!r}: use {', '.join(known)}")
    if known[name].order < order:
        fit = ", ".join(each.name for each in known.values() if each.order >= order)
        need = "a deterministic reduction" if order is Order.LEFT_FOLD else "a custom op"
        raise ValueError(f"{name!r} does not keep the order that {need} needs: use {fit}")
    return known[name]


def _climb(ladder: Ladder, nbytes: int) -> str:
    return next(name for limit, name in ladder if nbytes <= limit)
