"""Choosing an algorithm, from nothing but what every rank of a call agrees on."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from ringcomm.algorithms.registry import ALGORITHMS, Algorithm, Order, folding
from ringcomm.support.limits import KIB, MIB

SLOTS = "slots"
"""The name under which the slots executor and its algorithms can be asked for."""
MOST_RANKS_IN_SLOTS = 16
"""Each rank reads the flag and the slot of every other, which stops paying beyond a few."""
SMALL = 64 * KIB
"""Up to this size, a few calls by messages take less time than making the slots does."""


class Place(NamedTuple):
    """Where a rank runs."""

    host: str
    cores: int
    """How many CPUs it can keep busy. A container's quota makes that fewer than `cpu_mask` has."""
    shared_memory: bool
    readers: str | None
    """Equal for the ranks of a host that can read each other's arrays."""
    cpu_mask: int = 0
    """The CPUs that it may run on, with one bit for each."""


def _is_oversubscribed(places: Sequence[Place]) -> bool:
    """Whether, for some rank, the ranks that are confined to its CPUs outnumber its cores."""
    hosts: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for place in places:
        hosts[place.host][place.cpu_mask] += 1
    return any(
        sum(ranks for mask, ranks in hosts[host].items() if not mask & ~own) > cores
        for host, own, cores in {(place.host, place.cpu_mask, place.cores) for place in places}
    )


class Medium(Enum):
    MEMORY = "shared memory"
    LOOPBACK = "TCP on one host"
    NETWORK = "one rank on each host"
    CLUSTER = "several ranks on a host, and several hosts"


