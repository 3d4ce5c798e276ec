"""The shared memory of a communicator's slots, and how its ranks agree whether they have it.

The memory is made on first use. On each host, the first rank sends the others a SLOTS frame with
its descriptor, and each of them then tells all whether it could map it. The slots are usable only
if all could. Otherwise these ranks use the message executor for this communicator, from then on.
"""

import io
import logging
from collections.abc import Generator, Sequence
from functools import partial

import numpy as np

from ringcomm.algorithms.selection import MOST_RANKS_IN_SLOTS
from ringcomm.engine.completion import Completion
from ringcomm.engine.connection import Connection
from ringcomm.engine.context import Context
from ringcomm.errors import ProtocolError
from ringcomm.support import limits, memory
from ringcomm.support.arrays import EMPTY, Array
from ringcomm.transport import cma, frames
from ringcomm.transport.frames import Payload

log = logging.getLogger("ringcomm")
_UNIT = 512 * limits.KIB
_LINE = 16
"""The words from one flag to the next: two cache lines, since processors fetch them in pairs."""
_HEAD = 8 * _LINE * (1 + 2 * MOST_RANKS_IN_SLOTS) + 2048
"""The bytes before the slots. As in the outbox, they start in the middle of a page."""
SHORT_SLOT = 4 * limits.KIB
_FAILED = 2
"""The index of the note that marks a rank as failed. Programs may use notes 0 and 1."""
_budget = [_UNIT] * (limits.SLOT_MEMORY // _UNIT)
"""The units of slots that this process may still map. Ctrl-C could leave a semaphore locked."""


def _flag(side: int, rank: int) -> int:
    return _LINE * (1 + 2 * rank + side)


class SlotVote(Completion):
    """Ends once it is known whether the slots are usable."""

    def __init__(self, missing: set[int]) -> None:
        self._missing = missing

    def awaited(self) -> set[int]:
        return self._missing


class SlotMemory:
    __slots__ = (
        "__dict__",
        "__weakref__",
        "barrier",
        "barriers",
        "heap",
        "notes",
        "rank",
        "side",
        "slots",
        "words",
    )

    def __init__(self, context: Context, ranks: Sequence[int]) -> None:
        """For the `ranks` of the group on this host. Programs know each by its place in them."""
        self.context, self.ranks = context, ranks
        self.rank, self.size = ranks.index(context.rank), len(ranks)
        self._others = [rank for rank in ranks if rank != context.rank]
        self.slot_size = context.topology.slot_size
        self.quietly = context.progress.quietly
        self.usable: bool | None = None
        self.side = self.barrier = 0
        """`barrier` counts every barrier, modulo 4. `side` counts only those that use the long
        slots. The memory of sides 2 and 3 is that of 0 and 1."""
        self.slots: Sequence[Sequence[Array]] = ()
        """By side, then by rank."""
        self.short_slots: Sequence[Sequence[Array]] = ()
        """By barrier, then by rank."""
        self.barriers: Sequence[tuple[int, Sequence[tuple[int, int]], int, int]] = ()
        """This rank's flag, the others' with their ranks, the count and the next barrier."""
        self.words = self.parked = EMPTY.data
        self.notes = 2 * [[_flag(side, rank) + 1 for rank in range(self.size)] for side in (0, 1)]
        """By side and rank, the index of two words that a program may publish with its flag."""
        self.heap, self._shares_heap = context.endpoint.heap, False
        self._mapping: Array | None = None
        self._file: io.FileIO | None = None
        self._paid: list[int] = []
        self._missing, self._refusers = set(ranks), set[int]()
        self._vote: SlotVote | None = None
        self._last = self._others[0]

    def wake_parked(self) -> None:
        for place, rank in enumerate(self.ranks):
            if self.parked[place] and place != self.rank and self.context.peers[rank].links:
                self.context.peers[rank].links[0].wake()

    # Agreeing

    def ask(self) -> SlotVote:
        """For a call that needs the slots before it is known whether they are usable."""
        if not self._vote:
            self._vote = SlotVote(self._missing)
            for rank in self.ranks:
                self.context.peers[rank].dial()
            self._cast()
        return self._vote

    def arrived(self, peer: Connection, yes: bool, mapping: Array | None) -> None:
        """Take a SLOTS frame. The first rank's comes with the memory, if it could be mapped."""
        if (
            rank := self.context.rank_of(peer.rank)
        ) not in self._missing or rank == self.context.rank:
            raise ProtocolError("a vote on the slots is not expected")
        if rank == self.ranks[0]:
            self._mapping = mapping
        self._count(rank, yes)
        self._cast()

    def _cast(self) -> None:
        """Vote, once this rank needs the slots and has heard from the first."""
        context, heard = self.context, self.rank == 0 or self.ranks[0] not in self._missing
        if self._vote and heard and context.rank in self._missing:
            reason = None if self._refusers else self._map()
            if reason:
                log.warning(
                    "%s uses no slots, which is slower: %s", context.name(context.rank), reason
                )
            yes = not (self._refusers or reason)
            for rank in self._others:
                context.peers[rank].when_linked(partial(self._tell, context.peers[rank], yes))
            self._count(context.rank, yes)

    def _tell(self, peer: Connection, yes: bool) -> None:
        """If the descriptor cannot be passed, the peer finds no memory, and votes against."""
        if self._file:
            peer.links[0].give(self.context.id, self._file.fileno())
        peer.signal(frames.SLOTS, self.context.id, tag=yes)

    def _map(self) -> str | None:
        """Why this rank cannot have the slots, if it cannot."""
        size = _HEAD + 2 * self.size * (SHORT_SLOT + self.slot_size)
        try:
            while len(self._paid) < size // _UNIT:
                self._paid.append(_budget.pop())
        except IndexError:
            return f"the slots of its other groups take {limits.SLOT_MEMORY >> 20} MiB"
        if self.rank == 0:
            try:
                self._file = memory.create_shared_memory(size)
                self._mapping = np.asarray(memory.Mapping(self._file.fileno(), size))
            except OSError as error:
                return str(error)
        if self._mapping is None or len(self._mapping) != size:
            return f"it could not map the memory of {self.context.name(self.ranks[0])}"
        return None

    def _count(self, rank: int, yes: bool) -> None:
        self._missing.remove(rank)
        if not yes:
            self._refusers.add(rank)
        if self._missing:
            return
        self.usable = not self._refusers
        if self.usable:
            self._lay_out()
        self._let_go(everything=not self.usable)
        self.decided()
        assert self._vote
        self._vote.end()

    def decided(self) -> None:
        """Called once `usable` is known."""

    def _lay_out(self) -> None:
        assert self._mapping is not None
        self.parked, self.words = self._mapping[:_HEAD].data, self._mapping[:_HEAD].data.cast("q")
        short, long = np.split(self._mapping[_HEAD:], [2 * self.size * SHORT_SLOT])
        self.short_slots, self.slots = self._sides(short), self._sides(long)
        others = [rank for rank in range(self.size) if rank != self.rank]
        self.barriers = [
            (
                _flag(barrier & 1, self.rank),
                [(_flag(barrier & 1, place), self.ranks[place]) for place in others],
                barrier + 2 & 3,  # the first two differ from the zeros that the flags start with
                barrier + 1 & 3,
            )
            for barrier in range(4)
        ]

    def _sides(self, slots: Array) -> list[list[Array]]:
        first, second = map(list, slots.reshape(2, self.size, -1))
        # Of two ranks, each writes to the slot that it has just read, which is in its own cache.
        # So neither may read its own slot after a barrier.
        return 2 * [first, first[::-1] if self.size == 2 else second]

    def close(self) -> None:
        self.invalidate()
        self._let_go(everything=True)

    def _let_go(self, everything: bool) -> None:
        file, self._file, self._mapping = self._file, None, None
        if file:
            file.close()
        if everything:
            self.slots = self.short_slots = ()
            self.words = self.parked = EMPTY.data
            while self._paid:
                _budget.append(self._paid.pop())

    # Reading in place

    def descriptor_of(self, data: Array) -> bytes:
        """By which the others can `read` these bytes, until this rank's call fails."""
        return self.context.endpoint.descriptors.issue(data)

    def read(self, rank: int, descriptor: Payload, target: Array, part: slice = cma.ALL) -> bool:
        """Fill that `part` of `target` by CMA. If that fails, it may be left holding anything."""
        links = self.context.peers[self.ranks[rank]].links
        if not links or self.words[self.notes[0][rank] + _FAILED]:
            return False
        return links[0].read(descriptor, target, part, True)

    def invalidate(self) -> None:
        """No read of this rank's arrays begins from now on."""
        if self.slots:
            self.words[self.notes[0][self.rank] + _FAILED] = 1
            memory.full_barrier()

    def offset_of(self, array: Array) -> int | None:
        """Where `array` lies in this rank's heap, if it does and every peer can read it there."""
        heap = self.heap
        if (offset := heap.offset_of(array)) is None:
            return None
        if not self._shares_heap:
            links = [self.context.peers[rank].links for rank in self._others]
            self._shares_heap = all(each and each[0].share_heap(heap.fd) for each in links)
        return offset if self._shares_heap else None

    def array_of(self, rank: int, offset: int, nbytes: int) -> Generator[bool, None, Array]:
        """The bytes at that place in the heap of another rank.

        If the link to it has ended, the program waits here until the cause of that fails the group.
        """
        links = self.context.peers[self.ranks[rank]].links
        while not links or (heap := links[0].heap(offset + nbytes)) is None:
            yield False
        return heap[offset : offset + nbytes]
