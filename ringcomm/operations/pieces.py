"""The slots' program for pieces of any shape, each of which goes together with its label.

A rank's slot has a *region* for each piece that it may give. A region holds the label, and then one
segment of the rest for each barrier. But a long piece is read in place if it can be: in a shared
array, or by CMA. One more barrier then keeps it unchanged until all have read it.
"""

import struct
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ringcomm.engine import Communicator, SlotMemory, Steps, Traffic
from ringcomm.operations.data_movement import all_gather
from ringcomm.operations.labels import HEAD, Arrival, heading, is_expected, write_label
from ringcomm.support import limits
from ringcomm.support.arrays import Array, Dtype, Layout, Shape, raw
from ringcomm.support.memory import copy_bytes

_LABEL = 8 * limits.KIB
_SEGMENT_START = _LABEL + 64
WHERE = struct.Struct("<q32s")
"""Follows the label of a piece longer than a segment: its offset in the heap, or one of the next
two numbers; and its CMA descriptor."""
_IN_SEGMENTS, BY_CMA = -1, -2
_CMA_FROM = 256 * limits.KIB
_READ = 2 * limits.MIB
"""How much is read in place before other tasks may run."""
_REMEMBERED = 256
_EACH_ITS_OWN = "scatter", "all_to_all"


class Short(NamedTuple):
    """Where a piece of some dtype and shape lies, if it fits its label or else one segment."""

    head: memoryview
    text: bytes
    data: Array


@dataclass(slots=True)
class Rests:
    """What one call has to do for the *rests* of its pieces: the bytes not in their labels."""

    in_segments: int = 0
    """The length of the longest rest that this rank gives a segment at a time."""
    in_place: int = 0
    """That of the longest which the others read where it lies."""
    outgoing: list[tuple[int, Array]] = field(default_factory=list)
    """The chunk and the bytes of each rest that goes in segments."""
    by_cma: list[tuple[int, Array]] = field(default_factory=list)
    """The same for each that CMA reads, in case that fails."""
    incoming: list[tuple[int, Array]] = field(default_factory=list)
    """The sender and the room of each rest that comes in segments."""
    copies: list[tuple[Array, Array]] = field(default_factory=list)
    """The room and the source of each that lies in a shared array, or is this rank's own."""
    reads: list[tuple[int, Array, bytes]] = field(default_factory=list)
    """The sender, the room and the descriptor of each that CMA reads."""
    arrivals: dict[int, Arrival] = field(default_factory=dict)


def segment(comm: Communicator, collective: str) -> int:
    """Pieces up to this size are all put before any is read, and end with the first barrier."""
    return comm.topology.slot_size // _regions(comm, collective) // 64 * 64 - _SEGMENT_START


def _regions(comm: Communicator, collective: str) -> int:
    """Of two ranks, each gives only one piece away."""
    return comm.size if collective in _EACH_ITS_OWN and comm.size > 2 else 1


def is_short(like: Array | Layout, segment: int) -> bool:
    return like.nbytes <= segment and not heading(like.dtype, like.shape, _LABEL).spilled


