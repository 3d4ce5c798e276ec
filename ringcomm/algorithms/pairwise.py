"""Pairwise exchange: in round s, send to the rank s ahead and receive from the rank s behind.

Every chunk goes straight to the rank that needs it, and no rank ever has two senders at once.
It moves as few bytes as a ring without forwarding any, but connects every pair of ranks.

Origin: MPICH's choice for long all-to-all and reduce-scatter (Thakur, Rabenseifner, Gropp 2005).
Cost: n-1 rounds and (n-1)/n of the array sent by each rank; `all_reduce` adds a round that sends
as much again.
"""

from collections.abc import Iterator

from ringcomm.algorithms import linear
from ringcomm.algorithms.own_chunk import copy_input, from_input
from ringcomm.algorithms.steps import Buffer, Combine, Recv, Rounds, Send, Span, Team


def _pairs(size: int, rank: int) -> Iterator[tuple[int, int]]:
    return (((rank + shift) % size, (rank - shift) % size) for shift in range(1, size))


def reduce_scatter(team: Team, rank: int) -> Rounds:
    if team.size == 1:
        yield [copy_input()]
    held, result = Span(Buffer.INPUT, rank), Span(Buffer.OUTPUT, rank)
    for ahead, behind in _pairs(team.size, rank):
        yield [Send(ahead, Span(Buffer.INPUT, ahead)), Combine(behind, result, held)]
        held = result


def all_reduce(team: Team, rank: int) -> Rounds:
    yield from reduce_scatter(team, rank)
    yield from linear.all_gather_in_place(team, rank)


def all_gather(team: Team, rank: int) -> Rounds:
    rounds = (
        (Send(ahead, Span(Buffer.OUTPUT, rank)), Recv(behind, Span(Buffer.OUTPUT, behind)))
        for ahead, behind in _pairs(team.size, rank)
    )
    return from_input(rank, rounds)


def all_to_all(team: Team, rank: int) -> Rounds:
    rounds = (
        (Send(ahead, Span(Buffer.INPUT, ahead)), Recv(behind, Span(Buffer.OUTPUT, behind)))
        for ahead, behind in _pairs(team.size, rank)
    )
    return from_input(rank, rounds)
