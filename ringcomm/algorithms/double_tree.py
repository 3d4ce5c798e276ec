"""Double binary tree: two trees, each of which reduces and then broadcasts half the array.

Half the ranks of a binary tree are leaves, which send little. The second tree is laid out so that
its inner ranks are the first one's leaves, which evens the load: the latency of a tree at nearly
the bandwidth of a ring. Both trees number their messages on one logical clock, and a rank's
round holds its messages of one time. So the trees overlap, and they cannot deadlock.

Origin: Sanders, Speck and Träff (2009), in the layout of NCCL 2.4.
Cost: about 3 log2 n hops; a rank sends at most twice the array.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ringcomm.algorithms.steps import Buffer, Combine, Copy, Recv, Rounds, Send, Span, Step, Team


def all_reduce(team: Team, rank: int) -> Rounds:
    size = team.size
    if size == 1:
        yield [Copy(Span(Buffer.INPUT, 0, 2), Span(Buffer.OUTPUT, 0, 2))]
        return
    # Leaves are at the odd positions. Mirroring (n even) or rotating (n odd) swaps the parity.
    second = [*range(1, size), 0] if size % 2 else range(size)[::-1]
    rounds: defaultdict[int, list[Step]] = defaultdict(list)
    for chunk, ranks in enumerate([range(size), second]):
        for time, step in _timed_steps(ranks, ranks.index(rank), chunk):
            rounds[time].append(step)
    for time in sorted(rounds):
        yield rounds[time]


def _timed_steps(ranks: Sequence[int], position: int, chunk: int) -> Iterator[tuple[int, Step]]:
    """Logical times are negative on the way up to the root, and positive on the way down."""
    size = len(ranks)
    held, result = Span(Buffer.INPUT, chunk), Span(Buffer.OUTPUT, chunk)
    depth = _depth(size, position)
    for child in _children(size, position):
        yield -2 * depth - (child < position), Combine(ranks[child], result, held)
        yield depth + 1, Send(ranks[child], result)
        held = result
    if position:
        parent = _parent(size, position)
        depth = _depth(size, parent)
        yield -2 * depth - (position < parent), Send(ranks[parent], held)
        yield depth + 1, Recv(ranks[parent], result)


def _lowest_bit(size: int, position: int) -> int:
    """Every position in the subtree is less than this far away. Position 0 is the root."""
    return position & -position or 1 << (size - 1).bit_length()


def _depth(size: int, position: int) -> int:
    return _lowest_bit(size, 0).bit_length() - _lowest_bit(size, position).bit_length()


def _parent(size: int, position: int) -> int:
    bit = _lowest_bit(size, position)
    above = (position ^ bit) | bit << 1
    return above if above < size else position ^ bit


def _children(size: int, position: int) -> Iterator[int]:
    distance = _lowest_bit(size, position) >> 1
    if position and distance:
        yield position - distance
    while position + distance >= size:
        distance >>= 1
    if distance:
        yield position + distance
