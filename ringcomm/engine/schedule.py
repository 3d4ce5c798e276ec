"""Turning a plan's chunks into places in memory. The result is cached, and run many times."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ringcomm.algorithms.selection import Medium
from ringcomm.algorithms.steps import Buffer, Combine, Copy, Recv, Round, Send, Span, Step
from ringcomm.reductions import Kernel, Reduction
from ringcomm.support import limits
from ringcomm.support.arrays import EMPTY, Array, Dtype
from ringcomm.support.memory import copy_bytes

if TYPE_CHECKING:
    from ringcomm.engine.context import Context
    from ringcomm.engine.peer import Peer

SCRATCH = -1
"""The slot of a lane's own scratch array, after those that the caller gives."""
NEVER = limits.FRAME + 1
"""A size that no message reaches."""
_STAGED = 64 * limits.KIB
_SCRATCH_BYTES = 16 * limits.MIB
_ROOTED = {"broadcast": False, "scatter": False, "reduce": True, "gather": True}
"""Whether the data flows to the root."""
_WITNESS = (1 << 18) - 1  # the last ordinal


class Piece(NamedTuple):
    """Where a chunk lies: `size` elements from `start`, in the flat array numbered `slot`."""

    slot: int
    start: int
    size: int


Pieces = Sequence[Piece]


def row(slot: int, sizes: Sequence[int]) -> Pieces:
    """Chunks that lie end to end in one array."""
    starts = accumulate(sizes, initial=0)
    return [Piece(slot, start, size) for start, size in zip(starts, sizes, strict=False)]


def single(slot: int, sizes: Sequence[int]) -> Pieces:
    """An array that is just one of the chunks: whichever the plan names."""
    return [Piece(slot, 0, size) for size in sizes]


def apart(first_slot: int, sizes: Sequence[int]) -> Pieces:
    """Chunks that each have an array of their own."""
    return [Piece(first_slot + chunk, 0, size) for chunk, size in enumerate(sizes)]


def split_evenly(total: int, parts: int) -> list[int]:
    """The sizes that `np.array_split` gives."""
    size, extra = divmod(total, parts)
    return [size + (part < extra) for part in range(parts)]


@dataclass(slots=True, eq=False)
class Move:
    """One message, to or from `size` elements at `start` of array `slot`."""

    peer: "Peer"
    ordinal: int
    """How many messages of this plan go the same way between these two ranks before it."""
    slot: int
    start: int
    size: int
    snapshot: bool = False
    mine: Piece | None = None
    """For a receive that reduces, the other operand."""
    mine_first: bool = True


class Stage(NamedTuple):
    sends: list[Move]
    copies: list[tuple[Piece, Piece]]
    receives: list[Move]


@dataclass(slots=True)
class Schedule:
    stages: list[Stage]
    dtype: Dtype
    segment: int
    """Elements of each chunk that one lane moves."""
    lanes: int
    window: int
    """How many lanes run at once."""
    scratch: int
    """Elements of scratch that each lane needs."""
    kernel: Kernel | None
    averaged: Pieces
    """Results that are divided by the number of ranks as each lane ends."""
    reduction: Reduction | None
    brief: bool
    """It is one lane, whose messages can be read where they arrive: fit for a sprint."""
    lockstep: bool
    """Its many lanes are fit for sprints too: two ranks swap them through shared memory."""
    paced: bool
    """After the first lane, a message waits to be invited, since one that came early is copied."""
    ticket_from: int
    """Messages of this many bytes or more are not sent, but read where they lie."""

    def after(self, stage: Stage) -> list[Stage]:
        return self.stages[self.stages.index(stage) + 1 :]

    def copy(self, copies: list[tuple[Piece, Piece]], views: Sequence[Array], offset: int) -> None:
        """Make a stage's copies, in the lane whose `views` start at `offset`."""
        for (source, start, size), (into, to, _) in copies:
            if (size := min(size - offset, self.segment)) > 0:
                target, data = views[into][to : to + size], views[source][start : start + size]
                copy_bytes(target.data.cast("B"), data.data.cast("B"))

    def absorb(self, move: Move, views: Sequence[Array], size: int, payload: memoryview) -> None:
        """Store or reduce a message that has arrived."""
        mine = into = views[move.slot][move.start : move.start + size]
        if move.mine is None:
            copy_bytes(into.data.cast("B"), payload)
            return
        assert self.kernel
        slot, start, _ = move.mine
        if slot != move.slot or start != move.start:
            mine = views[slot][start : start + size]
        theirs = np.frombuffer(payload, self.dtype)
        if move.mine_first:
            self.kernel(mine, theirs, into)
        else:
            self.kernel(theirs, mine, into)


