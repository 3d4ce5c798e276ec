"""Chain: a ring cut open, along which the whole array is handed from rank to rank.

No rank sends or receives the array more than once, so with segments following each other down
the line a long array moves at the speed of one link. A short one pays for every hop.

Origin: the pipelined broadcast, and NCCL's ring broadcast and reduce.
Cost: n-1 hops; each rank sends the array once (twice in `exscan`).
"""

from collections.abc import Sequence

from ringcomm.algorithms import rooted
from ringcomm.algorithms.own_chunk import copy_input
from ringcomm.algorithms.steps import Buffer, Combine, Recv, Rounds, Send, Span, Step, Team


def node(members: Sequence[int], rank: int) -> rooted.TreeNode:
    """The position of `rank` in a chain whose root is the first member."""
    at = members.index(rank)
    return rooted.TreeNode(members[at - 1] if at else None, members[at + 1 : at + 2])


def _from_root(team: Team, rank: int) -> rooted.TreeNode:
    return node([*range(team.root, team.size), *range(team.root)], rank)


def reduce(team: Team, rank: int) -> Rounds:
    return rooted.reduce(_from_root(team, rank), rank)


def broadcast(team: Team, rank: int) -> Rounds:
    return rooted.broadcast(_from_root(team, rank))


def scan(team: Team, rank: int) -> Rounds:
    mine, prefix = Span(Buffer.INPUT), Span(Buffer.OUTPUT)
    if rank == 0:
        yield [copy_input(), Send(1, mine)] if team.size > 1 else [copy_input()]
        return
    yield [Combine(rank - 1, prefix, mine, mine_first=False)]
    if rank + 1 < team.size:
        yield [Send(rank + 1, prefix)]


def exscan(team: Team, rank: int) -> Rounds:
    """A middle rank is sent its prefix twice: once to store, and once to combine and pass on."""
    mine, last = Span(Buffer.INPUT), team.size - 1
    extended = Span(Buffer.SCRATCH) if rank else mine
    if rank > 0:
        steps: list[Step] = [Recv(rank - 1, Span(Buffer.OUTPUT))]
        if rank < last:
            steps.append(Combine(rank - 1, extended, mine, mine_first=False))
        yield steps
    if rank < last:
        yield [Send(rank + 1, extended)] * (2 if rank + 1 < last else 1)
