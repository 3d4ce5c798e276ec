"""Double binary tree: two trees, each of which reduces and then broadcasts half the array.

Half the ranks of a binary tree are leaves, which send little. The second tree is laid out so that
its inner ranks are the first one's leaves, which evens the load: the latency of a tree at nearly
the bandwidth of a ring. Each message has a tick on a clock that both trees share, and a rank's
round is what it does at one tick, so the trees overlap and cannot wait on each other in a circle.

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
    # Leaves are at the odd places. Mirroring an even team, or turning an odd one, swaps parity.
    second = [*range(1, size), 0] if size % 2 else range(size)[::-1]
    rounds: defaultdict[int, list[Step]] = defaultdict(list)
    for chunk, ranks in enumerate([range(size), second]):
        for tick, step in _timed_steps(ranks, ranks.index(rank), chunk):
            rounds[tick].append(step)
    for tick in sorted(rounds):
        yield rounds[tick]


def _timed_steps(ranks: Sequence[int], place: int, chunk: int) -> Iterator[tuple[int, Step]]:
    """Ticks count up to zero on the way to the root, and on from zero on the way down."""
    size = len(ranks)
    held, result = Span(Buffer.INPUT, chunk), Span(Buffer.OUTPUT, chunk)
    depth = _depth(size, place)
    for child in _children(size, place):
        yield -2 * depth - (child < place), Combine(ranks[child], result, held)
        yield depth + 1, Send(ranks[child], result)
        held = result
    if place:
        parent = _parent(size, place)
        depth = _depth(size, parent)
        yield -2 * depth - (place < parent), Send(ranks[parent], held)
        yield depth + 1, Recv(ranks[parent], result)


def _reach(size: int, place: int) -> int:
    """A place's lowest set bit: its subtree lies nearer than this. Place 0 is the root."""
    return place & -place or 1 << (size - 1).bit_length()


def _depth(size: int, place: int) -> int:
    return _reach(size, 0).bit_length() - _reach(size, place).bit_length()


def _parent(size: int, place: int) -> int:
    reach = _reach(size, place)
    above = (place ^ reach) | reach << 1
    return above if above < size else place ^ reach


def _children(size: int, place: int) -> Iterator[int]:
    distance = _reach(size, place) >> 1
    if place and distance:
        yield place - distance
    while place + distance >= size:
        distance >>= 1
    if distance:
        yield place + distance
