"""The slots' program for pieces of any shape, each of which goes together with its label.

A rank's slot has a *region* for each piece that it may give. A region holds the label, and then one
segment of the rest for each barrier. But a long piece is read in place if it can be: in a shared
array, or by CMA. One more barrier then keeps it unchanged until all have read it.
"""

import struct
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ringcomm.engine.context import Context
from ringcomm.engine.labels import HEAD, PADDED, Arrival, check_fit, heading, write_label
from ringcomm.engine.slots.executor import Steps
from ringcomm.engine.slots.memory import SlotMemory
from ringcomm.engine.stats import Counters, Traffic
from ringcomm.support import limits
from ringcomm.support.arrays import Array, Dtype, Layout, Shape, raw
from ringcomm.support.memory import copy_bytes

Pieces = tuple[Mapping[int, Array], dict[int, Any], list[bool] | None]
"""`(given, wanted, on_gpus)`. The first two are by chunk, as `algorithms.steps` describes.

A wanted piece has its target, or else `None`, which is replaced by the piece. A rank of a scatter
that could use its GPU passes a list as `on_gpus`, and if it is the root it then gives nothing. In
that case no piece moves, and the list gets one entry: whether all ranks have passed one.
"""

_LABEL = 8 * limits.KIB
_SEGMENT_START = _LABEL + 64
_WHERE = struct.Struct("<q32s")
"""Follows the label of a piece longer than a segment: its offset in the heap, or one of the next
two numbers; and its CMA descriptor."""
_IN_SEGMENTS, _BY_CMA = -1, -2
_ON_GPU = -1
_CMA_FROM = 8 * limits.MIB
"""Two copies by two ranks at once are as quick as one, until they no longer fit the caches. The
root of a scatter makes all of the first copies alone, so there CMA pays from far less."""
_READ = 2 * limits.MIB
"""How much is read in place before other tasks may run."""
_REMEMBERED = 256
_EACH_ITS_OWN = "scatter", "all_to_all"


class _Short(NamedTuple):
    """Where a piece of some dtype and shape lies, if it fits its label or else one segment."""

    head: memoryview
    text: bytes
    data: Array


class _Views(dict[tuple[Any, ...], Any]):
    """The views of the slots that have been used lately, by the arguments that make each."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make

    def __missing__(self, key: tuple[Any, ...]) -> Any:
        if len(self) >= _REMEMBERED:
            self.clear()
        return self.setdefault(key, self._make(*key))


@dataclass(slots=True)
class _Rests:
    """What one call has to do for the *rests* of its pieces: the bytes not in their labels."""

    in_segments: int = 0
    """The length of the longest rest that this rank gives a segment at a time."""
    in_place: int = 0
    """The length of the longest rest that the others read where it lies."""
    outgoing: list[tuple[int, Array]] = field(default_factory=list)
    """The chunk and the bytes of each rest that goes in segments."""
    by_cma: list[tuple[int, Array]] = field(default_factory=list)
    """The chunk and the bytes of each rest that CMA reads, in case that fails."""
    incoming: list[tuple[int, Array]] = field(default_factory=list)
    """The sender and the room of each rest that comes in segments."""
    copies: list[tuple[Array, Array]] = field(default_factory=list)
    """The room and the source of each rest that lies in a shared array, or is this rank's own."""
    reads: list[tuple[int, Array, bytes]] = field(default_factory=list)
    """The sender, the room and the descriptor of each rest that CMA reads."""
    arrivals: dict[int, Arrival] = field(default_factory=dict)