def build(
    context: "Context",
    plan: Iterable[Round],
    places: Mapping[Buffer, Pieces],
    *,
    reduction: Reduction | None = None,
    redundant: bool = False,
    averaged: Pieces = (),
    ragged: bool = False,
    eager: bool = False,
    ordinals: Counter[tuple[int, bool]] | None = None,
) -> Schedule:
    """Lay `plan` over the chunks in `places`. Sizes count bytes, unless there is a `reduction`.

    Neighbouring chunks that fit one segment travel as one message. Empty ones are still sent, since
    they carry the call's fingerprint. In a `ragged` transfer, which follows another of its call and
    whose chunks lie apart, neither holds. A plan that is built in parts shares its `ordinals`.
    An `eager` transfer goes as far as its credit, with or without a receiver: no pace, no tickets.
    """
    dtype = reduction.dtype if reduction else EMPTY.dtype
    # Reducing straight out of the outbox is one copy already.
    size, ticket_from = _sizes(context, tickets=not (reduction or eager))
    segment, ticketed = max(1, size // dtype.itemsize), ticket_from != NEVER
    builder = _Builder(context, [list(steps) for steps in plan], places, segment, ragged)
    if ordinals is not None:
        builder.ordinals = ordinals
    stages = [stage for stage in map(builder.stage, builder.rounds) if any(stage)]
    longest = max(builder.longest, max((piece.size for piece in averaged), default=0))
    shared = context.topology.medium is Medium.MEMORY
    readable = ticket_from - 1 if shared else _STAGED
    lone = any((m.size - 1) % segment == 0 for stage in stages for m in stage.receives)
    affordable = _SCRATCH_BYTES // max(1, builder.scratch * dtype.itemsize)
    quietly: Callable[..., object] = context.engine.quietly
    kernel = reduction.kernel(portable=redundant, lone=lone) if reduction else None
    swaps = context.size == 2 and all(stage.sends and stage.receives for stage in stages)
    return Schedule(
        stages,
        dtype,
        segment,
        lanes=max(1, -(-longest // segment)),
        window=max(2, min(context.window, affordable)),
        # Even an empty reduction needs the slot, for its dtype.
        scratch=builder.scratch or int(bool(reduction and builder.places[Buffer.SCRATCH])),
        kernel=partial(quietly, kernel) if kernel else None,
        averaged=averaged,
        reduction=reduction,
        brief=longest <= min(segment, readable // dtype.itemsize) and not averaged,
        lockstep=swaps and longest > segment and shared and not ticketed,
        paced=shared and context.size > 2 and not (eager or ticketed),
        ticket_from=ticket_from,
    )


def _sizes(context: "Context", tickets: bool) -> tuple[int, int]:
    """The bytes of a segment, and those from which a message gets a ticket."""
    topology, chosen = context.topology, context.engine.settings.segment_size
    size = chosen or topology.ticketed_segment_size
    if tickets and topology.single_copy and size >= topology.ticket_from:
        return size, topology.ticket_from
    return chosen or topology.segment_size, NEVER


def add_witness(context: "Context", schedule: Schedule, collective: str, root: int) -> Schedule:
    """Add an empty message against the flow, between the root and the rank after it.

    Ranks that disagree on the root might otherwise all just send, and return none the wiser.
    """
    ends = [root, (root + 1) % context.size]
    if collective not in _ROOTED or context.size == 1 or context.rank not in ends:
        return schedule
    sender, receiver = ends if _ROOTED[collective] else ends[::-1]
    first = schedule.stages[0]  # both sides start with it, so it cannot deadlock
    moves, peer = (first.sends, receiver) if context.rank == sender else (first.receives, sender)
    moves.append(Move(context.peers[peer], _WITNESS, 1, 0, 0))
    return schedule


class _Builder:
    def __init__(
        self,
        context: "Context",
        rounds: list[list[Step]],
        places: Mapping[Buffer, Pieces],
        segment: int,
        ragged: bool,
    ) -> None:
        self.context, self.rounds, self.segment, self.ragged = context, rounds, segment, ragged
        self.places: dict[Buffer, Pieces | Mapping[int, Piece]] = dict(places)
        self.ordinals: Counter[tuple[int, bool]] = Counter()
        self.longest = self.scratch = 0
        if Buffer.SCRATCH not in places:
            self.places[Buffer.SCRATCH] = self._make_scratch(places[Buffer.OUTPUT])

    def _make_scratch(self, like: Pieces) -> dict[int, Piece]:
        """Room for one segment of each scratch chunk that the plan names."""
        spans = (part for steps in self.rounds for step in steps for part in step)
        named = {
            chunk
            for span in spans
            if isinstance(span, Span) and span.buffer is Buffer.SCRATCH
            for chunk in span.chunks
        }
        pieces = {}
        for chunk in sorted(named):
            pieces[chunk] = Piece(SCRATCH, self.scratch, like[chunk].size)
            self.scratch += min(like[chunk].size, self.segment)
        return pieces

    def stage(self, steps: Round) -> Stage:
        stage = Stage([], [], [])
        for step in steps:
            match step:
                case Send(peer, source, snapshot):
                    for (piece,) in self._cut(source):
                        stage.sends.append(self._move(peer, True, piece))
                        stage.sends[-1].snapshot = snapshot
                case Recv(peer, into):
                    stage.receives.extend(self._move(peer, False, p) for (p,) in self._cut(into))
                case Combine(peer, into, mine, mine_first):
                    for piece, operand in self._cut(into, mine):
                        move = self._move(peer, False, piece)
                        move.mine, move.mine_first = operand, mine_first
                        stage.receives.append(move)
                case Copy(source, into):
                    stage.copies.extend((a, b) for a, b in self._cut(source, into) if a != b)
        return stage

    def _cut(self, *spans: Span) -> Iterator[Sequence[Piece]]:
        """For each message that `spans` make, its piece of each span."""
        sides = [[self.places[span.buffer][chunk] for chunk in span.chunks] for span in spans]
        total = sum(piece.size for piece in sides[0])
        if total <= self.segment and not self.ragged:
            sides = [[side[0]._replace(size=total)] for side in sides]
        for pieces in zip(*sides, strict=True):
            if pieces[0].size or not self.ragged:
                self.longest = max(self.longest, pieces[0].size)
                yield pieces

    def _move(self, peer: int, outgoing: bool, piece: Piece) -> Move:
        ordinal = self.ordinals[peer, outgoing]
        self.ordinals[peer, outgoing] += 1
        return Move(self.context.peers[peer], ordinal, *piece)
