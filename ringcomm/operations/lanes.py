"""Moving pieces of any shape through the slots, each together with its label.

A rank's slot has a *lane* for each piece that it may give. A lane holds the label, and then one
window of the rest for each barrier. A piece that lies in a shared array is read there instead, and
one that is large enough for CMA is left to the message executor.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ringcomm.engine import Communicator, SlotMemory, Steps, Traffic
from ringcomm.operations.data_movement import all_gather
from ringcomm.operations.labels import HEAD, Arrival, heading, is_expected, write_label
from ringcomm.support import limits
from ringcomm.support.arrays import Array, Dtype, Layout, Shape, raw

_LABEL = 8 * limits.KIB
_WINDOW_START = _LABEL + 64
_OFFSET = struct.Struct("<q")
"""Follows the label of a piece longer than a window: where it lies in the heap, or one of these."""
_IN_WINDOWS, _BY_MESSAGE = -1, -2
_REMEMBERED = 256
_EACH_ITS_OWN = "scatter", "all_to_all"

Large = tuple[dict[int, Array], dict[int, Arrival]]
"""What is left to the message executor: rows by their reader, and arrivals by their chunk."""
_Incoming = tuple[int, Array, Array | None]
"""A sender, the room for its piece's rest, and that rest if it can be read in place."""


class _Inline(NamedTuple):
    """Where a piece of some dtype and shape lies, if it fits its label or else one window."""

    head: memoryview
    text: bytes
    data: Array


def window(comm: Communicator, collective: str) -> int:
    """Pieces up to this size are all put before any is read, and end with the first barrier."""
    lanes = comm.size if collective in _EACH_ITS_OWN else 1
    return comm.topology.slot_size // lanes // 64 * 64 - _WINDOW_START


def by_message_from(comm: Communicator, collective: str) -> int:
    """The size from which CMA wins. The readers of a broadcast copy in parallel with its sender."""
    least = comm.sizes(cma=collective != "broadcast").cma_from
    return 2 * least if least <= limits.FRAME else 1 << 62