class PieceProgram:
    """Runs on `Pieces`. Those longer than a segment must be contiguous, and apart from the targets.

    Beside its flag each rank notes `_Rests.in_segments` and `in_place`, or `_ON_GPU` for that.
    """

    traffic = Traffic({}, {})  # it differs from call to call, so `run` counts it

    def __init__(self, slots: SlotMemory, collective: str, root: int, counters: Counters) -> None:
        context, me, ranks = slots.context, slots.rank, range(slots.size)
        self._slots, self._counters = slots, counters
        self._segment = self.segment(context, collective)
        self._region = (_SEGMENT_START + self._segment) * (_regions(context, collective) > 1)
        self._root = root if collective in ("broadcast", "scatter") else None
        others = [rank for rank in ranks if rank != me]
        readers = [rank for rank in others if collective != "gather" or rank == root]
        self._senders = [chunk if self._root is None else root for chunk in ranks]
        self._gives = [(0 if collective == "broadcast" else me, readers)] * bool(readers)
        """The chunks that other ranks read if this rank gives any, and those ranks."""
        self._takes = [(rank, rank) for rank in others if collective != "gather" or me == root]
        """The chunks that come from other ranks, and those ranks."""
        if collective in _EACH_ITS_OWN:
            self._gives = [(rank, [rank]) for rank in others]
        if self._root is not None:
            self._takes = [(me if collective == "scatter" else 0, root)] * (me != root)
        # The readers of a broadcast copy in parallel with its sender, so CMA would gain nothing.
        self._uses_cma = context.topology.single_copy and collective != "broadcast"
        self._cma_from = _CMA_FROM // (2 * slots.size if collective == "scatter" else 1)
        self._regions = [[slot.data[me * self._region :] for slot in side] for side in slots.slots]
        """By side and sender, where the piece for this rank lies."""
        self._heads = [[region[:PADDED] for region in side] for side in self._regions]
        self._notes_of_others = [[*notes[:me], *notes[me + 1 :]] for notes in slots.notes]
        self._outgoing, self._incoming = _Views(self._room_for), _Views(self._data_of)

    @staticmethod
    def segment(context: Context, collective: str) -> int:
        """Pieces up to this size are all put before any is read, and end with the first barrier."""
        return (
            context.topology.slot_size // _regions(context, collective) // 64 * 64 - _SEGMENT_START
        )

    def run(self, slots: SlotMemory, work: Pieces) -> Steps:
        (given, wanted, on_gpus), rests, me, side = work, None, slots.rank, slots.side
        words, notes, counters = slots.words, slots.notes[side], self._counters
        if given:
            for chunk, readers in self._gives:
                piece = given[chunk]
                if short := self._outgoing[side, chunk, piece.dtype, piece.shape]:
                    head, head[:], data = short
                    data[...] = piece
                else:
                    self._give_long(slots, chunk, piece, rests := rests or _Rests())
                for rank in readers:
                    counters.sent[rank] += piece.nbytes
            if me in wanted:
                rests = self._keep_own(given[me], wanted, rests)
        words[note := notes[me]] = rests.in_segments if rests else 0
        words[note + 1] = rests.in_place if rests else 0 if on_gpus is None else _ON_GPU
        yield True
        for note in self._notes_of_others[side]:
            if words[note] or words[note + 1] or on_gpus is not None:
                if self._root is not None and words[notes[self._root] + 1] == _ON_GPU:
                    if on_gpus is None:  # the others now stage their pieces, and start again
                        yield from self.run(slots, work)
                    else:
                        on_gpus.append(all(words[note + 1] == _ON_GPU for note in notes))
                    return
                rests = rests or _Rests()
                break
        for chunk, rank in self._takes:
            data = self._incoming[side, rank, self._heads[side][rank].tobytes()]
            target = wanted[chunk]
            if data is not None and target is None:
                wanted[chunk] = data.copy()
            elif data is not None and data.shape == target.shape and data.dtype == target.dtype:
                target[...] = data
            else:
                yield from self._expect_long(slots, side, chunk, target, rests := rests or _Rests())
                continue
            counters.received[rank] += data.nbytes
        if rests:
            yield from self._move_rests(slots, side, rests)
            wanted.update({chunk: each.finish() for chunk, each in rests.arrivals.items()})

    def _room_for(self, side: int, chunk: int, dtype: Dtype, shape: Shape) -> _Short | None:
        region = self._slots.slots[side][self._slots.rank].data[chunk * self._region :]
        text, spilled, inline = heading(dtype, shape, _LABEL)
        if spilled or not 0 < Layout(dtype, shape).nbytes <= self._segment:
            return None
        data: Array = np.ndarray(shape, dtype, region, len(text) if inline else _SEGMENT_START)
        return _Short(region[: len(text)], text, data)

    def _data_of(self, side: int, sender: int, head: bytes) -> Array | None:
        """The piece whose label starts with `head`, if that tells all, and the piece is short."""
        length, rest = HEAD.unpack_from(head)
        if not 0 < length <= PADDED - HEAD.size or rest > self._segment:
            return None
        dtype, shape = layout = Layout.decode(head[HEAD.size :][:length])
        if not 0 < layout.nbytes <= self._segment:
            return None
        return np.ndarray(
            shape, dtype, self._regions[side][sender], _SEGMENT_START if rest else PADDED
        )

    def _keep_own(
        self, piece: Array, wanted: dict[int, Any], rests: _Rests | None
    ) -> _Rests | None:
        if (target := wanted[me := self._slots.rank]) is None:
            target = wanted[me] = np.ndarray(piece.shape, piece.dtype)
        elif target.shape != piece.shape or target.dtype != piece.dtype:
            check_fit(me, Layout.of(target), Layout.of(piece))
            piece = piece.view(target.dtype)
        if piece.nbytes <= self._segment:
            # numpy does not notice that two rows with different strides overlap.
            target[...] = piece if piece.strides == target.strides else piece.copy()
        else:
            (rests := rests or _Rests()).copies.append((raw(target), raw(piece)))
        return rests

    # Pieces that are not short

    def _give_long(self, slots: SlotMemory, chunk: int, piece: Array, rests: _Rests) -> None:
        region = slots.slots[slots.side][slots.rank].data[chunk * self._region :]
        rest, where, descriptor = write_label(region[:_LABEL], piece), None, b""
        entry = chunk, rest
        if len(rest) > self._segment and type(rest) is np.ndarray:  # and so not an `IoVector`
            where = slots.offset_of(rest)
            if where is None and self._uses_cma and len(rest) >= self._cma_from:
                where, descriptor = _BY_CMA, slots.descriptor_of(rest)
                rests.by_cma.append(entry)
        _WHERE.pack_into(region, _LABEL, _IN_SEGMENTS if where is None else where, descriptor)
        if where is None:
            rests.outgoing.append(entry)
            rests.in_segments = max(rests.in_segments, len(rest))
            self._put(slots, [entry], 0)
        else:
            rests.in_place = max(rests.in_place, len(rest))

    def _expect_long(
        self, slots: SlotMemory, side: int, chunk: int, target: Array | None, rests: _Rests
    ) -> Steps:
        region = self._regions[side][rank := self._senders[chunk]]
        rests.arrivals[chunk] = arrival = Arrival(region[:_LABEL], target, chunk)
        self._counters.received[rank] += arrival.nbytes
        (where, descriptor), room = _WHERE.unpack_from(region, _LABEL), arrival.rest
        if len(room) <= self._segment or where == _IN_SEGMENTS:
            rests.incoming.append((rank, room))
        elif where == _BY_CMA:
            rests.reads.append((rank, room, descriptor))
        else:
            rests.copies.append((room, (yield from slots.array_of(rank, where, len(room)))))

    def _move_rests(self, slots: SlotMemory, side: int, rests: _Rests) -> Steps:
        """All that follows the first barrier, which was on that `side`."""
        words, notes = slots.words, slots.notes[side]
        in_segments, in_place = (max([words[note + n] for note in notes]) for n in (0, 1))
        yield from self._stream(slots, side, in_segments, rests)
        is_read = yield from self._read_in_place(slots, rests)
        if in_place > 0:  # at the last barrier, each rank notes whether CMA has failed it
            words[(notes := slots.notes[slots.side])[slots.rank]] = not is_read
            yield True
            if any(words[note] for note in notes):  # so all that it was to read comes in segments
                again = _Rests(outgoing=rests.by_cma, incoming=[read[:2] for read in rests.reads])
                side = slots.side
                self._put(slots, again.outgoing, 0)
                yield True
                yield from self._stream(slots, side, in_place, again)

    def _put(self, slots: SlotMemory, outgoing: list[tuple[int, Array]], at: int) -> None:
        for chunk, rest in outgoing:
            start, part = chunk * self._region + _SEGMENT_START, rest[at : at + self._segment]
            slots.slots[slots.side][slots.rank][start : start + len(part)] = part

    def _stream(self, slots: SlotMemory, side: int, longest: int, rests: _Rests) -> Steps:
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

    def _read_in_place(self, slots: SlotMemory, rests: _Rests) -> Generator[bool, None, bool]:
        """False if CMA has failed."""
        for room, source in rests.copies:
            for start in range(0, len(room), _READ):
                copy_bytes(room.data[start : start + _READ], source[start : start + _READ].data)
                yield False
        for rank, room, descriptor in rests.reads:
            for start in range(0, len(room), _READ):
                if not slots.read(rank, descriptor, room, slice(start, start + _READ)):
                    return False
                yield False
        return True


def _regions(context: Context, collective: str) -> int:
    """Of two ranks, each gives only one piece away."""
    return context.size if collective in _EACH_ITS_OWN and context.size > 2 else 1
