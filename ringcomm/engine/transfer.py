"""The message executor. It runs a schedule once for each *segment* of the chunks.

Segments touch disjoint memory, so a schedule that is right for one is right for all, and running
several at once pipelines it. Everything here runs inside the engine.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy import frombuffer

from ringcomm.algorithms.steps import Buffer, Combine, Recv, Send, Span
from ringcomm.engine.completion import Completion
from ringcomm.engine.connection import OVERHEAD
from ringcomm.engine.context import Context
from ringcomm.engine.faults import Fault
from ringcomm.engine.matching import Key
from ringcomm.engine.schedule import Extent, Move, Schedule, Sizes, adjacent, build
from ringcomm.engine.stats import Counters
from ringcomm.errors import ProtocolError
from ringcomm.reductions import Reduction
from ringcomm.support import gil
from ringcomm.support.arrays import Array
from ringcomm.support.memory import copy_bytes
from ringcomm.transport.frames import CTS, EAGER, RTS, Frame, Header

PHASE_SHIFT = 44


class Owner(Protocol):
    """The call that a transfer is a phase of."""

    id: int

    def waited_for(self, rank: int) -> None: ...
    def on_departure(self, rank: int) -> None: ...
    def give_up(self, error: BaseException) -> None: ...


class Segment:
    """Runs the stages on one segment, and stops wherever frames have yet to leave or to come.

    A short call begins as a segment alone. It only gets a `Transfer` if it cannot end inline.
    """

    offset = 0

    def __init__(
        self,
        context: Context,
        schedule: Schedule,
        views: Sequence[Array],
        counters: Counters,
        call: int,
        fingerprint: int,
    ) -> None:
        self.context, self.schedule, self.counters = context, schedule, counters
        self.call, self.fingerprint, self._stages = call, fingerprint, iter(schedule.stages)
        self.views, self.index, self.tags = views, 0, 0
        """A frame's tag is the phase, the segment's index and its move's ordinal, from the top."""
        self.transfer: Transfer | None = None
        self.waits: dict[Key | Frame, int] = {}
        """The receives that are posted and the frames that are queued, each with its rank."""

    def advance(self) -> None:
        """Run stages until one has to wait. The segment has ended if `waits` is then empty."""
        for sends, local, receives in self._stages:
            context, call, waits = self.context, self.call, self.waits
            for move in sends:
                if cut := move.whole or move.cut(self.offset, self.schedule.segment_size):
                    payload, rank = self.views[move.array][cut].data.cast("B"), move.peer
                    if frame := context.peers[rank].send_on_credit(
                        context.id,
                        call,
                        self.tags | move.ordinal,
                        self.fingerprint,
                        payload,
                        self.index,
                    ):
                        frame.on_sent, waits[frame] = self._sent, rank
                        frame.payload = bytes(frame.payload) if move.snapshot else frame.payload
                    self.counters.sent[rank] += len(payload)
            for step in local:
                self._work_locally(*step)
            for move in receives:
                if cut := move.whole or move.cut(self.offset, self.schedule.segment_size):
                    key = call, context.members[rank := move.peer], self.tags | move.ordinal
                    context.matching.posted[key], waits[key] = (self, move, cut), rank
                    if call in context.matching.unexpected:
                        context.matching.offer(key, self.fingerprint)
            if waits:
                return
        for array, start, size in self.schedule.averaged:
            schedule = self.schedule
            assert schedule.reduction
            size = max(0, min(size - self.offset, schedule.segment_size))
            values = self.views[array][start : start + size]
            self.context.progress.quietly(schedule.reduction.divide, values, schedule.divisor)

    def _work_locally(
        self, operands: Sequence[Extent], into: Extent, reduction: Reduction | None, divisor: float
    ) -> None:
        if (size := min(into.size - self.offset, self.schedule.segment_size)) > 0:
            result, *rows = (self.views[n][at : at + size] for n, at, _ in (into, *operands))
            if reduction is None:
                copy_bytes(result.data.cast("B"), rows[0].data.cast("B"))
            else:
                reduction.fold(rows, result, divisor, portable=False)

    def run_inline(self, since: float, spin: float) -> None:
        """`advance`, and spin on the link that each wait is for, as long as frames come."""
        self.advance()
        context, waits = self.context, self.waits
        while waits and not context.halted:
            links = context.peers[waits[what := next(iter(waits))]].links
            if type(what) is Frame or not context.progress.listen(links, since, spin, False):
                return

    def target(self, move: Move, cut: slice) -> memoryview:
        return self.views[move.array][cut].data.cast("B")

    def take(self, key: Key, header: Header, payload: memoryview, placed: bool) -> bool:
        """Store or reduce a message, or answer its RTS. True if the segment can then `go_on`."""
        context, (kind, _, length) = self.context, header[:3]
        if kind == RTS:
            context.peers[self.waits[key]].signal(CTS, *header[3:6])
            return False
        _, move, cut = context.matching.posted[key]
        into, rank, dtype = self.views[move.array][cut], move.peer, self.schedule.dtype
        if length != len(into) * dtype.itemsize:
            raise ProtocolError("a frame has the wrong length for its call", ranks=[key[1]])
        if kernel := move.kernel:
            mine, theirs = into, frombuffer(payload, dtype)
            if other := move.mine:
                mine = self.views[other.array][other.start : other.start + len(into)]
            if move.mine_first:
                context.progress.quietly(kernel, mine, theirs, into)
            else:
                context.progress.quietly(kernel, theirs, mine, into)
        elif length and not placed:
            copy_bytes(into.data.cast("B"), payload)
        self.counters.received[rank] += length
        if kind == EAGER:
            context.peers[rank].owe(length + OVERHEAD)
        del context.matching.posted[key], self.waits[key]
        if self.transfer:
            self.transfer.waited_for(rank)
        return not self.waits

    def _sent(self, frame: Frame) -> None:
        rank = self.waits.pop(frame)
        if self.transfer:
            self.transfer.waited_for(rank)
        if not self.waits:
            self.go_on()

    def go_on(self) -> None:
        self.advance()
        if (transfer := self.transfer) and transfer.settle(self):
            transfer.resume()

    def let_go(self) -> None:
        """Have the links neither read nor write the arrays from now on."""
        for what, rank in self.waits.items():
            if isinstance(what, Frame):
                what.payload = bytes(what.payload)
            else:
                self.context.peers[rank].unplace()

    def stop(self) -> None:
        self.let_go()
        for what in self.waits:
            if isinstance(what, Frame):
                what.on_sent = None
            else:
                self.context.matching.posted.pop(what, None)


