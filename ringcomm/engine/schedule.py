"""Laying an algorithm's chunks out in memory, as the moves that the message executor makes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ringcomm.algorithms.steps import (
    Buffer,
    Collect,
    Combine,
    Copy,
    Fold,
    Recv,
    Round,
    Send,
    Span,
    Step,
)
from ringcomm.reductions import Kernel, Reduction
from ringcomm.support import limits
from ringcomm.support.arrays import EMPTY, Dtype

SCRATCH = -1
"""The number of a segment's own scratch array, which follows those that the caller gives."""
_SCRATCH_BYTES = 16 * limits.MIB
_FLOWS_TO_ROOT = {"broadcast": False, "scatter": False, "reduce": True, "gather": True}
_LAST_ORDINAL = (1 << 18) - 1


class Extent(NamedTuple):
    """Where a chunk lies: `size` elements from `start`, in the flat array with that number."""

    array: int
    start: int
    size: int


Extents = Sequence[Extent]


def adjacent(array: int, sizes: Sequence[int]) -> Extents:
    """Chunks that lie end to end in one array."""
    starts = accumulate(sizes, initial=0)
    return [Extent(array, start, size) for start, size in zip(starts, sizes, strict=False)]


def single(array: int, sizes: Sequence[int]) -> Extents:
    """An array that is just one of the chunks: whichever the algorithm names."""
    return [Extent(array, 0, size) for size in sizes]


def apart(first_array: int, sizes: Sequence[int]) -> Extents:
    """Chunks that each have an array of their own."""
    return [Extent(first_array + chunk, 0, size) for chunk, size in enumerate(sizes)]


def split_evenly(total: int, parts: int) -> list[int]:
    """The sizes that `np.array_split` gives."""
    size, extra = divmod(total, parts)
    return [size + (part < extra) for part in range(parts)]


@dataclass(slots=True, eq=False)
class Move:
    """One message, to or from the extent that `array`, `start` and `size` give."""

    peer: int
    ordinal: int
    """How many messages of this schedule go the same way between the two ranks before it."""
    array: int
    start: int
    size: int
    snapshot: bool = False
    kernel: Kernel | None = None
    """For a receive that reduces."""
    mine: Extent | None = None
    """The other operand, unless that is where the result goes."""
    mine_first: bool = True
    whole: slice | None = None
    """Where it lies, if the schedule has one segment."""

    def cut(self, offset: int, longest: int) -> slice | None:
        """Where the segment from `offset` lies in arrays that start there, if the move has one."""
        size = min(self.size - offset, longest)
        return slice(self.start, self.start + size) if size > 0 or not offset else None


class Stage(NamedTuple):
    sends: list[Move]
    local: list[tuple[Sequence[Extent], Extent, Reduction | None, float]]
    """Operands, where their fold goes, its reduction and its divisor. With none, it is a copy."""
    receives: list[Move]


class Sizes(NamedTuple):
    """How a transfer is cut up. Every rank of a call must use the same `segment`."""

    segment: int
    """The bytes of each chunk that one segment moves."""
    window: int
    """How many segments run at once."""
    inline_below: int
    """Shorter messages can be used where they arrive: in a link's buffer, or in the outbox."""


@dataclass(slots=True)
class Schedule:
    stages: list[Stage]
    dtype: Dtype
    segment_size: int
    """In elements."""
    segments: int
    window: int
    runs_inline: bool
    """It is one segment, whose messages can be used where they arrive. It may then run inline."""
    scratch: int
    """The elements of scratch that each segment needs."""
    reduction: Reduction | None
    averaged: Extents
    """Results that are divided by `divisor` as each segment ends."""
    divisor: float

    def check_root(self, collective: str, root: int, rank: int, size: int) -> None:
        """Add an empty message against the flow of data, between the root and the next rank.

        Ranks that disagree on the root might otherwise all just send, and return with no error.
        """
        ends = [root, (root + 1) % size]
        if collective in _FLOWS_TO_ROOT and size > 1 and rank in ends:
            sender, receiver = ends if _FLOWS_TO_ROOT[collective] else ends[::-1]
            first = self.stages[0]  # both sides start with it, so it cannot deadlock
            moves, peer = (first.sends, receiver) if rank == sender else (first.receives, sender)
            moves.append(Move(peer, _LAST_ORDINAL, 1, 0, 0))

    def synchronize(self, rank: int, size: int) -> None:
        """Add a dissemination barrier, so that no rank ends before all have begun."""
        for step in range((size - 1).bit_length()):
            peers = (rank + (1 << step)) % size, (rank - (1 << step)) % size
            send, receive = (Move(peer, _LAST_ORDINAL - 1, 1, 0, 0) for peer in peers)
            self.stages.append(Stage([send], [], [receive]))


