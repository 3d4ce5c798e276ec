"""Recursive doubling: exchange all that is known with the rank 1, 2, 4, ... away.

What a rank knows doubles in every round, which gives the fewest rounds possible. The reductions
move the whole array each time, so they suit short ones. In `all_reduce` both ends of an exchange
compute the same sum, the lower rank's operand first.

Origin: Kogge and Stone (1973), Hillis and Steele (1986); MPICH's choice for short messages.
Cost: log2 n rounds, each of the whole array; `all_gather` sends (n-1)/n of its result in all.
"""

from collections.abc import Callable

from ringcomm.algorithms.fold import Fold
from ringcomm.algorithms.own_chunk import copy_input, from_input, span
from ringcomm.algorithms.steps import Buffer, Combine, Recv, Rounds, Send, Span, Step, Team

_MINE, _RESULT = Span(Buffer.INPUT), Span(Buffer.OUTPUT)


def all_reduce(team: Team, rank: int) -> Rounds:
    fold = Fold(team.size, rank)
    if team.size == 1:
        yield [copy_input()]
    elif fold.is_extra:
        yield from fold.delegate(_MINE, _RESULT)
    else:
        yield from fold.combine_extra(_RESULT)
        held = _RESULT if fold.paired else _MINE
        for peer in map(fold.peer, fold.distances):
            yield [Send(peer, held, snapshot=True), Combine(peer, _RESULT, held, rank < peer)]
            held = _RESULT
        yield from fold.send_to_extra(_RESULT)


def double(fold: Fold, chunks: Callable[[range], range]) -> Rounds:
    """All-gather in OUTPUT among the vertices, where `chunks` says what a block of them holds."""
    for distance in fold.distances:
        peer = fold.peer(distance)
        mine, theirs = (span(Buffer.OUTPUT, chunks(half)) for half in fold.halves(distance))
        yield [Send(peer, mine), Recv(peer, theirs)]


def all_gather(team: Team, rank: int) -> Rounds:
    fold = Fold(team.size, rank)
    everything = Span(Buffer.OUTPUT, 0, team.size)
    if fold.is_extra:
        yield from fold.delegate(Span(Buffer.INPUT, rank), everything)
    elif fold.paired:
        yield [copy_input(rank), Recv(fold.partner, Span(Buffer.OUTPUT, fold.partner))]
        yield from double(fold, fold.ranks)
        yield from fold.send_to_extra(everything)
    else:
        yield from from_input(rank, double(fold, fold.ranks))


def _prefixes(ranks: range, rank: int, held: Span) -> Rounds:
    """After the round at distance d, a rank holds the reduction of the 2d ranks that end in it."""
    for bit in range((len(ranks) - 1).bit_length()):
        before, after = rank - (1 << bit), rank + (1 << bit)
        steps: list[Step] = []
        if after in ranks:
            steps.append(Send(after, held, snapshot=before in ranks and held == _RESULT))
        if before in ranks:
            steps.append(Combine(before, _RESULT, held, mine_first=False))
            held = _RESULT
        if steps:
            yield steps


def scan(team: Team, rank: int) -> Rounds:
    rounds = _prefixes(range(team.size), rank, _MINE)
    return rounds if rank else from_input(0, rounds)


def exscan(team: Team, rank: int) -> Rounds:
    """Shift every input one rank up, then scan among the ranks that received one."""
    onward = [Send(rank + 1, _MINE)] if rank + 1 < team.size else []
    if rank:
        yield [*onward, Recv(rank - 1, _RESULT)]
        yield from _prefixes(range(1, team.size), rank, _RESULT)
    elif onward:
        yield onward