class Transfer(Completion):
    """One run of a schedule: as a phase of a call, or as a *stream* between two ranks."""

    phase = 0
    rank = -1
    """For a stream, the rank at the other end."""
    owner: Owner | None = None

    def __init__(
        self,
        context: Context,
        schedule: Schedule,
        arrays: Sequence[Array],
        counters: Counters,
        call: int,
        fingerprint: int = 0,
    ) -> None:
        self.context, self.schedule, self.arrays = context, schedule, arrays
        self.counters, self.call, self.fingerprint = counters, call, fingerprint
        self._begun = 0
        self._segments: dict[Segment, None] = {}
        self._spare: list[Array] = []

    def resume(self) -> None:
        """Start segments until the window is full, and end if none is left."""
        schedule, segments = self.schedule, self._segments
        if schedule.segments > 2 and not self.ended:
            gil.hurry(self)
        while self._begun < schedule.segments and len(segments) < schedule.window:
            if self.ended:
                return
            (segment := self._next()).advance()
            if self.settle(segment) and self._begun < schedule.segments:
                # Nothing made that segment wait, so this loop could go on for seconds.
                self.context.progress.defer(self)
                return
        if not segments:
            self.end()

    def _next(self) -> Segment:
        schedule, index = self.schedule, self._begun
        offset = index * schedule.segment_size
        views = [array[offset:] for array in self.arrays] if index else [*self.arrays]
        if schedule.scratch:
            spare = self._spare
            views.append(spare.pop() if spare else np.empty(schedule.scratch, schedule.dtype))
        segment = Segment(self.context, schedule, views, self.counters, self.call, self.fingerprint)
        segment.index, segment.offset = index, offset
        segment.tags = self.phase << PHASE_SHIFT | index << 18
        return self.adopt(segment)

    def adopt(self, segment: Segment) -> Segment:
        """Make `segment` the next one, which may have begun inline."""
        self._begun, self._segments[segment], segment.transfer = self._begun + 1, None, self
        return segment

    def settle(self, segment: Segment) -> bool:
        """True if `segment` has ended. Otherwise see that the ranks it waits for can answer."""
        if self.ended:
            return False
        for rank in segment.waits.values():
            if not (peer := self.context.peers[rank]).links:
                if peer.gone:
                    self.on_departure(rank)
                    return False
                peer.dial()
        if segment.waits:
            return False
        if self.schedule.scratch:
            self._spare.append(segment.views[-1])
        del self._segments[segment]
        return True

    def waited_for(self, rank: int) -> None:
        if self.owner:
            self.owner.waited_for(rank)

    def on_departure(self, rank: int) -> None:
        if self.owner:
            self.owner.on_departure(rank)
        else:
            self.stop(self.context.departure(rank, "a message"))

    def stop(self, fault: Fault) -> None:
        while self._segments:
            self._segments.popitem()[0].stop()
        super().stop(fault)

    def end(self) -> None:
        gil.relax(self)
        if self.context.streams.pop(self.call, None):
            self.context.matching.discard(self.call)
        super().end()
        self.arrays, self.owner = (), None  # last: `detach` needs them if this is interrupted

    def rebind(self, copy: Array) -> None:
        """Go on in `copy` of the one array, and never touch the present one again."""
        if not self.ended:
            self.arrays = (copy,)
            for segment in self._segments:
                segment.let_go()
                segment.views = (copy[segment.offset :],)

    def detach(self) -> None:
        if not self.ended:
            self.rebind(self.arrays[0].copy())

    def awaited(self) -> set[int]:
        return {rank for segment in self._segments for rank in segment.waits.values()}