class Lanes:
    traffic = Traffic({}, {})  # it differs from call to call, so `run` counts it

    def __init__(self, comm: Communicator, collective: str, root: int, operation: str) -> None:
        self._comm, self._counters = comm, comm.counters(operation)
        self._each_its_own = collective in _EACH_ITS_OWN
        self._window = window(comm, collective)
        self._lane = _WINDOW_START + self._window
        self._root = root if collective in ("broadcast", "scatter") else None
        everyone = [root] if collective == "gather" else range(comm.size)
        self._readers = [rank for rank in everyone if rank != comm.rank]
        self._cma_from = by_message_from(comm, collective)
        self._inlines: dict[tuple[int, int, int, Dtype, Shape], _Inline | None] = {}

    def run(self, slots: SlotMemory, arguments: Sequence[Any]) -> Steps:
        """Give the `pieces`, and put the `wanted` ones in `found`, or in `large`."""
        pieces, wanted, found, large, on_gpu = arguments
        me, side, longest = slots.rank, slots.side, 0
        outgoing: list[tuple[int, Array]] = []
        incoming: list[_Incoming] = []
        arrivals: dict[int, Arrival] = {}
        for chunk, piece in pieces.items():
            readers = [chunk] * (chunk != me) if self._each_its_own else self._readers
            start = chunk * self._lane * self._each_its_own
            for rank in readers:
                self._counters.sent[rank] += piece.nbytes
            if readers and (inline := self._inline(slots, side, me, start, piece)):
                inline.head[:], inline.data[...] = inline.text, piece
            elif readers:
                longest = max(longest, self._offer(slots, start, piece, readers, outgoing, large))
        if me in wanted and me in pieces:
            piece, target = pieces[me], wanted[me]
            fits = target is not None and (target.dtype, target.shape) == (piece.dtype, piece.shape)
            if target is None and 0 < piece.nbytes <= self._window:
                found[me] = piece.copy()
            elif fits and piece.nbytes <= self._window:
                target[...], found[me] = piece, target
            elif fits and piece.nbytes < self._cma_from:
                incoming.append((me, raw(target), raw(piece)))
                found[me] = target
            else:
                yield from _need_call(slots)
                rest = write_label(label := memoryview(bytearray(_LABEL)), piece)
                arrival = Arrival(slots.owner, label, target, me)
                if len(rest) >= self._cma_from:  # it is copied while the others read theirs
                    large[0][me], large[1][me] = rest, arrival
                else:
                    arrivals[me] = arrival
                    incoming.append((me, arrival.rest, rest))
        slots.words[slots.notes[side][me]] = longest if pieces else -1
        yield True
        longest = max([slots.words[note] for note in slots.notes[side]])
        if longest < 0:  # the root of a scatter asks whether all can take their pieces on a GPU
            if not on_gpu:
                plan, votes, *_ = all_gather(self._comm, np.array(False))
                yield from plan.program.run(slots, votes)  # type: ignore[arg-type]
                yield from self.run(slots, arguments)
            return
        start = me * self._lane * self._each_its_own
        for chunk, target in wanted.items():
            if (rank := chunk if self._root is None else self._root) == me:
                continue
            like = _layout_in(slots.slots[side][rank].data[start:]) if target is None else target
            inline = None if like is None else self._inline(slots, side, rank, start, like)
            if inline and inline.head.tobytes() == inline.text:
                if target is None:
                    found[chunk] = inline.data.copy()
                else:
                    target[...], found[chunk] = inline.data, target
                self._counters.received[rank] += inline.data.nbytes
                continue
            lane = slots.slots[side][rank].data[start : start + _WINDOW_START]
            offset = _OFFSET.unpack_from(lane, _LABEL)[0]
            if offset != _BY_MESSAGE and is_expected(lane[:_LABEL], target):
                found[chunk], rest, nbytes = target, raw(target), target.nbytes
            else:
                yield from _need_call(slots)
                arrival = Arrival(slots.owner, lane[:_LABEL], target, chunk)
                if offset == _BY_MESSAGE and len(arrival.rest) > self._window:
                    large[1][chunk] = arrival
                    continue
                arrivals[chunk], rest, nbytes = arrival, arrival.rest, arrival.nbytes
            self._counters.received[rank] += nbytes
            whole = None
            if offset >= 0 and len(rest) > self._window:
                whole = yield from slots.array_of(rank, offset, len(rest))
            incoming.append((rank, rest, whole))
        if incoming or longest:
            yield from self._stream(slots, side, longest, outgoing, incoming)
            found |= {chunk: arrival.finish() for chunk, arrival in arrivals.items()}

    def _inline(
        self, slots: SlotMemory, side: int, rank: int, start: int, like: Array | Layout
    ) -> _Inline | None:
        key = side, rank, start, like.dtype, like.shape
        if key not in self._inlines:
            if len(self._inlines) >= _REMEMBERED:
                self._inlines.clear()
            text, spilled, fits = heading(like.dtype, like.shape, _LABEL)
            lane, self._inlines[key] = slots.slots[side][rank][start:], None
            if not spilled and like.nbytes <= self._window:
                at = len(text) if fits else _WINDOW_START
                data: Array = np.ndarray(like.shape, like.dtype, lane, at)
                self._inlines[key] = _Inline(lane.data[: len(text)], text, data)
        return self._inlines[key]

    def _offer(
        self,
        slots: SlotMemory,
        start: int,
        piece: Array,
        readers: list[int],
        outgoing: list[tuple[int, Array]],
        large: Large,
    ) -> int:
        """Put the label of a longer piece. Returns for how many bytes it needs barriers."""
        lane = slots.slots[slots.side][slots.rank].data[start:]
        rest = write_label(lane[:_LABEL], piece)
        if len(rest) > self._window and (offset := slots.offset_of(rest)) is not None:
            _OFFSET.pack_into(lane, _LABEL, offset)
            return len(rest) + self._window  # one more barrier, once it has all been read
        if len(rest) >= self._cma_from:
            _OFFSET.pack_into(lane, _LABEL, _BY_MESSAGE)
            for rank in readers:
                large[0][rank] = rest
                self._counters.sent[rank] -= piece.nbytes  # the message executor counts it
            return 0
        _OFFSET.pack_into(lane, _LABEL, _IN_WINDOWS)
        outgoing.append((start + _WINDOW_START, rest))
        self._put(slots, outgoing[-1:], 0)
        return len(rest)

    def _put(self, slots: SlotMemory, outgoing: list[tuple[int, Array]], at: int) -> None:
        for start, rest in outgoing:
            part = rest[at : at + self._window]
            slots.slots[slots.side][slots.rank][start : start + len(part)] = part

    def _stream(
        self,
        slots: SlotMemory,
        side: int,
        longest: int,
        outgoing: list[tuple[int, Array]],
        incoming: list[_Incoming],
    ) -> Steps:
        """Move the rests a window at a time. This rank's own piece may take the longest."""
        start, window = slots.rank * self._lane * self._each_its_own + _WINDOW_START, self._window
        for at in range(0, max([longest, *(len(each[1]) for each in incoming)]), window):
            if at:
                yield False
            if 0 < at < longest:
                side = slots.side
                self._put(slots, outgoing, at)
                yield True
            for rank, rest, whole in incoming:
                if length := len(part := rest[at : at + window]):
                    source = slots.slots[side][rank][start:] if whole is None else whole[at:]
                    part[...] = source[:length]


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
