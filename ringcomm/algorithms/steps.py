"""The language that algorithms are written in.

An algorithm is a generator: given a `Team` and a rank, it yields that rank's *rounds*. The steps
of one round run at the same time, and a round starts when the one before it has finished. Ranks
are not synchronized: the k-th `Send` from A to B matches the k-th `Recv` or `Combine` of B from A,
in whichever rounds they stand, and both name the same number of chunks.

Steps name *chunks*, never bytes. The engine decides how long each chunk is and cuts long ones into
*segments*, running the rounds once for each, so their number does not grow with the array.

| Collective                       | Chunks       | INPUT holds      | OUTPUT must hold          |
|----------------------------------|--------------|------------------|---------------------------|
| all_reduce, scan                 | any number   | all              | all                       |
| reduce                           | any number   | all              | all, on the root only     |
| exscan                           | any number   | all              | all; untouched on rank 0  |
| broadcast                        | any number   | nothing          | all; the root's is filled |
| all_gather                       | one per rank | chunk `rank`     | all                       |
| gather                           | one per rank | chunk `rank`     | all, on the root only     |
| reduce_scatter                   | one per rank | all              | chunk `rank`              |
| scatter                          | one per rank | all, on the root | chunk `rank`              |
| all_to_all                       | one per rank | chunk r, for r   | chunk r, from r           |
| barrier                          | one, empty   | nothing          | nothing                   |

INPUT is never written, but in `all_reduce` and on the root of `reduce` it may be the same memory
as OUTPUT. SCRATCH has room for every chunk, and costs memory only for those that a step names. A
step keeps a chunk's number as it moves it, except between the two sides of `all_to_all`.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple


class Team(NamedTuple):
    """What every rank of a call agrees on, and so all that an algorithm may depend on."""

    hosts: tuple[int, ...]
    """For each rank, the number of its host."""
    root: int = 0

    @property
    def size(self) -> int:
        return len(self.hosts)


class Buffer(IntEnum):
    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2


class Span(NamedTuple):
    """Neighbouring chunks of one buffer."""

    buffer: Buffer
    first: int = 0
    length: int = 1

    @property
    def chunks(self) -> range:
        return range(self.first, self.first + self.length)


class Send(NamedTuple):
    peer: int
    source: Span
    snapshot: bool = False
    """Lets this round overwrite `source`: the engine copies whatever it cannot send at once."""


class Recv(NamedTuple):
    peer: int
    into: Span


class Combine(NamedTuple):
    """Receive and reduce: `into = op(mine, theirs)`, or `op(theirs, mine)`."""

    peer: int
    into: Span
    mine: Span
    mine_first: bool = True


class Copy(NamedTuple):
    source: Span
    into: Span


class Collect(NamedTuple):
    """Receive a peer's operand for a chunk, and hold it for a `Fold` in a later round."""

    peer: int
    chunk: int


class Fold(NamedTuple):
    """For 16-bit floats: `into` becomes the left fold of `operands`, rounded once."""

    into: Span
    operands: Sequence[Span | int]
    """This rank's own, and the peers whose operands it has collected."""
    scale: int = 1
    partial: bool = False
    """For an average, a partial fold divides by `scale`, so that it cannot overflow. The fold of
    such partial results then divides by that much less. A partial sum can hold `scale` terms."""


Step = Send | Recv | Combine | Copy | Collect | Fold
Round = Sequence[Step]
Rounds = Iterator[Round]
