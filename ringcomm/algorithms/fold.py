"""Fitting any number of ranks onto a hypercube, whose corners number a power of two.

The first ranks pair up with their neighbours until a power of two remain. The even rank of a
pair is a *guest*: it hands its part to the odd one, sits out, and is sent the result. A corner
stands for neighbouring ranks, so operands stay in rank order.

Origin: Rabenseifner and Träff (2004). Cost: two more hops, unless n is a power of two.
"""

from ringcomm.algorithms.steps import Buffer, Combine, Recv, Rounds, Send, Span


def corners(size: int) -> int:
    return 1 << size.bit_length() - 1


class Fold:
    """One rank's view of the hypercube."""

    def __init__(self, size: int, rank: int) -> None:
        self.corners = corners(size)
        self._pairs = size - self.corners
        self.paired = rank < 2 * self._pairs
        self.is_guest = self.paired and rank % 2 == 0
        self.partner = rank ^ 1
        self.corner = rank // 2 if self.paired else rank - self._pairs
        self.distances = [1 << bit for bit in range(self.corners.bit_length() - 1)]

    def ranks(self, corners: range) -> range:
        """The ranks that some neighbouring corners stand for."""
        start, stop = corners.start, corners.stop
        return range(start + min(start, self._pairs), stop + min(stop, self._pairs))

    def peer(self, distance: int) -> int:
        """The rank at the far end of one of this corner's edges."""
        corner = self.corner ^ distance
        return self.ranks(range(corner, corner + 1))[-1]

    def halves(self, distance: int) -> tuple[range, range]:
        """The blocks of `distance` corners that hold this rank and `peer(distance)`."""
        mine = self.corner & -distance
        theirs = mine ^ distance
        return range(mine, mine + distance), range(theirs, theirs + distance)

    def sit_out(self, part: Span, result: Span) -> Rounds:
        """The whole plan of a guest."""
        yield [Send(self.partner, part)]
        yield [Recv(self.partner, result)]

    def absorb(self, into: Span) -> Rounds:
        """Combine the guest's input, if there is a guest, with this rank's."""
        if self.paired:
            mine = into._replace(buffer=Buffer.INPUT)
            yield [Combine(self.partner, into, mine, mine_first=False)]

    def release(self, result: Span) -> Rounds:
        """Send the guest, if there is one, its result."""
        if self.paired:
            yield [Send(self.partner, result)]
