"""Hierarchical: work within each host, so that data crosses each host's link only once.

`reduce` and `broadcast` run a chain through one leader on each host, and a binomial tree under
each leader. The others cut the array into *partitions*, as many as the smallest host has ranks.
The k-th rank of every host is its *leader* for partition k. A ring within the host moves the
partition to or from its leader, and a ring of those leaders crosses the links. So the ranks of a
host share its work, and on a single host this is the plain ring.

Origin: MagPIe (Kielmann et al., 1999); the two-level rings of Horovod and BlueConnect.
Cost: with h hosts of at most m ranks, about h+m rounds for each phase. A host's link carries
what it would if the host were one rank.
"""

from collections import defaultdict
from collections.abc import Iterable

from ringcomm.algorithms import chain, rooted, tree
from ringcomm.algorithms.own_chunk import copy_input, from_input, to_output
from ringcomm.algorithms.ring import Ring, Share, one_each
from ringcomm.algorithms.steps import Buffer, Recv, Rounds, Send, Span, Team


def _by_host(team: Team) -> dict[int, list[int]]:
    hosts = defaultdict(list)
    for rank, host in enumerate(team.hosts):
        hosts[host].append(rank)
    return hosts


def _node(team: Team, rank: int) -> rooted.TreeNode:
    hosts = _by_host(team)
    home = hosts.pop(team.hosts[team.root])
    home.remove(team.root)
    hosts = {team.hosts[team.root]: [team.root, *home], **hosts}
    local = hosts[team.hosts[rank]]
    above, below = tree.node(len(local), local.index(rank))
    children = [local[child] for child in below]
    if above is not None:
        return rooted.TreeNode(local[above], children)
    parent, onward = chain.node([ranks[0] for ranks in hosts.values()], rank)
    return rooted.TreeNode(parent, [*children, *onward])


def reduce(team: Team, rank: int) -> Rounds:
    return rooted.reduce(_node(team, rank), rank)


def broadcast(team: Team, rank: int) -> Rounds:
    return rooted.broadcast(_node(team, rank))


class _Partitions:
    """One rank's view of the partitions. A rank that leads none follows one of the leaders."""

    def __init__(self, team: Team, rank: int) -> None:
        hosts = _by_host(team)
        self._rank = rank
        self._local = hosts[team.hosts[rank]]
        self.hosts = list(hosts.values())
        self.count = min(map(len, self.hosts))
        self.index = self._local.index(rank) % self.count
        self.leader, *self.followers = self._local[self.index :: self.count]
        self.alone = len(self._local) == 1

    def within(self, parts: list[Share]) -> Ring:
        """The ring of this host's ranks, where each leader owns its partition."""
        return Ring(self._local, parts + [()] * (len(self._local) - self.count), self._rank)

    def across(self, shares: list[Share]) -> Ring:
        """The ring of this partition's leaders, one on each host."""
        return Ring([ranks[self.index] for ranks in self.hosts], shares, self._rank)

    def ranks_by_partition(self) -> list[Share]:
        return [self._chunks(self.hosts, index) for index in range(self.count)]

    def ranks_by_host(self) -> list[Share]:
        return [self._chunks([ranks], self.index) for ranks in self.hosts]

    def _chunks(self, hosts: Iterable[list[int]], index: int) -> Share:
        return [range(rank, rank + 1) for ranks in hosts for rank in ranks[index :: self.count]]


def all_reduce_chunks(team: Team) -> int:
    """One for each host in each partition."""
    parts = _Partitions(team, 0)
    return parts.count * len(parts.hosts)


def all_reduce(team: Team, rank: int) -> Rounds:
    if team.size == 1:
        yield [copy_input()]
    parts = _Partitions(team, rank)
    width = len(parts.hosts)
    chunks = [range(index * width, (index + 1) * width) for index in range(parts.count)]
    within = parts.within([[part] for part in chunks])
    yield from within.reduce_scatter(Buffer.INPUT, Buffer.OUTPUT)
    if rank == parts.leader:
        across = parts.across(one_each(chunks[parts.index]))
        held = Buffer.INPUT if parts.alone else Buffer.OUTPUT
        yield from across.reduce_scatter(held, Buffer.OUTPUT)
        yield from across.all_gather()
    yield from within.all_gather()


def reduce_scatter(team: Team, rank: int) -> Rounds:
    return to_output(rank, _reduce_partitions(_Partitions(team, rank), rank))


def _reduce_partitions(parts: _Partitions, rank: int) -> Rounds:
    yield from parts.within(parts.ranks_by_partition()).reduce_scatter(Buffer.INPUT, Buffer.SCRATCH)
    if rank != parts.leader:
        yield [Recv(parts.leader, Span(Buffer.SCRATCH, rank))]
        return
    held = Buffer.INPUT if parts.alone else Buffer.SCRATCH
    yield from parts.across(parts.ranks_by_host()).reduce_scatter(held, Buffer.SCRATCH)
    if parts.followers:
        yield [Send(follower, Span(Buffer.SCRATCH, follower)) for follower in parts.followers]


def all_gather(team: Team, rank: int) -> Rounds:
    parts = _Partitions(team, rank)
    rounds = _gather_partitions(parts, rank)
    return from_input(rank, rounds) if rank == parts.leader else rounds


def _gather_partitions(parts: _Partitions, rank: int) -> Rounds:
    if rank != parts.leader:
        yield [Send(parts.leader, Span(Buffer.INPUT, rank))]
    else:
        if parts.followers:
            yield [Recv(follower, Span(Buffer.OUTPUT, follower)) for follower in parts.followers]
        yield from parts.across(parts.ranks_by_host()).all_gather()
    yield from parts.within(parts.ranks_by_partition()).all_gather()
