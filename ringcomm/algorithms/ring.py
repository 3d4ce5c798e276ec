"""Ring: every rank passes one share to its right while it takes another from its left.

In n-1 rounds each share visits every rank, either collecting their operands (reduce-scatter) or
leaving copies (all-gather); an all-reduce is one after the other. Every link is busy all the time
and no algorithm moves fewer bytes, but the rounds grow with n.

Origin: the bucket algorithm; Patarasuk and Yuan (2009) proved it optimal in bandwidth.
Cost: n-1 rounds and (n-1)/n of the array sent by each rank, for each of the two phases.
"""

from collections.abc import Sequence

from ringcomm.algorithms.own_chunk import copy_input, from_input, span, to_output
from ringcomm.algorithms.steps import Buffer, Combine, Recv, Rounds, Send, Step, Team

Share = Sequence[range]
"""The chunks that one member owns, as one range for each message. It may be empty."""


class Ring:
    """One rank's view of a ring of `members`, who own `shares`."""

    def __init__(self, members: Sequence[int], shares: Sequence[Share], rank: int) -> None:
        at = members.index(rank)
        self._left = members[at - 1]
        self._right = members[(at + 1) % len(members)]
        # This rank's share, then that of each member further to its left.
        self._shares = [shares[at - distance] for distance in range(len(members))]

    def reduce_scatter(self, source: Buffer, into: Buffer) -> Rounds:
        """Reduce everyone's `source`, leaving each member's share in its `into`."""
        arriving = [*self._shares[2:], self._shares[0]]
        held = source
        for leaving, coming in zip(self._shares[1:], arriving, strict=False):
            steps: list[Step] = [Send(self._right, span(held, run)) for run in leaving]
            steps += [Combine(self._left, span(into, run), span(source, run)) for run in coming]
            held = into
            if steps:
                yield steps

    def all_gather(self) -> Rounds:
        """Spread each member's share of OUTPUT to the others."""
        for leaving, coming in zip(self._shares, self._shares[1:], strict=False):
            steps: list[Step] = [Send(self._right, span(Buffer.OUTPUT, run)) for run in leaving]
            steps += [Recv(self._left, span(Buffer.OUTPUT, run)) for run in coming]
            if steps:
                yield steps


def one_each(chunks: Sequence[int]) -> list[Share]:
    """Shares of a single chunk."""
    return [[range(chunk, chunk + 1)] for chunk in chunks]


def _everyone(team: Team, rank: int) -> Ring:
    return Ring(range(team.size), one_each(range(team.size)), rank)


def all_reduce(team: Team, rank: int) -> Rounds:
    if team.size == 1:
        yield [copy_input()]
    ring = _everyone(team, rank)
    yield from ring.reduce_scatter(Buffer.INPUT, Buffer.OUTPUT)
    yield from ring.all_gather()


def reduce_scatter(team: Team, rank: int) -> Rounds:
    return to_output(rank, _everyone(team, rank).reduce_scatter(Buffer.INPUT, Buffer.SCRATCH))


def all_gather(team: Team, rank: int) -> Rounds:
    return from_input(rank, _everyone(team, rank).all_gather())
