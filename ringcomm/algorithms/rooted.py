"""Reducing up a rooted tree and broadcasting down it.

A chain, a star and a binomial tree differ only in shape, so each algorithm supplies a rank's
`Node` and shares these plans.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ringcomm.algorithms.ends import keep
from ringcomm.algorithms.steps import Buffer, Combine, Recv, Rounds, Send, Span


class Node(NamedTuple):
    """A rank's place in a tree."""

    parent: int | None
    children: Sequence[int]
    """In the order that their operands are combined."""


def reduce(node: Node, rank: int, partial: Buffer = Buffer.SCRATCH) -> Rounds:
    """Combine each child's operand, the lower rank's on the left, and pass the result up."""
    held = Span(Buffer.INPUT)
    into = Span(Buffer.OUTPUT if node.parent is None else partial)
    for child in node.children:
        yield [Combine(child, into, held, mine_first=rank < child)]
        held = into
    if node.parent is not None:
        yield [Send(node.parent, held)]
    elif not node.children:
        yield [keep()]


def broadcast(node: Node, buffer: Buffer = Buffer.OUTPUT) -> Rounds:
    """Serve the last child first: it heads the deepest subtree."""
    if node.parent is not None:
        yield [Recv(node.parent, Span(buffer))]
    if node.children:
        yield [Send(child, Span(buffer)) for child in reversed(node.children)]


def all_reduce(node: Node, rank: int) -> Rounds:
    yield from reduce(node, rank, partial=Buffer.OUTPUT)
    yield from broadcast(node)


def barrier(node: Node) -> Rounds:
    """Arrivals go up the tree and the release comes down."""
    if node.children:
        yield [Recv(child, Span(Buffer.SCRATCH)) for child in node.children]
    if node.parent is not None:
        yield [Send(node.parent, Span(Buffer.SCRATCH))]
    yield from broadcast(node, Buffer.SCRATCH)