def stream(
    context: Context,
    id: int,
    rank: int,
    array: Array,
    counters: Counters,
    *,
    send: bool,
    reduction: Reduction | None = None,
) -> Transfer:
    """Start one side of a transfer between two ranks, which goes on with no call waiting.

    `array` is bytes; or, where both sides give a `reduction`, elements that are reduced into.
    """
    schedule = _stream_schedule(rank, send, len(array), reduction, context.sizes(None))
    transfer = context.streams[id] = Transfer(context, schedule, (array,), counters, id)
    transfer.rank = rank
    if fault := stream_fault(context, id, rank):
        transfer.stop(fault)
    elif context.carries(id):
        transfer.resume()
    return transfer


def stream_fault(context: Context, id: int, rank: int) -> Fault | None:
    """What keeps the stream `id` to or from `rank` from going on."""
    if not context.fault or (context.carries(id) and rank not in context.lost):
        return None
    return context.message_fault or context.lost.get(rank) or context.fault


@lru_cache(256)
def _stream_schedule(
    rank: int, send: bool, size: int, reduction: Reduction | None, sizes: Sizes
) -> Schedule:
    span = Span(Buffer.OUTPUT)
    receive = Combine(rank, span, span) if reduction else Recv(rank, span)
    rounds, places = [[Send(rank, span) if send else receive]], {span.buffer: adjacent(0, [size])}
    return build(rounds, places, sizes, reduction=reduction)
