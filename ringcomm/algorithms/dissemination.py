"""Dissemination barrier: signal the rank 1, 2, 4, ... ahead and wait for the one as far behind.

After k rounds a rank has heard, directly or not, from the 2**k ranks that end in itself.

Origin: Hensgen, Finkel and Manber (1988). Cost: ceil(log2 n) rounds of one empty message.
"""

from ringcomm.algorithms.steps import Buffer, Recv, Rounds, Send, Span, Team


def barrier(team: Team, rank: int) -> Rounds:
    signal = Span(Buffer.SCRATCH)
    for bit in range((team.size - 1).bit_length()):
        ahead, behind = (rank + (1 << bit)) % team.size, (rank - (1 << bit)) % team.size
        yield [Send(ahead, signal), Recv(behind, signal)]
