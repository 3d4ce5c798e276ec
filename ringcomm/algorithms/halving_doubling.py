"""Halving and doubling: reduce-scatter by swapping halves, then all-gather by retracing the steps.

A rank gives its peer the half of the array that the peer's side will own and reduces the other,
then does the same with a quarter and a nearer peer. That moves as few bytes as a ring, in
logarithmically many rounds, when n is a power of two.

Origin: Rabenseifner (2004); Thakur, Rabenseifner and Gropp (2005).
Cost: log2 n rounds and (n-1)/n of the array sent by each rank, for each of the two phases.
"""

from collections.abc import Callable

from ringcomm.algorithms.fold import Fold
from ringcomm.algorithms.own_chunk import copy_input, span, to_output
from ringcomm.algorithms.recursive_doubling import double
from ringcomm.algorithms.steps import Buffer, Combine, Rounds, Send, Span, Team


def _halve(fold: Fold, chunks: Callable[[range], range], into: Buffer) -> Rounds:
    held = into if fold.paired else Buffer.INPUT
    for distance in reversed(fold.distances):
        peer = fold.peer(distance)
        kept, given = ([chunks(half)] for half in fold.halves(distance))
        if distance == 1:  # A rank's chunk and its extra partner's go to different buffers.
            kept, given = ([range(c, c + 1) for c in runs[0]] for runs in (kept, given))
        yield [
            *(Send(peer, span(held, run)) for run in given),
            *(Combine(peer, span(into, run), span(held, run)) for run in kept),
        ]
        held = into


def _one_each(vertices: range) -> range:
    return vertices


def all_reduce(team: Team, rank: int) -> Rounds:
    fold = Fold(team.size, rank)
    result = Span(Buffer.OUTPUT, 0, fold.vertices)
    if team.size == 1:
        yield [copy_input()]
    elif fold.is_extra:
        yield from fold.delegate(Span(Buffer.INPUT, 0, fold.vertices), result)
    else:
        yield from fold.combine_extra(result)
        yield from _halve(fold, _one_each, Buffer.OUTPUT)
        yield from double(fold, _one_each)
        yield from fold.send_to_extra(result)


def reduce_scatter(team: Team, rank: int) -> Rounds:
    fold = Fold(team.size, rank)
    if fold.is_extra:
        yield from fold.delegate(Span(Buffer.INPUT, 0, team.size), Span(Buffer.OUTPUT, rank))
    else:
        yield from fold.combine_extra(Span(Buffer.SCRATCH, 0, team.size))
        yield from to_output(rank, _halve(fold, fold.ranks, Buffer.SCRATCH))
        yield from fold.send_to_extra(Span(Buffer.SCRATCH, fold.partner))
