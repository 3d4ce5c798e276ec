"""The message executor. It runs a schedule once for each *segment* of the chunks.

Segments touch disjoint memory, so a schedule that is right for one is right for all, and running
several at once pipelines it. Everything here runs inside the engine.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from ringcomm.algorithms.steps import Buffer, Combine, Recv, Send, Span
from ringcomm.engine.completion import Completion
from ringcomm.engine.context import Context
from ringcomm.engine.faults import Fault
from ringcomm.engine.matching import Key
from ringcomm.engine.schedule import Move, Schedule, Sizes, adjacent, build
from ringcomm.engine.stats import Counters
from ringcomm.errors import ProtocolError
from ringcomm.reductions import Reduction
from ringcomm.support import gil
from ringcomm.support.arrays import Array
from ringcomm.support.memory import copy_bytes
from ringcomm.transport.frames import CTS, RTS, Frame, Header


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

    transfer: "Transfer | None" = None
    index = offset = tags = 0
    """A frame's tag is the phase, the segment's index and its move's ordinal, from the top."""

    def __init__(
        self,
        context: Context,
        schedule: Schedule,
        views: Sequence[Array],
        counters: Counters,
        call: int,
        fingerprint: int,
    ) -> None:
        self.context, self.schedule, self.views, self.counters = context, schedule, views, counters
        self.call, self.fingerprint, self._stages = call, fingerprint, iter(schedule.stages)
        self.waits: dict[Key | Frame, int] = {}
        """The receives that are posted and the frames that are queued, each with its rank."""

    def advance(self) -> None:
        """Run stages until one has to wait. The segment has ended if `waits` is then empty."""
        context, views, call, waits = self.context, self.views, self.call, self.waits
        offset, longest, matching = self.offset, self.schedule.segment_size, context.matching
        for sends, local, receives in self._stages:
            for move in sends:
                if (size := move.size - offset) > 0 or not offset:
                    end = move.start + (size if size < longest else longest)
                    payload = views[move.array][move.start : end].data.cast("B")
                    self.counters.sent[move.peer] += len(payload)
                    tag = self.tags | move.ordinal
                    if frame := context.peers[move.peer].send_on_credit(
                        context.id, call, tag, self.fingerprint, payload, self.index
                    ):
                        frame.on_sent, waits[frame] = self._done_with, move.peer
                        frame.payload = bytes(frame.payload) if move.snapshot else frame.payload
            for operands, (into, to, size), divisor in local:
                if (size := min(size - offset, longest)) <= 0:
                    continue
                if divisor is None:
                    source, start, _ = operands[0]
                    part = views[source][start : start + size].data.cast("B")
                    copy_bytes(views[into][to : to + size].data.cast("B"), part)
                elif reduction := self.schedule.reduction:
                    rows = [views[array][start : start + size] for array, start, _ in operands]
                    reduction.fold(rows, views[into][to : to + size], divisor, portable=False)
            for move in receives:
                if (size := move.size - offset) > 0 or not offset:
                    size = size if size < longest else longest
                    key = call, context.members[move.peer], self.tags | move.ordinal
                    held = call in matching.unexpected and matching.take(key, self.fingerprint)
                    if not (held and self._take(move, size, *held, False)):
                        matching.posted[key], waits[key] = (self, move, size), move.peer
            if waits:
                return
        for array, start, size in self.schedule.averaged:
            assert self.schedule.reduction
            values = views[array][start : start + max(0, min(size - offset, longest))]
            context.progress.quietly(self.schedule.reduction.divide, values, self.schedule.divisor)

    def listen(self, since: float, spin: float) -> bool:
        """Spin on the link that the oldest wait is for. True if frames came, and more may."""
        context = self.context
        what, rank = next(iter(self.waits.items()))
        links = context.peers[rank].links
        is_receiving = type(what) is tuple and links and context.progress.spins
        return bool(is_receiving and context.progress.listen(links, since, spin, False)) and (
            not context.halted
        )

    def target(self, move: Move, size: int) -> memoryview:
        return self.views[move.array][move.start : move.start + size].data.cast("B")

    def arrived(
        self, key: Key, move: Move, size: int, header: Header, payload: memoryview, placed: bool
    ) -> None:
        if self._take(move, size, header, payload, placed):
            del self.context.matching.posted[key]
            self._done_with(key)

    def _take(
        self, move: Move, size: int, header: Header, payload: memoryview, placed: bool
    ) -> bool:
        """Store or reduce a message, or answer its RTS. False if the data is still to come."""
        context, schedule = self.context, self.schedule
        peer = context.peers[move.peer]
        if header[0] == RTS:
            peer.signal(CTS, *header[3:6])
            return False
        mine = into = self.views[move.array][move.start : move.start + size]
        if len(payload) != size * schedule.dtype.itemsize:
            raise ProtocolError("a frame has the wrong length for its call", ranks=[peer.rank])
        if move.mine and schedule.kernel:
            array, start, _ = move.mine
            if array != move.array or start != move.start:
                mine = self.views[array][start : start + size]
            theirs = np.frombuffer(payload, schedule.dtype)
            if move.mine_first:
                context.progress.quietly(schedule.kernel, mine, theirs, into)
            else:
                context.progress.quietly(schedule.kernel, theirs, mine, into)
        elif size and not placed:
            copy_bytes(into.data.cast("B"), payload)
        self.counters.received[move.peer] += header[2]
        peer.consumed(header)
        return True

    def _done_with(self, what: Key | Frame) -> None:
        rank, transfer = self.waits.pop(what), self.transfer
        if transfer and transfer.owner:
            transfer.owner.waited_for(rank)
        if not self.waits:
            self.advance()
            if transfer and transfer.settle(self):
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
        segment.index, segment.offset, segment.tags = index, offset, self.phase << 44 | index << 18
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
