"""Direct: every operand of a chunk goes straight to the chunk's owner, which folds them at once.

No partial result is passed on, so 16-bit floats travel as they are, and yet are added in float32
and rounded once. With `by_host`, each host first folds its own operands, so that the data crosses
each host's link only once. That rounds once within a host, and once between the hosts.

Origin: the two-shot all-reduce of GPU libraries, which is a pairwise exchange with a late fold.
Cost: with the work `spread`, a link carries no more than in a ring, but all ranks are connected to
each other. Otherwise one rank owns the whole array, which takes the fewest messages.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ringcomm.algorithms.steps import Buffer, Collect, Fold, Recv, Rounds, Send, Span, Step, Team

_AT_ONCE = 3
"""The hosts that send to one host in a round. More would overrun a switch's queues."""


class _Route(NamedTuple):
    """One rank's view of the way that a chunk takes."""

    chunk: int
    owner: int
    leaders: Sequence[int]
    """The rank that folds the chunk on each host."""
    leader: int
    """The one on this rank's host."""


class Direct(NamedTuple):
    collective: str
    spread: bool
    by_host: bool

    def chunks(self, team: Team) -> int:
        return len(self._owners(team))

    def _hosts(self, team: Team) -> list[list[int]]:
        hosts = defaultdict(list)
        for rank, host in enumerate(team.hosts):
            hosts[host if self.by_host else 0].append(rank)
        return list(hosts.values())

    def _owners(self, team: Team) -> list[int]:
        """A root owns none of a spread `reduce`, since it must also receive the whole result."""
        hosts = self._hosts(team)
        if self.collective == "reduce_scatter":
            return list(range(team.size))
        if self.spread and self.collective == "all_reduce":
            return [rank for ranks in zip(*hosts, strict=False) for rank in ranks]
        units = hosts if self.by_host else [[rank] for rank in range(team.size)]
        others = [ranks[0] for ranks in units if team.root not in ranks]
        return others if self.spread and len(others) > 1 else [team.root]

    def rounds(self, team: Team, rank: int) -> Rounds:
        hosts, routes = self._hosts(team), []
        here = next(number for number, ranks in enumerate(hosts) if rank in ranks)
        places = {each: place for ranks in hosts for place, each in enumerate(ranks)}
        for chunk, owner in enumerate(self._owners(team)):
            leaders = [ranks[places[owner] % len(ranks)] for ranks in hosts]
            routes.append(_Route(chunk, owner, leaders, leaders[here]))
        local, led = hosts[here], [route for route in routes if route.leader == rank]
        near = [(route.chunk, route.leader, local) for route in routes]
        far = [(route.chunk, route.owner, route.leaders) for route in led]
        keeps = self.collective != "reduce" or rank == team.root
        result = Buffer.OUTPUT if keeps else Buffer.SCRATCH
        if len(hosts) == 1:
            yield from _fold(team, rank, near, Buffer.INPUT, result, 1)
        else:
            scale = max(map(len, hosts))
            yield from _fold(team, rank, near, Buffer.INPUT, Buffer.SCRATCH, scale, partial=True)
            yield from _fold(team, rank, far, Buffer.SCRATCH, result, scale)
        if self.collective == "all_reduce":
            yield from _share(team, rank, far, result)
            yield from _share(team, rank, near, result)
        elif self.collective == "reduce":
            yield from _share(team, rank, [(r.chunk, r.owner, [team.root]) for r in routes], result)


_Parts = Iterable[tuple[int, int, Sequence[int]]]
"""Chunks, each with the rank that folds it and the ranks that take part."""


def _fold(
    team: Team,
    rank: int,
    parts: _Parts,
    source: Buffer,
    into: Buffer,
    scale: int,
    partial: bool = False,
) -> Rounds:
    moves, folds = list[Send | Recv | Collect](), list[Step]()
    for chunk, folder, ranks in parts:
        mine, result = Span(source, chunk), Span(into, chunk)
        if folder == rank:
            moves += [Collect(peer, chunk) for peer in ranks if peer != rank]
            operands = [mine if peer == rank else peer for peer in ranks]
            folds.append(Fold(result, operands, scale, partial))
        else:
            moves.append(Send(folder, mine))
    yield from _in_turns(team, rank, moves)
    if folds:
        yield folds


def _share(team: Team, rank: int, parts: _Parts, held: Buffer) -> Rounds:
    moves = list[Send | Recv | Collect]()
    for chunk, folder, ranks in parts:
        if folder == rank:
            moves += [Send(peer, Span(held, chunk)) for peer in ranks if peer != rank]
        elif rank in ranks:
            moves.append(Recv(folder, Span(Buffer.OUTPUT, chunk)))
    return _in_turns(team, rank, moves)


def _in_turns(team: Team, rank: int, moves: Iterable[Send | Recv | Collect]) -> Rounds:
    """A message's turn is given by how far its receiver's host lies ahead of its sender's."""
    turns, hosts = defaultdict(list), max(team.hosts) + 1
    for move in sorted(moves, key=lambda move: (move.peer - rank) % team.size):
        ahead = team.hosts[move.peer] - team.hosts[rank]
        distance = (ahead if isinstance(move, Send) else -ahead) % hosts
        turns[max(0, distance - 1) // _AT_ONCE].append(move)
    return (turns[turn] for turn in sorted(turns))


def prefixes(inclusive: bool, team: Team, rank: int) -> Rounds:
    """A scan in which each rank sends its operand to all later ones, as it would in the slots."""
    sends = [Send(peer, Span(Buffer.INPUT)) for peer in range(rank + 1, team.size)]
    yield [*sends, *(Collect(peer, 0) for peer in range(rank))]
    if operands := [*range(rank), *[Span(Buffer.INPUT)] * inclusive]:
        yield [Fold(Span(Buffer.OUTPUT), operands)]
