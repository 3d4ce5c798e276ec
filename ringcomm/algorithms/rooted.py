"""Reducing up a rooted tree and broadcasting down it.

A chain, a star and a binomial tree differ only in shape, so each algorithm supplies a rank's
`TreeNode` and shares these rounds.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ringcomm.algorithms.own_chunk import copy_input
from ringcomm.algorithms.steps import Buffer, Combine, Recv, Rounds, Send, Span


class TreeNode(NamedTuple):
    """A rank's position in a tree."""

    parent: int | None
    children: Sequence[int]
    """In the order that their operands are combined."""


def reduce(node: TreeNode, rank: int, partial: Buffer = Buffer.SCRATCH) -> Rounds:
    """Combine each child's operand, the lower rank's on the left, and pass the result up."""
    held = Span(Buffer.INPUT)
    into = Span(Buffer.OUTPUT if node.parent is None else partial)
    for child in node.children:
        yield [Combine(child, into, held, mine_first=rank < child)]
        held = into
    if node.parent is not None:
        yield [Send(node.parent, held)]
    elif not node.children:
        yield [copy_input()]


def broadcast(node: TreeNode, buffer: Buffer = Buffer.OUTPUT) -> Rounds:
    """Serve the last child first: it heads the deepest subtree."""
    if node.parent is not None:
        yield [Recv(node.parent, Span(buffer))]
    if node.children:
        yield [Send(child, Span(buffer)) for child in reversed(node.children)]


def all_reduce(node: TreeNode, rank: int) -> Rounds:
    yield from reduce(node, rank, partial=Buffer.OUTPUT)
    yield from broadcast(node)


def barrier(node: TreeNode) -> Rounds:
    """Arrivals go up the tree and the release comes down."""
    if node.children:
        yield [Recv(child, Span(Buffer.SCRATCH)) for child in node.children]
    if node.parent is not None:
        yield [Send(node.parent, Span(Buffer.SCRATCH))]
    yield from broadcast(node, Buffer.SCRATCH)
