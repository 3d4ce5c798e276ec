"""The message executor. It runs a schedule once for each *segment* of the chunks.

Segments touch disjoint memory, so a schedule that is right for one is right for all, and running
several at once pipelines it. A segment runs until it must wait, and resumes from the same stage
when its last frame has left or arrived. Everything here runs inside the engine.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ringcomm.engine.faults import Fault
from ringcomm.engine.group import Group
from ringcomm.engine.matching import Key, Matching
from ringcomm.engine.request import Request
from ringcomm.engine.schedule import NEVER, Move, Piece, Schedule
from ringcomm.engine.stats import Counters
from ringcomm.errors import ProtocolError
from ringcomm.support import system
from ringcomm.support.arrays import Array
from ringcomm.support.memory import copy_bytes
from ringcomm.support.system import monotonic
from ringcomm.transport.frames import EAGER, RTS, Frame

# A frame's tag is the phase, the segment and the ordinal of the move, from the high bits down.
_PHASE_SHIFT, _SEGMENT_SHIFT = 44, 18
_INLINE_SPIN = 0.0002


class Owner(Protocol):
    """The call that a transfer is part of."""

    id: int
    fingerprint: int
    group: Group
    counters: Counters

    def waited_for(self, rank: int) -> None: ...
    def deserted_by(self, rank: int) -> None: ...
    def transfer_ended(self, transfer: Request) -> None: ...


class Transfer(Request):
    __slots__ = ("arrays", "matching", "owner", "phase", "schedule", "segments", "spare", "started")

    def __init__(
        self,
        owner: Owner,
        matching: Matching,
        phase: int,
        schedule: Schedule,
        arrays: Sequence[Array],
    ) -> None:
        self.done, self.fault, self.wake = False, None, None
        self.owner, self.matching, self.phase = owner, matching, phase
        self.schedule, self.arrays = schedule, arrays
        self.started = 0
        self.segments: set[Segment] = set()
        self.spare: list[Array] = []

    def resume(self, inline: bool = False) -> None:
        """Start segments until the window is full, and finish if none is left.

        `inline` says that the caller is about to wait for this transfer and nothing else.
        """
        schedule, segments = self.schedule, self.segments
        while self.started < schedule.segments and len(segments) < schedule.window:
            if self.done:
                return
            if Segment(self).advance(inline) and self.started < schedule.segments:
                # Nothing made that segment wait, so this loop could go on for seconds.
                self.owner.group.progress.defer(self)
                return
        if not segments and not self.done:
            self._end()
            self.finish()

    def stop(self, fault: Fault) -> None:
        if not self.done:
            self._let_go()
            for segment in self.segments:
                for key, _ in segment.posted:
                    self.matching.posted.pop(key, None)
            self.segments.clear()
            self._end()
            super().stop(fault)

    def _end(self) -> None:
        self.arrays = ()
        self.owner.transfer_ended(self)

    def rebind(self, copy: Array) -> None:
        """Go on in `copy` of the one array, and never touch the present one again."""
        if not self.done:
            self._let_go()
            self.arrays = (copy,)
            for segment in self.segments:
                segment.views[0] = copy[segment.offset :]

    def detach(self) -> None:
        if not self.done:
            self.rebind(self.arrays[0].copy())

    def _let_go(self) -> None:
        group = self.owner.group
        if self.schedule.cma_from != NEVER:
            group.endpoint.descriptors.revoke()
        for segment in self.segments:
            for frame, _ in segment.queued:
                if frame.sender:
                    frame.unpin()
        for rank in self.awaited():
            group.peers[rank].unplace()

    def awaited(self) -> set[int]:
        posted, segments = self.matching.posted, self.segments
        ranks = {rank for each in segments for frame, rank in each.queued if frame.sender}
        return ranks | {rank for each in segments for key, rank in each.posted if key in posted}


class Segment:
    """The next segment of a transfer."""

    __slots__ = (
        *("fingerprint", "index", "offset", "tag", "transfer", "views"),
        *("posted", "queued", "stages", "waiting"),
    )

    def __init__(self, transfer: Transfer) -> None:
        schedule, index = transfer.schedule, transfer.started
        transfer.started = index + 1
        transfer.segments.add(self)
        self.transfer, self.index, self.fingerprint = transfer, index, transfer.owner.fingerprint
        self.tag = transfer.phase << _PHASE_SHIFT | index << _SEGMENT_SHIFT
        self.offset = offset = index * schedule.segment_size
        self.views = [a[offset:] for a in transfer.arrays] if index else [*transfer.arrays]
        if schedule.scratch:
            spare = transfer.spare
            self.views.append(spare.pop() if spare else np.empty(schedule.scratch, schedule.dtype))
        self.stages = iter(schedule.stages)
        """The cursor."""
        self.waiting = 0
        self.queued: list[tuple[Frame, int]] = []
        self.posted: list[tuple[Key, int]] = []

    def advance(self, inline: bool = False) -> bool:
        """Run stages until one has to wait. True if none did, and the segment has ended."""
        transfer, offset = self.transfer, self.offset
        longest = transfer.schedule.segment_size
        for sends, copies, receives in self.stages:
            self.waiting = 1  # so that nothing that completes meanwhile resumes this segment
            for move in sends:
                if ((size := move.size - offset) > 0 or not offset) and not transfer.done:
                    self._send(move, size if size < longest else longest)
            for source, into in copies:
                if (size := min(source.size - offset, longest)) > 0 and not transfer.done:
                    copy_bytes(self.target(into, size), self.target(source, size))
            for move in receives:
                if ((size := move.size - offset) > 0 or not offset) and not transfer.done:
                    self._post(move, size if size < longest else longest)
            if inline and self.waiting > 1:
                self._read_links()
            self.waiting -= 1
            if self.waiting or transfer.done:
                return False
            self.posted.clear()
        self._end()
        return True

    def _send(self, move: Move, size: int) -> None:
        owner = self.transfer.owner
        group, payload = owner.group, self.target(move, size)
        peer, length = group.peers[move.peer], len(payload)
        frame = Frame(EAGER, group.id, owner.id, self.tag | move.ordinal, self.fingerprint, payload)
        owner.counters.sent[move.peer] += length
        if length >= self.transfer.schedule.cma_from and not move.snapshot:
            peer.request_to_send(frame, self.index, group.endpoint.descriptors.issue(payload))
        elif not peer.spend(frame):
            peer.request_to_send(frame, self.index)
        elif peer.send(frame, self.index):
            return
        frame.sender = self
        self.queued.append((frame, move.peer))
        self.waiting += 1
        if move.snapshot:
            frame.unpin()
        if peer.gone:
            owner.deserted_by(move.peer)

    def _post(self, move: Move, size: int) -> None:
        owner, matching = self.transfer.owner, self.transfer.matching
        peer = owner.group.peers[move.peer]
        key = owner.id, peer.rank, self.tag | move.ordinal
        held = matching.unexpected.get(owner.id)
        if held and (frame := held.pop(key, None)) and self.take(move, size, frame, False):
            return
        matching.posted[key] = self, move, size
        self.posted.append((key, move.peer))
        self.waiting += 1
        if peer.gone:
            owner.deserted_by(move.peer)
        elif not peer.links:
            peer.dial()

    def _read_links(self) -> None:
        """Spin briefly on the links that the posted receives need, which is quicker than a poll."""
        transfer, limit = self.transfer, 0.0
        posted, peers = transfer.matching.posted, transfer.owner.group.peers
        for key, rank in self.posted:
            links = peers[rank].links
            while key in posted and links:
                if not links[0].poll():
                    if monotonic() > (limit := limit or monotonic() + _INLINE_SPIN):
                        return
                    system.yield_cpu()

    def target(self, move: Move | Piece, size: int) -> memoryview:
        return self.views[move.array][move.start : move.start + size].data.cast("B")

    def take(self, move: Move, size: int, frame: Frame, placed: bool) -> bool:
        """Store or reduce a message, or answer its RTS. False if the data is still to come."""
        owner, schedule = self.transfer.owner, self.transfer.schedule
        peer, length = owner.group.peers[move.peer], size * schedule.dtype.itemsize
        if frame.kind == RTS:
            if not peer.accept(frame, None if move.mine else self.target(move, size)):
                return False
        elif len(frame.payload) != length:
            raise ProtocolError("a frame has the wrong length for its call", ranks=[peer.rank])
        elif move.mine:
            self._reduce(move, size, np.frombuffer(frame.payload, schedule.dtype))
        elif not placed:
            copy_bytes(self.target(move, size), frame.payload)
        owner.counters.received[move.peer] += length
        peer.consumed(frame)
        return True

    def _reduce(self, move: Move, size: int, theirs: Array) -> None:
        assert move.mine
        transfer, (array, start, _) = self.transfer, move.mine
        mine = into = self.views[move.array][move.start : move.start + size]
        if array != move.array or start != move.start:
            mine = self.views[array][start : start + size]
        quietly, kernel = transfer.owner.group.progress.quietly, transfer.schedule.kernel
        assert kernel
        if move.mine_first:
            quietly(kernel, mine, theirs, into)
        else:
            quietly(kernel, theirs, mine, into)

    def received(self, move: Move) -> None:
        self.transfer.owner.waited_for(move.peer)
        self.sent()

    def sent(self) -> None:
        self.waiting -= 1
        if not self.waiting and not self.transfer.done:
            if self.queued:
                self.transfer.owner.waited_for(self.queued[-1][1])
                self.queued.clear()
            self.posted.clear()
            if self.advance():
                self.transfer.resume()

    def _end(self) -> None:
        transfer = self.transfer
        schedule, group = transfer.schedule, transfer.owner.group
        for array, start, size in schedule.averaged:
            assert schedule.reduction
            end = start + max(0, min(size - self.offset, schedule.segment_size))
            values = self.views[array][start:end]
            group.progress.quietly(schedule.reduction.divide, values, group.size)
        if schedule.scratch:
            transfer.spare.append(self.views[-1])
        transfer.segments.discard(self)
