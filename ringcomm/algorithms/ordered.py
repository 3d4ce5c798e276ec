"""Ordered: a left fold in rank order, with the work spread over all ranks.

Each rank owns a chunk. In turn s, rank s sends every owner its operand for that owner's chunk,
so all chunks are folded in the order 0, 1, 2, ... A rank combines only with what it receives, so
an owner cannot simply add its own operand. It sends its partial result to the rank before it,
which adds its operand and sends it back, and the owner adds its own on arrival.

Origin: pairwise reduce-scatter, with the senders taking turns.
Cost: about 2n hops and n chunks, the array once, sent by each rank (one chunk between two ranks);
`all_reduce` adds a round that sends (n-1)/n of the array.
"""

from ringcomm.algorithms import linear
from ringcomm.algorithms.own_chunk import copy_input
from ringcomm.algorithms.steps import Buffer, Combine, Recv, Rounds, Send, Span, Step, Team


def _before_turn(rank: int) -> Rounds:
    """Fold ranks 0 to `rank` into OUTPUT."""
    mine, partial = Span(Buffer.INPUT, rank), Span(Buffer.SCRATCH, rank)
    if rank >= 2:
        yield [Recv(0, partial)]
        for sender in range(1, rank - 1):
            yield [Combine(sender, partial, partial)]
        yield [Send(rank - 1, partial)]
    if rank >= 1:
        yield [Combine(rank - 1, Span(Buffer.OUTPUT, rank), mine, mine_first=False)]


def _after_turn(size: int, rank: int) -> Rounds:
    result = Span(Buffer.OUTPUT, rank)
    held = result if rank else Span(Buffer.INPUT, rank)
    for sender in range(rank + 1, size):
        yield [Combine(sender, result, held)]
        held = result


def reduce_scatter(team: Team, rank: int) -> Rounds:
    before, after = list(_before_turn(rank)), _after_turn(team.size, rank)
    operands = {owner: Span(Buffer.INPUT, owner) for owner in range(team.size) if owner != rank}
    if before and (following := rank + 1) < team.size:
        partial = Span(Buffer.SCRATCH, following)
        before.append([Combine(following, partial, operands[following], mine_first=False)])
        operands[following] = partial
    turn: list[Step] = [Send(owner, operand) for owner, operand in operands.items()]
    # The first and last ranks send only their input, so their turn need not be a round apart.
    if rank == 0:
        turn += next(after, [copy_input()])
    elif rank == team.size - 1:
        turn += before.pop()
    yield from before
    yield turn
    yield from after


def all_reduce(team: Team, rank: int) -> Rounds:
    yield from reduce_scatter(team, rank)
    yield from linear.all_gather_in_place(team, rank)