class Topology(NamedTuple):
    """What connects the ranks of a group."""

    hosts: tuple[int, ...]
    medium: Medium
    oversubscribed: bool
    """Some host has more ranks than cores, so the total work counts, not the longest path."""
    single_copy: bool
    """Every rank can read the others' arrays."""
    has_local_slots: bool = False
    """The group spans hosts, and the ranks of each can share slots."""

    @classmethod
    def of(cls, places: Sequence[Place]) -> "Topology":
        ranks = Counter(place.host for place in places)
        numbers = {host: number for number, host in enumerate(ranks)}
        if len(ranks) > 1:
            medium = Medium.NETWORK if len(ranks) == len(places) else Medium.CLUSTER
        else:
            medium = Medium.MEMORY if all(p.shared_memory for p in places) else Medium.LOOPBACK
        oversubscribed = _is_oversubscribed(places)
        readers = {place.readers for place in places}
        single_copy = medium is Medium.MEMORY and len(readers) == 1 and None not in readers
        few = medium is Medium.CLUSTER and max(ranks.values()) <= MOST_RANKS_IN_SLOTS
        local_slots = few and all(place.shared_memory for place in places)
        hosts = tuple(numbers[place.host] for place in places)
        return cls(hosts, medium, oversubscribed, single_copy, local_slots)

    @property
    def one_host(self) -> bool:
        return self.medium in (Medium.MEMORY, Medium.LOOPBACK)

    def local_ranks(self, rank: int) -> list[int]:
        """The ranks on the host of `rank`, which is one of them."""
        return [each for each, host in enumerate(self.hosts) if host == self.hosts[rank]]

    def ranks_by_host(self) -> list[list[int]]:
        hosts = defaultdict(list)
        for rank, host in enumerate(self.hosts):
            hosts[host].append(rank)
        return list(hosts.values())

    @property
    def has_slots(self) -> bool:
        return self.medium is Medium.MEMORY and 1 < len(self.hosts) <= MOST_RANKS_IN_SLOTS

    @property
    def slot_size(self) -> int:
        """Long slots need few barriers. Many ranks get shorter ones, to bound a group's memory."""
        return 256 * KIB * max(1, min(4, MOST_RANKS_IN_SLOTS // len(self.hosts)))

    def segment_size(self, nbytes: int | None, streams: int, trips: int = 1) -> int:
        """For an array of `nbytes` that ranks may pass on, or `None` if it only makes one hop.

        An array that makes two `trips`, as in an all-reduce, takes twice as long. So it can afford
        segments that are twice as long.
        """
        if not self.one_host:
            # Long segments cost a fast link less CPU, but each hop delays a chain by one of them.
            hops, longest = max(1, len(self.hosts) - 2), 512 * KIB // streams
            affordable = longest if nbytes is None else nbytes // (16 * hops) // KIB * KIB
            return max(128 * KIB, trips * min(affordable, longest))
        return 2 * MIB if self.medium is Medium.LOOPBACK and self.oversubscribed else MIB

    def window(self, segment_size: int) -> int:
        """Segments under way at once on each stream. More would overrun a switch's queues."""
        return 2 if self.one_host else max(2, min(8, MIB // segment_size))


Ranges = Sequence[tuple[float, str]]
"""Algorithms, each with the largest array, in bytes, that it is chosen for."""
_REST = math.inf
_FEW = 16
"""Up to this many ranks, one may talk to all the others directly."""


def _crossovers(collective: str, topology: Topology) -> Ranges:
    """As `python -m bench.algorithms` measures them."""
    size = len(topology.hosts)
    if not topology.one_host:
        return _between_hosts(collective, size, topology.medium is Medium.CLUSTER)
    shared = topology.medium is Medium.MEMORY
    oversubscribed = topology.oversubscribed and _oversubscribed(collective, size, shared)
    return oversubscribed or _on_one_host(collective, size)


def _on_one_host(collective: str, size: int) -> Ranges:
    """On one host latency dominates, so the algorithms with few rounds win up to large sizes."""
    match collective:
        case "all_reduce" if size <= 2:
            return (MIB, "recursive_doubling"), (_REST, "ring")
        case "all_reduce":
            return (256 * KIB, "recursive_doubling"), (4 * MIB, "halving_doubling"), (_REST, "ring")
        case "broadcast" | "reduce":
            return (4 * MIB, "tree"), (_REST, "ring")
        case "all_gather":
            return (4 * MIB, "recursive_doubling"), (_REST, "ring")
        case "reduce_scatter":
            return (4 * MIB, "halving_doubling"), (_REST, "pairwise")
        case "gather" | "scatter":
            return (64 * KIB if size > _FEW else -1, "tree"), (_REST, "linear")
        case "all_to_all":
            return ((_REST, "linear" if size <= _FEW else "pairwise"),)
        case "scan" | "exscan":
            return (256 * KIB, "recursive_doubling"), (_REST, "ring")
        case _:
            return ((_REST, "dissemination"),)


def _oversubscribed(collective: str, size: int, shared: bool) -> Ranges | None:
    """Ranks take turns on the cores, so the fewest messages in all win."""
    flat = "linear" if size <= _FEW else "tree"
    match collective:
        case "all_reduce" if shared:
            return ((128 if size > 4 else 64) * KIB, flat), (_REST, "tree")
        case "all_reduce" if size <= 4:
            return (64 * KIB, flat), (4 * MIB, "halving_doubling"), (_REST, "ring")
        case "all_reduce":
            return (64 * KIB, flat), (4 * MIB, "tree"), (_REST, "ring")
        case "reduce":
            large = "ring" if size > 4 else "tree"
            return ((64 if shared else 256) * KIB, flat), (4 * MIB, "tree"), (_REST, large)
        case "broadcast":
            return (4 * KIB, flat), (_REST, "tree")
        case "all_gather" if size <= _FEW:
            small = "star" if size > 4 else "recursive_doubling"
            middle = MIB if size > 4 and not shared else 256 * KIB
            return (128 * KIB, small), (middle, "recursive_doubling"), (_REST, "linear")
        case "scan" | "exscan":
            return ((_REST, "ring"),)
        case "barrier":
            return ((_REST, flat),)
    return None


def _between_hosts(collective: str, size: int, clustered: bool) -> Ranges:
    """The link is the limit for all but small arrays."""
    large = "hierarchical" if clustered else "ring"
    match collective:
        case "all_reduce" if clustered:
            return (32 * KIB, "tree"), (_REST, large)
        case "all_reduce":
            middle = "halving_doubling" if size.bit_count() == 1 else "double_tree"
            return (32 * KIB, "recursive_doubling"), (size * 128 * KIB, middle), (_REST, large)
        case "reduce" if size <= 4 and not clustered:
            return (4 * KIB, "linear"), (_REST, large)
        case "broadcast" | "reduce":
            return (4 * KIB, "tree"), (_REST, large)
        case "all_gather" | "reduce_scatter":
            few_rounds = "recursive_doubling" if collective == "all_gather" else "halving_doubling"
            direct = size * 64 * KIB if size <= _FEW and not clustered else -1
            few = size * (4 if clustered else 16) * KIB
            return (few, few_rounds), (direct, "pairwise"), (_REST, large)
        case "all_to_all":
            return (_REST if size <= 4 else size * 64 * KIB, "linear"), (_REST, "pairwise")
        case "scan" | "exscan":
            return (4 * KIB if size > 4 else -1, "recursive_doubling"), (_REST, "ring")
    return _on_one_host(collective, size)


_IN_ORDER: dict[str, Ranges] = {
    "all_reduce": ((64 * KIB, "linear"), (_REST, "ordered")),
    "reduce": ((_REST, "linear"),),
    "reduce_scatter": ((_REST, "ordered"),),
    "scan": ((_REST, "ring"),),
    "exscan": ((_REST, "ring"),),
}


def _spreads(collective: str, topology: Topology, nbytes: int) -> bool:
    """Whether to spread the folds over the ranks, which takes many more messages."""
    if not topology.one_host:
        return nbytes > 4 * KIB
    if not topology.oversubscribed:
        return nbytes > 32 * KIB
    return collective == "all_reduce" and nbytes > len(topology.hosts) * 128 * KIB


def must_widen(collective: str, topology: Topology, name: str | None, keyed: bool) -> bool:
    """Whether 16-bit floats must travel as float32, because ranks pass partial results on."""
    in_slots = topology.has_slots and not keyed
    passes_on = name not in (SLOTS, None) or (collective.endswith("scan") and not in_slots)
    return passes_on and len(topology.hosts) > 2


def choose(
    collective: str,
    topology: Topology,
    nbytes: int,
    order: Order = Order.ANY,
    name: str | None = None,
    folds: bool = False,
) -> Algorithm:
    """The algorithm called `name`, or else the fastest that keeps to `order`.

    If the reduction `folds`, no partial result may be passed on. Two ranks never have one.
    """
    known = ALGORITHMS[collective]
    if name is None and folds and len(topology.hosts) > 2:
        by_host = topology.medium is Medium.CLUSTER and order is Order.ANY
        return folding(collective, _spreads(collective, topology, nbytes), by_host)
    if name is None:
        best = known[_look_up(_crossovers(collective, topology), nbytes)]
        return best if best.order >= order else known[_look_up(_IN_ORDER[collective], nbytes)]
    if not isinstance(name, str):
        raise TypeError(f"algorithm must be a name, not {type(name).__name__}")
    if name not in known:
        raise ValueError(f"{collective} has no algorithm {name!r}: use {', '.join(known)}")
    if known[name].order < order:
        fit = ", ".join(each.name for each in known.values() if each.order >= order)
        need = "a deterministic reduction" if order is Order.LEFT_FOLD else "a custom op"
        raise ValueError(f"{name!r} does not keep the order that {need} needs: use {fit}")
    return known[name]


_TWO_LEVELS = "all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "barrier"
"""The collectives that have phases within each host. In the others, ranks exchange directly."""


class Choice(NamedTuple):
    name: str
    in_slots: bool
    algorithm: Algorithm
    """What the message executor runs: for `in_slots`, only if the call has no place in them."""
    two_levels: bool = False
    """The slots do the phases within each host, and messages the one between the hosts."""


def select(
    collective: str,
    topology: Topology,
    nbytes: int,
    order: Order = Order.ANY,
    name: str | None = None,
    keyed: bool = False,
    folds: bool = False,
) -> Choice:
    """As `choose`, with the executor too. Only calls in the order can use the slots."""
    if topology.has_slots and not keyed and name in (SLOTS, None):
        # The slots fold from the left, and so do the messages that a subgroup may begin with.
        alike = collective in _IN_ORDER and len(topology.hosts) > 2 and nbytes <= SMALL
        order = Order.LEFT_FOLD if alike else order
        return Choice(SLOTS, True, choose(collective, topology, nbytes, order, None, folds))
    local = topology.has_local_slots and collective in _TWO_LEVELS and order is Order.ANY
    if local and not keyed and name in (SLOTS, None):
        return Choice(SLOTS, False, choose(collective, topology, nbytes, folds=folds), True)
    algorithm = choose(collective, topology, nbytes, order, name, folds)
    return Choice(algorithm.name, False, algorithm)


def is_two_shot(size: int, nbytes: int, costly: bool) -> bool:
    """Whether an all-reduce in the slots should reduce each element on one rank only.

    Two ranks copy no less that way. They only gain where the arithmetic is `costly`, or the array
    is too long for a core's cache.
    """
    if costly:
        return nbytes > 32 * KIB
    return size * nbytes > 256 * KIB if size > 2 else nbytes >= 4 * MIB


def _look_up(ranges: Ranges, nbytes: int) -> str:
    return next(name for limit, name in ranges if nbytes <= limit)
