"""Fitting any number of ranks onto a hypercube, which has a power of two vertices.

The first ranks pair up with their neighbours until a power of two remain. The even rank of a
pair is *extra*: it sends its input to the odd one, and waits to be sent the result. A vertex
stands for neighbouring ranks, so operands stay in rank order.

Origin: Rabenseifner and Träff (2004). Cost: two more hops, unless n is a power of two.
"""

from ringcomm.algorithms.steps import Buffer, Combine, Recv, Rounds, Send, Span


def vertices(size: int) -> int:
    return 1 << size.bit_length() - 1


class Fold:
    """One rank's view of the hypercube."""

    def __init__(self, size: int, rank: int) -> None:
        self.vertices = vertices(size)
        self._pairs = size - self.vertices
        self.paired = rank < 2 * self._pairs
        self.is_extra = self.paired and rank % 2 == 0
        self.partner = rank ^ 1
        self.vertex = rank // 2 if self.paired else rank - self._pairs
        self.distances = [1 << bit for bit in range(self.vertices.bit_length() - 1)]

    def ranks(self, vertices: range) -> range:
        """The ranks that some neighbouring vertices stand for."""
        start, stop = vertices.start, vertices.stop
        return range(start + min(start, self._pairs), stop + min(stop, self._pairs))

    def peer(self, distance: int) -> int:
        """The rank at the far end of one of this vertex's edges."""
        vertex = self.vertex ^ distance
        return self.ranks(range(vertex, vertex + 1))[-1]

    def halves(self, distance: int) -> tuple[range, range]:
        """The blocks of `distance` vertices that hold this rank and `peer(distance)`."""
        mine = self.vertex & -distance
        theirs = mine ^ distance
        return range(mine, mine + distance), range(theirs, theirs + distance)

    def delegate(self, part: Span, result: Span) -> Rounds:
        """All the rounds of an extra rank."""
        yield [Send(self.partner, part)]
        yield [Recv(self.partner, result)]

    def combine_extra(self, into: Span) -> Rounds:
        """Combine the input of this rank's extra partner, if it has one, with its own."""
        if self.paired:
            mine = into._replace(buffer=Buffer.INPUT)
            yield [Combine(self.partner, into, mine, mine_first=False)]

    def send_to_extra(self, result: Span) -> Rounds:
        """Send the result to this rank's extra partner, if it has one."""
        if self.paired:
            yield [Send(self.partner, result)]
