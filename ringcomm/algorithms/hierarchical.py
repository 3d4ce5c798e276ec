"""Hierarchical: work within each host, so that data crosses each host's link only once.

`reduce` and `broadcast` run a chain through one leader on each host, and a binomial tree under
each leader. The others cut the array into *lanes*, as many as the smallest host has ranks. The
k-th rank of every host *drives* lane k: a ring within the host brings it the lane or takes the
lane from it, and a ring of that lane's drivers crosses the links. So the ranks of a host share
its work, and on a single host this is the plain ring.

Origin: MagPIe (Kielmann et al., 1999); the two-level rings of Horovod and BlueConnect.
Cost: with h hosts of at most m ranks, about h+m rounds for each phase. A host's link carries
what it would if the host were one rank.
"""

from collections import defaultdict
from collections.abc import Iterable

from ringcomm.algorithms import chain, rooted, tree
from ringcomm.algorithms.ends import from_input, keep, to_output
from ringcomm.algorithms.ring import Ring, Share, one_each
from ringcomm.algorithms.steps import Buffer, Recv, Rounds, Send, Span, Team


def _by_host(team: Team) -> dict[int, list[int]]:
    hosts = defaultdict(list)
    for rank, host in enumerate(team.hosts):
        hosts[host].append(rank)
    return hosts


def _node(team: Team, rank: int) -> rooted.Node:
    hosts = _by_host(team)
    home = hosts.pop(team.hosts[team.root])
    home.remove(team.root)
    hosts = {team.hosts[team.root]: [team.root, *home], **hosts}
    local = hosts[team.hosts[rank]]
    above, below = tree.node(len(local), local.index(rank))
    children = [local[child] for child in below]
    if above is not None:
        return rooted.Node(local[above], children)
    parent, onward = chain.node([ranks[0] for ranks in hosts.values()], rank)
    return rooted.Node(parent, [*children, *onward])


def reduce(team: Team, rank: int) -> Rounds:
    return rooted.reduce(_node(team, rank), rank)


def broadcast(team: Team, rank: int) -> Rounds:
    return rooted.broadcast(_node(team, rank))


class _Lanes:
    """One rank's view of the lanes. A rank past the last driver *rides* in one of them."""

    def __init__(self, team: Team, rank: int) -> None:
        hosts = _by_host(team)
        self._rank = rank
        self._local = hosts[team.hosts[rank]]
        self.hosts = list(hosts.values())
        self.count = min(map(len, self.hosts))
        self.lane = self._local.index(rank) % self.count
        self.driver, *self.riders = self._local[self.lane :: self.count]
        self.alone = len(self._local) == 1

    def within(self, lanes: list[Share]) -> Ring:
        """The ring of this host's ranks, where each driver owns its lane."""
        return Ring(self._local, lanes + [()] * (len(self._local) - self.count), self._rank)

    def across(self, shares: list[Share]) -> Ring:
        """The ring of this lane's drivers, one on each host."""
        return Ring([ranks[self.lane] for ranks in self.hosts], shares, self._rank)

    def ranks_by_lane(self) -> list[Share]:
        return [self._chunks(self.hosts, lane) for lane in range(self.count)]

    def ranks_by_host(self) -> list[Share]:
        return [self._chunks([ranks], self.lane) for ranks in self.hosts]

    def _chunks(self, hosts: Iterable[list[int]], lane: int) -> Share:
        return [range(rank, rank + 1) for ranks in hosts for rank in ranks[lane :: self.count]]


def all_reduce_chunks(team: Team) -> int:
    """One for each host in each lane."""
    lanes = _Lanes(team, 0)
    return lanes.count * len(lanes.hosts)


def all_reduce(team: Team, rank: int) -> Rounds:
    if team.size == 1:
        yield [keep()]
    lanes = _Lanes(team, rank)
    width = len(lanes.hosts)
    chunks = [range(lane * width, (lane + 1) * width) for lane in range(lanes.count)]
    within = lanes.within([[lane] for lane in chunks])
    yield from within.reduce_scatter(Buffer.INPUT, Buffer.OUTPUT)
    if rank == lanes.driver:
        across = lanes.across(one_each(chunks[lanes.lane]))
        held = Buffer.INPUT if lanes.alone else Buffer.OUTPUT
        yield from across.reduce_scatter(held, Buffer.OUTPUT)
        yield from across.all_gather()
    yield from within.all_gather()


def reduce_scatter(team: Team, rank: int) -> Rounds:
    return to_output(rank, _reduce_lanes(_Lanes(team, rank), rank))


def _reduce_lanes(lanes: _Lanes, rank: int) -> Rounds:
    yield from lanes.within(lanes.ranks_by_lane()).reduce_scatter(Buffer.INPUT, Buffer.SCRATCH)
    if rank != lanes.driver:
        yield [Recv(lanes.driver, Span(Buffer.SCRATCH, rank))]
        return
    held = Buffer.INPUT if lanes.alone else Buffer.SCRATCH
    yield from lanes.across(lanes.ranks_by_host()).reduce_scatter(held, Buffer.SCRATCH)
    if lanes.riders:
        yield [Send(rider, Span(Buffer.SCRATCH, rider)) for rider in lanes.riders]


def all_gather(team: Team, rank: int) -> Rounds:
    lanes = _Lanes(team, rank)
    rounds = _gather_lanes(lanes, rank)
    return from_input(rank, rounds) if rank == lanes.driver else rounds


def _gather_lanes(lanes: _Lanes, rank: int) -> Rounds:
    if rank != lanes.driver:
        yield [Send(lanes.driver, Span(Buffer.INPUT, rank))]
    else:
        if lanes.riders:
            yield [Recv(rider, Span(Buffer.OUTPUT, rider)) for rider in lanes.riders]
        yield from lanes.across(lanes.ranks_by_host()).all_gather()
    yield from lanes.within(lanes.ranks_by_lane()).all_gather()
