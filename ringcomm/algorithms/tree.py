"""Binomial tree: blocks of 1, 2, 4, ... neighbouring ranks merge in pairs.

A block is headed by the root if it contains the root, and otherwise by its first rank. Ranks are
not renumbered to put the root first, so whatever the root, a subtree is a range of ranks:
operands stay in rank order, and a subtree's chunks travel as one message.

Origin: the minimum spanning tree of a hypercube; MPICH's choice for short messages.
Cost: ceil(log2 n) hops. The root moves the array that many times, or once in gather and scatter.
"""

from ringcomm.algorithms import rooted
from ringcomm.algorithms.own_chunk import span
from ringcomm.algorithms.steps import Buffer, Copy, Recv, Rounds, Send, Span, Team


def _width(size: int, rank: int, root: int) -> int:
    """The size of the largest block that `rank` heads, counting ranks past the last."""
    if rank == root:
        return 1 << (size - 1).bit_length()
    without_root = 1 << (rank ^ root).bit_length() - 1
    return min(rank & -rank or without_root, without_root)


def node(size: int, rank: int, root: int = 0) -> rooted.TreeNode:
    width = _width(size, rank, root)
    halves = (1 << level for level in range(width.bit_length() - 1))
    children = [head for half in halves if (head := (rank & -half) ^ half) < size]
    if rank == root:
        return rooted.TreeNode(None, children)
    merged = rank & -2 * width
    return rooted.TreeNode(root if merged <= root < merged + 2 * width else merged, children)


def _subtree(team: Team, head: int, buffer: Buffer) -> Span:
    """The chunks of `head`, which is not the root, and of every rank below it."""
    return span(buffer, range(head, min(head + _width(team.size, head, team.root), team.size)))


def all_reduce(team: Team, rank: int) -> Rounds:
    return rooted.all_reduce(node(team.size, rank), rank)


def reduce(team: Team, rank: int) -> Rounds:
    return rooted.reduce(node(team.size, rank, team.root), rank)


def broadcast(team: Team, rank: int) -> Rounds:
    return rooted.broadcast(node(team.size, rank, team.root))


def barrier(team: Team, rank: int) -> Rounds:
    return rooted.barrier(node(team.size, rank))


def gather(team: Team, rank: int) -> Rounds:
    parent, children = node(team.size, rank, team.root)
    if parent is not None and not children:
        yield [Send(parent, Span(Buffer.INPUT, rank))]
        return
    held = Buffer.OUTPUT if parent is None else Buffer.SCRATCH
    own = Copy(Span(Buffer.INPUT, rank), Span(held, rank))
    yield [own, *(Recv(child, _subtree(team, child, held)) for child in children)]
    if parent is not None:
        yield [Send(parent, _subtree(team, rank, held))]


def scatter(team: Team, rank: int) -> Rounds:
    parent, children = node(team.size, rank, team.root)
    if parent is not None and not children:
        yield [Recv(parent, Span(Buffer.OUTPUT, rank))]
        return
    held = Buffer.INPUT if parent is None else Buffer.SCRATCH
    if parent is not None:
        yield [Recv(parent, _subtree(team, rank, held))]
    own = Copy(Span(held, rank), Span(Buffer.OUTPUT, rank))
    yield [own, *(Send(child, _subtree(team, child, held)) for child in reversed(children))]
