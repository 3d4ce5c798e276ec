"""A scatter or all-to-all of short pieces into targets, as a solver makes thousands of.

Where each piece lies in the slots, and which labels are to be expected, is worked out once. If the
other ranks turn out to give something else, the general program takes over after the barrier.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ringcomm.engine import SlotMemory, Steps, Traffic
from ringcomm.operations.pieces import PieceProgram
from ringcomm.support.arrays import Layout

_NOTHING_LONG = bytes(16)
"""The two notes of a rank whose pieces are all short."""


class ShortPieces:
    def __init__(
        self,
        program: PieceProgram,
        slots: SlotMemory,
        pieces: Mapping[int, Layout],
        wanted: Mapping[int, Layout],
    ) -> None:
        """Every layout must be short, and this rank's own piece must fit its target."""
        self._program, self._counters, me = program, program.counters, slots.rank
        gives = {chunk: each for chunk, each in pieces.items() if chunk != me}
        takes = {chunk: each for chunk, each in wanted.items() if program.sender_of(chunk) != me}
        received = {program.sender_of(chunk): each.nbytes for chunk, each in takes.items()}
        self._sent = Traffic({chunk: each.nbytes for chunk, each in gives.items()}, {})
        self._moved = Traffic(self._sent.sent, received)
        self._sides: list[tuple[Any, ...]] = []
        for side, notes in enumerate(slots.notes):
            puts = [(n, program.short(slots, side, me, n, each)) for n, each in gives.items()]
            gets, expected = [], list[tuple[memoryview, bytes]]()
            for chunk, each in takes.items():
                short = program.short(slots, side, rank := program.sender_of(chunk), me, each)
                assert short
                gets.append((chunk, short.data))
                theirs = slots.words[notes[rank] : notes[rank] + 2]
                expected += (short.head, short.text), (theirs, _NOTHING_LONG)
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
                yield from self._program.take(slots, side, arguments)
                return
        for chunk, data in gets:
            wanted[chunk][...] = data
        self._counters.runs[self._moved] += 1
