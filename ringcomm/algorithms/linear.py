"""Linear: whoever has the data sends it straight to whoever needs it, all at once.

Nothing is forwarded, so among a few ranks this has the lowest latency; among many, the root's
link and its n-1 messages are the limit. The reductions are left folds in rank order.

Origin: the definition of each collective; Open MPI's "basic linear".
Cost: one hop, or n-1 combinations in a row; the root moves n-1 messages.
"""

from ringcomm.algorithms import rooted
from ringcomm.algorithms.own_chunk import copy_input, from_input
from ringcomm.algorithms.steps import Buffer, Recv, Rounds, Send, Span, Team


def _others(size: int, rank: int) -> list[int]:
    """Starting after `rank`, so that the ranks do not all turn to the same peer first."""
    return [*range(rank + 1, size), *range(rank)]


def _star(size: int, rank: int, root: int = 0) -> rooted.TreeNode:
    return rooted.TreeNode(None, _others(size, root)) if rank == root else rooted.TreeNode(root, ())


def all_reduce(team: Team, rank: int) -> Rounds:
    return rooted.all_reduce(_star(team.size, rank), rank)


def reduce(team: Team, rank: int) -> Rounds:
    """A rank combines only what it receives, so its own operand must be one of its first two.

    To keep rank order, rank 0 folds the ranks before the root, and the root goes on from there.
    """
    root = team.root
    if rank == root:
        before = [0] if root else []
        node = rooted.TreeNode(None, [*before, *range(root + 1, team.size)])
    elif rank == 0:
        node = rooted.TreeNode(root, range(1, root))
    else:
        node = rooted.TreeNode(0 if rank < root else root, ())
    return rooted.reduce(node, rank)


def broadcast(team: Team, rank: int) -> Rounds:
    return rooted.broadcast(_star(team.size, rank, team.root))


def barrier(team: Team, rank: int) -> Rounds:
    return rooted.barrier(_star(team.size, rank))


def _receives(team: Team, rank: int) -> list[Recv]:
    return [Recv(peer, Span(Buffer.OUTPUT, peer)) for peer in _others(team.size, rank)]


def _sends(team: Team, rank: int) -> list[Send]:
    return [Send(peer, Span(Buffer.INPUT, peer)) for peer in _others(team.size, rank)]


def gather(team: Team, rank: int) -> Rounds:
    if rank == team.root:
        yield [copy_input(rank), *_receives(team, rank)]
    else:
        yield [Send(team.root, Span(Buffer.INPUT, rank))]


def scatter(team: Team, rank: int) -> Rounds:
    if rank == team.root:
        yield [copy_input(rank), *_sends(team, rank)]
    else:
        yield [Recv(team.root, Span(Buffer.OUTPUT, rank))]


def all_gather_in_place(team: Team, rank: int) -> Rounds:
    """All-gather the chunks that already stand in OUTPUT."""
    if sends := [Send(peer, Span(Buffer.OUTPUT, rank)) for peer in _others(team.size, rank)]:
        yield [*sends, *_receives(team, rank)]


def all_gather(team: Team, rank: int) -> Rounds:
    return from_input(rank, all_gather_in_place(team, rank))


def all_to_all(team: Team, rank: int) -> Rounds:
    yield [copy_input(rank), *_sends(team, rank), *_receives(team, rank)]