class PieceProgram:
    """Its arguments are `(pieces, wanted, found, on_gpu, known)`.

    `shapes.exchange` describes three of them. The pieces that come are added to `found`. `known` is
    what to run instead, if `known_pieces` has something for these layouts.

    Beside its flag each rank notes `Rests.in_segments`, or -1 if it gives nothing, and `in_place`.
    """

    traffic = Traffic({}, {})  # it differs from call to call, so `run` counts it

    def __init__(self, comm: Communicator, collective: str, root: int, operation: str) -> None:
        self._comm, self.counters = comm, comm.counters(operation)
        self._each_its_own = collective in _EACH_ITS_OWN
        self._segment = segment(comm, collective)
        self._region = (_SEGMENT_START + self._segment) * (_regions(comm, collective) > 1)
        self._root = root if collective in ("broadcast", "scatter") else None
        everyone = [root] if collective == "gather" else range(comm.size)
        self._readers = [rank for rank in everyone if rank != comm.rank]
        # The readers of a broadcast copy in parallel with its sender, so CMA would gain nothing.
        self._uses_cma = comm.topology.single_copy and collective != "broadcast"
        self._shorts: dict[tuple[int, int, int, Dtype, Shape], Short | None] = {}

    def run(self, slots: SlotMemory, arguments: Sequence[Any]) -> Steps:
        return (arguments[4] or self._give)(slots, arguments)

    def _give(self, slots: SlotMemory, arguments: Sequence[Any]) -> Steps:
        pieces, wanted, found, _, _ = arguments
        me, side, rests = slots.rank, slots.side, Rests()
        for chunk, piece in pieces.items():
            if not (readers := self.readers_of(chunk)):
                continue
            for rank in readers:
                self.counters.sent[rank] += piece.nbytes
            if short := self.short(slots, side, me, chunk, piece):
                short.head[:], short.data[...] = short.text, piece
            else:
                self._give_long(slots, chunk, piece, rests)
        if me in wanted and me in pieces:
            yield from self._keep_own(slots, pieces[me], wanted[me], found, rests)
        note = slots.notes[side][me]
        slots.words[note], slots.words[note + 1] = (
            rests.in_segments if pieces else -1,
            rests.in_place,
        )
        yield True
        yield from self.take(slots, side, arguments, rests)

    def take(self, slots: SlotMemory, side: int, arguments: Sequence[Any], rests: Rests) -> Steps:
        """All that follows the first barrier, which was on that `side`."""
        _, wanted, found, on_gpu, _ = arguments
        words, notes, me = slots.words, slots.notes[side], slots.rank
        in_segments = max([words[note] for note in notes])
        in_place = max([words[note + 1] for note in notes])
        if in_segments < 0:  # the root of a scatter asks whether all can take their pieces on a GPU
            if not on_gpu:
                plan, votes, *_ = all_gather(self._comm, np.array(False))
                yield from plan.program.run(slots, votes)  # type: ignore[arg-type]
                yield from self.run(slots, arguments)
            return
        for chunk, target in wanted.items():
            if (rank := self.sender_of(chunk)) == me:
                continue
            region = slots.slots[side][rank].data[me * self._region :]
            like = _layout_in(region) if target is None else target
            short = None if like is None else self.short(slots, side, rank, me, like)
            if not (short and short.head.tobytes() == short.text):
                yield from self._expect_long(slots, region, chunk, target, found, rests)
                continue
            if target is None:
                found[chunk] = short.data.copy()
            else:
                target[...], found[chunk] = short.data, target
            self.counters.received[rank] += short.data.nbytes
        if in_segments or rests.incoming:
            yield from self._stream(slots, side, in_segments, rests)
        if in_place or rests.copies:
            is_read = yield from self._read_in_place(slots, rests)
            if in_place:
                yield from self._give_back(slots, rests, in_place, not is_read)
        for chunk, arrival in rests.arrivals.items():
            found[chunk] = arrival.finish()

    def readers_of(self, chunk: int) -> Sequence[int]:
        return [chunk] * (chunk != self._comm.rank) if self._each_its_own else self._readers

    def sender_of(self, chunk: int) -> int:
        return chunk if self._root is None else self._root

    def short(
        self, slots: SlotMemory, side: int, sender: int, reader: int, like: Array | Layout
    ) -> Short | None:
        key = side, sender, (start := reader * self._region), like.dtype, like.shape
        if key not in self._shorts:
            if len(self._shorts) >= _REMEMBERED:
                self._shorts.clear()
            text, _, fits = heading(like.dtype, like.shape, _LABEL)
            region, self._shorts[key] = slots.slots[side][sender][start:], None
            if is_short(like, self._segment):
                at = len(text) if fits else _SEGMENT_START
                data: Array = np.ndarray(like.shape, like.dtype, region, at)
                self._shorts[key] = Short(region.data[: len(text)], text, data)
        return self._shorts[key]

    # Pieces that are not short

    def is_read_at_once(self, like: Layout) -> bool:
        """Whether CMA reads such a piece, and one from each rank would not hold up the loop."""
        is_long = (
            self._segment < like.nbytes and _CMA_FROM <= like.nbytes <= 2 * _READ // self._comm.size
        )
        return is_long and self._uses_cma and not heading(*like, _LABEL).spilled

    def long(
        self, slots: SlotMemory, side: int, sender: int, reader: int, like: Layout
    ) -> tuple[memoryview, bytes, memoryview]:
        """Where the label of such a piece lies, its text, and where its `WHERE` lies."""
        region = slots.slots[side][sender].data[reader * self._region :]
        text = heading(*like, _LABEL).text
        return region[: len(text)], text, region[_LABEL : _LABEL + WHERE.size]

    def _keep_own(
        self, slots: SlotMemory, piece: Array, target: Array | None, found: Any, rests: Rests
    ) -> Steps:
        me, fits_segment = slots.rank, piece.nbytes <= self._segment
        if target is None and fits_segment and piece.nbytes:
            found[me] = piece.copy()
        elif target is None or (target.dtype, target.shape) != (piece.dtype, piece.shape):
            yield from _need_call(slots)
            rest = write_label(label := memoryview(bytearray(_LABEL)), piece)
            rests.arrivals[me] = arrival = Arrival(slots.owner, label, target, me)
            rests.copies.append((arrival.rest, rest))
        elif fits_segment:
            target[...], found[me] = piece, target
        else:
            rests.copies.append((raw(target), raw(piece)))
            found[me] = target

    def _give_long(self, slots: SlotMemory, chunk: int, piece: Array, rests: Rests) -> None:
        region = slots.slots[slots.side][slots.rank].data[chunk * self._region :]
        rest, where, descriptor = write_label(region[:_LABEL], piece), None, b""
        entry = chunk, rest
        if len(rest) > self._segment:
            where = slots.offset_of(rest)
            if where is None and self._uses_cma and len(rest) >= _CMA_FROM:
                where, descriptor = BY_CMA, slots.descriptor_of(rest)
                rests.by_cma.append(entry)
        WHERE.pack_into(region, _LABEL, _IN_SEGMENTS if where is None else where, descriptor)
        if where is None:
            rests.outgoing.append(entry)
            rests.in_segments = max(rests.in_segments, len(rest))
            self._put(slots, [entry], 0)
        else:
            rests.in_place = max(rests.in_place, len(rest))

    def _expect_long(
        self,
        slots: SlotMemory,
        region: memoryview,
        chunk: int,
        target: Array | None,
        found: Any,
        rests: Rests,
    ) -> Steps:
        rank, label = self.sender_of(chunk), region[:_LABEL]
        if target is not None and is_expected(label, target):
            found[chunk], room, nbytes = target, raw(target), target.nbytes
        else:
            yield from _need_call(slots)
            rests.arrivals[chunk] = arrival = Arrival(slots.owner, label, target, chunk)
            room, nbytes = arrival.rest, arrival.nbytes
        self.counters.received[rank] += nbytes
        where, descriptor = WHERE.unpack_from(region, _LABEL)
        if len(room) <= self._segment or where == _IN_SEGMENTS:
            rests.incoming.append((rank, room))
        elif where == BY_CMA:
            rests.reads.append((rank, room, descriptor))
        else:
            rests.copies.append((room, (yield from slots.array_of(rank, where, len(room)))))

    def _put(self, slots: SlotMemory, outgoing: list[tuple[int, Array]], at: int) -> None:
        for chunk, rest in outgoing:
            start, part = chunk * self._region + _SEGMENT_START, rest[at : at + self._segment]
            slots.slots[slots.side][slots.rank][start : start + len(part)] = part

    def _stream(self, slots: SlotMemory, side: int, longest: int, rests: Rests) -> Steps:
        """Move the rests a segment at a time. The first ones are in the slots on that `side`."""
        start = slots.rank * self._region + _SEGMENT_START
        for at in range(0, longest or 1, self._segment):
            if at:
                yield False
                side = slots.side
                self._put(slots, rests.outgoing, at)
                yield True
            for rank, room in rests.incoming:
                part = room[at : at + self._segment]
                part[...] = slots.slots[side][rank][start : start + len(part)]

    def _read_in_place(self, slots: SlotMemory, rests: Rests) -> Generator[bool, None, bool]:
        """False if CMA has failed."""
        for room, source in rests.copies:
            for start in range(0, len(room), _READ):
                copy_bytes(room.data[start : start + _READ], source.data[start : start + _READ])
                yield False
        for rank, room, descriptor in rests.reads:
            for start in range(0, len(room), _READ):
                if not slots.read(rank, descriptor, room, slice(start, start + _READ)):
                    return False
                yield False
        return True

    def _give_back(self, slots: SlotMemory, rests: Rests, longest: int, failed: bool) -> Steps:
        """The last barrier, at which each rank notes whether CMA has `failed` it."""
        words, notes = slots.words, slots.notes[slots.side]
        words[notes[slots.rank]] = failed
        yield True
        if max([words[note] for note in notes]):
            yield from self.send_instead(slots, rests, longest)

    def send_instead(self, slots: SlotMemory, rests: Rests, longest: int) -> Steps:
        """CMA has failed on some rank, so all that it was to read comes in segments."""
        again = Rests(outgoing=rests.by_cma, incoming=[read[:2] for read in rests.reads])
        side = slots.side
        self._put(slots, again.outgoing, 0)
        yield True
        yield from self._stream(slots, side, longest, again)


def _layout_in(label: memoryview) -> Layout | None:
    """That of the piece, if all of it is in its label."""
    length, rest = HEAD.unpack_from(label)
    if rest or not length:
        return None
    layout = Layout.decode(label[HEAD.size : HEAD.size + length].tobytes())
    return layout if layout.dtype.itemsize else None  # a copy would widen strings of length 0


def _need_call(slots: SlotMemory) -> Steps:
    if slots.owner is None:
        yield None
