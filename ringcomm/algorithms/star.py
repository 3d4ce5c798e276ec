"""Star: rank 0 gathers every chunk, and sends the whole array back to each rank.

It moves more bytes than any other all-gather, but in the fewest messages, which is what matters
when there are more ranks than cores.

Origin: a gather followed by a broadcast, as in Open MPI's "basic" all-gather.
Cost: two hops and 2(n-1) messages in all; rank 0 sends the array n-1 times.
"""

from ringcomm.algorithms import linear
from ringcomm.algorithms.steps import Buffer, Recv, Rounds, Send, Span, Team


def all_gather(team: Team, rank: int) -> Rounds:
    whole = Span(Buffer.OUTPUT, 0, team.size)
    yield from linear.gather(team._replace(root=0), rank)
    if rank:
        yield [Recv(0, whole)]
    elif team.size > 1:
        yield [Send(peer, whole) for peer in range(1, team.size)]
