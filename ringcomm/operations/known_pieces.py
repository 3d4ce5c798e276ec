"""A scatter or all-to-all into targets, in the slots, as a solver makes thousands of.

Where each piece lies, and which labels are to be expected, is worked out once for these layouts. If
the other ranks turn out to give something else, the general program takes over after the barrier.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ringcomm.engine import SlotMemory, Steps, Traffic
from ringcomm.operations.pieces import BY_CMA, WHERE, PieceProgram, Rests
from ringcomm.support.arrays import Array, Layout, raw

Layouts = Mapping[int, Layout]
_NO_SEGMENTS = bytes(8)


class _KnownPieces:
    def __init__(self, program: PieceProgram, me: int, pieces: Layouts, wanted: Layouts) -> None:
        """This rank's own piece, if it has one, must fit its target."""
        self._program, self._counters = program, program.counters
        self._gives = {chunk: each for chunk, each in pieces.items() if chunk != me}
        takes = [(chunk, program.sender_of(chunk), each) for chunk, each in wanted.items()]
        self._takes = [take for take in takes if take[1] != me]
        sent = {chunk: each.nbytes for chunk, each in self._gives.items()}
        self._sent = Traffic(sent, {})
        self._moved = Traffic(sent, {rank: each.nbytes for _, rank, each in self._takes})
        self._sides: list[tuple[Any, ...]] = []


class ShortPieces(_KnownPieces):
    """For layouts that are all short. They may be strided, and may overlap."""

    def __init__(self, program: PieceProgram, slots: SlotMemory, *layouts: Layouts) -> None:
        super().__init__(program, me := slots.rank, *layouts)
        for side, notes in enumerate(slots.notes):
            puts = [(n, program.short(slots, side, me, n, x)) for n, x in self._gives.items()]
            gets, expected = [], list[tuple[memoryview, bytes]]()
            for chunk, rank, layout in self._takes:
                short = program.short(slots, side, rank, me, layout)
                assert short
                gets.append((chunk, short.data))
                theirs = slots.words[notes[rank] : notes[rank] + 2]
                expected += (short.head, short.text), (theirs, 2 * _NO_SEGMENTS)
            self._sides.append((puts, gets, expected, notes[me]))

    def run(self, slots: SlotMemory, arguments: Sequence[Any]) -> Steps:
        pieces, wanted, side = arguments[0], arguments[1], slots.side
        puts, gets, expected, note = self._sides[side]
        for chunk, (head, text, data) in puts:
            head[:], data[...] = text, pieces[chunk]
        if pieces:
            wanted[slots.rank][...] = pieces[slots.rank]
        slots.words[note], slots.words[note + 1] = 0 if pieces else -1, 0
        yield True
        for view, text in expected:
            if view.tobytes() != text:
                self._counters.runs[self._sent] += 1
                yield from self._program.take(slots, side, arguments, Rests())
                return
        for chunk, data in gets:
            wanted[chunk][...] = data
        self._counters.runs[self._moved] += 1


class LongPieces(_KnownPieces):
    """For layouts that CMA reads, all in one go. They must be contiguous, and must not overlap."""

    def __init__(self, program: PieceProgram, slots: SlotMemory, *layouts: Layouts) -> None:
        super().__init__(program, me := slots.rank, *layouts)
        self._longest = max(self._sent.sent.values(), default=0)
        for side, notes in enumerate(slots.notes):
            puts = [(n, *program.long(slots, side, me, n, x)) for n, x in self._gives.items()]
            gets, expected = [], list[tuple[memoryview, bytes]]()
            for chunk, rank, layout in self._takes:
                head, text, where = program.long(slots, side, rank, me, layout)
                gets.append((chunk, rank, where[8:]))
                theirs = slots.words[notes[rank] : notes[rank] + 1]
                by_cma = where[:8], WHERE.pack(BY_CMA, b"")[:8]
                expected += (head, text), (theirs, _NO_SEGMENTS), by_cma
            self._sides.append((puts, gets, expected, notes))

    def run(self, slots: SlotMemory, arguments: Sequence[Any]) -> Steps:
        pieces, wanted, side, me = arguments[0], arguments[1], slots.side, slots.rank
        puts, gets, expected, notes = self._sides[side]
        words, program = slots.words, self._program
        for chunk, head, text, where in puts:
            head[:], where[:] = text, WHERE.pack(BY_CMA, slots.descriptor_of(raw(pieces[chunk])))
        words[notes[me]], words[notes[me] + 1] = 0 if pieces else -1, self._longest
        yield True
        for view, text in expected:
            if view.tobytes() != text:
                self._counters.runs[self._sent] += 1
                rests = self._rests(pieces)
                rests.copies += [(raw(wanted[me]), raw(pieces[me]))] if pieces else []
                yield from program.take(slots, side, arguments, rests)
                return
        failed = False
        for chunk, rank, descriptor in gets:
            failed = failed or not slots.read(rank, descriptor, raw(wanted[chunk]))
        if pieces:
            wanted[me][...] = pieces[me]
        longest = max([words[note + 1] for note in notes])
        words[(notes := slots.notes[slots.side])[me]] = failed
        yield True
        if max([words[note] for note in notes]):
            rests = self._rests(pieces)
            rests.reads = [(rank, raw(wanted[chunk]), b"") for chunk, rank, _ in gets]
            yield from program.send_instead(slots, rests, longest)
        self._counters.runs[self._moved] += 1

    def _rests(self, pieces: Mapping[int, Array]) -> Rests:
        return Rests(by_cma=[(chunk, raw(pieces[chunk])) for chunk in self._gives])