def build(
    rounds: Iterable[Round],
    places: Mapping[Buffer, Extents],
    sizes: Sizes,
    *,
    reduction: Reduction | None = None,
    redundant: bool = False,
    averaged: Extents = (),
    divisor: float = 0,
    separate: bool = False,
    ordinals: Counter[tuple[int, bool]] | None = None,
) -> Schedule:
    """Lay `rounds` over the chunks in `places`, which count bytes unless there is a `reduction`.

    Neighbouring chunks that fit one segment travel as one message. Empty ones are still sent, since
    they carry the call's fingerprint. With `separate=True`, chunks are not merged, because each has
    its own array, and empty ones are skipped. Rounds that are built in parts share `ordinals`.

    An average has a `divisor`. Unless `averaged` names its results, each is reduced in one step,
    which then divides too.
    """
    dtype = reduction.dtype if reduction else EMPTY.dtype
    segment = max(1, sizes.segment // dtype.itemsize)
    builder = _ScheduleBuilder([list(steps) for steps in rounds], places, segment, separate)
    builder.reduction, builder.divisor = reduction, divisor
    if ordinals is not None:
        builder.ordinals = ordinals
    stages = [stage for stage in map(builder.stage, builder.rounds) if any(stage)]
    longest = max(builder.longest, max((extent.size for extent in averaged), default=0))
    lone = any((m.size - 1) % segment == 0 for stage in stages for m in stage.receives)
    is_short = longest * dtype.itemsize < sizes.inline_below
    affordable = _SCRATCH_BYTES // max(1, builder.scratch * dtype.itemsize)
    kernel = reduction.kernel(portable=redundant, lone=lone) if reduction else None
    if reduction and reduction.folds and divisor and not averaged:
        kernel = lambda a, b, out: reduction.fold((a, b), out, divisor, portable=redundant)  # noqa: E731
    for move in builder.combining:
        move.kernel = kernel
    for stage in stages if longest <= segment else ():
        for move in *stage.sends, *stage.receives:
            move.whole = move.cut(0, segment)
    return Schedule(
        stages,
        dtype,
        segment,
        segments=max(1, -(-longest // segment)),
        window=max(2, min(sizes.window, affordable)),
        runs_inline=longest <= segment and is_short,
        # Even an empty reduction needs the array, for its dtype.
        scratch=builder.scratch or int(bool(reduction and builder.uses_scratch())),
        reduction=reduction,
        averaged=averaged,
        divisor=divisor,
    )


class _ScheduleBuilder:
    def __init__(
        self,
        rounds: list[list[Step]],
        places: Mapping[Buffer, Extents],
        segment: int,
        separate: bool,
    ) -> None:
        self.rounds, self.segment, self.separate = rounds, segment, separate
        self.places: dict[Buffer, Extents | Mapping[int, Extent]] = dict(places)
        self.ordinals: Counter[tuple[int, bool]] = Counter()
        self.longest = self.scratch = 0
        self.reduction: Reduction | None = None
        self.divisor: float = 0
        self.combining: list[Move] = []
        self._collected: dict[tuple[int, int], Extent] = {}
        if Buffer.SCRATCH not in places:
            self.places[Buffer.SCRATCH] = self._make_scratch(places[Buffer.OUTPUT])

    def _make_scratch(self, like: Extents) -> dict[int, Extent]:
        """Room for one segment of each scratch chunk that the rounds name."""
        spans = (part for steps in self.rounds for step in steps for part in step)
        named = {
            chunk
            for span in spans
            if isinstance(span, Span) and span.buffer is Buffer.SCRATCH
            for chunk in span.chunks
        }
        return {chunk: self._reserve(like[chunk].size) for chunk in sorted(named)}

    def _reserve(self, size: int) -> Extent:
        extent = Extent(SCRATCH, self.scratch, size)
        self.scratch += min(size, self.segment)
        return extent

    def uses_scratch(self) -> bool:
        return bool(self.places[Buffer.SCRATCH] or self._collected)

    def stage(self, steps: Round) -> Stage:
        stage = Stage([], [], [])
        for step in steps:
            match step:
                case Send(peer, source, snapshot):
                    for (extent,) in self._cut(source):
                        stage.sends.append(self._move(peer, True, extent))
                        stage.sends[-1].snapshot = snapshot
                case Recv(peer, into):
                    stage.receives.extend(self._move(peer, False, p) for (p,) in self._cut(into))
                case Combine(peer, into, mine, mine_first):
                    for extent, operand in self._cut(into, mine):
                        move = self._move(peer, False, extent)
                        move.mine = None if operand[:2] == extent[:2] else operand
                        move.mine_first = mine_first
                        self.combining.append(move)
                        stage.receives.append(move)
                case Copy(source, into):
                    pairs = self._cut(source, into)
                    stage.local.extend(([a], b, None, 0) for a, b in pairs if a != b)
                case Collect(peer, chunk):
                    held = self._reserve(self.places[Buffer.INPUT][chunk].size)
                    self._collected[peer, chunk] = held
                    stage.receives.append(self._move(peer, False, held))
                case Fold(into, operands, scale, partial):
                    ((result,),) = self._cut(into)
                    extents = [self._operand(each, into.first) for each in operands]
                    divisor = self.divisor and (scale if partial else self.divisor / scale)
                    reduction = self.reduction and self.reduction.by_host(scale)[not partial]
                    stage.local.append((extents, result, reduction, divisor))
        return stage

    def _operand(self, which: Span | int, chunk: int) -> Extent:
        if isinstance(which, Span):
            return self.places[which.buffer][chunk]
        return self._collected[which, chunk]

    def _cut(self, *spans: Span) -> Iterator[Sequence[Extent]]:
        """For each message that `spans` make, its extent of each span."""
        sides = [[self.places[span.buffer][chunk] for chunk in span.chunks] for span in spans]
        total = sum(extent.size for extent in sides[0])
        if total <= self.segment and not self.separate:
            sides = [[side[0]._replace(size=total)] for side in sides]
        for extents in zip(*sides, strict=True):
            if extents[0].size or not self.separate:
                self.longest = max(self.longest, extents[0].size)
                yield extents

    def _move(self, peer: int, outgoing: bool, extent: Extent) -> Move:
        ordinal = self.ordinals[peer, outgoing]
        self.ordinals[peer, outgoing] += 1
        return Move(peer, ordinal, *extent)
